"""Matrix products. Rows and depth may each have several axes, so convolutions are products too.

A task is one block of rows by one panel of columns. It takes the depth a slice at a time, and
passes each slice of the panel by all of the block's tiles while the cache holds it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    as_value,
    ceil_div,
    either,
    is_static,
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
from lanewise.kernels.product.packing import pack_slice
from lanewise.kernels.product.prefetching import (
    ResultLines,
    outgrows_cache,
)
from lanewise.kernels.product.row_block import Fetching, Streams, add_slice, positions, rows_of
from lanewise.kernels.product.slices import FLOAT_TERMS, Slice, is_one_slice, slices
from lanewise.kernels.product.tile import PRODUCTS_PER_OPERATION, Tile
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, Strided, View

_TALL_BLOCK = 32  # tiles, where the right operand is large: each block reads all of it
_LOW_BLOCK = 6  # where it stays in the cache, so that the block's own rows do too
# A kernel gains from knowing its sizes if it has few steps of depth, or few rows for many weights.
_FEW_STEPS, _FEW_ROWS, _FEW_WEIGHTS = 32, 12, 1 << 14
_SMALL_STACK_SUMS = 128  # that wait for the epilogue on a microcontroller
_STREAMED_READ_ROWS, _CACHED_READ_ROWS = 8, 2  # reading a panel takes as long as this many rows


@dataclass(frozen=True)
class Blocks:
    """How the rows are cut into blocks of at most `tiles` tiles."""

    rows: Int
    tile: Tile
    tiles: Int
    even: bool  # all blocks are about as tall; otherwise all but the last are full
    in_halves: Value | bool = False  # their number is even, if there are tiles enough

    @classmethod
    def of(cls, rows: Int, tile: Tile, large_right: bool) -> "Blocks":
        if target().caches:
            return cls(rows, tile, _TALL_BLOCK if large_right else _LOW_BLOCK, large_right)
        few = max(1, _SMALL_STACK_SUMS // (tile.rows * tile.width))
        return cls(rows, tile, min(few, -(-rows // tile.rows)) if type(rows) is int else few, False)

    def shared_by_rows(self, depth: Int, columns: Int) -> "Blocks":
        """Where the weights are small beside the rows, two threads each take half of those.

        Each then finds in its own cache what it wrote in the layer before.
        """
        if not target().threaded:
            return self
        return replace(
            self, even=True, in_halves=depth * columns <= 2 * self.rows * (depth + columns)
        )

    @property
    def count(self) -> Int:
        tiles = ceil_div(self.rows, self.tile.rows)
        count = ceil_div(tiles, self.tiles)
        if isinstance(self.in_halves, bool):
            return minimum(count + count % 2, tiles) if self.in_halves else count
        return where(self.in_halves, minimum(count + count % 2, tiles), count)

    @property
    def most_rows(self) -> int:
        assert isinstance(self.tiles, int)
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
        return (minimum(self.rows, self.tiles * self.tile.rows) + reading) * row


class HeldBlocks:
    """Which block each thread has prepared in its workspace, so that its next panel need not."""

    def __init__(self, threads: Int) -> None:
        self._blocks = scratch(target().index, MOST_THREADS + 1 if target().threaded else 1)
        for thread in loop(threads):
            self._blocks[thread] = -1

    @contextmanager
    def if_new(self, block: Int) -> Iterator[None]:
        with when(self._blocks[worker()] != block):
            self._blocks[worker()] = block
            yield


def write_sums(
    out: Fused,
    sums: Pointer,
    tile: Tile,
    batch: Sequence[Int],
    first: Int,
    stop: Int,
    panel: Int,
    whole_panels: bool,
) -> None:
    """Pass a task's sums through the epilogue."""
    width, start = tile.width, panel * tile.width
    columns, lanes = out.shape[-1], min(1 << (width - 1).bit_length(), target().lanes(sums.dtype))
    whole = [
        Span(n, lanes, width - n if width - n < lanes else None) for n in range(0, width, lanes)
    ]
    for full in either(whole_panels or start + width <= columns):
        rest = columns % width if isinstance(columns, int) else columns - start
        for row, place in positions(out.shape[len(batch) : -1], first, stop - first):
            index, line = [*batch, *place], sums + row * width
            for span in whole if full else spans(0, rest, lanes):
                out[*index, span.at(start + span.start)] = line[Span(span.start, lanes)]


