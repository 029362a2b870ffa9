"""Pooling."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from lanewise.dtypes import INT32, INT64
from lanewise.graph import known
from lanewise.graph.compute import cast, contiguous, copy, elementwise, iota, reshape
from lanewise.graph.dims import Size, hint, product, same
from lanewise.graph.operands import Operand, merged, reread, result, viewed
from lanewise.graph.plan import current, defer, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Int, Value, is_nan, maximum, where
from lanewise.kernels import pooling as kernels
from lanewise.kernels.pooling import Pair
from lanewise.kernels.rows import folds
from lanewise.ops.checks import expect, floating, numeric
from lanewise.ops.onnx.elementwise.arithmetic import absolute, multiply, power
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.onnx.movement.scatter import scatter_elements
from lanewise.ops.onnx.reductions.reduce import (
    Reduction,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
)
from lanewise.ops.registry import operator
from lanewise.ops.windows import Window, channels_last, per_axis

Ints: TypeAlias = Sequence[int] | None

_FEW_TAPS = 9  # of a window that is pooled in one unrolled pass
_MOST_IN_ONE_PASS = 25  # taps; larger windows are pooled one axis at a time
_MOST_FLAT = 1 << 26  # elements in a period, or between taps, so that 32 bits hold their sums


def pooling_window(x: Tensor, kernel: Sequence[int], **attributes: Any) -> Window:
    """As in onnxruntime, an axis that is less than a stride short of a window still has one."""
    window = Window.over(x, kernel, **attributes)
    if 0 not in window.output:
        return window
    attributes["ceil_mode"] = 1
    partial = Window.over(x, kernel, **attributes)
    return replace(
        window, output=tuple(a or b for a, b in zip(window.output, partial.output, strict=True))
    )


def _slides(window: Window) -> dict[int, kernels.Slide]:
    geometry = zip(window.kernel, window.strides, window.dilations, window.pads, strict=True)
    return {
        axis: kernels.Slide(int(size), stride, dilation, before)
        for axis, (size, stride, dilation, (before, _)) in enumerate(geometry, 2)
    }


def _only(window: Window, x: Tensor, axis: int) -> Window:
    """The windows over `x` that slide along one spatial axis, and leave the others as they are."""

    def alone(values: Sequence[Any], otherwise: object) -> tuple[Any, ...]:
        return tuple(value if a == axis else otherwise for a, value in enumerate(values))

    output = tuple(window.output[a] if a == axis else size for a, size in enumerate(x.shape[2:]))
    kernel, strides = alone(window.kernel, 1), alone(window.strides, 1)
    return Window(kernel, strides, window.dilations, alone(window.pads, (0, 0)), output)


def _lower(out: Operand, x: Operand, down: int | None, across: int | None, *how: Any) -> None:
    """Gives the kernel the two axes, or ones of length 1, and the rest merged around them."""
    pooled = [axis for axis in (down, across) if axis is not None]
    others = [axis for axis in range(len(out.shape)) if axis not in pooled]
    outer = sum(axis < max(pooled) for axis in others)
    operands = viewed((out, x), lambda tensor: tensor.permute([*pooled, *others]))
    operands = merged(merged(operands, len(pooled) + outer), len(pooled), len(pooled) + outer)

    def arranged(tensor: Tensor) -> Tensor:
        tensor = tensor if len(pooled) == 2 else tensor.unsqueeze(int(across is None))
        return tensor.permute([*range(2, tensor.rank - 1), 0, 1, tensor.rank - 1])

    launch(kernels.pool, *viewed(operands, arranged), *how)


def _pool_outer(x: Tensor, window: Window, axes: list[int], identity: float, pair: Pair) -> Tensor:
    """Along one or two axes, in memory order, that are not the innermost."""
    order, slides = x.memory_order, _slides(window)
    shape = [window.output[a - 2] if a in axes else size for a, size in enumerate(x.shape)]
    out = empty(x.dtype, shape, order)
    if x.is_empty:
        return copy(known.constant(identity, x.dtype), out)
    roles = [None, *axes][-2:] if slides[axes[-1]].size <= kernels.MOST_UNROLLED else [*axes, None]
    places = (None if axis is None else order.index(axis) for axis in roles)
    moves = (kernels.Slide() if axis is None else slides[axis] for axis in roles)
    operands = result(out.permute(order)), reread(x.permute(order))
    defer(_lower, *operands, *places, *moves, pair, identity)
    return out


def _can_be_flat(x: Tensor, window: Window) -> bool:
    """Whether the windows leave every length as it is, and lanes would not be filled otherwise."""
    inner = x.memory_order[-1]
    is_shallow = inner >= 2 or hint(x.shape[inner]) < current().target.lanes(INT32)
    return (
        is_shallow
        and not x.is_empty
        and all(map(same, window.output, x.shape[2:]))
        and all(s.stride == 1 and isinstance(s.before, int) for s in _slides(window).values())
        and max(window.kernel) <= kernels.MOST_UNROLLED
        and x.size * max(window.dilations) < _MOST_FLAT
    )


def _pool_flat(x: Tensor, window: Window, axes: list[int], identity: float, pair: Pair) -> Tensor:
    order, slides = x.memory_order, _slides(window)
    out, flat = empty(x.dtype, x.shape, order), []
    for axis in axes:
        slide, step = slides[axis], product([x.shape[a] for a in order[order.index(axis) + 1 :]])
        offsets = tuple(tap * slide.dilation - slide.before for tap in range(slide.size))
        flat.append(kernels.FlatSlide(offsets, step, x.shape[axis]))
    source = contiguous(reshape(x.permute(order), [x.size]))
    defer(_lower_flat, result(out.permute(order)), source, flat, pair, identity)
    return out


def _lower_flat(out: Operand, *others: Any) -> None:
    launch(kernels.pool_flat, merged(out), *others)


def _is_worth_transposing(x: Tensor, window: Window) -> bool:
    """Whether the channels would fill the lanes much better than the rows of the output do."""
    lanes, row = current().target.lanes(INT32), window.output[x.memory_order[-1] - 2]
    return hint(x.shape[1]) >= max(lanes, 2) > hint(row) and not x.is_empty


def _passes(axes: list[int], window: Window, most_taps: int) -> list[list[int]]:
    """The last two axes share a pass if their window is small."""
    sizes = [window.kernel[axis - 2] for axis in axes[-2:]]
    shared = 2 if product(sizes) <= most_taps and max(sizes, default=0) <= _FEW_TAPS else 1
    return [*([axis] for axis in axes[:-shared]), axes[-shared:]] if axes else []


def _pool(x: Tensor, window: Window, identity: float, pair: Pair, reduce: Reduction) -> Tensor:
    """First along the axes that leave vectors whole, and then along the innermost in memory."""
    order = x.memory_order
    slides, inner = _slides(window), order[-1]
    if _can_be_flat(x, window):
        for axes in _passes([axis for axis in order if axis in slides], window, _FEW_TAPS):
            x = _pool_flat(x, window, axes, identity, pair)
        return x
    if inner in slides and _is_worth_transposing(x, window):
        last = copy(x, empty(x.dtype, x.shape, channels_last(x.rank)))
        return _pool(last, window, identity, pair, reduce)
    for axes in _passes([a for a in order[:-1] if a in slides], window, _MOST_IN_ONE_PASS):
        x = _pool_outer(x, window, axes, identity, pair)
    if inner not in slides:
        return x
    line = _only(window, x, inner - 2)
    windows = line.view(line.padded(x, known.constant(identity, x.dtype), order))
    windows = windows.permute([*range(x.rank), x.rank + inner - 2])
    if windows.shape[-1] > _FEW_TAPS:
        return reduce(windows, [-1], keepdims=0)
    taps = [windows.select(-1, tap) for tap in range(windows.shape[-1])]
    return elementwise(lambda *values: functools.reduce(pair, values), *taps)


def _winners(x: Tensor, largest: Tensor, window: Window, column_major: int) -> Tensor:
    """The flat index in `x` of the first element of each window that is its largest."""
    spatial, none = x.shape[2:], int(INT64.largest)
    places = reshape(iota(product(spatial)), (1, 1, *spatial))
    found = elementwise(
        lambda value, best, place: where((value == best) | is_nan(value), place, none),
        window.view(window.padded(x, known.constant(0, x.dtype))),
        along(largest, 0, x.rank + len(spatial)),
        window.view(window.padded(places, known.constant(none, INT64))),
        dtype=INT64,
    )

    def index(place: Value, plane: Value, *sizes: Value) -> Value:
        moved, rest = place, place
        for number, size in enumerate(reversed(sizes) if column_major else ()):
            size = maximum(size, 1)
            moved, rest = (moved * size if number else 0) + rest % size, rest // size
        return where(place == none, -1, plane + moved)

    planes = along(
        reshape(iota(x.shape[0] * x.shape[1], 0, product(spatial)), x.shape[:2]), 0, x.rank
    )
    return elementwise(
        index, reduce_min(found, range(x.rank, found.rank), keepdims=0), planes, *spatial
    )


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    window = pooling_window(
        x,
        kernel_shape,
        auto_pad=auto_pad,
        pads=pads,
        strides=strides,
        dilations=dilations,
        ceil_mode=ceil_mode,
    )
    lowest = -math.inf if numeric(x).is_float else x.dtype.lowest
    out = _pool(x, window, lowest, folds.larger if x.dtype.is_float else maximum, reduce_max)
    return (out, _winners(x, out, window, storage_order)) if outputs > 1 else (out,)


def covered(window: Window, axis: int, low: Size, high: Size) -> Tensor:
    """For each window along an axis, how many of its elements lie in [low, high)."""
    slide = _slides(window)[axis + 2]._replace(before=0)

    def count(start: Value, first: Value, stop: Value) -> Int:
        return slide.taps_below(start, stop) - slide.taps_below(start, first)

    starts = iota(window.output[axis], -window.pads[axis][0], window.strides[axis])
    return along(elementwise(count, starts, low, high), axis, len(window.kernel))


def window_sums(x: Tensor, window: Window) -> Tensor:
    return _pool(x, window, 0, Value.__add__, reduce_sum)


def _sums(x: Tensor, window: Window) -> Tensor:
    return window_sums(cast(x, floating(x).compute), window)


def mean_of_all_taps(x: Tensor, window: Window) -> Tensor:
    """Positions outside `x` count as zeros."""
    area = int(product(window.kernel))
    return elementwise(lambda total: total / area, _sums(x, window), dtype=x.dtype)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = pooling_window(
        x,
        kernel_shape,
        auto_pad=auto_pad,
        pads=pads,
        strides=strides,
        dilations=dilations,
        ceil_mode=ceil_mode,
    )
    # Does `count_include_pad` count what `ceil_mode` adds past the pads? Not in PyTorch, whence
    # such models come, nor in onnxruntime. It does in the standard's test of dilated windows,
    # which PyTorch does not have.
    if count_include_pad and max(window.dilations) > 1:
        return mean_of_all_taps(x, window)
    overhangs = ceil_mode or 1 in window.output
    if not overhangs and (count_include_pad or all(same(sum(pair), 0) for pair in window.pads)):
        return mean_of_all_taps(x, window)
    counts = [
        covered(window, axis, *((-before, size + after) if count_include_pad else (0, size)))
        for axis, (size, (before, after)) in enumerate(zip(x.shape[2:], window.pads, strict=True))
    ]
    sums = _sums(x, window)
    divisors = cast(functools.reduce(multiply, counts), sums.dtype)
    return elementwise(Value.__truediv__, sums, divisors, dtype=x.dtype)


def _norm(x: Tensor, p: float, total: Callable[[Tensor], Tensor]) -> Tensor:
    expect(p > 0, f"p must be positive, but it is {p}")
    dtype = floating(x).compute
    powers = power(absolute(cast(x, dtype)), known.constant(p, dtype))
    return cast(power(total(powers), known.constant(1 / p, dtype)), x.dtype)


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = pooling_window(
        x,
        kernel_shape,
        auto_pad=auto_pad,
        pads=pads,
        strides=strides,
        dilations=dilations,
        ceil_mode=ceil_mode,
    )
    return _norm(x, p, lambda powers: _sums(powers, window))


def _everywhere(reduce: Reduction, x: Tensor) -> Tensor:
    expect(x.rank >= 2, f"it needs a batch axis and a channel axis, but got {x}")
    return reduce(x, range(2, x.rank), noop_with_empty_axes=1)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return _everywhere(reduce_max, x)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return _everywhere(reduce_mean, x)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _norm(x, p, functools.partial(_everywhere, reduce_sum))


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    count = x.rank - 2
    expect(indices.shape == x.shape, f"the indices {indices} must have the shape of {x}")
    kernel, steps = (
        per_axis("kernel_shape", kernel_shape, count, 1),
        per_axis("strides", strides, count, 1),
    )
    borders = per_axis("pads", pads, 2 * count, 0)
    spatial = (
        (size - 1) * steps[axis] + kernel[axis] - borders[axis] - borders[count + axis]
        for axis, size in enumerate(x.shape[2:])
    )
    shape = known.sizes(output_shape or [*x.shape[:2], *spatial], "output_shape")
    expect(len(shape) == x.rank, f"the output of {x} cannot have the shape {shape}")
    zeros = known.constant(0, x.dtype).broadcast_to([product(shape)])
    return reshape(scatter_elements(zeros, reshape(indices, [x.size]), reshape(x, [x.size])), shape)
