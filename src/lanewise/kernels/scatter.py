"""The kernel behind ScatterElements and ScatterND."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lanewise.dtypes import INT64, UINT64
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    any_lane,
    as_value,
    either,
    grid,
    is_static,
    loop,
    maximum,
    minimum,
    parallel,
    parallel_ranges,
    require,
    scratch,
    spans,
    target,
    volume,
    when,
    where,
)
from lanewise.kernels.folds import Fold
from lanewise.kernels.rows import Row
from lanewise.kernels.views import Fused, View

_MESSAGE = "index {} is out of range for axis {}, which has length {}"
_BATCH, _UNROLL = 128, 4
_WIDE = 16  # the length of a slice from which threads gain by sharing the destinations


class Axis(NamedTuple):
    """An axis of the output that is addressed by indices."""

    number: int
    length: Any  # a size while planning, and an `Int` in the kernel
    stride: Any


def _checked(index: Value, axis: Axis) -> Value:
    index, length = index.astype(INT64), as_value(axis.length).astype(INT64)
    wrapped = index + (index >> 63 & length)
    is_outside = wrapped.view(UINT64) >= length.view(UINT64)
    with when(any_lane(is_outside)):
        for lane in loop(index.lanes):
            require(~is_outside[lane], _MESSAGE, index[lane], axis.number, length)
    return wrapped.astype(target().index)


def check_indices(indices: Row, *, axis: Axis) -> None:
    extremes = Fold(
        lambda dtype, _: (0, 0),
        lambda a, b: (minimum(a[0], b[0]), maximum(a[1], b[1])),
    )
    for extreme in indices.fold_with(extremes, indices):
        _checked(extreme, axis)


def _shares(outer: Sequence[Int], work: Int, parts: Int) -> Iterator[tuple[list[Int], Int, Int]]:
    """Threads take whole outer positions or, given several `parts`, a range of those each."""
    if is_static(parts, 1):
        for index in parallel(outer, work):
            yield index, 0, 1
        return
    for first, last in parallel_ranges(parts, work // parts):
        yield [0] * len(outer), first, last


def _points(
    out: Pointer,
    index: Sequence[Int],
    indices: Sequence[Fused],
    updates: Fused,
    axes: Sequence[Axis],
    combine: Callable[[Value, Value], Value] | None,
) -> None:
    """Updates of single elements. A batch's offsets are checked and computed in the lanes first."""
    length, lanes, word = updates.shape[len(index)], target().lanes(INT64), target().index
    offsets = scratch(word, _BATCH)
    for start in loop(0, length, _BATCH):
        count = minimum(length - start, _BATCH)
        for span in spans(0, count, lanes):
            given = [listing[*index, span.at(start + span.start)] for listing in indices]
            offset = as_value(0)
            for place, axis in zip(given, axes, strict=True):
                offset += _checked(span.keep(place, 0), axis) * axis.stride
            offsets[span] = offset
        whole = count & -_UNROLL
        for first, stop, unroll in ((0, whole, _UNROLL), (whole, count, 1)):
            for group in loop(first, stop, unroll):
                for at in (group + n for n in range(unroll)):
                    there, new = out + offsets[at], updates[*index, start + at]
                    there[0] = combine(there[0], new) if combine else new


def scatter(
    out: View,
    indices: Sequence[Fused],
    updates: Fused,
    axes: Sequence[Axis],
    threads: Int,
    *,
    ranks: Sequence[int],
    combine: Callable[[Value, Value], Value] | None,
) -> None:
    """Apply the updates in order. All operands have their shape: [*outer, *listed, *inner].

    Only updates that differ in `listed` may meet. `out` has no stride along those axes: there,
    each of the `indices` gives a position along one of the `axes`.
    """
    outer, listed = updates.shape[: ranks[0]], updates.shape[ranks[0] : sum(ranks)]
    *inner, width = updates.shape[sum(ranks) :]
    lanes = target().lanes(out.dtype)
    if isinstance(width, int):
        lanes = min(lanes, 1 << (width - 1).bit_length())
    repeated = all(is_static(leaf.strides[-1], 0) for i in indices for leaf in i.leaves)
    alone = is_static(volume(outer), 1) and bool(axes) and not is_static(width, 1)
    parts = where(as_value(width) >= _WIDE, threads, 1) if alone and target().threaded else 1

    for index, first, last in _shares(outer, volume(updates.shape[ranks[0] :]) * 2, parts):
        # Each thread looks at every update, and applies those that land in its own range.
        owned = [axes[0].length * part // parts for part in (first, last)] if alone else []

        def destination(at: Sequence[Int]) -> Iterator[Pointer]:
            places = [_checked(i[at], axis) for i, axis in zip(indices, axes, strict=True)]
            pointer = out.at(at[:-1])
            for place, axis in zip(places, axes, strict=True):
                pointer += place * axis.stride
            with when((places[0] >= owned[0]) & (places[0] < owned[1]) if owned else True):
                yield pointer

        def apply(row: Pointer, at: Sequence[Int], span: Span) -> None:
            there, new = View((width,), out.strides[-1:], row), updates[*at, span]
            there[span] = combine(there[span], new) if combine else new

        if is_static(volume([*inner, width]), 1) and not is_static(listed[-1], 1) and axes:
            for rest in grid(listed[:-1]):
                _points(out.at(index), [*index, *rest], indices, updates, axes, combine)
            continue
        for rest in grid([*listed, *inner]):
            at = [*index, *rest]
            if repeated:
                for row in destination([*at, 0]):
                    for span in spans(0, width, lanes):
                        apply(row, at, span)
                continue
            # Indices that were repeated along the last axis and then stored are common.
            for span in spans(0, width, lanes):
                (listing,) = indices
                differ = any_lane((listing[*at, span] != listing[*at, span.start]) & span.mask)
                for one_by_one in either(differ):
                    count = span.width if span.count is None else span.count
                    for column in loop(span.start, span.start + (count if one_by_one else 1)):
                        for row in destination([*at, column]):
                            apply(row, at, Span(column, 1) if one_by_one else span)
