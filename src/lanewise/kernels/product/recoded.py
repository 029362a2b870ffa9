"""Products with constant weights, whose rows are first coded: see `coded`.

As in `blocked`, a task is one block of rows by one panel. Each thread codes its block once, and
keeps it for the block's other panels.
"""

from typing import Any

from lanewise.dtypes import FLOAT32
from lanewise.jit import parallel, scratch, volume, worker
from lanewise.kernels.product.blocked import Blocks, HeldBlocks, write_sums
from lanewise.kernels.product.coded import Coding
from lanewise.kernels.product.coded_block import CodedBlock, Slicing
from lanewise.kernels.product.prefetching import ResultLines
from lanewise.kernels.sizes import OpenAxes, open_sizes
from lanewise.kernels.views import Fused, Strided, View

MOST_BLOCK_ROWS = 256


def _open_axes(left: Any, _: Any, out: Any, slicing: Slicing, **how: Any) -> OpenAxes:
    lefts = range(1, len(left.shape) - slicing.joins * how["depth_rank"])
    return {
        0: lefts,
        1: [1],
        2: range(1, len(out.shape)),
        "coding": range(2),
        "workspace": range(3),
    }


@open_sizes(_open_axes)
def recoded_product(
    left: View,
    right: View,
    out: Fused,
    *,
    batch_rank: int,
    depth_rank: int,
    coding: Coding,
    workspace: View,
    slicing: Slicing,
    whole_panels: bool,
) -> None:
    """As `blocked.product`, for streamed panels, and a `left` that counts terms.

    The batch's matrices lie side by side, as one.
    The `workspace` is [thread, slice, tile, element].
    """
    assert batch_rank == 1
    rows = Strided(left.shape[1:-depth_rank], left.strides[1:-depth_rank])
    depth = Strided(left.shape[-depth_rank:], left.strides[-depth_rank:])
    tile, columns, terms = slicing.form.tile, out.shape[-1], volume(depth.shape)
    runs = (1, terms) if slicing.joins else (volume(depth.shape[:-1]), depth.shape[-1])
    blocks = Blocks(volume(rows.shape), tile, workspace.shape[2], even=True)
    blocks = blocks.shared_by_rows(terms, columns)
    held, cost = HeldBlocks(workspace.shape[0]), blocks.cost(terms, streamed=True)
    groups, panels = out.shape[0], tile.panels(columns)
    for number, group, panel in parallel([blocks.count, groups, panels], cost):
        first, stop = blocks.bounds(number)
        memory = View(workspace.shape[1:], workspace.strides[1:], workspace.at(worker()))
        block = CodedBlock(memory, stop - first, *runs, coding, slicing)
        with held.if_new(number * groups + group):
            block.encode(left.at([group]), rows, depth, first)
        sums = scratch(FLOAT32, MOST_BLOCK_ROWS * tile.width)
        results = ResultLines.of(out, [group], first, panel, tile)
        tiles = block.multiply(right, groups * columns, group * panels + panel, sums, results)
        # Tile by tile, so that the stores drain while the next one multiplies.
        for row, height in tiles:
            top, line = first + row, sums + row * tile.width
            write_sums(out, line, tile, [group], top, top + height, panel, whole_panels)
