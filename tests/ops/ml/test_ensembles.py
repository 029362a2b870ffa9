"""Tree ensembles, against a plain walk in float64 and against onnxruntime."""

from statistics import NormalDist

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import forests
from support.forests import Branch, Leaf
from support.plans import assert_plans_agree, from_a_warm_cache, unoptimised
from support.single_node import agree, one_node

import lanewise as lw
from lanewise.ops.ml import forest
from lanewise.runtime.plan_cache import PlanCache

REGRESSOR, CLASSIFIER, ENSEMBLE = (
    f"ai.onnx.ml.TreeEnsemble{kind}" for kind in ("Regressor", "Classifier", "")
)
ORDERED = ["LEQ", "LT", "GTE", "GT"]
EDGES = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 3.4028235e38, 1, 2, 3])


@pytest.fixture
def scans(monkeypatch):
    """Scans whatever can be, and lists each forest that could."""
    seen = []
    monkeypatch.setattr(PlanCache, "can_store", lambda *_: False)
    monkeypatch.setattr(forest, "_pays", lambda scan, _: seen.append(scan) or True)
    return seen


def opened(operator, x, **attributes):
    session = lw.InferenceSession(one_node(operator, [x], attributes=attributes)[0])
    return lambda rows: session.run(None, {"x0": rows})[0]


def near(rng, splits, shape):
    """Splits, and their closest neighbours."""
    chosen = rng.choice(splits, shape)
    with np.errstate(over="ignore"):
        return np.nextafter(
            chosen, chosen + rng.choice([-9e37, 0, 9e37], shape).astype(chosen.dtype)
        )


def weight(rng):
    return rng.integers(-64, 64) / 8  # so that sums are exact


@pytest.mark.parametrize(
    ("sizes", "targets", "is_boosted", "aggregate"),
    [
        ([0, 1, 220, *[40] * 40], 3, True, "SUM"),
        ([20] * 9, 11, False, "MIN"),
        ([256, 0, 30], 1, True, "MAX"),
        ([700, 3, 90, 5], 3, False, "AVERAGE"),
    ],
)
def test_every_comparison_is_exact_for_any_number_of_rows(
    rng, scans, sizes, targets, is_boosted, aggregate
):
    splits = np.concatenate([np.repeat(EDGES, 20), rng.normal(size=900).astype(np.float32)])

    def votes(tree):
        chosen = [tree % targets] if is_boosted else rng.integers(targets, size=rng.integers(4))
        return [(int(target), weight(rng)) for target in chosen]

    modes = [*ORDERED * 3, "EQ", "NEQ"]
    trees = [forests.grow(rng, n, 2, splits, modes, lambda: votes(t)) for t, n in enumerate(sizes)]
    x = near(rng, splits, (1100, 3))
    run = opened(
        REGRESSOR, x, n_targets=targets, aggregate_function=aggregate, **forests.by_id(trees)
    )
    expected = forests.answers(trees, x, targets, aggregate)
    for rows in (1100, 0, 1, 2, 23, 24, 128, 129):
        np.testing.assert_array_equal(run(x[:rows]), expected[:rows])
    assert bool(scans) == (max(sizes) <= 255)
    if len(sizes) > 40:
        assert scans[0].features[-1, 2] > 4, "each feature should need several columns of bytes"


@pytest.mark.parametrize(
    ("dtype", "nodes"), [(np.float64, 12), (np.float32, 300), (np.float16, 12)]
)
def test_sets_and_each_float_type(rng, scans, dtype, nodes):
    splits = np.array([0, 1, 2, 3, 0.1, -7, np.inf, np.nan], dtype)
    modes = [*forests.COMPARISONS, "MEMBER", "MEMBER"]
    trees = [
        forests.grow(rng, nodes, 5, splits, modes, lambda: [(int(rng.integers(2)), weight(rng))])
        for _ in range(7)
    ]
    x = np.where(
        rng.random((300, 5)) < 0.1, np.nextafter(dtype(0.1), 1), rng.choice(splits, (300, 5))
    )
    got = opened(ENSEMBLE, x, n_targets=2, **forests.by_position(trees, dtype))(x)
    np.testing.assert_array_equal(got, forests.answers(trees, x, 2).astype(dtype), strict=True)
    assert bool(scans) == (nodes < 255)


