"""Winograd's convolution: fewer products, by evaluating tiles of the input at a few points.

A tile of inputs is transformed, each point is multiplied by its own matrix of weights, and the
sums are transformed back into a smaller tile of outputs. That spreads the rounding errors of all
the tile's inputs over all its outputs, so a tile that fails the gate of `evenness` takes the plain
sums instead.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import BOOL, FLOAT32
from lanewise.jit import (
    Int,
    Odometer,
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    ceil_div,
    concat,
    constant,
    either,
    fma,
    fold_lanes,
    grid,
    is_static,
    loop,
    minimum,
    parallel,
    scratch,
    shuffle,
    spans,
    split,
    volume,
    when,
    where,
    worker,
)
from lanewise.kernels.product.blocked import Blocks, HeldBlocks
from lanewise.kernels.product.evenness import Check
from lanewise.kernels.product.row_block import Streams, add_slice, rows_of
from lanewise.kernels.product.slices import FLOAT_TERMS, Slice, slices
from lanewise.kernels.product.tile import PRODUCTS_PER_OPERATION, Tile
from lanewise.kernels.product.transforms import Axis, flat, transform
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, Strided, View

_SHORT_DEPTH = 64


@dataclass(frozen=True)
class Tiling:
    """The shape of the work, and of a thread's workspace.

    That holds a block of tiles, their sums for one panel, and whether each tile, and any, is even.
    Then come the points of a slice of the panel, if weights are transformed as they are needed.
    """

    axes: tuple[Axis, ...]
    tile: Tile  # of registers, whose rows are tiles of the input
    channels: int
    block: int  # tiles
    fresh_channels: int = 0  # of such a slice; 0 where the weights are held transformed

    @property
    def point_shape(self) -> list[int]:
        return [axis.points for axis in self.axes]

    @property
    def output_shape(self) -> list[int]:
        return [axis.outputs for axis in self.axes]

    @property
    def points(self) -> int:
        return math.prod(self.point_shape)

    @property
    def depth(self) -> int:
        return self.channels * math.prod(axis.parts for axis in self.axes)

    @property
    def share(self) -> float:
        """Of the inputs that a tile mixes, those of one output."""
        return math.prod(axis.length / (axis.points * axis.parts) for axis in self.axes)

    @cached_property
    def strides(self) -> tuple[int, int, int]:
        """Between tiles and between points of the inputs, and between points of the sums.

        An odd number of cache lines keeps the points of a tile out of each other's cache sets.
        """
        lanes = self.tile.dot.lanes
        row = -(-self.depth // lanes) * lanes
        return row, (self.block * row // lanes | 1) * lanes, self.block * self.tile.width + lanes

    @property
    def fresh_start(self) -> int:
        flags = (self.block // self.tile.width + 1) * self.tile.width
        return self.points * sum(self.strides[1:]) + flags

    @property
    def fresh_stride(self) -> int:
        """Between the points of the freshly transformed weights."""
        elements = self.fresh_channels * self.tile.width
        return elements + self.tile.dot.lanes if elements else 0

    @property
    def size(self) -> int:
        return self.fresh_start + self.points * self.fresh_stride

    def offset(self, point: Sequence[Int], part: Sequence[Int]) -> Int:
        """Of the first channel, within a tile of the workspace."""
        parts = [axis.parts for axis in self.axes]
        return flat(point, self.point_shape) * self.strides[1] + flat(part, parts) * self.channels


class Weights(NamedTuple):
    """Of one group. The kernel is given those of all, along a first axis."""

    transformed: View | None  # [vector, panel, point, depth, lane]
    plain: View  # [panel, *kernel, C, column]
    gains: View  # [C], and
    needs: View  # `own` and `mixed`, as `evenness.Gate` has them


def _read_pixel(x: Fused, index: Sequence[Int], into: Pointer, gains: View, lanes: int) -> Value:
    """Copy a pixel's channels. Gives their mass and then their squares, each in half the lanes."""
    (channels,) = gains.shape
    assert isinstance(channels, int)
    # Several registers at a time, so that the sums do not wait for each other.
    width = next((n * lanes for n in (4, 2) if channels % (n * lanes) == 0), lanes)
    mass, squares = (Variable(-0.0, FLOAT32, width) for _ in range(2))  # -0 need not be added
    for span in spans(0, channels, width):
        into[span] = value = x[*index, span]
        size = span.keep(abs(value) * gains[span], 0)
        mass += size
        squares.set(fma(size, size, squares))
    both = [fold_lanes(total.get(), Value.__add__, lanes) for total in (mass, squares)]
    lows, highs = zip(*(split(total, lanes // 2) for total in both), strict=True)
    return concat(lows) + concat(highs)


def _mass_and_squares(measures: Value) -> tuple[Value, Value]:
    """The sums of the two halves, which are added up side by side."""
    half = measures.lanes // 2
    for step in (half >> level for level in range(1, half.bit_length())):
        measures += shuffle(measures, measures, [lane ^ step for lane in range(2 * half)])
    return measures[0], measures[half]


def _read_tile(
    x: Fused,
    image: Int,
    corner: Sequence[Int],
    stops: Sequence[Int],
    into: Pointer,
    weights: Weights,
    tiling: Tiling,
) -> Value:
    """Copy a tile with its border, and tell whether it is even. No window reaches the `stops`."""
    axes, channels, lanes = tiling.axes, tiling.channels, tiling.tile.dot.lanes
    extents = [axis.extent for axis in axes]
    measures, whole = scratch(FLOAT32, math.prod(extents) * lanes), Variable(0, FLOAT32, lanes)
    boundless = constant([math.inf, *[0] * (lanes - 1)], FLOAT32)  # lets absent windows pass
    for part in grid([axis.parts for axis in axes]):
        for point in grid(tiling.point_shape):
            place = [p * axis.taps + i for axis, p, i in zip(axes, part, point, strict=True)]
            pixel = [c + i * a.dilation for a, c, i in zip(axes, corner, place, strict=True)]
            inside, reached = as_value(True), as_value(True)
            for position, size, stop in zip(pixel, x.shape[1:-1], stops, strict=True):
                inside &= as_value(position >= 0) & (position < size)
                reached &= position < stop
            values = into + tiling.offset(point, part)
            slot = Span(flat(place, extents) * lanes, lanes)
            for has_values in either(inside):
                if has_values:
                    read = _read_pixel(x, [image, *pixel], values, weights.gains, lanes)
                    measures[slot] = read
                    whole += read
                else:
                    for span in spans(0, channels, lanes):
                        values[span] = 0
                    measures[slot] = where(reached, 0, boundless)
    check = Check(*_mass_and_squares(whole.get()), weights.needs[0], weights.needs[1])
    transform(
        axes,
        Axis.windows,
        extents,
        lambda at: measures[Span(flat(at, extents) * lanes, lanes)],
        lambda _, window: check.add(*_mass_and_squares(window)),
        lanes,
    )
    return check.passes(tiling.share)


def _spread_tile(values: Pointer, tiling: Tiling) -> None:
    """From inputs to points, in place. A row of the workspace has whole vectors."""
    lanes, shape = tiling.tile.dot.lanes, tiling.point_shape
    for start in loop(0, tiling.depth, lanes):

        def span(point: Sequence[Int]) -> Span:
            return Span(flat(point, shape) * tiling.strides[1] + start, lanes)

        transform(
            tiling.axes,
            Axis.spread,
            shape,
            lambda point: values[span(point)],
            lambda point, value: values.__setitem__(span(point), value),
            lanes,
        )


def _weigh_slice(plain: View, channels: Int, into: Pointer, tiling: Tiling) -> None:
    """From [*kernel, channel and column] to [point, channel and column], in registers."""
    lanes = tiling.tile.dot.lanes
    for start in loop(0, channels * tiling.tile.width, lanes):
        values = np.empty([axis.length for axis in tiling.axes], object)
        for tap in np.ndindex(values.shape):
            values[tap] = plain.at(tap)[Span(start, lanes)]
        # Each axis in turn comes first, and its points go last.
        for turn, axis in enumerate(tiling.axes, 1):
            lines = values.reshape(len(values), -1).T
            values, rest = np.empty((len(lines), axis.points), object), values.shape[1:]
            for number, line in enumerate(lines):
                for point, value in enumerate(axis.weigh(list(line))):
                    values[number, point] = value
                    if turn == len(tiling.axes):
                        at = (number * axis.points + point) * tiling.fresh_stride
                        into[Span(at + start, lanes)] = value
            values = values.reshape(*rest, axis.points)


def _multiply_points(
    values: Pointer,
    count: Int,
    weights: Weights,
    panel: Int,
    sums: Pointer,
    tiling: Tiling,
    inline: bool,
) -> None:
    """Each point of `count` tiles times its matrix."""
    tile, (row, point_stride, sums_stride) = tiling.tile, tiling.strides
    rows = rows_of(Strided((count,), (row,)), 0, count, tiling.block, tile, inline)

    def add(point: Int, piece: Slice, matrix: Streams | Pointer) -> None:
        left, depth = values + (point * point_stride + piece.start), Strided(piece.shape, (1,))
        add_slice(left, rows, depth, matrix, tile, sums + point * sums_stride, piece.start > 0)

    if held := weights.transformed:
        for point in loop(tiling.points):
            for piece in slices([tiling.depth], FLOAT_TERMS):
                add(point, piece, Streams(held.at([0, panel, point, piece.start]), held.strides[0]))
        return
    fresh, taps = values + tiling.fresh_start, [axis.length for axis in tiling.axes]
    share = -(-tiling.fresh_channels * tile.vectors // tiling.points) * tile.dot.lanes
    for piece in slices([tiling.depth], tiling.fresh_channels):
        plain = weights.plain.within([panel])
        plain = replace(plain, pointer=plain.pointer + piece.start * tile.width)
        _weigh_slice(plain, piece.shape[0], fresh, tiling)
        for point in loop(tiling.points):
            following = piece.shape[0] * tile.width + point * share
            for tap in grid(taps):  # each point fetches its share of the next slice
                for line in range(0, share, tile.dot.lanes):
                    (plain.at(tap) + (following + line)).prefetch(level=2)
            add(point, piece, fresh + point * tiling.fresh_stride)


def _collect_tile(sums: Pointer, into: Pointer, tiling: Tiling) -> None:
    """From the sums at the points to [*outputs, column]."""
    width, lanes = tiling.tile.width, tiling.tile.dot.lanes
    points, outputs = tiling.point_shape, tiling.output_shape
    for lane in loop(0, width, lanes):
        transform(
            tiling.axes,
            Axis.collect,
            points,
            lambda at: sums[Span(flat(at, points) * tiling.strides[2] + lane, lanes)],
            lambda at, v: into.__setitem__(Span(flat(at, outputs) * width + lane, lanes), v),
            lanes,
        )


def _plain_tile(values: Pointer, weights: View, panel: Int, into: Pointer, tiling: Tiling) -> None:
    """The same from a tile that was not transformed. `into` has room for a register tile more."""
    axes, tile, count = tiling.axes, tiling.tile, math.prod(tiling.output_shape)
    shape = tuple(map(as_value, tiling.output_shape))
    units = [[int(a == b) for b in range(len(axes))] for a in range(len(axes))]
    strides = tuple(tiling.offset(unit, []) for unit in units)
    rows = rows_of(Strided(shape, strides), 0, count, count, tile, inline=False)
    for position in grid([axis.length for axis in axes]):
        tap = [k % axis.taps for k, axis in zip(position, axes, strict=True)]
        part = [k // axis.taps for k, axis in zip(position, axes, strict=True)]
        for piece in slices([tiling.channels], FLOAT_TERMS):
            left = values + (tiling.offset(tap, part) + piece.start)
            matrix, depth = weights.at([panel, *position, piece.start]), Strided(piece.shape, (1,))
            add_slice(left, rows, depth, matrix, tile, into, sum(position, piece.start) > 0)


def _write_tile(
    sums: Pointer,
    out: Fused,
    image: Int,
    corner: Sequence[Int],
    column: Int,
    width: Int,
    tiling: Tiling,
) -> None:
    axes, tile, (_, *sizes, _) = tiling.axes, tiling.tile, out.shape
    present = [
        minimum(axis.outputs, ceil_div(size - start, axis.dilation))
        for axis, size, start in zip(axes, sizes, corner, strict=True)
    ]
    full, lanes = is_static(width, tile.width), tile.dot.lanes
    for index in grid(present):
        pixel = [c + i * axis.dilation for axis, c, i in zip(axes, corner, index, strict=True)]
        line = sums + flat(index, tiling.output_shape) * tile.width
        for span in tile.spans() if full else spans(0, width, lanes):
            out[image, *pixel, span.at(column + span.start)] = line[Span(span.start, lanes)]


def _open_axes(*_: object, tiling: Tiling) -> OpenAxes:
    """The batch, unless each point's product is too short to pay for a call to shared code."""
    return {0: [0], 2: [0]} if tiling.depth > _SHORT_DEPTH else {}


@open_sizes(_open_axes)
def winograd(
    x: Fused,
    all_weights: Weights,
    out: Fused,
    workspace: View,
    borders: Sequence[Int],
    *,
    tiling: Tiling,
) -> None:
    """`x` and `out` are [N, *spatial, C]. `borders` are the zeros before each spatial axis."""
    axes, tile, (images, *sizes, maps) = tiling.axes, tiling.tile, out.shape
    groups = all_weights.gains.shape[0]
    columns = maps // groups
    row, point_stride, sums_stride = tiling.strides
    shape = [images, *(axis.tiles(size) for axis, size in zip(axes, sizes, strict=True))]
    stops = [
        size + (axis.length - 1) * axis.dilation - border
        for axis, size, border in zip(axes, sizes, borders, strict=True)
    ]
    blocks = Blocks(volume(shape), tile, tiling.block // tile.rows, even=True)
    held, is_fixed = HeldBlocks(workspace.shape[0]), isinstance(blocks.rows, int)
    cost = tiling.points * tiling.block * tiling.depth * tile.width // PRODUCTS_PER_OPERATION
    for block, group, panel in parallel([blocks.count, groups, tile.panels(columns)], cost):
        weights = Weights._make(view and view.within([group]) for view in all_weights)
        own = x.starting_at([0] * (len(x.shape) - 1) + [group * tiling.channels])
        first, stop = blocks.bounds(block)
        count = stop - first
        values = workspace.at(worker())
        sums = values + tiling.points * point_stride
        evens = (sums + tiling.points * sums_stride).view(BOOL)

        def tiles() -> Iterator[tuple[Int, Int, list[Int]]]:
            walker = Odometer(shape, first)
            for number in loop(count):
                image, *index = walker.index
                yield number, image, [axis.origin(i) for axis, i in zip(axes, index, strict=True)]
                walker.advance()

        with held.if_new(block * groups + group):
            evens[tiling.block] = False
            for number, image, corner in tiles():
                corner = [start - border for start, border in zip(corner, borders, strict=True)]
                into = values + number * row
                evens[number] = even = _read_tile(own, image, corner, stops, into, weights, tiling)
                with when(even):
                    evens[tiling.block] = True
                    _spread_tile(into, tiling)
        with when(evens[tiling.block]):
            _multiply_points(values, count, weights, panel, sums, tiling, is_fixed)
        column, is_whole = panel * tile.width, is_static(columns % tile.width, 0)
        width = tile.width if is_whole else minimum(tile.width, columns - column)
        finished = scratch(FLOAT32, (math.prod(tiling.output_shape) + tile.rows) * tile.width)
        for number, image, corner in tiles():
            for was_spread in either(evens[number]):
                if was_spread:
                    _collect_tile(sums + number * tile.width, finished, tiling)
                else:
                    _plain_tile(values + number * row, weights.plain, panel, finished, tiling)
            _write_tile(finished, out, image, corner, group * columns + column, width, tiling)
