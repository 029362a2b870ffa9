"""Decides whether a float32 product skips the zeros of its weights, and lists the others."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lanewise.dtypes import FLOAT32, INT32, UINT8, Array
from lanewise.graph.dims import Size
from lanewise.graph.known import array, derive, is_constant, verdict
from lanewise.graph.operands import mutable
from lanewise.graph.plan import current, empty, threads
from lanewise.graph.tensor import Tensor
from lanewise.kernels.product import dots
from lanewise.kernels.product.pruned import PANEL, SLICE, TERMS_AT_ONCE, Lists
from lanewise.kernels.product.tile import Tile

# In multiply-adds of a plain product: a term that is taken, the start and end of a column's slice,
# and the turning of a term or a sum
_TERM, _LIST, _TURN = 1.6, 3, 7
_WORTHWHILE = 0.9  # of a plain product's time
_LEAST_ROWS = 32  # fewer leave most lanes empty
_LEAST_LANES = 8
_MOST_DEPTH = 1 << 15  # a thread holds that many terms of a block of rows
_VECTORS = 4, 5, 3  # of a block. More would leave the first-level cache, and fewer wait for sums.
_SAMPLED, _LARGE_PRIME = 2048, 2654435761  # weights, and the distance between them


def _kept_share(weights: Array) -> float:
    """Of a sample from all over them, which decides only speed."""
    places = np.arange(_SAMPLED, dtype=np.int64) * _LARGE_PRIME % weights.size
    return int(np.count_nonzero(weights[np.unravel_index(places, weights.shape)])) / _SAMPLED


def kept_share(weights: Tensor) -> float:
    """Of the weights, those that are not zero; or 1 if the others cannot be skipped."""
    plan = current()
    suits = plan.optimise and plan.target.threaded and plan.target.lanes(FLOAT32) >= _LEAST_LANES
    is_known = is_constant(weights) and weights.dtype.is_float and not weights.is_empty
    return verdict(_kept_share, weights) if suits and is_known else 1


def pruned_time(kept: float, depth: int, columns: int) -> float:
    """Over a plain product's, or 1 if skipping would not pay."""
    time = kept * _TERM + _LIST / min(depth, SLICE) + _TURN / depth + _TURN / columns
    return time if time < _WORTHWHILE and depth <= _MOST_DEPTH else 1


def _blocks(weights: Array) -> Iterator[Array]:
    """Each slice of each panel, as [column, term]."""
    matrix = weights.reshape(-1, weights.shape[-1])
    for first in range(0, matrix.shape[1], PANEL):
        for start in range(0, len(matrix), SLICE):
            block = matrix[start : start + SLICE, first : first + PANEL].T.astype(np.float32)
            yield np.pad(block, [(0, PANEL - len(block)), (0, 0)])


def _heads(weights: Array) -> Array:
    pairs = np.array([-(-np.count_nonzero(block, axis=1) // 2) for block in _blocks(weights)])
    order = np.argsort(-pairs, axis=1, kind="stable")
    heads = np.stack([order, np.take_along_axis(pairs, order, 1)], -1).astype(np.uint8)
    return heads.reshape(-(-weights.shape[-1] // PANEL), -1, PANEL, 2)


def _listed(weights: Array, heads: Array) -> Iterator[tuple[Array, Array]]:
    """Each block's terms and values. An odd one is paired with a zero."""
    for block, head in zip(_blocks(weights), heads.reshape(-1, PANEL, 2), strict=True):
        ordered = np.pad(block[head[:, 0]], [(0, 0), (0, 1)])
        is_listed = ordered != 0
        is_listed[:, -1] = is_listed.sum(1) % 2
        yield is_listed.nonzero()[1] % block.shape[1], ordered[is_listed]


def _terms(weights: Array, heads: Array) -> Array:
    lists = [terms.astype(np.uint8) for terms, _ in _listed(weights, heads)]
    return np.concatenate([*lists, np.zeros(TERMS_AT_ONCE, np.uint8)])


def _values(weights: Array, heads: Array) -> Array:
    return np.concatenate([values for _, values in _listed(weights, heads)])


def _starts(heads: Array) -> Array:
    counts = 2 * heads[..., 1].sum(-1, np.int32)
    return np.asarray(np.cumsum(counts, dtype=np.int32).reshape(counts.shape) - counts)


class Pruning(NamedTuple):
    """The right operand and the keywords of `pruned_product`."""

    values: Tensor
    keywords: dict[str, Any]


def pruning(weights: Tensor, rows: Size, are_pixels: bool) -> Pruning | None:
    """For one matrix of weights."""
    columns, on = int(weights.shape[-1]), current().target
    depth, lanes = int(weights.size) // columns, on.lanes(FLOAT32)
    if pruned_time(kept_share(weights), depth, columns) == 1:
        return None
    # A sentence may well be short, so its length is worth a guard. An image's size is not.
    if (isinstance(rows, int) or not are_pixels) and rows < _LEAST_ROWS:
        return None
    blocks = [-(-columns // PANEL), -(-depth // SLICE)]
    heads = derive(_heads, UINT8, [*blocks, PANEL, 2], weights)
    if not (count := 2 * int(array(heads)[..., 1].sum())):
        return None
    starts, terms = (
        derive(_starts, INT32, blocks, heads),
        derive(_terms, UINT8, [count + TERMS_AT_ONCE], weights, heads),
    )
    needed = -(-rows // lanes) if isinstance(rows, int) else 0
    # A last block of one or two vectors is computed as such.
    height = lanes * min(_VECTORS, key=lambda n: -needed % n if needed % n > 2 else 0)
    # A flag comes first, and the last vector of terms is turned whole.
    workspace = mutable(empty(FLOAT32, (threads(), lanes + (depth + lanes) * height)))
    tile = Tile(dots.plain(on, FLOAT32, FLOAT32, FLOAT32), PANEL // lanes, height)
    how = {"lists": Lists._make([heads, starts, terms]), "workspace": workspace, "tile": tile}
    return Pruning(derive(_values, FLOAT32, [count], weights, heads), how)
