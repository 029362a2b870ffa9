"""Tables that embed tokens are held narrow, and only once if they also score the tokens."""

import numpy as np

from lanewise.dtypes import BFLOAT16, FLOAT32, UINT16, Array, DType
from lanewise.graph.compute import cast, elementwise, iota
from lanewise.graph.known import derive, is_constant
from lanewise.graph.plan import current
from lanewise.graph.tensor import Tensor
from lanewise.kernels.product import dots
from lanewise.ops.contraction import plain_packing
from lanewise.ops.onnx.movement.gathers import gather, gathered
from lanewise.ops.panels import is_streamed, narrowest, packed
from lanewise.ops.recoding import as_coarse


def tied_gather(table: Tensor, indices: Tensor) -> Tensor:
    """Gather from the panels that a product with the transposed table packs."""
    if not (table.dtype.compute is FLOAT32 and table.rank == 2 and is_constant(table)):
        return gather(table, indices)
    (rows, depth), weights = map(int, table.shape), table.permute([1, 0])
    dot = dots.plain(current().target, FLOAT32, narrowest(weights), FLOAT32)
    if not is_streamed(weights, dot.right) or as_coarse(weights, depth):
        return gather(table, indices)
    tile, packing = plain_packing(weights, depth, dot, 1)
    shape = [tile.vectors, packing.panels(rows), packing.padded_run, dot.lanes]
    panels = packed(weights, 0, packing).split_axis(0, shape)
    row = gather(iota(rows), indices).unsqueeze(-1)  # checked, and not negative
    coordinates = {
        0: elementwise(lambda r: r // dot.lanes % tile.vectors, row),
        1: elementwise(lambda r: r // tile.width, row),
        3: elementwise(lambda r: r % dot.lanes, row),
    }
    strides = [*[0] * indices.rank, dot.lanes]
    return cast(gathered(panels, coordinates, (*indices.shape, depth), strides), table.dtype)


def _bits(table: Array, dtype: DType) -> Array:
    if dtype is BFLOAT16:  # without ml_dtypes, which is slow to import
        return np.ascontiguousarray(np.ascontiguousarray(table).view(np.uint16)[..., 1::2])
    return table.astype(dtype.numpy).view(np.uint16)


def narrow_gather(table: Tensor, indices: Tensor) -> Tensor:
    """For a float32 table that a narrower float holds."""
    dtype, shape = narrowest(table), [int(size) for size in table.shape]
    return cast(gather(derive(_bits, UINT16, shape, table, dtype).view(dtype), indices), FLOAT32)
