"""The linear maps of Winograd's convolution, which evaluate a tile at a few points and back."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from lanewise.dtypes import FLOAT32, Array
from lanewise.jit import Int, Span, Value, fma, grid, minimum, scratch
from lanewise.kernels.views import Strided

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
    """How one spatial axis is tiled. A filter too long for the points is taken in `parts`."""

    points: int
    length: int  # of the filter
    parts: int
    dilation: int

    @property
    def taps(self) -> int:
        """Of one part. The last is filled up with zeros."""
        return -(-self.length // self.parts)

    @property
    def outputs(self) -> int:
        return self.points - self.taps + 1

    @property
    def extent(self) -> int:
        """The inputs that a tile reads."""
        return self.points + (self.parts - 1) * self.taps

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

    def weigh(self, taps: Sequence[Value]) -> list[Value]:
        """`weight_matrix` times the taps. A point and its negative share their even terms."""
        if self.points == 1:
            return list(taps)
        first, *pairs, last = self.weight_matrix
        points = [_combination(first, taps)]
        for positive, negative in zip(pairs[::2], pairs[1::2], strict=True):
            even = _combination(positive[::2], taps[::2])
            points += [
                _combination([1, *row[1::2]], [even, *taps[1::2]]) for row in (positive, negative)
            ]
        return [*points, _combination(last, taps)]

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

    def windows(self, x: Sequence[Value]) -> list[Value]:
        """From a tile's inputs to the sum of those under each output's filter."""
        pairs = [a + b for a, b in itertools.pairwise(x)]
        sums = []
        for n in range(self.outputs):
            # Pairs that start at odd positions serve two windows each.
            first, stop = n | 1, n + self.length
            terms = [
                *x[n:first],
                *pairs[first : stop - 1 : 2],
                *x[stop - (stop - first) % 2 : stop],
            ]
            sums.append(reduce(Value.__add__, terms))
        return sums

    def tiles(self, length: Int) -> Int:
        """With a dilation, that many tiles interleave."""
        period = self.outputs * self.dilation
        return length // period * self.dilation + minimum(length % period, self.dilation)

    def origin(self, tile: Int) -> Int:
        return tile // self.dilation * (self.outputs * self.dilation) + tile % self.dilation


def flat(index: Sequence[Int], shape: Sequence[int]) -> Int:
    """The position of `index` in the order of `grid`."""
    strides = tuple(math.prod(shape[a + 1 :]) for a in range(len(shape)))
    return Strided(tuple(shape), strides).locate(index)[0]


def transform(
    axes: Sequence[Axis],
    apply: Callable[[Axis, list[Value]], list[Value]],
    shape: Sequence[int],
    load: Callable[[Sequence[Int]], Value],
    store: Callable[[Sequence[Int], Value], None],
    lanes: int,
    start: int = 0,
) -> None:
    """Map a box of vectors along each axis from `start` on, through the stack between them."""
    number, *later = (n for n in range(start, len(axes)) if axes[n].points > 1)
    staging = scratch(FLOAT32, math.prod(shape) * lanes) if later else None
    for index in grid([*shape[:number], 1, *shape[number + 1 :]]):
        before, after = index[:number], index[number + 1 :]
        line = apply(axes[number], [load([*before, n, *after]) for n in range(shape[number])])
        for n, value in enumerate(line):
            if staging is None:
                store([*before, n, *after], value)
            else:
                staging[Span(flat([*before, n, *after], shape) * lanes, lanes)] = value
    if staging is not None:
        mapped = [*shape[:number], len(line), *shape[number + 1 :]]

        def staged(at: Sequence[Int]) -> Value:
            return staging[Span(flat(at, shape) * lanes, lanes)]

        transform(axes, apply, mapped, staged, store, lanes, later[0])
