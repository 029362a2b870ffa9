"""The nodes that a run goes through, once it is known which way its If nodes go.

What is worked out here serves all the stages on a route, so each costs only its own nodes.
"""

import weakref
from collections.abc import Collection, Container, Sequence

from lanewise.model.graph import Graph, Node
from lanewise.ops import registry

Branches = Sequence[tuple[int, bool]]  # the position of each If, and which way it went


def branch(node: Node, taken: bool) -> list[Node]:
    """The nodes that take the place of an If."""
    graph: Graph = node.attributes["then_branch" if taken else "else_branch"]
    pairs = zip(graph.outputs, node.outputs, strict=True)
    return [
        *graph.nodes,
        *(Node("Identity", (p.name,), (name,), {}, node.label) for p, name in pairs),
    ]


def _needed(graph: Graph) -> list[Node]:
    wanted, kept = {port.name for port in graph.outputs}, []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]


class Route:
    def __init__(self, graph: Graph, constants: Collection[str], branches: Branches) -> None:
        self.branches, self.nodes = tuple(branches), _needed(graph)
        for position, taken in branches:
            self.nodes[position : position + 1] = branch(self.nodes[position], taken)
        self.makers = {name: node for node in graph.all_nodes() for name in node.outputs}
        outputs = [port.name for port in graph.outputs]
        self._last_use = {name: at for at, node in enumerate(self.nodes) for name in node.inputs}
        self._last_use |= dict.fromkeys(outputs, len(self.nodes))
        # The values that only depend on constants, and the positions of those that nodes make.
        self._fixed = {"", *constants} - {port.name for port in graph.inputs}
        self._made_at: dict[str, int] = {}
        for position, node in enumerate(self.nodes):
            is_fixed = node.operator != "If" and self._fixed.issuperset(node.inputs)
            if is_fixed and registry.find(node.operator).pure:
                self._fixed.update(node.outputs)
                self._made_at |= dict.fromkeys(filter(None, node.outputs), position)

    def is_passed_on(self, name: str, position: int) -> bool:
        """Whether a stage that starts at `position` is given this value."""
        return self._last_use.get(name, -1) >= position and name not in self._fixed

    def fixed_makers(self, name: str, at_hand: Container[str]) -> list[Node]:
        """The nodes that make a fixed value from constants and the values at hand, in order."""
        positions, pending = set(), [name]
        while pending:
            if (position := self._made_at[pending.pop()]) not in positions:
                positions.add(position)
                inputs = self.nodes[position].inputs
                pending += (n for n in inputs if n in self._made_at and n not in at_hand)
        return [self.nodes[position] for position in sorted(positions)]


_latest: weakref.WeakKeyDictionary[Graph, Route] = weakref.WeakKeyDictionary()


def find(graph: Graph, constants: Collection[str], branches: Branches) -> Route:
    route = _latest.get(graph)
    if route is None or route.branches != tuple(branches):
        route = _latest[graph] = Route(graph, constants, branches)
    return route
