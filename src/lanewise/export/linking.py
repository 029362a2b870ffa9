"""Joins a model's kernels, its weights and two entry points into one LLVM module."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lanewise.compiler.program import Launch, Placement, Program
from lanewise.dtypes import ADDRESS, INT32, INT64, UINT8, Array
from lanewise.errors import LimitError
from lanewise.export.blind import Form
from lanewise.export.memory import Cell, Copy, Place, lay_out
from lanewise.export.objects import PART
from lanewise.export.planning import Planned
from lanewise.export.sizes import Sizes
from lanewise.export.versions import Rows, Version, Way
from lanewise.jit import Pointer, Value, Variable, as_value, copy_elements, leave, scratch, when
from lanewise.jit.foreign import invoke, parameter
from lanewise.jit.helpers import with_parts
from lanewise.jit.kernel import Context
from lanewise.jit.module import Source, current, tracing
from lanewise.jit.targets import Target
from lanewise.model.constants import Constant
from lanewise.runtime.weights import alignment_of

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


def _internal(source: Source, names: Mapping[Source, str]) -> str:
    """Under a new name. It is not inlined, so that kernels' stack frames do not add up."""
    text = source.text.rpartition("\nattributes #0")[0]
    for part in source.parts:
        text = re.sub(rf"^declare .*@{part.entry}\(.*$", "", text, flags=re.MULTILINE)
    for each in (*source.parts, source):
        text = text.replace(f"@{each.entry}", names[each])
    header = rf"^define (void {re.escape(names[source])}\(.*\)) #0"
    return re.sub(header, r"define internal \1 noinline #0", text, flags=re.MULTILINE)


