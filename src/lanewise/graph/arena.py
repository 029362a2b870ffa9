"""Places buffers in one block of memory, sharing it between those whose lives do not overlap."""

from collections.abc import Sequence
from typing import NamedTuple


class Lifetime(NamedTuple):
    first: int
    last: int
    size: int


def _overlaps(lifetimes: Sequence[Lifetime]) -> list[list[int]]:
    neighbours: list[list[int]] = [[] for _ in lifetimes]
    alive: list[int] = []
    for new in sorted(range(len(lifetimes)), key=lambda i: lifetimes[i].first):
        alive = [i for i in alive if lifetimes[i].last >= lifetimes[new].first]
        for other in alive:
            neighbours[other].append(new)
        neighbours[new] += alive
        alive.append(new)
    return neighbours


def stack(lifetimes: Sequence[Lifetime]) -> list[tuple[int, list[int]]]:
    """Each buffer, from the bottom up, with the ones that it must lie above.

    The largest go first, each into the lowest gap that fits. The answer is an order and not a set
    of offsets, so it stays valid whatever the sizes are in a later call.
    """
    neighbours = _overlaps(lifetimes)
    offsets: dict[int, int] = {}
    for new in sorted(range(len(lifetimes)), key=lambda i: -lifetimes[i].size):
        offset = 0
        for other in sorted((i for i in neighbours[new] if i in offsets), key=offsets.__getitem__):
            if offset + lifetimes[new].size <= offsets[other]:
                break
            offset = max(offset, offsets[other] + lifetimes[other].size)
        offsets[new] = offset
    rank = {buffer: n for n, buffer in enumerate(sorted(offsets, key=offsets.__getitem__))}
    return [(i, [other for other in neighbours[i] if rank[other] < rank[i]]) for i in rank]
