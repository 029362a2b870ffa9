"""GroupQueryAttention, with its kinds of cache: growing, of fixed capacity, sliding, quantized."""

from typing import NamedTuple

from lanewise.dtypes import BOOL, FLOAT16, FLOAT32, INT8, INT32, INT64, UINT8
from lanewise.errors import quote
from lanewise.graph import known
from lanewise.graph.compute import cast, concatenate, copy, elementwise, iota, reshape
from lanewise.graph.dims import Size, larger, same
from lanewise.graph.operands import mutable, source
from lanewise.graph.plan import empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import (
    Span,
    Value,
    any_lane,
    ceil_div,
    clamp,
    maths,
    maximum,
    minimum,
    require,
    where,
)
from lanewise.kernels.attention.past import write_after_past
from lanewise.kernels.views import SpanAware
from lanewise.ops.caches import written_at
from lanewise.ops.checks import expect, floating, integral, same_dtype
from lanewise.ops.microsoft.attention import rotary
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.layers.attention import Heads, band, join_heads, probabilities, split_heads
from lanewise.ops.onnx.movement.gathers import along, gather_elements
from lanewise.ops.onnx.movement.shapes import pieces
from lanewise.ops.onnx.reductions.layer_normalization import normalise
from lanewise.ops.registry import operator
from lanewise.ops.scaled_attention import Past


