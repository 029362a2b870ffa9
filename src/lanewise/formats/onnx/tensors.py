"""The tensors of an ONNX file, inside it or beside it."""

import math

import numpy as np
import onnx
from onnx import numpy_helper

from lanewise.dtypes import STRING, Array, DType, from_onnx
from lanewise.errors import InvalidModelError, LimitError, printable, quote
from lanewise.formats.external import Folder
from lanewise.model import strings


def _external(tensor: onnx.TensorProto, dtype: DType, folder: Folder) -> Array:
    """Read, not mapped: a session must outlive changes to its files."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = folder.find(entries.get("location", ""))
    bits = 8 if dtype.bits == 1 else dtype.bits
    needed, available = (math.prod(tensor.dims) * bits + 7) // 8, path.stat().st_size
    offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or needed
    if length != needed or not 0 <= offset <= available - needed:
        raise InvalidModelError(
            f"it needs {needed} bytes, but names {length} at offset {offset} of "
            f"{quote(entries['location'])}, which has {available}"
        )
    folder.unpack(needed)
    data = np.fromfile(path, np.uint8, needed, offset=offset)
    if bits >= 8:
        return data.view(dtype.numpy).reshape(tensor.dims)
    packed = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
    return numpy_helper.to_array(packed)


def _dense(tensor: onnx.TensorProto, folder: Folder) -> Array:
    dtype = from_onnx(tensor.data_type)
    if min(tensor.dims, default=0) < 0:
        raise InvalidModelError(f"its shape {list(tensor.dims)} has a negative dimension")
    if dtype is STRING:
        return strings.encode(list(tensor.string_data), lasting=True).reshape(tensor.dims)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return _external(tensor, dtype, folder)
    return numpy_helper.to_array(tensor)


def _sparse(tensor: onnx.SparseTensorProto, folder: Folder) -> Array:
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


def to_array(tensor: onnx.TensorProto | onnx.SparseTensorProto, folder: Folder) -> Array:
    """The tensor's elements, in memory that does not keep the parsed file alive."""
    named = tensor if isinstance(tensor, onnx.TensorProto) else tensor.values
    name = f"tensor {quote(named.name)}"
    try:
        if isinstance(tensor, onnx.SparseTensorProto):
            return _sparse(tensor, folder)
        return _dense(tensor, folder)
    except LimitError as error:
        raise LimitError(f"{name}: {error}") from None
    except MemoryError:
        raise LimitError(f"{name} of shape {list(tensor.dims)} does not fit in memory") from None
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise InvalidModelError(f"{name}: {printable(str(error))}") from None
