"""A product that skips the zeros of its rows, of which a ReLU leaves about half.

It takes one row at a time, so each multiply-add loads its weights: a slice of a wide panel stays in
the first-level cache while a block of rows passes by.
"""

from collections.abc import Sequence
from typing import Any

from lanewise.dtypes import FLOAT32, UINT64
from lanewise.jit import (
    Int,
    Odometer,
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    ceil_div,
    either,
    fma,
    grid,
    is_static,
    loop,
    mask_bits,
    maximum,
    minimum,
    parallel,
    repeat,
    scratch,
    target,
    volume,
    when,
    where,
)
from lanewise.kernels.compaction import take_lowest_bit
from lanewise.kernels.product.tile import PRODUCTS_PER_OPERATION, Tile
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, View

SLICE = 64  # terms: one bit of a word for each
_MOST_VECTORS = 8  # of a panel, which are also the sums that keep the multipliers busy
_BLOCK_ROWS = 200
_MOST_FETCHED_VECTORS = 12  # of the next slice's weights, by one row
_ROWS_AHEAD = 4


def panel_vectors(needed: int) -> int:
    """Of even panels that together have at least the `needed` vectors."""
    return -(-needed // -(-needed // _MOST_VECTORS))


def _open_axes(x: Any, right: Any, out: Any, **_: Any) -> OpenAxes:
    return {0: range(len(x.shape)), 1: [0], 2: range(len(out.shape))}


@open_sizes(_open_axes)
def sparse_rows_product(x: Fused, right: View, out: Fused, *, tile: Tile) -> None:
    """out[rows, n] = sum over depth of x[rows, depth] * right[depth, n], which must be finite."""
    *shape, columns = out.shape
    *taps, run = x.shape[len(shape) :]
    rows, depth, panels = volume(shape), volume(taps) * run, tile.panels(columns)
    # Two threads get equal shares of an odd number of panels.
    blocks = maximum(ceil_div(rows, _BLOCK_ROWS), minimum(rows, 1 + panels % 2))
    cost = minimum(rows, _BLOCK_ROWS) * (depth // (2 * PRODUCTS_PER_OPERATION) + 2) * tile.width
    for block, panel in parallel([blocks, panels], cost):
        first = block * rows // blocks
        count = (block + 1) * rows // blocks - first
        sums, staged = scratch(FLOAT32, _BLOCK_ROWS * tile.width), scratch(FLOAT32, 2 * SLICE)
        share = minimum(ceil_div(SLICE * tile.vectors, count), _MOST_FETCHED_VECTORS)
        done = Variable(0)
        for *tap, number in grid([*taps, ceil_div(run, SLICE)]):
            weights = right.pointer + (panel * depth + done) * tile.width
            start, is_first = number * SLICE, done == 0
            terms = minimum(as_value(run - start), SLICE)
            done += terms
            # Each row is staged a turn early, so that its bits need not wait for the sums before.
            here, ahead = Odometer(shape, first), Odometer(shape, first)
            coming = Variable(_stage(x, ahead.index, tap, start, terms, staged))
            for row in loop(count):
                live, turn = coming.get(), as_value(row) & 1
                ahead.advance(as_value(row + 1 < count).astype(target().index))
                coming.set(_stage(x, ahead.index, tap, start, terms, staged + (1 - turn) * SLICE))
                for line in loop(row * share, (row + 1) * share):
                    (weights + (terms * tile.width + line * tile.dot.lanes)).prefetch(level=2)
                kept = sums + row * tile.width
                totals = _sums(staged + turn * SLICE, live, weights, tile)
                pairs = zip(totals, tile.spans(), strict=True)
                totals = [total + where(is_first, 0, kept[span]) for total, span in pairs]
                for is_last in either(done == depth):
                    if is_last:
                        _write(out, here.index, panel * tile.width, totals)
                    else:
                        tile.store([totals], kept)
                here.advance()


def _stage(
    x: Fused, row: Sequence[Int], tap: Sequence[Int], start: Int, terms: Value, into: Pointer
) -> Value:
    """Copy a slice of a row, and give a bit for each term that is not zero."""
    live = Variable(0, UINT64)
    for is_whole in either(terms == SLICE):
        span = Span(start, SLICE, None if is_whole else terms)
        into[Span(0, SLICE)] = values = x[*row, *tap, span]
        live.set(mask_bits((values != 0) & span.mask))
    later = [*row[:-1], row[-1] + _ROWS_AHEAD, *tap]
    for view in (view for view in x.views if not is_static(view.strides[len(row) - 1], 0)):
        for offset in range(0, SLICE, target().lanes(FLOAT32)):
            view.at([*later, start + offset]).prefetch()
    return live.get()


def _sums(terms: Pointer, live: Value, weights: Pointer, tile: Tile) -> list[Value]:
    """A narrow panel takes turns between sets of sums, so that none is waited for."""
    dot, rest = tile.dot, Variable(live)
    turns = -(-_MOST_VECTORS // tile.vectors)
    sets = [[Variable(0, FLOAT32, dot.lanes) for _ in tile.spans()] for _ in range(turns)]
    with repeat() as leave:
        for totals in sets:
            with when(rest == 0):
                leave()
            term = take_lowest_bit(rest)
            value, line = terms[term], weights + term * tile.width
            for total, span in zip(totals, tile.spans(), strict=True):
                total.set(fma(value, dot.load_right(line + span.start), total))
    return [sum(others, first.get()) for first, *others in zip(*sets, strict=True)]


def _write(out: Fused, row: Sequence[Int], column: Int, totals: Sequence[Value]) -> None:
    lanes, left = totals[0].lanes, out.shape[-1] - column
    for is_whole in either(left >= lanes * len(totals)):
        for number, total in enumerate(totals):
            with when(is_whole or left > number * lanes):
                count = None if is_whole else minimum(left - number * lanes, lanes)
                out[*row, Span(column + number * lanes, lanes, count)] = total
