"""The attention operators of optimised transformers."""

from collections.abc import Sequence
from typing import Any

from lanewise.dtypes import BOOL, INT64
from lanewise.errors import UnsupportedError
from lanewise.graph import known
from lanewise.graph.compute import cast, concatenate, elementwise, iota, reshape
from lanewise.graph.dims import Size, product
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, where
from lanewise.ops.caches import written_at
from lanewise.ops.checks import expect, floating, integral
from lanewise.ops.microsoft.fused import plus
from lanewise.ops.microsoft.quantized import matmul_integer_to_float
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.layers.attention import (
    Heads,
    additive,
    band,
    join_heads,
    split_heads,
)
from lanewise.ops.onnx.layers.rotary import rotary_embedding
from lanewise.ops.onnx.movement.gathers import gather_elements
from lanewise.ops.onnx.movement.shapes import pieces
from lanewise.ops.products import matmul
from lanewise.ops.registry import operator
from lanewise.ops.scaled_attention import with_past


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


def _past_length(given: Tensor, cache: Tensor, new: Tensor) -> Size:
    """How much of a cache of fixed capacity is in use."""
    integral(given)
    expect(cache.rank == new.rank, f"the cache {cache} does not fit the new rows {new}")
    length: Size = known.scalar(given, "past_sequence_length")
    room = cache.shape[-2] - new.shape[-2]
    expect(0 <= length <= room, f"past_sequence_length is {length}, but must be from 0 to {room}")
    return length


def _along_beams(x: Tensor, parents: Tensor, length: Size) -> Tensor:
    """Each of the first `length` positions comes from the beam that `parents` names."""
    integral(parents)
    expect(
        parents.rank == 3
        and product(parents.shape[:2]) == x.shape[0]
        and parents.shape[2] > length,
        f"cache_indirection {parents} must be [batch, beams, capacity] for {x}",
    )
    beams, total = x.split_axis(0, parents.shape[:2]), x.shape[2]
    places = (
        cast(parents.slice(2, 0, total), INT64),
        iota(parents.shape[1]).unsqueeze(1),
        iota(total),
    )
    index = elementwise(lambda parent, own, at, end: where(at < end, parent, own), *places, length)
    index = index.unsqueeze(2).unsqueeze(4).broadcast_to(beams.shape)
    return reshape(gather_elements(beams, index, axis=1), x.shape)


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
    parts: list[Tensor] = []
    for x in filter(None, (query, key, value)):
        if x.rank == 5:  # several of the three, as [batch, length, heads, which, size]
            parts += [x.select(3, which).permute([0, 2, 1, 3]) for which in range(x.shape[3])]
        else:
            parts.append(x if x.rank == 4 else split_heads(x, num_heads))
    expect(len(parts) == 3, "it needs queries, keys and values")
    floating(*parts)
    if bias is not None:
        widths = [num_heads * part.shape[3] for part in parts]
        expect(bias.shape == (sum(widths),), f"the bias {bias} must have {sum(widths)} values")
        # Keys and values that are already split into heads are cached ones, with their bias.
        for n, piece in enumerate(pieces(bias, 0, widths)[: 1 if key and key.rank == 4 else 3]):
            parts[n] = plus(parts[n], split_heads(piece.unsqueeze(0).unsqueeze(0), num_heads))
    if past_key and past_value and past_sequence_length:
        length, past = _past_length(past_sequence_length, past_key, parts[1]), None
        caches = [
            written_at(old, new, known.from_sizes(length), 2)
            for old, new in [(past_key, parts[1]), (past_value, parts[2])]
        ]
        k, v = (x.slice(2, 0, length + parts[1].shape[2]) for x in caches)
        if cache_indirection and parts[0].shape[2] == 1:
            k, v = (_along_beams(x, cache_indirection, length) for x in (k, v))
    else:
        k, v, past = with_past(parts[1], parts[2], past_key, past_value)
        caches = [k, v]
    heads = Heads(parts[0], k, v, scale or None, past=past)
    masks = _masks(heads, key_mask, attention_bias, mask_filter_value)
    (*_, queries, keys), offset = heads.shape, k.shape[2] - parts[1].shape[2]
    causal = [band(queries, keys, offset, -1, 0)] if unidirectional else []
    if causal and keys > offset + queries:  # onnxruntime hides no key from the last query
        is_last = elementwise(lambda i, n: i == n - 1, iota(queries), queries, dtype=BOOL)
        causal = [elementwise(Value.__or__, causal[0], is_last.unsqueeze(1))]
        out = heads.attend([*masks, *causal])
    else:
        out = heads.attend(masks, offset if causal else None)
    results = [join_heads(out), *caches]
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
    past_length: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    expect(projected.rank == 3, f"the input must have rank 3, but it projects to {projected}")
    widths = widths or [projected.shape[2] // 3] * 3
    expect(
        len(widths) == 3 and min(widths) > 0 and sum(widths) == projected.shape[2],
        f"{projected} does not split into queries, keys and values of {list(widths)}",
    )
    expect(not past or (past.rank == 5 and past.shape[0] == 2), f"{past} is no past state")
    q, k, v = pieces(projected, 2, widths)
    if past and past_length:
        new = concatenate([split_heads(x, attributes["num_heads"]).unsqueeze(0) for x in (k, v)], 0)
        length = _past_length(past_length, past, new)
        present = written_at(past, new, known.from_sizes(length), 3)
        k, v = (present.select(0, n).slice(2, 0, length + q.shape[1]) for n in range(2))
        heads = Heads(split_heads(q, attributes["num_heads"]), k, v, attributes["scale"] or None)
        masks = _masks(heads, mask, bias, attributes["mask_filter_value"])
        return join_heads(
            heads.attend(masks, length if attributes["unidirectional"] else None)
        ), present
    cached = [past.select(0, 0), past.select(0, 1)] if past else []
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
    _refuse(do_rotary=do_rotary)
    expect(
        not (past and past_present_share_buffer) or past_sequence_length,
        "past_present_share_buffer needs past_sequence_length",
    )
    return _self_attention(
        plus(matmul(x, weights), bias),
        qkv_hidden_sizes,
        mask,
        past,
        attention_bias,
        past_sequence_length if past_present_share_buffer else None,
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
