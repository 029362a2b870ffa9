"""Linear models and support vector machines, against onnxruntime and float64."""

import numpy as np
import pytest
from support.single_node import agree, run

import lanewise as lw

ML = "ai.onnx.ml."


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def test_linear_regression(rng):
    x, weights, intercepts = rng.integers(-9, 9, (21, 5)), floats(rng, 3, 5), floats(rng, 3)
    lists = {"coefficients": weights.ravel().tolist(), "intercepts": intercepts.tolist()}
    (got,) = run(ML + "LinearRegressor", x, targets=3, **lists)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, x @ weights.T.astype(float) + intercepts, atol=1e-5)


@pytest.mark.parametrize(("classes", "transform"), [(2, "LOGISTIC"), (5, "SOFTMAX")])
def test_linear_classes(rng, classes, transform):
    agree(
        ML + "LinearClassifier",
        floats(rng, 19, 6),
        outputs=2,
        coefficients=floats(rng, classes * 6).tolist(),
        intercepts=floats(rng, classes).tolist(),
        classlabels_ints=list(range(10, 10 + classes)),
        post_transform=transform,
    )


def test_one_margin_decides_between_two_classes():
    settings = {"coefficients": [1.0, -1.0], "classlabels_strings": ["no", "yes"], "outputs": 2}
    x = np.float32([[3, 1], [1, 3], [2, 2]])
    labels, scores = run(ML + "LinearClassifier", x, post_transform="LOGISTIC", **settings)
    assert labels.tolist() == ["yes", "no", "no"]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp([[2, -2], [-2, 2], [0, 0]])), 1e-6)


@pytest.mark.parametrize(
    ("kernel", "counts", "has_probabilities"),
    [
        ("RBF", [9, 20, 1, 13], True),
        ("POLY", [4, 5, 6], False),
        ("SIGMOID", [7, 3], True),
        ("LINEAR", [7, 3], False),
    ],
)
def test_support_vector_classes(rng, kernel, counts, has_probabilities):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    platt = {"prob_a": (-1 - rng.random(pairs)).tolist(), "prob_b": floats(rng, pairs).tolist()}
    agree(
        ML + "SVMClassifier",
        floats(rng, 37, 5),
        outputs=2,
        tolerance=1e-4,
        kernel_type=kernel,
        kernel_params=[0.3, 0.5, 3.0],
        vectors_per_class=counts,
        support_vectors=floats(rng, vectors * 5).tolist(),
        coefficients=floats(rng, (classes - 1) * vectors).tolist(),
        rho=floats(rng, pairs).tolist(),
        classlabels_ints=list(range(classes, 0, -1)),
        attributes=platt if has_probabilities else {},
    )


@pytest.mark.parametrize("rows", [1, 14])
def test_distances_do_not_cancel_for_large_features(rng, rows):
    x, vectors, weights = floats(rng, rows, 4) + 1e4, floats(rng, 43, 4) + 1e4, floats(rng, 43)
    (got,) = run(
        ML + "SVMRegressor",
        x,
        kernel_type="RBF",
        kernel_params=[0.25, 0.0, 0.0],
        n_supports=43,
        support_vectors=vectors.ravel().tolist(),
        coefficients=weights.tolist(),
        rho=[2.0],
    )
    distances = ((x[:, None].astype(float) - vectors) ** 2).sum(2)
    np.testing.assert_allclose(got[:, 0], np.exp(-distances / 4) @ weights + 2, atol=1e-5)


def test_machines_without_support_vectors_are_linear(rng):
    x, shared = floats(rng, 9, 4), {"rho": [0.1], "kernel_params": [0.0] * 3}
    agree(ML + "SVMRegressor", x, coefficients=floats(rng, 4).tolist(), one_class=1, **shared)
    classes = {"coefficients": floats(rng, 12).tolist(), "classlabels_ints": [4, 5, 6]}
    labels, scores = run(ML + "SVMClassifier", x, outputs=2, **classes, **shared)
    np.testing.assert_allclose(
        scores, x @ np.reshape(classes["coefficients"], (3, 4)).T + 0.1, 1e-4
    )
    np.testing.assert_array_equal(labels, 4 + scores.argmax(1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"support_vectors": [1.0] * 5}, "support_vectors has 5 entries"),
        ({"coefficients": [1.0]}, "coefficients has 1 entries, but needs 3"),
        ({"vectors_per_class": [4, -1]}, "no negative count"),
        ({"rho": [1.0, 2.0]}, "rho has 2 entries"),
        ({"prob_a": [1.0]}, "both of prob_a and prob_b"),
        ({"kernel_type": "CUBIC"}, "kernel_type is"),
    ],
)
def test_lists_that_do_not_fit_are_refused(change, message):
    whole = {"support_vectors": [1.0] * 6, "coefficients": [1.0] * 3, "vectors_per_class": [2, 1]}
    attributes = whole | {"rho": [0.0], "classlabels_ints": [0, 1]} | change
    with pytest.raises(lw.LanewiseError, match=message):
        run(ML + "SVMClassifier", np.zeros((2, 2), np.float32), outputs=2, attributes=attributes)
