"""Running sums, products and log-sum-exps."""

import math

from lanewise.graph import compute, known
from lanewise.graph.dims import hint
from lanewise.graph.operands import Operand, merged, result, source, viewed
from lanewise.graph.plan import defer, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, maths, nan_maximum, where
from lanewise.kernels.rows import cumulative as kernels
from lanewise.ops.checks import expect, floating, numeric
from lanewise.ops.registry import operator


def _lower(
    out: Operand, x: Operand, axis: int, combine: kernels.Combine, identity: float, in_order: bool
) -> None:
    target = out.tensors[0]
    order = [*(other for other in target.memory_order if other != axis), axis]
    out, x = merged(viewed((out, x), lambda tensor: tensor.permute(order)), 0, target.rank - 1)
    if abs(hint(target.strides[axis])) > 1:
        launch(kernels.across_rows, out, x, combine, identity)
    else:
        launch(kernels.along_rows, out, x, combine, identity, in_order)


def _running(
    combine: kernels.Combine,
    identity: float,
    x: Tensor,
    axis: Tensor | int,
    *,
    exclusive: int = 0,
    reverse: int = 0,
    in_order: bool = False,
) -> Tensor:
    listed = known.sizes(axis, "axis")
    expect(len(listed) == 1, f"it needs one axis, but got {listed}")
    along = x.axis(listed[0])
    if x.is_empty:
        return x

    def directed(tensor: Tensor) -> Tensor:
        return tensor.flip(along) if reverse else tensor

    into = out = empty(x.dtype, x.shape, compute.layout_of(x))
    terms = directed(x)
    if exclusive:
        compute.copy(known.constant(identity, x.dtype), out.slice(along, 0, 1))
        rest = x.shape[along] - 1
        into, terms = out.slice(along, 1, rest), terms.slice(along, 0, rest)
    defer(_lower, result(into), source(terms), along, combine, identity, in_order)
    return directed(out)


@operator("CumSum")
def cumulative_sum(
    x: Tensor, axis: Tensor | int, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    numeric(x)
    return _running(lambda a, b: a + b, 0, x, axis, exclusive=exclusive, reverse=reverse)


@operator("CumProd")
def cumulative_product(
    x: Tensor, axis: Tensor | int, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    # Regrouped floats could overflow where the running product does not.
    ordered = numeric(x).is_float
    return _running(
        lambda a, b: a * b, 1, x, axis, exclusive=exclusive, reverse=reverse, in_order=ordered
    )


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = where(a == b, 0, -abs(a - b))  # equal infinities have no difference
    return nan_maximum(a, b) + maths.log1p(maths.exp_nonpositive(gap))


@operator("LogCumSumExp")
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    floating(x)
    return _running(_log_add_exp, -math.inf, x, axis)
