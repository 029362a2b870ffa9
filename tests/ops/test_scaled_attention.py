"""The fused attention kernels against float64."""

import numpy as np
import pytest
from support.helpers import function
from support.steps import arithmetic_of, as_float16, in_int16, tune
from support.sums import hard_inputs

from lanewise.graph.known import scalar
from lanewise.ops.scaled_attention import attend, with_past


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


def softmax_product(q, k, v):
    with np.errstate(all="ignore"):
        scores = q.astype(float) @ k.swapaxes(-1, -2) / 8
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights @ v / weights.sum(-1, keepdims=True)


def heads(rng, count=270, length=131, size=65):
    shapes = [(12, count, size), (12, length, size), (12, length, 37)]
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def attention_with(causal_offset=None, **settings):
    def body(q, k, v):
        return attend(q, k, v, scale=1 / 8, causal_offset=causal_offset)

    return function(body, **settings)


def test_paired_scores_keep_the_rule(monkeypatch, rng):
    """Each head has other keys. A score's error becomes a relative error of its weight."""
    tune(monkeypatch, paired_tile=(8, 2))
    compiled, (q, k, v) = attention_with(), heads(rng)
    kinds = list(hard_inputs(rng, k.shape[1:]).values())
    q[:, :40, 0], q[:, 50], q[:, 100, 3] = 0, 0, np.nan  # one loud channel of the keys is unread
    for keys in (np.array(kinds[:12]), np.array(kinds[-12:])):
        (got,), exact = compiled.call(q, keys, v), softmax_product(q, keys, v)
        with np.errstate(invalid="ignore"):
            terms = (abs(q.astype(float)) @ abs(keys).swapaxes(-1, -2) / 8).max(-1, keepdims=True)
        is_judged = np.broadcast_to(terms < 1e3, got.shape)
        np.testing.assert_array_equal(np.isnan(got), np.isnan(exact))
        assert (abs(got - exact) <= 2e-6 * (1 + terms))[is_judged].all()
    assert arithmetic_of(compiled) == {"paired float32"}


@in_int16
@pytest.mark.parametrize("paired", [True, False])
def test_fast_attention_is_as_exact_as_float16(paired, monkeypatch, rng):
    tune(monkeypatch, paired_tile=(8, 2) if paired else None)
    compiled, (q, k, v) = attention_with(precision="fast"), heads(rng)
    q[1] *= 6
    q[2], k[2], v[3] = q[2] * 1e-20, k[2] * 1e20, v[3] * 1e30
    k[4, :, 7] += 8
    q[5, 9, 1], k[6, 130, 64], v[7, 100, 2] = np.nan, np.nan, np.inf
    (got,), exact = compiled.call(q, k, v), softmax_product(q, k, v)
    np.testing.assert_array_equal(np.isfinite(got), np.isfinite(exact))
    rounded = softmax_product(*map(as_float16, (q, k, v)))
    for head in range(5):
        ours, theirs = (np.linalg.norm(x[head] - exact[head]) for x in (got, rounded))
        assert 1e-5 * np.linalg.norm(exact[head]) < ours < theirs


@in_int16
def test_a_masked_value_takes_no_digits_from_fast_attention(rng):
    q, k, v = heads(rng, count=260, length=260, size=32)
    compiled = attention_with(causal_offset=0, precision="fast")
    (before,) = compiled.call(q, k, v)
    k[:, 200:], v[:, 200:] = 1e9, 1e9
    np.testing.assert_array_equal(compiled.call(q, k, v)[0][:, :200], before[:, :200])
    assert "int16" in str(arithmetic_of(compiled))


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 32), (np.float32, 5), (np.float16, 32)])
def test_grouped_heads_on_a_growing_cache(dtype, size, rng):
    def body(q, k, v, past_k, past_v):
        k, v, past = with_past(k, v, past_k, past_v)
        return (
            attend(q, k, v, scale=0.3, causal_offset=past_k.shape[-2], past=past, softcap=5.0),
            k,
            v,
        )

    alone, together = function(body, threads=1), function(body, threads=2)
    for group, count, length in (3, 2, 255), (7, 9, 700), (2, 5, 512):
        shapes = [
            (2, group, count, size),
            *[(2, 1, n, size) for n in (count, count, length, length)],
        ]
        q, *parts = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
        out, k, v = alone.call(q, *parts)
        assert np.array_equal(k, np.concatenate(parts[2::-2], 2))
        assert np.array_equal(v, np.concatenate(parts[::-2], 2))
        tolerance = 20 * np.finfo(dtype).eps
        np.testing.assert_allclose(out, attended(q, k, v, 0, length), rtol=0, atol=tolerance)
        assert np.array_equal(out, together.call(q, *parts)[0])


def test_a_query_that_is_nan_spoils_no_other(rng):
    """Heads that fill no whole vector lie side by side."""
    q, k, v = (rng.standard_normal((2, n, 5), np.float32) for n in (3, 20, 20))
    q[:, 1] = np.nan
    (got,) = attention_with().call(q, k, v)
    np.testing.assert_allclose(got, softmax_product(q, k, v), atol=1e-5)
