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
    for count, length, offset in [(2, 2, 0), (37, 250, 213), (70, 900, 2000), (33, 40, -5)]:
        count = 1 if one_query else count
        shapes = [(2, 3, count, 20), (2, 1, length, 20), (2, 3, length, 37)]
        q, k, v = (rng.standard_normal(shape, np.float32) for shape in shapes)
        bias = rng.standard_normal((2, 1, 1 if padding_mask else count, length), np.float32)
        bias[rng.random(bias.shape) < 0.3] = -np.inf
        bias[1, ..., :100] = -np.inf
        (got,) = compiled.call(q, k, v, bias, offset)
        np.testing.assert_allclose(got, attended(q, k, v, bias, offset), atol=3e-6, rtol=1e-5)
    assert len(compiled.programs) == 1
