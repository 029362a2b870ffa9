"""The time loop of RNN, GRU and LSTM.

Hidden units come in panels, each a whole number of vectors wide. All the gates of a panel are
summed before the cell's arithmetic finishes them. Large layers code their states as products do.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lanewise.dtypes import FLOAT32
from lanewise.jit import (
    Int,
    Span,
    Value,
    as_value,
    ceil_div,
    fma,
    grid,
    loop,
    minimum,
    parallel,
    parallel_ranges,
    require,
    scratch,
    spans,
    target,
    where,
)
from lanewise.kernels.product.coded import Coding
from lanewise.kernels.product.coded_block import CodedBlock, Slicing
from lanewise.kernels.product.dots import Dot
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.views import Strided, View

Activation = Callable[[Value], Value]
_CODED_TILES = 4  # of states at a time
_SLICE_TERMS = 1024  # a running float32 sum of so many is off by at most 6e-5 of their magnitudes


class Layer(NamedTuple):
    inputs: View  # [steps, directions, batch, gates, units]: the input's product, with the biases
    weights: View  # [directions, panels, hidden size, gates, panel width], unless they are coded
    extra: View | None  # [directions, n, units]: LSTM's peepholes, or GRU's recurrent bias
    lengths: View | None  # [batch]
    hidden: View  # [2, directions, batch, units]: before and after a step, in turn
    memory: View  # [n, directions, batch, units]: what else a cell keeps
    out: View  # [steps, directions, batch, units]


@dataclass(frozen=True, eq=False)
class Unit:
    """One panel of one sequence at one step."""

    layer: Layer
    step: Int
    time: Int
    direction: Int
    row: Int
    span: Span

    @property
    def place(self) -> tuple[Int, Int, Span]:
        return self.direction, self.row, self.span

    @property
    def previous(self) -> Value:
        return self.layer.hidden[self.step & 1, *self.place]

    def input(self, gate: int) -> Value:
        return self.layer.inputs[self.time, self.direction, self.row, gate, self.span]

    def extra(self, number: int) -> Value:
        assert self.layer.extra is not None
        return self.layer.extra[self.direction, number, self.span]

    def if_running(self, value: Value, otherwise: Value | int) -> Value:
        """`value`, unless this step lies past the sequence's end."""
        if self.layer.lengths is None:
            return value
        length = self.layer.lengths[self.row].astype(target().index)
        return where(length > self.time, value, otherwise)

    def finish(self, hidden: Value) -> None:
        self.layer.hidden[~self.step & 1, *self.place] = self.if_running(hidden, self.previous)
        self.layer.out[self.time, *self.place] = self.if_running(hidden, 0)


# Yields each unit with adjacent gates' products: of the hidden state, or of a row of the memory.
Sweep = Callable[..., Iterator[tuple[Unit, list[Value]]]]


def rnn(sweep: Sweep, f: Activation) -> None:
    for unit, (product,) in sweep([0]):
        unit.finish(f(product + unit.input(0)))


def _gru_finish(unit: Unit, update: Value, candidate: Value) -> None:
    unit.finish(fma(update, unit.previous - candidate, candidate))


def gru_linear_before_reset(sweep: Sweep, f: Activation, g: Activation) -> None:
    for unit, (z, r, h) in sweep([0, 1, 2]):
        reset = f(r + unit.input(1))
        _gru_finish(unit, f(z + unit.input(0)), g(fma(reset, h + unit.extra(0), unit.input(2))))


def gru(sweep: Sweep, f: Activation, g: Activation) -> None:
    for unit, (z, r) in sweep([0, 1]):
        unit.layer.memory[0, *unit.place] = f(z + unit.input(0))
        unit.layer.memory[1, *unit.place] = f(r + unit.input(1)) * unit.previous
    for unit, (h,) in sweep([2], memory=1):
        _gru_finish(unit, unit.layer.memory[0, *unit.place], g(h + unit.input(2)))


def lstm(sweep: Sweep, f: Activation, g: Activation, h: Activation, *, coupled: bool) -> None:
    for unit, products in sweep([0, 1, 2, 3]):
        sums = [product + unit.input(gate) for gate, product in enumerate(products)]

        def gate(number: int, cell: Value) -> Value:
            peeps = unit.layer.extra is not None
            return f(fma(unit.extra(number), cell, sums[number]) if peeps else sums[number])

        old = unit.layer.memory[0, *unit.place]
        admit = gate(0, old)
        cell = fma(1 - admit if coupled else gate(2, old), old, admit * g(sums[3]))
        unit.layer.memory[0, *unit.place] = unit.if_running(cell, old)
        unit.finish(gate(1, cell) * h(cell))


# The rows of some gates of a panel, each as its number and a vector for each gate.
_Sums = Iterator[tuple[Int, list[Value]]]


