"""Each `com.microsoft` operator with random attributes and optional inputs, against onnxruntime.

A `random_` function gives an operator, its inputs, and the keywords of `agree`.
"""

import numpy as np
import pytest
from onnx import TensorProto
from support.helpers import peer
from support.single_node import agree, codes, normal, one_node, pick


def maybe(rng, value):
    return pick(rng, None, value)


def some(rng, **choices):
    """One of each attribute's choices, where None leaves the attribute out."""
    picked = {name: pick(rng, *values) for name, values in choices.items()}
    return {name: value for name, value in picked.items() if value is not None}


def step(rng, *shape):
    return np.float32(rng.uniform(0.02, 0.1, shape))


def quantized(rng, dtype, *shape):
    """Codes, their scale and their zero point."""
    return codes(rng, dtype, *shape), step(rng), codes(rng, dtype)


def weights(rng, *shape, dtype=np.int8):
    """Small enough that onnxruntime's sums of two products do not saturate without VNNI."""
    return (rng.integers(-30, 30, shape) + 128 * (dtype is np.uint8)).astype(dtype)


def key_mask(rng, batch, queries, keys, *, with_starts=True):
    """It may hide every key, and any positive number is a flag."""
    ends = rng.integers(0, keys + 1, batch)
    flags = rng.choice([0, 1, 1, 1, 2, -1], (batch, queries, keys))
    ranges = np.concatenate([ends, rng.integers(0, keys, batch)])
    mask = pick(rng, None, None, ends, ranges if with_starts else ends, flags[:, 0], flags)
    return None if mask is None else np.int32(mask)


def tolerance_under(mask):
    """Where every key is hidden, the scores are near -10000, and so are rounded to 1e-3."""
    return 1e-5 if mask is None else 2e-3


def score_bias(rng, batch, heads, queries, keys):
    return maybe(rng, normal(rng, pick(rng, 1, batch), pick(rng, 1, heads), queries, keys))


def attention_attributes(rng):
    return some(
        rng, unidirectional=[0, 1], scale=[None, 0.3], mask_filter_value=[None, -2.0, -100.0]
    )


def random_multi_head_attention(rng):
    batch, heads, queries, past = pick(rng, 1, 2), 2, pick(rng, 1, 3), pick(rng, 0, 0, 4)
    keys, size = pick(rng, queries, queries, 5), 8 if past else pick(rng, 8, 4)
    q, k, v = (normal(rng, batch, n, heads * s) for n, s in [(queries, 8), (keys, 8), (keys, size)])
    caches = [normal(rng, batch, heads, past, s) for s in (8, size)] if past else []
    outputs = pick(rng, 3, 4) if past else pick(rng, 1, 1, 3, 4)
    if not past and rng.random() < 0.25:
        (k, v), size, outputs = normal(rng, 2, batch, heads, keys, 8), 8, 1
    bias = maybe(rng, normal(rng, heads * (16 + size)))
    mask = key_mask(rng, batch, queries, past + keys, with_starts=False)
    inputs = q, k, v, bias, mask, score_bias(rng, batch, heads, queries, past + keys), *caches
    settings = {
        "num_heads": heads,
        "outputs": outputs,
        "gives": TensorProto.FLOAT,
        "tolerance": tolerance_under(mask),
    }
    return "MultiHeadAttention", inputs, settings | attention_attributes(rng)


def random_attention(rng):
    batch, heads, length, past = pick(rng, 1, 2), 2, pick(rng, 1, 3), pick(rng, 0, 4)
    widths = [16, 16, 16 if past else pick(rng, 16, 8)]
    x, w = normal(rng, batch, length, 6), normal(rng, 6, sum(widths)) / 2
    cache = normal(rng, 2, batch, heads, past, 8) if past else None
    mask = key_mask(rng, batch, length, past + length)
    bias = None if past else score_bias(rng, batch, heads, length, length)
    settings = {"num_heads": heads, "tolerance": tolerance_under(mask)} | attention_attributes(rng)
    settings |= {"outputs": 2} if widths[2] == 16 else {"qkv_hidden_sizes": widths}
    return "Attention", (x, w, normal(rng, sum(widths)), mask, cache, bias), settings


