"""Finds values in sorted tables."""

import math
from collections.abc import Sequence

from lanewise.dtypes import INT64, UINT64, integer
from lanewise.jit import (
    Int,
    Pointer,
    Value,
    Variable,
    any_lane,
    is_nan,
    repeat,
    require,
    spans,
    target,
    where,
)
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.views import Fused, View

MISSING = 0  # the key of NaN
NOTHING = 1  # a key that no value has, below that of any number
_CHUNK = 1024


def key_of(x: Value) -> Value:
    """An unsigned integer that compares as the float does. Both zeros have the same."""
    bits, sign = x.dtype.bits, 1 << (x.dtype.bits - 1)
    size = abs(x).view(integer(bits, signed=False))
    return where(is_nan(x), MISSING, where(x.view(integer(bits)) < 0, sign - size, size + sign))


def ranks(table: Pointer, first_step: Int, keys: Sequence[Value]) -> list[Value]:
    """How many entries are at most each key, among `2 * first_step - 1`: a power of 2 less 1.

    The searches go side by side, to hide each other's latencies.
    """
    counts = [Variable(0, target().index, key.lanes) for key in keys]
    step = Variable(first_step)
    with repeat(lambda: step > 0):
        for count, key in zip(counts, keys, strict=True):
            entry = (table + (step - 1)).gather(count.get())
            count.set(where(entry <= key, count + step, count))
        step.set(step >> 1)
    return [count.get() for count in counts]


def translate(x: Fused, keys: View, values: View, out: Fused, *, refusal: str = "") -> None:
    """`values[n + 1]` for the last n at which `keys` equals `x`, or else `values[0]`.

    `keys` are sorted uint64, one less than a power of 2 of them. With a `refusal`, all must match.
    """
    (*outer, length), (count,) = out.shape, keys.shape
    assert isinstance(count, int)
    for row, start, stop in row_chunks(outer, length, _CHUNK, 2 + int(math.log2(count))):
        width = 1 if isinstance(length, int) and length == 1 else target().lanes(INT64)
        for span in spans(start, stop, width):
            key = x[*row, span].astype(UINT64)
            (rank,) = ranks(keys.pointer, (count + 1) // 2, [key])
            is_found = keys.pointer.gather(where(rank > 0, rank - 1, 0)) == key
            if refusal:
                require(~any_lane(span.mask & ~is_found), refusal)
            out[*row, span] = values.pointer.gather(where(is_found, rank, 0))
