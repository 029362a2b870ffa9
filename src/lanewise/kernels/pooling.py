"""Pooling over sliding windows. The kernels read their input in place, without borders."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from lanewise.dtypes import INT32, UINT32
from lanewise.jit import (
    Int,
    Span,
    Value,
    Variable,
    as_value,
    ceil_div,
    clamp,
    concat,
    either,
    iota,
    loop,
    maximum,
    minimum,
    spans,
    target,
    volume,
    when,
    where,
)
from lanewise.jit.memory import Masked
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.sizes import open_sizes
from lanewise.kernels.views import Fused, View

Pair: TypeAlias = Callable[[Value, Value], Value]

MOST_UNROLLED = 13  # taps along one axis
_UNROLLED = 4  # taps down a column
_TILE = 4  # neighbouring windows, which share what they read
_MOST_TILE = 5  # where that suits a fixed length
_WINDOWS = 60  # along one axis, that one task takes
_SHALLOW = 3  # vectors of channels, up to which windows away from the borders get their own code
_CHUNK = 4096  # elements of a flat run that one task takes


class Slide(NamedTuple):
    """How windows move along one axis. By default it is only walked."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: Any = 0  # the padding: a size while planning, and an `Int` here
    overhangs: bool = False  # whether any window may reach past the axis

    def start(self, output: Int) -> Int:
        before: Int = self.before
        return output * self.stride - before

    def taps_below(self, start: Int, limit: Int) -> Int:
        """How many taps of the window at `start` lie below `limit`."""
        return minimum(
            (maximum(limit - start, 0) + (self.dilation - 1)) // self.dilation, self.size
        )

    def within(self, output: Int, length: Int) -> tuple[Value, Int]:
        """The first tap that lies on the axis, and how many do. If none, a valid position."""
        start = self.start(output)
        if not self.overhangs:
            return as_value(start), self.size
        skipped = self.taps_below(start, 0)
        first = clamp(as_value(start + skipped * self.dilation), 0, length - 1)
        return first, self.taps_below(start, length) - skipped

    def later_taps(self, count: Int) -> Iterable[Int]:
        """The distances of the taps after the first."""
        count = 1 if self.size == 1 else count
        numbers = (
            range(1, count) if isinstance(count, int) and count <= _UNROLLED else loop(1, count)
        )
        return (number * self.dilation for number in numbers)


def _lanes(out: Fused, x: Fused | View) -> int:
    views = (*out.views, *(x.views if isinstance(x, Fused) else [x]))
    return min(target().lanes(dtype) for dtype in (x.dtype, *(view.dtype for view in views)))


