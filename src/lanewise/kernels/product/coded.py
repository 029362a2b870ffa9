"""A register tile whose rows were first put in a form that multiplies faster.

`paired` scales floats for the paired step, and `coarse` rounds them to int16. Either way a slice of
a row has a factor, which its sums must be multiplied by.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from lanewise.dtypes import FLOAT32, INT32
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    either,
    fold_each,
    loop,
    spans,
    split,
    table,
    target,
)
from lanewise.jit.module import Arithmetic
from lanewise.kernels.product.dots import Dot
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.views import Strided, View

PERIOD = 3  # plain steps in a paired one: a pair, and one more that keeps all four ports busy
MOST_ROWS = 8  # of a coded tile


@dataclass(frozen=True)
class Paired(Dot):
    """Winograd's step of 1968, for processors whose adders are idle in a plain product.

    (a0 + b1) * (a1 + b0) is a0*b0 + a1*b1, plus a0*a1 of the row and b0*b1 of the column. So two
    additions and one multiply-add take two steps, once the sums of those corrections are
    subtracted. The operands are laid out as for the `plain` step.
    """

    plain: Dot = None  # type: ignore[assignment]

    @classmethod
    def of(cls, dot: Dot) -> "Paired":
        return cls(dot.left, dot.right, dot.total, dot.lanes, PERIOD * dot.depth, plain=dot)

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic.PAIRED if self.total.is_float else Arithmetic.PAIRED_INT16

    def advance(
        self, totals: Sequence[Sequence[Variable]], rows: Sequence[Pointer], at: Sequence[Pointer]
    ) -> None:
        dot = self.plain.here()
        group = dot.lanes * dot.depth
        right = [(dot.load_right(b), dot.load_right(b + group)) for b in at]
        for row, row_totals in zip(rows, totals, strict=True):
            a0, a1 = dot.load_left(row), dot.load_left(row + dot.depth)
            for total, (b0, b1) in zip(row_totals, right, strict=True):
                total.set(dot.step(total, a0 + b1, a1 + b0))
        dot.advance(totals, [row + 2 * dot.depth for row in rows], [b + 2 * group for b in at])


class Note(IntEnum):
    """What is kept of each row of a coded tile."""

    FACTOR = 0
    CORRECTION = 1  # negated
    EVENNESS = 2  # only the first: the least of all the rows


@dataclass(frozen=True)
class Form:
    """A coded tile's rows of up to `length` terms, and then its notes."""

    tile: Tile  # with the plain step
    length: int
    pairs: bool

    @property
    def stride(self) -> int:
        """Between the rows: an odd number of vectors, so that they use all the cache's sets."""
        group = self.tile.dot.lanes * self.tile.dot.depth
        return (-(-self.length // group) | 1) * group

    @property
    def size(self) -> int:
        """In floats, and whole cache lines."""
        return self.tile.rows * self.stride // self.tile.dot.depth + 4 * MOST_ROWS

    def steps(self, terms: Int) -> Int:
        return (terms + (self.tile.dot.depth - 1)) // self.tile.dot.depth


class Columns(NamedTuple):
    """A slice of a panel, with each of its vectors in a stream of its own."""

    start: Pointer
    apart: Int
    corrections: Pointer  # [column]


@dataclass(frozen=True)
class CodedPanel:
    """Columns that are coded at run time: corrections, factors and a need, and then the streams."""

    memory: Pointer  # of floats
    form: Form

    @staticmethod
    def lines(form: Form) -> int:
        """Its size, in lines of a float for each column."""
        return 3 + form.stride // form.tile.dot.depth

    @property
    def factors(self) -> Pointer:
        return self.memory + self.form.tile.width

    @property
    def need(self) -> Pointer:
        """The evenness that rows must have to be paired with these columns."""
        return self.memory + 2 * self.form.tile.width

    @property
    def columns(self) -> Columns:
        dot, start = self.form.tile.dot, self.memory + 3 * self.form.tile.width
        return Columns(
            start.view(dot.left), self.form.stride * dot.lanes, self.memory.view(dot.total)
        )

    def _at(self, vector: int, step: Int) -> Pointer:
        (start, apart, _), dot = self.columns, self.form.tile.dot
        return start + (vector * apart + step * (dot.lanes * dot.depth))

    def store(self, step: Int, values: Value) -> None:
        for vector, part in enumerate(split(values, values.lanes // self.form.tile.vectors)):
            self._at(vector, step)[Span(0, part.lanes)] = part

    def note_corrections(self, terms: Int) -> None:
        """Once the steps are stored."""
        dot, by_vector = self.form.tile.dot.here(), self.form.tile.spans()
        totals = [Variable(0, dot.total, dot.lanes) for _ in by_vector]
        for step in loop(0, self.form.steps(terms) // PERIOD * PERIOD, PERIOD):
            for vector, total in enumerate(totals):
                pair = (dot.load_right(self._at(vector, step + n)) for n in (0, 1))
                total.set(dot.step(total, *pair))
        for span, total in zip(by_vector, totals, strict=True):
            self.columns.corrections[span] = total


# Gives the code for each step of the rows from a given one on: of that many rows and plain steps.
EachStep = Callable[[Int, int, int], Callable[[], None]]


@dataclass(frozen=True)
class Coded:
    memory: Pointer  # of floats
    form: Form

    def row(self, number: Int) -> Pointer:
        return self.memory.view(self.form.tile.dot.left) + number * self.form.stride

    def rows(self) -> list[Pointer]:
        return [self.row(number) for number in range(self.form.tile.rows)]

    def note(self, which: Note) -> Pointer:
        notes = self.row(self.form.tile.rows).view(FLOAT32) + which * MOST_ROWS
        return notes.view(self.form.tile.dot.total) if which is Note.CORRECTION else notes

    def note_corrections(self, terms: Int) -> None:
        """Once the rows are there."""
        dot, form = self.form.tile.dot.here(), self.form
        words = np.arange(form.stride // dot.depth)
        firsts = table(-(words % PERIOD == 0).astype(np.int32))
        totals = [Variable(0, dot.total, dot.lanes) for _ in self.rows()]
        for span in spans(0, form.steps(terms) // PERIOD * PERIOD, dot.lanes):
            is_first = firsts[span]
            for row, total in zip(self.rows(), totals, strict=True):
                first, second = (
                    ((row.view(INT32) + n)[span] & is_first).view(dot.left) for n in (0, 1)
                )
                total.set(dot.step(total, first, second))
        self.note(Note.CORRECTION)[Span(0, MOST_ROWS)] = -by_row(totals, Value.__add__)

    def multiply(
        self,
        count: Int,
        terms: Int,
        columns: Columns,
        is_even: Value | bool,
        each_step: EachStep = lambda *_: lambda: None,
    ) -> Iterator[tuple[Int, list[list[Value]]]]:
        """Some rows' first number and their sums, until `count` rows are covered.

        Unless they fill most of the tile, and may be paired, they go half a tile at a time.
        """
        tile, steps = self.form.tile, self.form.steps(terms)
        dot, half = replace(tile.dot, right=columns.start.dtype), tile.rows // 2

        def take(
            step: Dot,
            top: Int,
            height: int,
            done: Int,
            many: Int,
            initial: list[list[Value]] | None,
        ) -> list[list[Value]]:
            return replace(tile, dot=step).multiply(
                [self.row(top + number) + done * dot.depth for number in range(height)],
                Strided((many,), (step.depth,)),
                columns.start + done * (dot.lanes * dot.depth),
                initial,
                stream_stride=columns.apart,
                each_step=each_step(top, height, step.depth // dot.depth),
            )

        # With a loop that may not run at all, LLVM 22 spills the sums.
        paired = steps // PERIOD if self.form.pairs else 1
        for is_whole in either(
            is_even is not False and as_value(count > half) & is_even & (paired > 0)
        ):
            if not is_whole:
                for top in loop(0, count, half):
                    yield top, take(dot, top, half, 0, steps, None)
            elif self.form.pairs:
                of_columns = [columns.corrections[span] for span in tile.spans()]
                of_rows = (self.note(Note.CORRECTION)[row] for row in range(tile.rows))
                totals = [[row - column for column in of_columns] for row in of_rows]
                totals = take(dot, 0, tile.rows, steps - steps % PERIOD, steps % PERIOD, totals)
                yield 0, take(Paired.of(dot), 0, tile.rows, 0, paired, totals)
            else:
                yield 0, take(dot, 0, tile.rows, 0, steps, None)


class Source(NamedTuple):
    """`terms` floats of each row of a tile."""

    start: Pointer
    offsets: Pointer  # [row]
    terms: Int
    ahead: Int | None = None  # how far on the next tile's rows are likely to be

    def prefetch(self, row: Pointer, span: Span) -> None:
        caches = target().caches
        if self.ahead is not None and caches is not None:
            for line in range(0, span.width, caches.line // FLOAT32.itemsize):
                (row + (self.ahead + span.start + line)).prefetch(level=2)

    def rows(self, count: int) -> list[Pointer]:
        return [self.start + self.offsets[number] for number in range(count)]


class Coding(Protocol):
    def encode(self, source: Source, number: Int, into: Coded) -> None:
        """Slice `number` of a tile's rows."""

    def suits(self, rows: Coded, number: Int, panel: Int) -> Value:
        """Whether the whole tile may take its fastest step."""

    @property
    def corrections(self) -> View: ...

    @property
    def scales(self) -> View | None:
        """What the weights' columns must still be multiplied by, if anything."""

    @property
    def factors(self) -> View | None:
        """What their sums must."""


def with_factors(totals: list[list[Value]], factors: Pointer, tile: Tile) -> list[list[Value]]:
    """A tile's sums as floats, each times its column's factor."""
    by_column = [factors[span] for span in tile.spans()]
    return [[x.astype(FLOAT32) * f for x, f in zip(xs, by_column, strict=True)] for xs in totals]


def by_row(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Each row's vector folded into one of `MOST_ROWS` lanes."""
    return fold_each([*vectors, *[vectors[-1]] * (MOST_ROWS - len(vectors))], combine)
