"""The two ways to lay rows out in lanes: along a few of them, or across many."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lanewise.jit import Int, Span, Value, concat, minimum, shuffle, split
from lanewise.kernels.views import Fused, View


@dataclass(frozen=True, eq=False)
class Segment:
    """The part of a row that is in the lanes: a span of its last axis, at `index` on the others."""

    span: Span
    index: Sequence[Int] = ()


def _repeated(value: Value, times: int) -> Value:
    if times == 1:
        return value
    return shuffle(value, value, [lane // times for lane in range(value.lanes * times)])


@dataclass(frozen=True, eq=False)
class Along:
    """`depth` lanes for each of a stack of rows, one row after the other."""

    index: Sequence[Int]  # on the axes before the one that `rows` are on
    rows: Sequence[Int]
    depth: int

    @property
    def height(self) -> int:
        return len(self.rows)

    @property
    def groups(self) -> int:
        """The runs of lanes within which a fold merges halves."""
        return len(self.rows)

    def load(self, operand: Fused | View, segment: Segment) -> Value:
        return concat(
            [operand[*self.index, row, *segment.index, segment.span] for row in self.rows]
        )

    def store(self, operand: Fused | View, segment: Segment, value: Value) -> None:
        parts = split(value, segment.span.width) if self.height > 1 else [value]
        for row, part in zip(self.rows, parts, strict=True):
            operand[*self.index, row, *segment.index, segment.span] = part

    def spread(self, per_row: Value) -> Value:
        """From a lane for each row to lanes that mix with those of a segment."""
        return _repeated(per_row, self.depth if self.height > 1 else 1)

    def compact(self, value: Value) -> Value:
        return value[:: self.depth] if self.height > 1 else value

    def share(self, per_position: Value) -> Value:
        """From a lane for each position of a segment to the segment's lanes."""
        return concat([per_position] * self.height)

    def mask(self, span: Span) -> Value:
        """For the lanes of each group."""
        return span.mask


@dataclass(frozen=True, eq=False)
class Across:
    """A lane for each row of a strip. A narrow one takes `depth` positions at once."""

    index: Sequence[Int]
    strip: Span
    depth: int
    groups = 1

    @property
    def height(self) -> int:
        return self.strip.width

    def _places(self, segment: Segment) -> list[Sequence[Int | Span]]:
        """A tail repeats its last position."""
        start, count = segment.span.start, segment.span.count
        offsets = (n if count is None else minimum(n, count - 1) for n in range(segment.span.width))
        return [(*self.index, self.strip, *segment.index, start + offset) for offset in offsets]

    def load(self, operand: Fused | View, segment: Segment) -> Value:
        return concat([operand[place] for place in self._places(segment)])

    def store(self, operand: Fused | View, segment: Segment, value: Value) -> None:
        parts = split(value, self.height) if segment.span.width > 1 else [value]
        # Backwards, so that a tail's last position is left with its own values.
        for place, part in [*zip(self._places(segment), parts, strict=True)][::-1]:
            operand[place] = part

    def spread(self, per_row: Value) -> Value:
        return concat([per_row] * self.depth)

    def compact(self, value: Value) -> Value:
        return value[: self.height] if self.depth > 1 else value

    def share(self, per_position: Value) -> Value:
        return _repeated(per_position, self.height if self.depth > 1 else 1)

    def mask(self, span: Span) -> Value:
        return self.share(span.mask)


Lanes: TypeAlias = Along | Across
