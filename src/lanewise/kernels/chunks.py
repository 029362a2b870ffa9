"""Shares rows between threads, cutting long ones so that even a single row keeps them all busy."""

from collections.abc import Iterator, Sequence

from lanewise.jit import (
    Int,
    Odometer,
    Variable,
    ceil_div,
    is_static,
    loop,
    minimum,
    parallel_ranges,
    repeat,
    volume,
    when,
    where,
)


def row_chunks(
    outer: Sequence[Int], length: Int, chunk: int, cost: Int
) -> Iterator[tuple[list[Int], Int, Int]]:
    """A parallel loop that gives a row's index in `outer`, and the start and stop of a chunk of it.

    `cost` is that of one element. A fixed `length` that fits one chunk gives fixed bounds.
    """
    is_one = isinstance(length, int) and length <= chunk
    chunks = 1 if is_one else ceil_div(length, chunk)
    *blocks, height = outer or [1]
    if is_static(volume(outer) * chunks, 0):
        return
    for first, last in parallel_ranges(volume(outer) * chunks, minimum(length, chunk) * cost):
        with when(first < last):
            odometer, left = Odometer(blocks, first // chunks // height), Variable(last - first)
            row, number = Variable(first // chunks % height), Variable(first % chunks)
            with repeat(lambda: left > 0):
                # Short rows follow each other in a loop of their own, which works out little.
                run = where(chunks == 1, minimum(left.get(), height - row), 1)
                index, start = odometer.index, 0 if is_one else number * chunk
                stop = length if is_one else minimum(start + chunk, length)
                for position in loop(1) if is_static(height, 1) else loop(row.get(), row + run):
                    yield [*index, position][: len(outer)], start, stop
                left.set(left - run)
                number.set(where(number + 1 == chunks, 0, number + 1))
                below = row + where(number == 0, run, 0)
                row.set(where(below == height, 0, below))
                odometer.advance((below == height).astype(below.dtype))
