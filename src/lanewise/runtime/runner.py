"""Runs a graph, with programs that are planned or read from the cache when first needed."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lanewise.compiler.program import Block, Expected, Held, Program, Registers
from lanewise.errors import LimitError
from lanewise.jit import helpers
from lanewise.model import sequences
from lanewise.model.constants import Constant
from lanewise.model.graph import Graph
from lanewise.runtime import block_loop, linking
from lanewise.runtime.blocks import Blocks
from lanewise.runtime.function import Function, as_native
from lanewise.runtime.linking import Linked
from lanewise.runtime.plan_cache import GraphKeys, PlanCache, guards_of
from lanewise.runtime.resources import Resources

if TYPE_CHECKING:
    from lanewise.compiler.lifetimes import Flow
    from lanewise.compiler.planner import Planner

_SLOW_TO_STORE_BYTES = 1 << 18
_FEW_NODES = 4  # such a graph is cheap to plan again


def _all_native(arguments: Sequence[Any]) -> Sequence[Any]:
    return [None if argument is None else as_native(argument) for argument in arguments]


def planner_for(flow: Flow, resources: Resources) -> Planner:
    from lanewise.runtime.planner import new_planner

    planner = new_planner(resources.settings, resources.derived, resources.target)
    planner.constants, planner.plan.allowance = resources.constants, resources.allowance
    asked = resources.settings.specialise
    planner.plan.specialise = len(flow.instructions) <= _FEW_NODES + 1 if asked is None else asked
    return planner


def _plan(
    flow: Flow,
    resources: Resources,
    block: Block,
    registers: Registers,
    expected: Mapping[int, Expected],
) -> Program:
    # This brings in every operator, which a start from the cache does without.
    from lanewise.compiler.trace import BlockTracer

    with (planner := planner_for(flow, resources)).plan.active():
        return BlockTracer(planner, flow, block, registers, expected).plan()


class ProgramSource:
    """Where a graph's programs come from."""

    def __init__(self, graph: Graph, resources: Resources) -> None:
        self._graph, self._resources = graph, resources
        self._caches: dict[Block, PlanCache] = {}
        self._key = GraphKeys(graph) if resources.key else None

    @functools.cached_property
    def _flow(self) -> Flow:
        from lanewise.compiler.lifetimes import Flow

        return Flow(self._graph, self._resources.constants)

    def program(
        self, block: Block, registers: Registers, expected: Mapping[int, Expected]
    ) -> Program:
        if self._key and block not in self._caches:
            self._caches[block] = PlanCache(self._resources, self._key, block)
        plans = self._caches.get(block)
        if plans and (restored := plans.take(registers)):
            return restored
        began = time.perf_counter()
        try:
            program = _plan(self._flow, self._resources, block, registers, expected)
            with helpers.compiling(program.kernels) as later:

                def store(value: Constant) -> None:
                    if plans and value.nbytes > _SLOW_TO_STORE_BYTES:
                        later(functools.partial(self._resources.weights.store, [value]))

                self._resources.weights.place(program, store)
            from lanewise.runtime import misses  # a start from the cache has nothing to log

            seconds = time.perf_counter() - began
            misses.report(self._resources, plans, block, registers, program, seconds)
            if plans:
                plans.put(program)
        except RecursionError:
            raise LimitError("its sizes or constants are computed through too many steps") from None
        except MemoryError as error:
            if isinstance(error, LimitError):
                raise
            raise LimitError(f"planning it needs more memory than there is: {error}") from None
        return program


def given_in(arguments: Sequence[Any]) -> Registers:
    return [None if argument is None else Held(argument) for argument in arguments].__getitem__


def looping(blocks: Blocks, resources: Resources) -> Callable[..., Any]:
    """The function that runs these blocks, from the first."""
    handlers = blocks.on_miss, blocks.on_host
    return block_loop.builtin(resources.settings, blocks.words, resources.heaps, *handlers)


def is_prepared(graph: Graph, resources: Resources) -> bool:
    return PlanCache(resources, GraphKeys(graph), Block()).is_prepared


class Runner:
    """`run` takes an array for each of the graph's inputs, and gives the list of its outputs.

    `prepare` checks and converts a call's tensors; see `Function`.
    """

    def __init__(
        self,
        graph: Graph,
        resources: Resources,
        prepare: Callable[[Sequence[Any]], Sequence[Any]] = _all_native,
    ) -> None:
        source, settings = ProgramSource(graph, resources), resources.settings
        self.graph, self.blocks = graph, (blocks := Blocks(source.program, resources))

        def plan(*arguments: Any) -> Linked:
            program = source.program(Block(), given_in(arguments), {})
            if not program.ending.exits:
                return blocks.link(program)
            blocks.add(Block(), program)
            return linking.link(guards_of(program), delegate=looping(blocks, resources))

        self.function = Function(plan, settings, prepare, resources.arenas)
        self.run = self.function.call

    def run_items(self, *items: Any) -> list[Any]:
        """The same, where inputs may also be lists (sequences) and None (absent optionals)."""
        if not any(port.containers for port in self.graph.inputs):
            return self.run(*items)
        pairs = [
            sequences.packed(x, port.dtype) if isinstance(x, list) else (x, None)
            for x, port in zip(items, self.graph.inputs, strict=True)
        ]
        return self.run(*(data for data, _ in pairs), *(table for _, table in pairs))
