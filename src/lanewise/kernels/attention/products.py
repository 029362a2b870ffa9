"""The two products of attention: rows of keys or values, times a panel of queries or weights.

Coding the rows pays only if several panels use them, so that is decided for each task.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from lanewise.dtypes import FLOAT32
from lanewise.jit import Int, Pointer, Value, as_value, loop, minimum, scratch, target
from lanewise.kernels.product import coarse, paired
from lanewise.kernels.product.coded import Coded, CodedPanel, Form, Note, Source
from lanewise.kernels.views import View

Sums = Iterator[tuple[Int, list[list[Value]]]]  # of some rows, after the first one's number


def encode_panel(floats: Pointer, terms: Int, into: CodedPanel) -> None:
    (paired if into.form.tile.dot.total.is_float else coarse).encode_panel(floats, terms, into)


@dataclass(frozen=True)
class CodedRows:
    memory: Pointer
    form: Form

    @classmethod
    def for_up_to(cls, rows: int, form: Form) -> "CodedRows":
        return cls(scratch(FLOAT32, -(-rows // form.tile.rows) * form.size), form)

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
                by_column = [panel.factors[span] for span in tile.spans()]
                by_row = coded.note(Note.FACTOR) + first
                yield (
                    top + first,
                    [
                        [
                            x.astype(FLOAT32) * f * by_row[n]
                            for x, f in zip(xs, by_column, strict=True)
                        ]
                        for n, xs in enumerate(totals)
                    ],
                )
