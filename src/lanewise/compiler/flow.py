"""A graph with its subgraphs as one list of instructions, with jumps for its Ifs and loops."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, cast

from lanewise.errors import LanewiseError
from lanewise.model.graph import Graph, Node, Port
from lanewise.ops import registry
from lanewise.ops.attributes import check_call
from lanewise.ops.checks import expect
from lanewise.ops.onnx.control import dry_run, loops


class Assign(NamedTuple):
    """All at once. Unlike a node's outputs, the targets are given values in several places."""

    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    label: str


class Append(NamedTuple):
    """One more row of a scan output."""

    rows: str
    row: str
    label: str
    trips: str  # the loop's count and its condition, either of which may be ""
    condition: str


@dataclass(eq=False)
class Branch:
    condition: str
    label: str
    if_true: int = 0
    if_false: int = 0


@dataclass(eq=False)
class Jump:
    """To a place that has several ways in. Unless `branch` is decided, a block ends here."""

    branch: Branch | None
    label: str
    target: int = 0


class Return(NamedTuple):
    inputs: tuple[str, ...]
    label: str = "output"


Instruction: TypeAlias = Node | Assign | Append | Branch | Jump | Return


class _Carried(NamedTuple):
    """The names of a value that a loop carries."""

    first: str
    inside: str
    next: str
    last: str


def _needed(nodes: Sequence[Node], wanted: set[str]) -> list[Node]:
    """Those that `wanted` comes from. It is given all that they read."""
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]


def _counting_once(nodes: Sequence[Node]) -> Iterator[Node]:
    """Exporters repeat a NonZero for each use of a mask. Each would end a block with a size."""
    found: dict[tuple[str, ...], tuple[str, ...]] = {}
    for node in nodes:
        is_count = node.operator == "NonZero" and len(node.outputs) == 1 and not node.attributes
        first = found.setdefault(node.inputs, node.outputs) if is_count else node.outputs
        yield node if first == node.outputs else replace(node, operator="Identity", inputs=first)


def is_pure(node: Node) -> bool:
    if not isinstance(node.operator, str):
        return True
    return node.operator not in registry.CONTROL_FLOW and registry.find(node.operator).pure


def _for_each(listed: Sequence[int], count: int, name: str) -> Sequence[int]:
    expect(len(listed) in (0, count), f"{name} {list(listed)} must have {count} entries")
    return listed or [0] * count


def _check_body(body: Graph, inputs: int, outputs: int) -> None:
    own = len(body.inputs) - body.captures
    expect(
        (own, len(body.outputs)) == (inputs, outputs),
        f"its body must have {inputs} inputs and {outputs} outputs, "
        f"but has {own} and {len(body.outputs)}",
    )


