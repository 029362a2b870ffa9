"""Weighted sums of looked-up elements: the kernels of Resize, Col2Im and DeformConv."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from lanewise.dtypes import INT32, DType
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    any_lane,
    as_value,
    ceil_div,
    either,
    fma,
    fold_lanes,
    iota,
    is_static,
    loop,
    maximum,
    minimum,
    scratch,
    spans,
    target,
    where,
)
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.permuting import can_pick, pick
from lanewise.kernels.views import Fused, Index, View

_UNROLLED_TAPS = 4
_LINES = 128  # that one task takes, and that share its look at their positions
_CHUNK = 4096  # elements of a long row that one task takes


class Taps(NamedTuple):
    """A table with one value for each output element and tap. The taps lie `step` apart."""

    first: View
    step: Int

    def at(self, tap: Int, index: Index) -> Value:
        view = self.first
        return View(view.shape, view.strides, view.pointer + tap * self.step)[index]


# For a span, each tap's position and weight.
_Lookup: TypeAlias = Callable[[Span], Iterable[tuple[Value, Value | None]]]


class Sampling(NamedTuple):
    """How one axis is sampled. Without weights there is one tap."""

    positions: Taps
    weights: Taps | None
    taps: Int

    def lookup(self, row: list[Int]) -> _Lookup:
        """A few taps that hold for a whole row are loaded now, and others for each span."""
        positions, weights, taps = self
        few = range(taps) if isinstance(taps, int) and taps <= _UNROLLED_TAPS else None

        def load(tap: Int, span: Span) -> tuple[Value, Value | None]:
            varies = not is_static(positions.first.strides[-1], 0)
            position = positions.at(tap, (*row, span) if varies else row)
            return position, weights.at(tap, (*row, span)) if weights else None

        if few and all(is_static(t.first.strides[-1], 0) for t in (positions, weights) if t):
            loaded = [load(tap, Span(0, 1)) for tap in few]
            return lambda span: [
                (p, w if w is None else w.broadcast(span.width)) for p, w in loaded
            ]
        return lambda span: (load(tap, span) for tap in few or loop(taps))


def summed(
    lookups: Sequence[_Lookup], fetch: Callable[..., Value], span: Span, dtype: DType, *at: Value
) -> Value:
    """`fetch` takes a position for each axis. A tap of weight 0 adds nothing, even of a NaN."""
    if not lookups:
        return fetch(*at)
    total = Variable(as_value(0, dtype), lanes=span.width)
    for position, weight in lookups[-1](span):
        value = summed(lookups[:-1], fetch, span, dtype, position, *at)
        if weight is None:
            return value
        total.set(where(weight == 0, total, fma(weight, value.astype(dtype), total)))
    return total.get()


def _indices(positions: Sequence[Value]) -> list[Value]:
    return [position.astype(target().index) for position in positions]


def resample(out: Fused, x: Fused, samplings: Sequence[Sampling]) -> None:
    """out[i] = sum over taps of weight * x[position, i], with a sum and a position for each axis.

    The positions hold for a whole row of `out`.
    """
    *outer, width = out.shape

    def fetch(place: Sequence[Int | Span], *at: Value) -> Value:
        return x.starting_at(_indices(at))[*[0] * len(at), *place]

    cost = math.prod(each.taps for each in samplings) * 2
    for row, start, stop in row_chunks(outer, width, _CHUNK, cost):
        lookups = [each.lookup(row) for each in samplings]
        for span in spans(start, stop, target().lanes(out.dtype)):
            out[*row, span] = summed(lookups, partial(fetch, [*row, span]), span, out.dtype)


def _find_windows(
    lookup: _Lookup, starts: Pointer, chunk: Iterable[Span], first: Int, size: int, length: Int
) -> Value:
    """Whether each span's positions lie among `size` elements. It lists where those start."""
    all_near = Variable(True)
    for span in chunk:
        least, most = Variable(INT32.largest, INT32, span.width), Variable(0, INT32, span.width)
        for position, _ in lookup(span):
            least.set(minimum(least.get(), span.keep(position, INT32.largest)))
            most.set(maximum(most.get(), position))
        last_start = as_value(maximum(length - size, 0)).astype(INT32)
        start = minimum(fold_lanes(least.get(), minimum), last_start)
        starts[as_value(span.start - first) >> (span.width.bit_length() - 1)] = start
        all_near.set(all_near & ~any_lane(most - start >= size))
    return all_near.get()


def resample_lines(out: Fused, x: View, samplings: Sequence[Sampling], *, vectors: int) -> None:
    """The same, where the first axis's positions differ between lanes, but not between rows.

    If those of each span lie within so many `vectors`, they are picked from registers.
    """
    (*outer, height, width), length = out.shape, x.shape[0]
    lanes = min(target().lanes(out.dtype), target().lanes(INT32))
    is_line = is_static(x.strides[0], 1) and is_static(x.strides[-1], 0)

    def gathered(place: Sequence[Int], span: Span, positions: Value, *at: Value) -> Value:
        line = x.at([0, *_indices(at), *place, span])
        if is_line:
            return line.gather(positions)
        across = span.keep(iota(lanes, target().index), 0) * x.strides[-1]
        return line.gather(positions.astype(target().index) * x.strides[0] + across)

    def picked(place: Sequence[Int], start: Value, positions: Value, *at: Value) -> Value:
        window = x.at([*_indices([start, *at]), *place])
        return pick(window, length, vectors, positions - start)

    blocks, cost = [*outer, ceil_div(height, _LINES)], math.prod(each.taps for each in samplings)
    for (*index, block), first, stop in row_chunks(
        blocks, width, _CHUNK, minimum(height, _LINES) * cost * 2
    ):
        along = samplings[0].lookup([*index, 0])
        all_near: Value | bool = is_line and can_pick(x.dtype, lanes)
        if all_near:
            starts, is_long = scratch(INT32, _CHUNK // lanes), length > vectors * lanes
            chunk = spans(first, where(is_long, stop, first), lanes)
            all_near = _find_windows(along, starts, chunk, first, vectors * lanes, length)
        for is_near in either(all_near):
            for row in loop(block * _LINES, minimum(block * _LINES + _LINES, height)):
                place = [*index, row]
                lookups = [along, *(each.lookup(place) for each in samplings[1:])]
                for span in spans(first, stop, lanes):
                    fetch = partial(gathered, place, span)
                    if is_near:
                        number = as_value(span.start - first) >> (lanes.bit_length() - 1)
                        fetch = partial(picked, place, where(is_long, starts[number], 0))
                    out[*place, span] = summed(lookups, fetch, span, out.dtype)
