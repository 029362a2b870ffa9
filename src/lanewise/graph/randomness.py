"""The generators behind random operators."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.dtypes import Array

_process_seed: np.random.SeedSequence | None = None
_drawing: ContextVar[tuple[str, dict[str, Any]]] = ContextVar("drawing")


def set_seed(seed: int) -> None:
    """Make the random nodes without a seed repeatable, in sessions that first run after this."""
    global _process_seed
    _process_seed = np.random.SeedSequence(seed % 2**64)


@contextmanager
def drawing_for(node: str, generators: dict[str, Any]) -> Iterator[None]:
    """The scope of a host function. A session has one generator for each node, in all its plans."""
    token = _drawing.set((node, generators))
    try:
        yield
    finally:
        _drawing.reset(token)


def generator(seed: float | None, *, legacy: bool = False) -> Any:
    """That of the node that is running. A `legacy` one, with a seed, is NumPy's `RandomState`."""
    node, generators = _drawing.get()
    if node not in generators:
        if seed is None:
            made: Any = np.random.default_rng(_process_seed and _process_seed.spawn(1)[0])
        elif legacy:
            made = np.random.RandomState(int(seed) % 2**32)
        else:
            made = np.random.default_rng(np.float64(seed).view(np.uint64))
        generators.setdefault(node, made)
    return generators[node]


@dataclass(frozen=True)
class RandomKeys:
    """A host function that draws one uint64. As a record, it can be stored with its program."""

    seed: float | None

    def __call__(self) -> list[Array]:
        return [np.asarray(generator(self.seed).integers(2**64, dtype=np.uint64))]
