"""The three operators for ensembles of trees."""

from collections.abc import Sequence

import numpy as np

from lanewise.dtypes import FLOAT32, FLOAT64
from lanewise.graph.compute import cast, elementwise
from lanewise.graph.tensor import Tensor
from lanewise.model.constants import Constant
from lanewise.model.trees import Trees
from lanewise.ops.attributes import one_of
from lanewise.ops.checks import expect, floating
from lanewise.ops.ml import forest
from lanewise.ops.ml.scores import (
    TRANSFORMS,
    as_rows,
    both_classes,
    classified,
    listed,
    plus,
    transformed,
)
from lanewise.ops.registry import operator

# In the order in which TreeEnsemble numbers them.
_AGGREGATES = {"AVERAGE": forest.SUM, "SUM": forest.SUM, "MIN": forest.MIN, "MAX": forest.MAX}


def _scores(
    x: Tensor, trees: Trees[Constant], targets: int, aggregate: str, base: Constant | None
) -> Tensor:
    one_of("aggregate_function", aggregate, _AGGREGATES)
    rows, (count,) = as_rows(x), trees.roots.shape
    dtype = FLOAT64 if trees.vote_weights.dtype is FLOAT64 else rows.dtype
    scores = forest.totals(rows, trees, targets, _AGGREGATES[aggregate], dtype)
    if aggregate == "AVERAGE":
        scores = elementwise(lambda total: total / count, scores)
    return plus(scores, listed(base, "base_values", targets, 1)) if base else scores


@operator("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
    x: Tensor,
    *,
    trees: Sequence[Constant],
    n_targets: int,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Tensor:
    expect(0 <= aggregate_function < 4, f"aggregate_function cannot be {aggregate_function}")
    expect(0 <= post_transform < len(TRANSFORMS), f"post_transform cannot be {post_transform}")
    scores = _scores(x, Trees(*trees), n_targets, [*_AGGREGATES][aggregate_function], None)
    return cast(transformed(scores, TRANSFORMS[post_transform]), floating(x))


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Tensor,
    *,
    trees: Sequence[Constant],
    n_targets: int,
    aggregate_function: str = "SUM",
    base_values: Constant | None = None,
    post_transform: str = "NONE",
) -> Tensor:
    scores = _scores(x, Trees(*trees), n_targets, aggregate_function, base_values)
    return cast(transformed(scores, post_transform), FLOAT32)


@operator("ai.onnx.ml.TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Tensor,
    *,
    trees: Sequence[Constant],
    classlabels: Constant,
    base_values: Constant | None = None,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    """With two classes, converters list only the second one's votes, under either id."""
    columns, (classes,) = Trees(*trees), classlabels.shape
    scores = _scores(x, columns, classes, "SUM", base_values)
    if classes == 2 and len(voted := np.unique(columns.vote_targets.array)) == 1:
        are_shares = post_transform in ("NONE", "PROBIT") and columns.vote_weights.array.min() >= 0
        scores = both_classes(scores.slice(1, int(voted[0]), 1), float(are_shares))
    return classified(scores, classlabels, post_transform)
