"""Adds up planes that each hold the products of one tap, moved to where that tap lies."""

from collections.abc import Sequence

from lanewise.dtypes import INT32
from lanewise.jit import (
    Span,
    Variable,
    as_value,
    clamp,
    grid,
    iota,
    minimum,
    spans,
    target,
    volume,
    when,
    where,
)
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.pooling import Slide
from lanewise.kernels.views import Fused, View

_STRETCH = 1024  # of a row, that one task takes
_ROWS = 4  # that share the masks of their lanes


def shifted_sum(planes: View, out: Fused, slides: Sequence[Slide]) -> None:
    """out[batch, place] = sum over taps of planes[batch, taps, place's position for that tap].

    Positions outside the planes add nothing. A vector may be read before and after each row.
    """
    count, lanes = len(slides), target().lanes(out.dtype)
    *batch_shape, maps = out.shape[:-count]
    *sides, width = planes.shape[-count:]
    height = min(_ROWS, maps) if isinstance(maps, int) else _ROWS
    outer = [*batch_shape, (maps + height - 1) // height, *out.shape[-count:-1]]
    *down, across = slides
    cost = height * volume([slide.size for slide in slides])
    for index, start, stop in row_chunks(outer, out.shape[-1], _STRETCH, cost):
        (*batch, top), place = index[: len(batch_shape) + 1], index[len(batch_shape) + 1 :]
        # The last map is repeated, if they do not come out even.
        rows = [minimum(top * height + number, maps - 1) for number in range(height)]
        firsts = [slide.taps_below(slide.start(p), 0) for slide, p in zip(down, place, strict=True)]
        counts = [
            slide.taps_below(slide.start(p), side) - first
            for slide, p, side, first in zip(down, place, sides, firsts, strict=True)
        ]
        for span in spans(start, stop, lanes):
            totals = [Variable(0, out.dtype, lanes) for _ in rows]
            for (tap,) in grid([across.size]):
                left = clamp(
                    as_value(across.start(span.start) + tap * across.dilation), -lanes, width
                )
                room = minimum(width - left, lanes).astype(INT32)
                skipped = clamp(-left, 0, lanes).astype(INT32)
                inside = (iota(lanes) >= skipped) & (iota(lanes) < room)
                for later in grid(counts):
                    taps = [first + n for first, n in zip(firsts, later, strict=True)]
                    lines = [
                        s.start(p) + t * s.dilation
                        for s, p, t in zip(down, place, taps, strict=True)
                    ]
                    for row, total in zip(rows, totals, strict=True):
                        value = planes[*batch, row, *taps, tap, *lines, Span(left, lanes)]
                        total.set(where(inside, total + value, total))
            for number, total in enumerate(totals):
                with when(top * height + number < maps):
                    out[*batch, top * height + number, *place, span] = total.get()
