"""Finds the true elements of a mask: one pass counts them, and one lists them."""

from lanewise.dtypes import INT64, UINT8
from lanewise.jit import (
    Variable,
    as_value,
    grid,
    intrinsic,
    mask_bits,
    spans,
    target,
    when,
)
from lanewise.kernels.compaction import set_bits
from lanewise.kernels.views import Fused, View


def _width(mask: Fused) -> int:
    return min((target().lanes(view.dtype) for view in mask.views), default=target().lanes(UINT8))


def count_true(total: Fused, mask: Fused) -> None:
    *outer, length = mask.shape
    count = Variable(0, INT64)
    for row in grid(outer):
        for span in spans(0, length, _width(mask)):
            count += intrinsic("ctpop", mask_bits(mask[*row, span] & span.mask)).astype(INT64)
    total[0] = count


def list_true(coordinates: View, mask: Fused) -> None:
    """`coordinates` is [rank, count]."""
    *outer, length = mask.shape
    found = Variable(0)
    for row in grid(outer):
        for span in spans(0, length, _width(mask)):
            for lane in set_bits(mask_bits(mask[*row, span] & span.mask)):
                with when(found < coordinates.shape[1]):
                    for axis, position in enumerate([*row, lane + span.start]):
                        coordinates[axis, found] = as_value(position).astype(INT64)
                    found += 1