def _open_axes(
    left: Any, right: Any, out: Any, batch_rank: int, depth_rank: int, **_: Any
) -> OpenAxes:
    """The rows, the columns and the first axis of the depth."""
    rows, depth = left.shape[batch_rank:-depth_rank], left.shape[-depth_rank:]
    if all(isinstance(size, int) for size in (*left.shape, out.shape[-1])):
        steps, is_low = math.prod(depth), math.prod(rows) < _FEW_ROWS
        if steps * out.shape[-1] > _FEW_WEIGHTS if is_low else steps <= _FEW_STEPS:
            return {}
    batch = [axis for axis in range(batch_rank) if not is_static(left.shape[axis], 1)]
    lefts = range(batch_rank, batch_rank + len(rows) + 1)
    outs = range(batch_rank, len(out.shape))
    return {
        0: [*batch, *lefts],
        1: [*batch, *range(batch_rank, len(right.shape))],
        2: [*batch, *outs],
    }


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


@open_sizes(_open_axes)
def product(
    left: View,
    right: View,
    out: Fused,
    *,
    batch_rank: int,
    depth_rank: int,
    tile: Tile,
    streamed: bool,
    whole_panels: bool,
    right_varies: bool,
) -> None:
    """out[batch, rows, n] = sum over depth of left[batch, rows, depth] * right[batch, depth, n].

    The last axis of `right` holds its panels, and the last of `left` counts steps of the dot.
    `left` may hold the rows in fewer axes than `out`. A `right` that still has an axis of depth is
    packed by each task, a slice at a time.
    """
    layout = Strided(left.shape[batch_rank:-depth_rank], left.strides[batch_rank:-depth_rank])
    depth = Strided(left.shape[-depth_rank:], left.strides[-depth_rank:])
    unpacked = len(right.shape) > batch_rank + 1
    is_large_right = streamed or (right_varies and not is_one_slice(depth.shape, _FEW_STEPS))
    blocks = Blocks.of(volume(layout.shape), tile, is_large_right)
    is_fixed = isinstance(blocks.rows, int)
    steps, panels = volume(depth.shape), tile.panels(out.shape[-1])
    blocks = blocks.shared_by_rows(steps * tile.dot.depth, out.shape[-1])
    cost = blocks.cost(steps, streamed=streamed)
    is_large = outgrows_cache(volume(out.shape[batch_rank:]))
    for *batch, block, panel in parallel([*out.shape[:batch_rank], blocks.count, panels], cost):
        first, stop = blocks.bounds(block)
        sums = scratch(
            tile.dot.total,
            blocks.most_rows * tile.width + -tile.width % target().lanes(tile.dot.total),
        )
        rows = rows_of(layout, first, stop - first, blocks.most_rows, tile, is_fixed)
        lines = ResultLines.of(out, batch, first, panel, tile)
        for piece, alone in _slices(depth.shape, tile):
            if unpacked:
                matrix = View(right.shape[-2:], right.strides[-2:], right.at(batch))
                start = pack_slice(matrix, panel, piece, tile)
            else:
                before = (panel * steps + piece.start) * tile.dot.depth
                start = right.at(batch) + before * (tile.dot.lanes if streamed else tile.width)
            # The results are fetched during the last slice, and the rows when they are first read.
            fetching = None
            if lines:
                is_last = piece.start + volume(piece.shape) == steps
                is_first = as_value(is_large) & (panel == 0) & (piece.start == 0)
                fetching = Fetching(lines.only(is_last), is_first)
            add_slice(
                left.at(batch) + depth.locate(piece.corner)[0],
                rows,
                Strided(piece.shape, depth.strides),
                Streams(start, right.shape[-1] // tile.vectors) if streamed else start,
                tile,
                sums,
                not alone and piece.start > 0,
                fetching,
            )
        write_sums(out, sums, tile, batch, first, stop, panel, whole_panels)
