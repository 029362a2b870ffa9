"""The plan cache: the programs of one stage of one model, as earlier processes left them.

An index lists each program's guards. The native loop tries those, and only a program that fits the
call is read, with its weights.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lanewise import cache, extensions
from lanewise.compiler.program import Input, Launch, Operation, Output, Program, Slot
from lanewise.compiler.stages import Continuation, Pattern, Stage
from lanewise.graph.randomness import RandomKeys
from lanewise.jit.compiler import Compiled
from lanewise.jit.targets import Target
from lanewise.model import serialise
from lanewise.runtime import native
from lanewise.runtime.function import MOST_PROGRAMS
from lanewise.runtime.resources import Resources

_RECORDS = (
    Program,
    Input,
    Output,
    Launch,
    Compiled,
    Target,
    Continuation,
    Stage,
    Pattern,
    RandomKeys,
)


def _guards_of(program: Program) -> Program:
    """A program that takes the same calls, and does nothing."""
    guards = [n for n, line in enumerate(program.code, 1) if line[0] >= Operation.REQUIRE_EQUAL]
    code = program.code[: max(guards, default=0)]
    used = [len(Slot), *(i.slot + 2 + 2 * i.rank for i in program.inputs)]
    slots = program.slots[: max(used + [max(line[1:]) + 1 for line in code])]
    return Program(program.inputs, (), slots, code, (), (), (), Slot.ZERO, Slot.ZERO)


class PlanCache:
    def __init__(self, resources: Resources, graph_key: str, stage: Stage) -> None:
        self._resources = resources
        choices = resources.settings.optimise, resources.settings.specialise
        self._key = cache.digest(resources.key, graph_key, stage, choices)
        # Each is tried once: a call that passes its guards may still overflow its sizes.
        self._tried: set[str] = set()

    @property
    def _is_usable(self) -> bool:
        """A rewrite may be registered after the session is made."""
        return not extensions.may_shape(self._resources.operators)

    def _read(self, key: str) -> Any:
        content = cache.read(key)
        return content and serialise.decode(content, _RECORDS, self._resources.restored)

    def take(self, arguments: Sequence[Any]) -> native.Linked | None:
        """A stored program that fits these arguments, with its weights and kernels loaded."""
        if not self._is_usable:
            return None
        index = self._read(self._key) or {}
        probes = [
            native.link(guards, key) for key, guards in index.items() if key not in self._tried
        ]
        if fitting := native.builtin((self._resources.settings.words, probes, [], None, None))(
            *arguments
        ):
            self._tried.add(key := fitting[0])
            with contextlib.suppress(cache.MissingError):
                if stored := self._read(key):
                    program, then = stored
                    self._resources.place(program)
                    return native.link(program, then)
        return None

    def put(self, program: Program, then: Continuation | None) -> None:
        """Store a program, unless a function of this process follows it."""
        if not self._is_usable or (then and then.host and type(then.host) not in _RECORDS):
            return
        guards = _guards_of(program)
        key = cache.digest(self._key, self._encoded(guards))
        self._resources.store([value for _, value in program.constants])
        brief = replace(program, kernels=tuple(map(Compiled.of, program.kernels)))
        cache.write(key, self._encoded((brief, then)))
        # If two processes do this at once, one's program is lost, and planned again some day.
        index = [(key, guards), *(self._read(self._key) or {}).items()]
        cache.write(self._key, self._encoded(dict(index[:MOST_PROGRAMS])))

    @staticmethod
    def _encoded(value: object) -> bytes:
        return serialise.encode(value, _RECORDS, lambda _: None)
