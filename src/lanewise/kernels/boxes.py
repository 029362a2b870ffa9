"""Pooling inside boxes of images."""

import functools
import math

from lanewise.jit import (
    Int,
    Span,
    Value,
    Variable,
    as_value,
    clamp,
    concat,
    fma,
    grid,
    intrinsic,
    is_static,
    loop,
    maths,
    maximum,
    minimum,
    parallel,
    require,
    spans,
    target,
    where,
)
from lanewise.kernels.views import Fused, View

_MOST_SAMPLES = 1 << 12  # along one side of a bin


def _checked_image(number: Value, count: Int) -> Value:
    image = number.astype(target().index, saturate=True)
    require((image >= 0) & (image < count), "a box is in image {}, but there are {}", image, count)
    return image


def _neighbours(at: Value, length: Int) -> list[tuple[Value, Value]]:
    """The two positions around a coordinate, and their weights, which are 0 far outside."""
    last = as_value(length - 1).astype(at.dtype)
    inside = ((at >= -1) & (at <= last + 1)).astype(at.dtype)
    at = minimum(where(at > 0, at, 0), last)
    low, fraction = minimum(at.astype(target().index), length - 1), at - maths.floor(at)
    return [(low, inside * (1 - fraction)), (minimum(low + 1, length - 1), inside * fraction)]


def roi_align(
    out: Fused,
    x: View,
    rois: View,
    images: View,
    scale: float,
    ratio: int,
    *,
    aligned: bool,
    largest: bool,
) -> None:
    """`x` is [image, height, width, channels], and `out` is the same for each box.

    If the channels of `x` lie apart, it is at least 2 wide.
    """
    count, *bins, channels = out.shape
    dtype, is_planar = x.dtype.compute, not is_static(x.strides[3], 1)
    lanes = target().lanes(dtype)
    lanes = min(lanes, 1 << (channels - 1).bit_length()) if isinstance(channels, int) else lanes

    def side_by_side(line: View, columns: list[Value], span: Span) -> list[Value]:
        """The channels of two neighbouring columns."""
        if not is_planar or span.width == 1:
            return [line[column, span] for column in columns]
        start = minimum(columns[0], line.shape[0] - 2)
        both = concat([line[Span(start, 2), span.start + n] for n in span.existing_lanes()])
        return [where(columns[0] == start, both[::2], both[1::2]), both[1::2]]

    for box, bin_row in parallel([count, bins[0]], bins[1] * (channels + 4) * 16):
        image = x.within([_checked_image(images[box], x.shape[0])])
        starts, sizes, steps, samples = [], [], [], []
        for column, parts in zip((1, 0), bins, strict=True):
            start, end = (rois[box, c] * scale - 0.5 * aligned for c in (column, column + 2))
            extent = end - start if aligned else maximum(end - start, 1)
            sizes.append(size := extent / as_value(parts).astype(dtype))
            number = as_value(ratio, dtype) if ratio else maximum(maths.ceil(size), 0)
            require(number <= _MOST_SAMPLES, "box {} is too large, or not a number", box)
            starts.append(start)
            steps.append(size / number)
            samples.append(number.astype(target().index))
        area = samples[0] * samples[1]

        def around(axis: int, position: Int, sample: Int) -> list[tuple[Value, Value]]:
            first = starts[axis] + as_value(position).astype(dtype) * sizes[axis]
            at = fma(as_value(sample).astype(dtype) + 0.5, steps[axis], first)
            return _neighbours(at, image.shape[axis])

        for span in spans(0, channels, lanes, unroll=1 if is_planar else 4):
            for bin_column in loop(bins[1]):
                total = Variable(-math.inf if largest else 0, dtype, span.width)
                for row in loop(samples[0]):
                    down = around(0, bin_row, row)
                    for sample in loop(samples[1]):
                        columns, shares = zip(*around(1, bin_column, sample), strict=True)
                        terms = [
                            where(a * b == 0, 0, value * (a * b))
                            for i, a in down
                            for value, b in zip(
                                side_by_side(image.within([i]), [*columns], span),
                                shares,
                                strict=True,
                            )
                        ]
                        combine = maximum if largest else Value.__add__
                        total.set(functools.reduce(combine, terms, total.get()))
                mean = total.get() if largest else total / area.astype(dtype)
                out[box, bin_row, bin_column, span] = where(area > 0, mean, 0)


def max_roi_pool(out: Fused, x: View, rois: View, scale: float) -> None:
    """Shaped as in `roi_align`. A box is its image's number and two corners."""
    count, *bins, channels = out.shape
    dtype = x.dtype.compute
    for box, *place in parallel([count, *bins], channels * 16):
        image = _checked_image(rois[box, 0], x.shape[0])
        starts, lengths = [], []
        for column, position, parts, limit in zip((2, 1), place, bins, x.shape[1:3], strict=True):
            start, end = (intrinsic("round", rois[box, c] * scale) for c in (column, column + 2))
            size = maximum(end - start + 1, 1) / as_value(parts).astype(dtype)
            at = as_value(position).astype(dtype)
            low, high = (
                clamp((start + edge).astype(target().index, saturate=True), 0, limit)
                for edge in (maths.floor(at * size), maths.ceil((at + 1) * size))
            )
            starts.append(low)
            lengths.append(high - low)
        for span in spans(0, channels, target().lanes(dtype)):
            best = Variable(-math.inf, dtype, span.width)
            for i, j in grid(lengths):
                best.set(maximum(best.get(), x[image, starts[0] + i, starts[1] + j, span]))
            out[box, *place, span] = where((lengths[0] > 0) & (lengths[1] > 0), best, 0)
