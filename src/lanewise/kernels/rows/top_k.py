"""The best k elements of each row.

A sample of the row gives a bar that k elements are sure to reach. One scan then collects those
that do. Whenever they fill their room they are sorted and cut to k, which raises the bar.

An element is sorted as one word: its key, with the lowest bits given over to its position.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lanewise.dtypes import FLOAT32, INT32, INT64, UINT64, DType, integer
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    any_lane,
    as_value,
    ceil_div,
    clamp,
    constant,
    copy_elements,
    either,
    is_nan,
    is_static,
    loop,
    mask_bits,
    maximum,
    minimum,
    parallel,
    repeat,
    spans,
    target,
    when,
    where,
    worker,
)
from lanewise.kernels.compaction import set_bits
from lanewise.kernels.fixed_point.arithmetic import leading_zeros
from lanewise.kernels.rows.folds import leaders
from lanewise.kernels.rows.quicksort import FEW, sort_many
from lanewise.kernels.rows.sorting import MOST_UNIT, sort, unit
from lanewise.kernels.rows.traverse import Row
from lanewise.kernels.views import Fused, View

MOST_LENGTH = (1 << 32) - 1  # a position takes no more than half of a word
_MOST_STEP = 64  # elements that the scan tests at once
_MOST_SAMPLES = 64  # for each group
_LEAST_ROOM = 2 * MOST_UNIT
SLACK = _LEAST_ROOM + _MOST_STEP + 2 * MOST_UNIT  # words that a workspace needs beyond 2k


def _key_dtype(dtype: DType) -> DType:
    return INT64 if dtype.bits == 64 else INT32


def key_of(x: Value, *, largest: bool) -> Value:
    """An integer that is larger for a better value. Zeros are equal, and NaN is the largest."""
    dtype = _key_dtype(x.dtype)
    if x.dtype.is_float:
        bits = x.view(dtype)
        key = where(is_nan(x), dtype.largest, where(bits < 0, dtype.lowest - bits, bits))
    elif x.dtype is integer(dtype.bits, signed=False):
        key = x.view(dtype) ^ dtype.lowest
    else:
        key = x.astype(dtype)
    return key if largest else ~key


def _float_of(key: Value, dtype: DType) -> Value:
    return where(key < 0, key.dtype.lowest - key, key).view(dtype)


def _test(bar: Value, dtype: DType, *, largest: bool) -> Callable[[Value], Value]:
    """Whether values may have keys from `bar` up. Floats need one comparison, if NaN passes."""
    if not dtype.is_float:
        return lambda x: key_of(x, largest=largest) >= bar
    infinity = constant(math.inf, dtype).view(bar.dtype)
    limit = _float_of(clamp(bar if largest else ~bar, -infinity, infinity), dtype)
    return lambda x: ~(x < limit if largest else x > limit)


def word_of(key: Value, position: Value, mask: Int = MOST_LENGTH) -> Value:
    """Of equal keys, the earlier has the larger word."""
    return key.astype(INT64) << (64 - key.dtype.bits) & ~mask | ~position.astype(INT64) & mask


def few(x: Row, *places: Row, largest: bool) -> None:
    """The indices of the few best, each kept in a register."""
    keys = x.map(lambda v: key_of(v, largest=largest), dtype=_key_dtype(x.dtype))
    if keys.dtype is INT64:  # it leaves no room in its word
        parts = [keys, x.positions(INT64).map(Value.__invert__)]
    else:
        parts = [keys.map(word_of, x.positions(INT32), dtype=INT64)]
    first, *others = parts * len(places)
    best = first.fold_with(leaders(len(places), len(parts)), *others)[len(parts) - 1 :: len(parts)]
    for place, word in zip(places, best, strict=True):
        place.put(~word & MOST_LENGTH)


@dataclass(frozen=True)
class _Selection:
    """The search between `start` and `stop` in one row. The best end up at the front of `words`."""

    x: Fused | View
    row: Sequence[Int]
    start: Int
    stop: Int
    largest: bool
    words: Pointer
    spare: Pointer
    position_bits: Value

    @property
    def _mask(self) -> Value:
        return (1 << self.position_bits) - 1

    def _keys(self, span: Span) -> Value:
        return key_of(self.x[*self.row, span], largest=self.largest)

    def _collect(self, at: Int, span: Span) -> None:
        self.words[Span(at, span.width)] = word_of(self._keys(span), span.positions(), self._mask)

    def position(self, at: Int | Span) -> Value:
        """The limit only matters if another thread changes `x` while it is being read."""
        position = minimum(~self.words[at] & self._mask, as_value(self.stop - 1).astype(INT64))
        return position.astype(target().index)

    def _collect_all(self) -> None:
        """A rising row is read backwards, which leaves the sort little to do."""
        start, stop = self.start, self.stop
        is_rising = self._keys(Span(stop - 1, 1)) > self._keys(Span(start, 1))
        for span in spans(0, stop - start, unit()):
            backwards = stop - span.start - span.width if span.count is None else start
            self._collect(span.start, span.at(where(is_rising, backwards, start + span.start)))

    def _sample(self, groups: Value) -> None:
        """The best keys of disjoint groups, which are spread over the row from its end."""
        step = groups * ceil_div((self.stop - self.start) // groups, _MOST_SAMPLES)
        for group in loop(0, groups, unit()):
            last = self.stop - unit() - group
            best = Variable(self._keys(Span(last, unit())))
            for back in loop(step, last - self.start + 1, step):
                best.set(maximum(best, self._keys(Span(last - back, unit()))))
            self.words[Span(group, unit())] = best

    def _scan(self, position: Variable, count: Variable, room: Int, bar: Value) -> None:
        """Collect what reaches the bar, until the room is full or the row ends."""
        step = min(_MOST_STEP, 4 * target().lanes(bar.dtype))
        reaches = _test(bar, self.x.dtype.compute, largest=self.largest)
        with repeat(lambda: (position < self.stop) & (count < room)):
            bits, last = Variable(0, UINT64), self.stop - step
            with repeat(lambda: position <= last) as found:
                bits.set(mask_bits(reaches(self.x[*self.row, Span(position.get(), step)])))
                with when(bits != 0):
                    found()
                position += step
            first = position.get()
            with when((first > last) & (first < self.stop)):
                span = Span(first, step, self.stop - first)
                bits.set(mask_bits(reaches(self.x[*self.row, span]) & span.mask))
            for lane in set_bits(bits.get()):
                self._collect(count.get(), Span(first + lane, 1))
                count += 1
            position += step

    def _settle(self, count: Value, k: Int) -> None:
        """Sort each run of words whose 64-bit keys agree, by the bits that the position hid."""
        words, mask, first = self.words, self._mask, Variable(0)
        with repeat(lambda: first < k):
            after = Variable(first + 1)
            with repeat(lambda: after < count) as stop:
                with when((words[after.get()] ^ words[first.get()]) & ~mask != 0):
                    stop()
                after += 1
            with when(after - first > 1):
                for at in loop(first.get(), after.get()):
                    position = self.position(at)
                    hidden = self._keys(Span(position, 1)) << (64 - self.position_bits)
                    self.spare[at - first] = word_of(hidden ^ INT64.lowest, position, mask)
                sort(self.spare, after - first)
                copy_elements(words + first.get(), self.spare, after - first)
            first.set(after)

    def _recollect(self, k: Int) -> None:
        """Undo what `_settle` did to the words, but not to their order."""
        for at in loop(k):
            self._collect(at, Span(self.position(at), 1))

    def select(self, k: Int) -> None:
        dtype, room = _key_dtype(self.x.dtype), 2 * k + _LEAST_ROOM
        count, position = Variable(self.stop - self.start), Variable(self.stop)
        is_sample, bar = Variable(count > room), Variable(0, dtype)
        for is_long in either(is_sample.get()):
            if is_long:
                count.set((2 * k + (unit() - 1)) & -unit())
                position.set(self.start)
                self._sample(count.get())
            else:
                self._collect_all()
        with repeat() as finish:
            if isinstance(room, int) and room <= FEW:
                sort(self.words, count.get())
            else:  # 64-bit keys that tie in their words may lie on both sides of `k`
                sort_many(self.words, count.get(), count.get() if dtype is INT64 else k)
            for was_sample in either(is_sample.get()):
                if was_sample:
                    bar.set(self.words[k - 1].astype(dtype))
                    count.set(0)
                    continue
                if dtype is INT64:
                    self._settle(count.get(), k)
                worst = self._keys(Span(self.position(k - 1), 1))
                with when((position >= self.stop) | (worst == dtype.largest)):
                    finish()
                if dtype is INT64:
                    self._recollect(k)
                bar.set(worst + 1)  # a later element that ties with one that is kept loses to it
                count.set(k)
            is_sample.set(False)
            self._scan(position, count, room, bar.get())

    def report(
        self, values: Fused, indices: Fused, row: list[Int], origins: View | None, *places: Int
    ) -> None:
        for place in loop(*places):
            position = self.position(place)
            values[*row, place] = self.x[*self.row, position]
            indices[*row, place] = position if origins is None else origins[*self.row, position]

    def report_floats(self, values: Fused, indices: Fused, row: list[Int], k: Int) -> None:
        """A key tells its float, but for the sign of a zero and the bits of a NaN."""
        for span in spans(0, k, target().lanes(INT64)):
            keys = (self.words[span] >> 32).astype(INT32)
            keys = keys if self.largest else ~keys
            for is_unsure in either(any_lane(span.mask & ((keys == 0) | (keys == INT32.largest)))):
                if is_unsure:
                    stop = minimum(span.start + span.width, k)
                    self.report(values, indices, row, None, span.start, stop)
                else:
                    values[*row, span] = _float_of(keys, FLOAT32)
                    indices[*row, span] = self.position(span).astype(INT64)


def top_k(
    x: Fused | View,
    origins: View | None,
    values: Fused,
    indices: Fused,
    workspace: View,
    *,
    largest: bool,
) -> None:
    """The outputs are [..., pieces, k]: the best of each of so many equal parts of a row.

    `origins` holds the index to report for each element, if that is not its position. Each thread
    has a row of words in the `workspace`, and for 64-bit keys a spare one.
    """
    *outer, pieces, k = values.shape
    length = x.shape[-1]
    share = length // pieces
    for *row, piece in parallel([*outer, pieces], share + 32 * k + 256):
        start: Int = 0
        stop = length
        if not is_static(pieces, 1):
            start, stop = piece * share, where(piece == pieces - 1, length, (piece + 1) * share)
        bits = as_value(32, INT64)
        if x.dtype.bits == 64:
            bits = 64 - leading_zeros(as_value(length).astype(INT64))
        memory = workspace.at([worker(), 0]), workspace.at([worker(), 1])
        selection = _Selection(x, row, start, stop, largest, *memory, bits)
        selection.select(k)
        if origins is None and x.dtype.compute is FLOAT32:
            selection.report_floats(values, indices, [*row, piece], k)
        else:
            selection.report(values, indices, [*row, piece], origins, 0, k)
