"""Softmax and LogSoftmax of 8-bit rows.

An element lies 0 to 255 steps below its row's maximum, so its exponential comes from a table.
"""

from lanewise.dtypes import FLOAT32, INT32, UINT8, DType
from lanewise.jit import Value, clamp, fma, maths, maximum, minimum, where
from lanewise.kernels.fixed_point import arithmetic as fixed_point
from lanewise.kernels.fixed_point.arithmetic import high_multiply, leading_zeros, rounding_shift
from lanewise.kernels.rows.folds import LARGEST, SUM
from lanewise.kernels.rows.traverse import Row
from lanewise.kernels.wide_lookup import Table, look_up

EXPONENT_BITS = 5  # the integer bits of an exponent
_SUM_BITS = 12  # and those of a sum of exponentials
_FAR = -(1 << 30)  # an exponent of -16, where every output is already the lowest


def _distances(x: Row) -> Row:
    x = x.kept()
    peak = x.fold(LARGEST)
    return x.map(lambda v: (peak - v).view(UINT8), dtype=UINT8)


def _entries(table: Table, distances: Row) -> Row:
    return distances.map(lambda d: look_up(table, d), dtype=table.entries.dtype)


def _saturated(value: Value, dtype: DType) -> Value:
    return clamp(value, dtype.lowest, dtype.largest).astype(INT32).astype(dtype)


def table_softmax(x: Row, scale: Row, zero_point: Row, out: Row, *, weights: Table) -> None:
    terms = _entries(weights, _distances(x)).kept()
    gain = 1 / (terms.fold(SUM) * scale.first.astype(FLOAT32))
    gain, zero = minimum(gain, FLOAT32.largest), zero_point.first.astype(FLOAT32)
    steps = terms.map(lambda w: maths.floor(fma(w, gain, 0.5)) + zero)
    out.store(steps.map(lambda v: _saturated(v, out.dtype), dtype=out.dtype))


def table_log_softmax(
    x: Row, slope: Row, scale: Row, zero_point: Row, out: Row, *, weights: Table
) -> None:
    distances = _distances(x)
    output_scale, zero = scale.first.astype(FLOAT32), zero_point.first.astype(FLOAT32)
    top = -maths.log(_entries(weights, distances).fold(SUM)) / output_scale
    gain = -minimum((slope.first / scale.first).astype(FLOAT32), FLOAT32.largest)
    steps = distances.astype(FLOAT32).map(lambda d: maths.rint(fma(d, gain, top)) + zero)
    out.store(steps.map(lambda v: _saturated(v, out.dtype), dtype=out.dtype))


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
    terms = _entries(weights, _distances(x)).kept()
    total = _fixed_total(terms, total_dtype)
    zeros, spare_bits = leading_zeros(total), total_dtype.bits - 32
    fraction = ((total << zeros) >> spare_bits).astype(INT32) & fixed_point.ONE
    shift = _SUM_BITS + spare_bits + 31 - out.dtype.bits - zeros.astype(INT32)
    gain = where(shift > 31, 0, fixed_point.one_over_one_plus_x(fraction))
    shift = minimum(shift, 31)
    steps = terms.map(lambda w: ((high_multiply(w, gain) >> (shift - 1)) + 1) >> 1)
    out.store(steps.map(lambda v: _saturated(v + out.dtype.lowest, out.dtype), dtype=out.dtype))


def fixed_log_softmax(
    x: Row, out: Row, *, weights: Table, exponents: Table, total_dtype: DType
) -> None:
    distances = _distances(x)
    total = _fixed_total(_entries(weights, distances), total_dtype)
    excess = maximum(total_dtype.bits - 31 - leading_zeros(total), 0)
    integer_bits = excess.astype(INT32) + _SUM_BITS
    log_total = fixed_point.log_from_one((total >> excess).astype(INT32), integer_bits)
    # Sixteenths below zero. Nothing here is positive, so halves round away from zero.
    drop = 31 - EXPONENT_BITS - 4
    offset = minimum(log_total, -_FAR - (1 << drop)) + (1 << (drop - 1))
    below = _entries(exponents, distances).map(lambda e: (offset - maximum(e, _FAR)) >> drop)
    out.store(below.map(lambda v: _saturated(out.dtype.largest - v, out.dtype), dtype=out.dtype))
