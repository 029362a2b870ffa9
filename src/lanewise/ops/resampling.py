"""What interpolating operators share: their filters, and the planning of the resample kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lanewise.dtypes import FLOAT32, FLOAT64, DType
from lanewise.errors import LimitError
from lanewise.graph.compute import elementwise, layout_of
from lanewise.graph.dims import same
from lanewise.graph.operands import Operand, merged, reread, result, source, viewed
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


class Samples(NamedTuple):
    """Both tables are [taps, *a shape that broadcasts to the output's].

    The int32 positions must be valid.
    """

    axis: int
    positions: Tensor
    weights: Tensor | None = None


def _lower(out: Operand, x: Operand | Tensor, samples: list[Samples], *, nearby: bool) -> None:
    """The kernel sees the sampled axes of `x` first, and then those of the output, merged."""
    x, axes = source(x) if isinstance(x, Tensor) else x, [each.axis for each in samples]
    order = out.tensors[0].memory_order

    def lines(leaf: Tensor) -> Tensor:
        strides = [0 if axis in axes else step for axis, step in enumerate(leaf.strides)]
        return leaf.restride(out.shape, strides)

    def with_axes(line: Tensor, leaf: Tensor) -> Tensor:
        sampled = leaf.permute(axes)
        return line.restride((*sampled.shape, *line.shape), (*sampled.strides, *line.strides))

    firsts = viewed(samples, lambda table: table.select(0, 0).broadcast_to(out.shape))
    walked = out, [lines(leaf) for leaf in x.leaves], firsts
    out, starts, firsts = merged(viewed(walked, lambda tensor: tensor.permute(order)))
    views = {id(leaf): with_axes(line, leaf) for line, leaf in zip(starts, x.leaves, strict=True)}

    def taps(first: Any, table: Any) -> Any:
        return table and kernels.Taps(first, table.strides[0])

    samplings = [
        kernels.Sampling._make(
            [taps(first.positions, at), taps(first.weights, weights), at.shape[0]]
        )
        for first, (_, at, weights) in zip(firsts, samples, strict=True)
    ]
    launch(kernels.resample, out, x.viewed(lambda leaf: views[id(leaf)]), samplings, nearby=nearby)


def resample_axes(x: Tensor, samples: Sequence[Samples], *, nearby: bool = False) -> Tensor:
    """Weighted sums of the elements of `x` at the positions, in the weights' dtype.

    Several axes take one pass, and their tables must not change along the innermost axis of `x`.
    `nearby` hints that the positions of neighbouring outputs are at most 1 apart.
    """
    shape, weights = list(x.shape), samples[0].weights
    for axis, positions, _ in samples:
        if x.shape[axis] >= 1 << 31:
            raise LimitError(f"{x} has 2**31 or more positions to sample from")
        shape[axis] = positions.shape[axis + 1]
    out = empty(x.dtype if weights is None else weights.dtype, shape, layout_of(x))
    # A gather is fastest from the widest elements, so only whole vectors are converted on the way.
    is_gather = not same(samples[0].positions.strides[out.memory_order[-1] + 1], 0)
    defer(_lower, result(out), x if is_gather else reread(x), list(samples), nearby=nearby)
    return out


def resample(
    x: Tensor, axis: int, positions: Tensor, weights: Tensor | None = None, *, nearby: bool = False
) -> Tensor:
    """The same along one axis."""
    return resample_axes(x, [Samples(axis, positions, weights)], nearby=nearby)
