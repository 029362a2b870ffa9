"""Attention for few queries on many keys, as in decoding.

Reading the keys and values is most of the work. So all the queries of a group of heads, its rows,
share one read, and so does the copy of a past into its present. A task is a fixed stretch of keys
with a softmax of its own, and a last pass joins the tasks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    ceil_div,
    clamp,
    fma,
    fold_lanes,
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
    when,
    where,
)
from lanewise.jit.memory import finish_streams
from lanewise.kernels.attention.past import Lines, Past, copy_line, copy_lines
from lanewise.kernels.attention.scoring import Adjustments, Scoring, base_of, causal_offset
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, View

TASK_KEYS = 256
_MOST_ROWS = 48  # that share one turning of the keys; their scores lie on the stack
_TILE_ROWS = 6  # that share one load of the values
_LEAST_TERMS = 8  # that a score takes on between its load and its store


def state_size(value_size: int, lanes: int) -> int:
    """What a task keeps for a row: its peak in every lane, totals by lane, and weighted sums."""
    return (2 + -(-value_size // lanes)) * lanes


@dataclass(frozen=True)
class _Stretch:
    """A task's keys or values. The first `old` of them lie in the `past`."""

    present: Lines
    past: Lines | None = None
    old: Int = 0

    def line(self, number: Int) -> Pointer:
        here = self.present.line(number)
        if self.past is None:
            return here
        there = self.past.line(number)
        return Pointer(where(number < self.old, there.address, here.address), here.dtype)

    def move(self, number: Int, is_due: Value | bool) -> None:
        """Copy a line to the present, while the cache holds it."""
        if self.past is not None:
            with when(as_value(is_due) & (number < self.old)):
                copy_line(self.present, self.past, number, streams=True)


