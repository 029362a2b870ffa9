"""ScatterElements, ScatterND and TensorScatter."""

from lanewise.dtypes import INT64
from lanewise.errors import quote
from lanewise.graph import known
from lanewise.graph.tensor import Tensor, dense_strides
from lanewise.ops.caches import written_at
from lanewise.ops.checks import expect, same_dtype
from lanewise.ops.registry import operator
from lanewise.ops.scattering import Scatter


def _check_types(data: Tensor, indices: Tensor, updates: Tensor) -> None:
    same_dtype(data, updates)
    is_index = indices.dtype.kind == "int" and indices.dtype.bits >= 32
    expect(is_index, f"indices must be int32 or int64, but they are {indices}")
    expect(data.rank and indices.rank, f"data {data} and indices {indices} must have axes")


def by_elements(data: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Scatter:
    _check_types(data, indices, updates)
    axis = data.axis(axis)
    expect(
        indices.shape == updates.shape, f"indices {indices} and updates {updates} differ in shape"
    )
    expect(
        indices.rank == data.rank
        and all(a == axis or indices.shape[a] <= data.shape[a] for a in range(data.rank)),
        f"indices {indices} must fit in data {data}, except along axis {axis}",
    )
    return Scatter(data, updates, [indices], range(axis, axis + 1), range(axis, axis + 1))


def by_tuples(data: Tensor, indices: Tensor, updates: Tensor) -> Scatter:
    _check_types(data, indices, updates)
    depth = int(indices.shape[-1])
    expect(
        depth <= data.rank,
        f"the last dimension of indices {indices} is {depth}, but data {data} has rank {data.rank}",
    )
    shape = (*indices.shape[:-1], *data.shape[depth:])
    expect(
        updates.shape == shape,
        f"data {data} and indices {indices} need updates of shape {list(shape)}, not {updates}",
    )
    if indices.is_contiguous:  # with the depth as a constant, loads need not gather
        fixed = (*indices.shape[:-1], depth)
        indices = indices.restride(fixed, dense_strides(fixed))
    ones = [1] * (data.rank - depth)
    columns = [indices.slice(-1, n, 1).split_axis(-1, ones) for n in range(depth)]
    return Scatter(data, updates, columns, range(depth), range(indices.rank - 1))


@operator("ScatterElements", "Scatter")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return by_elements(data, indices, updates, axis).apply(reduction)


@operator("ScatterND")
def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    return by_tuples(data, indices, updates).apply(reduction)


@operator("TensorScatter")
def tensor_scatter(
    past: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = past.axis(axis)
    expect(mode in ("linear", "circular"), f"mode cannot be {quote(mode)}")
    expect(axis > 0, "axis cannot be 0, the batch")
    starts = write_indices or known.constant(0, INT64).broadcast_to(past.shape[:1])
    expect(
        starts.dtype is INT64 and starts.shape == past.shape[:1],
        f"write_indices {starts} must have an int64 for each of the batch of {past}",
    )
    return written_at(past, update, starts, axis, circular=mode == "circular")
