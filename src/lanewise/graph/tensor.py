"""Tensors while planning: strided views of buffers. Making a view costs nothing at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from lanewise.dtypes import INT64, Array, DType
from lanewise.errors import InvalidInputError
from lanewise.graph.dims import Dim, Size, hint, is_one, key_of, product, same, settled
from lanewise.model.constants import Constant

Shape: TypeAlias = tuple[Size, ...]


@dataclass(eq=False)
class Buffer:
    """`size` elements: an input's, a constant's, or else a part of the arena or an output."""

    dtype: DType
    size: Size
    address: Dim | None = None  # of an input
    example: Callable[[int], int] | None = None  # its bits at an offset, in the call being planned
    constant: Constant | None = None
    varies: bool = False  # between calls, as far as the steps so far tell
    writers: list[Any] = field(default_factory=list)
    # A small integer tensor's elements as sizes, or a way to get them that may record guards.
    sizes: Array | Callable[[], Array] | None = None


# Stands for no memory: each element is its own offset.
COUNTER = Buffer(INT64, 0)


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """The strides that lay `shape` out without gaps; `order` lists the axes, outermost first."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    """Equal sizes are not guarded against being 1, but those that are refused are."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if is_one(result[axis]):
                result[axis] = size
            elif not is_one(size) and size != result[axis] and 1 not in (size, result[axis]):
                listed = " and ".join(str(list(s)) for s in shapes)
                raise InvalidInputError(f"shapes {listed} do not broadcast")
            elif isinstance(size, int) and size != 1:
                result[axis] = size
    return tuple(result)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """Strides and the offset count elements. An axis of length 1 has stride 0."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Size = 0

    def __post_init__(self) -> None:
        shape = tuple(map(settled, self.shape))
        if any(isinstance(size, int) and size < 0 for size in shape):
            raise InvalidInputError(f"the shape {list(shape)} has a negative dimension")
        strides = (0 if same(n, 1) else s for n, s in zip(shape, self.strides, strict=True))
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "strides", tuple(strides))

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def is_empty(self) -> bool:
        return any(same(size, 0) for size in self.shape)

    @property
    def is_static(self) -> bool:
        return not any(isinstance(n, Dim) for n in (*self.shape, *self.strides, self.offset))

    @property
    def is_contiguous(self) -> bool:
        dense = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return self.is_empty or all(same(n, 1) or same(a, b) for n, a, b in dense)

    @property
    def key(self) -> object:
        """Equal for equal views of one buffer."""
        sizes = (*self.shape, *self.strides, self.offset)
        return self.buffer, self.dtype, *map(key_of, sizes)

    @property
    def memory_order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost; those without a stride first."""
        return sorted(range(self.rank), key=lambda a: -abs(hint(self.strides[a]) or 1 << 62))

    def axis(self, axis: Size, extra: int = 0) -> int:
        """A checked, non-negative axis of this tensor, or of one with `extra` more dimensions."""
        axis, rank = int(axis), self.rank + extra
        if not -rank <= axis < rank:
            raise InvalidInputError(f"axis {axis} is out of range for {self}")
        return axis % rank

    def axes(self, axes: Sequence[Size], extra: int = 0) -> list[int]:
        checked = [self.axis(axis, extra) for axis in axes]
        if len(set(checked)) < len(checked):
            raise InvalidInputError(f"axes {list(axes)} name an axis of {self} twice")
        return checked

    def restride(self, shape: Sequence[Size], strides: Sequence[Size], shift: Size = 0) -> Tensor:
        """Any view at all. The caller sees to it that it stays inside this one."""
        return Tensor(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def view(self, dtype: DType) -> Tensor:
        """The same bits as another dtype of the same size."""
        assert dtype.itemsize == self.dtype.itemsize
        return replace(self, dtype=dtype)

    def permute(self, order: Sequence[int]) -> Tensor:
        """The listed axes in that order. One that is left out is fixed at its first position."""
        return self.restride([self.shape[a] for a in order], [self.strides[a] for a in order])

    def move_axis(self, axis: int, to: int) -> Tensor:
        order = [a for a in range(self.rank) if a != axis % self.rank]
        order.insert(to % self.rank, axis % self.rank)
        return self.permute(order)

    def unsqueeze(self, axis: int) -> Tensor:
        axis %= self.rank + 1
        shape, strides = self.shape, self.strides
        return self.restride(
            (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:])
        )

    def slice(self, axis: int, start: Size, length: Size, step: Size = 1) -> Tensor:
        """`length` positions along `axis`. The caller checks the bounds."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.restride(shape, strides, start * self.strides[axis])

    def flip(self, axis: int) -> Tensor:
        """`axis` from its last position to its first."""
        length = self.shape[axis]
        return self if self.is_empty else self.slice(axis, length - 1, length, -1)

    def select(self, axis: int, position: Size) -> Tensor:
        """One position along `axis`, without that axis. The caller checks the bounds."""
        others = [a for a in range(self.rank) if a != axis % self.rank]
        return self.slice(axis, position, 1).permute(others)

    def split_axis(self, axis: int, sizes: Sequence[Size]) -> Tensor:
        """`axis` as several axes. The caller checks that their product is its length."""
        axis %= self.rank
        parts = [self.strides[axis] * stride for stride in dense_strides(sizes)]
        return self.restride(
            (*self.shape[:axis], *sizes, *self.shape[axis + 1 :]),
            (*self.strides[:axis], *parts, *self.strides[axis + 1 :]),
        )

    def broadcast_to(self, shape: Sequence[Size]) -> Tensor:
        added = len(shape) - self.rank
        if added < 0 or any(
            not is_one(a) and a != b and a != 1
            for a, b in zip(self.shape, shape[added:], strict=True)
        ):
            raise InvalidInputError(f"{self} does not broadcast to {list(shape)}")
        return self.restride(shape, (0,) * added + self.strides)

    def try_reshape(self, shape: Sequence[Size]) -> Tensor | None:
        """This view in another shape of the same size, if strides can express that."""
        if self.is_empty:
            return self.restride(shape, dense_strides(shape))
        runs = merge_axes([self])[0]
        remaining = list(zip(runs.shape, runs.strides, strict=True))
        strides: list[Size] = []
        covered: Size = 1
        for size in reversed(shape):
            if len(remaining) > 1 and same(covered, remaining[-1][0]):
                remaining.pop()
                covered = 1
            strides.append(remaining[-1][1] * covered)
            covered = covered * size
        return self.restride(shape, strides[::-1]) if len(remaining) == 1 else None


@dataclass(frozen=True, eq=False)
class Ragged:
    """A sequence of tensors whose count and shapes are data; see `model.sequences`."""

    data: Tensor
    table: Tensor


def merge_axes(tensors: Sequence[Tensor], start: int = 0, stop: int | None = None) -> list[Tensor]:
    """Tensors of one shape, with `start:stop` in as few axes as their strides allow (1 or more)."""
    stop = tensors[0].rank if stop is None else stop
    sizes: list[Size] = []
    kept: list[int] = []  # the innermost axis of each run
    for axis in range(start, stop):
        size = tensors[0].shape[axis]
        if same(size, 1):
            continue
        if kept and all(same(t.strides[kept[-1]], t.strides[axis] * size) for t in tensors):
            sizes[-1], kept[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            kept.append(axis)
    return [
        t.restride(
            (*t.shape[:start], *(sizes or [1]), *t.shape[stop:]),
            (*t.strides[:start], *([t.strides[a] for a in kept] or [0]), *t.strides[stop:]),
        )
        for t in tensors
    ]
