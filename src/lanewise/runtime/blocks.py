"""The programs of a graph's blocks, and what the native loop asks of Python while it runs them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from lanewise.compiler.program import (
    SEQUENCE,
    TENSOR,
    Block,
    Expected,
    Nesting,
    Program,
    Registers,
)
from lanewise.dtypes import Array
from lanewise.errors import LanewiseError, LimitError
from lanewise.graph import randomness
from lanewise.model import sequences
from lanewise.runtime import heap, interrupts, linking
from lanewise.runtime.block_loop import BlockWord, ModelWord
from lanewise.runtime.function import MOST_PROGRAMS, as_native, planning
from lanewise.runtime.linking import Linked
from lanewise.runtime.resources import Resources

Plan = Callable[[Block, Registers, Mapping[int, Expected]], Program]


def nested(nesting: Nesting, arrays: Iterator[Array]) -> Any:
    if isinstance(nesting, tuple):
        return [nested(inner, arrays) for inner in nesting]
    if nesting == SEQUENCE:
        return sequences.unpacked(next(arrays), next(arrays))
    return nesting and next(arrays)


def nesting_of(value: Any) -> Nesting:
    return (
        tuple(map(nesting_of, value))
        if isinstance(value, list)
        else None
        if value is None
        else TENSOR
    )


def _outputs_as(nesting: Nesting, outputs: list[Array]) -> Any:
    return nested(nesting, iter(outputs))


def _either(old: Any, new: Any) -> Any:
    """What to expect of a size that has been both. Two numbers make a name."""
    if old == new or isinstance(new, str):
        return new
    if isinstance(old, str):
        return old
    return None if None in (old, new) else f"{old} or {new}"


def widened(old: Expected | None, new: Expected) -> Expected:
    if old is None or len(old.shape) != len(new.shape):
        return new
    before, after = old.elements or (), new.elements or ()
    elements = tuple(map(_either, before, after)) if len(before) == len(after) else None
    return Expected(tuple(map(_either, old.shape, new.shape)), elements)


class _Programs:
    """Those of one block. The native loop reads `words` without the GIL."""

    def __init__(self, block: Block) -> None:
        self.block, self.linked, self._listed = block, list[Linked](), np.zeros(1, np.int64)
        self.words = np.zeros(BlockWord.SIZE, np.int64)
        self.words[BlockWord.PROGRAMS], self.words[BlockWord.BLOCK] = (
            self._listed.ctypes.data,
            id(self),
        )

    def add(self, linked: Linked) -> object:
        """Gives what a call that is running may still be reading."""
        before = self.linked, self._listed
        self.linked = [linked, *self.linked[: MOST_PROGRAMS - 1]]
        addresses = [each.words.ctypes.data for each in self.linked]
        self._listed = np.array([len(addresses), *addresses], np.int64)
        self.words[BlockWord.PROGRAMS] = self._listed.ctypes.data
        return before


class Blocks:
    def __init__(self, plan: Plan, resources: Resources) -> None:
        self._plan, self._resources = plan, resources
        self.programs: dict[Block, _Programs] = {}
        self.expected: dict[int, Expected] = {}  # by register; a wrong guess only costs a plan
        self.words = np.zeros(ModelWord.SIZE, np.int64)
        self.words[ModelWord.FIRST_BLOCK] = self._address(Block())
        self._retired: list[object] = []

    def _of(self, block: Block) -> _Programs:
        return self.programs.get(block) or self.programs.setdefault(block, _Programs(block))

    def _address(self, block: Block) -> int:
        return int(self._of(block).words.ctypes.data)

    def link(self, program: Program) -> Linked:
        ending = program.ending
        finish = functools.partial(_outputs_as, ending.results) if ending.results else None
        addresses = [self._address(way.block) for way in ending.exits]
        return linking.link(program, blocks=addresses, finish=finish)

    def add(self, block: Block, program: Program, *, from_a_call: bool = False) -> None:
        for register, expected in program.ending.expected:
            self.expected[register] = widened(self.expected.get(register), expected)
        self.words[ModelWord.REGISTERS] = max(
            self.words[ModelWord.REGISTERS], program.ending.registers
        )
        self._retired.append(self._of(block).add(self.link(program)))
        if self.words[ModelWord.CALLS] == from_a_call:
            self._retired.clear()

    def on_miss(self, programs: _Programs, tried: int, memory: Array) -> None:
        def add_program() -> None:
            if programs.words[BlockWord.PROGRAMS] == tried:  # or another thread has added one
                registers = functools.partial(heap.held_in, memory)
                self.add(
                    programs.block,
                    self._plan(programs.block, registers, self.expected),
                    from_a_call=True,
                )

        interrupts.poll()
        planning(self._resources.settings, add_program)

    def on_host(self, linked: Linked, memory: Array) -> tuple[int, int, list[Array], list[int]]:
        ending = linked.program.ending
        call, (way,) = ending.host, ending.exits
        assert call is not None
        interrupts.poll()
        held = (heap.held_in(memory, register) for register in itertools.count(call.first))
        arguments = nested(call.arguments, (np.array(each.array) for each in held if each))
        try:
            with randomness.drawing_for(call.node, self._resources.generators):
                results = list(call.function(*arguments))
            from lanewise.graph.operands import flatten  # most starts from the cache do without

            arrays = [
                np.require(as_native(x), requirements="C")
                for x in flatten(results)
                if x is not None
            ]
            if call.first + len(arrays) > ending.registers:
                raise LimitError(f"it gets {len(arrays)} tensors from Python, which are too many")
        except LanewiseError as error:
            raise type(error)(f"{ending.label}: {error}") from None
        following = way.block._replace(
            answers=(*way.block.answers, (call.ordinal, nesting_of(results)))
        )
        return self._address(following), call.first, arrays, [array.nbytes for array in arrays]
