"""Plans products whose rows come from a ReLU, and so are about half zeros."""

from lanewise.dtypes import FLOAT32, DType
from lanewise.graph.bands import Rows, by_rows
from lanewise.graph.dims import Size
from lanewise.graph.known import is_constant, verdict
from lanewise.graph.operands import Operand, merged, result, source
from lanewise.graph.plan import current, defer, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.kernels.product import dots
from lanewise.kernels.product.sparse_rows import panel_vectors, sparse_rows_product
from lanewise.kernels.product.tile import Tile
from lanewise.ops.live_taps import all_finite
from lanewise.ops.panels import Packing, narrowest, packed

_MOST_WIDENED_WEIGHTS = 1 << 18
_MOST_TERMS = 1 << 15  # of a sum, whose slices are added up one by one


def may_skip(x: Tensor, w: Tensor, depth: Size) -> bool:
    """Whether `product_of_sparse_rows` is right for these, and can be fast."""
    plan = current()
    # Only with AVX-512 are the bits of a slice a few instructions. Products in int16 are faster.
    suits = plan.target.has("avx512bw") and plan.precision != "fast" and x.dtype is FLOAT32
    fits = is_constant(w) and not x.is_empty and depth <= _MOST_TERMS
    return suits and fits and verdict(all_finite, w)


def held_as(w: Tensor) -> DType:
    """Narrow weights are widened for each row that takes them, so few of them stay wide."""
    return FLOAT32 if w.size <= _MOST_WIDENED_WEIGHTS else narrowest(w)


@by_rows(lambda x, panels, out, tile: Rows([0, 2], range(len(out.shape) - 1)))
def _lower(x: Operand, panels: Tensor, out: Operand, tile: Tile) -> None:
    lead = len(out.shape) - 1
    x = merged(x, lead)
    depth = {id(leaf): (leaf.shape[lead:], leaf.strides[lead:]) for leaf in x.leaves}
    rows = [leaf.restride(out.shape, (*leaf.strides[:lead], 0)) for leaf in x.leaves]
    rows, out = merged((rows, out), 0, lead)
    fewer = dict(zip(depth, rows, strict=True))

    def with_merged_rows(leaf: Tensor) -> Tensor:
        (shape, strides), row = depth[id(leaf)], fewer[id(leaf)]
        return row.restride((*row.shape[:-1], *shape), (*row.strides[:-1], *strides))

    launch(sparse_rows_product, x.viewed(with_merged_rows), panels, out, tile=tile)


def product_of_sparse_rows(x: Tensor, w: Tensor) -> Tensor:
    """[*rows, *depth] times a finite constant [*depth, columns]."""
    dot, columns = dots.plain(current().target, FLOAT32, held_as(w), FLOAT32), int(w.shape[-1])
    tile = Tile(dot, panel_vectors(-(-columns // dot.lanes)), 1)
    panels = packed(w, 0, Packing.of(tile, int(w.shape[-2]), streamed=False))
    out = empty(FLOAT32, (*x.shape[: x.rank + 1 - w.rank], columns))
    defer(_lower, source(x), panels, result(out), tile, flops=2 * x.size * columns)
    return out