class Plain(NamedTuple):
    """The states times the weights as they are."""

    dot: Dot
    size: int  # of a state
    width: int  # of a panel

    @property
    def height(self) -> int:
        return target().registers // 8

    def prepare(self, states: View) -> Iterator[Callable[[Layer, Int, Int, Sequence[int]], _Sums]]:
        """Gives a way to multiply some of the `states` by a panel, until all are done."""

        def multiply(layer: Layer, direction: Int, panel: Int, gates: Sequence[int]) -> _Sums:
            weights, width = layer.weights, self.width
            for rows in spans(0, states.shape[0], 1, unroll=self.height):
                tile = Tile(self.dot, len(gates) * width // self.dot.lanes, rows.width)

                def slice_from(first: Int) -> list[list[Value]]:
                    places = [states.at(rows.start + i) + first for i in range(rows.width)]
                    depth = Strided((minimum(self.size - first, _SLICE_TERMS),), (1,))
                    columns = weights.at([direction, panel, first, gates[0]])
                    return tile.multiply(places, depth, columns, panel_stride=weights.strides[2])

                # Through memory, so that the cell's arithmetic is compiled once for all the rows.
                sums = scratch(self.dot.total, rows.width * tile.width)
                tile.store(slice_from(0), sums)
                for first in loop(_SLICE_TERMS, self.size, _SLICE_TERMS):
                    tile.store(slice_from(first), sums, add=True)
                for i in loop(rows.width):
                    line = sums + i * tile.width
                    yield rows.start + i, [line[Span(g * width, width)] for g in range(len(gates))]

        yield multiply


class Recoded(NamedTuple):
    """The same in a faster step. The weights' columns are [directions, panels, gates, width]."""

    coding: Coding
    slicing: Slicing
    size: int
    width: int

    @property
    def height(self) -> int:
        return self.slicing.form.tile.rows

    def prepare(self, states: View) -> Iterator[Callable[[Layer, Int, Int, Sequence[int]], _Sums]]:
        form, most = self.slicing.form, _CODED_TILES * self.height
        slices, tile_size = -(-self.size // self.slicing.length(self.size)), form.size
        room = scratch(FLOAT32, slices * _CODED_TILES * tile_size)
        memory = View((slices, _CODED_TILES), (_CODED_TILES * tile_size, tile_size), room)
        for top in loop(0, states.shape[0], most):
            count = minimum(most, states.shape[0] - top)
            block = CodedBlock(memory, count, 1, self.size, self.coding, self.slicing)
            rows = Strided(states.shape[:1], states.strides[:1])
            block.encode(states.pointer, rows, Strided((self.size,), (1,)), top)

            def multiply(layer: Layer, direction: Int, panel: Int, gates: Sequence[int]) -> _Sums:
                _, directions, _, gate_count, units = layer.inputs.shape
                first = (direction * (units // self.width) + panel) * gate_count + gates[0]
                sums, size = scratch(FLOAT32, len(gates) * most * self.width), most * self.width
                for gate in loop(len(gates)):
                    columns, into = directions * gate_count * units, sums + gate * size
                    list(block.multiply(layer.weights, columns, first + gate, into))
                for row in loop(count):
                    line = sums + row * self.width
                    yield top + row, [line[Span(g * size, self.width)] for g in range(len(gates))]

            yield multiply


def _shared(panels: Int, cost: Int, step: Int) -> Iterator[Int]:
    """Each thread's panels, back and forth: those it used last are still in its cache."""
    for start, stop in parallel_ranges(panels, cost):
        for panel in loop(start, stop):
            yield where(as_value(step & 1) == 0, panel, start + stop - 1 - panel)


def recur(
    layer: Layer,
    cell: Callable[[Sweep], None],
    product: Plain | Recoded,
    *,
    backward: int,
    wide: bool,
) -> None:
    """Run all the steps. Directions from number `backward` on go from the last step to the first.

    Threads share the panels of each step in a `wide` layer, and otherwise the sequences.
    """
    steps, directions, batch, gate_count, units = layer.inputs.shape
    depth, width, height = product.size, product.width, product.height
    panels = units // width
    if layer.lengths is not None:
        for row in loop(batch):
            length = layer.lengths[row].astype(target().index)
            message = "a sequence's length is {}, but there are {} steps"
            require((length >= 0) & (length <= steps), message, length, steps)
    share, work = batch if wide else height, depth * gate_count * width // 4
    groups = [directions, 1 if wide else ceil_div(batch, height)]
    for direction, group in grid(groups) if wide else parallel(groups, steps * panels * work):
        first = group * share
        is_all = wide or (isinstance(batch, int) and batch <= height)
        count = batch if is_all else minimum(share, batch - first)
        for step in loop(steps):
            time = where(as_value(direction) >= backward, steps - 1 - step, step)

            def sweep(
                gates: Sequence[int], memory: int | None = None
            ) -> Iterator[tuple[Unit, list[Value]]]:
                states, side = (
                    (layer.hidden, step & 1) if memory is None else (layer.memory, memory)
                )
                own = View((count,), states.strides[2:3], states.at([side, direction, first]))
                for multiply in product.prepare(own):
                    for panel in _shared(panels, batch * work, step) if wide else loop(panels):
                        for row, sums in multiply(layer, direction, panel, gates):
                            span = Span(panel * width, width)
                            yield Unit(layer, step, time, direction, first + row, span), sums

            cell(sweep)
