"""Float32 operands for the paired step.

The additions need operands of like size, so each slice of a row is scaled by a power of two to the
norm of the columns, and so are those if they differ. They also mix all of a slice into each of its
sums, so a tile takes the plain step unless its rows are as even as its panel needs. A row's
evenness is its mass, the sum of its magnitudes, over its norm. The need is such that even a row
that lies on a column's weakest weights has terms of 1e4 times the error. Whole weights promise
exact sums, and so count as zeros.
"""

import math
from typing import NamedTuple, TypeVar

import numpy as np

from lanewise.dtypes import FLOAT32, INT32, Array
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    fma,
    fold_lanes,
    loop,
    maths,
    maximum,
    minimum,
    shared,
    spans,
    where,
)
from lanewise.kernels.product.coded import (
    MOST_ROWS,
    PERIOD,
    Coded,
    CodedPanel,
    Note,
    Source,
    by_row,
)
from lanewise.kernels.views import View

_EXPONENT = 0x7F800000
# Within these limits, scaling a row loses nothing, and no square overflows or vanishes.
_LARGEST_SCALE = _LARGEST_NORM = 2.0**20
# The product of the operands' norms, times this, is 1e4 times the largest error that was seen.
_ERROR_PER_NORMS = 0.005
_MOST_MISMATCH = 6  # how much a column's error may grow because its norm is not the usual one
WEAK = 1 / 16  # of a column's usual weight. Any value is safe; this one asks least of real rows.
_SCANNED_AT_ONCE = 256  # columns, which stay in the cache
_LEVEL = 2.0**-5  # with columns of this norm, no finite row can overflow
_LEVELLED_MISMATCH = 1.07  # of norms within a factor of the root of 2
_LEAST_LEVELLING, _MOST_LEVELLING = 2.0**-13, 2.0**64

Sizes = TypeVar("Sizes", Array, Value)


def need(shortfall: Sizes, terms: int, mismatch: Sizes | float) -> Sizes:
    """The evenness that a column needs of a row. Its weights are counted in their usual size.

    A row's terms weigh at least `WEAK` times its mass, less its norm times the `shortfall`: the
    norm of what the weights lack of `WEAK`.
    """
    return (shortfall + _ERROR_PER_NORMS * math.sqrt(terms) * mismatch) / WEAK


def _levelling(weights: Array, norms: Array) -> Array:
    """Each column's power of two towards `_LEVEL`, or 1 where that would lose bits."""
    scales = np.exp2(np.rint(np.log2(_LEVEL / norms))).astype(np.float32)
    is_exact = (weights * scales / scales == weights).all(0)
    return np.where(is_exact & (scales > _LEAST_LEVELLING) & (scales < _MOST_LEVELLING), scales, 1)


class Measures(NamedTuple):
    """Of a slice of weights, and then of each of its columns."""

    norm: float
    corrections: Array
    needs: Array
    scales: Array
    factors: Array


def _scan(weights: Array, levels: bool) -> tuple[Array, Array, Array, Array]:
    """Each column's norm, scale, correction and shortfall."""
    count, sizes = len(weights), abs(weights)
    # Levelling also takes columns whose squares float32 cannot hold.
    norms = np.sqrt(np.einsum("kn,kn->n", sizes, sizes, dtype=np.float64 if levels else None))
    scales = _levelling(weights, norms) if levels else np.ones(len(norms), np.float32)
    firsts, seconds = (weights[n : count - count % PERIOD : PERIOD] for n in (0, 1))
    corrections = (firsts * scales * (seconds * scales) if levels else firsts * seconds).sum(
        0, float
    )
    if not sizes.max() < 1:
        sizes[sizes == np.rint(sizes)] = 0
    sizes *= (math.sqrt(count) / norms).astype(np.float32)
    lacking = np.minimum(np.subtract(sizes, WEAK, out=sizes), 0, out=sizes)
    return norms, scales, corrections, np.sqrt(np.einsum("kn,kn->n", lacking, lacking))


