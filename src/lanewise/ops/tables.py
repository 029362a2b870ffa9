"""Functions from 8-bit codes to 8-bit codes, worked out ahead for each of them."""

from dataclasses import replace

import numpy as np

from lanewise.dtypes import INT8, TABLE, Array, DType
from lanewise.graph.compute import cast, contiguous, elementwise
from lanewise.graph.plan import current
from lanewise.graph.tensor import Tensor
from lanewise.kernels.lookup import ENTRIES, entry_dtype, look_up


def all_codes(dtype: DType) -> Array:
    """Every value of an 8-bit type, in the order of a table."""
    return np.arange(ENTRIES, dtype=np.uint8).view(dtype.numpy)


def looked_up(codes: Tensor, entries: Tensor) -> Tensor:
    """The kernel gets the table's address, so layers with different tables share it."""
    stored, dtype = entry_dtype(current().target), entries.dtype
    table = cast(contiguous(entries).view(INT8), stored)
    assert table.size == ENTRIES and table.offset == 0
    address = replace(table.permute([]), dtype=TABLE)
    return elementwise(
        lambda x, at: look_up(x, at, stored).view(dtype), codes, address, dtype=dtype
    )
