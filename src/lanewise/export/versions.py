"""Plans every way through a model's blocks, with a version of a block for each set of shapes.

A version starts out knowing the constants that it is first reached with, and is planned again
without those that turn out to differ. So a loop is one version, unless its tensors change shape:
then it is unrolled, with a known counter.
"""

from __future__ import annotations

import contextlib
import heapq
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from lanewise.compiler.lifetimes import Flow
from lanewise.compiler.planner import Planner
from lanewise.compiler.program import Block, Exit, Opcode, Output, Placement, Program
from lanewise.dtypes import BY_NAME, UNROUNDED, DType
from lanewise.errors import InvalidInputError, LanewiseError, LimitError, UnsupportedError, quote
from lanewise.export.blind import WHY, BlindTracer, DependsOnDataError, Examples, Form

MOST_VERSIONS = 64  # of one block
_MOST_ROW_BYTES = 1 << 31  # of one scan output
_FILLS = None, 0, 1  # see `Examples`
_MOST_TRIALS = 32  # of other positions, for one version


@dataclass(frozen=True)
class Rows:
    """A scan output while its loop runs. The first of `shape` is the room that it has."""

    dtype: DType
    shape: tuple[int, ...]
    count: int | None  # so far

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


State: TypeAlias = dict[int, Form | Rows]  # by register


class Way(NamedTuple):
    """From one version to the next. A version takes the first of its ways that applies."""

    target: Version
    state: State  # which may know more than the target's
    moves: Mapping[int, int]  # for a register, the number of the output that it gets
    if_true: bool  # it needs the last output to be true
    if_one_row: int | None  # it needs this register to hold a single row


@dataclass(eq=False)
class Version:
    block: Block
    state: State
    number: int
    program: Program | None = None
    error: LanewiseError | None = None  # in place of a program
    ways: list[Way] = field(default_factory=list)
    readers: tuple[str, ...] = ()  # the labels of the nodes that take a position from data
    otherwise: Version | None = None  # for the same state, if a guard fails

    def __lt__(self, other: Version) -> bool:
        return (self.block.position, self.number) < (other.block.position, other.number)

    def open_slots(self) -> dict[int, tuple[int, int]]:
        """The register and axis of each open length that the program is given."""
        assert self.program is not None
        forms = ((given, self.state.get(given.register)) for given in self.program.inputs)
        return {
            given.slot + 1 + axis: (given.register, axis)
            for given, form in forms
            if isinstance(form, Form)
            for axis, _ in form.open_axes
        }

    def results(self) -> list[Form]:
        """The form of each output. Its own groups of open axes have negative numbers."""
        program, groups = self.program, {}
        assert program is not None
        for slot, (register, axis) in self.open_slots().items():
            form = self.state[register]
            assert isinstance(form, Form)
            groups[slot] = dict(form.open_axes)[axis]
        for operation, into, a, b in program.code:
            if operation <= Opcode.LOAD and (a in groups or b in groups):
                groups[into] = -into

        def form_of(output: Output) -> Form:
            dtype = UNROUNDED if output.dtype == UNROUNDED.name else BY_NAME[output.dtype]
            open_axes = tuple((a, groups[s]) for a, s in enumerate(output.shape) if s in groups)
            return Form(dtype, tuple(program.slots[slot] for slot in output.shape), open_axes)

        return [form_of(output) for output in program.outputs]


def _renumbered(state: State) -> State:
    """In order of register, with the groups of open axes numbered in that order."""
    groups: dict[int, int] = {}
    ordered = dict(sorted(state.items()))
    for register, form in ordered.items():
        if isinstance(form, Form) and form.open_axes:
            open_axes = tuple((a, groups.setdefault(g, len(groups))) for a, g in form.open_axes)
            ordered[register] = replace(form, open_axes=open_axes)
    return ordered


