"""The cost model that chooses how to compute a convolution.

Costs are rough counts of cycles, on a processor that starts two vector multiply-adds in each. A
size that changes between calls counts as it is in the call being planned. Whether the plain
product is replaced by Winograd's method is decided after this, in `fast_convolution`.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from lanewise.jit.memory import SMALL_STRIDE
from lanewise.jit.targets import Target
from lanewise.kernels.pooling import Slide
from lanewise.kernels.product.depthwise import MOST_CHANNELS
from lanewise.kernels.product.dots import Dot
from lanewise.kernels.product.planar_depthwise import MOST_TAPS, MOST_VECTORS, covered_vectors
from lanewise.kernels.product.shifted_sum import MOST_ADDED_TAPS
from lanewise.kernels.product.slices import FLOAT_TERMS
from lanewise.kernels.product.sparse_rows import SLICE, panel_vectors
from lanewise.kernels.product.thin import thin_tile
from lanewise.kernels.product.tile import Tile
from lanewise.ops.fast_convolution import LEAST_CHANNELS, LEAST_MAPS
from lanewise.ops.pruning import pruned_time
from lanewise.ops.recoding import time_over_plain

_MULTIPLY_ADD = 0.5
_LATENCY = 4  # of a multiply-add, which a tile with few sums waits for
_SHUFFLED = 1.15  # the factor for lanes that take their channel from a shuffle of one vector
_ODD_CHANNELS = 1.6  # and for shuffles across the quarters of a vector
_THIN = 1.08  # and for a tile whose operands are not packed
_UNALIGNED_LOAD, _PICKED_LOAD = 1.2, 1.6  # the second for each vector that a strided one is from
_SHUFFLE = 0.35  # or a load, beside the multiply-adds that it feeds
_SHARED_LOADS = 1.25  # the factor for a run of pixels, which load for every few multiply-adds
_RESULT = 2  # a vector through the epilogue
_PRODUCT_ROW = 3  # a row's address, and its sums' way through memory
_SHORT_LOOP = 4  # entering the innermost loop of a tile
_COPY, _TURN = 2.5, 5  # a vector, copied or moved between planes and pixels
_CACHED_VECTORS, _UNCACHED_COPY = 1 << 13, 4.5  # where both copies outgrow the second level
_MANY_VECTORS, _LARGE_TURN = 1 << 15, 9
_PADDED_ROW = 12  # the ends of a row of a plane, which fill no vector
# The factor for turning to planes or back, where other layers keep to pixels. A residual that is in
# planes would have each later sum turned too.
_DETOUR = 5
_READ = 4  # a vector of weights that no other rows share
_LAUNCH, _STEP = 400, 1500  # a further step, and one with a kernel that has to be compiled too
_SPARSE_SLICE = 30  # staging a slice of a row, and leaving its loop at a place not foreseen
_WINOGRAD, _WINOGRAD_CHANNELS = 0.35, 4  # of the plain product; and its transforms, in channels
_ADDED_TAP, _UNCACHED_TAP = 2, 5  # a vector of one tap's products, added to its sum
_MOST_TAP_PRODUCTS = 4  # for each input, unless they stay in the cache
_LEAST_WINOGRAD_SIDE = 8


class Method(Enum):
    """What the lanes of a vector hold."""

    PRODUCT = "the maps of one group"
    SPARSE = "the maps of one pixel, whose inputs of zero are skipped"
    SIDE_BY_SIDE = "the maps of several groups"
    PLANAR = "the pixels of a row"
    TAP_BY_TAP = "the pixels of a plane, times one tap; the taps are added up afterwards"
    DEPTHWISE_PLANAR = "the pixels of a row, shuffled for each tap from what its windows cover"

    @property
    def pads(self) -> bool:
        """Whether it reads an input with borders."""
        return self not in (Method.TAP_BY_TAP, Method.DEPTHWISE_PLANAR)

    @property
    def in_planes(self) -> bool:
        return self is Method.PLANAR or not self.pads


@dataclass(frozen=True)
class Layer:
    batch: int
    groups: int
    channels: int  # of a group
    maps: int  # likewise
    input: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    output: tuple[int, ...]
    padded: tuple[int, ...]  # the input with its borders
    from_planes: bool  # whether the input has the pixels of a row side by side
    from_pixels: bool  # or the channels of a pixel; with one channel it has both
    to_planes: bool  # whether the result is wanted in planes
    nonzero: float  # the likely share of the input, or 1 if zeros may not be skipped
    kept: float  # the share of the weights that is not zero, or 1 likewise
    fixed_weights: bool  # whether their numbers of maps and channels are the same in all calls
    constant_weights: bool
    skips_padding: bool  # whether it may, since the weights are known to be finite floats
    product_dot: Dot
    groups_dot: Dot
    target: Target
    may_recode: bool  # as a paired or coarse product
    masks: bool  # whether a part of a vector is as quick to load and store as a whole one

    @property
    def lanes(self) -> int:
        return self.groups_dot.lanes

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(self.output)

    @property
    def results(self) -> float:
        """In vectors."""
        return self.pixels * self.groups * self.maps / self.lanes

    @property
    def is_pointwise(self) -> bool:
        return math.prod(self.kernel) == 1 and self.input == self.output == self.padded

    @property
    def suits_winograd(self) -> bool:
        axes = zip(self.output, self.kernel, self.dilations, strict=True)
        sides = [side // dilation for side, taps, dilation in axes if taps > 1]
        is_plain = max(self.strides) == 1 and self.product_dot.total.is_float
        is_deep = self.channels >= LEAST_CHANNELS and self.maps >= LEAST_MAPS
        return is_plain and is_deep and len(sides) == 2 and min(sides) >= _LEAST_WINOGRAD_SIDE


def _product(layer: Layer) -> float:
    dot, (*outer, taps) = layer.product_dot, layer.kernel
    vectors = math.ceil(layer.maps / dot.lanes)
    run, runs = layer.channels, math.prod(layer.kernel)
    if layer.groups == layer.dilations[-1] == 1:
        run, runs = run * taps, math.prod(outer)
    tile = Tile.for_columns(layer.target, dot, layer.maps)
    if layer.constant_weights:
        tile = Tile.for_weights(layer.target, dot, layer.maps, runs, run)
    step = _MULTIPLY_ADD
    recoded = time_over_plain(layer.maps, layer.groups, run) if layer.may_recode else 1
    if (pruned := pruned_time(layer.kept, runs * run, layer.maps)) < 1:
        step, recoded = step * pruned, 1
    elif layer.suits_winograd:
        step *= min(_WINOGRAD + _WINOGRAD_CHANNELS / min(layer.channels, layer.maps), recoded)
    else:
        step *= recoded
    row = tile.cost(layer.maps, runs, run) * step + vectors * _RESULT
    row += _PRODUCT_ROW + runs * _SHORT_LOOP / layer.target.registers
    reading = vectors * runs * run * _READ * (recoded < 1)  # it has too little else to do meanwhile
    return layer.groups * (layer.pixels * row + reading)


def _sparse(layer: Layer) -> float | None:
    if layer.nonzero >= 1 or layer.groups > 1:
        return None
    needed, depth = math.ceil(layer.maps / layer.lanes), layer.channels * math.prod(layer.kernel)
    vectors, run = panel_vectors(needed), layer.channels * layer.kernel[-1]
    slices = depth / run * math.ceil(run / SLICE)
    terms = depth * layer.nonzero * (vectors + 1) * _MULTIPLY_ADD
    panel = terms + slices * _SPARSE_SLICE + vectors * _RESULT
    return layer.pixels * math.ceil(needed / vectors) * panel


def _side_by_side(layer: Layer) -> float | None:
    dot, per_vector = layer.groups_dot, layer.lanes // max(layer.maps, 1)
    is_depthwise = layer.channels == layer.maps == 1
    loads = per_vector * layer.channels / (layer.lanes * dot.depth)
    fits = layer.fixed_weights and per_vector > 1 and layer.channels <= MOST_CHANNELS and loads <= 4
    fits = fits and (layer.masks or layer.lanes % layer.maps == 0)
    if layer.groups == 1 or not (fits or is_depthwise):
        return None
    *outer, rows, taps = 1, *layer.kernel
    by_rows = layer.channels * math.ceil(rows / dot.depth)
    steps = by_rows if layer.channels % dot.depth else rows * layer.channels // dot.depth
    step = _MULTIPLY_ADD * (1 if is_depthwise else _SHUFFLED * max(loads, 1)) * _SHARED_LOADS
    step *= _ODD_CHANNELS if layer.channels & (layer.channels - 1) else 1
    vector = math.prod(outer) * taps * steps * step + _RESULT
    return layer.pixels * math.ceil(layer.groups / per_vector) * vector


def _thin(layer: Layer, width: int, maps: int, depth: int, load: float) -> float:
    """Of one row of a group's result. `load` is that of a vector of the input."""
    rows, vectors = thin_tile(layer.target.registers, maps, math.ceil(width / layer.lanes))
    step = max(rows * vectors * _MULTIPLY_ADD * _THIN, vectors * load, _LATENCY)
    tile = depth * step + rows * vectors * _RESULT + _SHORT_LOOP * _LATENCY
    return math.ceil(width / (vectors * layer.lanes)) * maps / rows * tile


