"""Gives the tensors that pass between blocks their places in the arena.

Each output of each version has a cell. Where a register may arrive in several, it gets one more,
and is copied there on the way. The two ends of a copy share a place wherever their lives allow,
and so most copies vanish.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from lanewise.compiler.program import Placement, Slot
from lanewise.export.blind import Form
from lanewise.export.versions import Version, Way
from lanewise.graph import arena
from lanewise.model.constants import Constant


@dataclass(eq=False)
class Cell:
    size: int
    life: int = 0  # a bit for each moment at which it is in use
    start: int = 0  # in the arena

    def use(self, first: int, last: int) -> None:
        self.life |= (2 << last) - (1 << first)


class Place(NamedTuple):
    base: Cell | Constant | int  # a number stands for one of the model's inputs or variables
    offset: int = 0


class Copy(NamedTuple):
    source: Place
    target: Cell
    size: int

    @property
    def is_needed(self) -> bool:
        base, offset = self.source
        is_there = isinstance(base, Cell) and base.start + offset == self.target.start
        return self.size > 0 and not is_there


@dataclass
class Layout:
    """Where one version finds and leaves its tensors. The model's outputs are not among them."""

    inputs: dict[int, Place] = field(default_factory=dict)  # by slot, for the guards
    slots: dict[int, Place] = field(default_factory=dict)  # for the steps
    before: list[Copy] = field(default_factory=list)  # into the outputs that continue an input
    outputs: list[Place] = field(default_factory=list)
    after: list[list[Copy]] = field(default_factory=list)  # for each way


_Places: TypeAlias = dict[int, Place]  # by register


def _use(place: Place, first: int, last: int) -> None:
    if isinstance(place.base, Cell):
        place.base.use(first, last)


def _stored(version: Version) -> list[int]:
    """The registers that need a place."""
    return [
        r for r, form in version.state.items() if not (isinstance(form, Form) and form.constant)
    ]


