"""The plan cache: the programs of one block of one model, as earlier processes left them.

An index lists each program's guards. The native loop tries those, and only a program that fits the
call is read, with its weights.
"""

import contextlib
from dataclasses import replace
from typing import Any, cast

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
from lanewise.runtime import linking, native
from lanewise.runtime.function import MOST_PROGRAMS
from lanewise.runtime.resources import Resources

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


class PlanCache:
    def __init__(self, resources: Resources, graph_key: str, block: Block) -> None:
        self._resources = resources
        settings = resources.settings
        choices = settings.optimise, settings.specialise, settings.precision
        self._key = cache.digest(resources.key, graph_key, block, choices)
        # Each is tried once: a call that passes its guards may still overflow its sizes.
        self._tried: set[str] = set()

    @property
    def _is_usable(self) -> bool:
        """A rewrite may be registered after the session is made."""
        return not extensions.may_shape(self._resources.operators)

    def _read(self, key: str) -> Any:
        content = cache.read(key)
        return content and serialise.decode(content, _RECORDS, self._resources.restored)

    def _fits(self, guards: Program, registers: Registers) -> bool:
        held = (registers(spec.register) for spec in guards.inputs)
        probe = native.builtin(self._resources.settings, [linking.link(guards)], [])
        return probe(*(each and each.array for each in held)) is not None

    def take(self, registers: Registers) -> Program | None:
        """A stored program that fits these registers, with its weights and kernels loaded."""
        index = self._read(self._key) if self._is_usable else None
        for key, guards in (index or {}).items():
            if key not in self._tried and self._fits(guards, registers):
                self._tried.add(key)
                with contextlib.suppress(cache.MissingError):
                    if program := self._read(key):
                        self._resources.place(program)
                        for kernel in program.kernels:
                            compiler.load(kernel)
                        return cast("Program", program)
                break
        return None

    def put(self, program: Program) -> None:
        """Store a program, unless a function of this process follows it."""
        host = program.ending.host
        if not self._is_usable or (host and type(host.function) not in _RECORDS):
            return
        guards = guards_of(program)
        key = cache.digest(self._key, self._encoded(guards))
        self._tried.add(key)
        self._resources.store([value for _, value in program.constants])
        brief = replace(program, kernels=tuple(map(Compiled.of, program.kernels)))
        cache.write(key, self._encoded(brief))
        # If two processes do this at once, one's program is lost, and planned again some day.
        index = [(key, guards), *(self._read(self._key) or {}).items()]
        cache.write(self._key, self._encoded(dict(index[:MOST_PROGRAMS])))

    @staticmethod
    def _encoded(value: object) -> bytes:
        return serialise.encode(value, _RECORDS, lambda _: None)
