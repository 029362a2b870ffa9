"""Convolutions: products over a view of the windows, with the channels innermost in memory."""

from collections.abc import Sequence
from functools import partial

from lanewise.dtypes import BOOL, FLOAT32, INT16, INT32, DType
from lanewise.graph.compute import cast, copy, elementwise, reshape
from lanewise.graph.dims import Dim, hint, product, same
from lanewise.graph.known import array, constant, is_constant
from lanewise.graph.operands import result
from lanewise.graph.plan import current, empty, launch
from lanewise.graph.tensor import Tensor, merge_axes
from lanewise.jit.memory import SMALL_STRIDE
from lanewise.kernels.product import dots
from lanewise.kernels.product.depthwise import depthwise
from lanewise.kernels.product.thin import MOST_ROWS, thin_product
from lanewise.ops.checks import expect, floating, integral, same_dtype
from lanewise.ops.contraction import (
    ZeroPoints,
    contract,
    contract_integers,
    dot_for,
    sum_dtype,
    with_slack,
)
from lanewise.ops.fast_convolution import by_winograd
from lanewise.ops.live_taps import by_live_taps
from lanewise.ops.registry import operator
from lanewise.ops.windows import Window, channels_last

Ints = Sequence[int] | None

_WIDE_ROW = 6  # vectors, which keep most of the thin product's sums busy


def _padded(x: Tensor, window: Window, value: Tensor) -> Tensor:
    order = channels_last(x.rank)
    padded = window.padded(x, value, order)
    if same(padded.shape[1], 1) or same(padded.strides[1], 1):
        return padded
    return copy(padded, empty(x.dtype, padded.shape, order))


def _depthwise(
    x: Tensor, w: Tensor, window: Window, total: DType, zeros: ZeroPoints | None
) -> Tensor:
    rank, channels = x.rank, x.shape[1]
    taps = w.select(1, 0).move_axis(0, -1)
    if zeros is not None:
        wide = INT16 if x.dtype.bits == w.dtype.bits == 8 else total
        centred = is_constant(zeros.right) and not array(zeros.right).any()
        wide = w.dtype if centred and not dots.pair_lanes(current().target) else wide
        taps = elementwise(
            lambda t, z: t.astype(wide) - z.astype(wide), taps, zeros.right, dtype=wide
        )
    windows = window.view(_padded(x, window, zeros.left if zeros else constant(0, x.dtype)))
    out = empty(total, (x.shape[0], *window.output, channels))
    launch(depthwise, windows.move_axis(1, -1), copy(taps), result(out), flops=2 * windows.size)
    if zeros is not None:
        flat = reshape(cast(taps, total), (product(window.kernel), channels))
        everywhere = cast(zeros.left, total).broadcast_to((1, flat.shape[0]))
        offset = contract(everywhere, flat, 0, dot_for(total, flat, total))
        out = elementwise(lambda s, o: s - o, out, offset)
    return out.move_axis(rank - 1, 1)


def _wastes_lanes(x: Tensor, maps: int, window: Window) -> bool:
    """Whether `maps` side by side would leave most lanes idle, and a row of pixels would not."""
    lanes, width = current().target.lanes(x.dtype), window.output[-1]
    is_wide = isinstance(width, Dim) or 4 * width >= 3 * lanes
    # For a single tap, turning the input into planes would take as long as the convolution.
    pays = same(x.strides[-1], 1) or product(window.kernel) > 1
    fits = x.dtype.is_float and window.strides[-1] <= SMALL_STRIDE
    return fits and 4 * maps <= lanes and is_wide and pays


def _is_in_planes(x: Tensor, maps: int, window: Window) -> bool:
    """Whether a group of a few `maps` is sooner computed as `x` lies than after turning it."""
    is_wide = hint(window.output[-1]) >= _WIDE_ROW * current().target.lanes(x.dtype)
    fits = x.dtype.is_float and window.strides[-1] <= SMALL_STRIDE and maps <= MOST_ROWS
    return fits and is_wide and same(x.strides[-1], 1) and not same(x.strides[1], 1)


def _planar(x: Tensor, w: Tensor, window: Window, group: int, total: DType) -> Tensor:
    """With lanes along the last spatial axis, and each channel in a plane of its own."""
    padded = window.padded(x, constant(0, x.dtype), range(x.rank))
    padded = padded if same(padded.strides[-1], 1) else copy(padded)
    count, maps = x.rank - 2, w.shape[0] // group
    windows = window.view(padded).split_axis(1, (group, w.shape[1]))
    # [N, group, *outer pixel axes, C, *kernel, last pixel axis]
    right = windows.move_axis(2, count + 1).move_axis(count + 2, -1)
    left = w.split_axis(0, (group, maps))
    for _ in range(count - 1):
        left = left.unsqueeze(1)
    left = left.broadcast_to((*right.shape[: count + 1], maps, *w.shape[1:]))
    out = empty(total, (x.shape[0], w.shape[0], *window.output))
    grouped = out.split_axis(1, (group, maps)).move_axis(2, -2)
    launch(thin_product, left, right, result(grouped), flops=2 * right.size * maps)
    return out


