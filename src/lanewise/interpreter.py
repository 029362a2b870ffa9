"""TFLite and Circle models, through LiteRT's interface."""

from __future__ import annotations

import copy
import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from lanewise.dtypes import STRING, Array
from lanewise.errors import (
    InvalidInputError,
    InvalidModelError,
    LimitError,
    UnsupportedError,
    quote,
)
from lanewise.formats import files
from lanewise.model import strings
from lanewise.model.graph import Model, Port
from lanewise.model.state import Carrier, State
from lanewise.model.tensor_spec import TensorSpec
from lanewise.runtime.function import MOST_PROGRAMS
from lanewise.runtime.resources import Resources
from lanewise.runtime.runner import Runner
from lanewise.runtime.settings import Settings

if TYPE_CHECKING:
    from lanewise.formats.tflite.file import Subgraph

Details = dict[str, Any]
_Shape = tuple[int | None, ...]

_MOST_FIXED = 2


def _as_array(value: Any, label: str) -> Array:
    try:
        return np.asarray(value)
    except ValueError:
        raise InvalidInputError(f"the value for {label} is not an array") from None


def _scalar_type(spec: TensorSpec) -> type:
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


class _Entry:
    """A subgraph that can be invoked, with the arrays of its inputs and outputs."""

    def __init__(self, source: Subgraph, model: Model, settings: Settings, state: State) -> None:
        self.source, self.model, self.settings = source, model, settings
        self.resources = Resources(model, settings)
        self.variables = {variable.name for variable in model.variables}
        self._state, self._carrier = state, Carrier(model, state)
        self.inputs: dict[int, Array] = {}
        self.slots: dict[int, tuple[Array, object, object]] = {}  # also the dtype and the shape
        self.arguments: list[Array] = []  # the inputs, and then the variables before the last run
        self.results: list[Array] = []  # the outputs, and then the variables after it
        self._fed_back = slice(len(source.inputs), None), slice(len(source.outputs), None)
        self._runs: dict[tuple[_Shape, ...], Callable[..., list[Array]]] = {}
        self.places = {index: place for place, index in enumerate(source.outputs)}
        self.resize({index: source.tensors[index].spec.shape for index in source.inputs})

    def checked(self, index: Any) -> int:
        count = len(self.source.tensors)
        if not isinstance(index, int | np.integer) or not 0 <= index < count:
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
        return (
            np.full(shape, b"", object) if dtype is STRING else np.zeros(shape, _scalar_type(spec))
        )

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
                results = itertools.zip_longest(run(*map(_held, arguments)), specs)
                return [_shown(value, spec) for value, spec in results]

        return converting

    def resize(self, shapes: dict[int, tuple[int, ...]]) -> None:
        self.inputs.update({index: self._zeros(index, shape) for index, shape in shapes.items()})
        self.slots.update({index: (a, a.dtype, a.shape) for index, a in self.inputs.items()})
        inputs = (self.inputs[index] for index in self.source.inputs)
        self.arguments[:] = [*inputs, *self._carrier.before()]
        self.results = []
        self.run: Callable[..., list[Array]] = self._run_after_resize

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
        arguments, (before, after) = self.arguments, self._fed_back
        arguments[before] = self._carrier.before()
        self.results = results = self.run(*arguments)
        self._carrier.after(results[after])

    def _variable(self, index: int) -> str | None:
        """The name of a variable tensor's state."""
        latest = self.source.tensors[index].is_variable and self.model.metadata["values"][index]
        return next((name for name, updated in self.model.variables if updated == latest), None)

    def assign(self, index: int, given: Any) -> None:
        """Set an input or a variable tensor."""
        if index in self.inputs:
            self.inputs[index][...] = self.fitting(index, given)
        elif name := self._variable(index):
            self._state[name] = np.array(
                self.fitting(index, given), _scalar_type(self._spec(index))
            )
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
            "dtype": _scalar_type(tensor.spec),
            "quantization": (scales[0], zero_points[0]) if len(scales) == 1 else (0.0, 0),
            "quantization_parameters": {
                "scales": np.array(scales, np.float32),
                "zero_points": np.resize(zero_points, len(scales)).astype(np.int32),
                "quantized_dimension": axis,
                "block_size": max(blocks.shape) if blocks else 0,
            },
            "sparsity_parameters": copy.deepcopy(tensor.sparsity),
        }


