"""Decides whether Winograd's method pays for a convolution, and plans it.

The choice rests on fixed or guarded sizes and the weights alone, so that an answer never depends on
which call came first. Costs are counted in multiply-adds of the plain product.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lanewise.dtypes import FLOAT32, Array
from lanewise.graph.compute import cast, copy
from lanewise.graph.dims import Dim, Size, ceil_div, product, same
from lanewise.graph.known import array, derive, is_constant
from lanewise.graph.operands import mutable, reread, result, source
from lanewise.graph.plan import current, empty, launch, threads
from lanewise.graph.tensor import Tensor
from lanewise.jit.tuning import Caches
from lanewise.kernels.product import dots
from lanewise.kernels.product.evenness import Gate, needed_evenness
from lanewise.kernels.product.slices import FLOAT_TERMS
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.product.transforms import Axis
from lanewise.kernels.product.winograd import Tiling, Weights, winograd
from lanewise.model.constants import aligned_zeros
from lanewise.ops.panels import Packing, packed
from lanewise.ops.recoding import time_over_plain
from lanewise.ops.windows import Window

LEAST_CHANNELS, LEAST_MAPS = 8, 12  # with fewer, the transforms take longer than they save
_LONGEST_FILTER = 32  # along one axis: the gate's code grows with it
_LARGEST_WEIGHTS = 5 << 20  # elements, once transformed
# Along one axis the method saves less, and at a short length nothing, so it gets less memory. So do
# 3-D layers, whose feature maps take much of it.
_LARGEST_DOUBTFUL_WEIGHTS = _LARGEST_WEIGHTS // 10
# By the number of axes that are tiled. More points than these would round too much.
_POINT_CHOICES = {1: (4, 6, 8), 2: (4, 6)}
_FEWEST_GROUPS, _MOST_GROUPS = 3, 6  # register tiles in a block, which share each read of weights
_WIDE_DILATION, _LEAST_FILL = 6, 3  # such an axis needs this many outputs in each phase
_USUAL_LENGTH = 96  # stands in for a length that changes between calls
_PRODUCT_COST = 1.1  # the products are short, so storing their sums counts
_TRANSFORM_COST = 14  # of one point of one channel or map
# Weights may be transformed in each call instead. They then take no more memory and come sooner
# from it, but the products are shorter still.
_FRESH_PRODUCT_COST, _WEIGHING_COST = 1.25, 4
_LEAST_FRESH = 1 << 15  # weights of a tap; fewer are cheap to hold
_FRESH_BLOCK = 54  # tiles
_MEMORY_COST = 0.1  # the largest weights must gain this much more, to be worth their memory
_WORTHWHILE = 0.9  # of the plain cost; the estimate is too rough to go for a smaller gain
# Half-normal inputs, half of them zeros as after a ReLU, have a mass of 0.4 and a mean square of
# 0.5. Weights that demand most of their evenness would send too many tiles to the plain sum.
_USUAL_EVENNESS = 0.4 / math.sqrt(0.5) * 0.75


def _packed_shape(groups: int, maps: int, tiling: Tiling) -> tuple[int, ...]:
    tile = tiling.tile
    return groups, tile.vectors, -(-maps // tile.width), tiling.points, tiling.depth, tile.dot.lanes


def _transformed(w: Array, tiling: Tiling) -> Array:
    """From [group, M, C, *kernel] to [group, vector, panel, point, (*parts, C), lane]."""
    count, tile, lanes = len(tiling.axes), tiling.tile, tiling.tile.dot.lanes
    packed = aligned_zeros(_packed_shape(len(w), w.shape[1], tiling), FLOAT32)
    for group, vector in np.ndindex(len(w), -(-w.shape[1] // lanes)):
        some = w[group, vector * lanes : (vector + 1) * lanes]
        values = np.moveaxis(some, (0, 1), (-1, -2)).astype(np.float64)
        for number, axis in enumerate(tiling.axes):  # from a kernel axis to (part, point)
            taps = np.moveaxis(values, 2 * number, 0)
            matrix = np.kron(np.eye(axis.parts), axis.weight_matrix)[:, : len(taps)]
            points = np.einsum("pt,t...->p...", matrix, taps)
            points = points.reshape(axis.parts, axis.points, *taps.shape[1:])
            values = np.moveaxis(points, (0, 1), (2 * number, 2 * number + 1))
        values = values.transpose(*range(1, 2 * count, 2), *range(0, 2 * count, 2), -2, -1)
        into = packed[group, vector % tile.vectors, vector // tile.vectors]
        into[..., : values.shape[-1]] = values.reshape(tiling.points, tiling.depth, -1)
    return packed


def _axis(length: int, dilation: int, points: int) -> Axis:
    """A part of the filter leaves four of the points as outputs, or is three taps long."""
    if length == 1:
        return Axis(1, 1, 1, 1)
    return Axis(points, length, -(-length // max(points - 3, 3)), dilation)


def _usual_output(window: Window) -> list[int]:
    return [_USUAL_LENGTH if isinstance(n, Dim) else n for n in window.output]


def _tiling(window: Window, points: int, channels: int, tile: Tile, caches: Caches) -> Tiling:
    """With a block of tiles that stays in the cache."""
    filters = zip(window.kernel, window.dilations, strict=True)
    axes = tuple(_axis(int(length), dilation, points) for length, dilation in filters)
    group = Tiling(axes, tile, channels, tile.rows)
    groups = caches.working_set // (group.size * FLOAT32.itemsize)
    return replace(group, block=min(max(groups, _FEWEST_GROUPS), _MOST_GROUPS) * tile.rows)


def _with_fresh_weights(tiling: Tiling, window: Window, caches: Caches) -> Tiling:
    """Its blocks are tall, since each transforms all the weights. A slice fills the cache."""
    tile, tiles = tiling.tile, int(_tiles(tiling, _usual_output(window)))
    block = min(-(-tiles // tile.rows), _FRESH_BLOCK // tile.rows) * tile.rows
    channels = caches.working_set // (tiling.points * tile.width * FLOAT32.itemsize)
    return replace(tiling, block=block, fresh_channels=min(channels, FLOAT_TERMS))


def _tiles(tiling: Tiling, output: Sequence[Size]) -> Size:
    """As `Axis.tiles` counts them; for a length that changes, about so."""
    counts = []
    for axis, length in zip(tiling.axes, output, strict=True):
        tiles = axis.tiles(length) if isinstance(length, int) else None
        counts.append(tiles if isinstance(tiles, int) else ceil_div(length, axis.outputs))
    return product(counts)


def _cost(tiling: Tiling, window: Window, maps: int) -> float:
    tiles = int(_tiles(tiling, _usual_output(window)))
    per_weight = _PRODUCT_COST * tiles + current().target.tuning.products_per_read
    if tiling.fresh_channels:
        per_weight = _FRESH_PRODUCT_COST * tiles + _WEIGHING_COST * -(-tiles // tiling.block)
    maps += -maps % tiling.tile.width
    transforms = _TRANSFORM_COST * tiles * (tiling.strides[0] + maps)
    return tiling.points * (tiling.depth * maps * per_weight + transforms)


def _cheapest(w: Tensor, window: Window) -> Tiling | None:
    on, (groups, maps, channels, *kernel) = current().target, map(int, w.shape)
    tiled = sum(length > 1 for length in kernel)
    sides = zip(window.output, window.dilations, strict=True)
    fits = channels >= LEAST_CHANNELS and maps >= LEAST_MAPS and max(kernel) <= _LONGEST_FILTER
    if not fits or on.caches is None or max(window.strides) > 1:
        return None
    # Dilated tiles reach so far that a length which changes between calls may well not fill them.
    if tiled == 2 and any(gap >= _WIDE_DILATION and n < _LEAST_FILL * gap for n, gap in sides):
        return None
    tile = Tile.for_columns(on, dots.plain(on, FLOAT32, FLOAT32, FLOAT32), maps)
    sure_to_pay = tiled == 2 or not any(isinstance(n, Dim) for n in window.output)
    most = _LARGEST_WEIGHTS if sure_to_pay and len(kernel) < 3 else _LARGEST_DOUBTFUL_WEIGHTS
    direct = (
        int(w.size)
        / groups
        * math.prod(_usual_output(window))
        * time_over_plain(maps, groups, channels * kernel[-1])
    )
    tilings = [_tiling(window, n, channels, tile, on.caches) for n in _POINT_CHOICES.get(tiled, ())]
    costs: dict[Tiling | None, float] = {None: _WORTHWHILE * direct}
    for tiling in tilings:
        if (size := tiling.points * tiling.depth * maps * groups) <= most:
            memory = 1 + _MEMORY_COST * size / _LARGEST_WEIGHTS
            costs[tiling] = _cost(tiling, window, maps) * memory
        if tiled == 2 and max(kernel) == 3 and channels * maps >= _LEAST_FRESH:
            fresh = _with_fresh_weights(tiling, window, on.caches)
            costs[fresh] = _cost(fresh, window, maps)
    return min(costs, key=costs.__getitem__)


def _gates(w: Array, share: float) -> Array:
    gates = (Gate.of(group.reshape(*group.shape[:2], -1), share) for group in w)
    return np.array([np.append(gate.gains, [gate.own, gate.mixed]) for gate in gates])


def by_winograd(x: Tensor, w: Tensor, window: Window, groups: int) -> Tensor | None:
    """The convolution with float32 sums, unless the plain product is faster or safer."""
    is_empty = x.is_empty or same(product(window.output), 0)
    if is_empty or not (w.dtype.is_float and is_constant(w) and current().optimise):
        return None
    w = w.split_axis(0, (groups, maps := int(w.shape[0]) // groups))
    if (tiling := _cheapest(w, window)) is None:
        return None
    channels, tile = tiling.channels, tiling.tile
    gates = derive(_gates, FLOAT32, [groups, channels + 2], w, tiling.share)
    needed = np.median(
        [needed_evenness(own, mixed, tiling.share) for own, mixed in array(gates)[:, channels:]]
    )
    if needed > _USUAL_EVENNESS * math.sqrt(int(product(w.shape[2:]))):
        return None
    packing = replace(Packing.of(tile, channels, streamed=False), dtype=w.dtype)
    plain = packed(w.move_axis(2, -1).move_axis(1, -1), 1, packing)
    shape = _packed_shape(groups, maps, tiling)
    transformed = None if tiling.fresh_channels else derive(_transformed, FLOAT32, shape, w, tiling)
    plain = plain.split_axis(1, [-(-maps // tile.width), *w.shape[3:], channels, tile.width])
    gains, needs = gates.slice(1, 0, channels), gates.slice(1, channels, 2)
    weights = Weights._make([transformed, plain, gains, needs])
    pixels = cast(x, FLOAT32).move_axis(1, -1)
    # A copy that turns planes must stay a step: as a source, it would be gathered lane by lane.
    given = source(pixels) if same(pixels.strides[-1], 1) else reread(copy(pixels))
    out = empty(FLOAT32, (x.shape[0], *window.output, groups * maps))
    workspace = empty(FLOAT32, (threads(), tiling.size))
    borders = tuple(before for before, _ in window.pads)
    tiles = x.shape[0] * _tiles(tiling, window.output)
    flops = 2 * tiles * tiling.points * tiling.depth * groups * maps
    launch(
        winograd,
        given,
        weights,
        result(out),
        mutable(workspace),
        borders,
        tiling=tiling,
        flops=flops,
    )
    return out.move_axis(-1, 1)
