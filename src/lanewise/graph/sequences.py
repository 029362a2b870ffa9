"""Sequences while planning: lists of tensors where that is possible, and otherwise `Ragged`."""

from collections.abc import Sequence

from lanewise.dtypes import FLOAT32, INT64
from lanewise.graph import known
from lanewise.graph.compute import concatenate, copy
from lanewise.graph.dims import Size
from lanewise.graph.plan import empty
from lanewise.graph.tensor import Ragged, Tensor, dense_strides
from lanewise.model.sequences import SPARE_ELEMENTS, SPARE_ROWS, Column


def count_of(sequence: Ragged) -> Size:
    return sequence.table.shape[0] - SPARE_ROWS


def row_for(start: Size, shape: Sequence[Size]) -> Tensor:
    entries = [start, len(shape), *shape]
    return known.from_sizes([[*entries, *[0] * (Column.COUNT - len(entries))]])


def _part(data: Tensor, start: Size, shape: Sequence[Size]) -> Tensor:
    assert data.is_contiguous
    return data.restride(shape, dense_strides(shape), start)


def extended(data: Tensor, items: Sequence[Tensor]) -> tuple[Tensor, list[Size]]:
    """`data` with the elements of these items after it, and where each of them starts."""
    starts = [data.size]
    for item in items:
        starts.append(starts[-1] + item.size)
    out = empty(data.dtype, [starts.pop()])
    copy(data, out.slice(0, 0, data.size))
    for item, start in zip(items, starts, strict=True):
        copy(item, _part(out, start, item.shape))
    return out, starts


def without_items(like: Tensor | None) -> Ragged:
    data = known.constant(0, like.dtype if like else FLOAT32).broadcast_to([SPARE_ELEMENTS])
    return Ragged(data, known.constant(0, INT64).broadcast_to([SPARE_ROWS, Column.COUNT]))


def appended(sequence: Ragged, items: Sequence[Tensor]) -> Ragged:
    data, starts = extended(sequence.data, items)
    rows = (row_for(start, item.shape) for start, item in zip(starts, items, strict=True))
    return Ragged(data, concatenate([sequence.table, *rows], 0))


def as_ragged(sequence: Sequence[Tensor] | Ragged) -> Ragged:
    if isinstance(sequence, Ragged):
        return sequence
    return appended(without_items(sequence[0] if sequence else None), sequence)


def place_of(sequence: Ragged, index: Size) -> tuple[Size, list[Size]]:
    """The start and the shape of an item. The caller checks the index; the table is at hand."""
    row = sequence.table.select(0, index + SPARE_ROWS)
    start, rank = known.elements(row.slice(0, Column.START, 2))
    return start, list(known.elements(row.slice(0, Column.SHAPE, int(rank))))


def item_of(sequence: Ragged, index: Size) -> Tensor:
    return _part(sequence.data, *place_of(sequence, index))


def as_list(sequence: Ragged) -> list[Tensor]:
    """It takes a plan for each length."""
    known.require_at_hand(sequence)
    return [item_of(sequence, index) for index in range(count_of(sequence))]
