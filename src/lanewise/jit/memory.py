"""Pointers, the spans of lanes that are loaded through them, and variables."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from lanewise.dtypes import ADDRESS, BOOL, INT32, UINT8, Array, DType, from_numpy
from lanewise.jit import tails
from lanewise.jit.lanes import clamp, concat, from_lanes, iota, minimum
from lanewise.jit.module import current, target
from lanewise.jit.storage import decode, encode, stored_as
from lanewise.jit.values import (
    Int,
    Number,
    Value,
    as_value,
    call_text,
    constant,
    emit,
    shuffle,
    type_text,
    unify,
    where,
)

SMALL_STRIDE = 4  # up to this, shuffling whole vectors beats a gather


@dataclass(frozen=True, eq=False)
class Span:
    """`width` consecutive positions from `start`, of which only `count` exist in a tail."""

    start: Int
    width: int
    count: Int | None = None  # from 1 to `width`; None in a full span

    @property
    def mask(self) -> Value:
        """Which lanes exist."""
        if self.count is None:
            return constant(True, BOOL, self.width)
        return iota(self.width) < as_value(self.count).astype(INT32)

    def keep(self, value: Value, fill: Number) -> Value:
        """`value`, with `fill` in the lanes that do not exist."""
        return value if self.count is None else where(self.mask, value, fill)

    def existing_lanes(self) -> list[Int]:
        """The number of each lane, or of the last that exists."""
        last = (self.width if self.count is None else self.count) - 1
        return [0, *(minimum(lane, last) for lane in range(1, self.width))]

    def at(self, start: Int) -> Span:
        return Span(start, self.width, self.count)

    def positions(self, dtype: DType | None = None) -> Value:
        """Each lane's position, by default in the index type."""
        dtype = dtype or target().index
        return iota(self.width, dtype) + as_value(self.start).astype(dtype)


@dataclass(frozen=True, eq=False)
class Masked(Span):
    """With a mask that is made once. Unless it is a tail's, only a masked load can take it."""

    lanes: Value = None  # type: ignore[assignment]

    @classmethod
    def within(cls, start: Int, width: int, size: Int) -> Masked:
        """The lanes that lie from 0 up to `size`."""
        first = clamp(as_value(-start), 0, width).astype(INT32)
        stop = clamp(as_value(size) - start, 0, width).astype(INT32)
        return cls(start, width, size, (iota(width) >= first) & (iota(width) < stop))

    @property
    def mask(self) -> Value:
        return self.lanes


