"""Convolutions, as products over a view of the windows. `convolution_costs` chooses the method."""

from collections.abc import Sequence
from typing import NamedTuple

from lanewise.dtypes import BOOL, FLOAT32, INT32, DType
from lanewise.graph.compute import cast, copy, elementwise, reshape
from lanewise.graph.dims import hint, product, same
from lanewise.graph.known import constant, is_constant, verdict
from lanewise.graph.plan import current, empty
from lanewise.graph.tensor import Tensor, merge_axes
from lanewise.kernels.product import dots
from lanewise.ops.checks import expect, floating, integral, same_dtype
from lanewise.ops.contraction import (
    ZeroPoints,
    contract,
    contract_integers,
    dot_for,
    sum_dtype,
    with_slack,
)
from lanewise.ops.convolution_costs import Layer, Method, cheapest
from lanewise.ops.fast_convolution import by_winograd
from lanewise.ops.live_taps import all_finite, by_live_taps
from lanewise.ops.planar import depthwise_in_planes, planar, tap_by_tap
from lanewise.ops.pruning import kept_share
from lanewise.ops.registry import operator
from lanewise.ops.side_by_side import dot_of_groups, side_by_side
from lanewise.ops.sparse_rows import held_as, may_skip, product_of_sparse_rows
from lanewise.ops.windows import Window, channels_last

Ints = Sequence[int] | None


class Hints(NamedTuple):
    """What rewrites have seen of a layer's neighbours. They decide speed, never a meaning."""

    to_planes: bool = False  # the result will be wanted in that layout
    nonzero: float = 1  # the share of the input that is likely not to be zero


_NO_HINTS = Hints()


def layer_of(
    x: Tensor,
    w: Tensor,
    window: Window,
    group: int,
    total: DType,
    zeros: ZeroPoints | None,
    hints: Hints,
) -> Layer:
    on, in_floats = current().target, total is FLOAT32 and current().optimise
    skips = hints.nonzero < 1 and in_floats and may_skip(x, w, product(w.shape[1:]))
    given, kernel, output = (tuple(map(hint, n)) for n in (x.shape[2:], w.shape[2:], window.output))
    reaches = zip(given, output, window.strides, kernel, window.dilations, strict=True)
    padded = tuple(max(size, (n - 1) * s + (k - 1) * d + 1) for size, n, s, k, d in reaches)
    from_planes = same(x.strides[-1], 1)
    return Layer(
        *(hint(x.shape[0]), group, hint(w.shape[1]), hint(w.shape[0]) // group),
        *(given, kernel, window.strides, window.dilations, output, padded),
        from_planes=from_planes,
        from_pixels=same(x.strides[1], 1) or same(x.shape[1], 1),
        to_planes=hints.to_planes,
        nonzero=hints.nonzero if skips and held_as(w) is FLOAT32 else 1,
        fixed_weights=all(isinstance(size, int) for size in w.shape[:2]),
        skips_padding=from_planes and is_constant(w) and in_floats and verdict(all_finite, w),
        product_dot=dot_for(x.dtype if zeros else total, w, total),
        groups_dot=dot_of_groups(x, w, total, zeros),
        target=on,
        kept=kept_share(w) if in_floats and group == 1 else 1,
        may_recode=in_floats and is_constant(w),
        masks=on.masks(x.dtype),
        constant_weights=is_constant(w),
    )


def convolve(
    x: Tensor,
    w: Tensor,
    window: Window,
    group: int,
    total: DType,
    zeros: ZeroPoints | None = None,
    hints: Hints = _NO_HINTS,
) -> Tensor:
    """The sums of products in `total`. An integer weight's zero point is a scalar or a vector.

    With floats, `w` may be stored in any dtype, and is widened as it is loaded.
    """
    expect(
        group > 0 and x.shape[1] == w.shape[1] * group and w.shape[0] % group == 0,
        f"the weights {w} do not fit {x} with group {group}",
    )
    if (wide := sum_dtype(total, product(w.shape[1:]))) is not total:
        return cast(convolve(x, w, window, group, wide), total)

    def by(x: Tensor, w: Tensor, window: Window, method: Method) -> Tensor:
        if method is Method.PLANAR:
            return planar(x, w, window, group, total)
        if method is Method.DEPTHWISE_PLANAR:
            return depthwise_in_planes(x, w, window, total)
        if method is Method.TAP_BY_TAP:
            return tap_by_tap(x, w, window, group, total)
        if method is Method.SPARSE:
            windows = window.view(window.padded_pixels(x, border)).move_axis(1, -1)
            sums = product_of_sparse_rows(windows, w.move_axis(1, -1).move_axis(0, -1))
            return sums.move_axis(-1, 1)
        if method is Method.SIDE_BY_SIDE:
            return side_by_side(x, w, window, group, total, zeros)
        fast = by_winograd(x, w, window, group) if total is FLOAT32 else None
        return fast or _product(x, w, window, group, total, zeros)

    border = zeros.left if zeros else constant(0, x.dtype)
    layer = layer_of(x, w, window, group, total, zeros, hints)
    return by_live_taps(x, w, window, layer, border, by) or by(x, w, window, cheapest(layer).method)


def _product(
    x: Tensor, w: Tensor, window: Window, group: int, total: DType, zeros: ZeroPoints | None
) -> Tensor:
    """With the windows as rows, and the channels innermost."""
    batch, maps, count = x.shape[0], w.shape[0], x.rank - 2
    dot = dot_for(x.dtype if zeros else total, w, total)
    if not is_constant(w):  # only constants are packed with each run of depth padded
        dot = dots.plain(current().target, x.dtype if zeros else total, w.dtype, total)
    border = cast(zeros.left, dot.left) if zeros else constant(0, total)
    padded = window.padded_pixels(cast(x, dot.left), border)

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
    to_planes: int = 0,
    nonzero: float = 1.0,
) -> Tensor:
    narrow = is_constant(w) and w.dtype.bits < x.dtype.bits and w.dtype is not BOOL
    dtype = floating(x, None if narrow else w, bias)
    check_kernel(x, w, kernel_shape)
    window = Window.over(
        x, w.shape[2:], auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations
    )
    sums = convolve(x, w, window, group, dtype.compute, hints=Hints(bool(to_planes), nonzero))
    return with_bias(sums, bias, dtype)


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
