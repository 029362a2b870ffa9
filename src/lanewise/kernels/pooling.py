"""Pooling along any axes but the one in the lanes. It reads its input in place, without borders."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lanewise.jit import (
    Int,
    Value,
    Variable,
    as_value,
    either,
    grid,
    maximum,
    minimum,
    parallel,
    spans,
    target,
)
from lanewise.kernels.sizes import open_sizes
from lanewise.kernels.views import Fused

_UNROLLED_TAPS = 9


class Slide(NamedTuple):
    """How windows move along one axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: Any = 0  # the padding: a size while planning, and an `Int` here
    pools: bool = True  # or else the axis is only walked

    def start(self, output: Int) -> Int:
        before: Int = self.before
        return output * self.stride - before

    def taps_below(self, start: Int, limit: Int) -> Int:
        """How many taps of the window at `start` lie below `limit`."""
        return minimum(
            (maximum(limit - start, 0) + (self.dilation - 1)) // self.dilation, self.size
        )


@open_sizes(lambda *_: {0: [0], 1: [0]})
def pool(
    out: Fused,
    x: Fused,
    slides: Sequence[Slide],
    pair: Callable[[Value, Value], Value],
    identity: float,
) -> None:
    """`slides` has an entry for each axis but the last."""
    *outer, width = out.shape
    dtype, sizes = x.dtype.compute, [slide.size for slide in slides]
    lanes = min(target().lanes(dtype), *(target().lanes(v.dtype) for v in (*x.views, *out.views)))

    def spread(tap: Sequence[Int]) -> list[Int]:
        return [number * slide.dilation for number, slide in zip(tap, slides, strict=True)]

    for place in parallel(outer, width * math.prod(sizes)):
        firsts, counts, is_whole = [], [], as_value(True)
        for slide, output, length in zip(slides, place, x.shape, strict=False):
            start = slide.start(output)
            first: Int = 0
            count: Int = 1
            if slide.pools:
                first = slide.taps_below(start, 0)
                count = slide.taps_below(start, length) - first
                is_whole &= as_value(count) == slide.size
            firsts.append(start + first * slide.dilation)
            counts.append(count)
        window = x.starting_at(firsts)
        for whole in either(is_whole if math.prod(sizes) <= _UNROLLED_TAPS else False):
            for span in spans(0, width, lanes, unroll=1 if whole else 4):
                if whole:
                    taps = itertools.product(*map(range, sizes))
                    value = functools.reduce(pair, [window[*spread(tap), span] for tap in taps])
                else:
                    value = total = Variable(identity, dtype, span.width)
                    for tap_ in grid(counts):
                        total.set(pair(total.get(), window[*spread(tap_), span]))
                out[*place, span] = value
