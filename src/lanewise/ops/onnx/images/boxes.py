"""The operators of object detection."""

from collections.abc import Callable, Sequence

from lanewise.dtypes import FLOAT32, INT32, INT64
from lanewise.graph import known
from lanewise.graph.compute import contiguous
from lanewise.graph.dims import Size, hint, larger, product, smaller
from lanewise.graph.operands import mutable, result
from lanewise.graph.plan import current, empty, launch, threads
from lanewise.graph.tensor import Tensor
from lanewise.kernels import boxes as kernels
from lanewise.kernels import suppression
from lanewise.ops.attributes import one_of
from lanewise.ops.checks import expect, floating, integral
from lanewise.ops.registry import operator
from lanewise.ops.rows import at_most

_USUAL_RATIO = 2  # samples along the side of a bin, where each box has its own number


def _channels_last(
    x: Tensor, rois: Tensor, columns: int, bins: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The images, as a view, and an output for their boxes."""
    floating(x, rois)
    expect(x.rank == 4 and x.shape[2] * x.shape[3] != 0, f"it needs 2-D images, but got {x}")
    expect(rois.rank == 2 and rois.shape[1] == columns, f"rois {rois} must have {columns} columns")
    expect(len(bins) == 2 and min(bins) > 0, f"a box cannot be pooled to {list(bins)}")
    return x.move_axis(1, 3), empty(x.dtype, (rois.shape[0], *bins, x.shape[1]))


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    images, out = _channels_last(x, rois, 4, (output_height, output_width))
    integral(batch_indices)
    expect(batch_indices.shape == rois.shape[:1], f"{batch_indices} must number the boxes {rois}")
    transform = coordinate_transformation_mode
    one_of("mode", mode, ("avg", "max"))
    one_of("coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel"))
    pixels_read = product(out.shape[:3]) * 4 * (sampling_ratio or _USUAL_RATIO) ** 2
    if x.shape[3] == 1 or hint(pixels_read) >= hint(x.shape[0] * x.shape[2] * x.shape[3]):
        images = contiguous(images)  # with the channels last, a pixel is read in whole vectors
    arguments = result(out), images, rois, batch_indices, spatial_scale, max(sampling_ratio, 0)
    launch(kernels.roi_align, *arguments, aligned=transform == "half_pixel", largest=mode == "max")
    return out.move_axis(3, 1)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    images, out = _channels_last(x, rois, 5, pooled_shape)
    launch(kernels.max_roi_pool, result(out), contiguous(images), rois, spatial_scale)
    return out.move_axis(3, 1)


def suppressed(
    boxes: Tensor, scores: Tensor, most: Size, iou: Tensor, least: Tensor | None, *, centred: bool
) -> tuple[Tensor, Tensor]:
    """For each image and class, room for `most` picks or all the boxes, and how much is filled."""
    images, classes, count = scores.shape
    expect(count < 1 << 30, f"{count} boxes are too many")
    limit = smaller(most, count)
    picks, counts = empty(INT32, (images, classes, limit + 2)), empty(INT32, (images, classes))
    kernel: Callable[..., None] = suppression.suppress_few
    workspace = [picks, counts]
    is_shared = current().target.threaded and hint(classes) > 1
    if not (is_shared and count != 0 and at_most(count, suppression.FEW)):
        kernel, words = (
            suppression.suppress,
            empty(INT64, (threads(), 2, count + suppression.SLACK)),
        )
        workspace += words, empty(FLOAT32, (threads(), limit + 2, 4))
    launch(kernel, *map(mutable, workspace), boxes, scores, limit, iou, least, centred=centred)
    return picks.slice(2, 0, limit), counts


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    iou, least = iou_threshold or known.constant(0, FLOAT32), score_threshold
    expect(floating(boxes, scores, iou, least) is FLOAT32, f"it needs float32, but got {boxes}")
    expect(
        scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4),
        f"boxes {boxes} and scores {scores} must be [batch, n, 4] and [batch, classes, n]",
    )
    expect(iou.size == (least or iou).size == 1, "each threshold must be one number")
    expect(not most or most.dtype.is_integer, f"the number of boxes to keep cannot be {most}")
    limit = larger(known.scalar(most or 0, "max_output_boxes_per_class"), 0)
    picks, counts = suppressed(boxes, scores, limit, iou, least, centred=bool(center_point_box))
    rows, length = empty(INT64, (picks.size, 3)), empty(INT64, ())
    launch(suppression.list_picks, mutable(rows), result(length), picks, counts)
    return rows.slice(0, 0, known.scalar(length, "the number of picks"))
