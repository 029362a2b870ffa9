"""A transposed convolution is an ordinary one that gives each phase of the stride its own maps.

Output position `block * stride + phase` takes only the taps that fall on its phase. Phases with
fewer taps get a convolution of their own: filling up with zero weights would waste products, and
carry a NaN to outputs that it is no term of.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from lanewise.dtypes import INT32, DType
from lanewise.errors import LimitError
from lanewise.graph.compute import copy, elementwise, pad, reshape
from lanewise.graph.dims import Size, ceil_div, hint, product, same
from lanewise.graph.known import constant, is_constant, verdict
from lanewise.graph.plan import current, empty
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value
from lanewise.ops.checks import expect, floating
from lanewise.ops.contraction import ZeroPoints
from lanewise.ops.convolution import Ints, check_kernel, convolve, with_bias, zero_points
from lanewise.ops.live_taps import all_finite
from lanewise.ops.registry import operator
from lanewise.ops.rows import at_most
from lanewise.ops.windows import Window, channels_last, check_auto_pad, per_axis

_MOST_CONVOLUTIONS = 4096  # each takes time to plan; without dilation there are 2 for an axis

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


def _weights_of(runs: Sequence[_Phases], w: Tensor, group: int) -> Tensor:
    """From [C, M / group, *kernel] to [(group, *phases, M / group), C / group, *taps]."""
    grouped = w.split_axis(0, (group, w.shape[0] // group))
    (_, channels, maps, *_), (outer, by_channel, by_map, *units) = grouped.shape, grouped.strides
    widths, taps = [run.width for run in runs], [run.taps for run in runs]
    backwards = [-unit * run.tap_step for unit, run in zip(units, runs, strict=True)]
    last = sum(
        unit * (run.first_tap + (run.taps - 1) * run.tap_step)
        for unit, run in zip(units, runs, strict=True)
    )
    picked = grouped.restride(
        (group, *widths, maps, channels, *taps),
        (outer, *units, by_map, by_channel, *backwards),
        last,
    )
    return reshape(picked, (group * math.prod(widths) * maps, channels, *taps))


def _convolved(
    x: Tensor,
    w: Tensor,
    group: int,
    axes: Sequence[Sequence[_Phases]],
    lowest: Sequence[Size],
    blocks: Sequence[Size],
    total: DType,
    zeros: ZeroPoints | None,
) -> dict[tuple[_Phases, ...], Tensor]:
    """[N, group, *phases, M, *blocks], from block `lowest` on, for all the phases with taps."""
    axes, maps = [[run for run in runs if run.taps] for runs in axes], w.shape[1]
    borders = [
        (
            max(run.longest_lag for run in runs) - low,
            max(count + low - min(run.lag for run in runs) - size, 0),
        )
        for runs, size, low, count in zip(axes, x.shape[2:], lowest, blocks, strict=True)
    ]
    pads: tuple[tuple[Size, Size], ...] = tuple(borders)
    if is_shared := any(len(runs) > 1 for runs in axes):  # pad once for all the convolutions
        pads = ((0, 0),) * len(axes)
        is_narrow = x.dtype.is_float and at_most(maps, current().target.lanes(x.dtype) // 4)
        order = range(x.rank) if is_narrow else channels_last(x.rank)
        x = pad(x, [(0, 0), (0, 0), *borders], zeros.left if zeros else constant(0, x.dtype), order)
    made = {}
    for runs in itertools.product(*axes):
        part = x
        for axis, run in enumerate(runs if is_shared else ()):
            start = borders[axis][0] + lowest[axis] - run.longest_lag
            part = part.slice(2 + axis, start, blocks[axis] + run.longest_lag - run.lag)
        taps, gaps = tuple(run.taps for run in runs), tuple(run.gap for run in runs)
        window = Window(taps, (1,) * len(runs), gaps, pads, tuple(blocks))
        sums = convolve(part, _weights_of(runs, w, group), window, group, total, zeros)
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
    made = _convolved(x, w, group, axes, lowest, blocks, total, zeros)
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


def _tap_by_tap(
    x: Tensor,
    w: Tensor,
    group: int,
    strides: Sequence[int],
    dilations: Sequence[int],
    kept: Sequence[tuple[Size, Size]],
    total: DType,
) -> Tensor:
    """Without a border of zeros, which a weight that is not finite would turn into NaN."""
    reaches = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], strides, strict=True)]
    sums = []
    for tap in itertools.product(*map(range, w.shape[2:])):
        one = w
        for axis, position in enumerate(tap, 2):
            one = one.slice(axis, position, 1)
        part = _transposed(
            x, one, group, strides, dilations, [(0, n) for n in reaches], total, None
        )
        for axis, (first, length) in enumerate(kept):
            before = tap[axis] * dilations[axis]
            borders: list[tuple[Size, Size]] = [(0, 0)] * x.rank
            borders[2 + axis] = before, max(first + length - before - reaches[axis], 0)
            part = pad(part, borders, constant(0, total)).slice(2 + axis, first, length)
        sums.append(part)
    return functools.reduce(lambda a, b: elementwise(Value.__add__, a, b), sums)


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
        is_finite = not is_constant(w) or verdict(all_finite, w)
        if not (is_finite or x.is_empty) and product(w.shape[2:]) <= _MOST_CONVOLUTIONS:
            return with_bias(
                _tap_by_tap(x, w, group, steps, gaps, kept, dtype.compute), bias, dtype
            )
    zeros = None if x.dtype.is_float else zero_points(x, x_zero_point, w, w_zero_point)
    return with_bias(_transposed(x, w, group, steps, gaps, kept, dtype.compute, zeros), bias, dtype)
