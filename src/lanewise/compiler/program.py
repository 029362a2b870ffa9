"""A program: plain data that one fixed native loop runs.

It works on an array of 64-bit slots. A call fills in its inputs' addresses and dimensions, runs
`code` to check the guards and compute every size and offset, allocates, and launches the steps.

A model that branches, repeats or takes a size from data is cut into blocks. Each block has programs
of its own, which read their inputs from numbered registers and leave their outputs in them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple, TypeAlias

from lanewise.dtypes import Array
from lanewise.jit.module import Source
from lanewise.model.constants import Constant


class Slot(IntEnum):
    """The slots that every program has."""

    ZERO = 0
    ARENA = 1
    THREADS = 2


class Opcode(IntEnum):
    """`slots[into] = operation(slots[a], slots[b])`. Overflow counts as a failed guard."""

    ADD = 0
    MULTIPLY = 1
    FLOOR_DIVIDE = 2
    MAXIMUM = 3
    LOAD = 4  # the signed integer of `b` bytes at address `a`
    REQUIRE_EQUAL = 5
    REQUIRE_UNEQUAL = 6
    REQUIRE_AT_LEAST = 7


class Needs(IntFlag):
    """What an argument must be. The values for arrays are NumPy's flags."""

    CONTIGUOUS = 0x1
    ALIGNED = 0x100
    WRITEABLE = 0x400
    PYTHON_INT = 1 << 32
    PYTHON_FLOAT = 1 << 33
    ABSENT = 1 << 34  # None, or an empty register


class Input(NamedTuple):
    """Its address is at `slot`, and its shape and then its byte strides follow."""

    dtype: str
    rank: int
    needs: int
    slot: int
    register: int


class Placement(IntEnum):
    """Where an output lies. All but the first start from a register's tensor."""

    NEW = 0
    SAME = 1
    VIEW = 2
    APPENDED = 3  # it is one more row of that tensor, in place if nothing else holds that
    REUSED = 4  # it starts with that tensor's bytes, in the same way
    LENT = 5  # likewise, but in place only in memory that the caller has bound to an output


class Output(NamedTuple):
    dtype: str
    shape: tuple[int, ...]  # slots, as are the next four
    strides: tuple[int, ...]  # in bytes
    offset: int  # in bytes: where a view starts, or how much is reused
    size: int  # the bytes that it adds
    slot: int  # takes its address
    is_contiguous: bool
    placement: int
    source: int  # a register
    # Slots that make steps be left out. In place, it needs no copy of its source. In a caller's
    # memory, it needs the steps that save old bytes; without those the second slot is ZERO.
    skips_copy: int = Slot.ZERO
    skips_saving: int = Slot.ZERO


class Launch(NamedTuple):
    kernel: int  # in `Program.kernels`
    arguments: tuple[tuple[int, int], ...]  # each is the sum of two slots
    label: str
    flops: int  # slots, for profiles
    bytes_moved: int
    unless: int = Slot.ZERO  # a slot: the step runs if that is 0


# How tensors make up a value: one of these two, a tuple for a list, or None for an absent one.
TENSOR, SEQUENCE = "tensor", "sequence"
Nesting: TypeAlias = str | tuple["Nesting", ...] | None


class Block(NamedTuple):
    """A place in a model's flow. If it lies within a node, it has the answers to its questions."""

    position: int = 0
    answers: tuple[tuple[int, Nesting], ...] = ()


class Expected(NamedTuple):
    """What a register tends to hold. Names stand for sizes that change, and that are equal."""

    shape: tuple[int | str | None, ...]
    elements: tuple[int | str, ...] | None = None


class Held(NamedTuple):
    """What a register holds in the call that is being planned."""

    array: Array
    is_contiguous: bool = True


Registers: TypeAlias = Callable[[int], Held | None]


class Exit(NamedTuple):
    block: Block
    moves: tuple[tuple[int, int], ...]  # a register, and the number of the output that it gets
    frees: tuple[int, ...]  # registers


class HostCall(NamedTuple):
    """Its arguments are in the registers from `first` on, and its results take their place."""

    function: Callable[..., list[Any]]
    arguments: Nesting
    first: int
    ordinal: int  # of the question
    node: str  # the name of the node's first output


@dataclass(frozen=True, eq=False)
class Ending:
    """What follows a program. Without exits, its outputs are the model's."""

    exits: tuple[Exit, ...] = ()  # of two, the first is taken if the last output is true
    host: HostCall | None = None
    results: Nesting = None  # unless the model's outputs are all tensors
    expected: tuple[tuple[int, Expected], ...] = ()  # by register
    registers: int = 0  # that the model has
    label: str = ""


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    slots: tuple[int, ...]  # as in the call that was planned, with addresses of 0
    code: tuple[tuple[Opcode, int, int, int], ...]  # operation, into, a, b
    constants: tuple[tuple[int, Constant], ...]  # the slot that takes each one's address
    kernels: tuple[Source, ...]
    steps: tuple[Launch, ...]
    arena_bytes: int  # slots
    total_bytes: int  # the arena and the outputs
    ending: Ending = Ending()