class SignatureRunner:
    """Call it with one array for each of the signature's inputs, by name."""

    def __init__(self, interpreter: Interpreter, signature_key: str | None = None) -> None:
        signatures = interpreter._file.signatures
        if signature_key is None and len(signatures) == 1:
            (signature_key,) = signatures
        if signature_key not in signatures:
            known = ", ".join(map(quote, signatures)) or "none"
            raise InvalidInputError(
                f"there is no signature {quote(signature_key)}; the model has {known}"
            )
        self._signature = signatures[signature_key]
        self._entry = interpreter._entry(self._signature.subgraph)

    def __call__(self, /, **inputs: Any) -> dict[str, Array]:
        entry, indices = self._entry, self._signature.inputs
        if inputs.keys() != indices.keys():
            wanted, given = (", ".join(map(quote, names)) for names in (indices, inputs))
            raise InvalidInputError(f"the signature's inputs are {wanted}, but it got {given}")
        if strays := [index for index in indices.values() if index not in entry.inputs]:
            raise InvalidModelError(f"the signature feeds {entry.label(strays[0])}, no input")
        arrays = {i: entry.fitting(i, inputs[name], any_shape=True) for name, i in indices.items()}
        if shapes := {i: a.shape for i, a in arrays.items() if a.shape != entry.inputs[i].shape}:
            entry.resize(shapes)
        for index, array in arrays.items():
            entry.inputs[index][...] = array
        entry.step()
        return {name: entry.array(index).copy() for name, index in self._signature.outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._entry.details(i) for name, i in self._signature.inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._entry.details(i) for name, i in self._signature.outputs.items()}


