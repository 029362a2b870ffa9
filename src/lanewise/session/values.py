"""What onnxruntime's interface hands out and takes besides arrays."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lanewise.dtypes import Array
from lanewise.errors import InvalidInputError, UnsupportedError, quote
from lanewise.model.graph import Port

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


def _tensor_type(dtype_name: str) -> str:
    return f"tensor({_TYPE_NAMES.get(dtype_name, dtype_name.replace('_', ''))})"


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A dimension is a size, a name, or None if unknown."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, port: Port) -> NodeArg:
        type_ = _tensor_type(port.dtype.name if port.dtype else "undefined")
        for container in reversed(port.containers):
            type_ = f"{container.removesuffix('uence')}({type_})"
        return cls(port.name, type_, [] if "sequence" in port.containers else [*(port.shape or ())])


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def _require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise UnsupportedError(f'the device is {quote(device_type)}, but Lanewise has only "cpu"')


def _dtype(element_type: Any) -> np.dtype[Any]:
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype  # onnx is slow to import

        return tensor_dtype_to_np_dtype(element_type)
    return np.dtype(element_type)  # type: ignore[no-any-return]


def _copy(source: Array, into: Array, what: str) -> None:
    if source.shape != into.shape or not np.can_cast(source.dtype, into.dtype, "equiv"):
        given, room = (f"{array.dtype}{list(array.shape)}" for array in (source, into))
        raise InvalidInputError(f"{what} is {given}, but its buffer is {room}")
    into[...] = source


class OrtValue:
    """An array under onnxruntime's name for it. It shares the array's memory."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.asarray(numpy_obj))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    def numpy(self) -> Any:
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._value, dtype, copy=copy)

    def update_inplace(self, np_arr: Array) -> None:
        _copy(np.asarray(np_arr), self._value, "the new value")

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def data_type(self) -> str:
        return _tensor_type(self._value.dtype.name)

    def data_ptr(self) -> int:
        """The address of the elements, in row-major order, aligned and in native byte order.

        If the array is not stored so, this value holds a copy that is, from now on.
        """
        if not self.is_tensor() or self._value.dtype.kind in "OSUT":
            raise InvalidInputError("only a tensor of numbers has an address")
        self._value = np.require(self._value, self._value.dtype.newbyteorder("="), ["C", "A"])
        return int(self._value.ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return int(self._value.nbytes)

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False


def _at_address(element_type: Any, shape: Sequence[int], address: int) -> Array:
    """The caller's memory, which the caller answers for."""
    dtype = _dtype(element_type)
    if dtype.kind in "OSUT" or min(shape, default=0) < 0:
        raise InvalidInputError(f"a buffer cannot hold {dtype.name}{list(shape)}")
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise InvalidInputError(f"a buffer of {size} bytes cannot be at address 0")
    return np.asarray((ctypes.c_byte * size).from_address(address)).view(dtype).reshape(shape)


class IOBinding:
    """Inputs and outputs that stay attached from run to run."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, OrtValue | None] = {}
        self._outputs: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_cpu(device_type)
        self._inputs[name] = _at_address(element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is None:
            self._buffers[name] = None
        elif element_type is None or shape is None:
            raise InvalidInputError(f"the buffer of {quote(name)} needs an element_type and shape")
        else:
            self._buffers[name] = OrtValue(_at_address(element_type, shape, buffer_ptr))

    def _run(self, run_options: object) -> None:
        if not self._buffers:
            raise InvalidInputError("no output is bound")
        inputs = {n: v.numpy() if isinstance(v, OrtValue) else v for n, v in self._inputs.items()}
        results = self._session.run(list(self._buffers), inputs, run_options)
        outputs = []
        for (name, buffer), result in zip(self._buffers.items(), results, strict=True):
            if buffer is not None:
                _copy(result, buffer.numpy(), f"output {quote(name)}")
            outputs.append(buffer or OrtValue(result))
        self._outputs = outputs

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(value.numpy()) for value in self._outputs]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """A CPU has nothing to wait for."""

    synchronize_outputs = synchronize_inputs
