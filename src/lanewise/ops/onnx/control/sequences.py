"""Sequences and optionals.

Within a block they are lists and None, which cost nothing. Where a length or a position is data,
the sequence is `Ragged`, so that one plan serves them all.
"""

from typing import TypeAlias

from lanewise.dtypes import BOOL, INT64
from lanewise.graph import known
from lanewise.graph.compute import concatenate, elementwise, iota, reshape
from lanewise.graph.dims import Size, product
from lanewise.graph.known import Item
from lanewise.graph.operands import mutable
from lanewise.graph.plan import empty, launch
from lanewise.graph.sequences import (
    appended,
    count_of,
    extended,
    item_of,
    place_of,
    row_for,
    without_items,
)
from lanewise.graph.tensor import Ragged, Tensor
from lanewise.jit import Value, where
from lanewise.kernels.sequences import join
from lanewise.model.sequences import SPARE_ELEMENTS, SPARE_ROWS, Column
from lanewise.ops.checks import expect, same_dtype
from lanewise.ops.onnx.movement import shapes
from lanewise.ops.onnx.movement.gathers import gather
from lanewise.ops.onnx.reductions.reduce import reduce_sum
from lanewise.ops.registry import operator

AnySequence: TypeAlias = list[Tensor] | Ragged

_LONGEST_LIST = 64  # each item of a list is planned on its own


def _length(sequence: AnySequence) -> Size:
    return len(sequence) if isinstance(sequence, list) else count_of(sequence)


def _index(sequence: AnySequence, position: Tensor, *, may_append: bool = False) -> Size:
    """A checked position from the front. Only a `Ragged` sequence gets one that changes."""
    is_one = position.dtype.is_integer and position.size == 1
    expect(is_one, f"the position must be one integer, but it is {position}")
    if isinstance(sequence, Ragged) or not known.is_constant(position):
        known.require_at_hand(sequence if isinstance(sequence, Ragged) else None, position)
    index: Size = known.elements(position).flat[0]
    length = _length(sequence)
    in_range = -length <= index < length + may_append
    expect(in_range, f"position {index} is out of range for a sequence of length {length}")
    # Adding the length to a negative position alone takes no guard.
    return index - index // (length + 1) * length


@operator("SequenceEmpty", pure=False)
def sequence_empty(*, dtype: int = 1) -> list[Tensor]:
    return []


@operator("SequenceConstruct", pure=False)
def sequence_construct(*tensors: Tensor) -> list[Tensor]:
    same_dtype(*tensors)
    return list(tensors)


@operator("SequenceLength")
def sequence_length(sequence: AnySequence) -> Tensor:
    return known.from_sizes(_length(sequence))


@operator("SequenceAt")
def sequence_at(sequence: AnySequence, position: Tensor) -> Tensor:
    index = _index(sequence, position)
    return sequence[index] if isinstance(sequence, list) else item_of(sequence, index)


def _reordered(table: Tensor, count: Size, at: Size, source: Size, shift: int) -> Tensor:
    """`count` rows: the table's own up to item `at`, then item `source`, then the rest shifted."""

    def row(own: Value, at: Value, source: Value) -> Value:
        return where(own < at, own, where(own == at, source, own + shift))

    rows = iota(count + SPARE_ROWS)
    return gather(table, elementwise(row, rows, at + SPARE_ROWS, source + SPARE_ROWS))


@operator("SequenceInsert")
def sequence_insert(
    sequence: AnySequence, tensor: Tensor, position: Tensor | None = None
) -> AnySequence:
    length = _length(sequence)
    index = length if position is None else _index(sequence, position, may_append=True)
    if isinstance(sequence, list):
        same_dtype(*sequence[:1], tensor)
        return [*sequence[:index], tensor, *sequence[index:]]
    if sequence.data.dtype is not tensor.dtype:
        expect(length == 0, f"a sequence of {sequence.data.dtype} cannot take {tensor}")
        sequence = without_items(tensor)
    longer = appended(sequence, [tensor])
    if position is None:
        return longer
    return Ragged(longer.data, _reordered(longer.table, length + 1, index, length, -1))


