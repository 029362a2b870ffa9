"""Samples images at coordinates that come from data."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from lanewise.dtypes import INT32
from lanewise.jit import (
    Int,
    Span,
    Value,
    as_value,
    constant,
    is_static,
    loop,
    scratch,
    spans,
    target,
)
from lanewise.jit.memory import SMALL_STRIDE
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.resample import Sampling, Taps, summed
from lanewise.kernels.views import Fused, View

# Along one axis: (number of the axis, tap, length, coordinate) -> (position, weight)
Sampler: TypeAlias = Callable[[int, Value, Value, Value], tuple[Value, Value]]

MOST_TAPS = 4096  # for one point
_ENTRIES = 2048  # taps that are listed at once: they stay in the first-level cache
_UNROLLED = 4  # taps


def _list_taps(
    tables: Sequence[View], span: Span, axes: Sequence[tuple[Value, Sequence[tuple[Value, Value]]]]
) -> None:
    """Each combination of the axes' taps: its flat position, and the product of their weights."""
    (positions, weights), count = tables, 1
    positions[0, span], weights[0, span] = 0, 1
    for length, taps in axes:
        for earlier in range(count) if count <= _UNROLLED else loop(count):
            flat, weight = positions[earlier, span] * length, weights[earlier, span]
            for number, (position, share) in enumerate(taps):
                positions[earlier + number * count, span] = flat + position
                weights[earlier + number * count, span] = weight * share.astype(weights.dtype)
        count *= len(taps)


def warp(
    out: Fused,
    x: View,
    coordinates: Sequence[Fused],
    lengths: Sequence[Int],
    sampler: Sampler,
    taps: int,
) -> None:
    """`x` is [images, pixels, channels], and `out` has points in the place of pixels.

    Lanes lie along the channels where those are side by side in `x`, and else along the points.
    The `sampler`'s positions must be valid.
    """
    (images, points, channels), count = out.shape, taps ** len(lengths)
    lanes = target().lanes(out.dtype)
    chunk = max(_ENTRIES // count, lanes) if target().caches else lanes
    by_channels = is_static(x.strides[2], 1)
    sizes = [as_value(length).astype(INT32) for length in lengths]

    def pixel(image: Int, span: Span, position: Value) -> Value:
        return x[image, position.astype(target().index), span]

    def gathered(image: Int, channel: Int, positions: Value) -> Value:
        if not is_static(x.strides[1], 1):
            positions = positions.astype(target().index) * x.strides[1]
        return x.at([image, 0, channel]).gather(positions)

    for (image,), start, stop in row_chunks([images], points, chunk, (channels + 4) * count):
        memories = [scratch(dtype, count * chunk) for dtype in (INT32, out.dtype)]  # a thread's own
        tables = [View((count, chunk), (chunk, 1), memory) for memory in memories]
        strides = (1, 0) if by_channels else (1,)
        positions, weights = (Taps(View((), strides, memory), chunk) for memory in memories)
        sampling = Sampling(positions, weights, count)
        for span in spans(0, stop - start, lanes):
            axes = []
            for axis, (coordinate, size) in enumerate(zip(coordinates, sizes, strict=True)):
                at = coordinate[image, span.at(start + span.start)]
                found = [sampler(axis, constant(tap, INT32), size, at) for tap in range(taps)]
                axes.append((size, found))
            _list_taps(tables, Span(span.start, lanes), axes)
        if by_channels:
            width = (
                min(lanes, 1 << (channels - 1).bit_length()) if isinstance(channels, int) else lanes
            )
            is_few = isinstance(channels, int) and 1 < channels <= width <= SMALL_STRIDE
            is_staged = is_few and not is_static(out.views[0].strides[2], 1)
            room = chunk * width if is_staged else 1
            staged = View((chunk, width), (width, 1), scratch(out.dtype, room))
            for point in loop(stop - start):
                lookup = sampling.lookup([point])
                for span in spans(0, channels, width):
                    value = summed([lookup], partial(pixel, image, span), span, out.dtype)
                    if is_staged:  # a few channels are dealt out to their planes in whole vectors
                        staged[point, Span(0, width)] = value
                    else:
                        out[image, start + point, span] = value
            for span in spans(0, stop - start, lanes) if is_staged else ():
                for channel in loop(channels):
                    out[image, span.at(start + span.start), channel] = staged[span, channel]
            continue
        for channel in loop(channels):
            for span in spans(0, stop - start, lanes):
                fetch = partial(gathered, image, channel)
                value = summed([sampling.lookup([])], fetch, span, out.dtype)
                out[image, span.at(start + span.start), channel] = value
