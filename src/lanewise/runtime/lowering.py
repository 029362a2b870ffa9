"""Plans a graph as programs. One is enough unless a shape or a branch depends on computed data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lanewise.errors import InvalidInputError, LanewiseError
from lanewise.graph import known
from lanewise.graph.constants import Constant
from lanewise.graph.dims import Dim, Size, key_of
from lanewise.graph.known import Item, Pause
from lanewise.graph.model import Graph, Node
from lanewise.graph.operands import flatten
from lanewise.graph.tensor import Tensor
from lanewise.ops import registry
from lanewise.ops.patterns import RULES, Origin
from lanewise.runtime.planner import Planner
from lanewise.runtime.program import Program
from lanewise.runtime.stages import Continuation, Layout, Pattern, Stage, layout_of, unflatten


def _branch(node: Node, taken: bool) -> list[Node]:
    graph: Graph = node.attributes["then_branch" if taken else "else_branch"]
    pairs = zip(graph.outputs, node.outputs, strict=True)
    return [
        *graph.nodes,
        *(Node("Identity", (p.name,), (name,), {}, node.label) for p, name in pairs),
    ]


def _needed(nodes: Sequence[Node], wanted: set[str]) -> list[Node]:
    """The nodes that lead to `wanted`, which gains their inputs."""
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]


class StagePlanner:
    """Walks the nodes from a stage on, as far as one program can go."""

    def __init__(
        self, planner: Planner, graph: Graph, constants: Mapping[str, Constant], stage: Stage
    ) -> None:
        self._planner, self._constants, self._stage = planner, constants, stage
        self._outputs = [port.name for port in graph.outputs]
        self._nodes = _needed(graph.nodes, set(self._outputs))
        for position, taken in stage.branches:
            self._nodes[position : position + 1] = _branch(self._nodes[position], taken)
        self._branches = list(stage.branches)
        self._fed = {port.name for port in graph.inputs}
        self._arguments: list[Tensor] = []
        self._origins: dict[str, Origin] = {}
        readers = (node for node in graph.all_nodes() if node.operator != "Shape")
        self._readers = Counter([*self._outputs, *(name for n in readers for name in n.inputs)])
        self.values: dict[str, Item] = {"": None}

    def _declare(self, arguments: Iterator[Any]) -> None:
        planner, sized = self._planner, []

        def take(pattern: Pattern) -> Tensor:
            array = next(arguments)
            self._arguments.append(planner.input(array, pattern.shape))
            if pattern.elements is not None:
                sized.append((self._arguments[-1], array, pattern.elements))
            return self._arguments[-1]

        for name, layout in self._stage.values:
            if isinstance(name, int):
                planner.plan.answers[name] = unflatten(layout, take)
            else:
                self.values[name] = unflatten(layout, take)
        for tensor, array, elements in sized:
            sizes = tensor.buffer.sizes = np.empty(array.size, object)
            for position, (index, value) in enumerate(np.ndenumerate(array)):
                element: Size | str = elements[position]
                if isinstance(element, str):
                    loaded = known.input_element(tensor, index, int(value))
                    shared = planner.named.setdefault((element, int(value)), loaded)
                    element = shared if shared == loaded else loaded
                sizes[position] = element

    def _get(self, name: str) -> Item:
        if name not in self.values:
            self.values[name] = known.from_constant(self._constants[name])
        return self.values[name]

    def _fixed(self, position: int) -> tuple[list[Node], set[str]]:
        """The earlier nodes that only depend on constants, and all such values.

        Each stage plans those anew, and so folds them, instead of being passed their results.
        """
        nodes, names = [], {"", *self._constants} - self._fed
        for node in self._nodes[:position]:
            if names.issuperset(node.inputs) and registry.find(node.operator).pure:
                names.update(node.outputs)
                nodes.append(node)
        return nodes, names

    def _lower(self, node: Node) -> None:
        operator = registry.find(node.operator)
        extra = {"outputs": len(node.outputs)} if operator.counts_outputs else {}
        inputs = [self._get(name) for name in node.inputs]
        operator.check_kinds(inputs)
        made = operator.lower(*inputs, **node.attributes, **extra)
        results = made if isinstance(made, tuple) else (made,)
        if any(node.outputs[len(results) :]):
            raise InvalidInputError(f"it has {len(node.outputs)} outputs, but makes {len(results)}")
        results = self._recognise(node, results)
        self.values.update((n, r) for n, r in zip(node.outputs, results, strict=False) if n)

    def _origin(self, name: str) -> Origin | None:
        item = self.values[name]
        return self._origins.setdefault(name, Origin(item)) if isinstance(item, Tensor) else None

    def _recognise(self, node: Node, results: tuple[Item, ...]) -> tuple[Item, ...]:
        """Note where the first result comes from, and let a pattern replace the results."""
        inputs = [origin for origin in map(self._origin, node.inputs) if origin is not None]
        first, name = results[0], node.outputs[0]
        if not (self._planner.plan.optimise and name and isinstance(first, Tensor)):
            return results
        origin = Origin(first, node.operator, inputs, node.attributes, self._readers[name])
        if inputs and inputs[0].tensor is first:  # it changed nothing
            origin = inputs[0]
            origin.readers += self._readers[name] - 1
        else:
            for rule in RULES.get(node.operator, ()):
                if better := rule(origin):
                    results, origin = better, Origin(better[0])
                    break
        self._origins[name] = origin
        return results

    def plan(self, arguments: Sequence[Any]) -> tuple[Program, Continuation | None]:
        plan, position = self._planner.plan, self._stage.position
        self._declare(iter(arguments))
        answers, plan.answers = plan.answers, {}
        try:
            wanted = {*self._outputs, *(name for n in self._nodes[position:] for name in n.inputs)}
            for node in _needed(self._fixed(position)[0], wanted):
                plan.label = node.label
                self._lower(node)
            plan.answers = answers
            while position < len(self._nodes):
                node = self._nodes[position]
                plan.label, plan.questions = node.label, 0
                if node.operator == "If":
                    taken = bool(known.scalar(self._get(node.inputs[0]), "the condition"))
                    self._nodes[position : position + 1] = _branch(node, taken)
                    self._branches.append((position, taken))
                else:
                    self._lower(node)
                    position += 1
                plan.answers = {}
        except Pause as pause:
            return self._pause(position, pause)
        except LanewiseError as error:
            raise type(error)(f"{plan.label}: {error}") from None
        plan.label = ""
        results = [self._get(name) for name in self._outputs]
        if all(isinstance(result, Tensor) for result in results):
            return self._planner.finish(list(flatten(results))), None
        tensors = [tensor for tensor in flatten(results) if tensor is not None]
        picks = tuple(range(len(arguments), len(arguments) + len(tensors)))
        return self._planner.finish(tensors), Continuation(picks, layout_of(results))

    def _pause(self, position: int, pause: Pause) -> tuple[Program, Continuation]:
        plan, fixed = self._planner.plan, self._fixed(position)[1]
        later = [name for node in self._nodes[position:] for name in node.inputs] + self._outputs
        alive: dict[str | int, Item] = {
            name: self.values[name] for name in later if name in self.values and name not in fixed
        }
        alive.update(plan.answers.items())
        places = {tensor.key: number for number, tensor in enumerate(self._arguments)}
        outputs: list[Tensor] = []
        picks: list[int] = []
        names: dict[object, str] = {}

        def name_of(size: Size) -> int | str:
            return (
                names.setdefault(key_of(size), f"s{len(names)}") if isinstance(size, Dim) else size
            )

        def describe(item: Item) -> Layout:
            if not isinstance(item, Tensor):
                return None if item is None else tuple(map(describe, item))
            if item.key not in places:
                places[item.key] = len(self._arguments) + len(outputs)
                outputs.append(item)
            picks.append(places[item.key])
            sizes = known.sizes_at_hand(item)
            elements = None if sizes is None else tuple(map(name_of, sizes))
            return Pattern(tuple(map(name_of, item.shape)), elements)

        question = describe(pause.item)
        stage = Stage(
            tuple((n, describe(v)) for n, v in alive.items()), position, tuple(self._branches)
        )
        then = Continuation(
            tuple(picks), question, stage, plan.questions, pause.function, plan.label
        )
        return self._planner.finish(outputs), then
