"""Sorts many int64 words from the largest down, by splitting them into few for the network."""

from lanewise.dtypes import INT64
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    any_lane,
    concat,
    copy_elements,
    either,
    repeat,
    scratch,
    spans,
    split,
    target,
    when,
    where,
)
from lanewise.kernels.compaction import append, can_compress, compressed
from lanewise.kernels.rows.sorting import MOST_UNIT, sort, sorted_unit, unit

FEW = 256  # words, which the network sorts sooner than they could be split
_BLOCK = 4  # registers that are read at once, since each read waits for the counts of the last
_DEEPEST = 48  # splits; past this the pivots are bad, and the network's time is the safe one


def _partition(words: Pointer, count: Value, pivot: Value) -> Value:
    """Move the words from `pivot` up to the front, and tell how many they are."""
    lanes = target().lanes(INT64)
    block = _BLOCK * lanes
    # With a block set aside at each end, there is always room to write whole registers.
    rest, high, low = (scratch(INT64, 3 * block + lanes) for _ in range(3))
    rest[Span(0, block)] = words[Span(0, block)]
    rest[Span(block, block)] = words[Span(count - block, block)]
    front, back, first, last = (
        Variable(0),
        Variable(count),
        Variable(block),
        Variable(count - block),
    )
    with repeat(lambda: last - first >= block):
        is_cramped = first - front <= back - last
        read = words[Span(where(is_cramped, first, last - block), block)]
        first += where(is_cramped, block, 0)
        last += where(is_cramped, 0, -block)
        for part in split(read, lanes):
            append(words, front, part, part >= pivot)
            others, found = compressed(part, part < pivot)
            words[Span(back - lanes, lanes)] = others[::-1]
            back += -found
    rest[Span(2 * block, block)] = words[Span(first.get(), block)]
    highs, lows = Variable(0), Variable(0)
    for span in spans(0, back - front, lanes):
        part = rest[Span(span.start, lanes)]
        append(high, highs, part, span.mask & (part >= pivot))
        append(low, lows, part, span.mask & (part < pivot))
    copy_elements(words + front, high, highs.get())
    copy_elements(words + (front + highs), low, lows.get())
    return front + highs


def _is_sorted(words: Pointer, count: Value) -> Value:
    is_sorted = Variable(True)
    with repeat() as stop:
        for span in spans(0, count - 1, unit()):
            with when(any_lane(words[span] < words[span.at(span.start + 1)])):
                is_sorted.set(False)
                stop()
        stop()
    return is_sorted.get()


def sort_many(words: Pointer, count: Value, wanted: Int) -> None:
    """Only the first `wanted` end up in order. It overwrites what `sort` does."""
    if not can_compress():
        sort(words, count)
        return
    ends, saved = scratch(target().index, _DEEPEST + 1), scratch(INT64, 2 * MOST_UNIT)
    start, depth = Variable(0), Variable(0)
    ends[0] = count
    with when(count > FEW):
        start.set(where(_is_sorted(words, count), count, 0))
    with repeat(lambda: (depth >= 0) & (start < wanted)):
        part, length, cut = words + start, ends[depth.get()] - start, Variable(0)
        with when((length > FEW) & (depth < _DEEPEST)):
            samples = concat([part[length // unit() * n] for n in range(unit())])
            cut.set(_partition(part, length, sorted_unit(samples)[unit() // 2]))
        for is_split in either((cut > 0) & (cut < length)):
            if is_split:
                depth += 1
                ends[depth.get()] = start + cut
                continue
            after = Span(0, 2 * unit())
            saved[after] = part[after.at(length)]
            sort(part, length)
            part[after.at(length)] = saved[after]
            start += length
            depth += -1
