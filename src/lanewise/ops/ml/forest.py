"""Lays a forest out as the tables of `kernels.trees`, and launches that."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lanewise import cache
from lanewise.dtypes import UINT8, Array, DType, integer
from lanewise.graph import known
from lanewise.graph.compute import elementwise
from lanewise.graph.dims import ceil_div, same
from lanewise.graph.operands import mutable
from lanewise.graph.plan import current, empty, launch, threads
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, is_nan, where
from lanewise.kernels import trees as kernels
from lanewise.kernels.search import NOTHING, as_heap, key_of
from lanewise.kernels.trees import RANKS_IN_COLUMN, SIDE_BY_SIDE, Scan, Step, Walk
from lanewise.model.constants import Constant
from lanewise.model.trees import Trees, levels, parent_counts
from lanewise.ops.checks import expect
from lanewise.ops.ml.intervals import Intervals, intervals

_MOST_SCANNED_NODES = 255  # in a tree, so that a byte can tell its leaves apart
# Rough cycles for one row, which choose between scanning and walking.
_WALKED_LEVEL = 2.5
_SEARCH_STEP = 1.2
_SCANNED_NODE = 1.6  # for a whole register of rows


class Aggregate(NamedTuple):
    """How votes are combined, while planning and in the kernel. `absent` changes no total."""

    ufunc: np.ufunc
    combine: Callable[[Value, Value], Value]
    absent: float


SUM = Aggregate(np.add, lambda total, vote: total + vote, 0.0)
MIN = Aggregate(np.fmin, lambda low, vote: where(is_nan(low) | (vote < low), vote, low), math.nan)
MAX = Aggregate(np.fmax, lambda top, vote: where(is_nan(top) | (vote > top), vote, top), math.nan)


class _Layout(NamedTuple):
    walk: Walk[Constant]
    scan: Scan[Constant] | None
    features: int  # that a row must have
    columns: int  # of bytes, in a scan
    depths: int  # of all trees together


# A node is traced for each plan. By the constant that holds its roots, then by the other choices.
_layouts: weakref.WeakKeyDictionary[Constant, dict[str, _Layout]] = weakref.WeakKeyDictionary()


def _upwards(nodes: Intervals, order: Sequence[Array], of_leaves: Array, rule: Any) -> Array:
    """For each node, `rule` of its two children's results. A leaf's result is at `~leaf`."""
    results = np.concatenate([np.zeros(len(nodes.low), of_leaves.dtype), of_leaves[::-1]])
    for level in reversed(order):
        results[level] = rule(*results[nodes.children[level]].T)
    return results


def _votes(
    trees: Trees[Array],
    nodes: Intervals,
    order: Sequence[Array],
    targets: int,
    how: Aggregate,
    dtype: DType,
) -> tuple[Array, Array]:
    """Each tree's first target, and each leaf's votes from there on. A last leaf has none."""
    leaves = max(~nodes.children.min(), trees.vote_leaves.max(initial=0)) + 2
    lowest, highest = np.full(leaves, targets), np.full(leaves, -1)
    np.minimum.at(lowest, trees.vote_leaves, trees.vote_targets)
    np.maximum.at(highest, trees.vote_leaves, trees.vote_targets)
    first = _upwards(nodes, order, lowest, np.minimum)[trees.roots]
    last = _upwards(nodes, order, highest, np.maximum)[trees.roots]
    if (first >= last).all():  # as in boosting, where each tree serves one class
        width, first, columns = 1, np.maximum(last, 0), np.zeros_like(trees.vote_targets)
    else:
        lanes = min(current().target.lanes(dtype), 1 << (targets - 1).bit_length())
        width, first, columns = targets + -targets % lanes, first * 0, trees.vote_targets
    known.allow(int(leaves) * width * dtype.itemsize)
    votes = np.full((leaves, width), how.absent, dtype.numpy)
    with np.errstate(all="ignore"):
        weights = trees.vote_weights.astype(dtype.numpy)
        how.ufunc.at(votes.reshape(-1), trees.vote_leaves * width + columns, weights)
    return first, votes


def _walk(nodes: Intervals, roots: Array, first_targets: Array, votes: Array) -> Walk[Array]:
    leaves, word = len(votes), nodes.low.dtype
    expect((leaves + len(nodes.low)) * len(Step) < 1 << 31, "its trees have too many nodes")
    steps = np.zeros((leaves + len(nodes.low), len(Step)), word)
    inner, ends = steps[leaves:], steps[leaves - 1 :: -1]
    inner[:, Step.FEATURE], inner[:, Step.LOW] = nodes.features, nodes.low
    inner[:, Step.WIDTH] = nodes.high - nodes.low
    inner[:, Step.INSIDE :] = (nodes.children * len(Step)).astype(word)
    ends[:, Step.LOW] = np.arange(leaves)
    ends[:, Step.INSIDE :] = (~np.arange(leaves)[:, None] * len(Step)).astype(word)
    padding = 0, -len(roots) % SIDE_BY_SIDE
    roots = np.pad(roots, padding, constant_values=-leaves) * len(Step)
    return Walk(steps, roots.astype(np.int32), np.pad(first_targets, padding), votes)


def _owners(nodes: Intervals, order: Sequence[Array], roots: Array) -> Array | None:
    """Each node's tree, if it has exactly one."""
    owners = np.full(len(nodes.low), -1)
    owners[roots] = np.arange(len(roots))
    if len(order[0]) != len(roots) or (owners[order[0]] < 0).any():
        return None
    for level in order:
        parents, sides = np.nonzero(nodes.children[level] >= 0)
        below, theirs = nodes.children[level[parents], sides], owners[level[parents]]
        before, owners[below] = owners[below], theirs
        if (owners[below] != theirs).any() or ((before >= 0) & (before != theirs)).any():
            return None
    return owners


