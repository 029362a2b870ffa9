"""Fourier transforms, windows and the mel matrix.

A transform is Cooley and Tukey's, with a matrix product for each factor of its length, or
Bluestein's where a prime factor is large. Signals are [real and imaginary part, length, batch].
"""

import math
from collections.abc import Sequence

import numpy as np

from lanewise.dtypes import FLOAT64, Array, DType, from_onnx
from lanewise.errors import LimitError
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise, iota, reshape
from lanewise.graph.dims import Size, product
from lanewise.graph.plan import empty
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, fma, maths, trigonometry, where
from lanewise.ops.checks import expect, floating, integral
from lanewise.ops.lengths import lengthened
from lanewise.ops.onnx.elementwise.arithmetic import multiply
from lanewise.ops.products import matmul
from lanewise.ops.registry import operator

_RADIX = 32  # the most points that one matrix transforms, unless they are a prime number
_LARGEST_PRIME = 127
_LONGEST = 1 << 24  # the tables of a transform are made before the memory limit is checked


def _roots(turns: Array, period: int) -> Array:
    """exp(2 pi i turns / period), as [part, *turns.shape]."""
    angles = 2 * np.pi * (turns % period) / period
    return np.stack([np.cos(angles), np.sin(angles)])


def _matrix(n: int, sign: int, parts: int) -> Array:
    cos, sin = _roots(sign * np.outer(range(n), range(n)), n)
    return np.block([[cos, -sin], [sin, cos]])[:, : parts * n]


def _twiddles(rest: int, radix: int, sign: int) -> Array:
    return _roots(sign * np.outer(range(rest), range(radix)), rest * radix)[..., None]


def _chirp(n: int, sign: int) -> Array:
    return _roots(sign * np.arange(n) ** 2, 2 * n)[..., None]


def _chirp_filter(n: int, length: int, sign: int) -> Array:
    distance = np.minimum(np.arange(length), length - np.arange(length))
    return np.where(distance < n, _roots(-sign * distance**2, 2 * n) / length, 0)[..., None]


def _times(x: Tensor, y: Tensor) -> Tensor:
    """The complex product, in a new contiguous tensor. `x` may be real."""
    out = empty(x.dtype, (2, *x.shape[1:]))
    if x.shape[0] == 1:
        return elementwise(lambda a, b: a * b, x, y, into=out)
    signs = reshape(known.constant([-1, 1], x.dtype), [2] + [1] * (x.rank - 1))
    operands = x, y.slice(0, 0, 1), x.slice(0, 1, 2, -1), multiply(y.slice(0, 1, 1), signs)
    return elementwise(lambda a, b, c, d: fma(a, b, c * d), *operands, into=out)


def _fit(x: Tensor, length: int) -> Tensor:
    """Signals cut or filled with zeros to this length."""
    return x.slice(1, 0, length) if x.shape[1] >= length else lengthened(x, 1, length)


def _radix(n: int) -> int:
    """A factor of `n` that splits it into few, even stages, or 0 if none is small enough."""
    if n <= _RADIX:
        return n
    ideal = n ** (1 / math.ceil(math.log(n, _RADIX) - 1e-9))
    factors = [factor for factor in range(2, _LARGEST_PRIME + 1) if n % factor == 0]
    return min(factors, key=lambda factor: abs(math.log(factor / ideal)), default=0)


def _transform(x: Tensor, sign: int) -> Tensor:
    parts, n, batch, dtype = int(x.shape[0]), int(x.shape[1]), x.shape[2], x.dtype
    radix = _radix(n)
    if not radix:
        length = 1 << (2 * n - 2).bit_length()
        chirp = known.derive(_chirp, dtype, (2, n, 1), n, sign)
        filter_ = known.derive(_chirp_filter, dtype, (2, length, 1), n, length, sign)
        spectrum = _times(_transform(_fit(_times(x, chirp), length), -1), _transform(filter_, -1))
        return _times(_fit(_transform(spectrum, 1), n), chirp)
    rest = n // radix
    matrix = known.derive(_matrix, dtype, (2 * radix, parts * radix), radix, sign, parts)
    partial = matmul(matrix, reshape(x, [parts * radix, rest * batch]))
    if rest > 1:
        twiddles = known.derive(_twiddles, dtype, (2, rest, radix, 1), rest, radix, sign)
        turned = _times(reshape(partial, [2, radix, rest, batch]).permute([0, 2, 1, 3]), twiddles)
        partial = _transform(reshape(turned, [2, rest, radix * batch]), sign)
    return reshape(partial, [2, n, batch])


