"""Products in int16, where the user allows it: one instruction takes two terms a lane.

Each slice of a row or column is scaled to as large a norm as keeps every int32 sum from
overflowing, or as its largest value allows. The weights' own scale along the depth is first moved
to the rows, so that an input does not crowd out others unless it also outweighs them in the sums.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import FLOAT32, INT16, INT32, Array
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    any_lane,
    fma,
    is_nan,
    loop,
    maths,
    maximum,
    minimum,
    shared,
    shuffle,
    spans,
    when,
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

TERMS = 192  # of a slice. The error grows with the root of this.
_NORM = 46_300  # with what rounding adds to it, under the root of 2**31
LEAST_PEAK = 2.0**-110  # its scale is still finite
_ROUNDER = 1.5 * 2.0**23  # adding this leaves the nearest integer in the low bits
_LEAST_PAIRED_NORM = 1.15  # of a row, in peaks
_SQUARABLE = 2.0**50  # peaks within this factor of 1 have squares that float32 can sum


def largest_code(pairs: bool) -> int:
    """The paired step adds a row's code to a column's."""
    return int(INT16.largest) >> pairs


def scale_for(peak: Value, norm: Value, pairs: bool) -> Value:
    """Of a slice whose `norm` is counted in peaks."""
    return minimum(_NORM / norm, largest_code(pairs)) / peak


def codes(scaled: Value, scale: Value) -> Value:
    """In the low half of each lane."""
    return fma(scaled, scale, _ROUNDER).view(INT32)


def quantize(weights: Array, pairs: bool) -> tuple[Array, Array]:
    """The codes of a slice [term, column], and each column's factor.

    Only zero becomes zero, so that an infinity keeps its sign through the product.
    """
    peaks = np.maximum(abs(weights).max(0), LEAST_PEAK)
    units = weights / peaks
    norms = np.sqrt(np.einsum("kn,kn->n", units, units))
    scales = _NORM / np.maximum(norms, _NORM / largest_code(pairs))
    rounded = np.rint(units * scales)
    return np.where(rounded == 0, np.sign(weights), rounded).astype(np.int16), peaks / scales


def cost_of_pairing(weights: Array) -> Array:
    """The square of each column's error in a slice that is paired, over the least of any slice."""
    units = weights / np.maximum(abs(weights).max(0), LEAST_PEAK)
    squares = np.maximum(np.einsum("kn,kn->n", units, units), 1)
    costs: Array = np.maximum((_NORM / largest_code(True)) ** 2 / squares, 1)
    return costs * np.float32(len(weights) / TERMS)


def corrections(weights: Array) -> Array:
    """Each column's, for a slice of codes."""
    steps = np.pad(weights, [(0, len(weights) % 2), (0, 0)]).reshape(-1, 2, weights.shape[1])
    whole = len(steps) - len(steps) % PERIOD
    firsts, seconds = steps[:whole:PERIOD], steps[1:whole:PERIOD]
    return np.asarray(np.einsum("ktn,ktn->n", firsts, seconds, dtype=np.int32))


