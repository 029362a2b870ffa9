"""A model as the readers deliver it, whatever its file format.

Operators carry the names and the meaning of the newest ONNX opset; those of other origins have a
prefix, as in `com.microsoft.Gelu`. Value names are unique across a model and all its subgraphs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lanewise.dtypes import DType
from lanewise.model.constants import Constant


@dataclass(frozen=True)
class Port:
    """An input or output as the model declares it. A dimension is a size, a name or unknown."""

    name: str
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None
    containers: tuple[str, ...] = ()  # "optional", "sequence" and "map", outermost first
    key_dtype: DType | None = None  # of a map

    def axis_names(self, axis: int) -> list[str]:
        """What a user may call an axis. The last is the model's own name, if it has one."""
        declared = (self.shape or ())[axis]
        own = [declared] if isinstance(declared, str) and declared else []
        return [f"{self.name}:{axis}", *own]


@dataclass(frozen=True, eq=False)
class Node:
    """One operator. An input or output that is left out has the empty name.

    An attribute is a number, a string, a tuple of those, a `Constant` or a `Graph`. What a
    subgraph uses from around it is also listed at the end of its node's inputs and, except for
    the branches of an If, at the end of its own.
    """

    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    label: str = ""  # how messages name it: 'TopK node "pick"'


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    captures: int = 0  # how many of the last inputs are values from around a subgraph

    def outer_names(self) -> list[str]:
        """Those that it uses and does not define, once for each use."""
        made = (name for node in self.nodes for name in node.outputs)
        own = {"", *(port.name for port in self.inputs), *made}
        used = [name for node in self.nodes for name in node.inputs]
        return [name for name in (*used, *(p.name for p in self.outputs)) if name not in own]

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for attribute in node.attributes.values():
                if isinstance(attribute, Graph):
                    yield from attribute.all_nodes()


class Variable(NamedTuple):
    """A value that lasts from one run to the next."""

    name: str  # before a run: an overridable constant, which holds its first value
    updated: str  # after it


@dataclass(frozen=True, eq=False)
class Model:
    graph: Graph
    constants: Mapping[str, Constant]  # of subgraphs too
    overridable: tuple[Port, ...] = ()  # constants that a caller may feed instead
    metadata: Mapping[str, Any] = field(default_factory=dict)
    # The text behind its string constants (see `strings`), or None if it has no use for strings.
    strings: dict[int, str] | None = None
    file_bytes: int = 0  # with its data files
    key: str = ""  # stands for its content, if its plans are worth caching
    variables: tuple[Variable, ...] = ()
    name: str = ""  # of its file, for the log

    def stepping(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> Graph:
        """One run between these ports. After them it takes the variables that are not among the
        inputs, and gives the new values of all."""
        carried = {variable.name for variable in self.variables} - {port.name for port in inputs}
        before = (port for port in self.overridable if port.name in carried)
        after = (Port(variable.updated) for variable in self.variables)
        return Graph((*inputs, *before), (*outputs, *after), self.graph.nodes)
