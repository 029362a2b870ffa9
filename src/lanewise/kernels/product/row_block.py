"""Passes a slice of a panel by all the tiles of a block of rows.

This is most of a product's code. Unless the rows are fixed, all layers share one compiled copy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lanewise.jit import (
    Int,
    Odometer,
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    either,
    iota,
    is_static,
    loop,
    minimum,
    repeat,
    scratch,
    shared,
    target,
    unravel,
    volume,
    when,
)
from lanewise.kernels.product.prefetching import ResultLines, Streamed, prefetch_rows
from lanewise.kernels.product.slices import FLOAT_TERMS
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.views import Strided


def _values(*numbers: Int) -> tuple[Value, ...]:
    return tuple(map(as_value, numbers))


def _lines(shape: Sequence[Int], first: Int, count: Int) -> Iterator[tuple[Int, Int, list[Int]]]:
    """Cut `count` positions into runs along the last axis: those before, its length, its index."""
    *outer, width = shape
    if not outer:
        yield 0, count, [first]
        return
    walker, column, done = Odometer(outer, first // width), Variable(first % width), Variable(0)
    with repeat(lambda: done < count):
        length = minimum(width - column, count - done)
        yield done.get(), length, [*walker.index, column.get()]
        done += length
        column.set(0)
        walker.advance()


def positions(shape: Sequence[Int], first: Int, count: Int) -> Iterator[tuple[Int, list[Int]]]:
    """The number and the index of each of `count` positions, from the flat position `first`."""
    if isinstance(shape[-1], int):
        walker = Odometer(shape, first)
        for number in loop(count):
            yield number, walker.index
            walker.advance()
        return
    for before, length, (*outer, column) in _lines(shape, first, count):
        for number in loop(length):
            yield before + number, [*outer, column + number]


def _list_offsets(rows: Strided, first: Int, count: Int, into: Pointer, spare: int) -> None:
    """The last one is repeated `spare` times."""
    lanes, stride = target().lanes(into.dtype), rows.strides[-1]
    steps, last = iota(lanes, into.dtype) * stride, Variable(0)
    for before, length, index in _lines(rows.shape, first, count):
        offsets = Variable(steps + (start := rows.locate(index)[0]))
        for number in loop(0, length, lanes):
            into[Span(before + number, lanes)] = offsets.get()
            offsets += lanes * stride
        last.set(start + (length - 1) * stride)
    for number in range(0, spare, lanes):
        into[Span(count + number, lanes)] = last.get()


@dataclass(frozen=True)
class InlineRows:
    """`count` rows from number `first` on of a kernel that has the code for them to itself."""

    layout: Strided
    first: Int
    count: Int

    @property
    def stride(self) -> Int:
        return self.layout.strides[-1]

    def tiles(self, tile: Tile) -> Iterator[tuple[Int, Int, Iterator[list[Int]]]]:
        """Each tile's first row and its offset, and its rows' offsets once for each height."""
        total, walker = volume(self.layout.shape), Odometer(self.layout.shape, self.first)

        def offsets(row: Int, height: int) -> Iterator[Int]:
            for number in range(height):
                if isinstance(total, int):
                    yield self.layout.locate(walker.index)[0]
                    walker.advance()
                else:  # a tile may be too tall
                    place = self.first + minimum(row + number, self.count - 1)
                    yield self.layout.locate(unravel(place, self.layout.shape))[0]

        for row in loop(0, self.count, tile.rows):
            heights = (list(offsets(row, n)) for n in tile.fitting(total, self.count - row))
            yield row, self.layout.locate(walker.index)[0], heights


@dataclass(frozen=True)
class ListedRows:
    """Rows of any number and layout, by a list of their offsets."""

    offsets: Pointer
    count: Value
    stride: Value  # between most of them

    def tiles(self, tile: Tile) -> Iterator[tuple[Int, Int, Iterator[list[Int]]]]:
        for row in loop(0, self.count, tile.rows):
            heights = tile.fitting(self.count, self.count - row)
            listed = self.offsets + row
            yield row, listed[0], ([listed[n] for n in range(height)] for height in heights)


Rows = InlineRows | ListedRows


def rows_of(layout: Strided, first: Int, count: Int, most: int, tile: Tile, inline: bool) -> Rows:
    """`count` is at least 1, and at most `most`."""
    if inline or not target().threaded:
        return InlineRows(layout, first, count)
    offsets = scratch(target().index, most + tile.rows + target().lanes(target().index))
    layout = Strided(_values(*layout.shape), _values(*layout.strides))
    shared(_list_offsets)(layout, as_value(first), as_value(count), offsets, tile.rows - 1)
    return ListedRows(offsets, *_values(count, layout.strides[-1]))


class Streams(NamedTuple):
    """Where a slice of a panel starts, if each of its vectors is in a stream of its own."""

    start: Pointer
    stride: Int


class Fetching(NamedTuple):
    """What to prefetch for a result that outgrows the cache."""

    results: ResultLines
    rows: Value


def _sums(
    weights: Streamed | Pointer, row: Int, rows: Sequence[Pointer], depth: Strided, tile: Tile
) -> Iterator[list[list[Value]]]:
    """Those of a tile, once for each branch."""
    if isinstance(weights, Pointer):
        yield tile.multiply(rows, depth, weights)
        return
    may_share = weights.copy is not None and len(rows) == tile.rows
    for shares in either(may_share and weights.many):
        yield weights.multiply(row, rows, depth, among_many=shares)


def _add_slice(
    left: Pointer,
    rows: Rows,
    depth: Strided,
    panel: Streams | Pointer,
    tile: Tile,
    sums: Pointer,
    adds: Value | bool,
    fetching: Fetching | None,
) -> None:
    weights: Streamed | Pointer
    if isinstance(panel, Streams):
        weights = Streamed(tile, *panel, volume(depth.shape), rows.count)
        weights = weights if target().tuning.widens_for_free else weights.widened(FLOAT_TERMS)
    else:
        weights = panel
    for row, top, heights in rows.tiles(tile):
        if fetching:
            fetching.results.prefetch(row, tile)
            with when(fetching.rows):
                prefetch_rows(left + top, rows.stride, depth, tile)
        for offsets in heights:
            for totals in _sums(weights, row, [left + n for n in offsets], depth, tile):
                for add in either(adds):
                    tile.store(totals, sums + row * tile.width, add=add)


def add_slice(
    left: Pointer,
    rows: Rows,
    depth: Strided,
    panel: Streams | Pointer,
    tile: Tile,
    sums: Pointer,
    adds: Value | bool,
    fetching: Fetching | None = None,
) -> None:
    """Set sums[row, column] to each row times the slice, or with `adds` add that to it."""
    if is_shared := isinstance(rows, ListedRows):
        outer = [axis for axis, size in enumerate(depth.shape[:-1]) if not is_static(size, 1)]
        shape = _values(*(depth.shape[axis] for axis in (*outer, -1)))
        depth = Strided(shape, (*_values(*(depth.strides[a] for a in outer)), depth.strides[-1]))
        if isinstance(panel, Streams):
            panel = Streams(panel.start, as_value(panel.stride))
        adds, fetching = as_value(adds), fetching or Fetching(ResultLines.none(), as_value(False))
    shared(_add_slice, when=is_shared)(left, rows, depth, panel, tile, sums, adds, fetching)
