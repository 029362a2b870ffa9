"""Reductions, the softmax family and normalisations, in every way that rows are walked."""

import numpy as np
import pytest
from support.array_checks import log_softmax64
from support.helpers import function, session

from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.movement.scatter import scatter_elements
from lanewise.ops.onnx.reductions import reduce as reductions
from lanewise.ops.onnx.reductions import softmax
from lanewise.ops.onnx.reductions.layer_normalization import normalise

# Along rows, stacked, turned, across rows, shared by threads, and with several axes.
LAYOUTS = [
    ((3, 203), (1,)),
    ((37, 11), (1,)),
    ((203, 19), (1,)),
    ((37, 50), (1,)),
    ((2, 19, 71), (1,)),
    ((300, 5), (0,)),
    ((70001,), (0,)),
    ((3001, 21), (0,)),
    ((5001, 3), (0,)),
    ((5, 7, 70), (0, 2)),
    ((9, 4, 3), (0, 2)),
    ((6, 1), (1,)),
]


@pytest.mark.parametrize(("shape", "axes"), LAYOUTS)
def test_each_walk_agrees_with_float64(shape, axes, rng):
    def body(x, scale):
        results = [reductions.reduce_sum(x, axes), reductions.reduce_max(x, axes)]
        results += normalise(x, axes, scale, epsilon=1e-5)
        if len(axes) == 1:
            results += [softmax.softmax(x, axis=axes[0]), reductions.arg_min(x, axis=axes[0])]
        return results

    x, scale = rng.normal(1, 2, shape).astype(np.float32), rng.random(shape[-1], np.float32)
    wide, keep = x.astype(np.float64), {"axis": axes, "keepdims": True}
    expected = [
        wide.sum(**keep),
        wide.max(**keep),
        (wide - wide.mean(**keep)) / np.sqrt(wide.var(**keep) + 1e-5) * scale,
        np.exp(log_softmax64(x, axes)),
        x.argmin(axes[0], keepdims=True),
    ]
    for got, wanted in zip(function(body).call(x, scale), expected, strict=False):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=3e-6)


@pytest.mark.parametrize("shape", [(40, 10), (5, 384), (3, 24, 100), (1, 20000)])
def test_fixed_shapes_with_fused_neighbours(shape, rng):
    dims = ",".join(map(str, shape))
    model = session(f"""g (float[{dims}] x) => (float[{dims}] y) {{
        twice = Add(x, x)
        logs = LogSoftmax<axis=1>(twice)
        y = Mul(logs, x)
    }}""")
    x = rng.normal(size=shape).astype(np.float32)
    np.testing.assert_allclose(model.run(None, {"x": x})[0], log_softmax64(2 * x, 1) * x, 1e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32])
@pytest.mark.parametrize("shape", [(4099, 3), (20, 30)])
def test_every_reduction(shape, dtype, rng):
    x = (rng.uniform(-1, 2, shape) * (50 if dtype is np.int32 else 1)).astype(dtype)
    wide = x.astype(np.float64)
    expected = {
        reductions.reduce_min: wide.min(0),
        reductions.reduce_sum: wide.sum(0),
        reductions.reduce_mean: wide.mean(0),
        reductions.reduce_l1: abs(wide).sum(0),
        reductions.reduce_l2: np.sqrt((wide * wide).sum(0)),
        reductions.reduce_sum_square: (wide * wide).sum(0),
        reductions.reduce_log_sum: np.log(wide.sum(0)),
    }
    results = function(lambda t: [rule(t, [0], keepdims=0) for rule in expected]).call(x)
    for got, wanted in zip(results, expected.values(), strict=True):
        np.testing.assert_allclose(
            got, wanted.astype(dtype), 1e-3 if dtype is np.float16 else 1e-13
        )


def test_a_scatter_into_a_dead_tensor_does_not_copy_it():
    def body(x, indices, updates):
        return scatter_elements(add(x, x), indices, updates)

    compiled = function(body)
    assert compiled.call(np.arange(4), np.array([3, 0]), np.array([7, 9]))[0].tolist() == [
        9,
        2,
        4,
        7,
    ]
    assert len(compiled.programs[0].program.steps) == 2
