"""Scatter."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from lanewise.arrays import calls
from lanewise.arrays.calls import Body, as_array, native, whole
from lanewise.arrays.shortcuts import is_same, run, run_into, shortcut
from lanewise.dtypes import Array
from lanewise.graph.compute import copy
from lanewise.graph.tensor import Tensor
from lanewise.ops.onnx.movement.scatter import by_elements, by_tuples
from lanewise.ops.scattering import Scatter

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def _apply(
    scatter: Scatter, reduction: str, holds_data: bool, out: Tensor | None = None
) -> list[Tensor]:
    """A new result is in C order from the start, which spares a second copy."""
    data, is_mean = scatter.data, reduction == "mean"
    if out is None:
        return [scatter.mean() if is_mean else scatter.update(copy(data), reduction)]
    out = calls.fitted(out, data)
    scatter.check()
    if is_mean:
        copy(scatter.mean(), out)
    else:
        scatter.update(out if holds_data else copy(data, out), reduction)
    return []


def _scatter_elements(reduction: str, holds_data: bool, axis: int, *given: Tensor) -> list[Tensor]:
    data, indices, updates, *out = given
    return _apply(by_elements(data, indices, updates, axis), reduction, holds_data, *out)


def _scatter_nd(reduction: str, holds_data: bool, _: int, *given: Tensor) -> list[Tensor]:
    data, indices, updates, *out = given
    return _apply(by_tuples(data, indices, updates), reduction, holds_data, *out)


def _scatter(
    body: Body, data: Any, indices: Any, updates: Any, axis: Any, reduction: Any, out: Any
) -> Array:
    data, indices = as_array(data, "data"), as_array(indices, "indices", np.int64)
    updates = as_array(updates, "updates", data.dtype)
    axis, reduction = whole(axis, "axis"), str(reduction)
    if out is None:
        return run(native(body, reduction, False, axis), data, indices, updates)
    array = calls.writable(out)
    holds_data = is_same(array, data)
    if not calls.is_apart(array, (data, indices, updates)[holds_data:]):
        return calls.deliver(native(body, reduction, False, axis)(data, indices, updates)[0], out)
    return run_into(out, native(body, reduction, holds_data, axis), data, indices, updates, array)


@shortcut("data", "indices", "updates")
def scatter_elements(
    data: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    axis: int = 0,
    *,
    reduction: Reduction = "none",
    out: Array | None = None,
) -> Array:
    """`data` with each update at its own coordinates, but with its index along `axis`.

    Updates to one place apply in order. With `out=data`, only the updates cost time.

    >>> scatter_elements([0, 0, 0], [2, 0, 2], [1, 2, 3], reduction="add")
    array([2, 0, 4])
    """
    return _scatter(_scatter_elements, data, indices, updates, axis, reduction, out)


@shortcut("data", "indices", "updates")
def scatter_nd(
    data: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    *,
    reduction: Reduction = "none",
    out: Array | None = None,
) -> Array:
    """`data` with `updates[i]` at `data[tuple(indices[i])]`, for each `i` in order.

    >>> scatter_nd([[0, 0], [0, 0]], [[1]], [[5, 6]])
    array([[0, 0],
           [5, 6]])
    """
    return _scatter(_scatter_nd, data, indices, updates, 0, reduction, out)
