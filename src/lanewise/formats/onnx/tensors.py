"""The tensors of an ONNX file, inside it or beside it."""

import math

import numpy as np

from lanewise.dtypes import STRING, Array, DType, from_onnx
from lanewise.errors import InvalidInputError, InvalidModelError, LimitError, printable, quote
from lanewise.formats.external import Folder
from lanewise.formats.onnx.messages import protos
from lanewise.model import strings

# Where the elements are if they are not raw bytes. Those of other types are in `int32_data`.
_FIELDS = {
    "float32": "float_data",
    "float64": "double_data",
    "int64": "int64_data",
    "uint32": "uint64_data",
    "uint64": "uint64_data",
}


def _embedded(tensor: protos.TensorProto, dtype: DType) -> Array:
    is_raw = tensor.HasField("raw_data")
    if (
        tensor.HasField("segment")
        or 1 < dtype.bits < 8
        or (dtype.compute is not dtype and not is_raw)
    ):
        from onnx import numpy_helper  # slow to import

        return numpy_helper.to_array(tensor)
    if is_raw:
        values = np.frombuffer(tensor.raw_data, dtype.numpy)
    elif field := _FIELDS.get(dtype.name):
        values = np.array(getattr(tensor, field), np.uint64 if "uint" in field else dtype.numpy)
    else:
        values = np.array(tensor.int32_data, np.int32)
    if len(values) != math.prod(tensor.dims):
        raise InvalidModelError(f"it has {len(values)} elements for the shape {list(tensor.dims)}")
    return values.astype(dtype.numpy, copy=False).reshape(tensor.dims)


def _external(tensor: protos.TensorProto, dtype: DType, folder: Folder) -> Array:
    """Read, not mapped: a session must outlive changes to its files."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    given = folder.supplied.file(location)
    available = folder.find(location).stat().st_size if given is None else len(given)
    bits = 8 if dtype.bits == 1 else dtype.bits
    needed = (math.prod(tensor.dims) * bits + 7) // 8
    offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or needed
    if length != needed or not 0 <= offset <= available - needed:
        raise InvalidModelError(
            f"it needs {needed} bytes, but names {length} at offset {offset} of "
            f"{quote(location)}, which has {available}"
        )
    folder.unpack(needed)
    if given is None:
        data = np.fromfile(folder.find(location), np.uint8, needed, offset=offset)
    else:
        data = np.frombuffer(given, np.uint8, needed, offset)
    if bits >= 8:
        return data.view(dtype.numpy).reshape(tensor.dims)
    packed = protos.TensorProto(
        data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes()
    )
    return _embedded(packed, dtype)


def _dense(tensor: protos.TensorProto, folder: Folder) -> Array:
    dtype = from_onnx(tensor.data_type)
    if min(tensor.dims, default=0) < 0:
        raise InvalidModelError(f"its shape {list(tensor.dims)} has a negative dimension")
    if dtype is STRING:
        return strings.encode(list(tensor.string_data), lasting=True).reshape(tensor.dims)
    if tensor.data_location == protos.TensorProto.EXTERNAL:
        return _external(tensor, dtype, folder)
    return _embedded(tensor, dtype)


def _sparse(tensor: protos.SparseTensorProto, folder: Folder) -> Array:
    values, indices = _dense(tensor.values, folder), _dense(tensor.indices, folder)
    folder.unpack(max(math.prod(tensor.dims), 0) * values.itemsize)
    dense = np.zeros(tensor.dims, values.dtype)
    if values.shape != indices.shape[:1]:
        raise InvalidModelError(
            f"it has values {list(values.shape)} for indices {list(indices.shape)}"
        )
    coordinates, shape = (indices.T, dense.shape) if indices.ndim == 2 else ([indices], dense.size)
    dense.reshape(-1)[np.ravel_multi_index(tuple(coordinates), shape)] = values
    return dense


def initializer(
    name: str, tensor: protos.TensorProto | protos.SparseTensorProto, folder: Folder
) -> Array:
    """The elements that the caller supplies for it, or else its own."""
    if (given := folder.supplied.initializers.get(name)) is None:
        return to_array(tensor, folder)
    typed = tensor if isinstance(tensor, protos.TensorProto) else tensor.values
    dtype = from_onnx(typed.data_type)
    array = strings.encode(given, lasting=True) if dtype is STRING else given
    if array.dtype.name != dtype.numpy.name or array.shape != tuple(tensor.dims):
        raise InvalidInputError(
            f"initializer {quote(name)} must be {dtype}{list(tensor.dims)}, "
            f"but it is given as {given.dtype.name}{list(given.shape)}"
        )
    return array.astype(dtype.numpy, copy=False)


def to_array(tensor: protos.TensorProto | protos.SparseTensorProto, folder: Folder) -> Array:
    """The tensor's elements, in memory that does not keep the parsed file alive."""
    named = tensor if isinstance(tensor, protos.TensorProto) else tensor.values
    name = f"tensor {quote(named.name)}"
    try:
        if isinstance(tensor, protos.SparseTensorProto):
            return _sparse(tensor, folder)
        return _dense(tensor, folder)
    except LimitError as error:
        raise LimitError(f"{name}: {error}") from None
    except MemoryError:
        raise LimitError(f"{name} of shape {list(tensor.dims)} does not fit in memory") from None
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise InvalidModelError(f"{name}: {printable(str(error))}") from None