def _mirrored_counts(n: int) -> Array:
    """How often the two parts of each bin of a one-sided spectrum count in the real signal."""
    bins = np.arange(n)[:, None]
    real = 1 + np.sign(bins) * np.sign(n - 2 * bins)
    return np.stack([real, real // 2 * 2])  # a bin that is its own mirror image is real


@operator("DFT")
def dft(
    x: Tensor,
    length: Tensor | Size | None = None,
    axis_input: Tensor | None = None,
    *,
    axis: int = -2,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    dtype, to_real = floating(x).compute, inverse and onesided
    axis = x.axis(known.scalar(axis_input or axis, "axis"))
    expect(axis < x.rank - 1, f"the last axis of {x} holds the parts, and cannot be transformed")
    allowed = [2] if to_real else [1] if onesided else [1, 2]
    expect(x.shape[-1] in allowed, f"the last axis of {x} must have a length in {allowed}")
    default = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    if isinstance(length, Tensor):
        integral(length)
    n = int(known.scalar(default if length is None else length, "dft_length"))
    expect(n > 0, f"the length of the transform must be positive, but it is {n}")
    if n > _LONGEST:
        raise LimitError(f"a transform of {n} points is past the limit of {_LONGEST}")
    signals = cast(x, dtype).move_axis(axis, 0).move_axis(-1, 0)
    others = signals.shape[2:]
    signals = _fit(reshape(signals, [*signals.shape[:2], product(others)]), n)
    if to_real:
        counts = known.derive(_mirrored_counts, dtype, (2, n, 1), n)
        signals = elementwise(lambda v, count: where(count == 0, 0, v * count), signals, counts)
    out = _transform(signals, 1 if inverse else -1)
    out = out.slice(0, 0, 1) if to_real else out.slice(1, 0, n // 2 + 1) if onesided else out
    out = elementwise(lambda v: v / n, out, dtype=x.dtype) if inverse else cast(out, x.dtype)
    return reshape(out, [*out.shape[:2], *others]).move_axis(0, -1).move_axis(0, axis)


@operator("STFT")
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    floating(signal, window)
    signal = signal.unsqueeze(2) if signal.rank == 2 else signal
    expect(signal.rank == 3, f"the signal must be [batch, length, 1 or 2], but it is {signal}")
    batch, samples, parts = signal.shape
    integral(frame_step), integral(frame_length or frame_step)
    step = known.scalar(frame_step, "frame_step")
    length = known.scalar(frame_length or (window.size if window else samples), "frame_length")
    expect(
        step > 0 and 0 < length <= samples,
        f"{signal} has no frames of length {length} at steps of {step}",
    )
    outer, stride, inner = signal.strides
    shape = batch, (samples - length) // step + 1, length, parts
    frames = signal.restride(shape, (outer, step * stride, stride, inner))
    if window is not None:
        expect(window.shape == (length,), f"the window {window} must have the length {length}")
        into = empty(signal.dtype.compute, shape, (3, 2, 0, 1))
        frames = elementwise(lambda a, b: a * b, frames, window.unsqueeze(1), into=into)
    return cast(dft(frames, onesided=onesided), signal.dtype)


def _cosine_window(size: Tensor, terms: Sequence[float], periodic: int, dtype: DType) -> Tensor:
    length = known.scalar(size, "size")
    expect(size.dtype.is_integer and length >= 0, f"a window cannot have the size {length}")

    def height(position: Value, period: Value) -> Value:
        angle = 2 * math.pi * position.astype(FLOAT64) / period.astype(FLOAT64)
        return where(period == 0, 1, maths.polynomial(trigonometry.cos(angle), terms))

    return elementwise(height, iota(length), length - (not periodic), dtype=dtype)


@operator("HannWindow")
def hann_window(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _cosine_window(size, (0.5, -0.5), periodic, from_onnx(output_datatype))


@operator("HammingWindow")
def hamming_window(
    size: Tensor,
    *,
    periodic: int = 1,
    output_datatype: int = 1,
    alpha: float = 0.54,
    beta: float = 0.46,
) -> Tensor:
    return _cosine_window(size, (alpha, -beta), periodic, from_onnx(output_datatype))


@operator("BlackmanWindow")
def blackman_window(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    # 0.42 - 0.5 cos(t) + 0.08 cos(2t), in powers of cos(t)
    return _cosine_window(size, (0.34, -0.5, 0.16), periodic, from_onnx(output_datatype))


@operator("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    inputs = num_mel_bins, dft_length, sample_rate, lower_edge_hertz, upper_edge_hertz
    integral(num_mel_bins), integral(dft_length), integral(sample_rate)
    floating(lower_edge_hertz), floating(upper_edge_hertz)
    bands, length, rate, low, high = (known.scalar(x, "each input") for x in inputs)
    expect(
        bands >= 0 and length > 0 and rate > 0 and 0 <= low <= high,
        f"{bands} bands from {low} to {high} Hz do not fit {length} points at {rate} Hz",
    )
    start, stop = math.log1p(low / 700), math.log1p(high / 700)

    def edge(*integers: Value) -> Value:
        number, count, points, per_second = (value.astype(FLOAT64) for value in integers)
        hertz = 700 * maths.expm1(start + number * (stop - start) / count)
        return maths.floor((points + 1) * hertz / per_second)

    def weight(left: Value, peak: Value, right: Value, position: Value) -> Value:
        at = position.astype(FLOAT64)
        slope = where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        return where(at == peak, 1, where((at > left) & (at < right), slope, 0))

    edges = elementwise(edge, iota(bands + 2), bands + 2, length, rate, dtype=FLOAT64)
    corners = (edges.slice(0, first, bands) for first in range(3))
    bins = iota(length // 2 + 1).unsqueeze(1)
    return elementwise(weight, *corners, bins, dtype=from_onnx(output_datatype))
