"""Tables of 256 four-byte entries. Where registers can hold one, choosing beats a gather."""

from typing import Any, NamedTuple

from lanewise.dtypes import INT32, UINT8, UINT16
from lanewise.jit import Pointer, Span, Value, call, concat, shuffle, split, target, where

ENTRIES = 256


class Table(NamedTuple):
    entries: Any  # a tensor while planning, and a `View` in the kernel
    planes: Any  # if not None, uint8[4, ENTRIES]: each byte of the entries apart


def choose(table: Pointer, index: Value, start: int = 0, size: int = ENTRIES) -> Value:
    """For one register of indices, which are as wide as the table's elements."""
    lanes = index.lanes
    if size == 2 * lanes:
        low, high = table[Span(start, lanes)], table[Span(start + lanes, lanes)]
        name = f"llvm.x86.avx512.vpermi2var.{'qi' if table.dtype is UINT8 else 'd'}.512"
        return call(name, table.dtype, lanes, low, index, high)
    half = size // 2
    low, high = choose(table, index, start, half), choose(table, index, start + half, half)
    return where((index & half) != 0, high, low)


def _interleaved(a: Value, b: Value) -> list[Value]:
    """The low and the high halves of each 16 bytes, as x86 interleaves them in one instruction."""
    run = 16 // a.dtype.itemsize
    halves = ([n for n in range(a.lanes) if n % run // (run // 2) == half] for half in (0, 1))
    return [shuffle(a, b, [n + side for n in half for side in (0, a.lanes)]) for half in halves]


def _by_planes(planes: Pointer, index: Value) -> Value:
    # This order undoes the one that interleaving leaves.
    index = shuffle(index, index, [n & 3 | (n >> 2 & 12) | (n << 2 & 48) for n in range(64)])
    parts = [choose(planes + plane * ENTRIES, index) for plane in range(4)]
    halves = zip(_interleaved(*parts[:2]), _interleaved(*parts[2:]), strict=True)
    return concat([x for a, b in halves for x in _interleaved(a.view(UINT16), b.view(UINT16))])


def look_up(table: Table, index: Value) -> Value:
    """The entries at uint8 indices."""
    entries: Pointer = table.entries.pointer
    if table.planes is not None and index.lanes % 64 == 0:
        found = [_by_planes(table.planes.pointer, part) for part in split(index, 64)]
    elif target().has("avx512f") and index.lanes % 16 == 0:
        found = [choose(entries.view(INT32), part.astype(INT32)) for part in split(index, 16)]
    else:
        return entries.gather(index.astype(INT32))
    return concat(found).view(entries.dtype)
