"""What the models of `ai.onnx.ml` share: rows of features in, and scores and labels out."""

import functools
import math
from statistics import NormalDist

import numpy as np

from lanewise.dtypes import FLOAT32, FLOAT64
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, fma, maths, where
from lanewise.model.constants import Constant
from lanewise.ops.attributes import one_of
from lanewise.ops.checks import expect, numeric
from lanewise.ops.onnx.movement.gathers import gather
from lanewise.ops.onnx.reductions.reduce import arg_max
from lanewise.ops.onnx.reductions.softmax import softmax

TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"  # as TreeEnsemble numbers them
_NEGLIGIBLE = 1e-7  # SOFTMAX_ZERO takes a score up to this size for zero
_PROBIT_DEGREE = 60
_PROBIT_REACH = 0.8  # of the series below: as far as the smallest normal float64


def as_rows(x: Tensor) -> Tensor:
    """A matrix of float64 if `x` is that, and otherwise of float32. A vector is one row."""
    expect(x.rank in (1, 2), f"it needs one row of features or a matrix of them, but got {x}")
    return cast(x if x.rank == 2 else x.unsqueeze(0), FLOAT64 if numeric(x) is FLOAT64 else FLOAT32)


def listed(values: Constant, name: str, *lengths: int) -> Tensor:
    """An attribute's list, which must have one of these lengths."""
    allowed = " or ".join(map(str, dict.fromkeys(lengths)))
    expect(values.shape[0] in lengths, f"{name} has {values.shape[0]} entries, but needs {allowed}")
    return known.from_constant(values)


def plus(scores: Tensor, addends: Tensor) -> Tensor:
    numeric(addends)
    return elementwise(lambda score, addend: score + addend.astype(score.dtype), scores, addends)


@functools.cache
def _probit_series() -> list[float]:
    """Chebyshev's, of probit(p) / (2p - 1) / (r + 3) over (r - 3) / (r + 3).

    With r = sqrt(-log(4p(1 - p))), that is smooth and nearly flat from p = 0.5 to either end.
    """

    def ratio(squeezed: float) -> float:
        r = 3 * (1 + squeezed) / (1 - squeezed)
        distance = math.sqrt(-math.expm1(-r * r))  # |2p - 1|
        p = math.exp(-r * r) / (2 + 2 * distance)
        return -NormalDist().inv_cdf(p) / distance / (r + 3)

    ends = [-1, _PROBIT_REACH]
    return list(np.polynomial.Chebyshev.interpolate(np.vectorize(ratio), _PROBIT_DEGREE, ends).coef)


def _probit(probability: Value) -> Value:
    """The inverse of the normal distribution, by Clenshaw's recurrence."""
    p = probability.astype(FLOAT64)
    r = maths.sqrt(abs(maths.log(4 * p * (1 - p))))
    position = ((r - 3) / (r + 3) + 1) * (2 / (1 + _PROBIT_REACH)) - 1
    first, *others = _probit_series()
    later = latest = position * 0
    for coefficient in reversed(others):
        later, latest = latest, fma(2 * position, latest, coefficient - later)
    inside = (fma(position, latest, first - later) * (r + 3)) * (2 * p - 1)
    return where(r == math.inf, (2 * p - 1) * math.inf, inside).astype(probability.dtype)


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    hidden = elementwise(lambda v: where(abs(v) <= _NEGLIGIBLE, -math.inf, v), scores)
    return elementwise(lambda p, v: where(abs(v) <= _NEGLIGIBLE, 0, p), softmax(hidden), scores)


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    one_of("post_transform", post_transform, TRANSFORMS)
    if post_transform in ("LOGISTIC", "PROBIT"):
        return elementwise(maths.sigmoid if post_transform == "LOGISTIC" else _probit, scores)
    if post_transform == "NONE":
        return scores
    return softmax(scores) if post_transform == "SOFTMAX" else _softmax_of_nonzero(scores)


def both_classes(second: Tensor, total: float = 0.0) -> Tensor:
    """Two columns that add up to `total`, from the second: margins, or with 1 probabilities."""
    is_first = known.constant([True, False])
    return elementwise(lambda score, first: where(first, total - score, score), second, is_first)


def best_label(scores: Tensor, labels: Constant) -> Tensor:
    """That of each row's highest score, or the first of several."""
    names = listed(labels, "its list of labels", int(scores.shape[1]))
    return gather(names, arg_max(scores, axis=1, keepdims=0))


def classified(scores: Tensor, labels: Constant, post_transform: str) -> tuple[Tensor, Tensor]:
    return best_label(scores, labels), cast(transformed(scores, post_transform), FLOAT32)
