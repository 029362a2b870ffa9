"""Writes one tensor into another, at a place that comes from data."""

from lanewise.dtypes import INT64
from lanewise.jit import as_value, clamp, spans, target
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.views import Fused, View

_CHUNK = 4096  # elements of a long row that one task takes


def write_window(out: View, update: Fused, starts: View) -> None:
    """The window is moved as far as it needs to lie inside `out`."""
    *outer, length = update.shape
    corner = [
        clamp(starts[axis].astype(INT64), 0, as_value(whole - part).astype(INT64)).astype(
            target().index
        )
        for axis, (whole, part) in enumerate(zip(out.shape, update.shape, strict=True))
    ]
    window = View(update.shape, out.strides, out.at(corner))
    for row, start, stop in row_chunks(outer, length, _CHUNK, 1):
        for span in spans(start, stop, target().lanes(out.dtype)):
            window[*row, span] = update[*row, span]
