"""Sequences and optionals. While planning they are lists and None, so they cost nothing."""

from lanewise.dtypes import BOOL
from lanewise.graph import known
from lanewise.graph.known import Item
from lanewise.graph.tensor import Tensor
from lanewise.ops.checks import expect, same_dtype
from lanewise.ops.onnx.movement import shapes
from lanewise.ops.registry import operator


def _index(position: Tensor, length: int, *, may_append: bool = False) -> int:
    expect(position.dtype.is_integer, f"the position must be an integer, but it is {position}")
    index = int(known.scalar(position, "the position"))
    in_range = -length <= index < length + may_append
    expect(in_range, f"position {index} is out of range for a sequence of length {length}")
    return index + length if index < 0 else index


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Tensor]:
    return []


@operator("SequenceConstruct")
def sequence_construct(*tensors: Tensor) -> list[Tensor]:
    same_dtype(*tensors)
    return list(tensors)


@operator("SequenceLength")
def sequence_length(sequence: list[Tensor]) -> Tensor:
    return known.from_sizes(len(sequence))


@operator("SequenceAt")
def sequence_at(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_index(position, len(sequence))]


@operator("SequenceInsert")
def sequence_insert(
    sequence: list[Tensor], tensor: Tensor, position: Tensor | None = None
) -> list[Tensor]:
    same_dtype(*sequence[:1], tensor)
    index = len(sequence) if position is None else _index(position, len(sequence), may_append=True)
    return [*sequence[:index], tensor, *sequence[index:]]


@operator("SequenceErase")
def sequence_erase(sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    index = _index(position or known.from_sizes(-1), len(sequence))
    return sequence[:index] + sequence[index + 1 :]


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    axis = x.axis(axis)
    if split is None and not keepdims:
        return [x.select(axis, position) for position in range(x.shape[axis])]
    lengths = [1] if split is None else known.sizes(split, "split")
    if split is None or split.rank == 0:
        (length,) = lengths
        expect(length > 0, f"split must be positive, but it is {length}")
        rest = x.shape[axis] % length
        lengths = [length] * int(x.shape[axis] // length) + ([rest] if rest else [])
    return shapes.pieces(x, axis, lengths)


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    parts = [shapes.unsqueeze(part, [axis]) for part in sequence] if new_axis else sequence
    return shapes.concat(*parts, axis=axis)


@operator("Optional")
def optional(value: Item | None = None) -> Item:
    return value


@operator("OptionalHasElement")
def optional_has_element(value: Item | None = None) -> Tensor:
    return known.constant(value is not None, BOOL)


@operator("OptionalGetElement")
def optional_get_element(value: Item) -> Item:
    expect(value is not None, "the optional has no element")
    return value
