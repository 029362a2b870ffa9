"""Attention for few queries on many keys, as in decoding.

Reading the keys and values is most of the work. So all the queries of a group of heads, its rows,
share one read, and so does the copy of a past into its present. Lanes run along the keys, which
are turned a block at a time. A task is a fixed stretch of keys, and a last pass joins the tasks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lanewise.dtypes import UINT8, DType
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
    target,
    transpose,
    when,
    where,
)
from lanewise.jit.memory import finish_streams
from lanewise.kernels.attention.past import Lines, Past, copy_lines
from lanewise.kernels.attention.scoring import Adjustments, Scoring, causal_offset
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, View

TASK_KEYS = 256
_BLOCK_BYTES = 32 * 1024  # of turned keys, which stay in the first-level cache
_MOST_ROWS = 6  # of a register tile


def state_size(value_size: int, lanes: int) -> int:
    """What a task keeps for a row: its peak in every lane, totals by lane, and weighted sums."""
    return (2 + ceil_div(value_size, lanes)) * lanes  # type: ignore[return-value]


class _State(NamedTuple):
    peak: Pointer
    totals: Pointer
    sums: Pointer

    @classmethod
    def at(cls, memory: Pointer) -> "_State":
        return cls(*(memory + n * target().lanes(memory.dtype) for n in range(3)))


@dataclass(frozen=True)
class _Cut:
    """How the rows and keys are cut to fit the registers and the cache."""

    lanes: int
    vectors: int  # of a register tile
    heights: tuple[int, ...]  # that are compiled, from the lowest
    block: int

    @classmethod
    def of(cls, dtype: DType, group: Int, count: Int, size: int) -> "_Cut":
        on = target()
        lanes, vectors = on.lanes(dtype), 4 if on.registers >= 32 else 2
        if isinstance(rows := group * count, int):
            heights: Sequence[int] = [-(-rows // -(-rows // _MOST_ROWS))]
        else:
            step = 3 if isinstance(group, int) and group % 3 == 0 else 2
            heights = range(step, _MOST_ROWS + 1, step)
        fitting = 1 << (_BLOCK_BYTES // (size * dtype.itemsize)).bit_length() - 1
        block = max(min(fitting, TASK_KEYS) if on.caches else 0, lanes * vectors)
        return cls(lanes, vectors, tuple(heights), block)

    def fitting(self, rows: Int) -> Iterator[int]:
        """Branch to the lowest height that covers `rows`."""
        for lower, height in zip((0, *self.heights), self.heights, strict=False):
            with when(len(self.heights) == 1 or (rows > lower) & (rows <= height)):
                yield height


class _Prefetcher:
    """Fetches the next block at an even pace through all the work on this one."""

    def __init__(self, streams: Sequence[Lines], keys: Int, turns: Int) -> None:
        longest = max(x.size * x.start.dtype.itemsize for x in streams)
        are_dense: Value | bool = True
        for x in streams:
            are_dense &= x.stride == x.size
        self._starts, self._done = [x.start.view(UINT8) for x in streams], Variable(0)
        self._pace = where(are_dense, ceil_div(keys * longest, turns), 0)

    def __call__(self, turns: int = 1) -> None:
        for _ in range(turns if target().caches else 0):
            for start in self._starts:
                (start + self._done).prefetch(level=2)
            self._done += self._pace


def _products(
    rows: Sequence[Pointer], depth: Int, right: Lines, span: Span, fetch: Callable[[], None]
) -> list[Value]:
    totals = [Variable(0, rows[0].dtype, span.width) for _ in rows]
    for step in loop(depth):
        line = right.line(step)[span]
        for row, total in zip(rows, totals, strict=True):
            total.set(fma(line, row[step], total))
        fetch()
    return [total.get() for total in totals]


def _turn(keys: Lines, first: Int, count: Int, into: Lines, fetch: _Prefetcher) -> None:
    """One vector's worth of keys. Past `count`, the last one is repeated."""
    lanes = target().lanes(into.start.dtype)
    lines = [keys.line(minimum(first + n, count - 1)) for n in range(lanes)]
    for span in spans(0, keys.size, lanes):
        for number, vector in enumerate(transpose([line[span] for line in lines])):
            into.line(span.start + number)[Span(first, lanes)] = vector
        fetch(lanes // 2)


def _factors(peak: Value, earlier: Value, scoring: Scoring) -> tuple[Value, Value, Value]:
    """What to subtract from scores, and the factors for a total and sums of an `earlier` peak."""
    base = where(peak == -math.inf, 0, peak)
    shrink = maths.exp_nonpositive(earlier - base)
    return base, shrink, _cleared(shrink, scoring)


def _cleared(weight: Value, scoring: Scoring) -> Value:
    """What values are multiplied by. The total keeps any NaN, to tell of it at the end."""
    return where(weight >= 0, weight, 0) if scoring.clears_nan else weight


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
    rows, cut = group * count, _Cut.of(dtype, group, count, size)
    lanes, tallest, whole = cut.lanes, cut.heights[-1], Span(0, cut.lanes)
    tasks, tiles = ceil_div(length, TASK_KEYS), ceil_div(rows, tallest)

    def seen_range(batch: Sequence[Int]) -> tuple[Value | None, Int, Int]:
        """The offset, and the keys that any query sees."""
        if (offset := causal_offset(offsets, batch, length + count + window)) is None:
            return None, 0, length
        low = clamp(offset + 1 - window, 0, length) if window else 0
        return offset, low, clamp(offset + count, 0, length)

    cost = minimum(length, TASK_KEYS) * (size + value_size) * (2 + rows // 4)
    for *batch, task in parallel([*batch_shape, tasks], cost):
        turned = Lines(scratch(dtype, ceil_div(size, lanes) * lanes * cut.block), cut.block, size)  # type: ignore[arg-type]
        packed, scores, sums = (
            Lines(scratch(dtype, tallest * n), n, n)
            for n in (size, cut.block, state_size(value_size, lanes))
        )
        shrinks = scratch(dtype, tallest)
        offset, low, high = seen_range(batch)
        kept = past.length(batch) if past else 0

        def weigh(row: Int, line: Pointer, start: Int, seen: Int) -> Value:
            """From a row's products to its weights. Gives the factor for its earlier sums."""
            index, state = (
                (*batch, row // count, row % count),
                _State.at(states.at([*batch, task, row])),
            )
            peak = Variable(earlier := state.peak[whole])
            for span in spans(0, seen, lanes):
                score = scoring(line[Span(span.start, lanes)])
                for function, x in adjustments:
                    score = function(
                        score, *([x[*index, span.at(start + span.start)]] if x else [])
                    )
                if offset is not None:
                    newest = offset + index[-1] - start - span.start
                    score = where(_lanes_up_to(newest, lanes), score, -math.inf)
                    if window:
                        score = where(_lanes_up_to(newest - window, lanes), -math.inf, score)
                line[Span(span.start, lanes)] = score = span.keep(score, -math.inf)
                peak.set(maximum(peak, score))
            state.peak[whole] = highest = fold_lanes(peak.get(), maximum).broadcast(lanes)
            base, shrink, factor = _factors(highest, earlier, scoring)
            total = Variable(0, dtype, lanes)
            for span in spans(0, seen, lanes):
                weights = maths.exp_nonpositive(line[Span(span.start, lanes)] - base)
                total += weights
                if gate:
                    weights *= gate[*index, span.at(start + span.start)]
                line[Span(span.start, lanes)] = _cleared(weights, scoring)
            state.totals[whole] = fma(state.totals[whole], shrink, total)
            return factor[0]

        def attend_tile(first: Int, v: Lines, start: Int, seen: Int, fetch: _Prefetcher) -> None:
            present = minimum(rows - first, tallest)
            for n in loop(tallest):
                row = minimum(first + n, rows - 1)
                for span in spans(0, size, lanes):
                    packed.line(n)[span] = queries[*batch, row // count, row % count, span]
            for height in cut.fitting(present):
                left = [packed.line(n) for n in range(height)]
                for vectors in spans(0, ceil_div(seen, lanes), 1, unroll=cut.vectors):
                    span = Span(vectors.start * lanes, vectors.width * lanes)
                    for n, total in enumerate(_products(left, size, turned, span, fetch)):
                        scores.line(n)[span] = total
            for n in loop(present):
                shrinks[n] = weigh(first + n, scores.line(n), start, seen)
            for height in cut.fitting(present):
                left = [scores.line(n) for n in range(height)]
                for span in spans(0, value_size, lanes, unroll=cut.vectors):
                    for n, total in enumerate(_products(left, seen, v, span, fetch)):
                        sums.line(n)[Span(span.start, span.width)] = total
            for n in loop(present):
                state = _State.at(states.at([*batch, task, first + n]))
                for span in spans(0, value_size, lanes):
                    state.sums[span] = fma(state.sums[span], shrinks[n], sums.line(n)[span])

        for row in loop(where(task * TASK_KEYS < high, rows, 0)):
            memory = states.at([*batch, task, row])
            for position in loop(0, state_size(value_size, lanes), lanes):
                memory[whole.at(position)] = 0
            memory[whole] = -math.inf
        end = minimum((task + 1) * TASK_KEYS, maximum(high, kept))
        for start in loop(task * TASK_KEYS, end, cut.block):
            stop = minimum(start + cut.block, end)
            seen = where(stop > low, maximum(minimum(stop, high) - start, 0), 0)
            here = presents = [Lines.of(x, batch, start) for x in (keys, values)]
            if past:
                olds = [Lines.of(x, batch, start) for x in past[:2]]
                # The block with the first new key, and one that nobody sees, are copied first.
                is_old = (stop <= kept) & (seen == stop - start)
                for into, old in zip(presents, olds, strict=True):
                    copy_lines(into, old, 0, where(is_old, 0, minimum(stop, kept) - start), False)
                here = [_chosen(is_old, *pair) for pair in zip(olds, presents, strict=True)]
            steps = seen * (size + value_size) // (lanes * cut.vectors)
            turns = maximum(steps * tiles + seen * size // (2 * lanes), 1)
            sources = past[:2] if past else (keys, values)
            fetch = _Prefetcher(
                *_next_block(sources, batch, stop, kept if past else high, cut), turns
            )
            for first in loop(0, seen, lanes):
                _turn(here[0], first, seen, turned, fetch)
                for into, old in zip(presents, olds, strict=True) if past else ():
                    last = where(is_old, minimum(first + lanes, seen), 0)
                    copy_lines(into, old, first, last, into.can_stream())
            with when(seen > 0):
                for first in loop(0, rows, tallest):
                    attend_tile(first, here[1], start, seen, fetch)
        if past:
            finish_streams()

    for *batch, member, query in parallel([*batch_shape, group, count], tasks * 2 * value_size):
        row, peak = member * count + query, Variable(-math.inf, dtype, lanes)
        joined, total = scratch(dtype, value_size), Variable(0, dtype, lanes)
        for span in spans(0, value_size, lanes):
            joined[span] = 0
        busy = ceil_div(seen_range(batch)[2], TASK_KEYS)
        for task in loop(busy):
            peak.set(maximum(peak, states[*batch, task, row, whole]))
        for task in loop(busy):
            state = _State.at(states.at([*batch, task, row]))
            _, shrink, factor = _factors(peak.get(), state.peak[whole], scoring)
            total.set(fma(state.totals[whole], shrink, total))
            for span in spans(0, value_size, lanes):
                joined[span] = fma(state.sums[span], factor, joined[span])
        weight = fold_lanes(total.get(), Value.__add__)
        scale = where(
            weight > 0 if scoring.clears_nan else weight != 0, 1 / weight, scoring.unseeing
        )
        for span in spans(0, value_size, lanes):
            out[*batch, member, query, span] = joined[span] * scale


def _lanes_up_to(last: Value, lanes: int) -> Value:
    return Span(0, lanes, clamp(last + 1, 0, lanes)).mask


def _chosen(condition: Value | bool, a: Lines, b: Lines) -> Lines:
    start = Pointer(where(condition, a.start.address, b.start.address), a.start.dtype)
    is_same = isinstance(a.stride, int) and is_static(b.stride, a.stride)
    return Lines(start, a.stride if is_same else where(condition, a.stride, b.stride), a.size)


def _next_block(
    sources: Sequence[View], batch: Sequence[Int], stop: Int, length: Int, cut: _Cut
) -> tuple[list[Lines], Int]:
    """The block that follows in this head or else starts the next one, and its count of keys."""
    goes_on = as_value(stop < length)
    head, first = batch[-1] + where(goes_on, 0, 1), where(goes_on, stop, 0)
    count = where(head < sources[0].shape[-3], minimum(length - first, cut.block), 0)
    return [Lines.of(x, [*batch[:-1], head], first) for x in sources], count
