"""Products that skip the zeros of their weights give what the plain sum gives."""

import functools

import numpy as np
import pytest
from support.helpers import function
from support.single_node import channels_last
from support.sums import assert_sums, constant_bytes, convolved, hard_inputs, kernels_of

from lanewise.dtypes import FLOAT32
from lanewise.graph.known import constant
from lanewise.jit.targets import host
from lanewise.ops.convolution import conv
from lanewise.ops.products import matmul

PRUNED = "lanewise_pruned_product"
pytestmark = pytest.mark.skipif(host().lanes(FLOAT32) < 8, reason="needs wide vectors")


def pruned(rng, shape, kept):
    return (rng.standard_normal(shape) * (rng.random(shape) < kept)).astype(np.float32)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(67, 301, 150), pytest.param(33, 128, 256, marks=pytest.mark.slow)],
)
def test_matrices(rows, depth, columns, rng):
    """A zero still makes NaN of an infinite input."""
    w = pruned(rng, (depth, columns), 0.1)
    w[:, 1], w[:, 2], w[5, 3] = 0, 0.3, np.inf
    compiled = function(lambda x: matmul(x, constant(w)))
    for x in hard_inputs(rng, (rows, depth)).values():
        assert_sums(compiled.call(x)[0], np.matmul, x, w)
    assert PRUNED in kernels_of(compiled)
    assert constant_bytes(compiled) < 0.25 * w.nbytes


def test_whole_numbers_stay_exact_for_any_number_of_rows(rng):
    w = np.rint(4 * pruned(rng, (200, 131), 0.2))
    compiled = function(lambda x: matmul(x, constant(w)))
    for rows in (64, 1, 31, 33, 65, 81, 200):
        x = rng.integers(-9, 9, (rows, 200)).astype(np.float32)
        np.testing.assert_array_equal(compiled.call(x)[0], x.astype(int) @ w.astype(int))


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=pytest.mark.slow)])
def test_windows(dtype, rng):
    w = pruned(rng, (70, 21, 3, 3), 0.15).astype(dtype)
    attributes = {"pads": [1, 0, 2, 1], "strides": [1, 2]}
    compiled = function(lambda x: conv(x, constant(w), **attributes))
    for x in hard_inputs(rng, (2, 21, 9, 14)).values():
        (got,) = compiled.call(channels_last(x))
        assert_sums(got, functools.partial(convolved, **attributes), x, w)
    assert PRUNED in kernels_of(compiled)
