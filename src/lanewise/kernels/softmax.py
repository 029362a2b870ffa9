"""The softmax family, for one row."""

import math

from lanewise.dtypes import DType
from lanewise.jit import Value, constant, maths, minimum, where
from lanewise.kernels.folds import LARGEST_NUMBER, SUM
from lanewise.kernels.rows import Row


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


def _log_total(shifted: Row) -> Value:
    """log(sum(exp)). The peak's own 1 stays out of the sum, where it would swamp tiny terms."""
    rest = shifted.map(lambda v: where(v == 0, 0, maths.exp_nonpositive(v)))
    peaks = shifted.map(lambda v: (v == 0).astype(v.dtype))
    rest_total, peak_count = rest.fold_with(SUM, peaks)
    return maths.log1p(rest_total + (peak_count - 1))


def softmax(x: Row, beta: Row | None, out: Row) -> None:
    weights = _below_peak(x.kept(), beta).map(maths.exp_nonpositive).kept(out)
    scale = 1 / weights.fold(SUM)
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
    total = peak + _log_total(shifted)
    out.put(-math.inf if isinstance(x.length, int) and x.length == 0 else total)


def log_total_below(x: Row, peak: Row, beta: Row | None, out: Row) -> None:
    """What LogSoftmax subtracts from `below`, for a row whose peak is known."""
    known = peak.first, beta.first if beta else None
    out.put(_log_total(x.map(lambda v: below(v, *known))))
