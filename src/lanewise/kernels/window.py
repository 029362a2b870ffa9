"""Writes one tensor into another, at a place that comes from data."""

from collections.abc import Sequence
from dataclasses import replace

from lanewise.dtypes import INT64
from lanewise.jit import Int, as_value, clamp, grid, spans, target
from lanewise.kernels import journal
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.views import Fused, View

_CHUNK = 4096  # elements of a long row that one task takes


# For each axis: the last position at which the window still lies inside, and the stride.
Ranges = Sequence[tuple[Int, Int]]


def _moved(window: View, starts: View, ranges: Ranges) -> View:
    corner = window.pointer
    for axis, (last, stride) in enumerate(ranges):
        start = clamp(starts[axis].astype(INT64), 0, as_value(last).astype(INT64))
        corner += start.astype(target().index) * stride
    return replace(window, pointer=corner)


def write_window(first: View, update: Fused, starts: View, ranges: Ranges) -> None:
    """`first` is the window at the start of its tensor. It moves as far as it has room to."""
    window, (*outer, length) = _moved(first, starts, ranges), update.shape
    for row, start, stop in row_chunks(outer, length, _CHUNK, 1):
        for span in spans(start, stop, target().lanes(window.dtype)):
            window[*row, span] = update[*row, span]


def save_window(first: View, update: Fused, starts: View, ranges: Ranges) -> None:
    window = _moved(first, starts, ranges)
    for row in grid(window.shape[:-1]):
        journal.save(window.at(row), window.shape[-1], window.strides[-1])
