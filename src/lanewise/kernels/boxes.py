"""Kernels over boxes in images: pooling inside them, and choosing among overlapping ones."""

import itertools
import math
from collections.abc import Callable

from lanewise.dtypes import FLOAT32, INT32
from lanewise.jit import (
    Int,
    Span,
    Value,
    Variable,
    any_lane,
    as_value,
    ceil_div,
    clamp,
    fma,
    fold_lanes,
    grid,
    intrinsic,
    iota,
    is_nan,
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
LEVELS = 3  # of a tournament
_FAN = 16
_OUT = INT32.lowest  # the key of a box that takes no part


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


class _Tournament:
    """Boxes from the best score down: each level holds the largest keys of the one below.

    A key is an int32 that is ordered like its score. Of equal ones, the first comes first.
    """

    def __init__(self, keys: View, count: Int) -> None:
        self._keys, self._sizes = keys, [count]
        for level in range(1, LEVELS):
            self._sizes.append(ceil_div(self._sizes[-1], _FAN))
            for group in loop(self._sizes[-1]):
                self._update(level, group)

    def _group(self, level: int, number: Int) -> Value:
        span = Span(number * _FAN, _FAN, minimum(self._sizes[level] - number * _FAN, _FAN))
        return span.keep(self._keys[level, span], _OUT)

    def _update(self, level: int, group: Int) -> None:
        self._keys[level, group] = fold_lanes(self._group(level - 1, group), maximum)

    def pop(self, if_none: Callable[[], None]) -> Value:
        best, found = Variable(_OUT, INT32), Variable(0)
        for group in loop(ceil_div(self._sizes[-1], _FAN)):
            top = fold_lanes(self._group(LEVELS - 1, group), maximum)
            found.set(where(top > best, group, found))
            best.set(maximum(best.get(), top))
        with when(best == _OUT):
            if_none()
        path = [found.get()]
        for level in reversed(range(LEVELS)):
            lanes = where(self._group(level, path[0]) == best, iota(_FAN), _FAN)
            path.insert(0, path[0] * _FAN + fold_lanes(lanes, minimum).astype(target().index))
        self._keys[0, path[0]] = _OUT
        for level in range(1, LEVELS):
            self._update(level, path[level])
        return path[0]


def suppress(
    picks: View,
    counts: View,
    keys: View,
    chosen: View,
    boxes: View,
    scores: View,
    most: Int,
    iou: View,
    least: View | None,
    *,
    centred: bool,
) -> None:
    """For each image and class, list in `picks` the boxes that no better pick overlaps.

    Each thread has `keys` [LEVELS, boxes] for its tournament, and the corners of the `chosen`.
    """
    lanes, total = target().lanes(FLOAT32), scores.shape[2]
    for image, class_ in parallel(scores.shape[:2], total + most * 256):
        mine, picked = worker(), Variable(0)
        for span in spans(0, total, lanes):
            score = scores[image, class_, span] + 0.0  # no negative zero
            bits, passes = score.view(INT32), ~is_nan(score) if least is None else score > least[()]
            keys[mine, 0, span] = where(passes, bits ^ ((bits >> 31) & INT32.largest), _OUT)
        ranking = _Tournament(View(keys.shape[1:], keys.strides[1:], keys.at(mine)), total)
        with repeat(lambda: picked < most) as stop:
            box = ranking.pop(stop)
            corners = _corners([boxes[image, box, i] for i in range(4)], centred)
            covered = Variable(False, lanes=lanes)
            for span in spans(0, picked.get(), lanes):
                overlap = _overlap([chosen[mine, i, span] for i in range(4)], corners)
                covered.set(covered | (span.mask & (overlap > iou[()])))
            with when(~any_lane(covered.get())):
                picks[image, class_, picked] = box
                for i, corner in enumerate(corners):
                    chosen[mine, i, picked] = corner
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