def convolve(
    x: Tensor, w: Tensor, window: Window, group: int, total: DType, zeros: ZeroPoints | None = None
) -> Tensor:
    """The sums of products in `total`. An integer weight's zero point is a scalar or a vector.

    With floats, `w` may be stored in any dtype, and is widened as it is loaded.
    """
    batch, channels, maps, count = x.shape[0], x.shape[1], w.shape[0], x.rank - 2
    expect(
        group > 0 and channels == w.shape[1] * group and maps % group == 0,
        f"the weights {w} do not fit {x} with group {group}",
    )
    if (wide := sum_dtype(total, product(w.shape[1:]))) is not total:
        return cast(convolve(x, w, window, group, wide), total)
    alike = partial(convolve, group=group, total=total, zeros=zeros)
    if sums := by_live_taps(x, w, window, alike):
        return sums
    is_depthwise = group > 1 and channels == maps == group
    side_by_side = maps if is_depthwise else maps // group
    if isinstance(side_by_side, int) and _wastes_lanes(x, side_by_side, window):
        return _planar(x, w, window, group, total)
    if group > 1 and isinstance(maps, int) and _is_in_planes(x, maps // group, window):
        return _planar(x, w, window, group, total)
    if is_depthwise:
        return _depthwise(x, w, window, total, zeros)
    if group == 1 and total is FLOAT32 and (fast := by_winograd(x, w, window)):
        return fast
    dot = dot_for(x.dtype if zeros else total, w, total)
    if not is_constant(w):  # only constants are packed with each run of depth padded
        dot = dots.plain(current().target, x.dtype if zeros else total, w.dtype, total)
    border = cast(zeros.left, dot.left) if zeros else constant(0, total)
    padded = _padded(cast(x, dot.left), window, border)

    def rows_and_depth(padded: Tensor) -> Tensor:
        windows = window.view(padded).split_axis(1, (group, w.shape[1]))
        return windows.move_axis(2, -1).move_axis(1, 0)  # [group, N, *output, *kernel, C]

    if dot.depth > 1:
        (left,) = merge_axes([rows_and_depth(padded)], count + 2)
        dot = dot.fitted(int(left.shape[-1]))
        if not same(left.strides[-1], 1) and not same(left.shape[-1], 1):
            dot = dots.plain(current().target, dot.left, w.dtype, total)  # no run to take in groups
        elif left.shape[-1] % dot.depth:
            if padded.buffer is x.buffer:
                padded = copy(padded, empty(dot.left, padded.shape, channels_last(x.rank)))
            with_slack(padded, dot)
    left = rows_and_depth(padded)
    right = w.split_axis(0, (group, maps // group)).move_axis(2, -1).move_axis(1, -1)
    out = empty(total, (batch, *window.output, maps))
    grouped = out.split_axis(-1, (group, maps // group)).move_axis(-2, 0)
    if zeros is None:
        contract(left, right, 1, dot, grouped)
    else:
        each = zeros.right.broadcast_to((maps,)).try_reshape(
            (group, *[1] * (count + 1), maps // group)
        )
        sums = contract_integers(
            left, right, 1, dot, ZeroPoints(zeros.left, each or zeros.right), grouped
        )
        out = reshape(sums.move_axis(0, -2), out.shape)
    return out.move_axis(-1, 1)


def check_kernel(x: Tensor, w: Tensor, kernel_shape: Ints) -> None:
    expect(x.rank == w.rank > 2, f"{x} and the weights {w} must have the same rank, of 3 or more")
    expect(
        not kernel_shape or tuple(kernel_shape) == w.shape[2:],
        f"kernel_shape is {list(kernel_shape or ())}, but the weights are {w}",
    )


def with_bias(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    if bias is not None:
        expect(bias.shape == (sums.shape[1],), f"the bias {bias} does not fit {sums.shape[1]} maps")
        each = bias.restride(
            (bias.shape[0], *[1] * (sums.rank - 2)), (*bias.strides, *[0] * (sums.rank - 2))
        )
        sums = elementwise(lambda s, b: s + b, sums, each)
    return cast(sums, dtype)


@operator("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    narrow = is_constant(w) and w.dtype.bits < x.dtype.bits and w.dtype is not BOOL
    dtype = floating(x, None if narrow else w, bias)
    check_kernel(x, w, kernel_shape)
    window = Window.over(
        x, w.shape[2:], auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations
    )
    return with_bias(convolve(x, w, window, group, dtype.compute), bias, dtype)


def zero_points(x: Tensor, x_zero: Tensor | None, w: Tensor, w_zero: Tensor | None) -> ZeroPoints:
    left, right = x_zero or constant(0, integral(x)), w_zero or constant(0, integral(w))
    same_dtype(x, left)
    same_dtype(w, right)
    expect(left.size == 1, f"the input's zero point must be one value, but it is {left}")
    expect(right.rank < 2, f"the weights' zero point must be a scalar or a vector, but is {right}")
    return ZeroPoints(left.permute(()), right)


@operator("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dtype: DType = INT32,
) -> Tensor:
    check_kernel(x, w, kernel_shape)
    window = Window.over(
        x, w.shape[2:], auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations
    )
    return convolve(x, w, window, group, dtype, zero_points(x, x_zero_point, w, w_zero_point))
