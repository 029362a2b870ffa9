"""The fused attention kernels against float64."""

import numpy as np
import pytest
from support.helpers import function

from lanewise.graph.known import scalar
from lanewise.ops.scaled_attention import attend


def attended(q, k, v, bias, offset):
    scores = 5 * np.tanh(0.3 * q.astype(float) @ k.swapaxes(-1, -2) / 5) + bias
    seen = np.arange(k.shape[-2]) <= np.arange(q.shape[-2])[:, None] + offset
    weights = np.where(seen, np.exp(scores), 0)
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


@pytest.mark.parametrize(
    ("one_query", "padding_mask"), [(True, True), (False, True), (False, False)]
)
def test_attention_at_any_length(one_query, padding_mask, rng):
    def body(q, k, v, bias, offset):
        offset = scalar(offset, "offset")
        return attend(q, k, v, scale=0.3, bias=bias, causal_offset=offset, softcap=5.0)

    compiled = function(body)
    for count, length, offset in [
        (2, 2, 0),
        (37, 250, 213),
        (70, 900, 2000),
        (33, 40, -5),
        (430, 201, -150),
    ]:
        count = 1 if one_query else count
        shapes = [(2, 3, count, 20), (2, 1, length, 20), (2, 3, length, 37)]
        q, k, v = (rng.standard_normal(shape, np.float32) for shape in shapes)
        bias = rng.standard_normal((2, 1, 1 if padding_mask else count, length), np.float32)
        bias[rng.random(bias.shape) < 0.3] = -np.inf
        bias[1, ..., :100] = -np.inf
        (got,) = compiled.call(q, k, v, bias, offset)
        np.testing.assert_allclose(got, attended(q, k, v, bias, offset), atol=3e-6, rtol=1e-5)
    assert len(compiled.programs) == (1 if one_query else 2)  # for few queries, and for many


@pytest.mark.parametrize("count", [1, 3])
def test_many_faint_keys_add_up(count):
    """Each is lost if it is added to a sum that holds the first key's weight."""
    q, v = np.ones((count, 1), np.float32), np.ones((20_000, 2), np.float32)
    k = np.full((20_000, 1), np.log(5e-8), np.float32)
    k[0], v[0, 1] = 0, 2
    (got,) = function(lambda q, k, v: attend(q, k, v, scale=1.0)).call(q, k, v)
    weights = np.exp(k[:, 0].astype(float))
    np.testing.assert_allclose(got, np.tile(weights @ v / weights.sum(), (count, 1)), rtol=1e-4)
