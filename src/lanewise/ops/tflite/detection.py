"""Non-maximum suppression and SSD's last step. Outputs have a fixed length, and end in zeros."""

import math

from lanewise.dtypes import FLOAT32, INT32, INT64
from lanewise.graph import known
from lanewise.graph.compute import cast, copy, elementwise, iota, reshape
from lanewise.graph.dims import Size
from lanewise.graph.operands import mutable, result
from lanewise.graph.plan import empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, maths, minimum, where
from lanewise.kernels.suppression import suppress_softly
from lanewise.ops import registry
from lanewise.ops.checks import expect, integral
from lanewise.ops.lengths import lengthened
from lanewise.ops.onnx.images.boxes import suppressed
from lanewise.ops.onnx.movement.gathers import gather, gather_elements
from lanewise.ops.onnx.reductions.reduce import reduce_max, reduce_sum
from lanewise.ops.tflite.builtin import Stored, builtin, custom, stored
from lanewise.ops.tflite.scaling import dequantize


def _just_below(x: Value) -> Value:
    """A threshold that values exceed if they reach `x`."""
    bits = x.view(INT32)
    return where(x == 0, -(2.0**-126), where(x > 0, bits - 1, bits + 1).view(FLOAT32))


def _first(x: Tensor, count: Tensor, otherwise: float = 0) -> Tensor:
    """`x`, with `otherwise` from position `count` of its last axis on."""
    return elementwise(
        lambda value, position, n: where(position < n.astype(INT64), value, otherwise),
        *(x, iota(x.shape[-1]), count.unsqueeze(-1)),
    )


def _picks(boxes: Tensor, scores: Tensor, most: Size, iou: Tensor, least: Tensor) -> list[Tensor]:
    """For each row of scores: `most` boxes' numbers, and how many of them are picks."""
    found = suppressed(boxes.unsqueeze(0), scores.unsqueeze(0), most, iou, least, centred=False)
    picks, counts = (tensor.select(0, 0) for tensor in found)
    return [lengthened(_first(picks, counts), 1, most), counts]


def _suppression(
    boxes: Stored, scores: Stored, most: Stored, *thresholds: Stored
) -> tuple[Tensor, Tensor, Tensor]:
    fits = scores.rank == 1 and boxes.shape == (scores.size, 4) and scores.size < 1 << 30
    expect(fits, f"boxes {boxes} and scores {scores} must be [n, 4] and [n]")
    expect(all(t.dtype is FLOAT32 for t in (boxes, scores, *thresholds)), "it needs float32")
    expect(all(t.size == 1 for t in thresholds), "each threshold must be one number")
    integral(most)
    limit = known.scalar(most, "max_output_size")
    expect(limit >= 0, f"max_output_size cannot be {limit}")
    iou, least, *sigma = (threshold.permute([]) for threshold in thresholds)
    if scores.size == 0 or any(not known.is_constant(s) or known.array(s) > 0 for s in sigma):
        picks, kept, count = empty(INT32, [limit]), empty(FLOAT32, [limit]), empty(INT32, ())
        work = mutable(picks), mutable(kept), result(count), mutable(copy(scores))
        launch(suppress_softly, *work, copy(boxes.permute((1, 0))), iou, least, *sigma or [iou])
        return _first(picks, count), _first(kept, count), count
    found = _picks(boxes, scores.unsqueeze(0), limit, elementwise(_just_below, iou), least)
    picks, count = (tensor.select(0, 0) for tensor in found)
    return picks, _first(gather(scores, picks), count), count


@builtin("NON_MAX_SUPPRESSION_V4")
def suppression(
    boxes: Stored, scores: Stored, most: Stored, iou: Stored, least: Stored
) -> tuple[Tensor, Tensor]:
    picks, _, count = _suppression(boxes, scores, most, iou, least)
    return picks, count


@builtin("NON_MAX_SUPPRESSION_V5")
def soft_suppression(
    boxes: Stored, scores: Stored, most: Stored, iou: Stored, least: Stored, sigma: Stored
) -> tuple[Tensor, Tensor, Tensor]:
    return _suppression(boxes, scores, most, iou, least, sigma)


