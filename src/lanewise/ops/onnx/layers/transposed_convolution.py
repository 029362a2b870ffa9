"""A transposed convolution is an ordinary one that gives each phase of the stride its own maps.

Output position `block * stride + phase` takes only the taps that fall on its phase. Phases with
fewer taps get a convolution of their own: filling up with zero weights would waste products, and
carry a NaN to outputs that it is no term of.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from lanewise.dtypes import INT32, DType
from lanewise.errors import LimitError
from lanewise.graph.compute import copy, pad, reshape
from lanewise.graph.dims import Size, ceil_div, hint, product, same
from lanewise.graph.known import constant, is_constant, verdict
from lanewise.graph.plan import empty
from lanewise.graph.tensor import Tensor
from lanewise.ops.checks import expect, floating
from lanewise.ops.contraction import ZeroPoints, sum_dtype
from lanewise.ops.convolution import (
    Hints,
    Ints,
    check_kernel,
    convolve,
    layer_of,
    with_bias,
    zero_points,
)
from lanewise.ops.convolution_costs import Method, cheapest
from lanewise.ops.live_taps import all_finite
from lanewise.ops.planar import added_taps, products_of_taps
from lanewise.ops.registry import operator
from lanewise.ops.windows import Window, channels_last, check_auto_pad, per_axis

_MOST_CONVOLUTIONS = 4096  # each takes time to plan; without dilation there are 2 for an axis

_MOST_FED_TAPS = 64  # of an output. Their planes take that many times its memory.
_MOST_SINGLE_PHASES = 16
_MANY_MAPS = 8  # enough to fill a vector without those of other phases


class _Phases(NamedTuple):
    """Neighbouring phases along one axis, whose taps read the same input positions."""

    first: int
    width: int
    taps: int = 0
    first_tap: int = 0  # of the first phase; the next phase has the next one
    tap_step: int = 1
    lag: int = 0  # the first tap reads this far before the output's block
    gap: int = 1  # and each later tap this much further back

    @property
    def longest_lag(self) -> int:
        return self.lag + (self.taps - 1) * self.gap

    def singly(self) -> list["_Phases"]:
        return [
            self._replace(first=self.first + n, width=1, first_tap=self.first_tap + n)
            for n in range(self.width)
        ]


def _phases(length: int, stride: int, dilation: int) -> list[_Phases]:
    """All the phases of a kernel of this length, those that no tap falls on included."""
    if dilation == 1:
        taps, longer = divmod(length, stride)
        runs = [
            _Phases(0, longer, taps + 1, 0, stride),
            _Phases(longer, stride - longer, taps, longer, stride),
        ]
        return [run for run in runs if run.width]
    period, gap = (n // math.gcd(stride, dilation) for n in (stride, dilation))
    runs, end = [], 0
    for tap in sorted(range(min(length, period)), key=lambda tap: tap * dilation % stride):
        lag, phase = divmod(tap * dilation, stride)
        taps = -((tap - length) // period)
        runs += [_Phases(end, phase - end), _Phases(phase, 1, taps, tap, period, lag, gap)]
        end = phase + 1
    return [run for run in (*runs, _Phases(end, stride - end)) if run.width]


def _picked(runs: Sequence[_Phases], x: Tensor, maps_axis: int) -> Tensor:
    """From [..., M, *kernel, ...] to [..., *phases, M, *taps, ...]."""
    first, stop = maps_axis + 1, maps_axis + 1 + len(runs)
    units = list(zip(x.strides[first:stop], runs, strict=True))
    shape = *(run.width for run in runs), x.shape[maps_axis], *(run.taps for run in runs)
    backwards = (-unit * run.tap_step for unit, run in units)
    strides = *x.strides[first:stop], x.strides[maps_axis], *backwards
    return x.restride(
        (*x.shape[:maps_axis], *shape, *x.shape[stop:]),
        (*x.strides[:maps_axis], *strides, *x.strides[stop:]),
        sum(unit * (run.first_tap + (run.taps - 1) * run.tap_step) for unit, run in units),
    )


def _must_skip_border(w: Tensor, taps: int, total: DType) -> bool:
    """A border of zeros would make NaN of a weight that is not finite. A tap's plane has none."""
    if is_constant(w):
        return not verdict(all_finite, w)
    return sum_dtype(total, w.shape[0]) is total and taps <= _MOST_FED_TAPS


