"""Decides whether a sum may be mixed with other data, as Winograd's convolution mixes a tile.

A sum must be right to 1e-4 of its own terms' magnitudes. Mixing gives it an error in proportion to
the L2 norm of all that is mixed, so those magnitudes must be known to be large enough against that
norm. They are at least `weak * mass - shortfall * norm`, of the sum's own inputs, wherever those
lie: `weak` is any size of weight, and `shortfall` the L2 norm of what the weights lack of it.

Inputs are measured times their channel's gain, and weights against the usual one of their map and
channel. Whole weights promise exact sums, and so count as zeros.
"""

import math
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import Array
from lanewise.jit import Value, Variable, fma, maths, maximum, minimum

_ERROR_PER_NORM = 0.05  # 1e4 times the error of a tile's worst output on real layers
_WEAK = 1 / 8, 1 / 16, 1 / 32  # each is safe, and the least demanding is taken
# Inputs that are all alike round alike, so their errors add up as their mass does, not as its norm.
# So a sum's inputs must also have this part of their fair share of the mass.
_LEAST_FAIR_SHARE = 0.2
# Within these limits nothing overflows, and no square vanishes.
_LEAST_MASS, _LEAST_GAIN, _LARGEST_WEIGHT = 2.0**-40, 2.0**-40, 2.0**20
_LARGEST_SQUARES = 2.0**100
_MAPS_AT_ONCE = 64  # bounds the memory of planning


class Gate(NamedTuple):
    """A sum's inputs need a mass of `own` times their norm, plus `mixed` times that of all."""

    gains: Array  # for each channel, up to 1
    own: float  # infinite if no input could be trusted
    mixed: float

    @classmethod
    def of(cls, weights: Array, share: float) -> "Gate":
        """For [map, channel, tap], where a sum has that `share` of the inputs that are mixed."""
        parts = np.array_split(weights, -(-len(weights) // _MAPS_AT_ONCE))
        with np.errstate(invalid="ignore"):
            filters = np.concatenate([_root_mean_square(part, -1) for part in parts])
        scales = _root_mean_square(filters, -1)
        if not 0 < filters.max() < _LARGEST_WEIGHT:
            return cls(np.ones(weights.shape[1]), math.inf, 0)
        gains = _root_mean_square(filters[scales > 0] / scales[scales > 0, None], 0)
        gains = np.maximum(gains / gains.max(), _LEAST_GAIN)
        shortfalls = np.max([_shortfalls(part, gains) for part in parts], 0)
        pairs = zip(shortfalls, _WEAK, strict=True)
        gates = [cls(gains, lack / weak, _ERROR_PER_NORM / weak) for lack, weak in pairs]
        return min(gates, key=lambda gate: needed_evenness(gate.own, gate.mixed, share))


def needed_evenness(own: float, mixed: float, share: float) -> float:
    """The mass over the norm that a sum's inputs need, if they are like the others."""
    return own + mixed / math.sqrt(share)


def _root_mean_square(x: Array, axis: int) -> Array:
    return np.asarray(np.sqrt(np.square(x, dtype=np.float64).mean(axis)))


def _shortfalls(weights: Array, gains: Array) -> list[float]:
    """The largest of any of these maps, for each of `_WEAK`. A map of zeros has no error."""
    weights = weights[weights.any((1, 2))].astype(np.float32)
    sizes = (abs(weights) / gains[:, None]).reshape(len(weights), math.prod(weights.shape[1:]))
    sizes = (sizes / _root_mean_square(sizes, 1)[:, None]).astype(np.float32)
    sizes[(weights == np.rint(weights)).reshape(sizes.shape)] = 0
    lacks = (np.maximum(weak - sizes, 0) for weak in _WEAK)
    return [math.sqrt(np.einsum("mk,mk->m", lack, lack).max(initial=0)) for lack in lacks]


class Check:
    """The gate in a kernel, for inputs with this `mass` and these `squares` in all."""

    def __init__(self, mass: Value, squares: Value, own: Value, mixed: Value) -> None:
        self._mass, self._squares = mass, squares
        self._own, self._floor = own * own, mixed * maths.sqrt(squares)
        self._lightest, self._margin = (Variable(math.inf, mass.dtype) for _ in range(2))

    def add(self, mass: Value, squares: Value) -> None:
        """One sum, by its inputs."""
        spare = mass - self._floor
        self._margin.set(minimum(self._margin, fma(-self._own, squares, spare * spare)))
        self._lightest.set(minimum(self._lightest, mass))

    def passes(self, share: float) -> Value:
        in_range = (self._mass >= _LEAST_MASS) & (self._squares < _LARGEST_SQUARES)
        least = maximum(self._floor, self._mass * (share * _LEAST_FAIR_SHARE))
        return (self._mass == 0) | (in_range & (self._lightest >= least) & (self._margin >= 0))
