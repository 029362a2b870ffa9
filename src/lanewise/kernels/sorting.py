"""Ranks elements by integer keys, and sorts them with a bitonic network.

Every comparison of this network moves the better item to the front. So any number of units can be
sorted: the ones that are missing act as if they were worst.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from lanewise.dtypes import BOOL, INT32, INT64, DType, integer
from lanewise.jit import (
    Int,
    Span,
    Value,
    Variable,
    concat,
    constant,
    is_nan,
    loop,
    minimum,
    repeat,
    shuffle,
    split,
    target,
    when,
    where,
)
from lanewise.kernels.views import View

# A key and its position, in one word if they fit. The larger item is the better one.
Item: TypeAlias = tuple[Value, ...]

MOST_UNIT = 16
_CACHED = 2048  # items that stay in the first-level cache


def key_dtype(dtype: DType) -> DType:
    return INT64 if dtype.bits == 64 else INT32


def key_of(x: Value, *, largest: bool) -> Value:
    """An integer that is larger for a better value. Zeros are equal, and NaN is the largest."""
    dtype = key_dtype(x.dtype)
    if x.dtype.is_float:
        bits = x.view(dtype)
        key = where(is_nan(x), dtype.largest, where(bits < 0, dtype.lowest - bits, bits))
    elif x.dtype is integer(dtype.bits, signed=False):
        key = x.view(dtype) ^ dtype.lowest
    else:
        key = x.astype(dtype)
    return key if largest else ~key


def packed(key: Value, position: Value) -> Value:
    """A 32-bit key and its position in one word."""
    return key.astype(INT64) << 32 | ~position.astype(INT64) & 0xFFFFFFFF


def position_in(word: Value) -> Value:
    return ~word & 0xFFFFFFFF


def _beats(a: Item, b: Item) -> Value:
    return a[0] > b[0] if len(a) == 1 else (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))


def _registers(item: Item) -> list[Item]:
    """Masks that span several registers cost more than they save."""
    lanes = min(item[0].lanes, target().lanes(INT64))
    return list(zip(*(split(word, lanes) for word in item), strict=True))


def _joined(registers: Iterable[Item]) -> Item:
    return tuple(map(concat, zip(*registers, strict=True)))


def _ordered(a: Item, b: Item) -> tuple[Item, Item]:
    """The better and the worse of each lane."""
    pairs = [(_beats(x, y), x, y) for x, y in zip(_registers(a), _registers(b), strict=True)]
    better = _joined(_choose(wins, x, y) for wins, x, y in pairs)
    return better, _joined(_choose(wins, y, x) for wins, x, y in pairs)


def _choose(condition: Value, a: Item, b: Item) -> Item:
    return tuple(where(condition, x, y) for x, y in zip(a, b, strict=True))


def _flipped(item: Item, bits: int) -> Item:
    return tuple(shuffle(x, x, [lane ^ bits for lane in range(x.lanes)]) for x in item)


def _exchange(item: Item, bits: int) -> Item:
    """Order each lane with the one whose number differs in `bits`."""
    in_front = constant([lane < lane ^ bits for lane in range(item[0].lanes)], BOOL)
    other = _flipped(item, bits)
    if len(item) == 1:
        return _choose(in_front, *_ordered(item, other))
    parts = zip(_registers((in_front,)), _registers(item), _registers(other), strict=True)
    return _joined(_choose(_beats(b, a) ^ first, a, b) for (first,), a, b in parts)


def _halvings(size: int) -> list[int]:
    return [size >> level for level in range(1, size.bit_length())]


class Items:
    """Items in memory: `planes` has one row for each word of an item."""

    def __init__(self, planes: View, index: Sequence[Int], key: DType) -> None:
        self._planes = [planes.at([*index, word]) for word in range(int(planes.shape[-2]))]  # type: ignore[arg-type]
        self._key = key
        self.unit = min(MOST_UNIT, 4 * target().lanes(INT64) // len(self._planes))

    def _load(self, span: Span) -> Item:
        return tuple(plane[span] for plane in self._planes)

    def _store(self, span: Span, item: Item) -> None:
        for plane, word in zip(self._planes, item, strict=True):
            plane[span] = word

    def put(self, span: Span, key: Value, position: Value) -> None:
        """Lanes past a tail are written too, with arbitrary items."""
        whole = Span(span.start, span.width)
        if len(self._planes) == 1:
            self._store(whole, (packed(key, position),))
        else:
            self._store(whole, (key.astype(INT64), ~position.astype(INT64)))

    def key(self, at: Int) -> Value:
        word = self._planes[0][at]
        return (word if len(self._planes) == 2 else word >> 32).astype(self._key)

    def position(self, at: Int) -> Value:
        word = self._planes[-1][at]
        return (~word if len(self._planes) == 2 else position_in(word)).astype(target().index)

    def _mirror(self, stop: Value, run: Value) -> None:
        """Order the items of each two runs from their outer ends inwards."""
        unit = self.unit
        for front in _fronts(0, stop, run, unit):
            back = front ^ (2 * run - unit)
            with when(back < stop):
                here, there = Span(front, unit), Span(back, unit)
                better, worse = _ordered(self._load(here), _flipped(self._load(there), unit - 1))
                self._store(here, better)
                self._store(there, _flipped(worse, unit - 1))

    def _halve(self, start: Int, stop: Value, end: Value, distance: Variable, levels: int) -> None:
        """Order units `distance` apart, then half as far, and so on, in one trip through memory.

        The unit at `end` is all worst, and stands in for those beyond it.
        """
        least = distance >> (levels - 1)
        for front in _fronts(start, stop, 2 * distance - least, self.unit):
            places = [Span(minimum(front + n * least, end), self.unit) for n in range(1 << levels)]
            units = [self._load(place) for place in places]
            for bit in _halvings(len(units)):
                for n in (n for n in range(len(units)) if not n & bit):
                    units[n], units[n | bit] = _ordered(units[n], units[n | bit])
            for place, item in zip(places, units, strict=True):
                self._store(place, item)
        distance.set(least >> 1)

    def _within_units(self, start: Int, stop: Value, steps: Sequence[int]) -> None:
        for at in loop(start, stop, self.unit):
            item = self._load(Span(at, self.unit))
            for bits in steps:
                item = _exchange(item, bits)
            self._store(Span(at, self.unit), item)

    def _merge(self, count: Value, end: Value, run: Value) -> None:
        self._mirror(count, run)
        far = Variable(run >> 1)
        with repeat(lambda: far >= _CACHED):
            self._halve(0, count, end, far, 2)
        for start in loop(0, count, _CACHED):
            stop, near = minimum(count, start + _CACHED), Variable(far.get())
            with repeat(lambda: near > self.unit):
                self._halve(start, stop, end, near, 2)
            with when(near == self.unit):
                self._halve(start, stop, end, near, 1)
            self._within_units(start, stop, _halvings(self.unit))

    def _runs_follow_on(self, count: Value, run: Value) -> Value:
        """Whether each two runs are already in order, as they are for sorted or equal input."""
        seam = Variable(run)
        with repeat(lambda: seam < count) as stop:
            with when(_beats(self._load(Span(seam.get(), 1)), self._load(Span(seam - 1, 1)))):
                stop()
            seam += 2 * run
        return seam >= count

    def sort(self, count: Value) -> None:
        """Put the best first. This needs room for two units more."""
        unit, end = self.unit, (count + (self.unit - 1)) & -self.unit
        for at in (count, end):
            self._store(Span(at, unit), (constant(INT64.lowest, INT64),) * len(self._planes))
        sizes = [unit, *_halvings(unit)][-2::-1]
        self._within_units(0, count, [b for n in sizes for b in (n - 1, *_halvings(n // 2))])
        run = Variable(unit)  # the length of the sorted runs, which are merged in pairs
        with repeat(lambda: run < count):
            with when(~self._runs_follow_on(count, run.get())):
                self._merge(count, end, run.get())
            run += run


def _fronts(start: Int, stop: Value, bits: Value, unit: int) -> Iterator[Value]:
    """The units in a range whose positions have none of `bits`."""
    front = Variable(start)
    with repeat(lambda: front < stop):
        yield front.get()
        front.set(((front | bits) + unit) & ~bits)
