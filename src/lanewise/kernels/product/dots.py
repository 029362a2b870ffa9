"""The multiply-accumulate step of a matrix product, chosen by dtypes and target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lanewise.dtypes import INT8, INT16, INT32, INT64, UINT8, UINT32, DType, integer
from lanewise.jit import (
    Number,
    Pointer,
    Span,
    Value,
    Variable,
    call,
    concat,
    constant,
    fma,
    shuffle,
    split,
    target,
)
from lanewise.jit.lanes import from_lanes
from lanewise.jit.memory import opaque
from lanewise.jit.module import Arithmetic
from lanewise.jit.targets import Target


@dataclass(frozen=True)
class Dot:
    """One step adds `depth` products to each of an accumulator's `lanes` columns.

    Its right operand is `lanes` groups of `depth` values; its left is one group, for all lanes.
    This base class multiplies in `total`, and so fits every dtype and target.
    """

    left: DType  # as the operands lie in memory
    right: DType
    total: DType
    lanes: int
    depth: int = 1
    left_shift: int = 0  # the step sees each left value plus this
    temporaries: int = 2  # registers that it needs beside the right operands
    feature: str = ""  # of the target, which a subclass needs
    shapes: tuple[
        tuple[int, int], ...
    ] = ()  # if set, the tiles (rows, vectors) for many rows and one
    unroll: int = 1  # steps in one turn of a loop, where the loop's own instructions count

    @property
    def arithmetic(self) -> Arithmetic:
        if self.depth == 1:  # one product a lane, in whatever dtype
            return Arithmetic.FLOAT32
        return Arithmetic.INT8 if self.right is INT8 else Arithmetic.INT16

    def here(self) -> "Dot":
        """The same step for the kernel being traced: constants are folded on the host."""
        return self if not self.feature or target().has(self.feature) else Dot(**vars(self))

    def fitted(self, run: int) -> "Dot":
        """The step for operands that are contiguous for only `run` values at a time."""
        return self

    def load_left(self, at: Pointer) -> Value:
        if self.depth == 1:
            return at[0].astype(self.total).broadcast(self.lanes)
        return self.as_left(concat([at[Span(0, self.depth)]] * self.lanes))

    def as_left(self, groups: Value) -> Value:
        """The left operand of `step`, from a group of values for each lane."""
        wide = groups.astype(self.total)
        return wide + self.left_shift if self.left_shift else wide

    def load_right(self, at: Pointer) -> Value:
        return at[Span(0, self.lanes * self.depth)].astype(self.total)

    def step(self, total: Value, left: Value, right: Value) -> Value:
        if self.depth == 1:
            return fma(left, right, total)
        products = left * right
        return sum((products[first :: self.depth] for first in range(self.depth)), total)

    def accumulators(self, initial: Sequence[Sequence[Number]]) -> list[list[Variable]]:
        """What `advance` adds to, for a tile whose rows start at these sums."""
        return [[Variable(x, self.total, self.lanes) for x in row] for row in initial]

    def sums(self, totals: Sequence[Sequence[Variable]], rows: int) -> list[list[Value]]:
        return [[total.get() for total in row] for row in totals]

    def advance(
        self, totals: Sequence[Sequence[Variable]], rows: Sequence[Pointer], at: Sequence[Pointer]
    ) -> None:
        """One step of a whole tile, whose right operands are `at` these places."""
        right = [self.load_right(place) for place in at]
        for row, row_totals in zip(rows, totals, strict=True):
            left = self.load_left(row)
            for total, column in zip(row_totals, right, strict=True):
                total.set(self._row_step(total, left, column))

    def _row_step(self, total: Value, left: Value, right: Value) -> Value:
        return self.step(total, left, right)

    def _group(self, at: Pointer) -> Value:
        """Four bytes in every lane."""
        return at[Span(0, self.depth)].view(INT32).broadcast(self.lanes)


@dataclass(frozen=True)
class Quads(Dot):
    """Four 8-bit products a lane: x86's VNNI (unsigned by signed) and Arm's SDOT (signed)."""

    def load_left(self, at: Pointer) -> Value:
        if target().has("dotprod"):  # SDOT takes one lane as it is, so none needs to be spread
            first = at[Span(0, 4)].view(INT32)
            pair = from_lanes([first, constant(0, INT32)])
            pair = pair ^ opaque(0x80808080, INT32, 2) if self.left_shift else pair
            return shuffle(pair, pair, [0] * self.lanes).view(INT8)
        return self.as_left(self._group(at))

    def as_left(self, groups: Value) -> Value:
        # With a constant that it can see, LLVM 22's legaliser never finishes.
        shift = opaque(0x80808080, INT32, self.lanes) if self.left_shift else 0
        return (groups.view(INT32) ^ shift).view(INT8)

    def load_right(self, at: Pointer) -> Value:
        return at[Span(0, 4 * self.lanes)]

    def step(self, total: Value, left: Value, right: Value) -> Value:
        x86 = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        name = "llvm.aarch64.neon.sdot" if target().has("dotprod") else x86
        return call(name, INT32, self.lanes, total, left, right)

    def _row_step(self, total: Value, left: Value, right: Value) -> Value:
        """SDOT can take one lane of a register for all, but only as its last operand."""
        return self.step(total, *((right, left) if target().has("dotprod") else (left, right)))


def _sdot(left: DType, lanes: int) -> Dot:
    """Unsigned bytes are made signed, in registers that LLVM keeps for several rows at once."""
    shift, temporaries = (-128, 5) if left is UINT8 else (0, 2)
    return Quads(left, INT8, INT32, lanes, 4, shift, temporaries, "dotprod")


def _regrouped(rows: Sequence[Sequence[Value]]) -> list[list[Value]]:
    """Pairs of rows of vectors as squares of two rows by two columns, or the other way round."""
    return [
        [shuffle(a, b, half) for a, b in zip(upper, lower, strict=True)]
        for upper, lower in zip(rows[::2], rows[1::2], strict=True)
        for half in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


@dataclass(frozen=True)
class Squares(Dot):
    """Arm's SMMLA and USMMLA: two rows by two columns, eight deep.

    The accumulators of two rows hold the left and the right squares. An odd row is taken twice.
    """

    def fitted(self, run: int) -> Dot:
        """It does twice the work of SDOT, so it gains nothing on a run that SDOT takes at once."""
        return self if run > 4 else _sdot(self.left, self.lanes)

    def accumulators(self, initial: Sequence[Sequence[Number]]) -> list[list[Variable]]:
        rows = super().accumulators([*initial, *[initial[-1]] * (len(initial) % 2)])
        return super().accumulators(_regrouped(rows))

    def sums(self, totals: Sequence[Sequence[Variable]], rows: int) -> list[list[Value]]:
        return _regrouped(totals)[:rows]

    def advance(
        self, totals: Sequence[Sequence[Variable]], rows: Sequence[Pointer], at: Sequence[Pointer]
    ) -> None:
        words = [row[Span(0, 8)].view(INT64) for row in rows]
        pairs = zip(words[::2], [*words[1::2], words[-1]], strict=False)
        lefts = [concat(pair).view(INT8) for pair in pairs]
        name = f"llvm.aarch64.neon.{'us' if self.left is UINT8 else 's'}mmla"
        for vector, place in enumerate(at):
            for half in (0, 1):
                right = place[Span(16 * half, 16)]
                for left, squares in zip(lefts, totals[half::2], strict=True):
                    squares[vector].set(call(name, INT32, 4, squares[vector], left, right))


_PAIR_LANES = {"sse2": 4, "simd128": 4, "avx2": 8, "avx512bw": 16}
_PAIR_SUMS = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}


def add_pairs(total: Value, left: Value, right: Value) -> Value:
    """`total` plus two int16 products a lane. Unlike x86's `vpmaddubsw` it cannot saturate."""
    if target().has("simd128"):
        return total + call("llvm.wasm.dot", INT32, total.lanes, left, right)
    if target().has("avx512vnni") or (target().has("avxvnni") and total.lanes <= 8):
        name = f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}"
        return call(name, INT32, total.lanes, total, left, right)
    return total + call(_PAIR_SUMS[total.lanes], INT32, total.lanes, left, right)


