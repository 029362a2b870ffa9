"""Lists the lanes of vectors that pass a test."""

from collections.abc import Iterator

import numpy as np

from lanewise.dtypes import INT32, INT64, UINT64
from lanewise.jit import (
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    call,
    constant,
    intrinsic,
    mask_bits,
    repeat,
    scratch,
    split,
    table,
    target,
)


def take_lowest_bit(bits: Variable) -> Value:
    """Clear the lowest one of a uint64 that has some, and give its position."""
    position = call("llvm.cttz", UINT64, 1, bits, as_value(True)).astype(target().index)
    bits.set(bits & (bits - 1))
    return position


def set_bits(bits: Value) -> Iterator[Value]:
    """A loop over the positions of the ones in a uint64, from the lowest."""
    left = Variable(bits)
    with repeat(lambda: left != 0):
        yield take_lowest_bit(left)


def can_compress() -> bool:
    return target().has("avx2")


def compressed(words: Value, passes: Value) -> tuple[Value, Value]:
    """A register of int64 with the lanes that pass at its front, and how many those are."""
    count = intrinsic("ctpop", bits := mask_bits(passes)).astype(target().index)
    if target().has("avx512f"):
        rest = constant(0, INT64, words.lanes)
        return call(
            "llvm.experimental.vector.compress", INT64, words.lanes, words, passes, rest
        ), count
    # For each mask, the halves of the words that pass, and then the others.
    orders = [sorted(range(8), key=lambda half: ~mask >> half // 2 & 1) for mask in range(16)]
    order = table(np.array(orders, np.int32))[Span(bits.astype(target().index) * 8, 8)]
    return call("llvm.x86.avx2.permd", INT32, 8, words.view(INT32), order).view(INT64), count


def append(listed: Pointer, count: Variable, words: Value, passes: Value) -> None:
    """Add int64 to a list of `count`. As many as there are lanes may be overwritten after it."""
    lanes = target().lanes(INT64)
    if words.lanes == 1:
        listed[count.get()] = words
        count += passes.astype(count.dtype)
    elif can_compress() and words.lanes >= lanes:
        for part, mask in zip(split(words, lanes), split(passes, lanes), strict=True):
            listed[Span(count.get(), lanes)], kept = compressed(part, mask)
            count += kept
    else:
        staged = scratch(INT64, words.lanes)
        staged[Span(0, words.lanes)] = words
        for lane in set_bits(mask_bits(passes)):
            listed[count.get()] = staged[lane]
            count += 1
