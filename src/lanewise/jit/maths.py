"""Elementary functions on float32 and float64 vectors.

Each error bound is in units in the last place (ULP), holds with and without FMA, and is swept by
`tests/jit/test_maths.py`. The float32 coefficients are minimax fits; float64 uses series.
"""

import math
from collections.abc import Sequence

from lanewise.dtypes import FLOAT32, FLOAT64, INT32, UINT16, integer
from lanewise.jit.control import loop, repeat
from lanewise.jit.lanes import any_lane, clamp, fma, maximum, minimum, per_register
from lanewise.jit.memory import Variable
from lanewise.jit.module import target
from lanewise.jit.values import Value, call, constant, intrinsic, where

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = {
    32: (0.499992307, 0.166671151, 0.0418902726, 0.00831250772),
    64: tuple(1 / math.factorial(n) for n in range(2, 14)),
}
# f(x) / x as a ratio of polynomials in x^2, up to where it has safely passed 1
_ERF = (
    4.2,
    (1.12837915, 0.190406996, 0.0527487992, 0.00376564132, 0.000284883556, 2.05008689e-06),
    (1.0, 0.502076548, 0.114109336, 0.0149692651, 0.00116254195, 3.80917545e-05),
)
_TANH = (
    10.0,
    (0.999999979, 0.133797194, 0.00349403623, 2.05835074e-05, 1.33191054e-08),
    (1.0, 0.467130346, 0.0258710797, 0.000328309552, 7.76203373e-07),
)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def floor(x: Value) -> Value:
    return intrinsic("floor", x)


def ceil(x: Value) -> Value:
    return intrinsic("ceil", x)


def rint(x: Value) -> Value:
    """The nearest whole number; halves go to the even one."""
    return intrinsic("roundeven", x)


def copysign(size: Value, sign: Value) -> Value:
    return intrinsic("copysign", size, sign)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with the constant term first."""
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _reduce(x: Value) -> tuple[Value, Value]:
    """A whole n and a small r with x = n ln 2 + r."""
    rounder = 1.5 * 2.0**x.dtype.mantissa_bits
    n = fma(x, math.log2(math.e), rounder) - rounder
    high, low = _LN2[x.dtype.bits]
    return n, fma(n, -low, fma(n, -high, x))


def _power_of_two(n: Value) -> Value:
    """2^n for a whole n in the normal range, and 0 for the n just below it."""
    biased = n + (1.5 * 2.0**n.dtype.mantissa_bits + n.dtype.exponent_bias)
    return (biased.view(integer(n.dtype.bits)) << n.dtype.mantissa_bits).view(n.dtype)


def _scales_in_one_step(x: Value) -> bool:
    return target().has("avx512f") and x.dtype is FLOAT32 and x.lanes % 16 == 0


def _scale(x: Value, n: Value) -> Value:
    """x * 2^n, where 2^n itself may be out of range."""
    if _scales_in_one_step(x):

        def scalef(x: Value, n: Value) -> Value:
            every_lane, current_rounding = constant(-1, UINT16), constant(4, INT32)
            name = "llvm.x86.avx512.mask.scalef.ps.512"
            return call(name, FLOAT32, x.lanes, x, n, x, every_lane, current_rounding)

        return per_register(scalef, x, n)
    half = clamp(n, -x.dtype.exponent_bias // 2, x.dtype.exponent_bias // 2)
    return x * _power_of_two(half) * _power_of_two(n - half)


def _exp_reduced(r: Value) -> Value:
    return polynomial(r, (1, 1, *_EXP[r.dtype.bits]))


def exp(x: Value) -> Value:
    """e^x, within 3 ULP."""
    reach = (x.dtype.exponent_bias + x.dtype.mantissa_bits + 2) * math.log(2)
    n, r = _reduce(clamp(x, -reach, reach))
    return _scale(_exp_reduced(r), n)


def exp_nonpositive(x: Value) -> Value:
    """e^x for x <= 0 or NaN, within 3 ULP. Results below the normal range may be 0."""
    n, r = _reduce(maximum(x, -x.dtype.exponent_bias * math.log(2)))
    return _exp_reduced(r) * _power_of_two(n)


def expm1(x: Value) -> Value:
    """e^x - 1, within 5 ULP."""
    series = [1 / math.factorial(n) for n in range(2, 10 if x.dtype is FLOAT32 else 18)]
    return where(abs(x) < math.log(2), fma(x * x, polynomial(x, series), x), exp(x) - 1)


def _exponent_and_fraction(x: Value) -> tuple[Value, Value]:
    """n and f with x = 2^n (1 + f), and 1 + f between sqrt(1/2) and sqrt(2)."""
    dtype, mantissa = x.dtype, x.dtype.mantissa_bits
    whole = integer(dtype.bits)
    subnormal = x < 2.0 ** (1 - dtype.exponent_bias)
    bits = where(subnormal, x * 2.0**mantissa, x).view(whole)
    exponent = (bits - constant(math.sqrt(0.5), dtype).view(whole)) >> mantissa
    f = (bits - (exponent << mantissa)).view(dtype) - 1
    n = exponent.astype(INT32).astype(dtype)
    return where(subnormal, n - mantissa, n), f


def _atanh_rest(s: Value) -> Value:
    """2 atanh(s) / s - 2, for |s| < 0.172."""
    terms = [2 / (2 * k + 3) for k in range(4 if s.dtype is FLOAT32 else 11)]
    return s * s * polynomial(s * s, terms)


def _log1p_less_itself(f: Value) -> Value:
    """log(1 + f) = 2 atanh(s) = f - s (f - rest)"""
    s = f / (f + 2)
    return s * (_atanh_rest(s) - f)


def log1p_near_zero(f: Value) -> Value:
    """log(1 + f), for 1 + f between sqrt(1/2) and sqrt(2)."""
    return _log1p_less_itself(f) + f


def log(x: Value) -> Value:
    """The natural logarithm, within 2 ULP."""
    n, f = _exponent_and_fraction(x)
    high, low = _LN2[x.dtype.bits]
    result = fma(n, high, fma(n, low, _log1p_less_itself(f)) + f)
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    """log(1 + x), within 3 ULP."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + where(abs(lost) < 1, lost, 0)


