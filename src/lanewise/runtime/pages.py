"""Memory for large outputs.

The system zeroes fresh pages, which takes about as long as most kernels take to fill them. So the
last two blocks are remembered, and one is handed out again once no array refers to it.
"""

import sys

import numpy as np

from lanewise.dtypes import Array

LEAST_BYTES = 1 << 22
_MOST_BYTES = 1 << 28  # a larger block goes back to the system as soon as its array does
_KEPT = 2  # in `y = f(x)`, the last result still lives while the next is made

_blocks: list[Array] = []


def _references(holder: list[Array]) -> int:
    return sys.getrefcount(holder[0])


_UNUSED = _references([np.empty(0)])


def take(size: int) -> Array:
    """At least `size` bytes that nothing else uses."""
    for _ in range(_KEPT):
        try:
            holder = [_blocks.pop(0)]  # no other thread can take it now
        except IndexError:
            break
        if _references(holder) > _UNUSED:
            _blocks.append(holder[0])
        elif size <= holder[0].size <= size + size // 4:
            return _remembered(holder[0])
        del holder
    return _remembered(np.empty(size, np.uint8))


def _remembered(block: Array) -> Array:
    if block.size <= _MOST_BYTES:
        _blocks.append(block)
        del _blocks[:-_KEPT]
    return block
