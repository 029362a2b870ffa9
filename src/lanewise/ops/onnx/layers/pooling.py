"""Pooling."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from lanewise.dtypes import INT64
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise, iota, reshape
from lanewise.graph.dims import Size, product, same
from lanewise.graph.tensor import Tensor
from lanewise.jit import Int, Value, is_nan, maximum, where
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
from lanewise.ops.pooling import pooled, slides_of
from lanewise.ops.registry import operator
from lanewise.ops.windows import Window, per_axis

Ints: TypeAlias = Sequence[int] | None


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
    out = pooled(x, window, lowest, folds.larger if x.dtype.is_float else maximum, reduce_max)
    return (out, _winners(x, out, window, storage_order)) if outputs > 1 else (out,)


def covered(window: Window, axis: int, low: Size, high: Size) -> Tensor:
    """For each window along an axis, how many of its elements lie in [low, high)."""
    slide = slides_of(window)[axis + 2]._replace(before=0)

    def count(start: Value, first: Value, stop: Value) -> Int:
        return slide.taps_below(start, stop) - slide.taps_below(start, first)

    starts = iota(window.output[axis], -window.pads[axis][0], window.strides[axis])
    return along(elementwise(count, starts, low, high), axis, len(window.kernel))


def window_sums(x: Tensor, window: Window) -> Tensor:
    return pooled(x, window, 0, Value.__add__, reduce_sum)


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
