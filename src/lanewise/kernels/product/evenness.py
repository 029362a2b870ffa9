"""Decides whether a sum may be mixed with other data, as Winograd's convolution mixes a tile.

A sum must be right to 1e-4 of its own terms' magnitudes. Mixing gives it an error in proportion to
the L2 norm of all that is mixed. So its own inputs must weigh enough against that norm, and how
much is enough depends on how weak the weights are that they may meet. All inputs are measured times
their channel's gain, so that a channel counts for as much as it adds to the sums.

Whole weights, zero among them, promise exact sums. They count as too weak to hide any error.
"""

import math
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import Array
from lanewise.jit import Value

# The norm of what is mixed, times this, is 1e4 times the largest error that it was seen to cause.
_ERROR_PER_NORM = 0.1
_NEGLIGIBLE = 2.0**-10  # of the usual weight of its map and channel
_WEAK_SHARE = 4  # a sum's inputs may all lie on the weakest quarter of its weights
_FEWEST_TERMS = 8  # that carry a sum's mass: fewer could all meet far weaker weights by chance
# Inputs that are all alike round alike, so their errors add up as their mass does, not as its norm.
# So a sum's inputs must also have this part of the mass that their number would give them.
_LEAST_FAIR_SHARE = 0.2
# Within these limits nothing overflows, and no square vanishes.
_LEAST_MASS, _LEAST_GAIN, _LARGEST_WEIGHT = 2.0**-40, 2.0**-40, 2.0**20
_MAPS_AT_ONCE = 64  # bounds the memory of planning


class Gate(NamedTuple):
    gains: Array  # for each channel, up to 1
    least_evenness: float  # the mass of a sum's inputs over the norm of all that is mixed

    @classmethod
    def of(cls, weights: Array, disjoint: int) -> "Gate":
        """For [map, channel, tap], where that many of the mixed sums have no input in common.

        The evenness is infinite if no input could be trusted.
        """
        parts = np.array_split(weights, -(-len(weights) // _MAPS_AT_ONCE))
        with np.errstate(invalid="ignore"):
            filters = np.concatenate([_root_mean_square(part, -1) for part in parts])
        scales = _root_mean_square(filters, -1)
        if not 0 < filters.max() < _LARGEST_WEIGHT:
            return cls(np.ones(weights.shape[1]), math.inf)
        gains = _root_mean_square(filters[scales > 0] / scales[scales > 0, None], 0)
        gains = np.maximum(gains / gains.max(), _LEAST_GAIN)
        needs = (_least_evenness(part, gains) for part in parts)
        return cls(gains, max(math.sqrt(_FEWEST_TERMS / disjoint), *needs))


def _root_mean_square(x: Array, axis: int) -> Array:
    return np.asarray(np.sqrt(np.square(x, dtype=np.float64).mean(axis)))


def _least_evenness(weights: Array, gains: Array) -> float:
    """What the most demanding of these maps needs. One that is all zeros needs nothing."""
    weights = weights[weights.any((1, 2))].astype(np.float64)
    count, channels, taps = weights.shape
    sizes = abs(weights) / gains[:, None]
    sizes /= _root_mean_square(sizes.reshape(count, channels * taps), 1)[:, None, None]
    sizes[weights == np.rint(weights)] = 0
    flat, weak = sizes.reshape(count, channels * taps), -(-channels * taps // _WEAK_SHARE)
    strength = np.partition(flat, weak - 1)[:, :weak].mean(1).min(initial=1)
    strength = sizes.mean(1).min(initial=strength)  # at a hole's edge, one tap may be all there is
    # Inputs on n weights alone have a mass of at most sqrt(n) times their norm.
    negligible = (flat < _NEGLIGIBLE).sum(1).max(initial=0)
    return max(math.sqrt(negligible + 1), _ERROR_PER_NORM / strength) if strength else math.inf


def is_even(least: Value, mass: Value, squares: Value, evenness: Value, share: float) -> Value:
    """From the `mass` and the `squares` of all inputs, and the `least` mass of any one sum.

    A sum has that `share` of the inputs, and needs that `evenness`.
    """
    in_range = (mass >= _LEAST_MASS) & (squares < math.inf)
    outweighs_norm = least * least >= evenness * evenness * squares
    return (mass == 0) | (in_range & outweighs_norm & (least >= mass * (share * _LEAST_FAIR_SHARE)))
