"""Matrix products. Rows and depth may each have several axes, so convolutions are products too.

A task is one block of rows by one panel of columns. It takes the depth a slice at a time, and
passes each slice of the panel by all of the block's tiles while the cache holds it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from lanewise.dtypes import INT64
from lanewise.jit import (
    Int,
    Odometer,
    Pointer,
    Span,
    Value,
    as_value,
    ceil_div,
    either,
    loop,
    minimum,
    parallel,
    scratch,
    spans,
    target,
    volume,
    when,
    where,
    worker,
)
from lanewise.jit.pool import MOST_THREADS
from lanewise.kernels.product.prefetching import (
    Streamed,
    outgrows_cache,
    prefetch_results,
    prefetch_rows,
)
from lanewise.kernels.product.slices import FLOAT_TERMS, Slice, is_one_slice, slices
from lanewise.kernels.product.tile import PRODUCTS_PER_OPERATION, Tile
from lanewise.kernels.views import Fused, Strided, View

_TALL_BLOCK = 32  # tiles, where the right operand is large: each block reads all of it
_LOW_BLOCK = 6  # where it stays in the cache, so that the block's own rows do too
_SMALL_STACK_SUMS = 128  # that wait for the epilogue on a microcontroller
_STREAMED_READ_ROWS, _CACHED_READ_ROWS = 8, 2  # reading a panel takes as long as this many rows


@dataclass(frozen=True)
class Blocks:
    """How the rows are cut into blocks of at most `tiles` tiles."""

    rows: Int
    tile: Tile
    tiles: int
    even: bool  # all blocks are about as tall; otherwise all but the last are full

    @classmethod
    def of(cls, rows: Int, tile: Tile, large_right: bool) -> "Blocks":
        if target().caches:
            return cls(rows, tile, _TALL_BLOCK if large_right else _LOW_BLOCK, large_right)
        few = max(1, _SMALL_STACK_SUMS // (tile.rows * tile.width))
        return cls(rows, tile, min(few, -(-rows // tile.rows)) if type(rows) is int else few, False)

    @property
    def count(self) -> Int:
        return ceil_div(ceil_div(self.rows, self.tile.rows), self.tiles)

    @property
    def most_rows(self) -> int:
        return self.tiles * self.tile.rows

    def bounds(self, block: Int) -> tuple[Int, Int]:
        """Its first row, and the one after its last."""
        height, tiles = self.tile.rows, ceil_div(self.rows, self.tile.rows)
        first, stop = (
            (n * tiles // self.count if self.even else n * self.tiles) * height
            for n in (block, block + 1)
        )
        return first, minimum(stop, self.rows)

    def cost(self, steps: Int, *, streamed: bool) -> Int:
        """Of a task, for `parallel`."""
        row = steps * self.tile.width // PRODUCTS_PER_OPERATION + 2 * self.tile.width
        reading = _STREAMED_READ_ROWS if streamed else _CACHED_READ_ROWS
        return (minimum(self.rows, self.most_rows) + reading) * row


class HeldBlocks:
    """Which block each thread has prepared in its workspace, so that its next panel need not."""

    def __init__(self, threads: Int) -> None:
        self._blocks = scratch(INT64, MOST_THREADS + 1 if target().threaded else 1)
        for thread in loop(threads):
            self._blocks[thread] = -1

    @contextmanager
    def if_new(self, block: Int) -> Iterator[None]:
        with when(self._blocks[worker()] != block):
            self._blocks[worker()] = block
            yield


@dataclass(frozen=True)
class _Task:
    left: View
    right: View
    out: Fused
    tile: Tile
    streamed: bool
    row_shape: tuple[Int, ...]
    depth: Strided
    panel_steps: Int
    batch: Sequence[Int]
    first: Int  # row
    stop: Int
    panel: Int
    sums: Pointer  # [row - first, column of the panel]

    def add(self, piece: Slice, *, alone: bool) -> None:
        """Add a slice of the depth, which may be all of it, to the sums."""
        tile, rows = self.tile, volume(self.row_shape)
        depth, walker = (
            Strided(piece.shape, self.depth.strides),
            Odometer(self.row_shape, self.first),
        )
        offset, weights = self.depth.locate(piece.corner)[0], self._weights(piece)
        for row in loop(self.first, self.stop, tile.rows):
            for large in either(outgrows_cache(rows * self.out.shape[-1])):
                if large:
                    self._prefetch(piece, row, walker)
            for height in tile.fitting(rows, self.stop - row):
                pointers = []
                for number in range(1, height + 1):
                    pointers.append(self.left.at([*self.batch, *walker.index]) + offset)
                    more = isinstance(rows, int) or row + number < rows
                    walker.advance(where(more, 1, 0))
                into = self.sums + (row - self.first) * tile.width
                for totals in self._multiply(weights, row - self.first, pointers, depth):
                    tile.store(totals, into, add=not alone and as_value(piece.start > 0))

    def _multiply(
        self, weights: Streamed | Pointer, row: Int, rows: Sequence[Pointer], depth: Strided
    ) -> Iterator[list[list[Value]]]:
        """A tile's sums, once for each branch."""
        if isinstance(weights, Pointer):
            yield self.tile.multiply(rows, depth, weights)
            return
        may_share = weights.copy is not None and len(rows) == self.tile.rows
        for shares in either(may_share and weights.many):
            yield weights.multiply(row, rows, depth, among_many=shares)

    def _weights(self, piece: Slice) -> Streamed | Pointer:
        tile, panels = self.tile, self.right.at(self.batch)
        before = (self.panel * self.panel_steps + piece.start) * tile.dot.depth
        if not self.streamed:
            return panels + before * tile.width
        start, apart = panels + before * tile.dot.lanes, self.right.shape[-1] // tile.vectors
        stream = Streamed(tile, start, apart, volume(piece.shape), self.stop - self.first)
        return stream if target().tuning.widens_for_free else stream.widened(FLOAT_TERMS)

    def _prefetch(self, piece: Slice, row: Int, walker: Odometer) -> None:
        """The results during the last slice, and the rows when they are first read."""
        with when(piece.start + volume(piece.shape) == volume(self.depth.shape)):
            prefetch_results(
                self.out, self.batch, self.first, row - self.first, self.panel, self.tile
            )
        with when(as_value(self.panel == 0) & (piece.start == 0)):
            prefetch_rows(self.left, [*self.batch, *walker.index], self.tile)


