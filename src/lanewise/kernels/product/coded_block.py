"""A block of rows that is coded once, and then multiplied by panel after panel of constant weights.

All sizes but the tile's are numbers at run time, so that all layers share one compiled copy.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from lanewise.dtypes import FLOAT32, UINT8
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
    loop,
    minimum,
    scratch,
    shared,
    spans,
    target,
    unravel,
    when,
    where,
)
from lanewise.kernels.product.coded import Coded, Coding, Columns, Form, Note, Source, with_factors
from lanewise.kernels.product.prefetching import ResultLines, widen_streams
from lanewise.kernels.views import Strided, View

_MANY_TILES = 3  # enough to share out the prefetching, and a copy of the weights
_FRACTION_BITS = 8

Count = TypeVar("Count", int, Value, Int)


@dataclass(frozen=True)
class Slicing:
    """Each run of a row's depth is cut into even slices of whole vectors, but for the last."""

    form: Form
    streams: int  # in which the weights are packed: a vector of columns in each, and so on
    joins: bool = False  # the runs are so short that they are taken as one

    def length(self, run: Count) -> Count:
        group = self.form.tile.dot.lanes * self.form.tile.dot.depth
        return (run - 1) // (((run - 1) // self.form.length + 1) * group) * group + group


class _Ahead(NamedTuple):
    """The next slice of the weights. Each row of a block prefetches its share."""

    start: Pointer  # of this tile's share, in bytes
    apart: Value
    share: Value  # of a vector, in bytes with a fraction
    is_all: bool  # the rows are so few that a step's share may be all that it reads


def _copied(
    columns: Columns, scales: Pointer | None, form: Form, terms: Int, is_wanted: Value | bool
) -> Columns:
    """Floats widened and scaled once, since paired tiles have no port to spare for that."""
    dot, by_vector = form.tile.dot, form.tile.spans()
    if not dot.total.is_float or (dot.right is dot.total and not scales):
        return columns
    size = (form.length + 1) * dot.lanes
    copy = View((len(by_vector), size), (size, 1), scratch(dot.total, len(by_vector) * size))
    with when(is_wanted):
        factors = [scales[span] for span in by_vector] if scales else []
        widen_streams(columns.start, columns.apart, terms * dot.lanes, copy, factors)
    return Columns(copy.pointer, as_value(size), columns.corrections)


