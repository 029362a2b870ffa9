"""Products of fixed sizes with short sums, where the way of the sums through memory would count.

A tile's sums go from its registers through the epilogue, which then overlaps with the next tile.
The weights are few enough to stay in the first-level cache.
"""

import math
from collections.abc import Sequence
from typing import Any

from lanewise.jit import Int, Span, Value, is_static, loop
from lanewise.jit.tuning import Caches
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.product.prefetching import outgrows_cache
from lanewise.kernels.product.tile import PRODUCTS_PER_OPERATION, Tile
from lanewise.kernels.views import Fused, Strided, View

_STRETCH = 128  # rows that one task takes
_TILES_AHEAD = 2


def short_product(left: View, right: View, out: Fused, *, depth_rank: int, tile: Tile) -> None:
    """As `blocked.product`, without a batch. `left` has the same axes of rows as `out`."""
    sizes: Any = out.shape, left.shape[-depth_rank:]
    (*outer, length, columns), steps = sizes[0], math.prod(sizes[1])
    depth, height = Strided(sizes[1], left.strides[-depth_rank:]), tile.rows
    if length < _STRETCH:
        height = -(-length // -(-length // height))  # even tiles leave the fewest rows over
    whole, is_large = columns // tile.width, outgrows_cache(math.prod(sizes[0]), 1)
    panels = {tile.width: (0, whole), columns % tile.width: (whole, whole + 1)}
    cost = steps * columns // PRODUCTS_PER_OPERATION + 2 * columns
    for line, start, stop in row_chunks(outer, length, _STRETCH // height * height, cost):
        tiles_stop = stop - (stop - start) % height
        for count, bounds in {
            height: (start, tiles_stop),
            length % height: (tiles_stop, stop),
        }.items():
            for top in loop(*bounds, count) if count else ():
                rows = [[*line, top + number] for number in range(count)]
                for used, numbers in panels.items():
                    for panel in loop(*numbers) if used else ():
                        weights = right.pointer + panel * (steps * tile.dot.depth * tile.width)
                        totals = tile.multiply([left.at(row) for row in rows], depth, weights)
                        for row, vectors in zip(rows, totals, strict=True):
                            _write(out, row, panel * tile.width, used, vectors)
                            if is_large is True and count == height:
                                later = [*line, row[-1] + _TILES_AHEAD * height]
                                _prefetch(out, later, panel * tile.width, used)


def _write(out: Fused, row: Sequence[Int], first: Int, count: int, sums: Sequence[Value]) -> None:
    lanes = sums[0].lanes
    for done, vector in zip(range(0, count, lanes), sums, strict=False):
        out[*row, Span(first + done, lanes, count - done if count - done < lanes else None)] = (
            vector
        )


def _prefetch(out: Fused, row: Sequence[Int], first: Int, count: int) -> None:
    for view in (view for view in out.views if not is_static(view.strides[-2], 0)):
        for column in range(0, count, Caches.line // view.dtype.itemsize):
            view.at([*row, first + column]).prefetch()
