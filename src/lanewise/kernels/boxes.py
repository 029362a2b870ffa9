"""Kernels over boxes in images: pooling inside them, and choosing among overlapping ones."""

import itertools
import math

from lanewise.dtypes import FLOAT32, INT32
from lanewise.jit import (
    Int,
    Value,
    Variable,
    as_value,
    clamp,
    fma,
    fold_lanes,
    grid,
    intrinsic,
    loop,
    maths,
    maximum,
    minimum,
    parallel,
    repeat,
    require,
    spans,
    target,
    when,
    where,
    worker,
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
                        term = x[image, i, j, span] * (a * b)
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


def _corners(box: list[Value], centred: bool) -> list[Value]:
    """The low corner and then the high one."""
    if centred:
        return [box[axis] + sign * box[axis + 2] / 2 for sign in (-1, 1) for axis in (0, 1)]
    return [end(box[axis], box[axis + 2]) for end in (minimum, maximum) for axis in (0, 1)]


def _overlap(a: list[Value], b: list[Value]) -> Value:
    """Intersection over union; NaN or 0 for an empty box."""
    sides = [maximum(minimum(a[i + 2], b[i + 2]) - maximum(a[i], b[i]), 0) for i in (0, 1)]
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return sides[0] * sides[1] / (first + second - sides[0] * sides[1])


def suppress(
    picks: View,
    counts: View,
    work: View,
    boxes: View,
    scores: View,
    most: Int,
    iou: View,
    least: View | None,
    *,
    centred: bool,
) -> None:
    """For each image and class, list in `picks` the boxes that no better pick overlaps.

    `work` is [threads, 6, boxes]: the corners, score and number of each candidate. One pass
    strikes out what the last pick overlaps, by making its score NaN, and finds the next pick.
    """
    lanes, index, total = target().lanes(FLOAT32), target().index, scores.shape[2]
    for image, class_ in parallel(scores.shape[:2], total * 64):
        mine, candidates, picked = worker(), Variable(0), Variable(0)
        for box in loop(total):
            score = scores[image, class_, box]
            with when(score == score if least is None else score > least[()]):
                corners = _corners([boxes[image, box, i] for i in range(4)], centred)
                for row, value in enumerate(
                    [*corners, score, as_value(box).astype(INT32).view(FLOAT32)]
                ):
                    work[mine, row, candidates] = value
                candidates += 1
        last = [Variable(0, FLOAT32) for _ in range(4)]
        none = INT32.largest
        with repeat(lambda: picked < most) as stop:
            best, place = Variable(-math.inf, FLOAT32, lanes), Variable(none, INT32, lanes)
            for span in spans(0, candidates.get(), lanes):
                overlap = _overlap([work[mine, i, span] for i in range(4)], [*last])
                work[mine, 4, span] = score = where(
                    overlap > iou[()], math.nan, work[mine, 4, span]
                )
                better = span.mask & ((score > best) | ((score == best) & (place == none)))
                best.set(where(better, score, best))
                place.set(where(better, span.positions(INT32), place))
            top = best == fold_lanes(best.get(), maximum)
            winner = fold_lanes(where(top, place, none), minimum).astype(index)
            with when(winner == none):
                stop()
            picks[image, class_, picked] = work[mine, 5, winner].view(INT32)
            work[mine, 4, winner] = math.nan
            for row, corner in enumerate(last):
                corner.set(work[mine, row, winner])
            picked += 1
        counts[image, class_] = picked.get()


def list_picks(out: View, length: Fused, picks: View, counts: View) -> None:
    """The rows (image, class, box) of all picks."""
    row = Variable(0)
    for image, class_ in grid(counts.shape):
        for pick in loop(counts[image, class_].astype(target().index)):
            for column, value in enumerate((image, class_, picks[image, class_, pick])):
                out[row, column] = value
            row += 1
    length[()] = row.get()