@dataclass(frozen=True)
class CodedBlock:
    """`count` rows, whose depth is `runs` of `run` terms. `memory` is [slice, tile, element]."""

    memory: View
    count: Int
    runs: Int
    run: Int
    coding: Coding
    slicing: Slicing

    def _tile(self, number: Int, row: Int) -> Coded:
        form = self.slicing.form
        return Coded(self.memory.at([number, row // form.tile.rows]), form)

    def _slices(self) -> Iterator[tuple[Int, Int, Int, Value]]:
        """Each one's number and run, its start in that, and its terms."""
        length, number = self.slicing.length(self.run), Variable(0)
        for run in loop(self.runs):
            for start in loop(0, self.run, length):
                yield number.get(), run, start, as_value(minimum(length, self.run - start))
                number += 1

    def encode(self, left: Pointer, rows: Strided, depth: Strided, first: Int) -> None:
        """From row number `first` on."""
        height, walker = self.slicing.form.tile.rows, Odometer(rows.shape, first)
        offsets = scratch(target().index, height)
        for top in loop(0, self.count, height):
            for row in loop(height):  # the last row is repeated
                offsets[row] = rows.locate(walker.index)[0]
                walker.advance(as_value(top + row + 1 < self.count).astype(target().index))
            rows_start = self._joined(left, depth, offsets) if self.slicing.joins else left
            for number, run, start, terms in self._slices():
                if not self.slicing.joins:
                    start += depth.locate(unravel(run, depth.shape[:-1]))[0]
                source = Source(
                    rows_start + start, offsets, terms, as_value(height * rows.strides[-1])
                )
                self.coding.encode(source, number, self._tile(number, top))

    def _joined(self, left: Pointer, depth: Strided, offsets: Pointer) -> Pointer:
        """A copy of a tile's rows with their runs side by side. The `offsets` move with them."""
        form, (*runs, run) = self.slicing.form, depth.shape
        lanes, stride = form.tile.dot.lanes, form.stride + form.tile.dot.lanes
        rows = scratch(FLOAT32, form.tile.rows * stride)
        for row in loop(form.tile.rows):
            start, done = left + offsets[row], Variable(row * stride)
            offsets[row] = done
            for index in grid(runs):
                for span in spans(0, run, lanes):
                    rows[Span(done + span.start, lanes)] = (start + depth.locate(index)[0])[span]
                done += run
        return rows

    def _stream(self, weights: View, columns: Int, panel: Int) -> tuple[Pointer, Value]:
        """Where a panel starts, and how far apart its two vectors of columns are."""
        form, streams = self.slicing.form, self.slicing.streams
        dot = form.tile.dot
        size = self.runs * form.steps(self.run) * (dot.depth * dot.lanes)
        first, second = (
            vector % streams * (weights.shape[-1] // streams) + vector // streams * size
            for vector in (2 * panel, minimum(2 * panel + 1, (columns - 1) // dot.lanes))
        )
        return weights.pointer + first, as_value(second - first)

    def multiply(
        self,
        weights: View,
        columns: Int,
        panel: Int,
        sums: Pointer,
        results: ResultLines | None = None,
    ) -> Iterator[tuple[Int, Int]]:
        """Into [row, column]. Yields each tile's first row and height as soon as it is done."""
        form, coding, count = self.slicing.form, self.coding, self.count
        tile, dot = form.tile, form.tile.dot
        caches = target().caches
        assert tile.vectors == 2 and caches is not None
        group, half = dot.lanes * dot.depth, tile.rows // 2
        covered = ceil_div(count, half) * half
        share = as_value(ceil_div(group * dot.right.itemsize << _FRACTION_BITS, covered))
        many, done = count >= _MANY_TILES * tile.rows, Variable(0)
        (stream, apart), (following, next_apart) = (
            self._stream(weights, columns, panel + n) for n in (0, 1)
        )
        for number, run, start, terms in self._slices():
            is_last = (start + terms == self.run) & (run == self.runs - 1)
            place = number, panel * tile.width
            own = Columns(stream + done, apart, coding.corrections.at(place))
            scales, factors = (x.at(place) if x else None for x in (coding.scales, coding.factors))
            copy = _copied(own, scales, form, terms, many)
            done += form.steps(terms) * group
            # One tile waits for the weights as it goes. More share out the next slice.
            is_alone = count <= tile.rows
            ahead = where(is_last, following.address, (stream + done).address)
            ahead = where(is_alone, (own.start.view(UINT8) + caches.page).address, ahead)
            ahead_apart = (
                where(is_last & (count > tile.rows), next_apart, apart) * dot.right.itemsize
            )
            for row in loop(0, count, tile.rows):
                if results:
                    results.only(is_last).prefetch(row, tile)
                rows, height = self._tile(number, row), as_value(minimum(tile.rows, count - row))
                fetched = Pointer(ahead, UINT8) + (
                    row * form.steps(terms) * share >> _FRACTION_BITS
                )
                for shares in either(many):
                    is_ready = shares or not scales  # else the weights are not yet scaled
                    shared(_add_tile)(
                        rows,
                        height,
                        terms,
                        copy if shares else own,
                        factors if is_ready else None,
                        is_ready and coding.suits(rows, number, panel),
                        _Ahead(fetched, ahead_apart, share, not shares),
                        sums + row * tile.width,
                        as_value(number > 0),
                    )
                with when(is_last):
                    yield row, height


def _add_tile(
    rows: Coded,
    count: Value,
    terms: Value,
    columns: Columns,
    factors: Pointer | None,
    is_even: Value | bool,
    ahead: _Ahead,
    into: Pointer,
    adds: Value,
) -> None:
    tile, caches = rows.form.tile, target().caches
    vector_bytes = tile.dot.lanes * tile.dot.depth * tile.dot.right.itemsize

    def fetcher(top: Int, height: int, steps: int) -> Callable[[], None]:
        assert caches is not None
        position = Variable(top * rows.form.steps(terms) * ahead.share >> _FRACTION_BITS)
        pace = (ahead.share * (height * steps) >> _FRACTION_BITS) + 1
        lines = -(-steps * vector_bytes // caches.line) if ahead.is_all else 1

        def fetch() -> None:
            for line in range(lines):
                for vector in range(tile.vectors):
                    here = ahead.start + vector * ahead.apart + position
                    (here + line * caches.line).prefetch(level=1 if ahead.is_all else 2)
            position.set(position + pace)

        return fetch

    for top, totals in rows.multiply(count, terms, columns, is_even, fetcher):
        line, by_row = into + top * tile.width, rows.note(Note.FACTOR) + top
        totals = with_factors(totals, factors, tile) if factors else totals
        for add in either(adds):
            for row, vectors in enumerate(totals):
                for span, total in zip(tile.spans(row * tile.width), vectors, strict=True):
                    line[span] = fma(total, by_row[row], line[span]) if add else total * by_row[row]
