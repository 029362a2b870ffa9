"""Shares rows between threads, cutting long ones so that even a single row keeps them all busy."""

from collections.abc import Iterator, Sequence

from lanewise.jit import Int, ceil_div, minimum, parallel


def row_chunks(
    outer: Sequence[Int], length: Int, chunk: int, cost: Int
) -> Iterator[tuple[list[Int], Int, Int]]:
    """A parallel loop that gives a row's index in `outer`, and the start and stop of a chunk of it.

    `cost` is that of one element. A fixed `length` that fits one chunk gives fixed bounds.
    """
    is_one = isinstance(length, int) and length <= chunk
    chunks = 1 if is_one else ceil_div(length, chunk)
    for *row, number in parallel([*outer, chunks], minimum(length, chunk) * cost):
        start = number * chunk
        yield row, start, length if is_one else minimum(start + chunk, length)
