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
from lanewise.kernels.rows import UNROLL, Method, traverse

RowOperand: TypeAlias = Operand | Tensor | None

_TILE = 8192  # elements of a row or strip that may be kept on the stack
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
    **keywords: Any,
) -> None:
    """Call `kernel(*rows, **keywords)` for each row along `axes` of the first operand.

    The others have its shape, or that of `per_row`; plain tensors are broadcast to it. `works_in`
    is the widest type that the kernel computes in, and `cost` its operations for one element.
    """
    assert operands[0] is not None
    shape = operands[0].shape
    operands = tuple(o.broadcast_to(shape) if isinstance(o, Tensor) else o for o in operands)
    flops = product(shape) * cost
    defer(_lower, kernel, tuple(axes), operands, keywords, works_in, cost, flops=flops)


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


def _method(x: Tensor, rank: int, dtypes: Sequence[DType], cost: int) -> Method:
    target = current().target
    lanes = min(map(target.lanes, dtypes))
    count, run, length = x.shape[-rank - 1], x.shape[-1], product(x.shape[-rank:])
    step, row_step = (abs(hint(x.strides[axis])) for axis in (-1, -rank - 1))
    method = Method(rank, lanes, cost=cost)
    if lanes > 1 and not same(count, 1):
        turn_up_to = lanes * (4 if cost > 4 else 1)
        if same(run, 1) or 0 < row_step < step or (row_step == step and at_most(run, lanes)):
            widths = (lanes * n for n in (1, 2) if at_most(count, lanes * n))
            widest = lanes * (UNROLL if target.registers > 16 or cost <= 4 else 2)
            method = replace(method, across=True, lanes=next(widths, widest))
        elif rank == 1 and step == 1 and lanes <= 16 and all(map(target.masks, dtypes)):
            if at_most(run, turn_up_to) and not at_most(count, lanes // 2):
                room = lanes if run <= lanes else turn_up_to
                return replace(method, across=True, turned=True, room=room)
        elif at_most(run, lanes // 4) and not at_most(count, lanes // 2):
            method = replace(method, across=True)
    rows = method.lanes if method.across else 1
    if rank == 1 and lanes > 1 and cost > 4 and at_most(length, _TILE // rows):
        return replace(method, room=length if isinstance(length, int) else _TILE // rows)
    tasks = product(x.shape[: -rank - 1]) * ceil_div(count, rows)
    # Few lengths ever cross this bound, so it is worth a guard even in a model.
    is_long = target.threaded and length >= _SHARED_SIZE // (1 + (rows > 1) * 15)
    return replace(method, shared=is_long and tasks < _FEW_TASKS)


def _lower(
    kernel: Callable[..., None],
    axes: Sequence[int],
    operands: Sequence[RowOperand],
    keywords: dict[str, Any],
    works_in: DType | None,
    cost: int,
) -> None:
    lined, rank = line_up(operands, axes)
    assert lined[0] is not None
    x = _leading(lined[0])
    dtypes = [x.dtype, lined[0].dtype, works_in or x.dtype]
    launch(traverse, kernel, _method(x, rank, dtypes, cost), tuple(lined), keywords)