def _pointwise(layer: Layer, pixels: int, maps: int) -> float:
    """Of all planes, with this many `pixels` in each."""
    return layer.batch * layer.groups * _thin(layer, pixels, maps, layer.channels, _UNALIGNED_LOAD)


def _suits_planes(layer: Layer) -> bool:
    return layer.product_dot.total.is_float and layer.fixed_weights and layer.lanes > 1


def _planar(layer: Layer) -> float | None:
    stride, width, taps = layer.strides[-1], layer.output[-1], math.prod(layer.kernel)
    if not _suits_planes(layer):
        return None
    picked = _PICKED_LOAD * stride if stride <= SMALL_STRIDE else _UNALIGNED_LOAD * layer.lanes
    load = picked if stride > 1 else _UNALIGNED_LOAD
    rows = layer.pixels / width * layer.groups
    if taps > 1:
        return rows * _thin(layer, width, layer.maps, layer.channels * taps, load)
    picking = rows * layer.channels * math.ceil(width / layer.lanes) * (load + _COPY / 2)
    products = _pointwise(layer, math.prod(layer.output), layer.maps)
    return products if layer.is_pointwise else products + picking


def _tap_by_tap(layer: Layer) -> float | None:
    taps, pixels, width = math.prod(layer.kernel), math.prod(layer.input), layer.output[-1]
    fits = 1 < taps <= MOST_ADDED_TAPS and max(layer.strides) == 1
    if not (fits and _suits_planes(layer) and layer.skips_padding):
        return None
    planes = layer.batch * layer.groups * layer.maps * taps
    is_cached = planes * pixels / layer.lanes <= _CACHED_VECTORS
    if layer.maps * taps > _MOST_TAP_PRODUCTS * layer.channels and not is_cached:
        return None
    vectors = planes * math.prod(layer.output[:-1]) * math.ceil(width / layer.lanes)
    adding = vectors * (_ADDED_TAP if is_cached else _UNCACHED_TAP) + _LAUNCH
    return _pointwise(layer, pixels, layer.maps * taps) + adding


