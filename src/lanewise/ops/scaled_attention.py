"""Scaled dot-product attention, which every attention operator and pattern comes down to."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lanewise.dtypes import BOOL, INT64
from lanewise.errors import LimitError
from lanewise.graph.compute import cast, concatenate, copy, elementwise, identity, iota
from lanewise.graph.dims import Size, amount, ceil_div, product, same
from lanewise.graph.operands import Operand, mutable, result, source, viewed
from lanewise.graph.plan import current, empty, launch
from lanewise.graph.tensor import Tensor, broadcast_shapes
from lanewise.jit import Value, where
from lanewise.kernels.attention import few
from lanewise.kernels.attention import past as moving
from lanewise.kernels.attention.panels import attention
from lanewise.kernels.attention.scoring import Scoring
from lanewise.kernels.product import dots
from lanewise.kernels.product.tile import Tile
from lanewise.ops.checks import expect, floating
from lanewise.ops.recoding import attention_forms

LARGEST_HEAD = 1024  # a panel of queries and one of sums lie on the stack
_FEW_QUERIES = 64  # with more, panels of them waste few lanes, and need no workspace
_MOST_ROWS = 8  # of a register tile: usual heads are multiples of this


class Adjustment(NamedTuple):
    """`function(score)`, or with an operand that broadcasts to the scores `function(score, it)`."""

    function: Callable[..., Value]
    operand: Tensor | None = None


class Past(NamedTuple):
    """What belongs at the start of the keys and values, and is not there yet."""

    keys: Tensor
    values: Tensor
    lengths: Tensor | None = None  # int64 over the leading axes, if not every position counts

    def copy_into(self, k: Tensor, v: Tensor) -> None:
        lengths = self.lengths and source(self.lengths.broadcast_to(k.shape[:-2]))
        past = moving.Past._make([_sized(self.keys), _sized(self.values), lengths])
        launch(moving.copy_past, mutable(k), mutable(v), past)


def _sized(x: Tensor) -> Tensor:
    """With the size of a head as a number."""
    return x.restride((*x.shape[:-1], int(x.shape[-1])), x.strides)


def can_move(past: Tensor, new: Tensor) -> bool:
    """Whether a `Past` may hold this one. One that is computed is better made in its place."""
    return (
        past.buffer.address is not None
        and past.dtype is new.dtype
        and past.rank == new.rank > 2
        and not (past.is_empty or new.is_empty)
        and same(past.strides[-1], 1)
        and (*past.shape[:-2], past.shape[-1]) == (*new.shape[:-2], new.shape[-1])
    )


def with_past(
    k: Tensor, v: Tensor, past_k: Tensor | None, past_v: Tensor | None
) -> tuple[Tensor, Tensor, Past | None]:
    """The keys and values after their past, and what `attend` has still to copy into them."""
    if not (past_k and past_v and can_move(past_k, k) and can_move(past_v, v)) or (
        past_k.shape[:-1] != past_v.shape[:-1]
    ):
        pairs = (past_k, k), (past_v, v)
        k, v = (concatenate([old, new], new.rank - 2) if old else new for old, new in pairs)
        return k, v, None
    length = past_k.shape[-2]

    def present(new: Tensor) -> Tensor:
        out = empty(new.dtype, (*new.shape[:-2], length + new.shape[-2], int(new.shape[-1])))
        copy(new, out.slice(-2, length, new.shape[-2]))
        return out

    return present(k), present(v), Past(past_k, past_v)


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
    window: int = 0,
    past: Past | None = None,
    softcap: float = 0.0,
    unseeing: float = 0.0,
    adjustments: Sequence[Adjustment] = (),
    gate: Tensor | None = None,
    clears_nan: bool = False,
) -> Tensor:
    """softmax(cap(scale * q @ k.T) + bias) @ v, on [..., length, size] tensors.

    With `causal_offset` (which broadcasts over the leading axes), query i sees only the keys up to
    i + offset, and later ones are not read; with a `window` too, only that many. A query that sees
    no key gives `unseeing`. The `adjustments` follow the bias, in order. With `clears_nan`, weights
    that are NaN count as 0. A `gate` multiplies the weights after the softmax. A `past` is copied
    into `k` and `v` on the way. Those two may be held in another dtype than `q`.
    """
    dtype = floating(q)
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
    offsets = None
    if causal_offset is not None:
        offsets = elementwise(identity, causal_offset, dtype=INT64)
    out = empty(dtype, (*batch, count, value_size))
    scoring = Scoring(scale, softcap, unseeing, clears_nan)
    if _are_few(count, length) and size and not out.is_empty:
        _attend_few(q, k, v, past, adjustments, gate, offsets, out, scoring, window)
        return out
    if past:
        past.copy_into(k, v)
    k, v = cast(k, dtype), cast(v, dtype)
    if window and offsets:
        places = iota(length), iota(count).unsqueeze(1), offsets.unsqueeze(-1).unsqueeze(-1)
        recent = elementwise(lambda j, i, offset: j > i + offset - window, *places, dtype=BOOL)
        adjustments.append(Adjustment(lambda s, seen: where(seen != 0, s, -math.inf), recent))
    queries = q.broadcast_to((*batch, count, size)).move_axis(-1, -2)
    keys, values = (
        k.broadcast_to((*batch, length, size)),
        v.broadcast_to((*batch, length, value_size)),
    )

    def by_key_and_query(x: Tensor) -> Operand:
        return source(
            cast(x, dtype.compute).broadcast_to((*batch, count, length)).move_axis(-1, -2)
        )

    operands = (
        queries,
        keys,
        values,
        [(function, x and by_key_and_query(x)) for function, x in adjustments],
        gate and by_key_and_query(gate),
        offsets and source(offsets.broadcast_to(batch)),
        result(out),
    )
    if len(batch) < 2:  # as if it had a batch of 1, so that other batches need no other kernel
        operands = viewed(operands, lambda tensor: tensor.unsqueeze(0))
    flops = 2 * queries.size // max(size, 1) * length * (size + value_size)
    on = current().target
    tile = Tile.of_width(on, dots.plain(on, dtype, dtype.compute, dtype.compute), 2)
    tile = replace(tile, rows=min(tile.rows, _MOST_ROWS))
    sees_all = not (adjustments or gate or offsets)
    forms = attention_forms(keys, values, tile, sees_all)
    launch(attention, *operands, scoring=scoring, tile=tile, forms=forms, flops=flops)
    return out


def _are_few(count: Size, length: Size) -> bool:
    """A sequence that attends to itself keeps one plan for all its lengths."""
    return same(count, 1) or (not same(count, length) and count <= _FEW_QUERIES)


def _attend_few(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Past | None,
    adjustments: Sequence[Adjustment],
    gate: Tensor | None,
    offsets: Tensor | None,
    out: Tensor,
    scoring: Scoring,
    window: int,
) -> None:
    """One axis of the batch along which only the queries change becomes the group."""
    (*whole, count, value_size), length, dtype = out.shape, k.shape[-2], out.dtype.compute
    cached = [x.broadcast_to((*whole, *x.shape[-2:])) for x in (k, v)]
    fixed = [*cached, *([offsets.broadcast_to(whole)] if offsets else [])]
    longer = [axis for axis, n in enumerate(whole) if not same(n, 1)]
    repeated = [axis for axis in longer if any(same(x.strides[axis], 0) for x in cached)]
    group = next((a for a in repeated[::-1] if all(same(x.strides[a], 0) for x in fixed)), None)
    if past and repeated not in ([], [group]):  # several tasks would write each position
        past.copy_into(k, v)
        past = None
    k, v = (x if same(x.strides[-1], 1) or same(x.shape[-1], 1) else copy(x) for x in (k, v))
    axes = [axis for axis in longer if axis != group]

    def arranged(x: Tensor, *last: Size, grouped: bool = True) -> Tensor:
        """With a batch of two axes at least, so that other batches need no other kernel."""
        x = x.broadcast_to((*whole, *last)).unsqueeze(-1)
        spare = x.rank - 1
        middle = [spare if group is None else group] if grouped else []
        return x.permute([*[spare] * (2 - len(axes)), *axes, *middle, *range(len(whole), spare)])

    def lines(x: Tensor) -> Tensor:
        return _sized(arranged(x, *x.shape[-2:], grouped=False))

    def of_scores(x: Tensor | None) -> Operand | None:
        return source(arranged(cast(x, dtype), count, length)) if x else None

    def of_batch(x: Tensor | None) -> Operand | None:
        return source(arranged(x, grouped=False)) if x else None

    queries = _sized(arranged(q, count, q.shape[-1]))
    *batch, members, _, size = queries.shape
    state = few.state_size(int(value_size), current().target.lanes(dtype))
    tasks = amount(ceil_div(length, few.TASK_KEYS))
    olds = past and (lines(past.keys), lines(past.values), of_batch(past.lengths))
    presents = lines(k), lines(v)
    launch(
        few.attention_of_few,
        queries,
        *(map(mutable, presents) if past else presents),
        olds and moving.Past._make(olds),
        [(function, of_scores(x)) for function, x in adjustments],
        of_scores(gate),
        of_batch(offsets),
        mutable(empty(dtype, (*batch, tasks, members * count, state))),
        result(arranged(out, count, value_size)),
        scoring=scoring,
        window=window,
        flops=2 * product(queries.shape[:-1]) * length * (size + value_size),
    )