def _binned(nodes: Intervals) -> tuple[Array, Array, Array, Array]:
    """A scan's features and cuts; and each node's column, and its interval of bytes there."""
    columns, bounds = np.empty(len(nodes.low), np.int64), np.empty((2, len(nodes.low)), np.int64)
    by_feature = np.argsort(nodes.features, stable=True)
    used, starts = np.unique(nodes.features[by_feature], return_index=True)
    features, tables, cut, column = [], [], 0, 0
    for feature, users in zip(used, np.split(by_feature, starts[1:]), strict=True):
        low, high = nodes.low[users], nodes.high[users]
        cuts = np.union1d(np.append(low[low > 0], low.dtype.type(NOTHING)), high + 1)
        ranks = cuts.searchsorted([low, high], "right")
        part = np.maximum(ranks[1] - 2, 0) // RANKS_IN_COLUMN
        columns[users] = column + part
        bounds[:, users] = np.where(ranks == 0, 0, np.maximum(ranks - part * RANKS_IN_COLUMN, 1))
        tables.append(as_heap(cuts))
        features.append((feature, cut, column))
        cut, column = cut + len(tables[-1]), column + part.max() + 1
    return np.array([*features, (0, cut, column)]), np.concatenate(tables), columns, bounds


def _scan(nodes: Intervals, order: list[Array], roots: Array, votes: Array) -> Scan[Array] | None:
    """None unless the trees are small and apart, and each node has a child that is its alone."""
    count, children = len(nodes.low), nodes.children
    is_own = (children < 0) | (parent_counts(children)[np.maximum(children, 0)] == 1)
    owners = _owners(nodes, order, roots) if count <= _MOST_SCANNED_NODES * len(roots) else None
    if owners is None or np.bincount(owners).max() > _MOST_SCANNED_NODES or not is_own.any(1).all():
        return None
    listed = np.concatenate(order)
    listed = listed[np.argsort(owners[listed], stable=True)]
    # Each way into a leaf is a place. A node has the place of the child that is its alone.
    parents, sides = np.nonzero(children[listed] < 0)
    parents, each_tree = listed[parents], np.arange(len(roots) + 1)
    first_leaves = owners[parents].searchsorted(each_tree)
    places, stays = np.zeros((count, 2), np.int64), is_own.argmax(1)
    places[parents, sides] = np.arange(len(parents)) - first_leaves[owners[parents]]
    for level in reversed(order):
        below = np.maximum(children[level], 0)
        places[level] = np.where(children[level] < 0, places[level], places[below, stays[below]])
    here, there = (places[np.arange(count), side] for side in (stays, 1 - stays))
    features, cuts, columns, (low, high) = _binned(nodes)
    # The bytes that stay, as an interval that may wrap around. Adding 128 makes the test signed.
    start, width = np.where(stays == 0, [low, high - low], [high + 1, 254 - (high - low)])
    repeated = (np.stack([128 - start, width - 128, here, there], 1) & 0xFF) * 0x01010101
    tests = np.column_stack([columns, repeated])[listed].astype(np.int32)
    trees = owners[listed].searchsorted(each_tree), first_leaves, np.append(here[roots], 0)
    return Scan(features, cuts, tests, np.stack(trees, 1), votes[~children[parents, sides]])


