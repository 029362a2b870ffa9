"""Sigmoid, tanh, roots and quotients of int32 values, as TFLite Micro approximates them."""

from functools import cache

import numpy as np

from lanewise.dtypes import INT32, INT64, UINT32, Array
from lanewise.jit import Int, Value, as_value, clamp, maximum, minimum, table, where
from lanewise.kernels.fixed_point.arithmetic import (
    ONE,
    exp_on_negative_values,
    half_reciprocal,
    high_multiply,
    leading_zeros,
    one_over_one_plus_x,
    rounding_shift,
    saturating_shift,
)


def multiply(x: Value, factor: Int, exponent: Int) -> Value:
    """x * factor * 2^(exponent - 31), rounded twice. The exponent is from -31 to 30."""
    exponent = as_value(exponent, INT32)
    product = high_multiply(saturating_shift(x, maximum(exponent, 0)), factor)
    return rounding_shift(product, maximum(-exponent, 0))


def sigmoid_q4(x: Value) -> Value:
    """From Q4.27 to Q0.31."""
    upper = one_over_one_plus_x(exp_on_negative_values(-abs(x), 4))
    return where(x == 0, 1 << 30, where(x > 0, upper, ONE - upper))


def tanh_q4(x: Value) -> Value:
    """From Q4.27 to Q0.31."""
    small = exp_on_negative_values(-abs(x), 5)  # one more integer bit doubles the argument
    half_sum = ((small.astype(INT64) + (ONE + 1)) >> 1).astype(INT32)
    size = saturating_shift(half_reciprocal(half_sum) - (1 << 29), 2)
    return where(x == 0, 0, where(x > 0, size, -size))


@cache
def _sigmoid_segments() -> Array:
    """65536 sigmoid(n / 24) in the low half of each entry, and the rise to the next above it."""

    def curve(offset: float) -> Array:
        return np.asarray(65536 / (1 + np.exp(-(np.arange(256) + offset) / 24)))

    # Each point is lifted by half of what a straight line from it would miss.
    sag = curve(0.5) - (curve(0) + curve(1)) / 2
    points = np.round(curve(0) + sag / 2).astype(np.int32)
    points[-1] = 65535
    return np.asarray(points | (np.diff(points, append=65535) << 16), np.int32)


def _interpolated(size: Value, bits: int) -> Value:
    segment = table(_sigmoid_segments()).gather(minimum(size >> bits, 255))
    return ((segment & 0xFFFF) << bits) + (size & ((1 << bits) - 1)) * (segment >> 16)


def sigmoid_q15(x: Value) -> Value:
    """To 15 fraction bits, for `x` in units of 1 / 12288."""
    upper = where(abs(x) >= 255 << 9, 0x7FFF << 10, _interpolated(abs(x), 9))
    return where(x >= 0, upper + (1 << 9), (1 << 25) + (1 << 9) - 1 - upper) >> 10


def tanh_q15(x: Value) -> Value:
    """To 15 fraction bits, for `x` in units of 1 / 12288."""
    size = _interpolated(abs(x), 8) - (1 << 23)
    return where(x >= 0, size + 128, 127 - size) >> 8


def interpolate(points: Array, x: Value) -> Value:
    """The line through 513 points that are spread evenly over int16. `x` is clamped to that."""
    x, values = clamp(x, -32768, 32767), points.astype(np.int32)
    segment = table((values[:-1] & 0xFFFF) | (np.diff(values) << 16)).gather((x >> 7) + 256)
    return (segment << 16 >> 16) + (((segment >> 16) * (x & 127) + 64) >> 7)


def inverse_root(x: Value) -> tuple[Value, Value]:
    """1 / sqrt(x) as a factor and an exponent for `multiply`. Below 2, it is 1."""
    pairs = ((leading_zeros(maximum(x, 2)) - 1) >> 1) - 1  # that bring x between 2^27 and 2^29
    scaled = where(pairs < 0, x >> 2, x << 2 * maximum(pairs, 0))
    half, estimate = rounding_shift(scaled >> 1, 1), as_value(1 << 28, INT32)  # in Q3.28
    for _ in range(5):
        cube = saturating_shift(high_multiply(high_multiply(estimate, estimate), estimate), 6)
        step = high_multiply(estimate, 3 << 27) - high_multiply(half, cube)
        estimate = saturating_shift(step, 3)
    factor, exponent = high_multiply(estimate, round(2**30.5)), pairs - 11
    return where(x < 2, ONE, factor << maximum(exponent, 0)), where(x < 2, 0, minimum(exponent, 0))


def quotient(a: Value, b: Value, factor: Value, exponent: Value) -> Value:
    """a / b * factor * 2^(exponent - 31), for a divisor that is not zero."""
    a, b = where(b < 0, -a, a), abs(b)
    zeros, headroom = leading_zeros(b), leading_zeros(a ^ (a >> 31)) - 1
    inverse = one_over_one_plus_x(((b.view(UINT32) << zeros.view(UINT32)) & ONE).view(INT32))
    product = high_multiply(high_multiply(a << headroom, inverse), factor).astype(INT64)
    shift = clamp(31 - zeros + headroom - exponent, 0, 62).astype(INT64)
    return rounding_shift(product, shift)
