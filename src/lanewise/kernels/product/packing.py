"""Lays a right operand that changes between calls out in a tile's panels."""

from collections.abc import Sequence

from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    ceil_div,
    concat,
    either,
    is_static,
    loop,
    minimum,
    parallel,
    scratch,
    shuffle,
    transpose,
    volume,
    when,
    where,
)
from lanewise.kernels.product.slices import FLOAT_TERMS, Slice
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.views import Fused, View

_ROWS_AHEAD = 12


def pack_panel(
    right: View | Fused,
    batch: Sequence[Int],
    start: Int,
    into: Pointer,
    tile: Tile,
    part: tuple[Int, Int] | None = None,
) -> None:
    """Copy right[batch, depth, n] from column `start` as a panel, with zeros past the end.

    `part` is where to start in the depth, and how much of it to take.
    """
    (top, depth), columns = part or (0, right.shape[-2]), right.shape[-1]
    lanes, views = tile.dot.lanes, right.views if isinstance(right, Fused) else [right]
    turned = any(is_static(view.strides[-2], 1) for view in views)
    for offset in loop(0, tile.width, lanes):
        first, out = start + offset, into + offset
        for exists in either(first < columns):
            span = Span(first, lanes, minimum(lanes, columns - first))
            if not exists:
                for step in loop(depth):
                    out[Span(step * tile.width, lanes)] = 0
            elif turned:
                square = scratch(into.dtype.compute, lanes * lanes)
                for step in loop(0, depth, lanes):
                    even = isinstance(depth, int) and depth % lanes == 0
                    steps = Span(top + step, lanes, None if even else minimum(lanes, depth - step))
                    for lane in loop(lanes):
                        column = minimum(first + lane, columns - 1)
                        square[Span(lane * lanes, lanes)] = right[*batch, steps, column]
                    lines = transpose([square[Span(n * lanes, lanes)] for n in range(lanes)])
                    _store_rows(lines, out + step * tile.width, tile.width, steps)
            else:
                for step in loop(depth):
                    line = right[*batch, top + step, span]
                    out[Span(step * tile.width, lanes)] = span.keep(line, 0)


def pack_slice(right: View, panel: Int, piece: Slice, tile: Tile) -> Pointer:
    """A slice of a panel of right[depth, n], in memory that stays in the cache."""
    into, first = scratch(tile.dot.right, FLOAT_TERMS * tile.width), panel * tile.width
    depth = volume(piece.shape)
    for in_rows in either(is_static(right.strides[1], 1) and first + tile.width <= right.shape[1]):
        if not in_rows:
            pack_panel(right, [], first, into, tile, (piece.start, depth))
            continue
        for step in loop(depth):  # the rows are far apart, so no processor follows them
            line = right.at([piece.start + step, first])
            for span in tile.spans():
                (line + (_ROWS_AHEAD * right.strides[0] + span.start)).prefetch()
                into[span.at(step * tile.width + span.start)] = line[span]
    return into


def _store_rows(vectors: Sequence[Value], into: Pointer, stride: int, which: Span) -> None:
    for number, vector in enumerate(vectors):
        with when(which.count is None or number < which.count):
            into[Span(number * stride, vector.lanes)] = vector


def _pack_groups(right: Fused, batch: Sequence[Int], start: Int, into: Pointer, tile: Tile) -> None:
    """As `pack_panel`, for a dot that takes several values of each column at a time."""
    (depth, columns), lanes, group = right.shape[-2:], tile.dot.lanes, tile.dot.depth
    order = [member * lanes + lane for lane in range(lanes) for member in range(group)]
    for offset in loop(0, minimum(tile.width, columns - start), lanes):
        span = Span(start + offset, lanes, minimum(lanes, columns - start - offset))
        for step in loop(0, depth, group):
            lines = [right[*batch, minimum(step + n, depth - 1), span] for n in range(group)]
            joined = concat([where(step + n < depth, line, 0) for n, line in enumerate(lines)])
            into[Span(step * tile.width + offset * group, len(order))] = shuffle(
                joined, joined, order
            )


def pack(right: Fused, out: View, *, tile: Tile) -> None:
    """Lay right[batch, depth, n] out in panels."""
    *batch_shape, depth, columns = right.shape
    size = ceil_div(depth, tile.dot.depth) * (tile.dot.depth * tile.width)
    for *batch, panel in parallel([*batch_shape, tile.panels(columns)], 2 * size):
        copy_panel = pack_panel if tile.dot.depth == 1 else _pack_groups
        copy_panel(right, batch, panel * tile.width, out.at(batch) + panel * size, tile)
