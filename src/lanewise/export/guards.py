"""Tells for which other data and lengths the guards of a plan would hold."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from lanewise.compiler.program import Input
from lanewise.graph.dims import Dim, Size, Symbols, hint

# Values for some elements of data, each named by its register and its offset in bytes.
Point: TypeAlias = Mapping[tuple[int, int], int]
_FARTHEST = 1 << 30  # no position is looked for beyond this


class Guards:
    """Wherever it takes `changed`, that has other values for some atoms, by their numbers."""

    def __init__(self, symbols: Symbols, inputs: Sequence[Input]) -> None:
        self._symbols, self._inputs = symbols, inputs

    def _behind(self, size: Size, kind: str) -> set[int]:
        atoms, terms = self._symbols.atoms, size.terms if isinstance(size, Dim) else ()
        found = {n for factors, _ in terms for a in factors for n in self._symbols.behind(a, ())}
        return {number for number in found if atoms[number].operation.startswith(kind)}

    def loads(self, size: Size) -> set[int]:
        """The elements of data that a size is computed from."""
        return self._behind(size, "load")

    def value(self, size: Size, changed: Mapping[int, int]) -> int:
        def of_atom(number: int) -> int:
            atom = self._symbols.atoms[number]
            if not atom.operation.startswith(("max", "floordiv")):
                return changed.get(number, atom.hint)
            a, b = (self.value(operand, changed) for operand in atom.operands)
            return a // (b or 1) if atom.operation == "floordiv" else max(a, b)

        if not isinstance(size, Dim):
            return size
        return sum(factor * math.prod(map(of_atom, atoms)) for atoms, factor in size.terms)

    def hold(self, changed: Mapping[int, int]) -> bool:
        for (relation, _), size in self._symbols.guards.items():
            value = self.value(size, changed)
            if not {"zero": value == 0, "nonzero": value != 0, "nonnegative": value >= 0}[relation]:
                return False
        return True

    def hold_nearby(self, load: int) -> bool:
        return any(self.hold({load: self._symbols.atoms[load].hint + step}) for step in (1, -1))

    def shorter(self, groups: Mapping[int, Sequence[tuple[int, int]]]) -> Iterator[dict[int, int]]:
        """Other lengths for each group of open axes, which are listed by register."""
        atoms, members = self._symbols.atoms, dict[int, list[int]]()
        slots = {atom.operands: n for n, atom in enumerate(atoms) if atom.operation == "slot"}
        for given in self._inputs:
            for axis, group in groups.get(given.register, ()):
                members.setdefault(group, []).append(slots[given.slot + 1 + axis,])
        for numbers in members.values():
            most = atoms[numbers[0]].hint
            yield from (dict.fromkeys(numbers, n) for n in {2, 3, most - 1} if 2 <= n < most)

    def _elements(self) -> dict[int, tuple[int, int]]:
        """Where each load reads. An address is planned as 0."""
        atoms, registers = self._symbols.atoms, {i.slot: i.register for i in self._inputs}
        elements = {}
        for number, atom in enumerate(atoms):
            if atom.operation.startswith("load") and isinstance(at := atom.operands[0], Dim):
                alone = (atoms[factors[0]] for factors, _ in at.terms if len(factors) == 1)
                slots = (hint(each.operands[0]) for each in alone if each.operation == "slot")
                elements[number] = next(registers[s] for s in slots if s in registers), at.hint
        return elements

    def cover(self, point: Point) -> bool:
        return self.hold({n: point[key] for n, key in self._elements().items() if key in point})

    def just_outside(self) -> Iterator[Point]:
        """Up and down from each element's example, the nearest value for which they fail."""
        elements = self._elements()
        planned = {key: self._symbols.atoms[number].hint for number, key in elements.items()}
        for number, key in elements.items():
            for step in (1, -1):
                inside = planned[key]
                while abs(step) < _FARTHEST and self.hold({number: inside + step}):
                    inside, step = inside + step, 2 * step
                while abs(step) > 1:
                    step //= 2
                    inside += step * self.hold({number: inside + step})
                if abs(inside + step) < _FARTHEST:
                    yield planned | {key: inside + step}
