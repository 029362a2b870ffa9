"""Plans convolutions with several narrow groups in each vector, depthwise ones among them."""

import numpy as np

from lanewise.dtypes import INT8, INT16, INT32, Array, DType
from lanewise.graph.bands import Rows, by_rows
from lanewise.graph.compute import cast, copy, elementwise, pad, reshape
from lanewise.graph.dims import Size, ceil_div, hint, product
from lanewise.graph.known import array, constant, derive, is_constant
from lanewise.graph.operands import result
from lanewise.graph.plan import current, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.kernels.product import dots
from lanewise.kernels.product.depthwise import Groups, depthwise
from lanewise.ops.contraction import ZeroPoints
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.onnx.reductions.reduce import reduce_sum
from lanewise.ops.windows import Window

_CROWDED_LINES = 8  # pixels that are a multiple of so many cache lines apart share too few sets

by_rows(lambda windows, taps, out, *_: Rows([0, 2], range(len(out.shape) - 1)))(depthwise)


def dot_of_groups(x: Tensor, w: Tensor, total: DType, zeros: ZeroPoints | None) -> dots.Dot:
    """Its right operand holds the weights less their zero point."""
    on = current().target
    if zeros is None:
        return dots.plain(on, x.dtype, w.dtype, total)
    is_centred = is_constant(zeros.right) and not array(zeros.right).any()
    right = w.dtype if is_centred else INT16 if w.dtype.bits == 8 else total
    if total is INT32 and w.dtype.bits == 8 and w.is_static:
        if right is INT8 and type(quads := dots.fastest(on, x.dtype, INT8, total)) is dots.Quads:
            return quads
        if dots.pair_lanes(on) == on.lanes(total) and (x.dtype.bits == 8 or x.dtype is INT16):
            return dots.pairs(on, INT16)
    return dots.plain(on, x.dtype, right, total)


def _in_steps(w: Tensor, groups: Groups) -> Tensor:
    """From [M, C, *kernel] to what `depthwise` reads."""
    dot, rows, channels = groups.dot, groups.step_rows, groups.step_channels
    if dot.depth > 1:
        borders: list[tuple[Size, Size]] = [(0, 0)] * w.rank
        borders[0], borders[-2] = (0, dot.lanes - 1), (0, -w.shape[-2] % rows)
        w = pad(w, borders, constant(0, w.dtype))
    w = w.split_axis(-2, (ceil_div(w.shape[-2], rows), rows))
    w = w.split_axis(1, (groups.channels // channels, channels))
    *outer, step_row, row, tap = range(3, w.rank)
    w = copy(w.permute([*outer, step_row, tap, 1, 0, row, 2]))
    return reshape(w, (*w.shape[:-3], w.shape[-3] * dot.depth))


def _sums_of_maps(w: Array, total: DType) -> Array:
    return np.asarray(w.sum(tuple(range(1, w.ndim)), total.numpy))


def _offsets(w: Tensor, zeros: ZeroPoints, dot: dots.Dot) -> Tensor:
    """What the kernel gives for each map where all inputs are at their zero point."""
    total, shift = dot.total, dot.left_shift
    if is_constant(w):
        sums = derive(_sums_of_maps, total, [int(w.shape[0])], w, total)
    else:
        sums = reduce_sum(cast(w, total), range(1, w.rank), keepdims=0)
    return elementwise(
        lambda s, right, left, n: (s - right * n.astype(total)) * (left + shift),
        *(sums, cast(zeros.right, total), cast(zeros.left, total), product(w.shape[1:])),
    )


def _spare_channels(channels: int, dtype: DType) -> int:
    """Pixels that lie a large power of two apart would crowd into a few sets of the cache."""
    caches = current().target.caches
    is_crowded = caches and channels * dtype.itemsize % (_CROWDED_LINES * caches.line) == 0
    return caches.line // dtype.itemsize if caches and is_crowded else 0


def side_by_side(
    x: Tensor, w: Tensor, window: Window, group: int, total: DType, zeros: ZeroPoints | None
) -> Tensor:
    dot, maps = dot_of_groups(x, w, total, zeros), w.shape[0]
    groups = Groups(dot, int(w.shape[1]), int(maps // group))
    taps = w
    if zeros is not None:
        wide, centres = dot.right, along(zeros.right.broadcast_to((maps,)), 0, w.rank)
        taps = elementwise(lambda t, z: t.astype(wide) - z.astype(wide), w, centres, dtype=wide)
    border = zeros.left if zeros else constant(0, x.dtype)
    padded = window.padded_pixels(
        x, border, spare=_spare_channels(group * groups.channels, x.dtype)
    )
    windows = window.view(padded).move_axis(1, -1)
    pixels = out = empty(total, (x.shape[0], *window.output, maps))
    if x.rank == 3:  # a signal is an image of one row
        windows = windows.unsqueeze(2).unsqueeze(1)
        taps, pixels = taps.unsqueeze(2), out.unsqueeze(1)
    flops = 2 * windows.size * groups.maps
    usual = max(hint(window.output[-1]), 1)
    launch(depthwise, windows, _in_steps(taps, groups), result(pixels), groups, usual, flops=flops)
    if zeros is not None:
        out = elementwise(lambda s, o: s - o, out, _offsets(w, zeros, dot))
    return out.move_axis(-1, 1)
