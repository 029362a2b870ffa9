"""Traces one block: the instructions from a place in a model's flow, as far as one program goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lanewise.compiler.flow import Append, Assign, Branch, Jump, Return
from lanewise.compiler.leaving import Leaving, nesting_of, tensors_in
from lanewise.compiler.lifetimes import MOST_ANSWERS, Flow
from lanewise.compiler.planner import Dimensions, Planner
from lanewise.compiler.program import (
    TENSOR,
    Block,
    Ending,
    Expected,
    HostCall,
    Nesting,
    Program,
    Registers,
)
from lanewise.compiler.rewrite import rewrite
from lanewise.dtypes import FLOAT32, UNROUNDED
from lanewise.errors import InvalidInputError, LanewiseError, LimitError
from lanewise.graph import known
from lanewise.graph.dims import Size
from lanewise.graph.known import Item, Pause
from lanewise.graph.operands import flatten
from lanewise.graph.tensor import Ragged, Tensor
from lanewise.model.graph import Node
from lanewise.model.sequences import Column
from lanewise.ops import registry
from lanewise.rewrites.graph import Edge, OperatorGraph
from lanewise.rewrites.meanings import round_to_float16, unrounded


def _question(*inputs: Item, node: Node) -> tuple[Item, ...]:
    """The tensors that a node cannot be planned without."""
    try:
        registry.call(node.operator, inputs, node.attributes, len(node.outputs))
    except Pause as pause:
        return tuple(flatten([pause.item]))
    raise AssertionError(f"{node.label} asks a question only once")


class BlockTracer:
    def __init__(
        self,
        planner: Planner,
        flow: Flow,
        block: Block,
        registers: Registers,
        expected: Mapping[int, Expected],
    ) -> None:
        self._planner, self._flow, self._block = planner, flow, block
        self._registers, self._expected = registers, expected
        self._operators = OperatorGraph(flow.makers)
        self._values: dict[str, Edge] = {"": Edge(None)}
        self._made: dict[str, None] = {}  # the names that this block gives values
        self._variables: set[str] = set()
        self._appended: dict[str, Edge] = {}
        self._decided: set[Branch] = set()
        self._read: dict[str, Item] = {}  # from registers
        self._unread: dict[str, Callable[[], Tensor | None]] = {}  # the first block's inputs
        self._answer_count = 0

    def _declare(self, register: int, shape: Dimensions | None) -> Callable[[], Tensor | None]:
        """Gives a function that reads the register."""
        if (held := self._registers(register)) is None:
            self._planner.absent(register)
            return lambda: None
        return self._planner.unread_input(held.array, shape, register, held.is_contiguous)

    def _tensor_in(self, register: int, expected: Expected | None = None) -> Tensor | None:
        shape, elements = expected or (None, None)
        tensor = self._declare(register, shape)()
        if not (tensor and elements and (held := self._registers(register))):
            return tensor
        fits = held.is_contiguous and tensor.dtype.kind == "int" and tensor.is_static
        if fits and len(elements) == held.array.size:
            sizes = tensor.buffer.sizes = np.empty(len(elements), object)
            for place, (index, value) in enumerate(np.ndenumerate(held.array)):
                sizes[place] = self._element(tensor, index, int(value), elements[place])
        return tensor

    def _element(self, x: Tensor, index: Sequence[int], value: int, expected: int | str) -> Size:
        loaded = known.input_element(x, index, value)
        if not isinstance(expected, str):
            return int(loaded) if expected == value else loaded
        shared = self._planner.named.setdefault((expected, value), loaded)
        return shared if shared == loaded else loaded

    def _from_registers(self, name: str, has_table: bool) -> Edge:
        register, table = self._flow.registers[name], self._flow.tables[name]
        item: Item = self._tensor_in(register, self._expected.get(register))
        if isinstance(item, Tensor) and has_table:
            rows = self._tensor_in(table, self._expected.get(table))
            item = Ragged(item, rows) if rows else item
        self._read[name] = item
        if isinstance(item, Tensor) and item.dtype is UNROUNDED:
            return self._operators.add(round_to_float16, [Edge(item.view(FLOAT32))], {}, "")[0]
        return Edge(item, name=name)

    def _declare_inputs(self) -> None:
        """The first block takes them all, in order, so that it can run without registers."""
        flow = self._flow
        for register, port in enumerate(flow.graph.inputs):
            shape = None if "sequence" in port.containers else port.shape
            self._unread[port.name] = self._declare(register, shape)
        for name in [*self._unread] if flow.takes_sequences else ():
            item = self._unread.pop(name)()
            rows = self._tensor_in(flow.tables[name], Expected((None, Column.COUNT)))
            self._take_input(name, Ragged(item, rows) if item and rows else item)

    def _take_input(self, name: str, item: Item) -> None:
        self._read[name], self._values[name] = item, Edge(item, name=name)

    def _answers(self) -> dict[int, Any]:
        def take(nesting: Nesting) -> Item:
            if isinstance(nesting, tuple):
                return [take(inner) for inner in nesting]
            self._answer_count += nesting is not None
            register = self._flow.first_answer + self._answer_count - 1
            return self._tensor_in(register) if nesting else None

        return {ordinal: take(nesting) for ordinal, nesting in self._block.answers}

    def _get(self, name: str) -> Edge:
        if name in self._unread:
            self._take_input(name, self._unread.pop(name)())
        elif name not in self._values:
            constants = self._planner.constants
            if not self._flow.is_fixed(name):
                self._values[name] = self._from_registers(name, self._flow.has_sequences)
            elif name in constants:
                self._values[name] = Edge(known.from_constant(constants[name]), name=name)
            else:
                for node in self._flow.fixed_makers(name, self._values):
                    self._add(node, {})
        return self._values[name]

    def _add(self, node: Node, answers: dict[int, Any]) -> None:
        inputs, count = [self._get(name) for name in node.inputs], len(node.outputs)
        self._planner.plan.label = node.label
        results = self._operators.add(
            node.operator, inputs, node.attributes, node.label, outputs=count, answers=answers
        )
        if any(node.outputs[len(results) :]):
            raise InvalidInputError(f"it has {count} outputs, but makes {len(results)}")
        for name, edge in zip(node.outputs, results, strict=False):
            if name:
                edge.name = edge.name or name
                self._values[name], self._made[name] = edge, None

    def _append(self, instruction: Append) -> None:
        self._appended[instruction.rows] = self._get(instruction.row)

    def _leaving(self) -> Leaving:
        return Leaving(self._planner, self._flow, f"{self._block.position}")

    def plan(self) -> Program:
        try:
            return self._walk()
        except LanewiseError as error:
            label = self._planner.plan.label
            raise (type(error)(f"{label}: {error}") if label else error) from None

    def _walk(self) -> Program:
        flow, position = self._flow, self._block.position
        if self._block == Block():
            self._declare_inputs()
        answers = self._answers()
        while True:
            instruction = flow.instructions[position]
            self._planner.plan.label = instruction.label
            match instruction:
                case Node():
                    try:
                        if not any(flow.is_fixed(name) for name in instruction.outputs if name):
                            self._add(instruction, answers)
                    except Pause as pause:
                        return self._pause(position, instruction, pause, answers)
                    answers = {}
                case Assign(targets, sources):
                    self._values.update(zip(targets, [*map(self._get, sources)], strict=True))
                    self._made |= dict.fromkeys(targets)
                    self._variables.update(targets)
                case Append():
                    self._append(instruction)
                case Branch():
                    condition = self._get(instruction.condition)
                    ways = instruction.if_true, instruction.if_false
                    if not condition.is_constant:
                        return self._leave(position, [*map(Block, ways)], condition)
                    target = ways[not known.array(condition.tensor)]
                    if instruction.if_true <= position:  # a loop's block always ends with it
                        return self._leave(position, [Block(target)])
                    self._decided.add(instruction)
                    position = target - 1
                case Jump():
                    if not (
                        instruction.branch in self._decided or flow.only_returns(instruction.target)
                    ):
                        return self._leave(position, [Block(instruction.target)])
                    position = instruction.target - 1
                case Return(names):
                    return self._return(names)
            position += 1

    def _lowered(self, edges: Sequence[Edge], keeps_wide: int = 0) -> Iterator[tuple[Item, bool]]:
        """Each one's item, and whether it is a float16 value that has not been rounded."""
        operators = self._operators
        operators.finish(edges)
        rewrite(operators)
        wide = [unrounded(edge) for edge in operators.results.inputs[:keeps_wide]]
        with operators.rewriting(operators.results):
            for number, edge in enumerate(wide):
                if edge:
                    operators.redirect(operators.results, number, edge)
        marks = [*map(bool, wide), *[False] * (len(edges) - keeps_wide)]
        return zip(operators.lower(), marks, strict=True)

    def _return(self, names: Sequence[str]) -> Program:
        results = [item for item, _ in self._lowered([self._get(name) for name in names])]
        self._planner.plan.label = ""
        # Only a caller can lend memory for the model's outputs, and an export has no way to.
        spent = set(self._planner.registers.values()) if self._planner.plan.target.threaded else ()
        program, nesting = self._planner.finish([*tensors_in(results)], spent), nesting_of(results)
        if nesting == (TENSOR,) * len(results):
            return program
        return replace(program, ending=Ending(results=nesting))

    def _pause(self, position: int, node: Node, pause: Pause, answers: dict[int, Any]) -> Program:
        inputs = [self._get(name) for name in node.inputs]
        how: dict[str, Any] = {"outputs": MOST_ANSWERS, "answers": answers}
        asked = self._operators.add(_question, inputs, {"node": node}, node.label, **how)
        earlier = [Edge(item) for item in flatten(list(answers.values()))]
        passed = [edge for edge in (*earlier, *asked) if edge.item is not None]
        if len(passed) >= MOST_ANSWERS:
            raise LimitError(f"it passes {MOST_ANSWERS} tensors or more to Python")
        nesting = nesting_of(pause.item)
        if pause.function is None:
            known_now = [*self._block.answers] if answers else []
            block = Block(position, (*known_now, *([(pause.ordinal, nesting)] if asked else [])))
            return self._leave(position - 1, [block], passed=passed)
        first = self._flow.first_answer + sum(edge.item is not None for edge in earlier)
        call = HostCall(pause.function, nesting, first, pause.ordinal, "".join(node.outputs))
        block = Block(position, self._block.answers if answers else ())
        return self._leave(position - 1, [block], passed=passed, host=call)

    def _leave(
        self,
        last: int,
        blocks: Sequence[Block],
        condition: Edge | None = None,
        passed: Sequence[Edge] = (),
        host: HostCall | None = None,
    ) -> Program:
        """End after the instruction at `last`. `passed` goes to the registers of answers."""
        flow, start, label = self._flow, self._block.position, self._planner.plan.label
        names = [n for n in self._made if any(flow.is_live(n, block.position) for block in blocks)]
        edges = [*(self._values[name] for name in names), *self._appended.values(), *passed]
        items = self._lowered([*edges, *filter(None, [condition])], len(names))
        self._planner.plan.label = label
        leaving = self._leaving()
        if self._block == Block():
            leaving.expect_inputs(self._read)
        for name in names:
            leaving.move(name, *next(items), is_variable=name in self._variables)
        for name in self._appended:
            leaving.append(name, next(items)[0])
        for number in range(len(passed)):
            leaving.pass_on(flow.first_answer + number, next(items)[0])
        if condition:
            leaving.test(next(items)[0])
        answers = range(flow.first_answer + len(passed), flow.first_answer + self._answer_count)
        exits = []
        for block in blocks:
            dying = flow.dying(start, max(block.position, last + 1), block.position)
            exits.append(leaving.exit(block, dying, answers))
        spent = [
            name
            for name in self._read
            if name in self._made or not any(flow.is_live(name, b.position) for b in blocks)
        ]
        registers = flow.first_answer + MOST_ANSWERS
        ending = Ending(tuple(exits), host, None, leaving.expected, registers, label)
        return replace(leaving.program(spent), ending=ending)