def measure(weights: Array, levels: bool) -> Measures:
    """`weights` is [term, column]. With `levels`, its columns will be scaled to like norms."""
    count, starts = len(weights), range(0, weights.shape[1], _SCANNED_AT_ONCE)
    with np.errstate(all="ignore"):
        scans = (_scan(weights[:, start : start + _SCANNED_AT_ONCE], levels) for start in starts)
        norms, scales, corrections, shortfall = map(np.concatenate, zip(*scans, strict=True))
        usual = _LEVEL if levels else float(np.median(norms))
        mismatch = (norms * scales / usual + usual / (norms * scales)) / 2
        is_usual = 1 / _LARGEST_NORM < usual < _LARGEST_NORM
        fits = (mismatch <= _MOST_MISMATCH) & is_usual
        needs = np.where(fits, need(shortfall, count, mismatch), math.inf)
    is_dead = (norms == 0) & levels  # a factor of 0 takes away what is mixed into its sums
    needs, factors = np.where(is_dead, 0, needs), np.where(is_dead, 0, 1 / scales)
    return Measures(
        usual if is_usual else 1, np.where(fits, corrections, 0), needs, scales, factors
    )


def _scale(norm: Value, wanted: Value | float) -> tuple[Value, Value]:
    """The power of two that takes a norm near the `wanted` one, and whether there is a safe one."""
    ratio = wanted * math.sqrt(2) / norm
    fits = (ratio > 1 / _LARGEST_SCALE) & (ratio < _LARGEST_SCALE)
    return where(fits, (ratio.view(INT32) & _EXPONENT).view(FLOAT32), 1), fits


def encode(source: Source, into: Coded, norm: Value | float = _LEVEL) -> None:
    """Scale each row to about that `norm`."""
    tile = into.form.tile
    rows, lanes = source.rows(tile.rows), tile.dot.lanes
    masses, squares = ([Variable(0, FLOAT32, lanes) for _ in rows] for _ in range(2))
    for span in spans(0, source.terms, lanes):
        for row, total, square in zip(rows, masses, squares, strict=True):
            value = row[span]
            total += abs(value)
            square.set(fma(value, value, square))
    mass, own = by_row(masses, Value.__add__), maths.sqrt(by_row(squares, Value.__add__))
    (scale, fits), each = _scale(own, norm), Span(0, MOST_ROWS)
    # A row of zeros holds back no other: its factor takes away what is mixed into its sums.
    into.note(Note.FACTOR)[each] = where(mass == 0, 0, 1 / scale)
    evenness = where(fits, mass / own, where(mass == 0, FLOAT32.largest, constant(0, FLOAT32)))
    into.note(Note.EVENNESS)[0] = fold_lanes(evenness, minimum)
    for span in spans(0, source.terms, lanes):
        for number, row in enumerate(rows):
            source.prefetch(row, span)
            into.row(number)[Span(span.start, lanes)] = row[span] * scale[number]
    into.note_corrections(source.terms)


def encode_panel(floats: Pointer, terms: Int, into: CodedPanel) -> None:
    """From [term, column], for rows that `encode` has given its usual norm."""
    width = into.form.tile.width
    mass, squares, lacks = (Variable(0, FLOAT32, width) for _ in range(3))
    for term in loop(terms):
        value = floats[Span(term * width, width)]
        mass += abs(value)
        squares.set(fma(value, value, squares))
    own = maths.sqrt(squares.get())
    scale, fits = _scale(own, _LEVEL)
    unit = math.sqrt(into.form.length) / own
    for term in loop(terms):
        value = floats[Span(term * width, width)]
        into.store(term, value * scale)
        lack = maximum(WEAK - where(value == maths.rint(value), 0, abs(value) * unit), 0)
        lacks.set(fma(lack, lack, lacks))
    needs = need(maths.sqrt(lacks.get()), into.form.length, _LEVELLED_MISMATCH)
    needs = where(mass == 0, 0, where(fits, needs, math.inf))
    into.need[0] = fold_lanes(needs, maximum)
    into.factors[Span(0, width)] = where(mass == 0, 0, 1 / scale)
    into.note_corrections(terms)


class Pairing(NamedTuple):
    norms: View  # [slice]
    corrections: View  # [slice, column]
    needs: View  # [slice, panel]
    scales: View | None  # [slice, column], for the weights
    factors: View | None  # and for their sums

    def encode(self, source: Source, number: Int, into: Coded) -> None:
        shared(encode)(source, into, self.norms[number])

    def suits(self, rows: Coded, number: Int, panel: Int) -> Value:
        return rows.note(Note.EVENNESS)[0] >= self.needs[number, panel]
