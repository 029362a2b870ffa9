"""Runs a model on made-up inputs, to see what the few numbers that shapes come from look like.

Where a shape comes from data, the model accepts only one value for most of its elements.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lanewise.compiler.program import Block, Expected, Program, Registers
from lanewise.dtypes import Array
from lanewise.errors import LanewiseError, LimitError
from lanewise.model.sequences import SPARE_ROWS
from lanewise.preparing.classes import FEW_ELEMENTS, State
from lanewise.runtime.blocks import Blocks, Plan
from lanewise.runtime.resources import Resources
from lanewise.runtime.runner import given_in, looping

_MOST_STEPS = 64  # a loop need not end on such inputs
_LAP = 1 << 32  # added to a block's position at each step, so that the native loop never knows it


def small_tensors(
    plan: Plan,
    resources: Resources,
    inputs: Sequence[Array | None],
    wanted: Block,
    state: State,
) -> dict[int, Array]:
    """What small registers hold when a run first reaches a block. Of a table, its last row."""
    found: dict[int, Array] = {}

    def step(block: Block, held: Registers, expected: Mapping[int, Expected]) -> Program:
        lap, position = divmod(block.position, _LAP)
        if (block := block._replace(position=position)) == wanted:
            for register, value in state.items():
                if (each := held(register)) and value.is_table and len(each.array) > SPARE_ROWS:
                    found[register] = each.array[-1].copy()
                elif each and each.array.size <= FEW_ELEMENTS:
                    found[register] = each.array.copy()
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
        blocks.add(Block(), step(Block(), given_in(inputs), {}))
        looping(blocks, resources)(*inputs)
    return found
