"""Pooling inside boxes of images."""

import itertools
import math

from lanewise.jit import (
    Int,
    Value,
    Variable,
    as_value,
    clamp,
    fma,
    grid,
    intrinsic,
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
    """`x` is [image, height, width, channels], and `out` is the same for each box."""
    count, *bins, channels = out.shape
    dtype = x.dtype.compute
    for box, *place in parallel([count, *bins], channels * 16):
        image = _checked_image(images[box], x.shape[0])
        firsts, steps, samples = [], [], []
        for column, position, parts in zip((1, 0), place, bins, strict=True):
            start, end = (rois[box, c] * scale - 0.5 * aligned for c in (column, column + 2))
            size = (end - start if aligned else maximum(end - start, 1)) / as_value(parts).astype(
                dtype
            )
            number = as_value(ratio, dtype) if ratio else maximum(maths.ceil(size), 0)
            require(number <= _MOST_SAMPLES, "box {} is too large, or not a number", box)
            steps.append(size / number)
            firsts.append(start + as_value(position).astype(dtype) * size)
            samples.append(number.astype(target().index))
        area = samples[0] * samples[1]
        for span in spans(0, channels, target().lanes(dtype), unroll=4):
            total = Variable(-math.inf if largest else 0, dtype, span.width)
            for row in loop(samples[0]):
                down = _neighbours(
                    fma(as_value(row).astype(dtype) + 0.5, steps[0], firsts[0]), x.shape[1]
                )
                for column_ in loop(samples[1]):
                    at = fma(as_value(column_).astype(dtype) + 0.5, steps[1], firsts[1])
                    for (i, a), (j, b) in itertools.product(down, _neighbours(at, x.shape[2])):
                        term = where(a * b == 0, 0, x[image, i, j, span] * (a * b))
                        total.set(maximum(total.get(), term) if largest else total + term)
            mean = total.get() if largest else total / area.astype(dtype)
            out[box, *place, span] = where(area > 0, mean, 0)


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
