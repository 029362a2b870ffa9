"""Runs a graph: one native call, or one for each of its stages."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lanewise import cache
from lanewise.compiler.program import Program
from lanewise.compiler.stages import (
    Continuation,
    Layout,
    Pattern,
    Stage,
    layout_of,
    unflatten,
)
from lanewise.errors import LanewiseError, LimitError
from lanewise.graph.operands import flatten
from lanewise.jit import compiler, stacks
from lanewise.model.graph import Graph
from lanewise.runtime import native
from lanewise.runtime.function import Function, as_native
from lanewise.runtime.plan_cache import PlanCache
from lanewise.runtime.resources import Resources

_MOST_STAGES = 1024
_SLOW_TO_PACK_BYTES = 1 << 22
_FEW_NODES = 4  # such a graph is cheap to plan again


def _all_native(arguments: Sequence[Any]) -> Sequence[Any]:
    return [as_native(argument) for argument in arguments]


def _plan(
    graph: Graph, resources: Resources, stage: Stage, arguments: Sequence[Any]
) -> tuple[Program, Continuation | None]:
    # These bring in every operator, which a start from the cache does without.
    from lanewise.compiler.lower import StagePlanner
    from lanewise.runtime.planner import Planner

    planner = Planner(resources.settings, resources.derived)
    planner.plan.allowance = resources.allowance
    asked = resources.settings.specialise
    planner.plan.specialise = len(graph.nodes) <= _FEW_NODES if asked is None else asked
    planner.plan.subprogram = lambda body: Runner(body, resources).run_items
    with planner.plan.active():
        return StagePlanner(planner, graph, resources.constants, stage).plan(arguments)


@contextlib.contextmanager
def _compiling(program: Program) -> Iterator[None]:
    """LLVM needs no GIL, so it can work on another thread while large weights are packed."""

    def load_kernels() -> None:
        with contextlib.suppress(LanewiseError):  # linking will meet it again
            for kernel in program.kernels:
                compiler.load(kernel)

    helper = stacks.LargeThread(target=load_kernels, name="lanewise compiler")
    if sum(c.nbytes for _, c in program.constants if c.home is None) > _SLOW_TO_PACK_BYTES:
        with contextlib.suppress(RuntimeError):  # the system has no thread to give
            helper.start()
    try:
        yield
    finally:
        if helper.is_alive():
            helper.join()


def _restore_or_plan(
    graph: Graph, resources: Resources, stage: Stage, plans: PlanCache | None, *arguments: Any
) -> native.Linked:
    if plans and (restored := plans.take(arguments)):
        return restored
    try:
        program, then = _plan(graph, resources, stage, arguments)
        with _compiling(program):
            resources.place(program)
            if plans:
                plans.put(program, then)
    except RecursionError:
        raise LimitError("its sizes or constants are computed through too many steps") from None
    except MemoryError as error:
        if isinstance(error, LimitError):
            raise
        raise LimitError(f"planning it needs more memory than there is: {error}") from None
    return native.link(program, then)


class Runner:
    """`prepare` checks and converts a call's tensors; see `Function`."""

    def __init__(
        self,
        graph: Graph,
        resources: Resources,
        prepare: Callable[[Sequence[Any]], Sequence[Any]] = _all_native,
    ) -> None:
        self.graph, self.resources = graph, resources
        self.functions: dict[Stage, Function] = {}
        # Names are unique in a model, so these tell its graphs apart.
        names = [node.outputs for node in graph.nodes]
        self._key = resources.key and cache.digest(graph.inputs, graph.outputs, names)
        first = Stage(tuple((port.name, Pattern(port.shape)) for port in graph.inputs))
        self._prepare = prepare
        self._start = self._function(first, prepare).call

    def _function(
        self, stage: Stage, prepare: Callable[[Sequence[Any]], Sequence[Any]] = _all_native
    ) -> Function:
        function = self.functions.get(stage)
        if function is None:
            if len(self.functions) >= _MOST_STAGES:
                self.functions.clear()
            plans = PlanCache(self.resources, self._key, stage) if self.resources.key else None
            plan = functools.partial(_restore_or_plan, self.graph, self.resources, stage, plans)
            function = Function(plan, self.resources.settings, prepare, self.resources.arenas)
            function = self.functions.setdefault(stage, function)
        return function

    def run(self, *arguments: Any) -> list[Any]:
        """The graph's outputs, for one array for each of its inputs."""
        outputs = self._start(*arguments)
        if outputs and type(outputs[-1]) is Continuation:
            return self._go_on(self._prepare(arguments), outputs)
        return outputs

    def run_items(self, *items: Any) -> list[Any]:
        """The same, where inputs may also be lists (sequences) and None (absent optionals)."""
        if all(type(item) is np.ndarray for item in items):
            return self.run(*items)
        names = (port.name for port in self.graph.inputs)
        arguments = [array for array in flatten(items) if array is not None]
        stage = Stage(tuple(zip(names, map(layout_of, items), strict=True)))
        return self._go_on(arguments, self._function(stage).call(*arguments))

    def _go_on(self, arguments: Sequence[Any], outputs: list[Any]) -> list[Any]:
        while outputs and type(then := outputs[-1]) is Continuation:
            pool = [*arguments, *outputs]
            arguments = [pool[pick] for pick in then.picks]
            if then.stage is None:
                return list(_filled(then.question, iter(arguments)))
            answer: Layout = then.question
            if then.host is not None:
                rest = iter(arguments)
                try:
                    results = then.host(*_filled(then.question, rest))
                except LanewiseError as error:
                    raise type(error)(f"{then.label}: {error}") from None
                answer = layout_of(results)
                arguments = [*(array for array in flatten(results) if array is not None), *rest]
            call = then.calls.get(answer if then.host else None)
            if call is None:
                stage = replace(then.stage, values=((then.ordinal, answer), *then.stage.values))
                call = self._function(stage).call
                then.calls.clear()
                then.calls[answer if then.host else None] = call
            outputs = call(*arguments)
        return outputs


def _filled(layout: Layout, arrays: Any) -> Any:
    return unflatten(layout, lambda _: next(arrays))
