"""softmax(queries @ keys.T) @ values, a block of keys at a time, without the matrix of scores."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lanewise.dtypes import INT32
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    clamp,
    fma,
    fold_lanes,
    iota,
    is_static,
    loop,
    maths,
    maximum,
    minimum,
    parallel,
    scratch,
    spans,
    split,
    target,
    transpose,
    where,
)
from lanewise.kernels.product.packing import pack_panel
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.views import Fused, Strided, View

_KEYS = 96  # in a block, whose scores stay in the first-level cache

# Each is a function of a score and, if it has an operand, of that one's [batch, key, query].
Adjustments = Sequence[tuple[Callable[..., Value], Fused | None]]


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float
    unseeing: float  # the result for a query that sees no key
    clears_nan: bool  # a query with a weight that is NaN sees none

    def __call__(self, product: Value) -> Value:
        if self.softcap:
            return maths.tanh(product * (self.scale / self.softcap)) * self.softcap
        return product * self.scale


class _Softmax:
    """The running state of a softmax whose scores come in blocks."""

    def __init__(self, like: Value, scoring: Scoring) -> None:
        self._scoring = scoring
        self._peak = Variable(-math.inf, like.dtype, like.lanes)
        self.total = Variable(0, like.dtype, like.lanes)

    def rebase(self, block_peak: Value) -> tuple[Value, Value]:
        """What to subtract from the block's scores, and the factor for all earlier sums."""
        peak = maximum(self._peak, block_peak)
        base = where(peak == -math.inf, 0, peak)
        shrink = maths.exp_nonpositive(self._peak - base)
        self._peak.set(peak)
        self.total.set(self.total * shrink)
        return base, self.cleared(shrink)

    def cleared(self, weight: Value, gate: Value | None = None) -> Value:
        """What the values are multiplied by. The total keeps any NaN, to tell of it at the end."""
        weight = weight if gate is None else weight * gate
        return where(weight >= 0, weight, 0) if self._scoring.clears_nan else weight

    def scale(self) -> Value:
        sees = self.total > 0 if self._scoring.clears_nan else self.total != 0
        return where(sees, 1 / self.total, self._scoring.unseeing)


def _blocks(keys: Int, last_seen: Value | None, size: int) -> Iterator[tuple[Int, Int]]:
    seen = keys if last_seen is None else clamp(last_seen + 1, 0, keys)
    for start in loop(0, seen, size):
        yield start, minimum(size, seen - start)


def _offset(offsets: Fused | None, batch: Sequence[Int], limit: Int) -> Value | None:
    if offsets is None:
        return None
    offset = offsets[batch]
    bound = as_value(limit).astype(offset.dtype)
    return clamp(offset, -bound, bound).astype(target().index)


def _by_key(
    x: Fused | None, batch: Sequence[Int], first: Int, keys: tuple[Int, Int], tile: Tile
) -> Callable[[Int], list[Value]]:
    """A way to read an operand, if there is one, for a key of a block and a panel of queries."""
    if x is None:
        return lambda _: []
    if all(is_static(leaf.strides[-1], 0) for leaf in x.leaves):
        return lambda key: [x[*batch, keys[0] + key].broadcast(tile.width)]
    packed = scratch(tile.dot.total, _KEYS * tile.width)
    pack_panel(x, batch, first, packed, tile, keys)
    return lambda key: [packed[Span(key * tile.width, tile.width)]]


