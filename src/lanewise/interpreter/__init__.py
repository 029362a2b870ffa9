"""TFLite and Circle models, through LiteRT's interface."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NoReturn

import numpy as np

from lanewise.dtypes import Array
from lanewise.errors import InvalidInputError, InvalidModelError, UnsupportedError, listed, quote
from lanewise.formats import files
from lanewise.interpreter.entry import Details, Entry, scalar_type
from lanewise.model.limits import MOST_RANK
from lanewise.runtime import native
from lanewise.runtime.bound import labels
from lanewise.runtime.settings import Precision, Settings
from lanewise.runtime.state import State


class SignatureRunner:
    """Call it with one array for each of the signature's inputs, by name."""

    def __init__(self, interpreter: Interpreter, signature_key: str | None = None) -> None:
        signatures = interpreter._file.signatures
        if signature_key is None and len(signatures) == 1:
            (signature_key,) = signatures
        if signature_key not in signatures:
            raise InvalidInputError(
                f"there is no signature {quote(signature_key)}; the model has {listed(signatures)}"
            )
        self._signature = signatures[signature_key]
        self._entry = interpreter._entry(self._signature.subgraph)

    def _fitting(self, inputs: dict[str, Any]) -> dict[int, Array]:
        """The inputs by their tensors, which now have their shapes."""
        entry, indices = self._entry, self._signature.inputs
        if inputs.keys() != indices.keys():
            wanted, given = (listed(names, len(names)) for names in (indices, inputs))
            raise InvalidInputError(f"the signature's inputs are {wanted}, but it got {given}")
        if strays := [index for index in indices.values() if index not in entry.inputs]:
            raise InvalidModelError(f"the signature feeds {entry.label(strays[0])}, no input")
        arrays = {i: entry.fitting(i, inputs[name], any_shape=True) for name, i in indices.items()}
        if shapes := {i: a.shape for i, a in arrays.items() if a.shape != entry.inputs[i].shape}:
            entry.resize(shapes)
        return arrays

    def __call__(self, /, **inputs: Any) -> dict[str, Array]:
        entry = self._entry
        for index, array in self._fitting(inputs).items():
            entry.fill(index, array)
        entry.step()
        return {name: entry.take(i) for name, i in self._signature.outputs.items()}

    def run_into(self, buffers: Mapping[str, Array], /, **inputs: Any) -> dict[str, Array]:
        """A call that copies no input, and computes the outputs named in `buffers` in those.

        An array that is given as both an input and a buffer, as a cache is, is updated in place.
        """
        entry, outputs = self._entry, self._signature.outputs
        if unknown := [name for name in buffers if name not in outputs]:
            raise InvalidInputError(
                f"the signature has no output {listed(unknown)}; it has {listed(outputs)}"
            )
        if strays := [index for index in outputs.values() if index not in entry.places]:
            raise InvalidModelError(f"the signature gives {entry.label(strays[0])}, no output")
        if not all(isinstance(buffer, np.ndarray) for buffer in buffers.values()):
            raise InvalidInputError("each buffer must be a NumPy array")
        bound = {outputs[name]: np.asarray(buffer) for name, buffer in buffers.items()}
        if len(bound) < len(buffers):
            raise InvalidInputError("two of the buffers are for the same tensor")
        results = entry.step_into(self._fitting(inputs), bound, self._label)
        return {name: results[entry.places[index]] for name, index in outputs.items()}

    def _label(self, number: int) -> str:
        source, signature = self._entry.source, self._signature
        sides = (signature.outputs, source.outputs), (signature.inputs, source.inputs)
        named = (({i: name for name, i in names.items()}, indices) for names, indices in sides)
        return labels(*([names.get(i, "") for i in indices] for names, indices in named))(number)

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
    and have no effect here. `memory_limit` and `precision` are as in `SessionOptions`.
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
        precision: Precision = "float32",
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
        threads = 0 if num_threads == -1 else num_threads or 0
        native.prepare()
        self._opened = files.Flatbuffer(*files.content_of(source))
        self._settings = Settings(threads, memory_limit, precision=precision)
        self._file = self._opened.file
        self._entries: dict[int, Entry] = {}
        self._state: State = {}
        self._main = self._entry(0)
        self._slots = self._main.slots

    def _entry(self, subgraph: int) -> Entry:
        if subgraph not in self._entries:
            if subgraph not in range(self.num_subgraphs()):
                raise InvalidInputError(f"there is no subgraph {subgraph!r}")
            source, model = self._file.subgraphs[subgraph], self._opened.model(subgraph)
            self._entries[subgraph] = Entry(source, model, self._settings, self._state)
        return self._entries[subgraph]

    def allocate_tensors(self) -> None:
        """Nothing needs it: the first `invoke` with new shapes plans and compiles."""

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copy `value` into an input or a variable tensor, whose dtype and shape it must have."""
        try:
            array, dtype, shape, is_plain = self._slots[tensor_index]
            if value.dtype == dtype and value.shape == shape:
                if is_plain:
                    array[...] = value
                else:
                    self._main.fill(tensor_index, value)
                return
        except (KeyError, TypeError, AttributeError):
            pass
        self._main.assign(self._main.checked(tensor_index), value)

    def invoke(self) -> None:
        main = self._main
        if main.repeated:
            main.results = main.run(*main.repeated)
        else:
            main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """A copy of any tensor. One that is no input or output is computed on demand."""
        entry = self._entry(subgraph_index) if subgraph_index else self._main
        try:
            if (array := entry.results[entry.places[tensor_index]]).nbytes < entry.least_taken:
                return array.copy()
        except (LookupError, TypeError):
            pass
        return entry.take(tensor_index)

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor without a copy. Writing to an input's array sets it."""
        index = self._main.checked(tensor_index)
        return lambda: self._main.view(index)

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
            or len(size) > MOST_RANK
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
            return [scalar_type(source.tensors[index].spec) for index in indices if index >= 0]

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