def _pays(scan: Scan[Array], depths: int) -> bool:
    searches = np.log2(np.diff(scan.features[:, 1])).sum() + len(scan.features)
    comparisons = len(scan.tests) / current().target.lanes(UINT8)
    return bool(searches * _SEARCH_STEP + comparisons * _SCANNED_NODE < depths * _WALKED_LEVEL)


def _laid_out(
    trees: Trees[Array], key: str, targets: int, how: Aggregate, dtype: DType, total: DType
) -> _Layout:
    nodes = intervals(trees, dtype.numpy)
    order = levels(nodes.children)
    first_targets, votes = _votes(trees, nodes, order, targets, how, total)
    heights = _upwards(nodes, order, np.zeros(len(votes), int), lambda a, b: np.maximum(a, b) + 1)
    depths = int(heights[trees.roots].sum())
    scan = _scan(nodes, order, trees.roots, votes) if current().target.vector_bytes else None
    scan = scan if scan and _pays(scan, depths) else None

    def constants(tables: Any) -> Any:
        named = zip(tables._fields, tables, strict=True)
        return tables._make(Constant.of(t, f"{key} {type(tables).__name__} {n}") for n, t in named)

    return _Layout(
        constants(_walk(nodes, trees.roots, first_targets, votes)),
        constants(scan) if scan else None,
        int(nodes.features.max()) + 1,
        int(scan.features[-1, 2]) if scan else 0,
        depths,
    )


def totals(x: Tensor, trees: Trees[Constant], targets: int, how: Aggregate, dtype: DType) -> Tensor:
    """[rows, targets] in `dtype`, for a matrix of float32 or float64. Without a vote it is 0."""
    choices = targets, how.ufunc.__name__, x.dtype, dtype, current().target.vector_bytes
    key = cache.digest([column.key for column in trees], choices)
    if key not in (made := _layouts.setdefault(trees.roots, {})):
        arrays = Trees(*(column.array for column in trees))
        made[key] = _laid_out(arrays, key, targets, how, x.dtype, dtype)
    layout, (rows, given) = made[key], x.shape
    expect(layout.features <= given, f"its trees read {layout.features} features, but it got {x}")
    keys = empty(integer(x.dtype.bits, signed=False), (rows, layout.features))
    elementwise(key_of, x.slice(1, 0, layout.features), into=keys)
    walk, scan, bins, height = Walk(*map(known.from_constant, layout.walk)), None, None, rows
    if layout.scan and not same(rows, 1):
        block = kernels.SCANNED_REGISTERS * current().target.lanes(UINT8)
        scan, height = Scan(*map(known.from_constant, layout.scan)), ceil_div(rows, block) * block
        bins = mutable(empty(integer(8), (threads(), layout.columns, block)))
    width = layout.walk.votes.shape[1]
    out = empty(dtype, (height, targets), (1, 0)) if width == 1 else empty(dtype, (height, width))
    if not keys.is_empty:
        launch(
            kernels.forest,
            *(keys, mutable(out), walk, scan, bins),
            trees=trees.roots.shape[0],
            combine=how.combine,
            initial=how.absent,
            cost=4 * layout.depths,
        )
    out = out.slice(0, 0, rows).slice(1, 0, targets)
    return out if how is SUM else elementwise(lambda total: where(is_nan(total), 0, total), out)
