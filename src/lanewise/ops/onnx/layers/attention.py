"""The standard's attention operators. Inside, tensors are [batch, heads, length, head size]."""

import functools
import math
from collections.abc import Sequence

from lanewise.dtypes import BOOL, FLOAT64, INT64, DType, from_onnx
from lanewise.errors import InvalidModelError, quote
from lanewise.graph.compute import Input, cast, elementwise, iota, reshape
from lanewise.graph.dims import Size
from lanewise.graph.plan import current
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, constant, maths, where
from lanewise.model.graph import Graph
from lanewise.ops.checks import expect, floating, integral
from lanewise.ops.lengths import lengthened
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.onnx.reductions.reduce import reduce_max
from lanewise.ops.onnx.reductions.softmax import softmax
from lanewise.ops.products import matmul
from lanewise.ops.registry import operator
from lanewise.ops.scaled_attention import Past, attend, with_past


def split_heads(x: Tensor, count: Size | None) -> Tensor:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    count = count or 0
    expect(
        x.rank == 3 and count > 0 and x.shape[2] % count == 0, f"{x} does not hold {count} heads"
    )
    return x.split_axis(2, [count, x.shape[2] // count]).permute([0, 2, 1, 3])


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return reshape(x.permute([0, 2, 1, 3]), [batch, length, heads * size])


def additive(mask: Tensor, dtype: DType, excluded: float = -math.inf) -> Tensor:
    """A mask as a bias for the scores. Bools and integers say which keys take part."""
    if mask.dtype.is_float:
        return cast(mask, dtype)
    return elementwise(lambda m: where(m != 0, constant(0, dtype), excluded), mask, dtype=dtype)


def band(queries: Size, keys: Size, offset: Input, left: int, right: int) -> Tensor:
    """Which keys lie from `left` before to `right` after each query; -1 is no bound."""

    def sees(key: Value, query: Value, shift: Value) -> Value:
        ahead = key - query - shift.astype(INT64)
        return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))

    return elementwise(sees, iota(keys), iota(queries).unsqueeze(1), offset, dtype=BOOL)


