"""Softmax, LogSoftmax and Hardmax."""

import math
from collections.abc import Callable

from lanewise.dtypes import INT64
from lanewise.graph import known
from lanewise.graph.compute import elementwise, iota, reshape
from lanewise.graph.dims import product
from lanewise.graph.operands import result, source
from lanewise.graph.tensor import Tensor
from lanewise.kernels import softmax as kernels
from lanewise.ops.checks import expect, floating
from lanewise.ops.reductions import arg_max
from lanewise.ops.registry import operator
from lanewise.ops.rows import like, over_rows

_COST = 8


def _normalise(
    kernel: Callable[..., None], x: Tensor, axis: int, flatten: bool, beta: float | Tensor
) -> Tensor:
    dtype, axis, out = floating(x), x.axis(axis), like(x)
    factor = beta if isinstance(beta, Tensor) else None
    if not isinstance(beta, Tensor) and beta != 1:
        expect(math.isfinite(beta), f"beta must be finite, but it is {beta}")
        factor = known.constant(beta, dtype.compute)
    axes = range(axis, x.rank if flatten else axis + 1)
    over_rows(kernel, axes, source(x), factor, result(out), cost=_COST)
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


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int = -1, flatten: bool = False) -> Tensor:
    dtype, axis = floating(x), x.axis(axis)
    if x.is_empty:
        return x
    rows = reshape(x, (*x.shape[:axis], product(x.shape[axis:]))) if flatten else x
    winners = arg_max(rows, axis=axis)
    positions = iota(rows.shape[axis]).split_axis(
        0, [rows.shape[axis]] + [1] * (rows.rank - axis - 1)
    )
    assert winners.dtype is INT64
    marks = elementwise(lambda a, b: (a == b).astype(dtype), winners, positions, into=like(rows))
    return reshape(marks, x.shape)
