"""Traces what is left of a program's size code once its fixed sizes are put in."""

from collections.abc import Callable, Mapping

from lanewise.compiler.program import Opcode, Program
from lanewise.dtypes import FLOAT64, INT64, integer
from lanewise.jit import Pointer, Value, as_value, maximum, target
from lanewise.jit.foreign import checked


class Sizes:
    """A program's slots in one run. `require` leaves it unless a condition holds."""

    def __init__(
        self,
        program: Program,
        addresses: Mapping[int, Pointer],
        lengths: Mapping[int, Value],
        require: Callable[[Value], None],
    ) -> None:
        self._planned, self._require = program.slots, require
        self.varying, addresses = dict(lengths), dict(addresses)
        for operation, into, a, b in program.code:
            if operation is Opcode.LOAD:
                element = addresses[a].view(integer(8 * program.slots[b]))
                self.varying[into] = element[0].astype(INT64)
            elif a in addresses or b in addresses:
                assert operation is Opcode.ADD
                base, offset = (a, b) if a in addresses else (b, a)
                addresses[into] = addresses[base] + self.offset(offset)
            elif a in self.varying or b in self.varying:
                self._apply(operation, into, self[a], self[b])
        # Memory is set aside for the sizes that were planned.
        for slot in (program.arena_bytes, *(s for out in program.outputs for s in out.shape)):
            if slot in self.varying:
                require(self[slot] <= program.slots[slot])

    def __getitem__(self, slot: int) -> Value:
        return self.varying[slot] if slot in self.varying else as_value(self._planned[slot], INT64)

    def offset(self, slot: int) -> Value | int:
        return self.varying.get(slot, self._planned[slot])

    def _apply(self, operation: Opcode, into: int, a: Value, b: Value) -> None:
        match operation:
            case Opcode.MULTIPLY if target().is_webassembly:  # `checked` would need a runtime
                self._require(abs(a.astype(FLOAT64) * b.astype(FLOAT64)) < 2.0**62)
                self.varying[into] = a * b
            case Opcode.ADD | Opcode.MULTIPLY:
                result, overflows = checked("sadd" if operation is Opcode.ADD else "smul", a, b)
                self._require(~overflows)
                self.varying[into] = result
            case Opcode.FLOOR_DIVIDE:
                self._require(b > 0)
                self.varying[into] = a // b - (a % b < 0).astype(INT64)
            case Opcode.MAXIMUM:
                self.varying[into] = maximum(a, b)
            case Opcode.REQUIRE_EQUAL:
                self._require(a == b)
            case Opcode.REQUIRE_UNEQUAL:
                self._require(a != b)
            case _:
                self._require(a >= b)
