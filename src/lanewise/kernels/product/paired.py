"""Paired products (Winograd, 1968), for processors whose adders are idle in a plain product.

(a0 + b1) * (a1 + b0) is a0*b0 + a1*b1, plus a0*a1 of the row and b0*b1 of the column. So two
additions and one multiply-add take two terms, once the sums of those corrections are subtracted.

The additions need operands of like size, so each slice of a row is scaled by a power of two to the
norm of the weights' columns. They also mix all of a slice into each of its sums, so a tile takes
the plain step unless its rows are as even as its panel needs. A row's evenness is its mass, the sum
of its magnitudes, over its norm. The need is such that even a row that lies on a column's weakest
weights has terms of 1e4 times the error. Whole weights promise exact sums, and so count as zeros.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import FLOAT32, INT32, Array
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    either,
    fma,
    fold_lanes,
    loop,
    maths,
    minimum,
    spans,
    table,
    where,
)
from lanewise.jit.module import Arithmetic
from lanewise.kernels.product.dots import Dot
from lanewise.kernels.product.recoded import CORRECTION, EVENNESS, FACTOR, Piece, Slicing
from lanewise.kernels.views import Strided, View

PERIOD = 3  # terms of a step: a pair, and a plain one that keeps all four ports busy
_EXPONENT = 0x7F800000
# Within these limits, scaling a row loses nothing, and no square overflows or vanishes.
_LARGEST_SCALE = _LARGEST_NORM = 2.0**20
# The product of the operands' norms, times this, is 1e4 times the largest error that was seen.
_ERROR_PER_NORMS = 0.005
_MOST_MISMATCH = 6  # how much a column's error may grow because its norm is not the usual one
_WEAK = 1 / 16  # of a column's usual weight. Any value is safe; this one asks least of real rows.


@dataclass(frozen=True)
class Paired(Dot):
    """Its right operand is laid out as for the plain step: one term after the other."""

    depth: int = PERIOD

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic.PAIRED

    def advance(
        self, totals: Sequence[Sequence[Variable]], rows: Sequence[Pointer], at: Sequence[Pointer]
    ) -> None:
        one = Dot(self.left, self.right, self.total, self.lanes)
        right = [(one.load_right(b), one.load_right(b + self.lanes)) for b in at]
        for row, row_totals in zip(rows, totals, strict=True):
            a0, a1 = one.load_left(row), one.load_left(row + 1)
            for total, (b0, b1) in zip(row_totals, right, strict=True):
                total.set(fma(a0 + b1, a1 + b0, total))
        one.advance(totals, [row + 2 for row in rows], [b + 2 * self.lanes for b in at])


def measure(weights: Array) -> tuple[float, Array, Array]:
    """Of a slice [term, column]: the usual norm, and each column's correction and need."""
    count = len(weights)
    with np.errstate(all="ignore"):
        norms = np.sqrt(np.einsum("kn,kn->n", weights, weights))
        usual = float(np.median(norms))
        firsts, seconds = weights[: count - 1 : PERIOD], weights[1::PERIOD]
        corrections = np.einsum("kn,kn->n", firsts, seconds, dtype=np.float64)
        sizes = abs(weights)
        sizes[sizes == np.rint(sizes)] = 0
        sizes *= math.sqrt(count) / norms
        # A row's terms weigh at least _WEAK times its mass, less its norm times this shortfall.
        lacking = np.maximum(_WEAK - sizes, 0, out=sizes)
        shortfall = np.sqrt(np.einsum("kn,kn->n", lacking, lacking))
        mismatch = (norms / usual + usual / norms) / 2
        needs = (shortfall + _ERROR_PER_NORMS * math.sqrt(count) * mismatch) / _WEAK
        fits = mismatch <= _MOST_MISMATCH
    if not 1 / _LARGEST_NORM < usual < _LARGEST_NORM:
        return 1, np.zeros_like(needs), np.full_like(needs, math.inf)
    return usual, np.where(fits, corrections, 0), np.where(fits, needs, math.inf)


class Pairing(NamedTuple):
    norms: View  # [slice]
    corrections: View  # [slice, column]
    needs: View  # [slice, panel]

    def encode(
        self, x: Pointer, count: Int, number: Int, into: Pointer, notes: Pointer, slicing: Slicing
    ) -> None:
        lanes, stride = slicing.tile.dot.lanes, slicing.stride
        width = next(n * lanes for n in (4, 2, 1) if stride % (n * lanes) == 0)
        mass, squares, correction = (Variable(0, FLOAT32, width) for _ in range(3))
        for start in loop(count // width * width, stride, width):
            into[Span(start, width)] = 0
        for span in spans(0, count, width):
            into[Span(span.start, width)] = value = x[span]
            mass += abs(value)
            squares.set(fma(value, value, squares))
        norm = maths.sqrt(fold_lanes(squares.get(), Value.__add__))
        ratio = self.norms[number] * math.sqrt(2) / norm
        fits = (ratio > 1 / _LARGEST_SCALE) & (ratio < _LARGEST_SCALE)
        scale = where(fits, (ratio.view(INT32) & _EXPONENT).view(FLOAT32), 1)
        firsts = table(-np.isin(range(stride), range(0, slicing.length, PERIOD)).astype(np.int32))
        for span in spans(0, stride, width):
            following = (into + 1)[span].view(INT32) & firsts[span]
            into[span] = value = into[span] * scale
            correction.set(fma(value, following.view(FLOAT32), correction))
        notes[FACTOR] = 1 / scale
        notes[CORRECTION] = fold_lanes(correction.get(), Value.__add__) * -scale
        notes[EVENNESS] = where(fits, fold_lanes(mass.get(), Value.__add__) / norm, 0)

    def multiply(self, piece: Piece, heights: Iterator[int]) -> Iterator[list[list[Value]]]:
        tile, weights = piece.slicing.tile, piece.weights
        depth = Strided((weights.steps,), (PERIOD,))
        evenness = reduce(minimum, (piece.note(row, EVENNESS) for row in range(tile.rows)))
        is_even = evenness >= self.needs[piece.number, piece.panel]
        for pairs in either(is_even & weights.many & (piece.row + tile.rows <= weights.rows)):
            if pairs:
                first = piece.panel * tile.width
                columns = [self.corrections[piece.number, span] for span in tile.spans(first)]
                initial = [
                    [piece.note(row, CORRECTION) - column for column in columns]
                    for row in range(tile.rows)
                ]
                rows = piece.pointers(tile.rows)
                yield weights.multiply(piece.row, rows, depth, initial, among_many=True)
            else:
                dot = Dot(FLOAT32, tile.dot.right, FLOAT32, tile.dot.lanes)
                terms = piece.slicing.length
                plain = replace(weights, tile=replace(tile, dot=dot), steps=terms)
                for height in heights:
                    yield plain.multiply(piece.row, piece.pointers(height), Strided((terms,), (1,)))
