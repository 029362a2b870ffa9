"""Rotary position embedding."""

from lanewise.graph import known
from lanewise.graph.compute import copy, elementwise
from lanewise.graph.tensor import Tensor
from lanewise.ops.checks import expect, floating
from lanewise.ops.onnx.layers.attention import join_heads, split_heads
from lanewise.ops.onnx.movement.gathers import along, gather
from lanewise.ops.registry import operator
from lanewise.ops.rows import like


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    floating(x, cos, sin)
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    batch, _, length, size = heads.shape
    turned = rotary_embedding_dim or size
    half = turned // 2
    expect(
        turned == 2 * half and 0 <= turned <= size, f"it cannot rotate {turned} of {size} values"
    )
    expect(
        cos.shape == sin.shape and cos.rank == (2 if positions else 3) and cos.shape[-1] == half,
        f"the caches {cos} and {sin} must hold {half} values for each position",
    )
    cos, sin = (
        (gather(cache, positions) if positions else cache)
        .broadcast_to((batch, length, half))
        .unsqueeze(1)
        for cache in (cos, sin)
    )
    pairs = heads.slice(3, 0, turned).split_axis(3, [half, 2] if interleaved else [2, half])
    axis, out = 4 if interleaved else 3, like(heads)
    elementwise(
        lambda own, other, c, s, sign: own * c + other * (s * sign),
        pairs,
        pairs.slice(axis, 1, 2, -1),
        cos.unsqueeze(axis),
        sin.unsqueeze(axis),
        along(known.constant([-1, 1], x.dtype), axis, 5),
        into=out.slice(3, 0, turned).split_axis(3, pairs.shape[3:]),
    )
    copy(heads.slice(3, turned, size - turned), out.slice(3, turned, size - turned))
    return out if x.rank == 4 else join_heads(out)
