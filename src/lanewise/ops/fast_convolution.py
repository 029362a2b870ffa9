"""Decides whether Winograd's method pays for a convolution, and plans it.

The choice rests on fixed sizes alone, so that an answer never depends on which call came first.
"""

import math

import numpy as np

from lanewise.dtypes import FLOAT32, Array
from lanewise.graph.compute import cast, copy
from lanewise.graph.dims import Dim, same
from lanewise.graph.known import derive, is_constant
from lanewise.graph.operands import mutable, result, source
from lanewise.graph.plan import current, empty, launch, threads
from lanewise.graph.tensor import Tensor
from lanewise.kernels.product import dots
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.product.winograd import Axis, Layout, winograd
from lanewise.model.constants import aligned_zeros
from lanewise.ops.windows import Window

_LEAST_CHANNELS = 16
_LARGEST_WEIGHTS = 5 << 20  # elements, once transformed
_BLOCK_ELEMENTS = 120_000  # of a workspace, to stay in the second-level cache
_USUAL_LENGTH = 96  # stands in for a length that changes between calls
_PRODUCTS_PER_WEIGHT = 7  # loading one weight from memory takes as long as this many products


def _packed_shape(maps: int, layout: Layout) -> tuple[int, ...]:
    tile = layout.tile
    return tile.vectors, -(-maps // tile.width), layout.points, layout.depth, tile.dot.lanes


def _transformed(w: Array, layout: Layout) -> Array:
    """From [M, C, *kernel] to [vector, panel, point, (*parts, C), lane]."""
    count, tile = len(layout.axes), layout.tile
    packed = aligned_zeros(_packed_shape(len(w), layout), FLOAT32)
    for vector, start in enumerate(range(0, len(w), tile.dot.lanes)):
        values = np.moveaxis(w[start : start + tile.dot.lanes], (0, 1), (-1, -2)).astype(np.float64)
        for number, axis in enumerate(layout.axes):  # from a kernel axis to (part, point)
            taps = np.moveaxis(values, 2 * number, 0)
            matrix = np.kron(np.eye(axis.parts), axis.weight_matrix)[:, : len(taps)]
            points = np.einsum("pt,t...->p...", matrix, taps)
            points = points.reshape(axis.parts, axis.points, *taps.shape[1:])
            values = np.moveaxis(points, (0, 1), (2 * number, 2 * number + 1))
        values = values.transpose(*range(1, 2 * count, 2), *range(0, 2 * count, 2), -2, -1)
        into = packed[vector % tile.vectors, vector // tile.vectors]
        into[..., : values.shape[-1]] = values.reshape(layout.points, layout.depth, -1)
    return packed


def _axes(window: Window, points: int) -> tuple[Axis, ...]:
    axes = []
    for length, dilation in zip(map(int, window.kernel), window.dilations, strict=True):
        parts = -(-length // max(points - 3, 3))
        taps = -(-length // parts)
        axes.append(Axis(points, taps, parts, dilation) if length > 1 else Axis(1, 1, 1, 1))
    return tuple(axes)


def _cost(layout: Layout, window: Window, maps: int) -> float:
    lengths = [_USUAL_LENGTH if isinstance(n, Dim) else n for n in window.output]
    pairs = zip(layout.axes, lengths, strict=True)
    tiles = math.prod(-(-n // (a.outputs * a.dilation)) * a.dilation for a, n in pairs)
    products = layout.depth * maps * (1.1 * tiles + _PRODUCTS_PER_WEIGHT)
    return layout.points * (products + 14 * tiles * (layout.depth + maps))


def _choose(w: Tensor, window: Window) -> Layout | None:
    on, (maps, channels) = current().target, map(int, w.shape[:2])
    long_axes = sum(length > 1 for length in window.kernel)
    if min(maps, channels) < _LEAST_CHANNELS or long_axes not in (1, 2) or max(window.strides) > 1:
        return None
    tile = Tile.for_columns(on, dots.plain(on, FLOAT32, FLOAT32, FLOAT32), maps)
    pixels = math.prod(_USUAL_LENGTH if isinstance(n, Dim) else n for n in window.output)
    # Along one axis the method saves less, and for a short length nothing: it may take less memory.
    sure_to_pay = long_axes == 2 or not any(isinstance(n, Dim) for n in window.output)
    most = _LARGEST_WEIGHTS if sure_to_pay else _LARGEST_WEIGHTS // 10
    best, lowest = None, 0.9 * int(w.size) * pixels
    for points in (4, 6) if long_axes == 2 else (4, 6, 8):
        layout = Layout(_axes(window, points), tile, channels, tile.rows)
        groups = min(max(_BLOCK_ELEMENTS // layout.size, 3), 6)
        layout = Layout(layout.axes, tile, channels, groups * tile.rows)
        cost = _cost(layout, window, maps)
        if cost < lowest and layout.points * layout.depth * maps <= most:
            best, lowest = layout, cost
    return best


def by_winograd(x: Tensor, w: Tensor, window: Window) -> Tensor | None:
    """The ungrouped convolution with float32 sums, unless the plain product is faster."""
    eligible = (
        x.dtype.is_float
        and x.dtype.compute is FLOAT32
        and is_constant(w)
        and current().target.threaded
        and not x.is_empty
    )
    layout = _choose(w, window) if eligible and current().optimise else None
    if layout is None:
        return None
    maps = int(w.shape[0])
    weights = derive(_transformed, FLOAT32, _packed_shape(maps, layout), w, layout)
    pixels = cast(x, FLOAT32).move_axis(1, -1)
    pixels = pixels if same(pixels.strides[-1], 1) else copy(pixels)
    out = empty(FLOAT32, (x.shape[0], *window.output, maps))
    workspace = empty(FLOAT32, (threads(), layout.size))
    borders = tuple(before for before, _ in window.pads)
    operands = source(pixels), weights, result(out), mutable(workspace), borders
    launch(winograd, *operands, layout=layout, flops=2 * out.size * (w.size // maps))
    return out.move_axis(-1, 1)