@dataclass(frozen=True)
class Pairs(Dot):
    def load_left(self, at: Pointer) -> Value:
        return self._group(at).view(INT16)

    def as_left(self, groups: Value) -> Value:
        return groups.astype(INT16)

    def load_right(self, at: Pointer) -> Value:
        return at[Span(0, 2 * self.lanes)].astype(INT16)

    def step(self, total: Value, left: Value, right: Value) -> Value:
        return add_pairs(total, left, right)


@dataclass(frozen=True)
class Widening(Dot):
    """NEON without SDOT: eight 16-bit products, which SADALP adds up in pairs."""

    def load_left(self, at: Pointer) -> Value:
        pair = at[Span(0, 2)].view(INT16).broadcast(self.lanes)
        return (pair ^ 0x8080 if self.left_shift else pair).view(INT8)

    def load_right(self, at: Pointer) -> Value:
        return at[Span(0, 2 * self.lanes)]

    def step(self, total: Value, left: Value, right: Value) -> Value:
        products = call("llvm.aarch64.neon.smull", INT16, 2 * self.lanes, left, right)
        return total + call("llvm.aarch64.neon.saddlp", INT32, self.lanes, products)


@dataclass(frozen=True)
class Halves(Dot):
    """Arm's DSP extension: a word's even and odd bytes are widened, and multiplied in pairs."""

    def load_left(self, at: Pointer) -> Value:
        word = at[Span(0, 4)].view(UINT32)
        widen = "llvm.arm.sxtb16" if at.dtype is INT8 else "llvm.arm.uxtb16"
        return concat([call(widen, INT32, 1, w) for w in (word, word >> 8 | word << 24)])

    load_right = load_left

    def step(self, total: Value, left: Value, right: Value) -> Value:
        for half in (0, 1):
            total = call("llvm.arm.smlad", INT32, 1, left[half], right[half], total)
        return total


