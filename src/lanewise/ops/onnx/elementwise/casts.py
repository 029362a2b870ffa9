"""Changes of dtype."""

import math

from lanewise.dtypes import FLOAT8_E8M0, FLOAT32, INT32, INT64, STRING, DType, from_onnx
from lanewise.errors import quote
from lanewise.graph import compute
from lanewise.graph.known import with_sizes
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, clamp, is_nan, minimum, where
from lanewise.ops.checks import expect
from lanewise.ops.onnx.text import strings as text
from lanewise.ops.registry import operator

# What each rounding mode adds to a float32's bits before its mantissa is dropped.
_CARRY = {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}
# The least bits that each rounds to 2^-126; the power below that is a subnormal float32.
_LEAST_NORMAL = {"up": (1 << 22) + 1, "nearest": 3 << 21, "down": 1 << 23}


def _power_of_two(x: Value, round_mode: str, saturate: bool) -> Value:
    """A float32 whose exponent bits are the float8_e8m0 code for `x`."""
    size = abs(x.astype(FLOAT32))
    bits = minimum(size, math.inf).view(INT32)
    code = where(bits < _LEAST_NORMAL[round_mode], 0, (bits + _CARRY[round_mode]) >> 23)
    code = minimum(code, 254) if saturate else where(size < 2.0**-127, 255, code)
    return (where(is_nan(size), 255, code) << 23).view(FLOAT32)


def convert(x: Tensor, dtype: DType, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """ONNX's Cast. `saturate` is for the 8-bit floats, and `round_mode` for float8_e8m0."""
    if x.dtype is dtype:
        return x
    if dtype is STRING:
        return text.formatted(x)
    if x.dtype is STRING:
        return convert(text.parsed(x, dtype), dtype, saturate=saturate, round_mode=round_mode)
    if dtype is FLOAT8_E8M0:
        expect(round_mode in _CARRY, f"round_mode cannot be {quote(round_mode)}")
        return compute.elementwise(lambda v: _power_of_two(v, round_mode, saturate), x, dtype=dtype)
    if dtype.is_float and dtype.bits == 8 and saturate:

        def saturated(v: Value) -> Value:
            return clamp(v if v.dtype.is_float else v.astype(FLOAT32), dtype.lowest, dtype.largest)

        return compute.elementwise(saturated, x, dtype=dtype)
    if x.dtype.is_float and dtype.is_integer and dtype.bits < 8:
        # The standard leaves values out of range open; its own tests, by ml_dtypes, give 0.
        low, high = dtype.lowest - 1, dtype.largest + 1
        return compute.elementwise(lambda v: where((v > low) & (v < high), v, 0), x, dtype=dtype)
    if x.dtype.is_float and dtype.is_integer and dtype.lowest > INT32.lowest and dtype.bits < 64:
        x = compute.cast(x, INT32 if dtype.bits < 32 else INT64)  # to wrap as other runtimes do
    return with_sizes(compute.cast(x, dtype), lambda sizes: sizes, x)


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, from_onnx(to), saturate=bool(saturate), round_mode=round_mode)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, saturate=bool(saturate), round_mode=round_mode)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = from_onnx(to)
    widths = {8 if kind.bits == 1 else kind.bits for kind in (x.dtype, dtype)}
    expect(len(widths) == 1, f"{x.dtype} and {dtype} differ in width")
    expect(STRING not in (x.dtype, dtype), "strings have no bits to cast")
    return compute.copy(x.view(dtype))
