"""Pooling and resizing of [batch, height, width, channels]."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise
from lanewise.graph.dims import same
from lanewise.graph.operands import mutable, result
from lanewise.graph.plan import current, empty, launch, threads
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, maths, where
from lanewise.kernels.fixed_point.arithmetic import rounding_shift
from lanewise.kernels.fixed_point.bilinear import FRACTION_BITS, bilinear
from lanewise.kernels.fixed_point.multiplier import round_half_away
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops.checks import expect, floating
from lanewise.ops.onnx.layers.pooling import covered, window_sums
from lanewise.ops.resampling import Samples, resized
from lanewise.ops.rows import at_least
from lanewise.ops.tflite.builtin import Stored, builtin, onnx
from lanewise.ops.tflite.layers import NCHW, NHWC, auto_pad
from lanewise.ops.tflite.scaling import activated, numbers, saturated
from lanewise.ops.windows import Window


def _counts(x: Tensor, window: Window) -> Array:
    """How many of each window's positions lie inside `x`: one number, or [height, width]."""
    inside = []
    known.allow(16 * math.prod(map(int, window.output)))
    for axis, size in enumerate(x.shape[2:]):
        starts = np.arange(int(window.output[axis])) * window.strides[axis] - int(
            window.pads[axis][0]
        )
        inside.append(
            np.minimum(starts + int(window.kernel[axis]), int(size)) - np.maximum(starts, 0)
        )
    counts = np.outer(*inside)
    return np.asarray(counts.max(initial=1) if len(np.unique(counts)) < 2 else counts)


def _mean(total: Value, rows: Value, columns: Value) -> Value:
    """Halves round away from zero. Such a quotient is exact in float64."""
    count = (rows * columns).astype(INT32)
    size = ((abs(total) + (count >> 1)).astype(FLOAT64) / count.astype(FLOAT64)).astype(INT32)
    return where(total < 0, -size, size)