def _shapes(state: State) -> dict[int, Form]:
    """What tells the versions of a block apart."""
    forms = ((register, form) for register, form in state.items() if isinstance(form, Form))
    return {register: Form(form.dtype, form.shape, form.open_axes) for register, form in forms}


def _rows_differ(label: str, a: Form | Rows, b: Form | Rows) -> UnsupportedError:
    shapes = " and ".join(f"{rows.dtype}{list(rows.shape)}" for rows in (a, b))
    return UnsupportedError(f"{label}: a scan output is both {shapes}, but {WHY}")


def _either(old: Form | Rows | None, new: Form | Rows | None, label: str) -> Form | Rows:
    """What is known of a register that may be either. Only rows can be absent, before the first."""
    if isinstance(old, Form) and isinstance(new, Form):
        if old.constant is None or (new.constant and new.constant.key == old.constant.key):
            return old
        return replace(old, constant=None, example=old.constant)
    if old and new and (old.dtype, old.shape) != (new.dtype, new.shape):
        raise _rows_differ(label, old, new)
    rows = old or new
    assert isinstance(rows, Rows)
    return rows if old == new else replace(rows, count=None)


class _Explorer:
    def __init__(self, flow: Flow, new_planner: Callable[[], Planner]) -> None:
        self._flow, self._new_planner = flow, new_planner
        self._names = {register: name for name, register in flow.registers.items()}
        self._versions: dict[Block, dict[object, Version]] = {}
        self._pending: list[Version] = []  # a heap, so that a loop settles before what follows it

    def _too_many(self, block: Block, shapes: Mapping[int, Form], label: str) -> LimitError:
        earlier = [_shapes(version.state) for version in self._versions[block].values()]
        register = max(shapes, key=lambda r: len({each.get(r) for each in earlier}))
        first, last = earlier[0].get(register, shapes[register]), shapes[register]
        return LimitError(
            f"{label}: {quote(self._names.get(register, 'a tensor'))} keeps changing shape, from "
            f"{list(first.shape)} to {list(last.shape)}, but an exported model may reach a node "
            f"with at most {MOST_VERSIONS} sets of shapes"
        )

    def reach(self, block: Block, state: State, label: str) -> Version:
        versions, shapes = self._versions.setdefault(block, {}), _shapes(state)
        if version := versions.get(key := tuple(shapes.items())):
            old = version.state
            version.state = {r: _either(old.get(r), state.get(r), label) for r in old | state}
            if version.state == old or version in self._pending:
                return version
        elif len(versions) == MOST_VERSIONS:
            raise self._too_many(block, shapes, label)
        else:
            version = versions[key] = Version(block, state, len(versions))
        heapq.heappush(self._pending, version)
        return version

    def _tracer(
        self, version: Version, examples: Examples, like: BlindTracer | None = None
    ) -> BlindTracer:
        forms = {r: form for r, form in version.state.items() if isinstance(form, Form)}
        return BlindTracer(self._new_planner(), self._flow, version.block, forms, examples, like)

    def _trace(self, version: Version) -> tuple[BlindTracer, Program]:
        refusals = []
        for fill in _FILLS:
            tracer = self._tracer(version, Examples(fill))
            try:
                return tracer, tracer.plan()
            except DependsOnDataError as error:
                refusals.append(UnsupportedError(str(error)))
        raise refusals[0]

    def _alternatives(
        self, version: Version, first: BlindTracer
    ) -> Iterator[tuple[BlindTracer, Program]]:
        """The plans for positions that the first does not cover, such as negative ones."""
        tried, points = [first.guards], [*first.guards.just_outside()]
        for point in points:
            if len(tried) < _MOST_TRIALS and not any(guards.cover(point) for guards in tried):
                tracer = self._tracer(version, first.examples._replace(point=point), first)
                with contextlib.suppress(LanewiseError):
                    yield tracer, tracer.plan()
                tried.append(tracer.guards)
                points += tracer.guards.just_outside()

    def _appended(self, earlier: Form | Rows | None, row: Form, room: int, label: str) -> Rows:
        rows = Rows(row.dtype, (room, *row.shape), 1)
        if row.open_axes:
            raise UnsupportedError(f"{label}: the rows of a scan output vary in size, but {WHY}")
        if rows.bytes >= _MOST_ROW_BYTES:
            raise LimitError(
                f"{label}: its trip count of {room:,} allows a scan output of 2 GiB or more"
            )
        if earlier is None:
            return rows
        assert isinstance(earlier, Rows)
        if (earlier.dtype, earlier.shape) != (rows.dtype, rows.shape):
            raise _rows_differ(label, earlier, rows)
        return replace(rows, count=None if earlier.count is None else earlier.count + 1)

    def _ways(self, version: Version, tracer: BlindTracer, out: Exit) -> Iterator[Way]:
        program, results = version.program, version.results()
        assert program is not None
        label, moves = program.ending.label, dict(out.moves)
        state = {r: form for r, form in version.state.items() if r not in out.frees}
        state |= {r: Form(c.dtype, c.shape, constant=c) for r, c in tracer.constants.items()}
        state |= {register: results[number] for register, number in moves.items()}
        rows = {
            r: self._appended(version.state.get(r), results[n], tracer.trips[r].most, label)
            for r, n in moves.items()
            if program.outputs[n].placement == Placement.APPENDED
        }
        state = {
            register: form
            for register, form in (state | rows).items()
            if register not in self._names
            or self._flow.is_live(self._names[register], out.block.position)
        }
        if_true = len(program.ending.exits) > 1 and out is program.ending.exits[0]

        def way(changed: Mapping[int, Form], if_one_row: int | None = None) -> Way:
            after = _renumbered({r: changed.get(r, form) for r, form in state.items()})
            return Way(self.reach(out.block, after, label), after, moves, if_true, if_one_row)

        def finished(count: int, *open_axes: tuple[int, int]) -> dict[int, Form]:
            return {r: Form(x.dtype, (count, *x.shape[1:]), open_axes) for r, x in rows.items()}

        if not rows or out.block.position <= version.block.position:
            yield way({})
            return
        first = next(iter(rows))
        most, is_exact = tracer.trips[first]
        if rows[first].count or is_exact or most == 1:
            yield way(finished(rows[first].count or most))
        else:
            yield way(finished(1), first)
            yield way(finished(most, (0, -1)))

    def _plan(self, version: Version) -> None:
        version.program, version.error, version.otherwise, version.ways = None, None, None, []
        try:
            first, program = self._trace(version)
        except InvalidInputError as error:  # as on the desk, only if a run comes here
            version.error = error
            return
        # A loop widens its own state, which all of its ways must still start from.
        state, version.readers = version.state, tuple(first.readers)

        def ways(tracer: BlindTracer, program: Program) -> list[Way]:
            source = replace(version, state=state, program=program)
            return [way for out in program.ending.exits for way in self._ways(source, tracer, out)]

        version.program, version.ways, last = program, ways(first, program), version
        for tracer, program in self._alternatives(version, first) if version.state == state else ():
            last.otherwise = replace(last, program=program, ways=ways(tracer, program))
            last = last.otherwise

    def run(self) -> None:
        while self._pending:
            self._plan(heapq.heappop(self._pending))


def explore(flow: Flow, fed: list[Form], new_planner: Callable[[], Planner]) -> list[Version]:
    """The versions that a run can reach, in the order of the model."""
    explorer = _Explorer(flow, new_planner)
    pending = [explorer.reach(Block(), dict(enumerate(fed)), "")]
    explorer.run()
    reached = dict.fromkeys(pending)
    while pending:
        version = pending.pop()
        following = (version.otherwise, *(way.target for way in version.ways))
        fresh = dict.fromkeys(each for each in following if each and each not in reached)
        reached |= fresh
        pending += fresh
    return sorted(reached)
