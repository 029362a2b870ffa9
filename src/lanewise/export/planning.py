"""Plans a model as one program whose every size is fixed, or says what prevents that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from lanewise.compiler.lifetimes import Flow
from lanewise.compiler.program import Block, Held, Program
from lanewise.compiler.trace import BlockTracer
from lanewise.dtypes import BY_NAME, STRING, Array, DType
from lanewise.errors import InvalidInputError, LimitError, UnsupportedError, quote
from lanewise.jit.targets import Target
from lanewise.model.constants import Constant
from lanewise.model.graph import Model, Port
from lanewise.ops import registry
from lanewise.runtime.planner import new_planner
from lanewise.runtime.settings import Settings, available_memory

_WHY = "an exported model is one native program with fixed shapes"


@dataclass(frozen=True)
class Parameter:
    """An input or output. Its real values are `scale * (stored - zero_point)`, if it has those."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    scale: float | None = None
    zero_point: int | None = None

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Planned:
    """The program's inputs and outputs are the model's, and then one for each of `variables`."""

    program: Program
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
        names = [f"{port.name}:{axis}", *filter(None, [declared])]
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
        names = ", ".join(map(quote, known)) or "none"
        raise InvalidInputError(f"the model has no dimension {quote(unknown[0])}; it has {names}")
    if missing:
        raise InvalidInputError(
            f"these dimensions need a size (--dim NAME=SIZE): {', '.join(map(quote, missing))}"
        )
    return tuple(inputs)


def _example(parameter: Parameter) -> Array:
    if parameter.bytes > available_memory():
        name, shape = quote(parameter.name), list(parameter.shape)
        raise LimitError(f"input {name} of the shape {shape} does not fit in memory")
    return np.zeros(parameter.shape, parameter.dtype.numpy)


def plan(model: Model, target: Target, dimensions: Mapping[str, int]) -> Planned:
    registry.check(model.graph)
    inputs = _inputs(model, dimensions)
    model = replace(model, variables=tuple(v for v in model.variables if v.updated != v.name))
    variables = {v.name: model.constants[v.name] for v in model.variables}
    fed = [*inputs, *(Parameter(name, v.dtype, v.shape) for name, v in variables.items())]
    graph = model.stepping([Port(p.name, p.dtype, p.shape) for p in inputs], model.graph.outputs)
    planner = new_planner(Settings(threads=1), {}, target)
    planner.constants, planner.is_blind = model.constants, True
    held = [Held(_example(parameter)) for parameter in fed]
    with planner.plan.active():
        flow = Flow(graph, model.constants)
        program = BlockTracer(planner, flow, Block(), held.__getitem__, {}).plan()
    if (ending := program.ending).results:
        raise UnsupportedError(f"an output is a sequence or an optional, but {_WHY}")
    if ending.exits:
        needs = "runs in Python" if ending.host else "needs computed values for a shape or a branch"
        raise UnsupportedError(f"{ending.label}: it {needs}, but {_WHY}")
    outputs = [
        _parameter(model, port.name, BY_NAME[out.dtype], tuple(program.slots[s] for s in out.shape))
        for port, out in zip(graph.outputs, program.outputs, strict=True)
    ]
    count = len(model.graph.outputs)
    for before, after in zip(fed[len(inputs) :], outputs[count:], strict=True):
        if (before.dtype, before.shape) != (after.dtype, after.shape):
            raise UnsupportedError(
                f"variable {quote(before.name)} changes from {before.dtype}{list(before.shape)} "
                f"to {after.dtype}{list(after.shape)}, but {_WHY}"
            )
    return Planned(program, inputs, tuple(outputs[:count]), tuple(variables.values()))
