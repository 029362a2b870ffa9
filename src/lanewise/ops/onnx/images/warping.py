"""Operators that read an image at computed coordinates."""

import functools
import math
from collections.abc import Sequence

from lanewise.dtypes import FLOAT64, INT32, DType
from lanewise.errors import LimitError
from lanewise.graph import known
from lanewise.graph.compute import cast, contiguous, elementwise, iota, reshape
from lanewise.graph.dims import Size, hint, product, same
from lanewise.graph.operands import result, source
from lanewise.graph.plan import empty, launch
from lanewise.graph.tensor import Tensor, broadcast_shapes
from lanewise.jit import Value, constant, maths, maximum, minimum, where
from lanewise.kernels import warp as kernels
from lanewise.ops.attributes import one_of
from lanewise.ops.checks import expect, floating, numeric
from lanewise.ops.onnx.elementwise.arithmetic import add, multiply
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.products import matmul
from lanewise.ops.registry import operator
from lanewise.ops.resampling import cubic, narrowed, resample, triangle, weight_dtype, within
from lanewise.ops.windows import Window

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}


def _tables(
    sampler: kernels.Sampler,
    taps: Sequence[int],
    lengths: Sequence[Size],
    coordinates: Sequence[Tensor],
    dtype: DType,
) -> tuple[Tensor, Tensor]:
    """The flat positions in an image, and the weights, of every combination of the axes' taps."""
    rank = len(taps)

    def both(number: Value, *values: Value) -> tuple[Value, Value]:
        flat, weight, number = constant(0, INT32), constant(1, dtype), number.astype(INT32)
        for axis, length in enumerate(value.astype(INT32) for value in values[:rank]):
            tap = number // math.prod(taps[axis + 1 :]) % taps[axis]
            position, share = sampler(axis, tap, length, values[rank + axis])
            flat, weight = flat * length + within(position, length), weight * share.astype(dtype)
        return flat, weight

    numbers = along(iota(math.prod(taps)), 0, coordinates[0].rank + 1)
    shape = (math.prod(taps), *broadcast_shapes(*(c.shape for c in coordinates)))
    inputs = numbers, *lengths, *coordinates
    return (
        elementwise(lambda *v: both(*v)[0], *inputs, into=empty(INT32, shape)),
        elementwise(lambda *v: both(*v)[1], *inputs, into=empty(dtype, shape)),
    )


def _reflected(at: Value, low: float, span: Value) -> Value:
    """`at`, mirrored into [low, low + span]."""
    period = maximum(2 * span, 1)
    phase = at - low - maths.floor((at - low) / period) * period
    return low + minimum(phase, period - phase)


