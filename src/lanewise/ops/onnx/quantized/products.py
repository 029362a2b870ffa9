"""Products of quantized tensors: exact integer sums, and one scaling that fuses into them."""

from collections.abc import Sequence

from lanewise.dtypes import FLOAT32
from lanewise.graph.compute import cast, elementwise
from lanewise.graph.tensor import Tensor
from lanewise.ops.checks import expect, floating, same_dtype
from lanewise.ops.convolution import conv_integer
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.quantized.quantization import from_code, per_axis, quantize, to_code
from lanewise.ops.products import matmul, matmul_integer
from lanewise.ops.registry import operator


def requantize(
    sums: Tensor, a_scale: Tensor, b_scale: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    """Integer sums of products as codes. The operands' scales broadcast to the sums."""
    floating(a_scale), floating(b_scale), floating(scale)
    expect(scale.size == zero.size == 1, f"the output needs one scale, not {scale} and {zero}")
    factor = elementwise(
        lambda a, b, y: a * b / y, a_scale, b_scale, scale.permute([]), dtype=FLOAT32
    )
    dtype = zero.dtype
    expect(dtype.is_integer, f"the output's zero point must be an integer, but it is {zero}")
    return elementwise(
        lambda total, by, base: to_code(total.astype(FLOAT32) * by, base, dtype),
        sums,
        factor.broadcast_to(sums.shape),
        zero.permute([]),
        dtype=dtype,
    )


def _by_row(parameter: Tensor) -> Tensor:
    return (
        parameter.permute([])
        if parameter.size == 1
        else parameter.unsqueeze(1)
        if parameter.rank == 1
        else parameter
    )


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    same_dtype(a, a_zero), same_dtype(b, b_zero)
    a_scale, b_scale = _by_row(a_scale), b_scale.permute([]) if b_scale.size == 1 else b_scale
    if a.dtype.is_integer and b.dtype.is_integer and zero.dtype.is_integer:
        return requantize(matmul_integer(a, b, a_zero, b_zero), a_scale, b_scale, scale, zero)
    left = elementwise(from_code, a, a_scale, _by_row(a_zero), dtype=FLOAT32)
    right = elementwise(from_code, b, b_scale, b_zero, dtype=FLOAT32)
    return quantize(matmul(left, right), cast(scale, FLOAT32), zero)


@operator("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    expect(x_scale.size == 1, f"the input needs one scale, but has {x_scale}")
    sums = conv_integer(
        x,
        w,
        x_zero,
        w_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        sums = add(sums, per_axis(bias, sums, 1))
    return requantize(sums, x_scale.permute([]), per_axis(w_scale, sums, 1), scale, zero)


def as_float(sums: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """Integer sums of products as the real numbers that they stand for."""
    dtype = floating(a_scale, b_scale)
    scales = (t.permute([]) if t.size == 1 else t for t in (a_scale, b_scale))
    factor = elementwise(lambda a, b: a * b, *scales, dtype=FLOAT32).broadcast_to(sums.shape)
    return elementwise(lambda total, by: total.astype(FLOAT32) * by, sums, factor, dtype=dtype)
