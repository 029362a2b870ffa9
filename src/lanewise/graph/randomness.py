"""The generators behind random operators."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from lanewise.dtypes import Array

_process_seed: np.random.SeedSequence | None = None


def set_seed(seed: int) -> None:
    """Make the random nodes without a seed repeatable, in sessions that first run after this."""
    global _process_seed
    _process_seed = np.random.SeedSequence(seed % 2**64)


def generator(seed: float | None) -> np.random.Generator:
    if seed is not None:
        return np.random.default_rng(np.float64(seed).view(np.uint64))
    return np.random.default_rng(_process_seed and _process_seed.spawn(1)[0])


@dataclass(eq=False)
class RandomKeys:
    """A host function that draws one uint64. As a record, it can be stored with its program."""

    seed: float | None
    _generator: np.random.Generator = field(init=False)

    def __post_init__(self) -> None:
        self._generator = generator(self.seed)

    def __call__(self) -> list[Array]:
        return [np.asarray(self._generator.integers(2**64, dtype=np.uint64))]