@pytest.mark.parametrize("mode", ["EQ", "LEQ"])
def test_each_of_many_splits_on_one_feature_counts(scans, mode):
    """Their ranks fill several columns of bytes, so some lie at each seam."""
    trees = [Branch(0, mode, n, False, Leaf([(0, 1)]), Leaf([(0, 0)])) for n in range(600)]
    x = np.float32([np.nan, *np.arange(-1, 601, 0.5)])[:, None]
    got = opened(REGRESSOR, x, n_targets=1, **forests.by_id(trees))(x)
    np.testing.assert_array_equal(got, forests.answers(trees, x, 1))
    assert scans


def test_splits_in_float64_keep_their_meaning_for_float32(rng):
    splits = np.array([0.1, -0.1, 1e-50, 1e300, -1e300, 0.5])
    modes = [*ORDERED, "EQ"]
    trees = [forests.grow(rng, 3, 2, splits, modes, lambda: [(0, weight(rng))]) for _ in range(40)]
    attributes = forests.by_id(trees)
    exact = numpy_helper.from_array(np.array(attributes.pop("nodes_values")))
    x = near(rng, np.float32([0.1, -0.1, 0, np.inf, -np.inf, 0.5]), (200, 2))
    run = opened(REGRESSOR, x, n_targets=1, nodes_values_as_tensor=exact, **attributes)
    np.testing.assert_array_equal(run(x), forests.answers(trees, x, 1))


@pytest.mark.parametrize("sharing", ["a chain", "both children", "between trees"])
def test_nodes_may_be_shared(rng, scans, sharing):
    """LightGBM's converter writes a set as a chain of tests with one true child."""
    splits = np.arange(6, dtype=np.float32)
    yes, no = (forests.grow(rng, 9, 3, splits, ORDERED, lambda: [(0, weight(rng))]) for _ in "ab")
    tree = no
    for member in range(60):  # unshared, the second kind would have 2^60 nodes
        other = tree if sharing == "both children" else yes
        tree = Branch(member % 3, "EQ", member / 2, member == 7, other, tree)
    trees = [tree, yes] if sharing == "between trees" else [tree]
    x = rng.integers(40, size=(100, 3)).astype(np.float32) / 4
    got = opened(ENSEMBLE, x, n_targets=1, **forests.by_position(trees, np.float32))(x)
    np.testing.assert_array_equal(got, forests.answers(trees, x, 1))
    assert bool(scans) == (sharing == "a chain")


def some_trees(rng, leaf, count=20):
    splits = rng.normal(size=50).astype(np.float32)
    return [forests.grow(rng, 15, 4, splits, ORDERED, leaf) for _ in range(count)]


def test_the_answer_depends_on_no_plan_and_no_batch(rng):
    trees = some_trees(rng, lambda: [(0, rng.normal())], 60)
    x = rng.normal(size=(300, 4)).astype(np.float32)
    content, feeds = one_node(REGRESSOR, [x], n_targets=1, **forests.by_id(trees))
    (whole,) = assert_plans_agree(content, feeds, ways=[unoptimised, from_a_warm_cache])
    np.testing.assert_array_equal(
        lw.InferenceSession(content).run(None, {"x0": x[:9]})[0], whole[:9]
    )


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_classes_agree_with_onnxruntime(rng, transform):
    trees = some_trees(rng, lambda: [(0, rng.normal()), (1, 0), (3, rng.normal())])
    x = rng.normal(size=(40, 4)).astype(np.float32)
    x[::7, 1] = np.nan
    labels = {"classlabels_int64s": [5, -1, 9, 2], "base_values": [0.5, 0, -1, 0.25]}
    attributes = forests.by_id(trees, "class_") | labels | {"post_transform": transform}
    agree(CLASSIFIER, x, outputs=2, attributes=attributes)


@pytest.mark.parametrize(
    ("low", "high", "transform"), [(0, 0.05, "NONE"), (-1, 1, "NONE"), (-1, 1, "LOGISTIC")]
)
def test_two_classes_from_one_score_agree_with_onnxruntime(rng, low, high, transform):
    trees = some_trees(rng, lambda: [(0, rng.uniform(low, high))])
    labels = {"classlabels_int64s": [7, 3], "base_values": [0.01], "post_transform": transform}
    x = rng.integers(-2, 3, (40, 4))
    agree(CLASSIFIER, x, outputs=2, attributes=forests.by_id(trees, "class_") | labels)


