"""Builtins that place or find elements by index or by key."""

from collections.abc import Sequence

import numpy as np

from lanewise.dtypes import FLOAT32, FLOAT64, INT32, INT64, STRING, Array
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise, iota
from lanewise.graph.dims import Size
from lanewise.graph.tensor import Tensor
from lanewise.jit import Span, Value, any_lane, minimum, require, where
from lanewise.kernels.views import SpanAware
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops.checks import expect, integral, numeric, same_dtype
from lanewise.ops.onnx.movement import gathers, selection
from lanewise.ops.onnx.reductions.reduce import reduce_max
from lanewise.ops.tflite.builtin import Stored, builtin, onnx


def _segments(x: Tensor, ids: Tensor, count: Size, reduction: str) -> Tensor:
    """The slices of `x` with each id, folded together. One with a negative id is left out."""
    integral(ids)
    expect(x.shape[: ids.rank] == ids.shape, f"the segment ids {ids} must start the shape of {x}")
    expect(count >= 0, f"there cannot be {count} segments")
    dtype = numeric(x)
    start = {"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.largest}[reduction]

    @SpanAware
    def row(id_: Value, spare: Value, span: Span) -> Value:
        id_ = id_.astype(INT64)
        require(~any_lane(span.mask & (id_ >= spare)), "a segment id is out of range")
        return where(id_ < 0, spare, id_)

    rows = elementwise(row, ids, count, dtype=INT64).unsqueeze(-1)
    blank = known.constant(start, dtype).broadcast_to((count + 1, *x.shape[ids.rank :]))
    return onnx("ScatterND", blank, rows, x, reduction=reduction).slice(0, 0, count)


def _unsorted(name: str, reduction: str) -> None:
    @builtin(f"UNSORTED_SEGMENT_{name}")
    def lower(x: Stored, ids: Stored, count: Stored) -> Tensor:
        integral(count)
        return _segments(x, ids, known.scalar(count, "the number of segments"), reduction)


for _name, _reduction in {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}.items():
    _unsorted(_name, _reduction)


@builtin("SEGMENT_SUM")
def segment_sum(x: Stored, ids: Stored) -> Tensor:
    integral(ids)
    expect(ids.rank == 1, f"the segment ids must be a vector, but they are {ids}")
    last = -1 if ids.size == 0 else known.scalar(reduce_max(ids), "the last segment id")
    return _segments(x, ids, last + 1, "add")


@builtin("SPARSE_TO_DENSE")
def sparse_to_dense(indices: Stored, shape: Stored, values: Stored, default: Stored) -> Tensor:
    expect(default.size == 1 and indices.rank <= 2, f"it cannot take {indices} and {default}")
    places: Tensor = indices
    while places.rank < 2:
        places = places.unsqueeze(-1)
    blank = default.permute([]).broadcast_to(known.sizes(shape, "the shape"))
    return onnx("ScatterND", blank, places, values.broadcast_to(places.shape[:1]))


def _with_diagonal(matrices: Tensor, diagonal: Tensor) -> Tensor:
    rows, columns = matrices.shape[-2:]
    wanted = (*matrices.shape[:-2], min(rows, columns))
    expect(diagonal.shape == wanted, f"{diagonal} is no diagonal of {matrices}")
    across = diagonal.unsqueeze(-1 if rows <= columns else -2)
    return elementwise(
        lambda old, new, row, column: where(row == column, new, old),
        *(matrices, across, iota(rows).unsqueeze(1), iota(columns)),
        dtype=same_dtype(matrices, diagonal),
    )


@builtin("MATRIX_DIAG")
def matrix_diag(diagonal: Stored) -> Tensor:
    shape = (*diagonal.shape, diagonal.shape[diagonal.axis(-1)])
    return _with_diagonal(known.constant(0, diagonal.dtype).broadcast_to(shape), diagonal)


@builtin("MATRIX_SET_DIAG")
def matrix_set_diag(matrices: Stored, diagonal: Stored) -> Tensor:
    expect(matrices.rank >= 2, f"it needs matrices, but got {matrices}")
    return _with_diagonal(matrices, diagonal)


@builtin("REVERSE_SEQUENCE")
def reverse_sequence(x: Stored, lengths: Stored, *, seq_dim: int, batch_dim: int) -> Tensor:
    order = x.axes([seq_dim, batch_dim])
    order += [axis for axis in range(x.rank) if axis not in order]
    turned = onnx("ReverseSequence", x.permute(order), lengths, time_axis=0, batch_axis=1)
    return turned.permute(np.argsort(order).tolist())


@builtin("UNIQUE")
def unique(x: Stored, *, outs: Sequence[TensorSpec]) -> tuple[Tensor, Tensor]:
    values, _, places, _ = selection.unique(x, sorted=0)
    return values, cast(places, outs[-1].type)


def _count_up_to(ordered: Tensor, x: Tensor) -> Tensor:
    """How many elements of an ascending vector do not exceed each of `x`, by bisection."""
    length = int(ordered.size)
    count = known.constant(0, INT64).broadcast_to(x.shape)
    for bit in reversed(range(length.bit_length())):
        trial = elementwise(lambda c, step, most: minimum(c + step, most), count, 1 << bit, length)
        last = gathers.gather(ordered, elementwise(lambda t: t - 1, trial))
        count = elementwise(lambda c, t, a, b: where(b < a, c, t), count, trial, last, x)
    return count


@builtin("BUCKETIZE")
def bucketize(x: Stored, *, boundaries: Sequence[float] = ()) -> Tensor:
    expect(sorted(boundaries) == list(boundaries), "its boundaries must be in order")
    wide = numeric(x) if x.dtype is FLOAT64 else FLOAT32
    return cast(_count_up_to(known.constant(boundaries, wide), cast(x, wide)), INT32)


def _firsts(keys: Array) -> Array:
    """Positions in the order of the keys. Of equal ones, the first comes last."""
    return np.asarray(len(keys) - 1 - np.argsort(keys[::-1], kind="stable"))


def _codes(x: Tensor) -> Tensor:
    return x.view(INT64) if x.dtype is STRING else cast(x, INT64)


@builtin("HASHTABLE_FIND")
def find(keys: Stored, values: Stored, wanted: Stored, default: Stored) -> Tensor:
    """The reader puts a table's keys and values, which are constants, in its place."""
    same_dtype(keys, wanted), same_dtype(values, default)
    fits = keys.rank == 1 and keys.shape == values.shape and default.size == 1
    expect(fits and known.is_constant(keys), f"{keys}, {values} and {default} do not make a table")
    if keys.is_empty:
        return default.permute([]).broadcast_to(wanted.shape)
    order = known.derive(_firsts, INT64, [int(keys.size)], _codes(keys))
    ordered, codes = gathers.gather(_codes(keys), order), _codes(wanted)
    place = elementwise(lambda count: count - 1, _count_up_to(ordered, codes))  # -1 is the last
    found = onnx("Equal", gathers.gather(ordered, place), codes)
    chosen = gathers.gather(values, gathers.gather(order, place))
    return onnx("Where", found, chosen, default.permute([]))


@builtin("HASHTABLE_SIZE")
def table_size(keys: Stored, _values: Stored) -> Tensor:
    return known.constant([len(np.unique(known.array(_codes(keys))))], INT64)