def _neighbour(
    at: Value, tap: Value, length: Value, taps: int, padding: str, corners: bool = False
) -> tuple[Value, Value]:
    """The position and the weight of a tap around the coordinate `at`."""
    size, offset = length.astype(at.dtype), (tap - (taps - 1) // 2).astype(at.dtype)
    if padding == "border":  # an infinity has no fraction, but it does have a nearest pixel
        at = where(at > size + taps, size + taps, where(at < -taps, -taps, at))

    def mirrored(position: Value) -> Value:
        if padding != "reflection":
            return position
        return _reflected(position, 0, size - 1) if corners else _reflected(position, -0.5, size)

    if taps == 1:
        position, weight = maths.rint(mirrored(at)), constant(1, at.dtype)
    else:
        position, distance = mirrored(maths.floor(at) + offset), offset - (at - maths.floor(at))
        weight = triangle(distance) if taps == 2 else cubic(distance, -0.75)
    if padding == "zeros":
        weight = where((position >= 0) & (position < size), weight, 0)
    # A length above 2**24 may have been rounded up.
    return minimum(within(position, size).astype(INT32), length - 1), weight


@operator("GridSample", "com.microsoft.GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    numeric(x), floating(grid)
    one_of("mode", mode, _TAPS)
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    rank, taps = x.rank - 2, _TAPS[mode]
    expect(
        rank > 0 and grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (x.shape[0], rank),
        f"the grid {grid} must hold a coordinate for each spatial axis of each image of {x}",
    )
    (batch, channels, *lengths), points = x.shape, grid.shape[1:-1]
    expect(product(lengths) != 0, f"{x} has no elements to sample")

    def sampler(axis: int, tap: Value, length: Value, at: Value) -> tuple[Value, Value]:
        size = length.astype(at.dtype)
        at = (at + 1) / 2 * (size - 1) if align_corners else ((at + 1) * size - 1) / 2
        return _neighbour(at, tap, length, taps, padding_mode, bool(align_corners))

    if product(lengths) >= 1 << 31 or taps**rank > kernels.MOST_TAPS:
        raise LimitError(f"{x} has too many elements or axes to be sampled in mode {mode}")
    flat = reshape(grid, [batch, count := product(points), rank])
    coordinates = [source(flat.select(2, axis)) for axis in reversed(range(rank))]
    # With the channels last, one load takes the place of a gather for each of them.
    if hint(channels) > 1 and hint(count) * taps**rank >= hint(product(lengths)):
        x = contiguous(x.move_axis(1, -1)).move_axis(-1, 1)
    images = reshape(x, [batch, channels, product(lengths)]).move_axis(1, 2)
    order = None if same(images.strides[2], 1) else [0, 2, 1]
    out = empty(weight_dtype(x.dtype), (batch, count, channels), order)
    launch(kernels.warp, result(out), images, coordinates, lengths, sampler, taps)
    return narrowed(out, x.dtype).move_axis(2, 1).split_axis(2, points)


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    dtype, shape = floating(theta), known.sizes(size, "size")
    rank = len(shape) - 2
    expect(
        rank > 0 and theta.shape == (shape[0], rank, rank + 1),
        f"theta {theta} does not fit images of shape {shape}",
    )

    def normalised(position: Value, length: Value) -> Value:
        at, n = position.astype(FLOAT64), length.astype(FLOAT64)
        return (2 * at / maximum(n - 1, 1) if align_corners else (2 * at + 1) / n) - 1

    columns = reshape(cast(theta, dtype.compute), [shape[0], *[1] * rank, rank, rank + 1])
    terms = [columns.select(-1, rank)]
    for axis, length in enumerate(shape[2:]):
        base = elementwise(normalised, iota(length), length, dtype=dtype.compute)
        terms.append(multiply(along(base, axis, rank + 1), columns.select(-1, rank - 1 - axis)))
    return cast(functools.reduce(add, terms), dtype)


@operator("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    dtype = floating(x, w, offset, bias, mask).compute
    expect(w.rank == x.rank > 2, f"the weights {w} do not fit {x}")
    (batch, channels, *lengths), (filters, depth, *kernel) = x.shape, w.shape
    expect(
        group > 0
        and offset_group > 0
        and depth * group == channels
        and product(lengths) != 0
        and filters % group == channels % offset_group == 0
        and list(kernel_shape or kernel) == kernel,
        f"the weights {w} do not fit {x} in {group} groups and {offset_group} offset groups",
    )
    window = Window.over(x, kernel, pads=pads, strides=strides, dilations=dilations)
    rank, taps, points = len(lengths), product(kernel), product(window.output)
    for name, tensor, shape in [
        ("offset", offset, (batch, offset_group * taps * rank, *window.output)),
        ("mask", mask, (batch, offset_group * taps, *window.output)),
        ("bias", bias, (filters,)),
    ]:
        expect(not tensor or tensor.shape == shape, f"{name} must be {list(shape)}, not {tensor}")

    def by_point(values: Tensor) -> Tensor:
        ordered = reshape(values, [batch, offset_group, taps, points]).move_axis(2, 3)
        return reshape(ordered, [batch, offset_group, 1, points * taps])

    shifts = offset.split_axis(1, [offset_group, *kernel, rank])
    coordinates = []
    for axis in range(rank):
        tap = along(iota(kernel[axis], 0, window.dilations[axis]), axis, 2 * rank)
        start = along(
            iota(window.output[axis], -window.pads[axis][0], window.strides[axis]), axis, rank
        )
        moved = elementwise(
            lambda by, a, b: by + (a + b).astype(dtype),
            shifts.select(2 + rank, axis),
            tap,
            start,
            dtype=dtype,
        )
        coordinates.append(by_point(moved))
    positions, weights = _tables(
        lambda _, tap, n, at: _neighbour(at, tap, n, 2, "zeros"),
        [2] * rank,
        lengths,
        coordinates,
        dtype,
    )
    if mask is not None:
        weights = multiply(weights, by_point(cast(mask, dtype)))
    last = contiguous(x.move_axis(1, -1)).move_axis(-1, 1)  # so that a tap reads whole vectors
    images = reshape(last, [batch, offset_group, channels // offset_group, product(lengths)])
    samples = resample(images, 3, positions, weights)
    samples = reshape(samples, [batch, group, depth, points, taps]).move_axis(2, 4)
    matrices = reshape(cast(w, dtype), [group, filters // group, depth, taps]).permute([0, 3, 2, 1])
    out = matmul(
        reshape(samples, [batch, group, points, taps * depth]),
        reshape(matrices, [group, taps * depth, filters // group]),
    )
    out = reshape(out.move_axis(2, 3), [batch, filters, *window.output])
    return cast(add(out, along(cast(bias, dtype), 1, x.rank)) if bias else out, x.dtype)


@operator("Col2Im")
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Each pixel sums the elements of the blocks that cover it."""
    dtype, image = numeric(x).compute, known.sizes(image_shape, "image_shape")
    block = [int(size) for size in known.sizes(block_shape, "block_shape")]
    expect(all(0 <= size < 1 << 30 for size in image), f"an image cannot have the shape {image}")
    canvas = known.constant(0, dtype).broadcast_to([1, 1, *image])
    window = Window.over(canvas, block, pads=pads, strides=strides, dilations=dilations)
    rank, blocks, area = len(image), product(window.output), math.prod(block)
    expect(
        x.rank == 3 and x.shape[1] % area == 0 and x.shape[2] == blocks != 0,
        f"{x} must be [batch, channels * {area}, {blocks}] for an image of shape {image}",
    )
    steps, gaps, before = window.strides, window.dilations, [int(p[0]) for p in window.pads]
    reach = max(*steps, *before, *(gap * size for gap, size in zip(gaps, block, strict=True)))
    expect(reach < 1 << 30, f"a stride, pad or block of {reach} is too large")
    # Without dilation, only every `step`th element of a block can fall on a given pixel.
    leaps = [step if gap == 1 else 1 for step, gap in zip(steps, gaps, strict=True)]

    def sampler(axis: int, tap: Value, length: Value, pixel: Value) -> tuple[Value, Value]:
        at, count = pixel.astype(INT32) + before[axis], length // block[axis]
        element = at % leaps[axis] + tap * leaps[axis]
        start = at - element * gaps[axis]
        number = start // steps[axis]
        covers = (element < block[axis]) & (start >= 0) & (start % steps[axis] == 0)
        return element * count + number, covers & (number < count)

    lengths = [size * count for size, count in zip(block, window.output, strict=True)]
    pixels = [along(iota(size), axis, rank) for axis, size in enumerate(image)]
    taps = [-(-size // leap) for size, leap in zip(block, leaps, strict=True)]
    tables = _tables(sampler, taps, lengths, pixels, dtype)
    channels = x.shape[1] // area
    paired = [axis for first in range(2, 2 + rank) for axis in (first, first + rank)]
    parts = (
        x.split_axis(2, window.output).split_axis(1, [channels, *block]).permute([0, 1, *paired])
    )
    flat = (reshape(table, [math.prod(taps), 1, 1, product(image)]) for table in tables)
    out = resample(reshape(parts, [x.shape[0], channels, product(lengths)]), 2, *flat)
    return cast(out, x.dtype).split_axis(2, image)
