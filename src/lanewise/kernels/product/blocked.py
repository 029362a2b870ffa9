"""Matrix products. Rows and depth may each have several axes, so convolutions are products too."""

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
    grid,
    is_static,
    loop,
    maximum,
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
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.views import Fused, Strided, View

_SLICE_BYTES = 400_000  # of a panel, to stay in the second-level cache while all rows use it
_SMALL_STACK_SUMS = 128  # that wait for the epilogue in an exported model
CACHED_ELEMENTS = 100_000  # a smaller result, and its input, are likely to be in the cache
_LINE_BYTES, _PAGE_BYTES = 64, 4096
_LONGEST_PREFETCHED_ROW = 1024  # bytes; the processor follows longer rows by itself
_FLOAT_TERMS = 256  # a longer running sum loses too much to rounding


def heights(tile: Tile, rows: Int, remaining: Int) -> Iterator[int]:
    """Branch to the lowest tile that covers what remains of `rows`."""
    choices = tile.heights(rows)
    for height, lower in zip(choices, [*choices[1:], 0], strict=True):
        fits = height == choices[0] or remaining <= height
        with when(as_value(fits) & (lower == 0 or remaining > lower)):
            yield height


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
        page = _PAGE_BYTES // tile.dot.right.itemsize
        ahead = page * (turns == 0) if isinstance(turns, int) else where(turns == 0, page, 0)
        return tile.multiply(
            rows, depth, self.start, stream_stride=self.stride, lookahead=ahead, prefetch=prefetch
        )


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
    dot, first_depth, cached = tile.dot, len(left.shape) - depth_rank, target().threaded
    batch_shape, row_shape = out.shape[:batch_rank], left.shape[batch_rank:first_depth]
    rows, tiles = volume(row_shape), ceil_div(volume(row_shape), tile.rows)
    (length, *inner), strides = left.shape[first_depth:], left.strides[first_depth:]
    slab = volume(inner) * (dot.depth * tile.width)  # a panel's elements for each of `length`
    # A task is one panel by one block of rows. Tall blocks read a large right operand less often.
    tall = streamed or (cached and not isinstance(right.shape[-1], int))
    block_tiles = 32 if tall else 6 if cached else _few_tiles(tile, tiles)
    blocks = ceil_div(tiles, block_tiles)
    slice_length = _slice_length(length, slab, tile) if cached else length
    row_cost = length * slab // (8 * dot.depth) + 2 * tile.width
    cost = (minimum(rows, block_tiles * tile.rows) + (8 if streamed else 2)) * row_cost
    for *batch, block, panel in parallel([*batch_shape, blocks, tile.panels(out.shape[-1])], cost):
        first = (block * tiles // blocks if tall else block * block_tiles) * tile.rows
        last = ((block + 1) * tiles // blocks if tall else (block + 1) * block_tiles) * tile.rows
        last, column = minimum(last, rows), panel * tile.width
        sums = scratch(dot.total, block_tiles * tile.rows * tile.width)
        corner = [*batch, *unravel(first, out.shape[batch_rank:-1]), column]
        whole = slice_length is length
        for start in [0] if whole else loop(0, length, slice_length):
            steps = length if whole else minimum(slice_length, length - start)
            depth, walker = Strided((steps, *inner), strides), Odometer(row_shape, first)
            offset = (panel * length + start) * (slab // tile.vectors if streamed else slab)
            weights = right.at(batch) + offset
            for row in loop(first, last, tile.rows):
                for large in either(cached and rows * out.shape[-1] > CACHED_ELEMENTS):
                    if large:
                        with when(start + steps == length):
                            _prefetch_results(out, corner, row - first, tile)
                        with when(as_value(panel == 0) & (start == 0)):
                            _prefetch_rows(left, [*batch, *walker.index], tile)
                for height in heights(tile, rows, last - row):
                    pointers = []
                    for number in range(1, height + 1):
                        pointers.append(left.at([*batch, *walker.index]) + start * strides[0])
                        more = isinstance(rows, int) or row + number < rows
                        walker.advance(where(more, 1, 0))
                    if streamed:
                        apart, count = right.shape[-1] // tile.vectors, volume(depth.shape)
                        stream = Streamed(tile, weights, apart, count, last - first)
                        totals = stream.multiply(row - first, pointers, depth)
                    else:
                        totals = tile.multiply(pointers, depth, weights)
                    for number, vectors in enumerate(totals):
                        line = sums + (row - first + number) * tile.width
                        for span, total in zip(tile.spans(), vectors, strict=True):
                            line[span] = total if whole else total + where(start > 0, line[span], 0)
        _write(out, sums, tile, batch, first, last, column)


def _few_tiles(tile: Tile, tiles: Int) -> int:
    few = max(1, _SMALL_STACK_SUMS // (tile.rows * tile.width))
    return min(few, tiles) if isinstance(tiles, int) else few


def _slice_length(length: Int, slab: Int, tile: Tile) -> Int:
    """`length` itself, or an even part of it that is summed before the next is begun."""
    most = _FLOAT_TERMS * tile.width if tile.dot.total.is_float else _SLICE_BYTES
    slices = ceil_div(length * slab, most)
    return length if is_static(slices, 1) or is_static(length, 1) else ceil_div(length, slices)


def _prefetch_results(out: Fused, corner: Sequence[Int], first: Int, tile: Tile) -> None:
    """Fetch what the epilogue will touch for a tile, while the tile is computed."""
    for view in out.views:
        if is_static(view.strides[-1], 1) and not is_static(view.strides[-2], 0):
            for row in range(tile.rows):
                line = view.at(corner) + (first + row) * view.strides[-2]
                for offset in range(0, tile.width, _LINE_BYTES // view.dtype.itemsize):
                    (line + offset).prefetch()


def _prefetch_rows(left: View, index: Sequence[Int], tile: Tile) -> None:
    """Fetch the rows of a later tile."""
    stride = left.strides[len(index) - 1]
    if isinstance(stride, int) and 0 < stride * left.dtype.itemsize <= _LONGEST_PREFETCHED_ROW:
        for tap in grid(left.shape[len(index) : -1]):
            start = left.at([*index, *tap]) + 2 * tile.rows * stride
            for offset in loop(0, tile.rows * stride, _LINE_BYTES // left.dtype.itemsize):
                (start + offset).prefetch()


def _write(
    out: Fused, sums: Pointer, tile: Tile, batch: Sequence[Int], first: Int, last: Int, start: Int
) -> None:
    """Pass a block of sums through the epilogue."""
    columns, lanes = out.shape[-1], min(tile.width, target().lanes(tile.dot.total))
    even = isinstance(columns, int) and columns % tile.width == 0
    whole = [Span(n, lanes) for n in range(0, tile.width, lanes)]
    for full in either(even or start + tile.width <= columns):
        walker = Odometer(out.shape[len(batch) : -1], first)
        rest = columns % tile.width if isinstance(columns, int) else columns - start
        for row in loop(last - first):
            index, line = [*batch, *walker.index], sums + row * tile.width
            for span in whole if full else spans(0, rest, lanes):
                out[*index, span.at(start + span.start)] = line[Span(span.start, lanes)]
            walker.advance()
