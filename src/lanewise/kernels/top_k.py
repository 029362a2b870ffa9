"""The best k elements of each row.

A sample of the row gives a bar that k elements are sure to reach. One scan then collects those
that do. Whenever they fill their room they are sorted and cut to k, which raises the bar.
"""

from collections.abc import Callable

from lanewise.dtypes import INT32, INT64, UINT64
from lanewise.jit import (
    Int,
    Span,
    Value,
    Variable,
    as_value,
    call,
    ceil_div,
    clamp,
    either,
    is_static,
    loop,
    mask_bits,
    maximum,
    parallel,
    repeat,
    spans,
    target,
    when,
    where,
    worker,
)
from lanewise.kernels.folds import leaders
from lanewise.kernels.rows import Row
from lanewise.kernels.sorting import MOST_UNIT, Items, key_dtype, key_of, packed, position_in
from lanewise.kernels.views import Fused, View

_MOST_STEP = 64  # elements that the scan tests at once
_MOST_SAMPLES = 64  # for each group
_LEAST_ROOM = 2 * MOST_UNIT
SLACK = _LEAST_ROOM + _MOST_STEP + 2 * MOST_UNIT  # items that a workspace needs beyond 2k


def _sample(
    keys: Callable[[Span], Value], start: Int, stop: Int, groups: Int, items: Items
) -> None:
    """The maxima of disjoint groups, which are spread over the row from its end backwards."""
    rounds = (stop - start) // groups
    step, unit = groups * ceil_div(rounds, _MOST_SAMPLES), items.unit
    for group in loop(0, groups, unit):
        last = stop - unit - group
        best = Variable(keys(Span(last, unit)))
        for back in loop(step, last - start + 1, step):
            best.set(maximum(best, keys(Span(last - back, unit))))
        items.put(Span(group, unit), best.get(), as_value(0))


def _select(
    keys: Callable[[Span], Value], start: Int, stop: Int, k: Int, items: Items, bar: Variable
) -> None:
    """Leave the best `k` positions between `start` and `stop` at the front of `items`."""
    unit, step = items.unit, min(_MOST_STEP, 4 * target().lanes(bar.dtype))
    room = 2 * k + _LEAST_ROOM
    count, position, kept = Variable(0), Variable(start), Variable(0)
    for is_short in either(stop - start <= room):
        if is_short:
            is_rising = keys(Span(stop - 1, 1)) > keys(Span(start, 1))  # then it is read backwards
            for span in spans(0, stop - start, unit):
                backwards = stop - span.start - span.width if span.count is None else start
                there = span.at(where(is_rising, backwards, start + span.start))
                items.put(span, keys(there), there.positions())
            count.set(stop - start)
            position.set(stop)
        else:
            count.set((2 * k + (unit - 1)) & -unit)
            _sample(keys, start, stop, count.get(), items)
    with repeat() as finish:
        items.sort(count.get())
        worst = items.key(k - 1)
        # A later element that ties with one that is kept loses to it.
        with when((position >= stop) | ((kept > 0) & (worst == bar.dtype.largest))):
            finish()
        bar.set(where(kept > 0, worst + 1, worst))
        count.set(kept)
        kept.set(k)
        with repeat(lambda: (position < stop) & (count < room)):
            bits, first = Variable(0, UINT64), position.get()
            for is_whole in either(first + step <= stop):
                span = Span(first, step, None if is_whole else stop - first)
                bits.set(mask_bits((keys(span) >= bar) & span.mask))
            with repeat(lambda: bits != 0):
                lane = call("llvm.cttz", UINT64, 1, bits, as_value(True)).astype(first.dtype)
                items.put(Span(count.get(), 1), keys(Span(first + lane, 1)), first + lane)
                count += 1
                bits.set(bits & (bits - 1))
            position += step


def few(x: Row, *places: Row, largest: bool) -> None:
    """The indices of the few best, each kept in a register."""
    items = x.map(
        lambda v, at: packed(key_of(v, largest=largest), at), x.positions(INT32), dtype=INT64
    )
    best = items.fold_with(leaders(len(places)), *[items] * (len(places) - 1))
    for place, item in zip(places, best, strict=True):
        place.put(position_in(item))


def top_k(
    x: Fused | View,
    origins: View | None,
    values: Fused,
    indices: Fused,
    workspace: View,
    *,
    largest: bool,
) -> None:
    """The outputs are [..., pieces, k]: the best of each of so many equal parts of a row.

    `origins` holds the index to report for each element, if that is not its position.
    """
    *outer, pieces, k = values.shape
    length, dtype = x.shape[-1], key_dtype(x.dtype)
    share = length // pieces
    for *row, piece in parallel([*outer, pieces], share + 32 * k + 256):
        items = Items(workspace, [worker()], dtype)
        start: Int = 0
        stop = length
        if not is_static(pieces, 1):
            start, stop = piece * share, where(piece == pieces - 1, length, (piece + 1) * share)

        def keys(span: Span) -> Value:
            return key_of(x[*row, span], largest=largest)

        _select(keys, start, stop, k, items, Variable(0, dtype))
        for place in loop(k):
            # The limit only matters if another thread changes `x` while it is being read.
            position = clamp(items.position(place), 0, length - 1)
            values[*row, piece, place] = x[*row, position]
            indices[*row, piece, place] = position if origins is None else origins[*row, position]