class Heads:
    """Queries, keys and values, where each head of keys serves a group of heads of queries.

    Keys and values may be held in another dtype. A `past` gets into them when they are first read.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        softcap: float = 0.0,
        past: Past | None = None,
    ) -> None:
        floating(q)
        expect(
            q.rank == k.rank == v.rank == 4
            and (q.shape[0], q.shape[3], *k.shape[:3]) == (k.shape[0], k.shape[3], *v.shape[:3])
            and k.shape[1] != 0
            and q.shape[1] % k.shape[1] == 0,
            f"queries {q}, keys {k} and values {v} do not fit as [batch, heads, length, size]",
        )
        self.dtype, self.shape = q.dtype.compute, (*q.shape[:3], k.shape[2])  # of the scores
        self._groups = k.shape[1], q.shape[1] // k.shape[1]
        self._q, self._k, self._v = self._grouped(q), k.unsqueeze(2), v.unsqueeze(2)
        self._scale = max(int(q.shape[3]), 1) ** -0.5 if scale is None else scale
        self._softcap = max(softcap, 0.0)
        self._past = past and Past._make(x and x.unsqueeze(2) for x in past)

    def _fill(self) -> None:
        if self._past:
            self._past.copy_into(self._k, self._v)
        self._past = None

    def _grouped(self, x: Tensor) -> Tensor:
        return x.split_axis(1, self._groups)

    def _ungrouped(self, x: Tensor) -> Tensor:
        return reshape(x, (*self.shape[:3], x.shape[-1]))

    def bias(self, masks: Sequence[Tensor]) -> Tensor | None:
        biases = [additive(mask, self.dtype) for mask in masks]
        return functools.reduce(add, biases).broadcast_to(self.shape) if masks else None

    def attend(
        self, masks: Sequence[Tensor], causal_offset: Input | None = None, window: int = 0
    ) -> Tensor:
        """The offset is one for all, or one for each of the batch."""
        bias, dtype = self.bias(masks), self._q.dtype
        past, self._past = self._past, None
        out = attend(
            self._q,
            self._k,
            self._v,
            scale=self._scale,
            bias=bias and self._grouped(bias),
            causal_offset=along(causal_offset.permute([0]), 0, 3)
            if isinstance(causal_offset, Tensor)
            else causal_offset,
            window=window,
            past=past,
            softcap=self._softcap,
        )
        return cast(self._ungrouped(out), dtype)

    def scores(self, masks: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor, Tensor]:
        """The scaled products; those after the soft cap; and those with the masks."""
        self._fill()
        scale, cap, bias = self._scale, self._softcap, self.bias(masks)
        products = matmul(cast(self._q, self.dtype), cast(self._k, self.dtype).move_axis(-1, -2))
        raw = elementwise(lambda s: s * scale, self._ungrouped(products))
        capped = elementwise(lambda s: maths.tanh(s / cap) * cap, raw) if cap else raw
        return raw, capped, add(capped, bias) if bias else capped

    def mix(self, probabilities: Tensor) -> Tensor:
        out = matmul(self._grouped(cast(probabilities, self.dtype)), cast(self._v, self.dtype))
        return cast(self._ungrouped(out), self._q.dtype)


def probabilities(scores: Tensor) -> Tensor:
    """Softmax, with zeros for a query that sees no key."""
    peaks = reduce_max(scores, [-1])
    return elementwise(lambda p, peak: where(peak == -math.inf, 0, p), softmax(scores), peaks)


@operator("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    expect(bool(past_key) == bool(past_value), "past_key and past_value must come together")
    expect(not (past_key and key_counts), "nonpad_kv_seqlen cannot be used with past_key")
    expect(min(left_window_size, right_window_size) >= -1, "a window's size cannot be below -1")
    expect(0 <= qk_matmul_output_mode <= 3, f"there is no output mode {qk_matmul_output_mode}")
    floating(q, k), floating(v)
    joined = q.rank == 3
    if joined:
        q, k, v = split_heads(q, q_num_heads), *(split_heads(x, kv_num_heads) for x in (k, v))
    expect(k.rank == v.rank == 4, f"the keys {k} and values {v} must have the rank of the queries")
    k, v, past = with_past(k, v, past_key, past_value)
    precise = softmax_precision and from_onnx(softmax_precision) is FLOAT64
    if precise and past:
        past.copy_into(k, v)
    wide = [cast(x, FLOAT64) if precise else x for x in (q, k, v)]
    heads = Heads(wide[0], wide[1], wide[2], scale, softcap, None if precise else past)
    (batch, _, queries, keys), masks = heads.shape, []
    if mask is not None:
        mask = cast(mask, heads.dtype) if mask.dtype.is_integer else additive(mask, heads.dtype)
        if mask.rank and mask.shape[-1] < keys:
            mask = lengthened(mask, mask.rank - 1, keys, -math.inf)
        masks.append(mask)
    offset: Input = past_key.shape[2] if past_key else 0
    if key_counts is not None:
        integral(key_counts)
        expect(
            key_counts.shape == (batch,), f"nonpad_kv_seqlen must be [{batch}], not {key_counts}"
        )
        counts = along(cast(key_counts, INT64), 0, 4)
        masks.append(elementwise(Value.__gt__, counts, iota(keys), dtype=BOOL))
        offset = elementwise(Value.__sub__, counts, queries)
    left, right = left_window_size, 0 if is_causal else right_window_size
    banded = [*masks, band(queries, keys, offset, left, right)] if max(left, right) >= 0 else masks
    if right == 0:
        out = heads.attend(masks, offset, left + 1)
    else:  # the offset only keeps the kernel from the unused part of a cache
        out = heads.attend(banded, key_counts and elementwise(lambda n: n - 1, counts))
    results = [cast(join_heads(out) if joined else out, q.dtype), k, v]
    if outputs > 3:
        stages = heads.scores(banded)
        results.append(cast((*stages, probabilities(stages[-1]))[qk_matmul_output_mode], q.dtype))
    return tuple(results)


@operator("ai.onnx.preview.FlexAttention")
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *captured: Tensor,
    scale: float | None = None,
    softmax_precision: int | None = None,
    **modifiers: Graph,
) -> Tensor:
    floating(q, k), floating(v)
    heads = Heads(q, k, v, scale)
    if not modifiers:
        return heads.attend([])
    rest, around = iter(captured), {}
    for name, graph in modifiers.items():
        if (len(graph.inputs) - graph.captures, len(graph.outputs)) != (1, 1):
            raise InvalidModelError(f"{quote(name)} must have one input and one output")
        around[name] = [next(rest) for _ in range(graph.captures)]

    def modified(name: str, x: Tensor) -> Tensor:
        if not (graph := modifiers.get(name)):
            return x
        values = dict(zip((port.name for port in graph.inputs), (x, *around[name]), strict=True))
        (out,) = current().compiler.trace(graph.nodes, values, [graph.outputs[0].name])
        expect(isinstance(out, Tensor) and out.shape == x.shape, f"{name} turns {x} into {out}")
        return cast(out, x.dtype)

    dtype = from_onnx(softmax_precision) if softmax_precision else heads.dtype
    scores = modified("score_mod", cast(heads.scores()[0], dtype))
    return heads.mix(modified("prob_mod", softmax(scores)))
