"""The points that come to one block, each with what the registers then hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler.program import Block
from lanewise.preparing.classes import State, Value
from lanewise.preparing.points import Column, Mask, Quantity

_LEAST_ROWS = 1 << 12  # few are repeated, so that an element of data can take many values
_MOST_ROWS = 1 << 17
# Of the rows with 0, 1 and more in the same places, the nearest is repeated, however rare they are.
_REPEATS, _MOST_REPEATED = 256, 128


def _combined(values: Sequence[Value], join: Callable[..., Quantity]) -> Value:
    """A value like these, each of whose quantities is `join` of theirs."""
    shape = map(join, *(value.shape for value in values))
    strides = map(join, *(value.strides for value in values))
    elements = {at: join(*(value.elements[at] for value in values)) for at in values[0].elements}
    return replace(values[0], shape=tuple(shape), strides=tuple(strides), elements=elements)


@dataclass
class Arrival:
    """Its columns have a row for each of `points`, in which a point may stand more than once."""

    block: Block
    state: State
    points: NDArray[np.intp]
    distance: Column

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for arrivals that can be joined."""
        return self.block, *(
            (register, v.dtype, len(v.shape), v.is_contiguous, *sorted(v.elements))
            for register, v in sorted(self.state.items())
        )

    def nearest(self, among: Mask | bool = True) -> int:
        return int(np.argmin(np.where(among, self.distance, np.inf)))

    def rows(self, chosen: NDArray[Any]) -> Arrival:
        def part(quantity: Quantity) -> Quantity:
            return quantity[chosen] if isinstance(quantity, np.ndarray) else quantity

        state = {register: _combined([value], part) for register, value in self.state.items()}
        return Arrival(self.block, state, self.points[chosen], self.distance[chosen])

    def marks(self, most: float = np.inf) -> Column:
        """A number for each row, which is equal where the registers are alike, up to `most`."""
        sizes: list[Quantity] = []
        for _, value in sorted(self.state.items()):
            sizes += *value.shape, *value.strides, *(n for _, n in sorted(value.elements.items()))
        weights = np.random.default_rng(0).random(len(sizes))
        products = (
            weight * np.minimum(1.0 * size, most)
            for weight, size in zip(weights, sizes, strict=True)
        )
        return sum(products, np.zeros(len(self.points)))

    def without(self, seen: Column) -> tuple[Arrival | None, Column]:
        """The rows whose marks are new, the nearest first; and those marks."""
        order = np.argsort(self.distance, kind="stable")
        marks, firsts = np.unique(self.marks()[order], return_index=True)
        fresh = order[np.sort(firsts[~np.isin(marks, seen)])][:_MOST_ROWS]
        if not len(fresh):
            return None, seen
        kinds = np.sort(np.unique(self.marks(2)[fresh], return_index=True)[1])
        repeated = [np.resize(fresh, max(len(fresh), _LEAST_ROWS))]
        repeated.append(fresh[kinds[:_MOST_REPEATED]].repeat(_REPEATS))
        return self.rows(np.concatenate(repeated)), np.concatenate([seen, marks])


def joined(arrivals: Sequence[Arrival]) -> Arrival:
    counts = [len(arrival.points) for arrival in arrivals]

    def join(*parts: Quantity) -> Quantity:
        if all(isinstance(part, int) for part in parts) and len(set(parts)) == 1:
            return parts[0]
        return np.concatenate([np.full(n, 1.0) * p for n, p in zip(counts, parts, strict=True)])

    first = arrivals[0]
    state = {r: _combined([arrival.state[r] for arrival in arrivals], join) for r in first.state}
    points = np.concatenate([arrival.points for arrival in arrivals])
    return Arrival(first.block, state, points, np.concatenate([a.distance for a in arrivals]))
