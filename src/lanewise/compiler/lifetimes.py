"""Which values each place in a model's flow still needs, and the registers that hold them.

This is worked out once for all of a graph's blocks, so that each costs only its own nodes.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterator

from lanewise import extensions
from lanewise.compiler.flow import (
    Append,
    Assign,
    Branch,
    Instruction,
    Jump,
    Return,
    flattened,
    is_pure,
)
from lanewise.model.graph import Graph, Node

MOST_ANSWERS = 256  # tensors that one node's questions and their answers hold


def _reads(instruction: Instruction) -> tuple[str, ...]:
    match instruction:
        case Append(rows, row):
            return rows, row
        case Branch():
            return (instruction.condition,)
        case Jump():
            return ()
    return instruction.inputs


class Flow:
    """A value has a register, and the table of a sequence has a second one.

    The inputs' registers are the first, in order, and those of their tables follow.
    """

    def __init__(self, graph: Graph, constants: Collection[str]) -> None:
        self.graph, (self.instructions, loops) = graph, flattened(graph, constants)
        nodes = [node for node in self.instructions if isinstance(node, Node)]
        self.makers = {name: node for node in nodes for name in node.outputs if name}
        operators = {node.operator for node in nodes if isinstance(node.operator, str)}
        self.takes_sequences = any(port.containers for port in graph.inputs)
        makes_sequences = any("Sequence" in name for name in operators)
        self.has_sequences = (
            self.takes_sequences or makes_sequences or extensions.may_shape(operators)
        )
        # Values that only depend on constants have no register: each block plans those it needs.
        self._born = dict.fromkeys((port.name for port in graph.inputs), -1)
        self._fixed = {"", *constants} - self._born.keys()
        self._fixed_at: dict[str, int] = {}
        self._find_births(loops)
        self._last = self._last_uses(loops)
        self._dying: dict[int, list[str]] = defaultdict(list)
        for name in self._born:
            self._dying[self._last.get(name, -1)].append(name)
        inputs, others = len(graph.inputs), len(self._born) - len(graph.inputs)
        self.registers = {
            name: n if n < inputs else inputs + n for n, name in enumerate(self._born)
        }
        self.tables = {
            name: n + (inputs if n < inputs else others) for name, n in self.registers.items()
        }
        self.first_answer = 2 * inputs + others * (1 + self.has_sequences)

    def _find_births(self, loops: list[range]) -> None:
        innermost = {position: body for body in reversed(loops) for position in body}
        for position, instruction in enumerate(self.instructions):
            if isinstance(instruction, Append):
                self._born[instruction.rows] = innermost[position].start - 1
            elif isinstance(instruction, Node | Assign):
                names = [name for name in instruction.outputs if name]
                is_node = isinstance(instruction, Node) and is_pure(instruction)
                if is_node and self._fixed.issuperset(instruction.inputs):
                    self._fixed.update(names)
                    self._fixed_at |= dict.fromkeys(names, position)
                else:
                    self._born |= {name: position for name in names if name not in self._born}

    def _last_uses(self, loops: list[range]) -> dict[str, int]:
        around: dict[int, list[range]] = defaultdict(list)  # from the outermost loop in
        for body in reversed(loops):
            for position in body:
                around[position].append(body)
        last: dict[str, int] = {}
        for position, instruction in enumerate(self.instructions):
            for name in _reads(instruction):
                # A loop needs what it is given until its end, but for the values that it renews.
                ends = (
                    body[-1]
                    for body in around.get(position, ())
                    if self._born.get(name, body.start) < body.start
                    and name not in getattr(self.instructions[body[-2]], "outputs", ())
                )
                last[name] = max(next(ends, position), last.get(name, -1))
        return last

    def is_fixed(self, name: str) -> bool:
        return name in self._fixed

    def fixed_makers(self, name: str, at_hand: Container[str]) -> list[Node]:
        """The nodes that make a fixed value from constants and the values at hand, in order."""
        nodes: dict[int, Node] = {}
        pending = [name]
        while pending:
            if (position := self._fixed_at[made := pending.pop()]) not in nodes:
                nodes[position] = self.makers[made]
                inputs = nodes[position].inputs
                pending += (n for n in inputs if n in self._fixed_at and n not in at_hand)
        return [nodes[position] for position in sorted(nodes)]

    def is_live(self, name: str, position: int) -> bool:
        """Whether a block that starts at `position` may need this value's register."""
        return self._born.get(name, position) < position <= self._last.get(name, -1)

    def dying(self, start: int, stop: int, target: int) -> Iterator[str]:
        """The values from before `start` that are last read before `stop`, and dead at `target`."""
        for position in range(start, stop):
            for name in self._dying.get(position, ()):
                if self._born[name] < start and not self.is_live(name, target):
                    yield name

    def only_returns(self, position: int) -> bool:
        """Whether nothing is computed from here on."""
        while isinstance(instruction := self.instructions[position], Assign | Jump):
            if isinstance(instruction, Jump) and instruction.branch is None:
                return False
            position = instruction.target if isinstance(instruction, Jump) else position + 1
        return isinstance(instruction, Return)
