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
    parallel,
    parallel_ranges,
    require,
    spans,
    target,
    volume,
    when,
    where,
)
from lanewise.kernels.folds import LARGEST, SMALLEST, Fold
from lanewise.kernels.rows import Row
from lanewise.kernels.views import Fused, View

_MESSAGE = "index {} is out of range for axis {}, which has length {}"
_WIDE = 16  # the length of a slice from which threads gain by sharing the destinations


class Axis(NamedTuple):
    """An axis of the output that is addressed by indices."""

    number: int
    length: Any  # a size while planning, and an `Int` in the kernel
    stride: Any


def _checked(index: Value, axis: Axis) -> Value:
    index, length = index.astype(INT64), as_value(axis.length).astype(INT64)
    wrapped = index + (index >> 63 & length)
    require(wrapped.view(UINT64) < length.view(UINT64), _MESSAGE, index, axis.number, length)
    return wrapped.astype(target().index)


def check_indices(indices: Row, *, axis: Axis) -> None:
    extremes = Fold(
        lambda dtype, _: (0, 0),
        lambda a, b: (*SMALLEST.merge(a[:1], b[:1]), *LARGEST.merge(a[1:], b[1:])),
    )
    for extreme in indices.fold_with(extremes, indices):
        for lane in loop(extreme.lanes):
            _checked(extreme[lane], axis)


def _shares(outer: Sequence[Int], work: Int, parts: Int) -> Iterator[tuple[list[Int], Int, Int]]:
    """Threads take whole outer positions or, given several `parts`, a range of those each."""
    if is_static(parts, 1):
        for index in parallel(outer, work):
            yield index, 0, 1
        return
    for first, last in parallel_ranges(parts, work // parts):
        yield [0] * len(outer), first, last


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
