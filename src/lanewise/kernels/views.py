"""Tensors as kernels see them.

Index one like an array, with at most one `Span` among the coordinates: `x[row, span]` loads a
vector along that axis, whatever its stride.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from lanewise.dtypes import INT64, TABLE, DType
from lanewise.jit import Int, Number, Pointer, Span, Value, as_value, iota, is_static, rounded

Index: TypeAlias = Sequence[Int | Span] | Int | Span
# An elementwise function of values, the positions of its arguments, and its result's dtype.
Instruction: TypeAlias = tuple[Callable[..., Value], tuple[int, ...], DType]


def _coordinates(index: Index) -> Sequence[Int | Span]:
    return index if isinstance(index, Sequence) else (index,)


def span_of(index: Index) -> Span:
    return next((i for i in _coordinates(index) if isinstance(i, Span)), Span(0, 1))


@dataclass(frozen=True, eq=False)
class Strided:
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]

    def locate(self, index: Index) -> tuple[Int, Int]:
        """The offset of the first lane, and the stride between lanes.

        Coordinates that are left out at the end count as 0.
        """
        offset: Int = 0
        lane_stride: Int = 0
        for position, stride in zip(_coordinates(index), self.strides, strict=False):
            if isinstance(position, Span):
                lane_stride = stride
            start = position.start if isinstance(position, Span) else position
            if not (is_static(stride, 0) or is_static(start, 0)):
                term = start if is_static(stride, 1) else start * stride
                offset = term if is_static(offset, 0) else offset + term
        return offset, lane_stride


@dataclass(frozen=True, eq=False)
class View(Strided):
    """Elements in memory."""

    pointer: Pointer

    @property
    def dtype(self) -> DType:
        return self.pointer.dtype

    def at(self, index: Index) -> Pointer:
        return self.pointer + self.locate(index)[0]

    def within(self, index: Sequence[Int]) -> "View":
        """The other axes, at `index` on the first ones."""
        return View(self.shape[len(index) :], self.strides[len(index) :], self.at(index))

    def __getitem__(self, index: Index) -> Value:
        if self.dtype is TABLE:
            return self.pointer.address
        offset, stride = self.locate(index)
        return (self.pointer + offset).load(span_of(index), stride)

    def __setitem__(self, index: Index, value: Number) -> None:
        offset, stride = self.locate(index)
        (self.pointer + offset).store(span_of(index), value, stride)


@dataclass(frozen=True, eq=False)
class Counter(Strided):
    """A tensor without memory: each element is its own offset."""

    start: Int
    dtype = INT64

    def __getitem__(self, index: Index) -> Value:
        offset, stride = self.locate(index)
        first = as_value(self.start + offset).astype(INT64)
        return iota(span_of(index).width, INT64) * as_value(stride).astype(INT64) + first


class SpanAware:
    """Marks an elementwise function that also takes the `span` being computed, by keyword.

    Lanes past a tail hold arbitrary values, so a function that can fail needs the span's mask.
    """

    def __init__(self, function: Callable[..., Value]) -> None:
        self.function = function

    def __call__(self, *values: Value, span: Span) -> Value:
        return self.function(*values, span=span)


@dataclass(frozen=True, eq=False)
class Fused:
    """A kernel's input or output, with the elementwise operators next to it folded in.

    Reading computes `instructions` from `leaves`. Writing does the same with the written value
    as one more leaf, the last, and stores the result in `target`.
    """

    shape: tuple[Int, ...]
    dtype: DType  # as the kernel sees it
    leaves: tuple[View | Counter, ...]
    instructions: tuple[Instruction, ...]
    target: View | None

    @property
    def views(self) -> list[View]:
        """All the memory behind this operand."""
        return [view for view in (self.target, *self.leaves) if isinstance(view, View)]

    def starting_at(self, index: Index) -> "Fused":
        """The same source, with its coordinates counted from `index`."""
        leaves = (
            replace(leaf, pointer=leaf.at(index))
            if isinstance(leaf, View)
            else replace(leaf, start=leaf.start + leaf.locate(index)[0])
            for leaf in self.leaves
        )
        return replace(self, leaves=tuple(leaves))

    def compute(self, values: Sequence[Value], span: Span) -> Value:
        """The result for the given values of the leaves."""
        registers = list(values)
        for number, (function, arguments, dtype) in enumerate(self.instructions, 1):
            extra: dict[str, Any] = {"span": span} if isinstance(function, SpanAware) else {}
            result = as_value(function(*(registers[a] for a in arguments), **extra), dtype)
            result = result.broadcast(span.width)
            stored_next = self.target is not None and number == len(self.instructions)
            registers.append(result if stored_next else rounded(result, dtype))
        return registers[-1]

    def __getitem__(self, index: Index) -> Value:
        return self.compute([leaf[index] for leaf in self.leaves], span_of(index))

    def __setitem__(self, index: Index, value: Number) -> None:
        assert self.target is not None
        value, span = as_value(value, self.dtype), span_of(index)
        if self.instructions:
            written = rounded(value, self.dtype).broadcast(span.width)
            value = self.compute([*(leaf[index] for leaf in self.leaves), written], span)
        self.target[index] = value
