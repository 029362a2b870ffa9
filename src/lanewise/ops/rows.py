"""Plans a row kernel: lines up its operands' axes, and chooses how to walk them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from lanewise.dtypes import DType
from lanewise.graph.compute import layout_of
from lanewise.graph.dims import Size, ceil_div, hint, product, same
from lanewise.graph.operands import Operand, merged, tensors_of, viewed
from lanewise.graph.plan import current, defer, empty, launch
from lanewise.graph.tensor import COUNTER, Tensor
from lanewise.kernels.rows.passes import BLOCK_STEPS, MOST_SIDE, UNROLL, Method
from lanewise.kernels.rows.traverse import traverse

RowOperand: TypeAlias = Operand | Tensor | None

_TILE = 8192  # 32-bit elements of a row or strip that may be kept on the stack
_SHARED_SIZE = 1 << 14  # elements of a row or strip from which threads may share it
_FEW_TASKS = 16


def like(x: Tensor, dtype: DType | None = None) -> Tensor:
    """A new tensor with the shape and layout of `x`."""
    return empty(dtype or x.dtype, x.shape, layout_of(x))


def per_row(x: Tensor, axes: Sequence[int], dtype: DType | None = None) -> Tensor:
    """A new tensor with the shape and layout of `x`, but length 1 along `axes`."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return empty(dtype or x.dtype, shape, layout_of(x))


