"""Writes a plan down as a `Program`."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from lanewise.compiler.binding import bind
from lanewise.compiler.program import Input, Launch, Opcode, Output, Placement, Program, Slot
from lanewise.dtypes import BY_NAME, DType
from lanewise.errors import LimitError
from lanewise.graph import arena
from lanewise.graph.dims import Dim, Size, Terms, ceil_div, hint, product, same
from lanewise.graph.plan import Step, current
from lanewise.graph.tensor import COUNTER, Buffer, Tensor
from lanewise.jit.module import Source
from lanewise.model.constants import Constant

# In bytes. Smaller arenas are for steps that one thread takes, and larger ones leave the caches.
_CENTRED_ARENAS = range(1 << 18, 1 << 25)
_MOST_CENTRED_GROWTH = 1.4
_ARITHMETIC = {
    Opcode.ADD: int.__add__,
    Opcode.MULTIPLY: int.__mul__,
    Opcode.FLOOR_DIVIDE: int.__floordiv__,
    Opcode.MAXIMUM: max,
}


class _Code:
    """Slots, and the instructions that fill them. Nothing is computed twice."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.slots = [0] * (len(Slot) + sum(2 + 2 * i.rank for i in inputs))
        self.code: list[tuple[Opcode, int, int, int]] = []
        self._numbers: dict[int, int] = {0: Slot.ZERO}
        self._fixed: set[int] = {Slot.ZERO}
        self._computed: dict[object, int] = {}

    def new(self, value: int = 0) -> int:
        if not -(2**63) <= value < 2**63:
            raise LimitError(f"a size of {value} does not fit in 64 bits")
        self.slots.append(value)
        return len(self.slots) - 1

    def number(self, value: int) -> int:
        if value not in self._numbers:
            self._numbers[value] = self.new(value)
            self._fixed.add(self._numbers[value])
        return self._numbers[value]

    def apply(self, operation: Opcode, a: int, b: int, value: int = 0) -> int:
        if operation in _ARITHMETIC:
            value = _ARITHMETIC[operation](self.slots[a], self.slots[b])  # type: ignore[operator]
            if self._fixed.issuperset((a, b)):
                return self.number(value)
        if operation is Opcode.ADD and Slot.ZERO in (a, b):
            return a + b
        if (operation, a, b) not in self._computed:
            into = self._computed[operation, a, b] = self.new(value)
            self.code.append((operation, into, a, b))
        return self._computed[operation, a, b]

    def fold(self, operation: Opcode, slots: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self.apply, operation), slots or [Slot.ZERO])

    def largest(self, slots: Sequence[int]) -> int:
        ordered = sorted(set(slots), key=lambda slot: (slot not in self._fixed, slot))
        return self.fold(Opcode.MAXIMUM, ordered)

    def _atom(self, number: int) -> int:
        if number not in self._computed:
            # Its operands first, without recursion: a chain of them may be as long as the model.
            for needed in current().symbols.behind(number, self._computed):
                self._computed[needed] = self._new_atom(needed)
        return self._computed[number]

    def _new_atom(self, number: int) -> int:
        atom = current().symbols.atoms[number]
        name, _, dtype = atom.operation.partition(" ")
        if name in ("slot", "threads"):
            slot = int(atom.operands[0]) if atom.operands else Slot.THREADS
            self.slots[slot] = atom.hint
        elif name == "load":
            address, width = self.size(atom.operands[0]), self.number(BY_NAME[dtype].itemsize)
            slot = self.apply(Opcode.LOAD, address, width, atom.hint)
        else:
            operation = Opcode.MAXIMUM if name == "max" else Opcode.FLOOR_DIVIDE
            slot = self.apply(operation, *map(self.size, atom.operands))
        return slot

    def _polynomial(self, terms: Terms) -> int:
        if terms not in self._computed:
            products = [
                [*map(self._atom, monomial), *([self.number(f)] if f != 1 or not monomial else [])]
                for monomial, f in terms
            ]
            summands = [self.fold(Opcode.MULTIPLY, factors) for factors in products]
            self._computed[terms] = self.fold(Opcode.ADD, summands[::-1])
        return self._computed[terms]

    def size(self, size: Size) -> int:
        return self._polynomial(size.terms) if isinstance(size, Dim) else self.number(int(size))

    def guards(self) -> None:
        operations = {
            "zero": Opcode.REQUIRE_EQUAL,
            "nonzero": Opcode.REQUIRE_UNEQUAL,
            "nonnegative": Opcode.REQUIRE_AT_LEAST,
        }
        for relation, terms in current().symbols.guards:
            offset = dict(terms).get((), 0)
            left = self._polynomial(tuple(term for term in terms if term[0]))
            self.code.append((operations[relation], Slot.ZERO, left, self.number(-offset)))


def _bytes(buffer: Buffer) -> Size:
    alignment = max(current().target.vector_bytes, 8)
    return ceil_div(buffer.size * buffer.dtype.itemsize, alignment) * alignment


