"""Plans the one product kernel, for matrix products and convolutions alike.

`left` is [batch, rows, depth] and `right` is [batch, depth, columns], where batch, rows and depth
may each be any number of axes.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.dtypes import FLOAT32, FLOAT64, INT8, UINT8, Array, DType
from lanewise.graph.compute import cast, copy, elementwise, reshape
from lanewise.graph.dims import Dim, Size, ceil_div, product, same
from lanewise.graph.known import array, constant, derive, is_constant
from lanewise.graph.operands import Operand, merged, mutable, result, source
from lanewise.graph.plan import current, defer, empty, launch
from lanewise.graph.tensor import Tensor, merge_axes
from lanewise.kernels.product import blocked as kernels
from lanewise.kernels.product import dots
from lanewise.kernels.product.packing import pack
from lanewise.kernels.product.slices import MOST_FLOAT32_TERMS
from lanewise.kernels.product.tile import Tile
from lanewise.model.constants import aligned_zeros
from lanewise.ops.onnx.reductions.reduce import reduce_sum


def dot_for(left: DType, right: Tensor, total: DType) -> dots.Dot:
    """The step that `contract` takes. The caller gives it a left operand of dtype `dot.left`."""
    shifted = right.dtype is UINT8 and total.is_integer
    return dots.fastest(current().target, left, INT8 if shifted else right.dtype, total)


def sum_dtype(wanted: DType, terms: Size) -> DType:
    """The dtype in which that many terms are added up."""
    return FLOAT64 if wanted is FLOAT32 and terms > MOST_FLOAT32_TERMS else wanted


def with_slack(fresh: Tensor, dot: dots.Dot) -> Tensor:
    """Let a dot read past the end of a new tensor. Weights of zero cancel what it finds there."""
    fresh.buffer.size += dot.depth - 1
    return fresh


def _panels(right: Array, batch_rank: int, run: int, tile: Tile, streamed: bool) -> Array:
    """As [batch, panel, step, vector, lane, dot.depth], or `streamed` with the vector first.

    Each run of depth is padded to whole steps.
    """
    dot, batch = tile.dot, right.shape[:batch_rank]
    runs = math.prod(right.shape[batch_rank:-1]) // run
    depth, panels = (runs, -(-run // dot.depth)), -(-right.shape[-1] // tile.width)
    middle = (tile.vectors, panels, *depth) if streamed else (panels, *depth, tile.vectors)
    packed = aligned_zeros((math.prod(batch), *middle, dot.lanes, dot.depth), dot.right)
    vectors = packed.swapaxes(1, 2) if streamed else np.moveaxis(packed, 4, 2)
    for number, start in enumerate(range(0, right.shape[-1], dot.lanes)):
        part = right[..., start : start + dot.lanes].reshape(len(packed), runs, run, -1)
        if part.dtype != packed.dtype:
            part = (part ^ 0x80).view(np.int8)
        into = vectors[:, number // tile.vectors, number % tile.vectors, :, :, : part.shape[3]]
        for lane in range(dot.depth):
            values = part[:, :, lane :: dot.depth]
            into[:, :, : values.shape[2], :, lane] = values
    return packed.reshape(*batch, -1)


def is_streamed(weights: Tensor, dot: dots.Dot) -> bool:
    caches = current().target.caches
    return caches is not None and weights.size * dot.right.itemsize > caches.resident


def packed(right: Tensor, batch_rank: int, run: int, tile: Tile, streamed: bool = False) -> Tensor:
    """`right` as [batch, panels]. The innermost `run` steps of depth are contiguous on the left."""
    batch, columns = right.shape[:batch_rank], right.shape[-1]
    depth = product(right.shape[batch_rank:-1])
    step, fixed = tile.dot.depth, is_constant(right)
    padded = depth // run * ceil_div(run, step) if fixed else ceil_div(depth, step)
    shape = (*batch, ceil_div(columns, tile.width) * tile.width * padded * step)
    if fixed:
        recipe = right, batch_rank, run, tile, streamed
        return derive(_panels, tile.dot.right, [*map(int, shape)], *recipe)
    if right.dtype is not tile.dot.right:
        right = elementwise(lambda value: value ^ 0x80, right, dtype=INT8)
    out = empty(tile.dot.right, shape)
    launch(pack, source(reshape(right, (*batch, depth, columns))), mutable(out), tile=tile)
    return out


def _lower(left: Tensor, right: Tensor, out: Operand, batch_rank: int, **how: Any) -> None:
    """Merge the axes of rows, and those of the batch, as far as the fused operands allow."""
    lead = len(out.shape) - 1
    depth = left.shape[lead:], left.strides[lead:]
    rows = left.restride(out.shape, (*left.strides[:lead], 0))
    panels = right.restride(out.shape, (*right.strides[:-1], *[0] * (lead + 1 - batch_rank)))
    rows, panels, out = merged((rows, panels, out), batch_rank, lead)
    row_rank = rows.rank - 1 - batch_rank
    rows, panels, out = merged((rows, panels, out), 0, batch_rank)
    batch_rank = rows.rank - 1 - row_rank
    rows = merged(rows, batch_rank, rows.rank - 1)
    left = rows.restride((*rows.shape[:-1], *depth[0]), (*rows.strides[:-1], *depth[1]))
    right = right.restride(
        (*panels.shape[:batch_rank], right.shape[-1]), (*panels.strides[:batch_rank], 1)
    )
    launch(
        kernels.product, left, right, out, batch_rank=batch_rank, depth_rank=len(depth[0]), **how
    )


def contract(
    left: Tensor, right: Tensor, batch_rank: int, dot: dots.Dot, out: Tensor | None = None
) -> Tensor:
    """The sums of products, as [batch, rows, columns]. `right` may broadcast over the batch."""
    lead = left.rank - (right.rank - batch_rank - 1)
    columns = right.shape[-1]
    out = out or empty(dot.total, (*left.shape[:lead], columns))
    if left.is_empty or right.is_empty:
        return copy(constant(0, dot.total), out)
    if same(columns, 1) and dot.total.is_float and same(left.strides[-1], 1):
        # A tile would use one lane; a reduction has them all along the depth.
        vector = right.select(-1, 0)
        for _ in range(lead - batch_rank):
            vector = vector.unsqueeze(batch_rank)
        terms = empty(dot.total, left.shape)
        elementwise(lambda a, b: a * b.astype(a.dtype), left, vector, into=terms)
        return copy(reduce_sum(terms, range(lead, left.rank), keepdims=0).unsqueeze(-1), out)
    flops = 2 * left.size * columns
    (left,) = merge_axes([left], lead)
    one_row = same(product(left.shape[batch_rank:lead]), 1)
    tile = Tile.for_columns(
        current().target, dot, None if isinstance(columns, Dim) else columns, one_row
    )
    run = left.shape[-1]
    fixed = is_constant(right)
    streamed = fixed and is_streamed(right, dot)
    panels = packed(right, batch_rank, int(run) if fixed else 0, tile, streamed)
    panels = panels.broadcast_to((*left.shape[:batch_rank], panels.shape[-1]))
    steps = left.slice(-1, 0, ceil_div(run, dot.depth), dot.depth)
    defer(_lower, steps, panels, result(out), batch_rank, tile=tile, streamed=streamed, flops=flops)
    return out


def _sum_of_depth(right: Array, batch_rank: int, total: DType) -> Array:
    return np.asarray(right.sum(tuple(range(batch_rank, right.ndim - 1)), total.numpy))


@dataclass(frozen=True)
class ZeroPoints:
    """Each broadcasts to the product's shape."""

    left: Tensor
    right: Tensor


