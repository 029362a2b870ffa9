"""Sorts int64 words from the largest down, with a bitonic network.

Every comparison of this network moves the larger word to the front. So any number of words can be
sorted: the ones that are missing act as if they were the lowest.
"""

from collections.abc import Iterator, Sequence

from lanewise.dtypes import BOOL, INT64
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    concat,
    constant,
    loop,
    maximum,
    minimum,
    repeat,
    shuffle,
    target,
    when,
    where,
)
from lanewise.jit.memory import opaque

MOST_UNIT = 16
_CACHED = 2048  # words that stay in the first-level cache


def unit() -> int:
    """The words that are sorted in registers."""
    return min(MOST_UNIT, 4 * target().lanes(INT64))


def _flipped(x: Value, bits: int) -> Value:
    return shuffle(x, x, [lane ^ bits for lane in range(x.lanes)])


def _halvings(size: int) -> list[int]:
    return [size >> level for level in range(1, size.bit_length())]


def _fronts(start: Int, stop: Value, bits: Value) -> Iterator[Value]:
    """The units in a range whose positions have none of `bits`."""
    front = Variable(start)
    with repeat(lambda: front < stop):
        yield front.get()
        front.set(((front | bits) + unit()) & ~bits)


def _in_front(bits: int, width: int) -> Value:
    """The lanes that come before those whose numbers differ in `bits`."""
    lanes, top = target().lanes(INT64), 1 << bits.bit_length() - 1
    if top < lanes and target().has("avx512f"):  # LLVM would blend, and not mask, by a constant
        return concat([opaque(range(lanes), INT64, lanes) & top == 0] * (width // lanes))
    return constant([not lane & top for lane in range(width)], BOOL)


def _side_by_side(start: Int, stop: Value) -> Iterator[Span]:
    """Two units at once hide each other's latencies, where they fit in registers."""
    width = unit() * (2 if target().has("avx512f") else 1)
    return (Span(at, width) for at in loop(start, stop, width))


def _exchanged(x: Value, steps: Sequence[int]) -> Value:
    """In each step, order every lane with the one whose number differs in those bits."""
    for bits in steps:
        in_front = _in_front(bits, x.lanes)
        other = _flipped(x, bits)
        x = where(in_front, maximum(x, other), minimum(x, other))
    return x


def sorted_unit(x: Value) -> Value:
    sizes = [unit(), *_halvings(unit())][-2::-1]
    return _exchanged(x, [bits for n in sizes for bits in (n - 1, *_halvings(n // 2))])


def _mirror(words: Pointer, count: Value, run: Value) -> None:
    """Order the words of each two runs from their outer ends inwards."""
    for front in _fronts(0, count, run):
        back = front ^ (2 * run - unit())
        with when(back < count):
            here, there = Span(front, unit()), Span(back, unit())
            a, b = words[here], words[there][::-1]
            words[here], words[there] = maximum(a, b), minimum(a, b)[::-1]


def _halve(
    words: Pointer, start: Int, stop: Value, end: Value, distance: Variable, levels: int
) -> None:
    """Order units `distance` apart, then half as far, and so on, in one trip through memory.

    The unit at `end` holds the lowest words, and stands in for those beyond it.
    """
    least = distance >> (levels - 1)
    for front in _fronts(start, stop, 2 * distance - least):
        places = [Span(minimum(front + n * least, end), unit()) for n in range(1 << levels)]
        units = [words[place] for place in places]
        for bit in _halvings(len(units)):
            for n in (n for n in range(len(units)) if not n & bit):
                a, b = units[n], units[n | bit]
                units[n], units[n | bit] = maximum(a, b), minimum(a, b)
        for place, x in zip(places, units, strict=True):
            words[place] = x
    distance.set(least >> 1)


def _merge(words: Pointer, count: Value, end: Value, run: Value) -> None:
    _mirror(words, count, run)
    far = Variable(run >> 1)
    with repeat(lambda: far >= _CACHED):
        _halve(words, 0, count, end, far, 2)
    for start in loop(0, count, _CACHED):
        stop, near = minimum(count, start + _CACHED), Variable(far.get())
        with repeat(lambda: near > unit()):
            _halve(words, start, stop, end, near, 2)
        with when(near == unit()):
            _halve(words, start, stop, end, near, 1)
        for span in _side_by_side(start, stop):
            words[span] = _exchanged(words[span], _halvings(unit()))


def _runs_follow_on(words: Pointer, count: Value, run: Value) -> Value:
    """Whether each two runs are already in order, as they are for sorted or equal input."""
    seam = Variable(run)
    with repeat(lambda: seam < count) as stop:
        with when(words[seam.get()] > words[seam - 1]):
            stop()
        seam += 2 * run
    return seam >= count


def sort(words: Pointer, count: Value) -> None:
    """This overwrites two units after the words."""
    end = (count + (unit() - 1)) & -unit()
    words[Span(count, unit())] = words[Span(end, unit())] = INT64.lowest
    for span in _side_by_side(0, count):
        words[span] = sorted_unit(words[span])
    run = Variable(unit())  # the length of the sorted runs, which are merged in pairs
    with repeat(lambda: run < count):
        with when(~_runs_follow_on(words, count, run.get())):
            _merge(words, count, end, run.get())
        run += run
