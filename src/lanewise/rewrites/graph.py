"""The operator graph: each operation with its traced inputs and outputs, and their readers."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lanewise.graph import known
from lanewise.graph.known import Item
from lanewise.graph.plan import Step, current
from lanewise.graph.tensor import Tensor
from lanewise.model.graph import Node
from lanewise.ops import registry

# An operator by its registered name, or any function of tensors.
Operator: TypeAlias = str | Callable[..., Any]

_ONLY_MEASURE = "Shape", "Size", "tflite.SHAPE", "tflite.RANK"  # so they are no readers


@dataclass(eq=False, repr=False)
class Edge:
    """A value between operations. Its item tells its dtype and shape, and if it is a constant."""

    item: Item
    producer: Operation | None = None
    name: str = ""  # in the model; what a rewrite makes has none
    readers: dict[tuple[Operation, int], None] = field(default_factory=dict)  # and which input

    @property
    def tensor(self) -> Tensor:
        assert isinstance(self.item, Tensor)
        return self.item

    @property
    def is_constant(self) -> bool:
        return isinstance(self.item, Tensor) and known.is_constant(self.item)

    @property
    def number(self) -> float | None:
        """Its value, if it is a single constant."""
        single = self.is_constant and self.tensor.size == 1 and self.tensor.dtype.kind != "string"
        return float(known.array(self.tensor).flat[0]) if single else None

    @property
    def operator(self) -> Operator:
        return self.producer.operator if self.producer else ""


@dataclass(eq=False, repr=False)
class Operation:
    """A node that has been traced. An input that is left out is an edge whose item is None."""

    operator: Operator
    inputs: list[Edge]
    attributes: Mapping[str, Any]
    label: str
    position: tuple[int, ...]  # sorts after the producers of its inputs
    answers: dict[int, Any] = field(default_factory=dict)  # see `Plan.answers`
    outputs: list[Edge] = field(default_factory=list)
    # What tracing it added to the plan, and the items that those steps read.
    steps: list[Step] = field(default_factory=list)
    traced_on: list[Item] = field(default_factory=list)

    @property
    def output(self) -> Edge:
        return self.outputs[0]

    def trace(self, outputs: int) -> tuple[Item, ...]:
        """Call the operator on the items that its inputs have now."""
        plan = current()
        outer = plan.steps, plan.label, plan.questions, plan.answers
        plan.steps, plan.label, plan.questions, plan.answers = [], self.label, 0, self.answers
        self.steps, self.traced_on = plan.steps, [edge.item for edge in self.inputs]
        try:
            return registry.call(self.operator, self.traced_on, self.attributes, outputs)
        finally:
            plan.steps, plan.label, plan.questions, plan.answers = outer


class OperatorGraph:
    """`makers` has the model's node for each name, also for the edges that come from outside."""

    def __init__(self, makers: Mapping[str, Node]) -> None:
        self.makers = makers
        self.results = Operation("", [], {}, "", ())  # reads what leaves the graph
        self._operations: dict[Operator, dict[Operation, None]] = defaultdict(dict)
        self.changes = 0
        self._numbers = itertools.count()
        self._root: Operation | None = None
        self._applied: list[Operation] = []

    def operations(self, operators: Iterable[Operator] | None = None) -> list[Operation]:
        """All of them, or those of these operators, in an order in which they can run."""
        groups = map(self._operations.get, self._operations if operators is None else operators)
        found = (operation for group in groups if group for operation in group)
        return sorted(found, key=lambda operation: operation.position)

    def __contains__(self, operation: Operation) -> bool:
        return operation in self._operations[operation.operator]

    def add(
        self,
        operator: Operator,
        inputs: Sequence[Edge],
        attributes: Mapping[str, Any],
        label: str,
        *,
        outputs: int = 1,
        answers: dict[int, Any] | None = None,
    ) -> list[Edge]:
        """Trace an operation: at the end of the graph or, in a rewrite, in place of its root."""
        position = (*(self._root.position if self._root else ()), next(self._numbers))
        operation = Operation(operator, list(inputs), attributes, label, position, answers or {})
        items = operation.trace(outputs)
        if inputs and not operation.steps and len(items[:outputs]) == 1:
            given, made = inputs[0].item, items[0]
            if isinstance(given, Tensor) and isinstance(made, Tensor) and given.key == made.key:
                return [inputs[0]]  # it changes nothing
        if operator in _ONLY_MEASURE:
            operation.inputs, operation.traced_on = [], []
        operation.outputs = [Edge(item, operation) for item in items[:outputs]]
        self._connect(operation)
        self._operations[operator][operation] = None
        self._applied.append(operation)
        return operation.outputs

    def _connect(self, operation: Operation) -> None:
        for number, edge in enumerate(operation.inputs):
            edge.readers[operation, number] = None

    def finish(self, results: Sequence[Edge]) -> None:
        """Keep only what these edges need."""
        self.results.inputs = list(results)
        self._connect(self.results)
        self._drop_unread(self.operations())

    def lower(self) -> list[Item]:
        """Add the steps of all operations to the plan, and give the items of the results."""
        for operation in self.operations():
            pairs = zip(operation.inputs, operation.traced_on, strict=True)
            if any(edge.item is not traced for edge, traced in pairs):
                items = operation.trace(len(operation.outputs))
                for edge, item in zip(operation.outputs, items, strict=False):
                    edge.item = item
            current().steps += operation.steps
        return [edge.item for edge in self.results.inputs]

    def _drop_unread(self, pending: list[Operation]) -> None:
        while pending:
            operation = pending.pop()
            if operation in self and not any(edge.readers for edge in operation.outputs):
                del self._operations[operation.operator][operation]
                for number, edge in enumerate(operation.inputs):
                    del edge.readers[operation, number]
                    pending += [edge.producer] if edge.producer else []

    def redirect(self, reader: Operation, number: int, new: Edge) -> None:
        """Make one input of `reader` read another edge."""
        old, reader.inputs[number] = reader.inputs[number], new
        self.changes += 1
        del old.readers[reader, number]
        new.readers[reader, number] = None
        if old.producer:
            self._applied.append(old.producer)

    def replace(self, old: Edge, new: Edge) -> None:
        new.name = new.name or old.name
        for reader, number in list(old.readers) if new is not old else ():
            self.redirect(reader, number, new)

    @contextmanager
    def rewriting(self, root: Operation) -> Iterator[None]:
        """The scope of `apply`. At its end, whatever nothing reads any more is dropped."""
        self._root, self._applied = root, []
        token = _rewriting.set(self)
        try:
            yield
        finally:
            _rewriting.reset(token)
            self._root = None
            self._drop_unread(self._applied)

    def apply(
        self, operator: Operator, inputs: Sequence[Edge], attributes: Mapping[str, Any], count: int
    ) -> list[Edge]:
        assert self._root is not None
        return self.add(operator, inputs, attributes, self._root.label, outputs=count)


_rewriting: ContextVar[OperatorGraph] = ContextVar("rewriting")
current_graph = _rewriting.get


def apply_for(
    outputs: int, operator: Operator, /, *inputs: Edge | Tensor | None, **attributes: Any
) -> list[Edge]:
    """In a rewrite, add an operation. A tensor among the inputs must be a constant."""
    edges = [x if isinstance(x, Edge) else Edge(x) for x in inputs]
    return current_graph().apply(operator, edges, attributes, outputs)


def apply(operator: Operator, /, *inputs: Edge | Tensor | None, **attributes: Any) -> Edge:
    """The same for an operation with one output."""
    return apply_for(1, operator, *inputs, **attributes)[0]


def reapply(operation: Operation, *inputs: Edge | Tensor | None, **attributes: Any) -> Edge:
    """The first output of `operation` with other first inputs, or other attributes."""
    arguments = *inputs, *operation.inputs[len(inputs) :]
    return apply(operation.operator, *arguments, **{**operation.attributes, **attributes})
