"""The IR text that tracing a Python function leaves behind."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import StrEnum

from lanewise.jit.targets import Target


class Arithmetic(StrEnum):
    """The kinds of step that have a peak rate of their own."""

    FLOAT32 = "float32"
    PAIRED = "paired float32"
    INT16 = "int16"
    PAIRED_INT16 = "paired int16"
    INT8 = "int8"


@dataclass(frozen=True)
class Source:
    """A traced function, ready to compile. A failure's status is 1 + its index in `messages`."""

    entry: str
    text: str
    target: Target
    messages: tuple[str, ...]
    imports: tuple[str, ...]
    parts: tuple[Source, ...] = ()  # the shared functions among its imports
    arithmetic: str = ""  # of its products, for a profile


class Definition:
    """One function under construction."""

    def __init__(self, header: str) -> None:
        self.header = header
        self.prologue: list[str] = []  # stack slots and captured values
        self.body: list[str] = []
        # The enclosing function's values that this one uses: (name, type) -> byte offset.
        self.captures: dict[tuple[str, str], int] = {}
        self.closure_bytes = 0

    def capture(self, name: str, type_: str, size: int) -> None:
        """Make a value of the enclosing function available here, under the same name."""
        if (name, type_) not in self.captures:
            self.captures[name, type_] = self.closure_bytes
            self.prologue += [
                f"{name}.at = getelementptr i8, ptr %closure, i32 {self.closure_bytes}",
                f"{name} = load {type_}, ptr {name}.at, align 8",
            ]
            self.closure_bytes += -(-size // 8) * 8


class Module:
    def __init__(self, target: Target, entry: str) -> None:
        self.target = target
        self.entry = entry
        self.declarations: dict[str, str] = {}
        self.messages: list[str] = []
        self.imports: list[str] = []
        self.parts: dict[str, Source] = {}
        self.arithmetic = ""
        self.open_functions: list[Definition] = []
        self._definitions: list[str] = []
        self._numbers = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def emit(self, line: str) -> None:
        self.open_functions[-1].body.append(line)

    @contextmanager
    def define(self, header: str, last_line: str = "ret void") -> Iterator[Definition]:
        function = Definition(header)
        self.open_functions.append(function)
        yield function
        self.open_functions.pop()
        lines = [f"define {header} #0 {{", *function.prologue, *function.body, last_line, "}"]
        self._definitions.append("\n".join(lines))

    def source(self) -> Source:
        bits = self.target.vector_bytes * 8
        attributes = f'nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        if self.target.threaded and "windows" in self.target.triple:
            # Probes assume the thread's own stack. Ours are committed whole, and need none.
            attributes += ' "no-stack-arg-probe"'
        parts = [*self.declarations.values(), *self._definitions]
        text = "\n".join([*parts, f"attributes #0 = {{ {attributes} }}"])
        lists = tuple(self.messages), tuple(self.imports), tuple(self.parts.values())
        arithmetic = self.arithmetic or max((p.arithmetic for p in self.parts.values()), default="")
        return Source(self.entry, text, self.target, *lists, arithmetic)


_current: ContextVar[Module] = ContextVar("module")
current = _current.get


@contextmanager
def tracing(target: Target, entry: str) -> Iterator[Module]:
    token = _current.set(Module(target, entry))
    try:
        yield current()
    finally:
        _current.reset(token)


def target() -> Target:
    """The processor that the kernel being traced is for."""
    return current().target
