"""The kernel behind ScatterElements and ScatterND.

Updates to one place must apply in order. So threads share the places, not the updates: each looks
at every index, and applies the updates that land in its own part of the output.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lanewise.dtypes import BOOL, INT64, UINT64
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    any_lane,
    as_value,
    either,
    fold_lanes,
    grid,
    is_static,
    loop,
    maximum,
    minimum,
    parallel,
    parallel_ranges,
    require,
    scratch,
    spans,
    target,
    volume,
    when,
    where,
)
from lanewise.kernels import journal
from lanewise.kernels.compaction import append, can_compress
from lanewise.kernels.rows.folds import Fold, highest, larger, lowest, smaller
from lanewise.kernels.rows.traverse import Row
from lanewise.kernels.views import Fused, View

_MESSAGE = "index {} is out of range for axis {}, which has length {}"
_BATCH_BITS = 8
_BATCH = 1 << _BATCH_BITS  # updates whose places are worked out together
_BETWEEN_BARS = 8 * _BATCH  # updates, and the most places that have a `_Bar`
_CROWDED = 64  # updates for each place, from which most are void
_UNROLL = 4
_AHEAD = 8  # slices that are prefetched
_MANY_COLUMNS = 256  # so that threads which share them seldom write to one line
_WIDE = 16  # threads gain if slices are this long,
_LARGE = 1 << 17  # or if the output has this many elements, which one core's cache does not hold


class Axis(NamedTuple):
    """An axis of the output that is addressed by indices."""

    number: int
    length: Any  # a size while planning, and an `Int` in the kernel
    stride: Any


def _checked(index: Value, axis: Axis) -> Value:
    index, length = index.astype(INT64), as_value(axis.length).astype(INT64)
    wrapped = index + (index >> 63 & length)
    is_outside = wrapped.view(UINT64) >= length.view(UINT64)
    with when(any_lane(is_outside)):
        for lane in loop(index.lanes):
            require(~is_outside[lane], _MESSAGE, index[lane], axis.number, length)
    return wrapped.astype(target().index)


def check_indices(indices: Row, *, axis: Axis) -> None:
    extremes = Fold(lambda *_: (0, 0), lambda a, b: (minimum(a[0], b[0]), maximum(a[1], b[1])))
    for extreme in indices.fold_with(extremes, indices):
        _checked(extreme, axis)


class _Bar:
    """For a maximum or minimum over few places. An update that the worst of those beats is void.

    After a while nearly all are, and whole batches of them are passed over.
    """

    def __init__(self, places: View, *, largest: bool) -> None:
        self._places, self._largest = places, largest
        self._bar = Variable(self._end(is_best=False), places.dtype.compute)

    def _end(self, *, is_best: bool) -> float:
        return (highest if is_best == self._largest else lowest)(self._places.dtype.compute)

    def renew(self) -> None:
        """It passes over NaN, which no update can change."""
        places, worse = self._places, minimum if self._largest else maximum
        lanes = target().lanes(places.dtype)
        worst = Variable(self._end(is_best=True), self._bar.dtype, lanes)
        for span in spans(0, places.shape[0], lanes):
            worst.set(worse(worst.get(), span.keep(places[span], self._end(is_best=True))))
        self._bar.set(fold_lanes(worst.get(), worse))

    def passes(self, updates: Value) -> Value:
        return ~(updates < self._bar if self._largest else updates > self._bar)


@dataclass(frozen=True)
class _Share:
    """The updates that one thread applies: those whose first index is `owned`, or else all."""

    out: View
    indices: Sequence[Fused]
    updates: Fused
    axes: Sequence[Axis]
    combine: Callable[[Value, Value], Value] | None
    owned: tuple[Int, Int] | None
    columns: tuple[Int, Int] | None = None  # or those in this range of the last axis
    bar: _Bar | None = None

    def locate(self, at: Sequence[Int], span: Span) -> tuple[Value, Value]:
        """The offsets that the indices give, and which of them are this thread's."""
        offset, is_mine = as_value(0), span.mask
        for number, (listing, axis) in enumerate(zip(self.indices, self.axes, strict=True)):
            place = _checked(span.keep(listing[*at, span], 0), axis)
            offset += place * axis.stride
            if self.owned and number == 0:
                is_mine &= (place >= self.owned[0]) & (place < self.owned[1])
        return offset, is_mine

    def _apply(self, row: Pointer, at: Sequence[Int], span: Span) -> None:
        there = View(self.out.shape[-1:], self.out.strides[-1:], row)
        new = self.updates[*at, span]
        there[span] = self.combine(there[span], new) if self.combine else new

    def _spans(self) -> Iterator[Span]:
        width, lanes = self.updates.shape[-1], target().lanes(self.out.dtype)
        if isinstance(width, int):
            lanes = min(lanes, 1 << (width - 1).bit_length())
        return spans(*(self.columns or (0, width)), lanes)

    def _list(self, index: Sequence[Int], start: Int, count: Int, words: Pointer) -> Int:
        """Write a batch's offsets, and tell how many. Selected ones carry their numbers."""
        steps = [leaf.strides[len(index)] for listing in self.indices for leaf in listing.leaves]
        is_dense = all(is_static(step, 1) or is_static(step, 2) for step in steps)
        listed = Variable(0)
        width = target().lanes(INT64) * (_UNROLL if self.bar else 1)
        for span in spans(0, count, width if is_dense else 1):
            offsets, is_mine = self.locate(index, span.at(start + span.start))
            if not self._selects:
                words[Span(span.start, span.width)] = offsets
                continue
            if self.bar:
                is_mine &= self.bar.passes(self.updates[*index, span.at(start + span.start)])
            with when(not self.bar or any_lane(is_mine)):
                word = offsets.astype(INT64) << _BATCH_BITS | span.positions(INT64)
                append(words, listed, word, is_mine)
        return listed.get() if self._selects else count

    @property
    def _selects(self) -> bool:
        return bool(self.owned or self.bar)

    def slices(self, index: Sequence[Int]) -> None:
        """Apply the updates along the axis after `index`. Each has one index for all its slice."""
        length, *inner, width = self.updates.shape[len(index) :]
        is_point, words = is_static(volume([*inner, width]), 1), scratch(INT64, _BATCH)
        for start in loop(0, length, _BATCH):

            def entry(number: Int, *within: Int) -> tuple[Pointer, list[Int]]:
                offset = words[number]
                if self._selects:
                    offset, number = offset >> _BATCH_BITS, offset & (_BATCH - 1)
                at = [*index, start + number, *within]
                return self.out.at(at) + offset, at

            if self.bar:
                with when(start & (_BETWEEN_BARS - 1) == 0):
                    self.bar.renew()
            count = self._list(index, start, minimum(length - start, _BATCH), words)
            whole = count & -_UNROLL if is_point else 0
            for group in loop(0, whole, _UNROLL):
                for number in range(_UNROLL):
                    self._apply(*entry(group + number, *[0] * len(inner)), Span(0, 1))
            for later in loop(whole, count):
                for within in grid(inner):
                    row, at = entry(later, *within)
                    next_row, next_at = entry(minimum(later + _AHEAD, count - 1), *within)
                    for span in self._spans():
                        if span.width > 1:
                            (next_row + span.start * self.out.strides[-1]).prefetch()
                            for view in self.updates.views:
                                view.at([*next_at, span]).prefetch()
                        self._apply(row, at, span)

    def elements(self, at: Sequence[Int]) -> None:
        """Apply one row of updates, which have an index each. Often those are all the same."""
        for span in self._spans():
            differ = as_value(False)
            for listing in self.indices:
                differ |= any_lane((listing[*at, span] != listing[*at, span.start]) & span.mask)
            for one_by_one in either(differ):
                count = span.width if span.count is None else span.count
                for column in loop(span.start, span.start + (count if one_by_one else 1)):
                    offset, is_mine = self.locate(at, Span(column, 1))
                    row = self.out.at(at) + offset
                    if one_by_one and self.owned:  # a branch would be mispredicted half the time
                        aside = scratch(row.dtype, 1) + -column * self.out.strides[-1]
                        row = Pointer(where(is_mine, row.address, aside.address), row.dtype)
                    with when(one_by_one or is_mine):
                        self._apply(row, at, Span(column, 1) if one_by_one else span)


