"""softmax(queries @ keys.T) @ values, a block of keys at a time, without the matrix of scores."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lanewise.dtypes import INT32
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    ceil_div,
    clamp,
    concat,
    constant,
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
    volume,
    when,
    where,
)
from lanewise.kernels.product.packing import pack_panel
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, Strided, View

_KEYS = 96  # in a block, whose scores stay in the first-level cache
_KEYS_AT_ONCE = 4  # whose exponentials overlap: each is one long chain of instructions
_SHARING_QUERIES = 128  # the most that take their turns at a block while the cache holds it
_LARGEST_SHARED_HEAD = 256  # with larger ones, the queries themselves would fill the cache
_LEAST_TASKS = 16  # queries share less rather than leave threads idle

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

    @contextmanager
    def kept_in(self, memory: Pointer) -> Iterator[None]:
        """Take up the state that is there, and put it back afterwards."""
        self._peak.set(memory[Span(0, self.total.lanes)])
        self.total.set(memory[Span(self.total.lanes, self.total.lanes)])
        yield
        self.save(memory)

    def save(self, memory: Pointer) -> None:
        memory[Span(0, 2 * self.total.lanes)] = concat([self._peak.get(), self.total.get()])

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


@dataclass(frozen=True)
class _Queries:
    """A panel of queries, and what it has gathered so far. Each row is `tile.width` wide."""

    tile: Tile
    first: Int
    state: Pointer  # the softmax's two rows
    packed: Pointer  # [size, query]
    sums: Pointer  # [value size, query]

    def score(self, keys: View, count: Int, scores: Pointer) -> None:
        """Into [key, query], which has room for a tile more."""
        tile, depth = self.tile, Strided(keys.shape[1:], keys.strides[1:])
        for key in loop(0, count, tile.rows):
            rows = [keys.at(minimum(key + n, count - 1)) for n in range(tile.rows)]
            tile.store(tile.multiply(rows, depth, self.packed), scores + key * tile.width)

    def gather(self, values: View, count: Int, weights: Pointer, shrink: Value) -> None:
        """Add the weighted values to the earlier sums, which `shrink` rescales."""
        tile, size, depth = self.tile, values.shape[1], Strided((count,), values.strides[:1])
        for row in loop(0, size, tile.rows):
            for height in tile.fitting(size, size - row):
                rows = [values.at([0, row + n]) for n in range(height)]
                for n, totals in enumerate(tile.multiply(rows, depth, weights)):
                    line = tile.spans((row + n) * tile.width)
                    factors = split(shrink, tile.dot.lanes)
                    for span, total, factor in zip(line, totals, factors, strict=True):
                        self.sums[span] = fma(self.sums[span], factor, total)


def _open_axes(*operands: Any, **_: Any) -> OpenAxes:
    """The batch, and the keys. The size of a head is fixed."""
    batch = range(len(operands[0].shape) - 2)
    with_keys = range(len(batch) + 1)
    return {0: batch, **dict.fromkeys(range(1, 5), with_keys), 5: batch, 6: batch}


@open_sizes(_open_axes)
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
    """Lanes run along the queries, so no sum crosses lanes. A task is a few panels of queries.

    `queries` is [batch, size, query]. Query i sees the keys up to i + offsets[batch].
    """
    *batch_shape, size, count = queries.shape
    length, value_size, width, dtype = keys.shape[-2], values.shape[-1], tile.width, tile.dot.total
    assert isinstance(size, int) and isinstance(value_size, int)
    shares = target().caches is not None and max(size, value_size) <= _LARGEST_SHARED_HEAD
    most, panels = max(_SHARING_QUERIES * shares // width, 1), tile.panels(count)
    together = maximum(minimum(volume(batch_shape) * panels // _LEAST_TASKS, most), 1)
    groups = ceil_div(panels, together)
    cost = together * length * width * ((size + value_size) // 8 + 8)
    rows = 2 + size + value_size + tile.dot.lanes  # the sums are turned in whole squares
    for *batch, group in parallel([*batch_shape, groups], cost):
        low, high = group * panels // groups, (group + 1) * panels // groups
        memory, scores = (
            scratch(dtype, most * rows * width),
            scratch(dtype, (_KEYS + tile.rows) * width),
        )
        softmax = _Softmax(constant(0, dtype, width), scoring)
        offset = _offset(offsets, batch, length + count)

        def each_panel() -> Iterator[_Queries]:
            for panel in loop(low, high):
                at = memory + (panel - low) * (rows * width)
                yield _Queries(tile, panel * width, at, at + 2 * width, at + (2 + size) * width)

        def last_seen(stop: Int) -> Value | None:
            """By the queries before `stop`."""
            return None if offset is None else offset + minimum(stop, count) - 1

        def weigh(first: Int, block: tuple[Int, Int]) -> Value:
            """From scores to weights. Gives the factor for the earlier sums."""
            readers = [_by_key(x, batch, first, block, tile) for _, x in adjustments]
            peak = Variable(-math.inf, dtype, width)
            for key in loop(block[1]):
                line = Span(key * width, width)
                score = scoring(scores[line])
                for (function, _), read in zip(adjustments, readers, strict=True):
                    score = function(score, *read(key))
                if offset is not None:
                    lowest = clamp(block[0] + key - offset - first, 0, width).astype(INT32)
                    score = where(iota(width) >= lowest, score, -math.inf)
                scores[line] = score
                peak.set(maximum(peak, score))
            base, shrink = softmax.rebase(peak)
            gates, total = _by_key(gate, batch, first, block, tile), Variable(0, dtype, width)
            for some in spans(0, block[1], 1, unroll=_KEYS_AT_ONCE):
                line, each = Span(some.start * width, some.width * width), range(some.width)
                weights = maths.exp_nonpositive(scores[line] - concat([base] * some.width))
                factors = zip(*(gates(some.start + n) for n in each), strict=True)
                scores[line] = softmax.cleared(weights, *map(concat, factors))
                total += fold_lanes(weights, Value.__add__, width)
            softmax.total += total
            return shrink

        for panel in each_panel():
            pack_panel(queries, batch, panel.first, panel.packed, tile)
            softmax.save(panel.state)
            for row in loop(value_size):
                panel.sums[Span(row * width, width)] = 0
        for start, block in _blocks(length, last_seen(high * width), _KEYS):
            these_keys, these_values = (
                View((block, x.shape[-1]), x.strides[-2:], x.at([*batch, start]))
                for x in (keys, values)
            )
            for panel in each_panel():
                last = last_seen(panel.first + width)
                seen = block if last is None else minimum(block, last + 1 - start)
                with when(seen > 0):
                    panel.score(these_keys, seen, scores)
                    with softmax.kept_in(panel.state):
                        shrink = weigh(panel.first, (start, seen))
                    panel.gather(these_values, seen, scores, shrink)
        for panel in each_panel():
            with softmax.kept_in(panel.state):
                scores[Span(0, width)] = softmax.scale()
            _write_turned(out, batch, panel.first, panel.sums, scores, tile)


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


@open_sizes(_open_axes)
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
                    product += fold_lanes(span.keep(pairs, 0), Value.__add__, lanes)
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
                weighted = Variable(0, dtype, span.width)
                for key in loop(block):
                    weighted.set(fma(values[*batch, start + key, span], scores[key], weighted))
                sums[span] = fma(sums[span], shrink, weighted)
        for span in spans(0, value_size, lanes):
            out[*batch, 0, span] = sums[span] * softmax.scale()
