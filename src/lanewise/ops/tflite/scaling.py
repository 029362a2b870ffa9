"""Moves integers between scales, and applies the activations that are fused into builtins."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lanewise.dtypes import FLOAT32, INT32, INT64, DType
from lanewise.errors import UnsupportedError
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise, identity, reshape
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, clamp, maths, where
from lanewise.kernels.fixed_point import requantize as kernels
from lanewise.kernels.fixed_point.multiplier import Multiplier, round_half_away
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops.checks import expect
from lanewise.ops.tflite.builtin import Stored

_RANGES = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_0_TO_1": (0.0, 1.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}
UNBOUNDED = 1 << 31


def _filled_in(
    function: Callable[..., Value], fixed: tuple[int | None, ...], *values: Value
) -> Value:
    rest = iter(values)
    return function(*(next(rest) if number is None else number for number in fixed))


def apply(function: Callable[..., Value], *arguments: Tensor | int, dtype: DType) -> Tensor:
    """`elementwise`, where Python integers are compiled into the kernel."""
    fixed = tuple(None if isinstance(a, Tensor) else a for a in arguments)
    tensors = (a for a in arguments if isinstance(a, Tensor))
    return elementwise(functools.partial(_filled_in, function, fixed), *tensors, dtype=dtype)


def numbers(values: Any, dtype: DType = INT32) -> Tensor:
    """A layer's own numbers, kept out of its kernel so that similar layers share one."""
    return known.constant(np.asarray(values).astype(dtype.numpy), dtype)


def _unless_usual(values: Any, usual: int, dtype: DType = INT32) -> Tensor | int:
    return usual if np.all(values == usual) else numbers(values, dtype)


def _range(activation: str) -> tuple[float, float]:
    if activation not in _RANGES:
        raise UnsupportedError(f"the fused activation {activation} is not supported")
    return _RANGES[activation]


def activation_function(activation: str, dtype: DType = FLOAT32) -> Callable[[Value], Value]:
    """For values that are not quantized."""
    if activation == "TANH" and dtype.is_float:
        return maths.tanh
    low, high = _range(activation)
    if not dtype.is_float:
        low, high = int(max(low, dtype.lowest)), int(min(high, dtype.largest))
    return identity if activation == "NONE" else lambda v: clamp(v, low, high)


def activated(x: Tensor, activation: str) -> Tensor:
    return x if activation == "NONE" else elementwise(activation_function(activation, x.dtype), x)


def limits(out: TensorSpec, activation: str) -> tuple[int, int]:
    """The lowest and highest stored value that the activation lets through."""
    expect(out.type.is_integer and out.type.bits <= 32, f"its output cannot be {out.dtype}")
    ends = np.array(_range(activation), np.float32) / (1 if activation == "NONE" else out.scale)
    steps = round_half_away(np.clip(ends, -(2.0**33), 2.0**33)).astype(np.int64) + out.zero
    low, high = np.clip(steps, out.type.lowest, out.type.largest).tolist()
    return low, high


def saturated(x: Tensor, out: TensorSpec, activation: str = "NONE", offset: int = 0) -> Tensor:
    """x + offset, clamped into the output's type. Its whole range often takes no instruction."""
    (low, high), dtype = limits(out, activation), out.type
    ends = _unless_usual(low, int(dtype.lowest)), _unless_usual(high, int(dtype.largest))
    return apply(kernels.offset_and_clamp, x, _unless_usual(offset, 0), *ends, dtype=dtype)


def requantize(
    x: Tensor,
    by: Multiplier,
    out: TensorSpec,
    activation: str = "NONE",
    *,
    bias: Any = 0,
    bound: int = UNBOUNDED,
) -> Tensor:
    """(x + bias) * by + the zero point, clamped. `x` is int32, and no larger than `bound`.

    The multiplier and the bias may have a value for each position along the last axis.
    """
    (factor, exponent), left, right = by, by.left, by.right
    bias, bound = np.asarray(bias, np.int64), min(bound, UNBOUNDED)
    addend, factors = bias * factor + by.rounding, numbers(factor)
    negative_below = np.where(right > 0, np.minimum(-bias, UNBOUNDED - 1), -UNBOUNDED)
    # How large the high word can get, before the zero point.
    reach = (np.abs(bias) + float(bound)) * factor * 2.0 ** (left - 31) + 2.0 ** (right - 1) + 2
    rectified = limits(out, activation)[0] >= out.zero and np.all(right > 0)
    for folded in (out.zero, 0):
        top, total = reach + abs(folded) * 2.0**right, addend + (folded << (31 - exponent))
        if rectified and np.all(top < 2**32):
            constants = factors, numbers(total, INT64), numbers(right - 1)
            y = apply(kernels.rescale_positive, x, *constants, dtype=INT32)
        elif np.all(top < 2**31) and np.all(bound << left < 2**30):
            y = apply(
                kernels.rescale,
                *(x, _unless_usual(left + 1, 1), factors, numbers(total << (left + 1), INT64)),
                *(_unless_usual(negative_below, 0), numbers(right)),
                dtype=INT32,
            )
        else:
            continue
        return saturated(y, out, activation, out.zero - folded)
    wide = factors, numbers(addend, INT64), numbers(negative_below, INT64), numbers(31 - exponent)
    return saturated(apply(kernels.rescale_wide, x, *wide, dtype=INT64), out, activation, out.zero)


