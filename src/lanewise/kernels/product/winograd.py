"""Winograd's convolution: fewer products, by evaluating tiles of the input at a few points.

A tile of inputs is transformed, each point is multiplied by its own matrix of weights, and the
sums are transformed back into a smaller tile of outputs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lanewise.dtypes import INT64, Array
from lanewise.jit import (
    Int,
    Odometer,
    Pointer,
    Span,
    Value,
    as_value,
    ceil_div,
    clamp,
    fma,
    grid,
    loop,
    minimum,
    parallel,
    scratch,
    spans,
    volume,
    when,
    where,
    worker,
)
from lanewise.jit.pool import MOST_THREADS
from lanewise.kernels.product.blocked import Streamed, heights
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.views import Fused, Strided, View

# With their negatives, zero and infinity. These keep the rounding error lowest.
_POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}


def _combination(coefficients: Sequence[float], values: Sequence[Value]) -> Value:
    (factor, value), *rest = sorted(
        ((float(c), v) for c, v in zip(coefficients, values, strict=True) if c),
        key=lambda term: term[0] != 1,
    )
    total = value if factor == 1 else value * factor
    for factor, value in rest:
        total = total + value if factor == 1 else fma(value, factor, total)
    return total


@dataclass(frozen=True)
class Axis:
    """How one spatial axis is tiled. A filter longer than `taps` is taken in `parts`."""

    points: int
    taps: int
    parts: int
    dilation: int

    @property
    def outputs(self) -> int:
        return self.points - self.taps + 1

    @property
    def _finite(self) -> list[float]:
        return [0, *(sign * p for p in _POINTS[self.points] for sign in (1, -1))]

    @property
    def weight_matrix(self) -> Array:
        if self.points == 1:
            return np.ones((1, 1))
        rows = [
            p ** np.arange(self.taps) / math.prod(p - q for q in self._finite if q != p)
            for p in self._finite
        ]
        return np.array([*rows, np.eye(self.taps)[-1]])

    def spread(self, x: Sequence[Value]) -> list[Value]:
        """Inputs to points. A point and its negative share their even and odd terms."""

        def vanishing(but: float | None) -> list[float]:
            roots = [p for p in self._finite if p != but]
            return [*np.poly(roots)[::-1], 0][: self.points]

        points = [_combination(vanishing(0), x)]
        for p in _POINTS[self.points]:
            even, odd = (_combination(vanishing(p)[n::2], x[n::2]) for n in range(2))
            points += [even + odd, even - odd]
        return [*points, _combination(vanishing(None), x)]

    def collect(self, sums: Sequence[Value]) -> list[Value]:
        """Points to outputs."""
        pairs = list(zip(sums[1:-1:2], sums[2:-1:2], strict=True))
        parities = [a + b for a, b in pairs], [a - b for a, b in pairs]
        outputs = [
            _combination([p**n for p in _POINTS[self.points]], parities[n % 2])
            for n in range(self.outputs)
        ]
        outputs[0] += sums[0]
        outputs[-1] += sums[-1]
        return outputs

    def tiles(self, length: Int) -> Int:
        """With a dilation, that many tiles interleave."""
        return ceil_div(length, self.outputs * self.dilation) * self.dilation

    def origin(self, tile: Int) -> Int:
        return tile // self.dilation * (self.outputs * self.dilation) + tile % self.dilation


@dataclass(frozen=True)
class Layout:
    """A thread's workspace: a block of transformed tiles, then their sums for one panel."""

    axes: tuple[Axis, ...]
    tile: Tile
    channels: int
    block: int  # tiles

    @property
    def points(self) -> int:
        return math.prod(axis.points for axis in self.axes)

    @property
    def depth(self) -> int:
        return self.channels * math.prod(axis.parts for axis in self.axes)

    @cached_property
    def strides(self) -> tuple[int, int, int]:
        """Between tiles and between points of the inputs, and between points of the sums.

        An odd number of cache lines keeps the points of a tile out of each other's cache sets.
        """
        lanes = self.tile.dot.lanes
        row = -(-self.depth // lanes) * lanes
        return row, (self.block * row // lanes | 1) * lanes, self.block * self.tile.width + lanes

    @property
    def size(self) -> int:
        return self.points * sum(self.strides[1:])


Load = Callable[[Sequence[Int]], Value]
Store = Callable[[Sequence[Int], Value], None]


def _transform(
    axes: Sequence[Axis],
    apply: Callable[[Axis, list[Value]], list[Value]],
    load: Load,
    store: Store,
    like: Tile,
) -> None:
    """Apply a transform along each axis that has one, through the stack between them."""
    shape: list[int] = [axis.points for axis in axes]
    active = [number for number, axis in enumerate(axes) if axis.points > 1]
    lanes = like.dot.lanes
    for number in active:
        staging = scratch(like.dot.total, math.prod(shape) * lanes)
        strides = [math.prod(shape[a + 1 :]) * lanes for a in range(len(shape))]
        places = Strided(tuple(shape), tuple(strides))
        for index in grid([*shape[:number], 1, *shape[number + 1 :]]):
            before, after = index[:number], index[number + 1 :]
            line = apply(axes[number], [load([*before, n, *after]) for n in range(shape[number])])
            for n, value in enumerate(line):
                if number == active[-1]:
                    store([*before, n, *after], value)
                else:
                    staging[Span(places.locate([*before, n, *after])[0], lanes)] = value
        shape[number] = len(line)
        load = lambda at, s=staging, p=places: s[Span(p.locate(at)[0], lanes)]  # type: ignore[misc]  # noqa: E731


def _flat(index: Sequence[Int], shape: Sequence[int]) -> Int:
    strides = tuple(math.prod(shape[a + 1 :]) for a in range(len(shape)))
    return Strided(tuple(shape), strides).locate(index)[0]


def _spread_tile(
    x: Fused, image: Int, corner: Sequence[Int], into: Pointer, layout: Layout
) -> None:
    axes, lanes, sizes = layout.axes, layout.tile.dot.lanes, x.shape[1:-1]
    points, parts = [axis.points for axis in axes], [axis.parts for axis in axes]
    for part in grid(parts):
        for span in spans(0, layout.channels, lanes):

            def load(index: Sequence[Int]) -> Value:
                inside, nearest = as_value(True), []
                for axis, start, p, i, size in zip(axes, corner, part, index, sizes, strict=True):
                    position = as_value(start + (p * axis.taps + i) * axis.dilation)
                    nearest.append(clamp(position, 0, size - 1))
                    inside &= nearest[-1] == position
                return where(inside, x[image, *nearest, span], 0)

            def store(index: Sequence[Int], value: Value) -> None:
                offset = (
                    _flat(index, points) * layout.strides[1] + _flat(part, parts) * layout.channels
                )
                into[span.at(offset + span.start)] = value

            _transform(axes, Axis.spread, load, store, layout.tile)


def _collect_tile(
    sums: Pointer, out: Fused, image: Int, corner: Sequence[Int], column: Int, layout: Layout
) -> None:
    axes, tile, (_, *sizes, columns) = layout.axes, layout.tile, out.shape
    points, outputs, lanes = [a.points for a in axes], [a.outputs for a in axes], tile.dot.lanes
    finished = scratch(sums.dtype, math.prod(outputs) * tile.width)
    for lane in loop(0, tile.width, lanes):
        _transform(
            axes,
            Axis.collect,
            lambda at: sums[Span(_flat(at, points) * layout.strides[2] + lane, lanes)],
            lambda at, v: finished.__setitem__(
                Span(_flat(at, outputs) * tile.width + lane, lanes), v
            ),
            tile,
        )
    present = [
        minimum(axis.outputs, ceil_div(size - start, axis.dilation))
        for axis, size, start in zip(axes, sizes, corner, strict=True)
    ]
    even = isinstance(columns, int) and columns % tile.width == 0
    for index in grid(present):
        pixel = [
            start + i * axis.dilation for axis, start, i in zip(axes, corner, index, strict=True)
        ]
        line = finished + _flat(index, outputs) * tile.width
        for span in spans(0, tile.width if even else minimum(tile.width, columns - column), lanes):
            out[image, *pixel, span.at(column + span.start)] = line[Span(span.start, lanes)]


def winograd(
    x: Fused, weights: View, out: Fused, workspace: View, borders: Sequence[Int], *, layout: Layout
) -> None:
    """`x` and `out` are [N, *spatial, C]; `weights` is [vector, panel, point, depth, lane]."""
    axes, tile, depth = layout.axes, layout.tile, layout.depth
    row, point_stride, sums_stride = layout.strides
    images, *sizes, columns = out.shape
    shape = [images, *(axis.tiles(size) for axis, size in zip(axes, sizes, strict=True))]
    count, matrix = volume(shape), depth * tile.width
    groups = ceil_div(count, tile.rows)
    blocks = ceil_div(groups, layout.block // tile.rows)
    # Which block each thread has transformed, so that the block's next panel need not.
    holds = scratch(INT64, MOST_THREADS + 1)
    for thread in loop(workspace.shape[0]):
        holds[thread] = -1
    cost = layout.points * layout.block * matrix // 8
    for block, panel in parallel([blocks, tile.panels(columns)], cost):
        first = block * groups // blocks * tile.rows
        taken = minimum((block + 1) * groups // blocks * tile.rows, count) - first
        spread = workspace.at(worker())
        sums = spread + layout.points * point_stride

        def tiles() -> Iterator[tuple[Int, Int, list[Int]]]:
            walker = Odometer(shape, first)
            for number in loop(taken):
                image, *index = walker.index
                yield number, image, [axis.origin(i) for axis, i in zip(axes, index, strict=True)]
                walker.advance()

        with when(holds[worker()] != block):
            holds[worker()] = block
            for number, image, corner in tiles():
                corner = [start - border for start, border in zip(corner, borders, strict=True)]
                _spread_tile(x, image, corner, spread + number * row, layout)
        for point in loop(layout.points):
            at = weights.pointer + (panel * layout.points + point) * (matrix // tile.vectors)
            stream = Streamed(tile, at, weights.strides[0], depth, taken)
            for start in loop(0, taken, tile.rows):
                for height in heights(tile, taken, taken - start):
                    lines = [minimum(start + n, taken - 1) for n in range(height)]
                    rows = [spread + (point * point_stride + line * row) for line in lines]
                    totals = stream.multiply(start, rows, Strided((depth,), (1,)))
                    tile.store(totals, sums + (point * sums_stride + start * tile.width))
        for number, image, corner in tiles():
            _collect_tile(
                sums + number * tile.width, out, image, corner, panel * tile.width, layout
            )