def contract_integers(
    left: Tensor,
    right: Tensor,
    batch_rank: int,
    dot: dots.Dot,
    zeros: ZeroPoints,
    out: Tensor | None = None,
) -> Tensor:
    """The exact sums of (left - zero) * (right - zero)."""
    total, depth_shape = dot.total, right.shape[batch_rank:-1]
    sums = contract(left, right, batch_rank, dot, out)
    row_axes = [1] * (sums.rank - batch_rank - 1)
    # The kernel has multiplied left + left_shift by right + right_shift.
    right_shift = -128 if right.dtype is not dot.right else 0
    left_zero, right_zero = cast(zeros.left, total), cast(zeros.right, total)
    if not (is_constant(zeros.right) and (array(zeros.right) == -right_shift).all()):
        ones = constant(1, dot.right).broadcast_to((*[1] * batch_rank, *depth_shape, 1))
        row_sums = contract(left, ones, batch_rank, dot)
        sums = elementwise(lambda s, r, z: s - r * (z + right_shift), sums, row_sums, right_zero)
    left_shift = dot.left_shift
    if is_constant(zeros.left) and (array(zeros.left) == -left_shift).all():
        return sums
    batch, columns = right.shape[:batch_rank], right.shape[-1]
    if is_constant(right):
        shape = [*map(int, batch), int(columns)]
        column_sums = derive(_sum_of_depth, total, shape, right, batch_rank, total)
    else:
        column_sums = reduce_sum(cast(right, total), range(batch_rank, right.rank - 1), keepdims=0)
    column_sums = column_sums.try_reshape((*batch, *row_axes, columns)) or column_sums
    centred = elementwise(
        lambda s, z, n: s - z * n.astype(s.dtype), column_sums, right_zero, product(depth_shape)
    )
    offset = elementwise(lambda s, z: s * (z + left_shift), centred, left_zero)
    return elementwise(lambda s, o: s - o, sums, offset)
