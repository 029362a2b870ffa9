"""Memory for large outputs.

The system zeroes fresh pages, which takes about as long as most kernels take to fill them, and the
C library gives pages back as soon as a few large blocks are free. So the latest blocks are
remembered, and one is handed out again once no array refers to it.
"""

import sys
import threading
from collections import deque

import numpy as np

from lanewise.dtypes import Array

LEAST_ALONE = 1 << 22  # bytes, from which a call's only output comes from here
LEAST_AMONG_OTHERS = 1 << 14
_MOST_BLOCKS = 512
_MOST_TRIES = 8  # so that a caller who keeps every output does not pay for a long search
_LEAST_KEPT, _MOST_KEPT = 1 << 24, 1 << 29  # bytes
_SIZE_BITS = 3  # that a block's size has: four sizes between powers of two, so a cache can grow


class _Pool:
    def __init__(self) -> None:
        # By size. The size that was asked for longest ago comes first, as does each one's block.
        self._blocks: dict[int, deque[Array]] = {}
        self._count = self._bytes = 0

    def take(self, size: int, total: int) -> Array:
        step = 1 << max(size.bit_length() - _SIZE_BITS, 0)
        size += -size % step
        self._blocks[size] = blocks = self._blocks.pop(size, None) or deque()
        for _ in range(min(len(blocks), _MOST_TRIES)):
            blocks.rotate(-1)
            if sys.getrefcount(blocks[-1]) == _UNUSED:
                return blocks[-1]
        # In `y = f(x)`, the last call's outputs still live while the next are made.
        room = min(max(total * 3, _LEAST_KEPT), _MOST_KEPT) - size
        self._shrink(room)
        block = np.empty(size, np.uint8)
        if room >= 0:
            blocks.append(block)
            self._count, self._bytes = self._count + 1, self._bytes + size
        return block

    def _shrink(self, room: int) -> None:
        for size, blocks in self._blocks.items():
            while blocks and (self._bytes > room or self._count >= _MOST_BLOCKS):
                blocks.popleft()
                self._count, self._bytes = self._count - 1, self._bytes - size


_UNUSED = sys.getrefcount((_probe := deque([np.empty(0)]))[-1])
_pool, _lock = _Pool(), threading.Lock()


def take(size: int, total: int) -> Array:
    """At least `size` bytes that nothing else uses, in a call whose outputs have `total` bytes."""
    # Never waiting means that neither a fork nor a signal handler can cause a deadlock.
    if not _lock.acquire(False):
        return np.empty(size, np.uint8)
    try:
        return _pool.take(size, total)
    finally:
        _lock.release()
