"""A class of calls: those that pass the guards of one attempt to plan a block."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from lanewise.compiler.leaving import Leaving
from lanewise.compiler.lifetimes import Flow
from lanewise.compiler.planner import Planner
from lanewise.compiler.program import (
    Block,
    Exit,
    Expected,
    Held,
    Input,
    Needs,
    Placement,
    Program,
    Registers,
)
from lanewise.compiler.trace import BlockTracer
from lanewise.dtypes import BY_NAME, INT64, UNROUNDED, Array, DType, integer
from lanewise.errors import LanewiseError
from lanewise.graph import known
from lanewise.graph.dims import Dim, Size, Terms
from lanewise.graph.tensor import Tensor
from lanewise.model.limits import MOST_RANK
from lanewise.model.sequences import SPARE_ELEMENTS, SPARE_ROWS
from lanewise.model.sequences import Column as TableColumn
from lanewise.preparing.points import Column, Mask, Quantity, at

FEW_ELEMENTS = 64  # a count, a flag or a shape
_ANY_ROW = np.array([SPARE_ELEMENTS, *[1] * (TableColumn.COUNT - 1)])


@dataclass(frozen=True)
class Value:
    """What a register holds at each point. Its elements are by their offset in bytes.

    The table of a sequence is taken to repeat one row, so its offsets are within that.
    """

    dtype: DType
    shape: tuple[Quantity, ...]
    strides: tuple[Quantity, ...]  # in bytes
    is_contiguous: bool = True
    elements: dict[int, Quantity] = field(default_factory=dict)  # those that sizes come from
    is_table: bool = False

    @classmethod
    def dense(cls, dtype: DType, shape: tuple[Quantity, ...]) -> Value:
        inner = (shape[axis + 1 :] for axis in range(len(shape)))
        return cls(dtype, shape, tuple(math.prod(s, start=dtype.itemsize) for s in inner))

    @classmethod
    def table(cls, count: Quantity, shape: tuple[Quantity, ...]) -> Value:
        """Of a sequence with that many items of one shape."""
        row = SPARE_ELEMENTS, len(shape), *shape, *[0] * (MOST_RANK - len(shape))
        rows = cls.dense(INT64, (SPARE_ROWS + count, len(row)))
        elements = {column * INT64.itemsize: entry for column, entry in enumerate(row)}
        return replace(rows, elements=elements, is_table=True)

    def held(self, point: int, example: Array | None = None) -> Held:
        """Elements that are not known come from `example`. Without one, a few are 1, many 0."""
        shape, strides = ([at(n, point) for n in each] for each in (self.shape, self.strides))
        width = self.dtype.itemsize
        reach = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True) if all(shape)]
        start = -sum(n for n in reach if n < 0)
        memory = np.zeros(sum(map(abs, reach)) + width, np.uint8)  # pages that are never touched
        array = np.ndarray(shape, self.dtype.numpy, memory, start, strides)
        if example is not None and example.size and example.dtype == array.dtype:
            array[...] = np.resize(example, shape)
        elif array.size <= FEW_ELEMENTS and array.dtype.kind != "V":
            array[...] = 1
        if self.is_table:
            array[...] = _ANY_ROW if example is None else example
            for offset, quantity in self.elements.items():
                array[:, offset // width] = at(quantity, point)
            return Held(array, self.is_contiguous)
        words = memory[start:].view(integer(8 * width).numpy) if self.elements else memory
        for offset, quantity in self.elements.items():
            if 0 <= offset // width < len(words):
                words[offset // width] = min(at(quantity, point), np.iinfo(words.dtype).max)
        return Held(array, self.is_contiguous)


State: TypeAlias = Mapping[int, Value]  # by register
# Gives an element that is not known, from its register, its offset and its value in the plan.
Draw: TypeAlias = Callable[[int, int, int], Quantity]


class _Leaving(Leaving):
    def __init__(self, planner: Planner, flow: Flow, prefix: str, sizes: dict[int, Any]) -> None:
        super().__init__(planner, flow, prefix)
        self._sizes = sizes

    def _expect(self, register: int, x: Tensor, *, with_elements: bool = False) -> None:
        super()._expect(register, x, with_elements=with_elements)
        self._sizes[register] = known.sizes_at_hand(x)


class _Tracer(BlockTracer):
    sizes: dict[int, tuple[Size, ...] | None]

    def _leaving(self) -> Leaving:
        return _Leaving(self._planner, self._flow, f"{self._block.position}", self.sizes)


class Attempt:
    """A class of calls, with their `program` or else the `error` that refuses them."""

    def __init__(
        self,
        planner: Planner,
        flow: Flow,
        block: Block,
        registers: Registers,
        expected: Mapping[int, Expected],
    ) -> None:
        self.program: Program | None = None
        self.error: LanewiseError | None = None
        tracer = _Tracer(planner, flow, block, registers, expected)
        self.sizes = tracer.sizes = {}  # the elements of the shapes that it leaves in registers
        try:
            with planner.plan.active():
                self.program = tracer.plan()
        except LanewiseError as error:
            self.refuse(error)
        self.tables = set(flow.tables.values()) if flow.has_sequences else set()
        self.symbols, self.inputs = planner.plan.symbols, planner.declared
        self.results = [(result.tensor.shape, result.tensor.strides) for result in planner.results]

    def refuse(self, error: LanewiseError) -> None:
        self.program = None
        self.error = type(error)(str(error))  # without the plan that its traceback holds

    def takes_kinds(self, state: State) -> bool:
        """Whether the dtypes, ranks and layouts fit."""

        def fits(spec: Input, value: Value | None) -> bool:
            if value is None or spec.needs & Needs.ABSENT:
                return value is None and bool(spec.needs & Needs.ABSENT)
            is_alike = (BY_NAME[spec.dtype].numpy, spec.rank) == (
                value.dtype.numpy,
                len(value.shape),
            )
            return is_alike and (value.is_contiguous or not spec.needs & Needs.CONTIGUOUS)

        return all(fits(spec, state.get(spec.register)) for spec in self.inputs)


class Evaluation:
    """An attempt's sizes at every point."""

    def __init__(self, attempt: Attempt, state: State, draw: Draw) -> None:
        self._attempt, self._state, self._draw = attempt, state, draw
        self._symbols, self._atoms = attempt.symbols, dict[int, Quantity]()
        self._registers = {spec.slot: spec.register for spec in attempt.inputs}
        self._slots: dict[int, Quantity] = {}
        for spec in attempt.inputs:
            if value := state.get(spec.register):
                self._slots |= enumerate([0, *value.shape, *value.strides], spec.slot)

    def _element(self, address: Size, planned: int) -> Quantity:
        assert isinstance(address, Dim)
        alone = (self._symbols.atoms[factors[0]] for factors, _ in address.terms if factors)
        slots = (int(atom.operands[0]) for atom in alone if atom.operation == "slot")
        register = next(self._registers[slot] for slot in slots if slot in self._registers)
        elements, offset = self._state[register].elements, address.hint  # addresses are 0 in a plan
        if self._state[register].is_table:
            offset %= _ANY_ROW.nbytes
        if offset not in elements:
            elements[offset] = self._draw(register, offset, planned)
        return elements[offset]

    def _new_atom(self, number: int) -> Any:
        atom = self._symbols.atoms[number]
        match atom.operation.partition(" ")[0]:
            case "slot":
                return self._slots[int(atom.operands[0])]
            case "load":
                return self._element(atom.operands[0], atom.hint)
            case "max":
                first, second = map(self.size, atom.operands)
                return np.maximum(1.0 * first, 1.0 * second)
            case "floordiv":
                dividend, divisor = map(self.size, atom.operands)
                return np.floor(dividend / np.maximum(1.0 * divisor, 1))
        return atom.hint

    def _polynomial(self, terms: Terms) -> Any:
        for number in {number for factors, _ in terms for number in factors} - self._atoms.keys():
            for needed in self._symbols.behind(number, self._atoms):
                self._atoms[needed] = self._new_atom(needed)
        return sum(f * math.prod(self._atoms[n] for n in factors) for factors, f in terms)

    def draw_all(self) -> None:
        """Give each element that the attempt reads a value at every point."""
        for number, atom in enumerate(self._symbols.atoms):
            if atom.operation.startswith("load"):
                self._new_atom(number)

    def size(self, size: Size) -> Quantity:
        found = self._polynomial(size.terms) if isinstance(size, Dim) else size
        return found if np.ndim(found) else int(found)

    def taken(self, points: Mask) -> Mask:
        """Those of these points that pass the guards."""
        for relation, terms in self._symbols.guards:
            value = self._polynomial(terms)
            holds = (
                value >= 0 if relation == "nonnegative" else (value == 0) == (relation == "zero")
            )
            if not (points := points & holds).any():
                break
        return points

    def pins(self) -> Iterator[tuple[Column, int]]:
        """Each quantity that varies between points, but must have one value here."""
        for terms in (terms for relation, terms in self._symbols.guards if relation == "zero"):
            column = self._polynomial(tuple(term for term in terms if term[0]))
            if np.ndim(column):
                yield column, -dict(terms).get((), 0)

    def _output(self, number: int, register: int) -> Value:
        assert self._attempt.program is not None
        output = self._attempt.program.outputs[number]
        if output.placement == Placement.SAME:
            return self._state[output.source]
        dtype = UNROUNDED if output.dtype == UNROUNDED.name else BY_NAME[output.dtype]
        shape, strides = (tuple(map(self.size, sizes)) for sizes in self._attempt.results[number])
        if output.placement == Placement.APPENDED:
            earlier = self._state.get(output.source)
            return Value.dense(dtype, (earlier.shape[0] + 1 if earlier else 1, *shape))
        is_table = register in self._attempt.tables
        sizes = self._attempt.sizes.get(register) if output.is_contiguous and not is_table else None
        elements = {n * dtype.itemsize: self.size(size) for n, size in enumerate(sizes or ())}
        in_bytes = tuple(stride * dtype.itemsize for stride in strides)
        return Value(dtype, shape, in_bytes, output.is_contiguous, elements, is_table)

    def after(self, way: Exit) -> dict[int, Value]:
        kept = {register: v for register, v in self._state.items() if register not in way.frees}
        return kept | {register: self._output(number, register) for register, number in way.moves}
