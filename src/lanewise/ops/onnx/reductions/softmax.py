"""Softmax, LogSoftmax and Hardmax."""

import math
from collections.abc import Callable

from lanewise.graph import known
from lanewise.graph.compute import elementwise, reshape
from lanewise.graph.dims import product
from lanewise.graph.operands import result, source
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, maths
from lanewise.kernels import softmax as kernels
from lanewise.kernels.rows import reductions
from lanewise.ops.checks import expect, floating
from lanewise.ops.onnx.reductions.reduce import counter_for
from lanewise.ops.onnx.reductions.top_k import top_k
from lanewise.ops.registry import operator
from lanewise.ops.rows import like, over_rows, per_row

_COST = 8


def _factor(beta: float | Tensor, x: Tensor) -> Tensor | None:
    if isinstance(beta, Tensor):
        return beta
    expect(math.isfinite(beta), f"beta must be finite, but it is {beta}")
    return None if beta == 1 else known.constant(beta, x.dtype.compute)


def _normalise(
    kernel: Callable[..., None], x: Tensor, axis: int, flatten: bool, beta: float | Tensor
) -> Tensor:
    axis, out = x.axis(axis), like(x, floating(x))
    axes = range(axis, x.rank if flatten else axis + 1)
    over_rows(kernel, axes, source(x), _factor(beta, x), result(out), cost=_COST)
    return out


@operator("Softmax")
def softmax(
    x: Tensor, *, axis: int = -1, flatten: bool = False, beta: float | Tensor = 1.0
) -> Tensor:
    """Of `beta * x`. With `flatten`, a row is all the axes from `axis` on, as before opset 13."""
    return _normalise(kernels.softmax, x, axis, flatten, beta)


@operator("LogSoftmax")
def log_softmax(
    x: Tensor, *, axis: int = -1, flatten: bool = False, beta: float | Tensor = 1.0
) -> Tensor:
    return _normalise(kernels.log_softmax, x, axis, flatten, beta)


def softmax_top_k(
    x: Tensor,
    k: Tensor | int,
    *,
    axis: int = -1,
    log: bool,
    beta: float | Tensor = 1.0,
    largest: bool = True,
) -> tuple[Tensor, Tensor]:
    """The largest `k` of a Softmax or LogSoftmax, ranked by `x`, without the full result.

    `largest` says which end of `x` they are at: it must be false exactly if `beta` is negative.
    """
    dtype, axis, factor = floating(x), x.axis(axis), _factor(beta, x)
    best, indices = top_k(x, k, axis=axis, largest=largest)
    if best.is_empty:
        return best, indices
    peak, log_total = best.slice(axis, 0, 1), per_row(x, [axis], dtype.compute)
    operands = source(x), peak, factor, result(log_total)
    over_rows(kernels.log_total_below, [axis], *operands, cost=_COST)

    def finish(v: Value, subtracted: Value, *known: Value) -> Value:
        logarithm = kernels.below(v, *known) - subtracted
        return logarithm if log else maths.exp_nonpositive(logarithm)

    return elementwise(finish, best, log_total, *filter(None, (peak, factor))), indices


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int = -1, flatten: bool = False) -> Tensor:
    axis = x.axis(axis)
    rows = reshape(x, (*x.shape[:axis], product(x.shape[axis:]))) if flatten else x
    out, counter = like(rows, floating(x)), counter_for(x, rows.shape[axis])
    operands = source(rows), result(out)
    over_rows(reductions.hardmax, [axis], *operands, works_in=counter, cost=3, counter=counter)
    return reshape(out, x.shape)
