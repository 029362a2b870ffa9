"""A matrix product whose weights stay packed in 2, 4 or 8 bits, with a scale for each block.

A lane holds one column's 32-bit word of weights. Where a `dot` is given, the rows are quantized to
int8 block by block, and a step takes one field from each byte of the word; otherwise they stay
floats, and a step takes one field, less its zero point: so a weight of zero adds exactly nothing.
"""

from typing import NamedTuple

from lanewise.dtypes import FLOAT32, INT8, INT32, UINT32
from lanewise.jit import (
    Int,
    Span,
    Value,
    Variable,
    ceil_div,
    fma,
    fold_lanes,
    loop,
    maths,
    minimum,
    nan_maximum,
    parallel,
    scratch,
    shuffle,
    spans,
    target,
    where,
)
from lanewise.kernels.product.dots import Dot
from lanewise.kernels.views import Fused, View

GROUP = 16  # values that fill whole words at every width; a block has a whole number of groups
_TILE_ROWS = 4
_TASK_ROWS = 64


class Rows(NamedTuple):
    values: View  # [rows, blocks, block size], as the steps want them
    sums: View  # [rows, blocks], for int8 values
    scales: View  # the same


class Weights(NamedTuple):
    words: View  # [panels, blocks, words in a block, panel width, 4 bytes]
    scales: View  # [panels, blocks, panel width]
    zero_points: View  # the same


def _place_value(field: int, bits: int) -> int:
    """A field is masked where it lies, unless that would make the word negative."""
    return 0 if (field + 1) * bits == 32 else field * bits


def prepare_rows(rows: Rows, a: Fused, *, bits: int) -> None:
    count, blocks, size = a.shape
    per_word, per_byte = 32 // bits, 8 // bits
    for row, block in parallel([count, blocks], 4 * size):
        if rows.values.dtype is INT8:
            total, peak = Variable(0, FLOAT32, GROUP), Variable(0, FLOAT32, GROUP)
            for span in spans(0, size, GROUP):
                peak.set(nan_maximum(peak.get(), abs(a[row, block, span])))
            rows.scales[row, block] = scale = fold_lanes(peak.get(), nan_maximum) / 127
            order = sorted(range(GROUP), key=lambda k: (k // per_word, k % per_byte))
            for span in spans(0, size, GROUP):
                codes = maths.rint(a[row, block, span] / where(scale == 0, 1, scale))
                rows.values[row, block, span] = shuffle(codes, codes, order).astype(INT32)
                total += codes * scale
            rows.sums[row, block] = fold_lanes(total.get(), Value.__add__)
        else:
            for span in spans(0, size, GROUP):
                rows.values[row, block, span] = a[row, block, span]


def _block_sums(
    rows: Rows,
    weights: Weights,
    numbers: list[Int],
    panel: Int,
    block: Int,
    bits: int,
    dot: Dot | None,
) -> list[list[Value]]:
    """For each of the rows and each vector of the panel, the sum of value times weight."""
    _, _, words, width, _ = weights.words.shape
    assert isinstance(width, int)
    lanes, mask = target().lanes(FLOAT32), (1 << bits) - 1
    starts = range(0, width, lanes)
    totals = [[Variable(0, INT32 if dot else FLOAT32, lanes) for _ in starts] for _ in numbers]
    zeros = [weights.zero_points[panel, block, Span(n, lanes)].astype(FLOAT32) for n in starts]
    for number in loop(words):
        line = weights.words.at([panel, block, number])
        (line + 16 * 4 * width).prefetch()
        packed = [line.view(UINT32)[Span(start, lanes)] for start in starts]
        for field in range((8 if dot else 32) // bits):
            place = 0 if dot else _place_value(field, bits)
            kept = mask * 0x01010101 if dot else mask << place
            codes = [((word >> (field * bits - place)) & kept).view(INT32) for word in packed]
            codes = [
                code.view(INT8) if dot else fma(code.astype(FLOAT32), 0.5**place, -zero)
                for code, zero in zip(codes, zeros, strict=True)
            ]
            for row, row_totals in zip(numbers, totals, strict=True):
                at = rows.values.at([row, block, number * (32 // bits) + field * (4 if dot else 1)])
                value = at[Span(0, 4)].view(INT32).broadcast(lanes).view(INT8) if dot else at[0]
                for total, code in zip(row_totals, codes, strict=True):
                    total.set(dot.step(total, code, value) if dot else fma(code, value, total))
    if not dot:
        return [[total.get() for total in row_totals] for row_totals in totals]
    return [
        [
            fma(zero, -rows.sums[row, block], total.astype(FLOAT32) * rows.scales[row, block])
            for total, zero in zip(row_totals, zeros, strict=True)
        ]
        for row, row_totals in zip(numbers, totals, strict=True)
    ]


def packed_product(out: Fused, rows: Rows, weights: Weights, *, bits: int, dot: Dot | None) -> None:
    (count, columns), (panels, blocks, width) = out.shape, weights.scales.shape
    assert isinstance(width, int)
    lanes = target().lanes(FLOAT32)
    vectors = [Span(start, lanes) for start in range(0, width, lanes)]
    few = isinstance(count, int) and count <= _TASK_ROWS
    work = minimum(count, _TASK_ROWS) * blocks * rows.values.shape[2] * width // 4
    for task, panel in parallel([ceil_div(count, _TASK_ROWS), panels], work):
        first = task * _TASK_ROWS
        stop = count if few else minimum(first + _TASK_ROWS, count)
        for tile in spans(first, stop, 1, unroll=_TILE_ROWS):
            numbers = [tile.start + row for row in range(tile.width)]
            totals = scratch(FLOAT32, tile.width * width)
            totals[Span(0, tile.width * width)] = 0
            for block in loop(blocks):
                sums = _block_sums(rows, weights, numbers, panel, block, bits, dot)
                for v, span in enumerate(vectors):
                    scale = weights.scales[panel, block, span]
                    for r, row_sums in enumerate(sums):
                        here = span.at(r * width + span.start)
                        totals[here] = fma(row_sums[v], scale, totals[here])
            for row in loop(tile.width):
                for span in spans(0, minimum(columns - panel * width, width), lanes):
                    value = totals[span.at(row * width + span.start)]
                    out[tile.start + row, span.at(panel * width + span.start)] = value