class _Coding(NamedTuple):
    """How a cache holds its values: as they are, or as int8 or 4-bit multiples of a scale."""

    scale: Tensor | None = None  # broadcasts to [heads, 1, size]
    bits: int = 0

    @classmethod
    def of(cls, kind: str, scale: Tensor | None, bits: int, new: Tensor) -> "_Coding":
        if kind == "NONE":
            return cls()
        expect(kind in ("PER_TENSOR", "PER_CHANNEL"), f"there is no quantization {quote(kind)}")
        expect(bits in (4, 8), f"kv_cache_bit_width must be 4 or 8, but it is {bits}")
        expect(new.shape[3] * bits % 8 == 0, f"the heads of {new} do not fill whole bytes")
        expect(scale, "a quantized cache needs k_scale and v_scale")
        assert scale and floating(scale)
        shape = [1, 1, 1] if kind == "PER_TENSOR" else [new.shape[1], 1, new.shape[3]]
        return cls(reshape(cast(scale, FLOAT32), shape), bits)

    def encoded(self, x: Tensor, cache: Tensor | None) -> Tensor:
        if self.scale is None:
            return cast(x, FLOAT16) if cache and (cache.dtype, x.dtype) == (FLOAT16, FLOAT32) else x
        middle = 1 << (self.bits - 1)

        def code(value: Value, scale: Value) -> Value:
            steps = maths.rint(value.astype(FLOAT32) * where(scale == 0, 1, 1 / scale))
            return clamp(steps.astype(INT32, saturate=True), -middle, middle - 1)

        codes = elementwise(code, x, self.scale, dtype=INT8)
        if self.bits == 8:
            return codes
        low, high = (codes.slice(3, first, x.shape[3] // 2, 2) for first in (0, 1))
        return elementwise(lambda a, b: (a + middle) | (b + middle) << 4, low, high, dtype=UINT8)

    def unpacked(self, x: Tensor) -> Tensor:
        if self.bits != 4:
            return x
        halves = [elementwise(_signed, x, shift, dtype=INT8).unsqueeze(4) for shift in (0, 4)]
        return reshape(concatenate(halves, 4), (*x.shape[:3], 2 * x.shape[3]))

    def scaled(self, x: Tensor) -> Tensor:
        """Queries take the keys' scale, and results the values', so the cache is read as it is."""
        if self.scale is None:
            return x
        heads = self.scale.shape[0]
        expect(x.shape[1] % heads == 0, f"the heads of {x} do not form {heads} groups")
        groups = x.split_axis(1, [heads, x.shape[1] // heads])
        out = elementwise(lambda v, s: v * s.astype(v.dtype), groups, self.scale.unsqueeze(1))
        return reshape(out, x.shape)


def _signed(byte: Value, shift: Value) -> Value:
    return (byte >> shift.astype(UINT8) & 15) - 8


@SpanAware
def _checked_length(last: Value, most: Value, span: Span) -> Value:
    length = last.astype(INT64) + 1
    wrong = span.mask & ((length < 0) | (length > most))
    require(~any_lane(wrong), "seqlens_k must be below total_sequence_length, {}", most[0])
    return length


@SpanAware
def _before_chunk(length: Value, valid: Value, most: Value, span: Span) -> Value:
    valid = valid.astype(INT64)
    wrong = span.mask & ((valid < 0) | (valid > minimum(most, length)))
    message = "query_seqlens must be at most seqlens_k + 1 and the {} new tokens, and not negative"
    require(~any_lane(wrong), message, most[0])
    return length - valid


def _grown(
    olds: list[Tensor], news: list[Tensor], starts: Tensor, length: Size
) -> tuple[list[Tensor], Past | None]:
    """Caches of `length` with the new rows from each start, then zeros. The past is yet to come."""
    presents = [empty(x.dtype, (*x.shape[:2], length, int(x.shape[3]))) for x in news]
    starts = starts.unsqueeze(1)
    for present, new in zip(presents, news, strict=True):
        each = source(starts.broadcast_to(new.shape[:2]))
        launch(write_after_past, mutable(present), source(new), each, olds[0].shape[2])
    keys, values = (x if same(x.strides[3], 1) else copy(x) for x in olds)
    return presents, None if keys.is_empty else Past(keys, values, starts)


def _evicted(lengths: Tensor, capacity: Size, window: int) -> Tensor:
    """The positions that a sliding cache has dropped. It drops all its slack at once."""

    def count(length: Value, room: Value) -> Value:
        step = room - window + 1
        return ceil_div(maximum(length - room, 0), step) * step

    return elementwise(count, lengths, capacity)


def _shifted(x: Tensor, axis: int, shifts: Tensor, length: Size) -> Tensor:
    """`length` positions along `axis` from each sequence's shift. Past the end, the last one."""
    places = along(iota(length), axis, 4), along(shifts, 0, 4), x.shape[axis]
    index = elementwise(lambda at, shift, end: minimum(at + shift, end - 1), *places)
    shape = [length if a == axis else n for a, n in enumerate(x.shape)]
    return gather_elements(x, index.broadcast_to(shape), axis=axis)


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
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    expect(min(num_heads, kv_num_heads) > 0, "it needs at least one head")
    if key and value:
        q, k, v = (
            split_heads(query, num_heads),
            *(split_heads(x, kv_num_heads) for x in (key, value)),
        )
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = pieces(split_heads(query, sum(counts)), 1, counts)
    floating(q, k, v)
    batch, _, queries, _ = q.shape
    expect(k.shape[:3] == v.shape[:3] and k.shape[0] == batch, f"{k} and {v} do not fit {q}")
    total = known.scalar(total_length, "total_sequence_length")
    integral(last_positions), integral(total_length)
    expect(total >= queries, f"total_sequence_length is {total}, but {queries} tokens are new")
    is_first_prompt = query_lengths is None and total == queries
    total = queries if is_first_prompt else total
    lengths = elementwise(_checked_length, reshape(last_positions, [batch]), total, dtype=INT64)
    if query_lengths is None:  # a first prompt may be padded
        offsets = elementwise(lambda length, new: maximum(length - new, 0), lengths, queries)
    else:
        integral(query_lengths)
        expect(causal and past_key, "query_seqlens needs a past, and causal attention")
        valid = reshape(query_lengths, [batch])
        offsets = elementwise(_before_chunk, lengths, valid, queries)
        places = along(iota(v.shape[2]), 2, 4), along(valid, 0, 4)
        v = elementwise(lambda x, at, n: where(at < n.astype(INT64), x, 0), v, *places)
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

    codings = [
        _Coding.of(kind, step, kv_cache_bit_width, x)
        for kind, step, x in [(k_quant_type, k_scale, k), (v_quant_type, v_scale, v)]
    ]
    news = list(map(_Coding.encoded, codings, (k, v), (past_key, past_value)))
    olds = [
        old or new.slice(2, 0, 0) for old, new in zip((past_key, past_value), news, strict=True)
    ]
    for old, new in zip(olds, news, strict=True):
        same_dtype(old, new)
        expect(
            old.rank == 4 and old.shape == (*new.shape[:2], olds[0].shape[2], new.shape[3]),
            f"the cache {old} does not fit the new rows {new}",
        )
    capacity, past = olds[0].shape[2], None
    if sliding_window_cache:
        expect(
            causal and 0 < local_window_size <= capacity and outputs < 4,
            f"a sliding cache needs a causal window of 1 to {capacity} keys, and no output_qk",
        )
        # From here on, positions count from the first that the cache holds.
        gone, going = (_evicted(x, capacity, local_window_size) for x in (offsets, lengths))
        offsets, lengths, going = (
            elementwise(Value.__sub__, x, gone) for x in (offsets, lengths, going)
        )
        if attention_bias:
            expect(attention_bias.rank == 4, f"the bias {attention_bias} must have rank 4")
            whole = attention_bias.broadcast_to((batch, *attention_bias.shape[1:3], total))
            attention_bias = _shifted(whole, 3, gone, capacity + queries)
        total = capacity + queries
        caches, past = _grown(olds, news, offsets, total)
    elif capacity >= total:
        caches = [
            written_at(old, new, offsets, 2, zeros_after=True)
            for old, new in zip(olds, news, strict=True)
        ]
    else:
        caches, past = _grown(olds, news, offsets, larger(total, k.shape[2]))
    if past and any(coding.bits == 4 for coding in codings):
        past.copy_into(*caches)
        past = None
    k, v = (c.unpacked(x.slice(2, 0, total)) for c, x in zip(codings, caches, strict=True))
    heads = Heads(codings[0].scaled(q), k, v, scale or None, softcap, past)
    last = along(elementwise(lambda length: length - 1, lengths), 0, 4)

    def sees(key: Value, query: Value, offset: Value, last: Value) -> Value:
        newest = minimum(query + offset, last) if causal else last  # padding sees what `last` does
        is_recent = (key > newest - local_window_size) | (local_window_size < 0)
        return (key <= newest) & is_recent

    def visible() -> Tensor:
        places = iota(total), iota(queries).unsqueeze(1), along(offsets, 0, 4), last
        return elementwise(sees, *places, dtype=BOOL)

    biases = [attention_bias] if attention_bias else []
    has_sink, shown = head_sink or smooth_softmax == 1, list[Tensor]()
    if has_sink or outputs > 3:
        scores = with_sink = heads.scores([visible(), *biases])[-1]
        if has_sink:  # one more score for each query, which takes its share and has no value
            sink = along(cast(head_sink or known.constant([0.0]), heads.dtype), 1, 4)
            with_sink = concatenate([scores, sink.broadcast_to((*heads.shape[:3], 1))], 3)
        weights = probabilities(with_sink).slice(3, 0, total)
        masked = elementwise(lambda s, seen: where(seen, s, 0), scores, visible())
        shown = [cast(masked if qk_output == 1 else weights, query.dtype)]
    if has_sink:
        out = heads.mix(weights)
    elif causal and local_window_size < 0:  # the kernel skips the keys that lie ahead
        padding = [band(1, total, last, -1, 0)] if is_first_prompt else []
        out = heads.attend([*padding, *biases], offsets)
    elif causal and local_window_size and not is_first_prompt:
        out = heads.attend(biases, offsets, local_window_size)
    else:
        out = heads.attend([visible(), *biases])
    if sliding_window_cache:
        caches = [_shifted(x, 2, going, capacity) for x in caches]
    return join_heads(codings[1].scaled(out)), *caches, *shown
