"""Every Reduce operator, ArgMax and ArgMin."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from lanewise.dtypes import BOOL, FLOAT64, INT32, INT64, UINT8, DType, integer
from lanewise.graph import known
from lanewise.graph.compute import cast, concatenate, copy, elementwise, identity, reshape
from lanewise.graph.dims import Size, product, same
from lanewise.graph.operands import result, source
from lanewise.graph.plan import current
from lanewise.graph.tensor import COUNTER, Tensor, dense_strides
from lanewise.jit import maths
from lanewise.kernels import softmax
from lanewise.kernels.rows import folds
from lanewise.kernels.rows import reductions as kernels
from lanewise.ops.checks import expect, numeric
from lanewise.ops.registry import operator
from lanewise.ops.rows import at_least, at_most, over_rows, per_row, without

Axes = Tensor | Sequence[int] | None
_BAND = 64  # rows that are taken as one, where a row has only a few columns
_Rule = Callable[[Tensor, list[int]], Tensor]


class Reduction(Protocol):
    def __call__(
        self, x: Tensor, axes: Axes = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor: ...


def _reduction(name: str) -> Callable[[_Rule], Reduction]:
    """Make an operator of a rule that is given checked axes, and keeps them with length 1."""

    def register(rule: _Rule) -> Reduction:
        @operator(name)
        def lower(
            x: Tensor,
            axes: Tensor | Sequence[int] | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            listed = [] if axes is None else x.axes(known.sizes(axes, "axes"))
            if not listed and not noop_with_empty_axes:
                listed = list(range(x.rank))
            out = rule(x, listed)
            return out if keepdims else without(out, listed)

        return lower

    return register


def fold_axes(
    x: Tensor,
    axes: Sequence[int],
    fold: folds.Fold,
    dtype: DType,
    *,
    into_dtype: DType | None = None,
    **steps: Any,
) -> Tensor:
    """Fold in `dtype`, keeping `axes` with length 1. See the kernel for the `steps` around that."""
    out, dtype = per_row(x, axes, into_dtype), dtype.compute
    if steps.pop("averages", False):
        steps["count"] = product([x.shape[axis] for axis in axes])
    if narrow := _narrow_columns(x, axes):
        x = _fold_bands(*narrow, fold, dtype, steps.pop("before", None))
    operands = source(x), result(out)
    over_rows(kernels.reduce, axes, *operands, works_in=dtype, fold=fold, dtype=dtype, **steps)
    return out


def _narrow_columns(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, int] | None:
    """If a long run of `axes` lies around too few columns to fill the lanes, it as one axis."""
    run = range(min(axes, default=0), max(axes, default=-1) + 1)
    if not axes or len(run) > len(axes) or run.stop == x.rank or not x.is_contiguous:
        return None
    columns, length = product(x.shape[run.stop :]), product(x.shape[run.start : run.stop])
    lanes = current().target.lanes(x.dtype)
    if same(columns, 1) or not (at_most(columns, lanes // 2) and at_least(length, _BAND * _BAND)):
        return None
    ones = [1] * (len(run) - 1)
    return reshape(x, (*x.shape[: run.start], *ones, length, *x.shape[run.stop :])), run[-1]


def _fold_bands(x: Tensor, axis: int, fold: folds.Fold, dtype: DType, before: Any) -> Tensor:
    """Shorten `axis` to one band of rows, and those that are left over."""
    whole = x.shape[axis] // _BAND * _BAND
    bands = x.slice(axis, 0, whole).split_axis(axis, (whole // _BAND, _BAND))
    folded = fold_axes(bands, [axis], fold, dtype, into_dtype=dtype, before=before)
    rest = cast(x.slice(axis, whole, x.shape[axis] - whole), dtype)
    return concatenate([without(folded, [axis]), elementwise(before or identity, rest)], axis)


def ordered(x: Tensor) -> DType:
    """The dtype, which must be a number's or bool."""
    return BOOL if x.dtype is BOOL else numeric(x)


def _real(x: Tensor) -> DType:
    return x.dtype if numeric(x).is_float else FLOAT64


def _of_sizes(out: Tensor, x: Tensor, axes: list[int], function: np.ufunc) -> Tensor:
    if x.is_empty:
        return out
    return known.with_sizes(out, lambda sizes: function.reduce(sizes, (*axes,), keepdims=True), x)


def _extreme(x: Tensor, axes: list[int], fold: folds.Fold) -> Tensor:
    ordered(x)
    if x.is_empty:
        return copy(known.constant(fold.identity(x.dtype)[0], x.dtype), per_row(x, axes))
    return fold_axes(x, axes, fold, UINT8 if x.dtype is BOOL else x.dtype)


