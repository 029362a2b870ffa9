"""Softmax as exporters spell it out, and under TopK."""

import math

from lanewise.graph.dims import same
from lanewise.ops.axes import softmax_axes
from lanewise.ops.onnx.reductions.softmax import softmax_top_k
from lanewise.rewrites.graph import Edge, Operation, apply, apply_for
from lanewise.rewrites.matcher import equal_to, op, rule, tensor

_PEAK = op("ReduceMax", tensor("x"))
_POWERS = op("Exp", tensor("x") - (_PEAK | op("Max", _PEAK, equal_to(-math.inf))).named("peak"))


@rule(_POWERS.named("powers") / op("ReduceSum", tensor("powers")).named("total"))
def spelled_out_softmax(_: Operation, x: Edge, peak: Edge, total: Edge) -> Edge | None:
    shape, kept = x.tensor.shape, total.tensor.shape
    if len(kept) != len(shape) or len(peak.tensor.shape) != len(shape):
        return None
    axes = [axis for axis, size in enumerate(shape) if not same(size, kept[axis])]
    is_one_axis = len(axes) == 1 and all(map(same, peak.tensor.shape, kept))
    return apply("Softmax", x, axis=axes[0]) if is_one_axis else None


def softmax_axis(edge: Edge) -> int | None:
    """The one axis of a plain Softmax or LogSoftmax."""
    assert edge.producer
    axes = softmax_axes(edge.tensor, **edge.producer.attributes)
    return axes[0] if len(axes) == 1 and "beta" not in edge.producer.attributes else None


@rule(op("TopK", op(("Softmax", "LogSoftmax"), tensor("x")).unshared.named("ranked"), largest=1))
def best_of_softmax(root: Operation, x: Edge, ranked: Edge) -> list[Edge] | None:
    axis = x.tensor.axis(root.attributes.get("axis", -1))
    if softmax_axis(ranked) != axis:
        return None
    count, log = root.output.tensor.shape[axis], ranked.operator == "LogSoftmax"
    return apply_for(2, softmax_top_k, x, k=count, axis=axis, log=log)
