"""Convolutions and matrix products."""

from collections.abc import Callable
from typing import Any

from lanewise.dtypes import FLOAT32, INT16, INT32, INT64, DType
from lanewise.errors import UnsupportedError
from lanewise.graph import known
from lanewise.graph.compute import cast, reshape
from lanewise.graph.dims import ceil_div, hint
from lanewise.graph.tensor import Tensor
from lanewise.kernels.fixed_point.multiplier import Multiplier
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops.checks import expect
from lanewise.ops.convolution import conv, conv_integer
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.layers.transposed_convolution import conv_transpose
from lanewise.ops.products import matmul, matmul_integer
from lanewise.ops.tflite.builtin import Stored, builtin, stored
from lanewise.ops.tflite.hybrid import scaled_sums
from lanewise.ops.tflite.scaling import (
    UNBOUNDED,
    activated,
    dequantize,
    extent,
    requantize_sums,
)

NCHW, NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
# The sums of products of an input and weights, channels last. Integers come with their zero
# points and the sums' type.
Sums = Callable[..., Tensor]


def auto_pad(padding: str) -> str:
    expect(padding in ("SAME", "VALID"), f"its padding is {padding}, which is not defined")
    return "SAME_UPPER" if padding == "SAME" else "VALID"


def _total_type(x: Stored, bias: Stored | None, bias_type: str) -> DType:
    if x.dtype is not INT16:
        expect(bias is None or bias.dtype is INT32, f"the bias must be int32, but it is {bias}")
        return INT32
    return INT32 if (bias.dtype is INT32 if bias else bias_type == "INT32") else INT64


def _per_map(bias: Tensor, sums: Tensor) -> Tensor:
    maps = sums.shape[-1]
    expect(bias.size == maps, f"the bias {bias} does not fit {maps} output channels")
    return reshape(bias, [maps])


def _biased(sums: Tensor, bias: Stored | None, activation: str) -> Tensor:
    if bias is not None:
        sums = add(sums, _per_map(cast(dequantize(bias), sums.dtype), sums))
    return activated(sums, activation)


def layer(
    sums: Sums,
    x: Stored,
    w: Stored,
    bias: Stored | None,
    out: TensorSpec,
    activation: str = "NONE",
    bias_type: str = "",
) -> Tensor:
    """Sums of products, with the bias, the change of scale and the activation."""
    if x.dtype.is_float:
        return _biased(sums(x, cast(dequantize(w), x.dtype)), bias, activation)
    expect(x.q.is_quantized and w.q.is_quantized, f"{x} and {w} must both be quantized")
    zeros = known.constant(x.q.zero, x.dtype), known.constant(w.q.zero, w.dtype)
    y = sums(x, w, *zeros, dtype=_total_type(x, bias, bias_type))
    maps, offsets = y.shape[-1], bias and _per_map(bias, y)
    product = x.q.scale * w.q.channel_scales(maps)
    fixed = isinstance(w.size, int) and isinstance(maps, int)
    bound = hint(w.size) // max(hint(maps), 1) * extent(x) * extent(w) if fixed else UNBOUNDED
    by = Multiplier.of(product / out.scale)
    return requantize_sums(y, by, out, activation, bias=offsets, bound=bound)


def _convolution(order: tuple[int, ...], **attributes: Any) -> Sums:
    """`order` turns the weights into [maps, channels of a group, height, width]."""

    def sums(x: Tensor, w: Tensor, *zeros: Tensor, **total: Any) -> Tensor:
        expect(x.rank == w.rank == 4 and not w.is_empty, f"{x} and the weights {w} need rank 4")
        w = w.permute(order)
        lower: Sums = conv_integer if zeros else conv
        group = int(x.shape[3]) // int(w.shape[1])
        return lower(x.permute(NCHW), w, *zeros, group=group, **attributes, **total).permute(NHWC)

    return sums


def _convolution_builtin(name: str, order: tuple[int, ...]) -> None:
    @builtin(name)
    def lower(
        x: Stored,
        w: Stored,
        bias: Stored | None = None,
        *,
        out: TensorSpec,
        padding: str,
        stride_h: int,
        stride_w: int,
        dilation_h_factor: int,
        dilation_w_factor: int,
        activation: str,
        quantized_bias_type: str = "",
    ) -> Tensor:
        sums = _convolution(
            order,
            auto_pad=auto_pad(padding),
            strides=(stride_h, stride_w),
            dilations=(dilation_h_factor, dilation_w_factor),
        )
        return layer(sums, x, w, bias, out, activation, quantized_bias_type)


