"""Fetches what a product will need next, while a tile keeps the multipliers busy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lanewise.dtypes import FLOAT32
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    ceil_div,
    grid,
    is_static,
    loop,
    maximum,
    scratch,
    target,
    unravel,
    when,
    where,
)
from lanewise.jit.tuning import Caches
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.views import Fused, Strided, View

MANY_TILES = 4  # enough to share out the prefetching, and to share one widened copy of a slice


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
    copy: View | None = None  # [vector, element], widened, if there are `many` rows

    @property
    def _group(self) -> int:
        """The elements of a stream that one step reads."""
        return self.tile.dot.lanes * self.tile.dot.depth

    @property
    def many(self) -> Value | bool:
        return self.rows >= MANY_TILES * self.tile.rows

    def widened(self, most_steps: int) -> "Streamed":
        """With a copy of narrow floats, for tiles that have no port to spare for widening them."""
        dot, vectors = self.tile.dot, self.tile.vectors
        if not dot.total.is_float or dot.right is dot.total or self.many is False:
            return self
        size = most_steps * self._group + dot.lanes
        copy = View((vectors, size), (size, 1), scratch(dot.total, vectors * size))
        with when(self.many):
            for start in loop(0, self.steps * self._group, dot.lanes):
                for v in range(vectors):
                    span = Span(start, dot.lanes)
                    copy[v, span] = (self.start + v * self.stride)[span].astype(dot.total)
        return replace(self, copy=copy)

    def multiply(
        self,
        row: Int,
        rows: Sequence[Pointer],
        depth: Strided,
        initial: Sequence[Sequence[Value]] | None = None,
        *,
        among_many: bool = False,
    ) -> list[list[Value]]:
        """The tile whose first row is number `row`. `among_many` promises that `many` holds."""
        copy, fetch = self.copy if among_many else None, self._fetcher(row, among_many)
        start, stride = (copy.pointer, copy.strides[0]) if copy else (self.start, self.stride)
        return self.tile.multiply(
            rows, depth, start, initial, stream_stride=stride, each_step=fetch
        )

    def _fetcher(self, row: Int, among_many: bool) -> Callable[[], None]:
        """Emits the prefetches of one step of the tile at `row`."""
        tile, group, size = self.tile, self._group, self.tile.dot.right.itemsize
        turns, number = ceil_div(self.rows, tile.rows) // tile.vectors, row // tile.rows
        lines, step = -(-group * size // _caches().line), Variable(0)
        pace = where(turns > 0, ceil_div(group, maximum(turns, 1)), 0)
        part = self.steps * (group + number // tile.vectors * pace)
        share = self.start + (number % tile.vectors * self.stride + part)
        may_wait = turns == 0 if isinstance(turns, int) else not among_many
        ahead = where(turns == 0, _caches().page // size, 0)

        def fetch() -> None:
            for line in range(lines):
                for v in range(tile.vectors if may_wait else 0):
                    here = v * self.stride + step * group + line * group // lines
                    (self.start + (here + ahead)).prefetch()
                if not is_static(turns, 0):
                    (share + (step * pace + line * pace // lines)).prefetch(level=2)
            step.set(step + 1)

        return fetch


def prefetch_results(
    out: Fused, batch: Sequence[Int], first: Int, row: Int, panel: Int, tile: Tile
) -> None:
    """Fetch what the epilogue will touch for the tile that is `row` rows below row `first`."""
    corner = [*batch, *unravel(first, out.shape[len(batch) : -1]), panel * tile.width]
    for view in out.views:
        if is_static(view.strides[-1], 1) and not is_static(view.strides[-2], 0):
            for number in range(tile.rows):
                line = view.at(corner) + (row + number) * view.strides[-2]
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
