"""Normalisation across batches, instances, groups and neighbouring channels."""

from collections.abc import Sequence

from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise, pad, reshape
from lanewise.graph.dims import smaller
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, fma, maths, minimum, where
from lanewise.ops.checks import expect, floating
from lanewise.ops.onnx.elementwise.arithmetic import power
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.onnx.reductions.layer_normalization import normalise
from lanewise.ops.onnx.reductions.reduce import (
    reduce_l1,
    reduce_l2,
    reduce_max,
    reduce_mean,
    reduce_sum_square,
)
from lanewise.ops.registry import operator


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    mean = reduce_mean(x, axes)
    return mean, reduce_mean(elementwise(lambda v, m: (v - m) * (v - m), x, mean), axes)


@operator("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    dtype, _, _ = floating(x).compute, floating(scale, bias), floating(mean, variance)
    shape = (x.shape[1:2] if spatial else x.shape[1:]) or (1,)
    for tensor in (scale, bias, mean, variance):
        expect(x.rank and tensor.shape == shape, f"{tensor} does not fit the channels of {x}")
    given = mean, variance
    scale, bias, mean, variance = (along(cast(t, dtype), 1, x.rank) for t in (scale, bias, *given))
    running: list[Tensor] = []
    if training_mode or outputs > 1:
        mean, variance = _moments(cast(x, dtype), [0, *range(1 + len(shape), x.rank)])
        for old, new in zip(given, (mean, variance), strict=True):
            running.append(
                elementwise(
                    lambda a, b: a * momentum + b.astype(a.dtype) * (1 - momentum),
                    old,
                    reshape(new, shape),
                )
            )
    factor = elementwise(lambda s, v: s / maths.sqrt(v + epsilon), scale, variance)
    return elementwise(lambda v, m, f, b: fma(v - m, f, b), x, mean, factor, bias), *running


@operator("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    floating(scale, bias)
    expect(
        x.rank >= 2 and num_groups > 0 and x.shape[1] % num_groups == 0,
        f"the channels of {x} do not make {num_groups} groups",
    )
    expect(
        scale.shape == bias.shape and scale.shape in [(x.shape[1],), (num_groups,)],
        f"{scale} and {bias} must have a value for each channel of {x}",
    )
    grouped = x.split_axis(1, [num_groups, x.shape[1] // num_groups])
    affine = (
        along(t.split_axis(0, [num_groups, t.size // num_groups]), 1, grouped.rank)
        for t in (scale, bias)
    )
    (out,) = normalise(grouped, range(2, grouped.rank), *affine, epsilon=epsilon)
    return reshape(out, x.shape)


@operator("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    floating(x, scale, bias)
    expect(
        x.rank >= 2 and scale.shape == bias.shape == x.shape[1:2],
        f"{scale} and {bias} must have a value for each channel of {x}",
    )
    affine = (along(tensor, 1, x.rank) for tensor in (scale, bias))
    return normalise(x, range(2, x.rank), *affine, epsilon=epsilon)[0]


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Tensor:
    """The last two attributes are those from before opset 9."""
    axes = range(x.rank) if across_channels else axes
    mean, variance = _moments(cast(x, floating(x).compute), axes)
    if not normalize_variance:
        return elementwise(Value.__sub__, x, mean)
    deviation = elementwise(lambda v: maths.sqrt(v) + epsilon, variance)
    return elementwise(lambda v, m, d: (v - m) / d, x, mean, deviation)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    expect(p in (1, 2), f"p must be 1 or 2, but it is {p}")
    dtype = floating(x).compute

    def ratio(value: Value, whole: Value) -> Value:
        return value / where(whole == 0, 1, whole)

    # Relative to the largest, no square overflows or vanishes.
    peak = reduce_max(elementwise(lambda v: minimum(abs(v), dtype.largest), x, dtype=dtype), [axis])
    relative = elementwise(ratio, x, peak, dtype=dtype)
    norm = (reduce_l1 if p == 1 else reduce_l2)(relative, [axis])
    return elementwise(ratio, relative, norm, dtype=x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    dtype = floating(x).compute
    expect(size > 0 and x.rank >= 2, f"{x} has no windows of {size} channels")
    before, after = (smaller(reach, x.shape[1]) for reach in ((size - 1) // 2, size // 2))
    borders = [(before, after) if axis == 1 else (0, 0) for axis in range(x.rank)]
    padded = pad(cast(x, dtype), borders, known.constant(0, dtype))
    windows = padded.restride((*x.shape, before + after + 1), (*padded.strides, padded.strides[1]))
    squares = reduce_sum_square(windows, [-1], keepdims=0)
    base = elementwise(lambda total: fma(total, alpha / size, bias), squares)
    if beta == 0.75:  # the default, and far cheaper than a general power
        return elementwise(lambda v, b: v / (maths.sqrt(b) * maths.sqrt(maths.sqrt(b))), x, base)
    return elementwise(lambda v, d: v / d, x, power(base, known.constant(beta, dtype)))
