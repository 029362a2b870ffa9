"""Patterns over the operator graph, and the rules that are made of them.

A pattern matches an edge. `op("Sqrt", x)` matches the first output of a Sqrt whose first input
matches `x`; `+ - * /` stand for Add, Sub, Mul and Div; `a | b` matches either, and `a & b` both. A
name that occurs twice stands for the same edge.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lanewise.errors import InvalidInputError
from lanewise.graph.dims import hint
from lanewise.graph.tensor import Tensor
from lanewise.rewrites.graph import Edge, Operation, Operator, OperatorGraph

Found: TypeAlias = dict[str, Edge]

_COMMUTATIVE = {"Add", "Mul", "Equal", "Max", "Min"}


@dataclass(frozen=True)
class Pattern:
    matches: Callable[[Edge, Found], Iterator[Found]]  # each way to extend what has been found
    operators: frozenset[Operator] | None = None  # that can make its edge; None stands for all

    def such_that(self, test: Callable[[Edge], object]) -> Pattern:
        def matches(edge: Edge, found: Found) -> Iterator[Found]:
            return (more for more in self.matches(edge, found) if test(edge))

        return Pattern(matches, self.operators)

    def named(self, name: str) -> Pattern:
        def matches(edge: Edge, found: Found) -> Iterator[Found]:
            if found.get(name, edge) is edge:
                yield from self.matches(edge, found | {name: edge})

        return Pattern(matches, self.operators)

    def agreeing(self, name: str, key: Callable[[Edge], object]) -> Pattern:
        """The first edge gets the name, and later ones must have its key."""

        def matches(edge: Edge, found: Found) -> Iterator[Found]:
            for more in self.matches(edge, found):
                if name not in more or key(more[name]) == key(edge):
                    yield {name: edge} | more

        return Pattern(matches, self.operators)

    def beside(self, name: str, test: Callable[[Edge, Edge], object]) -> Pattern:
        """`such_that`, for a test that also takes the edge of this name."""

        def matches(edge: Edge, found: Found) -> Iterator[Found]:
            return (more for more in self.matches(edge, found) if test(edge, more[name]))

        return Pattern(matches, self.operators)

    def behind(self, skip: Callable[[Edge], Edge]) -> Pattern:
        """Matched at the edge that `skip` leads to."""
        return Pattern(lambda edge, found: self.matches(skip(edge), found))

    @property
    def unshared(self) -> Pattern:
        """With one reader, so that a rewrite leaves none."""
        return self.such_that(lambda edge: len(edge.readers) == 1)

    def __or__(self, other: Pattern) -> Pattern:
        def matches(edge: Edge, found: Found) -> Iterator[Found]:
            yield from self.matches(edge, found)
            yield from other.matches(edge, found)

        both = self.operators and other.operators and self.operators | other.operators
        return Pattern(matches, both)

    def __and__(self, other: Pattern) -> Pattern:
        def matches(edge: Edge, found: Found) -> Iterator[Found]:
            for more in self.matches(edge, found):
                yield from other.matches(edge, more)

        return Pattern(matches, self.operators)

    def __add__(self, other: Pattern) -> Pattern:
        return op("Add", self, other)

    def __sub__(self, other: Pattern) -> Pattern:
        return op("Sub", self, other)

    def __mul__(self, other: Pattern) -> Pattern:
        return op("Mul", self, other)

    def __truediv__(self, other: Pattern) -> Pattern:
        return op("Div", self, other)


ANYTHING = Pattern(lambda _, found: iter([found]))
_TENSOR = ANYTHING.such_that(lambda edge: isinstance(edge.item, Tensor))


def tensor(name: str) -> Pattern:
    return _TENSOR.named(name)


def constant(name: str) -> Pattern:
    return tensor(name).such_that(lambda edge: edge.is_constant)


def number(name: str) -> Pattern:
    """A constant with one element."""
    return tensor(name).such_that(lambda edge: edge.number is not None)


def equal_to(value: float) -> Pattern:
    return ANYTHING.such_that(lambda edge: edge.number == value)


def op(operators: Operator | Collection[Operator], *inputs: Pattern, **attributes: Any) -> Pattern:
    """Later inputs may be anything. An attribute must be as given, or else left out."""
    names = frozenset(
        [operators] if isinstance(operators, str) or callable(operators) else operators
    )

    def each(edges: Sequence[Edge], found: Found, first: int = 0) -> Iterator[Found]:
        if first == len(inputs):
            yield found
            return
        for more in inputs[first].matches(edges[first], found):
            yield from each(edges, more, first + 1)

    def matches(edge: Edge, found: Found) -> Iterator[Found]:
        made = edge.producer
        if not (made and made.operator in names and made.output is edge):
            return
        agrees = all(made.attributes.get(key, value) == value for key, value in attributes.items())
        if agrees and len(made.inputs) >= len(inputs):
            if made.operator not in _COMMUTATIVE or not inputs:
                yield from each(made.inputs, found)
            elif len(made.inputs) == 2:
                yield from each(made.inputs, found)
                yield from each(made.inputs[::-1], found)

    return Pattern(matches, names)


def match(pattern: Pattern, edge: Edge) -> Found | None:
    """What the first match found."""
    return next(pattern.matches(edge, {}), None)


def _fits(new: Edge, old: Edge) -> bool:
    """Broadcasting may give a pattern's result more axes, or longer ones, than its parts have."""
    a, b = new.tensor, old.tensor
    alike = a.dtype is b.dtype and list(map(hint, a.shape)) == list(map(hint, b.shape))
    return alike and a.shape == b.shape


@dataclass(frozen=True)
class Rule:
    pattern: Pattern
    function: Callable[..., Edge | Sequence[Edge] | None]
    decides_meaning: bool

    @property
    def name(self) -> str:
        return self.function.__name__

    def rewrite(self, graph: OperatorGraph) -> None:
        roots = graph.operations(self.pattern.operators)
        wanted = inspect.signature(self.function).parameters if roots else ()
        for root in roots:
            if root.outputs and root.inputs and root in graph:
                for found in self.pattern.matches(root.output, {}):
                    if self._replaces(graph, root, {n: found[n] for n in wanted if n in found}):
                        break

    def _replaces(self, graph: OperatorGraph, root: Operation, found: Found) -> bool:
        with graph.rewriting(root):
            try:
                made = self.function(root, **found)
            except InvalidInputError:  # the model's own nodes took these shapes, so they can stay
                if self.decides_meaning:
                    raise
                return False
            pairs = list(
                zip(root.outputs, [made] if isinstance(made, Edge) else made or (), strict=False)
            )
            if not (pairs and all(new is old or _fits(new, old) for old, new in pairs)):
                return False
            for old, new in pairs:
                graph.replace(old, new)
            return True


def rule(
    pattern: Pattern, *, decides_meaning: bool = False
) -> Callable[[Callable[..., Any]], Rule]:
    """Make a rule of a function that is given the matched operation, and edges by their names.

    It returns what takes the place of the operation's outputs, or None to leave them. A result of
    another dtype or shape leaves them too, as does an operator that refuses its inputs. A rule
    that `decides_meaning` applies even where nothing is optimised.
    """
    return lambda function: Rule(pattern, function, decides_meaning)
