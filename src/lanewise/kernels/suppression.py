"""Non-maximum suppression."""

import math
import operator

from lanewise.dtypes import FLOAT32, INT32
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    any_lane,
    as_value,
    ceil_div,
    either,
    fold_lanes,
    grid,
    iota,
    is_nan,
    loop,
    maths,
    maximum,
    minimum,
    parallel,
    repeat,
    scratch,
    spans,
    target,
    when,
    where,
    worker,
)
from lanewise.kernels.views import Fused, View

LEVELS = 3  # of a tournament
_FAN = 16
_FEW = 128  # candidates, which are sooner ranked all at once than drawn from a tournament
_OUT = INT32.lowest  # the key of a box that takes no part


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

    def pop(self) -> Value:
        best, found = Variable(_OUT, INT32), Variable(0)
        for group in loop(ceil_div(self._sizes[-1], _FAN)):
            top = fold_lanes(self._group(LEVELS - 1, group), maximum)
            found.set(where(top > best, group, found))
            best.set(maximum(best.get(), top))
        path = [found.get()]
        for level in reversed(range(LEVELS)):
            lanes = where(self._group(level, path[0]) == best, iota(_FAN), _FAN)
            path.insert(0, path[0] * _FAN + fold_lanes(lanes, minimum).astype(target().index))
        self._keys[0, path[0]] = _OUT
        for level in range(1, LEVELS):
            self._update(level, path[level])
        return path[0]


def _ranked(keys: View, count: Int) -> Pointer:
    """The few boxes that take part, from the best down. Each counts the ones ahead of it."""
    lanes, found = target().lanes(INT32), Variable(0)
    kept, boxes, order = (scratch(INT32, _FEW + lanes) for _ in range(3))
    for span in spans(0, count, lanes):
        with when(any_lane(span.mask & (keys[0, span] != _OUT))):
            for box in loop(span.start, minimum(span.start + lanes, count)):
                kept[found.get()], boxes[found.get()] = keys[0, box], box
                found += (keys[0, box] != _OUT).astype(target().index)
    for place in loop(found.get()):
        key, ahead = kept[place], Variable(0, INT32, lanes)
        for span in spans(0, found.get(), lanes):
            is_earlier = span.positions().astype(INT32) < as_value(place).astype(INT32)
            wins = (kept[span] > key) | ((kept[span] == key) & is_earlier)
            ahead += (span.mask & wins).astype(INT32)
        order[fold_lanes(ahead.get(), operator.add).astype(target().index)] = boxes[place]
    return order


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
        mine, picked, passed = worker(), Variable(0), Variable(0, INT32, lanes)
        own = View(keys.shape[1:], keys.strides[1:], keys.at(mine))
        for span in spans(0, total, lanes):
            score = scores[image, class_, span] + 0.0  # no negative zero
            bits, passes = score.view(INT32), ~is_nan(score) if least is None else score > least[()]
            own[0, span] = where(passes, bits ^ ((bits >> 31) & INT32.largest), _OUT)
            passed += (span.mask & passes).astype(INT32)
        candidates = fold_lanes(passed.get(), operator.add).astype(target().index)
        are_few, seen = candidates <= _FEW, Variable(0)
        order = _ranked(own, where(are_few & (candidates > 0), total, 0))
        tournament = _Tournament(own, where(are_few, 0, total))
        with repeat(lambda: (picked < most) & (seen < candidates)):
            best = Variable(0)
            for is_ranked in either(are_few):
                best.set(
                    order[seen.get()].astype(target().index) if is_ranked else tournament.pop()
                )
            box = best.get()
            seen += 1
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


def suppress_softly(
    picks: View,
    kept: View,
    count: Fused,
    scores: View,
    boxes: View,
    iou: View,
    least: View,
    sigma: View,
) -> None:
    """List the picks and their scores. Each lowers the `scores` of the boxes that it overlaps.

    `boxes` is [4, boxes].
    """
    lanes, total, picked = target().lanes(FLOAT32), scores.shape[0], Variable(0)
    gain = where(sigma[()] > 0, -0.5 / sigma[()], 0)
    with repeat(lambda: picked < picks.shape[0]) as stop:
        best, place = Variable(least[()], lanes=lanes), Variable(0, INT32, lanes)
        for span in spans(0, total, lanes):
            is_better = span.mask & (scores[span] > best)
            place.set(where(is_better, span.positions().astype(INT32), place))
            best.set(where(is_better, scores[span], best))
        top = fold_lanes(best.get(), maximum)
        with when(~(top > least[()])):
            stop()
        first = fold_lanes(where(best == top, place, INT32.largest), minimum)
        box = first.astype(target().index)
        picks[picked], kept[picked], scores[box] = first, top, -math.inf
        chosen = _corners([boxes[n, box] for n in range(4)], False)
        for span in spans(0, total, lanes):
            overlap = _overlap(_corners([boxes[n, span] for n in range(4)], False), chosen)
            overlap = where(overlap > 0, overlap, 0)
            lowered = scores[span] * maths.exp_nonpositive(gain * overlap * overlap)
            stays = (scores[span] > least[()]) & (overlap < iou[()])
            scores[span] = where(stays, lowered, -math.inf)
        picked += 1
    count[()] = picked.get()