@operator("SequenceErase")
def sequence_erase(sequence: AnySequence, position: Tensor | None = None) -> AnySequence:
    index = _index(sequence, position or known.from_sizes(-1))
    if isinstance(sequence, list):
        return sequence[:index] + sequence[index + 1 :]
    (start, shape), data = place_of(sequence, index), sequence.data
    end = start + product(shape)
    kept = concatenate([data.slice(0, 0, start), data.slice(0, end, data.size - end)], 0)

    def moved(entry: Value, column: Value, start: Value, end: Value) -> Value:
        return where((column == Column.START) & (entry >= end), entry - (end - start), entry)

    table = _reordered(sequence.table, count_of(sequence) - 1, index, index + 1, 1)
    return Ragged(kept, elementwise(moved, table, iota(Column.COUNT), start, end))


def _stacked(items: Tensor) -> AnySequence:
    """The sequence of the slices along the first axis."""
    count, *shape = items.shape
    if isinstance(count, int) and count <= _LONGEST_LIST:
        return [items.select(0, position) for position in range(count)]

    def entry(value: Value, column: Value, start: Value) -> Value:
        return where(column == Column.START, start, value)

    size = product(shape)
    starts = iota(count + SPARE_ROWS, SPARE_ELEMENTS - SPARE_ROWS * size, size).unsqueeze(1)
    table = empty(INT64, (count + SPARE_ROWS, Column.COUNT))
    elementwise(entry, row_for(0, shape), iota(Column.COUNT), starts, into=table)
    return Ragged(extended(without_items(items).data, [items])[0], table)


@operator("SplitToSequence", pure=False)
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> AnySequence:
    axis = x.axis(axis)
    if split is None and not keepdims:
        return _stacked(x.move_axis(axis, 0))
    lengths = [1] if split is None else known.sizes(split, "split")
    if split is not None and split.rank:
        return shapes.pieces(x, axis, lengths)
    (length,) = lengths
    expect(length > 0, f"split must be positive, but it is {length}")
    count = x.shape[axis] // length
    whole, rest = shapes.pieces(x, axis, [count * length, x.shape[axis] - count * length])
    parts = _stacked(whole.split_axis(axis, (count, length)).move_axis(axis, 0))
    return sequence_insert(parts, rest) if rest.shape[axis] else parts


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: AnySequence, *, axis: int, new_axis: int = 0) -> Tensor:
    if isinstance(sequence, list):
        parts = [shapes.unsqueeze(part, [axis]) for part in sequence] if new_axis else sequence
        return shapes.concat(*parts, axis=axis)
    known.require_at_hand(sequence)
    count = count_of(sequence)
    expect(count > 0, "it needs at least one input")
    first, table = item_of(sequence, 0), sequence.table.slice(0, SPARE_ROWS, count)
    axis = first.axis(axis, extra=bool(new_axis))
    before, after = first.shape[:axis], first.shape[axis + (not new_axis) :]
    if new_axis:
        length = count
    elif (others := product(before) * product(after)) != 0:
        length = (sequence.data.size - SPARE_ELEMENTS) // others
    else:
        length = known.scalar(reduce_sum(table.select(1, Column.SHAPE + axis)), "the length")
    out = empty(first.dtype, (*before, length, *after))
    rows = reshape(out, (product(before), length * product(after)))
    launch(
        join, mutable(rows), sequence.data, table, rank=first.rank, axis=None if new_axis else axis
    )
    return out


@operator("Optional", pure=False)
def optional(value: Item = None) -> Item:
    return value


@operator("OptionalHasElement")
def optional_has_element(value: Item = None) -> Tensor:
    return known.constant(value is not None, BOOL)


@operator("OptionalGetElement")
def optional_get_element(value: Item) -> Item:
    expect(value is not None, "the optional has no element")
    return value