def without(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Drop axes of length 1."""
    return x.permute([axis for axis in range(x.rank) if axis not in axes])


def over_rows(
    kernel: Callable[..., None],
    axes: Sequence[int],
    *operands: RowOperand,
    works_in: DType | None = None,
    cost: int = 1,
    prefers_across: bool = False,
    **keywords: Any,
) -> None:
    """Call `kernel(*rows, **keywords)` for each row along `axes` of the first operand.

    The others have its shape, or that of `per_row`; plain tensors are broadcast to it. `works_in`
    is the widest type that the kernel computes in, and `cost` its operations for one element.
    It `prefers_across` if merging the lanes of one row would cost it more than transposing rows.
    """
    assert operands[0] is not None
    shape = operands[0].shape
    operands = tuple(o.broadcast_to(shape) if isinstance(o, Tensor) else o for o in operands)
    flops = product(shape) * cost
    defer(
        _lower, kernel, tuple(axes), operands, keywords, works_in, cost, prefers_across, flops=flops
    )


def at_most(size: Size, limit: int) -> bool:
    """For choices of speed. A model's changing size counts as large, so that it needs no guard."""
    return (isinstance(size, int) or current().specialise) and size <= limit


def _leading(operand: RowOperand) -> Tensor:
    """The tensor whose layout matters most."""
    return max(
        tensors_of(operand),
        key=lambda t: (t.buffer is not COUNTER, sum(not same(s, 0) for s in t.strides)),
    )


def line_up(operands: Sequence[RowOperand], axes: Sequence[int]) -> tuple[list[RowOperand], int]:
    """The operands with `axes` last, all merged as far as can be; and how many those now are."""
    order = _leading(operands[0]).memory_order
    kept = [axis for axis in order if axis not in axes]
    order = [*kept, *(axis for axis in order if axis in axes)]
    lined = merged(viewed(list(operands), lambda t: t.permute(order)), 0, len(kept))
    outer = _leading(lined[0]).rank - len(axes)
    spanning = {
        number: operand
        for number, operand in enumerate(lined)
        if number == 0 or (operand and not all(same(n, 1) for n in operand.shape[outer:]))
    }
    spanning = merged(spanning, outer)
    lined = [spanning.get(n) or (o and merged(o, outer)) for n, o in enumerate(lined)]
    return lined, _leading(lined[0]).rank - outer


def at_least(size: Size, limit: int) -> bool:
    """For choices of speed. A model's changing size counts as small here."""
    return (isinstance(size, int) or current().specialise) and size >= limit


def _bound(length: Size, *limits: int) -> int:
    """A fixed length itself, or else the first of the limits that is sure to hold it, or 0."""
    if isinstance(length, int):
        return length
    return next((limit for limit in limits if at_most(length, limit)), 0)


def lies_across(x: Tensor, rank: int = 1) -> bool:
    """Whether neighbouring rows are closer in memory than the elements of a row."""
    step, row_step = (abs(hint(x.strides[axis])) for axis in (-1, -rank - 1))
    return same(x.shape[-1], 1) or 0 < row_step < step


def _strip(method: Method, x: Tensor, must_turn: bool) -> Method:
    """The wider the strip, the longer the runs of memory that it reads."""
    lanes, has_many = method.depth, current().target.registers > 16
    count, run = x.shape[-method.rank - 1], x.shape[-1]
    if at_most(count, min(lanes, MOST_SIDE)) and not (must_turn or at_most(run, MOST_SIDE - 1)):
        # Several positions at once fill the lanes, and hide each other's latencies.
        height = next(width for width in (4, 8, MOST_SIDE) if count <= width)
        return replace(method, across=True, height=height, depth=UNROLL)
    if at_most(count, 2 * lanes):
        registers = 1 if count <= lanes else 2
    elif method.cost == 1 and lanes <= MOST_SIDE and at_least(count, 24 * lanes):
        registers = 16 if has_many and count >= 48 * lanes else 8
    else:
        registers = UNROLL if has_many or not method.is_costly else 2
    return replace(method, across=True, height=lanes * registers, depth=1)


def _direction(method: Method, x: Tensor, can_turn: bool, must_turn: bool) -> Method:
    """`method` goes along one row. With `must_turn`, longer rows are worth transposing."""
    lanes, rank, side = method.depth, method.rank, min(method.depth, MOST_SIDE)
    count, run, step = x.shape[-rank - 1], x.shape[-1], x.strides[-1]
    most = _TILE // side if must_turn and can_turn else 2 * side
    if rank == 1 and at_most(run, most) and not at_most(count, side // 2):
        across = replace(method, across=True, height=side, depth=1)
        if can_turn and same(step, 1):
            return replace(across, turned=True, longest=_bound(run, side, most), fits=True)
        if not can_turn or run <= side // 2:
            return across
    # Rows side by side hide each other's latencies. Long ones need not, and would crowd the cache.
    longest = BLOCK_STEPS * lanes * (1 if method.is_costly else 2)
    if at_least(run, longest + 1) or at_most(count, 2):
        return method
    is_cramped = method.is_costly and current().target.registers <= 16
    return replace(method, height=2 if is_cramped else UNROLL)


def _sized(method: Method, x: Tensor) -> Method:
    """Keep short rows on the stack, and share a few long ones between threads."""
    rank, depth, height, target = method.rank, method.depth, method.height, current().target
    if method.turned:
        return method
    length, room = product(x.shape[-rank:]), _TILE // height // (2 if x.dtype.bits == 64 else 1)
    limits = () if method.across else (depth, BLOCK_STEPS * depth)
    if rank == 1 and 0 < (longest := _bound(length, *limits, room)) <= room:
        return replace(method, longest=longest, fits=target.vector_bytes > 0)
    tasks = product(x.shape[: -rank - 1]) * ceil_div(x.shape[-rank - 1], height)
    # Few lengths ever cross this bound, so it is worth a guard even in a model.
    is_long = target.threaded and length >= _SHARED_SIZE // (16 if method.across else 1)
    if is_long and tasks < _FEW_TASKS:
        return replace(method, shared=True, height=height if method.across else 1)
    return method


def _lower(
    kernel: Callable[..., None],
    axes: Sequence[int],
    operands: Sequence[RowOperand],
    keywords: dict[str, Any],
    works_in: DType | None,
    cost: int,
    prefers_across: bool,
) -> None:
    lined, rank = line_up(operands, axes)
    assert lined[0] is not None
    x = _leading(lined[0])
    dtypes = [x.dtype, lined[0].dtype, works_in or x.dtype]
    target = current().target
    written = [o.target for o in lined if isinstance(o, Operand) and o.target is not None]
    crossings = [lies_across(t) for t in written if rank == 1 and not same(t.shape[-1], 1)]
    method = Method(rank, lanes := min(map(target.lanes, dtypes)), cost=cost)
    if lanes > 1 and not same(x.shape[-rank - 1], 1):
        is_window = same(x.strides[-1], x.strides[-rank - 1]) and at_most(x.shape[-1], lanes)
        if is_window or lies_across(x, rank):
            method = _strip(method, x, not all(crossings))
        else:
            can_turn = all(map(target.masks, dtypes))
            method = _direction(method, x, can_turn, prefers_across or any(crossings))
    launch(traverse, kernel, _sized(method, x), tuple(lined), keywords)
