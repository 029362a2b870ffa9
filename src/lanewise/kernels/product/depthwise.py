"""Convolutions whose groups are so narrow that several lie side by side in a vector.

In a depthwise one each lane is a group. In others, a shuffle hands a lane its group's channels.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    ceil_div,
    concat,
    either,
    is_static,
    loop,
    minimum,
    parallel,
    shuffle,
    spans,
    target,
    volume,
)
from lanewise.jit.module import Arithmetic, current
from lanewise.kernels.product.dots import Dot
from lanewise.kernels.product.prefetching import outgrows_cache
from lanewise.kernels.product.slices import FLOAT_TERMS, terms
from lanewise.kernels.sizes import open_sizes
from lanewise.kernels.views import Fused, View

MOST_CHANNELS = 16  # of a group: the code has a shuffle for each
_UNROLLED_TAPS = 7
_LEAST_RUN = 5  # pixels that share each weight, even with few registers
_LONE_SUMS = 4  # of a pixel outside the runs, between which its taps take turns
_STRETCH = 256  # pixels of a row that one task takes
_BAND = 16  # rows that one task takes, if it takes only a slab of the channels
_SLAB_BYTES = 24 << 10  # of the windows of a slab's row, which stay in the first-level cache
_MOST_CROWDED_LINES = 4
_TALL_WINDOW = 5  # rows


@dataclass(frozen=True)
class Groups:
    """Each has `channels` inputs and `maps` outputs."""

    dot: Dot
    channels: int
    maps: int

    @property
    def per_vector(self) -> int:
        return self.dot.lanes // self.maps

    @property
    def step_rows(self) -> int:
        """A step of the dot takes neighbouring channels if it can, or else these rows of taps."""
        return self.dot.depth if self.channels % self.dot.depth else 1

    @property
    def step_channels(self) -> int:
        return self.dot.depth // self.step_rows

    def inputs(self, groups: Span) -> Span:
        start, size = groups.start * self.channels, self.channels
        return Span(
            start, groups.width * size, None if groups.count is None else groups.count * size
        )

    def outputs(self, groups: Span) -> Span:
        is_full = groups.count is None and groups.width * self.maps == self.dot.lanes
        count = groups.width if groups.count is None else groups.count
        return Span(
            groups.start * self.maps, self.dot.lanes, None if is_full else count * self.maps
        )


def _slab(windows: View, out: Fused, groups: Groups, width: int) -> int | None:
    """The groups of a task that keeps its input in the cache from one row to the next."""
    caches, pixel_axis, size = target().caches, len(out.shape) - 2, windows.dtype.itemsize
    between, within = windows.strides[pixel_axis], windows.strides[-2]
    rows, taps = volume(windows.shape[pixel_axis + 1 : -2]), windows.shape[-2]
    held, channels = rows * (width * between + taps * within), windows.shape[-1]
    if not (caches and isinstance(held, int) and isinstance(channels, int)) or is_static(rows, 1):
        return None
    pixel, vector = channels * size, groups.per_vector * groups.channels * size
    lines = _SLAB_BYTES * channels // (held * caches.line) if held > 0 else 0
    # The weights of a tall window, and the part that neighbours share, are worth keeping too.
    lines = max(lines, int(isinstance(rows, int) and rows >= _TALL_WINDOW))
    if not lines or (pixel % caches.line and pixel < 2 * caches.line):
        return None
    # Pixels that lie a power of two apart crowd into a few sets of the cache.
    lines = max(lines, min(math.gcd(pixel, caches.page) // (2 * caches.line), _MOST_CROWDED_LINES))
    vectors = max(lines * caches.line // vector, 1)
    return vectors * groups.per_vector if vectors * vector < pixel else None


@open_sizes(lambda _, __, out, *___: dict.fromkeys((0, 2), range(len(out.shape) - 2)))
def depthwise(windows: View, weights: View, out: Fused, groups: Groups, usual_width: int) -> None:
    """out[pixel, m] = the sum of windows[pixel, taps, c] * weights[taps, c, m] over m's group.

    Pixels and taps have two axes or more. `weights` counts rows of taps and channels in steps of
    the dot, and has the terms of a step side by side along its last axis.
    """
    *outer, height, width, maps = out.shape
    count, slab = maps // groups.maps, _slab(windows, out, groups, usual_width)
    # An even number of even bands leaves each of two threads with the rows that it has in products.
    band = ceil_div(height, 2 * ceil_div(height, 2 * _BAND)) if slab else 1
    slabs = ceil_div(count, slab) if slab else 1
    run = max(target().registers // 4, _LEAST_RUN)
    even = -(-usual_width // -(-usual_width // run))  # such runs leave the fewest pixels over
    run = even if isinstance(width, int) else max(even, _LEAST_RUN)
    stretch = _STRETCH // run * run
    stretches = ceil_div(width, stretch)
    cost = minimum(band, height) * minimum(width, stretch) * (slab or count) * groups.maps
    cost *= volume(weights.shape[:-1]) // 2 + 2
    # Prefetching takes a good part of so light a kernel, so it begins at twice the usual size.
    large = outgrows_cache(volume(out.shape) // 2, out.views[0].dtype.itemsize)
    for *image, down, across, part in parallel(
        [*outer, ceil_div(height, band), stretches, slabs], cost
    ):
        start, stop = across * stretch, minimum((across + 1) * stretch, width)
        runs_stop = stop - (stop - start) % run
        for line in loop(minimum(band, height - down * band) if slab else 1):
            row = [*image, down * band + line]

            def write(x: Int, pixels: int, some: Span, row: Sequence[Int] = row) -> None:
                totals = _run(windows, weights, [*row, x], pixels, groups, some)
                for number, total in enumerate(totals):
                    out[*row, x + number, groups.outputs(some)] = total

            for x in loop(start, runs_stop, run):
                for some in _vectors(count, slab, part, groups.per_vector):
                    for is_large in either(large):
                        if is_large:
                            _prefetch(windows, out, [*row, x + 2 * run], run, groups, some)
                    write(x, run, some)
            # Lone pixels share no register, so they follow each other while their taps are cached.
            if not is_static(width % run, 0):
                for some in _vectors(count, slab, part, groups.per_vector):
                    for x in loop(runs_stop, stop):
                        write(x, 1, some)


def _vectors(count: Int, slab: int | None, part: Int, width: int) -> Iterator[Span]:
    """Those of slab number `part` of `count` groups."""
    if slab is None:
        yield from spans(0, count, width)
        return
    whole = count - count % width
    for start in loop(part * slab, minimum((part + 1) * slab, whole), width):
        yield Span(start, width)
    for has_tail in either(whole < count and (part + 1) * slab >= count):
        if has_tail:
            yield Span(whole, width, count - whole)


def _prefetch(
    windows: View, out: Fused, pixel: Sequence[Int], count: int, groups: Groups, some: Span
) -> None:
    """Fetch what a later run writes, and the last row that it reads, which no other has."""
    last_row = [size - 1 for size in windows.shape[len(pixel) : -2]]
    read, written = [*pixel, *last_row, 0, groups.inputs(some)], [*pixel, groups.outputs(some)]
    for view, index in ((windows, read), (out.views[0], written)):
        for number in range(count):
            (view.at(index) + number * view.strides[len(pixel) - 1]).prefetch()


def _taps(shape: Sequence[Int], totals: Sequence[Variable], each: int) -> Iterator[Sequence[Int]]:
    """A short last axis is unrolled, so that neighbouring pixels share their loads.

    A tap adds `each` terms.
    """
    *outer, last = shape
    fixed = [size for size in shape if isinstance(size, int)]
    if not isinstance(last, int) or last > _UNROLLED_TAPS:
        yield from terms(shape, totals, FLOAT_TERMS // each)
    elif target().registers < 16 and len(fixed) == len(shape) and math.prod(fixed) * each <= 9:
        # On a microcontroller, a loop's own instructions and registers count.
        yield from itertools.product(*map(range, fixed))
    else:
        for index in terms(outer, totals, FLOAT_TERMS // (last * each)):
            yield from ([*index, tap] for tap in range(last))


def _run(
    windows: View, weights: View, pixel: Sequence[Int], count: int, groups: Groups, some: Span
) -> list[Value]:
    """Neighbouring pixels, which share their weights and most of their inputs."""
    dot, inputs, steps = groups.dot.here(), groups.inputs(some), weights.shape[-2]
    assert isinstance(steps, int)
    if dot.arithmetic is not Arithmetic.FLOAT32:
        current().arithmetic = dot.arithmetic.value
    pixel_stride, tap_stride, lane_stride = (windows.strides[a] for a in (len(pixel) - 1, -2, -1))
    # A lone pixel's taps take turns between sums, so that none is waited for.
    is_lone = count == 1 and dot.lanes > 1 and isinstance(weights.shape[-3], int)
    turns = minimum(weights.shape[-3], _LONE_SUMS) if is_lone else 1
    assert isinstance(turns, int)
    totals = [Variable(0, dot.total, dot.lanes) for _ in range(count * turns)]
    for *outer, step_row, tap in _taps(weights.shape[:-2], totals, steps):
        # Past the last row the weights are zero, so any row will do.
        rows = [step_row * groups.step_rows + n for n in range(groups.step_rows)]
        rows = [rows[0], *(minimum(row, windows.shape[-3] - 1) for row in rows[1:])]
        rows = rows[: windows.shape[-3]] if isinstance(windows.shape[-3], int) else rows
        lines = [windows.at([*pixel, *outer, row, 0, inputs]) for row in rows]
        places = [number * pixel_stride + tap * tap_stride for number in range(count)]
        loaded = [[(line + place).load(inputs, lane_stride) for line in lines] for place in places]
        for step in range(steps):
            weight = _weights(weights.at([*outer, step_row, tap, step]), groups.outputs(some), dot)
            turn = tap % turns if isinstance(tap, int) else 0
            for total, vectors in zip(totals[turn::turns], loaded, strict=True):
                total.set(dot.step(total, _terms(vectors, groups, step, dot), weight))
    return [sum(totals[1:], totals[0].get())] if count == 1 else [total.get() for total in totals]


def _weights(line: Pointer, maps: Span, dot: Dot) -> Value:
    if dot.depth > 1:  # these are filled up to whole vectors
        return dot.load_right(line + maps.start * dot.depth)
    return line[maps].astype(dot.total)


def _terms(rows: Sequence[Value], groups: Groups, step: int, dot: Dot) -> Value:
    """The left operand of a step, from the channels of its rows of taps."""
    width, first = rows[0].lanes, step * groups.step_channels
    starts = [
        lane // groups.maps % groups.per_vector * groups.channels for lane in range(dot.lanes)
    ]
    terms = itertools.product(starts, range(groups.step_rows), range(groups.step_channels))
    order = [min(row, len(rows) - 1) * width + start + first + n for start, row, n in terms]
    joined = concat([*rows, rows[-1]] if len(rows) == 3 else rows)
    is_plain = order == list(range(joined.lanes))
    return dot.as_left(joined if is_plain else shuffle(joined, joined, order))