def test_probit_is_accurate_to_both_ends():
    tails = np.logspace(-300, -1, 60)
    chances = [*tails, *(1 - tails[-3:]), *np.linspace(0.01, 0.99, 99), 0.5, 0, 1, -0.1, 1.1]
    tree = Leaf([(0, 0.5)])
    for number, chance in enumerate(chances):
        tree = Branch(0, "EQ", number, False, Leaf([(0, chance)]), tree)
    x = np.arange(len(chances), dtype=np.float64)[:, None]
    attributes = forests.by_position([tree], np.float64)
    got = opened(ENSEMBLE, x, n_targets=1, post_transform=4, **attributes)(x)[:, 0]
    expected = [*map(NormalDist().inv_cdf, chances[:-4]), -np.inf, np.inf, np.nan, np.nan]
    np.testing.assert_allclose(got, expected, 1e-9, 1e-12)


STUMPS = [
    Branch(1, "LEQ", 0.5, False, Branch(0, "LT", 0, False, *[Leaf([(0, 1)])] * 2), Leaf([(0, 2)]))
]


@pytest.mark.parametrize(
    ("operator", "change", "message"),
    [
        (REGRESSOR, {"nodes_truenodeids": [1, 0, 0, 0]}, "has a cycle"),
        (REGRESSOR, {"nodes_falsenodeids": [3, 1, 0, 0]}, "has a cycle"),
        (REGRESSOR, {"nodes_truenodeids": [1, 4, 0, 0]}, "truenodeids has the index 4"),
        (REGRESSOR, {"nodes_falsenodeids": [-1, 2, 0, 0]}, "falsenodeids has the index -1"),
        (REGRESSOR, {"nodes_featureids": [-1, 0, 0, 0]}, "featureids has the index -1"),
        (REGRESSOR, {"nodes_nodeids": [0, 1, 2, 2]}, "appears twice"),
        (REGRESSOR, {"nodes_values": [1.0]}, "nodes_values has 1"),
        (REGRESSOR, {"nodes_modes": ["LEAF", "LEAF", "LEAF", "TWIG"]}, 'cannot hold "TWIG"'),
        (REGRESSOR, {"target_ids": [0, 1]}, "target_ids has the index 1"),
        (REGRESSOR, {"target_treeids": [0, 1]}, "out of range for tree 1"),
        (ENSEMBLE, {"nodes_trueleafs": [0, 0]}, "has a cycle"),
        (ENSEMBLE, {"nodes_falsenodeids": [2, 0]}, "falsenodeids has the index 2"),
        (ENSEMBLE, {"tree_roots": [2]}, "tree_roots has the index 2"),
        (ENSEMBLE, {"leaf_targetids": [0, -1]}, "leaf_targetids has the index -1"),
        (ENSEMBLE, {"nodes_modes": numpy_helper.from_array(np.uint8([6, 0]))}, "0 sets for 1"),
        (ENSEMBLE, {"n_targets": 0}, "0 targets"),
    ],
)
def test_a_broken_tree_is_refused_at_load(operator, change, message):
    whole = forests.by_id(STUMPS) if operator == REGRESSOR else forests.by_position(STUMPS, "f")
    attributes = whole | {"n_targets": 1} | change
    content, _ = one_node(operator, [np.zeros((1, 2), np.float32)], attributes=attributes)
    with pytest.raises(lw.InvalidModelError, match=message):
        lw.InferenceSession(content)


def test_too_few_features_are_refused():
    x = np.zeros((3, 1), np.float32)
    content, feeds = one_node(REGRESSOR, [x], n_targets=1, **forests.by_id(STUMPS))
    with pytest.raises(lw.InvalidInputError, match="its trees read 2 features"):
        lw.InferenceSession(content).run(None, feeds)
    model = onnx.load_from_string(content)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    with pytest.raises(lw.InvalidModelError, match="out of range for 1 features"):
        lw.InferenceSession(model.SerializeToString())
