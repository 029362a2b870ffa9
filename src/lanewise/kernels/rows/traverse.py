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
from typing import Any

from lanewise.dtypes import DType
from lanewise.jit import (
    Int,
    Span,
    Value,
    any_lane,
    ceil_div,
    either,
    grid,
    is_static,
    minimum,
    parallel,
    require,
    target,
    volume,
)
from lanewise.kernels.rows import transposed
from lanewise.kernels.rows.folds import Fold, State
from lanewise.kernels.rows.lanes import Across, Along, Lanes, Segment
from lanewise.kernels.rows.passes import MOST_SIDE, UNROLL, Method, Passes
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, View

_FIRST = Segment(Span(0, 1))


@dataclass(frozen=True, eq=False)
class Row:
    """The values along a row. They are only computed when a pass asks for them."""

    passes: Passes
    dtype: DType  # of its values
    read: Callable[[Segment], Value]
    operand: Fused | View | None = None

    @property
    def length(self) -> Int:
        return volume(self.passes.shape)

    @property
    def first(self) -> Value:
        """The value of an operand that is the same all along the row."""
        return self.passes.lanes.spread(self.read(_FIRST))

    def map(self, function: Callable[..., Value], *others: Row, dtype: DType | None = None) -> Row:
        """`function` of this row's values and the `others`'. Give `dtype` if it changes."""
        rows = (self, *others)
        return Row(
            self.passes, dtype or self.dtype, lambda at: function(*(r.read(at) for r in rows))
        )

    def astype(self, dtype: DType) -> Row:
        return self.map(lambda value: value.astype(dtype), dtype=dtype.compute)

    def positions(self, dtype: DType) -> Row:
        """0, 1, 2, ... along a row with one axis."""
        return Row(self.passes, dtype, lambda at: self.passes.lanes.share(at.span.positions(dtype)))

    def fold(self, fold: Fold) -> Value:
        return self.fold_with(fold)[0]

    def fold_with(self, fold: Fold, *others: Row) -> State:
        """One pass that folds several rows together."""
        rows = (self, *others)
        dtypes = [row.dtype for row in rows]
        state = self.passes.fold(fold, dtypes, lambda at: tuple(row.read(at) for row in rows))
        return tuple(map(self.passes.lanes.spread, state))

    def once(self, function: Callable[[Value], Value], value: Value) -> Value:
        """A costly function of what `fold` gave, computed in only one lane for each row."""
        return self.passes.lanes.spread(function(self.passes.lanes.compact(value)))

    def pieces(self, size: int) -> Row:
        """Where each piece of `size` elements starts, for passes along one row."""
        method, word = Method(1, 1, shared=self.passes.method.shared, cost=size), target().index
        passes = Passes(method, replace(self.passes.lanes, depth=1), [ceil_div(self.length, size)])
        return Row(passes, word, lambda at: at.span.positions(word) * size)

    def piece(self, start: Int, size: int, depth: int) -> Row:
        """One of the `pieces`, read in segments of `depth`."""
        return replace(
            self, passes=self.passes.part(start, minimum(start + size, self.length), depth)
        )

    def kept(self, out: Row | None = None) -> Row:
        """The same values, saved by their first pass for the later ones if there is room.

        `out` may lend its memory, if nothing reads this row after it is stored to.
        """
        passes, method, first = self.passes, self.passes.method, self.passes.begun + 1
        lender = out.operand.target if out and isinstance(out.operand, Fused) else None
        if self.operand is not None and (method.transposed or not method.across):
            return self  # reading it again is as cheap
        load: Callable[[Segment], Value]
        save: Callable[[Segment, Value], None]
        if method.fits:
            stash = transposed.Stash(passes, self.dtype, method.longest)
            load, save = stash.read, stash.write
        elif lender is not None and lender.dtype is self.dtype and not method.across:
            load = functools.partial(passes.lanes.load, lender)
            save = functools.partial(passes.lanes.store, lender)
        else:
            return self

        def read(segment: Segment) -> Value:
            if passes.begun > first:
                return load(segment)
            save(segment, value := self.read(segment))
            return value

        return Row(passes, self.dtype, read)

    def store(self, values: Row) -> None:
        """Write the whole of an output's row."""
        passes, out = self.passes, self.operand
        assert isinstance(out, Fused)
        if transposed.is_needed(passes, out.views[:1]):
            transposed.store(passes, out, values.dtype, values.read)
            return
        for segment in passes.segments(UNROLL if out.dtype.itemsize == 1 else 2):
            passes.lanes.store(out, segment, values.read(segment))

    def put(self, value: Value) -> None:
        """Write an output that has one element for each row."""
        assert self.operand is not None
        self.passes.lanes.store(self.operand, _FIRST, self.passes.lanes.compact(value))

    def require(self, condition: Value, message: str) -> None:
        """Stop the run unless a condition on what `fold` gave holds."""
        lanes = self.passes.lanes
        fails = ~lanes.compact(condition)
        require(
            ~any_lane(fails & lanes.strip.mask if isinstance(lanes, Across) else fails), message
        )


