"""Matrix products that are something cheaper, or cheaper together."""

import itertools

import numpy as np

from lanewise.dtypes import INT64, Array
from lanewise.graph import known
from lanewise.graph.compute import elementwise, pad
from lanewise.graph.dims import same
from lanewise.graph.plan import current
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, where
from lanewise.ops.onnx.movement.gathers import gather
from lanewise.rewrites.graph import Edge, Operation, apply, current_graph
from lanewise.rewrites.matcher import constant, match, op, rule, tensor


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


_MATRIX = constant("w").such_that(lambda edge: edge.tensor.rank == 2 and not edge.tensor.is_empty)
_DENSE = op("MatMul", tensor("x").such_that(lambda edge: not edge.is_constant), _MATRIX)


def _side_by_side(*matrices: Array) -> Array:
    return np.concatenate(matrices, 1)


def columns(x: Tensor, *, start: int, count: int) -> Tensor:
    return x.slice(x.rank - 1, start, count)


@rule(_DENSE)
def shared_input(root: Operation, x: Edge) -> None:
    """Products that each leave a tile part empty fill it together, and read their input once.

    Wider ones gain nothing, and would lose their epilogues.
    """
    narrow = 2 * current().target.lanes(x.tensor.dtype)
    siblings: dict[Operation, Tensor] = {}
    for reader, _ in x.readers:
        found = reader.outputs and match(_DENSE, reader.output)
        if found and found["x"] is x and 1 < found["w"].tensor.shape[1] < narrow:
            siblings[reader] = found["w"].tensor
    if len(siblings) < 2 or root is not min(siblings, key=lambda sibling: sibling.position):
        return
    counts = [int(w.shape[1]) for w in siblings.values()]
    shape = int(x.tensor.shape[-1]), sum(counts)
    joined = apply(
        "MatMul", x, known.derive(_side_by_side, x.tensor.dtype, shape, *siblings.values())
    )
    for sibling, start, count in zip(
        siblings, itertools.accumulate([0, *counts]), counts, strict=False
    ):
        current_graph().replace(sibling.output, apply(columns, joined, start=start, count=count))
