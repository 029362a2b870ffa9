"""Fetches what a product will need next, while a tile keeps the multipliers busy."""

from collections.abc import Sequence
from dataclasses import dataclass

from lanewise.dtypes import FLOAT32
from lanewise.jit import (
    Int,
    Pointer,
    Value,
    ceil_div,
    grid,
    is_static,
    loop,
    maximum,
    target,
    where,
)
from lanewise.jit.tuning import Caches
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.views import Fused, Strided, View


def _caches() -> Caches:
    caches = target().caches
    assert caches is not None
    return caches


def outgrows_cache(elements: Int, itemsize: int = FLOAT32.itemsize) -> Value | bool:
    """Whether a result of this size, and the input that it is made from, come from memory."""
    caches = target().caches
    return caches is not None and elements * itemsize > caches.working_set


@dataclass(frozen=True)
class Streamed:
    """A slice of a panel that comes from memory, with each vector in a stream of its own.

    With more tiles than streams, the tiles share out the prefetching of the next slice. With
    fewer, the product waits on memory, and each stream is fetched a page ahead.
    """

    tile: Tile
    start: Pointer
    stride: Int  # between the streams
    steps: Int
    rows: Int

    def multiply(self, row: Int, rows: Sequence[Pointer], depth: Strided) -> list[list[Value]]:
        """The tile whose first row is number `row`."""
        tile, group = self.tile, self.tile.dot.lanes * self.tile.dot.depth
        turns, prefetch = ceil_div(self.rows, tile.rows) // tile.vectors, None
        if not is_static(turns, 0):
            number, pace = row // tile.rows, where(turns > 0, group // maximum(turns, 1), 0)
            offset = self.steps * (group + number // tile.vectors * pace)
            prefetch = self.start + (number % tile.vectors * self.stride + offset), pace
        page = _caches().page // tile.dot.right.itemsize
        ahead = page * (turns == 0) if isinstance(turns, int) else where(turns == 0, page, 0)
        return tile.multiply(
            rows, depth, self.start, stream_stride=self.stride, lookahead=ahead, prefetch=prefetch
        )


def prefetch_results(out: Fused, corner: Sequence[Int], first: Int, tile: Tile) -> None:
    """Fetch what the epilogue will touch for the tile that is `first` rows below `corner`."""
    for view in out.views:
        if is_static(view.strides[-1], 1) and not is_static(view.strides[-2], 0):
            for row in range(tile.rows):
                line = view.at(corner) + (first + row) * view.strides[-2]
                for offset in range(0, tile.width, _caches().line // view.dtype.itemsize):
                    (line + offset).prefetch()


def prefetch_rows(left: View, index: Sequence[Int], tile: Tile) -> None:
    """Fetch the rows of the tile after next, if they are too short for the processor to follow."""
    stride, caches = left.strides[len(index) - 1], _caches()
    if isinstance(stride, int) and 0 < stride * left.dtype.itemsize <= caches.followed_row:
        for tap in grid(left.shape[len(index) : -1]):
            start = left.at([*index, *tap]) + 2 * tile.rows * stride
            for offset in loop(0, tile.rows * stride, caches.line // left.dtype.itemsize):
                (start + offset).prefetch()
