"""Decides whether a float32 product is paired or coarse, and plans it.

The choice rests on the processor, the settings and the weights, and on whether the rows are fixed
and few.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lanewise.dtypes import BOOL, FLOAT32, INT16, INT32, Array
from lanewise.graph.dims import Size, same
from lanewise.graph.known import array, derive
from lanewise.graph.operands import mutable
from lanewise.graph.plan import current, empty, threads
from lanewise.graph.tensor import Tensor
from lanewise.kernels.attention.panels import KEYS
from lanewise.kernels.attention.products import Forms
from lanewise.kernels.product import coarse, dots, paired
from lanewise.kernels.product.coded import MOST_ROWS, Form
from lanewise.kernels.product.coded_block import Slicing
from lanewise.kernels.product.recoded import MOST_BLOCK_ROWS
from lanewise.kernels.product.slices import FLOAT_TERMS
from lanewise.kernels.product.tile import Tile
from lanewise.ops.panels import Packing, in_panels, packed

# With fewer columns or a shorter run of depth, coding the rows takes what the step gains.
_LEAST_COLUMNS, _LEAST_RUN = 64, 48
_LEAST_HEAD, _LEAST_PAIRED_HEAD = 32, 48
LEAST_PAIRED_ROWS = 7  # fewer fit one plain tile, which waits only for the weights
_LEAST_BLOCK_ROWS = 48
_PANEL_VECTORS = 2  # a `CodedBlock` takes no other number
_BLOCK_SHARE = 0.65  # of the second-level cache, for a thread's coded rows
_MOST_BLOCK_BYTES = 1 << 22
# Real activations have about this mass over their norm, per root of their number, or more.
_USUAL_EVENNESS = 0.5
_LEAST_PAIRED_SHARE = 0.5  # of the panels' slices
_COST_OF_LEVELLING = 0.08  # scaling the columns takes about as long as leaving this share unpaired
# Pairing takes a bit from the largest codes. With more squared error than this in the weights, a
# row with an outlier would be less exact than in float16.
_MOST_COST_OF_PAIRING = 1.25
_LEAST_GAIN = 2.0**-40
# Shares of a column of coarse weights. With more zeros, its sums may be far below the rows' norm.
# Faint weights are rounded away from zero, so with more of them the sums may drift.
_MOST_ZEROS, _MOST_FAINT = 1 / 4, 1 / 16
_FAINT = 2.0**-12  # of the usual weight
_DEAD = 2.0**-16  # of the usual column: training leaves such columns, and their weights are noise
# A coded product's time over a plain one's, and its pass over the rows in plain columns
_PAIRED_TIME, _INT16_TIME, _PAIRED_INT16_TIME, _CODING_COLUMNS = 0.71, 0.53, 0.4, 10
_CORRECTING_TERMS = 10  # that take as long as starting and ending a slice of a paired sum
_WORTHWHILE = 0.97  # of a plain product's time


@dataclass(frozen=True)
class _Cuts:
    """The slices of a matrix whose depth is `runs` of `run` terms."""

    slicing: Slicing
    runs: int
    run: int

    @property
    def form(self) -> Form:
        return self.slicing.form

    @property
    def length(self) -> int:
        return self.slicing.length(self.run)

    @property
    def count(self) -> int:
        return self.runs * -(-self.run // self.length)


@dataclass(frozen=True)
class Recoding:
    """What a `CodedBlock` needs beside its rows."""

    panels: Tensor
    coding: Any  # a `Coding` of tensors
    cuts: _Cuts

    def keywords(self, rows: Size) -> dict[str, Any]:
        """For `recoded_product`."""
        cuts, caches = self.cuts, current().target.caches
        assert caches is not None
        tile, size = cuts.form.tile, cuts.form.size
        row_bytes = cuts.runs * cuts.run * tile.dot.left.itemsize
        most = max(int(_BLOCK_SHARE * caches.second_level) // row_bytes, _LEAST_BLOCK_ROWS)
        most = min(most, MOST_BLOCK_ROWS, _MOST_BLOCK_BYTES // row_bytes)
        most = min(most, rows + tile.rows - 1) if isinstance(rows, int) else most
        workspace = empty(FLOAT32, (threads(), cuts.count, max(most // tile.rows, 1), size))
        return {"coding": self.coding, "slicing": cuts.slicing, "workspace": mutable(workspace)}


def _panel_width() -> int:
    return _PANEL_VECTORS * current().target.lanes(FLOAT32)


def _form(dot: dots.Dot, length: int) -> Form:
    on = current().target
    plain_rows = min(Tile.of_width(on, dot, _PANEL_VECTORS).rows, MOST_ROWS)
    rows, vectors = on.tuning.paired_tile or (plain_rows, _PANEL_VECTORS)
    return Form(Tile(dot, vectors, rows), length, pairs=on.tuning.paired_tile is not None)


def _sliced(weights: Tensor, run: int, dot: dots.Dot, most: int) -> tuple[_Cuts, Packing]:
    """The weights are packed as for a plain product."""
    columns = int(weights.shape[-1])
    packing = Packing.of(Tile.for_columns(current().target, dot, columns), run, streamed=True)
    slicing = Slicing(_form(dot, most), packing.vectors)
    return _Cuts(slicing, int(weights.size) // columns // run, run), packing


def _slices(weights: Array, cuts: _Cuts) -> Iterator[Array]:
    """Each as float32 [term, column]."""
    length = cuts.length
    for terms in weights.reshape(-1, cuts.run, weights.shape[-1]):
        for start in range(0, cuts.run, length):
            yield terms[start : start + length].astype(np.float32, copy=False)


def _in_whole_panels(figures: Array, tile: Tile) -> Array:
    return np.pad(figures, [(0, 0), (0, -figures.shape[1] % tile.width)])


def _pairing_figures(weights: Array, cuts: _Cuts, levels: bool) -> Array:
    """For each slice: the usual norm, the panels' needs, and the columns' other measures."""
    tile = cuts.form.tile
    measures = (paired.measure(part, levels) for part in _slices(weights, cuts))
    norms, *of_columns = map(np.array, zip(*measures, strict=True))
    corrections, needs, *levelling = (_in_whole_panels(x, tile) for x in of_columns)
    needs = needs.reshape(len(needs), -1, tile.width).max(-1)
    return np.hstack([corrections, *levelling[: 2 * levels], needs, norms[:, None]])


def _pairing(weights: Tensor, cuts: _Cuts, levels: bool) -> tuple[paired.Pairing, float]:
    """And the share of the panels' slices that rows as even as real ones would pass."""
    panels = -(-int(weights.shape[-1]) // cuts.form.tile.width)
    columns, kinds = panels * cuts.form.tile.width, 3 if levels else 1
    shape = [cuts.count, kinds * columns + panels + 1]
    figures = derive(_pairing_figures, FLOAT32, shape, weights, cuts, levels)
    needs = figures.slice(1, kinds * columns, panels)
    levelling = (figures.slice(1, n * columns, columns) if levels else None for n in (1, 2))
    coding = paired.Pairing._make([figures.select(1, shape[1] - 1), figures, needs, *levelling])
    usual = _USUAL_EVENNESS * math.sqrt(min(cuts.length, cuts.run))
    return coding, float(np.mean(array(needs) <= usual))


def _paired_time(columns: int, run: int) -> float:
    """Over a plain product's. The last panel is computed whole."""
    if current().target.tuning.paired_tile is None or columns < _LEAST_COLUMNS:
        return 1
    computed = columns + -columns % _panel_width()
    each = _PAIRED_TIME + _CORRECTING_TERMS / min(max(run, 1), FLOAT_TERMS)
    return (computed * each + _CODING_COLUMNS) / columns


def _as_paired(weights: Tensor, run: int, dot: dots.Dot, rows: Size) -> Recoding | None:
    """Unless too many of the weights would need rows more even than real ones are."""
    fits = _paired_time(int(weights.shape[-1]), run) < _WORTHWHILE
    are_few = isinstance(rows, int) and rows < LEAST_PAIRED_ROWS
    if not fits or are_few:
        return None
    cuts, packing = _sliced(weights, run, dot, FLOAT_TERMS)
    coding, share = _pairing(weights, cuts, levels=False)
    if share < 1 - _COST_OF_LEVELLING:
        levelled, more = _pairing(weights, cuts, levels=True)
        coding, share = (levelled, more) if more > share + _COST_OF_LEVELLING else (coding, share)
    if share < _LEAST_PAIRED_SHARE:
        return None
    return Recoding(packed(weights, 0, packing), coding, cuts)


def _gains(weights: Array, cuts: _Cuts) -> Array:
    """[slice, term]: a term's typical weight, up to 1. NaN if they are sparse or not finite."""
    depth, axes = math.prod(weights.shape[:-1]), tuple(range(weights.ndim - 1))
    peaks = np.maximum(weights.max(axes), -weights.min(axes)).astype(np.float32)
    is_live = ~(peaks < _DEAD * np.median(peaks))
    gains = np.ones((cuts.count, cuts.length), np.float32)
    zeros, faint = np.zeros((2, is_live.sum()))
    with np.errstate(all="ignore"):
        for into, part in zip(gains, _slices(weights, cuts), strict=True):
            sizes = abs(part if is_live.all() else part[:, is_live])
            sizes /= np.maximum(sizes.max(0), coarse.LEAST_PEAK)
            usual, typical = sizes.mean(1), np.sqrt(np.einsum("kn,kn->k", sizes, sizes))
            into[: len(part)] = np.maximum(typical / (typical.max() or 1), _LEAST_GAIN)
            zeros += np.count_nonzero(sizes == 0, axis=0)
            faint += np.count_nonzero(sizes <= _FAINT * usual[:, None], axis=0)
    is_sparse = (zeros > _MOST_ZEROS * depth) & (zeros < depth)
    return gains * math.nan if np.any(is_sparse | (faint - zeros > _MOST_FAINT * depth)) else gains


def _quantized(weights: Array, gains: Array, cuts: _Cuts) -> Iterator[tuple[Array, Array]]:
    for part, gain in zip(_slices(weights, cuts), gains, strict=True):
        yield coarse.quantize(part / gain[: len(part), None], cuts.form.pairs)


def _bears_pairing(weights: Array, gains: Array, cuts: _Cuts) -> Array:
    parts = zip(_slices(weights, cuts), gains, strict=True)
    costs = [coarse.cost_of_pairing(part / gain[: len(part), None]) for part, gain in parts]
    return np.array([np.mean(costs) <= _MOST_COST_OF_PAIRING])


def _codes(weights: Array, gains: Array, cuts: _Cuts, packing: Packing) -> Array:
    codes = [part for part, _ in _quantized(weights, gains, cuts)]
    return in_panels(np.concatenate(codes), 0, packing)


def _coarse_figures(weights: Array, gains: Array, cuts: _Cuts) -> Array:
    """The columns' corrections, and the bits of their factors."""
    figures = [
        (coarse.corrections(codes), factors.astype(np.float32).view(np.int32))
        for codes, factors in _quantized(weights, gains, cuts)
    ]
    kinds = map(np.array, zip(*figures, strict=True))
    return np.array([_in_whole_panels(kind, cuts.form.tile) for kind in kinds])


def allows_int16() -> bool:
    """Whether the user does, and the processor is faster at it."""
    return current().precision == "fast" and dots.pair_lanes(current().target) > 0


def suits_groups(columns: int, groups: int) -> bool:
    """Whether groups of these `columns` can be coded as one matrix: no panel may lie in two."""
    return groups == 1 or (columns >= _LEAST_COLUMNS and columns % _panel_width() == 0)


def time_over_plain(columns: int, groups: int = 1, run: int = FLOAT_TERMS) -> float:
    """Of a product with dense, constant weights, whose rows are contiguous for a `run`."""
    if columns < _LEAST_COLUMNS or not suits_groups(columns, groups):
        return 1
    if allows_int16() and run >= _LEAST_RUN:
        pairs = current().target.tuning.paired_tile is not None
        return (_PAIRED_INT16_TIME if pairs else _INT16_TIME) + _CODING_COLUMNS / columns
    return time if (time := _paired_time(columns, run)) < _WORTHWHILE else 1


def as_coarse(weights: Tensor, run: int) -> Recoding | None:
    """If the weights are dense."""
    columns = int(weights.shape[-1])
    depth = int(weights.size) // columns
    joins = run < min(_LEAST_RUN, depth) and depth <= coarse.TERMS  # as in a network's first layer
    run = depth if joins else run
    if not allows_int16() or columns < _LEAST_COLUMNS or run < _LEAST_RUN:
        return None
    cuts, packing = _sliced(weights, run, dots.pairs(current().target, INT16), coarse.TERMS)
    gains = derive(_gains, FLOAT32, [cuts.count, cuts.length], weights, cuts)
    if not np.isfinite(array(gains)).all():
        return None
    pairs = cuts.form.pairs and bool(array(derive(_bears_pairing, BOOL, [1], weights, gains, cuts)))
    form = replace(cuts.form, pairs=pairs)
    cuts = replace(cuts, slicing=replace(cuts.slicing, form=form, joins=joins))
    recipe, width = (weights, gains, cuts), cuts.form.tile.width
    codes = derive(_codes, INT16, packing.shape(weights, 0), *recipe, packing)
    figures = derive(_coarse_figures, INT32, [2, cuts.count, -(-columns // width) * width], *recipe)
    corrections, factors = figures.select(0, 0), figures.select(0, 1).view(FLOAT32)
    return Recoding(codes, coarse.Quantizing._make([gains, corrections, factors]), cuts)


def recoding(weights: Tensor, run: int, dot: dots.Dot, rows: Size) -> Recoding | None:
    """For one matrix of weights. The rows are contiguous for `run` terms at a time."""
    return as_coarse(weights, run) or _as_paired(weights, run, dot, rows)


def attention_forms(keys: Tensor, values: Tensor, tile: Tile, sees_all: bool) -> Forms:
    """For attention on the plain `tile`, where every query `sees_all` keys or some may be masked.

    Values share their scales, so one that is masked could take the others' digits. They are never
    paired as floats, since weights are too uneven.
    """
    on, size = current().target, int(keys.shape[-1])
    in_rows = keys.dtype is FLOAT32 and same(keys.strides[-1], 1)
    if not (current().optimise and in_rows and size <= coarse.TERMS):
        return Forms()
    if allows_int16() and size >= _LEAST_HEAD:
        dot = dots.pairs(on, INT16)
        codes_values = sees_all and _LEAST_HEAD <= int(values.shape[-1]) <= coarse.TERMS
        forms = Forms(_form(dot, size), _form(dot, KEYS) if codes_values else None)
    else:
        pairs = on.tuning.paired_tile is not None and size >= _LEAST_PAIRED_HEAD
        forms = Forms(_form(tile.dot, size) if pairs else None)
    return forms if all(form.tile.width == tile.width for form in forms if form) else Forms()
