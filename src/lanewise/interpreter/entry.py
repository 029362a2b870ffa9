"""One subgraph as an interpreter holds it: its arrays, its shapes and its programs."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.dtypes import STRING, Array
from lanewise.errors import (
    InvalidInputError,
    LimitError,
    quote,
)
from lanewise.model import strings
from lanewise.model.constants import aligned_zeros
from lanewise.model.graph import Model, Port
from lanewise.model.tensor_spec import TensorSpec
from lanewise.runtime import copying
from lanewise.runtime.bound import Label, plain_loan
from lanewise.runtime.function import MOST_PROGRAMS
from lanewise.runtime.resources import Resources
from lanewise.runtime.runner import Runner
from lanewise.runtime.settings import Settings
from lanewise.runtime.state import Carrier, State

if TYPE_CHECKING:
    from lanewise.formats.tflite.file import Subgraph

Details = dict[str, Any]
# An input, its dtype and shape, and whether an assignment is all that sets it.
_Slot = tuple[Array, object, object, bool]
_Shape = tuple[int | None, ...]

_MOST_FIXED = 2
_INDICES = int, np.integer
_LEAST_HANDED_OUT = 1 << 16  # bytes, which take longer to copy than to keep track of


def _as_array(value: Any, label: str) -> Array:
    try:
        return np.asarray(value)
    except ValueError:
        raise InvalidInputError(f"the value for {label} is not an array") from None


def scalar_type(spec: TensorSpec) -> type:
    unusual = {"string": np.bytes_, "complex64": np.complex64, "resource": np.object_}
    return unusual.get(spec.dtype) or spec.type.numpy.type


def _held(value: Array) -> Array:
    """An input as the model takes it."""
    if value.dtype == object:
        return strings.encode(value)
    return value[..., None].view(np.float32) if value.dtype == np.complex64 else value


def _shown(value: Array, spec: TensorSpec | None) -> Array:
    """The reverse, for any tensor. As in LiteRT, strings are bytes."""
    if value.dtype == STRING.numpy:
        texts = [text.encode(errors="surrogateescape") for text in strings.decoded(value).flat]
        return np.array(texts, object).reshape(value.shape)
    if spec and spec.dtype == "complex64":
        numbers = value.view(np.complex64)
        return numbers[..., 0] if value.dtype == np.float32 else numbers
    return value


def _common(shape: _Shape, others: Sequence[_Shape]) -> _Shape:
    """`shape`, with None for each size that one of the others does not share."""
    return tuple(
        size if all(other[axis : axis + 1] == (size,) for other in others) else None
        for axis, size in enumerate(shape)
    )


class Entry:
    """A subgraph that can be invoked, with the arrays of its inputs and outputs."""

    def __init__(self, source: Subgraph, model: Model, settings: Settings, state: State) -> None:
        self.source, self.model, self.settings = source, model, settings
        self.resources = Resources(model, settings)
        self.variables = {variable.name for variable in model.variables}
        self._state, self._carrier = state, Carrier(model, state, settings)
        self.inputs: dict[int, Array] = {}
        self.slots: dict[int, _Slot] = {}
        self.arguments: list[Array] = []  # the inputs, and then the variables before the last run
        self.results: list[Array] = []  # the outputs, and then the variables after it
        self.repeated: list[Any] = []  # all that `run` needs in the next invoke, if that is known
        self._has_views, self._threads = False, settings.threads
        self.least_taken = 0  # bytes, below which `take` only copies as NumPy does
        # Large outputs are handed out and not copied. The last run's arguments are then kept, so
        # that one which is asked for again can be computed again.
        self._may_hand_out = not self.variables and len(set(source.inputs)) == len(source.inputs)
        self._kept: list[Array] = []
        self._handed_out: set[int] = set()  # places among the results
        self._spares: dict[int, _Slot] = {}  # for inputs that are set while they are kept
        self._runs: dict[tuple[_Shape, ...], Callable[..., list[Array]]] = {}
        self.places = {index: place for place, index in enumerate(source.outputs)}
        self.resize({index: source.tensors[index].spec.shape for index in source.inputs})

    def checked(self, index: Any) -> int:
        count = len(self.source.tensors)
        if not isinstance(index, _INDICES) or not 0 <= index < count:
            raise InvalidInputError(
                f"there is no tensor {index!r}: indices run from 0 to {count - 1}"
            )
        return int(index)

    def label(self, index: int) -> str:
        return f"tensor {index} {quote(self.source.tensors[index].name)}"

    def _spec(self, index: int) -> TensorSpec:
        return self.source.tensors[index].spec

    def _zeros(self, index: int, shape: Sequence[int]) -> Array:
        spec = self._spec(index)
        dtype = spec.type
        if math.prod(max(size, 1) for size in shape) * dtype.itemsize > self.settings.memory_limit:
            raise LimitError(f"{self.label(index)}: {dtype}{list(shape)} does not fit in memory")
        if dtype is STRING:
            return np.full(shape, b"", object)
        return aligned_zeros(tuple(shape), dtype).view(scalar_type(spec))

    def _input_shapes(self) -> tuple[_Shape, ...]:
        return tuple(self.inputs[index].shape for index in self.source.inputs)

    def _runner(
        self, outputs: Sequence[tuple[int, Port]], shapes: Sequence[_Shape]
    ) -> Callable[..., list[Array]]:
        """`outputs` are tensors and their ports."""
        inputs = [
            replace(port, shape=(*shape, 2) if self._spec(i).dtype == "complex64" else shape)
            for i, port, shape in zip(
                self.source.inputs, self.model.graph.inputs, shapes, strict=True
            )
        ]
        graph = self.model.stepping(inputs, [port for _, port in outputs])
        run, texts = Runner(graph, self.resources).run, self.model.strings
        specs = [self._spec(index) for index, _ in outputs]
        ends = (*specs, *map(self._spec, self.source.inputs))
        if texts is None and all(spec.dtype != "complex64" for spec in ends):
            return run

        def converting(*arguments: Array) -> list[Array]:
            with strings.table({} if texts is None else texts):
                held = map(_held, arguments[: len(graph.inputs)])  # a loan is of no use here
                results = itertools.zip_longest(run(*held), specs)
                return [_shown(value, spec) for value, spec in results]

        return converting

    def resize(self, shapes: dict[int, tuple[int, ...]]) -> None:
        self.inputs.update({index: self._zeros(index, shape) for index, shape in shapes.items()})
        self.results, self.repeated, self._kept, self._spares = [], [], [], {}
        self._handed_out.clear()
        self._list_inputs()
        self._carrier.forget()
        self.run: Callable[..., list[Array]] = self._run_after_resize

    def _list_inputs(self) -> None:
        self.least_taken = _LEAST_HANDED_OUT if self._kept else copying.least_bytes(self._threads)
        for index, array in self.inputs.items():
            is_plain = not (self._kept or copying.is_worthwhile(array, self._threads))
            self.slots[index] = array, array.dtype, array.shape, is_plain
        inputs = (self.inputs[index] for index in self.source.inputs)
        self.arguments[:] = [*inputs, *self._carrier.before()]

    def _run_after_resize(self, *arguments: Array) -> list[Array]:
        """The first few sets of shapes are constants. After those, sizes that vary are symbols."""
        shapes = self._input_shapes()
        if shapes not in self._runs and len(self._runs) >= _MOST_FIXED:
            shapes = tuple(map(_common, shapes, zip(*self._runs, strict=True)))
        if shapes not in self._runs:
            if len(self._runs) >= MOST_PROGRAMS:
                del self._runs[next(iter(self._runs))]
            outputs = zip(self.source.outputs, self.model.graph.outputs, strict=True)
            self._runs[shapes] = self._runner(list(outputs), shapes)
        self.run = self._runs[shapes]
        return self.run(*arguments)

    def step(self) -> None:
        """Run once, and update the variables."""
        if self._kept:
            self.invoke()
            return
        source, carrier = self.source, self._carrier
        self.arguments[len(source.inputs) :] = carrier.before()
        self.results = carrier.step(self.run, self.arguments, len(source.outputs))
        if self._may_hand_out:
            large = sum(array.nbytes for array in self.results if array.nbytes >= _LEAST_HANDED_OUT)
            # Otherwise the spare inputs would take more memory than the copies did.
            if large >= sum(array.nbytes for array in self.arguments) > 0:
                self._kept, self.repeated = self.arguments.copy(), []
                self._list_inputs()

    def invoke(self) -> None:
        """A `step`. Later ones write into its outputs, if those stay here and are all its state."""
        if self._kept:
            self._handed_out.clear()
            self.results = []  # a new output may then take the memory of the last
            self.results, self._kept = self.run(*self.arguments), self.arguments.copy()
            return
        self.step()
        if not (self.variables or self._kept):
            loan = [] if self._has_views else [plain_loan(self.results)]
            self.repeated = [*self.arguments, *loan]

    def take(self, index: Any) -> Array:
        """A tensor in memory that is the caller's alone."""
        place = self.places.get(int(index)) if isinstance(index, _INDICES) else None
        if place is not None and self._kept and self.results:
            array = self.results[place]
            if array.nbytes >= _LEAST_HANDED_OUT and place not in self._handed_out:
                self._handed_out.add(place)
                self.results[place] = array.view()  # the caller may reshape the array itself
                return array
        if not copying.is_worthwhile(array := self.array(index), self._threads):
            return array.copy()
        return self._copy(np.empty(array.shape, array.dtype), array)

    def _stop_handing_out(self) -> None:
        if self._handed_out:
            self.results = self.run(*self._kept)
        self._may_hand_out, self._kept, self._handed_out, self._spares = False, [], set(), {}

    def view(self, index: int) -> Array:
        """A tensor without a copy. No later run changes an output that was seen so."""
        self._stop_handing_out()
        if index in self.places and not self._has_views:
            self._has_views, self.repeated = True, []
        return self.array(index).view()

    def step_into(
        self, inputs: dict[int, Array], buffers: dict[int, Array], label: Label
    ) -> list[Array]:
        """The same on the caller's arrays, by their tensors. This entry keeps nothing of them."""
        given = (inputs.get(index, self.inputs[index]) for index in self.source.inputs)
        arguments, outputs = [*given, *self._carrier.before()], self.source.outputs
        places = [buffers.get(i) if self.places[i] == n else None for n, i in enumerate(outputs)]
        self.arguments[len(self.source.inputs) :] = self._carrier.before()
        self.results = []
        self._handed_out.clear()
        return self._carrier.step(self.run, arguments, len(outputs), places, label)

    def _variable(self, index: int) -> str | None:
        """The name of a variable tensor's state."""
        latest = self.source.tensors[index].is_variable and self.model.metadata["values"][index]
        return next((name for name, updated in self.model.variables if updated == latest), None)

    @functools.cached_property
    def _copy(self) -> Callable[[Array, Any], Array]:
        return copying.builtin(self.settings)

    def fill(self, index: int, value: Array) -> None:
        """Set an input to a value of its shape."""
        array, dtype, shape, _ = slot = self.slots[index]
        if self._kept and array is self._kept[place := self.source.inputs.index(index)]:
            spare = self._spares.get(index) or (
                self._zeros(index, array.shape),
                dtype,
                shape,
                False,
            )
            self._spares[index], self.slots[index] = slot, spare
            self.inputs[index] = self.arguments[place] = array = spare[0]
        if copying.is_worthwhile(array, self._threads) and value.dtype == dtype:
            self._copy(array, value)
        else:
            array[...] = value

    def assign(self, index: int, given: Any) -> None:
        """Set an input or a variable tensor."""
        if index in self.inputs:
            self.fill(index, self.fitting(index, given))
        elif name := self._variable(index):
            self._state[name] = np.array(self.fitting(index, given), scalar_type(self._spec(index)))
        else:
            raise InvalidInputError(f"{self.label(index)} is not an input, so it cannot be set")

    def fitting(self, index: int, given: Any, *, any_shape: bool = False) -> Array:
        """`given` as a value for an input or a variable tensor."""
        array = (
            self.inputs[index] if index in self.inputs else self._zeros(index, self.shape(index))
        )
        value = given if type(given) is np.ndarray else _as_array(given, self.label(index))
        value = value.astype(object) if value.dtype.kind in "SUT" else value
        same_dtype = value.dtype == array.dtype or value.dtype.name == array.dtype.name
        if not (same_dtype and (any_shape or value.shape == array.shape)):
            raise InvalidInputError(
                f"{self.label(index)} must be {array.dtype}{list(array.shape)}, "
                f"but the value is {value.dtype.name}{list(value.shape)}"
            )
        return value

    @property
    def is_resized(self) -> bool:
        return any(a.shape != self.source.tensors[i].spec.shape for i, a in self.inputs.items())

    def array(self, index: Any) -> Array:
        """An input or output itself. Any other tensor is computed from the last run's arguments."""
        index = self.checked(index)
        if index in self.inputs:
            return self.inputs[index]
        if index in self.places and self.results:
            if self.places[index] in self._handed_out:
                self._stop_handing_out()
            return self.results[self.places[index]]
        if index in self.places:
            return self._zeros(index, self.shape(index))
        if not (name := self.model.metadata["values"][index]):
            raise InvalidInputError(f"{self.label(index)} holds no data")
        if variable := self._variable(index):
            return self._state.get(variable, self.model.constants[variable].array).copy()
        if name in self.model.constants and name not in self.variables:
            with strings.table(self.model.strings or {}):
                return _shown(self.model.constants[name].array.copy(), self._spec(index))
        self._carrier.restore_arguments()
        return self._runner([(index, Port(name))], self._input_shapes())(*self.arguments)[0]

    def shape(self, index: int) -> tuple[int, ...]:
        if index in self.inputs:
            return tuple(self.inputs[index].shape)
        if index in self.places and (self.results or self.is_resized):
            return tuple((self.results or self.run(*self.arguments))[self.places[index]].shape)
        return self._spec(index).shape

    def details(self, index: int) -> Details:
        tensor = self.source.tensors[index]
        _, _, scales, zero_points, axis, blocks = tensor.spec
        return {
            "name": tensor.name,
            "index": index,
            "shape": np.array(self.shape(index), np.int32),
            "shape_signature": np.array(tensor.signature, np.int32),
            "dtype": scalar_type(tensor.spec),
            "quantization": (scales[0], zero_points[0]) if len(scales) == 1 else (0.0, 0),
            "quantization_parameters": {
                "scales": np.array(scales, np.float32),
                "zero_points": np.resize(zero_points, len(scales)).astype(np.int32),
                "quantized_dimension": axis,
                "block_size": max(blocks.shape) if blocks else 0,
            },
            "sparsity_parameters": copy.deepcopy(tensor.sparsity),
        }
