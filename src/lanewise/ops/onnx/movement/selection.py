"""Operators whose result's length depends on their input's values."""

import numpy as np

from lanewise.dtypes import BOOL, INT64, Array
from lanewise.graph import compute, known
from lanewise.graph.operands import Operand, merged, mutable, result, source
from lanewise.graph.plan import defer, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.kernels import nonzero as kernels
from lanewise.ops.checks import expect
from lanewise.ops.host import computed
from lanewise.ops.onnx.movement.gathers import gather
from lanewise.ops.registry import operator


def _count(total: Operand, mask: Operand) -> None:
    order = mask.tensors[0].memory_order
    launch(kernels.count_true, total, merged(mask.viewed(lambda tensor: tensor.permute(order))))


@operator("NonZero")
def nonzero(x: Tensor) -> Tensor:
    mask = compute.cast(x if x.rank else x.unsqueeze(0), BOOL)
    total = empty(INT64, [1])
    defer(_count, result(total), source(mask))
    out = empty(INT64, [x.rank, 0 if x.is_empty else known.scalar(total, "the count")])
    if x.rank:
        launch(kernels.list_true, mutable(out), source(mask))
    return out


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    is_mask = condition.dtype is BOOL and condition.rank == 1
    expect(is_mask, f"the condition must be a list of bool, but it is {condition}")
    x = compute.reshape(x, [x.size]) if axis is None else x
    return gather(x, nonzero(condition).select(0, 0), axis=axis or 0)


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x = compute.reshape(x, [x.size]) if axis is None else x
    axis = x.axis(axis or 0)

    def find(values: Array) -> list[Array]:
        if values.ndim > 1:  # slices are compared by the ranks of their elements
            ranks = np.unique(values, return_inverse=True)[1]
            values = ranks.reshape(len(values), -1) if values.size else np.zeros(len(values))
        _, first, inverse, counts = np.unique(
            values, True, True, True, axis=0 if values.ndim > 1 else None
        )
        order = np.arange(len(first)) if sorted else np.argsort(first)
        found = first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]
        return [part.astype(np.int64) for part in found]

    comparable = compute.cast(x, x.dtype.compute)
    first, inverse, counts = computed(find, comparable.move_axis(axis, 0))
    return gather(x, first, axis=axis), first, inverse, counts
