"""Joins a program's kernels, its weights and two entry points into one LLVM module."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

from lanewise.compiler.program import Slot
from lanewise.dtypes import ADDRESS, INT32, INT64, UINT8, Array
from lanewise.errors import LimitError
from lanewise.export.planning import Planned
from lanewise.jit import Pointer, Value, as_value, copy_elements, leave, scratch, when
from lanewise.jit.foreign import invoke, parameter
from lanewise.jit.kernel import Context
from lanewise.jit.module import Source, current, tracing
from lanewise.jit.targets import Target

_ESCAPES = np.array([b"\\%02X" % byte for byte in range(256)])


@dataclass(frozen=True)
class Linked:
    text: str
    arena_bytes: int
    alignment: int
    errors: tuple[str, ...]  # from code 1 on


def _read_only(name: str, array: Array, alignment: int) -> Pointer:
    data = _ESCAPES[np.frombuffer(array.tobytes(), np.uint8)].tobytes().decode()
    current().declarations[name] = (
        f'{name} = private unnamed_addr constant [{array.nbytes} x i8] c"{data}", align {alignment}'
    )
    return Pointer(Value(ADDRESS, 1, name, None), UINT8)


def _internal(kernel: Source, name: str) -> str:
    """A kernel under a new name. It is not inlined, so that kernels' stack frames do not add up."""
    text = kernel.text.rpartition("\nattributes #0")[0].replace(f"@{kernel.entry}", name)
    header = rf"^define (void {re.escape(name)}\(.*\)) #0"
    return re.sub(header, r"define internal \1 noinline #0", text, flags=re.MULTILINE)


class _Linker:
    """The arena holds the program's temporaries, then each variable's value and its next value."""

    def __init__(self, planned: Planned, name: str, target: Target) -> None:
        self.planned, self.program, self.name, self.target = planned, planned.program, name, target
        self.alignment = max(target.vector_bytes, 8)
        self.weights = {slot: value.array for slot, value in self.program.constants}
        self.initial = [
            np.frombuffer(value.array.tobytes(), np.uint8) for value in planned.variables
        ]
        rounded = [-(-len(value) // self.alignment) * self.alignment for value in self.initial]
        temporaries = self.program.slots[self.program.arena_bytes]
        self.starts = list(itertools.accumulate(rounded, initial=temporaries))
        self.state_bytes = sum(rounded)
        self.arena_bytes = max(temporaries + 2 * self.state_bytes, self.alignment)
        self.errors: list[str] = []

    def _constant(self, label: str, array: Array) -> Pointer:
        wide = array.nbytes >= 4 * self.target.vector_bytes
        alignment = max(array.itemsize, min(4, array.nbytes), self.target.vector_bytes * wide)
        return _read_only(f"@{self.name}.{label}", array, 1 << (alignment - 1).bit_length())

    def init(self) -> None:
        with current().define(f"void @{self.name}_init(ptr %arena)"):
            arena = Pointer(parameter("arena", ADDRESS), UINT8)
            for start, content in zip(self.starts, self.initial, strict=False):
                if len(np.unique(content)) == 1:
                    byte = as_value(int(content[0]), UINT8)
                    invoke("llvm.memset", arena + start, byte, len(content), False)
                else:
                    initial = self._constant(f"initial{start}", content)
                    copy_elements(arena + start, initial, len(content))

    def _bases(self, arena: Pointer, given: list[Pointer]) -> dict[int, Pointer]:
        """The address that each of the program's address slots stands for."""
        program, count = self.program, len(self.planned.inputs)
        now = [arena + start for start in self.starts[:-1]]
        places = [*given[:count], *now, *given[count:], *(at + self.state_bytes for at in now)]
        slots = [*(i.slot for i in program.inputs), *(o.slot for o in program.outputs)]
        weights = {s: self._constant(f"weights{s}", array) for s, array in self.weights.items()}
        return {Slot.ARENA: arena, **dict(zip(slots, places, strict=True)), **weights}

    def run(self) -> None:
        program, module = self.program, current()
        count = len(self.planned.inputs) + len(self.planned.outputs)
        names = ["arena", *(f"tensor{number}" for number in range(count))]
        header = f"i32 @{self.name}_run({', '.join(f'ptr %{name}' for name in names)})"
        kernels = [
            f"@{self.name}.{kernel.entry.removeprefix('lanewise_')}.{number}"
            for number, kernel in enumerate(program.kernels)
        ]
        module.declarations |= {
            n: _internal(k, n) for k, n in zip(program.kernels, kernels, strict=True)
        }
        with module.define(header, "ret i32 0"):
            arena, *given = (Pointer(parameter(name, ADDRESS), UINT8) for name in names)
            bases = self._bases(arena, given)
            most = max((len(step.arguments) for step in program.steps), default=0)
            words, context = scratch(self.target.index, most), scratch(INT64, Context.SIZE)
            context[Context.STATUS] = 0
            for step in program.steps:
                for position, (base, offset) in enumerate(step.arguments):
                    number = program.slots[offset]
                    if base in bases:
                        words.view(ADDRESS)[position] = (bases[base] + number).address
                    else:
                        words[position] = program.slots[base] + number
                operands = f"{words.address.typed}, {context.address.typed}"
                module.emit(f"call void {kernels[step.kernel]}({operands})")
                if messages := program.kernels[step.kernel].messages:
                    status = context[Context.STATUS].astype(INT32)
                    with when(status != 0):
                        leave(status + as_value(len(self.errors), INT32))
                    self.errors += [f"{step.label}: {m.replace('{}', '_')}" for m in messages]
            if self.state_bytes:  # last, so that a failed run leaves the state as it was
                copy_elements(arena + self.starts[0], arena + self.starts[-1], self.state_bytes)


def link(planned: Planned, name: str, target: Target) -> Linked:
    linker = _Linker(planned, name, target)
    tensors = sum(parameter.bytes for parameter in (*planned.inputs, *planned.outputs))
    weights = sum(array.nbytes for array in linker.weights.values())
    # Code reaches its weights by 32-bit offsets on every target.
    needed = weights + (linker.arena_bytes + tensors) * (target.pointer_bits == 32)
    if needed >= 1 << 31:
        raise LimitError(f"the model takes {needed:,} bytes, but an object can address 2 GiB")
    with tracing(target, name) as module:
        linker.init()
        linker.run()
    return Linked(module.source().text, linker.arena_bytes, linker.alignment, tuple(linker.errors))
