"""Elementwise steps and copies, of which most operators are composed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from lanewise.dtypes import INT64, DType, integer
from lanewise.errors import InvalidInputError
from lanewise.graph.dims import Dim, Size, amount, hint, product, same
from lanewise.graph.operands import Expression, Operand, Term, merged
from lanewise.graph.plan import current, defer, empty, launch
from lanewise.graph.tensor import COUNTER, Tensor, broadcast_shapes
from lanewise.jit import Value, where
from lanewise.jit.memory import SMALL_STRIDE
from lanewise.kernels import elementwise as kernels

_SMALL_CONSTANT = 1 << 20  # elements
_SIDES = 4, 8, 16, 32, 64

Input: TypeAlias = Tensor | Dim | int


def identity(x: Value) -> Value:
    return x


def kept_before(x: Value, position: Value, end: Value) -> Value:
    """For a copy whose elements from `end` on do not matter: an update in place leaves them."""
    return where(position < end, x, 0)


def _side(length: Size) -> int:
    """Of the rectangles that a transposition cuts an axis into, so that few lanes stay empty."""
    if isinstance(length, int) or current().specialise:
        for side in _SIDES[:-1]:
            if hint(length) <= side:
                return side
    return _SIDES[-1]


def _gathered_leaves(out: Operand) -> list[Tensor]:
    """Those that vary, and whose neighbours along the last axis but one lie far apart."""
    varying = (leaf for leaf in out.leaves if leaf.buffer.varies and leaf.buffer is not COUNTER)
    return [
        t for t in varying if isinstance(t.strides[-2], Dim) or abs(t.strides[-2]) > SMALL_STRIDE
    ]


def _fill_short_rows(out: Operand, group: int) -> None:
    """For a dense target with that many elements in a row."""
    far = _gathered_leaves(out)
    outer = (pair for t in far for pair in zip(t.shape[:-2], t.strides, strict=False))
    if any(same(leaf.strides[-1], 1) for leaf in far):
        launch(kernels.elementwise, out)
    elif group == 2 and any(same(stride, 1) and hint(size) > group for size, stride in outer):
        for member in range(group):  # each is a transposition
            fill(out.viewed(functools.partial(Tensor.select, axis=-1, position=member)))
    else:
        launch(kernels.interleaving, out, group)


def fill(out: Operand) -> None:
    """Launch the step that computes `out`, walking its target in memory order."""
    assert out.target is not None
    order = out.target.memory_order
    if isinstance(out.expression, Tensor) and out.expression.buffer is not COUNTER:
        bits = integer(8 * out.dtype.itemsize)  # a plain copy: one kernel for all types of a size
        out = out.viewed(lambda tensor: tensor.view(bits))
        out = Operand(bits, out.expression, out.target)
    out = merged(out.viewed(lambda tensor: tensor.permute(order)))
    (*_, group), target = out.shape, out.tensors[0]
    dense = target.rank > 1 and same(target.strides[-1], 1) and same(target.strides[-2], group)
    if dense and isinstance(group, int) and group <= SMALL_STRIDE:
        _fill_short_rows(out, group)
        return
    for leaf in out.leaves:
        unit = [axis for axis, stride in enumerate(leaf.strides[:-1]) if same(stride, 1)]
        near = isinstance(leaf.strides[-1], int) and abs(leaf.strides[-1]) <= SMALL_STRIDE
        if near and unit and leaf is out.expression and leaf.dtype.itemsize >= 4:
            # Three or four planes of words are sooner split in one pass than picked in several.
            near = not same(leaf.shape[unit[0]], leaf.strides[-1]) or same(leaf.strides[-1], 2)
        # A small constant is turned once, in less time than it takes to compile a better way.
        is_folded = not target.buffer.varies and hint(target.size) < _SMALL_CONSTANT
        if unit and leaf.buffer is not COUNTER and not near and not is_folded:
            out = out.viewed(lambda t: t.move_axis(unit[0], -2))
            launch(kernels.transposing, out, *map(_side, out.shape[-2:]))
            return
    launch(kernels.elementwise, out)


def _store(expression: Expression, into: Tensor) -> Tensor:
    defer(fill, Operand(into.dtype, expression, into))
    return into


def layout_of(*tensors: Tensor) -> list[int] | None:
    """The memory order of the first of these tensors, all of one shape, that repeats nothing."""
    for tensor in sorted(tensors, key=lambda t: t.buffer.constant is not None):
        if not any(
            same(s, 0) and not same(n, 1) for n, s in zip(tensor.shape, tensor.strides, strict=True)
        ):
            return tensor.memory_order
    return None


def elementwise(
    function: Callable[..., Any],
    *inputs: Input,
    dtype: DType | None = None,
    into: Tensor | None = None,
) -> Tensor:
    """Apply a function of kernel values to broadcast inputs. A size counts as an int64 scalar.

    Its result is converted to `dtype`, by default the first input's. The output keeps the inputs'
    layout, unless `into` gives it a place.
    """
    tensors = [x if isinstance(x, Tensor) else Tensor(COUNTER, INT64, (), (), x) for x in inputs]
    shape = broadcast_shapes(*(t.shape for t in tensors)) if into is None else into.shape
    tensors = [tensor.broadcast_to(shape) for tensor in tensors]
    into = into or empty(dtype or tensors[0].dtype, shape, layout_of(*tensors))
    return _store(Term(function, tuple(tensors), into.dtype), into)


def copy(x: Tensor, into: Tensor | None = None) -> Tensor:
    """Broadcast `x` into a tensor of its dtype, by default a new contiguous one."""
    into = into or empty(x.dtype, x.shape)
    if into.dtype is not x.dtype:
        raise InvalidInputError(f"{x} and {into} must have the same dtype")
    fits = x.rank == into.rank and all(map(same, x.shape, into.shape))
    return _store(x if fits else x.broadcast_to(into.shape), into)


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Floats round to nearest even; to integers they truncate. Integers wrap."""
    return x if x.dtype is dtype else elementwise(identity, x, dtype=dtype)


