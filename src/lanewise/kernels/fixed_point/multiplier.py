"""Real numbers as the Q0.31 factors and shifts that integer kernels multiply by."""

from typing import Any, NamedTuple

import numpy as np

from lanewise.dtypes import Array
from lanewise.errors import InvalidModelError


def round_half_away(x: Any) -> Array:
    whole = np.trunc(x)
    return np.asarray(whole + np.trunc(2 * (x - whole)))


class Multiplier(NamedTuple):
    """Real numbers as factor * 2^(exponent - 31), in int64 arrays."""

    factor: Array
    exponent: Array

    @classmethod
    def of(cls, real: Any, limit: float = 2.0**30) -> "Multiplier":
        real = np.asarray(real, np.float64)
        if not np.all(np.abs(real) < limit):
            raise InvalidModelError(f"its scales have a ratio of {np.abs(real).max()}")
        fraction, exponent = np.frexp(real)
        factor = round_half_away(fraction * 2.0**31).astype(np.int64)
        carry = factor >> 31 == 1
        factor, exponent = factor >> carry, (exponent + carry).astype(np.int64)
        vanishes = (exponent < -31) | (factor == 0)
        return cls(np.where(vanishes, 0, factor), np.where(vanishes, -1, exponent))

    @property
    def left(self) -> Array:
        return np.asarray(np.maximum(self.exponent, 0))

    @property
    def right(self) -> Array:
        return np.asarray(np.maximum(-self.exponent, 0))

    @property
    def rounding(self) -> Array:
        """What both roundings add to the product."""
        return np.asarray((1 << 30 >> self.left) + ((1 << self.right >> 1) << 31))

    def times(self, x: Any) -> Array:
        """The same as `requantize`, for tables."""
        lowered = ((x < 0) & (self.right > 0)).astype(np.int64) << 31
        return np.asarray((x * self.factor + self.rounding - lowered) >> (31 - self.exponent))