class _Allocator:
    def __init__(self, versions: Sequence[Version]) -> None:
        self._versions = versions
        self._joins: dict[Version, dict[int, Cell]] = {version: {} for version in versions}
        self._given: dict[Version, _Places] = {}
        self.layouts: dict[Version, Layout] = {}
        self._cells: list[Cell] = []
        self._copies: list[tuple[Copy, int]] = []  # each with the moment at which it reads
        self._now = 0

    def _layout(self, version: Version) -> Layout:
        given, program, layout = self._given[version], version.program, Layout()
        if program is None:
            return layout
        inputs = {each.register: each.slot for each in program.inputs if each.register in given}
        layout.inputs = {slot: given[register] for register, slot in inputs.items()}
        layout.slots = layout.inputs | {Slot.ARENA: Place(Cell(program.slots[program.arena_bytes]))}
        for output in program.outputs if version.ways else ():
            size, offset = program.slots[output.size], program.slots[output.offset]
            if output.placement in (Placement.SAME, Placement.VIEW):
                base, start = given[output.source]
                layout.outputs.append(Place(base, start + offset))
                continue
            if output.placement == Placement.APPENDED:
                rooms = (w.state[output.source] for w in version.ways if output.source in w.state)
                size = offset = max((form.bytes for form in rooms), default=size)
            layout.outputs.append(place := Place(cell := Cell(size)))
            layout.slots[output.slot] = place
            if output.placement != Placement.NEW and output.source in given:
                layout.before.append(Copy(given[output.source], cell, min(offset, size)))
                if output.placement == Placement.REUSED:  # which holds the input's bytes too
                    layout.slots[inputs[output.source]] = place
        return layout

    def _carried(self, version: Version, way: Way) -> _Places:
        """Where the target's registers are before the copies. Rows may not be there yet."""
        places = {}
        for register in filter(way.state.__contains__, _stored(way.target)):
            if isinstance(form := way.state[register], Form) and form.constant:
                places[register] = Place(form.constant)
            elif register in way.moves:
                places[register] = self.layouts[version].outputs[way.moves[register]]
            else:
                places[register] = self._given[version][register]
        return places

    def find_joins(self) -> bool:
        """Follow each register from the start, and tell whether more of them need a cell."""
        first, found = self._versions[0], False
        self._given, pending = {first: {r: Place(r) for r in first.state}}, [first]
        while pending:
            version = pending.pop()
            self.layouts[version] = self._layout(version)
            if version.otherwise:
                self._given[version.otherwise] = self._given[version]
                pending.append(version.otherwise)
            for way in version.ways:
                target, carried = way.target, self._carried(version, way)
                joins, earlier = self._joins[target], self._given.get(target)
                for register in _stored(target):
                    differs = earlier and earlier[register] != carried.get(register)
                    if register not in joins and (differs or register not in carried):
                        joins[register], found = Cell(target.state[register].bytes), True
                if earlier is None:
                    self._given[target] = carried | {r: Place(c) for r, c in joins.items()}
                    pending.append(target)
        return found

    def _copy(self, copy: Copy, since: int) -> int:
        """Make it now, from a source that has waited `since`. Gives the moment of writing."""
        # One that starts inside its cell must not end up in the same place as its target.
        _use(copy.source, since, self._now + 1 + bool(copy.source.offset))
        self._copies.append((copy, self._now + 1))
        self._now += 2
        return self._now

    def _live_through(self, version: Version) -> None:
        layout, program, start = self.layouts[version], version.program, self._now
        if program is None:
            return
        for place in self._given[version].values():
            _use(place, start, start)
        born: dict[object, int] = {place.base: start for place in self._given[version].values()}
        born |= {copy.target: self._copy(copy, start) for copy in layout.before}
        for step in program.steps:
            self._now += 1
            for place in (layout.slots[base] for base, _ in step.arguments if base in layout.slots):
                _use(place, born.setdefault(place.base, self._now), self._now)
        self._now += 1
        ways = [(way, self._carried(version, way)) for way in version.ways]
        condition = layout.outputs[-1:] if len(program.ending.exits) > 1 else []
        for place in (*condition, *(place for _, carried in ways for place in carried.values())):
            _use(place, born.setdefault(place.base, self._now), self._now)
        layout.after = [self._follow(way, carried) for way, carried in ways]
        self._cells += (p.base for p in layout.slots.values() if isinstance(p.base, Cell))

    def _follow(self, way: Way, carried: _Places) -> list[Copy]:
        start = self._now = self._now + 1
        joins = self._joins[way.target]
        moved = {r: c for r, c in joins.items() if carried.get(r, Place(c)) != Place(c)}
        copies, sources = [], {register: (carried[register], start) for register in moved}
        for register, cell in moved.items():
            if carried[register].base in moved.values():  # as in a swap: it may be overwritten
                self._cells.append(spare := Cell(cell.size))
                copies.append(Copy(carried[register], spare, way.state[register].bytes))
                sources[register] = Place(spare), self._copy(copies[-1], start)
        written = {}
        for register, (source, since) in sources.items():
            copies.append(Copy(source, moved[register], way.state[register].bytes))
            written[register] = self._copy(copies[-1], since)
        for register, place in self._given[way.target].items():
            _use(place, written.get(register, start), self._now)
        self._cells += joins.values()
        return copies

    def place(self, alignment: int) -> int:
        """Set each cell's start, and give the bytes that they take."""
        for version in self._versions:
            self._now += 1
            self._live_through(version)
        shared = {cell: [cell] for cell in self._cells}
        lives = {cell: cell.life for cell in shared}  # of a group, under its first cell
        for ((base, offset), target, _), _ in reversed(self._copies):  # a loop's own come first
            if isinstance(base, Cell) and not offset:
                kept, other = shared[base], shared[target]
                if kept is not other and not lives[kept[0]] & lives[other[0]]:
                    lives[kept[0]] |= lives.pop(other[0])
                    kept += other
                    shared |= dict.fromkeys(other, kept)
        for ((base, _), _, _), moment in self._copies:  # the ends of a real copy must not overlap
            if isinstance(base, Cell):
                lives[shared[base][0]] |= 2 << moment
        groups = [(shared[first], life) for first, life in lives.items() if life]
        sizes = [-(-max(c.size for c in cells) // alignment) * alignment for cells, _ in groups]
        lifetimes = [
            arena.Lifetime((life & -life).bit_length(), life.bit_length(), size)
            for (_, life), size in zip(groups, sizes, strict=True)
        ]
        ends: dict[int, int] = {}
        for number, below in arena.stack(lifetimes):
            start = max((ends[other] for other in below), default=0)
            ends[number] = start + sizes[number]
            for cell in groups[number][0]:
                cell.start = start
        return max(ends.values(), default=0)


def lay_out(versions: Sequence[Version], alignment: int) -> tuple[dict[Version, Layout], int]:
    """Each version's layout, and the bytes of arena that they take together."""
    allocator = _Allocator(versions)
    while allocator.find_joins():
        pass
    return allocator.layouts, allocator.place(alignment)