@dataclass(frozen=True)
class Across(Dot):
    """Helium's VMLADAVA adds all of a vector's products to a general register."""

    def fitted(self, run: int) -> Dot:
        """Loads can widen four or eight bytes to fill a register, which pads the weights less."""
        return replace(self, depth=4 if run <= 4 else 8 if 0 < run % 16 <= 8 and run < 64 else 16)

    def load_left(self, at: Pointer) -> Value:
        group = self.load_right(at)
        return group + self.left_shift if self.left_shift else group

    def load_right(self, at: Pointer) -> Value:
        return at[Span(0, self.depth)].astype(integer(128 // self.depth))

    def step(self, total: Value, left: Value, right: Value) -> Value:
        unsigned = subtract = exchange = constant(0, INT32)
        return call(
            "llvm.arm.mve.vmldava", INT32, 1, unsigned, subtract, exchange, total, left, right
        )


@dataclass(frozen=True)
class Folded(Dot):
    """For columns that would leave lanes empty. Each takes several, which share out its terms."""

    wide: Dot = None  # type: ignore[assignment]

    @classmethod
    def of(cls, dot: Dot, ways: int) -> "Folded":
        lanes, depth = dot.lanes // ways, dot.depth * ways
        return cls(dot.left, dot.right, dot.total, lanes, depth, dot.left_shift, wide=dot)

    @property
    def arithmetic(self) -> Arithmetic:
        return self.wide.arithmetic

    def here(self) -> Dot:
        return replace(self, wide=self.wide.here())

    def load_left(self, at: Pointer) -> Value:
        group = at[Span(0, self.depth)]
        # LLVM sees a broadcast only in whole words.
        return self.wide.as_left(concat([group.view(INT64)] * self.lanes).view(group.dtype))

    def load_right(self, at: Pointer) -> Value:
        return self.wide.load_right(at)

    def step(self, total: Value, left: Value, right: Value) -> Value:
        return self.wide.step(total, left, right)

    def accumulators(self, initial: Sequence[Sequence[Number]]) -> list[list[Variable]]:
        return self.wide.accumulators(initial)

    def sums(self, totals: Sequence[Sequence[Variable]], rows: int) -> list[list[Value]]:
        # Two registers fold into one. Half a register would become x86's `vhaddps`, which only the
        # first 16 can take, so that LLVM spills the sums.
        vectors = [total.get() for row in totals for total in row]
        for _ in range((self.wide.lanes // self.lanes).bit_length() - 1):
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[0]], strict=False)
            vectors = [both[::2] + both[1::2] for both in map(concat, pairs)]
        parts = (part for vector in vectors for part in split(vector, self.lanes))
        return [[next(parts) for _ in row] for row in totals]


def foldings(dot: Dot, run: int) -> list[Dot]:
    """The folded steps that take a `run` of neighbouring terms with none left over."""
    can_fold = type(dot) in (Dot, Quads, Pairs) and not dot.shapes and dot.total.bits == 32
    ways = (1 << level for level in range(1, dot.lanes.bit_length())) if can_fold else ()
    fills_words = dot.depth * dot.left.compute.itemsize == 4
    return [Folded.of(dot, n) for n in ways if fills_words and run % (n * dot.depth) == 0]


def pair_lanes(on: Target) -> int:
    """The int32 lanes of `add_pairs`, or 0 if the target has no such instruction."""
    widest = max((lanes for name, lanes in _PAIR_LANES.items() if on.has(name)), default=0)
    return min(on.lanes(INT32), widest)


def _for_engine(on: Target, dot: Dot) -> Dot:
    """V8 makes all of a step's loads before it computes, so each row takes a register too."""
    return replace(dot, temporaries=6, shapes=((4, 2), (1, 4))) if on.is_webassembly else dot


def pairs(on: Target, right: DType) -> Dot:
    """For a target with `pair_lanes`."""
    lanes = pair_lanes(on)
    feature = next(name for name in _PAIR_LANES if on.has(name) and _PAIR_LANES[name] == lanes)
    return _for_engine(on, Pairs(INT16, right, INT32, lanes, 2, feature=feature))


def plain(on: Target, left: DType, right: DType, total: DType) -> Dot:
    return _for_engine(on, Dot(left, right, total, on.lanes(total)))


def fastest(on: Target, left: DType, right: DType, total: DType) -> Dot:
    """The best step for a constant right operand, which is packed to suit it."""
    lanes, in_bytes = on.lanes(total), left in (INT8, UINT8)
    if total is not INT32 or right is not INT8:
        return plain(on, left, right, total)
    dtypes, to_signed = (left, right, total), -128 * (left is UINT8)
    if in_bytes and (on.has("avx512vnni") or (on.has("avxvnni") and lanes <= 8)):
        return Quads(*dtypes, lanes, 4, 128 * (left is INT8))
    if in_bytes and on.has("i8mm") and lanes == 4:
        return Squares(*dtypes, lanes, 8, feature="i8mm")
    if in_bytes and on.has("dotprod"):
        return _sdot(left, lanes)
    if in_bytes and on.has("neon"):
        return Widening(*dtypes, lanes, 2, to_signed, temporaries=5, feature="neon")
    if in_bytes and on.has("mve"):
        return Across(*dtypes, 1, 16, to_signed, feature="mve", shapes=((1, 4),), unroll=4)
    if in_bytes and on.has("dsp"):
        return Halves(*dtypes, 1, 4, feature="dsp", shapes=((2, 2), (1, 4)), unroll=16)
    if (in_bytes or left is INT16) and pair_lanes(on):
        return pairs(on, right)
    if not on.vector_bytes and on.registers <= 8:
        return Dot(*dtypes, 1, shapes=((1, 4),), unroll=4)
    return plain(on, left, right, total)
