"""Depthwise convolutions of planes, which are read in place. Lanes lie along a row of windows."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from lanewise.jit import (
    Int,
    Span,
    Variable,
    as_value,
    ceil_div,
    concat,
    fma,
    loop,
    minimum,
    target,
    volume,
    when,
)
from lanewise.jit.memory import Masked
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.pooling import Slide
from lanewise.kernels.product.prefetching import outgrows_cache
from lanewise.kernels.product.shifted_sum import lines_of_taps
from lanewise.kernels.views import Fused, View

MOST_VECTORS = 4  # that a vector of windows may cover
MOST_TAPS = 64  # along the last two axes, which are unrolled
_STRETCH = 1024  # of a row, that one task takes
_BAND, _ROWS = 32, 4  # rows of a task; and those that share their inputs
_UNFETCHED_CACHES = 4  # planes may be this many times the cache before prefetching them pays


def covered_vectors(across: Slide, lanes: int) -> int:
    return -(-((lanes - 1) * across.stride + (across.size - 1) * across.dilation + 1) // lanes)


def planar_depthwise(x: View, weights: View, out: Fused, slides: Sequence[Slide]) -> None:
    """`x` and `out` are [N, C, *spatial], and the `weights`, which are finite, [C, *kernel].

    There are two spatial axes or more.
    """
    (*outer, height, length), lanes = out.shape, target().lanes(out.dtype)
    *beyond, down, across = slides
    rows = min(_ROWS, height) if isinstance(height, int) else _ROWS
    cost = minimum(height, _BAND) * volume(weights.shape[1:])
    is_large = outgrows_cache(volume(x.shape) // _UNFETCHED_CACHES)
    tasks = row_chunks([*outer, ceil_div(height, _BAND)], length, _STRETCH, cost)
    for (image, channel, *place, band), start, stop in tasks:
        for first in loop(start, stop, lanes):
            for top in loop(band * _BAND, minimum((band + 1) * _BAND, height), rows):
                totals = [Variable(0, out.dtype, lanes) for _ in range(rows)]
                for taps, lines in lines_of_taps(beyond, place, x.shape[2:-2]):
                    plane = x.within([image, channel, *lines])
                    corner = down.start(top), across.start(first)
                    _add_plane(totals, plane, weights.within([channel, *taps]), corner, slides)
                with when(is_large):
                    _prefetch(x, out, [image, channel, *place, top + _BAND, first], slides)
                count = minimum(stop - first, lanes)
                span = Masked(first, lanes, count, Span(first, lanes, count).mask)
                for number, total in enumerate(totals):
                    with when(number == 0 or top + number < height):
                        out[image, channel, *place, top + number, span] = total.get()


def _prefetch(x: View, out: Fused, corner: Sequence[Int], slides: Sequence[Slide]) -> None:
    """For the rows of outputs at `corner`: a strip is no stream that a processor follows."""
    (*outer, top, first), (down, across) = corner, slides[-2:]
    for row in range(_ROWS):
        out.views[0].at([*outer, top + row, first]).prefetch(level=2)
        for tap in range(min(down.stride, down.size)):
            line = x.at([*outer, down.start(top + row) + tap, first * across.stride])
            for number in range(across.stride):
                (line + number * target().lanes(x.dtype)).prefetch(level=2)


def _add_plane(
    totals: Sequence[Variable],
    plane: View,
    weights: View,
    corner: tuple[Int, Int],
    slides: Sequence[Slide],
) -> None:
    """Each row of the plane is read and shuffled once, for all the `totals` that it is part of."""
    (top, left), (height, width), (down, across) = corner, plane.shape, slides[-2:]
    lanes, count = totals[0].lanes, covered_vectors(across, totals[0].lanes)
    readers = defaultdict(list)
    for (number, total), tap in itertools.product(enumerate(totals), range(down.size)):
        readers[number * down.stride + tap * down.dilation].append((total, tap))
    spans = [Masked.within(left + number * lanes, lanes, width) for number in range(count)]
    # A few weights stay in registers.
    taps = list(itertools.product(range(down.size), range(across.size)))
    held = {tap: weights[tap] for tap in taps if len(taps) <= target().registers // 3}
    for offset, takers in sorted(readers.items()):
        with when(as_value(top + offset >= 0) & (top + offset < height)):
            parts = [plane.at([top + offset])[span] for span in spans]
            columns, reach = concat(parts + parts[:1] * (count == 3)), (lanes - 1) * across.stride
            for column in range(across.size):
                first = column * across.dilation
                inputs = columns[first : first + reach + 1 : across.stride]
                for total, tap in takers:
                    weight = held[tap, column] if held else weights[tap, column]
                    total.set(fma(weight.astype(total.dtype), inputs, total))
