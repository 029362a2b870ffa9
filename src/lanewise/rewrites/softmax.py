"""Softmax as exporters spell it out, and under TopK."""

from lanewise.graph.dims import product, same
from lanewise.ops.axes import softmax_axes
from lanewise.ops.onnx.reductions.softmax import softmax_top_k
from lanewise.rewrites.common import same_shape
from lanewise.rewrites.graph import Edge, Operation, apply, apply_for, reapply
from lanewise.rewrites.matcher import ANYTHING, op, rule, tensor
from lanewise.rewrites.statistics import axes_of, bare, for_each_row, reduction

_LOWEST = ANYTHING.such_that(
    lambda edge: edge.number is not None and edge.number <= edge.tensor.dtype.lowest
)
_PEAK = reduction("ReduceMax", tensor("x"))
_POWERS = op("Exp", tensor("x") - for_each_row(_PEAK | op("Max", _PEAK, _LOWEST)))


@rule(_POWERS.named("powers") / for_each_row(reduction("ReduceSum", tensor("powers"))))
def spelled_out_softmax(_: Operation, x: Edge, rows: Edge) -> Edge | None:
    axes = axes_of(rows)
    return apply("Softmax", x, axis=axes[0]) if len(axes) == 1 else None


_ANY_PEAK = reduction("ReduceMax", tensor("seen"))
_SHIFT = (_ANY_PEAK | op("Max", _ANY_PEAK, _LOWEST)).behind(bare).named("peak")


@rule(op("Softmax", tensor("x") - _SHIFT))
def shifted_softmax(root: Operation, x: Edge, seen: Edge, rows: Edge, peak: Edge) -> Edge | None:
    """Softmax takes off the largest of each row itself."""
    axis, axes, shape = softmax_axis(root.output), axes_of(rows), x.tensor.shape
    if axis is None or len(axes) != 1 or bare(seen) is not bare(x):
        return None
    same_rows = same(product(shape[axis + 1 :]), product(seen.tensor.shape[axes[0] + 1 :]))
    lines_up = same_shape(peak.tensor.shape, (*shape[:axis], 1, *shape[axis + 1 :]))
    return reapply(root, x) if same_rows and lines_up else None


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
