"""Converts between a dtype's bits in memory and its values in registers.

Narrow floats are coded in integer arithmetic unless the processor has an instruction for it:
there is no compiler runtime to call.
"""

import math

from lanewise.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8_E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    STRING,
    UINT32,
    DType,
    integer,
)
from lanewise.errors import InvalidInputError
from lanewise.jit.lanes import is_nan, minimum
from lanewise.jit.module import target
from lanewise.jit.values import Value, where

_MANTISSA, _BIAS = FLOAT32.mantissa_bits, FLOAT32.exponent_bias


def stored_as(dtype: DType) -> DType:
    """The type that loads and stores of `dtype` move."""
    if dtype is BOOL or (dtype.is_float and dtype.bits < 32):
        return integer(8 * dtype.itemsize, signed=False)
    return dtype.compute


def decode(bits: Value, dtype: DType) -> Value:
    if dtype is BOOL:
        return bits != 0
    if dtype.compute is dtype:
        return bits
    if dtype.is_integer:
        return (bits << (8 - dtype.bits)) >> (8 - dtype.bits)
    if dtype is FLOAT16 and target().converts_float16:
        return bits.view(FLOAT16).converted("fpext", FLOAT32)
    code = bits.astype(UINT32)
    if dtype is BFLOAT16:
        return (code << 16).view(FLOAT32)
    if dtype is FLOAT8_E8M0:
        power = where(code == 0, 2.0**-_BIAS, (code << _MANTISSA).view(FLOAT32))
        return where(code == 255, math.nan, power)
    return _decode_float(code, dtype)


def _decode_float(code: Value, dtype: DType) -> Value:
    sign_bit, mantissa, bias = 1 << (dtype.bits - 1), dtype.mantissa_bits, dtype.exponent_bias
    size = code & (sign_bit - 1)
    normal = ((size << (_MANTISSA - mantissa)) + ((_BIAS - bias) << _MANTISSA)).view(FLOAT32)
    subnormal = size.view(INT32).astype(FLOAT32) * 2.0 ** (1 - bias - mantissa)
    value = where(size < (1 << mantissa), subnormal, normal)
    if dtype.specials == "ieee":
        infinity = sign_bit - (1 << mantissa)
        value = where(size > infinity, math.nan, where(size == infinity, math.inf, value))
    elif dtype.specials == "ones":
        value = where(size == sign_bit - 1, math.nan, value)
    elif dtype.specials == "zero":
        value = where(code == sign_bit, math.nan, value)
    return where((code & sign_bit) != 0, -value, value)


def encode(value: Value, dtype: DType) -> Value:
    """The bits of `value` as `dtype`: floats round to nearest even, integers wrap."""
    stored = stored_as(dtype)
    if (dtype is STRING) != (value.dtype is STRING):
        raise InvalidInputError(f"an operator cannot make {dtype} of {value.dtype} values")
    if dtype is BOOL or dtype.compute is dtype:
        return value.astype(dtype).astype(stored)
    if dtype.is_integer:
        return value.astype(stored) & ((1 << dtype.bits) - 1)
    value = _round_to_odd(value) if value.dtype is FLOAT64 else value.astype(FLOAT32)
    if dtype is FLOAT16 and target().converts_float16:
        return value.converted("fptrunc", FLOAT16).view(stored)
    bits = value.view(UINT32)
    if dtype is BFLOAT16:
        return where(is_nan(value), 0x7FC0, _shift_to_even(bits, 16)).astype(stored)
    if dtype is FLOAT8_E8M0:
        return (bits >> _MANTISSA).astype(stored)  # Cast has picked the power of two
    return _encode_float(value, dtype).astype(stored)


def _shift_to_even(bits: Value, dropped: int) -> Value:
    return (bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) >> dropped


def _round_to_odd(value: Value) -> Value:
    """float64 to float32 such that a second, coarser rounding gives what a single one would."""
    sticky = (1 << (FLOAT64.mantissa_bits - _MANTISSA)) - 1
    bits = value.view(integer(64))
    return ((bits | ((bits & sticky) + sticky)) & ~sticky).view(FLOAT64).astype(FLOAT32)


def _encode_float(value: Value, dtype: DType) -> Value:
    sign_bit, mantissa, bias = 1 << (dtype.bits - 1), dtype.mantissa_bits, dtype.exponent_bias
    size = abs(value)
    rebased = size.view(UINT32) - ((_BIAS - bias) << _MANTISSA)
    # Adding this power of two leaves a subnormal's code in the low bits, already rounded.
    aligner = 2.0 ** (1 - bias - mantissa + _MANTISSA)
    subnormal = (size + aligner).view(UINT32) & ((1 << _MANTISSA) - 1)
    code = where(size < 2.0 ** (1 - bias), subnormal, _shift_to_even(rebased, _MANTISSA - mantissa))
    overflow, nan = {
        "ieee": (sign_bit - (1 << mantissa), sign_bit - (1 << mantissa) // 2),
        "ones": (sign_bit - 1, sign_bit - 1),
        "zero": (sign_bit, sign_bit),
        "none": (sign_bit - 1, sign_bit),
    }[dtype.specials]
    code = where(is_nan(value), nan, minimum(code, overflow))
    negative = value.view(INT32) < 0
    if dtype.specials == "zero":
        negative &= code != 0
    return where(negative, code | sign_bit, code)


def rounded(value: Value, dtype: DType) -> Value:
    """`value` as it would be after a trip through memory as `dtype`."""
    if dtype.compute is dtype:
        return value.astype(dtype)
    return decode(encode(value, dtype), dtype)
