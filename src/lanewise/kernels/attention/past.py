"""Moves the past of a cache into a longer present."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lanewise.dtypes import INT64, integer
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    as_value,
    ceil_div,
    clamp,
    either,
    loop,
    minimum,
    parallel,
    spans,
    target,
)
from lanewise.jit.memory import finish_streams
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, View

_TASK_ROWS = 256


class Past(NamedTuple):
    keys: View  # [*batch, length, size]
    values: View
    lengths: Fused | None  # [*batch], where only so many positions count

    def length(self, batch: Sequence[Int]) -> Int:
        most = self.keys.shape[-2]
        if self.lengths is None:
            return most
        return clamp(self.lengths[batch], 0, as_value(most).astype(INT64)).astype(target().index)


class Lines(NamedTuple):
    """Keys or values of one head, from some position on."""

    start: Pointer
    stride: Int
    size: int

    @classmethod
    def of(cls, x: View, batch: Sequence[Int], first: Int) -> "Lines":
        assert isinstance(x.shape[-1], int)
        return cls(x.at([*batch, first]), x.strides[-2], x.shape[-1])

    def line(self, number: Int) -> Pointer:
        return self.start + number * self.stride

    def can_stream(self) -> Value | bool:
        """Whether every line is made of whole, aligned vectors."""
        on, item = target(), self.start.dtype.itemsize
        if not (on.caches and on.vector_bytes) or self.size * item % on.vector_bytes:
            return False
        places = self.start.address.converted("ptrtoint", on.index) | self.stride * item
        return places & (on.vector_bytes - 1) == 0


def copy_line(into: Lines, given: Lines, number: Int, *, streams: bool) -> None:
    """What `streams` goes past the caches, which saves reading the memory that it replaces."""
    bits = integer(8 * given.start.dtype.itemsize)
    source, place = given.line(number).view(bits), into.line(number).view(bits)
    lanes = target().lanes(bits)
    if not streams:
        for span in spans(0, given.size, lanes, unroll=4):
            place[span] = source[span]
    elif into.can_stream() is not False:
        for start in range(0, given.size, lanes):
            (place + start).stream(source[Span(start, lanes)])


def copy_lines(into: Lines, given: Lines, first: Int, stop: Int, *, streams: Value | bool) -> None:
    for does_stream in either(streams):
        for number in loop(first, stop):
            copy_line(into, given, number, streams=does_stream)


def _open_axes(present: Any, *_: Any) -> OpenAxes:
    """All but the size of a head."""
    return dict.fromkeys(range(3), range(present.tensor.rank - 1))


@open_sizes(_open_axes)
def copy_past(keys: View, values: View, past: Past) -> None:
    *batch_shape, most, size = past.keys.shape
    cost = minimum(most, _TASK_ROWS) * size * 2
    for *batch, task in parallel([*batch_shape, ceil_div(most, _TASK_ROWS)], cost):
        first = task * _TASK_ROWS
        stop = minimum(first + _TASK_ROWS, past.length(batch))
        for present, old in (keys, past.keys), (values, past.values):
            into = Lines.of(present, batch, 0)
            copy_lines(into, Lines.of(old, batch, 0), first, stop, streams=into.can_stream())
        finish_streams()


@open_sizes(_open_axes)
def write_after_past(present: View, new: Fused, starts: Fused, longest: Int) -> None:
    """All that a past of at most `longest` leaves: `new` from each start, and zeros around it."""
    *batch_shape, length, size = present.shape
    count = new.shape[-2]
    for batch in parallel(batch_shape, count * size):
        start = clamp(starts[batch], 0, as_value(length).astype(INT64)).astype(target().index)
        for position in loop(minimum(start, longest), length):
            for is_new in either((position >= start) & (position < start + count)):
                for span in spans(0, size, target().lanes(present.dtype.compute)):
                    value = new[*batch, position - start, span] if is_new else 0
                    present[*batch, position, span] = value
