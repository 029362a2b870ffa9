"""Products in int16, where the user allows it: one instruction takes two terms a lane.

Each slice of a row or column is scaled to as large a norm as keeps every int32 sum from
overflowing, or as its largest value allows. The weights' own scale along the depth is first moved
to the rows, so that an input does not crowd out others unless it also outweighs them in the sums.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import FLOAT32, INT16, INT32, Array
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
    maximum,
    minimum,
    spans,
)
from lanewise.kernels.product.recoded import FACTOR, Piece, Slicing
from lanewise.kernels.views import Strided, View

TERMS = 192  # of a slice. The error grows with the root of this.
_NORM = 46_300  # with what rounding adds to it, under the root of 2**31
LEAST_PEAK = 2.0**-100  # its scale is still finite
_ROUNDER = 1.5 * 2.0**23  # adding this leaves the nearest integer in the low bits


def quantize(weights: Array) -> tuple[Array, Array]:
    """The codes of a slice [term, column], and each column's factor.

    Only zero becomes zero, so that an infinity keeps its sign through the product.
    """
    peaks = np.maximum(abs(weights).max(0), LEAST_PEAK)
    units = weights / peaks
    norms = np.sqrt(np.einsum("kn,kn->n", units, units))
    scales = _NORM / np.maximum(norms, _NORM / INT16.largest)
    codes = np.rint(units * scales)
    return np.where(codes == 0, np.sign(weights), codes), peaks / scales


class Quantizing(NamedTuple):
    gains: View  # [slice, term]
    factors: View  # [slice, column]

    def encode(
        self, x: Pointer, count: Int, number: Int, into: Pointer, notes: Pointer, slicing: Slicing
    ) -> None:
        lanes, stride = slicing.tile.dot.lanes, slicing.stride
        width = next(n * lanes for n in (4, 2) if stride % (n * lanes) == 0)

        def terms() -> Iterator[tuple[Span, Value]]:
            for span in spans(0, count, width):
                yield Span(span.start, width), x[span] * self.gains[number, span]

        for start in loop(count // width * width, stride, width):
            into[Span(start, width)] = 0
        largest = Variable(0, INT32, width)  # as bits, among which NaN is the largest
        for _, value in terms():
            largest.set(maximum(largest, abs(value).view(INT32)))
        peak = maximum(fold_lanes(largest.get(), maximum).view(FLOAT32), LEAST_PEAK)
        for is_finite in either(peak < math.inf):
            if is_finite:
                squares, unit = Variable(0, FLOAT32, width), 1 / peak
                for _, value in terms():
                    squares.set(fma(value * unit, value * unit, squares))
                norm = maths.sqrt(fold_lanes(squares.get(), Value.__add__))
                scale = minimum(_NORM / norm, INT16.largest) * unit
                for span, value in terms():
                    into[span] = fma(value, scale, _ROUNDER).view(INT32)
                notes[FACTOR] = 1 / scale
            else:  # the infinities' signs, with a factor of infinity or NaN
                for span, value in terms():
                    signs = (value == math.inf).astype(INT32) - (value == -math.inf).astype(INT32)
                    into[span] = signs
                notes[FACTOR] = peak

    def multiply(self, piece: Piece, heights: Iterator[int]) -> Iterator[list[list[Value]]]:
        tile, weights = piece.slicing.tile, piece.weights
        depth = Strided((weights.steps,), (tile.dot.depth,))
        for height in heights:
            totals = weights.multiply(piece.row, piece.pointers(height), depth)
            factors = [self.factors[piece.number, s] for s in tile.spans(piece.panel * tile.width)]
            yield [
                [total.astype(FLOAT32) * f for total, f in zip(vectors, factors, strict=True)]
                for vectors in totals
            ]
