"""Writes one tensor into another, at a place that comes from data."""

from lanewise.dtypes import INT64
from lanewise.jit import as_value, clamp, grid, spans, target
from lanewise.kernels import journal
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.views import Fused, View

_CHUNK = 4096  # elements of a long row that one task takes


def _window(out: View, update: Fused, starts: View) -> View:
    """It is moved as far as it needs to lie inside `out`."""
    corner = [
        clamp(starts[axis].astype(INT64), 0, as_value(whole - part).astype(INT64)).astype(
            target().index
        )
        for axis, (whole, part) in enumerate(zip(out.shape, update.shape, strict=True))
    ]
    return View(update.shape, out.strides, out.at(corner))


def write_window(out: View, update: Fused, starts: View) -> None:
    window, (*outer, length) = _window(out, update, starts), update.shape
    for row, start, stop in row_chunks(outer, length, _CHUNK, 1):
        for span in spans(start, stop, target().lanes(out.dtype)):
            window[*row, span] = update[*row, span]


def save_window(out: View, update: Fused, starts: View) -> None:
    window = _window(out, update, starts)
    for row in grid(window.shape[:-1]):
        journal.save(window.at(row), window.shape[-1], window.strides[-1])
