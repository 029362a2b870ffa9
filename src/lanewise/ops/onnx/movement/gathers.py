"""Operators that read at positions which other tensors give."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lanewise.dtypes import INT64, UINT64, Array
from lanewise.graph import known
from lanewise.graph.compute import elementwise, iota, layout_of
from lanewise.graph.dims import LARGEST_SIZE, Size, same
from lanewise.graph.operands import Operand, merged, result, source, viewed
from lanewise.graph.plan import defer, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Span, Value, any_lane, require, where
from lanewise.kernels import gather as kernels
from lanewise.kernels.views import SpanAware
from lanewise.ops.checks import expect, numeric
from lanewise.ops.registry import operator
from lanewise.ops.rows import at_most

_SHORT_ROW = 8


def _lower(
    out: Operand, data: Tensor, indices: Sequence[Operand], axes: Sequence[tuple[Size, Size]]
) -> None:
    assert out.target is not None
    order = out.target.memory_order
    out, data, indices = merged(viewed((out, data, indices), lambda t: t.permute(order)))
    # A gather takes as long with few of its lanes in use, so a short row is better read singly.
    varies = any(not same(t.strides[-1], 0) for index in indices for t in index.leaves)
    singly = varies and at_most(out.shape[-1], _SHORT_ROW)
    launch(kernels.gather, out, data, indices, axes, singly=singly)


def gathered(
    data: Tensor,
    indices: Mapping[int, Tensor],
    shape: Sequence[Size],
    strides: Sequence[Size],
    order: Sequence[int] | None = None,
) -> Tensor:
    """`strides` walk `data` along `shape`; `indices`, by axis of `data`, broadcast to `shape`."""
    for index in indices.values():
        is_index = index.dtype.is_integer and index.dtype is not UINT64
        expect(is_index, f"indices must be int32 or int64, but they are {index}")
    out = empty(data.dtype, shape, order)
    operands = [source(index.broadcast_to(shape)) for index in indices.values()]
    axes = [(data.shape[axis], data.strides[axis]) for axis in indices]
    defer(_lower, result(out), data.restride(shape, strides), operands, axes)
    return out


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector` with axes of length 1 after it, so that it broadcasts from `axis` of `rank` on."""
    for _ in range(rank - axis - vector.rank):
        vector = vector.unsqueeze(-1)
    return vector


@operator("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = data.axis(axis)
    length = data.shape[axis]
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    strides = (*data.strides[:axis], *[0] * indices.rank, *data.strides[axis + 1 :])

    def position(index: Size) -> Size:
        in_range = -length <= index < length
        expect(in_range, f"index {index} is out of range for axis {axis} of {data}")
        return index + length if index < 0 else index

    if (at_hand := known.sizes_at_hand(indices)) and len(at_hand) == 1:
        return data.restride(shape, strides, position(at_hand[0]) * data.strides[axis])
    order = layout_of(data) if indices.rank == 1 and not known.is_constant(data) else None
    out = gathered(data, {axis: along(indices, axis, len(shape))}, shape, strides, order)

    def of_sizes(sizes: Array, chosen: Array) -> Any:
        positions = np.array([int(position(index)) for index in chosen.flat], np.intp)
        return np.take(sizes, positions.reshape(chosen.shape), axis)

    return known.with_sizes(out, of_sizes, data, indices)


@operator("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = data.axis(axis)
    fits = indices.rank == data.rank and all(
        indices.shape[other] <= data.shape[other] for other in range(data.rank) if other != axis
    )
    expect(fits, f"indices {indices} must have the rank of {data}, and fit it off axis {axis}")
    strides = [0 if other == axis else stride for other, stride in enumerate(data.strides)]
    return gathered(data, {axis: indices}, indices.shape, strides, layout_of(indices))


@operator("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = batch_dims
    expect(
        0 <= batch < min(data.rank, indices.rank) and indices.shape[-1] <= data.rank - batch,
        f"indices {indices} do not address {data} after {batch} batch axes",
    )
    expect(
        all(data.shape[axis] in (1, indices.shape[axis]) for axis in range(batch)),
        f"the first {batch} axes of {data} and of indices {indices} differ",
    )
    depth = int(indices.shape[-1])
    shape = (*indices.shape[:-1], *data.shape[batch + depth :])
    strides = (
        *data.strides[:batch],
        *[0] * (indices.rank - 1 - batch),
        *data.strides[batch + depth :],
    )
    columns = {batch + k: along(indices.select(-1, k), 0, len(shape)) for k in range(depth)}
    return gathered(data, columns, shape, strides)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    batch_axis, time_axis = x.axes([batch_axis, time_axis])
    expect(
        lengths.dtype.is_integer and lengths.shape == (x.shape[batch_axis],),
        f"sequence_lens {lengths} must have an integer for each of the batch of {x}",
    )

    @SpanAware
    def mirrored(time: Value, length: Value, longest: Value, span: Span) -> Value:
        length = length.astype(INT64)
        wrong = span.mask & ((length < 0) | (length > longest))
        require(~any_lane(wrong), "a sequence length is not between 0 and {}", longest[0])
        return where(time < length, length - 1 - time, time)

    steps = x.shape[time_axis]
    times = along(iota(steps), time_axis, x.rank)
    positions = elementwise(mirrored, times, along(lengths, batch_axis, x.rank), steps)
    return gather_elements(x, positions.broadcast_to(x.shape), axis=time_axis)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    numeric(indices), numeric(depth)
    axis, count = indices.axis(axis, extra=1), known.scalar(depth, "depth")
    expect(0 <= count < LARGEST_SIZE, f"depth cannot be {count}")
    count = count if depth.dtype.is_integer else int(count)
    expect(values.shape == (2,), f"values must hold the off and the on value, but it is {values}")

    def choose(off: Value, on: Value, index: Value, position: Value, length: Value) -> Value:
        index = index.astype(INT64, saturate=True)
        return where((index == position) | (index == position - length), on, off)

    positions = along(iota(count), axis, indices.rank + 1)
    off, on = values.select(0, 0), values.select(0, 1)
    return elementwise(choose, off, on, indices.unsqueeze(axis), positions, count)
