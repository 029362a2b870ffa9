"""Moves contiguous rows into and out of lanes that lie across them, a square at a time."""

from collections.abc import Callable, Iterator, Sequence

from lanewise.dtypes import INT32, DType
from lanewise.jit import (
    Int,
    Span,
    Value,
    is_static,
    loop,
    minimum,
    scratch,
    spans,
    target,
    transpose,
)
from lanewise.kernels.rows.lanes import Across, Segment
from lanewise.kernels.rows.passes import MOST_SIDE, Passes
from lanewise.kernels.views import Fused, View

LEAST_SIDE = 4  # columns of the rectangle in which a row ends


class Stash:
    """Room on the stack for `length` positions of the rows, with each segment's lanes together."""

    def __init__(self, passes: Passes, dtype: DType, length: int) -> None:
        self._height = passes.lanes.height
        unit = _side(passes) if passes.method.transposed else passes.method.depth
        self._memory = scratch(dtype, -(-length // unit) * unit * self._height)

    def _span(self, segment: Segment) -> Span:
        return Span(segment.span.start * self._height, segment.span.width * self._height)

    def read(self, segment: Segment) -> Value:
        return self._memory[self._span(segment)]

    def write(self, segment: Segment, value: Value) -> None:
        self._memory[self._span(segment)] = value

    def part(self, position: Int, rows: Span) -> Value:
        return self._memory[rows.at(position * self._height + rows.start)]

    def write_part(self, position: Int, rows: Span, value: Value) -> None:
        self._memory[rows.at(position * self._height + rows.start)] = value


def is_needed(passes: Passes, views: Sequence[View]) -> bool:
    """Whether the lanes lie across rows that are contiguous in one of these views."""
    method = passes.method
    if method.shared or method.rank > 1 or method.depth > 1 or passes.lanes.height == 1:
        return False
    return any(
        is_static(view.strides[-1], 1) and not any(is_static(view.strides[-2], n) for n in (0, 1))
        for view in views
    )


def _side(passes: Passes) -> int:
    return min(passes.lanes.height // passes.method.squares, MOST_SIDE)


def _at(position: Int) -> Segment:
    return Segment(Span(position, 1))


def _columns(passes: Passes) -> Iterator[Span]:
    (length,), side = passes.shape, _side(passes)
    whole, rest = passes.method.longest // side * side, passes.method.longest % side
    if 0 < rest <= side // 2 and side >= 2 * LEAST_SIDE:  # the row is longer than `whole`
        narrow = max(1 << (rest - 1).bit_length(), LEAST_SIDE)
        yield from spans(0, whole, side)
        yield Span(whole, narrow, None if is_static(length - whole, narrow) else length - whole)
        return
    if isinstance(length, int) and not target().masks(INT32):  # a fixed tail needs no branches
        yield from spans(0, length, side)
        return
    for start in loop(0, side if 0 < passes.method.longest <= side else length, side):
        is_whole = isinstance(length, int) and length % side == 0
        yield Span(start, side, None if is_whole else minimum(length - start, side))


def _places(lanes: Across, first: Int, side: int, columns: Span) -> Iterator[Sequence[Int | Span]]:
    """A square's rows, from the strip's `first` on. A tail repeats its last row."""
    strip = lanes.strip
    for row in (first + i for i in range(side)):
        limited = row if strip.count is None else minimum(row, strip.count - 1)
        yield *lanes.index, strip.start + limited, columns


def load(passes: Passes, operand: Fused | View) -> Stash:
    """The whole of a strip."""
    assert isinstance(passes.lanes, Across)
    stash, side = Stash(passes, operand.dtype.compute, passes.method.longest), _side(passes)
    for first in loop(0, passes.lanes.height, side):
        for columns in _columns(passes):
            rows = [operand[place] for place in _places(passes.lanes, first, side, columns)]
            for column, vector in enumerate(transpose(rows)):
                stash.write_part(columns.start + column, Span(first, side), vector)
    return stash


def store(passes: Passes, out: Fused, dtype: DType, read: Callable[[Segment], Value]) -> None:
    """A pass that writes what `read` gives."""
    assert isinstance(passes.lanes, Across)
    passes.begun += 1
    side, strip = _side(passes), passes.lanes.strip
    stash = Stash(passes, dtype, side)
    for columns in _columns(passes):
        for column in loop(columns.width if columns.count is None else columns.count):
            stash.write(_at(column), read(_at(columns.start + column)))
        for first in loop(0, strip.width if strip.count is None else strip.count, side):
            parts = [stash.part(column, Span(first, side)) for column in range(columns.width)]
            places = _places(passes.lanes, first, side, columns)
            # Backwards, so that a tail's last row is left with its own values.
            for place, row in [*zip(places, transpose(parts), strict=True)][::-1]:
                out[place] = row
