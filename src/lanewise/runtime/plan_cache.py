"""The plan cache: the programs of one block of one model, as earlier processes left them.

An index lists each program's guards. The native loop tries those, and only a program that fits the
call is read, with its weights. `lanewise prepare` writes an index of its own, which is tried first.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from lanewise import cache, extensions
from lanewise.compiler.program import (
    Block,
    Ending,
    Exit,
    Expected,
    HostCall,
    Input,
    Launch,
    Opcode,
    Output,
    Program,
    Registers,
    Slot,
)
from lanewise.graph.randomness import RandomKeys
from lanewise.jit import compiler
from lanewise.jit.compiler import Compiled
from lanewise.jit.targets import Target
from lanewise.model import serialise
from lanewise.model.graph import Graph, Port
from lanewise.runtime import linking, native
from lanewise.runtime.function import MOST_PROGRAMS
from lanewise.runtime.resources import Resources
from lanewise.runtime.settings import Settings

_RECORDS = (
    Program,
    Input,
    Output,
    Launch,
    Compiled,
    Target,
    Ending,
    Exit,
    Block,
    Expected,
    HostCall,
    RandomKeys,
)


def guards_of(program: Program) -> Program:
    """A program that takes the same calls, and does nothing."""
    guards = [n for n, line in enumerate(program.code, 1) if line[0] >= Opcode.REQUIRE_EQUAL]
    code = program.code[: max(guards, default=0)]
    used = [len(Slot), *(i.slot + 2 + 2 * i.rank for i in program.inputs)]
    slots = program.slots[: max(used + [max(line[1:]) + 1 for line in code])]
    return Program(program.inputs, (), slots, code, (), (), (), Slot.ZERO, Slot.ZERO)


def fits(guards: Program, registers: Registers, settings: Settings) -> bool:
    held = (registers(spec.register) for spec in guards.inputs)
    probe = native.builtin(settings, [linking.link(guards)], [])
    return probe(*(each and each.array for each in held)) is not None


def _held_to(ports: Sequence[Port], program: Program) -> Program:
    """A prepared program may take more sizes than this session has declared."""
    slots, code = list(program.slots), []
    for port, spec in zip(ports, program.inputs, strict=False):
        for axis, size in enumerate(() if "sequence" in port.containers else port.shape or ()):
            if isinstance(size, int) and axis < spec.rank:
                code.append((Opcode.REQUIRE_EQUAL, Slot.ZERO, spec.slot + 1 + axis, len(slots)))
                slots.append(size)
    return replace(program, slots=tuple(slots), code=(*code, *program.code))


def _encoded(value: object) -> bytes:
    return serialise.encode(value, _RECORDS, lambda _: None)


def _lines(index: str) -> list[bytes]:
    """Each has the key of a program and its guards, so only those that are tried are decoded."""
    return (cache.read(index) or b"").splitlines()


class GraphKeys:
    """What stands for a graph, with and without the sizes that it declares."""

    def __init__(self, graph: Graph) -> None:
        # Names are unique in a model, so these tell its graphs apart.
        ends = [[(p.name, p.containers) for p in ports] for ports in (graph.inputs, graph.outputs)]
        self.any_sizes = cache.digest(ends, [node.outputs for node in graph.nodes])
        self.declared, self.ports = cache.digest(self.any_sizes, graph.inputs), graph.inputs


class PlanCache:
    def __init__(self, resources: Resources, graph: GraphKeys, block: Block) -> None:
        self._resources, self._ports = resources, graph.ports if block == Block() else ()
        settings = resources.settings
        choices = settings.optimise, settings.specialise, settings.precision
        self.key = cache.digest(resources.key, graph.declared, block, choices)
        self._prepared_key = cache.digest(resources.key, graph.any_sizes, block, choices)
        # One that is in use is not taken again: a call that passes its guards may still overflow.
        self._in_use: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
        self.trouble = ""  # why the last program that fitted could not be read

    @property
    def is_prepared(self) -> bool:
        return bool(self._resources.build and _lines(self._prepared_key))

    def can_store(self, program: Program | None = None) -> bool:
        """Not if a function of this process follows it. A rewrite may be registered at any time."""
        host = program and program.ending.host
        is_plain = not host or type(host.function) in _RECORDS
        return is_plain and not extensions.may_shape(self._resources.operators)

    def _decoded(self, content: bytes) -> Any:
        return serialise.decode(content, _RECORDS, self._resources.weights.restored)

    def _fitting(self, index: str, registers: Registers) -> Iterator[str]:
        for key, guards in map(self._decoded, _lines(index)):
            if key not in self._in_use and fits(guards, registers, self._resources.settings):
                yield key

    def _restored(self, key: str) -> Program:
        stored: tuple[Program, dict[int, str]] = self._decoded(cache.require(key).content)
        program, strings = stored
        if self._resources.model.strings is not None:
            self._resources.model.strings.update(strings)
        self._resources.weights.place(program)
        for kernel in program.kernels:
            compiler.load(kernel)
        return program

    def take(self, registers: Registers) -> Program | None:
        """A stored program that fits these registers, with its weights and kernels loaded."""
        self.trouble = ""
        indexes = [(self._prepared_key, self._ports)] if self._resources.build else []
        for index, ports in [*indexes, (self.key, ())] if self.can_store() else ():
            if key := next(self._fitting(index, registers), ""):
                try:
                    program = self._in_use[key] = _held_to(ports, self._restored(key))
                    return program
                except cache.MissingError as error:
                    self.trouble = str(error)
        return None

    def write(self, program: Program) -> bytes:
        """Store a program without its weights and kernels, and give its line of an index."""
        guards = guards_of(program)
        key = cache.digest(self.key, _encoded(guards))
        self._in_use[key] = program
        brief = replace(program, kernels=tuple(map(Compiled.of, program.kernels)))
        cache.write(key, _encoded((brief, self._resources.added_strings())))
        return _encoded((key, guards))

    def put(self, program: Program) -> None:
        if self.can_store(program):
            self._resources.weights.store([value for _, value in program.constants])
            # If two processes do this at once, one's program is lost, and planned again some day.
            lines = dict.fromkeys([self.write(program), *_lines(self.key)])
            cache.write(self.key, b"\n".join([*lines][:MOST_PROGRAMS]))

    def list_as_prepared(self, lines: Sequence[bytes]) -> None:
        """Ahead of those that were prepared before."""
        every = dict.fromkeys([*lines, *_lines(self._prepared_key)])
        cache.write(self._prepared_key, b"\n".join(every))
