"""Plans every class of shapes that can reach each block of a graph.

All the points go through the model's flow together, and down both ways of each branch. At a block,
the most usual point that no attempt takes yet is planned, until none is left. Then new points are
made around those that were planned, until they bring nothing new.
"""

import contextlib
import functools
import gc
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lanewise.compiler.lifetimes import Flow
from lanewise.compiler.program import Block, Expected, Held, HostCall, Program, Registers
from lanewise.dtypes import Array, from_numpy
from lanewise.errors import LanewiseError
from lanewise.graph import randomness
from lanewise.graph.operands import flatten
from lanewise.model import sequences
from lanewise.model.graph import Graph
from lanewise.preparing.arrivals import Arrival, joined
from lanewise.preparing.classes import Attempt, Evaluation, State, Value
from lanewise.preparing.examples import Example, run_to
from lanewise.preparing.inputs import OpenSizes
from lanewise.preparing.points import Column, Mask, Points, Quantity
from lanewise.runtime import blocks, prepared
from lanewise.runtime.function import as_native, planning
from lanewise.runtime.plan_cache import fits, guards_of
from lanewise.runtime.resources import Resources
from lanewise.runtime.runner import ProgramSource, planner_for

_MOST_ROUNDS = 4
MOST_PROGRAMS = 256  # of one block
_MOST_ATTEMPTS = 4 * MOST_PROGRAMS  # with those that are refused
_MOST_PINNED = 6  # after so many programs that each fit one value of a size, more would not end
_MOST_LAPS = 8  # of a loop, whose tensors may grow for ever
_FARTHEST_RUN = 3  # doublings of the inputs' usual bytes, beyond which the model is not run
_MOST_BYTES = 1 << 32  # in the registers, but for the usual call
_TOO_MANY = "it has too many classes of shapes, so only the most usual were prepared"
_PINNED = "each value of some size needs its own program, and only a few were prepared"


def _bytes(state: State) -> Any:
    return sum(math.prod(v.shape, start=1.0) * v.dtype.itemsize for v in state.values())


def _affordable(arrival: Arrival) -> Arrival:
    held = np.broadcast_to(_bytes(arrival.state), len(arrival.points))
    is_usual = (arrival.points == 0) & (arrival.distance == 0)
    return arrival.rows((held <= _MOST_BYTES) | is_usual)


