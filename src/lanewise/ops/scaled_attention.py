"""Scaled dot-product attention, which every attention operator and pattern comes down to."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lanewise.dtypes import INT64
from lanewise.errors import LimitError
from lanewise.graph.compute import cast, copy, elementwise, identity
from lanewise.graph.dims import Size, same
from lanewise.graph.operands import Operand, result, source, viewed
from lanewise.graph.plan import current, empty, launch
from lanewise.graph.tensor import Tensor, broadcast_shapes
from lanewise.jit import Value
from lanewise.kernels.attention.few import attention_of_one
from lanewise.kernels.attention.panels import attention
from lanewise.kernels.attention.scoring import Scoring
from lanewise.kernels.product import dots
from lanewise.kernels.product.tile import Tile
from lanewise.ops.checks import expect, floating

LARGEST_HEAD = 1024  # a panel of queries and one of sums lie on the stack
_MOST_ROWS = 8  # of a register tile: usual heads are multiples of this


class Adjustment(NamedTuple):
    """`function(score)`, or with an operand that broadcasts to the scores `function(score, it)`."""

    function: Callable[..., Value]
    operand: Tensor | None = None


def fits_a_kernel(*head_sizes: Size) -> bool:
    return all(isinstance(size, int) and 0 < size <= LARGEST_HEAD for size in head_sizes)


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
    adjustments: Sequence[Adjustment] = (),
    gate: Tensor | None = None,
    clears_nan: bool = False,
) -> Tensor:
    """softmax(cap(scale * q @ k.T) + bias) @ v, on [..., length, size] tensors.

    With `causal_offset` (which broadcasts over the leading axes), query i sees only the keys up to
    i + offset, and later ones are not read. A query that sees no key gives `unseeing`. The
    `adjustments` follow the bias, in order. With `clears_nan`, weights that are NaN count as 0.
    A `gate` multiplies the weights after the softmax.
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
    adjustments = [*([Adjustment(Value.__add__, bias)] if bias else []), *adjustments]
    tensors = q, k, v, gate, *(adjustment.operand for adjustment in adjustments)
    batch = broadcast_shapes(*(x.shape[:-2] for x in tensors if x is not None))
    single = same(count, 1)
    if single:
        k, v = (x if same(x.strides[-1], 1) else copy(x) for x in (k, v))
    queries = q.broadcast_to((*batch, count, size)).move_axis(-1, -2)
    keys, values = (
        k.broadcast_to((*batch, length, size)),
        v.broadcast_to((*batch, length, value_size)),
    )

    def by_key_and_query(x: Tensor) -> Operand:
        return source(
            cast(x, dtype.compute).broadcast_to((*batch, count, length)).move_axis(-1, -2)
        )

    offsets = None
    if causal_offset is not None:
        offsets = elementwise(identity, causal_offset, dtype=INT64).broadcast_to(batch)
    out = empty(dtype, (*batch, count, value_size))
    operands = (
        queries,
        keys,
        values,
        [(function, x and by_key_and_query(x)) for function, x in adjustments],
        gate and by_key_and_query(gate),
        offsets and source(offsets),
        result(out),
    )
    if len(batch) < 2:  # as if it had a batch of 1, so that other batches need no other kernel
        operands = viewed(operands, lambda tensor: tensor.unsqueeze(0))
    scoring = Scoring(scale, softcap, unseeing, clears_nan)
    flops = 2 * queries.size // max(size, 1) * length * (size + value_size)
    if single:
        launch(attention_of_one, *operands, scoring=scoring, flops=flops)
    else:
        on = current().target
        tile = Tile.of_width(on, dots.plain(on, dtype, dtype.compute, dtype.compute), 2)
        tile = replace(tile, rows=min(tile.rows, _MOST_ROWS))
        launch(attention, *operands, scoring=scoring, tile=tile, flops=flops)
    return out
