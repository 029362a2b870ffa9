"""Products with constant weights, whose rows are first coded: see `coded`.

As in `blocked`, a task is one block of rows by one panel. Each thread codes its block once, and
keeps it for the block's other panels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    parallel,
    scratch,
    shared,
    spans,
    target,
    volume,
    when,
    where,
    worker,
)
from lanewise.kernels.product.blocked import Blocks, HeldBlocks, write_sums
from lanewise.kernels.product.coded import Coded, Coding, Columns, Form, Note, Source, with_factors
from lanewise.kernels.product.prefetching import ResultLines
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, Strided, View

_MANY_TILES = 3  # enough to share out the prefetching, and a copy of the weights
_FRACTION_BITS = 8


@dataclass(frozen=True)
class Slicing:
    """Each of the `runs` of a row's depth is cut into slices, of which the last may be shorter."""

    form: Form
    runs: int
    run: int
    streams: int  # in which the weights are packed: a vector of columns in each, and so on

    @property
    def per_run(self) -> int:
        return -(-self.run // self.form.length)

    @property
    def count(self) -> int:
        return self.runs * self.per_run

    def terms(self, part: Int) -> Int:
        length = self.form.length
        return length if self.run % length == 0 else minimum(length, self.run - part * length)

    def locate(self, weights: View, vectors: Int, panel: Int, number: Int) -> tuple[Pointer, Int]:
        """Where a slice of a panel starts, and how far apart its two vectors of columns are."""
        dot = self.form.tile.dot
        run = self.form.steps(self.run) * dot.depth
        before = number // self.per_run * run + number % self.per_run * self.form.length
        stream, depth = weights.shape[-1] // self.streams, self.runs * run
        first, second = (
            vector % self.streams * stream + (vector // self.streams * depth + before) * dot.lanes
            for vector in (2 * panel, minimum(2 * panel + 1, vectors - 1))
        )
        return weights.pointer + first, second - first


class _Ahead(NamedTuple):
    """The next slice of the weights. Each row of a block prefetches its share."""

    start: Pointer  # of this tile's share, in bytes
    apart: Value
    share: Value  # of a vector, in bytes with a fraction
    is_all: bool  # the rows are so few that a step's share may be all that it reads


def _joined(left: View, runs: Strided, offsets: Pointer, slicing: Slicing) -> Source:
    """A tile's rows with their short runs side by side, as one slice."""
    form, run = slicing.form, left.shape[-1]
    lanes, stride = form.tile.dot.lanes, form.stride + form.tile.dot.lanes
    rows = scratch(FLOAT32, form.tile.rows * stride)
    for row in loop(form.tile.rows):
        start, done = left.pointer + offsets[row], Variable(row * stride)
        offsets[row] = done
        for index in grid(runs.shape):
            for span in spans(0, run, lanes):
                rows[Span(done + span.start, lanes)] = (start + runs.locate(index)[0])[span]
            done += run
    return Source(rows, offsets, as_value(slicing.run))


def _encode_block(
    left: View,
    depth_rank: int,
    first: Int,
    count: Int,
    coded: Callable[[Int, Int], Coded],
    coding: Coding,
    slicing: Slicing,
) -> None:
    rows = Strided(left.shape[1:-depth_rank], left.strides[1:-depth_rank])
    runs = Strided(left.shape[-depth_rank:-1], left.strides[-depth_rank:-1])
    height, walker = slicing.form.tile.rows, Odometer(rows.shape, first)
    offsets = scratch(target().index, height)
    for top in loop(0, count, height):
        for row in loop(height):  # the last row is repeated
            offsets[row] = rows.locate(walker.index)[0]
            walker.advance(as_value(top + row + 1 < count).astype(target().index))
        if slicing.runs < volume(runs.shape):
            coding.encode(_joined(left, runs, offsets, slicing), 0, coded(0, top))
            continue
        number = Variable(0)
        for *index, part in grid([*runs.shape, slicing.per_run]):
            start = left.pointer + (runs.locate(index)[0] + part * slicing.form.length)
            source = Source(start, offsets, as_value(slicing.terms(part)))
            coding.encode(source, number.get(), coded(number.get(), top))
            number += 1


def _copied(
    columns: Columns, scales: Pointer | None, form: Form, terms: Int, is_wanted: Value | bool
) -> Columns:
    """Floats widened and scaled once, since paired tiles have no port to spare for that."""
    dot, by_vector = form.tile.dot, form.tile.spans()
    if not dot.total.is_float or (dot.right is dot.total and not scales):
        return columns
    size = (form.length + 1) * dot.lanes
    copy = scratch(dot.total, len(by_vector) * size)
    with when(is_wanted):
        factors = [scales[span] if scales else 1 for span in by_vector]
        for start in loop(0, terms * dot.lanes, dot.lanes):
            for vector, factor in enumerate(factors):
                stored = (columns.start + vector * columns.apart)[Span(start, dot.lanes)]
                copy[Span(vector * size + start, dot.lanes)] = stored * factor if scales else stored
    return Columns(copy, as_value(size), columns.corrections)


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
    form, tile = slicing.form, slicing.form.tile
    assert tile.vectors == 2
    blocks = Blocks(volume(left.shape[1:-depth_rank]), tile, block_tiles, even=True)
    held, vectors = HeldBlocks(workspace.shape[0]), ceil_div(out.shape[-1], tile.dot.lanes)
    cost = blocks.cost(slicing.runs * slicing.run, streamed=True)
    vector_bytes = tile.dot.lanes * tile.dot.depth * tile.dot.right.itemsize
    for block, panel in parallel([blocks.count, tile.panels(out.shape[-1])], cost):
        first, stop = blocks.bounds(block)
        count, memory = stop - first, workspace.at(worker())

        def coded(number: Int, row: Int) -> Coded:
            return Coded(memory + (number * block_tiles + row // tile.rows) * form.size, form)

        with held.if_new(block):
            _encode_block(left, depth_rank, first, count, coded, coding, slicing)
        sums = scratch(FLOAT32, blocks.most_rows * tile.width)
        results = ResultLines.of(out, [0], first, panel, tile)
        covered = ceil_div(count, tile.rows // 2) * (tile.rows // 2)
        share = as_value(ceil_div(vector_bytes << _FRACTION_BITS, covered))
        many = count >= _MANY_TILES * tile.rows
        for number in loop(slicing.count):
            terms = as_value(slicing.terms(number % slicing.per_run))
            is_last = as_value(number == slicing.count - 1)
            start, apart = slicing.locate(right, vectors, panel, number)
            place = number, panel * tile.width
            columns = Columns(start, as_value(apart), coding.corrections.at(place))
            scales, factors = (x.at(place) if x else None for x in (coding.scales, coding.factors))
            copy = _copied(columns, scales, form, terms, many)
            following = where(is_last, panel + 1, panel), where(is_last, 0, number + 1)
            start, apart = slicing.locate(right, vectors, *following)
            for row in loop(0, count, tile.rows):
                if results:
                    results.only(is_last).prefetch(row, tile)
                rows, into = coded(number, row), sums + row * tile.width
                height = as_value(minimum(tile.rows, count - row))
                own = start.view(UINT8) + (row * form.steps(terms) * share >> _FRACTION_BITS)
                for shares in either(many):
                    is_ready = shares or not scales  # else the weights are not yet scaled
                    shared(_add_tile)(
                        rows,
                        height,
                        terms,
                        copy if shares else columns,
                        factors if is_ready else None,
                        is_ready and coding.suits(rows, number, panel),
                        _Ahead(own, as_value(apart * start.dtype.itemsize), share, not shares),
                        into,
                        as_value(number > 0),
                    )
                # Tile by tile, so that the stores drain while the next one multiplies.
                with when(is_last):
                    top = first + row
                    write_sums(out, into, tile, [0], top, top + height, panel, whole_panels)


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
                    (here + line * caches.line).prefetch(level=2)
            position.set(position + pace)

        return fetch

    for top, totals in rows.multiply(count, terms, columns, is_even, fetcher):
        line, by_row = into + top * tile.width, rows.note(Note.FACTOR) + top
        totals = with_factors(totals, factors, tile) if factors else totals
        for add in either(adds):
            for row, vectors in enumerate(totals):
                for span, total in zip(tile.spans(row * tile.width), vectors, strict=True):
                    line[span] = fma(total, by_row[row], line[span]) if add else total * by_row[row]