def _depthwise_planar(layer: Layer) -> float | None:
    (*beyond, rows, taps), width = (1, *layer.kernel), layer.output[-1]
    loads = covered_vectors(Slide(taps, layer.strides[-1], layer.dilations[-1]), layer.lanes)
    is_small = rows * taps <= MOST_TAPS and math.prod(layer.kernel) <= FLOAT_TERMS
    fits = layer.channels == layer.maps == 1 and is_small and loads <= MOST_VECTORS
    has_masks = layer.masks and layer.target.has("avx2")
    if not (fits and has_masks and _suits_planes(layer) and layer.skips_padding):
        return None
    stride, dilation = (1, *layer.strides)[-2], (1, *layer.dilations)[-2]
    lines = rows if dilation > 1 else min(rows, (3 * stride + rows) / 4)
    # A tap that reaches a third vector takes several shuffles.
    ends = ((layer.lanes - 1) * layer.strides[-1] + n * layer.dilations[-1] for n in range(taps))
    shuffles = sum(1 if end < 2 * layer.lanes else 4 for end in ends)
    plane = lines * (loads + shuffles) * _SHUFFLE + rows * taps * _MULTIPLY_ADD * _SHARED_LOADS
    vectors = layer.pixels / width * layer.groups * math.ceil(width / layer.lanes)
    return vectors * (math.prod(beyond) * plane + _RESULT)


