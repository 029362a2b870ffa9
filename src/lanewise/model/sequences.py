"""A sequence of tensors as two tensors, so that its length and its shapes are only data.

`data` is flat, and holds each item's elements once. `table` has a row for each item: where it
starts in `data`, its rank, and its dimensions. Both begin with spare entries, so that neither
ever has length 0 or 1, which would take a plan of its own.
"""

import math
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from lanewise.dtypes import FLOAT32, Array, DType
from lanewise.errors import UnsupportedError
from lanewise.model.limits import MOST_RANK

SPARE_ELEMENTS, SPARE_ROWS = 64, 2


class Column(IntEnum):
    START = 0
    RANK = 1
    SHAPE = 2
    COUNT = SHAPE + MOST_RANK


def packed(items: Sequence[Array], declared: DType | None) -> tuple[Array, Array]:
    if any(not isinstance(item, np.ndarray) or item.ndim > MOST_RANK for item in items):
        raise UnsupportedError(f"a sequence may only hold tensors, of rank {MOST_RANK} at most")
    table, start = np.zeros((SPARE_ROWS + len(items), Column.COUNT), np.int64), SPARE_ELEMENTS
    for row, item in zip(table[SPARE_ROWS:], items, strict=True):
        row[: Column.SHAPE + item.ndim] = start, item.ndim, *item.shape
        start += item.size
    spare = np.zeros(SPARE_ELEMENTS, items[0].dtype if items else (declared or FLOAT32).numpy)
    return np.concatenate([spare, *(item.reshape(-1) for item in items)]), table


def unpacked(data: Array, table: Array) -> list[Array]:
    rows = ((start, sizes[:rank]) for start, rank, *sizes in table[SPARE_ROWS:].tolist())
    return [data[start : start + math.prod(shape)].reshape(shape) for start, shape in rows]
