"""Key-value caches of a fixed capacity, which a caller may have updated in place."""

from lanewise.graph.compute import copy, elementwise, iota, kept_before
from lanewise.graph.tensor import Tensor
from lanewise.jit import Span, Value, any_lane, require
from lanewise.kernels.views import SpanAware
from lanewise.ops.checks import expect, same_dtype
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.rows import like
from lanewise.ops.scattering import Scatter


@SpanAware
def _within(start: Value, step: Value, room: Value, count: Value, span: Span) -> Value:
    wrong = span.mask & ((start < 0) | (start > room - count))
    require(~any_lane(wrong), "a write index is not between 0 and {}", (room - count)[0])
    return start + step


def _around(start: Value, step: Value, room: Value, count: Value) -> Value:
    return (start % room + room + step) % room


def written_at(
    past: Tensor,
    new: Tensor,
    starts: Tensor,
    axis: int,
    *,
    circular: bool = False,
    zeros_after: bool = False,
) -> Tensor:
    """`past`, with `new` from `starts` on along `axis`. Those are int64, for its leading axes.

    With `zeros_after`, nothing of `past` follows, unless it is updated in place. For that to
    happen, `past` must be an input that nothing reads later, and the result an output.
    """
    same_dtype(past, new)
    fits = new.rank == past.rank and new.shape[axis] <= past.shape[axis]
    expect(
        fits and new.select(axis, 0).shape == past.select(axis, 0).shape,
        f"the update {new} does not fit along axis {axis} of {past}",
    )
    room, count, starts = past.shape[axis], new.shape[axis], along(starts, 0, past.rank)
    if zeros_after:
        present = elementwise(kept_before, past, along(iota(room), axis, past.rank), starts)
    else:
        present = copy(past, like(past))
    steps, along_axis = along(iota(count), axis, past.rank), range(axis, axis + 1)
    places = elementwise(_around if circular else _within, starts, steps, room, count)
    return Scatter(past, new, [places], along_axis, along_axis).update(present, "none")
