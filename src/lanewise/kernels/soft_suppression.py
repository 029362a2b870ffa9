"""Soft non-maximum suppression: each pick lowers the scores of the boxes that it overlaps."""

import math

from lanewise.dtypes import FLOAT32, INT32
from lanewise.jit import (
    Variable,
    fold_lanes,
    maths,
    maximum,
    minimum,
    repeat,
    spans,
    target,
    when,
    where,
)
from lanewise.kernels.boxes import _corners, _overlap
from lanewise.kernels.views import Fused, View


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
    """List the picks and their scores, and use up `scores`. `boxes` is [4, boxes]."""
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
