"""Finds values in sorted tables."""

from collections.abc import Sequence

import numpy as np

from lanewise.dtypes import INT64, UINT64, Array, integer
from lanewise.jit import (
    Int,
    Pointer,
    Value,
    Variable,
    any_lane,
    fold_lanes,
    is_nan,
    is_static,
    maximum,
    minimum,
    repeat,
    require,
    spans,
    target,
    volume,
    when,
    where,
)
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.views import Fused, View

MISSING = 0  # the key of NaN
NOTHING = 1  # a key that no value has, below that of any number
_CHUNK, _COST = 1024, 16


def key_of(x: Value) -> Value:
    """An unsigned integer that compares as the float does. Both zeros have the same."""
    bits, sign = x.dtype.bits, 1 << (x.dtype.bits - 1)
    size = abs(x).view(integer(bits, signed=False))
    return where(is_nan(x), MISSING, where(x.view(integer(bits)) < 0, sign - size, size + sign))


def as_heap(keys: Array) -> Array:
    """Sorted keys as a full search tree: the root is entry 1, and entry n has 2n and 2n + 1 below.

    The largest key of the dtype fills it up.
    """
    size = 1 << len(keys).bit_length()
    padded = np.full(size, ~keys.dtype.type(0))
    padded[1 : len(keys) + 1] = keys
    levels = (padded[size >> n :: size >> (n - 1)] for n in range(1, size.bit_length()))
    return np.concatenate([padded[:1], *levels])


def ranks(heap: Pointer, size: Int, keys: Sequence[Value]) -> list[Value]:
    """How many entries are at most each key. Searches side by side hide each other's latencies."""
    index = target().index
    entries, level = [Variable(1, index, key.lanes) for key in keys], Variable(1)
    with repeat(lambda: level < size):
        for entry, key in zip(entries, keys, strict=True):
            entry.set(entry + entry + (heap.gather(entry.get()) <= key).astype(index))
        level += level
    return [entry - size for entry in entries]


def translate(x: Fused, heap: View, keys: View, values: View, out: Fused, refusal: str) -> None:
    """`values[n + 1]` for the last n at which `keys` equals `x`, or else `values[0]`.

    `keys` are sorted uint64, and `heap` is made of them. With a `refusal`, all must be found:
    it takes the flat position of one that is not.
    """
    (*outer, length), (size,) = out.shape, heap.shape
    width = 1 if is_static(length, 1) else target().lanes(INT64)
    for row, start, stop in row_chunks(outer, length, _CHUNK, _COST):
        for span in spans(start, stop, width):
            key = x[*row, span].astype(UINT64)
            rank = minimum(ranks(heap.pointer, size, [key])[0], keys.shape[0])
            is_found = keys.pointer.gather(maximum(rank - 1, 0)) == key
            if refusal:
                with when(any_lane(is_absent := span.mask & ~is_found)):
                    first = fold_lanes(where(is_absent, span.positions(), stop), minimum)
                    before = (place * volume(out.shape[a + 1 :]) for a, place in enumerate(row))
                    require(False, refusal, sum(before, first))
            out[*row, span] = values.pointer.gather(where(is_found, rank, 0))
