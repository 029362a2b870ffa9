"""Adds up the leaves that rows reach in a forest. The forest is data, not code.

Every node asks whether a feature's key (see `search.key_of`) lies in an interval. There are two
methods, and both add the trees in their order, so they give the same bits:

- *Walking* follows one path for each row and tree, several side by side and without branches.
- *Scanning* bins a block of rows to bytes, and compares the whole block with every node of a small
  tree in turn. A row's place in the tree is a byte too, which ends as the number of its leaf.
"""

import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from lanewise.dtypes import INT8, INT32, UINT8, integer
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    ceil_div,
    clamp,
    concat,
    either,
    loop,
    minimum,
    parallel,
    repeat,
    scratch,
    spans,
    target,
    where,
    worker,
)
from lanewise.kernels.search import ranks
from lanewise.kernels.views import View

SIDE_BY_SIDE = 8  # paths or searches: enough to hide a load's latency, and they fit in registers
SCANNED_REGISTERS = 4  # of rows, in a block
# A feature with more cuts than this takes several columns of bytes. Of a column's other values, 0
# is for a missing feature, and 1 and 255 are for all ranks below and above.
RANKS_IN_COLUMN = 253
_WALKED_BLOCK = 1024  # rows that go through a tree while it is in the cache
_FEWEST_SCANNED = 24  # rows; a scan costs the same however few its block has

Table = TypeVar("Table")
Combine = Callable[[Value, Value], Value]


class Step(IntEnum):
    """The words of a node for walking. A node is known by the offset of its first word.

    Leaves lie at negative offsets. They lead to themselves, and have their number as `LOW`.
    """

    FEATURE = 0
    LOW = 1
    WIDTH = 2
    INSIDE = 3
    OUTSIDE = 4


class Test(IntEnum):
    """The words of a node for scanning. All but the first hold one byte four times.

    Rows at `PLACE` go to `DESTINATION` if their byte plus `SHIFT` is over `LIMIT`. The others
    stay: that child has its parent's place.
    """

    COLUMN = 0
    SHIFT = 1
    LIMIT = 2
    PLACE = 3
    DESTINATION = 4


class Walk(NamedTuple, Generic[Table]):
    steps: Table  # [leaves + nodes, Step]
    roots: Table  # for each tree; empty ones make them a multiple of `SIDE_BY_SIDE`
    targets: Table  # for each tree, the first that it votes for
    votes: Table  # [leaves, 1 or all the targets]


class Scan(NamedTuple, Generic[Table]):
    features: Table  # [used + 1, (feature, its first cut, its first column)]
    cuts: Table  # a heap of keys for each feature
    tests: Table  # [nodes, Test], each after its parents
    trees: Table  # [trees + 1, (first test, first leaf, the root's place)]
    votes: Table


def _index(word: Value) -> Value:
    return word.view(integer(word.dtype.bits)).astype(target().index)


