"""The loops of a pass over a row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from lanewise.dtypes import DType
from lanewise.jit import (
    Int,
    Span,
    Value,
    ceil_div,
    either,
    grid,
    is_static,
    loop,
    minimum,
    parallel,
    parallel_ranges,
    scratch,
    spans,
    volume,
)
from lanewise.jit.tuning import Caches
from lanewise.kernels.rows.folds import SUM, Accumulator, Fold, State
from lanewise.kernels.rows.lanes import Across, Along, Lanes, Segment
from lanewise.kernels.views import View

UNROLL = 4  # registers that are worked on side by side
BLOCK_STEPS = 64  # a sum adds this many terms in each lane before it starts afresh
MOST_SIDE = 16  # of a square that is transposed in registers
_MOST_PIECES = 64  # of a row that threads share
_AHEAD = 2048  # bytes along a row that are prefetched
_STEPS_AHEAD = 6  # the same across rows


@dataclass(frozen=True)
class Method:
    """How the rows are traversed. `ops.rows` chooses."""

    rank: int  # how many of the last axes make up a row
    depth: int  # positions in one segment
    height: int = 1  # rows in one segment
    across: bool = False
    transposed: bool = False  # across rows that are contiguous, by transposing them
    squares: int = 1  # that are transposed one below the other, to hide each other's latencies
    shared: bool = False  # threads share each row, instead of taking whole ones
    longest: int = 0  # if not 0, the row has one axis and is no longer than this
    fits: bool = False  # a copy of the rows that are in the lanes together fits on the stack
    cost: int = 1  # of one element

    @property
    def is_costly(self) -> bool:
        """Whether the kernel makes several passes, and so is not bound by memory alone."""
        return self.cost > 4

    @property
    def unroll(self) -> int:
        return UNROLL if self.height == 1 and self.depth > 1 else 1

    @property
    def block(self) -> int:
        return BLOCK_STEPS * self.depth * self.unroll

    @property
    def is_along_long_row(self) -> bool:
        return self.rank == 1 and self.unroll > 1 and not 0 < self.longest <= self.block // 2


@dataclass(eq=False)
class Passes:
    """The passes over the rows that are in the lanes together."""

    method: Method
    lanes: Lanes
    shape: Sequence[Int]  # of a row
    start: Int = 0
    streams: list[tuple[View, bool]] = field(default_factory=list)  # and whether they are inputs
    begun: int = 0  # how many passes have been traced

    def part(self, start: Int, stop: Int, depth: int) -> Passes:
        """A range of a single row, for folds other than sums."""
        inputs = [stream for stream in self.streams if stream[1]]
        return Passes(Method(1, depth), replace(self.lanes, depth=depth), [stop], start, inputs)

    def _prefetch(self, segment: Segment) -> None:
        """Ask for what comes next: in a costly kernel's second pass, when memory idles."""
        method, lanes = self.method, self.lanes
        if self.begun != 1 + (method.is_costly and isinstance(lanes, Along)):
            return
        for view, is_input in self.streams:
            line = Caches.line // view.dtype.itemsize
            if isinstance(lanes, Across):
                rows, width, ahead = [lanes.strip.start], lanes.height, _STEPS_AHEAD * lanes.depth
            else:
                rows, width, ahead = [*lanes.rows], segment.span.width, _AHEAD // Caches.line * line
            later = 0
            if method.is_costly and not (method.across or method.shared):
                later, ahead = is_input * lanes.height, 0
            elif method.longest:
                later, ahead = lanes.height, 0
            for row in rows:
                first = view.at(
                    [*lanes.index, row + later, *segment.index, segment.span.start + ahead]
                )
                for offset in range(0, width, line):
                    (first + offset).prefetch()

    def _blocks(self) -> list[Int]:
        is_one = 0 < self.method.longest <= self.method.block
        return [*self.shape[:-1], 1 if is_one else ceil_div(self.shape[-1], self.method.block)]

    def _range(self, block: Int) -> tuple[Int, Int]:
        if is_static(self._blocks()[-1], 1):
            return 0, self.shape[-1]
        start = block * self.method.block
        return start, minimum(start + self.method.block, self.shape[-1])

    def _cost(self, blocks: Int) -> Int:
        method = self.method
        return blocks * minimum(self.shape[-1], method.block) * (method.height * method.cost)

    def _spans(self, start: Int, stop: Int, unroll: int = 1) -> Iterator[Span]:
        depth = self.method.depth
        if 0 < self.method.longest <= depth and isinstance(stop, Value):
            return iter([Span(0, depth, stop)])
        return spans(start, stop, depth, unroll)

    def segments(self, unroll: int) -> Iterator[Segment]:
        """A pass in no particular order."""
        self.begun += 1
        unroll = min(self.method.unroll, unroll)
        if not self.method.shared:
            for index in grid(self.shape[:-1]):
                yield from (Segment(span, index) for span in self._spans(0, self.shape[-1], unroll))
            return
        for *index, block in parallel(self._blocks(), self._cost(1)):
            yield from (Segment(span, index) for span in self._spans(*self._range(block), unroll))

    def _fold_range(
        self, into: Accumulator, read: Callable[[Segment], State], index: Sequence[Int], *ends: Int
    ) -> None:
        (start, stop), method = ends, self.method
        wide = method.depth * method.unroll
        if method.unroll > 1 and (method.longest or wide) >= wide:
            end = stop - ((stop - start) & (wide - 1))
            for is_long in either(start < end):
                if is_long:
                    several = into.fresh(wide)
                    for position in loop(start, end, wide):
                        self._prefetch(segment := Segment(Span(position, wide), index))
                        several.step(read(segment))
                    into.merge(several.total(method.depth))
            start = end
        for span in self._spans(start, stop):
            if method.unroll == 1 and span.count is None:
                self._prefetch(Segment(span, index))
            into.step(
                read(Segment(span, index)), None if span.count is None else self.lanes.mask(span)
            )

    def fold(self, fold: Fold, dtypes: Sequence[DType], read: Callable[[Segment], State]) -> State:
        """A pass that leaves a lane for each row."""
        self.begun += 1
        height, groups = self.lanes.height, self.lanes.groups
        width = height * self.method.depth

        def over(blocks: Iterator[list[Int]]) -> State:
            total = Accumulator(fold, dtypes, width, compensated=True)
            for *index, block in blocks:
                part = total.fresh(width)
                self._fold_range(part, read, index, *self._range(block))
                total.merge(part.total(width))
            return total.total(height, groups)

        length = self.method.longest or volume(self.shape)
        is_short = isinstance(length, int) and length <= self.method.block
        drifts = fold is SUM and dtypes[0].is_float
        if is_short or not (drifts or self.method.shared):
            total = Accumulator(fold, dtypes, width)
            for index in grid(self.shape[:-1]):
                self._fold_range(total, read, index, self.start, self.shape[-1])
            return total.total(height, groups)
        blocks = self._blocks()
        if not self.method.shared:
            return over(grid(blocks))
        # The pieces depend on the shape alone, so that any number of threads gives the same bits.
        count = volume(blocks)
        each = ceil_div(count, _MOST_PIECES)
        pieces = ceil_div(count, each)
        partial = [scratch(dtype, _MOST_PIECES * height) for dtype in dtypes]
        for first, last in parallel_ranges(pieces, self._cost(each)):
            for piece in loop(first, last):
                state = over(grid(blocks, piece * each, minimum(piece * each + each, count)))
                for memory, value in zip(partial, state, strict=True):
                    memory[Span(piece * height, height)] = value
        total = Accumulator(fold, dtypes, height, compensated=True)
        for piece in loop(pieces):
            total.merge(tuple(memory[Span(piece * height, height)] for memory in partial))
        return total.total(height)
