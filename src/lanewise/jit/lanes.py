"""Operations on and across the lanes of vectors."""

from collections.abc import Callable, Sequence
from typing import overload

from lanewise.dtypes import INT32, UINT64, DType
from lanewise.jit.module import target
from lanewise.jit.values import (
    Int,
    Number,
    Value,
    call,
    constant,
    emit,
    intrinsic,
    shuffle,
    unify,
    where,
)

_ZIPPED_BITS = 128  # within so many, every processor interleaves two vectors in one instruction


@overload
def maximum(a: Value, b: Number) -> Value: ...
@overload
def maximum(a: Int, b: Int) -> Int: ...
def maximum(a: Number, b: Number) -> Number:
    """The larger; `a` if either is NaN. One instruction, unlike `nan_maximum`."""
    return where(b > a, b, a) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)


@overload
def minimum(a: Value, b: Number) -> Value: ...
@overload
def minimum(a: Int, b: Int) -> Int: ...
def minimum(a: Number, b: Number) -> Number:
    """The smaller; `a` if either is NaN."""
    return where(b < a, b, a) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)


def is_nan(x: Value) -> Value:
    return x != x


def nan_maximum(a: Value, b: Value) -> Value:
    """The larger; NaN if either is."""
    return where(is_nan(b), b, maximum(a, b))


def nan_minimum(a: Value, b: Value) -> Value:
    """The smaller; NaN if either is."""
    return where(is_nan(b), b, minimum(a, b))


def clamp(x: Value, low: Number, high: Number) -> Value:
    """`x` limited to [low, high]; NaN stays NaN."""
    return minimum(maximum(x, low), high)


def ceil_div(a: Int, b: Int) -> Int:
    return (a + (b - 1)) // b


def fma(a: Number, b: Number, c: Number) -> Value:
    """a * b + c, rounded once where the processor can."""
    x, y, z = unify(a, b, c)
    return intrinsic("fmuladd", x, y, z) if x.dtype.is_float else x * y + z


def iota(lanes: int, dtype: DType = INT32) -> Value:
    """0, 1, 2, ... across the lanes."""
    return constant(range(lanes), dtype)


def concat(parts: Sequence[Value]) -> Value:
    """Join a power-of-two number of equally wide vectors."""
    if len(parts) == 1:
        return parts[0]
    low, high = concat(parts[: len(parts) // 2]), concat(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.lanes))


def from_lanes(scalars: Sequence[Value]) -> Value:
    vector = constant(0, scalars[0].dtype, len(scalars))
    for lane, x in enumerate(scalars):
        vector = emit(x.dtype, len(scalars), f"insertelement {vector.typed}, {x.typed}, i32 {lane}")
    return vector


def split(x: Value, lanes: int) -> list[Value]:
    return [x[start : start + lanes] for start in range(0, x.lanes, lanes)]


def fold_lanes(x: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Combine the two halves of `x` until `lanes` are left."""
    while x.lanes > lanes:
        x = combine(*split(x, x.lanes // 2))
    return x


def fold_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """A power-of-two number of vectors, each folded into one lane."""
    x = concat(vectors)
    while x.lanes > len(vectors):
        x = combine(x[::2], x[1::2])
    return x


def any_lane(mask: Value) -> Value:
    return mask if mask.lanes == 1 else call("llvm.vector.reduce.or", mask.dtype, 1, mask)


def mask_bits(mask: Value) -> Value:
    """Up to 64 lanes of bools as the low bits of a uint64."""
    bits = emit(UINT64, 1, f"bitcast {mask.typed} to i{mask.lanes}")
    return bits if mask.lanes == 64 else emit(UINT64, 1, f"zext i{mask.lanes} {bits.name} to i64")


def per_register(instruction: Callable[..., Value], *operands: Value) -> Value:
    """Apply an instruction that takes whole registers to vectors of one register or more."""
    pieces = [split(x, target().lanes(x.dtype)) for x in operands]
    return concat([instruction(*piece) for piece in zip(*pieces, strict=True)])


def transpose(rows: Sequence[Value]) -> list[Value]:
    """A vector for each lane of the `rows`. Both counts are powers of two."""
    side, lanes = min(len(rows), rows[0].lanes), max(len(rows), rows[0].lanes)
    # Squares lie side by side in the vectors, and are all transposed at once.
    vectors = [concat(rows[first::side]) for first in range(side)]
    unit = min(side, _ZIPPED_BITS // max(rows[0].dtype.bits, 8))
    low = [lane - lane % unit + lane % unit // 2 + lane % 2 * lanes for lane in range(lanes)]
    zips = low, [lane + unit // 2 for lane in low]
    for _ in range(unit.bit_length() - 1):
        fronts = (row for row in range(side) if row % unit < unit // 2)
        vectors = [shuffle(vectors[n], vectors[n + unit // 2], z) for n in fronts for z in zips]
    for block in (1 << level for level in range(unit.bit_length() - 1, side.bit_length() - 1)):
        low = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
        high = [lane + block for lane in low]
        for upper in (row for row in range(side) if not row & block):
            a, b = vectors[upper], vectors[upper + block]
            vectors[upper], vectors[upper + block] = shuffle(a, b, low), shuffle(a, b, high)
    if lanes == len(rows):
        return vectors
    return [vector[start : start + side] for start in range(0, lanes, side) for vector in vectors]
