"""Linear models and support vector machines."""

import itertools
import math

import numpy as np

from lanewise.dtypes import FLOAT32, Array
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise
from lanewise.graph.operands import mutable, result
from lanewise.graph.plan import current, empty, launch, threads
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, clamp, constant, fma, maths, where
from lanewise.kernels import support_vectors as kernels
from lanewise.model.constants import Constant
from lanewise.ops.attributes import one_of
from lanewise.ops.checks import expect
from lanewise.ops.ml.scores import (
    as_rows,
    best_label,
    both_classes,
    classified,
    listed,
    plus,
    transformed,
)
from lanewise.ops.products import matmul
from lanewise.ops.registry import operator

_LEAST_PROBABILITY = 1e-7  # of a class in a pair, as in LIBSVM


def _columns(x: Tensor, values: Constant, name: str, count: int) -> Tensor:
    """[features, count], from a list of `count` vectors that are as long as the rows of `x`."""
    (length,), features = values.shape, int(x.shape[1])
    expect(
        count > 0 and length == count * features,
        f"{name} has {length} entries, which are not {count} times the features of {x}",
    )
    return known.from_constant(values).split_axis(0, (count, features)).permute((1, 0))


def _affine(x: Tensor, coefficients: Constant, intercepts: Constant | None, count: int) -> Tensor:
    scores = matmul(x, cast(_columns(x, coefficients, "coefficients", count), x.dtype))
    return plus(scores, listed(intercepts, "its intercepts", count, 1)) if intercepts else scores


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Constant,
    intercepts: Constant | None = None,
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    scores = _affine(as_rows(x), coefficients, intercepts, targets)
    return cast(transformed(scores, post_transform), FLOAT32)


@operator("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Constant,
    classlabels: Constant,
    intercepts: Constant | None = None,
    multi_class: int = 0,  # tells how it was trained
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    rows, (classes,) = as_rows(x), classlabels.shape
    has_one_margin = classes == 2 and coefficients.shape[0] == rows.shape[1]
    scores = _affine(rows, coefficients, intercepts, 1 if has_one_margin else classes)
    return classified(
        both_classes(scores) if has_one_margin else scores, classlabels, post_transform
    )


def _similarities(
    x: Tensor, vectors: Constant | None, count: int, kernel: str, parameters: Constant | None
) -> Tensor:
    """The kernel function of each row and each support vector."""
    one_of("kernel_type", kernel, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    expect(vectors, "it has no support_vectors")
    assert vectors
    columns = cast(_columns(x, vectors, "support_vectors", count), x.dtype)
    given = known.array(listed(parameters, "kernel_params", 3)) if parameters else np.zeros(3)
    gamma, offset, degree = given.tolist()
    if kernel == "RBF":
        distances = empty(x.dtype, (x.shape[0], count))
        shape = [int(size) for size in columns.shape]
        dense = known.derive(np.ascontiguousarray, x.dtype, shape, columns)
        launch(kernels.squared_distances, x, dense, result(distances), flops=3 * x.size * count)
        return elementwise(lambda distance: maths.exp(distance * -gamma), distances)

    def of_product(product: Value) -> Value:
        inner = fma(product, gamma, offset)
        if kernel == "SIGMOID":
            return maths.tanh(inner)
        if degree in range(1, 9):
            return math.prod([inner] * (int(degree) - 1), start=inner)
        return maths.power(inner, constant(degree, inner.dtype, inner.lanes))

    products = matmul(x, columns)
    return products if kernel == "LINEAR" else elementwise(of_product, products)


@operator("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Constant,
    rho: Constant,
    support_vectors: Constant | None = None,
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Constant | None = None,
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    rows = as_rows(x)
    if n_supports:
        rows = _similarities(rows, support_vectors, n_supports, kernel_type, kernel_params)
    scores = _affine(rows, coefficients, rho, 1)
    if one_class:
        scores = elementwise(lambda v: where(v > 0, constant(1, v.dtype), -1), scores)
    return cast(transformed(scores, post_transform), FLOAT32)


def _pair_weights(coefficients: Array, counts: list[int]) -> Array:
    """[vectors, pairs]. A vector has a coefficient against each class but its own."""
    against = coefficients.reshape(len(counts) - 1, -1)
    own = [slice(*ends) for ends in itertools.pairwise(np.cumsum([0, *counts]))]
    weights = np.zeros((sum(counts), math.comb(len(counts), 2)), coefficients.dtype)
    for pair, (i, j) in enumerate(itertools.combinations(range(len(counts)), 2)):
        weights[own[i], pair], weights[own[j], pair] = against[j - 1, own[i]], against[i, own[j]]
    return weights


def _ballots(classes: int) -> Array:
    """[pairs, classes]: 1 for a pair's first class, and -1 for its second."""
    first, second = np.triu_indices(classes, 1)
    identity = np.eye(classes, dtype=np.float32)
    return identity[first] - identity[second]


def _probabilities(margins: Tensor, classes: int, slopes: Tensor, offsets: Tensor) -> Tensor:
    def won(margin: Value, slope: Value, offset: Value) -> Value:
        chance = maths.sigmoid(-fma(margin, slope, offset))
        return clamp(chance, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)

    wins = elementwise(won, cast(margins, FLOAT32), slopes, offsets)
    out = empty(FLOAT32, (margins.shape[0], classes))
    workspace = empty(FLOAT32, (threads(), classes + 2, classes, current().target.lanes(FLOAT32)))
    if not out.is_empty:
        launch(kernels.couple, wins, result(out), mutable(workspace))
    return out


@operator("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Constant,
    rho: Constant,
    classlabels: Constant,
    support_vectors: Constant | None = None,
    vectors_per_class: Constant | None = None,
    kernel_type: str = "LINEAR",
    kernel_params: Constant | None = None,
    prob_a: Constant | None = None,
    prob_b: Constant | None = None,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    """Each pair of classes has a margin and a vote. Without support vectors it is linear."""
    rows, (classes,) = as_rows(x), classlabels.shape
    if vectors_per_class is None or not vectors_per_class.array.any():
        return classified(_affine(rows, coefficients, rho, classes), classlabels, post_transform)
    counts = known.array(listed(vectors_per_class, "vectors_per_class", classes)).tolist()
    expect(classes > 1 and min(counts) >= 0, "it needs two classes or more, and no negative count")
    expect((prob_a is None) == (prob_b is None), "it needs both of prob_a and prob_b, or neither")
    vectors, pairs = sum(counts), math.comb(classes, 2)
    similarities = _similarities(rows, support_vectors, vectors, kernel_type, kernel_params)
    against = listed(coefficients, "coefficients", (classes - 1) * vectors)
    weights = known.derive(_pair_weights, FLOAT32, (vectors, pairs), against, counts)
    scores = margins = plus(
        matmul(similarities, cast(weights, rows.dtype)), listed(rho, "rho", pairs)
    )
    # Every class is in as many pairs, so wins less losses rank them as wins do.
    outcomes = elementwise(lambda v: where(v > 0, constant(1, FLOAT32), -1), margins, dtype=FLOAT32)
    standings = matmul(outcomes, known.derive(_ballots, FLOAT32, (pairs, classes), classes))
    if prob_a and prob_b:
        platt = listed(prob_a, "prob_a", pairs), listed(prob_b, "prob_b", pairs)
        scores = _probabilities(margins, classes, *platt)
    elif classes == 2:
        scores = both_classes(margins)
    return best_label(standings, classlabels), cast(transformed(scores, post_transform), FLOAT32)