def _open(passes: Passes, operand: Fused | View) -> Row:
    row = Row(passes, operand.dtype.compute, functools.partial(passes.lanes.load, operand), operand)
    views = operand.views if isinstance(operand, Fused) else [operand]
    is_input = not (isinstance(operand, Fused) and operand.target is not None)
    if passes.method.transposed:
        is_transposed = is_input and transposed.is_needed(passes, views)
        return replace(row, read=transposed.load(passes, operand).read) if is_transposed else row
    if isinstance(operand, Fused) and target().vector_bytes and not is_static(operand.shape[-1], 1):
        lane_axis = len(passes.lanes.index) if passes.method.across else -1
        passes.streams += [(v, is_input) for v in views if is_static(v.strides[lane_axis], 1)]
    return row


def _always_masks(method: Method) -> bool:
    """That spares tracing a strip twice. Only a wide one that is quickly done feels the masks."""
    return target().has("avx512bw") and (method.is_costly or method.height <= MOST_SIDE)


def _strips(start: Int, count: Int, method: Method) -> Iterator[Span]:
    width = method.height
    if isinstance(count, int) and count % width == 0:
        yield Span(start, width)
    elif method.transposed or (isinstance(count, Value) and _always_masks(method)):
        yield Span(start, width, minimum(count - start, width))
    else:
        for is_whole in either(start + width <= count):
            if is_whole:
                yield Span(start, width)
            elif isinstance(count, int):
                narrow = 1 << (count % width - 1).bit_length()
                yield Span(start, narrow, None if narrow == count % width else count % width)
            else:
                yield Span(start, width, count - start)


def _lanes(index: Sequence[Int], first: Int, count: Int, method: Method) -> Iterator[Lanes]:
    """For the rows from `first` on. A stack that reaches past the end repeats the last row."""
    if method.across:
        yield from (Across(index, strip, method.depth) for strip in _strips(first, count, method))
    else:
        later = (minimum(first + n, count - 1) for n in range(1, method.height))
        yield Along(index, [first, *later], method.depth)


def _open_axes(_: object, method: Method, operands: Sequence[Any], __: object) -> OpenAxes:
    """Those outside a strip or a stack of rows."""
    return {2: range(len(operands[0].shape) - method.rank - 1)}


@open_sizes(_open_axes)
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
    tasks = [*outer, ceil_div(count, method.height)]
    cost = (volume(shape) + 8) * (method.height * method.cost)
    for *index, last in grid(tasks) if method.shared else parallel(tasks, cost):
        for lanes in _lanes(index, last * method.height, count, method):
            passes = Passes(method, lanes, shape)
            kernel(*(operand and _open(passes, operand) for operand in operands), **keywords)