def requantize_sums(
    x: Tensor,
    by: Multiplier,
    out: TensorSpec,
    activation: str = "NONE",
    *,
    bias: Tensor | None = None,
    bound: int = UNBOUNDED,
) -> Tensor:
    """The same for sums of products. Those in int64 are rounded once, with a 15-bit factor."""
    if bias is not None and (x.dtype is INT64 or not known.is_constant(bias)):
        x, bias, bound = elementwise(lambda s, b: s + b.astype(s.dtype), x, bias), None, UNBOUNDED
    if x.dtype is INT32:
        offsets = 0 if bias is None else known.array(bias)
        return requantize(x, by, out, activation, bias=offsets, bound=min(bound, UNBOUNDED))
    expect(np.all(by.exponent < 15), "its output's scale is far too small for its inputs")
    factor, shift = np.minimum((by.factor + (1 << 15)) >> 16, 0x7FFF), 15 - by.exponent
    constants = numbers(factor), numbers(1 << (shift - 1), INT64), -(1 << 63), numbers(shift)
    y = apply(kernels.rescale_wide, x, *constants, dtype=INT64)
    return saturated(y, out, activation, out.zero)


def centred(x: Stored) -> Tensor:
    """x minus its zero point, as int32."""
    return apply(lambda v, zero: v.astype(INT32) - zero, x, _unless_usual(x.q.zero, 0), dtype=INT32)


def extent(x: Stored) -> int:
    """The largest size of an element of `centred(x)`."""
    expect(x.dtype.is_integer and x.dtype.bits <= 32, f"its input {x} cannot be quantized")
    return int(max(x.q.zeros.max() - x.dtype.lowest, x.dtype.largest - x.q.zeros.min()))


def rescaled(x: Stored, real: Any, out: TensorSpec, activation: str = "NONE") -> Tensor:
    by, bound = Multiplier.of(real), int(x.dtype.largest) + 1
    return requantize(cast(x, INT32), by, out, activation, bias=-x.q.zero, bound=bound)


def _real(value: Value, zero: Value, scale: Value) -> Value:
    exact = FLOAT32 if value.dtype.is_float else INT32
    return (value.astype(exact) - zero.astype(exact)).astype(FLOAT32) * scale.astype(FLOAT32)


def scale_grids(x: Stored) -> tuple[Tensor, Tensor]:
    """Zero points and scales, with the rank of `x` and an element for each channel or block."""
    q, shape = x.q, [1] * x.rank
    expect(x.dtype.is_integer or x.dtype.is_float, f"{x} cannot be quantized")
    if q.blocks:
        expect(x.shape == q.shape, f"{x} is declared with the shape {list(q.shape)}")
        shape = [length // size for length, size in zip(q.shape, q.blocks.shape, strict=True)]
        zeros = known.from_constant(q.blocks.zero_points) if q.blocks.zero_points else numbers(0)
        zeros = reshape(zeros, shape if q.blocks.zero_points else [1] * x.rank)
        return zeros, reshape(known.from_constant(q.blocks.scales), shape)
    if len(q.scales) > 1:
        shape[x.axis(q.axis)] = len(q.scales)
    scales = q.channel_scales(int(x.shape[q.axis]) if len(q.scales) > 1 else 1).reshape(shape)
    return numbers(q.zeros.reshape(shape if q.zeros.ndim else [1] * x.rank)), numbers(
        scales, FLOAT32
    )


def by_blocks(x: Tensor, zeros: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """Real values, from grids that broadcast to the blocks of `x`."""
    shape = x.shape
    for axis, size in reversed(list(enumerate(block))):
        if size > 1:
            x = x.split_axis(axis, (shape[axis] // size, size))
            zeros, scales = zeros.unsqueeze(axis + 1), scales.unsqueeze(axis + 1)
    return reshape(elementwise(_real, x, zeros, scales, dtype=FLOAT32), shape)


def dequantize(x: Stored) -> Tensor:
    """Real values, from any type, and from one scale or one for each channel or block."""
    if x.dtype.is_float and not (x.q.scales and x.dtype.bits == 8):
        return cast(x, FLOAT32)
    return by_blocks(x, *scale_grids(x), x.q.blocks.shape if x.q.blocks else ())


def quantize(x: Tensor, out: TensorSpec) -> Tensor:
    """Halves round away from zero. NaN gives the zero point."""

    def steps(value: Value, scale: Value) -> Value:
        exact = clamp(where(value == value, value / scale, 0), -(2.0**30), 2.0**30)
        whole = exact.astype(INT32)
        return whole + (2 * (exact - whole.astype(FLOAT32))).astype(INT32)

    whole = elementwise(steps, cast(x, FLOAT32), numbers(out.scale, FLOAT32), dtype=INT32)
    return saturated(whole, out, offset=out.zero)


def in_floats(function: Callable[..., Tensor], out: TensorSpec, *inputs: Stored) -> Tensor:
    """A float operator on any tensors: for the quantized forms that TFLite Micro lacks."""
    result = function(*(dequantize(x) if x.q.is_quantized else x for x in inputs))
    return quantize(result, out) if out.is_quantized and result.dtype.is_float else result