def _shares(
    whole: _Share, rank: int, threads: Int, *, by_slices: bool
) -> Iterator[tuple[list[Int], _Share]]:
    """Threads take whole positions of the first `rank` axes. Without any, they take columns if
    each of many has its own index, or else a range of places."""
    shape, axes = whole.updates.shape, whole.axes
    outer, work, width = shape[:rank], 2 * volume(shape[rank:]), shape[-1]
    can_share = is_static(volume(outer), 1) and bool(axes) and target().threaded
    size = volume([width, *(axis.length for axis in axes)])
    by_columns = can_share and not by_slices and width >= _MANY_COLUMNS
    pays = (as_value(width >= _WIDE) | (size >= _LARGE)) & ~as_value(by_columns)
    for is_shared in either(pays & (threads > 1) if can_share else False):
        if is_shared:
            for first, last in parallel_ranges(threads, work // threads):
                owned = axes[0].length * first // threads, axes[0].length * last // threads
                yield [0] * rank, replace(whole, owned=owned)
        elif by_columns is False:
            yield from ((index, whole) for index in parallel(outer, work))
        else:
            parts = where(by_columns, threads, 1)
            for first, last in parallel_ranges(parts, work // parts):
                columns = width * first // parts, width * last // parts
                yield [0] * rank, replace(whole, columns=columns)


def _are_fixed_from(axis: int, indices: Sequence[Fused]) -> bool:
    steps = (step for listing in indices for leaf in listing.leaves for step in leaf.strides[axis:])
    return all(is_static(step, 0) for step in steps)


def scatter(
    out: View,
    indices: Sequence[Fused],
    updates: Fused,
    axes: Sequence[Axis],
    threads: Int,
    *,
    ranks: Sequence[int],
    combine: Callable[[Value, Value], Value] | None,
) -> None:
    """All operands have the updates' shape: [*outer, *listed, *inner]; `ranks` has the first two.

    Only updates that differ in `listed` may meet. `out` has no stride along those axes: there,
    each of the `indices` gives a position along one of the `axes`.
    """
    outer, inner = ranks[0], sum(ranks)
    by_slices = _are_fixed_from(inner, indices)
    whole = _Share(out, indices, updates, axes, combine, None)
    for index, share in _shares(whole, outer, threads, by_slices=by_slices):
        is_crowded: Value | bool = False
        is_points = ranks[1] == len(axes) == 1 and is_static(volume(updates.shape[inner:]), 1)
        if is_points and combine in (larger, smaller) and not share.owned and out.dtype is not BOOL:
            places = View((axes[0].length,), (axes[0].stride,), out.at(index))
            is_few = axes[0].length <= _BETWEEN_BARS
            is_crowded = is_few & (updates.shape[outer] >= _CROWDED * axes[0].length)
        for has_bar in either(can_compress() and is_crowded):
            if has_bar:
                replace(share, bar=_Bar(places, largest=combine is larger)).slices(index)
                continue
            for rest in grid(updates.shape[outer : inner - 1 if by_slices else -1]):
                (share.slices if by_slices else share.elements)([*index, *rest])


def save_places(
    out: View, indices: Sequence[Fused], updates: Fused, axes: Sequence[Axis], *_: Any, **__: Any
) -> None:
    """Save what `scatter` overwrites, given its arguments."""
    share, by_rows = _Share(out, indices, updates, axes, None, None), _are_fixed_from(-1, indices)
    *outer, width = updates.shape
    for row in grid(outer):
        for column in loop(1 if by_rows else width):
            offset, _mine = share.locate(row, Span(column, 1))
            journal.save(out.at([*row, column]) + offset, width if by_rows else 1, out.strides[-1])
