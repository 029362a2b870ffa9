"""Operators whose method depends on the layout and the sizes, against NumPy in float64."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.helpers import evaluate, function
from support.single_node import agree, channels_last, normal, pick

import lanewise as lw
from lanewise.graph.compute import copy
from lanewise.graph.tensor import dense_strides
from lanewise.ops.onnx.images.resize import resize
from lanewise.ops.onnx.images.warping import grid_sample
from lanewise.ops.onnx.layers.pooling import average_pool, max_pool
from lanewise.ops.onnx.movement.gathers import gather

SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in (*range(3, 10), 43))]


def computed(rng, body, x):
    """With the channels first or last, and with fixed or symbolic sizes."""
    order = pick(rng, [*range(x.ndim)], [0, *range(2, x.ndim), 1])
    stored, is_fixed = np.ascontiguousarray(x.transpose(order)), pick(rng, True, False)

    def arranged(given):
        if is_fixed:
            given = given.restride(stored.shape, dense_strides(stored.shape))
        return body(given.permute(np.argsort(order).tolist()))

    return evaluate(arranged, stored)


def windows(x, fill, kernel_shape, strides, dilations, pads):
    """As [batch, channels, *output, taps]."""
    rank = len(strides)
    borders = [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]
    extents = [(size - 1) * gap + 1 for size, gap in zip(kernel_shape, dilations, strict=True)]
    padded = np.pad(x.astype(float), borders, constant_values=fill)
    every = sliding_window_view(padded, extents, range(2, x.ndim))
    taken = every[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    return taken.reshape(*taken.shape[: x.ndim], -1)


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling(seed):
    rng, rank = np.random.default_rng(seed), [2, 2, 1, 3][seed % 4]
    kernel = rng.choice([1, 2, 3, 3, 5, 15] if rank < 3 else [1, 2, 3], rank)
    dilations = rng.choice([1, 1, 2], rank)
    reach, keeps_size = (kernel - 1) * dilations, seed % 3 == 0
    before = rng.integers(0, reach + 1) * pick(rng, 0, 1, 1)
    after = reach - before if keeps_size else rng.integers(0, before + 1)
    window = {
        "kernel_shape": kernel.tolist(),
        "strides": [1 if keeps_size else pick(rng, 1, 2, 2, 3, 5) for _ in kernel],
        "dilations": dilations.tolist(),
        "pads": [*before.tolist(), *after.tolist()],
    }
    sides = reach + 1 + rng.integers(0, pick(rng, 6, 60 // rank), rank)
    x = normal(rng, pick(rng, 1, 2), pick(rng, 1, 3, 19), *sides)
    codes = (x * 30).astype(np.int8)
    x.flat[rng.integers(x.size, size=2)] = np.nan, np.inf
    for given, lowest in [(x, -np.inf), (codes, -128)][: 1 + seed % 2]:
        got = computed(rng, lambda t: max_pool(t, **window)[0], given)
        np.testing.assert_array_equal(got, windows(given, lowest, **window).max(-1))
    got = computed(rng, lambda t: average_pool(t, count_include_pad=1, **window), x)
    np.testing.assert_allclose(got, windows(x, 0, **window).mean(-1), 1e-5, 1e-6)


def interpolated(x, axis, length, mode):
    if mode == "nearest":  # in float32, as PyTorch and onnxruntime do
        places = np.arange(length, dtype=np.float32) / np.float32(length / x.shape[axis])
        return x.take(places.astype(int), axis)
    places = np.arange(length) * x.shape[axis] / length
    return np.apply_along_axis(lambda row: np.interp(places, range(len(row)), row), axis, x)


@pytest.mark.parametrize("seed", SEEDS)
def test_resize(seed):
    rng, mode = np.random.default_rng(seed), ["nearest", "linear"][seed % 2]
    x = normal(rng, 2, pick(rng, 1, 3, 8, 19), *rng.integers(1, [12, 150]))
    x = pick(rng, x, x, (abs(x) * 50).astype(np.uint8))
    sides = [max(int(side * pick(rng, 1 / 8, 1 / 2, 1, 2, 4)), 1) for side in x.shape[2:]]
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor", "mode": mode}
    got = computed(rng, lambda t: resize(t, sizes=[*x.shape[:2], *sides], **how), x)
    expected = interpolated(interpolated(x, 2, sides[0], mode), 3, sides[1], mode)
    np.testing.assert_allclose(got, expected, 0, 1e-5 if x.dtype.kind == "f" else 0.501)


def test_resize_with_many_distant_taps(rng):
    sizes = np.array([1, 3, 9, 7])
    x = normal(rng, 1, 3, 6, 90)
    agree("Resize", x, None, None, sizes, fixed=[3], mode="cubic", antialias=1, tolerance=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_transposing(seed):
    rng = np.random.default_rng(seed)
    shape = 2, pick(rng, 5, 16, 24, 150), pick(rng, 3, 7, 33, 130)
    x = rng.integers(0, 100, shape).astype("Bfed"[seed % 4])
    np.testing.assert_array_equal(evaluate(copy, channels_last(x)), x)
    np.testing.assert_array_equal(computed(rng, lambda t: copy(t.permute([0, 2, 1])), x), x.mT)


def test_long_rows_are_copied_whole(rng):
    x, rows = normal(rng, 3, 70001), np.array([2, 0, -1])
    np.testing.assert_array_equal(evaluate(copy, x[:, 1:]), x[:, 1:])
    np.testing.assert_array_equal(evaluate(gather, x, rows), x[rows])


@pytest.mark.parametrize("channels", [1, 21])
def test_grid_sample_of_more_points_than_are_listed_at_once(channels, rng):
    agree("GridSample", normal(rng, 2, channels, 9, 8), normal(rng, 2, 30, 37, 2), tolerance=1e-4)


def test_threads_list_taps_of_their_own(rng):
    x, grid = normal(rng, 1, 4, 9, 8), normal(rng, 1, 600, 600, 2)
    (alone,), shared = (
        function(grid_sample, threads=1).call(x, grid),
        function(grid_sample, threads=4),
    )
    for _ in range(20):
        assert (shared.call(x, grid)[0] == alone).all()


@pytest.mark.parametrize("shape", [(2, 13, 15), (1, 20, 40)])
def test_sorting_short_rows_in_registers(shape, rng):
    agree(
        "TopK", rng.integers(0, 9, shape).astype("f"), np.array([12]), fixed=[1], outputs=2, axis=1
    )


def test_the_best_few_of_wide_integers(rng):
    x = rng.choice([-(2**63), 2**63 - 1, 2**40, 2**40 + 1, 0], (6, 40))
    _, indices = lw.top_k(x, 3, 0, largest=False)
    np.testing.assert_array_equal(indices, x.argsort(0, kind="stable")[:3])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sorting_many(dtype, rng):
    for x in (rng.standard_normal(5000), rng.integers(-3, 3, 5000), np.arange(5000) % 700):
        x = x.astype(dtype)
        x[rng.integers(5000, size=4)] = -0.0, np.inf, -np.inf, np.nan
        for k in (5000, 700, 9):
            values, indices = lw.top_k(x, k, largest=False)
            np.testing.assert_array_equal(indices, x.argsort(kind="stable")[:k])
            assert values.tobytes() == x[indices].tobytes()
