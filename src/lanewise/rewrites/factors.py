"""Follows the axes of a tensor through reshapes and transposes.

Each axis is a run of factors. A reshape regroups them, and splits one where it has to.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lanewise.graph.dims import Size, hint, same
from lanewise.rewrites.common import reshaped
from lanewise.rewrites.graph import Edge, apply


@dataclass(eq=False)
class Factor:
    size: Size  # never 1
    parts: tuple[Factor, ...] = ()  # once a reshape has split it


Axis: TypeAlias = list[Factor]


def finest(*axes: Iterable[Factor]) -> Axis:
    return [part for axis in axes for f in axis for part in (finest(f.parts) or [f])]


def grown(axes: Sequence[Axis], shape: Sequence[Size]) -> list[Axis]:
    """After broadcasting to `shape`. From no axes, those of a new tensor."""
    pairs = zip([[]] * (len(shape) - len(axes)) + list(axes), shape, strict=True)
    return [axis or ([] if same(size, 1) else [Factor(size)]) for axis, size in pairs]


def _quotient(size: Size, divisor: Size) -> Size | None:
    if hint(size) % hint(divisor):
        return None
    quotient = size // divisor
    if same(quotient * divisor, size):
        return quotient
    # Two inputs may give one length under two names.
    return 1 if hint(size) == hint(divisor) and size == divisor else None


def regrouped(axes: Sequence[Axis], shape: Sequence[Size]) -> list[Axis] | None:
    """After a reshape, unless that cuts across factors, as from [2, 3] to [3, 2]."""
    pending, result = finest(*axes)[::-1], list[Axis]()
    for size in shape:
        result.append([])
        while not same(size, 1):
            if not pending:
                return None
            factor = pending.pop()
            if (rest := _quotient(size, factor.size)) is not None:
                result[-1].append(factor)
                size = rest
            elif (inner := _quotient(factor.size, size)) is not None:
                factor.parts = Factor(size), Factor(inner)
                pending += factor.parts[::-1]
            else:
                return None
    return None if pending else result


def present(x: Edge, axes: Sequence[Axis]) -> dict[Factor, Size]:
    """The factors of `x`, which broadcasts to these axes, with their sizes as `x` names them."""
    sizes: dict[Factor, Size] = {}
    for axis, size in zip(axes[len(axes) - x.tensor.rank :], x.tensor.shape, strict=True):
        factors = [] if same(size, 1) else finest(axis)
        sizes |= {factor: factor.size if factors[1:] else size for factor in factors}
    return sizes


def arranged(x: Edge, axes: Sequence[Axis], wanted: Sequence[Factor | None]) -> Edge:
    """`x` with an axis for each of the `wanted`, of length 1 where it has no such factor."""
    sizes = present(x, axes)
    order = [[*sizes].index(factor) for factor in wanted if factor in sizes]
    if order != sorted(order):
        x = apply("Transpose", reshaped(x, [*sizes.values()]), perm=tuple(order))
    return reshaped(x, [sizes.get(factor, 1) if factor else 1 for factor in wanted])
