"""Reads positions that lie close together by loading them all and permuting, not by a gather."""

from lanewise.dtypes import INT32, DType
from lanewise.jit import Int, Pointer, Span, Value, call, minimum, split, target, where


def can_pick(dtype: DType, lanes: int) -> bool:
    is_register = target().has("avx2") and lanes == target().lanes(INT32)
    return is_register and 8 <= dtype.bits <= 32 and target().masks(dtype)


def _chosen(parts: list[Value], order: Value) -> Value:
    if len(parts) == 1:
        return call("llvm.x86.avx2.permd", INT32, order.lanes, parts[0], order)
    if len(parts) == 2 and order.lanes == 16:
        return call("llvm.x86.avx512.vpermi2var.d.512", INT32, 16, parts[0], order, parts[1])
    half = len(parts) // 2
    is_upper = (order & (half * order.lanes)) != 0
    return where(is_upper, _chosen(parts[half:], order), _chosen(parts[:half], order))


def pick(start: Pointer, length: Int, vectors: int, positions: Value) -> Value:
    """The int32 `positions` lie within two or four `vectors`. `length` elements may be read."""
    size = vectors * positions.lanes
    is_whole = isinstance(length, int) and length >= size
    loaded = start[Span(0, size, None if is_whole else minimum(length, size))]
    dtype = loaded.dtype
    words = loaded.view(INT32) if dtype.bits == 32 else loaded.astype(INT32)
    words = _chosen(split(words, positions.lanes), positions)
    return words.view(dtype) if dtype.bits == 32 else words.astype(dtype)