class _Linker:
    """The arena holds the temporaries, then each variable's value and its next value."""

    def __init__(self, planned: Planned, name: str, target: Target) -> None:
        self.planned, self.name, self.target = planned, name, target
        self.alignment = max(target.vector_bytes, 8)
        self.programs = [version.program for version in planned.versions if version.program]
        self.layouts, temporaries = lay_out(planned.versions, self.alignment)
        self.initial = [
            np.frombuffer(value.array.tobytes(), np.uint8) for value in planned.variables
        ]
        rounded = [-(-len(value) // self.alignment) * self.alignment for value in self.initial]
        self.starts = list(itertools.accumulate(rounded, initial=temporaries))
        self.state_bytes = sum(rounded)
        self.arena_bytes = max(temporaries + 2 * self.state_bytes, self.alignment)
        self.errors: list[str] = []
        self._weights: dict[str, Pointer] = {}

    def _constant(self, label: str, array: Array) -> Pointer:
        wide = array.nbytes >= 4 * self.target.vector_bytes
        alignment = max(array.itemsize, min(4, array.nbytes), self.target.vector_bytes * wide)
        if wide and self.target.pointer_bits == 64:
            alignment = alignment_of(array.nbytes)
        return _read_only(f"@{self.name}.{label}", array, 1 << (alignment - 1).bit_length())

    def _header(self, returns: str, suffix: str, parameters: Sequence[str]) -> str:
        name, pointers = f"{self.name}_{suffix}", ", ".join(f"ptr %{p}" for p in parameters)
        exported = f' "wasm-export-name"="{name}"' if self.target.is_webassembly else ""
        return f"{returns} @{name}({pointers}){exported}"

    def init(self) -> None:
        with current().define(self._header("void", "init", ["arena"])):
            arena = Pointer(parameter("arena", ADDRESS), UINT8)
            for start, content in zip(self.starts, self.initial, strict=False):
                if len(np.unique(content)) == 1:
                    byte = as_value(int(content[0]), UINT8)
                    invoke("llvm.memset", arena + start, byte, len(content), False)
                else:
                    initial = self._constant(f"initial{start}", content)
                    copy_elements(arena + start, initial, len(content))

    def weights(self, value: Constant) -> Pointer:
        if value.key not in self._weights:
            self._weights[value.key] = self._constant(f"weights{len(self._weights)}", value.array)
        return self._weights[value.key]

    def run(self) -> None:
        module, outputs = current(), self.planned.outputs
        count = len(self.planned.inputs) + len(outputs) + sum(output.varies for output in outputs)
        names = ["arena", *(f"tensor{number}" for number in range(count))]
        called = dict.fromkeys(kernel for program in self.programs for kernel in program.kernels)
        kernels = {
            source: f"@{self.name}.{source.entry.removeprefix('lanewise_')}.{number}"
            + PART * (source not in called)
            for number, source in enumerate(with_parts(called))
        }
        module.declarations |= {name: _internal(each, kernels) for each, name in kernels.items()}
        with module.define(self._header("i32", "run", names), "unreachable"):
            arena, *given = (Pointer(parameter(name, ADDRESS), UINT8) for name in names)
            entry = _Entry(self, kernels, arena, given)
            for version in self.planned.versions:
                entry.trace(version)


def _run_time_axes(form: Form | Rows) -> list[int]:
    return [0] if isinstance(form, Rows) else [axis for axis, _ in form.open_axes]


class _Entry:
    """Traces the function that runs the model, with a label for each version."""

    def __init__(
        self, linker: _Linker, kernels: dict[Source, str], arena: Pointer, given: list[Pointer]
    ) -> None:
        self._linker, self._kernels, self._arena = linker, kernels, arena
        planned, starts = linker.planned, linker.starts[:-1]
        first, last = len(planned.inputs), len(planned.inputs) + len(planned.outputs)
        self._fed = [*given[:first], *(arena + start for start in starts)]
        self._results = [*given[first:last], *(arena + (s + linker.state_bytes) for s in starts)]
        varying = [number for number, output in enumerate(planned.outputs) if output.varies]
        self._shapes = {n: at.view(INT64) for n, at in zip(varying, given[last:], strict=True)}
        most = max((len(s.arguments) for p in linker.programs for s in p.steps), default=0)
        self._words = scratch(linker.target.index, most)
        self._context = scratch(INT64, Context.SIZE)
        self._context[Context.STATUS] = 0
        self._labels = {version: f"version{n}" for n, version in enumerate(planned.versions)}
        forms = (item for version in planned.versions for item in version.state.items())
        axes = dict.fromkeys((r, axis) for r, form in forms for axis in _run_time_axes(form))
        self._lengths = {axis: Variable(0, INT64) for axis in axes}

    def _address(self, place: Place) -> Pointer:
        base, offset = place
        if isinstance(base, Cell):
            return self._arena + (base.start + offset)
        return (self._fed[base] if isinstance(base, int) else self._linker.weights(base)) + offset

    def _copy(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            if copy.is_needed:
                copy_elements(
                    self._arena + copy.target.start, self._address(copy.source), copy.size
                )

    def _code(self, message: str) -> Value:
        errors = self._linker.errors
        errors += [message] * (message not in errors)
        return as_value(errors.index(message) + 1, INT32)

    def _go_to(self, version: Version) -> None:
        current().emit(f"br label %{self._labels[version]}\n{current().fresh('block')}:")

    def _guard(self, version: Version, condition: Value) -> None:
        with when(~condition):
            if version.otherwise:
                self._go_to(version.otherwise)
            else:
                where = " or ".join(version.readers) or "the rows of a loop"
                leave(self._code(f"{where}: a position or size is out of the exported range"))

    def _launch(
        self, program: Program, step: Launch, sizes: Sizes, addresses: Mapping[int, Pointer]
    ) -> None:
        words, context, errors = self._words, self._context, self._linker.errors
        for position, (base, offset) in enumerate(step.arguments):
            if base in addresses:
                address = addresses[base] + sizes.offset(offset)
                words.view(ADDRESS)[position] = address.address
            elif base in sizes.varying:
                word = sizes[base].astype(words.dtype)
                if words.dtype is not INT64:
                    with when(word.astype(INT64) != sizes[base]):
                        leave(self._code(f"{step.label}: a number does not fit in 32 bits"))
                words[position] = word
            else:
                words[position] = program.slots[base] + program.slots[offset]
        kernel = program.kernels[step.kernel]
        operands = f"{words.address.typed}, {context.address.typed}"
        current().emit(f"call void {self._kernels[kernel]}({operands})")
        if kernel.messages:
            status = context[Context.STATUS].astype(INT32)
            with when(status != 0):
                leave(status + as_value(len(errors), INT32))
            errors += [f"{step.label}: {m.replace('{}', '_')}" for m in kernel.messages]

    def trace(self, version: Version) -> None:
        program, layout = version.program, self._linker.layouts[version]
        current().emit(f"br label %{self._labels[version]}\n{self._labels[version]}:")
        if program is None:
            leave(self._code(str(version.error)))
            return
        inputs = {slot: self._address(place) for slot, place in layout.inputs.items()}
        lengths = {slot: self._lengths[axis].get() for slot, axis in version.open_slots().items()}
        sizes = Sizes(program, inputs, lengths, functools.partial(self._guard, version))
        self._copy(layout.before)
        addresses = {slot: self._address(place) for slot, place in layout.slots.items()}
        addresses |= {slot: self._linker.weights(value) for slot, value in program.constants}
        counts = {}  # of rows, once this version has added its own
        for number, output in enumerate(program.outputs):
            if not version.ways:
                addresses[output.slot] = self._results[number]
            elif output.placement == Placement.APPENDED:
                has_rows = output.source in version.state
                count = self._lengths[output.source, 0].get() if has_rows else as_value(0, INT64)
                addresses[output.slot] += count * program.slots[output.size]
                counts[output.source] = count + 1
        for step in program.steps:
            self._launch(program, step, sizes, addresses)
        if not version.ways:
            self._return(program, sizes)
        for way, copies in zip(version.ways, layout.after, strict=True):
            applies = self._address(layout.outputs[-1])[0] != 0 if way.if_true else as_value(True)
            if way.if_one_row is not None:
                applies &= counts[way.if_one_row] == 1
            with when(applies):
                self._copy(copies)
                self._follow(program, way, sizes, counts)
        current().emit(f"unreachable\n{current().fresh('block')}:")

    def _follow(self, program: Program, way: Way, sizes: Sizes, counts: dict[int, Value]) -> None:
        for register, form in way.target.state.items():
            for axis in _run_time_axes(form):
                length = self._lengths[register, axis]
                if register in counts:
                    length.set(counts[register])
                elif register not in way.state:  # a loop begins
                    length.set(0)
                elif register in way.moves:
                    length.set(sizes[program.outputs[way.moves[register]].shape[axis]])
        self._go_to(way.target)

    def _return(self, program: Program, sizes: Sizes) -> None:
        for number, shape in self._shapes.items():
            for axis, slot in enumerate(program.outputs[number].shape):
                shape[axis] = sizes[slot]
        arena, starts, size = self._arena, self._linker.starts, self._linker.state_bytes
        if size:  # last, so that a failed run leaves the state as it was
            copy_elements(arena + starts[0], arena + starts[-1], size)
        leave(as_value(0, INT32))


def link(planned: Planned, name: str, target: Target) -> Linked:
    linker = _Linker(planned, name, target)
    tensors = sum(parameter.bytes for parameter in (*planned.inputs, *planned.outputs))
    constants = {value.key: value for program in linker.programs for _, value in program.constants}
    weights = sum(value.array.nbytes for value in constants.values())
    # Code reaches its weights by 32-bit offsets on every target.
    needed = weights + (linker.arena_bytes + tensors) * (target.pointer_bits == 32)
    if needed >= 1 << 31:
        raise LimitError(f"the model takes {needed:,} bytes, but an object can address 2 GiB")
    with tracing(target, name) as module:
        linker.init()
        linker.run()
    return Linked(module.source().text, linker.arena_bytes, linker.alignment, tuple(linker.errors))
