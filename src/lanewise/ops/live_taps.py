"""Dilated convolutions without the products that lie in the padding.

A large dilation on a small image, as in a segmenter's head, leaves most of them there.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import Array
from lanewise.graph.compute import elementwise, pad
from lanewise.graph.dims import Size, ceil_div, hint, larger, smaller
from lanewise.graph.known import constant, is_constant, verdict
from lanewise.graph.plan import current
from lanewise.graph.tensor import Tensor
from lanewise.ops.windows import Window, channels_last

Convolve = Callable[[Tensor, Tensor, Window], Tensor]

# A product for each tap costs a kernel and a pass over the result, which these limits pay for.
_MOST_LIVE_SHARE = 0.7
_LEAST_DEPTH = 64
_MOST_PRODUCTS = 9
_MOST_TAPS = 64  # along an axis: each is looked at while planning
# Which taps are live is guarded. Below this, only a tiny image would gain for the plans it costs.
_LEAST_GUARDED_DILATION = 6


class _Reach(NamedTuple):
    """The outputs along an axis for which one tap lies inside the input."""

    tap: int
    first: Size
    length: Size
    source: Size  # the position that it reads for the first of them


def _reaches(x: Tensor, window: Window, axis: int, of: Callable[[Size], Size]) -> list[_Reach]:
    """Of the live taps, with each size taken through `of`."""
    stride, found = window.strides[axis], []
    for tap in range(int(window.kernel[axis])):
        shift = tap * window.dilations[axis] - of(window.pads[axis][0])
        first = larger(ceil_div(-shift, stride), 0)
        stop = smaller(ceil_div(of(x.shape[axis + 2]) - shift, stride), of(window.output[axis]))
        if stop > first:
            found.append(_Reach(tap, first, stop - first, first * stride + shift))
    return found


def _all_finite(weights: Array) -> bool:
    return bool(np.isfinite(weights).all())


def _cropped(
    x: Tensor, w: Tensor, window: Window, live: Sequence[Sequence[_Reach]]
) -> tuple[Tensor, Tensor, Window]:
    """Without the outer taps that only ever see padding."""
    pads: list[tuple[Size, Size]] = []
    for axis, reaches in enumerate(live):
        first, last = reaches[0].tap, reaches[-1].tap
        before = window.pads[axis][0] - first * window.dilations[axis]
        skipped = larger(-before, 0)
        x = x.slice(axis + 2, skipped, x.shape[axis + 2] - skipped)
        w = w.slice(axis + 2, first, last + 1 - first)
        pads.append((larger(before, 0), 0))  # `Window.padded` finds the border after
    return x, w, replace(window, kernel=w.shape[2:], pads=tuple(pads))


def _one_tap(
    x: Tensor, w: Tensor, window: Window, reaches: Sequence[_Reach], convolve: Convolve
) -> Tensor:
    """A tap's term of every sum."""
    borders: list[tuple[Size, Size]] = [(0, 0), (0, 0)]
    for axis, reach in enumerate(reaches):
        x = x.slice(axis + 2, reach.source, reach.length, window.strides[axis])
        w = w.slice(axis + 2, reach.tap, 1)
        borders.append((reach.first, window.output[axis] - reach.first - reach.length))
    terms = convolve(x, w, Window.over(x, w.shape[2:]))
    return pad(terms, borders, constant(0, terms.dtype), channels_last(x.rank))


def by_live_taps(x: Tensor, w: Tensor, window: Window, convolve: Convolve) -> Tensor | None:
    """The sums, from `convolve` of smaller layers, if enough of the products lie in the padding."""
    axes, taps = range(x.rank - 2), w.shape[2:]
    is_fixed = all(isinstance(size, int) for size in x.shape[2:])
    if max(window.dilations) < (2 if is_fixed else _LEAST_GUARDED_DILATION):
        return None
    if not current().optimise or not is_constant(w) or max(map(int, taps)) > _MOST_TAPS:
        return None
    # Judged on the call at hand, so that the usual layers record no guard.
    seen = [_reaches(x, window, axis, hint) for axis in axes]
    products = math.prod(sum(int(reach.length) for reach in reaches) for reaches in seen)
    if not 0 < products <= _MOST_LIVE_SHARE * math.prod(map(hint, (*window.output, *taps))):
        return None
    is_deep = current().target.caches and w.shape[1] >= _LEAST_DEPTH
    tap_by_tap = is_deep and math.prod(map(len, seen)) <= _MOST_PRODUCTS
    if not tap_by_tap and tuple(r[-1].tap + 1 - r[0].tap for r in seen) == taps:
        return None
    if w.dtype.is_float and not verdict(_all_finite, w):  # the padding's zeros would give NaN
        return None
    live = [_reaches(x, window, axis, lambda size: size) for axis in axes]
    if not tap_by_tap:
        return convolve(*_cropped(x, w, window, live))
    terms = [_one_tap(x, w, window, reaches, convolve) for reaches in itertools.product(*live)]
    return elementwise(lambda first, *others: sum(others, first), *terms)
