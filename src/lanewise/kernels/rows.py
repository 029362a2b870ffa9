"""The one traversal of rows, behind every reduction and normalisation.

A row kernel is a function of `Row`s that handles one row, as in

    peak = x.fold(LARGEST)
    out.store(x.map(lambda v: v - peak))

The lanes lie either along a row, or across neighbouring rows. In the second case what `fold` gives
has a lane for each row; the kernel reads the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from lanewise.dtypes import DType
from lanewise.jit import (
    Int,
    Number,
    Span,
    Value,
    any_lane,
    as_value,
    ceil_div,
    either,
    grid,
    is_static,
    loop,
    minimum,
    parallel,
    parallel_ranges,
    require,
    scratch,
    spans,
    target,
    transpose,
    volume,
)
from lanewise.kernels.folds import Accumulator, Fold, State
from lanewise.kernels.views import Fused, View

Position: TypeAlias = Sequence[Int | Span]  # within a row
Reader: TypeAlias = Callable[[Position], Value]
Writer: TypeAlias = Callable[[Position, Value], None]

UNROLL = 4  # registers that are worked on side by side
_BLOCK_STEPS = 64  # a sum adds this many terms in each lane before it starts afresh
_MOST_PIECES = 64  # of a row that threads share


@dataclass(frozen=True)
class Method:
    """How the rows are walked. `ops.rows` chooses."""

    rank: int  # how many of the last axes make up a row
    lanes: int  # of a register or, across rows, of a strip
    across: bool = False
    turned: bool = False  # across rows that are contiguous, by transposing them
    shared: bool = False  # threads share each row, instead of taking whole ones
    room: int = 0  # if not 0, the row has one axis, is no longer than this, and fits on the stack
    cost: int = 1  # of one element


class Walk:
    """The passes over one row, or over one strip of rows."""

    def __init__(self, method: Method, outer: Position, shape: Sequence[Int]) -> None:
        self.method, self.outer, self.shape = method, outer, shape
        last = outer[-1]
        self.strip = last if isinstance(last, Span) else Span(0, 1)
        self.lanes = 1 if method.across else method.lanes
        self.unroll = UNROLL if self.lanes > 1 else 1
        self.passes = 0
        self._block = _BLOCK_STEPS * self.lanes * self.unroll
        short = 0 < method.room <= self._block
        self._blocks = [*shape[:-1], 1 if short else ceil_div(shape[-1], self._block)]

    def _range(self, block: Int) -> tuple[Int, Int]:
        if is_static(self._blocks[-1], 1):
            return 0, self.shape[-1]
        start = block * self._block
        return start, minimum(start + self._block, self.shape[-1])

    def _steps(self, start: Int, stop: Int, unroll: int = 1) -> Iterator[Int | Span]:
        return loop(start, stop) if self.method.across else spans(start, stop, self.lanes, unroll)

    def _cost(self, blocks: Int) -> Int:
        return blocks * minimum(self.shape[-1], self._block) * (self.strip.width * self.method.cost)

    def positions(self) -> Iterator[Position]:
        """A pass in no particular order."""
        self.passes += 1
        unroll = min(self.unroll, 2)
        if not self.method.shared:
            for index in grid(self.shape[:-1]):
                for step in self._steps(0, self.shape[-1], unroll):
                    yield *index, step
            return
        for *index, block in parallel(self._blocks, self._cost(1)):
            for step in self._steps(*self._range(block), unroll):
                yield *index, step

    def _fold_run(
        self, into: Accumulator, read: Callable[[Position], State], index: Position, *run: Int
    ) -> None:
        start, stop = run
        wide = self.lanes * self.unroll
        if self.unroll > 1 and (self.method.room or wide) >= wide:
            end = stop - ((stop - start) & (wide - 1))
            for is_long in either(start < end):
                if is_long:
                    several = into.fresh(wide)
                    for position in loop(start, end, wide):
                        several.step(read((*index, Span(position, wide))))
                    into.merge(several.total(self.lanes))
            start = end
        for step in self._steps(start, stop):
            into.step(read((*index, step)), step if isinstance(step, Span) else None)

    def fold(self, fold: Fold, dtypes: Sequence[DType], read: Callable[[Position], State]) -> State:
        self.passes += 1
        rows, width = self.strip.width, self.strip.width * self.lanes

        def over(blocks: Iterator[list[Int]]) -> State:
            total = Accumulator(fold, dtypes, width, compensated=True)
            for *index, block in blocks:
                part = total.fresh(width)
                self._fold_run(part, read, index, *self._range(block))
                total.merge(part.total(width))
            return total.total(rows)

        length = self.method.room or volume(self.shape)
        if isinstance(length, int) and length <= self._block:
            total = Accumulator(fold, dtypes, width)
            for index in grid(self.shape[:-1]):
                self._fold_run(total, read, index, 0, self.shape[-1])
            return total.total(rows)
        if not self.method.shared:
            return over(grid(self._blocks))
        # The pieces depend on the shape alone, so that any number of threads gives the same bits.
        count = volume(self._blocks)
        each = ceil_div(count, _MOST_PIECES)
        pieces = ceil_div(count, each)
        partial = [scratch(dtype, _MOST_PIECES * rows) for dtype in dtypes]
        for first, last in parallel_ranges(pieces, self._cost(each)):
            for piece in loop(first, last):
                blocks = grid(self._blocks, piece * each, minimum(piece * each + each, count))
                for memory, value in zip(partial, over(blocks), strict=True):
                    memory[Span(piece * rows, rows)] = value
        total = Accumulator(fold, dtypes, rows, compensated=True)
        for piece in loop(pieces):
            total.merge(tuple(memory[Span(piece * rows, rows)] for memory in partial))
        return total.total(rows)


class _Tile:
    """Room on the stack for the row, or for the strip with each position's lanes together."""

    def __init__(self, walk: Walk, dtype: DType) -> None:
        self._width, lanes = walk.strip.width, walk.method.lanes
        self.memory = scratch(dtype, -(-walk.method.room // lanes) * lanes * self._width)

    def _span(self, position: Position) -> Span:
        (at,) = position
        if isinstance(at, Span):
            return Span(at.start, at.width)
        return Span(at * self._width, self._width)

    def read(self, position: Position) -> Value:
        return self.memory[self._span(position)]

    def write(self, position: Position, value: Value) -> None:
        self.memory[self._span(position)] = value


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
            return at.positions(dtype) if isinstance(at, Span) else as_value(at).astype(dtype)

        return Row(self.walk, dtype, read)

    def fold(self, fold: Fold) -> Value:
        return self.fold_with(fold)[0]

    def fold_with(self, fold: Fold, *others: Row) -> State:
        """One pass that folds several rows together."""
        rows = (self, *others)
        return self.walk.fold(
            fold, [row.dtype for row in rows], lambda at: tuple(row.read(at) for row in rows)
        )

    def kept(self, out: Row | None = None) -> Row:
        """The same values, saved by their first pass for the later ones if there is room.

        `out` may lend its memory, if nothing reads this row after it is stored to.
        """
        walk, first = self.walk, self.walk.passes + 1
        lender = out.operand.target if out and isinstance(out.operand, Fused) else None
        if self.operand is not None and (walk.method.turned or not walk.method.across):
            return self  # reading it again is as cheap
        load: Reader
        save: Writer
        if walk.method.room:
            tile = _Tile(walk, self.dtype)
            load, save = tile.read, tile.write
        elif lender is not None and lender.dtype is self.dtype and not walk.method.across:
            load, save = _reader(walk, lender), _writer(walk, lender)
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
        if not walk.method.turned:
            for position in walk.positions():
                out[*walk.outer, *position] = values.read(position)
            return
        tile = _Tile(walk, values.dtype)
        for position in walk.positions():
            tile.write(position, values.read(position))
        for columns, places in _squares(walk):
            square = transpose([tile.read([columns.start + i]) for i in range(columns.width)])
            for place, vector in zip(places, square, strict=True):
                out[place] = vector

    def put(self, value: Number) -> None:
        """Write an output that has one element for each row."""
        assert self.operand is not None
        self.operand[self.walk.outer] = value

    def require(self, condition: Value, message: str) -> None:
        """Stop the run unless a condition on what `fold` gave holds."""
        require(~any_lane(~condition & self.walk.strip.mask), message)


def _reader(walk: Walk, operand: Fused | View) -> Reader:
    return lambda position: operand[*walk.outer, *position]


def _writer(walk: Walk, view: View) -> Writer:
    return lambda position, value: view.__setitem__((*walk.outer, *position), value)


def _squares(walk: Walk) -> Iterator[tuple[Span, list[Position]]]:
    """The strip in squares: their columns, and their rows' places. A tail repeats its last row."""
    (length,), (*index, _), strip = walk.shape, walk.outer, walk.strip
    side = strip.width
    rows = [i if strip.count is None else minimum(i, strip.count - 1) for i in range(side)]
    for start in loop(0, walk.method.room if walk.method.room <= side else length, side):
        is_whole = isinstance(length, int) and length % side == 0
        columns = Span(start, side, None if is_whole else minimum(length - start, side))
        yield columns, [(*index, strip.start + row, columns) for row in rows]


def _open(walk: Walk, operand: Fused | View) -> Row:
    row = Row(walk, operand.dtype.compute, _reader(walk, operand), operand)
    if not walk.method.turned or (isinstance(operand, Fused) and operand.target is not None):
        return row
    leaves = operand.leaves if isinstance(operand, Fused) else [operand]
    if any(all(is_static(leaf.strides[axis], 0) for leaf in leaves) for axis in (-2, -1)):
        return row
    tile = _Tile(walk, row.dtype)
    for columns, places in _squares(walk):
        for i, vector in enumerate(transpose([operand[place] for place in places])):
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
    rows = method.lanes if method.across else 1
    tasks = [*outer, ceil_div(count, rows)]
    cost = (volume(shape) + 8) * (rows * method.cost)
    for *index, last in grid(tasks) if method.shared else parallel(tasks, cost):
        for place in _strips(last, count, method) if method.across else [last]:
            walk = Walk(method, (*index, place), shape)
            kernel(*(operand and _open(walk, operand) for operand in operands), **keywords)
