"""Operators on 8-bit tensors. Most work in float32, between conversions that fuse into them."""

from collections.abc import Callable, Sequence
from typing import Any

from lanewise.dtypes import FLOAT32
from lanewise.graph import known
from lanewise.graph.compute import elementwise
from lanewise.graph.tensor import Tensor
from lanewise.ops.attributes import forward
from lanewise.ops.checks import expect, floating
from lanewise.ops.microsoft.fused import plus
from lanewise.ops.onnx.elementwise import logic
from lanewise.ops.onnx.elementwise.activations import leaky_relu, sigmoid
from lanewise.ops.onnx.elementwise.arithmetic import add, multiply
from lanewise.ops.onnx.layers.pooling import (
    Ints,
    average_pool,
    global_average_pool,
    max_pool,
    mean_of_all_taps,
    pooling_window,
)
from lanewise.ops.onnx.layers.recurrent import lstm
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.onnx.movement.shapes import concat
from lanewise.ops.onnx.quantized.products import as_float, qlinear_conv, requantize
from lanewise.ops.onnx.quantized.quantization import (
    dequantize,
    dynamic_quantize,
    from_code,
    quantize,
)
from lanewise.ops.onnx.reductions.softmax import softmax
from lanewise.ops.products import matmul_integer
from lanewise.ops.registry import operator


def _like(x: Tensor, values: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """`values` quantized to the dtype of `x`."""
    return quantize(values, scale, zero or known.constant(0, x.dtype))


def _in_channel_order(
    function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int
) -> Tensor:
    axis = x.axis(-1 if channels_last else 1)
    return function(x.move_axis(axis, 1)).move_axis(1, axis)


def _unary(name: str, function: Callable[..., Tensor]) -> None:
    @operator(f"com.microsoft.{name}")
    def lower(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
        **attributes: Any,
    ) -> Tensor:
        return _like(
            x, forward(function, dequantize(x, x_scale, x_zero), **attributes), scale, zero
        )


def _binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(f"com.microsoft.{name}")
    def lower(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        return _like(
            a, function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero
        )


def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    """Unlike AveragePool's, its `count_include_pad` also counts what lies past the pads."""
    geometry: dict[str, Any]
    geometry = {"auto_pad": auto_pad, "ceil_mode": ceil_mode, "pads": pads, "strides": strides}

    def pooled(x: Tensor) -> Tensor:
        if count_include_pad:
            return mean_of_all_taps(x, pooling_window(x, kernel_shape, **geometry))
        return average_pool(x, kernel_shape=kernel_shape, **geometry)

    return _in_channel_order(pooled, x, channels_last)


def _global_average_pool(x: Tensor, *, channels_last: int = 0) -> Tensor:
    return _in_channel_order(global_average_pool, x, channels_last)


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    return softmax(x, axis=axis, flatten=opset < 13)


_binary("QLinearAdd", add)
_binary("QLinearMul", multiply)
_unary("QLinearAveragePool", _average_pool)
_unary("QLinearGlobalAveragePool", _global_average_pool)
_unary("QLinearLeakyRelu", leaky_relu)
_unary("QLinearSigmoid", sigmoid)
_unary("QLinearSoftmax", _softmax)


def _dequantized(triples: tuple[Tensor, ...]) -> list[Tensor]:
    expect(triples and len(triples) % 3 == 0, "each tensor needs a scale and a zero point")
    return [dequantize(*triples[first : first + 3]) for first in range(0, len(triples), 3)]


@operator("com.microsoft.QLinearConcat")
def qlinear_concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    return concat(*(quantize(x, scale, zero) for x in _dequantized(triples)), axis=axis)


@operator("com.microsoft.QLinearWhere")
def qlinear_where(condition: Tensor, *inputs: Tensor) -> Tensor:
    expect(len(inputs) == 8, f"it needs 9 inputs, but has {len(inputs) + 1}")
    return quantize(logic.where(condition, *_dequantized(inputs[:6])), *inputs[6:])


@operator("com.microsoft.QLinearConv")
def qlinear_conv_in_either_order(
    x: Tensor, *inputs: Tensor, channels_last: int = 0, **attributes: Any
) -> Tensor:
    return _in_channel_order(
        lambda t: forward(qlinear_conv, t, *inputs, **attributes), x, channels_last
    )


@operator("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(x: Tensor, **attributes: Any) -> Tensor:
    return _in_channel_order(lambda t: forward(max_pool, t, **attributes)[0], x, 1)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    return plus(as_float(matmul_integer(a, b, a_zero, b_zero), a_scale, b_scale), bias)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("com.microsoft.QGemm")
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Tensor:
    expect(a.rank == b.rank == 2, f"{a} and {b} must be matrices")
    a, b = a.permute([1, 0]) if transA else a, b.permute([1, 0]) if transB else b
    sums = plus(matmul_integer(a, b, a_zero, b_zero), bias)
    a_scale = multiply(a_scale, known.constant(alpha, FLOAT32))
    if scale is None:
        return as_float(sums, a_scale, b_scale)
    return requantize(sums, a_scale, b_scale, scale, zero or known.constant(0, a.dtype))


@operator("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Tensor, w: Tensor, r: Tensor, *inputs: Tensor | None, **attributes: Any
) -> tuple[Tensor, ...]:
    """Only the weights are quantized: the inputs and states keep all their precision."""
    expect(len(inputs) == 9 and all(inputs[5:]), "its weights need scales and zero points")

    def weights(codes: Tensor, *parameters: Any) -> Tensor:
        expect(codes.rank == 3, f"the weights {codes} must have rank 3")
        codes = codes.permute([0, 2, 1])
        scale, zero = (along(p, 0, 3).broadcast_to(codes.shape) for p in parameters)
        return elementwise(from_code, codes, scale, zero, dtype=floating(scale))

    return forward(
        lstm, x, weights(w, *inputs[5:7]), weights(r, *inputs[7:]), *inputs[:5], **attributes
    )
