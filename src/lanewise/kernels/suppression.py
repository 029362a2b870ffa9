"""Non-maximum suppression."""

import math
from collections.abc import Callable, Iterator

from lanewise.dtypes import FLOAT32, INT32, INT64, UINT64
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    any_lane,
    as_value,
    clamp,
    concat,
    fold_lanes,
    grid,
    intrinsic,
    is_nan,
    loop,
    mask_bits,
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
from lanewise.kernels.compaction import append, set_bits
from lanewise.kernels.rows.sorting import MOST_UNIT, sort
from lanewise.kernels.rows.top_k import MOST_LENGTH, key_of, word_of
from lanewise.kernels.views import Fused, View

SLACK = 2 * MOST_UNIT  # words that sorting overwrites after a list
FEW = 32  # boxes
_SAMPLES = 64  # of the candidates, by which the best are split from the rest
_GROWTH = 4  # each round ranks this many times as many candidates as the one before
_SCAN = 4  # vectors of scores that are tested at once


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


def _number(word: Value) -> Value:
    return (~word & MOST_LENGTH).astype(target().index)


def _passes(scores: Value, least: View | None) -> Value:
    return ~is_nan(scores) if least is None else scores > least[()]


def _list_candidates(words: Pointer, scores: View, least: View | None) -> Value:
    """Each is a word that sorts by its score, and then by its number. Tells how many there are."""
    count, lanes = Variable(0), target().lanes(FLOAT32)

    def passes(span: Span) -> Value:
        return span.mask & _passes(scores[span], least)

    for wide in spans(0, scores.shape[0], lanes, _SCAN):
        with when(any_lane(passes(wide))):
            for start in range(0, wide.width, lanes):
                span = Span(wide.start + start, lanes, wide.count)
                word = word_of(key_of(scores[span], largest=True), span.positions(INT32))
                append(words, count, word, passes(span))
    return count.get()


