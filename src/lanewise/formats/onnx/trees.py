"""Reads and checks the trees of the three ensemble operators."""

from typing import Any

import numpy as np

from lanewise.dtypes import Array
from lanewise.errors import InvalidModelError, quote
from lanewise.model.trees import Mode, Trees, levels

_LEAF = -1
_MODES = {f"BRANCH_{mode.name}": int(mode) for mode in Mode if mode < Mode.MEMBER} | {"LEAF": _LEAF}
_NOTHING = np.empty(0, np.int64)


def _columns(attributes: dict[str, Any], prefix: str, names: str) -> list[Array]:
    """Takes out lists that must be equally long."""
    columns = {prefix + n: np.ravel(attributes.pop(prefix + n, _NOTHING)) for n in names.split()}
    (first, length), *others = ((name, len(column)) for name, column in columns.items())
    for name, other in others:
        if other != length:
            raise InvalidModelError(f"{first} has {length} entries, but {name} has {other}")
    return list(columns.values())


def _node_columns(attributes: dict[str, Any], names: str) -> list[Array]:
    count = len(attributes.get("nodes_featureids", ()))
    attributes.pop("nodes_hitrates", None)
    attributes.setdefault("nodes_missing_value_tracks_true", np.zeros(count, np.int64))
    shared = "featureids modes missing_value_tracks_true truenodeids falsenodeids"
    return _columns(attributes, "nodes_", f"{shared} {names}")


def _check_range(name: str, indices: Array, count: int | Array) -> None:
    if (outside := (indices < 0) | (indices >= count)).any():
        raise InvalidModelError(
            f"{name} has the index {indices[outside][0]}, which is out of range"
        )


def _checked(trees: Trees[Array], targets: int, votes: str) -> Trees[Array]:
    levels(trees.children)
    if not len(trees.roots) or targets < 1:
        raise InvalidModelError(f"it has {len(trees.roots)} trees and {targets} targets")
    if any(column.dtype.kind not in "fiu" for column in (trees.splits, trees.vote_weights)):
        raise InvalidModelError("its splits and weights must be numbers")
    _check_range("nodes_featureids", trees.features, 1 << 31)
    _check_range(votes, trees.vote_targets, targets)
    return trees


def by_position(attributes: dict[str, Any], targets: int) -> Trees[Array]:
    """Takes TreeEnsemble's trees out of its attributes."""
    features, modes, missing, if_true, if_false, splits, *are_leaves = _node_columns(
        attributes, "splits trueleafs falseleafs"
    )
    vote_targets, weights = _columns(attributes, "leaf_", "targetids weights")
    roots = attributes.pop("tree_roots", _NOTHING)
    members = np.ravel(attributes.pop("membership_values", _NOTHING))
    if modes.dtype.kind not in "iu" or members.dtype.kind not in "fi":
        raise InvalidModelError("nodes_modes must be integers, and membership_values floats")
    _check_range("nodes_modes", modes, len(Mode))
    _check_range("tree_roots", roots, len(features))
    children = []
    for side, ids, is_leaf in zip(("true", "false"), (if_true, if_false), are_leaves, strict=True):
        _check_range(f"nodes_{side}nodeids", ids, np.where(is_leaf, len(weights), len(features)))
        children.append(np.where(is_leaf, ~ids, ids))
    with_sets, ends = np.flatnonzero(modes == Mode.MEMBER), np.isnan(members)
    if (sets := ends.sum() + (~ends[-1:]).sum()) != len(with_sets):  # the last NaN may be left out
        raise InvalidModelError(f"membership_values has {sets} sets for {len(with_sets)} nodes")
    nodes = features, modes, splits, missing != 0, np.stack(children, 1)
    in_sets = with_sets[np.cumsum(ends)[~ends]], members[~ends]
    votes = np.arange(len(weights)), vote_targets, weights
    return _checked(Trees(roots, *nodes, *in_sets, *votes), targets, "leaf_targetids")


class _Directory:
    """Finds a node's position from its tree's id and its own."""

    def __init__(self, trees: Array, nodes: Array) -> None:
        self._trees, self._nodes = trees, nodes
        self._tree_ids, self._node_ids = np.unique(trees), np.unique(nodes)
        self._codes, self._positions = np.unique(self._code(trees, nodes), return_index=True)
        if len(self._codes) < len(nodes):
            raise InvalidModelError("a node id appears twice in one of its trees")

    def _code(self, trees: Array, nodes: Array) -> Array:
        ranks = self._tree_ids.searchsorted(trees), self._node_ids.searchsorted(nodes)
        return ranks[0] * len(self._node_ids) + ranks[1]

    def find(self, name: str, trees: Array, nodes: Array) -> Array:
        found = self._positions.take(
            self._codes.searchsorted(self._code(trees, nodes)), mode="clip"
        )
        if (absent := (self._trees[found] != trees) | (self._nodes[found] != nodes)).any():
            raise InvalidModelError(
                f"{name} has the index {nodes[absent][0]}, "
                f"which is out of range for tree {trees[absent][0]}"
            )
        return found


def _modes(names: Array) -> Array:
    try:
        return np.fromiter(map(_MODES.__getitem__, names), np.int8, len(names))
    except KeyError as error:
        raise InvalidModelError(f"nodes_modes cannot hold {quote(error.args[0])}") from None


def by_id(attributes: dict[str, Any], targets: int, votes: str) -> Trees[Array]:
    """The same for the two older operators, whose lists of votes have the prefix `votes`."""
    features, names, missing, if_true, if_false, splits, tree_ids, node_ids = _node_columns(
        attributes, "values treeids nodeids"
    )
    *voters, vote_targets, weights = _columns(attributes, votes, "treeids nodeids ids weights")
    if not len(features):
        raise InvalidModelError("it has no trees")
    modes, directory = _modes(names), _Directory(tree_ids, node_ids)
    is_leaf = modes == _LEAF
    children = np.repeat(np.arange(len(modes))[:, None], 2, 1)
    for side, (name, ids) in enumerate({"true": if_true, "false": if_false}.items()):
        found = directory.find(f"nodes_{name}nodeids", tree_ids[~is_leaf], ids[~is_leaf])
        children[~is_leaf, side] = found
    parentless = np.flatnonzero(np.bincount(children[~is_leaf].ravel(), minlength=len(modes)) == 0)
    roots = parentless[np.unique(tree_ids[parentless], return_index=True)[1]]
    # A tree that is only a leaf gets a node with that leaf on both sides.
    kept = ~is_leaf
    kept[roots] = True
    node_numbers, leaf_numbers = np.cumsum(kept) - 1, np.cumsum(is_leaf) - 1
    children = np.where(is_leaf, ~leaf_numbers, node_numbers)[children]
    features, modes = np.where(is_leaf, 0, features), np.where(is_leaf, np.int8(Mode.LEQ), modes)
    nodes = features[kept], modes[kept], splits[kept], missing[kept] != 0, children[kept]
    voter = directory.find(f"{votes}nodeids", *voters)
    counts = is_leaf[voter]  # old converters also list votes for inner nodes
    cast = leaf_numbers[voter[counts]], vote_targets[counts], weights[counts]
    trees = Trees(node_numbers[roots], *nodes, _NOTHING, _NOTHING, *cast)
    return _checked(trees, targets, f"{votes}ids")
