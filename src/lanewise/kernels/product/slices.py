"""Long sums are taken in slices: a running sum may lose half a bit to each term that it adds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lanewise.jit import Int, Variable, ceil_div, grid, loop, minimum, volume

FLOAT_TERMS = 256  # of a slice
# With more terms than this, the slices are themselves too many to add up in float32.
MOST_FLOAT32_TERMS = 1024 * FLOAT_TERMS


class Slice(NamedTuple):
    """A box of positions that follow each other in the order of `grid`."""

    corner: list[Int]
    shape: tuple[Int, ...]
    start: Int  # the number of positions before it


def is_one_slice(shape: Sequence[Int], most: int) -> bool:
    return isinstance(count := volume(shape), int) and count <= most


def slices(shape: Sequence[Int], most: int) -> Iterator[Slice]:
    """Cover `shape`, which is not empty, with even slices of at most `most` positions."""
    axis = next(a for a in range(len(shape)) if is_one_slice(shape[a + 1 :], most))
    length, inner = shape[axis], shape[axis + 1 :]
    count = ceil_div(length, most // volume(inner))
    step = ceil_div(length, count)
    even = isinstance(length, int) and length % step == 0
    for outer in grid(shape[:axis]):
        for first in loop(0, length, step):
            corner = [*outer, first, *[0] * len(inner)]
            start = sum(i * volume(shape[a + 1 :]) for a, i in enumerate(corner[: axis + 1]))
            taken = step if even else minimum(step, length - first)
            yield Slice(corner, (*[1] * axis, taken, *inner), start)


def terms(
    shape: Sequence[Int], totals: Sequence[Variable], most: int = FLOAT_TERMS
) -> Iterator[list[Int]]:
    """Like `grid`, for a body that adds to `totals`."""
    if is_one_slice(shape, most) or not totals[0].dtype.is_float:
        yield from grid(shape)
        return
    earlier = [Variable(0, total.dtype, total.lanes) for total in totals]
    for piece in slices(shape, most):
        for index in grid(piece.shape):
            yield [first + i for first, i in zip(piece.corner, index, strict=True)]
        for before, total in zip(earlier, totals, strict=True):
            before += total
            total.set(0)
    for before, total in zip(earlier, totals, strict=True):
        total.set(before)
