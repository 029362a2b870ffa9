"""What interpolating operators share: their filters, and the planning of the resample kernel."""

from typing import Any

from lanewise.dtypes import FLOAT32, FLOAT64, DType
from lanewise.errors import LimitError
from lanewise.graph.compute import elementwise, layout_of
from lanewise.graph.operands import merged, result, viewed
from lanewise.graph.plan import defer, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, clamp, maths, maximum, where
from lanewise.kernels import resample as kernels


def triangle(distance: Value) -> Value:
    """The weight of a sample at this distance, in linear interpolation."""
    return maximum(1 - abs(distance), 0)


def cubic(distance: Value, a: float) -> Value:
    """The same in Keys's cubic interpolation."""
    d = abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (d - 1) * (d - 2) * (d - 2)
    return where(d < 1, near, where(d < 2, far, 0))


def within(position: Value, length: Value) -> Value:
    """The nearest valid position. NaN gives 0."""
    return clamp(where(position > 0, position, 0), 0, length - 1)


def weight_dtype(dtype: DType) -> DType:
    """A float that holds every value of `dtype`, or nearly."""
    return dtype.compute if dtype.is_float else FLOAT32 if dtype.bits <= 16 else FLOAT64


def narrowed(x: Tensor, dtype: DType) -> Tensor:
    """Interpolated values as `dtype`: integers round to nearest and saturate."""
    if x.dtype is dtype:
        return x
    if dtype.is_float:
        return elementwise(lambda v: v, x, dtype=dtype)
    return elementwise(lambda v: maths.rint(v).astype(dtype, saturate=True), x, dtype=dtype)


def _lower(tables: list[Any], steps: list[Any], *line: Any, taps: Any, nearby: bool) -> None:
    order = tables[0].target.memory_order
    out, lines, *firsts = merged(viewed(tables, lambda tensor: tensor.permute(order)))
    positions, weights, *_ = *map(kernels.Taps, firsts, steps), None
    launch(kernels.resample, out, lines, *line, positions, weights, taps, nearby=nearby)


def resample(
    x: Tensor, axis: int, positions: Tensor, weights: Tensor | None = None, *, nearby: bool = False
) -> Tensor:
    """Weighted sums of the elements of `x` at `positions` along `axis`, in the weights' dtype.

    Both tables are [taps, *a shape that broadcasts to the output's]. The int32 positions must be
    valid. `nearby` hints that those of neighbouring outputs are at most 1 apart.
    """
    if x.shape[axis] >= 1 << 31:
        raise LimitError(f"{x} has 2**31 or more positions to sample from")
    shape = (*x.shape[:axis], positions.shape[axis + 1], *x.shape[axis + 1 :])
    out = empty(x.dtype if weights is None else weights.dtype, shape, layout_of(x))
    tables = [positions] if weights is None else [positions, weights]
    firsts = [table.select(0, 0).broadcast_to(shape) for table in tables]
    operands = [result(out), x.slice(axis, 0, 1).broadcast_to(shape), *firsts]
    steps, taps = [table.strides[0] for table in tables], positions.shape[0]
    defer(_lower, operands, steps, x.shape[axis], x.strides[axis], taps=taps, nearby=nearby)
    return out