def iota(length: Size, start: Size = 0, step: Size = 1) -> Tensor:
    """start, start + step, ... as int64. It takes no memory where it can be fused."""
    return copy(Tensor(COUNTER, INT64, (length,), (step,), start))


def contiguous(x: Tensor) -> Tensor:
    return x if x.is_contiguous else copy(x)


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """A view if strides can express it, otherwise a copy."""
    if any(size < 0 for size in shape) or product(list(shape)) != x.size:
        raise InvalidInputError(f"{x} cannot take the shape {list(shape)}")
    reshaped = x.try_reshape(shape) or copy(x).try_reshape(shape)
    assert reshaped is not None
    return reshaped


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Fusion lets each part's producer write straight to its place."""
    first = max(parts, key=lambda part: hint(part.size))
    others = [*first.shape[:axis], *first.shape[axis + 1 :]]
    for part in parts:
        if part.rank != first.rank or [*part.shape[:axis], *part.shape[axis + 1 :]] != others:
            raise InvalidInputError(f"{first} and {part} differ in more than axis {axis}")
    total = sum(part.shape[axis] for part in parts)
    order = None if same(first.shape[axis], 1) else layout_of(first)
    out = empty(first.dtype, (*others[:axis], total, *others[axis:]), order)
    start: Size = 0
    for part in parts:
        copy(part, out.slice(axis, start, part.shape[axis]))
        start += part.shape[axis]
    return out


def pad(
    x: Tensor,
    pads: Sequence[tuple[Size, Size]],
    value: Tensor,
    order: Sequence[int] | None = None,
    spare: int = 0,
) -> Tensor:
    """`x` with a border of the scalar `value`: (before, after) for each axis, none negative.

    That many `spare` elements lie unused after each run along the innermost axis of `order`.
    """
    shape = [before + size + after for size, (before, after) in zip(x.shape, pads, strict=True)]
    if order and spare:
        wide = [size + spare * (axis == order[-1]) for axis, size in enumerate(shape)]
        inner = out = empty(x.dtype, wide, order).slice(order[-1], 0, shape[order[-1]])
    else:
        inner = out = empty(x.dtype, shape, order or layout_of(x))
    for axis in out.memory_order:
        before, after = pads[axis]
        copy(value, inner.slice(axis, 0, amount(before)))
        copy(value, inner.slice(axis, before + x.shape[axis], amount(after)))
        inner = inner.slice(axis, before, x.shape[axis])
    copy(x, inner)
    return out
