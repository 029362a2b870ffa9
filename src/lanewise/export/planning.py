"""Plans a model as programs whose every size is fixed or bounded, or says what prevents that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from lanewise.compiler.lifetimes import Flow
from lanewise.compiler.planner import Planner
from lanewise.dtypes import STRING, DType
from lanewise.errors import InvalidInputError, LimitError, UnsupportedError, listed, quote
from lanewise.export.blind import WHY, Form
from lanewise.export.versions import Version, explore
from lanewise.jit.targets import Target
from lanewise.model.constants import Constant
from lanewise.model.graph import Model, Port
from lanewise.ops import registry
from lanewise.runtime.planner import new_planner
from lanewise.runtime.settings import Settings, available_memory


@dataclass(frozen=True)
class Parameter:
    """An input or output. Its real values are `scale * (stored - zero_point)`, if it has those."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    scale: float | None = None
    zero_point: int | None = None
    varies: bool = False  # between runs, and `shape` has the most that each axis can be

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Planned:
    """The first version takes the model's inputs, and then one for each of `variables`.

    Likewise, those that lead nowhere give its outputs and then the variables' next values.
    """

    versions: tuple[Version, ...]
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    variables: tuple[Constant, ...]  # their initial values


def _parameter(model: Model, name: str, dtype: DType, shape: tuple[int, ...]) -> Parameter:
    if dtype is STRING:
        raise UnsupportedError(f"{quote(name)} holds strings, which an exported model cannot")
    scales, zero_points = model.metadata.get("quantization", {}).get(name, ((), ()))
    if len(scales) != 1 or not dtype.is_integer or not 0 < scales[0] < math.inf:
        return Parameter(name, dtype, shape)
    return Parameter(name, dtype, shape, float(scales[0]), int(zero_points[0]))


def _inputs(model: Model, dimensions: Mapping[str, int]) -> tuple[Parameter, ...]:
    known: dict[str, None] = {}
    missing: dict[str, None] = {}

    def size_of(port: Port, axis: int, declared: int | str | None) -> int:
        if isinstance(declared, int):
            return declared
        names = port.axis_names(axis)
        known.update(dict.fromkeys(names))
        sizes = [int(dimensions[name]) for name in names if name in dimensions]
        sizes += model.metadata.get("shapes", {}).get(port.name, ())[axis : axis + 1]
        if not sizes:
            missing[names[-1]] = None
        return sizes[0] if sizes else 0

    for name, size in dimensions.items():
        if not isinstance(size, Integral) or size < 0:
            raise InvalidInputError(f"dimension {quote(name)} must be a size, but it is {size!r}")
    inputs = []
    for port in model.graph.inputs:
        if port.dtype is None or port.shape is None or port.containers:
            raise UnsupportedError(f"input {quote(port.name)} is not a tensor of known rank")
        shape = tuple(size_of(port, axis, size) for axis, size in enumerate(port.shape))
        inputs.append(_parameter(model, port.name, port.dtype, shape))
    if unknown := [name for name in dimensions if name not in known]:
        names = listed(known)
        raise InvalidInputError(f"the model has no dimension {quote(unknown[0])}; it has {names}")
    if missing:
        raise InvalidInputError(
            f"these dimensions need a size (--dim NAME=SIZE): {listed(missing)}"
        )
    return tuple(inputs)


def _form(parameter: Parameter) -> Form:
    if parameter.bytes > available_memory():
        name, shape = quote(parameter.name), list(parameter.shape)
        raise LimitError(f"input {name} of the shape {shape} does not fit in memory")
    return Form(parameter.dtype, parameter.shape)


def _output(model: Model, name: str, forms: Sequence[Form]) -> Parameter:
    """One that has room for each of its forms."""
    first = forms[0]
    for form in forms:
        if (form.dtype, len(form.shape)) != (first.dtype, len(first.shape)):
            raise UnsupportedError(
                f"output {quote(name)} may be {first.dtype}{list(first.shape)} or "
                f"{form.dtype}{list(form.shape)}, but an exported one has one type and rank"
            )
    shape = tuple(map(max, zip(*(form.shape for form in forms), strict=True)))
    varies = any(form.open_axes or form.shape != shape for form in forms)
    return replace(_parameter(model, name, first.dtype, shape), varies=varies)


def plan(model: Model, target: Target, dimensions: Mapping[str, int]) -> Planned:
    registry.check(model.graph)
    inputs = _inputs(model, dimensions)
    model = replace(model, variables=tuple(v for v in model.variables if v.updated != v.name))
    variables = {v.name: model.constants[v.name] for v in model.variables}
    fed = [*inputs, *(Parameter(name, v.dtype, v.shape) for name, v in variables.items())]
    graph = model.stepping([Port(p.name, p.dtype, p.shape) for p in inputs], model.graph.outputs)
    derived: dict[str, Constant] = {}

    def planner() -> Planner:
        made = new_planner(Settings(threads=1), derived, target)
        made.constants = model.constants
        return made

    versions = explore(Flow(graph, model.constants), [*map(_form, fed)], planner)
    endings = [version.results() for version in versions if version.program and not version.ways]
    if not endings:
        errors = (version.error for version in versions if version.error)
        raise next(errors, InvalidInputError("the model has a loop that never ends"))
    count = len(model.graph.outputs)
    for ending in endings:
        for before, after in zip(fed[len(inputs) :], ending[count:], strict=True):
            if after != Form(before.dtype, before.shape):
                raise UnsupportedError(
                    f"variable {quote(before.name)} changes from {before.dtype}{list(before.shape)}"
                    f" to {after.dtype}{list(after.shape)}, but {WHY}"
                )
    outputs = tuple(
        _output(model, port.name, [ending[number] for ending in endings])
        for number, port in enumerate(model.graph.outputs)
    )
    return Planned(tuple(versions), inputs, outputs, tuple(variables.values()))
