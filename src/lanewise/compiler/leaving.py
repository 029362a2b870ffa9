"""How the values that outlive a block reach their registers."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from lanewise.compiler.assemble import Result
from lanewise.compiler.lifetimes import Flow
from lanewise.compiler.planner import Planner
from lanewise.compiler.program import (
    SEQUENCE,
    TENSOR,
    Block,
    Exit,
    Expected,
    Nesting,
    Placement,
    Program,
)
from lanewise.dtypes import UNROUNDED
from lanewise.graph import known
from lanewise.graph.compute import copy, layout_of
from lanewise.graph.dims import Dim, Size, key_of
from lanewise.graph.known import Item
from lanewise.graph.operands import flatten
from lanewise.graph.plan import empty
from lanewise.graph.sequences import as_ragged
from lanewise.graph.tensor import Ragged, Tensor
from lanewise.model.sequences import Column


def nesting_of(value: Any) -> Nesting:
    if isinstance(value, list):
        return tuple(map(nesting_of, value))
    return None if value is None else SEQUENCE if isinstance(value, Ragged) else TENSOR


def tensors_in(items: Iterable[Item]) -> Iterator[Tensor]:
    for item in flatten(list(items)):
        yield from (item.data, item.table) if isinstance(item, Ragged) else filter(None, [item])


class Leaving:
    def __init__(self, planner: Planner, flow: Flow, prefix: str) -> None:
        self._planner, self._flow, self._prefix = planner, flow, prefix
        self._results: list[Result] = []
        self._numbers: dict[object, int] = {}
        # For each register: the name that must be live to get it, and the number of its output.
        self._moves: dict[int, tuple[str | None, int | None]] = {}
        self._expected: dict[int, Expected] = {}
        self._names = {key_of(size): name for (name, _), size in planner.named.items()}

    @property
    def expected(self) -> tuple[tuple[int, Expected], ...]:
        return tuple(self._expected.items())

    def _name_of(self, size: Size) -> int | str:
        if not isinstance(size, Dim):
            return size
        return self._names.setdefault(key_of(size), f"{self._prefix}.{len(self._names)}")

    def _expect(self, register: int, x: Tensor, *, with_elements: bool = False) -> None:
        sizes = known.sizes_at_hand(x) if with_elements else None
        elements = tuple(map(self._name_of, sizes)) if sizes else None
        self._expected[register] = Expected(tuple(map(self._name_of, x.shape)), elements)

    def _expect_sequence(self, name: str) -> None:
        self._expected[self._flow.registers[name]] = Expected((None,))
        self._expected[self._flow.tables[name]] = Expected((None, int(Column.COUNT)))

    def expect_inputs(self, inputs: Mapping[str, Item]) -> None:
        """Of one that was not read, what the model declares."""
        for register, port in enumerate(self._flow.graph.inputs):
            if port.name not in inputs and port.shape is not None:
                self._expected[register] = Expected(port.shape)
        for name, item in inputs.items():
            if isinstance(item, Tensor):
                self._expect(self._flow.registers[name], item)
            elif item is not None:
                self._expect_sequence(name)

    def _result(self, x: Tensor, *, is_unrounded: bool = False, in_order: bool = False) -> int:
        key, dtype = (x.key, is_unrounded, in_order), UNROUNDED if is_unrounded else None
        if key not in self._numbers:
            self._numbers[key] = len(self._results)
            source = self._planner.registers.get(x.buffer)
            if source is not None and (x.is_contiguous or not in_order):
                is_same = self._planner.is_whole_input(x, dtype or x.dtype)
                self._results.append(
                    Result(x, Placement.SAME if is_same else Placement.VIEW, source, dtype=dtype)
                )
            else:
                # Channels-last stays so: the next block would only transpose it back.
                order = None if in_order or x.is_contiguous else layout_of(x)
                self._results.append(Result(copy(x, empty(x.dtype, x.shape, order)), dtype=dtype))
        return self._numbers[key]

    def move(self, name: str, item: Any, is_unrounded: bool, *, is_variable: bool) -> None:
        """A variable has other elements each time, so nothing is expected of them."""
        register, table = self._flow.registers[name], self._flow.tables[name]
        if self._flow.has_sequences:
            self._moves[table] = name, None
        if item is None:
            self._moves[register] = name, None
        elif isinstance(item, Tensor):
            self._moves[register] = name, self._result(item, is_unrounded=is_unrounded)
            self._expect(register, item, with_elements=not is_variable)
        else:
            ragged = as_ragged(item)
            self._moves[register] = name, self._result(ragged.data, in_order=True)
            self._moves[table] = name, self._result(ragged.table, in_order=True)
            self._expect_sequence(name)

    def append(self, name: str, row: Item) -> None:
        assert isinstance(row, Tensor)
        register = self._flow.registers[name]
        self._moves[register] = None, len(self._results)
        self._results.append(Result(copy(row), Placement.APPENDED, register))
        self._expected[register] = Expected((None, *map(self._name_of, row.shape)))

    def pass_on(self, register: int, x: Item) -> None:
        assert isinstance(x, Tensor)
        self._moves[register] = None, self._result(x, in_order=True)

    def test(self, condition: Item) -> None:
        assert isinstance(condition, Tensor)
        self._numbers.clear()  # it must be the last
        self._result(condition)

    def _registers_of(self, names: Iterable[str]) -> Iterator[int]:
        for name in names:
            yield self._flow.registers[name]
            yield from [self._flow.tables[name]] * self._flow.has_sequences

    def exit(self, block: Block, dying: Iterable[str], answers: Collection[int]) -> Exit:
        taken = {
            register: number
            for register, (name, number) in self._moves.items()
            if name is None or self._flow.is_live(name, block.position)
        }
        moves = {register: number for register, number in taken.items() if number is not None}
        frees = {*self._registers_of(dying), *answers, *taken} - moves.keys()
        return Exit(block, tuple(moves.items()), tuple(sorted(frees)))

    def program(self, spent: Iterable[str]) -> Program:
        return self._planner.assembled(self._results, set(self._registers_of(spent)))
