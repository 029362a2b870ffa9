"""The losses of classifiers."""

from lanewise.dtypes import INT64
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise
from lanewise.graph.tensor import Tensor
from lanewise.jit import Span, Value, any_lane, require, where
from lanewise.kernels.views import SpanAware
from lanewise.ops.attributes import one_of
from lanewise.ops.checks import expect, floating, integral
from lanewise.ops.onnx.elementwise.arithmetic import divide
from lanewise.ops.onnx.movement.gathers import gather, gather_elements
from lanewise.ops.onnx.reductions.reduce import reduce_sum
from lanewise.ops.onnx.reductions.softmax import log_softmax
from lanewise.ops.registry import operator


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    dtype = floating(x, weight)
    integral(target)
    one_of("reduction", reduction, ("none", "sum", "mean"))
    expect(
        x.rank >= 2 and target.shape == (x.shape[0], *x.shape[2:]),
        f"the target {target} must have the shape of {x} without axis 1",
    )
    expect(not weight or weight.shape == x.shape[1:2], f"{weight} must weigh the classes of {x}")

    def unless_ignored(value: Value, label: Value) -> Value:
        return (
            value if ignore_index is None else where(label.astype(INT64) == ignore_index, 0, value)
        )

    @SpanAware
    def checked(label: Value, span: Span) -> Value:
        label = unless_ignored(label, label)
        require(~any_lane(span.mask & (label < 0)), "a target is negative, and is not ignore_index")
        return label

    classes = elementwise(checked, target)
    weights = gather(weight, classes) if weight else known.constant(1, dtype)
    weights = elementwise(unless_ignored, weights, target, dtype=dtype.compute)
    picked = gather_elements(x, classes.unsqueeze(1), axis=1).select(1, 0)
    loss = elementwise(lambda w, p, label: unless_ignored(-w * p, label), weights, picked, target)
    if reduction != "none":
        loss = reduce_sum(loss, keepdims=0)
    if reduction == "mean":
        loss = divide(loss, reduce_sum(weights, keepdims=0))
    return cast(loss, dtype)


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    dtype = floating(scores, weights)
    log_probabilities = log_softmax(cast(scores, dtype.compute), axis=1)
    loss = negative_log_likelihood(
        log_probabilities,
        labels,
        weights and cast(weights, dtype.compute),
        ignore_index=ignore_index,
        reduction=reduction,
    )
    return cast(loss, dtype), cast(log_probabilities, dtype)
