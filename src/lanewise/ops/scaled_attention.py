"""Scaled dot-product attention, which every attention operator and pattern comes down to."""

from lanewise.dtypes import INT64
from lanewise.errors import LimitError
from lanewise.graph.compute import cast, copy, elementwise, identity
from lanewise.graph.dims import Size, same
from lanewise.graph.operands import result, source
from lanewise.graph.plan import current, empty, launch
from lanewise.graph.tensor import Tensor, broadcast_shapes
from lanewise.kernels import attention as kernels
from lanewise.kernels.product import dots
from lanewise.kernels.product.tile import Tile
from lanewise.ops.checks import expect, floating

LARGEST_HEAD = 1024  # a panel of queries and one of sums lie on the stack


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    bias: Tensor | None = None,
    causal_offset: Tensor | Size | None = None,
    softcap: float = 0.0,
    unseeing: float = 0.0,
) -> Tensor:
    """softmax(cap(scale * q @ k.T) + bias) @ v, on [..., length, size] tensors.

    With `causal_offset` (which broadcasts over the leading axes), query i sees only the keys up to
    i + offset, and later ones are not read. A query that sees no key gives `unseeing`.
    """
    dtype = floating(q, k, v)
    expect(
        min(q.rank, k.rank, v.rank) >= 2
        and q.shape[-1] == k.shape[-1]
        and k.shape[-2] == v.shape[-2],
        f"the queries {q}, keys {k} and values {v} do not fit together",
    )
    size, value_size, count, length = int(q.shape[-1]), int(v.shape[-1]), q.shape[-2], k.shape[-2]
    if max(size, value_size) > LARGEST_HEAD:
        raise LimitError(
            f"a head has size {max(size, value_size)}, but the limit is {LARGEST_HEAD}"
        )
    batch = broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, bias) if x is not None))
    single = same(count, 1)
    if single:
        k, v = (x if same(x.strides[-1], 1) else copy(x) for x in (k, v))
    queries = q.broadcast_to((*batch, count, size)).move_axis(-1, -2)
    keys, values = (
        k.broadcast_to((*batch, length, size)),
        v.broadcast_to((*batch, length, value_size)),
    )
    if bias is not None:
        bias = cast(bias, dtype.compute).broadcast_to((*batch, count, length)).move_axis(-1, -2)
    offsets = None
    if causal_offset is not None:
        offsets = elementwise(identity, causal_offset, dtype=INT64).broadcast_to(batch)
    out = empty(dtype, (*batch, count, value_size))
    operands = (
        queries,
        keys,
        values,
        bias and source(bias),
        offsets and source(offsets),
        result(out),
    )
    scoring = kernels.Scoring(scale, softcap, unseeing)
    flops = 2 * queries.size // max(size, 1) * length * (size + value_size)
    if single:
        launch(kernels.attention_of_one, *operands, scoring=scoring, flops=flops)
    else:
        on = current().target
        tile = Tile(
            dots.plain(on, dtype, dtype.compute, dtype.compute), 2, 8 if on.registers >= 32 else 4
        )
        launch(kernels.attention, *operands, scoring=scoring, tile=tile, flops=flops)
    return out
