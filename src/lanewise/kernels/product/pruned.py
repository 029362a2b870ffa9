"""A product that skips the zeros of constant weights, of which pruning leaves most.

Lanes lie along the rows, so each thread first turns its block of them. A column then takes only its
own terms, from a slice of the block that stays in the first-level cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lanewise.dtypes import BOOL, FLOAT32, UINT16, UINT64
from lanewise.jit import (
    Int,
    Odometer,
    Pointer,
    Span,
    Value,
    Variable,
    any_lane,
    as_value,
    ceil_div,
    either,
    fma,
    grid,
    is_nan,
    loop,
    minimum,
    parallel,
    repeat,
    scratch,
    shared,
    target,
    transpose,
    volume,
    when,
    where,
    worker,
)
from lanewise.kernels.product.blocked import HeldBlocks, write_sums
from lanewise.kernels.product.tile import PRODUCTS_PER_OPERATION, Tile
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, Strided, View

SLICE, PANEL = 128, 128  # terms and columns, so few that a byte can number them
TERMS_AT_ONCE = 8  # so many may be read past the last


class Lists(NamedTuple):
    """The weights that are not zero, in pairs. A slice has its columns in the order of their
    lengths, so that the end of each one's loop is foreseen."""

    heads: View  # [panel, slice, PANEL, 2]: a column, and its count of pairs
    starts: View  # [panel, slice]: the first of its `terms`
    terms: View  # each weight's place in its slice; the weights are the kernel's right operand


def _turn(lines: Sequence[Pointer], span: Span, into: Pointer, stride: int) -> list[Value]:
    vectors = transpose([line[span] for line in lines])
    for number, vector in enumerate(vectors):
        into[Span(number * stride, span.width)] = vector
    return vectors


def _turn_rows(
    left: Pointer, offsets: Pointer, run: Value, into: Pointer, is_flawed: Pointer, height: int
) -> None:
    """A `run` of terms from a vector of rows, as [term, row]. Notes if any is not finite."""
    lanes = target().lanes(FLOAT32)
    flaws, lines = Variable(0, FLOAT32, lanes), [left + offsets[row] for row in range(lanes)]
    for start in loop(0, run, lanes):
        span = Span(start, lanes, minimum(run - start, lanes))
        vectors = _turn(lines, span, into + start * height, height)
        flaws.set(fma(sum(vectors[1:], vectors[0]), 0, flaws))
    is_flawed[0] |= any_lane(is_nan(flaws))


def _add_slice(
    block: Pointer,
    depth: Value,
    columns: Value,
    heads: Pointer,
    terms: Pointer,
    values: Pointer,
    sums: Pointer,
    adds: Value,
    is_flawed: Value,
    height: int,
    rows: int,
) -> None:
    """From [term, row] to [column, row]. Both have room for `height` rows."""
    lanes, index, done = target().lanes(FLOAT32), target().index, Variable(0)
    parts = [Span(start, lanes) for start in range(0, rows, lanes)]
    turns = 2 if len(parts) > 2 else 4  # sets of sums, so that none is waited for

    def add(totals: Sequence[Variable], term: Int, weight: Value) -> None:
        for total, span in zip(totals, parts, strict=True):
            total.set(fma((block + term * height)[span], weight, total))

    for number in loop(columns):
        head = heads.view(UINT16)[number].astype(index)
        line, count = sums + (head & 0xFF) * height, head >> 8
        sets = [[Variable(0, FLOAT32, lanes) for _ in parts] for _ in range(turns)]
        first, stop = done.get(), done + 2 * count
        for takes_all in either(is_flawed):
            if takes_all:  # a zero makes NaN of what is not finite
                weights = scratch(FLOAT32, SLICE)
                weights[Span(0, SLICE)] = 0
                for at in loop(first, stop):
                    weights[terms[at].astype(index)] += values[at]
                for term in loop(depth):
                    add(sets[0], term, weights[term])
                continue
            position = Variable(first)
            with repeat() as leave:
                # Loading a general register holds up the vectors, so one load gives many terms.
                word = terms[Span(position, TERMS_AT_ONCE)].view(UINT64)
                for n in range(TERMS_AT_ONCE):
                    with when(n % 2 == 0 and position + n == stop):
                        leave()
                    term = (word >> 8 * n & 0xFF).astype(index)
                    add(sets[n % turns], term, values[position + n])
                position += TERMS_AT_ONCE
        done.set(stop)
        for has_sums in either(adds):
            for span, total, *others in zip(parts, *sets, strict=True):
                line[span] = sum([*others, line[span]] if has_sums else others, total.get())


