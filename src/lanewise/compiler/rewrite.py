"""Applies the ordered list of rules to an operator graph, and can show what each one did."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from lanewise.graph.plan import current
from lanewise.rewrites.graph import Edge, OperatorGraph
from lanewise.rewrites.order import RULES

TRACED = "trace"


class Line(NamedTuple):
    node: str  # the model's, which the operation comes from
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Listing(NamedTuple):
    after: str  # `TRACED`, or the name of a rule that changed the graph
    lines: list[Line]


_listings: ContextVar[list[Listing] | None] = ContextVar("listings", default=None)


@contextmanager
def listing() -> Iterator[list[Listing]]:
    """Collects each graph that is planned in this scope: as traced, and after each change."""
    collected: list[Listing] = []
    token = _listings.set(collected)
    try:
        yield collected
    finally:
        _listings.reset(token)


def _lines(graph: OperatorGraph, unnamed: dict[Edge, str]) -> list[Line]:
    def name(edge: Edge) -> str:
        return (
            "" if edge.item is None else edge.name or unnamed.setdefault(edge, f"%{len(unnamed)}")
        )

    return [
        Line(
            operation.label,
            getattr(operation.operator, "__name__", str(operation.operator)),
            tuple(map(name, operation.inputs)),
            tuple(f"{name(edge)}: {edge.item}" for edge in operation.outputs),
        )
        for operation in graph.operations()
    ]


def rewrite(graph: OperatorGraph) -> None:
    listings, unnamed = _listings.get(), dict[Edge, str]()
    if listings is not None:
        listings.append(Listing(TRACED, _lines(graph, unnamed)))
    for rule in RULES:
        if rule.decides_meaning or current().optimise:
            before = graph.changes
            rule.rewrite(graph)
            if listings is not None and graph.changes > before:
                listings.append(Listing(rule.name, _lines(graph, unnamed)))
