"""Sweeps of the elementary functions against higher precision."""

import math

import numpy as np
import pytest
from support.helpers import evaluate

from lanewise.graph.compute import elementwise
from lanewise.jit import maths, trigonometry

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
    "softplus": (lambda x: np.logaddexp(x, 0), 6, 6, False),
}
for name in ("sin", "cos", "tan", "sinh", "cosh"):
    BOUNDS[name] = (getattr(np, name), 8, 8, True)
    BOUNDS[f"a{name}"] = (getattr(np, f"arc{name}"), 8, 8, True)
BOUNDS["atanh"] = (np.arctanh, 8, 8, True)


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
        function = getattr(maths, name, None) or getattr(trigonometry, name)
        got = evaluate(lambda t: elementwise(function, t), x)
        finite = np.isfinite(expected) & (abs(expected) < limits.max)
        np.testing.assert_array_equal(got[~finite], expected[~finite])
        checked = finite & (subnormals | (abs(exact) > 2 * limits.tiny))
        error = abs(got - exact)[checked] / np.spacing(abs(expected[checked]))
    assert error.max() <= bounds[size == 8]
    assert (abs(got[finite & ~checked]) <= 3 * limits.tiny).all()


def pairs(dtype, rng):
    """Arguments from everywhere, and every pair of special values."""
    limits = np.finfo(dtype)
    edges = np.array([0, 1, 2, 3, 0.5, np.inf, np.nan, limits.max, limits.smallest_subnormal])
    special = np.meshgrid(*[np.concatenate([edges, -edges]).astype(dtype)] * 2)
    anywhere = rng.integers(0, 256, (2, 5000 * limits.bits // 8), np.uint8).view(dtype)
    return np.concatenate([np.reshape(special, (2, -1)), anywhere], axis=1)


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 4), (np.float64, 64)])
def test_power(dtype, bound, rng):
    with np.errstate(all="ignore"):
        base = np.exp(rng.normal(size=100_000) * 10.0 ** rng.integers(-6, 2, 100_000))
        reach = np.log(np.finfo(dtype).max)
        in_range = [base, rng.uniform(-reach, reach, base.size) / np.log(base)]
        whole = [rng.uniform(-9, 9, 10_000), rng.integers(-40, 40, 10_000)]
        x, y = np.concatenate([pairs(dtype, rng), in_range, whole], axis=1).astype(dtype)
        exact = np.power(x.astype(np.longdouble), y)
        expected, got = exact.astype(dtype), evaluate(lambda *t: elementwise(maths.power, *t), x, y)
        finite = abs(expected) < np.finfo(dtype).max
        error = abs(got - exact)[finite] / np.spacing(abs(expected[finite]))
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(expected[finite]))
    assert error.max() <= bound


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainder_is_exact(dtype, rng):
    x, y = pairs(dtype, rng)
    with np.errstate(all="ignore"):
        expected = np.fmod(x, y)
    np.testing.assert_array_equal(evaluate(lambda *t: elementwise(maths.fmod, *t), x, y), expected)
