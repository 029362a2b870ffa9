"""Products whose rows are first put in a form that multiplies faster: see `paired` and `coarse`.

As in `blocked`, a task is one block of rows by one panel. Each thread recodes its block once, a
slice of a row at a time, and keeps it for the block's other panels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from lanewise.dtypes import FLOAT32
from lanewise.jit import (
    Int,
    Odometer,
    Pointer,
    Value,
    as_value,
    fma,
    grid,
    loop,
    minimum,
    parallel,
    scratch,
    shared,
    volume,
    where,
    worker,
)
from lanewise.kernels.product.blocked import Blocks, HeldBlocks, write_sums
from lanewise.kernels.product.prefetching import ResultLines, Streamed
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, View

# What is noted of each slice of a row: its sums' factor, and what `paired` needs.
FACTOR, CORRECTION, EVENNESS, NOTES = 0, 1, 2, 4


@dataclass(frozen=True)
class Slicing:
    """Each run of a row's depth is cut into `count` slices of `length` terms, ending in zeros."""

    tile: Tile
    count: int
    length: int

    @property
    def stride(self) -> int:
        """Between the rows of a recoded slice: whole vectors."""
        lanes = self.tile.dot.lanes * FLOAT32.itemsize // self.tile.dot.left.itemsize
        return -(-self.length // lanes) * lanes

    def workspace(self, runs: int, rows: int) -> tuple[int, int]:
        """The floats of the recoded rows, [slice, row, term], and with their notes after them."""
        lines = runs * self.count * rows
        values = lines * self.stride * self.tile.dot.left.itemsize // FLOAT32.itemsize
        line = 16  # floats, so that no two threads write to one cache line
        return values, values + -(-lines * NOTES // line) * line


@dataclass(frozen=True)
class Piece:
    """One slice of one register tile."""

    number: Int  # of the slice
    panel: Int
    weights: Streamed
    row: Int  # within the block
    values: Pointer  # of the first row
    notes: Pointer
    slicing: Slicing

    def pointers(self, height: int) -> list[Pointer]:
        return [self.values + number * self.slicing.stride for number in range(height)]

    def note(self, row: int, which: int) -> Value:
        return self.notes[row * NOTES + which]


class Coding(Protocol):
    def encode(
        self, x: Pointer, count: Int, number: Int, into: Pointer, notes: Pointer, slicing: Slicing
    ) -> None:
        """Recode the `count` terms of slice `number` of a row, and fill up with zeros."""

    def multiply(self, piece: Piece, heights: Iterator[int]) -> Iterator[list[list[Value]]]:
        """Float sums before their row's factor, once for each branch. `heights` branches too."""


def _encode_block(
    left: View,
    row_shape: Sequence[Int],
    first: Int,
    count: Int,
    values: Pointer,
    notes: Pointer,
    coding: Coding,
    slicing: Slicing,
    most_rows: Int,
) -> None:
    *runs, run = left.shape[1 + len(row_shape) :]
    walker, whole = Odometer(row_shape, first), slicing.count * slicing.length
    for row in loop(count):
        counter = Odometer([volume(runs) * slicing.count], 0)
        for *index, part in grid([*runs, slicing.count]):
            (number,), start = counter.index, part * slicing.length
            is_full = isinstance(run, int) and run == whole
            terms = slicing.length if is_full else minimum(slicing.length, run - start)
            line, x = number * most_rows + row, left.at([0, *walker.index, *index, start])
            into = values + line * slicing.stride
            coding.encode(x, terms, number, into, notes + line * NOTES, slicing)
            counter.advance()
        walker.advance()


def _open_axes(left: Any, _: Any, out: Any, depth_rank: int, **how: Any) -> OpenAxes:
    rows = range(1, len(left.shape) - depth_rank)
    outs = range(1, len(out.shape))
    return {0: rows, 1: [1], 2: outs, "coding": range(2), "workspace": range(2)}


@open_sizes(_open_axes)
def recoded_product(
    left: View,
    right: View,
    out: Fused,
    *,
    batch_rank: int,
    depth_rank: int,
    coding: Coding,
    workspace: View,
    slicing: Slicing,
    block_tiles: int,
    whole_panels: bool,
) -> None:
    """As `blocked.product`, for a batch of one, streamed panels, and a `left` that counts terms."""
    assert batch_rank == 1
    tile, row_shape = slicing.tile, left.shape[1:-depth_rank]
    rows, slices = volume(row_shape), volume(left.shape[-depth_rank:-1]) * slicing.count
    blocks, held = Blocks(rows, tile, block_tiles, even=True), HeldBlocks(workspace.shape[0])
    steps, panels = slicing.length // tile.dot.depth, tile.panels(out.shape[-1])
    lines = slices * blocks.most_rows
    cost = blocks.cost(slices * slicing.length, streamed=True)
    for block, panel in parallel([blocks.count, panels], cost):
        first, stop = blocks.bounds(block)
        values = workspace.at(worker()).view(tile.dot.left)
        notes = (values + lines * slicing.stride).view(FLOAT32)
        with held.if_new(block):
            place = row_shape, first, stop - first, values, notes
            _encode_block(left, *place, coding, slicing, blocks.most_rows)
        sums = scratch(FLOAT32, blocks.most_rows * tile.width)
        results = ResultLines.of(out, [0], first, panel, tile)
        for number in loop(slices):
            start = right.pointer + (panel * slices + number) * (slicing.length * tile.dot.lanes)
            weights = Streamed(tile, start, right.shape[-1] // tile.vectors, steps, stop - first)
            line = number * blocks.most_rows
            recoded = values + line * slicing.stride, notes + line * NOTES
            top = Piece(as_value(number), as_value(panel), weights, 0, *recoded, slicing)
            last = results and results.only(number == slices - 1)
            shared(_add_slice)(top, coding, sums, last, rows)
        write_sums(out, sums, tile, [0], first, stop, panel, whole_panels)


def _add_slice(
    top: Piece, coding: Coding, sums: Pointer, results: ResultLines | None, all_rows: Int
) -> None:
    """Of a whole block, given the piece of its first tile."""
    tile, stride = top.slicing.tile, top.slicing.stride
    assert isinstance(top.weights.steps, int)
    weights = top.weights.widened(top.weights.steps)
    for row in loop(0, weights.rows, tile.rows):
        if results:
            results.prefetch(row, tile)
        values, notes = top.values + row * stride, top.notes + row * NOTES
        piece = replace(top, weights=weights, row=row, values=values, notes=notes)
        for totals in coding.multiply(piece, tile.fitting(all_rows, weights.rows - row)):
            _add(totals, piece, sums + row * tile.width)


def _add(totals: Sequence[Sequence[Value]], piece: Piece, into: Pointer) -> None:
    tile = piece.slicing.tile
    for row, vectors in enumerate(totals):
        for span, total in zip(tile.spans(row * tile.width), vectors, strict=True):
            into[span] = fma(total, piece.note(row, FACTOR), where(piece.number > 0, into[span], 0))
