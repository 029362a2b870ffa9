"""The calls that stand for all calls: many points in the space of a model's open sizes.

A column holds one quantity for every point. Guards are evaluated on whole columns, so it costs
little to find the points that no program takes yet.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

# Floats hold any size exactly, and do not wrap where a guard multiplies by a huge number.
Column: TypeAlias = NDArray[np.float64]
Quantity: TypeAlias = Column | int
Mask: TypeAlias = NDArray[np.bool_]

USUAL_LENGTH = 128
_GRID_POINTS, _RANDOM_POINTS = 1 << 13, 1 << 14
_MOST_LINES = 512  # of points that each go through `_SWEEP`
# Every small size, the multiples of 32 that image models want, and the ends of powers of two.
_SWEEP = sorted(
    {*range(66), *range(96, 2049, 32)}
    | {(1 << power) + step for power in range(7, 21) for step in (-1, 0, 1)}
)
_SWEPT_SHARE = 1 / 3  # of the sizes that are drawn; the others are usual, or 0, 1 or 2
_KEPT_SHARE = 0.5  # of the points, in which an element of data keeps its example's value
_TIED_SHARE = 0.5  # in which it follows a quantity that has the same value in the example


def at(quantity: Quantity, point: int) -> int:
    return int(quantity[point] if isinstance(quantity, np.ndarray) else quantity)


def distance(column: Column, usual: int) -> Column:
    """In doublings, with 0 as one more below 1, and negative numbers beyond that."""
    doublings = np.abs(np.log2(np.maximum(np.abs(column), 1) / max(usual, 1)))
    beyond = np.log2(2 * max(usual, 1)) + doublings * (column < 0)
    return np.select([column == usual, column <= 0], [0, beyond], doublings)


def _grid(usual: Sequence[int]) -> Column:
    """Every combination of as many telling values as fit."""
    values = [[*dict.fromkeys([n, 1, 0, 2 * n, n + 1, 2, 3, *_SWEEP])] for n in usual]
    count = max(int(_GRID_POINTS ** (1 / max(len(usual), 1))), 2)
    combinations = itertools.product(*(each[:count] for each in values))
    return np.array([*itertools.islice(combinations, _GRID_POINTS)], np.float64).T


def _around(centre: Sequence[int]) -> Iterator[Column]:
    """One size at a time goes through `_SWEEP`, alone or with a second one in step."""
    for pair in itertools.product(range(len(centre)), repeat=2):
        moved = np.isin(np.arange(len(centre)), pair)
        points = np.array(centre)[:, None] + moved[:, None] * (np.array(_SWEEP) - centre[pair[0]])
        yield points[:, (points >= 0).all(0)].astype(np.float64)


class Points:
    """`sizes` has a column for each open size. The first point has their `usual` values.

    Most models accept few of all combinations, so many points lie around those known to be `valid`.
    """

    def __init__(self, usual: Sequence[int], valid: Sequence[Sequence[int]] = ()) -> None:
        self._random = np.random.default_rng(len(valid))
        drawn = np.array([self._drawn(n, _RANDOM_POINTS) for n in usual], np.float64)
        drawn = drawn.reshape(len(usual), _RANDOM_POINTS)
        for number, size in enumerate(drawn if len(usual) > 1 else ()):
            is_tied = self._random.random(_RANDOM_POINTS) < 1 / len(usual)
            size[is_tied] = self._tied(np.delete(drawn, number, 0))[is_tied]
        lines = [line for centre in (usual, *valid) for line in _around(centre)]
        self._random.shuffle(lines)
        self.sizes: Column = np.concatenate([_grid(usual), *lines[:_MOST_LINES], drawn], axis=1)
        self.count = self.sizes.shape[1]
        self.distance: Column = sum(map(distance, self.sizes, usual), np.zeros(self.count))

    def sizes_at(self, point: int) -> tuple[int, ...]:
        return tuple(map(int, self.sizes[:, point]))

    def _drawn(self, usual: int, count: int) -> Column:
        chosen = self._random.choice([usual, usual, 1, 1, 0, 2], count)
        is_any = self._random.random(count) < _SWEPT_SHARE
        return np.where(is_any, self._random.choice(_SWEEP, count), chosen).astype(np.float64)

    def _tied(self, sizes: Column) -> Column:
        """One of these sizes or the sum of two, as a mask is as long as a past and a prompt."""
        count, points = sizes.shape
        first, second = sizes[self._random.integers(count, size=(2, points)), np.arange(points)]
        tied: Column = first + second * self._random.integers(2, size=points)
        return tied

    def element(
        self,
        points: NDArray[np.intp],
        example: int,
        alike: Sequence[Quantity],
        lowest: float,
        largest: float,
    ) -> tuple[Column, Column]:
        """Values for an integer that a size is taken from, and what they add to the distance.

        It may have to equal one of the quantities that are `alike` in the example.
        """
        usual, count = max(example, USUAL_LENGTH), len(points)  # made-up inputs give few boxes
        kinds = [self._drawn(usual, count), self._drawn(usual, count), -self._drawn(1, count)]
        kinds += [self._tied(self.sizes[:, points])] if len(self.sizes) else []
        other = np.choose(self._random.integers(len(kinds), size=count), kinds)
        is_kept = self._random.random(count) < _KEPT_SHARE
        column = np.where(is_kept | (other < lowest) | (other > largest), float(example), other)
        is_tied = np.full(count, False)
        if columns := [np.broadcast_to(each, count) for each in alike]:
            chosen = self._random.integers(len(columns), size=count)
            tied = np.array(columns)[chosen, np.arange(count)]
            is_tied = (self._random.random(count) < _TIED_SHARE) & (lowest <= tied)
            column = np.where(is_tied := is_tied & (tied <= largest), tied, column)
        return column, distance(column, usual) * ~is_tied
