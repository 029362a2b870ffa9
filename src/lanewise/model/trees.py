"""Decision trees, in the one form that the readers give to every ensemble."""

from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from lanewise.dtypes import Array
from lanewise.errors import InvalidModelError

Column = TypeVar("Column")


class Mode(IntEnum):
    """How a node compares a feature with its split."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


class Trees(NamedTuple, Generic[Column]):
    """Arrays or constants, with every index in range. Nodes may be shared, but form no cycle."""

    roots: Column  # a node for each tree
    # For each node:
    features: Column
    modes: Column
    splits: Column
    missing_is_true: Column
    children: Column  # if true and if false: a node, or `~leaf`
    # For each member of a set:
    member_nodes: Column
    members: Column
    # For each vote, of which a leaf has any number:
    vote_leaves: Column
    vote_targets: Column
    vote_weights: Column


def parent_counts(children: Array) -> Array:
    return np.bincount(children[children >= 0], minlength=len(children))


def levels(children: Array) -> list[Array]:
    """The nodes in groups, each node in a later one than all of its parents."""
    waiting = parent_counts(children)
    found = [np.flatnonzero(waiting == 0)]
    while found[-1].size:
        below = children[found[-1]]
        reached, times = np.unique(below[below >= 0], return_counts=True)
        waiting[reached] -= times
        found.append(reached[waiting[reached] == 0])
    if waiting.any():
        raise InvalidModelError("one of its trees has a cycle")
    return found[:-1]