@_reduction("ReduceMax")
def reduce_max(x: Tensor, axes: list[int]) -> Tensor:
    return _extreme(x, axes, folds.LARGEST)


@_reduction("ReduceMin")
def reduce_min(x: Tensor, axes: list[int]) -> Tensor:
    return _extreme(x, axes, folds.SMALLEST)


@_reduction("ReduceSum")
def reduce_sum(x: Tensor, axes: list[int]) -> Tensor:
    return _of_sizes(fold_axes(x, axes, folds.SUM, numeric(x)), x, axes, np.add)


@_reduction("ReduceMean")
def reduce_mean(x: Tensor, axes: list[int]) -> Tensor:
    if numeric(x).is_float:
        return fold_axes(x, axes, folds.SUM, x.dtype, averages=True)
    wide = integer(64, signed=x.dtype.kind == "int")
    return fold_axes(x, axes, folds.SUM, wide, averages=not x.is_empty)


@_reduction("ReduceProd")
def reduce_prod(x: Tensor, axes: list[int]) -> Tensor:
    if x.dtype is BOOL:
        return _extreme(x, axes, folds.SMALLEST)
    if numeric(x).is_float:
        # In float64, the order of the factors seldom decides whether a partial product overflows.
        return fold_axes(
            x, axes, folds.PRODUCT, FLOAT64 if current().target.vector_bytes else x.dtype
        )
    out = per_row(x, axes)
    over_rows(kernels.exact_product, axes, source(x), result(out), works_in=FLOAT64, cost=3)

    def exact(sizes: Any) -> Any:
        products = np.multiply.reduce(sizes, (*axes,), keepdims=True)
        for size in np.ravel(products):
            fits = int(x.dtype.lowest) <= size <= int(x.dtype.largest)
            expect(fits, f"the product does not fit in {x.dtype}")
        return products

    is_shape = known.sizes_at_hand(x) is not None
    return known.with_sizes(out, exact, x) if is_shape else out


@_reduction("ReduceL1")
def reduce_l1(x: Tensor, axes: list[int]) -> Tensor:
    return fold_axes(x, axes, folds.SUM, numeric(x), before=abs)


@_reduction("ReduceSumSquare")
def reduce_sum_square(x: Tensor, axes: list[int]) -> Tensor:
    return fold_axes(x, axes, folds.SUM, numeric(x), before=lambda v: v * v)


@_reduction("ReduceL2")
def reduce_l2(x: Tensor, axes: list[int]) -> Tensor:
    return fold_axes(x, axes, folds.SUM, _real(x), before=lambda v: v * v, after=maths.sqrt)


@_reduction("ReduceLogSum")
def reduce_log_sum(x: Tensor, axes: list[int]) -> Tensor:
    return fold_axes(x, axes, folds.SUM, _real(x), after=maths.log)


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(x: Tensor, axes: list[int]) -> Tensor:
    out = per_row(x, axes)
    over_rows(softmax.log_sum_exp, axes, source(cast(x, _real(x))), result(out), cost=8)
    return out


def counter_for(x: Tensor, length: Size) -> DType:
    """The type of positions that go in the lanes beside the values of `x`."""
    return INT32 if length < 1 << 31 and x.dtype.bits < 64 else INT64


def _arg_best(x: Tensor, axis: int | None, keepdims: int, last: int, *, largest: bool) -> Tensor:
    """Without an `axis`, positions count through the flattened tensor."""
    axes = range(x.rank) if axis is None else [x.axis(axis)]
    length = product([x.shape[a] for a in axes])
    expect(length != 0, f"{x} is empty along axis {axis}, so it has no extreme there")
    out = per_row(x, axes, INT64)
    counter = counter_for(x, length)
    is_in_order = len(axes) == 1 or x.is_contiguous
    order = None if is_in_order else source(Tensor(COUNTER, INT64, x.shape, dense_strides(x.shape)))
    operands = source(cast(x, UINT8) if ordered(x) is BOOL else x), order, result(out)
    settings: dict[str, Any] = {"largest": largest, "last": bool(last), "counter": counter}
    over_rows(kernels.arg_best, axes, *operands, works_in=counter, cost=2, **settings)
    return out if keepdims else without(out, axes)


@operator("ArgMax")
def arg_max(
    x: Tensor, *, axis: int | None = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    return _arg_best(x, axis, keepdims, select_last_index, largest=True)


@operator("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _arg_best(x, axis, keepdims, select_last_index, largest=False)
