"""Plans a graph as programs. One is enough unless a shape or a branch depends on computed data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lanewise.compiler import branches as routes
from lanewise.compiler.program import Program
from lanewise.compiler.rewrite import rewrite
from lanewise.compiler.stages import Continuation, Layout, Pattern, Stage, layout_of, unflatten
from lanewise.errors import InvalidInputError, LanewiseError
from lanewise.graph import compute, known
from lanewise.graph.dims import Dim, Size, key_of
from lanewise.graph.known import Item, Pause
from lanewise.graph.operands import flatten, rebuild
from lanewise.graph.tensor import Tensor
from lanewise.model.constants import Constant
from lanewise.model.graph import Graph, Node
from lanewise.ops import registry
from lanewise.rewrites.graph import Edge, OperatorGraph
from lanewise.runtime.planner import Planner


def _question(*inputs: Item, node: Node) -> tuple[Item, ...]:
    """The tensors that a node cannot be planned without."""
    try:
        registry.call(node.operator, inputs, node.attributes, len(node.outputs))
    except Pause as pause:
        return tuple(flatten([pause.item]))
    raise AssertionError


class StagePlanner:
    """Walks the nodes from a stage on, as far as one program can go."""

    def __init__(
        self, planner: Planner, graph: Graph, constants: Mapping[str, Constant], stage: Stage
    ) -> None:
        self._planner, self._constants, self._stage = planner, constants, stage
        self._graph, self._branches = graph, list(stage.branches)
        self._outputs = [port.name for port in graph.outputs]
        self._route = routes.find(graph, constants, stage.branches)
        self._arguments: list[Tensor] = []
        self._operators = OperatorGraph(self._route.makers)
        self.values: dict[str, Edge] = {"": Edge(None)}

    def _declare(self, arguments: Iterator[Any]) -> None:
        planner, sized = self._planner, []

        def take(pattern: Pattern) -> Tensor:
            array = next(arguments)
            self._arguments.append(planner.input(array, pattern.shape))
            if pattern.elements is not None:
                sized.append((self._arguments[-1], array, pattern.elements))
            return self._arguments[-1].permute(pattern.axes or range(array.ndim))

        for name, layout in self._stage.values:
            if isinstance(name, int):
                planner.plan.answers[name] = unflatten(layout, take)
            else:
                self.values[name] = Edge(unflatten(layout, take), name=name)
        for tensor, array, elements in sized:
            sizes = tensor.buffer.sizes = np.empty(array.size, object)
            for position, (index, value) in enumerate(np.ndenumerate(array)):
                element: Size | str = elements[position]
                if isinstance(element, str):
                    loaded = known.input_element(tensor, index, int(value))
                    shared = planner.named.setdefault((element, int(value)), loaded)
                    element = shared if shared == loaded else loaded
                sizes[position] = element

    def _get(self, name: str) -> Edge:
        if name not in self.values:
            if name in self._constants:
                self.values[name] = Edge(known.from_constant(self._constants[name]), name=name)
            else:
                for node in self._route.fixed_makers(name, self.values):
                    self._lower(node, {})
        return self.values[name]

    def _lower(self, node: Node, answers: dict[int, Any]) -> None:
        inputs = [self._get(name) for name in node.inputs]
        results = self._operators.add(
            node.operator,
            inputs,
            node.attributes,
            node.label,
            outputs=len(node.outputs),
            answers=answers,
        )
        if any(node.outputs[len(results) :]):
            raise InvalidInputError(f"it has {len(node.outputs)} outputs, but makes {len(results)}")
        for name, edge in zip(node.outputs, results, strict=False):
            if name:
                edge.name = edge.name or name
                self.values[name] = edge

    def _finish(self, edges: Sequence[Edge]) -> list[Item]:
        self._operators.finish(edges)
        rewrite(self._operators)
        return self._operators.lower()

    def plan(self, arguments: Sequence[Any]) -> tuple[Program, Continuation | None]:
        plan, position = self._planner.plan, self._stage.position
        self._declare(iter(arguments))
        nodes = self._route.nodes[position:][::-1]
        try:
            while nodes:
                node = nodes.pop()
                plan.label, plan.questions = node.label, 0
                if node.operator == "If":
                    taken = bool(known.scalar(self._get(node.inputs[0]).item, "the condition"))
                    nodes += routes.branch(node, taken)[::-1]
                    self._branches.append((position, taken))
                else:
                    self._lower(node, plan.answers)
                    position += 1
                plan.answers = {}
            results = self._finish([self._get(name) for name in self._outputs])
        except Pause as pause:
            return self._pause(position, pause, node)
        except LanewiseError as error:
            raise type(error)(f"{plan.label}: {error}") from None
        plan.label = ""
        if all(isinstance(result, Tensor) for result in results):
            return self._planner.finish(list(flatten(results))), None
        tensors = [tensor for tensor in flatten(results) if tensor is not None]
        picks = tuple(range(len(arguments), len(arguments) + len(tensors)))
        return self._planner.finish(tensors), Continuation(picks, layout_of(results))

    def _pause(self, position: int, pause: Pause, node: Node) -> tuple[Program, Continuation]:
        plan, route = self._planner.plan, routes.find(self._graph, self._constants, self._branches)
        names_alive = sorted(name for name in self.values if route.is_passed_on(name, position))
        inputs = [self._get(name) for name in node.inputs[: 1 if node.operator == "If" else None]]
        if node.operator != "If":
            inputs = self._operators.add(
                _question, inputs, {"node": node}, node.label, outputs=1 << 20, answers=plan.answers
            )
        items = iter(self._finish([*(self.values[name] for name in names_alive), *inputs]))
        alive: dict[str | int, Item] = {name: next(items) for name in names_alive}
        asked = rebuild(pause.item, lambda _: next(items))
        alive.update(plan.answers.items())
        places = {tensor.key: number for number, tensor in enumerate(self._arguments)}
        outputs: list[Tensor] = []
        picks: list[int] = []
        names: dict[object, str] = {}

        def name_of(size: Size) -> int | str:
            return (
                names.setdefault(key_of(size), f"s{len(names)}") if isinstance(size, Dim) else size
            )

        def describe(item: Item, as_it_lies: bool = True) -> Layout:
            if not isinstance(item, Tensor):
                return None if item is None else tuple(describe(i, as_it_lies) for i in item)
            axes: tuple[int, ...] = ()
            order = compute.layout_of(item)
            # Channels-last stays so: turning it here would mean turning it back in the next stage.
            if as_it_lies and order and not item.is_contiguous and item.key not in places:
                item, axes = item.permute(order), tuple(map(order.index, range(item.rank)))
            if item.key not in places:
                places[item.key] = len(self._arguments) + len(outputs)
                outputs.append(item)
            picks.append(places[item.key])
            sizes = known.sizes_at_hand(item)
            elements = None if sizes is None else tuple(map(name_of, sizes))
            return Pattern(tuple(map(name_of, item.shape)), elements, axes)

        question = describe(asked, as_it_lies=False)
        stage = Stage(
            tuple((n, describe(v)) for n, v in alive.items()), position, tuple(self._branches)
        )
        then = Continuation(
            tuple(picks), question, stage, pause.ordinal, pause.function, plan.label
        )
        return self._planner.finish(outputs), then
