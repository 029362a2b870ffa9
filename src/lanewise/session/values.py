"""What onnxruntime's interface hands out and takes besides arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.dtypes import BY_ONNX_CODE, STRING, Array, from_numpy, from_onnx
from lanewise.errors import InvalidInputError
from lanewise.model.graph import Port
from lanewise.runtime.bound import check_room
from lanewise.session.devices import OrtMemoryInfo, require_cpu

_TYPE_NAMES = {"float32": "float", "float64": "double"}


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
            keys = f"{port.key_dtype}," if container == "map" else ""
            type_ = f"{container.removesuffix('uence')}({keys}{type_})"
        return cls(port.name, type_, [] if "sequence" in port.containers else [*(port.shape or ())])

    @classmethod
    def deferred(cls, name: str, port: Callable[[], Port]) -> NodeArg:
        """One that calls `port` when its type or shape is first read."""
        argument = object.__new__(cls)
        vars(argument).update(name=name, _port=port)
        return argument

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ("type", "shape"):
                vars(self).update(vars(NodeArg.of(self._port())))
            return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeArg, (self.name, self.type, self.shape)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def numpy_dtype(element_type: Any) -> np.dtype[Any]:
    if isinstance(element_type, int):
        dtype = from_onnx(element_type)
        return np.dtype(object) if dtype is STRING else dtype.numpy
    return np.dtype(element_type)  # type: ignore[no-any-return]


def _from_capsule(capsule: object) -> Array:
    exporter: Any = SimpleNamespace(__dlpack__=lambda **_: capsule)
    array = np.from_dlpack(exporter)
    # NumPy will not write where a capsule has no flag to allow it, but outputs are bound this way.
    writable = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=writable, owner=array))


class OrtValue:
    """An array under onnxruntime's name for it. It shares the array's memory."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.asarray(numpy_obj))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        """The same bits as another type, such as uint16 as bfloat16.

        Types under 8 bits are packed at the start of the array, and are unpacked into a copy.
        """
        dtype, data = from_onnx(onnx_element_type), np.asarray(data)
        if dtype is STRING or data.dtype.kind in "OSUT" or data.itemsize != dtype.itemsize:
            raise InvalidInputError(f"an array of {data.dtype.name} cannot be read as {dtype}")
        data = data.astype(data.dtype.newbyteorder("="), copy=False)
        if 1 < dtype.bits < 8 and data.dtype != dtype.numpy:
            bits = np.unpackbits(
                data.ravel().view(np.uint8), None, data.size * dtype.bits, "little"
            )
            codes = np.packbits(bits.reshape(-1, dtype.bits), 1, bitorder="little")
            data = codes.reshape(data.shape)
        return cls(data.view(dtype.numpy))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, numpy_dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, is_bool_tensor: bool = False) -> OrtValue:
        """Shares the memory of a tensor of another library, or of a DLPack capsule."""
        try:
            array = np.from_dlpack(data) if hasattr(data, "__dlpack__") else _from_capsule(data)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            given = type(data).__name__
            raise InvalidInputError(f"cannot take a {given} through DLPack: {error}") from None
        return cls(array.view(np.bool_) if is_bool_tensor and array.itemsize == 1 else array)

    def __dlpack__(self, **request: Any) -> Any:
        self.data_ptr()
        return self._value.__dlpack__(**request)

    to_dlpack = __dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # DLPack's number for the CPU

    def _get_c_value(self) -> OrtValue:
        """Clients reach through onnxruntime's wrapper for the methods of its native value."""
        return self

    _ortvalue = property(_get_c_value)

    def numpy(self) -> Any:
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._value, dtype, copy=copy)

    def update_inplace(self, np_arr: Array | OrtValue) -> None:
        check_room(self._value, source := np.asarray(np_arr), "the new value")
        self._value[...] = source

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def data_type(self) -> str:
        text = _tensor_type(BY_ONNX_CODE[self.element_type()].name)
        return f"seq({text})" if self.is_tensor_sequence() else text

    def element_type(self) -> int:
        """The number of the elements' type in `onnx.TensorProto`."""
        array = self._value[0] if self.is_tensor_sequence() and self._value else self._value
        if not isinstance(array, np.ndarray):
            raise InvalidInputError("this value holds no tensor, so it has no element type")
        dtype = STRING if array.dtype.kind in "OSUT" else from_numpy(array.dtype)
        return next(code for code, known in BY_ONNX_CODE.items() if known is dtype)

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


class OrtValueVector(list[OrtValue]):
    def push_back(self, value: Any, is_bool_tensor: bool = False) -> None:
        """Add an OrtValue, or what `OrtValue.from_dlpack` takes."""
        is_ours = isinstance(value, OrtValue)
        self.append(value if is_ours else OrtValue.from_dlpack(value, is_bool_tensor))

    def element_type_at(self, index: int) -> int:
        return self[index].element_type()

    def dlpack_at(self, index: int) -> Any:
        return self[index].to_dlpack()

    def to_dlpacks(self, to_tensor: Callable[[Any], Any] | None) -> list[Any]:
        capsules = [value.to_dlpack() for value in self]
        return capsules if to_tensor is None else [*map(to_tensor, capsules)]

    def reserve(self, size: int = 0) -> None:
        """A list manages its own room."""

    shrink_to_fit = reserve


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise InvalidInputError(f"there are {len(src)} values for {len(dst)} destinations")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)