@contextlib.contextmanager
def _collecting_afterwards() -> Iterator[None]:
    """A plan is garbage once it is made. Passes over it before then take a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _table_limits(column: int, example: int, is_seen: bool) -> tuple[float, float]:
    """Of an entry in the table of a sequence."""
    if column == sequences.Column.RANK:
        return (example, example) if is_seen else (0, 2)
    return (sequences.SPARE_ELEMENTS if column == sequences.Column.START else 0), math.inf


class Explorer:
    """`found` is told of each program, and `advanced` of the share of a block that is done."""

    def __init__(
        self,
        graph: Graph,
        resources: Resources,
        found: Callable[[Block, Program], None],
        advanced: Callable[[float], None],
    ) -> None:
        self._graph, self._resources, self._found = graph, resources, found
        self._flow, self._advanced = Flow(graph, resources.constants), advanced
        self._data_of = {self._flow.tables[name]: n for name, n in self._flow.registers.items()}
        self._attempts: dict[Block, list[Attempt]] = defaultdict(list)
        self._runnable: dict[Block, list[Program]] = defaultdict(list)
        self._expected: dict[int, Expected] = {}
        self.gaps: dict[str, None] = {}  # what will still be compiled when it is called for
        self.answered: tuple[int, ...] | None = None  # the first sizes that get to the end
        self._planned: list[tuple[int, ...]] = []  # the sizes that each program was made for
        self._seen: dict[object, Example] = {}  # by block and sizes

    @property
    def first_error(self) -> LanewiseError | None:
        attempts = itertools.chain(*self._attempts.values())
        return next((attempt.error for attempt in attempts if attempt.error), None)

    def explore(self, sizes: OpenSizes) -> None:
        self._round(sizes, Points(sizes.usual), is_first=True)
        if self.answered is None:
            return
        # A size that the model all but fixes, such as that of a head, is now known.
        tried = zip(sizes.usual, self.answered, zip(*self._planned, strict=True), strict=True)
        usual = [guess if guess in valid or n < 2 else n for guess, n, valid in tried]
        fresh = self._planned.copy()
        for _ in range(_MOST_ROUNDS if usual else 1):
            before = len(self._planned)
            self._round(sizes, Points(usual, [*dict.fromkeys(fresh)]))
            if not (fresh := self._planned[before:]):
                break

    def _round(self, sizes: OpenSizes, points: Points, *, is_first: bool = False) -> None:
        """Blocks are taken in the order of the flow, so that the ways to one can be joined."""
        self._points, self._inputs = points, sizes.state(points)
        self._input_bytes = np.broadcast_to(_bytes(self._inputs), points.count)
        self._is_done: Callable[[], bool] = lambda: is_first and self.answered is not None
        start = Arrival(Block(), self._inputs, np.arange(points.count), points.distance)
        pending: dict[tuple[int, tuple[Any, ...]], list[Arrival]] = {(0, start.kind): [start]}
        seen: dict[object, Column] = defaultdict(lambda: np.zeros(0))
        while pending and not self._is_done():
            lap, kind = key = min(pending, key=lambda key: (key[0], key[1][0].position))
            arrival, seen[kind] = _affordable(joined(pending.pop(key))).without(seen[kind])
            for following in self._visit(arrival) if arrival else ():
                its_lap = lap + (following.block.position < kind[0].position)
                its_lap += following.block == kind[0]
                if its_lap < _MOST_LAPS:
                    pending.setdefault((its_lap, following.kind), []).append(following)

    @functools.cached_property
    def _on_this_machine(self) -> ProgramSource:
        model = replace(self._resources.model, key="")  # so that its programs are not stored
        return ProgramSource(self._graph, Resources(model, self._resources.settings))

    def _to_run(self, block: Block, held: Registers, expected: Mapping[int, Expected]) -> Program:
        for program in self._runnable[block]:
            if fits(guards_of(program), held, self._resources.settings):
                self._resources.weights.place(program)
                return program
        self._runnable[block].append(self._on_this_machine.program(block, held, expected))
        return self._runnable[block][-1]

    def _example(self, arrival: Arrival) -> Example:
        point, sizes = int(arrival.points[arrival.nearest()]), self._input_bytes
        if arrival.block == Block() or sizes[point] > sizes[0] * 2**_FARTHEST_RUN:
            return Example()
        held = (self._inputs.get(n) for n in range(self._flow.first_answer))
        count = len(self._graph.inputs) * (1 + self._flow.takes_sequences)
        inputs = [
            value.held(point).array if value else None for value in itertools.islice(held, count)
        ]
        if (key := (arrival.block, self._points.sizes_at(point))) not in self._seen:
            self._seen[key] = run_to(
                self._to_run, self._resources, inputs, arrival.block, arrival.state
            )
        return self._seen[key]

    def _attempt(self, arrival: Arrival, point: int, known: Mapping[int, Array]) -> Attempt:
        made: list[Attempt] = []

        @functools.cache
        def held(register: int) -> Held | None:
            value = arrival.state.get(register)
            return value.held(point, known.get(register)) if value else None

        def plan() -> None:
            planner = planner_for(self._flow, self._resources)
            planner.plan.symbols.least_dimension = 1
            made.append(Attempt(planner, self._flow, arrival.block, held, self._expected))

        with _collecting_afterwards():
            planning(self._resources.settings, plan)
        return made[0]

    def _keep(self, block: Block, attempt: Attempt) -> None:
        self._attempts[block].append(attempt)
        try:
            if attempt.program:
                self._found(block, attempt.program)
        except LanewiseError as error:  # its constants are only folded now
            attempt.refuse(error)
        if program := attempt.program:
            for register, new in program.ending.expected:
                self._expected[register] = blocks.widened(self._expected.get(register), new)
            if prepared.can_run(self._resources.target):
                self._runnable[block].append(program)

    def _is_full(self, block: Block) -> bool:
        attempts = self._attempts[block]
        programs = sum(attempt.program is not None for attempt in attempts)
        if is_full := programs >= MOST_PROGRAMS or len(attempts) >= _MOST_ATTEMPTS:
            self.gaps[_TOO_MANY] = None
        return is_full

    def _visit(self, arrival: Arrival) -> list[Arrival]:
        following: list[Arrival] = []
        left, drawn = np.full(len(arrival.points), True), list[int]()
        pinned: dict[bytes, set[int]] = defaultdict(set)
        known = functools.cache(lambda: self._example(arrival))

        def draw(register: int, offset: int, planned: int) -> Quantity:
            dtype, example = (value := arrival.state[register]).dtype, known()
            if value.is_contiguous and (seen := example.element(register, offset)) is not None:
                planned = seen
            if dtype.is_float:
                self.gaps["a shape depends on floats, of which one value was prepared"] = None
                return planned
            limits = dtype.lowest, dtype.largest
            alike = [*example.equal_to(planned, arrival.state)]
            if value.is_table:
                limits = _table_limits(offset // dtype.itemsize, planned, register in example.small)
                data = arrival.state[self._data_of[register]]  # one item may hold it all
                alike.append(data.shape[0] - sequences.SPARE_ELEMENTS)
            column, distance = self._points.element(arrival.points, planned, alike, *limits)
            column[arrival.nearest(left)] = planned
            arrival.distance = arrival.distance + distance
            drawn.append(register)
            return column

        def take(attempt: Attempt, evaluation: Evaluation) -> Mask:
            """Gives the points that are left."""
            if not (taken := evaluation.taken(left)).any():
                return left
            rest: Mask = left & ~taken
            if not (program := attempt.program):
                return rest
            if self.answered is None and not program.ending.exits:
                self.answered = self._points.sizes_at(arrival.points[arrival.nearest(taken)])
            for way in program.ending.exits:
                after = replace(arrival, block=way.block, state=evaluation.after(way)).rows(taken)
                call = program.ending.host
                following.extend(self._after_python(after, call) if call else [after])
            for column, value in evaluation.pins():
                (values := pinned[column.tobytes()]).add(value)
                if len(values) >= _MOST_PINNED:
                    if ((fewer := rest & np.isin(column, [0, 1, *values])) != rest).any():
                        self.gaps[_PINNED] = None
                    rest = fewer
            return rest

        for attempt in self._attempts[arrival.block]:
            if left.any() and attempt.takes_kinds(arrival.state):
                left = take(attempt, Evaluation(attempt, arrival.state, draw))
        while left.any() and not self._is_done() and not self._is_full(arrival.block):
            point = arrival.nearest(left)
            attempt = self._attempt(arrival, point, known().small)
            drawn.clear()
            evaluation = Evaluation(attempt, arrival.state, draw)
            evaluation.draw_all()
            if drawn and arrival.nearest(evaluation.taken(left)) != point and attempt.program:
                continue  # its kernels should be cut for more usual values of what it reads
            self._keep(arrival.block, attempt)
            self._planned += [self._points.sizes_at(arrival.points[point])] * bool(attempt.program)
            left = take(attempt, evaluation) & (np.arange(len(left)) != point)
            self._advanced(1 - left.mean())
        return following

    def _after_python(self, arrival: Arrival, call: HostCall) -> list[Arrival]:
        """The operator is called at one point, and its results keep those shapes at all."""
        point = arrival.nearest()
        values = (arrival.state[register] for register in itertools.count(call.first))
        try:
            arguments = blocks.nested(call.arguments, (v.held(point).array for v in values))
            with randomness.drawing_for(call.node, {}):
                results = list(call.function(*arguments))
        except LanewiseError:
            self.gaps["what follows an operator in Python was not reached"] = None
            return []
        arrays = [as_native(x) for x in flatten(results) if x is not None]
        made = (Value.dense(from_numpy(array.dtype), array.shape) for array in arrays)
        answers = *arrival.block.answers, (call.ordinal, blocks.nesting_of(results))
        state = {**arrival.state, **dict(enumerate(made, call.first))}
        return [replace(arrival, block=arrival.block._replace(answers=answers), state=state)]