def _turn_sums(sums: Pointer, columns: Value, into: Pointer, height: int) -> None:
    """A vector of rows, from [column, row] to [row, column]."""
    lanes = target().lanes(FLOAT32)
    for start in loop(0, columns, lanes):
        lines = [sums + (start + number) * height for number in range(lanes)]
        _turn(lines, Span(0, lanes), into + start, PANEL)


def _open_axes(left: Any, _: Any, out: Any, **__: Any) -> OpenAxes:
    lefts, outs = (range(1, len(x.shape)) for x in (left, out))
    return {0: lefts, 1: [1], 2: outs, "lists": range(2), "workspace": range(2)}


@open_sizes(_open_axes)
def pruned_product(
    left: View,
    right: View,
    out: Fused,
    *,
    batch_rank: int,
    depth_rank: int,
    lists: Lists,
    workspace: View,
    tile: Tile,
    whole_panels: bool,
) -> None:
    """As `blocked.product`, for a batch of one. The `workspace` is [thread, element]."""
    assert batch_rank == 1
    rows = Strided(left.shape[1:-depth_rank], left.strides[1:-depth_rank])
    *taps, run = left.shape[-depth_rank:]
    runs, depth = Strided(tuple(taps), left.strides[-depth_rank:-1]), volume(taps) * run
    lanes, height, count, columns = tile.dot.lanes, tile.rows, volume(rows.shape), out.shape[-1]
    held, panels = HeldBlocks(workspace.shape[0]), tile.panels(columns)
    cost = height * (right.shape[-1] // (panels * PRODUCTS_PER_OPERATION) + 2 * PANEL)
    for number, panel in parallel([ceil_div(count, height), panels], cost):
        first, stop = number * height, minimum((number + 1) * height, count)
        is_flawed, block = workspace.at(worker()).view(BOOL), workspace.at(worker()) + lanes
        heights = lanes, 2 * lanes, height  # a short block takes the least that covers it
        covered = where(stop - first > heights[1], height, ceil_div(stop - first, lanes) * lanes)
        with held.if_new(number):
            walker, offsets = Odometer(rows.shape, first), scratch(target().index, lanes)
            is_flawed[0] = False
            for top in loop(0, covered, lanes):
                for row in loop(lanes):  # the last row is repeated
                    offsets[row] = rows.locate(walker.index)[0]
                    walker.advance(as_value(first + top + row + 1 < stop).astype(target().index))
                into = Variable(top)
                for tap in grid(taps):
                    lines = left.pointer + runs.locate(tap)[0], offsets, as_value(run)
                    shared(_turn_rows)(*lines, block + into.get(), is_flawed, height)
                    into += run * height
        sums, turned = scratch(FLOAT32, PANEL * height), scratch(FLOAT32, lanes * PANEL)
        width = as_value(minimum(columns - panel * PANEL, PANEL))
        for start in loop(0, depth, SLICE):
            at = lists.starts[panel, start // SLICE].astype(target().index)
            given = (
                block + start * height,
                as_value(minimum(depth - start, SLICE)),
                width,
                lists.heads.at([panel, start // SLICE]),
                lists.terms.pointer + at,
                right.pointer + at,
                sums,
                as_value(start > 0),
                is_flawed[0],
            )
            for taken in heights:
                with when(covered == taken):
                    shared(_add_slice)(*given, height, taken)
        for top in loop(first, stop, lanes):
            shared(_turn_sums)(sums + (top - first), width, turned, height)
            write_sums(out, turned, tile, [0], top, minimum(top + lanes, stop), panel, whole_panels)