def write_sums(
    out: Fused, sums: Pointer, tile: Tile, batch: Sequence[Int], first: Int, stop: Int, panel: Int
) -> None:
    """Pass a task's sums through the epilogue."""
    width, start = tile.width, panel * tile.width
    columns, lanes = out.shape[-1], min(width, target().lanes(sums.dtype))
    even = isinstance(columns, int) and columns % width == 0
    whole = [Span(n, lanes) for n in range(0, width, lanes)]
    for full in either(even or start + width <= columns):
        walker = Odometer(out.shape[len(batch) : -1], first)
        rest = columns % width if isinstance(columns, int) else columns - start
        for row in loop(stop - first):
            index, line = [*batch, *walker.index], sums + row * width
            for span in whole if full else spans(0, rest, lanes):
                out[*index, span.at(start + span.start)] = line[Span(span.start, lanes)]
            walker.advance()


def _slices(depth: Sequence[Int], tile: Tile) -> Iterator[tuple[Slice, bool]]:
    """Floats are sliced for their rounding, integers for the cache. Tells if there is just one."""
    dot, caches = tile.dot, target().caches
    step_bytes = tile.width * dot.depth * dot.right.itemsize
    cached_steps = caches.working_set // step_bytes if caches else None
    most = FLOAT_TERMS if dot.total.is_float else cached_steps
    if most is None or is_one_slice(depth, most):
        yield Slice([0] * len(depth), tuple(depth), 0), True
    else:
        yield from ((piece, False) for piece in slices(depth, most))


def product(
    left: View,
    right: View,
    out: Fused,
    *,
    batch_rank: int,
    depth_rank: int,
    tile: Tile,
    streamed: bool,
    spare_steps: int = 0,
) -> None:
    """out[batch, rows, n] = sum over depth of left[batch, rows, depth] * right[batch, depth, n].

    The last axis of `right` holds its panels, and the last of `left` counts steps of the dot.
    `left` may hold the rows in fewer axes than `out`. Each panel ends in `spare_steps` unused ones.
    """
    row_shape = left.shape[batch_rank:-depth_rank]
    depth = Strided(left.shape[-depth_rank:], left.strides[-depth_rank:])
    rows = volume(row_shape)
    blocks = Blocks.of(rows, tile, streamed or not isinstance(right.shape[-1], int))
    steps, panels = volume(depth.shape), tile.panels(out.shape[-1])
    operands = left, right, out, tile, streamed, row_shape, depth, steps + spare_steps
    cost = blocks.cost(steps, streamed=streamed)
    for *batch, block, panel in parallel([*out.shape[:batch_rank], blocks.count, panels], cost):
        first, stop = blocks.bounds(block)
        sums = scratch(tile.dot.total, blocks.most_rows * tile.width)
        task = _Task(*operands, batch, first, stop, panel, sums)
        for piece, alone in _slices(depth.shape, tile):
            task.add(piece, alone=alone)
        write_sums(out, sums, tile, batch, first, stop, panel)