def _rounds(
    words: Pointer, spare: Pointer, count: Value, wanted: Int, goes_on: Callable[[], Value]
) -> Iterator[tuple[Pointer, Value]]:
    """Sorted lists of the best words that are left, since most are never looked at."""
    left, wanted = Variable(count), Variable(wanted)
    with repeat(lambda: goes_on() & (left > 0)):
        is_long, taken = left > 2 * maximum(wanted.get(), _SAMPLES), Variable(left.get())
        length = left.get()
        left.set(0)
        with when(is_long):
            step = length // _SAMPLES
            for sample in loop(_SAMPLES):
                spare[sample] = words[sample * step]
            sort(spare, as_value(_SAMPLES))
            bar = spare[minimum(wanted // step, _SAMPLES - 1)]
            taken.set(0)
            for span in spans(0, length, target().lanes(INT64)):
                word = words[span]
                append(spare, taken, word, span.mask & (word >= bar))
                append(words, left, word, span.mask & (word < bar))
            wanted.set(minimum(wanted.get(), length // _GROWTH) * _GROWTH)
        ranked = Pointer(where(is_long, spare.address, words.address), INT64)
        with when(taken > 1):
            sort(ranked, taken.get())
        yield ranked, taken.get()


class _Picking:
    """The greedy choice for one image and class. `chosen` has room for one more than `most`."""

    def __init__(
        self, picks: View, chosen: View, boxes: View, most: Int, iou: Value, centred: bool
    ) -> None:
        self._picks, self._chosen, self._boxes = picks, chosen, boxes
        self._most, self._iou, self._centred = most, iou, centred
        self.count = Variable(0)

    def has_room(self) -> Value:
        return self.count < self._most

    def consider(self, ranked: Pointer, count: Value) -> None:
        """A vector of candidates meets the earlier picks, and then those among themselves."""
        lanes, start = target().lanes(FLOAT32), Variable(0)
        with repeat(lambda: (start < count) & self.has_room()):
            self._consider_vector(ranked + start, Span(0, lanes, minimum(count - start, lanes)))
            start += lanes

    def _consider_vector(self, ranked: Pointer, span: Span) -> None:
        boxes, chosen, staged = self._boxes, self._chosen, scratch(FLOAT32, 4 * span.width)
        assert span.count is not None
        numbers = (_number(ranked[minimum(lane, span.count - 1)]) for lane in range(span.width))
        given = concat([boxes[number, Span(0, 4)] for number in numbers])
        candidates = _corners([given[i::4] for i in range(4)], self._centred)
        for i, corner in enumerate(candidates):
            staged[Span(i * span.width, span.width)] = corner
        alive, pick = Variable(mask_bits(span.mask)), Variable(0)

        def spared_by(box: list[Value]) -> Value:
            return alive & ~mask_bits(_overlap(box, candidates) > self._iou)

        with repeat(lambda: (pick < self.count) & (alive != 0)):
            alive.set(spared_by([chosen[pick, i] for i in range(4)]))
            pick += 1
        for lane in set_bits(alive.get()):
            # Without a branch, no lane waits for the test of the one before it.
            box = [staged[i * span.width + lane] for i in range(4)]
            is_pick = ((alive >> lane.astype(UINT64)) & 1 != 0) & self.has_room()
            alive.set(where(is_pick, spared_by(box), alive))
            self._picks[self.count] = _number(ranked[lane])
            for i, corner in enumerate(box):
                chosen[self.count, i] = corner
            self.count += is_pick.astype(target().index)


def suppress(
    picks: View,
    counts: View,
    words: View,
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

    Each thread has two rows of `words`, and rows for the corners of the `chosen`.
    """
    for image, class_ in parallel(scores.shape[:2], scores.shape[2] + most * 64):
        listed, spare = (words.at([worker(), row]) for row in range(2))
        found = _list_candidates(listed, scores.within([image, class_]), least)
        own = picks.within([image, class_]), chosen.within([worker()]), boxes.within([image])
        picking = _Picking(*own, most, iou[()], centred)
        for ranked, count in _rounds(listed, spare, found, most + most // 2, picking.has_room):
            picking.consider(ranked, count)
        counts[image, class_] = picking.count.get()


def suppress_few(
    picks: View,
    counts: View,
    boxes: View,
    scores: View,
    most: Int,
    iou: View,
    least: View | None,
    *,
    centred: bool,
) -> None:
    """The same for up to `FEW` boxes. Which of them overlap is found once, for all the classes."""
    images, classes, total = scores.shape
    span = Span(0, FEW, total)
    for (image,) in parallel([images], classes * total):
        spared, ranked = scratch(UINT64, FEW), scratch(target().index, FEW)
        everyone = _corners([boxes[image, span, i] for i in range(4)], centred)
        for box in loop(total):
            corners = _corners([boxes[image, box, i] for i in range(4)], centred)
            spared[box] = ~mask_bits(_overlap(corners, everyone) > iou[()])
        for class_ in loop(classes):
            given, found = scores[image, class_, span], Variable(0)
            candidates = mask_bits(span.mask & _passes(given, least))
            for box in set_bits(candidates):
                score, earlier = scores[image, class_, box], (1 << box.astype(UINT64)) - 1
                better = mask_bits(given > score) | mask_bits(given == score) & earlier
                place = intrinsic("ctpop", better & candidates & ~(earlier + 1))
                ranked[place.astype(target().index)] = box
                found += 1
            alive, count = Variable(candidates), Variable(0)
            for number in loop(found.get()):
                # The limits only matter if another thread changes the scores meanwhile.
                box = clamp(ranked[number], 0, total - 1)
                is_pick = ((alive >> box.astype(UINT64)) & 1 != 0) & (count < most)
                alive.set(where(is_pick, alive & spared[box], alive))
                picks[image, class_, count] = box
                count += is_pick.astype(target().index)
            counts[image, class_] = count.get()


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
