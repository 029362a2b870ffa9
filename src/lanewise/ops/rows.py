"""Plans a row kernel: lines up its operands' axes, and chooses how to traverse them."""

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
from lanewise.kernels.rows.transposed import LEAST_SIDE
from lanewise.kernels.rows.traverse import traverse

RowOperand: TypeAlias = Operand | Tensor | None

# These choose between methods that give the same result, so they only bear on speed.
_STASH_ELEMENTS = 8192  # of 32 bits, that a row or strip may keep on the stack
_STRIP_STASH_ELEMENTS = 1 << 16  # on Lanewise's own stacks: the second level beats working twice
_SHARED_ROW = 1 << 14  # elements from which one row is worth waking threads for
_SHARED_STRIP = _SHARED_ROW // MOST_SIDE  # the same for a strip, which holds many rows
_FEW_TASKS = 16  # from this many on, whole rows or strips keep the threads busy
_FEW_REGISTERS = 16  # vector registers, as AVX2 has: too few to unroll a costly kernel fully
_CRAMPED_UNROLL = 2  # registers side by side in that case
_NARROW_STRIPS = (4, 8, MOST_SIDE)  # widths in rows, for strips that are one register at most
_WIDE_STRIP = 8  # registers across a strip whose kernel only waits for memory
_LEAST_WIDE_STRIPS = 3  # with fewer, a partly filled last one wastes too much
_SHORT_SQUARES = 2  # a row that spans no more squares than this is cheaper to transpose
_TOO_FEW_TO_STACK = 2  # rows: a stack would mostly repeat the last one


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
    state: int = 1,
    **keywords: Any,
) -> None:
    """Call `kernel(*rows, **keywords)` for each row along `axes` of the first operand.

    The others have its shape, or that of `per_row`; plain tensors are broadcast to it. `works_in`
    is the widest type that the kernel computes in, and `cost` its operations for one element.
    It `prefers_across` if merging the lanes of one row would cost it more than transposing rows.
    Its folds keep `state` values for each row.
    """
    assert operands[0] is not None
    shape = operands[0].shape
    operands = tuple(o.broadcast_to(shape) if isinstance(o, Tensor) else o for o in operands)
    flops = product(shape) * cost
    defer(
        _lower,
        kernel,
        tuple(axes),
        operands,
        keywords,
        works_in,
        cost,
        prefers_across,
        state,
        flops=flops,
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


def _has_many_registers() -> bool:
    return current().target.registers > _FEW_REGISTERS


def _across_strip(method: Method, x: Tensor, needs_transposing: bool, state: int) -> Method:
    """For rows that lie side by side. A wider strip reads longer runs of memory."""
    lanes, count, length = method.depth, x.shape[-method.rank - 1], x.shape[-1]
    is_narrow = at_most(count, min(lanes, MOST_SIDE))
    if is_narrow and not (needs_transposing or at_most(length, MOST_SIDE - 1)):
        # Several positions at once fill the lanes, and hide each other's latencies.
        height = next(width for width in _NARROW_STRIPS if count <= width)
        return replace(method, across=True, height=height, depth=UNROLL)
    is_bound_by_memory = method.cost == 1 and lanes <= MOST_SIDE
    if at_most(count, 2 * lanes):
        registers = 1 if count <= lanes else 2
    elif is_bound_by_memory and at_least(count, _LEAST_WIDE_STRIPS * _WIDE_STRIP * lanes):
        widest = 2 * _WIDE_STRIP
        can_double = _has_many_registers() and count >= _LEAST_WIDE_STRIPS * widest * lanes
        registers = widest if can_double else _WIDE_STRIP
    else:
        registers = _CRAMPED_UNROLL if method.is_costly and not _has_many_registers() else UNROLL
    while registers > 1 and registers * state > current().target.registers * 3 // 4:
        registers //= 2
    return replace(method, across=True, height=lanes * registers, depth=1)


def _squares(count: Size, side: int) -> int:
    """Each costs code, and registers for what the kernel keeps."""
    has_room = current().target.threaded and _has_many_registers()
    return UNROLL if has_room and at_least(count, _LEAST_WIDE_STRIPS * UNROLL * side) else 1


def _along_or_transposed(method: Method, x: Tensor, needs_transposing: bool) -> Method:
    """For rows that lie one after the other. Short ones would leave lanes along them empty."""
    lanes, rank, side = method.depth, method.rank, min(method.depth, MOST_SIDE)
    count, length, is_dense = x.shape[-rank - 1], x.shape[-1], same(x.strides[-1], 1)
    short = _STASH_ELEMENTS // side if needs_transposing else _SHORT_SQUARES * side
    too_few = side // 2  # rows, which would leave half of a square empty
    if rank == 1 and at_most(length, short) and not at_most(count, too_few):
        across = replace(method, across=True, height=side, depth=1)
        if is_dense:
            ends = [end for end in (LEAST_SIDE, 2 * LEAST_SIDE) if end < side]
            bounds = *ends, side, *(side + end for end in ends), short
            longest = _bound(length, *bounds)
            squares = 1 if needs_transposing else _squares(count, side)
            across = replace(across, height=side * squares, squares=squares)
            return replace(across, transposed=True, longest=longest, fits=True)
        if length <= side // 2:
            return across
    # Rows side by side hide each other's latencies. Long ones need not, and would crowd the cache.
    longest_stacked = BLOCK_STEPS * lanes * (1 if method.is_costly else 2)
    if at_least(length, longest_stacked + 1) or at_most(count, _TOO_FEW_TO_STACK):
        return method
    is_cramped = method.is_costly and not _has_many_registers()
    return replace(method, height=_CRAMPED_UNROLL if is_cramped else UNROLL)


def _sized(method: Method, x: Tensor) -> Method:
    """Keep short rows on the stack, and share a few long ones between threads."""
    rank, depth, height, target = method.rank, method.depth, method.height, current().target
    if method.transposed:
        return method
    length = product(x.shape[-rank:])
    is_roomy = method.across and method.is_costly and target.threaded
    room = (
        (_STRIP_STASH_ELEMENTS if is_roomy else _STASH_ELEMENTS)
        // height
        // (2 if x.dtype.bits == 64 else 1)
    )
    limits = () if method.across else (depth, BLOCK_STEPS * depth)  # one vector, and one block
    if rank == 1 and 0 < (longest := _bound(length, *limits, room)) <= room:
        return replace(method, longest=longest, fits=target.vector_bytes > 0)
    tasks = product(x.shape[: -rank - 1]) * ceil_div(x.shape[-rank - 1], height)
    least = _SHARED_STRIP if method.across else _SHARED_ROW
    if not current().specialise:  # both methods take any size, so a model needs no guard
        length, tasks = hint(length), hint(tasks)
    # Threads meet after each pass over a shared row, so the more rows, the longer they must be.
    is_long = target.threaded and length >= least
    if is_long and tasks < _FEW_TASKS and length >= least * (2 * tasks - 1):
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
    state: int,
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
            method = _across_strip(method, x, not all(crossings), state)
        else:
            method = _along_or_transposed(method, x, prefers_across or any(crossings))
    if method.across and x.rank == rank + 1:  # so that a batch of 1 has the kernel of any batch
        lined = viewed(lined, lambda tensor: tensor.unsqueeze(0))
    launch(traverse, kernel, _sized(method, x), tuple(lined), keywords)
