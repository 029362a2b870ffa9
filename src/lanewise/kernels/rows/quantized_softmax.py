"""Softmax and LogSoftmax of 8-bit rows.

An element lies 0 to 255 steps below its row's maximum, so its exponential comes from a table.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from lanewise.dtypes import FLOAT32, INT32, UINT8, DType
from lanewise.jit import (
    Value,
    clamp,
    either,
    fma,
    maths,
    maximum,
    minimum,
    scratch,
    spans,
    split,
    target,
    when,
    where,
)
from lanewise.kernels.fixed_point import arithmetic as fixed_point
from lanewise.kernels.fixed_point.arithmetic import high_multiply, leading_zeros, rounding_shift
from lanewise.kernels.rows.folds import LARGEST, SUM
from lanewise.kernels.rows.lanes import Along, Segment
from lanewise.kernels.rows.passes import Passes
from lanewise.kernels.rows.traverse import Row
from lanewise.kernels.wide_lookup import ENTRIES, Table, choose, look_up

EXPONENT_BITS = 5  # the integer bits of an exponent
_SUM_BITS = 12  # and those of a sum of exponentials
_FAR = -(1 << 30)  # an exponent of -16, where every output is already the lowest
_BYTES = 64  # that are looked up at once
_LEAST_TABULATED = 384  # elements, above which a row pays for a table of its own

_Finish: TypeAlias = Callable[[Row], Callable[[Row], Row]]


class _Every(Row):
    """The distances 0 to 255."""


def _entries(table: Table, distances: Row) -> Row:
    if isinstance(distances, _Every):
        share = distances.passes.lanes.share
        return Row(distances.passes, table.entries.dtype, lambda at: share(table.entries[at.span]))
    return distances.map(lambda d: look_up(table, d), dtype=table.entries.dtype)


def _distances(x: Row) -> tuple[Row, Value]:
    """Also the peak that they are measured from."""
    x = x.kept()
    peak = x.fold(LARGEST)
    return x.map(lambda v: (peak - v).view(UINT8), dtype=UINT8), peak


def _can_tabulate(x: Row, out: Row) -> bool:
    """Whether a row's 256 possible results can be worked out once, and then looked up."""
    method = x.passes.method
    is_bytes = out.dtype.bits == 8 and target().has("avx512vbmi")
    return is_bytes and method.rank == 1 and not method.across


def _store_by_table(x: Row, peak: Value, out: Row, result: Callable[[Row], Row]) -> None:
    lanes, source, into = x.passes.lanes, x.operand, out.operand
    assert isinstance(lanes, Along) and source is not None and into is not None
    tables = scratch(UINT8, ENTRIES * lanes.height)
    results = result(_Every(x.passes, UINT8, lambda at: lanes.share(at.span.positions(UINT8))))
    for span in spans(0, ENTRIES, lanes.depth):
        for number, part in enumerate(split(results.read(Segment(span)), lanes.depth)):
            (tables + number * ENTRIES)[span] = part.view(UINT8)
    for number, row in enumerate(lanes.rows):
        method = replace(x.passes.method, height=1, depth=_BYTES)
        alone = Passes(method, Along(lanes.index, [row], _BYTES), x.passes.shape)
        # A stack may repeat its last row, and `out` may be `x`.
        with when(number == 0 or row != lanes.rows[number - 1]):
            for at in alone.segments(1):
                distance = lanes.compact(peak)[number] - alone.lanes.load(source, at)
                found = choose(tables + number * ENTRIES, distance.view(UINT8))
                alone.lanes.store(into, at, found.view(out.dtype))


def _saturated(value: Value, dtype: DType) -> Value:
    return clamp(value, dtype.lowest, dtype.largest).astype(INT32).astype(dtype)


def _normalise(x: Row, out: Row, weights: Table, finish: _Finish, *, rereads: bool) -> None:
    """`finish` gets the row's weights. Its function `rereads` those, or else the distances."""
    distances, peak = _distances(x)
    is_long = _can_tabulate(x, out) and not 0 < x.passes.method.longest <= _LEAST_TABULATED
    terms = _entries(weights, distances)
    terms = terms.kept() if rereads and not is_long else terms
    steps = finish(terms)

    def result(given: Row) -> Row:
        if rereads:
            given = terms if given is distances else _entries(weights, given)
        return steps(given).map(lambda v: _saturated(v, out.dtype), dtype=out.dtype)

    for by_table in either(is_long and x.length > _LEAST_TABULATED):
        if by_table:
            _store_by_table(x, peak, out, result)
        else:
            out.store(result(distances))


