"""Matrix products. Rows and depth may each have several axes, so convolutions are products too.

A task is one block of rows by one panel of columns. It takes the depth a slice at a time, and
passes each slice of the panel by all of the block's tiles while the cache holds it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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
    unravel,
    volume,
    when,
    where,
)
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
class _Blocks:
    """How the rows are cut into blocks of at most `tiles` tiles."""

    rows: Int
    tile: Tile
    tiles: int
    even: bool  # all blocks are about as tall; otherwise all but the last are full

    @classmethod
    def of(cls, rows: Int, tile: Tile, large_right: bool) -> "_Blocks":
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

    def start(self, block: Int) -> Int:
        if self.even:
            return block * ceil_div(self.rows, self.tile.rows) // self.count * self.tile.rows
        return block * self.most_rows


@dataclass(frozen=True)
class _Task:
    left: View
    right: View
    out: Fused
    tile: Tile
    streamed: bool
    row_shape: tuple[Int, ...]
    depth: Strided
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
        offset = self.depth.locate(piece.corner)[0]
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
                totals = self._multiply(pointers, depth, piece.start, row - self.first)
                into = self.sums + (row - self.first) * tile.width
                tile.store(totals, into, add=not alone and as_value(piece.start > 0))

    def _multiply(
        self, rows: Sequence[Pointer], depth: Strided, start: Int, row: Int
    ) -> list[list[Value]]:
        tile, panels = self.tile, self.right.at(self.batch)
        before = (self.panel * volume(self.depth.shape) + start) * tile.dot.depth
        if not self.streamed:
            return tile.multiply(rows, depth, panels + before * tile.width)
        apart, count = self.right.shape[-1] // tile.vectors, self.stop - self.first
        stream = Streamed(tile, panels + before * tile.dot.lanes, apart, volume(depth.shape), count)
        return stream.multiply(row, rows, depth)

    def _prefetch(self, piece: Slice, row: Int, walker: Odometer) -> None:
        """The results during the last slice, and the rows when they are first read."""
        with when(piece.start + volume(piece.shape) == volume(self.depth.shape)):
            place = unravel(self.first, self.out.shape[len(self.batch) : -1])
            corner = [*self.batch, *place, self.panel * self.tile.width]
            prefetch_results(self.out, corner, row - self.first, self.tile)
        with when(as_value(self.panel == 0) & (piece.start == 0)):
            prefetch_rows(self.left, [*self.batch, *walker.index], self.tile)

    def write(self) -> None:
        """Pass the sums through the epilogue."""
        out, width, start = self.out, self.tile.width, self.panel * self.tile.width
        columns, lanes = out.shape[-1], min(width, target().lanes(self.sums.dtype))
        even = isinstance(columns, int) and columns % width == 0
        whole = [Span(n, lanes) for n in range(0, width, lanes)]
        for full in either(even or start + width <= columns):
            walker = Odometer(out.shape[len(self.batch) : -1], self.first)
            rest = columns % width if isinstance(columns, int) else columns - start
            for row in loop(self.stop - self.first):
                index, line = [*self.batch, *walker.index], self.sums + row * width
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
) -> None:
    """out[batch, rows, n] = sum over depth of left[batch, rows, depth] * right[batch, depth, n].

    The last axis of `right` holds its panels, and the last of `left` counts steps of the dot.
    `left` may hold the rows in fewer axes than `out`.
    """
    row_shape = left.shape[batch_rank:-depth_rank]
    depth = Strided(left.shape[-depth_rank:], left.strides[-depth_rank:])
    rows = volume(row_shape)
    blocks = _Blocks.of(rows, tile, streamed or not isinstance(right.shape[-1], int))
    row_cost = volume(depth.shape) * tile.width // PRODUCTS_PER_OPERATION + 2 * tile.width
    reading = _STREAMED_READ_ROWS if streamed else _CACHED_READ_ROWS
    cost = (minimum(rows, blocks.most_rows) + reading) * row_cost
    tasks = [*out.shape[:batch_rank], blocks.count, tile.panels(out.shape[-1])]
    for *batch, block, panel in parallel(tasks, cost):
        first, stop = blocks.start(block), minimum(blocks.start(block + 1), rows)
        sums = scratch(tile.dot.total, blocks.most_rows * tile.width)
        operands = left, right, out, tile, streamed, row_shape, depth
        task = _Task(*operands, batch, first, stop, panel, sums)
        for piece, alone in _slices(depth.shape, tile):
            task.add(piece, alone=alone)
        task.write()
