"""Patterns for what is computed from each row of a tensor, however its axes are kept or put back.

All the statistics of one match are of the same rows. Reshapes do not reorder them, so it is enough
that each has the right shape where it meets the tensor again.
"""

import itertools
import math
from collections.abc import Sequence

from lanewise.graph.dims import Size, key_of, product, same
from lanewise.ops.axes import REDUCTIONS, RESHAPES, reduced_axes
from lanewise.rewrites.graph import Edge, Operator
from lanewise.rewrites.matcher import ANYTHING, Pattern, op

_NUMBER = ANYTHING.such_that(lambda edge: edge.number is not None)


def bare(edge: Edge) -> Edge:
    """Behind reshapes, and behind a Where that always chooses the same, as in JAX's variance."""
    while made := edge.producer:
        if made.operator in RESHAPES:
            edge = made.inputs[0]
        elif (
            made.operator == "Where"
            and made.inputs[0].number
            and same(made.inputs[1].tensor.size, edge.tensor.size)
        ):
            edge = made.inputs[1]
        else:
            break
    return edge


def axes_of(reduction: Edge) -> list[int]:
    """Those that it reduces; none if they are not at hand."""
    made = reduction.producer
    assert made is not None
    if made.operator == "GlobalAveragePool":
        return [*range(2, reduction.tensor.rank)]
    return reduced_axes(*made.traced_on, **made.attributes) or []


def reduced_shape(reduction: Edge) -> list[Size]:
    assert reduction.producer
    axes, shape = axes_of(reduction), reduction.producer.inputs[0].tensor.shape
    return [1 if axis in axes else size for axis, size in enumerate(shape)]


def _as_broadcast(shape: Sequence[Size]) -> object:
    return [*map(key_of, itertools.dropwhile(lambda size: same(size, 1), shape))]


def reduction(operators: Operator | Sequence[Operator], of: Pattern) -> Pattern:
    """The first one of a match is named `rows`."""

    def key(edge: Edge) -> object:
        return _as_broadcast(reduced_shape(edge))

    return op(operators, of).such_that(axes_of).agreeing("rows", key).behind(bare)


def for_each_row(statistic: Pattern) -> Pattern:
    """Where it is broadcast along the rows that it is of."""

    def lines_up(edge: Edge, rows: Edge) -> bool:
        return _as_broadcast(edge.tensor.shape) == _as_broadcast(reduced_shape(rows))

    return statistic.behind(bare).beside("rows", lines_up)


def _is_mean(edge: Edge) -> bool:
    assert edge.producer
    a, b = map(bare, edge.producer.inputs)
    total, factor = (a, b) if a.operator in REDUCTIONS and b.number is not None else (b, a)
    if not total.producer or total.operator not in REDUCTIONS:
        return False
    terms = product([total.producer.inputs[0].tensor.shape[axis] for axis in axes_of(total)])
    if not isinstance(terms, int):
        return False
    share = factor.number or 0
    return (
        share == terms if edge.operator == "Div" else math.isclose(share * terms, 1, rel_tol=1e-7)
    )


def averaged(total: Pattern) -> Pattern:
    return (total / _NUMBER | total * _NUMBER).such_that(_is_mean).behind(bare)


def mean(of: Pattern) -> Pattern:
    return reduction(("ReduceMean", "GlobalAveragePool"), of) | averaged(reduction("ReduceSum", of))
