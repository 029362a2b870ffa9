"""Random forests as plain Python, their answers, and their ONNX attributes in both encodings."""

import operator
from dataclasses import dataclass

import numpy as np
from onnx import numpy_helper

COMPARISONS = {
    "LEQ": operator.le,
    "LT": operator.lt,
    "GTE": operator.ge,
    "GT": operator.gt,
    "EQ": operator.eq,
    "NEQ": operator.ne,
    "MEMBER": np.isin,
}


@dataclass(eq=False)
class Leaf:
    votes: list  # of (target, weight)


@dataclass(eq=False)
class Branch:
    feature: int
    mode: str
    split: object  # a number, or a list of members
    missing: bool
    yes: object
    no: object


def grow(rng, nodes, features, splits, modes, leaf):
    """A tree of so many branches, in a random shape. `leaf()` gives each leaf's votes."""
    if not nodes:
        return Leaf(leaf())
    mode, left = modes[rng.integers(len(modes))], int(rng.integers(nodes))
    numbers = splits[~np.isnan(splits)]
    split = (
        rng.choice(numbers, rng.integers(4)).tolist() if mode == "MEMBER" else rng.choice(splits)
    )
    below = (grow(rng, n, features, splits, modes, leaf) for n in (left, nodes - 1 - left))
    return Branch(int(rng.integers(features)), mode, split, bool(rng.integers(2)), *below)


def answers(trees, x, targets, aggregate="SUM"):
    """In float64, by following the operator's text."""
    votes = np.full((len(trees), len(x), targets), np.nan)
    reduce = {"MIN": np.fmin, "MAX": np.fmax}.get(aggregate)

    def visit(node, rows, cast):
        if isinstance(node, Leaf):
            for target, weight in node.votes:
                old = cast[rows, target]
                cast[rows, target] = reduce(old, weight) if reduce else np.nan_to_num(old) + weight
        elif len(rows):
            values = x[rows, node.feature].astype(np.float64)
            holds = COMPARISONS[node.mode](values, node.split)
            holds = np.where(np.isnan(values), node.missing, holds)
            visit(node.yes, rows[holds], cast)
            visit(node.no, rows[~holds], cast)

    for tree, cast in zip(trees, votes, strict=True):
        visit(tree, np.arange(len(x)), cast)
    total = np.nan_to_num(reduce.reduce(votes)) if reduce else np.nansum(votes, 0)
    return total / len(trees) if aggregate == "AVERAGE" else total


def _nodes(*roots):
    """Each node once, also if it is shared."""
    found, waiting = {}, list(reversed(roots))
    while waiting:
        node = waiting.pop()
        if node not in found:
            found[node] = len(found)
            waiting += [node.no, node.yes] if isinstance(node, Branch) else []
    return found


def _lists(prefix, names, rows):
    columns = zip(names.split(), zip(*rows, strict=True), strict=True)
    return {prefix + name: list(column) for name, column in columns}


def by_id(trees, votes="target_"):
    """For TreeEnsembleRegressor, or with `class_` for TreeEnsembleClassifier."""
    nodes, cast = [], []
    for number, tree in enumerate(trees):
        ids = _nodes(tree)
        for node, own in ids.items():
            if isinstance(node, Leaf):
                nodes.append((number, own, 0, "LEAF", 0.0, 0, 0, 0))
                cast += [(number, own, target, float(weight)) for target, weight in node.votes]
            else:
                test = node.feature, f"BRANCH_{node.mode}", float(node.split), int(node.missing)
                nodes.append((number, own, *test, ids[node.yes], ids[node.no]))
    names = "featureids modes values missing_value_tracks_true truenodeids falsenodeids"
    listed = _lists("nodes_", f"treeids nodeids {names}", nodes)
    return listed | _lists(votes, "treeids nodeids ids weights", cast)


def by_position(trees, dtype):
    """For TreeEnsemble, whose leaves have one vote each."""
    nodes = list(_nodes(*trees))
    branches, leaves = ([n for n in nodes if isinstance(n, kind)] for kind in (Branch, Leaf))
    at = {node: position for kind in (branches, leaves) for position, node in enumerate(kind)}
    rows = [
        (b.feature, int(b.missing), at[b.yes], at[b.no], *(int(c in leaves) for c in (b.yes, b.no)))
        for leaves in [set(leaves)]
        for b in branches
    ]
    names = "featureids missing_value_tracks_true truenodeids falsenodeids trueleafs falseleafs"
    tensors = {
        "nodes_modes": np.uint8([list(COMPARISONS).index(b.mode) for b in branches]),
        "nodes_splits": np.array([0 if b.mode == "MEMBER" else b.split for b in branches], dtype),
        "leaf_weights": np.array([leaf.votes[0][1] for leaf in leaves], dtype),
    }
    if members := [m for b in branches if b.mode == "MEMBER" for m in (*b.split, np.nan)]:
        tensors["membership_values"] = np.array(members, dtype)
    return (
        _lists("nodes_", names, rows)
        | {name: numpy_helper.from_array(array) for name, array in tensors.items()}
        | {"tree_roots": [at[t] for t in trees], "leaf_targetids": [n.votes[0][0] for n in leaves]}
    )
