"""Runs a graph, with programs that are planned or read from the cache when first needed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lanewise import cache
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
from lanewise.runtime.plan_cache import PlanCache, guards_of
from lanewise.runtime.resources import Resources

if TYPE_CHECKING:
    from lanewise.compiler.lifetimes import Flow

_SLOW_TO_STORE_BYTES = 1 << 18
_FEW_NODES = 4  # such a graph is cheap to plan again


def _all_native(arguments: Sequence[Any]) -> Sequence[Any]:
    return [None if argument is None else as_native(argument) for argument in arguments]


def _plan(
    flow: Flow,
    resources: Resources,
    block: Block,
    registers: Registers,
    expected: Mapping[int, Expected],
) -> Program:
    # These bring in every operator, which a start from the cache does without.
    from lanewise.compiler.trace import BlockTracer
    from lanewise.runtime.planner import new_planner

    planner = new_planner(resources.settings, resources.derived)
    planner.constants, planner.plan.allowance = resources.constants, resources.allowance
    asked = resources.settings.specialise
    planner.plan.specialise = len(flow.instructions) <= _FEW_NODES + 1 if asked is None else asked
    with planner.plan.active():
        return BlockTracer(planner, flow, block, registers, expected).plan()


class _Source:
    """Where a graph's programs come from."""

    def __init__(self, graph: Graph, resources: Resources) -> None:
        self._graph, self._resources = graph, resources
        self._caches: dict[Block, PlanCache] = {}
        # Names are unique in a model, so these tell its graphs apart.
        names = [node.outputs for node in graph.nodes]
        self._key = resources.key and cache.digest(graph.inputs, graph.outputs, names)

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
        try:
            program = _plan(self._flow, self._resources, block, registers, expected)
            with helpers.compiling(program.kernels) as later:

                def store(value: Constant) -> None:
                    if plans and value.nbytes > _SLOW_TO_STORE_BYTES:
                        later(functools.partial(self._resources.store, [value]))

                self._resources.place(program, store)
            if plans:
                plans.put(program)
        except RecursionError:
            raise LimitError("its sizes or constants are computed through too many steps") from None
        except MemoryError as error:
            if isinstance(error, LimitError):
                raise
            raise LimitError(f"planning it needs more memory than there is: {error}") from None
        return program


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
        source, settings = _Source(graph, resources), resources.settings
        self.graph, self.blocks = graph, (blocks := Blocks(source.program, resources))

        def plan(*arguments: Any) -> Linked:
            held = [None if argument is None else Held(argument) for argument in arguments]
            program = source.program(Block(), held.__getitem__, {})
            if not program.ending.exits:
                return blocks.link(program)
            blocks.add(Block(), program)
            handlers = blocks.on_miss, blocks.on_host
            loop = block_loop.builtin(settings, blocks.words, resources.heaps, *handlers)
            return linking.link(guards_of(program), delegate=loop)

        self.function = Function(plan, settings, prepare, resources.arenas)
        self.run = self.function.call

    def run_items(self, *items: Any) -> list[Any]:
        """The same, where inputs may also be lists (sequences) and None (absent optionals)."""
        if not any(port.containers for port in self.graph.inputs):
            return self.run(*items)
        pairs = [sequences.packed(x) if isinstance(x, list) else (x, None) for x in items]
        return self.run(*(data for data, _ in pairs), *(table for _, table in pairs))
