"""The softmax family, for one row."""

import math

from lanewise.dtypes import FLOAT32, INT32, UINT16, DType
from lanewise.jit import Value, call, constant, maths, minimum, per_register, target, where
from lanewise.kernels.folds import LARGEST_NUMBER, SUM
from lanewise.kernels.rows import Row

# A minimax fit of 2^f from 0 to 1
_POWER_OF_TWO = (1, 0.693151312, 0.240164444, 0.055799935, 0.00901699972, 0.00186714452)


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

    With AVX-512 the relative error is up to (2 - v) / 2^23, like that of the subtraction which
    made v. That takes two thirds of the instructions that an error below 3 ULP would.
    """
    if not (target().has("avx512dq") and v.dtype is FLOAT32 and v.lanes % 16 == 0):
        return maths.exp_nonpositive(v)

    def power_of_two(t: Value) -> Value:
        rest = constant(-1, UINT16), constant(4, INT32)  # every lane, in the current rounding
        name, downwards = "llvm.x86.avx512.mask.{}.ps.512", constant(9, INT32)
        fraction = call(name.format("reduce"), FLOAT32, 16, t, downwards, t, *rest)
        scaled = maths.polynomial(fraction, _POWER_OF_TWO)
        return call(name.format("scalef"), FLOAT32, 16, scaled, t, t, *rest)

    return per_register(power_of_two, v * math.log2(math.e))


def _log_total(shifted: Row) -> Value:
    """log(sum(exp)). The peak's own 1 stays out of the sum, where it would swamp tiny terms."""
    # Adding -0.0 changes nothing, which lets the compiler mask the addition instead.
    rest = shifted.map(lambda v: where(v == 0, -0.0, weight(v)))
    peaks = shifted.map(lambda v: where(v == 0, constant(1, v.dtype), -0.0))
    rest_total, peak_count = rest.fold_with(SUM, peaks)
    return shifted.once(maths.log1p, rest_total + (peak_count - 1))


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