class _Writer:
    def __init__(self, taken: Collection[str]) -> None:
        self.instructions: list[Instruction] = []
        self.loops: list[range] = []
        self._names = (name for n in itertools.count() if (name := f"flow {n}") not in taken)
        self._label = ""

    @property
    def _here(self) -> int:
        return len(self.instructions)

    def _fresh(self) -> str:
        return next(self._names)

    def _node(self, function: Any, *inputs: str, output: str = "", **attributes: Any) -> Node:
        """A node that the model does not have. Its operator may be a function of tensors."""
        outputs = (output or self._fresh(),)
        return Node(cast("str", function), inputs, outputs, attributes, self._label)

    def _call(self, function: Any, *inputs: str, output: str = "", **attributes: Any) -> str:
        self.instructions.append(node := self._node(function, *inputs, output=output, **attributes))
        return node.outputs[0]

    def _assign(self, pairs: Sequence[tuple[str, str]]) -> None:
        targets, sources = tuple(t for t, _ in pairs if t), tuple(s for t, s in pairs if t)
        self.instructions.append(Assign(targets, sources, self._label))

    def _jump(self, branch: Branch | None) -> Jump:
        self.instructions.append(jump := Jump(branch, self._label))
        return jump

    def nodes(self, nodes: Sequence[Node], wanted: Collection[str]) -> None:
        outer, read = self._label, set(wanted)
        for node in _counting_once(_needed(nodes, read)):
            if node.operator not in registry.CONTROL_FLOW:
                self.instructions.append(node)
                continue
            self._label = node.label
            write: Callable[..., None] = _WRITERS[node.operator]
            outputs = tuple(name if name in read else "" for name in node.outputs)
            try:
                check_call(inspect.signature(write), (self, node.inputs, outputs), node.attributes)
                write(self, node.inputs, outputs, **node.attributes)
            except LanewiseError as error:
                raise type(error)(f"{node.label}: {error}") from None
        self._label = outer

    def choose(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        *,
        then_branch: Graph,
        else_branch: Graph,
    ) -> None:
        self.instructions.append(branch := Branch(self._call(loops.truth, inputs[0]), self._label))
        starts, jumps = [], []
        for arm in (then_branch, else_branch):
            starts.append(self._here)
            pairs = [(name, port.name) for name, port in zip(outputs, arm.outputs, strict=True)]
            self.nodes(arm.nodes, [source for name, source in pairs if name])
            self._assign(pairs)
            jumps.append(self._jump(branch))
        branch.if_true, branch.if_false = starts
        jumps[0].target = jumps[1].target = self._here

    def _repeat(
        self,
        body: Sequence[Node],
        carried: Sequence[_Carried],
        scanned: Sequence[tuple[Port, str]],
        *,
        counter: str,
        trips: str,
        conditions: tuple[str, str] = ("", ""),
    ) -> None:
        """`scanned` pairs the body's outputs with the loop's. `conditions` are first and next."""
        scanned = [(port, name) for port, name in scanned if name]
        aliases = {n.outputs[0]: n.inputs[0] for n in body if n.operator == "Identity"}

        def is_unchanged(value: _Carried) -> bool:
            name = value.next
            while name in aliases:
                name = aliases[name]
            return name == value.inside

        # TFLite passes weights through its loops, and they must stay constants.
        unchanged = [value for value in carried if is_unchanged(value)]
        carried = [value for value in carried if not is_unchanged(value)]
        body = [*(self._node("Identity", v.first, output=v.inside) for v in unchanged), *body]
        results = [conditions[1], *(value.next for value in carried), *(p.name for p, _ in scanned)]
        body = _needed(body, read := {*filter(None, results)})
        zero = self._call(loops.literal, value=0)
        counting = [_Carried(zero, counter, self._fresh(), "")] if trips or counter in read else []
        changing = {value.inside for value in (*carried, *counting)}
        before, inside = list[Node](), list[Node]()
        for node in body:
            is_fixed = is_pure(node) and changing.isdisjoint(node.inputs)
            (before if is_fixed else inside).append(node)
            changing.update(() if is_fixed else filter(None, node.outputs))

        entry = Branch(self._call(loops.goes_on, zero, trips, conditions[0]), self._label)
        self.instructions.append(entry)
        entry.if_true = self._here
        self.instructions += before
        self._assign([(value.inside, value.first) for value in (*carried, *counting)])
        jump = self._jump(None)
        jump.target = head = self._here
        self.nodes(inside, results)
        rows = [self._fresh() for _ in scanned]
        for name, (port, _) in zip(rows, scanned, strict=True):
            row = self._call(loops.scan_row, port.name)
            self.instructions.append(Append(name, row, self._label, trips, conditions[1]))
        count = self._call(loops.successor, counter, output=counting[0].next) if counting else ""
        test = self._call(loops.goes_on, count, trips, conditions[1])
        # Under names of their own, since a value that goes round may be another's `inside`.
        finals = [self._call("Identity", value.next) for value in carried]
        self._assign([(value.inside, value.next) for value in (*carried, *counting)])
        self.instructions.append(Branch(test, self._label, head, self._here + 1))
        self.loops.append(range(head, self._here))
        lasts = [value.last for value in carried] + [name for _, name in scanned]
        self._assign([*zip(lasts, [*finals, *rows], strict=True)])
        jumps = [self._jump(None)]

        entry.if_false, none = self._here, [self._fresh() for _ in scanned]
        if scanned:
            made = {name for node in body for name in node.outputs} | changing
            given = {name: name for name in sorted(read - made)}
            given |= {value.inside: value.first for value in carried}
            how: dict[str, Any] = {
                "names": [*given],
                "counter": counter,
                "ports": [port for port, _ in scanned],
            }
            shapes = self._node(dry_run.no_rows, *given.values(), body=body, **how)
            self.instructions.append(replace(shapes, outputs=tuple(none)))
        self._assign([*zip(lasts, [*(value.first for value in carried), *none], strict=True)])
        jumps.append(self._jump(None))
        jumps[0].target = jumps[1].target = self._here
        for value in unchanged:
            if value.last:
                self._call("Identity", value.first, output=value.last)

    def loop(self, inputs: Sequence[str], outputs: Sequence[str], *, body: Graph) -> None:
        trips, condition, *values = *inputs, *[""] * (2 - len(inputs))
        count = len(values) - body.captures
        expect(
            0 <= count <= len(outputs), f"it carries {count} values, but has {len(outputs)} outputs"
        )
        _check_body(body, 2 + count, 1 + len(outputs))
        names = [port.name for port in body.inputs[2:]], [port.name for port in body.outputs[1:]]
        carried = [_Carried(*four) for four in zip(values[:count], *names, outputs, strict=False)]
        counter, holds, going = (
            self._fresh(),
            body.outputs[0].name,
            self._call(loops.literal, value=True),
        )
        is_tested = bool(condition) or not trips
        _needed(body.nodes, read := {*names[1]})
        if not is_tested and body.inputs[1].name in read:  # it is one more value that goes round
            carried.append(_Carried(going, going := self._fresh(), holds, ""))
        ports = (
            self._node(loops.as_declared, name, output=port.name, port=port)
            for name, port in zip((counter, going), body.inputs, strict=False)
        )
        nodes = [*ports, *body.nodes]
        self._repeat(
            nodes,
            carried,
            [*zip(body.outputs[1 + count :], outputs[count:], strict=True)],
            counter=counter,
            trips=trips and self._call(loops.trip_count, trips),
            conditions=(condition, holds) if is_tested else ("", ""),
        )

    def scan(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        *,
        body: Graph,
        num_scan_inputs: int,
        scan_input_axes: Sequence[int] = (),
        scan_input_directions: Sequence[int] = (),
        scan_output_axes: Sequence[int] = (),
        scan_output_directions: Sequence[int] = (),
        directions: Sequence[int] = (),
        batched: bool = False,
    ) -> None:
        own = inputs[batched : len(inputs) - body.captures]
        count = len(own) - num_scan_inputs
        expect(
            0 <= count <= min(len(outputs), len(own) - 1),
            f"it cannot scan {num_scan_inputs} inputs",
        )
        expect(all(own), "its inputs must be tensors")
        _check_body(body, len(own), len(outputs))
        if batched:
            self._scan_batch(inputs, outputs, body, count, directions)
            return
        names = [port.name for port in body.inputs], [port.name for port in body.outputs]
        carried = [_Carried(*four) for four in zip(own[:count], *names, outputs, strict=False)]
        axes = _for_each(scan_input_axes, num_scan_inputs, "scan_input_axes")
        backwards = _for_each(scan_input_directions, num_scan_inputs, "directions")
        counter, rows = self._fresh(), [name and self._fresh() for name in outputs[count:]]
        elements = (
            self._node(loops.scan_element, x, counter, output=name, axis=axis, backwards=back)
            for x, name, axis, back in zip(
                own[count:], names[0][count:], axes, backwards, strict=False
            )
        )
        trips = self._call(loops.scan_length, *own[count:], axes=axes)
        scanned = [*zip(body.outputs[count:], rows, strict=True)]
        self._repeat([*elements, *body.nodes], carried, scanned, counter=counter, trips=trips)
        axes = _for_each(scan_output_axes, len(rows), "scan_output_axes")
        backwards = _for_each(scan_output_directions, len(rows), "scan_output_directions")
        for x, name, axis, back in zip(rows, outputs[count:], axes, backwards, strict=True):
            if name:
                self._call(loops.scan_output, x, output=name, axis=axis, backwards=back)

    def _scan_batch(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        body: Graph,
        count: int,
        directions: Sequence[int],
    ) -> None:
        """Opset 8's Scan is one along the batch, around one along each item's own length."""
        lengths, *own = inputs[: len(inputs) - body.captures]
        captured = inputs[len(inputs) - body.captures :]
        given = [*own, *filter(None, [lengths])]
        items, made = ([self._fresh() for _ in names] for names in (given, outputs))
        steps = items[count : len(own)]
        nodes = [self._node(loops.first_steps, x, items[-1]) for x in steps] if lengths else []
        taken = *items[:count], *([node.outputs[0] for node in nodes] or steps), *captured
        how = {"body": body, "num_scan_inputs": len(steps), "scan_input_directions": directions}
        nodes.append(Node("Scan", taken, tuple(made), how, self._label))
        padded = [self._node(loops.all_steps, x, steps[0]) for x in made[count:]]
        results = [*made[:count], *(node.outputs[0] for node in padded)]
        ports = tuple(
            replace(port, name=name) for port, name in zip(body.outputs, results, strict=True)
        )
        each = Graph(tuple(map(Port, items)), ports, (*nodes, *padded))
        self.scan(given, outputs, body=each, num_scan_inputs=len(given))

    def map(self, inputs: Sequence[str], outputs: Sequence[str], *, body: Graph) -> None:
        own, counter = inputs[: len(inputs) - body.captures], self._fresh()
        expect(own, "it needs a sequence")
        _check_body(body, len(own), len(outputs))
        nodes = [
            self._node(loops.map_element, x, counter, output=port.name)
            for x, port in zip(own, body.inputs, strict=False)
        ]
        nodes += body.nodes
        carried = []
        for port, name in zip(body.outputs, outputs, strict=True):
            nodes.append(self._node("SequenceInsert", so_far := self._fresh(), port.name))
            carried.append(
                _Carried(self._call("SequenceEmpty"), so_far, nodes[-1].outputs[0], name)
            )
        self._repeat(nodes, carried, [], counter=counter, trips=self._call(loops.map_length, *own))


_WRITERS: dict[str, Callable[..., None]] = {
    "If": _Writer.choose,
    "Loop": _Writer.loop,
    "Scan": _Writer.scan,
    "SequenceMap": _Writer.map,
}


def flattened(graph: Graph, constants: Collection[str]) -> tuple[list[Instruction], list[range]]:
    """The instructions, and the positions of each loop's body, inner loops first."""
    taken = {*constants, *(port.name for port in graph.inputs)}
    for node in graph.all_nodes():
        bodies = (value for value in node.attributes.values() if isinstance(value, Graph))
        taken.update(node.outputs, (port.name for body in bodies for port in body.inputs))
    writer, outputs = _Writer(taken), tuple(port.name for port in graph.outputs)
    writer.nodes(graph.nodes, outputs)
    return [*writer.instructions, Return(outputs)], writer.loops
