"""The kernel behind every operator that reads at computed positions."""

from collections.abc import Sequence

from lanewise.dtypes import INT64
from lanewise.jit import (
    Int,
    Span,
    Value,
    any_lane,
    as_value,
    copy_elements,
    either,
    fold_lanes,
    iota,
    is_static,
    require,
    spans,
    target,
    when,
    where,
)
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.elementwise import COPIED, suits_memcpy
from lanewise.kernels.sizes import open_sizes
from lanewise.kernels.views import Fused, View

_CHUNK = 2048  # elements of a long row that one task takes


def _checked(index: Value, length: Int, span: Span) -> Value:
    """Positions from the front, or a failed run. Lanes past a tail get 0."""
    index, limit = span.keep(index.astype(INT64), 0), as_value(length).astype(INT64)
    position = where(index < 0, index + limit, index)

    def outside(index: Value) -> Value:
        return (index < -limit) | (index >= limit)

    with when(any_lane(outside(index))):
        culprit = fold_lanes(index, lambda a, b: where(outside(a), a, b))
        require(False, "index {} is out of range for an axis of length {}", culprit, limit)
    return position.astype(target().index)


@open_sizes(lambda out, *_, **__: dict.fromkeys(range(3), range(len(out.shape) - 1)))
def gather(
    out: Fused,
    data: View,
    indices: Sequence[Fused],
    axes: Sequence[tuple[Int, Int]],
    *,
    singly: bool,
) -> None:
    """Each element comes from its place in `data`, moved by each index along its axis.

    All operands have one shape. `axes` holds the length and the stride of each indexed axis.
    """
    *outer, length = out.shape
    leaves = [leaf for index in indices for leaf in index.leaves]
    whole_rows = all(is_static(leaf.strides[-1], 0) for leaf in leaves)
    width = min(target().lanes(view.dtype) for view in (data, *out.views))
    width = width if whole_rows else min(width, 1 if singly else 2 * target().lanes(INT64))

    def moved(row: Sequence[Int], span: Span) -> Value:
        offset = as_value(0)
        for index, (size, stride) in zip(indices, axes, strict=True):
            offset = offset + _checked(index[*row, span], size, span) * stride
        return offset

    for row, start, stop in row_chunks(
        outer, length, COPIED if whole_rows else _CHUNK, 2 if whole_rows else 8
    ):
        if whole_rows:
            found = View(data.shape, data.strides, data.pointer + moved(row, Span(0, 1)))
            into, count = out.views[0], stop - start
            for by_library in either(not out.instructions and suits_memcpy(into, found, count)):
                if by_library:
                    copy_elements(into.at([*row, start]), found.at([*row, start]), count)
                    continue
                for span in spans(start, stop, width):
                    out[*row, span] = found[*row, span]
        else:
            for span in spans(start, stop, width):
                lanes = span.keep(iota(span.width, target().index), 0) * data.strides[-1]
                out[*row, span] = data.at([*row, span]).gather(moved(row, span) + lanes)