def table_softmax(x: Row, scale: Row, zero_point: Row, out: Row, *, weights: Table) -> None:
    def finish(terms: Row) -> Callable[[Row], Row]:
        gain = 1 / (terms.fold(SUM) * scale.first.astype(FLOAT32))
        gain, zero = minimum(gain, FLOAT32.largest), zero_point.first.astype(FLOAT32)
        return lambda row: row.map(lambda w: maths.floor(fma(w, gain, 0.5)) + zero)

    _normalise(x, out, weights, finish, rereads=True)


def table_log_softmax(
    x: Row, slope: Row, scale: Row, zero_point: Row, out: Row, *, weights: Table
) -> None:
    def finish(terms: Row) -> Callable[[Row], Row]:
        output_scale, zero = scale.first.astype(FLOAT32), zero_point.first.astype(FLOAT32)
        top = -x.once(maths.log, terms.fold(SUM)) / output_scale
        gain = -minimum((slope.first / scale.first).astype(FLOAT32), FLOAT32.largest)
        return lambda row: row.astype(FLOAT32).map(lambda d: maths.rint(fma(d, gain, top)) + zero)

    _normalise(x, out, weights, finish, rereads=False)


def fixed_exponent(distance: Value, multiplier: Value, shift: Value, *, far: int = _FAR) -> Value:
    """-distance * multiplier * 2^shift in Q5.26, or `far` from where TFLite Micro gives up."""
    distance, multiplier, shift = (v.astype(INT32) for v in (distance, multiplier, shift))
    left, right = maximum(shift, 0), maximum(-shift, 0)
    radius = (((1 << EXPONENT_BITS) - 1) << (31 - EXPONENT_BITS)) >> left
    exponent = rounding_shift(high_multiply(-distance << left, multiplier), right)
    return where(distance <= radius, exponent, far)


def fixed_weight(distance: Value, multiplier: Value, shift: Value) -> Value:
    exponent = fixed_exponent(distance, multiplier, shift, far=1)
    return where(exponent > 0, 0, fixed_point.exp_on_negative_values(exponent, EXPONENT_BITS))


def _fixed_total(weights: Row, dtype: DType) -> Value:
    """The sum in Q12.19, with more integer bits if `dtype` is wider."""
    return weights.map(lambda w: ((w >> (_SUM_BITS - 1)) + 1) >> 1).astype(dtype).fold(SUM)


def fixed_softmax(x: Row, out: Row, *, weights: Table, total_dtype: DType) -> None:
    def finish(terms: Row) -> Callable[[Row], Row]:
        total = _fixed_total(terms, total_dtype)
        zeros, spare_bits = leading_zeros(total), total_dtype.bits - 32
        fraction = ((total << zeros) >> spare_bits).astype(INT32) & fixed_point.ONE
        shift = _SUM_BITS + spare_bits + 31 - out.dtype.bits - zeros.astype(INT32)
        gain = where(shift > 31, 0, x.once(fixed_point.one_over_one_plus_x, fraction))
        shift, zero = minimum(shift, 31), out.dtype.lowest
        return lambda row: row.map(
            lambda w: (((high_multiply(w, gain) >> (shift - 1)) + 1) >> 1) + zero
        )

    _normalise(x, out, weights, finish, rereads=True)


def fixed_log_softmax(
    x: Row, out: Row, *, weights: Table, exponents: Table, total_dtype: DType
) -> None:
    def logarithm(total: Value) -> Value:
        excess = maximum(total_dtype.bits - 31 - leading_zeros(total), 0)
        integer_bits = excess.astype(INT32) + _SUM_BITS
        return fixed_point.log_from_one((total >> excess).astype(INT32), integer_bits)

    def finish(terms: Row) -> Callable[[Row], Row]:
        log_total = x.once(logarithm, _fixed_total(terms, total_dtype))
        # Sixteenths below zero. Nothing here is positive, so halves round away from zero.
        drop = 31 - EXPONENT_BITS - 4
        offset = minimum(log_total, -_FAR - (1 << drop)) + (1 << (drop - 1))
        return lambda row: _entries(exponents, row).map(
            lambda e: out.dtype.largest - ((offset - maximum(e, _FAR)) >> drop)
        )

    _normalise(x, out, weights, finish, rereads=False)
