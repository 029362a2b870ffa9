"""TFLite Micro's signal operators, apart from its Fourier transforms.

Those with a memory take it as their last inputs, and give it back after their outputs. Where
TFLite Micro leaves part of an output unwritten, they give zeros or what they have so far.
"""

import functools

import numpy as np

from lanewise.dtypes import BOOL, FLOAT32, INT16, INT32, INT64, UINT32, UINT64, Array, DType
from lanewise.errors import LimitError
from lanewise.graph import known
from lanewise.graph.compute import concatenate, elementwise, pad, reshape
from lanewise.graph.dims import ceil_div
from lanewise.graph.operands import result
from lanewise.graph.plan import empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, maximum, minimum, table, where
from lanewise.kernels.fixed_point import audio as kernels
from lanewise.kernels.fixed_point.arithmetic import leading_zeros, within_int16
from lanewise.ops.checks import expect, same_dtype
from lanewise.ops.lengths import lengthened
from lanewise.ops.onnx.reductions.reduce import reduce_max
from lanewise.ops.tflite.builtin import Stored, custom

_MOST_OVERLAPS = 256  # each is a step of the program


def _vectors(dtype: DType, *tensors: Tensor) -> None:
    for x in tensors:
        expect(x.dtype is dtype and x.rank == 1, f"it needs a vector of {dtype}, but got {x}")


def _shifts(**amounts: int) -> None:
    for name, amount in amounts.items():
        expect(0 <= amount < 32, f"{name} must be from 0 to 31, but it is {amount}")


