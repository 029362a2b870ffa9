"""Multiplication of integers by a real number, as TFLite Micro rounds it.

It rounds twice: the product with a 31-bit factor half up, and then the shift half away from zero.
Both roundings are additions before one shift, so they merge with the bias and the zero point into
one `addend`. What is left of the second is to lower negative values by one before the shift.
"""

from lanewise.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32
from lanewise.jit import Number, Value, any_lane, as_value, call, clamp, shuffle, target, where
from lanewise.jit.memory import opaque


def _high_word(x: Value, factor: Value, addend: Value) -> Value:
    """Bits 32 to 63 of x * factor + addend."""
    lanes = x.lanes
    if lanes == 4 and target().has("mve"):  # Helium has each word of a product, but no int64 sum
        factor, words = factor.broadcast(lanes), addend.broadcast(lanes).view(UINT32)
        high = call("llvm.arm.mve.vmulh", INT32, lanes, x, factor, as_value(0, INT32))
        high = high + words[1::2].view(INT32)
        return where((x * factor).view(UINT32) > ~words[0::2], high + 1, high)
    if lanes > 1 and target().is_webassembly:
        # If LLVM can widen the factor ahead of the loop, it no longer sees a widening product.
        factor = factor | (x & opaque(0, INT32, lanes))
    if lanes < 4 or not target().has("sse4.1"):
        return ((x.astype(INT64) * factor.astype(INT64) + addend) >> 32).astype(INT32)
    # x86 multiplies the even lanes where they stand, which is cheaper than widening them.
    pairs, factors = x.view(INT64), factor.broadcast(lanes).view(INT64)
    addend = addend.broadcast(lanes)
    even = (pairs << 32 >> 32) * (factors << 32 >> 32) + addend[0::2]
    odd = _odd_lanes(x) * _odd_lanes(factor.broadcast(lanes)) + addend[1::2]
    order = [lanes + lane if lane & 1 else lane + 1 for lane in range(lanes)]
    return shuffle(even.view(INT32), odd.view(INT32), order)


def _odd_lanes(x: Value) -> Value:
    return shuffle(x, x, [lane | 1 for lane in range(x.lanes)]).view(INT64) << 32 >> 32


def _shifted(x: Value, shift: Value) -> Value:
    """x >> shift. WebAssembly shifts all lanes alike, so each half of a word is multiplied."""
    if shift.lanes == 1 or not target().is_webassembly:
        return x >> shift
    near, rest = where(shift >= 16, x >> 16, x), 16 - (shift & 15)
    real = ((rest + FLOAT32.exponent_bias) << FLOAT32.mantissa_bits).view(FLOAT32)
    power = (real + 2.0**FLOAT32.mantissa_bits).view(INT32) & 0x1FFFF  # 2^rest
    low = ((near & 0xFFFF) * power).view(UINT32) >> 16
    differ = any_lane(shift != shift[0])  # a constant if LLVM can see that they are one number
    are_alike = call("llvm.is.constant", BOOL, 1, differ) & ~differ
    return where(are_alike, x >> shift, (near >> 16) * power + low.view(INT32))


def rescale_positive(x: Value, factor: Value, addend: Value, shift: Value) -> Value:
    """For int32. A negative result may be one too high, which a ReLU hides."""
    return _shifted(_high_word(x, factor, addend), shift)


def rescale(
    x: Value, left: Number, factor: Value, addend: Value, negative_below: Number, shift: Value
) -> Value:
    """For int32 that has room to be shifted left."""
    high = _high_word(x << left, factor, addend)
    return _shifted(high - (x < negative_below).astype(INT32), shift)


def rescale_wide(
    x: Value, factor: Value, addend: Value, negative_below: Number, shift: Value
) -> Value:
    """In int64, where nothing overflows."""
    x = x.astype(INT64)
    lowered = (x < negative_below).astype(INT64) << 31
    return (x * factor.astype(INT64) + addend - lowered) >> shift.astype(INT64)


def offset_and_clamp(x: Value, offset: Number, low: Number, high: Number) -> Value:
    offset, low, high = (as_value(n, x.dtype).astype(x.dtype) for n in (offset, low, high))
    return clamp(x + offset, low, high)
