"""Turns every kind of node in a tree into one: does the feature's key lie in an interval?"""

from typing import Any, NamedTuple

import numpy as np

from lanewise.dtypes import Array
from lanewise.kernels.search import MISSING, NOTHING
from lanewise.model.trees import Mode, Trees


class Intervals(NamedTuple):
    """For each node. An interval holds one key, or else starts at `MISSING` or `NOTHING`."""

    features: Array
    low: Array
    high: Array  # inclusive
    children: Array  # inside and outside


def keys_of(values: Array) -> Array:
    """What `search.key_of` gives for floats."""
    size = np.abs(values).view(f"u{values.itemsize}")
    sign = size.dtype.type(1 << (8 * values.itemsize - 1))
    return np.where(np.isnan(values), MISSING, np.where(values < 0, sign - size, sign + size))


def _nearest(values: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def _chained(nodes: Intervals, owners: Array, keys: Array) -> Intervals:
    """Each owner tests for one of its keys, and new nodes on its outside for the others."""
    order = np.argsort(owners, stable=True)
    owners, keys = owners[order], keys[order]
    is_first, is_last = np.diff(owners, prepend=-1) != 0, np.diff(owners, append=-1) != 0
    links = np.where(is_first, owners, len(nodes.low) + np.cumsum(~is_first) - 1)
    longer = Intervals(*(np.concatenate([column, column[owners[~is_first]]]) for column in nodes))
    longer.low[links] = longer.high[links] = keys
    longer.children[links[~is_last], 1] = links[1:][~is_last[:-1]]
    return longer


def intervals(trees: Trees[Array], dtype: np.dtype[Any]) -> Intervals:
    """For features of this float type. Splits of a wider one keep their exact meaning."""
    modes, splits = trees.modes, trees.splits
    is_turned = np.isin(modes, (Mode.GTE, Mode.GT, Mode.NEQ))
    holds_missing = trees.missing_is_true != is_turned
    nearest = _nearest(splits, dtype)
    is_open = np.isin(modes, (Mode.LT, Mode.GTE))
    high = keys_of(nearest) - np.where(is_open, nearest >= splits, nearest > splits)
    everything = keys_of(np.array([np.inf], dtype))
    high = np.where(np.isnan(splits), np.where(is_turned, everything, NOTHING), high)
    low = np.where(holds_missing, MISSING, NOTHING).astype(high.dtype)
    children = np.where(is_turned[:, None], trees.children[:, ::-1], trees.children)

    is_set = modes >= Mode.EQ
    low[is_set] = high[is_set] = NOTHING  # for a set without members
    single = np.flatnonzero(np.isin(modes, (Mode.EQ, Mode.NEQ)))
    members = np.concatenate([splits[single], trees.members])
    nearest = _nearest(members, dtype)
    with_missing = np.flatnonzero(is_set & holds_missing)
    owners = np.concatenate([single, trees.member_nodes, with_missing])
    keys = np.full(len(owners), MISSING, high.dtype)
    keys[: len(members)] = np.where(nearest == members, keys_of(nearest), NOTHING)
    return _chained(Intervals(trees.features, low, high, children), owners, keys)
