"""A matrix product whose weights stay packed in 2, 4 or 8 bits, with a scale for each block.

A lane holds one column's 32-bit word of weights. Rows that are quantized to int8, block by block,
take one field from each byte of the word in a step. Rows of floats take one field, less its zero
point: so a weight of zero adds exactly nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, UINT32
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
    fma,
    fold_lanes,
    loop,
    maths,
    maximum,
    minimum,
    parallel,
    scratch,
    shared,
    shuffle,
    spans,
    table,
    target,
    when,
    where,
)
from lanewise.jit.module import Arithmetic, current
from lanewise.jit.targets import Target
from lanewise.kernels.product import dots
from lanewise.kernels.sizes import open_sizes
from lanewise.kernels.views import Fused, View

GROUP = 16  # values that fill whole words at every width; a block has a whole number of groups
_TILE_ROWS = 4
_TASK_TILES = 16  # whose rows stay in the cache while the panels pass
_WORDS_AT_ONCE = 4  # of a column, in one turn of the loop over int8 rows
_FETCH_AHEAD = 8192  # bytes: more than memory delivers in the time of one miss
_BLOCKS_AHEAD = 8  # the same, for scales and zero points
_LINE = 64  # bytes


@dataclass(frozen=True)
class Method:
    bits: int
    in_bytes: bool  # whether the rows are quantized to int8
    height: int  # the rows of a register tile
    vectors: int  # and its columns
    levels: tuple[float, ...] = ()  # what each code stands for, if not itself less a zero point

    @classmethod
    def on(cls, target: Target, bits: int, coarse: bool, levels: tuple[float, ...]) -> "Method":
        """With `coarse`, the rows are quantized where that is faster."""
        dot = dots.fastest(target, UINT8, INT8, INT32).fitted(4)
        has_quads = type(dot) is dots.Quads and (bits < 8 or not dot.left_shift)
        # Two products of whole bytes could saturate an int16.
        has_pairs = bits < 8 and target.has("avx2") and target.lanes(FLOAT32) == 8
        vectors = 4 if target.registers >= 32 else 2
        return cls(bits, coarse and (has_quads or has_pairs), _TILE_ROWS, vectors, levels)


class Rows(NamedTuple):
    values: View  # [tiles, blocks, rows of a tile, block size], as the steps want them
    sums: View  # [tiles, blocks, rows of a tile], of int8 values, times minus the middle code
    scales: View  # the same


class Weights(NamedTuple):
    words: View  # [panels, blocks, words in a block, panel width, 4 bytes]
    scales: View  # [panels, blocks, panel width]
    zero_points: View | None  # the same; None stands for the middle code


@open_sizes(lambda *_, **__: {0: [0, 1], 1: [0, 1]})
def prepare_rows(rows: Rows, a: Fused, *, method: Method) -> None:
    count, blocks, size = a.shape
    per_word, per_byte = 32 // method.bits, 8 // method.bits
    order = sorted(range(GROUP), key=lambda k: (k // per_word, k % per_byte))
    for (row,) in parallel([count], 2 * blocks * size):
        tile, line = row // method.height, row % method.height
        for block in loop(blocks):
            if not method.in_bytes:
                for span in spans(0, size, GROUP):
                    rows.values[tile, block, line, span] = a[row, block, span]
                continue
            # As integers, the magnitudes keep their order, and NaN is above them all.
            kept, peak = scratch(FLOAT32, int(size)), Variable(0, INT32, GROUP)  # type: ignore[arg-type]
            for span in spans(0, size, GROUP):
                kept[span] = values = a[row, block, span]
                peak.set(maximum(peak.get(), abs(values).view(INT32)))
            scale = fold_lanes(peak.get(), maximum).view(FLOAT32) / 127
            total = Variable(0, INT32, GROUP)
            for span in spans(0, size, GROUP):
                codes = maths.rint(kept[span] / where(scale == 0, 1, scale)).astype(INT32)
                rows.values[tile, block, line, span] = shuffle(codes, codes, order)
                total += codes
            rows.scales[tile, block, line] = scale
            rows.sums[tile, block, line] = fold_lanes(total.get(), Value.__add__) * -_middle(method)


def _middle(method: Method) -> int:
    return 1 << (method.bits - 1)


def _byte_products(total: Value, codes: Sequence[Value], values: Sequence[Value]) -> Value:
    """`total` plus, for each pair, four products a lane."""
    dot = dots.fastest(target(), UINT8, INT8, INT32).fitted(4)
    pairs = [(code.view(INT8), value.view(INT8)) for code, value in zip(codes, values, strict=True)]
    if type(dot) is dots.Quads:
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
    return shifted - (base + _middle(method)) if zero is None else shifted - base - zero


class _Fetch(NamedTuple):
    """Where a tile prefetches, and how far that moves for each row of words that it reads."""

    start: Pointer
    pace: Int


def _multiply_tile(
    totals: Pointer, rows: Rows, weights: Weights, fetch: _Fetch, height: int, method: Method
) -> None:
    """Into [row, column]. The operands have lost their first axis."""
    blocks, words, width, _ = weights.words.shape
    assert isinstance(width, int) and isinstance(words, int)
    lanes, bits, in_bytes = target().lanes(FLOAT32), method.bits, method.in_bytes
    vectors = [Span(start, lanes) for start in range(0, width, lanes)]
    fetched, at_once = Variable(0), np.gcd(words, _WORDS_AT_ONCE).item() if in_bytes else 1
    for span in spans(0, height * width, lanes):
        totals[span] = 0
    for block in loop(blocks):
        given = weights.zero_points
        for x in filter(None, weights[1:]) if target().caches else ():
            for line in range(0, width, _LINE // x.dtype.itemsize):
                x.at([block + _BLOCKS_AHEAD, line]).prefetch()
        zeros = [given[block, span].astype(FLOAT32) if given else None for span in vectors]
        starts = [rows.sums[block, r] if in_bytes and not given else 0 for r in range(height)]
        sums = [
            [Variable(x, INT32 if in_bytes else FLOAT32, lanes) for _ in vectors] for x in starts
        ]
        for number in (first + n for first in loop(0, words, at_once) for n in range(at_once)):
            for line in range(0, 4 * width, _LINE) if target().caches else ():
                (fetch.start + (fetched + line)).prefetch()
            fetched += fetch.pace
            packed = [weights.words.at([block, number]).view(UINT32)[span] for span in vectors]
            places = [rows.values.at([block, r, number * (32 // bits)]) for r in range(height)]
            if in_bytes:
                fields, kept = range(8 // bits), ((1 << bits) - 1) * 0x01010101
                for v, word in enumerate(packed):
                    codes = [(word >> field * bits) & kept for field in fields]
                    for at, row in zip(places, sums, strict=True):
                        values = [at.view(INT32)[field].broadcast(lanes) for field in fields]
                        row[v].set(_byte_products(row[v], codes, values))
                continue
            for field in range(32 // bits):
                reals = [_real(w, field, z, method) for w, z in zip(packed, zeros, strict=True)]
                for at, row in zip(places, sums, strict=True):
                    for total, real in zip(row, reals, strict=True):
                        total.set(fma(real, at[field], total))
        for v, (span, zero) in enumerate(zip(vectors, zeros, strict=True)):
            scale = weights.scales[block, span]
            for r, row in enumerate(sums):
                value, here = row[v].astype(FLOAT32), span.at(r * width + span.start)
                if in_bytes and zero is not None:
                    value = fma(zero, rows.sums[block, r].astype(FLOAT32) / _middle(method), value)
                factor = scale * rows.scales[block, r] if in_bytes else scale
                totals[here] = fma(value, factor, totals[here])


def _inner(x: View | None, index: Int) -> View | None:
    """One entry along the first axis, of blocks that are counted at run time."""
    return x and View((as_value(x.shape[1]), *x.shape[2:]), x.strides[1:], x.at([index]))


@open_sizes(lambda *_, **__: {0: [0, 1], 1: [0, 1], 2: [0, 1]})
def packed_product(out: Fused, rows: Rows, weights: Weights, *, method: Method) -> None:
    (count, columns), (panels, blocks, words, width, _) = out.shape, weights.words.shape
    assert isinstance(width, int)
    if method.in_bytes:
        current().arithmetic = Arithmetic.INT8.value
    lanes, height = target().lanes(FLOAT32), method.height
    tiles, line, panel_bytes = ceil_div(count, height), 4 * width, blocks * words * 4 * width
    tasks = ceil_div(tiles, _TASK_TILES)
    work = minimum(count, _TASK_TILES * height) * blocks * rows.values.shape[3] * width // 4
    for task, panel in parallel([tasks, panels], work):
        low, high = task * tiles // tasks, (task + 1) * tiles // tasks
        totals = scratch(FLOAT32, height * width)
        these = Weights._make(_inner(x, panel) for x in weights)
        pace = as_value(ceil_div(line, high - low))
        # Several tiles share out the fetching of the next panel.
        ahead = where(high - low == 1, _FETCH_AHEAD, panel_bytes)
        for tile in loop(low, high):
            fetch = _Fetch(
                these.words.pointer + (ahead + (tile - low) * pace * blocks * words), pace
            )
            operands = totals, Rows._make(_inner(x, tile) for x in rows), these, fetch
            present = minimum(count - tile * height, height)
            for static in _heights(count, height):
                with when(present == static):
                    shared(_multiply_tile)(*operands, static, method)
            for row in loop(present):
                for span in spans(0, minimum(columns - panel * width, width), lanes):
                    value = totals[span.at(row * width + span.start)]
                    out[tile * height + row, span.at(panel * width + span.start)] = value


def _heights(count: Int, most: int) -> Sequence[int]:
    if isinstance(count, int):
        return sorted({min(count, most), count % most} - {0})
    return range(1, most + 1)
