"""Moves contiguous rows into and out of lanes that lie across them, a square at a time."""

from collections.abc import Callable, Iterator, Sequence

from lanewise.dtypes import DType
from lanewise.jit import Int, Span, Value, is_static, loop, minimum, scratch, target, transpose
from lanewise.kernels.rows.lanes import Across, Step
from lanewise.kernels.rows.passes import MOST_SIDE, Walk
from lanewise.kernels.views import Fused, View


class Tile:
    """Room on the stack for `length` positions of a walk, with each step's lanes together."""

    def __init__(self, walk: Walk, dtype: DType, length: int) -> None:
        self._height = walk.lanes.height
        unit = _side(walk) if walk.method.turned else walk.method.depth
        self._memory = scratch(dtype, -(-length // unit) * unit * self._height)

    def _span(self, step: Step) -> Span:
        return Span(step.span.start * self._height, step.span.width * self._height)

    def read(self, step: Step) -> Value:
        return self._memory[self._span(step)]

    def write(self, step: Step, value: Value) -> None:
        self._memory[self._span(step)] = value

    def part(self, position: Int, rows: Span) -> Value:
        return self._memory[rows.at(position * self._height + rows.start)]


def must_turn(walk: Walk, views: Sequence[View]) -> bool:
    """Whether the lanes lie across rows that are contiguous in one of these views."""
    method = walk.method
    if method.shared or method.rank > 1 or method.depth > 1 or walk.lanes.height == 1:
        return False
    return any(
        is_static(view.strides[-1], 1) and not any(is_static(view.strides[-2], n) for n in (0, 1))
        for view in views
        if target().masks(view.dtype)
    )


def _side(walk: Walk) -> int:
    return min(walk.lanes.height, MOST_SIDE)


def _at(position: Int) -> Step:
    return Step(Span(position, 1))


def _columns(walk: Walk) -> Iterator[Span]:
    (length,), side = walk.shape, _side(walk)
    for start in loop(0, side if 0 < walk.method.longest <= side else length, side):
        is_whole = isinstance(length, int) and length % side == 0
        yield Span(start, side, None if is_whole else minimum(length - start, side))


def _places(lanes: Across, first: Int, columns: Span) -> Iterator[Sequence[Int | Span]]:
    """A square's rows, from the strip's `first` on. A tail repeats its last row."""
    strip = lanes.strip
    for row in (first + i for i in range(columns.width)):
        limited = row if strip.count is None else minimum(row, strip.count - 1)
        yield *lanes.index, strip.start + limited, columns


def load(walk: Walk, operand: Fused | View) -> Tile:
    """The whole of a strip that is one square high."""
    assert isinstance(walk.lanes, Across)
    tile = Tile(walk, operand.dtype.compute, walk.method.longest)
    for columns in _columns(walk):
        square = transpose([operand[place] for place in _places(walk.lanes, 0, columns)])
        for column, vector in enumerate(square):
            tile.write(_at(columns.start + column), vector)
    return tile


def store(walk: Walk, out: Fused, dtype: DType, read: Callable[[Step], Value]) -> None:
    """A pass that writes what `read` gives."""
    assert isinstance(walk.lanes, Across)
    walk.passes += 1
    side, strip = _side(walk), walk.lanes.strip
    tile = Tile(walk, dtype, side)
    for columns in _columns(walk):
        for column in loop(side if columns.count is None else columns.count):
            tile.write(_at(column), read(_at(columns.start + column)))
        for first in loop(0, strip.width if strip.count is None else strip.count, side):
            square = transpose([tile.part(column, Span(first, side)) for column in range(side)])
            # Backwards, so that a tail's last row is left with its own values.
            for place, row in [*zip(_places(walk.lanes, first, columns), square, strict=True)][
                ::-1
            ]:
                out[place] = row