_convolution_builtin("CONV_2D", NCHW)
_convolution_builtin("DEPTHWISE_CONV_2D", (3, 0, 1, 2))


@builtin("TRANSPOSE_CONV")
def transpose_conv(
    shape: Stored,
    w: Stored,
    x: Stored,
    bias: Stored | None = None,
    *,
    out: TensorSpec,
    padding: str,
    stride_h: int,
    stride_w: int,
    activation: str,
    quantized_bias_type: str,
) -> Tensor:
    asked, strides = known.sizes(shape, "the output's shape"), (stride_h, stride_w)
    if len(asked) == w.rank == 4 and asked[3] != w.shape[0]:
        asked = list(out.shape)  # TFLite Micro never reads the input, so its models may not fill it
    expect(len(asked) == x.rank == w.rank == 4, f"{x}, {w} and the shape {asked} need rank 4")
    expect(min(strides) > 0, f"its strides must be positive, but they are {list(strides)}")
    before, after, extra = [], [], []
    for size, given, kernel, stride in zip(
        asked[1:3], x.shape[1:3], w.shape[1:3], strides, strict=True
    ):
        # The padding is that of the convolution which this one reverses.
        reached = size if auto_pad(padding) != "VALID" else size - kernel + 1
        before.append(int(max((ceil_div(reached, stride) - 1) * stride + kernel - size, 0)) // 2)
        spare = int((given - 1) * stride + kernel - before[-1] - size)
        after.append(max(spare, 0))
        extra.append(max(-spare, 0))

    def sums(x: Tensor, w: Tensor, *zeros: Tensor, **total: Any) -> Tensor:
        named: dict[str, Any] = dict(zip(("x_zero_point", "w_zero_point"), zeros, strict=False))
        return conv_transpose(
            x.permute(NCHW),
            w.permute((3, 0, 1, 2)),
            strides=strides,
            pads=before + after,
            output_padding=extra,
            **named,
            **total,
        ).permute(NHWC)

    return layer(sums, x, w, bias, out, activation)


def _product(a: Tensor, b: Tensor, *zeros: Tensor, **total: Any) -> Tensor:
    return matmul_integer(a, b, *zeros, **total) if zeros else matmul(a, b)


def dense_sums(x: Tensor, w: Tensor, *zeros: Tensor, **total: Any) -> Tensor:
    """For weights of shape [maps, depth]."""
    return _product(x, w.permute((1, 0)), *zeros, **total)


@builtin("FULLY_CONNECTED")
def fully_connected(
    x: Stored,
    w: Stored,
    bias: Stored | None = None,
    *,
    out: TensorSpec,
    activation: str = "NONE",
    weights_format: str = "DEFAULT",
    keep_num_dims: bool = False,
    quantized_bias_type: str = "",
) -> Tensor:
    if weights_format != "DEFAULT":
        raise UnsupportedError(f"weights in the format {weights_format} are not supported")
    fits = w.rank == 2 and w.shape[1] != 0 and x.size % w.shape[1] == 0
    expect(fits, f"the weights {w} do not fit {x}")

    rows = stored(x if keep_num_dims else reshape(x, (x.size // w.shape[1], w.shape[1])), x.q)
    if x.dtype is FLOAT32 and w.q.is_quantized and x.rank and (sums := scaled_sums(rows, w)):
        return _biased(sums, bias, activation)
    return layer(dense_sums, rows, w, bias, out, activation, quantized_bias_type)


@builtin("BATCH_MATMUL")
def batch_matmul(
    a: Stored, b: Stored, *, out: TensorSpec, adjoint_lhs: bool = False, adjoint_rhs: bool = False
) -> Tensor:
    expect(min(a.rank, b.rank) >= 2, f"{a} and {b} must have rank 2 or more")

    def sums(a: Tensor, b: Tensor, *zeros: Tensor, **total: Any) -> Tensor:
        a, b = a.move_axis(-1, -2) if adjoint_lhs else a, b.move_axis(-1, -2) if adjoint_rhs else b
        return _product(a, b, *zeros, **total)

    return layer(sums, a, b, None, out)
