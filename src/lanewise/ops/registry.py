"""The table of operators.

An operator is a function: its inputs are positional (None if left out), its attributes are
keywords, and it returns a tensor or a tuple of them. If it has a keyword `outputs`, that receives
how many outputs the node has.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

from lanewise import extensions, ops
from lanewise.errors import InvalidModelError, UnsupportedError, printable
from lanewise.model.graph import Graph, Node
from lanewise.ops.attributes import check_call

Lowering = TypeVar("Lowering", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    lower: Callable[..., Any]
    pure: bool  # constant inputs give constant outputs, without running anything on the host

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.lower)

    @cached_property
    def _annotations(self) -> list[str]:
        parameters = self.signature.parameters.values()
        return [str(p.annotation) for p in parameters if p.kind < p.KEYWORD_ONLY]

    def check_kinds(self, inputs: Sequence[object]) -> None:
        """Refuse a tensor, sequence or absent input where its annotation allows none."""
        for position, item in enumerate(inputs):
            note = self._annotations[min(position, len(self._annotations) - 1)]
            if item is None:
                kind, fits = "missing", "None" in note
            elif isinstance(item, list):
                kind, fits = "a sequence", note.startswith("list[")
            else:
                kind, fits = "a tensor", not note.startswith("list[")
            if not (fits or "Item" in note):
                raise InvalidModelError(f"input {position} is {kind}, which it cannot take")

    @property
    def counts_outputs(self) -> bool:
        return "outputs" in self.signature.parameters


_operators: dict[str, Operator] = {}


def operator(*names: str, pure: bool = True) -> Callable[[Lowering], Lowering]:
    def register(lower: Lowering) -> Lowering:
        extensions.note_registration(*names)
        for name in names:
            assert name not in _operators, name
            _operators[name] = Operator(lower, pure)
        return lower

    return register


@cache
def operators() -> dict[str, Operator]:
    for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        importlib.import_module(module.name)
    return _operators


def find(name: str) -> Operator:
    return operators()[name]


def check(graph: Graph) -> None:
    """Refuse a graph with unknown operators, all listed, or with nodes that fit no operator."""
    nodes = [node for node in graph.all_nodes() if node.operator != "If"]
    if unknown := sorted({node.operator for node in nodes} - operators().keys()):
        raise UnsupportedError(f"unsupported operators: {printable(', '.join(unknown))}")
    for node in nodes:
        _check_node(node, find(node.operator))


def _check_node(node: Node, found: Operator) -> None:
    extra = {"outputs": len(node.outputs)} if found.counts_outputs else {}
    try:
        check_call(found.signature, node.inputs, {**node.attributes, **extra})
    except InvalidModelError as error:
        raise InvalidModelError(f"{node.label}: {error}") from None
