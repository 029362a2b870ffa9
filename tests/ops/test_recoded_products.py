"""Weights held narrower than they are given, paired products, and products in int16."""

import functools

import ml_dtypes
import numpy as np
import pytest
from support.helpers import function, model
from support.single_node import channels_last
from support.steps import arithmetic_of, as_float16, in_int16, tune
from support.sums import (
    assert_sums,
    constant_bytes,
    convolved,
    hard_inputs,
    hard_weights,
    kernels_of,
)

import lanewise as lw
from lanewise.graph.known import constant
from lanewise.jit.targets import host
from lanewise.jit.tuning import MEASURED
from lanewise.ops.convolution import conv
from lanewise.ops.products import matmul
from lanewise.ops.tied_weights import tied_gather

RECODED = "lanewise_recoded_product"


@pytest.fixture
def pairing(monkeypatch):
    tune(monkeypatch, paired_tile=MEASURED["znver5"].paired_tile)


def product_with(b, **settings):
    return function(lambda a: matmul(a, constant(b)), **settings)


def relative_error(got, exact):
    return np.linalg.norm(got - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("for_free", [True, False])
@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_exactly_narrow_weights_take_half_the_memory(narrow, for_free, monkeypatch, rng):
    tune(monkeypatch, widens_for_free=for_free)
    depth = 300 + for_free  # so that the two do not share a traced kernel
    b = rng.standard_normal((depth, 250)).astype(narrow).astype(np.float32)
    b[3, :3] = np.inf, -0.0, ml_dtypes.finfo(narrow).smallest_subnormal
    nearly = b.copy()
    nearly[-1, -1] = np.nextafter(b[-1, -1], np.float32(9))
    held, wide = product_with(b), product_with(nearly)
    for rows in (3, 50):
        a = rng.standard_normal((rows, depth), np.float32)
        (got,) = held.call(a)
        assert_sums(got, np.matmul, a, b, limit=1e-6)
        np.testing.assert_array_equal(got[:, :-1], wide.call(a)[0][:, :-1])
    if narrow is not np.float16 or host().converts_float16:
        assert constant_bytes(held) * 2 == constant_bytes(wide)


@pytest.mark.parametrize("narrow", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("paired", [True, False])
def test_a_tied_table_is_held_once(paired, narrow, monkeypatch, rng):
    tune(monkeypatch, paired_tile=MEASURED["znver5"].paired_tile if paired else None)
    table = rng.standard_normal((600, 130)).astype(narrow).astype(np.float32)

    def body(ids):
        rows = tied_gather(constant(table), ids)
        return rows, matmul(rows, constant(table).permute([1, 0]))

    compiled = function(body)
    for count in (40, 1):
        ids = rng.integers(-600, 600, count)
        rows, scores = compiled.call(ids)
        np.testing.assert_array_equal(rows, table[ids])
        assert_sums(scores, np.matmul, rows, table.T, limit=1e-6)
    held = {c.key: c.nbytes for linked in compiled.programs for _, c in linked.program.constants}
    assert sum(held.values()) < 1.2 * table.astype(narrow).nbytes


@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_an_embedding_is_held_narrow(narrow, programs, rng):
    table = rng.standard_normal((900, 130)).astype(narrow).astype(np.float32)
    table[5, :3] = np.inf, -0.0, ml_dtypes.finfo(narrow).smallest_subnormal
    graph = "g (int64[N] ids) => (float[N, 130] y) { y = Gather(table, ids) }"
    ids = np.array([5, -1, 17])
    (rows,) = lw.InferenceSession(model(graph, table=table)).run(None, {"ids": ids})
    assert rows.tobytes() == table[ids].tobytes()
    if narrow is not np.float16 or host().converts_float16:
        assert sum(value.nbytes for _, value in programs[0].constants) == table.nbytes // 2


def check_pairs(rows, depth, columns, seed):
    """Gives the kinds of weights that were paired."""
    rng, taken = np.random.default_rng(seed), set()
    for kind, w in hard_weights(rng, (columns, depth, 1)).items():
        b = w[..., 0].T.copy()
        compiled = product_with(b)
        for name, a in hard_inputs(rng, (rows, depth)).items():
            (got,) = compiled.call(a)
            assert_sums(got, np.matmul, a, b, limit=0 if name == kind == "whole" else 1e-4)
            if name == "whole" and kind == "one whole map":
                np.testing.assert_array_equal(got[:, 1], a @ b[:, 1])
        if RECODED in kernels_of(compiled):
            taken.add(kind)
    return taken


def test_paired_products_keep_the_rule(pairing):
    taken = check_pairs(41, 301, 380, seed=0)
    assert {"normal", "positive", "alike", "one whole map", "infinite"} <= taken
    assert {"uneven maps", "zero map"} <= taken
    assert not taken & {"whole", "banded"}


def test_rows_that_lie_on_a_columns_weakest_weights(pairing, rng):
    """Each tile's rows have another number of large inputs, and faint ones everywhere else."""
    b = (abs(rng.standard_normal((192, 384))) + 2e-3).astype(np.float32)
    weakest, a = np.argsort(b, 0), np.full((600, 192), 1e-3, np.float32)
    for number, row in enumerate(a):
        row[weakest[: number // 24 + 1, number % 384]] = rng.uniform(900, 1000)
    compiled = product_with(b)
    assert_sums(compiled.call(a)[0], np.matmul, a, b)
    assert RECODED in kernels_of(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(200, 128, 256), (35, 1000, 300), (50, 768, 768)])
def test_paired_products_keep_the_rule_for_many_seeds(shape, pairing):
    for seed in range(1, 5):
        assert "normal" in check_pairs(*shape, seed)


@pytest.mark.parametrize("narrow", [np.float32, np.float16])
def test_paired_products_are_about_as_exact_as_plain_ones(narrow, pairing, rng):
    b = (rng.standard_normal((512, 256)) / 50).astype(narrow).astype(np.float32)
    a = np.maximum(rng.standard_normal((203, 512), np.float32), 0) * 300
    exact = a.astype(float) @ b
    (paired,), (plain,) = (product_with(b, optimise=on).call(a) for on in (True, False))
    assert relative_error(plain, exact) < relative_error(paired, exact)  # so it is another sum
    assert relative_error(paired, exact) < 3 * relative_error(plain, exact)
    np.testing.assert_array_equal(paired, product_with(b, threads=1).call(a)[0])


def convolution_with(w, precision, **attributes):
    return function(lambda x: conv(x, constant(w), **attributes), precision=precision)


@pytest.mark.parametrize("group", [1, 2])
def test_a_paired_convolution(group, pairing, rng):
    w = rng.standard_normal((256, 130, 2, 2), np.float32)
    attributes = {"strides": [1, 2], "group": group}
    compiled = convolution_with(w, "float32", **attributes)
    for x in hard_inputs(rng, (2, 130 * group, 7, 12)).values():
        (got,) = compiled.call(channels_last(x))
        assert_sums(got, functools.partial(convolved, **attributes), x, w)
    assert RECODED in kernels_of(compiled)


@in_int16
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "paired"),
    [
        (13, 385, 130, True),
        (1, 64, 128, False),
        pytest.param(13, 385, 130, False, marks=pytest.mark.slow),
        pytest.param(29, 64, 70, True, marks=pytest.mark.slow),
    ],
)
def test_fast_products_are_as_exact_as_float16(rows, depth, columns, paired, monkeypatch, rng):
    tune(monkeypatch, paired_tile=MEASURED["znver5"].paired_tile if paired else None)
    taken = set()
    for kind, w in hard_weights(rng, (columns, depth, 1)).items():
        b = w[..., 0].T.copy()
        compiled = product_with(b, precision="fast")
        for name, a in hard_inputs(rng, (rows, depth)).items():
            (got,) = compiled.call(a)
            with np.errstate(invalid="ignore"):
                exact = a.astype(float) @ b
                magnitudes = abs(a.astype(float)) @ abs(b)
            finite = np.isfinite(exact)
            np.testing.assert_array_equal(np.isfinite(got), finite)
            if (~np.isfinite(a)).sum(1).max() == 1:
                np.testing.assert_array_equal(got[~finite], exact[~finite])
            assert not got[finite][magnitudes[finite] == 0].any()
            if finite.all() and "int16" in str(arithmetic_of(compiled)):
                # Some of these operands are exact in float16, so its usual error is the least bar.
                norm = np.sqrt((a.astype(float) ** 2 @ b.astype(float) ** 2).sum())
                usual = 2.0**-12 * max(norm, np.linalg.norm(exact))
                allowed = max(np.linalg.norm(as_float16(a) @ as_float16(b) - exact), usual)
                assert np.linalg.norm(got - exact) <= allowed, (kind, name)
        if "int16" in str(arithmetic_of(compiled)):
            taken.add(kind)
    assert {"normal", "uneven channels", "uneven maps"} <= taken
    assert "infinite" not in taken


@in_int16
def test_fast_sums_cannot_overflow(pairing):
    """Equal terms, which all round up, give the largest sums."""
    for depth in (64, 191, 192, 384):
        b = np.full((depth, 128), -0.37, np.float32)
        (got,) = product_with(b, precision="fast").call(b.T[:10].copy())
        np.testing.assert_allclose(got[:, :2], b.T[:10] @ b[:, :2], rtol=3e-4)


@in_int16
@pytest.mark.parametrize("shape", [(140, 70, 3, 3), (70, 3, 7, 5)])
def test_a_fast_convolution(shape, rng):
    w, x = rng.standard_normal(shape, np.float32), rng.standard_normal((2, shape[1], 9, 12))
    attributes = {"strides": [2, 1], "pads": [1] * 4}
    compiled, x = convolution_with(w, "fast", **attributes), x.astype(np.float32)
    error = relative_error(compiled.call(x)[0], convolved(x.astype(float), w, **attributes))
    assert 1e-5 < error < 1.5e-4
    assert shape[1] == 3 or constant_bytes(compiled) < 0.7 * w.nbytes
