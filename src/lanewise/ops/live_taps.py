"""Convolutions in pieces that leave out the products in the padding.

A large window on a small image, as in a segmenter's head or along a video's frames, has many there.
Each axis stays whole, or is cut by taps into pieces that are added up, or by outputs into pieces
that are joined.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import Array
from lanewise.graph.compute import copy, elementwise, pad
from lanewise.graph.dims import Size, ceil_div, hint, larger, same, smaller
from lanewise.graph.known import constant, is_constant, verdict
from lanewise.graph.plan import current, empty
from lanewise.graph.tensor import Tensor
from lanewise.ops.convolution_costs import Choice, Layer, Method, cheapest, cost_of_joining
from lanewise.ops.windows import Window, channels_last

Convolve = Callable[[Tensor, Tensor, Window, Method], Tensor]

_MOST_LIVE_SHARE = 0.8  # of the products; with more, pieces are not worth a look
_WORTHWHILE = 0.92  # of the whole layer's cost, which is too rough to go for a smaller gain
_MOST_PIECES = 32
_MOST_GROWTH = 4  # of an axis that is cut, from the power of two below its length when planned
_MOST_TAPS = 64  # along an axis: each is looked at while planning
_MOST_REPEATED_WEIGHTS = 1 << 19  # pieces by outputs each hold a copy of their taps
# Which taps are live is guarded. Below this, only a tiny image would gain for the plans it costs.
_LEAST_GUARDED_DILATION = 6


class _Piece(NamedTuple):
    """Some taps, and the outputs that they are computed for, along one axis."""

    tap: int
    taps: int
    first: Size
    length: Size
    is_inside: bool = True  # whether it reads no padding


def _by_taps(x: Tensor, window: Window, axis: int, of: Callable[[Size], Size]) -> list[_Piece]:
    """Each tap with the outputs for which it lies inside the input. Sizes go through `of`."""
    stride, found = window.strides[axis], []
    for tap in range(int(window.kernel[axis])):
        shift = tap * window.dilations[axis] - of(window.pads[axis][0])
        first = larger(ceil_div(-shift, stride), 0)
        stop = smaller(ceil_div(of(x.shape[axis + 2]) - shift, stride), of(window.output[axis]))
        if stop > first:
            found.append(_Piece(tap, 1, first, stop - first))
    return found


def _apart(taps: Sequence[_Piece], length: Size) -> list[_Piece]:
    return list(taps)


def _whole(taps: Sequence[_Piece], length: Size) -> list[_Piece]:
    """Without the outer taps that only ever see padding."""
    return [_Piece(taps[0].tap, taps[-1].tap + 1 - taps[0].tap, 0, length, False)]


def _by_outputs(taps: Sequence[_Piece], length: Size) -> list[_Piece]:
    """Outputs with the same live taps. Those with none take one that is dead."""
    ends = sorted([0, length, *(t.first for t in taps), *(t.first + t.length for t in taps)])
    pieces = []
    for first, stop in itertools.pairwise(ends):
        if stop > first:
            live = [t.tap for t in taps if t.first <= first < t.first + t.length]
            pieces.append(
                _Piece(min(live, default=0), len(live) or 1, first, stop - first, bool(live))
            )
    return pieces


_Cut = Callable[[Sequence[_Piece], Size], list[_Piece]]
_Cuts = Sequence[_Cut]  # one for each axis


def _choice(layer: Layer, cuts: _Cuts, axes: Sequence[Sequence[_Piece]]) -> Choice:
    count = math.prod(map(len, axes))
    taps = [sum(piece.taps for piece in pieces) for pieces in axes]
    weights = math.prod(taps) / math.prod(layer.kernel)
    repeated = (math.prod(taps) - math.prod(layer.kernel)) * layer.channels * layer.maps
    # On a microcontroller, code and memory are scarcer than time.
    most = _MOST_PIECES if current().target.caches else 1
    if count > most or repeated * layer.groups > _MOST_REPEATED_WEIGHTS:
        return Choice(Method.PRODUCT, math.inf)
    kernel = tuple(math.ceil(n / len(pieces)) for n, pieces in zip(taps, axes, strict=True))
    products = (sum(piece.taps * int(piece.length) for piece in pieces) for pieces in axes)
    output = tuple(
        math.ceil(n / (k * len(pieces)))
        for n, k, pieces in zip(products, kernel, axes, strict=True)
    )
    summed = math.prod(len(p) for cut, p in zip(cuts, axes, strict=True) if cut is _apart)
    sizes = zip(cuts, layer.padded, layer.input, strict=True)
    padded = tuple(bordered if cut is _whole else given for cut, bordered, given in sizes)
    usual = replace(layer, kernel=kernel, output=output, padded=padded, skips_padding=False)
    method, cost = cheapest(layer, usual, count)
    return Choice(method, cost + cost_of_joining(layer, count, summed, weights))


def _cheapest_cuts(x: Tensor, window: Window, layer: Layer) -> tuple[_Cuts, Method] | None:
    """Judged on the call at hand, so that the usual layers record no guard."""
    live = [_by_taps(x, window, axis, hint) for axis in range(x.rank - 2)]
    products = math.prod(sum(int(tap.length) for tap in taps) for taps in live)
    share = products / math.prod((*layer.output, *layer.kernel))
    # In three dimensions, the pieces along one axis may take Winograd's method along the others.
    is_volume = sum(taps > 1 for taps in layer.kernel) >= 3
    is_models_input = x.is_static and not x.buffer.writers  # only pieces spare it a padded copy
    if not products or (share > _MOST_LIVE_SHARE and not (is_volume or is_models_input)):
        return None

    def pieces(cuts: _Cuts) -> list[list[_Piece]]:
        return [cut(live[axis], layer.output[axis]) for axis, cut in enumerate(cuts)]

    ways = itertools.product((_whole, _apart, _by_outputs), repeat=len(live))
    choices = {cuts: _choice(layer, cuts, pieces(cuts)) for cuts in ways}
    best, uncut = min(choices, key=lambda cuts: choices[cuts].cost), (_whole,) * len(live)
    if choices[best].cost >= _WORTHWHILE * choices[uncut].cost:
        best = uncut
    if cheapest(layer).cost < choices[best].cost:
        return None
    is_same = best == uncut and tuple(piece.taps for (piece,) in pieces(best)) == layer.kernel
    return None if is_same else (best, choices[best].method)


def all_finite(weights: Array) -> bool:
    return bool(np.isfinite(weights).all())


def _part(
    x: Tensor, w: Tensor, window: Window, axis: int, piece: _Piece
) -> tuple[Tensor, Tensor, Window]:
    stride, dilation, size = window.strides[axis], window.dilations[axis], x.shape[axis + 2]
    start = piece.first * stride + piece.tap * dilation - window.pads[axis][0]
    stop = start + (piece.length - 1) * stride + (piece.taps - 1) * dilation + 1
    before: Size = 0  # `Window.padded` finds the border after
    if not piece.is_inside:
        before = larger(smaller(stop, 0) - start, 0)
        start = smaller(larger(start, 0), size)
        stop = larger(smaller(stop, size), start)
    x, w = x.slice(axis + 2, start, stop - start), w.slice(axis + 2, piece.tap, piece.taps)
    pads, output = list(window.pads), list(window.output)
    pads[axis], output[axis] = (before, 0), piece.length
    return x, w, replace(window, kernel=w.shape[2:], pads=tuple(pads), output=tuple(output))


def _joined(
    convolve: Callable[[Tensor, Tensor, Window], Tensor],
    order: Sequence[int],
    axes: Sequence[tuple[int, _Cut, Sequence[_Piece]]],
    x: Tensor,
    w: Tensor,
    window: Window,
) -> Tensor:
    if not axes:
        return convolve(x, w, window)
    (axis, cut, pieces), *others = axes
    parts = [
        _joined(convolve, order, others, *_part(x, w, window, axis, piece)) for piece in pieces
    ]
    if cut is _by_outputs:
        shape = list(parts[0].shape)
        shape[axis + 2] = window.output[axis]
        out = empty(parts[0].dtype, shape, order)
        for part, piece in zip(parts, pieces, strict=True):
            copy(part, out.slice(axis + 2, piece.first, piece.length))
        return out
    borders: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for number, piece in enumerate(pieces):
        borders[axis + 2] = piece.first, window.output[axis] - piece.first - piece.length
        if not same(sum(borders[axis + 2]), 0):
            parts[number] = pad(parts[number], borders, constant(0, parts[number].dtype), order)
    return functools.reduce(functools.partial(elementwise, lambda a, b: a + b), parts)


def by_live_taps(
    x: Tensor, w: Tensor, window: Window, layer: Layer, border: Tensor, convolve: Convolve
) -> Tensor | None:
    """The sums, from `convolve` of smaller layers, if that is cheaper. `border` is the padding."""
    is_fixed = all(isinstance(size, int) for size in x.shape[2:])
    may_ask = current().specialise or x.rank > 4 or max(window.dilations) >= _LEAST_GUARDED_DILATION
    if not (is_fixed or may_ask):
        return None
    fits = current().optimise and is_constant(w) and max(layer.kernel) <= _MOST_TAPS and x.rank <= 5
    found = _cheapest_cuts(x, window, layer) if fits and layer.results else None
    # With a weight that is not finite, the padding's zeros give NaN.
    if not found or (w.dtype.is_float and not verdict(all_finite, w)):
        return None
    (cuts, method), axes = found, []
    # A guard, so that a later, larger image is not left with pieces that only a small one pays for
    sides = zip(cuts, x.shape[2:], layer.input, strict=True)
    if any(
        cut is not _whole and side > _MOST_GROWTH << (usual.bit_length() - 1)
        for cut, side, usual in sides
    ):
        return None
    for axis, cut in enumerate(cuts):
        pieces = cut(_by_taps(x, window, axis, lambda size: size), window.output[axis])
        if cut is _whole:
            x, w, window = _part(x, w, window, axis, *pieces)
        else:
            axes.append((axis, cut, pieces))
    if axes:  # all pieces share one copy, with the borders of the whole axes
        whole = [axis for axis, cut in enumerate(cuts) if cut is _whole]
        padded = window.padded_planes if method.in_planes else window.padded_pixels
        x = padded(x, border, whole)
        pads = ((0, 0) if axis in whole else pair for axis, pair in enumerate(window.pads))
        window = replace(window, pads=tuple(pads))
    order = range(x.rank) if method.in_planes else channels_last(x.rank)
    return _joined(lambda x, w, part: convolve(x, w, part, method), order, axes, x, w, window)