def is_static(number: Int | None, expected: int) -> bool:
    """Whether `number` is known while tracing, and is `expected`."""
    return isinstance(number, int) and number == expected


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of elements of `dtype`. Index it with a position or a `Span`.

    Loads give `dtype.compute`, with zeros past a tail. Stores convert to `dtype`.
    """

    address: Value
    dtype: DType
    constant: bool = False  # nothing writes there, so loads may leave loops

    def __add__(self, offset: Int) -> Pointer:
        if is_static(offset, 0):
            return self
        return Pointer(self._offset(as_value(offset)), self.dtype, self.constant)

    def _offset(self, offset: Value) -> Value:
        offset = offset.astype(target().index)
        element = type_text(self._stored)
        return emit(
            ADDRESS, offset.lanes, f"getelementptr {element}, {self.address.typed}, {offset.typed}"
        )

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.address, dtype, self.constant)

    def follow(self, position: Int, dtype: DType) -> Pointer:
        """The pointer that is stored at `position`."""
        return Pointer((self + position).view(ADDRESS)[0], dtype)

    def __getitem__(self, where: Int | Span) -> Value:
        span = where if isinstance(where, Span) else Span(where, 1)
        return (self + span.start).load(span)

    def __setitem__(self, where: Int | Span, value: Number) -> None:
        span = where if isinstance(where, Span) else Span(where, 1)
        (self + span.start).store(span, value)

    @cached_property
    def _stored(self) -> DType:
        return stored_as(self.dtype)

    @property
    def _align(self) -> str:
        size = target().pointer_bits // 8 if self.dtype is ADDRESS else self.dtype.itemsize
        return f"align {size}"

    def load(self, span: Span, stride: Int = 1) -> Value:
        """The lanes of `span`, from this address on and `stride` elements apart."""
        if span.width == 1 or is_static(stride, 1):
            return decode(self._load_bits(span), self.dtype)
        if is_static(stride, 0):
            return self[0].broadcast(span.width)
        if span.count is None and is_static(stride, -1):
            return self[Span(1 - span.width, span.width)][::-1]
        near = isinstance(stride, int) and 1 < stride <= min(SMALL_STRIDE, span.width)
        if near and isinstance(stride, int) and span.count is not None:
            covered = self[
                Span(0, span.width * (2 if stride == 2 else 4), (span.count - 1) * stride + 1)
            ]
            return covered[: span.width * stride : stride]
        if near and isinstance(stride, int) and span.count is None:
            # Whole vectors, the last of them moved back to end on the last lane.
            reach, width = (span.width - 1) * stride + 1, span.width
            starts = [
                min(n * width, reach - width) for n in range(SMALL_STRIDE if stride > 2 else 2)
            ]
            covered = concat([self[Span(start, width)] for start in starts])
            places = (divmod(lane * stride, width) for lane in range(width))
            order = [n * width + (n * width + i - starts[n]) for n, i in places]
            return shuffle(covered, covered, order)
        if not target().has("avx2"):  # LLVM would make a vector of addresses, and take it apart
            offsets = [lane * stride for lane in span.existing_lanes()]
            bits = from_lanes([self._read(offset, self._stored, 1) for offset in offsets])
            return span.keep(decode(bits, self.dtype), 0)
        lanes = iota(span.width, target().index)
        if span.count is not None:
            lanes = minimum(lanes, span.count - 1)
        return span.keep(self.gather(lanes * stride), 0)

    def _load_bits(self, span: Span) -> Value:
        stored, vector = self._stored, type_text(self._stored, span.width)
        if span.count is None or span.width == 1:
            return self._read(0, stored, span.width)
        if not target().masks(stored):
            return tails.load(self._read, stored, span.width, span.count)
        address = f"ptr {self._align} {self.address.name}"
        operands = f"{address}, {span.mask.typed}, {vector} zeroinitializer"
        return emit(stored, span.width, f"call {vector} @llvm.masked.load({operands})")

    def _read(self, position: Int, dtype: DType, lanes: int) -> Value:
        at, hint = (self + position).address.typed, ", !invariant.load !{}" * self.constant
        return emit(dtype, lanes, f"load {type_text(dtype, lanes)}, {at}, {self._align}{hint}")

    def _write(self, position: Int, bits: Value) -> None:
        current().emit(f"store {bits.typed}, {(self + position).address.typed}, {self._align}")

    def store(self, span: Span, value: Number, stride: Int = 1) -> None:
        value = as_value(value, self.dtype)
        if span.width > 1 and is_static(stride, 2) and target().has("avx512bw"):
            bits = encode(value, self.dtype).broadcast(span.width)
            doubled = [lane // 2 for lane in range(2 * span.width)]
            even = constant([True, False] * span.width, BOOL)
            self._store_masked(
                shuffle(bits, bits, doubled), shuffle(span.mask, span.mask, doubled) & even
            )
            return
        is_strided = span.width > 1 and not is_static(stride, 1)
        if is_strided and target().has("avx512f"):
            self.scatter(iota(span.width, target().index) * stride, value, span.mask)
            return
        bits = encode(value, self.dtype).broadcast(span.width)
        if is_strided:
            # Backwards, so that a tail's last place is left with its own lane.
            for lane, place in reversed([*enumerate(span.existing_lanes())]):
                self._write(place * stride, bits[lane])
        elif span.count is None or span.width == 1:
            self._write(0, bits)
        elif target().masks(self._stored):
            mask = span.mask
            if self._stored.bits < 32 and target().triple.startswith("x86"):
                # Given a mask that it can see has one lane, LLVM 22 stores a whole word.
                mask = opaque(range(span.width), INT32, span.width) < as_value(span.count).astype(
                    INT32
                )
            self._store_masked(bits, mask)
        else:
            tails.store(self._write, bits, span.count)

    def stream(self, bits: Value) -> None:
        """Store a vector that is aligned to its size, past the caches. See `finish_streams`."""
        size = bits.lanes * bits.dtype.itemsize
        hint = "!nontemporal !{i32 1}"
        current().emit(f"store {bits.typed}, {self.address.typed}, align {size}, {hint}")

    def _store_masked(self, bits: Value, mask: Value) -> None:
        operands = f"{bits.typed}, ptr {self._align} {self.address.name}, {mask.typed}"
        current().emit(f"call void @llvm.masked.store({operands})")

    def gather(self, offsets: Value) -> Value:
        """The element at each lane's offset. Every lane's offset must be valid."""
        if offsets.lanes == 1:
            return self[offsets]
        addresses, vector = self._offset(offsets), type_text(self._stored, offsets.lanes)
        everywhere = constant(True, BOOL, offsets.lanes)
        operands = f"{addresses.type} {self._align} {addresses.name}, {everywhere.typed}"
        gather = f"call {vector} @llvm.masked.gather({operands}, {vector} poison)"
        return decode(emit(self._stored, offsets.lanes, gather), self.dtype)

    def scatter(self, offsets: Value, value: Value, mask: Value) -> None:
        """Store the lanes of a vector in order, each at its offset, where `mask` holds."""
        addresses, bits = self._offset(offsets), encode(value, self.dtype).broadcast(offsets.lanes)
        operands = f"{bits.typed}, {addresses.type} {self._align} {addresses.name}, {mask.typed}"
        current().emit(f"call void @llvm.masked.scatter({operands})")

    def prefetch(self, level: int = 1) -> None:
        """Start to bring this address into the given cache level. It need not be valid."""
        if target().is_webassembly:  # it has no such instruction; this way the loops around go too
            return
        hints = (constant(hint, INT32) for hint in (0, 4 - level, 1))
        current().emit(call_text("llvm.prefetch", "void", [self.address, *hints]))


def copy_elements(destination: Pointer, source: Pointer, count: Int) -> None:
    """Copy between ranges that do not overlap."""
    size = as_value(count * source.dtype.itemsize)
    operands = [destination.address, source.address, size, as_value(False)]
    current().emit(call_text("llvm.memcpy", "void", operands))


def finish_streams() -> None:
    """Order what `Pointer.stream` stored before later stores, which on x86 it is not."""
    if target().triple.startswith("x86"):
        current().emit("call void @llvm.x86.sse.sfence()")


def _stack_slot(type_: str, alignment: int) -> Value:
    function, name = current().open_functions[-1], current().fresh("%v")
    function.prologue.append(f"{name} = alloca {type_}, align {alignment}")
    return Value(ADDRESS, 1, name, function)


def scratch(dtype: DType, count: int) -> Pointer:
    """Uninitialised stack memory. In an exported model it is the caller's, so keep it small."""
    array = f"[{count} x {type_text(stored_as(dtype))}]"
    return Pointer(_stack_slot(array, max(8, target().vector_bytes)), dtype)


