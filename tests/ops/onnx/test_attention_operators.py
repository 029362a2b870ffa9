"""The attention operators, against onnxruntime and NumPy in float64."""

import numpy as np
import pytest
from support.helpers import function
from support.single_node import agree, normal, pick, run

import lanewise as lw
from lanewise.ops.microsoft.grouped_attention import group_query_attention

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]


@pytest.mark.parametrize("seed", SEEDS)
def test_attention(seed):
    rng = np.random.default_rng(seed)
    length, past = pick(rng, 1, 5, 40), pick(rng, 3, 33)
    q, k, v = (normal(rng, 2, length, width) for width in (6 * 8, 2 * 8, 2 * 12))
    mask = pick(rng, None, normal(rng, 2, 1, length, past + length))
    caches = normal(rng, 2, 2, past, 8), normal(rng, 2, 2, past, 12)
    options = {"q_num_heads": 6, "kv_num_heads": 2, "is_causal": pick(rng, 0, 1)}
    agree("Attention", q, k, v, mask, *caches, outputs=3, opset=23, **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_optimised_attention(seed):
    rng = np.random.default_rng(seed)
    flags, bias = np.int32([[1] * 7, [1] * 4 + [0] * 3]), normal(rng, 1, 3, 7, 7)
    mask, causal = pick(rng, flags, np.int32([7, 4]), None), seed % 2
    q, k, v = normal(rng, 3, 2, 7, 24)
    inputs = q, k, v, normal(rng, 72), mask, pick(rng, bias, None)
    agree("com.microsoft.MultiHeadAttention", *inputs, num_heads=3, unidirectional=causal)
    caches = normal(rng, 2, 2, 3, 4, 8)
    inputs = q, k, v, None, None, None, *caches
    agree(
        "com.microsoft.MultiHeadAttention", *inputs, num_heads=3, unidirectional=causal, outputs=3
    )
    projection = normal(rng, 24, 72) / 4, normal(rng, 72)
    agree("com.microsoft.Attention", q, *projection, mask, None, bias, num_heads=3, tolerance=1e-4)
    inputs = q, *projection, None, caches
    agree(
        "com.microsoft.Attention", *inputs, num_heads=3, unidirectional=1, outputs=2, tolerance=1e-4
    )
    x, w = rng.integers(0, 255, q.shape, np.uint8), rng.integers(-64, 64, (24, 72), np.int8)
    inputs = x, w, projection[1], np.float32(0.01), np.float32(0.01), mask, np.uint8(128)
    agree("com.microsoft.QAttention", *inputs, num_heads=3, tolerance=1e-4)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved, rng):
    x, (cos, sin), positions = (
        normal(rng, 2, 5, 48),
        normal(rng, 2, 20, 4),
        rng.integers(0, 20, (2, 5)),
    )
    options = {"num_heads": 3, "rotary_embedding_dim": 8, "interleaved": interleaved}
    agree("RotaryEmbedding", x, cos, sin, positions, opset=23, **options)
    agree("com.microsoft.RotaryEmbedding", x, np.array([7]), cos, sin, interleaved=interleaved)
    with pytest.raises(lw.InvalidInputError, match="out of range"):
        run("com.microsoft.RotaryEmbedding", x, np.array([17]), cos, sin)


@pytest.mark.parametrize(
    "options",
    [
        {"do_rotary": 1},
        pytest.param({"local_window_size": 3, "softcap": 2.0}, marks=pytest.mark.slow),
        pytest.param({"smooth_softmax": 1, "scale": 0.1}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("new", "room", "lengths"), [(6, 0, [6, 6]), (1, 8, [9, 9]), (1, 12, [9, 4]), (3, 5, [8])]
)
def test_group_query_attention(new, room, lengths, options, rng):
    batch, lengths = len(lengths), np.int32(lengths)
    q, k, v = (normal(rng, batch, new, 16 * heads) for heads in (4, 2, 2))
    filled = np.arange(room) < lengths[:, None] - new
    caches = normal(rng, 2, batch, 2, room, 16) * filled[:, None, :, None]
    inputs = q, k, v, *caches, lengths - 1, lengths.max(), *normal(rng, 2, 16, 8)
    agree(
        "com.microsoft.GroupQueryAttention",
        *inputs,
        num_heads=4,
        kv_num_heads=2,
        outputs=3,
        **options,
    )


def test_decoding_needs_one_plan(rng):
    def step(x, keys, values, last, total):
        inputs = x, x, x, keys, values, last, total
        return group_query_attention(*inputs, num_heads=2, kv_num_heads=2)[:3]

    compiled, x = function(step), normal(rng, 1, 70, 16)
    (whole,) = run("Attention", x, x, x, q_num_heads=2, kv_num_heads=2, is_causal=1, opset=23)
    caches = [x[:, :2].reshape(1, 2, 2, 8).swapaxes(1, 2).copy()] * 2
    for n in range(2, 70):
        out, *caches = compiled.call(x[:, n : n + 1], *caches, np.int32([n]), np.int32([n + 1]))
        np.testing.assert_allclose(out[:, 0], whole[:, n], atol=1e-5)
    assert len(compiled.programs) == 1


def test_cached_lengths_are_checked(rng):
    q, cache = normal(rng, 1, 1, 8), normal(rng, 1, 1, 2, 8)
    inputs = q, q, q, cache, cache, np.int32([3]), np.int32(3)
    with pytest.raises(lw.InvalidInputError, match="seqlens_k must be below"):
        run("com.microsoft.GroupQueryAttention", *inputs, num_heads=1, kv_num_heads=1)


def test_linear_attention(rng):
    (q, k), v, state = normal(rng, 2, 5, 2, 6) / 2, normal(rng, 5, 2, 83), normal(rng, 2, 6, 83)
    decay, beta = -abs(normal(rng, 5, 2, 6)), rng.random((5, 2), np.float32)
    q_, k_, v_, decay_, beta_ = (x.reshape(1, 5, -1) for x in (q, k, v, decay, beta))
    options = {"q_num_heads": 2, "kv_num_heads": 2, "scale": 1.0, "opset": 29, "outputs": 2}
    out, last = run("LinearAttention", q_, k_, v_, state[None], decay_, beta_, **options)
    state = state.astype(float)
    for t in range(5):
        state *= np.exp(decay[t])[..., None]
        update = beta[t, :, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
        state += k[t][..., None] * update[:, None]
        np.testing.assert_allclose(
            out[0, t], np.einsum("hk,hkv->hv", q[t], state).ravel(), atol=1e-5
        )
    np.testing.assert_allclose(last[0], state, atol=1e-5)


def test_linear_attention_keeps_the_small_terms_of_long_keys():
    k = np.full((1, 1, 2100), 0.99 * 2.0**-24, np.float32)
    k[..., 0] = 1
    options = {"q_num_heads": 1, "kv_num_heads": 1, "scale": 1.0, "update_rule": "linear"}
    out, _ = run("LinearAttention", np.ones_like(k), k, k[..., :1], opset=29, outputs=2, **options)
    np.testing.assert_allclose(out.item(), k.sum(dtype=float), 1e-4)