def _turning(vectors: float, is_detour: bool) -> float:
    cost = vectors * (_TURN if vectors <= _MANY_VECTORS else _LARGE_TURN)
    return cost * _DETOUR if is_detour else cost


def _layouts(layer: Layer, method: Method) -> float:
    """Of bringing the input to where the method reads it, and the result to where it is wanted."""
    in_planes = method.in_planes
    planes = layer.batch * layer.groups * layer.channels / layer.lanes
    inside, bordered = (planes * math.prod(shape) for shape in (layer.input, layer.padded))
    bordered = bordered if method.pads else inside
    cost = (bordered - inside) * _COPY
    if not (layer.from_planes if in_planes else layer.from_pixels):
        cost += _turning(inside, in_planes)
    elif bordered > inside:
        copying = _COPY if inside <= _CACHED_VECTORS else _UNCACHED_COPY
        cost += inside * (copying + in_planes * _PADDED_ROW * layer.lanes / max(layer.input[-1], 1))
    # So few maps may as well stay in planes, since the next layer can read them there.
    is_indifferent = layer.groups * layer.maps <= (SMALL_STRIDE if in_planes else 1)
    is_turned = in_planes != layer.to_planes and not is_indifferent
    return cost + _turning(layer.results, in_planes) * is_turned


_ARITHMETIC = {
    Method.PRODUCT: _product,
    Method.SPARSE: _sparse,
    Method.SIDE_BY_SIDE: _side_by_side,
    Method.PLANAR: _planar,
    Method.TAP_BY_TAP: _tap_by_tap,
    Method.DEPTHWISE_PLANAR: _depthwise_planar,
}


class Choice(NamedTuple):
    method: Method
    cost: float


def cheapest(layer: Layer, piece: Layer | None = None, count: float = 1) -> Choice:
    """For a whole layer, or for the arithmetic of `count` pieces of it like this one."""
    if not (layer.results and layer.channels):
        return Choice(Method.PRODUCT, 0)
    bordered = replace(layer, padded=piece.padded) if piece else layer
    choices = (
        Choice(method, count * cost + _layouts(bordered, method))
        for method, arithmetic in _ARITHMETIC.items()
        if (cost := arithmetic(piece or layer)) is not None
    )
    return min(choices, key=lambda choice: choice.cost)


def cost_of_joining(layer: Layer, count: int, summed: int, weights: float) -> float:
    """Of pieces that hold `weights` times the layer's. Each result is a sum of `summed` of them."""
    all_weights = layer.groups * layer.maps * layer.channels * math.prod(layer.kernel) / layer.lanes
    passes = layer.results * _COPY * (2 * summed) * (count > 1)
    return (count - 1) * _STEP + passes + all_weights * _READ * max(weights - 1, 0)