def _plan_arena(code: _Code, uses: dict[Buffer, list[int]]) -> tuple[dict[Buffer, int], int]:
    """The slots of each buffer's offset and of the arena's size."""
    buffers = list(uses)
    sizes = [_bytes(buffer) for buffer in buffers]
    lives = [
        arena.Lifetime(uses[b][0], uses[b][-1], hint(s))
        for b, s in zip(buffers, sizes, strict=True)
    ]
    offsets: dict[Buffer, int] = {}
    ends: dict[int, int] = {}
    for number, below in arena.stack(lives):
        offsets[buffers[number]] = start = code.largest([ends[other] for other in below])
        ends[number] = code.apply(Opcode.ADD, start, code.size(sizes[number]))
    total = code.largest(list(ends.values()))
    is_shared = current().target.threaded and code.slots[total] in _CENTRED_ARENAS
    centred = is_shared and all(isinstance(size, int) for size in sizes) and arena.centred(lives)
    if centred and centred[1] <= _MOST_CENTRED_GROWTH * code.slots[total]:
        return dict(zip(buffers, map(code.number, centred[0]), strict=True)), code.number(
            centred[1]
        )
    return offsets, total


def _bytes_moved(step: Step) -> Size:
    tensors = {t.key: t for t in (*step.reads, *step.writes) if t.buffer is not COUNTER}.values()
    return sum(min(t.size, t.buffer.size, key=hint) * t.dtype.itemsize for t in tensors)


class Result(NamedTuple):
    """A tensor that leaves a program: a view of an input, or else a whole buffer of its own."""

    tensor: Tensor
    placement: Placement = Placement.NEW
    source: int = 0  # a register
    reused: Size = 0  # elements
    dtype: DType | None = None  # as other programs see it, if that differs
    copying: Step | None = None  # what it does without when it is in its source's memory
    saving: tuple[Step, ...] | None = None  # what it needs in a caller's, if it can be there


def _output(code: _Code, result: Result) -> Output:
    tensor, width = result.tensor, result.tensor.dtype.itemsize
    # NumPy also refuses an empty array whose other dimensions overflow.
    code.size(product([n for n in tensor.shape if not same(n, 0)]) * width)
    is_view = result.placement in (Placement.SAME, Placement.VIEW)
    return Output(
        (result.dtype or tensor.dtype).name,
        tuple(map(code.size, tensor.shape)),
        tuple(code.size(stride * width) for stride in tensor.strides),
        code.size((tensor.offset + result.reused) * width),
        Slot.ZERO if is_view else code.size(tensor.size * width),
        code.new(),
        tensor.is_contiguous,
        int(result.placement),
        result.source,
        code.new() if result.copying else Slot.ZERO,
        Slot.ZERO if result.saving is None else code.new(1),
    )


def assemble(
    inputs: Sequence[Input], steps: Sequence[Step], results: Sequence[Result], *, once: bool = False
) -> Program:
    """`once` puts shared kernels before speed."""
    code, target = _Code(inputs), current().target
    if not once:
        code.guards()
    outputs = [_output(code, result) for result in results]
    bases = {result.tensor.buffer: out.slot for result, out in zip(results, outputs, strict=True)}
    constants: dict[Constant, int] = {}
    uses: dict[Buffer, list[int]] = {}
    for position, step in enumerate(steps):
        for buffer in (tensor.buffer for tensor in (*step.reads, *step.writes)):
            if buffer.address is not None:
                bases[buffer] = code.size(buffer.address)
            elif buffer.constant is not None:
                bases[buffer] = constants.get(buffer.constant) or code.new()
                constants[buffer.constant] = bases[buffer]
            elif buffer not in bases and buffer is not COUNTER:
                uses.setdefault(buffer, []).append(position)
    offsets, arena_bytes = _plan_arena(code, uses)

    def word(argument: Tensor | Size) -> tuple[int, int]:
        if not isinstance(argument, Tensor):
            return code.size(argument), Slot.ZERO
        offset = code.size(argument.offset * argument.dtype.itemsize)
        if argument.buffer in offsets:
            return Slot.ARENA, code.apply(Opcode.ADD, offsets[argument.buffer], offset)
        return bases[argument.buffer], offset

    unless: dict[Step | None, int] = {}
    for result, out in zip(results, outputs, strict=True):
        unless[result.copying] = out.skips_copy
        unless |= dict.fromkeys(result.saving or (), out.skips_saving)
    kernels: dict[Source, int] = {}
    launches = []
    for step, (source, words) in zip(steps, bind(steps, target, once=once), strict=True):
        slots = code.size(step.flops), code.size(_bytes_moved(step)), unless.get(step, Slot.ZERO)
        kernel = kernels.setdefault(source, len(kernels))
        launches.append(Launch(kernel, tuple(map(word, words)), step.label, *slots))
    total_bytes = code.fold(Opcode.ADD, [arena_bytes, *(out.size for out in outputs)])
    return Program(
        tuple(inputs),
        tuple(outputs),
        tuple(code.slots),
        tuple(code.code),
        tuple((slot, constant) for constant, slot in constants.items()),
        tuple(kernels),
        tuple(launches),
        arena_bytes,
        total_bytes,
    )
