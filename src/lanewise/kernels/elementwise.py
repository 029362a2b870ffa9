"""The kernel behind every elementwise operator and every copy."""

from collections.abc import Sequence
from typing import Any

from lanewise.jit import (
    Int,
    Span,
    Value,
    as_value,
    ceil_div,
    concat,
    copy_elements,
    either,
    is_static,
    loop,
    minimum,
    parallel,
    scratch,
    shuffle,
    spans,
    target,
    transpose,
)
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, View

_CHUNK = 4096  # elements of a long row that one task takes
COPIED = 1 << 15  # the same, of a plain copy
_LONG_RUN = 1 << 13  # bytes
_SHORT_ROW = 64
_BAND_BYTES = 64  # at least, each way, are transposed together: cache lines are then used whole
MOST_SIDE = 16  # the shorter one, of a rectangle that is transposed in registers


def _lanes(out: Fused) -> int:
    dtypes = [view.dtype for view in out.views] + [dtype for _, _, dtype in out.instructions]
    return min(target().lanes(dtype) for dtype in dtypes)


def _cost(out: Fused) -> int:
    return len(out.leaves) + len(out.instructions)


def suits_memcpy(into: View, given: View, count: Int) -> Value | bool:
    """On x86, the C library replaces whole lines of a long run without reading them first."""
    is_run = all(is_static(view.strides[-1], 1) for view in (into, given))
    is_hosted = target().threaded and target().triple.startswith("x86")
    return (
        is_run
        and is_hosted
        and into.dtype is given.dtype
        and count * into.dtype.itemsize >= _LONG_RUN
    )


def _open_axes(out: Any) -> OpenAxes:
    """A short row stays a constant, with its tail, unless the step is a border or is folded."""
    *outer, length = out.shape
    is_light = not any(leaf.buffer.varies for leaf in out.leaves)
    is_short = isinstance(length, int) and length <= _SHORT_ROW and not is_light
    return {0: range(len(outer) + (not is_short))}


@open_sizes(_open_axes, least_work=2_000_000)
def elementwise(out: Fused) -> None:
    """Fill `out`'s target from its leaves."""
    assert out.target is not None
    *outer, length = out.shape
    is_copy = not out.instructions and len(out.views) == 2
    chunk = COPIED if is_copy else _CHUNK
    for row, start, stop in row_chunks(outer, length, chunk, _cost(out)):
        for by_library in either(is_copy and suits_memcpy(out.target, out.views[1], stop - start)):
            if by_library:
                copy_elements(
                    out.target.at([*row, start]), out.views[1].at([*row, start]), stop - start
                )
                continue
            for span in spans(start, stop, _lanes(out), unroll=2 if _cost(out) <= 4 else 1):
                out.target[*row, span] = out[*row, span]


@open_sizes(lambda out, group: {0: range(len(out.shape) - 1)})
def interleaving(out: Fused, group: int) -> None:
    """The same for a dense target with a very short last axis: lanes run along the one before."""
    assert out.target is not None
    *outer, length, _ = out.shape
    lanes = _lanes(out)
    for row, start, stop in row_chunks(outer, length, _CHUNK, group * _cost(out)):
        for span in spans(start, stop, lanes):
            members = [out[*row, span, member] for member in range(group)]
            joined = concat(members + members[:1] * (group == 3))
            order = [member * lanes + lane for lane in range(lanes) for member in range(group)]
            whole = Span(0, lanes * group, None if span.count is None else span.count * group)
            out.target.at([*row, span]).store(whole, shuffle(joined, joined, order))


@open_sizes(lambda out, *_: {0: range(len(out.shape) - 2)})
def transposing(out: Fused, most_rows: int, most_columns: int) -> None:
    """The same, where some leaves are contiguous along the last axis but one.

    Those are read in rectangles, which are transposed in registers.
    """
    assert out.target is not None
    *outer, height, width = out.shape
    lanes = _lanes(out) if target().caches else min(_lanes(out), target().registers // 2)
    wide = min(lanes, most_columns)  # a line that is written in parts may be evicted between them
    tall = min(lanes, most_rows, MOST_SIDE if wide > MOST_SIDE else 2 * MOST_SIDE)
    band = max(_BAND_BYTES // out.target.dtype.itemsize, 2 * MOST_SIDE)
    # A band of a few rows is longer to match, and so is one of a few columns.
    high, long = (band * max(2 * MOST_SIDE // most, 1) for most in (most_columns, most_rows))
    bands = [ceil_div(height, high), ceil_div(width, long)]
    cost = minimum(height, high) * minimum(width, long) * _cost(out)
    for *index, down, across in parallel([*outer, *bands], cost):
        for rows in spans(down * high, minimum(down * high + high, height), tall):
            for columns in spans(across * long, minimum(across * long + long, width), wide):
                _rectangle(out, out.target, index, rows, columns)


def _rectangle(out: Fused, into: View, index: Sequence[Int], rows: Span, columns: Span) -> None:
    def nth(span: Span, number: int) -> Int:
        return span.start + (number if span.count is None else minimum(number, span.count - 1))

    turned: dict[int, list[Value]] = {
        position: transpose([leaf[*index, rows, nth(columns, i)] for i in range(columns.width)])
        for position, leaf in enumerate(out.leaves)
        if isinstance(leaf, View) and is_static(leaf.strides[-2], 1)
        if not is_static(leaf.strides[-1], 0)
    }

    def store(row: Int, found: dict[int, Value]) -> None:
        here = (*index, rows.start + row, columns)
        values = [found[p] if p in found else leaf[here] for p, leaf in enumerate(out.leaves)]
        into[here] = out.compute(values, columns)

    count = rows.width if rows.count is None else rows.count
    if isinstance(count, int) and not out.instructions:
        for number in range(count):
            store(number, {position: vectors[number] for position, vectors in turned.items()})
        return
    staged = {p: scratch(v[0].dtype, rows.width * columns.width) for p, v in turned.items()}
    for position, vectors in turned.items():
        for number, vector in enumerate(vectors):
            staged[position][Span(number * columns.width, columns.width)] = vector
    for row in loop(count):
        line = Span(row * columns.width, columns.width)
        store(row, {position: memory[line] for position, memory in staged.items()})


def write_scalars(out: Fused, values: Sequence[Int]) -> None:
    for position, value in enumerate(values):
        out[position] = as_value(value, out.dtype).astype(out.dtype)