def _convolved(
    x: Tensor,
    w: Tensor,
    group: int,
    axes: Sequence[Sequence[_Phases]],
    lowest: Sequence[Size],
    blocks: Sequence[Size],
    total: DType,
    zeros: ZeroPoints | None,
    hints: Hints,
) -> dict[tuple[_Phases, ...], Tensor]:
    """[N, group, *phases, M, *blocks], from block `lowest` on, for all the phases with taps."""
    axes, maps = [[run for run in runs if run.taps] for runs in axes], w.shape[1]
    by_taps = w.split_axis(0, (group, w.shape[0] // group)).move_axis(1, -1)
    every, ones = list(itertools.product(*axes)), (1,) * len(axes)
    borders = tuple(
        (
            max(run.longest_lag for run in runs) - low,
            max(count + low - min(run.lag for run in runs) - size, 0),
        )
        for runs, size, low, count in zip(axes, x.shape[2:], lowest, blocks, strict=True)
    )

    def weights(runs: Sequence[_Phases]) -> Tensor:
        picked = _picked(runs, by_taps, 1).move_axis(-1, -1 - len(runs))
        rest = picked.shape[-1 - len(runs) :]
        return reshape(picked, (product(picked.shape[: -len(rest)]), *rest))

    def window(runs: Sequence[_Phases], pads: tuple[tuple[Size, Size], ...]) -> Window:
        taps, gaps = tuple(run.taps for run in runs), tuple(run.gap for run in runs)
        return Window(taps, ones, gaps, pads, tuple(blocks))

    def befores(runs: Sequence[_Phases]) -> list[Size]:
        return [run.longest_lag - low for run, low in zip(runs, lowest, strict=True)]

    # All take the method that suits the largest, so that they share their input.
    largest = max(every, key=lambda runs: math.prod(run.taps * run.width for run in runs))
    filters = weights(largest)
    layer = layer_of(x, filters, window(largest, borders), group, total, zeros, hints)
    method = cheapest(layer, layer, hint(w.size) / hint(filters.size)).method
    needs_planes = not zeros and _must_skip_border(w, math.prod(r.taps for r in largest), total)
    if not x.is_empty and (needs_planes or (method is Method.TAP_BY_TAP and len(every) > 1)):
        planes = products_of_taps(x, by_taps, total)
        return {
            runs: added_taps(_picked(runs, planes, 2), befores(runs), [r.gap for r in runs], blocks)
            for runs in every
        }
    pads = borders
    if is_shared := len(every) > 1:  # pad once for all the convolutions
        pads = ((0, 0),) * len(axes)
        order = range(x.rank) if method.in_planes else channels_last(x.rank)
        x = pad(x, [(0, 0), (0, 0), *borders], zeros.left if zeros else constant(0, x.dtype), order)
        hints = hints._replace(to_planes=method.in_planes)
    made = {}
    for runs in every:
        part = x
        for axis, run in enumerate(runs if is_shared else ()):
            start = borders[axis][0] - befores(runs)[axis]
            part = part.slice(2 + axis, start, blocks[axis] + run.longest_lag - run.lag)
        sums = convolve(part, weights(runs), window(runs, pads), group, total, zeros, hints)
        made[runs] = sums.split_axis(1, (group, *(run.width for run in runs), maps))
    return made


def _transposed(
    x: Tensor,
    w: Tensor,
    group: int,
    strides: Sequence[int],
    dilations: Sequence[int],
    kept: Sequence[tuple[Size, Size]],
    total: DType,
    zeros: ZeroPoints | None,
    hints: Hints,
) -> Tensor:
    """`kept` is the first position and the length, in the full result, along each spatial axis."""
    count, maps = len(strides), w.shape[1]
    axes = [*map(_phases, map(int, w.shape[2:]), strides, dilations)]
    if math.prod(map(len, axes)) > _MOST_CONVOLUTIONS:
        raise LimitError(f"its phases need more than {_MOST_CONVOLUTIONS} convolutions")
    if zeros and math.prod(strides) <= _MOST_SINGLE_PHASES and hint(maps) >= _MANY_MAPS:
        # With a product for each phase, what narrows the sums becomes its epilogue.
        axes = [[phase for run in runs for phase in run.singly()] for runs in axes]
    lowest: list[Size] = []
    blocks: list[Size] = []  # of `stride` positions
    for phases, stride, (first, length) in zip(axes, strides, kept, strict=True):
        lowest.append(min(first // stride, max(run.longest_lag for run in phases if run.taps)))
        blocks.append(ceil_div(first + length, stride) - lowest[-1])
    made = _convolved(x, w, group, axes, lowest, blocks, total, zeros, hints)
    sums = next(iter(made.values()))
    # Each block's phases go side by side, and planes stay planes.
    pairs = [axis for n in range(count) for axis in (count + 3 + n, 2 + n)]
    is_planar = same(sums.strides[-1], 1)
    order = [0, 1, count + 2, *pairs] if is_planar else [0, *pairs, 1, count + 2]
    if any(len(phases) > 1 for phases in axes):
        sums = empty(total, (x.shape[0], group, *strides, maps, *blocks), order)
        for runs in itertools.product(*axes):
            place = sums
            for axis, run in enumerate(runs, 2):
                place = place.slice(axis, run.first, run.width)
            copy(made.get(runs) or constant(0, total), place)
    lengths = [block * stride for block, stride in zip(blocks, strides, strict=True)]
    if is_planar:
        out = reshape(sums.permute(order), (x.shape[0], group * maps, *lengths))
    else:
        out = reshape(sums.permute(order), (x.shape[0], *lengths, group * maps)).move_axis(-1, 1)
    for axis, (first, length) in enumerate(kept):
        out = out.slice(2 + axis, first - lowest[axis] * strides[axis], length)
    return out


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Sequence[Size] | None = None,
    pads: Ints = None,
    strides: Ints = None,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    dtype: DType = INT32,
    to_planes: int = 0,
) -> Tensor:
    """Integer operands, with scalar zero points, give exact sums in `dtype`."""
    check_kernel(x, w, kernel_shape)
    count = x.rank - 2
    expect(
        group > 0 and x.shape[1] == w.shape[0] and x.shape[1] % group == 0 and not w.is_empty,
        f"the weights {w} do not fit {x} with group {group}",
    )
    check_auto_pad(auto_pad)
    steps, gaps = per_axis("strides", strides, count, 1), per_axis("dilations", dilations, count, 1)
    extra, crop = (
        per_axis("output_padding", output_padding, count, 0),
        per_axis("pads", pads, 2 * count, 0),
    )
    expect(
        not output_shape or len(output_shape) in (count, x.rank), f"output_shape does not fit {x}"
    )
    kept: list[tuple[Size, Size]] = []
    for axis, size in enumerate(x.shape[2:]):
        full = (size - 1) * steps[axis] + (w.shape[axis + 2] - 1) * gaps[axis] + 1 + extra[axis]
        first: Size = crop[axis]
        length = full - crop[axis] - crop[count + axis]
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis - count] if output_shape else size * steps[axis]
            first = (max(full - length, 0) + (auto_pad != "SAME_UPPER")) // 2
        expect(length >= 0, f"axis {axis + 2} of the result would have length {length}")
        kept.append((first, length))
    if x.dtype.is_float:
        dtype = floating(x, w, bias)
    zeros = None if x.dtype.is_float else zero_points(x, x_zero_point, w, w_zero_point)
    sums = _transposed(x, w, group, steps, gaps, kept, dtype.compute, zeros, Hints(bool(to_planes)))
    return with_bias(sums, bias, dtype)
