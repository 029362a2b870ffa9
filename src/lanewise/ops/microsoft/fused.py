"""Operators that stand for a few of the standard's in a row."""

from collections.abc import Mapping, Sequence
from typing import Any

from lanewise.dtypes import FLOAT32, INT32
from lanewise.errors import UnsupportedError, quote
from lanewise.graph import known
from lanewise.graph.compute import elementwise, iota
from lanewise.graph.tensor import Tensor
from lanewise.ops.attributes import forward
from lanewise.ops.checks import expect, floating
from lanewise.ops.convolution import conv
from lanewise.ops.onnx.elementwise.activations import gelu, swish
from lanewise.ops.onnx.elementwise.arithmetic import add, multiply
from lanewise.ops.onnx.movement.gathers import gather
from lanewise.ops.onnx.reductions.layer_normalization import normalise
from lanewise.ops.onnx.reductions.normalization import group_normalization
from lanewise.ops.onnx.reductions.reduce import reduce_sum
from lanewise.ops.products import gemm, matmul
from lanewise.ops.registry import find, operator

# The activations that can be fused, and the names of their parameters.
_PARAMETERS = {
    "Celu": ("alpha",),
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "ParametricSoftplus": ("alpha", "beta"),
    "ScaledTanh": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "ThresholdedRelu": ("alpha",),
} | dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ())


def plus(x: Tensor, addend: Tensor | None) -> Tensor:
    """`x` with an optional input added, which may not widen its shape."""
    return x if addend is None else add(x, addend.broadcast_to(x.shape))


def _activated(x: Tensor, name: str, parameters: Mapping[str, float | None]) -> Tensor:
    if name and name not in _PARAMETERS:
        raise UnsupportedError(f"the fused activation {quote(name)} is not supported")
    given = {
        key: parameters[key] for key in _PARAMETERS.get(name, ()) if parameters.get(key) is not None
    }
    out: Tensor = find(name or "Identity").lower(x, **given)
    return out


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(plus(x, bias))


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(plus(x, bias), approximate="tanh")


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@operator("com.microsoft.BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    expect(x.rank and x.shape[-1] % 2 == 0, f"the last axis of {x} has no halves")
    halves = plus(x, bias).split_axis(-1, [2, x.shape[-1] // 2])
    return multiply(halves.select(-2, 0), gelu(halves.select(-2, 1)))


@operator("com.microsoft.BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return add(plus(x, bias), skip)


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    transBatchA: int = 0,  # noqa: N803
    transBatchB: int = 0,  # noqa: N803
) -> Tensor:
    def transposed(x: Tensor, matrix: int, batch: int) -> Tensor:
        x = x.move_axis(0, -2) if batch and x.rank > 2 else x
        return x.move_axis(-1, -2) if matrix and x.rank > 1 else x

    floating(a, b)
    out = matmul(transposed(a, transA, transBatchA), transposed(b, transB, transBatchB))
    return out if alpha == 1 else elementwise(lambda v: v * alpha, out)


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Tensor:
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    out = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(out, activation, parameters)


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    parameters = dict(zip(_PARAMETERS.get(activation, ()), activation_params, strict=False))
    return _activated(plus(forward(conv, x, w, bias, **attributes), addend), activation, parameters)


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    axes, statistics = range(x.axis(axis), x.rank), FLOAT32 if outputs > 1 else None
    return normalise(
        x, axes, scale, epsilon=epsilon, centre=False, dtype=floating(scale), statistics=statistics
    )


def _skip_normalise(
    x: Tensor,
    skip: Tensor,
    bias: Tensor | None,
    *affine: Tensor | None,
    epsilon: float,
    centre: bool,
    outputs: int,
) -> tuple[Tensor, ...]:
    floating(x, skip, bias, *affine)
    summed, axes = plus(plus(x, bias), skip), [x.axis(-1)]
    (out,) = normalise(summed, axes, *affine, epsilon=epsilon, centre=centre)
    if outputs == 1:
        return (out,)
    # Models ask for the sum and skip the statistics between, whose own step is then dropped.
    *mean, inverse = normalise(summed, axes, epsilon=epsilon, centre=centre, statistics=FLOAT32)[1:]
    zeros = known.constant(0, FLOAT32).broadcast_to(inverse.shape)
    return out, mean[0] if centre else zeros, inverse, summed


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    return _skip_normalise(
        x, skip, bias, gamma, beta, epsilon=epsilon, centre=True, outputs=outputs
    )


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    return _skip_normalise(x, skip, bias, gamma, epsilon=epsilon, centre=False, outputs=outputs)


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    expect(tokens.rank == token_table.rank == 2, f"{tokens} and {token_table} must have rank 2")
    expect(bool(segments) == bool(segment_table), "segments and their table must come together")
    summed = plus(
        gather(token_table, tokens), gather(position_table, positions or iota(tokens.shape[1]))
    )
    if segments and segment_table:
        summed = plus(summed, gather(segment_table, segments))
    present = (mask or known.constant(0, INT32)).broadcast_to(tokens.shape)
    lengths = reduce_sum(elementwise(lambda m: m == 1, present, dtype=INT32), [1], keepdims=0)
    return normalise(summed, [2], gamma, beta, epsilon=epsilon)[0], lengths, summed


@operator("com.microsoft.GroupNorm")
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    axis = x.axis(-1 if channels_last else 1)
    out = group_normalization(x.move_axis(axis, 1), gamma, beta, num_groups=groups, epsilon=epsilon)
    return (swish(out) if activation else out).move_axis(1, axis)
