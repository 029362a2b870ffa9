"""The attention operators of optimised transformers."""

from collections.abc import Sequence
from typing import Any

from lanewise.dtypes import BOOL, INT64
from lanewise.errors import UnsupportedError
from lanewise.graph import known
from lanewise.graph.compute import cast, concatenate, elementwise, iota, reshape
from lanewise.graph.dims import Size, larger, product
from lanewise.graph.tensor import Tensor
from lanewise.jit import Span, Value, any_lane, maximum, minimum, require, where
from lanewise.kernels.views import SpanAware
from lanewise.ops.checks import expect, floating, integral
from lanewise.ops.lengths import lengthened
from lanewise.ops.microsoft.fused import plus
from lanewise.ops.microsoft.quantized import matmul_integer_to_float
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.layers.attention import (
    Heads,
    additive,
    band,
    join_heads,
    probabilities,
    split_heads,
    with_past,
)
from lanewise.ops.onnx.layers.rotary import rotary_embedding
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.onnx.movement.scatter import tensor_scatter
from lanewise.ops.onnx.movement.shapes import pieces
from lanewise.ops.onnx.reductions.layer_normalization import normalise
from lanewise.ops.products import matmul
from lanewise.ops.registry import operator


def _refuse(**features: object) -> None:
    if used := [name for name, is_used in features.items() if is_used]:
        raise UnsupportedError(f"{' and '.join(used)} cannot be used")


def _masks(heads: Heads, mask: Tensor | None, bias: Tensor | None, filler: float) -> list[Tensor]:
    """A key mask is flags, or each sequence's length, or the ends and then the starts."""
    batch, _, _, keys = heads.shape
    masks = [bias] if bias else []
    floating(bias or known.constant(0, heads.dtype))
    if mask is None:
        return masks
    integral(mask)
    expect(1 <= mask.rank <= 3, f"the mask {mask} must have rank 1, 2 or 3")
    if mask.rank == 1:
        expect(
            mask.size in (batch, 2 * batch, 3 * batch + 2),
            f"{mask} is no mask for a batch of {batch}",
        )
        ends = cast(mask.slice(0, 0, batch), INT64).unsqueeze(1)
        starts = (
            cast(mask.slice(0, batch, batch), INT64).unsqueeze(1) if mask.size == 2 * batch else 0
        )
        mask = elementwise(lambda j, a, b: (j >= a) & (j < b), iota(keys), starts, ends, dtype=BOOL)
    else:
        mask = elementwise(lambda flag: flag > 0, mask, dtype=BOOL)
    mask = mask.unsqueeze(1) if mask.rank == 2 else mask
    return [*masks, additive(mask.unsqueeze(1), heads.dtype, filler)]


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    parts: list[Tensor] = []
    for x in filter(None, (query, key, value)):
        if x.rank == 5:  # several of the three, as [batch, length, heads, which, size]
            parts += [x.select(3, which).permute([0, 2, 1, 3]) for which in range(x.shape[3])]
        else:
            parts.append(x if x.rank == 4 else split_heads(x, num_heads))
    expect(len(parts) == 3, "it needs queries, keys and values")
    if bias is not None:
        widths = [num_heads * part.shape[3] for part in parts]
        expect(bias.shape == (sum(widths),), f"the bias {bias} must have {sum(widths)} values")
        # Keys and values that are already split into heads are cached ones, with their bias.
        for n, piece in enumerate(pieces(bias, 0, widths)[: 1 if key and key.rank == 4 else 3]):
            parts[n] = plus(parts[n], split_heads(piece.unsqueeze(0).unsqueeze(0), num_heads))
    k, v = with_past(past_key, parts[1]), with_past(past_value, parts[2])
    heads = Heads(parts[0], k, v, scale or None)
    masks = _masks(heads, key_mask, attention_bias, mask_filter_value)
    (*_, queries, keys), offset = heads.shape, k.shape[2] - parts[1].shape[2]
    causal = [band(queries, keys, offset, -1, 0)] if unidirectional else []
    if causal and keys > offset + queries:  # onnxruntime hides no key from the last query
        is_last = elementwise(lambda i, n: i == n - 1, iota(queries), queries, dtype=BOOL)
        causal = [elementwise(Value.__or__, causal[0], is_last.unsqueeze(1))]
        out = heads.attend([*masks, *causal])
    else:
        out = heads.attend(masks, offset if causal else None)
    results = [join_heads(out), k, v]
    if outputs > 3:
        scores = heads.scores(masks)[-1]
        if causal:
            lowest = query.dtype.lowest
            scores = elementwise(lambda s, seen: where(seen, s, lowest), scores, causal[0])
        results.append(cast(scores, query.dtype))
    return tuple(results)