def attention(
    queries: View,
    keys: View,
    values: View,
    adjustments: Adjustments,
    gate: Fused | None,
    offsets: Fused | None,
    out: Fused,
    *,
    scoring: Scoring,
    tile: Tile,
) -> None:
    """Lanes run along the queries, so no sum crosses lanes, and keys and values are read in place.

    `queries` is [batch, size, query]. Query i sees the keys up to i + offsets[batch].
    """
    *batch_shape, size, count = queries.shape
    length, value_size, width, dtype = keys.shape[-2], values.shape[-1], tile.width, tile.dot.total
    assert isinstance(size, int) and isinstance(value_size, int)
    cost = length * width * ((size + value_size) // 8 + 8)
    for *batch, panel in parallel([*batch_shape, tile.panels(count)], cost):
        first, packed = panel * width, scratch(dtype, size * width)
        pack_panel(queries, batch, first, packed, tile)
        scores = scratch(dtype, (_KEYS + tile.rows) * width)
        sums = scratch(dtype, (value_size + max(tile.rows, tile.dot.lanes)) * width)
        for row in loop(value_size):
            sums[Span(row * width, width)] = 0
        softmax = _Softmax(sums[Span(0, width)], scoring)
        offset = _offset(offsets, batch, length + count)
        last_seen = None if offset is None else offset + minimum(first + width, count) - 1
        for start, block in _blocks(length, last_seen, _KEYS):
            for key in loop(0, block, tile.rows):
                lines = [minimum(start + key + n, start + block - 1) for n in range(tile.rows)]
                rows = [keys.at([*batch, line]) for line in lines]
                products = tile.multiply(rows, Strided((size,), keys.strides[-1:]), packed)
                tile.store(products, scores + key * width)
            readers = [_by_key(x, batch, first, (start, block), tile) for _, x in adjustments]
            peak = Variable(-math.inf, dtype, width)
            for key in loop(block):
                line = Span(key * width, width)
                score = scoring(scores[line])
                for (function, _), read in zip(adjustments, readers, strict=True):
                    score = function(score, *read(key))
                if offset is not None:
                    lowest = clamp(start + key - offset - first, 0, width).astype(INT32)
                    score = where(iota(width) >= lowest, score, -math.inf)
                scores[line] = score
                peak.set(maximum(peak, score))
            base, shrink = softmax.rebase(peak)
            gates = _by_key(gate, batch, first, (start, block), tile)
            for key in loop(block):
                line = Span(key * width, width)
                weight = maths.exp_nonpositive(scores[line] - base)
                scores[line] = softmax.cleared(weight, *gates(key))
                softmax.total += weight
            for row in loop(0, value_size, tile.rows):
                lines = [minimum(row + n, value_size - 1) for n in range(tile.rows)]
                rows = [values.at([*batch, start, line]) for line in lines]
                earlier = [sums[Span((row + n) * width, width)] * shrink for n in range(tile.rows)]
                initial = [split(vector, tile.dot.lanes) for vector in earlier]
                depth = Strided((block,), values.strides[-2:-1])
                tile.store(tile.multiply(rows, depth, scores, initial), sums + row * width)
        scales = scratch(dtype, width)
        scales[Span(0, width)] = softmax.scale()
        _write_turned(out, batch, first, sums, scales, tile)


def _write_turned(
    out: Fused, batch: Sequence[Int], first: Int, sums: Pointer, scales: Pointer, tile: Tile
) -> None:
    *_, count, size = out.shape
    lanes, present = tile.dot.lanes, minimum(tile.width, count - first)
    square = scratch(sums.dtype, lanes * lanes)
    for query in loop(0, present, lanes):
        for span in spans(0, size, lanes):
            lines = [sums[Span((span.start + n) * tile.width + query, lanes)] for n in range(lanes)]
            for number, vector in enumerate(transpose(lines)):
                square[Span(number * lanes, lanes)] = vector
            for lane in loop(minimum(lanes, present - query)):
                vector = square[Span(lane * lanes, lanes)] * scales[query + lane]
                out[*batch, first + query + lane, span] = vector


def attention_of_one(
    queries: View,
    keys: View,
    values: View,
    adjustments: Adjustments,
    gate: Fused | None,
    offsets: Fused | None,
    out: Fused,
    *,
    scoring: Scoring,
) -> None:
    """The same for a single query, as in decoding. Lanes run along each key and value."""
    *batch_shape, length, size = keys.shape
    value_size, dtype = values.shape[-1], out.dtype.compute
    assert isinstance(value_size, int)
    lanes, block_size = target().lanes(dtype), 8 * _KEYS
    for batch in parallel(batch_shape, 2 * length * (size + value_size)):
        scores, sums = scratch(dtype, block_size), scratch(dtype, value_size + lanes)
        for span in spans(0, value_size, lanes):
            sums[span] = 0
        softmax = _Softmax(sums[0], scoring)
        for start, block in _blocks(length, _offset(offsets, batch, length), block_size):
            for key in loop(block):
                product = Variable(0, dtype, lanes)
                for span in spans(0, size, lanes, unroll=4):
                    pairs = queries[*batch, span, 0] * keys[*batch, start + key, span]
                    product += fold_lanes(pairs, Value.__add__, lanes)
                scores[key] = fold_lanes(product.get(), Value.__add__)
            peak = Variable(-math.inf, dtype, lanes)
            for span in spans(0, block, lanes):
                score = scoring(scores[span])
                for function, x in adjustments:
                    given = [x[*batch, span.at(start + span.start), 0]] if x else []
                    score = function(score, *given)
                scores[span] = score
                peak.set(maximum(peak, span.keep(score, -math.inf)))
            base, shrink = softmax.rebase(fold_lanes(peak.get(), maximum))
            total = Variable(0, dtype, lanes)
            for span in spans(0, block, lanes):
                weights = maths.exp_nonpositive(scores[span] - base)
                given = [gate[*batch, span.at(start + span.start), 0]] if gate else []
                scores[span] = softmax.cleared(weights, *given)
                total += span.keep(weights, 0)
            softmax.total += fold_lanes(total.get(), Value.__add__)
            for span in spans(0, value_size, lanes, unroll=4):
                weighted = Variable(sums[span] * shrink)
                for key in loop(block):
                    weighted.set(fma(values[*batch, start + key, span], scores[key], weighted))
                sums[span] = weighted
        for span in spans(0, value_size, lanes):
            out[*batch, 0, span] = sums[span] * softmax.scale()
