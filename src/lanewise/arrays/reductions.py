"""Reductions. `axis` is one axis, a tuple of them, or None for all."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy import ndarray
from numpy.typing import ArrayLike

from lanewise.arrays.calls import Body, as_array, into, native, whole
from lanewise.arrays.shortcuts import run, shortcut
from lanewise.dtypes import Array
from lanewise.graph.tensor import Tensor
from lanewise.ops.checks import floating
from lanewise.ops.onnx.reductions import reduce as ops

Axis: TypeAlias = int | Sequence[int] | None


def _over(reduction: ops.Reduction, axis: Axis, keepdims: bool, x: Tensor) -> Tensor:
    axes = range(x.rank) if axis is None else [axis] if isinstance(axis, int) else axis
    return reduction(x, axes, keepdims=keepdims, noop_with_empty_axes=True)


def _reduce_max(axis: Axis, keepdims: bool, x: Tensor) -> Tensor:
    return _over(ops.reduce_max, axis, keepdims, x)


def _reduce_prod(axis: Axis, keepdims: bool, x: Tensor) -> Tensor:
    return _over(ops.reduce_prod, axis, keepdims, x)


def _logsumexp(axis: Axis, keepdims: bool, x: Tensor) -> Tensor:
    floating(x)
    return _over(ops.reduce_log_sum_exp, axis, keepdims, x)


def _argmax(axis: int | None, keepdims: bool, x: Tensor) -> Tensor:
    return ops.arg_max(x, axis=axis, keepdims=keepdims)


def _reduce(body: Body, x: Any, axis: Any, keepdims: bool, out: Any) -> Array:
    if type(x) is not ndarray:
        x = as_array(x, "x", float if body is _logsumexp else None)
    if axis is not None and type(axis) is not int:
        is_several = isinstance(axis, tuple | list | range) and body is not _argmax
        axis = (*(whole(a, "axis") for a in axis),) if is_several else whole(axis, "axis")
    if out is None:
        return run(native(body, axis, bool(keepdims)), x)
    may_overflow = body is _reduce_prod and x.dtype.kind in "iu"
    return into(out, body, [axis, bool(keepdims)], x, may_fail=may_overflow)


@shortcut("x")
def reduce_max(
    x: ArrayLike, axis: Axis = None, *, keepdims: bool = False, out: Array | None = None
) -> Array:
    """The maximum. NaN propagates, and no elements give the dtype's lowest value.

    >>> reduce_max([[1, 5], [7, 2]], 1)
    array([5, 7])
    """
    return _reduce(_reduce_max, x, axis, keepdims, out)


@shortcut("x")
def reduce_prod(
    x: ArrayLike, axis: Axis = None, *, keepdims: bool = False, out: Array | None = None
) -> Array:
    """The product, in the dtype of `x`. An integer product that does not fit is an error.

    >>> reduce_prod([[1, 5], [7, 2]], 0)
    array([ 7, 10])
    """
    return _reduce(_reduce_prod, x, axis, keepdims, out)


@shortcut("x")
def logsumexp(
    x: ArrayLike, axis: Axis = -1, *, keepdims: bool = False, out: Array | None = None
) -> Array:
    """log(sum(exp(x))), without overflow.

    >>> logsumexp([1000.0, 1000.0])
    array(1000.69314718)
    """
    return _reduce(_logsumexp, x, axis, keepdims, out)


@shortcut("x")
def argmax(
    x: ArrayLike, axis: int | None = None, *, keepdims: bool = False, out: Array | None = None
) -> Array:
    """The int64 index of the first maximum or NaN; without `axis`, in the flattened array.

    >>> argmax([[1, 5], [7, 7]], 1)
    array([1, 0])
    """
    return _reduce(_argmax, x, axis, keepdims, out)
