"""A matrix product whose weights stay packed in 2, 4 or 8 bits, with a scale for each block.

A lane holds one column's 32-bit word of weights. Rows of int8 digits (`packed_rows`) take one field
from each byte of the word in a step. Rows of floats take one field, less its zero point: so a
weight of zero adds exactly nothing.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import FLOAT32, INT8, INT16, INT32, UINT32
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    call,
    ceil_div,
    constant,
    either,
    fma,
    loop,
    maximum,
    minimum,
    parallel,
    scratch,
    shared,
    spans,
    table,
    target,
    when,
    where,
)
from lanewise.jit.module import Arithmetic, current
from lanewise.jit.tuning import Caches
from lanewise.kernels.product import dots
from lanewise.kernels.product.packed_rows import (
    FINE,
    LARGEST_SCALE,
    LEAST_SCALE,
    SHARE,
    TILE_ROWS,
    Method,
    Rows,
    byte_step,
)
from lanewise.kernels.sizes import open_sizes
from lanewise.kernels.views import Fused, View

_TASK_ROWS = 64  # that stay in the cache while the panels pass
_WORDS_AT_ONCE = 4  # of a column, in one turn of the loop over int8 rows
_FETCH_AHEAD = 8192  # bytes: well over what memory delivers in the time of one miss
_BLOCKS_AHEAD = 8  # the same, for scales and zero points


class Weights(NamedTuple):
    words: View  # [panels, blocks, words in a block, panel width, 4 bytes]
    scales: View  # [panels, blocks, panel width]
    zero_points: View | None  # the same; None stands for the middle code


def _byte_products(total: Value, codes: Sequence[Value], values: Sequence[Value]) -> Value:
    """`total` plus, for each pair, four products a lane."""
    pairs = [(code.view(INT8), value.view(INT8)) for code, value in zip(codes, values, strict=True)]
    if dot := byte_step(target()):
        for code, value in pairs:
            total = dot.step(total, code, value)
        return total
    first, *rest = (call("llvm.x86.avx2.pmadd.ub.sw", INT16, 16, *pair) for pair in pairs)
    return dots.add_pairs(total, sum(rest, first), constant(1, INT16, 16))


def _real(word: Value, field: int, zero: Value | None, method: Method) -> Value:
    """One field of each word as a float."""
    bits, mask = method.bits, (1 << method.bits) - 1
    if method.levels:
        levels, codes = np.array(method.levels, np.float32), (word >> field * bits).view(INT32)
        if word.lanes == levels.size and target().has("avx512f"):
            return call(
                "llvm.x86.avx512.permvar.sf.512", FLOAT32, 16, table(levels)[Span(0, 16)], codes
            )
        return table(levels).gather(codes & mask)
    # A field is masked where it lies, in the lower or the upper half of the word.
    half, place = divmod(field * bits, 16)
    masked = (word >> 16 * half) & (mask << place)
    # In the mantissa of this power of two it is worth 1, and the multipliers are left alone.
    base = 2.0 ** (23 - place)
    shifted = (masked | constant(base, FLOAT32).view(UINT32)).view(FLOAT32)
    return shifted - (base + method.middle) if zero is None else shifted - base - zero


class _Fetch(NamedTuple):
    """Where a tile prefetches, and how far that moves for each row of words that it reads."""

    start: Pointer
    pace: Int


def _words(
    weights: Weights, block: Int, fetch: _Fetch, at_once: int
) -> Iterator[tuple[Int, list[Value]]]:
    """The number of each word of a block, and its vectors."""
    _, words, width, _ = weights.words.shape
    assert isinstance(width, int) and isinstance(words, int)
    lanes, fetches = target().lanes(FLOAT32), target().caches is not None
    for x in filter(None, weights[1:]) if fetches else ():
        for line in range(0, width, Caches.line // x.dtype.itemsize):
            x.at([block + _BLOCKS_AHEAD, line]).prefetch()
    at_once = math.gcd(words, at_once)
    for number in (first + n for first in loop(0, words, at_once) for n in range(at_once)):
        for line in range(0, 4 * width, Caches.line) if fetches else ():
            (fetch.start + ((block * words + number) * fetch.pace + line)).prefetch()
        packed = weights.words.at([block, number]).view(UINT32)
        yield number, [packed[Span(start, lanes)] for start in range(0, width, lanes)]


def _sums_of_floats(
    rows: Rows,
    block: Int,
    words: Iterator[tuple[Int, list[Value]]],
    zeros: Sequence[Value | None],
    height: int,
    method: Method,
) -> Iterator[tuple[list[Value], Value | None]]:
    assert rows.floats
    lanes, per_word = target().lanes(FLOAT32), 32 // method.bits
    sums = [[Variable(0, FLOAT32, lanes) for _ in zeros] for _ in range(height)]
    zeros = [None if zero is None else zero.astype(FLOAT32) for zero in zeros]
    for number, packed in words:
        for field in range(per_word):
            reals = [_real(w, field, z, method) for w, z in zip(packed, zeros, strict=True)]
            for r, row in enumerate(sums):
                value = rows.floats[block, r, number * per_word + field]
                for total, real in zip(row, reals, strict=True):
                    total.set(fma(real, value, total))
    for row in sums:
        yield [total.get() for total in row], None


def _sums_of_digits(
    rows: Rows,
    block: Int,
    words: Iterator[tuple[Int, list[Value]]],
    zeros: Sequence[Value | None],
    height: int,
    method: Method,
) -> Iterator[tuple[list[Value], Value | None]]:
    """For each row, its exact sums over the block, and what one of them is worth."""
    assert rows.digits and rows.sums and rows.steps
    lanes, bits = target().lanes(FLOAT32), method.bits
    fields, kept = range(8 // bits), ((1 << bits) - 1) * 0x01010101
    sums = {
        (r, digit): [
            Variable(
                rows.sums[block, r, digit] * (1 if z is None else z.astype(INT32)), lanes=lanes
            )
            for z in zeros
        ]
        for r in range(height)
        for digit in range(method.digits)
    }
    for number, packed in words:
        for v, word in enumerate(packed):
            codes = [(word >> field * bits) & kept for field in fields]
            for line, totals in sums.items():
                at = rows.digits.at([block, *line, number * (32 // bits)]).view(INT32)
                totals[v].set(
                    _byte_products(totals[v], codes, [at[n].broadcast(lanes) for n in fields])
                )
    for r in range(height):
        digits = zip(*(sums[r, digit] for digit in range(method.digits)), strict=True)
        yield [_from_digits(*each) for each in digits], rows.steps[block, r]


def _from_digits(low: Value, *higher: Value) -> Value:
    if not higher:
        return low.astype(FLOAT32)
    middle, high = higher
    return fma(high.astype(FLOAT32), 2.0**16, (low + (middle << 8)).astype(FLOAT32))


def _multiply_tile(
    totals: Pointer, rows: Rows, weights: Weights, fetch: _Fetch, height: int, method: Method
) -> None:
    """Into [row, column]. The operands have lost their first axis."""
    (blocks, width), lanes, given = (
        weights.scales.shape,
        target().lanes(FLOAT32),
        weights.zero_points,
    )
    assert isinstance(width, int)
    vectors = [Span(start, lanes) for start in range(0, width, lanes)]
    for span in spans(0, height * width, lanes):
        totals[span] = 0
    for block in loop(blocks):
        zeros = [given[block, span] if given else None for span in vectors]
        words = _words(weights, block, fetch, _WORDS_AT_ONCE if method.digits else 1)
        sums_of = _sums_of_digits if method.digits else _sums_of_floats
        for r, (sums, step) in enumerate(sums_of(rows, block, words, zeros, height, method)):
            for span, total in zip(vectors, sums, strict=True):
                scale, here = weights.scales[block, span], span.at(r * width + span.start)
                totals[here] = fma(total, scale if step is None else scale * step, totals[here])


def _inner(x: View | None, index: Int) -> View | None:
    """One entry along the first axis, of blocks that are counted at run time."""
    return x and View((as_value(x.shape[1]), *x.shape[2:]), x.strides[1:], x.at([index]))


def _multiply(
    totals: Pointer,
    rows: Rows,
    weights: Weights,
    fetch: _Fetch,
    present: Int,
    heights: Sequence[int],
    method: Method,
) -> None:
    """A tile of `present` rows. Three digits of one row fill the registers, so those take turns."""
    (blocks, words, width, _), are_even = weights.words.shape, Variable(True)
    if rows.are_even:
        for row in loop(present):
            are_even.set(are_even & rows.are_even[0, row])
    for in_turns in either(are_even.get() if rows.are_even else False):
        for row in loop(present) if in_turns else ():
            one = Rows._make(x and replace(x, pointer=x.at([0, row])) for x in rows)
            share = _Fetch(fetch.start + row * fetch.pace * blocks * words, fetch.pace)
            shared(_multiply_tile)(totals + row * width, one, weights, share, 1, method)
        how = replace(method, digits=0) if method.digits == FINE else method
        for height in () if in_turns else heights:
            with when(present == height):
                whole = _Fetch(fetch.start, fetch.pace * height)
                shared(_multiply_tile)(totals, rows, weights, whole, height, how)


@open_sizes(lambda *_, **__: {0: [0, 1], 1: [0, 1], 2: [0, 1]})
def packed_product(out: Fused, rows: Rows, weights: Weights, *, method: Method) -> None:
    (count, columns), (panels, blocks, words, width, _) = out.shape, weights.words.shape
    assert isinstance(width, int)
    if method.digits:
        current().arithmetic = Arithmetic.INT8.value
    heights: Sequence[int] = range(1, TILE_ROWS + 1)
    if isinstance(count, int):
        heights = sorted({min(count, TILE_ROWS), count % TILE_ROWS} - {0})
    tiles, tasks = ceil_div(count, TILE_ROWS), ceil_div(count, _TASK_ROWS)
    panel_bytes = blocks * words * 4 * width
    work = minimum(count, _TASK_ROWS) * panel_bytes * 2 // method.bits
    for task, panel in parallel([tasks, panels], work):
        low, high = (n * tiles // tasks * TILE_ROWS for n in (task, task + 1))
        high, totals = minimum(high, count), scratch(FLOAT32, TILE_ROWS * width)
        these = Weights._make(_inner(x, panel) for x in weights)
        # One pass over the panel fetches a little ahead; several share out the next panel.
        is_one_pass = high - low <= (1 if method.digits == FINE else TILE_ROWS)
        ahead = these.words.pointer + where(is_one_pass, _FETCH_AHEAD, panel_bytes)
        pace = as_value(ceil_div(4 * width, high - low))
        for first in loop(low, high, TILE_ROWS):
            fetch = _Fetch(ahead + (first - low) * pace * blocks * words, pace)
            tile, present = (
                (_inner(x, first // TILE_ROWS) for x in rows),
                minimum(high - first, TILE_ROWS),
            )
            _multiply(totals, Rows._make(tile), these, fetch, present, heights, method)
            for row in loop(present):
                for span in spans(
                    0, minimum(columns - panel * width, width), target().lanes(FLOAT32)
                ):
                    value = totals[span.at(row * width + span.start)]
                    out[first + row, span.at(panel * width + span.start)] = value


@open_sizes(lambda *_, **__: {0: [0], 1: [0, 1]})
def measure_unevenness(out: Fused, weights: Weights, *, bits: int) -> None:
    """Of each column, as [panel, column]; `packed_rows` says what it is.

    With its magnitudes cut off at any level, the smallest `SHARE` of a column have at least the
    mass of all, less the most that the others can have.
    """
    (panels, blocks, words, width, _), method = weights.words.shape, Method(bits, 0)
    for (panel,) in parallel([panels], blocks * words * width * 32 // bits):
        for span in spans(0, width, target().lanes(FLOAT32)):
            scales, largest, cut = (Variable(0, FLOAT32, span.width) for _ in range(3))
            for block in loop(blocks):
                scale = abs(weights.scales[panel, block, span])
                is_usual = (scale == 0) | (scale >= LEAST_SCALE) & (scale <= LARGEST_SCALE)
                scales += where(is_usual, scale, math.nan)
            count = as_value(blocks).astype(FLOAT32)
            level = scales * (method.middle / 3) / count  # about the usual magnitude
            for block in loop(blocks):
                scale, given = abs(weights.scales[panel, block, span]), weights.zero_points
                zero = given[panel, block, span].astype(FLOAT32) if given else None
                mass = Variable(0, FLOAT32, span.width)
                for number in loop(words):
                    word = weights.words.at([panel, block, number]).view(UINT32)[span]
                    for field in range(32 // bits):
                        mass += (size := abs(_real(word, field, zero, method)) * scale)
                        cut += minimum(size, level)
                largest.set(maximum(largest, mass))
            least = cut - level * count * as_value(words * 32 // bits).astype(FLOAT32) * (1 - SHARE)
            out[panel, span] = where(scales == 0, 0, where(least > 0, largest / least, math.inf))
