"""The arithmetic of TFLite Micro's audio front end, bit for bit."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from lanewise.dtypes import INT16, INT32, INT64, UINT32, UINT64, Array
from lanewise.jit import (
    Value,
    Variable,
    as_value,
    fold_lanes,
    loop,
    maximum,
    minimum,
    spans,
    table,
    target,
    where,
)
from lanewise.kernels.fixed_point.arithmetic import leading_zeros
from lanewise.kernels.views import Fused, View

SNR_BITS, OUTPUT_BITS = 12, 6  # the fraction bits before and after gain control
GAIN_POINTS = 125  # of its table: three for small arguments, and a parabola for each larger length


def filter_bank(out: Fused, x: View, falling: View, rising: View, bands: View) -> None:
    """Each channel is a triangle over two bands. A band is a first bin, first weight and width."""
    index, lanes = target().index, target().lanes(UINT64)
    for channel in loop(out.shape[0]):
        total = Variable(0, UINT64, lanes)
        for band, weights in ((channel, rising), (channel + 1, falling)):
            first, start, width = (bands[n, band].astype(index) for n in range(3))
            for span in spans(0, width, lanes):
                weight = weights[span.at(start + span.start)].astype(INT64).view(UINT64)
                term = weight * x[span.at(first + span.start)].astype(UINT64)
                total.set(total + span.keep(term, 0))
        out[channel] = fold_lanes(total.get(), Value.__add__)


def square_root(x: Value) -> Value:
    """Of uint64, to the nearest whole number that fits in 16 bits, or in 32 if `x` does not."""
    rest, root = Variable(x), Variable(x & 0)
    for step in loop(32):
        bit = as_value(1 << 62, UINT64) >> as_value(2 * step).astype(UINT64)
        trial = root + bit
        fits = rest >= trial
        rest.set(where(fits, rest - trial, rest))
        root.set(where(fits, (root >> 1) + bit, root >> 1))
    nearest = root + (rest > root).astype(UINT64)
    return minimum(nearest, where(x >> 32 == 0, as_value(0xFFFF, UINT64), 0xFFFFFFFF))


def gain(x: Value, point: Callable[[Value], Value]) -> Value:
    """The table's value at a uint32. `point` gives its int32 entries."""
    length = 32 - leading_zeros(maximum(x, 3))
    fraction = (maximum(x, 3) << 32 - length >> 21).view(INT32) & 0x3FF
    first = 4 * length.view(INT32) - 6
    slope = (point(first + 2) * fraction >> 5) + (point(first + 1) << 5)
    curve = point(first) + (slope * fraction + (1 << 14) >> 15)
    return where(x <= 2, point(minimum(x, 2).view(INT32)), curve).astype(INT16)


def shrink(snr: Value) -> Value:
    """A parabola up to 2, and then a line."""
    parabola = snr * snr >> 2 + 2 * SNR_BITS - OUTPUT_BITS
    return where(
        snr < 2 << SNR_BITS, parabola, (snr >> SNR_BITS - OUTPUT_BITS) - (1 << OUTPUT_BITS)
    )


@cache
def _bulge() -> Array:
    """How far log2(1 + f) lies above f, at 128 even steps of f, with 16 fraction bits."""
    steps = np.arange(129) / 128
    return np.round(65536 * (np.log2(1 + steps) - steps)).astype(np.int16)


def logarithm(x: Value, scale: int) -> Value:
    """`scale` times the natural logarithm of a uint32 from 2 up."""
    zeros = leading_zeros(maximum(x, 2))
    fraction = (x << zeros << 1 >> 16).view(INT32)
    low, high = (table(_bulge()).gather((fraction >> 9) + n).astype(INT32) for n in range(2))
    fraction = fraction + low + ((high - low) * (fraction & 511) >> 16)
    binary = ((31 - zeros << 16) + fraction.view(UINT32)).astype(UINT64)
    natural = (binary * round(math.log(2) * 65536) + (1 << 15) >> 16).astype(UINT32)
    return natural * (scale & 0xFFFFFFFF) + (1 << 15) >> 16
