"""Traces a block without data: what it may know of its registers, and what it may not ask."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from lanewise.compiler.flow import Append
from lanewise.compiler.leaving import Leaving
from lanewise.compiler.lifetimes import Flow
from lanewise.compiler.planner import Dimensions, Planner
from lanewise.compiler.program import Block, Held, Program
from lanewise.compiler.trace import BlockTracer
from lanewise.dtypes import DType
from lanewise.errors import InvalidInputError, UnsupportedError
from lanewise.export.guards import Guards, Point
from lanewise.graph import known
from lanewise.graph.compute import copy
from lanewise.graph.dims import Dim, hint
from lanewise.graph.known import Pause
from lanewise.graph.operands import flatten
from lanewise.graph.tensor import Tensor
from lanewise.model.constants import Constant
from lanewise.model.graph import Node

WHY = "an exported model has fixed or bounded shapes"
_FEW = 64  # elements: a counter, a flag or a shape


@dataclass(frozen=True)
class Form:
    """What is known of the dense tensor in a register.

    An open axis has any length from 2 to the one in `shape`. Those of one group are equally long.
    """

    dtype: DType
    shape: tuple[int, ...]
    open_axes: tuple[tuple[int, int], ...] = ()  # each with its group
    constant: Constant | None = None
    example: Constant | None = None  # a value that it may have

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Trips(NamedTuple):
    most: int
    is_exact: bool  # nothing else can end the loop here


class DependsOnDataError(UnsupportedError):
    """With other examples for its registers, the block may still be planned."""


class _DenseLeaving(Leaving):
    """Constants leave as such, and all else is dense, so that a block has few versions."""

    def __init__(self, planner: Planner, flow: Flow, constants: dict[int, Constant]) -> None:
        super().__init__(planner, flow, "")
        self._constants = constants

    def _result(self, x: Tensor, *, is_unrounded: bool = False, in_order: bool = False) -> int:
        x = copy(x) if isinstance(x.offset, Dim) else x
        return super()._result(x, is_unrounded=is_unrounded, in_order=True)

    def move(self, name: str, item: Any, is_unrounded: bool, *, is_variable: bool) -> None:
        if not isinstance(item, Tensor | None):
            raise UnsupportedError(f"a sequence lives across it, but {WHY}")
        if item and known.is_constant(item) and not is_unrounded:
            is_few, is_repeated = item.size <= _FEW, item.size > item.buffer.size
            if (is_few and not item.dtype.is_float) if is_variable else (is_few or not is_repeated):
                value = Constant.of(np.array(known.array(item), order="C"))
                self._constants[self._flow.registers[name]], item = value, None
        super().move(name, item, is_unrounded, is_variable=is_variable)


class Examples(NamedTuple):
    """The data to plan with: `point`, and elsewhere `fill`, or else what the forms suggest."""

    fill: int | None = None
    point: Point = MappingProxyType({})


class BlindTracer(BlockTracer):
    """It plans with examples, and refuses a plan that would only fit those.

    Given `like`, such a plan will do, as long as it has the same shapes as that one.
    """

    def __init__(
        self,
        planner: Planner,
        flow: Flow,
        block: Block,
        forms: Mapping[int, Form],
        examples: Examples,
        like: BlindTracer | None = None,
    ) -> None:
        super().__init__(planner, flow, block, self._example, {})
        self._forms, self.examples, self._like = forms, examples, like
        self.shapes: dict[tuple[str, ...], list[list[int]]] = {}  # of each node's outputs
        self.constants: dict[int, Constant] = {}  # that it leaves, by register
        self.trips: dict[int, Trips] = {}  # of the loop that it ends, by register of scan output
        self.readers: dict[str, None] = {}  # the labels of the nodes that take a position from data

    @property
    def guards(self) -> Guards:
        return Guards(self._planner.plan.symbols, self._planner.declared)

    def _example(self, register: int) -> Held | None:
        if (form := self._forms.get(register)) is None:
            return None
        (fill, point), array = self.examples, np.zeros(form.shape, form.dtype.numpy)
        if fill is None and form.example:
            array[...] = form.example.array
        elif fill and form.dtype.is_integer:
            array.fill(fill)
        for (holder, offset), value in point.items():
            if holder == register and form.dtype.kind == "int":
                array.flat[offset // array.itemsize] = np.array(value).astype(array.dtype)
        return Held(array)

    def _declare(self, register: int, shape: Dimensions | None) -> Callable[[], Tensor | None]:
        form = self._forms.get(register)
        if form and form.constant:
            return functools.partial(known.from_constant, form.constant)
        groups = {axis: f"{group}" for axis, group in form.open_axes} if form else {}
        shape = tuple(groups.get(axis, n) for axis, n in enumerate(form.shape if form else ()))
        return super()._declare(register, shape)

    def _leaving(self) -> Leaving:
        return _DenseLeaving(self._planner, self._flow, self.constants)

    def _append(self, instruction: Append) -> None:
        super()._append(instruction)
        trips, holds = self._get(instruction.trips), self._get(instruction.condition)
        if not trips.is_constant:
            raise UnsupportedError(f"it has scan outputs and no constant trip count, but {WHY}")
        is_exact = holds.item is None or bool(holds.number)
        most = int(known.array(trips.tensor).item())
        self.trips[self._flow.registers[instruction.rows]] = Trips(most, is_exact)

    def _check(self, node: Node, guards_before: int, tensors: Sequence[Tensor] | None) -> None:
        """Refuse a node, unless all that it takes from data is a position. None: it has failed."""
        added = [*self._planner.plan.symbols.guards.items()][guards_before:]
        guards = self.guards
        sizes = [size for tensor in tensors or () for size in tensor.shape if isinstance(size, Dim)]
        shapes = self.shapes[node.outputs] = [[*map(hint, x.shape)] for x in tensors or ()]
        if loads := {number for _, size in added for number in guards.loads(size)}:
            self.readers[node.label] = None
        if self._like:
            fits = shapes == self._like.shapes.get(node.outputs)
        else:
            fits = not loads or (
                tensors is not None
                and all(map(all, shapes))
                and not any(kind == "zero" and guards.loads(size) for (kind, _), size in added)
                and all(map(guards.hold_nearby, loads))
            )
        if not fits or any(map(guards.loads, sizes)):
            raise DependsOnDataError(f"it needs a tensor's values in advance, but {WHY}")
        groups = {register: form.open_axes for register, form in self._forms.items()}
        for changed in guards.shorter(groups) if added or sizes else ():
            if not guards.hold(changed) or any(guards.value(n, changed) > n.hint for n in sizes):
                raise UnsupportedError(
                    f"it needs to know in advance how many rows a loop makes, but {WHY}"
                )

    def _add(self, node: Node, answers: dict[int, Any]) -> None:
        for name in node.inputs:  # so that the guards that follow are the node's own
            self._get(name)
        before = len(self._planner.plan.symbols.guards)
        try:
            super()._add(node, answers)
        except InvalidInputError:
            self._check(node, before, None)
            raise
        items = flatten([self._values[name].item for name in node.outputs if name])
        self._check(node, before, [item for item in items if isinstance(item, Tensor)])

    def _unknown_sizes(self, names: Sequence[str]) -> set[str]:
        items = {name: self._values[name].item for name in names}
        tensors = ((name, item) for name, item in items.items() if isinstance(item, Tensor))
        return {name for name, x in tensors if known.holds_sizes(x) and not known.is_knowable(x)}

    def _pause(self, position: int, node: Node, pause: Pause, answers: dict[int, Any]) -> Program:
        """End where the data first is a few integers, to see that `k` and `k + 1` are 1 apart."""
        wanted, end = self._unknown_sizes(node.inputs), position
        for earlier in reversed(range(self._block.position, position)):
            if pause.function or not isinstance(maker := self._flow.instructions[earlier], Node):
                break
            if not wanted.isdisjoint(maker.outputs):
                wanted, end = wanted | self._unknown_sizes(maker.inputs), earlier + 1
        if end < position:
            return self._leave(end - 1, [Block(end)])
        return super()._pause(position, node, pause, answers)

    def plan(self) -> Program:
        with self._planner.plan.active():
            program = super().plan()
        if program.ending.results:
            raise UnsupportedError(f"an output is a sequence or an optional, but {WHY}")
        if program.ending.host:
            raise UnsupportedError(
                f"{program.ending.label}: it runs in Python, which an exported model does not have"
            )
        return program