def opaque(number: int | range, dtype: DType, lanes: int) -> Value:
    """A constant that the optimiser cannot see through."""
    value, function = constant(number, dtype, lanes), current().open_functions[-1]
    name = f'%"opaque {dtype} {lanes} {number}"'
    slot = f'%"slot {dtype} {lanes} {number}"'
    load = f"{name} = load volatile {value.type}, ptr {slot}, align 8"
    if load not in function.prologue:
        function.prologue += [
            f"{slot} = alloca {value.type}, align 8",
            f"store volatile {value.typed}, ptr {slot}, align 8",
            load,
        ]
    return Value(dtype, lanes, name, function)


def table(values: Array) -> Pointer:
    """Read-only data that is part of the kernel."""
    name = current().fresh(f"@{current().entry}.table")
    data = "".join(f"\\{byte:02X}" for byte in values.tobytes())
    current().declarations[name] = (
        f'{name} = private constant [{values.nbytes} x {type_text(UINT8)}] c"{data}", '
        f"align {max(8, target().vector_bytes)}"
    )
    return Pointer(Value(ADDRESS, 1, name, None), from_numpy(values.dtype), constant=True)


class Variable(Value):
    """A value that loops and branches may change. Each use reads its latest state."""

    __slots__ = ("_slot",)

    def __init__(self, initial: Number, dtype: DType | None = None, lanes: int = 1) -> None:
        initial = as_value(initial, dtype)
        super().__init__(initial.dtype, max(lanes, initial.lanes), "", None)
        self._slot = _stack_slot(self.type, 8)
        self.set(initial)

    @property
    def name(self) -> str:
        return self.get().name

    def get(self) -> Value:
        """The state now, unaffected by later changes."""
        return emit(self.dtype, self.lanes, f"load {self.type}, {self._slot.typed}, align 8")

    def set(self, value: Number) -> None:
        value = unify(value, self)[0]
        current().emit(f"store {self.type} {value.name}, {self._slot.typed}, align 8")

    def __iadd__(self, other: Number) -> Self:
        self.set(self + other)
        return self
