"""Sweeps of the elementary functions against higher precision."""

import math

import numpy as np
import pytest
from helpers import evaluate

from lanewise.graph.compute import elementwise
from lanewise.jit import maths

BOUNDS = {
    # name: reference, ULP in float32 and in float64, whether subnormal results are kept
    "exp": (np.exp, 3, 3, True),
    "exp_nonpositive": (np.exp, 3, 3, False),
    "expm1": (np.expm1, 5, 5, True),
    "log": (np.log, 2, 2, True),
    "log1p": (np.log1p, 3, 3, True),
    "tanh": (np.tanh, 7, 7, True),
    "erf": (np.vectorize(math.erf, [np.float64]), 8, 16, True),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 5, 5, False),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BOUNDS)
def test_error_bound(name, dtype, rng):
    reference, *bounds, subnormals = BOUNDS[name]
    size, limits = np.dtype(dtype).itemsize, np.finfo(dtype)
    everywhere = rng.integers(0, 256, 200_000 * size, np.uint8).view(dtype)
    edges = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, limits.max, limits.min, limits.tiny]
    near = [rng.uniform(-reach, reach, 100_000) for reach in (1, 10, 110, 760)]
    with np.errstate(all="ignore"):
        x = np.concatenate([everywhere, edges, *near]).astype(dtype)
        x = -abs(x) if name == "exp_nonpositive" else x
        exact = reference(x.astype(np.longdouble if name != "erf" else np.float64))
        expected = exact.astype(dtype)
        got = evaluate(lambda t: elementwise(getattr(maths, name), t), x)
        finite = np.isfinite(expected) & (abs(expected) < limits.max)
        np.testing.assert_array_equal(got[~finite], expected[~finite])
        checked = finite & (subnormals | (abs(exact) > 2 * limits.tiny))
        error = abs(got - exact)[checked] / np.spacing(abs(expected[checked]))
    assert error.max() <= bounds[size == 8]
    assert (abs(got[finite & ~checked]) <= 3 * limits.tiny).all()