def _tile(slide: Slide, length: Int) -> list[list[int]]:
    """The positions that each of a few windows reads, so that a row takes the fewest reads."""

    def reads(windows: list[list[int]]) -> int:
        return len(set().union(*windows))

    taps = range(0, slide.size * slide.dilation, slide.dilation)
    most = _MOST_TILE if isinstance(length, int) else _TILE
    tiles = [
        [[number * slide.stride + tap for tap in taps] for number in range(count)]
        for count in range(1, (most if target().caches else 1) + 1)
        if _WINDOWS % count == 0
    ]
    fitting = [tile for tile in tiles if reads(tile) <= target().registers * 3 // 4] or tiles[:1]
    row = length if isinstance(length, int) else _WINDOWS
    return min(fitting, key=lambda tile: ceil_div(row, len(tile)) * (reads(tile) + 1))


@open_sizes(lambda *_: {0: [0], 1: [0]})
def pool(out: Fused, x: Fused, down: Slide, across: Slide, pair: Pair, identity: float) -> None:
    """Both are [..., height, width, lanes]. Columns are pooled first, and then those across."""
    (*outer, length, depth), (*_, height, width, _) = out.shape, x.shape
    windows, lanes = _tile(across, length), _lanes(out, x)
    reached, overhangs = sorted(set().union(*windows)), down.overhangs or across.overhangs
    is_shallow = target().threaded and isinstance(depth, int) and depth <= _SHALLOW * lanes
    cost = depth * (down.size + across.size)
    for (*index, row), first, last in row_chunks(outer, length, _WINDOWS, cost):
        top, count = down.within(row, height)
        for place in loop(first, last, len(windows)):
            left = as_value(across.start(place))
            is_whole = (left >= 0) & (left + reached[-1] < width) & (place + len(windows) <= length)
            for is_inner in either(is_shallow and is_whole & (count == down.size)):
                columns = [left + offset for offset in reached]
                inside = [
                    is_inner or not overhangs or (c >= 0) & (c < width) & (count > 0)
                    for c in columns
                ]
                columns = columns if is_inner else [clamp(c, 0, width - 1) for c in columns]
                sources = [x.starting_at([*index, top, column]) for column in columns]
                for span in spans(0, depth, lanes, unroll=max(_TILE // len(reached), 1)):
                    taps = down.later_taps(down.size if is_inner else count)
                    totals = _down_columns(sources, taps, span, pair)
                    values = {
                        offset: where(is_inside, total, identity)
                        for offset, total, is_inside in zip(reached, totals, inside, strict=True)
                    }
                    for number, window in enumerate(windows):
                        pooled = functools.reduce(pair, [values[offset] for offset in window])
                        with when(is_inner or number == 0 or place + number < length):
                            out[*index, row, place + number, span] = pooled


def _down_columns(
    sources: Sequence[Fused], taps: Iterable[Int], span: Span, pair: Pair
) -> list[Value]:
    zeros = [0] * (len(sources[0].shape) - 3)
    totals = [Variable(source[*zeros, 0, 0, span]) for source in sources]
    for tap in taps:
        for total, source in zip(totals, sources, strict=True):
            total.set(pair(total.get(), source[*zeros, tap, 0, span]))
    return [total.get() for total in totals]


def _flat(x: View, lanes: int, is_within: bool, at: Int) -> Value:
    """A vector of the dense `x`, across the ends of its rows. Lanes outside `x` hold anything."""
    if is_within:
        return x.pointer[Span(at, lanes)]
    if lanes > 1 and target().has("avx2") and target().masks(x.dtype):
        return x.pointer[Masked.within(at, lanes, volume(x.shape))]
    return x.pointer.gather(clamp(iota(lanes, target().index) + at, 0, volume(x.shape) - 1))


def pool_rows(
    out: Fused, x: View, down: Slide, across: Slide, pair: Pair, identity: float, *, lanes: int
) -> None:
    """Both are [..., height, width], and `x` is dense. Lanes lie along a row of windows.

    The columns that those cover are pooled first, and then shuffled into a vector for each tap.
    """
    (*outer, length), (*_, height, width) = out.shape, x.shape
    lanes = min(lanes, _lanes(out, x))
    reach = (lanes - 1) * across.stride + (across.size - 1) * across.dilation + 1
    offsets = range(0, reach, lanes)
    cost = down.size * across.stride + across.size
    for (*index, row), start, stop in row_chunks(outer, length, _CHUNK, cost):
        top, count = down.within(row, height)
        origin, step = x.locate([*index, top])[0], down.dilation * width
        for span in spans(start, stop, lanes):
            left = as_value(across.start(span.start))
            at, totals = origin + left, [Variable(0, x.dtype, lanes) for _ in offsets]
            end = at + maximum(count - 1, 0) * step + len(offsets) * lanes
            for is_within in either((at >= 0) & (end <= volume(x.shape))):
                for offset, total in zip(offsets, totals, strict=True):
                    total.set(_flat(x, lanes, is_within, at + offset))
                for tap in down.later_taps(count):
                    for offset, total in zip(offsets, totals, strict=True):
                        total.set(
                            pair(total.get(), _flat(x, lanes, is_within, at + tap * width + offset))
                        )
            parts = [total.get() for total in totals]
            columns = concat(
                parts + parts[:1] * ((1 << (len(parts) - 1).bit_length()) - len(parts))
            )
            firsts = iota(lanes, UINT32) * across.stride + left.astype(UINT32)
            limit = where(count > 0, width, 0).astype(UINT32)
            taps = (
                where(
                    not (down.overhangs or across.overhangs) or firsts + tap < limit,
                    columns[tap : tap + (lanes - 1) * across.stride + 1 : across.stride],
                    identity,
                )
                for tap in range(0, across.size * across.dilation, across.dilation)
            )
            out[*index, row, span] = functools.reduce(pair, taps)


class FlatSlide(NamedTuple):
    """An axis along which windows move by 1, and that keeps its length."""

    offsets: tuple[int, ...]  # of the taps
    step: Any  # between neighbours in the flattened tensor: a size while planning
    length: Any


def pool_flat(
    out: Fused, x: View, slides: Sequence[FlatSlide], pair: Pair, identity: float
) -> None:
    """Each tap of the flattened `x` lies a fixed distance away, so short rows fill the lanes too.

    A lane drops the taps that fall outside its own row or plane. `out` has the elements of `x`,
    in the same order, in any shape.
    """
    (*outer, length), (size,) = out.shape, x.shape
    lanes = min(_lanes(out, x), 2 * target().lanes(INT32))
    periods = [as_value(slide.step * slide.length).astype(UINT32) for slide in slides]
    cycles = [iota(lanes, UINT32) % period for period in periods]
    before = sum(max(-min(slide.offsets), 0) * slide.step for slide in slides)
    after = sum(max(max(slide.offsets), 0) * slide.step for slide in slides) + lanes

    def wrapped(phase: Value, period: Value) -> Value:
        return minimum(phase, phase - period)  # unsigned, so the smaller one is in range

    def pooled(read: Callable[[Int], Value], phases: list[Value], axis: int, at: Int) -> Value:
        if axis == len(slides):
            return read(at)
        slide, total = slides[axis], None
        for offset in sorted(slide.offsets, key=abs):
            distance = offset * slide.step
            value = pooled(read, phases, axis + 1, at + distance)
            moved = as_value(distance).astype(UINT32)
            inside = offset == 0 or phases[axis] + moved < periods[axis]
            if total is None:
                total = where(inside, value, identity)
            else:
                total = where(inside, pair(total, value), total)
        assert total is not None
        return total

    cost = math.prod(len(slide.offsets) for slide in slides)
    for row, start, stop in row_chunks(outer, length, _CHUNK, cost):
        origin: Int = 0
        for position, count in zip(row, out.shape[1:], strict=True):
            origin = (origin + position) * count
        begun = (as_value((origin + start) % (s.step * s.length)).astype(UINT32) for s in slides)
        phases = [
            Variable(wrapped(a + b, n)) for a, b, n in zip(cycles, begun, periods, strict=True)
        ]
        for span in spans(start, stop, lanes):
            at, value = origin + span.start, Variable(0, x.dtype, lanes)
            for is_within in either((as_value(at) >= before) & (at + after <= size)):
                read = functools.partial(_flat, x, lanes, is_within)
                value.set(pooled(read, [phase.get() for phase in phases], 0, at))
            out[*row, span] = value.get()
            for phase, period in zip(phases, periods, strict=True):
                phase.set(wrapped(phase + lanes % period, period))
