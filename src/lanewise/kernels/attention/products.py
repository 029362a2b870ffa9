"""The two products of attention: rows of keys or values, times a panel of queries or weights.

Coding the rows pays only if several panels use them, so that is decided for each task.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lanewise.dtypes import FLOAT32, INT32
from lanewise.jit import Int, Pointer, Value, as_value, either, loop, minimum, scratch, target
from lanewise.kernels.product import coarse, paired
from lanewise.kernels.product.coded import Coded, CodedPanel, Form, Note, Source, with_factors
from lanewise.kernels.views import View

_LEAST_PANELS = {FLOAT32: 5, INT32: 3}  # that use each row, for coding to pay; by the sums' dtype
Sums = Iterator[tuple[Int, list[list[Value]]]]  # of some rows, after the first one's number


class Forms(NamedTuple):
    """How each product is coded, if at all."""

    keys: Form | None = None
    values: Form | None = None  # in int16


def codes(form: Form | None, panels: Int) -> Iterator[Form | None]:
    """Branches on whether a task takes the `form`."""
    for is_worthwhile in either(form is not None and panels >= _LEAST_PANELS[form.tile.dot.total]):
        yield form if is_worthwhile else None


def encode_panel(floats: Pointer, terms: Int, into: CodedPanel) -> None:
    (paired if into.form.tile.dot.total.is_float else coarse).encode_panel(floats, terms, into)


@dataclass(frozen=True)
class CodedRows:
    memory: Pointer
    form: Form

    @staticmethod
    def room(rows: int, form: Form | None) -> Pointer:
        return scratch(FLOAT32, -(-rows // form.tile.rows) * form.size if form else 0)

    def _tiles(self, count: Int) -> Iterator[tuple[Int, Coded]]:
        height = self.form.tile.rows
        for top in loop(0, count, height):
            yield top, Coded(self.memory + top // height * self.form.size, self.form)

    def encode(self, rows: View) -> None:
        """From [row, term], where the terms lie side by side."""
        (count, terms), tile = rows.shape, self.form.tile
        offsets = scratch(target().index, tile.rows)
        for top, coded in self._tiles(count):
            for row in range(tile.rows):
                offsets[row] = minimum(top + row, count - 1) * rows.strides[0]
            source = Source(rows.pointer, offsets, terms)
            (paired if tile.dot.total.is_float else coarse).encode(source, coded)

    def multiply(self, count: Int, terms: Int, panel: CodedPanel) -> Sums:
        """The last rows may be repeats."""
        tile = self.form.tile
        for top, coded in self._tiles(count):
            is_even = coded.note(Note.EVENNESS)[0] >= panel.need[0]
            height = as_value(minimum(count - top, tile.rows))
            for first, totals in coded.multiply(height, terms, panel.columns, is_even):
                by_row = coded.note(Note.FACTOR) + first
                totals = with_factors(totals, panel.factors, tile)
                yield top + first, [[x * by_row[n] for x in xs] for n, xs in enumerate(totals)]