def _self_attention(
    projected: Tensor,
    widths: Sequence[Size],
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    expect(projected.rank == 3, f"the input must have rank 3, but it projects to {projected}")
    widths = widths or [projected.shape[2] // 3] * 3
    expect(
        len(widths) == 3 and min(widths) > 0 and sum(widths) == projected.shape[2],
        f"{projected} does not split into queries, keys and values of {list(widths)}",
    )
    expect(not past or (past.rank == 5 and past.shape[0] == 2), f"{past} is no past state")
    cached = [past.select(0, 0), past.select(0, 1)] if past else []
    q, k, v = pieces(projected, 2, widths)
    out, k, v = multi_head_attention(q, k, v, None, mask, bias, *cached, **attributes)
    if k.shape != v.shape:
        return (out,)
    return out, concatenate([k.unsqueeze(0), v.unsqueeze(0)], 0)


@operator("com.microsoft.Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    return _self_attention(
        plus(matmul(x, weights), bias),
        qkv_hidden_sizes,
        mask,
        past,
        attention_bias,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


@operator("com.microsoft.QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = matmul_integer_to_float(
        x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    return _self_attention(
        projected,
        (),
        mask,
        past,
        None,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


@operator("com.microsoft.RotaryEmbedding")
def rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    expect(
        x.rank in (3, 4) and cos.rank == sin.rank == 2 and cos.shape[1] != 0,
        f"{cos} cannot rotate {x}",
    )
    if positions.rank < 2:  # the first token's position
        expect(positions.size == 1, f"position_ids {positions} must be one number or a matrix")
        positions = add(cast(positions, INT64), iota(x.shape[-2]))
    rotated = rotary_embedding_dim or 2 * int(cos.shape[1])

    def rows(cache: Tensor) -> Tensor:
        """onnxruntime reads a wider cache as if its rows were only as long as it needs."""
        shape = cache.shape[0], rotated // 2
        if not 0 < shape[1] < cache.shape[1]:
            return cache
        return reshape(reshape(cache, [cache.size]).slice(0, 0, product(shape)), shape)

    return rotary_embedding(
        x,
        rows(cos),
        rows(sin),
        positions,
        interleaved=interleaved,
        num_heads=num_heads or int(x.shape[-1]) // rotated,
        rotary_embedding_dim=rotated,
    )


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Tensor, ...]:
    _refuse(
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        query_seqlens=query_lengths,
        sliding_window_cache=sliding_window_cache,
    )
    expect(min(num_heads, kv_num_heads) > 0, "it needs at least one head")
    if key and value:
        q, k, v = (
            split_heads(query, num_heads),
            *(split_heads(x, kv_num_heads) for x in (key, value)),
        )
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = pieces(split_heads(query, sum(counts)), 1, counts)
    batch, _, queries, _ = q.shape
    total = known.scalar(total_length, "total_sequence_length")
    integral(last_positions), integral(total_length)
    expect(total >= queries, f"total_sequence_length is {total}, but {queries} tokens are new")
    is_first_prompt = total == queries

    @SpanAware
    def cached(last: Value, new: Value, most: Value, span: Span) -> Value:
        length = last.astype(INT64) + 1
        wrong = span.mask & ((length < 0) | (length > most))
        require(~any_lane(wrong), "seqlens_k must be below total_sequence_length, {}", most[0])
        return maximum(length - new, 0)  # a first prompt may be padded

    offsets = elementwise(cached, reshape(last_positions, [batch]), queries, total, dtype=INT64)
    if q_norm_weight and k_norm_weight:
        (q,), (k,) = (
            normalise(x, [3], weight, epsilon=epsilon or qk_norm_epsilon, centre=False)
            for x, weight, epsilon in [
                (q, q_norm_weight, q_norm_epsilon),
                (k, k_norm_weight, k_norm_epsilon),
            ]
        )
    if do_rotary:
        expect(cos and sin, "do_rotary needs cos_cache and sin_cache")
        assert cos and sin
        if positions is None:
            positions = add(offsets.unsqueeze(1), iota(queries))
        elif is_first_prompt:  # it counts on from the very first position
            expect(not positions.is_empty, f"position_ids {positions} is empty")
            positions = positions.permute([])
        q, k = (rotary(x, positions, cos, sin, interleaved=rotary_interleaved) for x in (q, k))
    present = [
        _extended(past, new, offsets, total) for past, new in [(past_key, k), (past_value, v)]
    ]
    k, v = (x.slice(2, 0, total) for x in present)
    heads = Heads(q, k, v, scale or None, softcap)
    last = along(reshape(cast(last_positions, INT64), [batch]), 0, 4)

    def sees(key: Value, query: Value, offset: Value, last: Value) -> Value:
        newest = minimum(query + offset, last) if causal else last  # padding sees what `last` does
        is_recent = (key > newest - local_window_size) | (local_window_size < 0)
        return (key <= newest) & is_recent

    places = iota(total), iota(queries).unsqueeze(1), along(offsets, 0, 4), last
    visible = elementwise(sees, *places, dtype=BOOL)
    biases = [attention_bias] if attention_bias else []
    scores = heads.scores([visible, *biases])[-1]
    if head_sink or smooth_softmax == 1:
        # One more score for each query, which takes its share and has no value.
        sink = (
            along(cast(head_sink, heads.dtype), 1, 4)
            if head_sink
            else known.constant(0, heads.dtype)
        )
        extended = concatenate([scores, sink.broadcast_to((*heads.shape[:3], 1))], 3)
        weights = probabilities(extended).slice(3, 0, total)
        out = heads.mix(weights)
    else:
        weights = probabilities(scores)
        if causal and local_window_size < 0:  # the kernel skips the keys that lie ahead
            padding = [band(1, total, last, -1, 0)] if is_first_prompt else []
            out = heads.attend([*padding, *biases], offsets)
        else:
            out = heads.attend([visible, *biases])
    shown = elementwise(lambda s, seen: where(seen, s, 0), scores, visible)
    return join_heads(out), *present, cast(shown if qk_output == 1 else weights, query.dtype)


def _extended(past: Tensor | None, new: Tensor, offsets: Tensor, total: Size) -> Tensor:
    """The cache, grown to `total` unless it has room, with `new` from each sequence's offset.

    Zeros follow, whatever the cache held there.
    """
    past = past or new.slice(2, 0, 0)
    expect(past.rank == 4, f"the cache {past} must have rank 4")
    expect(past.shape[0] == new.shape[0], f"the cache {past} must have the batch of {new}")
    positions, lengths = iota(past.shape[2]).unsqueeze(1), along(offsets, 0, 4)
    past = elementwise(lambda v, at, end: where(at < end, v, 0), past, positions, lengths)
    return tensor_scatter(lengthened(past, 2, larger(total, past.shape[2])), new, offsets)