def random_quantized_attention(rng):
    batch, length, past, each = (
        pick(rng, 1, 2),
        pick(rng, 1, 3),
        pick(rng, 0, 4),
        pick(rng, (), (48,)),
    )
    dtype, (x, scale, zero) = (
        pick(rng, np.int8, np.uint8),
        quantized(rng, np.uint8, batch, length, 6),
    )
    inputs = (
        *(x, weights(rng, 6, 48, dtype=dtype), normal(rng, 48), scale / 20, step(rng, *each) / 4),
        *(mask := key_mask(rng, batch, length, past + length), maybe(rng, zero)),
        weights(rng, *each, dtype=dtype),
        normal(rng, 2, batch, 2, past, 8) if past else None,
    )
    settings = {"num_heads": 2, "outputs": 2, "tolerance": tolerance_under(mask)}
    return "QAttention", inputs, settings | attention_attributes(rng)


def random_group_query_attention(rng):
    new, past = pick(rng, (1, 0), (4, 0), (4, 0), (1, 5), (1, 5), (3, 4))
    batch, total, size = 1 if past and new > 1 else pick(rng, 1, 2), past + new, pick(rng, 16, 32)
    lengths = np.int32([total, rng.integers(1, total + 1)][:batch])
    q, k, v = (normal(rng, batch, new, size * heads) for heads in (4, 2, 2))
    if rng.random() < 0.3:
        q, k, v = np.concatenate([q, k, v], 2), None, None
    room = pick(rng, past, total + 2)
    caches = normal(rng, 2, batch, 2, room, size) if room else [None, None]
    settings = some(
        rng,
        scale=[None, 0.3],
        softcap=[None, 1.5],
        local_window_size=[None, None, 1, 2, 0],
        smooth_softmax=[None, None, 0, 1],
        qk_output=[0, 0, 1, 2],
        do_rotary=[0, 1],
        rotary_interleaved=[0, 1],
    )
    if "local_window_size" not in settings:
        settings |= some(rng, causal=[None, None, 0])
    elif new > lengths.min():
        settings["qk_output"] = 2  # or else onnxruntime has another way with the padding's window
    angles = normal(rng, 2, 20, pick(rng, 8, size // 2)) if settings["do_rotary"] else [None, None]
    inputs = (
        *(q, k, v, *caches, lengths - 1, np.int32(total), *angles),
        maybe(rng, rng.integers(0, 12, (batch, new))),
        score_bias(rng, batch, 4, new, total),
        pick(rng, None, None, normal(rng, 4)),
    )
    settings |= {"num_heads": 4, "kv_num_heads": 2, "outputs": 3 + bool(settings["qk_output"])}
    return "GroupQueryAttention", inputs, settings | {"tolerance": 1e-4}


def random_shared_buffer(rng):
    """MultiHeadAttention on a cache of fixed capacity, perhaps with beams."""
    queries, past, room = pick(rng, 1, 1, 3), pick(rng, 0, 1, 4), 8
    inputs = (
        *normal(rng, 3, 4, queries, 16),
        maybe(rng, normal(rng, 48)),
        None,
        score_bias(rng, 4, 2, queries, past + queries),
        *normal(rng, 2, 4, 2, room, 8),
        np.int32([past]),
        maybe(rng, np.int32(rng.integers(0, 2, (2, 2, room)))),
    )
    settings = {"num_heads": 2, "outputs": 3, "gives": TensorProto.FLOAT, "tolerance": 1e-4}
    return "MultiHeadAttention", inputs, settings | some(rng, unidirectional=[0, 1])


def random_quantized_cache(rng):
    (new, past), bits = pick(rng, (4, 0), (1, 5), (3, 4)), pick(rng, 4, 8)
    kind, total = pick(rng, "PER_TENSOR", "PER_CHANNEL"), past + new
    shape = 2, 1, 2, pick(rng, past, total + 2), 2 * bits
    inputs = (
        *(normal(rng, 1, new, 16 * heads) for heads in (4, 2, 2)),
        *codes(rng, np.int8 if bits == 8 else np.uint8, *shape),
        *(np.int32([total - 1]), np.int32(total), *[None] * 5),
        *step(rng, 2, *((1,) if kind == "PER_TENSOR" else (1, 2, 1, 16))) * (1 if bits == 8 else 4),
    )
    settings = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    settings |= {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "tolerance": 1e-4}
    return "GroupQueryAttention", inputs, settings


def random_rotary_embedding(rng):
    batch, length, rotated = pick(rng, 1, 2), pick(rng, 1, 3), pick(rng, None, 4, 8)
    x = pick(rng, normal(rng, batch, length, 24), normal(rng, batch, 3, length, 8))
    positions = pick(rng, np.array([2]), np.array(3), rng.integers(0, 9, (batch, length)))
    angles = normal(rng, 2, 9, pick(rng, 4, (rotated or 8) // 2))
    settings = some(
        rng,
        interleaved=[0, 1],
        num_heads=[3, 3 if rotated else None],
        rotary_embedding_dim=[rotated],
        scale=[None, 0.5],
        is_packed_batching=[None, 1],
    )
    return "RotaryEmbedding", (x, positions, *angles), settings


def random_gelu(rng):
    x, bias = 3 * normal(rng, 2, 3, 11), normal(rng, 11)
    return pick(
        rng,
        ("Gelu", [x], {}),
        ("BiasGelu", [x, bias], {}),
        ("FastGelu", [x, maybe(rng, bias)], {}),
        ("QuickGelu", [x], some(rng, alpha=[None, 1.0, -0.5])),
    )


def random_fused_matmul(rng):
    name, rank = pick(rng, "FusedMatMul", "FusedMatMul", "TransposeMatMul"), pick(rng, 2, 3, 4)
    settings = some(rng, alpha=[None, 0.5, 0.0], transA=[0, 1], transB=[0, 1])
    operands = []
    for side, matrix in ("A", (4, 5)), ("B", (5, 6)):
        x = normal(rng, *(2, 3)[: rank - 2], *matrix)
        x = x.swapaxes(-1, -2) if settings[f"trans{side}"] else x
        if name == "FusedMatMul" and rank > 2 and rng.random() < 0.4:
            x, settings[f"transBatch{side}"] = np.moveaxis(x, -2, 0), 1
        elif rng.random() < 0.2 and not settings["transA"]:  # onnxruntime misreads that case
            x = normal(rng, 5)
        operands.append(x.copy())
    return name, operands, settings


def random_fused_gemm(rng):
    settings = some(rng, alpha=[None, 0.5], beta=[None, 0.0, 2.0], transA=[0, 1], transB=[0, 1])
    name, parameters = pick(
        rng,
        *((name, "") for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *((name, "alpha") for name in ("Elu", "LeakyRelu", "ThresholdedRelu", "Celu")),
        *((name, "alpha beta") for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
        ("Selu", "alpha gamma"),
    )
    settings |= {f"activation_{key}": rng.uniform(0.2, 2) for key in parameters.split()}
    c = pick(rng, None, normal(rng, 5), normal(rng, 5, 1), normal(rng, 5, 5))
    return "FusedGemm", (*normal(rng, 2, 5, 5), c), settings | {"activation": name}


def window(rng, rank, **more):
    padding = pick(
        rng,
        {"pads": rng.integers(0, 2, 2 * rank).tolist()},
        {"pads": rng.integers(0, 2, 2 * rank).tolist()},
        some(rng, auto_pad=[None, "VALID", "SAME_UPPER", "SAME_LOWER"]),
    )
    kernel, strides = rng.integers(2, 4, rank).tolist(), rng.integers(1, 3, rank).tolist()
    return {"kernel_shape": kernel, "strides": strides} | padding | some(rng, **more)


def random_fused_conv(rng):
    settings = window(rng, 2, group=[1, 2])
    name, parameters = pick(
        rng,
        *((name, None) for name in ("Relu", "Sigmoid", "Tanh", "HardSwish")),
        *[("LeakyRelu", [0.2]), ("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.3, 0.4])],
    )
    x, w = (
        normal(rng, 2, 4, 5, 6),
        normal(rng, 6, 4 // settings["group"], *settings["kernel_shape"]),
    )
    content, feeds = one_node("Conv", [x, w], **settings)
    addend = normal(rng, *peer(content).run(None, feeds)[0].shape)
    settings |= some(rng, activation=[name], activation_params=[parameters])
    return "FusedConv", (x, w, maybe(rng, normal(rng, 6)), maybe(rng, addend)), settings


def random_skip_normalization(rng):
    x, (gamma, beta, bias) = normal(rng, *pick(rng, (2, 3), (2, 3), (3,)), 10), normal(rng, 3, 10)
    skip = normal(rng, *pick(rng, x.shape, x.shape[-2:], (1, 3, 10)[-x.ndim :]))
    settings = some(rng, epsilon=[None, 0.1], outputs=[1, 4])
    if rng.random() < 0.5:
        return "SkipSimplifiedLayerNormalization", (x, skip, gamma, maybe(rng, bias)), settings
    return "SkipLayerNormalization", (x, skip, gamma, maybe(rng, beta), maybe(rng, bias)), settings


def random_embed_normalization(rng):
    tokens, segments, positions, mask = np.int32(rng.integers(0, 3, (4, 2, 5)))
    tables, has_segments = normal(rng, 3, 7, 10), pick(rng, False, True)
    inputs = (
        *(tokens, segments if has_segments else None, *tables[:2]),
        *(tables[2] if has_segments else None, *normal(rng, 2, 10), maybe(rng, mask)),
        pick(rng, None, positions, positions[:1]),
    )
    settings = some(rng, epsilon=[None, 0.1], mask_index_type=[None, 0, 1], outputs=[2, 3])
    return "EmbedLayerNormalization", inputs, settings | {"fixed": range(2, 7)}


def random_quantized_elementwise(rng):
    dtype = pick(rng, np.int8, np.uint8)
    a, b = quantized(rng, dtype, 3, 4, 9), quantized(rng, dtype, *pick(rng, (9,), (4, 1), ()))
    _, scale, zero = quantized(rng, dtype)
    a_or_bare = (*a[:2], maybe(rng, a[2]))
    out, fractions = (
        (scale * 2, maybe(rng, zero)),
        (np.float32(1 / 256), dtype(np.iinfo(dtype).min)),
    )
    softmax = some(rng, axis=[None, 0, 1, -1], opset=[11, 13])
    name, inputs, settings = pick(
        rng,
        (pick(rng, "QLinearAdd", "QLinearMul"), (*a_or_bare, *b, *out), {}),
        ("QLinearLeakyRelu", (*a_or_bare, *out), some(rng, alpha=[None, 0.3])),
        ("QLinearSigmoid", (*a_or_bare, scale / 10, out[1]), {}),
        ("QLinearSoftmax", (*a, *pick(rng, fractions, (scale / 10, zero))), softmax),
        ("QLinearWhere", (rng.random((4, 9)) < 0.5, *a, *b, scale, zero), {}),
        ("QLinearConcat", (scale, zero, *a, a[0], scale, zero), some(rng, axis=[0, 1, -1])),
    )
    return name, inputs, {"attributes": settings, "tolerance": 1}


def random_quantized_pooling(rng):
    dtype, rank = pick(rng, np.int8, np.uint8), pick(rng, 1, 2, 2, 3)
    x, scale, zero = quantized(rng, dtype, 2, *rng.integers(2, 8, rank + 1))
    inputs, last = (x, scale, zero, scale * np.float32(1.1), zero), some(rng, channels_last=[0, 1])
    averaging = window(rng, rank, ceil_mode=[0, 1], count_include_pad=[0, 1])
    largest = window(rng, rank, ceil_mode=[0, 1])
    name, inputs, settings = pick(
        rng,
        ("QLinearAveragePool", inputs, averaging | last),
        ("QLinearAveragePool", inputs, averaging | last),
        ("QLinearGlobalAveragePool", inputs, last),
        ("NhwcMaxPool", [x], largest),
    )
    return name, inputs, settings | {"tolerance": 1}


def random_quantized_conv(rng):
    settings, dtype = (
        window(rng, 2, group=[1, 2], channels_last=[0, 1]),
        pick(rng, np.int8, np.uint8),
    )
    w = weights(rng, 6, 4 // settings["group"], *settings["kernel_shape"])
    inputs = (
        *quantized(rng, dtype, 2, 4, 5, 4),
        *(w, step(rng, *pick(rng, (), (6,))), np.int8(0), step(rng) * 20, codes(rng, dtype)),
        maybe(rng, np.int32(rng.integers(-999, 999, 6))),
    )
    return "QLinearConv", inputs, settings | {"tolerance": 1}


def random_integer_product(rng):
    dtype, each = pick(rng, np.int8, np.uint8), pick(rng, (), (1,), (6,))
    a, a_scale, a_zero = quantized(rng, np.uint8, *pick(rng, (3,), (2, 3)), 8)
    b, b_scale = weights(rng, 8, 6, dtype=dtype), step(rng, *each)
    b_zero, bias = weights(rng, *each, dtype=dtype), maybe(rng, normal(rng, 6))
    if rng.random() < 0.5:
        inputs = normal(rng, *a.shape), b, b_scale, maybe(rng, b_zero), bias
        return "DynamicQuantizeMatMul", inputs, {"tolerance": 1e-4}
    inputs = a, b, a_scale, b_scale, maybe(rng, a_zero), maybe(rng, b_zero), bias
    return "MatMulIntegerToFloat", inputs, {"tolerance": 1e-4}


def random_quantized_gemm(rng):
    dtype, each = pick(rng, np.int8, np.uint8), pick(rng, (), (6,))
    bias = np.int32(rng.integers(-999, 999, pick(rng, (6,), (6, 1), (6, 6), ())))
    out = pick(rng, (), (step(rng) * 10, codes(rng, dtype)))
    b = weights(rng, 6, 6), step(rng, *each), weights(rng, *each)
    settings = some(rng, alpha=[None, 0.5], transA=[0, 1], transB=[0, 1])
    inputs = *quantized(rng, dtype, 6, 6), *b, maybe(rng, bias), *out
    return "QGemm", inputs, settings | {"tolerance": 1 if out else 1e-4}


def random_quantization(rng):
    dtype, each = pick(rng, np.int8, np.uint8, np.int16, np.uint16), pick(rng, (), (3,))
    settings = some(rng, axis=[None, 0, 1, -1])
    parameters = step(rng, *each), codes(rng, dtype, *each)
    if rng.random() < 0.5:
        return "QuantizeLinear", (normal(rng, 3, 3, 3), *parameters), settings
    return "DequantizeLinear", (codes(rng, dtype, 3, 3, 3), *parameters), settings


def random_matmul_n_bits(rng):
    bits, size, depth, columns = pick(rng, 2, 4, 4, 8), pick(rng, 16, 32), pick(rng, 64, 40), 5
    blocks = -(-depth // size)
    packed_zeros = codes(rng, np.uint8, columns, -(-blocks * bits // 8))
    zeros = pick(rng, None, packed_zeros, packed_zeros.ravel(), normal(rng, columns, blocks))
    # With other widths or packed zero points, onnxruntime misreads the weights of a g_idx.
    can_reorder = bits == 4 and (zeros is None or zeros.dtype == np.float32)
    inputs = (
        normal(rng, *pick(rng, (1,), (2, 3)), depth),
        codes(rng, np.uint8, columns, blocks, size * bits // 8),
        step(rng, *pick(rng, (columns * blocks,), (columns, blocks))),
        zeros,
        maybe(rng, np.int32(rng.integers(0, blocks, depth))) if can_reorder else None,
        maybe(rng, normal(rng, columns)),
    )
    settings = {"K": depth, "N": columns, "bits": bits, "block_size": size, "tolerance": 1e-4}
    return "MatMulNBits", inputs, settings | {"fixed": pick(rng, [5], range(1, 6))}


def random_matmul_bnb4(rng):
    depth, columns, size = pick(rng, 64, 48, 21), pick(rng, 5, 70), pick(rng, 16, 32, 64)
    inputs = (
        normal(rng, *pick(rng, (1,), (2, 3)), depth),
        codes(rng, np.uint8, -(-depth * columns // 2)),
        step(rng, -(-depth * columns // size)) * 10,
    )
    settings = {"K": depth, "N": columns, "block_size": size}
    return "MatMulBnb4", inputs, settings | {"quant_type": pick(rng, 0, 1), "fixed": [1, 2]}


def random_gather_block_quantized(rng):
    bits, size, blocks = pick(rng, 2, 4, 8), pick(rng, 16, 32), pick(rng, 1, 2, 3)
    data = codes(rng, np.uint8, 5, blocks * size * bits // 8)
    zeros = maybe(rng, codes(rng, np.uint8, 5, -(-blocks * bits // 8)))
    indices = rng.integers(-5, 5, pick(rng, (3,), (2, 2)), pick(rng, np.int32, np.int64))
    inputs = data, indices, step(rng, 5, blocks), zeros
    return "GatherBlockQuantized", inputs, {"bits": bits, "block_size": size, "fixed": [0, 2, 3]}


def random_grid_sample(rng):
    settings = some(
        rng,
        mode=[None, "bilinear", "nearest", "bicubic"],
        padding_mode=[None, "zeros", "border", "reflection"],
        align_corners=[None, 0, 1],
    )
    return "GridSample", (normal(rng, 2, 3, 4, 5), normal(rng, 2, 3, 3, 2)), settings


KINDS = [function for name, function in list(globals().items()) if name.startswith("random_")]


def check(kind, seed):
    """Whether onnxruntime takes the node. If it does, the answers must agree."""
    name, inputs, settings = kind(np.random.default_rng([seed, *kind.__name__.encode()]))
    operator, inputs = f"com.microsoft.{name}", [*inputs]
    content, feeds = one_node(operator, inputs, **{**settings, "tolerance": None})
    try:
        peer(content).run(None, feeds)
    except Exception:  # its errors have no common base
        return False
    agree(operator, *inputs, **settings)
    return True


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_random_nodes_agree_with_onnxruntime(kind, seeds):
    assert sum(check(kind, seed) for seed in seeds) >= len(seeds) / 2
