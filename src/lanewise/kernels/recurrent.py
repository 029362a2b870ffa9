"""The time loop of RNN, GRU and LSTM.

Hidden units come in panels, each a whole number of vectors wide. All the gates of a panel are
summed in registers, where the cell's arithmetic finishes them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lanewise.jit import (
    Int,
    Pointer,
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
from lanewise.kernels.product.dots import Dot
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.views import Strided, View

Activation = Callable[[Value], Value]


class Layer(NamedTuple):
    inputs: View  # [steps, directions, batch, gates, units]: the input's product, with the biases
    weights: View  # [directions, panels, hidden size, gates, panel width]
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


def _products(dot: Dot, weights: View, panel: Pointer, gates: int, states: list[Pointer]) -> View:
    """[states, gates, panel width]: each of the states times some gates of a panel."""
    *_, depth, _, width = weights.shape
    assert isinstance(width, int)
    tile = Tile(dot, gates * width // dot.lanes, len(states))
    sums = tile.multiply(states, Strided((depth,), (1,)), panel, panel_stride=weights.strides[2])
    # Through memory, so that the cell's arithmetic is compiled once and not for each row.
    staged = scratch(dot.total, len(states) * tile.width)
    for row, totals in enumerate(sums):
        for span, total in zip(tile.spans(row * tile.width), totals, strict=True):
            staged[span] = total
    return View((len(states), gates, width), (tile.width, width, 1), staged)


def _shared(panels: Int, cost: Int, step: Int) -> Iterator[Int]:
    """Each thread's panels, back and forth: those it used last are still in its cache."""
    for start, stop in parallel_ranges(panels, cost):
        for panel in loop(start, stop):
            yield where(as_value(step & 1) == 0, panel, start + stop - 1 - panel)


def recur(
    layer: Layer, cell: Callable[[Sweep], None], dot: Dot, *, backward: int, wide: bool
) -> None:
    """Run all the steps. Directions from number `backward` on go from the last step to the first.

    Threads share the panels of each step in a `wide` layer, and otherwise the sequences.
    """
    steps, directions, batch, gate_count, _ = layer.inputs.shape
    _, panels, depth, _, width = layer.weights.shape
    assert isinstance(width, int)
    height = target().registers // 8
    if layer.lengths is not None:
        for row in loop(batch):
            length = layer.lengths[row].astype(target().index)
            message = "a sequence's length is {}, but there are {} steps"
            require((length >= 0) & (length <= steps), message, length, steps)
    share, work = batch if wide else height, depth * gate_count * width // 4
    groups = [directions, 1 if wide else ceil_div(batch, height)]
    for direction, group in grid(groups) if wide else parallel(groups, steps * panels * work):
        first = group * share
        stop = (
            batch if isinstance(batch, int) and batch <= height else minimum(first + share, batch)
        )
        for step in loop(steps):
            time = where(as_value(direction) >= backward, steps - 1 - step, step)

            def sweep(
                gates: Sequence[int], memory: int | None = None
            ) -> Iterator[tuple[Unit, list[Value]]]:
                states, side = (
                    (layer.hidden, step & 1) if memory is None else (layer.memory, memory)
                )
                for panel in _shared(panels, batch * work, step) if wide else loop(panels):
                    for rows in spans(first, stop, 1, unroll=height):
                        places = [
                            states.at([side, direction, rows.start + i]) for i in range(rows.width)
                        ]
                        columns = layer.weights.at([direction, panel, 0, gates[0]])
                        tile = _products(dot, layer.weights, columns, len(gates), places)
                        for i in loop(rows.width):
                            span = Span(panel * width, width)
                            unit = Unit(layer, step, time, direction, rows.start + i, span)
                            yield unit, [tile[i, g, span.at(0)] for g in range(len(gates))]

            cell(sweep)
