"""Plans a graph as programs. One is enough unless a shape or a branch depends on computed data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lanewise.compiler import branches as routes
from lanewise.compiler.program import Program
from lanewise.compiler.stages import Continuation, Layout, Pattern, Stage, layout_of, unflatten
from lanewise.errors import InvalidInputError, LanewiseError, LimitError
from lanewise.graph import compute, known
from lanewise.graph.dims import LARGEST_SIZE, Dim, Size, hint, key_of
from lanewise.graph.known import Item, Pause
from lanewise.graph.operands import flatten
from lanewise.graph.tensor import Tensor
from lanewise.model.constants import Constant
from lanewise.model.graph import Graph, Node
from lanewise.model.limits import MOST_RANK
from lanewise.ops import registry
from lanewise.ops.patterns import RULES, Origin
from lanewise.runtime.planner import Planner


def _check_size(item: Item) -> None:
    """Views cost no memory, so the memory limit alone does not bound them."""
    for tensor in filter(None, flatten(item)):
        if tensor.rank > MOST_RANK:
            raise LimitError(f"a tensor has rank {tensor.rank}, but the limit is {MOST_RANK}")
        if math.prod(hint(size) or 1 for size in tensor.shape) > LARGEST_SIZE:
            raise LimitError(f"{tensor} is past the limit of {LARGEST_SIZE:,} elements")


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
        self._origins: dict[str, Origin] = {}
        self.values: dict[str, Item] = {"": None}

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
            if name in self._constants:
                self.values[name] = known.from_constant(self._constants[name])
            else:
                self._lower_again(self._route.makers(name, self.values))
        return self.values[name]

    def _lower_again(self, nodes: Sequence[Node]) -> None:
        """Each stage plans the fixed values that it needs anew, and so folds them."""
        plan = self._planner.plan
        outer, plan.answers = (plan.label, plan.questions, plan.answers), {}
        for node in nodes:
            plan.label = node.label
            self._lower(node)
        plan.label, plan.questions, plan.answers = outer

    def _lower(self, node: Node) -> None:
        operator = registry.find(node.operator)
        extra = {"outputs": len(node.outputs)} if operator.counts_outputs else {}
        inputs = [self._get(name) for name in node.inputs]
        operator.check_kinds(inputs)
        _check_size(inputs)
        made = operator.lower(*inputs, **{**node.attributes, **extra})
        results = made if isinstance(made, tuple) else (made,)
        if any(node.outputs[len(results) :]):
            raise InvalidInputError(f"it has {len(node.outputs)} outputs, but makes {len(results)}")
        _check_size([*results])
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
        origin = Origin(first, node.operator, inputs, node.attributes, self._route.readers[name])
        if inputs and inputs[0].tensor is first:  # it changed nothing
            origin = inputs[0]
            origin.readers += self._route.readers[name] - 1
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
        nodes = self._route.nodes[position:][::-1]
        try:
            while nodes:
                node = nodes.pop()
                plan.label, plan.questions = node.label, 0
                if node.operator == "If":
                    taken = bool(known.scalar(self._get(node.inputs[0]), "the condition"))
                    nodes += routes.branch(node, taken)[::-1]
                    self._branches.append((position, taken))
                else:
                    self._lower(node)
                    position += 1
                plan.answers = {}
            results = [self._get(name) for name in self._outputs]
        except Pause as pause:
            return self._pause(position, pause)
        except LanewiseError as error:
            raise type(error)(f"{plan.label}: {error}") from None
        plan.label = ""
        if all(isinstance(result, Tensor) for result in results):
            return self._planner.finish(list(flatten(results))), None
        tensors = [tensor for tensor in flatten(results) if tensor is not None]
        picks = tuple(range(len(arguments), len(arguments) + len(tensors)))
        return self._planner.finish(tensors), Continuation(picks, layout_of(results))

    def _pause(self, position: int, pause: Pause) -> tuple[Program, Continuation]:
        plan, route = self._planner.plan, routes.find(self._graph, self._constants, self._branches)
        names_alive = sorted(name for name in self.values if route.is_passed_on(name, position))
        alive: dict[str | int, Item] = {name: self.values[name] for name in names_alive}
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

        question = describe(pause.item, as_it_lies=False)
        stage = Stage(
            tuple((n, describe(v)) for n, v in alive.items()), position, tuple(self._branches)
        )
        then = Continuation(
            tuple(picks), question, stage, plan.questions, pause.function, plan.label
        )
        return self._planner.finish(outputs), then
