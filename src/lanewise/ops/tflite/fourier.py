"""TFLite Micro's real Fourier transforms. A spectrum has its real and imaginary parts in turn."""

import math

import numpy as np

from lanewise.dtypes import FLOAT32, INT16, INT32, Array, DType
from lanewise.errors import UnsupportedError
from lanewise.graph import known
from lanewise.graph.compute import copy, elementwise, reshape
from lanewise.graph.dims import product
from lanewise.graph.operands import result
from lanewise.graph.plan import empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value
from lanewise.kernels.fixed_point import fourier as kernels
from lanewise.ops.checks import expect
from lanewise.ops.lengths import lengthened
from lanewise.ops.onnx.algebra.signal import dft
from lanewise.ops.tflite.builtin import Stored, custom

_LONGEST = 1 << 20
_TYPE_CODES = {FLOAT32: 0, INT32: 2, INT16: 7}  # as the option T gives them


def _roots(angles: Array, dtype: DType) -> Tensor:
    parts = np.floor(0.5 + dtype.largest * np.stack([np.cos(angles), np.sin(angles)]))
    return known.constant(parts, dtype)


def _transform(x: Tensor, inverse: bool) -> Tensor:
    """Of [part, signal, point], by stages of radix 4 after at most one of radix 2.

    Between stages, the spectra of the interleaved subsequences are [part, signal, which, bin].
    """
    signals, n = x.shape[1], int(x.shape[2])
    spectra, count, bins = x.unsqueeze(3), n, 1
    while count > 1:
        radix = 2 if count.bit_length() % 2 == 0 else 4
        count //= radix
        turns = np.outer(range(1, radix), np.arange(bins) * count)[:, None]
        twiddles = _roots((2 if inverse else -2) * math.pi * turns / n, x.dtype)
        # The lanes run along the longer axis.
        lanes_on_bins = bins >= count
        order = (0, 1, 2, 3) if 4 * radix * bins >= 2 * count else (0, 1, 3, 2)
        out = empty(x.dtype, (2, signals, count, radix * bins), order)
        views = [
            out.split_axis(3, (radix, bins)).move_axis(3, 1),
            spectra.split_axis(2, (radix, count)).move_axis(2, 1),
            twiddles.broadcast_to((2, radix - 1, count, bins)),
        ]
        into, *sources = (view if lanes_on_bins else view.move_axis(-1, -2) for view in views)
        launch(kernels.butterflies, result(into), *sources, inverse=inverse)
        spectra, bins = out, radix * bins
    return spectra.select(2, 0)


def _untangled(x: Tensor, out: Tensor, n: int, inverse: bool) -> None:
    """Fill bins 1 to n - 1 of `out`. The middle bin, its own mirror, takes the second value."""
    angles = (1 if inverse else -1) * math.pi * (np.arange(1, n // 2 + 1) / n + 0.5)
    twiddles, spare = _roots(angles, x.dtype), empty(x.dtype, (2, x.shape[1], n // 2))
    high, mirror = (tensor.slice(2, n - 1, n // 2, -1) for tensor in (out, x))
    operands = result(spare), result(high), x.slice(2, 1, n // 2), mirror, twiddles
    launch(kernels.untangle, *operands, inverse=inverse)
    copy(spare.slice(2, 0, n // 2 - 1), out.slice(2, 1, n // 2 - 1))


def _pairs(x: Tensor) -> Tensor:
    """As [part, signal, point]."""
    return reshape(x, (product(x.shape[:-1]), x.shape[-1] // 2, 2)).move_axis(2, 0)


def _check(x: Stored, length: int, code: int | None) -> None:
    expect(x.dtype in _TYPE_CODES and code in (None, _TYPE_CODES[x.dtype]), f"it cannot take {x}")
    fits = x.rank and 2 <= length <= _LONGEST and length % 2 == 0
    expect(fits, f"{x} has no transform of length {length}")
    if x.dtype.is_integer and (length.bit_count() > 1 or length < 4):
        raise UnsupportedError(f"fft_length {length} is not a power of two from 4 up")


@custom("SignalRfft")
def forward(x: Stored, *, fft_length: int, T: int | None = None) -> Tensor:  # noqa: N803
    _check(x, fft_length, T)
    expect(x.shape[-1] <= fft_length, f"{x} is longer than its transform of {fft_length}")
    shape, n = (*x.shape[:-1], fft_length + 2), fft_length // 2
    if x.dtype.is_float:
        return reshape(dft(x.unsqueeze(-1), fft_length, onesided=1), shape)
    spectrum = _transform(_pairs(lengthened(x, x.rank - 1, fft_length)), inverse=False)
    out = empty(x.dtype, shape)
    bins = _pairs(out)
    _untangled(spectrum, bins, n, inverse=False)

    def end(real: Value, imaginary: Value, sign: Value) -> Value:
        halves = kernels.Complex(real, imaginary).over(2)
        return halves.real + sign * halves.imaginary

    ends, first = bins.slice(2, 0, 2, n), spectrum.slice(2, 0, 1)
    signs = known.constant([1, -1], x.dtype)
    elementwise(end, first.select(0, 0), first.select(0, 1), signs, into=ends.select(0, 0))
    copy(known.constant(0, x.dtype), ends.select(0, 1))
    return out


@custom("SignalIrfft")
def backward(x: Stored, *, fft_length: int, T: int | None = None) -> Tensor:  # noqa: N803
    _check(x, fft_length, T)
    expect(x.shape[-1] == fft_length + 2, f"{x} is no spectrum of {fft_length} samples")
    shape, n = (*x.shape[:-1], fft_length), fft_length // 2
    if x.dtype.is_float:
        return reshape(dft(x.split_axis(-1, (n + 1, 2)), fft_length, inverse=1, onesided=1), shape)
    bins = _pairs(x)
    spectrum = empty(x.dtype, (2, bins.shape[1], n))
    _untangled(bins, spectrum, n, inverse=True)

    def start(first: Value, last: Value, sign: Value) -> Value:
        total = first + sign * last
        return kernels.Complex(total, total).over(2).real

    ends = (bins.select(0, 0).select(1, position) for position in (0, n))
    elementwise(start, *ends, known.constant([[1], [-1]], x.dtype), into=spectrum.select(2, 0))
    return reshape(_transform(spectrum, inverse=True).move_axis(0, 2), shape)