@custom("SignalWindow")
def window(x: Stored, weights: Stored, *, shift: int) -> Tensor:
    _vectors(INT16, weights)
    same_dtype(x, weights)
    _shifts(shift=shift)
    expect(weights.size and x.size % weights.size == 0, f"{weights} does not fit {x}")
    frames = reshape(x, (x.size // weights.size, weights.size))
    shaped = elementwise(
        lambda v, w: within_int16(v.astype(INT32) * w.astype(INT32) >> shift), frames, weights
    )
    return reshape(shaped, x.shape)


@custom("SignalFftAutoScale")
def auto_scale(x: Stored) -> tuple[Tensor, Tensor]:
    """The samples, shifted left as far as they can be, and by how much."""
    _vectors(INT16, x)

    def spare_bits(peak: Value) -> Value:
        return where(peak > 0, maximum(leading_zeros(maximum(peak, 1)) - 17, 0), 0)

    peak = reduce_max(elementwise(lambda v: abs(v.astype(INT32)), x, dtype=INT32), keepdims=0)
    bits = elementwise(spare_bits, peak)
    return elementwise(lambda v, n: v << n.astype(INT16), x, bits), bits


@custom("SignalEnergy")
def energy(x: Stored, *, start_index: int, end_index: int) -> Tensor:
    _vectors(INT16, x)
    bins = x.size // 2
    expect(0 <= start_index <= end_index <= bins, f"{x} has no bins {start_index} to {end_index}")

    def power(real: Value, imaginary: Value) -> Value:
        a, b = real.astype(INT32), imaginary.astype(INT32)
        return (a * a + b * b).view(UINT32)

    parts = (x.slice(0, 2 * start_index + part, end_index - start_index, 2) for part in range(2))
    inside = elementwise(power, *parts, dtype=UINT32)
    return pad(inside, [(start_index, bins - end_index)], known.constant(0, UINT32))


@custom("SignalFilterBank")
def filter_bank(
    x: Stored,
    weights: Stored,
    unweights: Stored,
    first_bins: Stored,
    first_weights: Stored,
    widths: Stored,
    *,
    num_channels: int,
) -> Tensor:
    layout = first_bins, first_weights, widths
    _vectors(UINT32, x)
    _vectors(INT16, weights, unweights, *layout)
    fits = num_channels >= 0 and all(t.size > num_channels and known.is_constant(t) for t in layout)
    expect(fits, f"it needs a constant description of {num_channels} channels")
    bands = np.array([known.array(t)[: num_channels + 1] for t in layout], np.int32)
    bins, entries = map(int, (bands[:2] + bands[2]).max(1))
    fits = bands.min() >= 0 and bins <= x.size and entries <= min(weights.size, unweights.size)
    expect(fits, f"its bands do not lie within {x} and {weights}")
    out = empty(UINT64, (num_channels,))
    launch(kernels.filter_bank, result(out), x, weights, unweights, known.constant(bands))
    return out


@custom("SignalFilterBankSquareRoot")
def square_root(x: Stored, bits: Stored) -> Tensor:
    _vectors(UINT64, x)
    expect(bits.dtype is INT32 and bits.size == 1, f"the shift must be one int32, not {bits}")

    def scaled(value: Value, shift: Value) -> Value:
        return kernels.square_root(value).astype(UINT32) >> (shift & 31).view(UINT32)

    return elementwise(scaled, x, bits.permute([]), dtype=UINT32)


@custom("SignalFilterBankSpectralSubtraction")
def spectral_subtraction(
    x: Stored,
    noise: Stored,
    *,
    num_channels: int,
    smoothing: int,
    one_minus_smoothing: int,
    alternate_smoothing: int,
    alternate_one_minus_smoothing: int,
    smoothing_bits: int,
    min_signal_remaining: int,
    spectral_subtraction_bits: int,
    clamping: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The signal less a running estimate of its noise, and that. Odd channels are the alternate."""
    _vectors(UINT32, x, noise)
    _shifts(smoothing_bits=smoothing_bits, spectral_subtraction_bits=spectral_subtraction_bits)
    expect(x.size == noise.size == num_channels, f"{x} must have {num_channels} channels")

    def share(value: Value, factor: Value | int) -> Value:
        return value.astype(UINT64) * (factor if isinstance(factor, int) else factor.astype(UINT64))

    def estimate(value: Value, old: Value, new_share: Value, old_share: Value) -> Value:
        level = value << smoothing_bits
        mixed = share(level, new_share) + share(old, old_share) >> spectral_subtraction_bits
        return minimum(mixed.astype(UINT32), level) if clamping else mixed.astype(UINT32)

    def rest(value: Value, estimated: Value) -> Value:
        level = value << smoothing_bits
        floor = share(value, min_signal_remaining & 0xFFFFFFFF) >> spectral_subtraction_bits
        return maximum(level - minimum(estimated, level) >> smoothing_bits, floor.astype(UINT32))

    pairs = (smoothing, alternate_smoothing), (one_minus_smoothing, alternate_one_minus_smoothing)
    shares = (np.resize([n & 0xFFFFFFFF for n in pair], num_channels) for pair in pairs)
    updated = elementwise(estimate, x, noise, *(known.constant(s, UINT32) for s in shares))
    return elementwise(rest, x, updated), updated, updated


@custom("SignalPCAN")
def gain_control(x: Stored, noise: Stored, gains: Stored, *, snr_shift: int) -> Tensor:
    _vectors(UINT32, x, noise)
    _vectors(INT16, gains)
    _shifts(snr_shift=snr_shift)
    fits = x.shape == noise.shape and gains.size >= kernels.GAIN_POINTS and known.is_constant(gains)
    expect(fits, f"it needs noise like {x}, and {kernels.GAIN_POINTS} constant gains")
    points = np.array(known.array(gains)[: kernels.GAIN_POINTS])

    def controlled(points: Array, value: Value, level: Value) -> Value:
        gain = kernels.gain(level, lambda at: table(points).gather(at).astype(INT32))
        product = value.astype(UINT64) * gain.astype(INT32).view(UINT32).astype(UINT64)
        return kernels.shrink((product >> snr_shift).astype(UINT32))

    return elementwise(functools.partial(controlled, points), x, noise)


@custom("SignalFilterBankLog")
def logarithm(x: Stored, *, input_correction_bits: int, output_scale: int) -> Tensor:
    _vectors(UINT32, x)
    _shifts(input_correction_bits=input_correction_bits)

    def level(value: Value) -> Value:
        value = value << input_correction_bits
        return where(value > 1, minimum(kernels.logarithm(value, output_scale), 32767), 0)

    return elementwise(level, x, dtype=INT16)


def _continued(kept: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The kept samples and then the new ones, and as many of the last to keep."""
    expect(x.dtype is INT16 and x.rank and kept.rank == x.rank, f"it needs int16 samples, not {x}")
    last = x.rank - 1
    samples = concatenate([kept, x], last)
    return samples, samples.slice(last, x.shape[last], kept.shape[last])


@custom("SignalDelay")
def delay(x: Stored, kept: Stored, *, delay_length: int) -> tuple[Tensor, Tensor]:
    samples, rest = _continued(kept, x)
    expect(kept.shape[-1] == delay_length, f"it must keep {delay_length} samples")
    return samples.slice(x.rank - 1, 0, x.shape[-1]), rest


@custom("SignalFramer")
def framer(
    x: Stored,
    kept: Stored,
    seen: Stored,
    *,
    frame_size: int,
    frame_step: int,
    prefill: bool = False,
) -> tuple[Tensor, ...]:
    """The frames, and whether there were samples enough for all. `seen` counts the kept ones."""
    samples, rest = _continued(kept, x)
    length, needed = x.shape[-1], int(kept.shape[-1])
    fits = frame_step > 0 and length % frame_step == 0 and frame_size <= needed + frame_step
    expect(fits and not (prefill and frame_step > frame_size), f"its steps do not fit {x}")
    step = samples.strides[-1]
    frames = samples.restride(
        (*x.shape[:-1], length // frame_step, frame_size),
        (*samples.strides[:-1], step * frame_step, step),
    )
    valid = elementwise(lambda n: n >= (0 if prefill else needed), seen, dtype=BOOL)
    count = elementwise(lambda n, more: minimum(n.astype(INT64) + more, needed), seen, length)
    return frames, valid, rest, count


@custom("SignalStacker")
def stacker(
    x: Stored,
    kept: Stored,
    waiting: Stored,
    started: Stored,
    *,
    num_channels: int,
    stacker_left_context: int,
    stacker_right_context: int,
    stacker_step: int,
) -> tuple[Tensor, ...]:
    """The last frames side by side, and whether they are due. The first is its own left context."""
    _vectors(INT16, x)
    frames = stacker_left_context + stacker_right_context + 1
    fits = kept.shape == (frames - 1, num_channels) and 0 < stacker_step <= frames
    expect(fits and x.size == num_channels, f"its channels and its step do not fit {x}")
    earlier = elementwise(lambda old, new, has_old: where(has_old, old, new), kept, x, started)
    stack = concatenate([earlier, x.unsqueeze(0)], 0)
    count = elementwise(lambda n, s: where(s, n, stacker_left_context) + 1, waiting, started)
    due = elementwise(lambda n: n >= frames, count, dtype=BOOL)
    left = elementwise(lambda n, d: where(d, n - stacker_step, n), count, due)
    return (
        reshape(stack, [stack.size]),
        due,
        stack.slice(0, 1, frames - 1),
        left,
        known.constant(True),
    )


@custom("SignalOverlapAdd")
def overlap_add(
    x: Stored,
    kept: Stored,
    *,
    frame_step: int,
    T: int | None = None,  # noqa: N803
) -> tuple[Tensor, Tensor]:
    """Each sample is the sum of the frames over it, oldest first, saturated after each term."""
    is_float = x.dtype.is_float
    expect(x.dtype in (INT16, FLOAT32) and T in (None, 0 if is_float else 7), f"it cannot take {x}")
    fits = (
        x.rank >= 2 and kept.shape == (*x.shape[:-2], x.shape[-1]) and 0 < frame_step <= x.shape[-1]
    )
    expect(fits, f"{x} holds no frames for steps of {frame_step}")
    *outer, count, size = x.shape
    axis, overlaps = len(outer), int(ceil_div(size, frame_step))
    if overlaps > _MOST_OVERLAPS:
        raise LimitError(f"{overlaps} frames overlap, but the limit is {_MOST_OVERLAPS}")
    blocks = lengthened(x, axis + 1, overlaps * frame_step).split_axis(-1, (overlaps, frame_step))
    sums = lengthened(kept, axis, (count + overlaps) * frame_step)
    sums = sums.split_axis(-1, (count + overlaps, frame_step))
    for block in reversed(range(overlaps)):
        borders = [*[(0, 0)] * axis, (block, overlaps - block), (0, 0)]
        terms = pad(blocks.select(-2, block), borders, known.constant(0, x.dtype))
        sums = elementwise(
            lambda a, b: a + b if is_float else within_int16(a.astype(INT32) + b.astype(INT32)),
            sums,
            terms,
        )
    samples = reshape(sums, (*outer, (count + overlaps) * frame_step))
    return samples.slice(axis, 0, count * frame_step), samples.slice(axis, count * frame_step, size)
