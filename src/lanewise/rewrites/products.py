"""Matrix products that are something cheaper."""

import numpy as np

from lanewise.dtypes import INT64
from lanewise.graph import known
from lanewise.graph.compute import elementwise, pad
from lanewise.graph.dims import same
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, where
from lanewise.ops.onnx.movement.gathers import gather
from lanewise.rewrites.graph import Edge, Operation, apply
from lanewise.rewrites.matcher import constant, op, rule, tensor


def row_or_zeros(x: Tensor, table: Tensor) -> Tensor:
    rows = int(table.shape[0])

    def row_of(value: Value) -> Value:
        inside = where((value >= 0) & (value < rows), value, rows)
        row = inside.astype(INT64)
        return where(row.astype(value.dtype) == inside, row, rows)

    index = elementwise(row_of, x.select(-1, 0), dtype=INT64)
    return gather(pad(table, [(0, 1), (0, 0)], known.constant(0, table.dtype)), index)


@rule(op("MatMul", op("Cast", op("Equal", tensor("x"), constant("classes"))), constant("table")))
def one_hot_product(_: Operation, x: Edge, classes: Edge, table: Edge) -> Edge | None:
    """(x == [0, 1, 2, ...]) @ table is row x of the table, or zeros."""
    labels, listed, rows = x.tensor, classes.tensor, table.tensor.shape[0]
    if not (table.tensor.rank == 2 and listed.size == rows and listed.shape[-1:] == (rows,)):
        return None
    is_wide = labels.dtype.bits > 16 and labels.dtype.kind != "string" and rows <= 1 << 24
    if not (is_wide and labels.rank and same(labels.strides[-1], 0)):
        return None
    counts_up = (known.array(listed).ravel() == np.arange(int(rows))).all()
    if not (counts_up and np.isfinite(known.array(table.tensor)).all()):
        return None
    return apply(row_or_zeros, x, table)
