"""Plans the product kernels, for matrix products and convolutions alike.

`left` is [batch, rows, depth] and `right` is [batch, depth, columns], where batch, rows and depth
may each be any number of axes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lanewise.dtypes import FLOAT32, FLOAT64, INT8, UINT8, Array, DType
from lanewise.graph.bands import Rows, by_rows
from lanewise.graph.compute import cast, copy, elementwise, reshape
from lanewise.graph.dims import Dim, Size, ceil_div, product, same
from lanewise.graph.known import array, constant, derive, is_constant
from lanewise.graph.operands import Operand, Term, merged, ordered, result
from lanewise.graph.plan import current, defer, empty, launch
from lanewise.graph.tensor import Tensor, merge_axes
from lanewise.kernels.product import blocked, dots
from lanewise.kernels.product.pruned import pruned_product
from lanewise.kernels.product.recoded import recoded_product
from lanewise.kernels.product.short import short_product
from lanewise.kernels.product.slices import MOST_FLOAT32_TERMS
from lanewise.kernels.product.tile import Tile
from lanewise.ops.onnx.reductions.reduce import reduce_sum
from lanewise.ops.panels import Packing, is_streamed, narrowest, packed, packed_in_each_call
from lanewise.ops.pruning import pruning
from lanewise.ops.recoding import recoding, suits_groups

_SHORT_SUM, _MANY_ROWS, _LIGHT_EPILOGUE = 64, 128, 6  # in steps of the dot, rows and operations
_FEW_LANES = 4  # a tile that leaves more of a vector to one column is slower than a reduction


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


def plain_tile(right: Tensor, dot: dots.Dot, rows: Size) -> Tile:
    columns = right.shape[-1]
    known = None if isinstance(columns, Dim) else columns
    return Tile.for_columns(current().target, dot, known, one_row=same(rows, 1))


def plain_packing(right: Tensor, run: int, dot: dots.Dot, rows: Size) -> tuple[Tile, Packing]:
    """For constant weights."""
    tile = plain_tile(right, dot, rows)
    return tile, Packing.of(tile, run, streamed=is_streamed(right, dot.right))


def _suits_short_product(left: Tensor, out: Operand, batch_rank: int) -> bool:
    """Its code has the epilogue once for each sum of a tile."""
    lead = len(out.shape) - 1
    if not (current().target.threaded and all(t.is_static for t in (left, *out.tensors))):
        return False
    is_light = sum(isinstance(part, Term) for part in ordered(out.expression)) <= _LIGHT_EPILOGUE
    is_tall = product(out.shape[:batch_rank]) == 1 and product(out.shape[:lead]) >= _MANY_ROWS
    return is_light and is_tall and product(left.shape[lead:]) <= _SHORT_SUM


class _Method(NamedTuple):
    kernel: Callable[..., None]
    left: Tensor
    right: Tensor
    tile: Tile
    keywords: dict[str, Any]
    may_be_short: bool = False  # `right` is whole panels, which `short_product` can read too


@by_rows(lambda _, left, right, out, batch: Rows([1, 3], range(batch, len(out.shape) - 1)))
def _lower(
    kernel: Callable[..., None],
    left: Tensor,
    right: Tensor,
    out: Operand,
    batch_rank: int,
    *,
    tile: Tile,
    may_be_short: bool,
    how: dict[str, Any],
) -> None:
    """Merge the axes of rows, and those of the batch, as far as the fused operands allow."""
    lead = len(out.shape) - 1
    depth = left.shape[lead:], left.strides[lead:]
    rows = left.restride(out.shape, (*left.strides[:lead], 0))
    if may_be_short and _suits_short_product(left, out, batch_rank):
        rows, out = merged((rows, out), 0, lead)
        left = rows.restride((*rows.shape[:-1], *depth[0]), (*rows.strides[:-1], *depth[1]))
        launch(short_product, left, right, out, depth_rank=len(depth[0]), tile=tile)
        return
    panels = right.restride(
        out.shape, (*right.strides[:batch_rank], *[0] * (lead + 1 - batch_rank))
    )
    matrix = right.shape[batch_rank:], right.strides[batch_rank:]
    rows, panels, out = merged((rows, panels, out), batch_rank, lead)
    row_rank = rows.rank - 1 - batch_rank
    rows, panels, out = merged((rows, panels, out), 0, batch_rank)
    batch_rank = rows.rank - 1 - row_rank
    rows = merged(rows, batch_rank, rows.rank - 1)
    # Images get a batch axis even if it is 1 long, so that other batches need no other kernel.
    if rows.rank == batch_rank + 3:
        rows = rows.unsqueeze(batch_rank)
    if len(out.shape) == batch_rank + 3:
        out = out.viewed(lambda tensor: tensor.unsqueeze(batch_rank))
    left = rows.restride((*rows.shape[:-1], *depth[0]), (*rows.strides[:-1], *depth[1]))
    right = right.restride(
        (*panels.shape[:batch_rank], *matrix[0]), (*panels.strides[:batch_rank], *matrix[1])
    )
    how = how | {"whole_panels": same(out.shape[-1] % tile.width, 0)}
    launch(kernel, left, right, out, batch_rank=batch_rank, depth_rank=len(depth[0]), **how)


def _blocked(
    left: Tensor, right: Tensor, tile: Tile, *, is_packed: bool = True, streamed: bool = False
) -> _Method:
    steps = left.slice(-1, 0, ceil_div(left.shape[-1], tile.dot.depth), tile.dot.depth)
    how = {"tile": tile, "streamed": streamed}
    how["right_varies"] = not is_packed or isinstance(right.shape[-1], Dim)
    return _Method(blocked.product, steps, right, tile, how, is_packed and not streamed)


def _tile_of_weights(left: Tensor, right: Tensor, batch_rank: int, dot: dots.Dot) -> Tile:
    """A step is folded over neighbouring terms only."""
    run = int(left.shape[-1])
    runs = int(product(right.shape[batch_rank:-1])) // run
    near = run if same(left.strides[-1], 1) and current().optimise else 1
    return Tile.for_weights(current().target, dot, int(right.shape[-1]), runs * run // near, near)


def _as_one_matrix(left: Tensor, right: Tensor, batch_rank: int) -> Tensor | None:
    """The weights of a convolution's groups, side by side."""
    if same(product(left.shape[:batch_rank]), 1):
        return right
    groups, columns = int(right.shape[0]), int(right.shape[-1])
    if not (batch_rank == 1 and same(left.shape[0], groups) and suits_groups(columns, groups)):
        return None
    return right.move_axis(0, -2).try_reshape((*right.shape[1:-1], groups * columns))