def _fetch_ahead(line: Pointer, span: Span) -> None:
    if caches := target().caches:
        item = line.dtype.itemsize
        for offset in range(0, span.width * item, caches.line):
            (line + (span.start + (caches.page + offset) // item)).prefetch()


def _score(
    queries: Lines, rows: Int, keys: _Stretch, count: Int, scores: Lines, moves: Value | bool
) -> None:
    """Lanes run along the keys. A square of them is turned in registers, and meets every row."""
    dtype = scores.start.dtype
    lanes = target().lanes(dtype)
    for first in loop(0, count, lanes):
        lines, place = (
            [keys.line(minimum(first + n, count - 1)) for n in range(lanes)],
            Span(first, lanes),
        )
        for row in loop(rows):
            scores.line(row)[place] = 0
        for span in spans(0, queries.size, lanes, unroll=max(_LEAST_TERMS // lanes, 1)):
            for line in lines:
                _fetch_ahead(line, span)
            squares = zip(*(split(line[span].astype(dtype), lanes) for line in lines), strict=True)
            turned = [column for square in squares for column in transpose(square)]
            del turned[span.width if span.count is None else queries.size % lanes :]
            for row in loop(rows):
                query = queries.line(row) + span.start
                # Two chains, so that fewer rows need to be in flight.
                totals = [scores.line(row)[place], turned[0] * query[0]]
                for n, column in enumerate(turned[1:], 1):
                    totals[1 - n % 2] = fma(column, query[n], totals[1 - n % 2])
                scores.line(row)[place] = totals[0] + totals[1]
        for number in loop(first, minimum(first + lanes, count)) if keys.past else ():
            keys.move(number, moves)


def _heights(rows: Int, group: Int) -> Sequence[int]:
    """Of the register tiles that are compiled, from the lowest."""
    if isinstance(rows, int):
        return [-(-rows // -(-rows // _TILE_ROWS))]
    step = 3 if isinstance(group, int) and group % 3 == 0 else 2
    return range(step, _TILE_ROWS + 1, step)


def _fitting(heights: Sequence[int], rows: Int) -> Iterator[int]:
    """Branch to the lowest height that covers `rows`."""
    for lower, height in zip((0, *heights), heights, strict=False):
        with when(len(heights) == 1 or (rows > lower) & (rows <= height)):
            yield height


def _mix(
    weights: Lines,
    rows: Int,
    heights: Sequence[int],
    values: _Stretch,
    count: Int,
    sums: Lines,
    moves: Value | bool,
) -> None:
    """Lanes run along the values. A tile that reaches past the last row repeats it."""
    dtype, on = sums.start.dtype, target()
    for first in loop(0, rows, heights[-1]):
        for height in _fitting(heights, minimum(rows - first, heights[-1])):
            numbers = [minimum(first + n, rows - 1) for n in range(height)]
            left = [weights.line(number) for number in numbers]
            for span in spans(0, sums.size, on.lanes(dtype), unroll=4 if on.registers >= 32 else 2):
                totals = [Variable(0, dtype, span.width) for _ in numbers]
                is_first = as_value(moves) & (first + span.start == 0)
                for key in loop(count):
                    _fetch_ahead(line := values.line(key), span)
                    value = line[span].astype(dtype)
                    for row, total in zip(left, totals, strict=True):
                        total.set(fma(value, row[key], total))
                    values.move(key, is_first)
                for number, total in zip(numbers, totals, strict=True):
                    sums.line(number)[Span(span.start, span.width)] = total


def _weigh(
    line: Pointer,
    count: Int,
    state: Pointer,
    scored: Callable[[Value, Span], Value],
    gated: Callable[[Value, Span], Value],
) -> None:
    """From a row's products to its weights."""
    lanes = target().lanes(line.dtype)
    peak, total = (Variable(start, line.dtype, lanes) for start in (-math.inf, 0))
    for span in spans(0, count, lanes):
        whole = Span(span.start, lanes)
        line[whole] = score = span.keep(scored(line[whole], span), -math.inf)
        peak.set(maximum(peak, score))
    state[Span(0, lanes)] = highest = fold_lanes(peak.get(), maximum)
    for span in spans(0, count, lanes):
        whole = Span(span.start, lanes)
        weights = maths.exp_nonpositive(line[whole] - base_of(highest))
        line[whole] = gated(weights, span)
        total += weights
    state[Span(lanes, lanes)] = total


def _join(states: Lines, tasks: Int, out: Fused, index: Sequence[Int], scoring: Scoring) -> None:
    dtype, size = states.start.dtype, states.size
    lanes = target().lanes(dtype)
    peak, total = (Variable(start, dtype, lanes) for start in (-math.inf, 0))
    joined = scratch(dtype, size)
    for span in spans(0, size, lanes):
        joined[span] = 0
    for task in loop(tasks):
        peak.set(maximum(peak, states.line(task)[Span(0, lanes)]))
    for task in loop(tasks):
        state = states.line(task)
        shrink = maths.exp_nonpositive(state[Span(0, lanes)] - base_of(peak.get()))
        total.set(fma(state[Span(lanes, lanes)], shrink, total))
        for span in spans(0, size, lanes):
            joined[span] = fma((state + 2 * lanes)[span], scoring.cleared(shrink), joined[span])
    scale = scoring.share(fold_lanes(total.get(), Value.__add__))
    for span in spans(0, size, lanes):
        out[*index, span] = joined[span] * scale


def _lanes_up_to(last: Value, lanes: int) -> Value:
    return Span(0, lanes, clamp(last + 1, 0, lanes)).mask


def _open_axes(queries: Any, *_: Any, **__: Any) -> OpenAxes:
    """The batch, and the keys. The rows and the size of a head are fixed."""
    rank = len(queries.shape) - 3
    batch, and_keys, of_scores = range(rank), range(rank + 1), [*range(rank), rank + 2]
    ranges = batch, and_keys, and_keys, and_keys, of_scores, of_scores, batch, and_keys, batch
    return dict(enumerate(ranges))


@open_sizes(_open_axes)
def attention_of_few(
    queries: View,
    keys: View,
    values: View,
    past: Past | None,
    adjustments: Adjustments,
    gate: Fused | None,
    offsets: Fused | None,
    states: View,
    out: Fused,
    *,
    scoring: Scoring,
    window: int,
) -> None:
    """`queries`, `out` and the scores' operands are [*batch, group, query, last axis].

    Query i sees the keys up to i + offsets[batch]; with a `window`, only so many of them.
    `states` is [*batch, task, row, `state_size`].
    """
    *batch_shape, group, count, size = queries.shape
    length, value_size, dtype = keys.shape[-2], values.shape[-1], states.dtype
    assert isinstance(size, int) and isinstance(value_size, int)
    rows, lanes, tasks = group * count, target().lanes(dtype), ceil_div(length, TASK_KEYS)
    most = _MOST_ROWS if target().threaded else _TILE_ROWS
    most = min(rows, most) if isinstance(rows, int) else most

    def seen_range(batch: Sequence[Int]) -> tuple[Value | None, Int, Int]:
        """The offset, and the keys that any query sees."""
        if (offset := causal_offset(offsets, batch, length + count + window)) is None:
            return None, 0, length
        low = clamp(offset + 1 - window, 0, length) if window else 0
        return offset, low, clamp(offset + count, 0, length)

    def stretches(batch: Sequence[Int], start: Int, seen: Int) -> Iterator[_Stretch]:
        """What cannot be moved on the way, or is not read at all, is copied now."""
        presents = [Lines.of(x, batch, start) for x in (keys, values)]
        if past is None:
            yield from map(_Stretch, presents)
            return
        kept = minimum(past.length(batch) - start, TASK_KEYS)
        for present, x in zip(presents, (past.keys, past.values), strict=True):
            lines, old = Lines.of(x, batch, start), where(present.can_stream(), seen, 0)
            copy_lines(present, lines, old, kept, streams=False)
            yield _Stretch(present, lines, minimum(old, kept))

    cost = minimum(length, TASK_KEYS) * (size + value_size) * (2 + rows // 4)
    for *batch, task in parallel([*batch_shape, tasks], cost):
        # The rows of scores are a little apart, so that they fall into different sets of the cache.
        packed, scores = (Lines(scratch(dtype, most * n), n, n) for n in (size, TASK_KEYS + lanes))
        (offset, low, high), start = seen_range(batch), task * TASK_KEYS
        seen = where(start + TASK_KEYS > low, clamp(as_value(high - start), 0, TASK_KEYS), 0)
        these_keys, these_values = stretches(batch, start, seen)
        for first in loop(0, where(seen > 0, rows, 0), most):
            present = rows if is_static(rows, most) else minimum(rows - first, most)
            for n in loop(present):
                index = *batch, (first + n) // count, (first + n) % count
                for span in spans(0, size, lanes):
                    packed.line(n)[span] = queries[*index, span]
            _score(packed, present, these_keys, seen, scores, first == 0)
            for n in loop(present):
                index = *batch, (first + n) // count, (first + n) % count

                def scored(product: Value, span: Span) -> Value:
                    score, place = scoring(product), span.at(start + span.start)
                    for function, x in adjustments:
                        score = function(score, *([x[*index, place]] if x else []))
                    if offset is None:
                        return score
                    newest = offset + index[-1] - place.start
                    if window:
                        score = where(_lanes_up_to(newest - window, lanes), -math.inf, score)
                    return where(_lanes_up_to(newest, lanes), score, -math.inf)

                def gated(weights: Value, span: Span) -> Value:
                    place = span.at(start + span.start)
                    return scoring.cleared(weights, gate[*index, place] if gate else None)

                _weigh(scores.line(n), seen, states.at([*batch, task, first + n]), scored, gated)
            sums = Lines(
                states.at([*batch, task, first, 2 * lanes]), states.strides[-2], value_size
            )
            _mix(scores, present, _heights(present, group), these_values, seen, sums, first == 0)
        if past:
            finish_streams()

    for *batch, member, query in parallel([*batch_shape, group, count], tasks * 2 * value_size):
        _, low, high = seen_range(batch)
        first = low // TASK_KEYS
        own = Lines(
            states.at([*batch, first, member * count + query]), states.strides[-3], value_size
        )
        _join(own, ceil_div(high, TASK_KEYS) - first, out, (*batch, member, query), scoring)