class OpResolverType(Enum):
    """LiteRT's sets of kernels. Lanewise has one set."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: object = None) -> NoReturn:
    # Clients catch the ValueError that LiteRT raises, and go on without the delegate.
    raise InvalidInputError(f"cannot load the delegate {quote(library)}: Lanewise runs on the CPU")


class Interpreter:
    """Runs a TFLite or Circle model. Use each interpreter from one thread at a time.

    The arguments are LiteRT's, in its order. Those after `num_threads` choose between its kernels,
    and have no effect here. `memory_limit` is as in `SessionOptions`.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: object = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
        *,
        memory_limit: int = 0,
        **experimental: object,
    ) -> None:
        if unknown := [name for name in experimental if not name.startswith("experimental_")]:
            raise InvalidInputError(f"Interpreter has no argument {quote(unknown[0])}")
        if isinstance(experimental_delegates, int):
            raise InvalidInputError("the third argument lists delegates; give num_threads by name")
        if experimental_delegates:
            raise UnsupportedError("delegates are not supported: Lanewise runs on the CPU")
        source = model_content if model_path is None else model_path
        if source is None or (model_path is not None and model_content is not None):
            raise InvalidInputError("give either model_path or model_content")
        self.experimental_compress_quantization_zero_points = (
            experimental_compress_quantization_zero_points
        )
        self._settings = Settings(0 if num_threads == -1 else num_threads or 0, memory_limit)
        self._opened = files.Flatbuffer(*files.content_of(source))
        self._file = self._opened.file
        self._entries: dict[int, _Entry] = {}
        self._state: State = {}
        self._main = self._entry(0)
        self._slots = self._main.slots

    def _entry(self, subgraph: int) -> _Entry:
        if subgraph not in self._entries:
            if subgraph not in range(self.num_subgraphs()):
                raise InvalidInputError(f"there is no subgraph {subgraph!r}")
            source, model = self._file.subgraphs[subgraph], self._opened.model(subgraph)
            self._entries[subgraph] = _Entry(source, model, self._settings, self._state)
        return self._entries[subgraph]

    def allocate_tensors(self) -> None:
        """Nothing needs it: the first `invoke` with new shapes plans and compiles."""

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copy `value` into an input or a variable tensor, whose dtype and shape it must have."""
        try:
            array, dtype, shape = self._slots[tensor_index]
            if value.dtype == dtype and value.shape == shape:
                array[...] = value
                return
        except (KeyError, TypeError, AttributeError):
            pass
        self._main.assign(self._main.checked(tensor_index), value)

    def invoke(self) -> None:
        main = self._main
        if main.variables:
            main.step()
        else:
            main.results = main.run(*main.arguments)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """A copy of any tensor. One that is no input or output is computed on demand."""
        entry = self._entry(subgraph_index) if subgraph_index else self._main
        try:
            return entry.results[entry.places[tensor_index]].copy()
        except (LookupError, TypeError):
            return entry.array(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor without a copy. Writing to an input's array sets it."""
        index = self._main.checked(tensor_index)
        return lambda: self._main.array(index).view()

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        """With `strict`, only the dimensions that are -1 in the shape signature may change."""
        main, size = self._main, np.asarray(tensor_size)
        index = main.checked(input_index)
        if index not in main.inputs:
            raise InvalidInputError(f"{main.label(index)} is not an input, so it cannot be resized")
        if (
            size.ndim != 1
            or len(size) > 32
            or (size.size and (size.dtype.kind not in "iu" or size.min() < 0))
        ):
            raise InvalidInputError(f"{main.label(index)} cannot take the shape {size.tolist()}")
        shape, signature = tuple(size.tolist()), main.source.tensors[index].signature
        allowed = (mark in (-1, n) for mark, n in zip(signature, shape, strict=False))
        if strict and not (len(shape) == len(signature) and all(allowed)):
            raise InvalidInputError(
                f"{main.label(index)} has the shape signature {list(signature)}, "
                f"which does not allow {list(shape)}"
            )
        if shape != main.inputs[index].shape:
            main.resize({index: shape})

    def reset_all_variables(self) -> None:
        """Go back to the state before the first `invoke`."""
        self._state.clear()

    def num_subgraphs(self) -> int:
        return len(self._file.subgraphs)

    def get_input_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.source.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.source.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        entry = self._entry(subgraph_index)
        return [entry.details(index) for index in range(len(entry.source.tensors))]

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {side: list(names) for side, names in signature.items()}
            for key, signature in self._get_full_signature_list().items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """The key may be left out if the model has one signature. All share the variables."""
        return SignatureRunner(self, signature_key)

    # These are private in LiteRT, but analysers and quantizers call them.

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {
                "inputs": dict(sorted(s.inputs.items())),
                "outputs": dict(sorted(s.outputs.items())),
            }
            for key, s in sorted(self._file.signatures.items())
        }

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        entry = self._entry(subgraph_index)
        return entry.details(entry.checked(tensor_index))

    def _get_ops_details(self) -> list[Details]:
        source = self._main.source

        def types(indices: Sequence[int]) -> list[type]:
            return [_scalar_type(source.tensors[index].spec) for index in indices if index >= 0]

        return [
            {
                "index": number,
                "op_name": operator.name.removeprefix("CUSTOM ").strip('"'),
                "inputs": np.array(operator.inputs, np.int32),
                "outputs": np.array(operator.outputs, np.int32),
                "operand_types": types(operator.inputs),
                "result_types": types(operator.outputs),
            }
            for number, operator in enumerate(source.operators)
        ]

    def _get_op_details(self, op_index: int) -> Details:
        return self._get_ops_details()[op_index]


class InterpreterWithCustomOps(Interpreter):
    """The registerers would add kernels to LiteRT. Here, an unknown operator is refused by name."""

    def __init__(self, custom_op_registerers: object = None, **arguments: Any) -> None:
        super().__init__(**arguments)
