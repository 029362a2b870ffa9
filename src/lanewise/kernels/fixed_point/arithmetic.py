"""The fixed-point arithmetic of TFLite Micro, bit for bit, on int32 kernel values.

Qm.n is an int32 with m integer bits and n = 31 - m fraction bits. Multiplying adds the m's.
"""

import math

from lanewise.dtypes import INT32, INT64
from lanewise.jit import Int, Value, as_value, call, clamp, maximum, minimum, shuffle, target, where
from lanewise.jit.values import unify

ONE = (1 << 31) - 1  # as near as Q0.31 gets


def _fixed(number: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(number, 31 - integer_bits))


def high_multiply(a: Value, b: Int) -> Value:
    """a * b / 2^31, with halves rounded up. They must not both be the lowest int32."""
    a, b = unify(a, as_value(b, INT32))
    if a.lanes >= 4 and target().has("sse4.1"):  # x86 multiplies every other lane where it lies
        pairs = a.view(INT64), b.view(INT64)
        even = (pairs[0] << 32 >> 32) * (pairs[1] << 32 >> 32) + (1 << 30)
        odd = (pairs[0] >> 32) * (pairs[1] >> 32) + (1 << 30)
        order = [lane + lane % 2 * a.lanes for lane in range(a.lanes)]
        return shuffle((even >> 31).view(INT32), (odd << 1).view(INT32), order)
    wide = a.astype(INT64) * b.astype(INT64)
    return ((wide + (1 << 30)) >> 31).astype(INT32)


def rounding_shift(x: Value, bits: Int) -> Value:
    """x / 2^bits for 0 to 31 bits, with halves rounded away from zero."""
    mask = (as_value(1, x.dtype) << bits) - 1
    rounds_up = (x & mask) > (mask >> 1) + (x < 0).astype(x.dtype)
    return (x >> bits) + rounds_up.astype(x.dtype)


def saturating_shift(x: Value, bits: Int) -> Value:
    """x * 2^bits, limited to int32."""
    limit = as_value(ONE, INT32) >> bits
    return where(x > limit, ONE, where(x < -limit, -ONE - 1, x << bits))


def leading_zeros(x: Value) -> Value:
    return call("llvm.ctlz", x.dtype, x.lanes, x, as_value(False))


def _half_sum(a: Value, b: int) -> Value:
    """(a + b) / 2 for a sum that is not negative, with halves rounded up."""
    return ((a.astype(INT64) + (b + 1)) >> 1).astype(INT32)


def exp_on_negative_values(x: Value, integer_bits: int) -> Value:
    """e^x in Q0.31, for x <= 0 with at most 5 integer bits."""
    quarter = _fixed(0.25, integer_bits)
    near = (x & (quarter - 1)) - quarter  # from -1/4 to 0, and a whole number of quarters above x
    t = (near << integer_bits) + _fixed(1 / 8)  # Taylor's series around -1/8
    square = high_multiply(t, t)
    higher = rounding_shift(high_multiply(square, square), 2) + high_multiply(square, t)
    series = t + rounding_shift(high_multiply(higher, _fixed(1 / 3)) + square, 1)
    result = high_multiply(series, _fixed(math.exp(-1 / 8))) + _fixed(math.exp(-1 / 8))
    for power in range(-2, integer_bits):
        has_bit = ((near - x) & _fixed(2**power, integer_bits)) != 0
        result = where(has_bit, high_multiply(result, _fixed(math.exp(-(2**power)))), result)
    return where(x == 0, ONE, result)


def half_reciprocal(half: Value) -> Value:
    """1 / `half` in Q2.29, for a Q0.31 value from 1/2 to 1, by three steps of Newton's method."""
    estimate = high_multiply(half, _fixed(-32 / 17, 2)) + _fixed(48 / 17, 2)
    for _ in range(3):
        error = _fixed(1, 2) - high_multiply(half, estimate)
        estimate = estimate + saturating_shift(high_multiply(estimate, error), 2)
    return estimate


def one_over_one_plus_x(x: Value) -> Value:
    """In Q0.31, for x from 0 to 1."""
    return saturating_shift(half_reciprocal(_half_sum(x, ONE)), 1)


def log_from_one(x: Value, integer_bits: Int) -> Value:
    """The natural logarithm of x >= 1, in Q5.26."""
    root, fourth_root = _fixed(0.5**0.5), _fixed(0.5**0.25)
    # x = r 2^power, with r near the fourth root of 1/2. Of two candidates, one saturates.
    zeros, later_zeros = leading_zeros(x), leading_zeros(high_multiply(x, root))
    r = minimum(
        saturating_shift(high_multiply(x << (zeros - 1), root), 1),
        saturating_shift(x, later_zeros - 1),
    )
    quarters = maximum(4 * (integer_bits - zeros) + 1, 4 * (integer_bits - later_zeros) + 3)
    power = clamp(quarters, -255, 255) * _fixed(0.25, 6)
    # log(r / that root) as a ratio of polynomials
    mean, q = _half_sum(r, fourth_root), 2 * (r - fourth_root)
    square, scale = high_multiply(q, q), 2**0.25
    cubic = high_multiply(high_multiply(q, square), _fixed(11 / 240 * scale))
    factor = _fixed(2 / scale - scale) + q + high_multiply(square, _fixed(scale / 20))
    below = high_multiply(mean, factor) + high_multiply(q, _fixed(scale / 4))
    above = rounding_shift(high_multiply(q, r) + cubic, 6)
    rest = high_multiply(above, one_over_one_plus_x(below))
    return saturating_shift(high_multiply(power, _fixed(math.log(2))) + rest, 1)


def within_int16(x: Value) -> Value:
    return clamp(x, -32768, 32767)