def _average(x: Tensor, *, kernel_shape: tuple[int, int], **geometry: Any) -> Tensor:
    if x.dtype.is_float:
        return onnx("AveragePool", x, kernel_shape=kernel_shape, **geometry)
    window = Window.over(x, kernel_shape, **geometry)
    counts = _counts(x, window) if x.is_static else np.array(math.prod(kernel_shape))
    expect(counts.max() << x.dtype.bits <= 1 << 31, f"a window's sum over {x} may not fit in int32")
    sums = window_sums(cast(x, INT32), window)

    if not x.is_static and not all(same(sum(pair), 0) for pair in window.pads):
        rows, columns = (covered(window, axis, 0, size) for axis, size in enumerate(x.shape[2:]))
        return elementwise(_mean, sums, rows, columns)

    def divide(total: Value, half: Value, reciprocal: Value, shift: Value) -> Value:
        """Halves round away from zero."""
        size = (abs(total) + half).astype(INT64) * reciprocal >> shift
        return where(total < 0, -size.astype(INT32), size.astype(INT32))

    shifts = 31 + np.frexp(counts - 1)[1].astype(np.int64)  # enough for an exact quotient
    reciprocals = numbers(-(-(1 << shifts) // counts), INT64)
    return elementwise(divide, sums, numbers(counts // 2), reciprocals, numbers(shifts, INT64))


def _root_mean_square(x: Tensor, **geometry: Any) -> Tensor:
    squares = elementwise(lambda v: v * v, x, dtype=floating(x))
    return elementwise(maths.sqrt, _average(squares, **geometry))


def _pool(name: str, function: Callable[..., Tensor]) -> None:
    @builtin(name)
    def lower(
        x: Stored,
        *,
        out: TensorSpec,
        padding: str,
        stride_h: int,
        stride_w: int,
        filter_height: int,
        filter_width: int,
        activation: str,
    ) -> Tensor:
        expect(x.rank == 4, f"it needs a tensor of rank 4, but got {x}")
        planes, kernel = x.permute(NCHW), (filter_height, filter_width)
        geometry: dict[str, Any] = {"strides": (stride_h, stride_w), "auto_pad": auto_pad(padding)}
        lengths = Window.over(planes, kernel, **geometry).output
        if 0 in lengths:  # where ONNX's operators would still give one window
            return empty(out.type, (x.shape[0], *lengths, x.shape[3]))
        pooled = function(planes, kernel_shape=kernel, **geometry).permute(NHWC)
        return (
            activated(pooled, activation)
            if x.dtype.is_float
            else saturated(pooled, out, activation)
        )


_pool("AVERAGE_POOL_2D", _average)
_pool("MAX_POOL_2D", lambda x, **geometry: onnx("MaxPool", x, **geometry))
_pool("L2_POOL_2D", _root_mean_square)


def _spans(x: Stored, size: Stored, align_corners: bool) -> list[tuple[int, int, int, int]]:
    """For the height and the width: the axis, its new length, and the ratio of old to new."""
    lengths = [int(length) for length in known.sizes(size, "the size")]
    fits = x.rank == 4 and not x.is_empty and len(lengths) == 2 and min(lengths) > 0
    expect(fits, f"{x} cannot be resized to {lengths}")
    known.allow(64 * sum(lengths))
    inner = [int(align_corners and length > 1) for length in lengths]
    return [
        (axis, length, int(x.shape[axis]) - less, length - less)
        for axis, length, less in zip((1, 2), lengths, inner, strict=True)
    ]


def _samples(x: Tensor, axis: int, positions: Any, weights: Any = None) -> Samples:
    """Both tables are [taps, new length]."""
    shape = [len(positions), *(-1 if a == axis else 1 for a in range(4))]
    inside = numbers(np.clip(positions, 0, int(x.shape[axis]) - 1).reshape(shape))
    shares = None if weights is None else known.constant(weights.reshape(shape))
    return Samples(axis, inside, shares, len(positions[0]) >= x.shape[axis])


@builtin("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(
    x: Stored, size: Stored, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    samples = []
    for axis, length, old, new in reversed(_spans(x, size, align_corners)):
        places = (np.arange(length, dtype=np.float32) + half_pixel_centers / 2) * (
            np.float32(old) / new
        )
        nearest = round_half_away(places) if align_corners else np.floor(places)
        samples.append(_samples(x, axis, [nearest]))
    return resized(x, samples)


@builtin("RESIZE_BILINEAR")
def resize_bilinear(
    x: Stored, size: Stored, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    dtype = FLOAT32 if x.dtype.is_float else INT32 if x.dtype.bits == 8 else INT64
    tables = {}
    for axis, length, old, new in reversed(_spans(x, size, align_corners)):
        places: Array
        if x.dtype.is_float:
            one, shift = 1, half_pixel_centers / 2
            places = (np.arange(length, dtype=np.float32) + shift) * (np.float32(old) / new) - shift
        else:
            one = 1 << FRACTION_BITS
            step = (one * old + new // 2) // new
            places = np.arange(length) * step + half_pixel_centers * (step // 2 - one // 2)
        below, fraction = np.divmod(places, one)
        sources = np.clip([below, below + 1], 0, int(x.shape[axis]) - 1)
        tables[axis] = sources, np.array([one - fraction, fraction], dtype.numpy)
    reads_every_column = tables[2][0].size > int(x.shape[2])
    is_deep = at_least(x.shape[3], current().target.lanes(dtype))
    if x.dtype.is_integer and is_deep and reads_every_column:
        rows, columns = (numbers([*tables[axis][0], tables[axis][1][1]]) for axis in (1, 2))
        sums = empty(dtype, (x.shape[0], rows.shape[1], columns.shape[1], x.shape[3]))
        lines = empty(dtype, (threads(), *x.shape[2:]))
        launch(bilinear, result(sums), mutable(lines), x, rows, columns)
    else:
        sums = resized(x, [_samples(x, axis, *table) for axis, table in tables.items()])
    if x.dtype.is_float:
        return cast(sums, x.dtype)
    return elementwise(lambda v: rounding_shift(v, 2 * FRACTION_BITS), sums, dtype=x.dtype)
