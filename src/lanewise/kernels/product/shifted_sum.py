"""Adds up planes that each hold the products of one tap, moved to where that tap lies."""

from collections.abc import Iterator, Sequence

from lanewise.jit import (
    Int,
    Span,
    Variable,
    as_value,
    clamp,
    grid,
    minimum,
    spans,
    target,
    volume,
    when,
    where,
)
from lanewise.jit.memory import Masked
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.pooling import Slide
from lanewise.kernels.views import Fused, View

MOST_ADDED_TAPS = 512  # their sum is not sliced
_STRETCH = 1024  # of a row, that one task takes
_ROWS = 4  # that share the masks of their lanes


def lines_of_taps(
    slides: Sequence[Slide], place: Sequence[Int], sides: Sequence[Int]
) -> Iterator[tuple[list[Int], list[Int]]]:
    """A loop over the taps of the window at `place` that are no padding, and their positions."""
    starts = [slide.start(position) for slide, position in zip(slides, place, strict=True)]
    axes = list(zip(slides, starts, sides, strict=True))
    firsts = [slide.taps_below(start, 0) for slide, start, _ in axes]
    stops = [slide.taps_below(start, side) for slide, start, side in axes]
    for later in grid([stop - first for first, stop in zip(firsts, stops, strict=True)]):
        taps = [first + number for first, number in zip(firsts, later, strict=True)]
        moves = (tap * slide.dilation for tap, slide in zip(taps, slides, strict=True))
        yield taps, [start + move for start, move in zip(starts, moves, strict=True)]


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
        for span in spans(start, stop, lanes):
            totals = [Variable(0, out.dtype, lanes) for _ in rows]
            for (tap,) in grid([across.size]):
                wanted = across.start(span.start) + tap * across.dilation
                left = clamp(as_value(wanted), -lanes, width)
                inside = Masked.within(left, lanes, width).mask
                for taps, lines in lines_of_taps(down, place, sides):
                    for row, total in zip(rows, totals, strict=True):
                        value = planes[*batch, row, *taps, tap, *lines, Span(left, lanes)]
                        total.set(where(inside, total + value, total))
            for number, total in enumerate(totals):
                with when(top * height + number < maps):
                    out[*batch, top * height + number, *place, span] = total.get()
