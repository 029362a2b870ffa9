"""Runs a model on made-up inputs, to see what the few numbers that shapes come from look like.

Where a shape comes from data, the model accepts only one value for most of its elements.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lanewise.compiler.program import Block, Expected, Program, Registers
from lanewise.dtypes import Array
from lanewise.errors import LanewiseError, LimitError
from lanewise.model.sequences import SPARE_ROWS
from lanewise.preparing.classes import FEW_ELEMENTS, State
from lanewise.preparing.points import Quantity
from lanewise.runtime.blocks import Blocks, Plan
from lanewise.runtime.resources import Resources
from lanewise.runtime.runner import given_in, looping

_MOST_STEPS = 64  # a loop need not end on such inputs
_LAP = 1 << 32  # added to a block's position at each step, so that the native loop never knows it


@dataclass
class Example:
    """What the registers hold when a run first reaches a block."""

    small: dict[int, Array] = field(default_factory=dict)  # of a table, its last row
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def element(self, register: int, offset: int) -> int | None:
        if (array := self.small.get(register)) is None or not 0 <= offset < array.nbytes:
            return None
        return int(array.view(f"i{array.itemsize}").item(offset // array.itemsize))

    def equal_to(self, number: int, state: State) -> Iterator[Quantity]:
        """The quantities that are this number here. Most are so in every run."""
        for register, shape in self.shapes.items():
            value = state[register]
            pairs = [*zip(shape, value.shape, strict=False)]
            pairs.append((math.prod(shape), math.prod(value.shape)))
            yield from (quantity for seen, quantity in pairs if seen == number)
            if value.is_contiguous and not value.is_table:
                elements = value.elements.items()
                yield from (each for at, each in elements if self.element(register, at) == number)


def run_to(
    plan: Plan,
    resources: Resources,
    inputs: Sequence[Array | None],
    wanted: Block,
    state: State,
) -> Example:
    """An empty one if the run does not get there."""
    found = Example()

    def step(block: Block, held: Registers, expected: Mapping[int, Expected]) -> Program:
        lap, position = divmod(block.position, _LAP)
        if (block := block._replace(position=position)) == wanted:
            for register, value in state.items():
                if each := held(register):
                    found.shapes[register] = each.array.shape
                    if value.is_table and len(each.array) > SPARE_ROWS:
                        found.small[register] = each.array[-1].copy()
                    elif each.array.size <= FEW_ELEMENTS:
                        found.small[register] = each.array.copy()
        if block == wanted or lap == _MOST_STEPS:
            raise LimitError("far enough")
        program = plan(block, held, expected)
        exits = (
            way._replace(block=way.block._replace(position=way.block.position + (lap + 1) * _LAP))
            for way in program.ending.exits
        )
        return replace(program, ending=replace(program.ending, exits=tuple(exits)))

    with contextlib.suppress(LanewiseError):
        blocks = Blocks(step, resources)
        if (first := step(Block(), given_in(inputs), {})).ending.exits:  # or it has no registers
            blocks.add(Block(), first)
            looping(blocks, resources)(*inputs)
    return found
