"""The elements in a buffer: plain, several to a byte, sparse, or strings."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lanewise.dtypes import Array
from lanewise.errors import InvalidModelError
from lanewise.formats.tflite.schema import name_of, numbers
from lanewise.model import strings
from lanewise.model.constants import Constant
from lanewise.model.tensor_spec import TensorSpec

# Each is unpacked to a byte: its dtype then, and its bits in the file.
PACKED = {"int2": ("int8", 2), "int4": ("int8", 4), "uint4": ("uint8", 4)}
Sparsity = dict[str, Any]  # as LiteRT's interpreter reports it


def _unpacked(data: Array, dtype: str, bits: int, count: int) -> Array:
    """The lowest bits come first."""
    fields = np.stack([data << shift for shift in range(8 - bits, -1, -bits)], -1)
    return np.asarray(fields.view(dtype).reshape(-1)[:count] >> 8 - bits)


def _strings(data: Array, count: int) -> Array:
    """Their number, where each starts and where the last ends, and then their bytes."""
    header = data[: 4 * (count + 2)]
    if len(header) == 4 * (count + 2):
        stated, *ends = header.view("<i4").tolist()
        if (
            stated == count
            and ends == sorted(ends)
            and len(header) <= ends[0] <= ends[-1] <= len(data)
        ):
            texts = [data[a:b].tobytes() for a, b in itertools.pairwise(ends)]
            return strings.encode(texts, lasting=True)
    raise InvalidModelError(f"its buffer does not hold {count} strings")


def sparsity_of(table: Any) -> Sparsity:
    def level(dimension: Any) -> dict[str, Any]:
        if name_of("DimensionType", dimension.format) == "DENSE":
            return {"format": 0, "dense_size": dimension.denseSize}
        segments, indices = (
            np.array(numbers(vector and vector.values), np.int32)
            for vector in (dimension.arraySegments, dimension.arrayIndices)
        )
        return {"format": dimension.format, "array_segments": segments, "array_indices": indices}

    return {
        "traversal_order": np.array(numbers(table.traversalOrder), np.int32),
        "block_map": np.array(numbers(table.blockMap), np.int32),
        "dim_metadata": [level(dimension) for dimension in table.dimMetadata or ()],
    }


def _sparse(sparsity: Sparsity, shape: tuple[int, ...]) -> tuple[int, Callable[[], Array]]:
    """How many elements are stored, and a function that gives their places in the dense tensor.

    The levels of the traversal are the axes, counted in blocks, and then those of a block.
    """
    order, blocked = sparsity["traversal_order"].tolist(), sparsity["block_map"].tolist()
    levels, sizes = sparsity["dim_metadata"], list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    misfit = InvalidModelError(f"its sparse layout does not fit the shape {list(shape)}")
    if sorted(order) != list(range(len(shape) + len(blocked))) or len(levels) != len(order):
        raise misfit
    for axis in blocked:
        block = levels[order.index(len(sizes))].get("dense_size", 0)
        if not (0 <= axis < len(shape) and block > 0 and sizes[axis] % block == 0):
            raise misfit
        sizes, strides = [*sizes, block], [*strides, strides[axis]]
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block
    count = 1
    for axis, level in zip(order, levels, strict=True):
        if level["format"] == 0:
            fits, count = level["dense_size"] == sizes[axis], count * sizes[axis]
        else:
            starts, indices = level["array_segments"], level["array_indices"]
            fits = level["format"] == 1 and len(starts) == count + 1 and starts[0] == 0
            fits = fits and starts[-1] == len(indices) and np.all(starts[:-1] <= starts[1:])
            fits, count = fits and np.all((indices >= 0) & (indices < sizes[axis])), len(indices)
        if not fits:
            raise misfit

    def places() -> Array:
        found = np.zeros(1, np.int64)
        for axis, level in zip(order, levels, strict=True):
            if level["format"] == 0:
                found = np.add.outer(found, np.arange(sizes[axis]) * strides[axis]).reshape(-1)
            else:
                steps = level["array_indices"].astype(np.int64) * strides[axis]
                found = np.repeat(found, np.diff(level["array_segments"])) + steps
        return found

    return count, places


def constant(key: str, data: Array, kind: str, spec: TensorSpec, sparsity: Sparsity) -> Constant:
    """`kind` is the type in the file. The dense array is made when it is needed."""
    dtype, shape = spec.type, spec.shape
    count, places = _sparse(sparsity, shape) if sparsity else (math.prod(shape), None)
    bits = PACKED[kind][1] if kind in PACKED else 8 * dtype.itemsize
    elements: Callable[[], Array]
    if kind == "string":
        elements = _strings(data, count).view
    elif data.size != (needed := -(-count * bits // 8)):
        raise InvalidModelError(
            f"{kind}{list(shape)} takes {needed} bytes, but its buffer has {data.size}"
        )
    elif kind in PACKED:
        elements = partial(_unpacked, data, spec.dtype, bits, count)
    else:
        elements = partial(data.astype if kind == "bool" else data.view, dtype.numpy)

    def dense() -> Array:
        if places is None:
            return elements().reshape(shape)
        array = np.zeros(shape, dtype.numpy)
        array.reshape(-1)[places()] = elements()
        return array

    return Constant(key, dtype, shape, dense)