class _Forest(NamedTuple):
    keys: View  # [rows, features]
    totals: View  # [rows, targets]
    walk: Walk[View]
    combine: Combine

    def vote(self, row: Int, tree: Int, votes: View, leaf: Int) -> None:
        width = votes.shape[1]
        assert isinstance(width, int)
        totals = self.totals.at([row, _index(self.walk.targets[tree]) if width == 1 else 0])
        for span in spans(0, width, min(width, target().lanes(votes.dtype))):
            totals[span] = self.combine(totals[span], votes.at([leaf])[span])

    def descend(self, paths: Sequence[tuple[Int, Int]], rows: Sequence[Pointer]) -> None:
        """Follow each (row, tree) to its leaf, and vote. `rows` has each path's keys."""
        steps = self.walk.steps.at([self.walk.votes.shape[0]])
        nodes = [Variable(_index(self.walk.roots[tree])) for _, tree in paths]
        with repeat(lambda: functools.reduce(Value.__and__, map(Variable.get, nodes)) >= 0):
            for node, keys in zip(nodes, rows, strict=True):
                step = steps + node
                key = keys[_index(step[Step.FEATURE])]
                is_outside = key - step[Step.LOW] > step[Step.WIDTH]
                node.set(_index((step + is_outside.astype(target().index))[Step.INSIDE]))
        for (row, tree), node in zip(paths, nodes, strict=True):
            self.vote(row, tree, self.walk.votes, _index((steps + node)[Step.LOW]))

    def walk_trees_abreast(self, start: Int, stop: Int) -> None:
        for row in loop(start, stop):
            for first in loop(0, self.walk.roots.shape[0], SIDE_BY_SIDE):
                paths = [(row, first + n) for n in range(SIDE_BY_SIDE)]
                self.descend(paths, [self.keys.at([row])] * SIDE_BY_SIDE)

    def walk_rows_abreast(self, start: Int, stop: Int, trees: int) -> None:
        for tree in loop(trees):
            for first in loop(start, stop, SIDE_BY_SIDE):
                keys, stride = self.keys.at([first]), self.keys.strides[0]
                paths = [(first + n, tree) for n in range(SIDE_BY_SIDE)]
                self.descend(paths, [keys + n * stride for n in range(SIDE_BY_SIDE)])

    def bin(self, scan: Scan[View], bins: Pointer, start: Int, stop: Int, block: int) -> None:
        """Fill `bins`, [columns, block]. The last row stands in for those past the end."""
        found = scratch(INT32, block)
        for used in loop(scan.features.shape[0] - 1):
            feature, cut, column = (_index(scan.features[used, n]) for n in range(3))
            next_cut, next_column = (_index(scan.features[used + 1, n]) for n in (1, 2))
            for first in loop(0, block, SIDE_BY_SIDE):
                rows = (minimum(start + first + n, stop - 1) for n in range(SIDE_BY_SIDE))
                keys = [self.keys[row, feature] for row in rows]
                for n, rank in enumerate(ranks(scan.cuts.at([cut]), next_cut - cut, keys)):
                    found[first + n] = rank.astype(INT32)
            for part in loop(column, next_column):
                below = ((part - column) * RANKS_IN_COLUMN).astype(INT32)
                for span in spans(0, block, target().lanes(UINT8)):
                    byte = where(found[span] == 0, 0, clamp(found[span] - below, 1, 255))
                    (bins + part * block)[span] = byte.astype(INT8)

    def scan(self, scan: Scan[View], bins: Pointer, start: Int, block: int) -> None:
        lanes, leaves = target().lanes(UINT8), scratch(UINT8, block)
        parts = [Span(first, lanes) for first in range(0, block, lanes)]
        for tree in loop(scan.trees.shape[0] - 1):
            places = [Variable(scan.trees[tree, 2].astype(INT8), lanes=lanes) for _ in parts]
            for node in loop(_index(scan.trees[tree, 0]), _index(scan.trees[tree + 1, 0])):
                column = bins + _index(scan.tests[node, Test.COLUMN]) * block
                shift, limit, here, there = (
                    scan.tests[node, word].broadcast(lanes // 4).view(INT8) for word in [*Test][1:]
                )
                for place, part in zip(places, parts, strict=True):
                    place.set(where((place == here) & (column[part] + shift > limit), there, place))
            for place, part in zip(places, parts, strict=True):
                leaves[part] = place.view(UINT8)
            self._vote_block(scan, tree, leaves, start, block)

    def _vote_block(
        self, scan: Scan[View], tree: Int, leaves: Pointer, start: Int, block: int
    ) -> None:
        votes, index = scan.votes, target().index
        votes = View(votes.shape, votes.strides, votes.at([_index(scan.trees[tree, 1])]))
        if votes.shape[1] != 1:
            for first in loop(0, block, SIDE_BY_SIDE):
                for row in (first + n for n in range(SIDE_BY_SIDE)):
                    self.vote(start + row, tree, votes, leaves[row].astype(index))
            return
        totals = self.totals.at([start, _index(self.walk.targets[tree])])
        for span in spans(0, block, target().lanes(votes.dtype)):
            cast = [votes[leaves[span.start + n].astype(index)] for n in range(span.width)]
            totals[span] = self.combine(totals[span], concat(cast))


def forest(
    keys: View,
    totals: View,
    walk: Walk[View],
    scan: Scan[View] | None,
    bins: View | None,
    *,
    trees: int,
    combine: Combine,
    initial: float,
    cost: int,
) -> None:
    """`totals` lies with its rows side by side if each tree votes for one target.

    For a scan it has whole blocks of rows, and `bins` is [threads, columns, block].
    """
    state, (rows, _), targets = _Forest(keys, totals, walk, combine), keys.shape, totals.shape[1]
    block = _WALKED_BLOCK if bins is None else bins.shape[2]
    assert isinstance(block, int)
    lanes = target().lanes(totals.dtype)
    for (number,) in parallel([ceil_div(rows, block)], minimum(rows, block) * cost):
        start = number * block
        stop, end = minimum(start + block, rows), minimum(start + block, totals.shape[0])
        if walk.votes.shape[1] == 1:
            for column in loop(targets):
                for span in spans(start, end, lanes):
                    totals[span, column] = initial
        else:
            for span in spans(0, (end - start) * targets, lanes):
                totals.at([start])[span] = initial
        if scan is None or bins is None:
            abreast = stop - (stop - start) % SIDE_BY_SIDE
            state.walk_rows_abreast(start, abreast, trees)
            state.walk_trees_abreast(abreast, stop)
            continue
        for is_many in either(stop - start >= _FEWEST_SCANNED):
            if is_many:
                state.bin(scan, bins.at([worker()]), start, stop, block)
                state.scan(scan, bins.at([worker()]), start, block)
            else:
                state.walk_trees_abreast(start, stop)
