"""Convolutions and matrix products."""

from collections.abc import Callable, Sequence
from typing import Any

from lanewise.dtypes import FLOAT32, INT16, INT32, INT64, DType
from lanewise.errors import UnsupportedError
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise, reshape
from lanewise.graph.dims import Size, ceil_div, hint
from lanewise.graph.tensor import Tensor
from lanewise.kernels.fixed_point.multiplier import Multiplier
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops.checks import expect
from lanewise.ops.convolution import conv, conv_integer
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.layers.transposed_convolution import conv_transpose
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.products import matmul, matmul_integer
from lanewise.ops.tflite.builtin import Stored, builtin, custom, stored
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
    maps_axis: int = 0,
) -> Tensor:
    """Sums of products, with the bias, the change of scale and the activation.

    `maps_axis` is the axis of the weights that runs along the output's channels.
    """
    if x.dtype.is_float:
        return _biased(sums(x, cast(dequantize(w), x.dtype)), bias, activation)
    expect(x.q.is_quantized and w.q.is_quantized, f"{x} and {w} must both be quantized")
    count, axis = len(w.q.scales), w.q.axis
    if count > 1 and 0 <= axis < w.rank and axis != w.axis(maps_axis) and w.shape[axis] == count:
        raise UnsupportedError(f"quantized_dimension {axis} of {w} is not that of its outputs")
    w.q.channel_scales(w.shape[w.axis(maps_axis)])  # a check
    zeros = known.constant(x.q.zero, x.dtype), known.constant(w.q.zeros, w.dtype)
    y = sums(x, w, *zeros, dtype=_total_type(x, bias, bias_type))
    maps, offsets = y.shape[-1], bias and _per_map(bias, y)
    product = x.q.scale * w.q.channel_scales(maps)
    fixed = isinstance(w.size, int) and isinstance(maps, int)
    bound = hint(w.size) // max(hint(maps), 1) * extent(x) * extent(w) if fixed else UNBOUNDED
    by = Multiplier.of(product / out.scale)
    return requantize_sums(y, by, out, activation, bias=offsets, bound=bound)


def _convolution(order: tuple[int, ...], **attributes: Any) -> Sums:
    """`order` turns the weights into [maps, channels of a group, *kernel]."""

    def sums(x: Tensor, w: Tensor, *zeros: Tensor, **total: Any) -> Tensor:
        rank = len(order)
        expect(x.rank == w.rank == rank and not w.is_empty, f"{x} and {w} need rank {rank}")
        w = w.permute(order)
        lower: Sums = conv_integer if zeros else conv
        group = int(x.shape[-1]) // int(w.shape[1])
        planes = lower(x.move_axis(-1, 1), w, *zeros, group=group, **attributes, **total)
        return planes.move_axis(1, -1)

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
        return layer(sums, x, w, bias, out, activation, quantized_bias_type, order[0])


_convolution_builtin("CONV_2D", NCHW)
_convolution_builtin("DEPTHWISE_CONV_2D", (3, 0, 1, 2))


def _transposed(
    order: tuple[int, ...],
    asked: Sequence[Size],
    padding: str,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
) -> Sums:
    """`order` turns the weights into [channels, maps, *kernel]. `asked` is the output's shape."""

    def sums(x: Tensor, w: Tensor, *zeros: Tensor, **total: Any) -> Tensor:
        rank = len(order)
        expect(len(asked) == x.rank == w.rank == rank, f"{x}, {w} and {asked} need rank {rank}")
        expect(min(strides) > 0, f"its strides must be positive, but they are {list(strides)}")
        w, before, after, extra = w.permute(order), [], [], []
        for size, given, taps, stride, dilation in zip(
            asked[1:-1], x.shape[1:-1], w.shape[2:], strides, dilations, strict=True
        ):
            # The padding is that of the convolution which this one reverses.
            kernel = (taps - 1) * dilation + 1
            reached = size if auto_pad(padding) != "VALID" else size - kernel + 1
            before.append(
                int(max((ceil_div(reached, stride) - 1) * stride + kernel - size, 0)) // 2
            )
            spare = int((given - 1) * stride + kernel - before[-1] - size)
            after.append(max(spare, 0))
            extra.append(max(-spare, 0))
        if zeros and zeros[1].rank:  # the phases can only be padded with one zero point
            centres = along(zeros[1], 1, rank)
            w = elementwise(lambda v, z: v.astype(INT32) - z.astype(INT32), w, centres, dtype=INT32)
            zeros = zeros[0], known.constant(0, INT32)
        named: dict[str, Any] = dict(zip(("x_zero_point", "w_zero_point"), zeros, strict=False))
        return conv_transpose(
            x.move_axis(-1, 1),
            w,
            strides=strides,
            dilations=dilations,
            pads=before + after,
            output_padding=extra,
            **named,
            **total,
        ).move_axis(1, -1)

    return sums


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
    asked = known.sizes(shape, "the output's shape")
    if len(asked) == w.rank == 4 and asked[3] != w.shape[0]:
        asked = list(out.shape)  # TFLite Micro never reads the input, so its models may not fill it
    sums = _transposed((3, 0, 1, 2), asked, padding, (stride_h, stride_w), (1, 1))
    return layer(sums, x, w, bias, out, activation, quantized_bias_type)


