"""The softmax family, for one row."""

import math

from lanewise.jit import Value, constant, maths, minimum, where
from lanewise.kernels.folds import LARGEST_NUMBER, SUM
from lanewise.kernels.rows import Row


def _below_peak(x: Row, beta: Row | None) -> Row:
    """beta * x, less its maximum. A NaN reaches the whole row through the sum."""
    if beta is None:
        peak = x.fold(LARGEST_NUMBER)
        return x.map(lambda v: v - peak)
    # Halves cannot overflow when they are subtracted, which matters if beta is small.
    half = maths.copysign(constant(0.5, x.dtype), beta.first.astype(x.dtype))
    gain = minimum(2 * abs(beta.first.astype(x.dtype)), x.dtype.largest)
    return _below_peak(x.map(lambda v: v * half), None).map(lambda v: v * gain)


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
