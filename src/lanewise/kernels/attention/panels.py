"""Attention for many queries, a panel of them against a block of keys at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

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
    copy_elements,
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
from lanewise.kernels.attention.fetching import Wanted, fetcher
from lanewise.kernels.attention.products import CodedRows, Forms, Sums, codes, encode_panel
from lanewise.kernels.attention.scoring import (
    Adjustments,
    Scoring,
    Softmax,
    causal_offset,
    open_axes,
    seen_blocks,
)
from lanewise.kernels.product import coarse
from lanewise.kernels.product.coded import CodedPanel
from lanewise.kernels.product.packing import pack_panel
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.sizes import open_sizes
from lanewise.kernels.views import Fused, Strided, View

KEYS = 96  # in a block, whose scores stay in the first-level cache
_KEYS_AT_ONCE = 4  # whose exponentials overlap: each is one long chain of instructions
_SHARING_QUERIES = 256  # the most that take their turns at a block while the cache holds it
_LARGEST_SHARED_HEAD = 256  # with larger ones, the queries themselves would fill the cache
_LEAST_TASKS = 12  # queries share less rather than leave threads idle


def _by_key(
    x: Fused | None, batch: Sequence[Int], first: Int, keys: tuple[Int, Int], tile: Tile
) -> Callable[[Int], list[Value]]:
    """A way to read an operand, if there is one, for a key of a block and a panel of queries."""
    if x is None:
        return lambda _: []
    if all(is_static(leaf.strides[-1], 0) for leaf in x.leaves):
        return lambda key: [x[*batch, keys[0] + key].broadcast(tile.width)]
    packed = scratch(tile.dot.total, KEYS * tile.width)
    pack_panel(x, batch, first, packed, tile, keys)
    return lambda key: [packed[Span(key * tile.width, tile.width)]]


@dataclass(frozen=True)
class _Queries:
    """A panel of queries, and what it has gathered so far. Each row is `tile.width` wide."""

    tile: Tile
    number: Int
    state: Pointer  # the softmax's two rows
    packed: Pointer  # [size, query], or a `CodedPanel`
    sums: Pointer  # [value size, query]

    @property
    def first(self) -> Int:
        return self.number * self.tile.width

    def scores(self, keys: View | CodedRows, count: Int) -> Sums:
        """Up to a tile more than `count`."""
        tile = self.tile
        if isinstance(keys, CodedRows):
            yield from keys.multiply(count, keys.form.length, CodedPanel(self.packed, keys.form))
            return
        for key in loop(0, count, tile.rows):
            rows = [keys.at(minimum(key + n, count - 1)) for n in range(tile.rows)]
            yield key, tile.multiply(rows, Strided(keys.shape[1:], keys.strides[1:]), self.packed)

    def add(self, sums: Sums, shrink: Value) -> None:
        """To the earlier sums, which `shrink` rescales."""
        tile = self.tile
        for first, totals in sums:
            factors = split(shrink, tile.dot.lanes)
            for row, vectors in enumerate(totals):
                line = tile.spans((first + row) * tile.width)
                for span, total, factor in zip(line, vectors, factors, strict=True):
                    self.sums[span] = fma(self.sums[span], factor, total)


def _weighted(values: View, count: Int, weights: Pointer, tile: Tile) -> Sums:
    size, depth = values.shape[1], Strided((count,), values.strides[:1])
    for row in loop(0, size, tile.rows):
        for height in tile.fitting(size, size - row):
            rows = [values.at([0, row + n]) for n in range(height)]
            yield row, tile.multiply(rows, depth, weights)


def _encode_values(values: View, into: CodedRows, tile: Tile) -> None:
    """Each of their columns becomes a row."""
    count, size = values.shape
    assert isinstance(size, int)
    turned = scratch(tile.dot.total, size * KEYS)
    by_key = View(values.shape[::-1], values.strides[::-1], values.pointer)
    pack_panel(by_key, [], 0, turned, replace(tile, vectors=KEYS // tile.dot.lanes))
    into.encode(View((size, count), (KEYS, 1), turned))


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
    forms: Forms,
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
    packed_rows = max(size, CodedPanel.lines(forms.keys) if forms.keys else 0)
    rows = (
        2 + packed_rows + value_size + max(tile.dot.lanes, tile.rows)
    )  # in whole squares and tiles
    by_query = View(
        (*batch_shape, count, size),
        (*queries.strides[:-2], *queries.strides[:-3:-1]),
        queries.pointer,
    )
    for *batch, group in parallel([*batch_shape, groups], cost):
        low, high = group * panels // groups, (group + 1) * panels // groups
        memory = scratch(dtype, most * rows * width)
        scores = scratch(dtype, (max(KEYS, size if forms.keys else 0) + tile.rows) * width)
        coded_keys = CodedRows.room(KEYS, forms.keys)
        coded_values = CodedRows.room(value_size, forms.values)
        softmax = Softmax(constant(0, dtype, width), scoring)
        offset = causal_offset(offsets, batch, length + count)
        sharers = high - low if offset is None else (high - low + 1) // 2  # of a usual block

        def each_panel() -> Iterator[_Queries]:
            for panel in loop(low, high):
                at = memory + (panel - low) * (rows * width)
                yield _Queries(tile, panel, at, at + 2 * width, at + (2 + packed_rows) * width)

        def last_seen(stop: Int) -> Value | None:
            """By the queries before `stop`."""
            return None if offset is None else offset + minimum(stop, count) - 1

        def weigh(first: Int, block: tuple[Int, Int]) -> tuple[Value, Value, Value]:
            """From scores to weights: the factor for earlier sums, and their peak and squares."""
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
            squares = Variable(0, dtype, width)
            for some in spans(0, block[1], 1, unroll=_KEYS_AT_ONCE):
                line, each = Span(some.start * width, some.width * width), range(some.width)
                weights = maths.exp_nonpositive(scores[line] - concat([base] * some.width))
                factors = zip(*(gates(some.start + n) for n in each), strict=True)
                scores[line] = scoring.cleared(weights, *map(concat, factors))
                total += fold_lanes(weights, Value.__add__, width)
                for weight in split(weights, width) if forms.values else ():
                    squares.set(fma(weight, weight, squares))
            softmax.total += total
            return shrink, maths.exp_nonpositive(peak - base), squares.get()

        for panel in each_panel():
            pack_panel(queries, batch, panel.first, panel.packed, tile)
            for form in codes(forms.keys, sharers):
                if form:
                    copy_elements(scores, panel.packed, size * width)
                    encode_panel(scores, size, CodedPanel(panel.packed, form))
            softmax.save(panel.state)
            for row in loop(value_size):
                panel.sums[Span(row * width, width)] = 0
        for start, block in seen_blocks(length, last_seen(high * width), KEYS):
            these_keys, these_values = (
                View((block, x.shape[-1]), x.strides[-2:], x.at([*batch, start]))
                for x in (keys, values)
            )
            for form in codes(forms.keys, sharers):
                if form:
                    CodedRows(coded_keys, form).encode(these_keys)
            for form in codes(forms.values, sharers):
                if form:
                    _encode_values(these_values, CodedRows(coded_values, form), tile)
            for panel in each_panel():
                last = last_seen(panel.first + width)
                seen = block if last is None else minimum(block, last + 1 - start)
                with when(seen > 0):
                    wanted = [
                        Wanted(keys, KEYS, length),
                        Wanted(values, KEYS, length),
                        Wanted(by_query, high * width, (high - low) * width),
                        *(Wanted(x, low * width, (high - low) * width) for x in out.views[:1]),
                    ]
                    fetch = fetcher(wanted, batch, panel.number - low)
                    for form in codes(forms.keys, sharers):
                        left = CodedRows(coded_keys, form) if form else these_keys
                        for key, totals in panel.scores(left, seen):
                            tile.store(totals, scores + key * width)
                            fetch(start + key, len(totals))
                    with softmax.kept_in(panel.state):
                        shrink, *sizes = weigh(panel.first, (start, seen))
                    for form in codes(forms.values, sharers):
                        if form:
                            weights = CodedPanel(
                                scratch(dtype, CodedPanel.lines(form) * width), form
                            )
                            coarse.store_panel(scores, seen, weights, *sizes)
                            sums = CodedRows(coded_values, form).multiply(value_size, seen, weights)
                        else:
                            sums = _weighted(these_values, seen, scores, tile)
                        panel.add(sums, shrink)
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
