"""The register tile at the heart of every matrix product."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    ceil_div,
    grid,
    loop,
    when,
)
from lanewise.jit.module import Arithmetic, current
from lanewise.jit.targets import Target
from lanewise.kernels.product.dots import Dot, Folded, foldings
from lanewise.kernels.product.slices import FLOAT_TERMS
from lanewise.kernels.views import Strided

PRODUCTS_PER_OPERATION = 8  # of a tile, in the units in which `parallel` counts work
_MOST_ROWS = 10  # each row takes a general register for its pointer
# By its vectors. A narrow tile loads more for each product, and so does a low one.
_INEFFICIENCY = {1: 1.45, 2: 1.08, 3: 1.02, 4: 1.0, 5: 1.03}
_FOLDING_STEPS = 4  # that take as long as folding the lanes of one sum
_WORTHWHILE = 0.95  # of the plain tile's cost


def _steps(shape: Sequence[Int], unroll: int) -> Iterator[list[Int]]:
    """Like `grid`, with up to `unroll` steps of a fixed last axis in one turn of the loop."""
    *outer, length = shape
    if unroll == 1 or not isinstance(length, int):
        yield from grid(shape)
        return
    whole = length - length % unroll
    for index in grid(outer):
        for first in loop(0, whole, unroll):
            yield from ([*index, first + step] for step in range(unroll))
        yield from ([*index, step] for step in range(whole, length))


@dataclass(frozen=True)
class Tile:
    """Up to `rows` by `vectors` accumulators.

    The right operand comes in panels: `width` columns, with all their depth in a row in memory.
    """

    dot: Dot
    vectors: int
    rows: int

    @classmethod
    def for_columns(
        cls, on: Target, dot: Dot, columns: int | None, one_row: bool = False
    ) -> "Tile":
        """The shape that wastes least. `columns` is None if it changes between calls."""
        if dot.shapes:
            rows, vectors = dot.shapes[-1 if one_row else 0]
            return cls(dot, min(vectors, -(-columns // dot.lanes)) if columns else vectors, rows)
        usual, widest = (4, 5) if on.registers >= 32 else (2, 2)
        needed = usual if columns is None else -(-columns // dot.lanes)
        vectors = min(range(1, widest + 1), key=lambda v: -(-needed // v) * v * _INEFFICIENCY[v])
        return cls.of_width(on, dot, vectors)

    @classmethod
    def for_weights(cls, on: Target, dot: Dot, columns: int, runs: int, run: int) -> "Tile":
        """The same, with a folded step if that pays. The depth is `runs` of neighbouring terms."""
        plain = cls.for_columns(on, dot, columns)
        folded = [cls.for_columns(on, d, columns) for d in foldings(dot, run) if on.caches]
        best = min(folded, key=lambda tile: tile.cost(columns, runs, run), default=plain)
        pays = best.cost(columns, runs, run) < _WORTHWHILE * plain.cost(columns, runs, run)
        return best if pays else plain

    @classmethod
    def of_width(cls, on: Target, dot: Dot, vectors: int) -> "Tile":
        """With as many rows as the registers hold."""
        rows = (on.registers - vectors - dot.temporaries) // vectors
        return cls(dot, vectors, max(1, min(_MOST_ROWS, rows) // 2 * 2))

    @property
    def width(self) -> int:
        return self.vectors * self.dot.lanes

    def cost(self, columns: int, runs: int, run: int) -> float:
        """Of one row, in multiply-adds of a vector."""
        dot, steps = self.dot, runs * -(-run // self.dot.depth)
        folding = _FOLDING_STEPS * -(-steps // FLOAT_TERMS) * isinstance(dot, Folded)
        vectors = -(-columns // self.width) * self.vectors
        return vectors * (steps * _INEFFICIENCY[self.vectors] + folding)

    def panels(self, columns: Int) -> Int:
        return ceil_div(columns, self.width)

    def spans(self, start: Int = 0) -> list[Span]:
        return [Span(start + v * self.dot.lanes, self.dot.lanes) for v in range(self.vectors)]

    def multiply(
        self,
        rows: Sequence[Pointer],
        depth: Strided,
        panel: Pointer,
        initial: Sequence[Sequence[Value]] | None = None,
        *,
        panel_stride: Int | None = None,
        stream_stride: Int | None = None,
        each_step: Callable[[], None] = lambda: None,
    ) -> list[list[Value]]:
        """The sums over `depth` of each row times the panel, as one vector for each of `spans`.

        `depth` counts steps of the dot, and its strides say how they move along a row. With a
        `stream_stride`, each vector of the panel has all its depth in a row, that far from the
        next one's. `each_step` adds code to the loop, such as prefetches.
        """
        dot, zero = self.dot.here(), [[0] * self.vectors] * len(rows)
        if dot.arithmetic is not Arithmetic.FLOAT32 and "paired" not in current().arithmetic:
            current().arithmetic = dot.arithmetic.value
        totals = dot.accumulators(initial or zero)
        group = dot.lanes * dot.depth
        if panel_stride is None:
            panel_stride = group * (self.vectors if stream_stride is None else 1)
        apart = group if stream_stride is None else stream_stride
        position = Variable(0)
        for index in _steps(depth.shape, dot.unroll):
            offset, here = depth.locate(index)[0], panel + position
            columns = [here + v * apart for v in range(self.vectors)]
            dot.advance(totals, [row + offset for row in rows], columns)
            position += panel_stride
            each_step()
        return dot.sums(totals, len(rows))

    def store(self, totals: Sequence[Sequence[Value]], into: Pointer, *, add: bool = False) -> None:
        """As rows of `width`. With `add`, on top of what is there."""
        for number, vectors in enumerate(totals):
            for span, total in zip(self.spans(number * self.width), vectors, strict=True):
                into[span] = total + into[span] if add else total

    def fitting(self, rows: Int, remaining: Int) -> Iterator[int]:
        """Branch to the lowest height that covers what remains of `rows`.

        Where `rows` changes between calls only three heights are compiled, so the caller may have
        to repeat its last row.
        """
        if isinstance(rows, int):
            heights = sorted({min(rows, self.rows), rows % self.rows} - {0}, reverse=True)
        else:
            heights = sorted({-(-self.rows * thirds // 3) for thirds in (1, 2, 3)}, reverse=True)
        for height, lower in zip(heights, [*heights[1:], 0], strict=True):
            fits = height == heights[0] or remaining <= height
            with when(as_value(fits) & (lower == 0 or remaining > lower)):
                yield height
