"""The `com.microsoft` operators that no optimised model in the other tests contains."""

import math

import numpy as np
import pytest
from support.single_node import agree, codes, normal, run

import lanewise as lw


def test_bias_add_and_split_gelu(rng):
    x, bias, skip = normal(rng, 2, 5, 40), normal(rng, 40), normal(rng, 2, 5, 40)
    np.testing.assert_array_equal(run("com.microsoft.BiasAdd", x, bias, skip)[0], x + bias + skip)
    value, gate = np.split(x.astype(float) + bias, 2, -1)
    exact = value * gate * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) / 2
    np.testing.assert_allclose(run("com.microsoft.BiasSplitGelu", x, bias)[0], exact, atol=1e-5)


def test_group_norm_with_swish(rng):
    x, gamma, beta = normal(rng, 2, 5, 7, 12), normal(rng, 12), normal(rng, 12)
    groups = x.astype(float).reshape(2, 35, 3, 4)
    centred = groups - groups.mean((1, 3), keepdims=True)
    y = (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(
        x.shape
    ) * gamma + beta
    (got,) = run("com.microsoft.GroupNorm", x, gamma, beta, groups=3, activation=1)
    np.testing.assert_allclose(got, y / (1 + np.exp(-y)), atol=1e-5)


def test_channels_last_pooling_and_convolution(rng):
    x, w = codes(rng, np.uint8, 2, 9, 8, 6), codes(rng, np.uint8, 10, 6, 3, 3)
    agree("com.microsoft.NhwcMaxPool", x, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1])
    scales, zero = np.float32([0.02, 0.01, 0.3]), np.uint8(120)
    inputs = x, scales[0], zero, w, scales[1], zero, scales[2], zero
    agree("com.microsoft.QLinearConv", *inputs, channels_last=1, fixed=range(1, 8), tolerance=1)


def test_dynamic_quantize_lstm_is_an_lstm_of_its_weights(rng):
    x, w, r = normal(rng, 6, 2, 5), codes(rng, np.int8, 1, 5, 28), codes(rng, np.int8, 1, 7, 28)
    scale, zero = np.float32([0.004]), np.int8([3])
    quantized = x, w, r, *[None] * 5, scale, zero, scale, zero
    (got,) = run("com.microsoft.DynamicQuantizeLSTM", *quantized, hidden_size=7)
    weights = ((m.swapaxes(1, 2).astype(np.float32) - 3) * scale for m in (w, r))
    np.testing.assert_allclose(got, run("LSTM", x, *weights, hidden_size=7)[0], atol=1e-6)


@pytest.mark.parametrize("alpha", ["much", [1.0, 2.0]])
def test_an_attribute_of_the_wrong_type_is_refused(alpha):
    with pytest.raises(lw.InvalidModelError, match=r"QuickGelu.*alpha"):
        run("com.microsoft.QuickGelu", np.ones(3, np.float32), alpha=alpha)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_reordered_blocks_take_their_own_zero_points(bits, rng):
    """Against exact integers, because onnxruntime leaves packed zero points out here."""
    weights, zeros = (codes(rng, np.uint8, 5, *shape) for shape in [(4, 2 * bits), (bits // 2,)])
    a, blocks = np.float32(rng.integers(-3, 4, (2, 64))), np.int32(rng.integers(0, 4, 64))

    def fields(x):
        return (x.reshape(5, -1, 1) >> np.arange(0, 8, bits) & (1 << bits) - 1).reshape(5, -1)

    inputs = a, weights, np.ones((5, 4), np.float32), zeros, blocks
    (got,) = run("com.microsoft.MatMulNBits", *inputs, K=64, N=5, bits=bits, block_size=16)
    np.testing.assert_array_equal(got, a @ (fields(weights) - fields(zeros)[:, blocks]).T)


@pytest.mark.parametrize("queries", [1, 3])
def test_a_cache_may_hold_anything_past_its_length(queries, rng):
    (q, k, v), caches = normal(rng, 3, 2, queries, 8), normal(rng, 2, 2, 1, 9, 8)
    lengths = np.int32([5, 2]) + queries

    def outputs(filler):
        caches[:, 0, :, 5:] = caches[:, 1, :, 2:] = filler
        inputs = q, k, v, *caches, lengths - 1, lengths.max()
        return run("com.microsoft.GroupQueryAttention", *inputs, num_heads=1, kv_num_heads=1)

    np.testing.assert_array_equal(outputs(np.nan), outputs(0))