def _method(left: Tensor, right: Tensor, batch_rank: int, dot: dots.Dot, rows: Size) -> _Method:
    if not is_constant(right):
        tile = plain_tile(right, dot, rows)
        if not (dot.total.is_float and current().target.caches):
            return _blocked(left, packed_in_each_call(right, batch_rank, tile), tile)
        batch, columns = right.shape[:batch_rank], right.shape[-1]
        right = reshape(right, (*batch, product(right.shape[batch_rank:-1]), columns))
        return _blocked(left, right, tile, is_packed=False)
    run = int(left.shape[-1])
    if dot.total is FLOAT32 and current().optimise:
        dot = replace(dot, right=narrowest(right))
        in_runs = same(left.strides[-1], 1) and left.dtype is FLOAT32
        matrix = _as_one_matrix(left, right, batch_rank) if in_runs else None
        if matrix is right and (pruned := pruning(right, rows, are_pixels=batch_rank > 0)):
            values = pruned.values.broadcast_to((*left.shape[:batch_rank], pruned.values.size))
            return _Method(pruned_product, left, values, pruned.keywords["tile"], pruned.keywords)
        if matrix and (found := recoding(matrix, run, dot, rows)):
            panels = found.panels.broadcast_to((*left.shape[:batch_rank], found.panels.size))
            return _Method(
                recoded_product, left, panels, found.cuts.form.tile, found.keywords(rows)
            )
    tile, packing = plain_packing(right, run, dot, rows)
    if isinstance((best := _tile_of_weights(left, right, batch_rank, dot)).dot, dots.Folded):
        tile, packing = best, Packing.of(best, run, streamed=packing.streamed)
    return _blocked(left, packed(right, batch_rank, packing), tile, streamed=packing.streamed)


def contract(
    left: Tensor, right: Tensor, batch_rank: int, dot: dots.Dot, out: Tensor | None = None
) -> Tensor:
    """The sums of products, as [batch, rows, columns]. `right` may broadcast over the batch."""
    lead = left.rank - (right.rank - batch_rank - 1)
    columns = right.shape[-1]
    out = out or empty(dot.total, (*left.shape[:lead], columns))
    if left.is_empty or right.is_empty:
        return copy(constant(0, dot.total), out)
    (runs,) = merge_axes([left], lead)
    if same(columns, 1) and dot.total.is_float and same(left.strides[-1], 1):
        # A tile would use one lane, unless it is folded; a reduction has them all along the depth.
        has_windows = is_constant(right) and runs.rank > lead + 1
        if not (has_windows and _tile_of_weights(runs, right, batch_rank, dot).width <= _FEW_LANES):
            vector = right.select(-1, 0)
            for _ in range(lead - batch_rank):
                vector = vector.unsqueeze(batch_rank)
            terms = empty(dot.total, left.shape)
            elementwise(lambda a, b: a * b.astype(a.dtype), left, vector, into=terms)
            return copy(reduce_sum(terms, range(lead, left.rank), keepdims=0).unsqueeze(-1), out)
    way = _method(runs, right, batch_rank, dot, product(left.shape[batch_rank:lead]))
    panels = way.right.broadcast_to((*left.shape[:batch_rank], *way.right.shape[batch_rank:]))
    how = {"tile": way.tile, "may_be_short": way.may_be_short, "how": way.keywords}
    flops = 2 * left.size * columns
    defer(_lower, way.kernel, way.left, panels, result(out), batch_rank, flops=flops, **how)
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
