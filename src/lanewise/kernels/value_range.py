"""The scale and zero point that spread a tensor's values over uint8."""

from collections.abc import Callable

from lanewise.dtypes import FLOAT32
from lanewise.jit import (
    Int,
    Span,
    Value,
    Variable,
    ceil_div,
    concat,
    fold_lanes,
    maths,
    maximum,
    minimum,
    parallel,
    spans,
    split,
    target,
    unravel,
    volume,
    where,
)
from lanewise.kernels.views import Fused, View

CHUNK = 8192  # elements that one task takes
_UNROLL = 4


def _extremes(read: Callable[[Span], tuple[Value, Value]], start: Int, stop: Int) -> list[Value]:
    """The least and the greatest of 0 and what is read. NaN is passed over."""
    lanes = target().lanes(FLOAT32)
    lows, highs = ([Variable(0, FLOAT32, lanes) for _ in range(_UNROLL)] for _ in range(2))
    sides = [(lows, minimum), (highs, maximum)]
    for span in spans(start, stop, lanes, _UNROLL):
        for values, (bests, better) in zip(read(span), sides, strict=True):
            for best, value in zip(bests, split(values, lanes), strict=False):
                best.set(better(best.get(), span.keep(value, 0)))
    return [fold_lanes(concat([best.get() for best in bests]), better) for bests, better in sides]


def value_range(x: Fused, partial: View, scale: Fused, zero_point: Fused) -> None:
    """`partial` is [2, all the chunks of all the rows of `x`]."""
    *outer, length = x.shape
    chunks = ceil_div(length, CHUNK)
    count = volume([*outer, chunks])
    for (task,) in parallel([count], minimum(length, CHUNK)):
        *row, chunk = unravel(task, [*outer, chunks])
        stop = minimum(chunk * CHUNK + CHUNK, length)
        both = _extremes(lambda span: (value := x[*row, span], value), chunk * CHUNK, stop)
        partial[0, task], partial[1, task] = both
    low, high = _extremes(lambda span: (partial[0, span], partial[1, span]), 0, count)
    scale[()] = step = where(high == low, 1, (high - low) / 255)
    zero_point[()] = maths.rint(-low / step).astype(zero_point.dtype, saturate=True)