def _odd_ratio(x: Value, limit: float, above: Sequence[float], below: Sequence[float]) -> Value:
    near = clamp(x, -limit, limit)
    ratio = near * polynomial(near * near, above) / polynomial(near * near, below)
    return clamp(ratio, -1, 1)


def tanh(x: Value) -> Value:
    """Within 7 ULP."""
    if x.dtype is FLOAT32:
        return _odd_ratio(x, *_TANH)
    grown = expm1(2 * minimum(abs(x), 20))
    return copysign(grown / (grown + 2), x)


def erf(x: Value) -> Value:
    """Within 8 ULP in float32 and 16 in float64."""
    if x.dtype is FLOAT32:
        return _odd_ratio(x, *_ERF)
    # erf(x) = 2 / sqrt(pi) e^(-x^2) x (1 + 2x^2 / 3 (1 + 2x^2 / 5 (...))): no term is negative.
    near, terms = clamp(x, -6, 6), 110
    series = Variable(1, x.dtype, x.lanes)
    for step in loop(terms):
        odd = (constant(2 * terms + 1, target().index) - 2 * step).astype(x.dtype)
        series.set(fma(series, 2 * (near * near) / odd, 1))
    result = near * (2 / math.sqrt(math.pi)) * (series * exp(-(near * near)))
    return where(abs(x) >= 6, copysign(constant(1, x.dtype), x), clamp(result, -1, 1))


def sigmoid(x: Value) -> Value:
    """1 / (1 + e^-x), within 5 ULP. Results below the normal range may be 0."""
    small = exp_nonpositive(-abs(x))
    return where(x < 0, small, 1) / (small + 1)


def softplus(x: Value) -> Value:
    """log(1 + e^x), within 6 ULP. Results below the normal range may be 0."""
    return maximum(x, 0) + log1p(exp_nonpositive(-abs(x)))


def halves(x: Value) -> tuple[Value, Value]:
    """A float64 as a sum of two with half its bits each, whose products are exact."""
    high = (x.view(integer(64)) & -(1 << 27)).view(FLOAT64)
    return high, x - high


def exact_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """a + b as it is rounded, and what the rounding lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _positive_power(x: Value, y: Value) -> Value:
    """x^y for a positive, finite x. The logarithm carries more bits than the result."""
    wide, y = x.astype(FLOAT64), clamp(y.astype(FLOAT64), -1e30, 1e30)
    n, f = _exponent_and_fraction(wide)
    s = f / (f + 2)
    if x.dtype is FLOAT32:
        series = polynomial(s * s, [2 / (2 * k + 1) for k in range(7)])
        n, r = _reduce(clamp(y * fma(n, math.log(2), s * series), -105, 105))
        return _scale(_exp_reduced(r.astype(FLOAT32)), n.astype(FLOAT32))
    product, lost = _exact_product(s, f)
    s_low = (f - 2 * s - product - lost) / (f + 2)
    high, low = exact_sum(n * _LN2[64][0], 2 * s)
    high, low = exact_sum(high, low + n * _LN2[64][1] + 2 * s_low + s * _atanh_rest(s))
    product, lost = _exact_product(y, high)
    n, r = _reduce(clamp(product, -746, 746))
    return _scale(_exp_reduced(r + where(abs(product) < 746, lost + y * low, 0)), n)


def whole_power(x: Value, exponent: Value) -> Value:
    """x to a non-negative integer, by repeated squaring."""
    result, square, rest = Variable(1, x.dtype, x.lanes), Variable(x), Variable(exponent)
    with repeat(lambda: any_lane(rest > 0)):
        result.set(where((rest > 0) & (rest & 1 != 0), result * square, result))
        square.set(square * square)
        rest.set(rest >> 1)
    return result.get()


def power(x: Value, y: Value) -> Value:
    """x^y with C's special cases, within 4 ULP in float32 and 64 in float64."""
    size, is_whole = abs(x), floor(y) == y
    result = _positive_power(size, y)
    if x.dtype is FLOAT64:  # so that a power which the type can hold is exact
        small = is_whole & (y >= 0) & (y <= 32)
        result = where(small, whole_power(size, where(small, y, 0).astype(INT32)), result)
    extreme = where((size == 0) == (y < 0), math.inf, constant(0, x.dtype))
    result = where((size == 0) | (size == math.inf), extreme, result)
    result = where(is_whole & (floor(y / 2) != y / 2), copysign(result, x), result)
    undefined = (x != x) | (y != y) | ((x < 0) & (x > -math.inf) & ~is_whole)
    return where((y == 0) | (x == 1), 1, where(undefined, math.nan, result))


def fmod(x: Value, y: Value) -> Value:
    """The exact remainder with the sign of x, by long division."""
    defined = (abs(x) < math.inf) & (abs(y) > 0)
    divisor = where(defined, abs(y), 1)
    rest, step = Variable(where(defined, abs(x), 0)), Variable(divisor)
    with repeat(lambda: any_lane(step * 2 <= rest)):
        step.set(where(step * 2 <= rest, step * 2, step))
    with repeat(lambda: any_lane(rest >= divisor)):
        rest.set(where((rest >= step) & (rest >= divisor), rest - step, rest))
        step.set(step / 2)
    return where(defined, copysign(rest.get(), x), math.nan)
