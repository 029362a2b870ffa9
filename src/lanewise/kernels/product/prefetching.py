"""Fetches what a product will need next, while a tile keeps the multipliers busy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lanewise.dtypes import ADDRESS, FLOAT32, UINT8
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    ceil_div,
    constant,
    either,
    grid,
    is_static,
    loop,
    maximum,
    scratch,
    target,
    unravel,
    volume,
    when,
    where,
)
from lanewise.jit.tuning import Caches
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.views import Fused, Strided, View

_MANY_TILES = 4  # enough to share out the prefetching, and to share one widened copy of a slice


def _caches() -> Caches:
    caches = target().caches
    assert caches is not None
    return caches


def outgrows_cache(elements: Int, itemsize: int = FLOAT32.itemsize) -> Value | bool:
    """Whether a result of this size, and the input that it is made from, come from memory."""
    caches = target().caches
    return caches is not None and elements * itemsize > caches.working_set


def widen_streams(
    start: Pointer, stride: Int, length: Int, into: View, factors: Sequence[Value] = ()
) -> None:
    """Copy `length` elements of each stream to a row of `into`, times that stream's factor."""
    streams, lanes = into.shape[0], target().lanes(into.dtype)
    assert isinstance(streams, int)
    for first in loop(0, length, lanes):
        for stream in range(streams):
            span = Span(first, lanes)
            stored = (start + stream * stride)[span].astype(into.dtype)
            into[stream, span] = stored * factors[stream] if factors else stored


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
        return self.rows >= _MANY_TILES * self.tile.rows

    def widened(self, most_steps: int) -> "Streamed":
        """With a copy of narrow floats, for tiles that have no port to spare for widening them."""
        dot, vectors = self.tile.dot, self.tile.vectors
        if not dot.total.is_float or dot.right is dot.total or self.many is False:
            return self
        size = most_steps * self._group + dot.lanes
        copy = View((vectors, size), (size, 1), scratch(dot.total, vectors * size))
        with when(self.many):
            widen_streams(self.start, self.stride, self.steps * self._group, copy)
        return replace(self, copy=copy)

    def multiply(
        self,
        row: Int,
        rows: Sequence[Pointer],
        depth: Strided,
        *,
        among_many: bool = False,
    ) -> list[list[Value]]:
        """The tile whose first row is number `row`. `among_many` promises that `many` holds."""
        copy, fetch = self.copy if among_many else None, self._fetcher(row, among_many)
        start, stride = (copy.pointer, copy.strides[0]) if copy else (self.start, self.stride)
        return self.tile.multiply(rows, depth, start, stream_stride=stride, each_step=fetch)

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


@dataclass(frozen=True)
class ResultLines:
    """The cache lines that a task's epilogue will touch in its first row."""

    addresses: Pointer
    strides: Pointer  # in bytes, to the next row
    count: Int

    @classmethod
    def of(
        cls, out: Fused, batch: Sequence[Int], first: Int, panel: Int, tile: Tile
    ) -> "ResultLines | None":
        """There are none where the result stays in the cache."""
        shape = out.shape[len(batch) :]
        if (is_large := outgrows_cache(volume(shape))) is False:
            return None
        lines = [
            (view, column)
            for view in out.views
            if is_static(view.strides[-1], 1) and not is_static(view.strides[-2], 0)
            for column in range(0, tile.width, _caches().line // view.dtype.itemsize)
        ]
        addresses, strides = (scratch(dtype, len(lines)) for dtype in (ADDRESS, target().index))
        with when(is_large):
            corner = [*batch, *unravel(first, shape[:-1]), panel * tile.width]
            for number, (view, column) in enumerate(lines):
                addresses[number] = (view.at(corner) + column).address
                strides[number] = view.strides[-2] * view.dtype.itemsize
        return cls(addresses, strides, where(is_large, len(lines), 0))

    @classmethod
    def none(cls) -> "ResultLines":
        nowhere = constant(0, ADDRESS)
        return cls(Pointer(nowhere, ADDRESS), Pointer(nowhere, target().index), as_value(0))

    def only(self, condition: Value | bool) -> "ResultLines":
        return replace(self, count=where(condition, self.count, 0))

    def prefetch(self, row: Int, tile: Tile) -> None:
        """For the tile that is `row` rows below the task's first."""
        for number in loop(self.count):
            start, stride = self.addresses.follow(number, UINT8), self.strides[number]
            start += row * stride
            for _ in range(tile.rows):
                start.prefetch()
                start += stride


def prefetch_rows(first: Pointer, stride: Int, depth: Strided, tile: Tile) -> None:
    """Fetch the rows of the tile after next, if they are too short for the processor to follow."""
    caches, size = _caches(), first.dtype.itemsize
    for is_short in either(stride * size <= caches.followed_row):
        for tap in grid(depth.shape[:-1]) if is_short else ():
            start = first + (depth.locate(tap)[0] + 2 * tile.rows * stride)
            for offset in loop(0, tile.rows * stride, caches.line // size):
                (start + offset).prefetch()
