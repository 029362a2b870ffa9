"""What an operator is told of its neighbours changes its method, and never its answer."""

import functools

import numpy as np
import pytest
from support.helpers import function, model, session
from support.rewriting import check_rewrite, each_case, quick_and_thorough
from support.single_node import channels_last
from support.sums import assert_sums, convolved, hard_inputs, kernels_of

from lanewise.graph.known import constant
from lanewise.jit.targets import host
from lanewise.ops.convolution import conv

_rng = np.random.default_rng(3)
CONSTANTS = {
    "wide": _rng.standard_normal((300, 4, 1, 1), np.float32),
    "deep": _rng.standard_normal((100, 300, 1, 1), np.float32) / 16,
    "matrix": _rng.standard_normal((300, 100), np.float32) / 16,
    "nothing": np.float32(0),
    "minus": np.float32(-1),
    "twice": np.float32([1, 1, 2, 2]),
}
SKIPS = host().has("avx512bw")
ROWS = "t = Transpose<perm=[0,2,3,1]>(r)"
CASES = {
    "result_in_planes": (
        ["c = Conv(x, wide) y = Relu(c)"],
        ["c = Conv(x, wide) y = GlobalMaxPool(c)"],
    ),
    "enlarged_in_planes": (['c = Conv(x, wide) y = Resize<mode="linear">(c, "", twice)'], []),
    "rectified_input": (
        ["c = Conv(x, wide) r = Clip(c, nothing) y = Conv<strides=[1,2]>(r, deep)"],
        ["c = Conv(x, wide) r = Clip(c, minus) y = Conv(r, deep)"],
    ),
    "rectified_rows": (
        [f"c = Conv(x, wide) r = Relu(c) {ROWS} y = MatMul(t, matrix)"] * SKIPS,
        [f"r = Conv(x, wide) {ROWS} y = MatMul(t, matrix)"],
    ),
}


@quick_and_thorough
@each_case(CASES)
def test_rule(rule, body, applies, thorough, rng):
    text = f"g (float[N, 4, H, 6] x) => (float[] y) {{ {body} }}"
    content = model(text, 21, **{k: v for k, v in CONSTANTS.items() if k in body})
    feeds = {"x": rng.standard_normal((2, 4, 5, 6), np.float32)}
    check_rewrite(content, feeds, rule, applies=applies, thorough=thorough, tolerance=1e-4)


@pytest.mark.skipif(not SKIPS, reason="zeros are skipped only with AVX-512")
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "attributes"),
    [
        ((2, 150, 11, 13), (150, 150, 1, 1), {}),
        ((1, 40, 9, 7), (61, 40, 3, 3), {"pads": [1, 0, 1, 2], "strides": [2, 1]}),
    ],
)
def test_skipping_zeros_keeps_the_rule_for_sums(x_shape, w_shape, attributes, rng):
    w = rng.standard_normal(w_shape, np.float32)
    oracle = functools.partial(convolved, **attributes)
    inputs = [channels_last(x) for x in hard_inputs(rng, x_shape).values()]
    for is_finite in (True, False):
        w.flat[0] = 1 if is_finite else np.inf  # which a zero turns into NaN
        layer = function(lambda x: conv(x, constant(w.copy()), nonzero=0.1, **attributes))
        for x in inputs:
            x = np.where(rng.random(x.shape) < 0.5, x, 0)
            assert_sums(layer.call(channels_last(x))[0], oracle, x, w)
        assert ("lanewise_sparse_rows_product" in kernels_of(layer)) == is_finite


@pytest.mark.parametrize(
    ("first", "joining", "last"),
    [("Conv(x, wide)", "Sum", "Neg(t5)"), ("Neg(x)", "Concat<axis=0>", "Conv(t5, wide)")],
)
def test_a_tensor_that_many_ways_lead_to_is_looked_at_once(first, joining, last):
    """Following each way would take hours."""
    nodes = " ".join(f"t{n + 1} = {joining}({', '.join([f't{n}'] * 100)})" for n in range(5))
    text = f"g (float[0, 4, 3, 3] x) => (y) {{ t0 = {first} {nodes} y = {last} }}"
    (y,) = session(text, **CONSTANTS).run(None, {"x": np.zeros((0, 4, 3, 3), np.float32)})
    assert y.shape == (0, 300, 3, 3)
