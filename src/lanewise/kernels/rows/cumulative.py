"""Running totals along the last axis."""

from collections.abc import Callable

from lanewise.jit import (
    Value,
    Variable,
    constant,
    loop,
    parallel,
    scratch,
    shuffle,
    spans,
    target,
)
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.views import Fused

Combine = Callable[[Value, Value], Value]

_BAND_VECTORS = 32  # of running totals that one task keeps


def along_rows(out: Fused, x: Fused, combine: Combine, identity: float, in_order: bool) -> None:
    """Each vector is totalled in log2(lanes) steps, unless the steps must be `in_order`."""
    *outer, length = x.shape
    width = 1 if in_order else target().lanes(x.dtype)
    neutral = constant(identity, x.dtype, width)
    for row in parallel(outer, 4 * length):
        carry = Variable(identity, x.dtype)
        for span in spans(0, length, width):
            totals = x[*row, span]
            for shift in (1 << level for level in range(width.bit_length() - 1)):
                earlier = shuffle(neutral, totals, range(width - shift, 2 * width - shift))
                totals = combine(earlier, totals)
            totals = combine(carry.broadcast(width), totals)
            out[*row, span] = totals
            carry.set(totals[width - 1])


def across_rows(out: Fused, x: Fused, combine: Combine, identity: float) -> None:
    """Each lane follows a row of its own, from the last axis but one."""
    *outer, rows, length = x.shape
    width, totals_type = target().lanes(x.dtype), x.dtype.compute
    band = _BAND_VECTORS * width
    for index, first, stop in row_chunks(outer, rows, band, length):
        totals, count = scratch(totals_type, band), stop - first
        for span in spans(0, count, width):
            totals[span] = identity
        for step in loop(length):
            for span in spans(0, count, width):
                here = *index, span.at(first + span.start), step
                totals[span] = out[here] = combine(totals[span], x[here])
