"""TopK."""

from typing import Any

from lanewise.dtypes import INT32, INT64
from lanewise.errors import LimitError
from lanewise.graph import known
from lanewise.graph.dims import Size, product, smaller
from lanewise.graph.operands import Operand, merged, mutable, result, source, viewed
from lanewise.graph.plan import current, defer, empty, launch, threads
from lanewise.graph.tensor import Tensor
from lanewise.kernels.rows import top_k as kernels
from lanewise.kernels.rows.passes import MOST_SIDE
from lanewise.ops.checks import expect, numeric
from lanewise.ops.onnx.movement.gathers import gather_elements
from lanewise.ops.onnx.reductions.reduce import arg_max
from lanewise.ops.registry import operator
from lanewise.ops.rows import at_least, at_most, lies_across, line_up, over_rows

_SHARED_LENGTH = 1 << 16  # from here, threads share a row if there are few
_FEW_ROWS = 4
_FEW = 8  # so many of the best fit in registers
_FEW_WIDE = 5  # the same for 64-bit keys, which take two registers with their positions
_FEW_EXCHANGES = 1024  # k times the row's length, up to which a larger k is treated so too
_SHORT = 128  # rows up to this long are transposed for that


def _launch(
    x: Operand | Tensor, origins: Tensor | None, values: Operand, indices: Operand, largest: bool
) -> None:
    *tasks, k = values.shape
    rows = 2 if x.dtype.bits == 64 else 1
    room = (smaller(2 * k, x.shape[-1]) + kernels.SLACK) // 8 * 8 + 8
    workspace = empty(INT64, (smaller(threads(), product(tasks)), rows, room))
    launch(kernels.top_k, x, origins, values, indices, mutable(workspace), largest=largest)


def _lower(x: Operand, values: Operand, indices: Operand, *, largest: bool) -> None:
    x, values, indices = merged((x, values, indices), 0, len(x.shape) - 1)
    *outer, k = values.shape
    length = x.shape[-1]
    values, indices = viewed((values, indices), lambda t: t.unsqueeze(-2))
    pieces: Size = 2 * (threads() - 1)
    is_long = current().target.threaded and length >= _SHARED_LENGTH
    if not (is_long and product(outer) < _FEW_ROWS and length >= 256 * k * pieces):
        _launch(x, None, values, indices, largest)
        return
    best, origins = (empty(dtype, (*outer, pieces * k)) for dtype in (x.dtype, INT64))
    in_pieces = (result(t.split_axis(-1, (pieces, k))) for t in (best, origins))
    _launch(x, None, next(in_pieces), next(in_pieces), largest)
    _launch(best, origins, values, indices, largest)


def _suits_lanes(x: Tensor, axis: int, is_few: bool) -> bool:
    """Whether each row will have a lane of its own."""
    (rows,), _ = line_up([x], [axis])
    assert isinstance(rows, Tensor)
    target, length = current().target, rows.shape[-1]
    lanes, is_short = target.lanes(INT32), at_most(length, _SHORT) and target.vector_bytes > 0
    # A narrow strip of longer rows would merge its lanes, in k * k steps.
    least = lanes // 2 if is_few or at_most(length, MOST_SIDE - 1) else 2 * lanes
    return lanes > 1 and at_least(rows.shape[-2], least) and (is_short or lies_across(rows))


def _few(x: Tensor, axis: int, count: int, largest: bool) -> tuple[Tensor, Tensor]:
    # Neighbouring rows' results lie side by side, as their lanes do.
    order = x.memory_order
    order = [axis, *order[:-1]] if order[-1] == axis else order
    indices = empty(INT64, (*x.shape[:axis], count, *x.shape[axis + 1 :]), order)
    places = (result(indices.slice(axis, place, 1)) for place in range(count))
    how: dict[str, Any] = {"works_in": INT64, "cost": 4, "prefers_across": True}
    how["state"] = count * (2 if x.dtype.bits == 64 else 1)
    over_rows(kernels.few, [axis], source(x), *places, largest=largest, **how)
    return gather_elements(x, indices, axis=axis), indices


@operator("TopK")
def top_k(
    x: Tensor, k: Tensor | Size, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """The values and their indices. They are always sorted, and ties go to the lower index."""
    axis, counts = x.axis(axis), known.sizes(k, "k")
    expect(len(counts) == 1, f"k must be one number, but it is {counts}")
    count, length = counts[0], x.shape[axis]
    expect(0 <= count <= length, f"k is {count}, but axis {axis} of {x} has length {length}")
    numeric(x)
    if length > kernels.MOST_LENGTH:
        raise LimitError(f"axis {axis} of {x} is longer than {kernels.MOST_LENGTH:,}")
    if not x.is_empty and (is_few := at_most(count, _FEW)) and count == 1 and largest:
        indices = arg_max(x, axis=axis)
        return gather_elements(x, indices, axis=axis), indices
    if not x.is_empty and length < 1 << 31:
        is_small = (is_few or isinstance(count, int)) and at_most(count * length, _FEW_EXCHANGES)
        is_few = is_few and (x.dtype.bits < 64 or count <= _FEW_WIDE)
        if (is_few or is_small) and count > 0 and _suits_lanes(x, axis, is_few):
            return _few(x, axis, int(count), bool(largest))
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    values, indices = empty(x.dtype, shape), empty(INT64, shape)
    operands = source(x), result(values), result(indices)
    rows = viewed(operands, lambda tensor: tensor.move_axis(axis, -1))
    defer(_lower, *rows, largest=bool(largest), flops=x.size)
    return values, indices
