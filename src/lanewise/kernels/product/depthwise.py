"""Convolution of each channel with a filter of its own. Lanes run along the channels."""

import itertools
import math
from collections.abc import Iterator, Sequence

from lanewise.dtypes import INT16, INT32, DType
from lanewise.jit import (
    Int,
    Span,
    Value,
    Variable,
    either,
    fma,
    loop,
    spans,
    target,
    volume,
)
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.product.dots import add_pairs, pair_lanes
from lanewise.kernels.product.prefetching import outgrows_cache
from lanewise.kernels.product.slices import FLOAT_TERMS, terms
from lanewise.kernels.sizes import open_sizes
from lanewise.kernels.views import Fused, View

_UNROLLED_TAPS = 7
_LEAST_RUN = 5  # pixels that share each weight, even with few registers
_STRETCH = 256  # pixels of a row that one task takes


@open_sizes(lambda _, __, out: dict.fromkeys((0, 2), range(len(out.shape) - 2)))
def depthwise(windows: View, weights: View, out: Fused) -> None:
    """out[pixel, c] = the sum over taps of windows[pixel, taps, c] * weights[taps, c]."""
    *outer, width, channels = out.shape
    lanes = target().lanes(out.dtype)
    run = min(
        max(target().registers // 4, _LEAST_RUN), width if isinstance(width, int) else _STRETCH
    )
    if isinstance(width, int):
        run = -(-width // -(-width // run))  # even runs leave the fewest pixels over
    cost = channels * (volume(weights.shape[:-1]) // 2 + 2)
    # Prefetching takes a good part of so light a kernel, so it begins at twice the usual size.
    large = outgrows_cache(volume(out.shape) // 2, out.views[0].dtype.itemsize)
    for row, start, stop in row_chunks(outer, width, _STRETCH // run * run, cost):
        runs_stop = stop - (stop - start) % run
        for count, (first, last) in {1: (runs_stop, stop), run: (start, runs_stop)}.items():
            for x in loop(first, last, count):
                for span in spans(0, channels, lanes):
                    for is_large in either(count > 1 and large):
                        if is_large:
                            _prefetch(windows, out, [*row, x + 2 * run], run, span)
                    totals = _run(windows, weights, [*row, x], count, span, out.dtype)
                    for number, total in enumerate(totals):
                        out[*row, x + number, span] = total


def _prefetch(windows: View, out: Fused, pixel: Sequence[Int], count: int, span: Span) -> None:
    """Fetch what a later run writes, and the last row that it reads, which no other has."""
    last_row = [size - 1 for size in windows.shape[len(pixel) : -2]]
    for view, index in ((windows, [*pixel, *last_row, 0, span]), (out.views[0], [*pixel, span])):
        for number in range(count):
            (view.at(index) + number * view.strides[len(pixel) - 1]).prefetch()


def _taps(shape: Sequence[Int], totals: Sequence[Variable]) -> Iterator[Sequence[Int]]:
    """A short last axis is unrolled, so that neighbouring pixels share their loads."""
    *outer, last = shape
    fixed = [size for size in shape if isinstance(size, int)]
    if not isinstance(last, int) or last > _UNROLLED_TAPS:
        yield from terms(shape, totals)
    elif target().registers < 16 and len(fixed) == len(shape) and math.prod(fixed) <= 9:
        # On a microcontroller, a loop's own instructions and registers count.
        yield from itertools.product(*map(range, fixed))
    else:
        for index in terms(outer, totals, FLOAT_TERMS // last):
            yield from ([*index, tap] for tap in range(last))


def _run(
    windows: View, weights: View, pixel: Sequence[Int], count: int, span: Span, dtype: DType
) -> list[Value]:
    """Neighbouring pixels, which share their weights and most of their inputs."""
    pixel_stride, tap_stride, lane_stride = (windows.strides[a] for a in (len(pixel) - 1, -2, -1))
    totals = [Variable(0, dtype, span.width) for _ in range(count)]
    for *outer, tap in _taps(weights.shape[:-1], totals):
        line, weight = windows.at([*pixel, *outer, 0, span]), weights[*outer, tap, span]
        for number, total in enumerate(totals):
            x = (line + (number * pixel_stride + tap * tap_stride)).load(span, lane_stride)
            total.set(_multiply_add(x, weight, total))
    return [total.get() for total in totals]


def _multiply_add(x: Value, weight: Value, total: Value) -> Value:
    if total.dtype is INT32 and weight.dtype is INT16 and total.lanes == pair_lanes(target()):
        # As pairs of int16, the weight's upper half is zero and cancels the input's sign bits.
        low_half = weight.astype(INT32) & 0xFFFF
        return add_pairs(total, x.astype(INT32).view(INT16), low_half.view(INT16))
    return fma(x.astype(total.dtype), weight.astype(total.dtype), total)