def encode(source: Source, into: Coded, gains: Pointer | None = None) -> None:
    tile, each = into.form.tile, Span(0, MOST_ROWS)
    rows, lanes = source.rows(tile.rows), tile.dot.lanes

    def read(row: Pointer, span: Span) -> Value:
        return row[span] if gains is None else row[span] * gains[span]

    def measure(units: Sequence[Value] | None) -> tuple[Value, Value]:
        """Each row's peak and norm. As bits, NaN is the largest."""
        peaks, squares = ([Variable(0, t, lanes) for _ in rows] for t in (INT32, FLOAT32))
        for span in spans(0, source.terms, lanes):
            for number, (row, peak, square) in enumerate(zip(rows, peaks, squares, strict=True)):
                value = read(row, span) * units[number] if units else read(row, span)
                peak.set(maximum(peak, abs(value).view(INT32)))
                square.set(fma(value, value, square))
        return by_row(peaks, maximum).view(FLOAT32), maths.sqrt(by_row(squares, Value.__add__))

    largest, own = measure(None)
    peak = maximum(largest, LEAST_PEAK)
    norm = Variable(own / peak)
    is_odd = any_lane(~(largest < _SQUARABLE) | ((largest < 1 / _SQUARABLE) & (largest > 0)))
    with when(is_odd):
        unit = 1 / peak
        norm.set(measure([unit[number] for number in range(tile.rows)])[1])
    scale = scale_for(peak, norm, into.form.pairs)
    if into.form.pairs:  # a row that one term dominates needs every bit, and so the plain step
        is_peaked = (norm > 0) & (norm < _LEAST_PAIRED_NORM)
        scale = where(is_peaked, scale_for(peak, norm, False), scale)
        into.note(Note.EVENNESS)[0] = -any_lane(is_peaked).astype(FLOAT32)
    else:
        into.note(Note.EVENNESS)[0] = 0
    into.note(Note.FACTOR)[each] = where(peak < math.inf, 1 / scale, peak)
    for span in spans(0, source.terms, 2 * lanes):
        for number, row in enumerate(rows):
            source.prefetch(row, span)
            halves = codes(read(row, span), scale[number]).view(INT16)
            into.row(number)[Span(span.start, 2 * lanes)] = halves[::2]
    with when(is_odd):
        for place in loop(tile.rows):
            with when(~(peak[place] < math.inf)):
                _note_infinities(source.start + source.offsets[place], source, into.row(place))
    if into.form.pairs:
        into.note_corrections(source.terms)


def _note_infinities(row: Pointer, source: Source, into: Pointer) -> None:
    """Their signs, for a row whose factor is infinite or NaN."""
    for term in loop(source.terms):
        value = row[term]
        into[term] = (value == math.inf).astype(INT16) - (value == -math.inf).astype(INT16)
    with when(source.terms % 2 == 1):
        into[source.terms] = 0


def encode_panel(floats: Pointer, terms: Int, into: CodedPanel) -> None:
    """From [term, column], with room for a term more. A column that is not finite gives NaN."""
    width = into.form.tile.width
    largest, squares = Variable(0, INT32, width), Variable(0, FLOAT32, width)
    for term in loop(terms):
        value = floats[Span(term * width, width)]
        largest.set(maximum(largest, abs(value).view(INT32)))
        squares.set(fma(value, value, squares))
    store_panel(floats, terms, into, largest.view(FLOAT32), squares.get())


def store_panel(floats: Pointer, terms: Int, into: CodedPanel, peak: Value, squares: Value) -> None:
    """The same, given each column's largest magnitude and the sum of its squares."""
    width = into.form.tile.width
    is_squarable = (peak > 1 / _SQUARABLE) & (peak < _SQUARABLE)
    norm = where(is_squarable, maths.sqrt(squares) / peak, math.sqrt(into.form.length))
    scale = scale_for(maximum(peak, LEAST_PEAK), norm, into.form.pairs)
    into.factors[Span(0, width)] = where((peak < math.inf) & ~is_nan(squares), 1 / scale, math.nan)
    into.need[0] = 0
    floats[Span(terms * width, width)] = 0
    for step in loop(into.form.steps(terms)):
        low, high = (codes(floats[Span((2 * step + n) * width, width)], scale) for n in (0, 1))
        order = [2 * lane + half * 2 * width for lane in range(width) for half in (0, 1)]
        into.store(step, shuffle(low.view(INT16), high.view(INT16), order))
    if into.form.pairs:
        into.note_corrections(terms)


class Quantizing(NamedTuple):
    gains: View  # [slice, term]
    corrections: View  # [slice, column]
    factors: View  # [slice, column]

    @property
    def scales(self) -> None:
        return None

    def encode(self, source: Source, number: Int, into: Coded) -> None:
        shared(encode)(source, into, self.gains.at(number))

    def suits(self, rows: Coded, number: Int, panel: Int) -> Value:
        return rows.note(Note.EVENNESS)[0] >= 0
