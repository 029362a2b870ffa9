"""Memory for large outputs.

The system zeroes fresh pages, which takes about as long as most kernels take to fill them, and the
C library gives pages back as soon as a few large blocks are free. So the latest blocks are
remembered, and one is handed out again once no array refers to it.
"""

import sys
import threading

import numpy as np

from lanewise.dtypes import Array

LEAST_ALONE = 1 << 22  # bytes, from which a call's only output comes from here
LEAST_AMONG_OTHERS = 1 << 16
_MOST_BLOCKS = 512
_LEAST_KEPT, _MOST_KEPT = 1 << 24, 1 << 29  # bytes

_blocks: list[Array] = []  # the one that was handed out longest ago comes first
_lock = threading.Lock()


def _references(blocks: list[Array], position: int) -> int:
    return sys.getrefcount(blocks[position])


_UNUSED = _references([np.empty(0)], 0)


def _take(size: int, total: int) -> Array:
    for position in range(len(_blocks)):
        fits = size <= _blocks[position].size <= size + size // 4
        if fits and _references(_blocks, position) == _UNUSED:
            _blocks.append(_blocks.pop(position))
            return _blocks[-1]
    if size < total:
        size += size // 8  # among several outputs there is often a cache, which grows
    # In `y = f(x)`, the last call's outputs still live while the next are made.
    room = min(max(total * 5 // 2, _LEAST_KEPT), _MOST_KEPT) - size
    kept = sum(block.size for block in _blocks)
    while _blocks and (kept > room or len(_blocks) >= _MOST_BLOCKS):
        kept -= _blocks.pop(0).size
    block = np.empty(size, np.uint8)
    if room >= 0:
        _blocks.append(block)
    return block


def take(size: int, total: int) -> Array:
    """At least `size` bytes that nothing else uses, in a call whose outputs have `total` bytes."""
    # Never waiting means that neither a fork nor a signal handler can cause a deadlock.
    if not _lock.acquire(blocking=False):
        return np.empty(size, np.uint8)
    try:
        return _take(size, total)
    finally:
        _lock.release()
