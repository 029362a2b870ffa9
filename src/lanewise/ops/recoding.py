"""Decides whether a float32 product with constant weights is paired or coarse, and plans it.

The choice rests on the processor, the settings and the weights, and on whether the rows are fixed
and few.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.dtypes import FLOAT32, INT16, Array, DType
from lanewise.graph.dims import Size
from lanewise.graph.known import array, derive
from lanewise.graph.operands import mutable
from lanewise.graph.plan import current, empty, threads
from lanewise.graph.tensor import Tensor
from lanewise.kernels.product import coarse, dots, paired
from lanewise.kernels.product.prefetching import MANY_TILES
from lanewise.kernels.product.recoded import Slicing
from lanewise.kernels.product.slices import FLOAT_TERMS
from lanewise.kernels.product.tile import Tile
from lanewise.ops.panels import Packing, in_panels, is_streamed, packed

# With fewer columns or a shorter run of depth, recoding the rows takes what the step gains.
_LEAST_COLUMNS, _LEAST_RUN = 128, 64
_LEAST_PAIRED_COLUMNS, _LEAST_PAIRED_RUN = 256, 128
_MOST_WASTE = 0.04  # of the columns, in the last panel, before a narrower tile is taken
_MOST_BLOCK_ROWS = 192
_MOST_BLOCK_BYTES = 1 << 21  # of a thread's recoded rows
# Real activations have about this mass over their norm, per root of their number, or more.
_USUAL_EVENNESS = 0.5
_LEAST_PAIRED_SHARE = 0.5  # of the panels' slices
_LEAST_GAIN = 2.0**-40
# Shares of a column of coarse weights. With more zeros, its sums may be far below the rows' norm.
# Faint weights are rounded away from zero, so with more of them the sums may drift.
_MOST_ZEROS, _MOST_FAINT = 1 / 4, 1 / 16
_FAINT = 2.0**-12  # of the usual weight


@dataclass(frozen=True)
class Recoding:
    """What `recoded_product` needs beside the rows and the result."""

    panels: Tensor
    coding: Any  # a `Coding` of tensors
    slicing: Slicing
    runs: int

    def keywords(self, rows: Size) -> dict[str, Any]:
        tile = self.slicing.tile
        row_bytes = self.slicing.workspace(self.runs, 1)[0] * FLOAT32.itemsize
        most = min(_MOST_BLOCK_ROWS, _MOST_BLOCK_BYTES // row_bytes)
        most = min(most, rows + tile.rows - 1) if isinstance(rows, int) else most
        tiles = max(most // tile.rows, 1)
        _, size = self.slicing.workspace(self.runs, tiles * tile.rows)
        workspace = mutable(empty(FLOAT32, (threads(), size)))
        how = {"coding": self.coding, "slicing": self.slicing}
        return how | {"workspace": workspace, "block_tiles": tiles}


def _slicing(tile: Tile, run: int, most: int) -> Slicing:
    """Slices of whole steps, with as few zeros as one slice more allows."""
    fewest, step = -(-run // most), tile.dot.depth
    choices = [Slicing(tile, n, -(-run // (n * step)) * step) for n in (fewest, fewest + 1)]
    fitting = (s for s in choices if (s.count - 1) * s.length < run)
    return min(fitting, key=lambda slicing: slicing.count * slicing.length)


def _slices(weights: Array, run: int, slicing: Slicing) -> Iterator[Array]:
    """Each as float32 [term, column], without its zeros."""
    for terms in weights.reshape(-1, run, weights.shape[-1]):
        for start in range(0, run, slicing.length):
            yield terms[start : start + slicing.length].astype(np.float32, copy=False)


def _in_whole_panels(figures: Array, tile: Tile) -> Array:
    return np.pad(figures, [(0, 0), (0, -figures.shape[1] % tile.width)])


def pairing_for(weights: Tensor, run: int, stored: DType) -> Slicing | None:
    """The shape of the paired product, where the processor and the sizes suit one."""
    on, columns = current().target, int(weights.shape[-1])
    dot = paired.Paired(FLOAT32, stored, FLOAT32, on.lanes(FLOAT32))
    tiles = [Tile(dot, vectors, rows) for rows, vectors in on.tuning.paired_tiles]
    fits = columns >= _LEAST_PAIRED_COLUMNS and run >= _LEAST_PAIRED_RUN
    if not (tiles and fits and is_streamed(weights, stored)):
        return None
    tile = next((t for t in tiles if -columns % t.width <= _MOST_WASTE * columns), tiles[-1])
    return _slicing(tile, run, FLOAT_TERMS)


def packing_for(slicing: Slicing, run: int) -> Packing:
    return Packing.of(slicing.tile, run, streamed=True, padded_run=slicing.count * slicing.length)


def _pairing_figures(weights: Array, run: int, slicing: Slicing) -> Array:
    """For each slice: the columns' corrections, the panels' needs, and the usual norm."""
    tile = slicing.tile
    measures = map(paired.measure, _slices(weights, run, slicing))
    norms, corrections, needs = map(np.array, zip(*measures, strict=True))
    needs = _in_whole_panels(needs, tile).reshape(len(needs), -1, tile.width).max(-1)
    return np.hstack([_in_whole_panels(corrections, tile), needs, norms[:, None]])


def _as_paired(weights: Tensor, run: int, slicing: Slicing, rows: Size) -> Recoding | None:
    """Unless too many of the weights would need rows more even than real ones are."""
    if isinstance(rows, int) and rows < MANY_TILES * slicing.tile.rows:
        return None
    tile, runs = slicing.tile, int(weights.size // weights.shape[-1]) // run
    panels = -(-int(weights.shape[-1]) // tile.width)
    columns = panels * tile.width
    shape = [runs * slicing.count, columns + panels + 1]
    figures = derive(_pairing_figures, FLOAT32, shape, weights, run, slicing)
    needs = figures.slice(1, columns, panels)
    if np.mean(array(needs) <= _USUAL_EVENNESS * math.sqrt(slicing.length)) < _LEAST_PAIRED_SHARE:
        return None
    coding = paired.Pairing._make([figures.select(1, shape[1] - 1), figures, needs])
    return Recoding(packed(weights, 0, packing_for(slicing, run)), coding, slicing, runs)


def _gains(weights: Array, run: int, slicing: Slicing) -> Array:
    """[slice, term]: a term's usual weight, up to 1. NaN if they are sparse or not finite."""
    depth, columns = math.prod(weights.shape[:-1]), weights.shape[-1]
    gains = np.ones((depth // run * slicing.count, slicing.length), np.float32)
    zeros, faint = np.zeros((2, columns))
    with np.errstate(all="ignore"):
        for into, part in zip(gains, _slices(weights, run, slicing), strict=True):
            sizes = abs(part)
            sizes /= np.maximum(sizes.max(0), coarse.LEAST_PEAK)
            usual = sizes.mean(1)
            into[: len(part)] = np.maximum(usual / (usual.max() or 1), _LEAST_GAIN)
            zeros += np.count_nonzero(sizes == 0, axis=0)
            faint += np.count_nonzero(sizes <= _FAINT * usual[:, None], axis=0)
    is_sparse = (zeros > _MOST_ZEROS * depth) & (zeros < depth)
    return gains * math.nan if np.any(is_sparse | (faint - zeros > _MOST_FAINT * depth)) else gains


def _quantized(
    weights: Array, gains: Array, run: int, slicing: Slicing
) -> Iterator[tuple[Array, Array]]:
    for part, gain in zip(_slices(weights, run, slicing), gains, strict=True):
        yield coarse.quantize(part / gain[: len(part), None])


def _codes(weights: Array, gains: Array, run: int, slicing: Slicing) -> Array:
    codes = [part.astype(np.int16) for part, _ in _quantized(weights, gains, run, slicing)]
    return in_panels(np.concatenate(codes), 0, packing_for(slicing, run))


def _factors(weights: Array, gains: Array, run: int, slicing: Slicing) -> Array:
    factors = [factor for _, factor in _quantized(weights, gains, run, slicing)]
    return _in_whole_panels(np.array(factors), slicing.tile)


def as_coarse(weights: Tensor, run: int) -> Recoding | None:
    """If the user allows int16, the processor is faster at it, and the weights are dense."""
    on, columns = current().target, int(weights.shape[-1])
    fits = columns >= _LEAST_COLUMNS and run >= _LEAST_RUN
    if current().precision != "fast" or not dots.pair_lanes(on) or not fits:
        return None
    tile = Tile.for_columns(on, dots.pairs(on, INT16), columns)
    slicing, runs = _slicing(tile, run, coarse.TERMS), int(weights.size) // columns // run
    count = runs * slicing.count
    gains = derive(_gains, FLOAT32, [count, slicing.length], weights, run, slicing)
    if not np.isfinite(array(gains)).all():
        return None
    recipe, padded = (weights, gains, run, slicing), -(-columns // tile.width) * tile.width
    codes = derive(_codes, INT16, packing_for(slicing, run).shape(weights, 0), *recipe)
    coding = coarse.Quantizing._make([gains, derive(_factors, FLOAT32, [count, padded], *recipe)])
    return Recoding(codes, coding, slicing, runs)


def recoding(weights: Tensor, run: int, pairing: Slicing | None, rows: Size) -> Recoding | None:
    """For one matrix of weights. The rows are contiguous for `run` terms at a time."""
    return as_coarse(weights, run) or (_as_paired(weights, run, pairing, rows) if pairing else None)
