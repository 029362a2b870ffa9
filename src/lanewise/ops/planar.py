"""Plans convolutions with each channel in a plane of its own, and pixels in the lanes."""

from collections.abc import Sequence

from lanewise.dtypes import DType
from lanewise.graph.compute import contiguous, reshape
from lanewise.graph.dims import Dim, Size, hint, product, same
from lanewise.graph.known import constant
from lanewise.graph.operands import result, viewed
from lanewise.graph.plan import current, empty, launch
from lanewise.graph.tensor import Tensor, merge_axes
from lanewise.kernels.pooling import Slide
from lanewise.kernels.product.planar_depthwise import planar_depthwise
from lanewise.kernels.product.shifted_sum import shifted_sum
from lanewise.kernels.product.thin import thin_product
from lanewise.ops.windows import Window

_MAPS_AT_ONCE = 8
_LONG_ROW = 512  # pixels; longer rows all take the same kernel


def _usual(width: Size) -> int:
    return min(hint(width), _LONG_ROW) if isinstance(width, Dim) else 0


def _pointwise(x: Tensor, w: Tensor, out: Tensor) -> Tensor:
    """`w` is [group, M, C], and `out` is contiguous."""
    (batch, _, *sides), (group, maps, channels) = x.shape, w.shape
    right = reshape(contiguous(x), (batch, group, channels, product(sides)))
    left = contiguous(w.slice(1, 0, int(maps))).broadcast_to((batch, group, int(maps), channels))
    sums = reshape(out, (*left.shape[:-1], product(sides)))
    usual, flops = _usual(sums.shape[-1]), 2 * sums.size * channels
    launch(thin_product, left, right, result(sums), usual, flops=flops)
    return out


def planar(x: Tensor, w: Tensor, window: Window, group: int, total: DType) -> Tensor:
    """With lanes along the last spatial axis, or along all of them if there is one tap."""
    maps, out = w.shape[0] // group, empty(total, (x.shape[0], w.shape[0], *window.output))
    if same(product(w.shape[2:]), 1):
        pixels = window.view(window.padded(x, constant(0, x.dtype))).permute(range(x.rank))
        return _pointwise(pixels, reshape(w, (group, maps, w.shape[1])), out)
    windows = window.view(window.padded_planes(x, constant(0, x.dtype)))
    pixel_axes = [0, *range(2, x.rank)]
    pixels, rows = merge_axes([windows.permute(pixel_axes), out.permute(pixel_axes)], 1)
    (*outer, width), (*between, step) = pixels.shape, pixels.strides
    # [N, *outer pixel axes, group, C, *kernel, last pixel axis]
    right = windows.restride(
        (*outer, x.shape[1], *w.shape[2:], width),
        (*between, windows.strides[1], *windows.strides[x.rank :], step),
    ).split_axis(len(outer), (group, w.shape[1]))
    left = w.split_axis(0, (group, maps)).broadcast_to((*outer, group, maps, *w.shape[1:]))
    grouped = out.restride(
        (*outer, w.shape[0], width), (*rows.strides[:-1], out.strides[1], rows.strides[-1])
    ).split_axis(len(outer), (group, maps))
    left, right, grouped = (t.move_axis(len(outer), 1) for t in (left, right, grouped))
    if len(outer) > 1 and maps > _MAPS_AT_ONCE * w.shape[1] and maps % _MAPS_AT_ONCE == 0:
        # Planes are written a few at a time, from top to bottom; the input stays in the cache.
        parts, axis = (maps // _MAPS_AT_ONCE, _MAPS_AT_ONCE), len(outer) + 1
        left, grouped = (t.split_axis(axis, parts).move_axis(axis, 2) for t in (left, grouped))
        right = right.unsqueeze(2).broadcast_to((*left.shape[: axis + 1], *right.shape[axis:]))
    launch(thin_product, left, right, result(grouped), _usual(width), flops=2 * windows.size * maps)
    return out


def products_of_taps(x: Tensor, w: Tensor, total: DType) -> Tensor:
    """From weights [group, M, *kernel, C] to [N, group, M, *kernel, *input], for `added_taps`."""
    shape, margin = (x.shape[0], *w.shape[:-1], *x.shape[2:]), current().target.lanes(total)
    memory = empty(total, [product(shape) + 2 * margin]).slice(0, margin, product(shape))
    rows = reshape(w, (w.shape[0], product(w.shape[1:-1]), w.shape[-1]))
    return _pointwise(x, rows, reshape(memory, shape))


def added_taps(
    planes: Tensor, befores: Sequence[Size], dilations: Sequence[int], output: Sequence[Size]
) -> Tensor:
    """From [*batch, *kernel, *input] to [*batch, *output]. Padding is no term of these sums."""
    count = len(output)
    axes = zip(planes.shape[-2 * count : -count], dilations, befores, strict=True)
    slides = [Slide(int(taps), 1, dilation, before) for taps, dilation, before in axes]
    out = empty(planes.dtype, (*planes.shape[: -2 * count], *output))
    launch(shifted_sum, planes, result(out), slides)
    return out


def tap_by_tap(x: Tensor, w: Tensor, window: Window, group: int, total: DType) -> Tensor:
    """For few maps, and strides of 1: each tap is a map of a pointwise layer. `w` is finite."""
    by_taps = w.move_axis(1, -1).split_axis(0, (group, w.shape[0] // group))
    befores = [before for before, _ in window.pads]
    sums = added_taps(products_of_taps(x, by_taps, total), befores, window.dilations, window.output)
    return reshape(sums, (x.shape[0], w.shape[0], *window.output))


def depthwise_in_planes(x: Tensor, w: Tensor, window: Window, total: DType) -> Tensor:
    """`w` is finite, and the rows of `x` are contiguous."""
    axes = zip(window.kernel, window.strides, window.dilations, window.pads, strict=True)
    slides = [Slide(int(taps), stride, gap, before) for taps, stride, gap, (before, _) in axes]
    out = empty(total, (*x.shape[:2], *window.output))
    flops = 2 * out.size * product(window.kernel)
    planes = x, w.select(1, 0), out
    if x.rank == 3:  # a signal is an image of one row
        planes, slides = viewed(planes, lambda t: t.unsqueeze(-2)), [Slide(), *slides]
    launch(planar_depthwise, *planes[:2], result(planes[2]), slides, flops=flops)
    return out
