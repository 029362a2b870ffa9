"""How a row's elements are brought into the lanes, pass after pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lanewise.dtypes import DType
from lanewise.jit import (
    Int,
    Span,
    Value,
    ceil_div,
    concat,
    either,
    grid,
    is_static,
    loop,
    minimum,
    parallel,
    parallel_ranges,
    scratch,
    shuffle,
    spans,
    split,
    volume,
)
from lanewise.kernels.folds import SUM, Accumulator, Fold, State
from lanewise.kernels.views import Fused, View

Position: TypeAlias = Sequence[Int | Span]  # within a row

UNROLL = 4  # registers that are worked on side by side
BLOCK_STEPS = 64  # a sum adds this many terms in each lane before it starts afresh
MOST_SIDE = 16  # of a square that is transposed in registers
_MOST_PIECES = 64  # of a row that threads share
_LINE = 64  # bytes
_AHEAD = 2048  # bytes along a row that are prefetched
_ROWS_AHEAD = 6  # the same across rows, in steps


@dataclass(frozen=True)
class Method:
    """How the rows are walked. `ops.rows` chooses."""

    rank: int  # how many of the last axes make up a row
    lanes: int  # of a register or, across rows, of a strip
    across: bool = False
    turned: bool = False  # across rows that are contiguous, by transposing them
    stack: int = 1  # along so many rows at once, a register for each
    shared: bool = False  # threads share each row, instead of taking whole ones
    longest: int = 0  # if not 0, the row has one axis and is no longer than this
    fits: bool = False  # a copy of the rows that are walked at once fits on the stack
    cost: int = 1  # of one element

    @property
    def is_costly(self) -> bool:
        """Whether the kernel makes several passes, and so is not bound by memory alone."""
        return self.cost > 4

    @property
    def is_along_long_row(self) -> bool:
        is_along_one = self.rank == 1 and self.stack == 1 and not self.across
        return (
            is_along_one and self.lanes > 1 and not 0 < self.longest <= 2 * BLOCK_STEPS * self.lanes
        )


class Walk:
    """The passes over one row, a stack of rows, or a strip of them.

    `rows` are their positions on the last of the other axes, and `index` those on the rest.
    """

    def __init__(
        self, method: Method, index: Sequence[Int], rows: Position, shape: Sequence[Int]
    ) -> None:
        self.method, self.index, self.rows, self.shape = method, index, rows, shape
        self.strip = rows[0] if isinstance(rows[0], Span) else Span(0, 1)
        self.lanes = 1 if method.across else method.lanes  # along the row
        self.height = self.strip.width * method.stack  # rows at once
        self.unroll = UNROLL if self.lanes > 1 and method.stack == 1 else 1
        self.passes = 0
        self.start: Int = 0  # of a `part`
        self.streams: list[tuple[View, bool]] = []  # to prefetch, and whether they are inputs
        self._block = BLOCK_STEPS * self.lanes * self.unroll
        short = 0 < method.longest <= self._block
        self._blocks = [*shape[:-1], 1 if short else ceil_div(shape[-1], self._block)]

    def part(self, start: Int, stop: Int, lanes: int) -> "Walk":
        """A range of a single row, for folds other than sums."""
        walk = Walk(Method(1, lanes), self.index, self.rows, [stop])
        walk.start, walk.streams = start, [stream for stream in self.streams if stream[1]]
        return walk

    def load(self, operand: Fused | View, position: Position) -> Value:
        parts = [operand[*self.index, row, *position] for row in self.rows]
        is_spread = len(parts) > 1 and parts[0].lanes == 1
        return self.spread(concat(parts)) if is_spread else concat(parts)

    def store(self, operand: Fused | View, position: Position, value: Value) -> None:
        parts = split(value, value.lanes // len(self.rows)) if len(self.rows) > 1 else [value]
        for row, part in zip(self.rows, parts, strict=True):
            operand[*self.index, row, *position] = part

    def spread(self, value: Value) -> Value:
        """From a lane for each row to the lanes that mix with the rows' elements."""
        if self.method.stack == 1:
            return value
        return shuffle(value, value, [i // self.lanes for i in range(self.height * self.lanes)])

    def compact(self, value: Value) -> Value:
        return value if self.method.stack == 1 else value[:: self.lanes]

    def _prefetch(self, position: Position) -> None:
        """Ask for what comes next. A costly kernel does so in its second pass, when memory idles."""
        method = self.method
        overlaps = method.is_costly and not (method.across or method.shared)
        if self.passes != 1 + (method.is_costly and not method.across):
            return
        *outer, at = position
        start, width = (at.start, at.width) if isinstance(at, Span) else (at, self.strip.width)
        for view, is_input in self.streams:
            if overlaps:
                later, further = int(is_input), 0
            elif method.longest:
                later, further = 1, 0
            else:
                later, further = 0, _ROWS_AHEAD if method.across else _AHEAD // view.dtype.itemsize
            for row in self.rows:
                number = (row.start if isinstance(row, Span) else row) + later * self.height
                first = view.at([*self.index, number, *outer, start + further])
                for offset in range(0, width, _LINE // view.dtype.itemsize):
                    (first + offset).prefetch()

    def _range(self, block: Int) -> tuple[Int, Int]:
        if is_static(self._blocks[-1], 1):
            return 0, self.shape[-1]
        start = block * self._block
        return start, minimum(start + self._block, self.shape[-1])

    def _steps(self, start: Int, stop: Int, unroll: int = 1) -> Iterator[Int | Span]:
        if self.method.across:
            return loop(start, stop)
        if 0 < self.method.longest <= self.lanes and isinstance(stop, Value):
            return iter([Span(0, self.lanes, stop)])
        return spans(start, stop, self.lanes, unroll)

    def _cost(self, blocks: Int) -> Int:
        return blocks * minimum(self.shape[-1], self._block) * (self.height * self.method.cost)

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
        if self.unroll > 1 and (self.method.longest or wide) >= wide:
            end = stop - ((stop - start) & (wide - 1))
            for is_long in either(start < end):
                if is_long:
                    several = into.fresh(wide)
                    for position in loop(start, end, wide):
                        self._prefetch((*index, Span(position, wide)))
                        several.step(read((*index, Span(position, wide))))
                    into.merge(several.total(self.lanes))
            start = end
        if (
            self.method.across
            and self.method.lanes <= MOST_SIDE
            and not self.method.turned
            and not 0 < self.method.longest < MOST_SIDE
        ):
            # With one register, each step would wait for the one before.
            end, others = (
                stop - ((stop - start) & (UNROLL - 1)),
                [into.fresh(self.height) for _ in range(UNROLL)],
            )
            for position in loop(start, end, UNROLL):
                for number, other in enumerate(others):
                    self._prefetch((*index, position + number))
                    other.step(read((*index, position + number)))
            for other in others:
                into.merge(other.total(self.height))
            start = end
        for step in self._steps(start, stop):
            is_tail = isinstance(step, Span) and step.count is not None
            if self.unroll == 1:
                self._prefetch((*index, step))
            mask = step.mask if is_tail else None  # type: ignore[union-attr]
            into.step(read((*index, step)), mask)

    def fold(self, fold: Fold, dtypes: Sequence[DType], read: Callable[[Position], State]) -> State:
        self.passes += 1
        rows, width = self.height, self.height * self.lanes

        def over(blocks: Iterator[list[Int]]) -> State:
            total = Accumulator(fold, dtypes, width, compensated=True)
            for *index, block in blocks:
                part = total.fresh(width)
                self._fold_run(part, read, index, *self._range(block))
                total.merge(part.total(width))
            return total.total(rows, self.method.stack)

        length = self.method.longest or volume(self.shape)
        is_short = isinstance(length, int) and length <= self._block
        drifts = fold is SUM and dtypes[0].is_float
        if is_short or not (drifts or self.method.shared):
            total = Accumulator(fold, dtypes, width)
            for index in grid(self.shape[:-1]):
                self._fold_run(total, read, index, self.start, self.shape[-1])
            return tuple(map(self.spread, total.total(rows, self.method.stack)))
        if not self.method.shared:
            return tuple(map(self.spread, over(grid(self._blocks))))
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
