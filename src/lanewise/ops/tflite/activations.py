"""Builtins of one tensor, element by element."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.dtypes import BOOL, FLOAT32, INT8, INT16, INT32, Array
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise
from lanewise.graph.tensor import Tensor
from lanewise.jit import Span, Value, any_lane, clamp, maths, require, where
from lanewise.kernels.fixed_point import functions
from lanewise.kernels.fixed_point.arithmetic import rounding_shift
from lanewise.kernels.fixed_point.multiplier import Multiplier, round_half_away
from lanewise.kernels.views import SpanAware
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops.checks import expect, floating
from lanewise.ops.tables import all_codes, looked_up
from lanewise.ops.tflite.builtin import Stored, builtin, onnx, stored
from lanewise.ops.tflite.complex_numbers import is_complex, joined, parts
from lanewise.ops.tflite.scaling import (
    activated,
    centred,
    dequantize,
    extent,
    in_floats,
    numbers,
    quantize,
    requantize,
    rescaled,
    saturated,
)

UNCLAMPED = TensorSpec("int32")


def _looked_up(x: Stored, entries: Array, out: TensorSpec) -> Tensor:
    expect(out.type.bits == 8, f"its output must have 8 bits, like {x}, but it is {out.dtype}")
    entries = np.clip(entries, out.type.lowest, out.type.largest).astype(out.type.numpy)
    return looked_up(x, known.constant(entries))


def _tabulated(function: Callable[[Stored], Tensor], x: Stored, out: TensorSpec) -> Tensor:
    """`function(x)`. From 8 bits to 8 bits, it is worked out ahead for each possible value."""
    if not (x.q.is_quantized and out.is_quantized and x.dtype.bits == out.type.bits == 8):
        return function(x)
    return _looked_up(
        x, known.array(function(stored(known.constant(all_codes(x.dtype)), x.q))), out
    )


def _real_function(function: Callable[[Tensor], Tensor], x: Stored, out: TensorSpec) -> Tensor:
    return _tabulated(functools.partial(in_floats, function, out), x, out)


def _like_onnx(name: str, counterpart: str) -> None:
    @builtin(name)
    def lower(x: Stored, *, out: TensorSpec) -> Tensor:
        return _real_function(functools.partial(onnx, counterpart), x, out)


for _name in ("Ceil", "Cos", "Exp", "Floor", "Log", "Neg", "Round", "Sign", "Sin", "Sqrt"):
    _like_onnx(_name.upper(), _name)
_like_onnx("LOGICAL_NOT", "Not")


@builtin("SQUARE")
def square(x: Stored, *, out: TensorSpec) -> Tensor:
    return _real_function(lambda real: onnx("Mul", real, real), x, out)


@builtin("GELU")
def gelu(x: Stored, *, out: TensorSpec, approximate: bool = False) -> Tensor:
    form = "tanh" if approximate else "none"
    return _real_function(functools.partial(onnx, "Gelu", approximate=form), x, out)


@builtin("CAST")
def cast_(x: Stored, *, out: TensorSpec) -> Tensor:
    if is_complex(x.q) or is_complex(out):
        real = x if not is_complex(x.q) else parts(x)[0]
        if is_complex(out):
            return x if is_complex(x.q) else joined(cast(real, FLOAT32), numbers(0, FLOAT32))
        x = stored(real, TensorSpec("float32"))
    if x.dtype.is_float and out.type.is_integer and out.type.bits < 32:
        return cast(cast(x, INT32), out.type)
    rule = np.frompyfunc(bool if out.type is BOOL else lambda size: size + 0, 1, 1)
    return x if x.dtype is out.type else known.with_sizes(cast(x, out.type), rule, x)


@builtin("QUANTIZE")
def quantize_(x: Stored, *, out: TensorSpec) -> Tensor:
    if x.dtype.is_float:
        return quantize(x, out)
    expect(x.dtype.is_integer and x.dtype.bits <= 32, f"it cannot take {x}")
    return rescaled(x, x.q.scale / out.scale, out)


@builtin("FAKE_QUANT")
def fake_quant(x: Stored, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Tensor:
    """The range moves a little, so that zero is one of its steps."""
    fits = -math.inf < min < max < math.inf and 2 <= num_bits <= 16
    expect(fits, f"it cannot put {num_bits} bits between {min} and {max}")
    steps = (1 << num_bits) - 1 - narrow_range
    scale = (np.float32(max) - np.float32(min)) / steps
    zero = np.float32(np.clip(round_half_away(-np.float32(min) / scale), 0, steps))
    low, high, gain, unit = map(float, (-zero * scale, (steps - zero) * scale, 1 / scale, scale))

    def snap(value: Value) -> Value:
        return maths.floor((clamp(value, low, high) - low) * gain + 0.5) * unit + low

    return elementwise(snap, x, dtype=floating(x))


@builtin("DEQUANTIZE")
def dequantize_(x: Stored) -> Tensor:
    return dequantize(x)


def _rectifier(name: str) -> None:
    @builtin(name)
    def lower(x: Stored, *, out: TensorSpec) -> Tensor:
        if not x.q.is_quantized:
            return activated(x, name)
        if name == "RELU6" and x.dtype.kind == "int":  # TFLite Micro keeps the input's scale here
            return saturated(cast(x, INT32), x.q, name)
        return rescaled(x, x.q.scale / out.scale, out, name)


for _name in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"):
    _rectifier(_name)


def by_sign(x: Tensor, positive: Tensor, negative: Tensor, out: TensorSpec) -> Tensor:
    chosen = elementwise(lambda p, n, v: where(v >= 0, p, n), positive, negative, x)
    return saturated(chosen, out, offset=out.zero)


@builtin("LEAKY_RELU")
def leaky_relu(x: Stored, *, out: TensorSpec, alpha: float = 0.0) -> Tensor:
    def in_integers(x: Stored) -> Tensor:
        value, scale = centred(x), x.q.scale
        above, below = (
            requantize(value, Multiplier.of(slope / out.scale), UNCLAMPED, bound=extent(x))
            for slope in (scale, scale * abs(alpha))
        )
        return by_sign(value, above, onnx("Neg", below) if alpha < 0 else below, out)

    return (
        _tabulated(in_integers, x, out) if x.q.is_quantized else onnx("LeakyRelu", x, alpha=alpha)
    )


@builtin("ABS")
def absolute(x: Stored, *, out: TensorSpec) -> Tensor:
    if not x.q.is_quantized:
        return onnx("Abs", x)
    by = Multiplier.of(x.q.scale / out.scale)
    return requantize(onnx("Abs", centred(x)), by, out, bound=extent(x))


@builtin("ELU")
def elu(x: Stored, *, out: TensorSpec) -> Tensor:
    if not (x.q.is_quantized and x.dtype is INT8):
        return _real_function(functools.partial(onnx, "Elu"), x, out)
    real = np.float32(x.q.scale) * (all_codes(x.dtype).astype(np.float32) - x.q.zero)
    curve = np.where(real < 0, np.exp(real, dtype=np.float64).astype(np.float32) - 1, real)
    steps = np.nan_to_num(curve * (1 / np.float32(out.scale)))
    return _looked_up(x, round_half_away(steps) + out.zero, out)


@builtin("HARD_SWISH")
def hard_swish(x: Stored, *, out: TensorSpec) -> Tensor:
    if not (x.q.is_quantized and x.dtype.bits == 8):
        return _real_function(functools.partial(onnx, "HardSwish"), x, out)

    def short(real: Any) -> tuple[int, int]:
        factor, exponent = Multiplier.of(real)
        return min((int(factor) + (1 << 15)) >> 16, 0x7FFF), int(exponent)

    def times(values: Array, factor: int) -> Array:
        return np.asarray((values * factor + (1 << 14)) >> 15)

    def shifted(values: Array, left: int) -> Array:
        return np.asarray(np.clip(round_half_away(values * 2.0**left), -32768, 32767), np.int64)

    # All in int16, with the input in units of 1/128 of its scale.
    fine, scale = (all_codes(x.dtype).astype(np.int64) - x.q.zero) << 7, x.q.scale / 128
    factor, exponent = short(scale / (3 / 32768))
    ramp = shifted(times(shifted(fine, max(exponent - 1, 0)), factor), min(exponent, 1))
    factor, exponent = short(scale / out.scale)
    product = np.trunc(((ramp + 32768) >> 1) * times(fine, factor) / 32768)
    return _looked_up(x, shifted(product, exponent) + out.zero, out)


@builtin("RSQRT")
def rsqrt(x: Stored, *, out: TensorSpec) -> Tensor:
    if not x.q.is_quantized:
        return elementwise(lambda v: 1 / maths.sqrt(v), x, dtype=floating(x))
    factor, exponent = Multiplier.of(1 / (math.sqrt(x.q.scale) * out.scale))
    expect(exponent >= -11, "its output's scale is far too large for its input")

    def inverse_root(value: Value, factor: Value, exponent: Value) -> Value:
        root, shift = functions.inverse_root(value)
        precise = functions.multiply(value * 0 + 1, root, shift + 20)
        return where(value == 0, 1 << 20, functions.multiply(precise, factor, exponent - 20))

    def in_integers(x: Stored) -> Tensor:
        roots = elementwise(inverse_root, centred(x), numbers(factor), numbers(exponent))
        return saturated(roots, out, offset=out.zero)

    @SpanAware
    def checked(value: Value, zero: Value, span: Span) -> Value:
        require(~any_lane(span.mask & (value < zero)), "its input has a negative value")
        return value

    valid = elementwise(checked, x, known.constant(x.q.zero, x.dtype))
    return _tabulated(in_integers, stored(valid, x.q), out)


def _squashed_int8(x: Stored, function: Callable[[Value], Value], bits: int, zero: int) -> Tensor:
    """`function` goes from Q4.27 to Q0.31. Its result is rounded to `bits` fraction bits."""
    factor, exponent = Multiplier.of(min(x.q.scale, 4) * 2**27)
    radius = math.floor(15 * 2.0 ** min(27 - int(exponent), 20))

    def squash(value: Value, factor: Value, exponent: Value, radius: Value) -> Value:
        exact = function(functions.multiply(value, factor, exponent))
        steps = clamp(rounding_shift(exact, 31 - bits) + zero, -128, 127)
        return where(value <= -radius, -128, where(value >= radius, 127, steps))

    return elementwise(squash, centred(x), *map(numbers, (factor, exponent, radius)), dtype=INT8)


def _squashed_int16(
    x: Stored, function: Callable[[Value], Value], powers: tuple[int, ...]
) -> Tensor:
    """`function` takes units of 1 / 12288. Scales near 2^`powers` count as exactly that."""
    power, factor, shift = math.log2(x.q.scale), x.q.scale * 12288, 0
    if round(power) in powers and abs(power - round(power)) < 1e-3:
        factor = 3 << (12 + round(power))
    else:
        while factor <= 32767 / 2 and shift <= 30:
            factor, shift = factor * 2, shift + 1

    def squash(value: Value, factor: Value, shift: Value) -> Value:
        return function((value.astype(INT32) * factor + (1 << shift >> 1)) >> shift)

    # A larger factor could overflow, and saturates at the second step from zero anyway.
    return elementwise(squash, x, numbers(min(int(factor), 65535)), numbers(shift), dtype=INT16)


@builtin("LOGISTIC")
def logistic(x: Stored, *, out: TensorSpec) -> Tensor:
    if x.q.is_quantized and x.dtype is INT8 and out.zero == -128:
        return _tabulated(lambda x: _squashed_int8(x, functions.sigmoid_q4, 8, -128), x, out)
    if x.q.is_quantized and x.dtype is INT16:
        return _squashed_int16(x, functions.sigmoid_q15, (-12,))
    return _real_function(functools.partial(onnx, "Sigmoid"), x, out)


@builtin("TANH")
def tanh(x: Stored, *, out: TensorSpec) -> Tensor:
    if x.q.is_quantized and x.dtype is INT8:
        return _tabulated(lambda x: _squashed_int8(x, functions.tanh_q4, 7, 0), x, out)
    if x.q.is_quantized and x.dtype is INT16:
        return _squashed_int16(x, functions.tanh_q15, (-12, -11))
    return _real_function(functools.partial(onnx, "Tanh"), x, out)
