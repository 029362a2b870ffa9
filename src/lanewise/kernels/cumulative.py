"""Running totals along the last axis."""

from collections.abc import Callable

from lanewise.jit import (
    Span,
    Value,
    Variable,
    as_value,
    ceil_div,
    constant,
    loop,
    minimum,
    parallel,
    shuffle,
    spans,
    target,
)
from lanewise.kernels.views import Fused

Combine = Callable[[Value, Value], Value]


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
    width = 2 * target().lanes(x.dtype) if target().vector_bytes else 1
    for *index, group in parallel([*outer, ceil_div(rows, width)], 2 * width * length):
        span = Span(group * width, width, as_value(minimum(rows - group * width, width)))
        totals = Variable(identity, x.dtype, width)
        for step in loop(length):
            totals.set(combine(totals.get(), x[*index, span, step]))
            out[*index, span, step] = totals.get()
