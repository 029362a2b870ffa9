"""Language models use one table to embed tokens and to score them. It is held only once."""

from lanewise.dtypes import FLOAT32
from lanewise.graph.compute import elementwise, iota
from lanewise.graph.known import is_constant
from lanewise.graph.plan import current
from lanewise.graph.tensor import Tensor
from lanewise.kernels.product import dots
from lanewise.kernels.product.tile import Tile
from lanewise.ops.contraction import is_streamed, packed
from lanewise.ops.onnx.movement.gathers import gather, gathered


def tied_gather(table: Tensor, indices: Tensor) -> Tensor:
    """Gather from the panels that a product with the transposed table packs."""
    on = current().target
    dot = dots.plain(on, FLOAT32, FLOAT32, FLOAT32)
    fits = table.dtype is FLOAT32 and table.rank == 2 and is_constant(table)
    if not (fits and dot.depth == 1 and is_streamed(table, dot)):
        return gather(table, indices)
    rows, depth = map(int, table.shape)
    tile = Tile.for_columns(on, dot, rows)
    panels = packed(table.permute([1, 0]), 0, depth, tile, streamed=True)
    panels = panels.split_axis(0, [tile.vectors, -(-rows // tile.width), depth, dot.lanes])
    row = gather(iota(rows), indices).unsqueeze(-1)  # checked, and not negative
    coordinates = {
        0: elementwise(lambda r: r // dot.lanes % tile.vectors, row),
        1: elementwise(lambda r: r // tile.width, row),
        3: elementwise(lambda r: r % dot.lanes, row),
    }
    return gathered(panels, coordinates, (*indices.shape, depth), [*[0] * indices.rank, dot.lanes])