@custom("Convolution2DTransposeBias")
def transpose_conv_with_bias(
    x: Stored,
    w: Stored,
    bias: Stored,
    *,
    out: TensorSpec,
    padding: str,
    stride_h: int,
    stride_w: int,
    activation: str,
) -> Tensor:
    """MediaPipe's. LiteRT takes the output's size from the file, and MediaPipe works it out."""
    expect(x.rank == w.rank == 4, f"{x} and the weights {w} need rank 4")
    strides, lengths = (stride_h, stride_w), []
    expect(min(strides) > 0, f"its strides must be positive, but they are {list(strides)}")
    for size, kernel, stride in zip(x.shape[1:3], w.shape[1:3], strides, strict=True):
        border = max(kernel - (size - 1) % stride - 1, 0) if auto_pad(padding) != "VALID" else 0
        lengths.append((size - 1) * stride + kernel - border)
    if len(out.shape) == 4 and x.shape[1:3] == x.q.shape[1:3]:
        lengths = list(out.shape[1:3])
    sums = _transposed((3, 0, 1, 2), [x.shape[0], *lengths, w.shape[0]], padding, strides, (1, 1))
    return layer(sums, x, w, bias, out, activation)


def _volume_builtin(name: str) -> None:
    @builtin(name)
    def lower(
        *inputs: Stored | None,
        out: TensorSpec,
        padding: str,
        stride_d: int,
        stride_h: int,
        stride_w: int,
        dilation_d_factor: int,
        dilation_h_factor: int,
        dilation_w_factor: int,
        activation: str,
    ) -> Tensor:
        """The weights are [*kernel, channels, maps], and the other way round if transposed."""
        strides, order = (stride_d, stride_h, stride_w), (4, 3, 0, 1, 2)
        dilations = dilation_d_factor, dilation_h_factor, dilation_w_factor
        count = 2 if name == "CONV_3D" else 3
        given = [tensor for tensor in inputs if tensor is not None]
        expect(0 <= len(inputs) - count <= 1 and len(given) == len(inputs), "inputs are missing")
        bias = given[count] if len(given) > count else None
        if name == "CONV_3D":
            sums = _convolution(
                order, auto_pad=auto_pad(padding), strides=strides, dilations=dilations
            )
            return layer(sums, given[0], given[1], bias, out, activation, maps_axis=4)
        asked = known.sizes(given[0], "the output's shape")
        sums = _transposed(order, asked, padding, strides, dilations)
        return layer(sums, given[2], given[1], bias, out, activation, maps_axis=3)


_volume_builtin("CONV_3D")
_volume_builtin("CONV_3D_TRANSPOSE")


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
    keep_num_dims: bool = False,
    quantized_bias_type: str = "",
) -> Tensor:
    fits = w.rank == 2 and w.shape[1] != 0 and x.size % w.shape[1] == 0
    expect(fits, f"the weights {w} do not fit {x}")

    rows = stored(x if keep_num_dims else reshape(x, (x.size // w.shape[1], w.shape[1])), x.q)
    if x.dtype is FLOAT32 and x.rank and (sums := scaled_sums(rows, w)):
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

    return layer(sums, a, b, None, out, maps_axis=-2 if adjoint_rhs else -1)
