"""A program: plain data that one fixed native loop runs.

It works on an array of 64-bit slots. A call fills in its inputs' addresses and dimensions, runs
`code` to check the guards and compute every size and offset, allocates, and launches the steps.
"""

from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import NamedTuple

from lanewise.jit.module import Source
from lanewise.model.constants import Constant


class Slot(IntEnum):
    """The slots that every program has."""

    ZERO = 0
    ARENA = 1
    THREADS = 2


class Operation(IntEnum):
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


class Input(NamedTuple):
    """Its address is at `slot`, and its shape and then its byte strides follow."""

    dtype: str
    rank: int
    needs: int
    slot: int


class Output(NamedTuple):
    dtype: str
    shape: tuple[int, ...]  # slots
    slot: int  # takes its address


class Launch(NamedTuple):
    kernel: int  # in `Program.kernels`
    arguments: tuple[tuple[int, int], ...]  # each is the sum of two slots
    label: str
    flops: int  # slots, for profiles
    bytes_moved: int


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    slots: tuple[int, ...]  # as in the call that was planned, with addresses of 0
    code: tuple[tuple[Operation, int, int, int], ...]  # operation, into, a, b
    constants: tuple[tuple[int, Constant], ...]  # the slot that takes each one's address
    kernels: tuple[Source, ...]
    steps: tuple[Launch, ...]
    arena_bytes: int  # slots
    total_bytes: int  # the arena and the outputs
