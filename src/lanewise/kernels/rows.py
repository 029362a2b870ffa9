"""The one traversal of rows, behind every reduction and normalisation.

A row kernel is a function of `Row`s that handles one row, as in

    peak = x.fold(LARGEST)
    out.store(x.map(lambda v: v - peak))

The lanes lie along one row, along a stack of a few rows, or across a strip of many. What `fold`
gives has lanes to match, so the kernel reads the same in each case.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from lanewise.dtypes import DType
from lanewise.jit import (
    Int,
    Span,
    Value,
    any_lane,
    as_value,
    ceil_div,
    concat,
    either,
    grid,
    is_static,
    loop,
    minimum,
    parallel,
    require,
    scratch,
    target,
    transpose,
    volume,
)
from lanewise.kernels.folds import Fold, State
from lanewise.kernels.views import Fused, View
from lanewise.kernels.walks import MOST_SIDE, Method, Position, Walk

Reader: TypeAlias = Callable[[Position], Value]


class _Tile:
    """Room on the stack for the rows of a walk, with each step's lanes together."""

    def __init__(self, walk: Walk, dtype: DType, length: int) -> None:
        self._height, step = walk.height, _side(walk) if walk.method.turned else walk.lanes
        self._memory = scratch(dtype, -(-length // step) * step * walk.height)

    def part(self, position: Int, rows: Span) -> Value:
        return self._memory[Span(position * self._height + rows.start, rows.width)]

    def _span(self, position: Position) -> Span:
        (at,) = position
        start, width = (at.start, at.width) if isinstance(at, Span) else (at, 1)
        return Span(start * self._height, width * self._height)

    def read(self, position: Position) -> Value:
        return self._memory[self._span(position)]

    def write(self, position: Position, value: Value) -> None:
        self._memory[self._span(position)] = value


@dataclass(frozen=True, eq=False)
class Row:
    """The values along a row. They are only computed when a pass asks for them."""

    walk: Walk
    dtype: DType  # of its values
    read: Reader
    operand: Fused | View | None = None

    @property
    def length(self) -> Int:
        return volume(self.walk.shape)

    @property
    def first(self) -> Value:
        """The value of an operand that is the same all along the row."""
        return self.read((0,))

    def map(self, function: Callable[..., Value], *others: Row, dtype: DType | None = None) -> Row:
        """`function` of this row's values and the `others`'. Give `dtype` if it changes."""
        rows = (self, *others)
        return Row(self.walk, dtype or self.dtype, lambda at: function(*(r.read(at) for r in rows)))

    def astype(self, dtype: DType) -> Row:
        return self.map(lambda value: value.astype(dtype), dtype=dtype.compute)

    def positions(self, dtype: DType) -> Row:
        """0, 1, 2, ... along a row with one axis."""

        def read(position: Position) -> Value:
            (at,) = position
            if isinstance(at, Span):
                return concat([at.positions(dtype)] * len(self.walk.rows))
            return as_value(at).astype(dtype)

        return Row(self.walk, dtype, read)

    def fold(self, fold: Fold) -> Value:
        return self.fold_with(fold)[0]

    def fold_with(self, fold: Fold, *others: Row) -> State:
        """One pass that folds several rows together."""
        rows = (self, *others)
        return self.walk.fold(
            fold, [row.dtype for row in rows], lambda at: tuple(row.read(at) for row in rows)
        )

    def pieces(self, size: int) -> Row:
        """The starts of the pieces of `size` elements, for a walk along one row."""
        walk = self.walk
        method = Method(1, 1, shared=walk.method.shared, cost=size)
        outer = Walk(method, walk.index, walk.rows, [ceil_div(self.length, size)])
        return Row(outer, target().index, lambda at: as_value(at[0].start * size))  # type: ignore[union-attr]

    def piece(self, start: Int, size: int, lanes: int) -> Row:
        stop = minimum(start + size, self.length)
        return replace(self, walk=self.walk.part(start, stop, lanes))

    def once(self, function: Callable[[Value], Value], value: Value) -> Value:
        """A costly function of what `fold` gave, computed in only one lane for each row."""
        return self.walk.spread(function(self.walk.compact(value)))

    def kept(self, out: Row | None = None) -> Row:
        """The same values, saved by their first pass for the later ones if there is room.

        `out` may lend its memory, if nothing reads this row after it is stored to.
        """
        walk, first = self.walk, self.walk.passes + 1
        lender = out.operand.target if out and isinstance(out.operand, Fused) else None
        if self.operand is not None and (walk.method.turned or not walk.method.across):
            return self  # reading it again is as cheap
        load: Reader
        save: Callable[[Position, Value], None]
        if walk.method.fits:
            tile = _Tile(walk, self.dtype, walk.method.longest)
            load, save = tile.read, tile.write
        elif lender is not None and lender.dtype is self.dtype and not walk.method.across:
            load, save = functools.partial(walk.load, lender), functools.partial(walk.store, lender)
        else:
            return self

        def read(position: Position) -> Value:
            if walk.passes > first:
                return load(position)
            save(position, value := self.read(position))
            return value

        return Row(walk, self.dtype, read)

    def store(self, values: Row) -> None:
        """Write the whole of an output's row."""
        walk, out = self.walk, self.operand
        assert isinstance(out, Fused)
        if _must_turn(walk, out.views[:1]):
            _store_turned(walk, out, values)
            return
        for position in walk.positions():
            walk.store(out, position, values.read(position))

    def put(self, value: Value) -> None:
        """Write an output that has one element for each row."""
        assert self.operand is not None
        self.walk.store(self.operand, (), self.walk.compact(value))

    def require(self, condition: Value, message: str) -> None:
        """Stop the run unless a condition on what `fold` gave holds."""
        require(~any_lane(~condition & self.walk.strip.mask), message)


def _side(walk: Walk) -> int:
    return min(walk.strip.width, MOST_SIDE)


def _must_turn(walk: Walk, views: Sequence[View]) -> bool:
    """Whether the lanes lie across rows that are contiguous in one of these views."""
    method = walk.method
    if not method.across or method.shared or method.rank > 1 or walk.strip.width == 1:
        return False
    return any(
        is_static(view.strides[-1], 1) and not any(is_static(view.strides[-2], n) for n in (0, 1))
        for view in views
        if target().masks(view.dtype)
    )


def _columns(walk: Walk) -> Iterator[Span]:
    (length,), side = walk.shape, _side(walk)
    for start in loop(0, side if 0 < walk.method.longest <= side else length, side):
        is_whole = isinstance(length, int) and length % side == 0
        yield Span(start, side, None if is_whole else minimum(length - start, side))


def _places(walk: Walk, first: Int, columns: Span) -> Iterator[Position]:
    """A square's rows, from the strip's `first` on. A tail repeats its last row."""
    strip = walk.strip
    for row in (first + i for i in range(columns.width)):
        limited = row if strip.count is None else minimum(row, strip.count - 1)
        yield *walk.index, strip.start + limited, columns


def _store_turned(walk: Walk, out: Fused, values: Row) -> None:
    walk.passes += 1
    side, strip = _side(walk), walk.strip
    tile = _Tile(walk, values.dtype, side)
    for columns in _columns(walk):
        for column in loop(side if columns.count is None else columns.count):
            tile.write([column], values.read([columns.start + column]))
        for first in loop(0, strip.width if strip.count is None else strip.count, side):
            square = transpose([tile.part(i, Span(first, side)) for i in range(side)])
            # Backwards, so that a tail's last row is written last with its own values.
            for place, vector in [*zip(_places(walk, first, columns), square, strict=True)][::-1]:
                out[place] = vector


def _open(walk: Walk, operand: Fused | View) -> Row:
    row = Row(walk, operand.dtype.compute, functools.partial(walk.load, operand), operand)
    views = operand.views if isinstance(operand, Fused) else [operand]
    is_input = not (isinstance(operand, Fused) and operand.target is not None)
    lane_axis = len(walk.index) if walk.method.across else -1
    if isinstance(operand, Fused) and not walk.method.turned and target().vector_bytes:
        streams = (v for v in views if is_static(v.strides[lane_axis], 1))
        walk.streams += [(view, is_input) for view in streams if not is_static(view.shape[-1], 1)]
    if not (is_input and walk.method.turned and _must_turn(walk, views)):
        return row
    tile = _Tile(walk, row.dtype, walk.method.longest)
    for columns in _columns(walk):
        for i, vector in enumerate(transpose([operand[at] for at in _places(walk, 0, columns)])):
            tile.write([columns.start + i], vector)
    return replace(row, read=tile.read)


def _strips(number: Int, count: Int, method: Method) -> Iterator[Span]:
    width = method.lanes
    start = number * width
    if width == 1 or (isinstance(count, int) and count % width == 0):
        yield Span(start, width)
    elif method.turned or (isinstance(count, Value) and target().has("avx512bw")):
        yield Span(start, width, minimum(count - start, width))  # masks are free: trace only one
    else:
        for is_whole in either(start + width <= count):
            if is_whole:
                yield Span(start, width)
            elif isinstance(count, int):
                narrow = 1 << (count % width - 1).bit_length()
                yield Span(start, narrow, None if narrow == count % width else count % width)
            else:
                yield Span(start, width, count - start)


def traverse(
    kernel: Callable[..., None],
    method: Method,
    operands: Sequence[Fused | View | None],
    keywords: dict[str, Any],
) -> None:
    """Call `kernel` for each row of the first operand."""
    assert operands[0] is not None
    *outer, count = operands[0].shape[: -method.rank]
    shape = operands[0].shape[-method.rank :]
    height = method.lanes if method.across else method.stack
    tasks = [*outer, ceil_div(count, height)]
    cost = (volume(shape) + 8) * (height * method.cost)
    for *index, last in grid(tasks) if method.shared else parallel(tasks, cost):
        # A stack that reaches past the end repeats the last row.
        first = last * height
        stack = [first, *(minimum(first + n, count - 1) for n in range(1, method.stack))]
        for rows in ([s] for s in _strips(last, count, method)) if method.across else [stack]:
            walk = Walk(method, index, rows, shape)
            kernel(*(operand and _open(walk, operand) for operand in operands), **keywords)
