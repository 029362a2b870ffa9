"""Places buffers in one block of memory, sharing it between those whose lives do not overlap."""

from collections.abc import Sequence
from typing import NamedTuple

from lanewise.model.constants import ALIGNMENT

# With more alive at once, those that live longest get places of their own, which keeps the time to
# plan in proportion to the number of buffers.
_MOST_ALIVE = 128


class Lifetime(NamedTuple):
    first: int
    last: int
    size: int


def _overlaps(lifetimes: Sequence[Lifetime]) -> tuple[dict[int, list[int]], list[int]]:
    """The buffers that each one is alive with, and those that are set apart from a crowd."""
    neighbours: dict[int, list[int]] = {}
    alive: list[int] = []
    apart: list[int] = []
    for new in sorted(range(len(lifetimes)), key=lambda i: lifetimes[i].first):
        alive = [i for i in alive if lifetimes[i].last >= lifetimes[new].first]
        for other in alive:
            neighbours[other].append(new)
        neighbours[new] = alive.copy()
        alive.append(new)
        if len(alive) > _MOST_ALIVE:
            apart.append(max(alive, key=lambda i: lifetimes[i].last))
            alive.remove(apart[-1])
            del neighbours[apart[-1]]
    return {i: [n for n in others if n in neighbours] for i, others in neighbours.items()}, apart


def stack(lifetimes: Sequence[Lifetime]) -> list[tuple[int, list[int]]]:
    """Each buffer, from the bottom up, with the ones that it must lie above.

    The largest go first, each into the lowest gap that fits. The answer is an order and not a set
    of offsets, so it stays valid whatever the sizes are in a later call.
    """
    neighbours, apart = _overlaps(lifetimes)
    offsets: dict[int, int] = {}
    for new in sorted(neighbours, key=lambda i: (-lifetimes[i].size, i)):
        offset = 0
        for other in sorted((i for i in neighbours[new] if i in offsets), key=offsets.__getitem__):
            if offset + lifetimes[new].size <= offsets[other]:
                break
            offset = max(offset, offsets[other] + lifetimes[other].size)
        offsets[new] = offset
    rank = {buffer: n for n, buffer in enumerate(sorted(offsets, key=offsets.__getitem__))}
    bottom = [(buffer, apart[max(n - 1, 0) : n]) for n, buffer in enumerate(apart)]
    below = {i: [other for other in neighbours[i] if rank[other] < rank[i]] for i in rank}
    return bottom + [(i, below[i] or apart[-1:]) for i in rank]


def centred(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int] | None:
    """Each buffer's offset, and the size of all, where buffers that share memory share a middle.

    Threads take the halves of a tensor. So a cache line stays with one thread, and need not be
    taken from another's cache to be written. This takes more memory than `stack` does.
    """
    neighbours, apart = _overlaps(lifetimes)
    if apart:
        return None
    slot_of: dict[int, int] = {}
    bounds, offsets = [0], [0] * len(lifetimes)
    for new in sorted(neighbours, key=lambda i: (-lifetimes[i].size, i)):
        taken, size = {slot_of.get(other) for other in neighbours[new]}, lifetimes[new].size
        slot = slot_of[new] = next(n for n in range(len(bounds)) if n not in taken)
        if slot == len(bounds) - 1:
            bounds.append(bounds[-1] + size + -size % ALIGNMENT)
        offsets[new] = (bounds[slot] + bounds[slot + 1] - size) // (2 * ALIGNMENT) * ALIGNMENT
    return offsets, bounds[-1]
