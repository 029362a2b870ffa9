"""Attention for many queries, a panel of them against a block of keys at a time."""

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
from lanewise.kernels.attention.scoring import (
    Adjustments,
    Scoring,
    Softmax,
    causal_offset,
    open_axes,
    seen_blocks,
)
from lanewise.kernels.product.packing import pack_panel
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.sizes import open_sizes
from lanewise.kernels.views import Fused, Strided, View

_KEYS = 96  # in a block, whose scores stay in the first-level cache
_KEYS_AT_ONCE = 4  # whose exponentials overlap: each is one long chain of instructions
_SHARING_QUERIES = 128  # the most that take their turns at a block while the cache holds it
_LARGEST_SHARED_HEAD = 256  # with larger ones, the queries themselves would fill the cache
_LEAST_TASKS = 16  # queries share less rather than leave threads idle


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


@open_sizes(open_axes)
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
        softmax = Softmax(constant(0, dtype, width), scoring)
        offset = causal_offset(offsets, batch, length + count)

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
        for start, block in seen_blocks(length, last_seen(high * width), _KEYS):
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
