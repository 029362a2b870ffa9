"""The softmax family, for one row."""

import math

from lanewise.dtypes import FLOAT32, INT32, DType, integer
from lanewise.jit import Value, call, constant, fma, maths, minimum, per_register, target, where
from lanewise.kernels.rows.folds import LARGEST_NUMBER, SUM
from lanewise.kernels.rows.traverse import Row

# 2^f from 0 to 1: a minimax fit for float32, and a Chebyshev one for float64
_POWER_OF_TWO = {
    32: (1, 0.693151312, 0.240164444, 0.055799935, 0.00901699972, 0.00186714452),
    64: (
        *(1, 0.6931471805599453, 0.24022650695909673, 0.05550410866498067, 0.009618129105151757),
        *(0.001333355834393728, 0.00015403521219107733, 1.5252998899728418e-05),
        *(1.3210583477765189e-06, 1.0236023803275179e-07, 6.634445866251414e-09),
        6.123092916826387e-10,
    ),
}
_DOWN = 9  # round down, and raise no exception


def _half(v: Value, beta: Value) -> Value:
    """Halves cannot overflow when they are subtracted, which matters if beta is small."""
    return v * maths.copysign(constant(0.5, v.dtype), beta.astype(v.dtype))


def _gain(beta: Value, dtype: DType) -> Value:
    return minimum(2 * abs(beta.astype(dtype)), dtype.largest)


def below(v: Value, peak: Value, beta: Value | None = None) -> Value:
    """beta * (v - peak), where beta * peak is the row's maximum."""
    if beta is None:
        return v - peak
    return (_half(v, beta) - _half(peak, beta)) * _gain(beta, v.dtype)


def _below_peak(x: Row, beta: Row | None) -> Row:
    """beta * x, less its maximum. A NaN reaches the whole row through the sum."""
    if beta is None:
        peak = x.fold(LARGEST_NUMBER)
        return x.map(lambda v: v - peak)
    factor = beta.first
    gain = _gain(factor, x.dtype)
    return _below_peak(x.map(lambda v: _half(v, factor)), None).map(lambda v: v * gain)


def weight(v: Value) -> Value:
    """e^v for v <= 0 or NaN, and exactly 1 at 0.

    With AVX-512 the error is up to 3 - v ULP, like that of the subtraction which made v. That
    takes two thirds of the instructions that an error below 3 ULP would.
    """
    lanes = target().lanes(v.dtype)
    if not target().has("avx512dq") or v.lanes % lanes:
        return maths.exp_nonpositive(v)

    def power_of_two(t: Value) -> Value:
        rest = constant(-1, integer(lanes)), constant(4, INT32)  # all lanes; the current rounding
        name = f"llvm.x86.avx512.mask.{{}}.{'ps' if t.dtype is FLOAT32 else 'pd'}.512"
        fraction = call(name.format("reduce"), t.dtype, lanes, t, constant(_DOWN, INT32), t, *rest)
        scaled = maths.polynomial(fraction, _POWER_OF_TWO[t.dtype.bits])
        return call(name.format("scalef"), t.dtype, lanes, scaled, t, t, *rest)

    return per_register(power_of_two, v * math.log2(math.e))


def _log_of_one_plus(rest: Value) -> Value:
    """For a sum that is finite or NaN. Short rows wait for this, so it does less than `log1p`."""
    dtype, whole = rest.dtype, integer(rest.dtype.bits)
    one, root = (constant(number, dtype).view(whole) for number in (1, math.sqrt(0.5)))
    exponent = ((rest + 1).view(whole) - root) >> dtype.mantissa_bits
    scale = (one - (exponent << dtype.mantissa_bits)).view(dtype)
    fraction = fma(rest, scale, scale - 1)  # 1 + rest = 2^exponent (1 + fraction)
    return fma(exponent.astype(INT32).astype(dtype), math.log(2), maths.log1p_near_zero(fraction))


def _log_total(shifted: Row) -> Value:
    """log(sum(exp)). The peak's own 1 stays out of the sum, where it would swamp tiny terms."""
    # Adding -0.0 changes nothing, which lets the compiler mask the addition instead.
    rest = shifted.map(lambda v: where(v == 0, -0.0, weight(v)))
    peaks = shifted.map(lambda v: where(v == 0, constant(1, v.dtype), -0.0))
    rest_total, peak_count = rest.fold_with(SUM, peaks)
    return shifted.once(_log_of_one_plus, rest_total + (peak_count - 1))


def softmax(x: Row, beta: Row | None, out: Row) -> None:
    weights = _below_peak(x.kept(), beta).map(weight).kept(out)
    scale = x.once(lambda total: 1 / total, weights.fold(SUM))
    out.store(weights.map(lambda w: w * scale))


def log_softmax(x: Row, beta: Row | None, out: Row) -> None:
    shifted = _below_peak(x.kept(), beta)
    log_total = _log_total(shifted)
    out.store(shifted.map(lambda v: v - log_total))


def log_sum_exp(x: Row, out: Row) -> None:
    x = x.kept()
    peak = x.fold(LARGEST_NUMBER)
    # An infinite peak is its own answer, unless there is a NaN.
    shifted = x.map(lambda v: where(v == peak, 0, v - peak))
    out.put(peak + _log_total(shifted))


def log_total_below(x: Row, peak: Row, beta: Row | None, out: Row) -> None:
    """What LogSoftmax subtracts from `below`, for a row whose peak is known."""
    known = peak.first, beta.first if beta else None
    out.put(_log_total(x.map(lambda v: below(v, *known))))
