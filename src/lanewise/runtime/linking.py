"""A program as the native loops read it: 64-bit words, with the addresses of this process."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from lanewise.compiler.program import Exit, Launch, Output, Placement, Program
from lanewise.dtypes import BY_NAME, Array
from lanewise.jit import compiler


class Table(IntEnum):
    """The head of the words. A section is a count, and then where its records start."""

    SLOTS = 0
    INPUTS = 2
    CODE = 4
    OUTPUTS = 6
    STEPS = 8
    EXITS = 10
    ARENA_BYTES = 12  # these two are slots
    TOTAL_BYTES = 13
    WORDS = 14  # that a call needs, for the slots and one step's arguments
    LINKED = 15  # Python objects, or 0
    DELEGATE = 16
    FINISH = 17
    CALLS_HOST = 18
    REUSES = 19  # whether an output may take an input's memory
    SIZE = 20


class InputWord(IntEnum):
    DTYPE = 0
    RANK = 1
    NEEDS = 2
    SLOT = 3
    REGISTER = 4
    SIZE = 5


class CodeWord(IntEnum):
    OPERATION = 0
    INTO = 1
    A = 2
    B = 3
    SIZE = 4


class OutputWord(IntEnum):
    DTYPE = 0
    SLOT = 1
    RANK = 2
    BYTES = 3
    OFFSET = 4
    IS_CONTIGUOUS = 5
    PLACEMENT = 6
    SOURCE = 7
    SKIPS_COPY = 8
    SKIPS_SAVING = 9
    SHAPE = 10  # and then the strides


class StepWord(IntEnum):
    KERNEL = 0
    COUNT = 1
    BYTES_MOVED = 2
    FLOPS = 3
    UNLESS = 4
    ARGUMENTS = 5  # two slots for each


class ExitWord(IntEnum):
    BLOCK = 0  # the address of its `BlockWord`s
    MOVE_COUNT = 1
    FREE_COUNT = 2
    MOVES = 3  # a register and an output for each, and then the registers to free


class Linked(NamedTuple):
    words: Array
    program: Program
    held: list[object]  # the memory, code and objects that the words point to


def _output(out: Output) -> list[int]:
    head = id(BY_NAME[out.dtype].numpy), out.slot, len(out.shape), out.size, out.offset
    place = out.is_contiguous, out.placement, out.source, out.skips_copy, out.skips_saving
    return [*head, *place, *out.shape, *out.strides]


def _step(step: Launch, kernel: int) -> list[int]:
    head = kernel, len(step.arguments), step.bytes_moved, step.flops, step.unless
    return [*head, *itertools.chain(*step.arguments)]


def _exit(way: Exit, block: int) -> list[int]:
    return [block, len(way.moves), len(way.frees), *itertools.chain(*way.moves), *way.frees]


def link(
    program: Program,
    *,
    blocks: Iterable[int] = (),
    delegate: Callable[..., Any] | None = None,
    finish: Callable[[list[Array]], Any] | None = None,
) -> Linked:
    """Compile and load a program. `blocks` has an address for each of its exits.

    A call that passes the guards goes to `delegate`, if there is one. Otherwise its result is the
    list of outputs, or what `finish` makes of that.
    """
    slots, weights = list(program.slots), [value.memory for _, value in program.constants]
    for (slot, _), memory in zip(program.constants, weights, strict=True):
        slots[slot] = memory.ctypes.data
    libraries = [compiler.load(kernel) for kernel in program.kernels]
    sections: dict[Table, Sequence[Sequence[int]]] = {
        Table.SLOTS: [[slot] for slot in slots],
        Table.INPUTS: [[id(BY_NAME[spec.dtype].numpy), *spec[1:]] for spec in program.inputs],
        Table.CODE: program.code,
        Table.OUTPUTS: [*map(_output, program.outputs)],
        Table.STEPS: [_step(step, libraries[step.kernel].address) for step in program.steps],
        Table.EXITS: [*map(_exit, program.ending.exits, blocks)],
    }
    words = [0] * Table.SIZE
    for section, records in sections.items():
        words[section : section + 2] = len(records), len(words)
        words += itertools.chain(*records)
    arguments = max((len(step.arguments) for step in program.steps), default=0)
    words[Table.ARENA_BYTES], words[Table.TOTAL_BYTES] = program.arena_bytes, program.total_bytes
    words[Table.WORDS] = len(slots) + arguments
    words[Table.DELEGATE], words[Table.FINISH] = (id(f) if f else 0 for f in (delegate, finish))
    words[Table.CALLS_HOST] = program.ending.host is not None
    words[Table.REUSES] = any(out.placement >= Placement.APPENDED for out in program.outputs)
    linked = Linked(np.array(words, np.int64), program, [weights, libraries, delegate, finish])
    linked.words[Table.LINKED] = id(linked)
    return linked