def _decoded(offsets: Tensor, anchors: Tensor, scales: list[float]) -> Tensor:
    """From centres and sizes relative to the anchors, to corners. All are [4, boxes]."""

    def corner(*values: Value) -> Value:
        shift, growth, centre, size, shift_scale, growth_scale, side = values
        return (shift / shift_scale * size + centre) + side * maths.exp(
            growth / growth_scale
        ) * size

    divisors = known.constant(scales, FLOAT32).unsqueeze(1)
    halves = (t.slice(0, first, 2) for t in (offsets, anchors, divisors) for first in (0, 2))
    sides = known.constant([[[-0.5]], [[0.5]]], FLOAT32)
    corners = empty(FLOAT32, (2, 2, offsets.shape[1]))
    return reshape(elementwise(corner, *halves, sides, into=corners), offsets.shape)


def _best(scores: Tensor, count: Size) -> list[Tensor]:
    """Up to `count` of the highest along the last axis, filled up with zeros, and their places."""
    found = registry.find("TopK").lower(scores, known.from_sizes([min(count, scores.shape[-1])]))
    return [lengthened(tensor, scores.rank - 1, count) for tensor in found]


@custom("TFLite_Detection_PostProcess")
def detections(
    encoded: Stored,
    predictions: Stored,
    anchors: Stored,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
    _output_quantized: bool = False,
    _support_output_type_float_in_quantized_op: bool = False,
) -> tuple[Tensor, ...]:
    """Boxes, classes, scores and their number. The last two options only instruct converters.

    Regular suppression treats each class alone. The fast kind ranks boxes by their best class.
    """
    fits = encoded.rank == predictions.rank == 3 and encoded.shape[:2] == predictions.shape[:2]
    fits = fits and encoded.shape[0] == 1 and encoded.shape[2] >= 4 and not encoded.is_empty
    fits = fits and anchors.shape == (encoded.shape[1], 4)
    expect(fits, f"{encoded}, {predictions} and the anchors {anchors} do not fit each other")
    background, each = predictions.shape[2] - num_classes, max_classes_per_detection
    expect(num_classes > 0 and 0 <= background <= 1, f"{predictions} has no {num_classes} classes")
    expect(min(max_detections, each, detections_per_class) > 0, "it may detect nothing")
    known.allow(32 * max_detections * each)
    offsets = dequantize(encoded).select(0, 0).slice(1, 0, 4)
    corners = [tensor.permute((1, 0)) for tensor in (offsets, dequantize(anchors))]
    boxes = _decoded(corners[0], corners[1], [y_scale, x_scale, h_scale, w_scale]).permute((1, 0))
    iou = known.constant(nms_iou_threshold, FLOAT32)
    least = elementwise(_just_below, known.constant(nms_score_threshold, FLOAT32))

    def real(codes: Tensor) -> Tensor:
        return dequantize(stored(codes, predictions.q))

    expect(len(predictions.q.scales) <= 1, f"{predictions} needs one scale")
    codes = predictions.select(0, 0).slice(1, background, num_classes)
    if use_regular_nms:
        by_class, most = (
            real(copy(codes.permute((1, 0)))),
            min(detections_per_class, max_detections),
        )
        picks, counts = _picks(boxes, by_class, most, iou, least)
        candidates = _first(gather_elements(by_class, picks, axis=1), counts, -math.inf)
        scores, places = _best(reshape(candidates, [picks.size]), max_detections * each)
        count = elementwise(lambda n: minimum(n, max_detections), reduce_sum(counts, keepdims=0))
        classes, picks = (
            elementwise(lambda p: p // most, places),
            gather(reshape(picks, [picks.size]), places),
        )
        filled = count
    else:
        # The largest code is the largest score, so only the picked rows are dequantized whole.
        best = real(reduce_max(codes, [1], keepdims=0)).unsqueeze(0)
        picks, count = (t.select(0, 0) for t in _picks(boxes, best, max_detections, iou, least))
        scores, classes = (reshape(t, [t.size]) for t in _best(real(gather(codes, picks)), each))
        picks = reshape(picks.unsqueeze(1).broadcast_to((max_detections, each)), [scores.size])
        filled = elementwise(lambda n: n * each, count)
    found = gather(boxes, picks).permute((1, 0)), cast(classes, FLOAT32), scores
    boxes, classes, scores = (_first(tensor, filled) for tensor in found)
    outputs = boxes.permute((1, 0)), classes, scores, cast(count, FLOAT32)
    return tuple(tensor.unsqueeze(0) for tensor in outputs)
