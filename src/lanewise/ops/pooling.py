"""Plans pooling: chooses the kernel for each axis, by the layout and the windows."""

from collections.abc import Sequence
from typing import Any

from lanewise.dtypes import INT32
from lanewise.graph import known
from lanewise.graph.compute import contiguous, copy, reshape
from lanewise.graph.dims import hint, larger, product, same
from lanewise.graph.operands import Operand, merged, reread, result, viewed
from lanewise.graph.plan import current, defer, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit.memory import SMALL_STRIDE
from lanewise.kernels import pooling as kernels
from lanewise.kernels.pooling import Pair
from lanewise.ops.onnx.reductions.reduce import (
    Reduction,
)
from lanewise.ops.windows import Window, channels_last

_FEW_TAPS = 9  # of a window that is pooled in one unrolled pass
_MOST_IN_ONE_PASS = 25  # taps; larger windows are pooled one axis at a time
_MOST_FLAT = 1 << 26  # elements in a period, or between taps, so that 32 bits hold their sums


def slides_of(window: Window, x: Tensor | None = None) -> dict[int, kernels.Slide]:
    """By axis. Given `x`, they tell where they are sure to stay inside it."""
    geometry = zip(window.kernel, window.strides, window.dilations, window.pads, strict=True)
    slides = {}
    for axis, (size, stride, dilation, (before, _)) in enumerate(geometry, 2):
        is_inside = False
        if x is not None and same(before, 0):
            fitting = (x.shape[axis] - (size - 1) * dilation - 1) // stride + 1
            is_inside = same(window.output[axis - 2], fitting)
        slides[axis] = kernels.Slide(int(size), stride, dilation, before, not is_inside)
    return slides


def _only(window: Window, x: Tensor, axis: int) -> Window:
    """The windows over `x` that slide along one spatial axis, and leave the others as they are."""

    def alone(values: Sequence[Any], otherwise: object) -> tuple[Any, ...]:
        return tuple(value if a == axis else otherwise for a, value in enumerate(values))

    output = tuple(window.output[a] if a == axis else size for a, size in enumerate(x.shape[2:]))
    kernel, strides = alone(window.kernel, 1), alone(window.strides, 1)
    return Window(kernel, strides, window.dilations, alone(window.pads, (0, 0)), output)


def _lower(out: Operand, x: Operand, down: int | None, across: int | None, *how: Any) -> None:
    """Gives the kernel the two axes, or ones of length 1, and the rest merged around them."""
    axes = [axis for axis in (down, across) if axis is not None]
    others = [axis for axis in range(len(out.shape)) if axis not in axes]
    outer = sum(axis < max(axes) for axis in others)
    operands = viewed((out, x), lambda tensor: tensor.permute([*axes, *others]))
    operands = merged(merged(operands, len(axes) + outer), len(axes), len(axes) + outer)

    def arranged(tensor: Tensor) -> Tensor:
        tensor = tensor if len(axes) == 2 else tensor.unsqueeze(int(across is None))
        return tensor.permute([*range(2, tensor.rank - 1), 0, 1, tensor.rank - 1])

    launch(kernels.pool, *viewed(operands, arranged), *how)


def _pool_outer(x: Tensor, window: Window, axes: list[int], identity: float, pair: Pair) -> Tensor:
    """Along one or two axes, in memory order, that are not the innermost."""
    order, slides = x.memory_order, slides_of(window, x)
    shape = [window.output[a - 2] if a in axes else size for a, size in enumerate(x.shape)]
    out = empty(x.dtype, shape, order)
    if x.is_empty:
        return copy(known.constant(identity, x.dtype), out)
    roles = [None, *axes][-2:] if slides[axes[-1]].size <= kernels.MOST_UNROLLED else [*axes, None]
    places = (None if axis is None else order.index(axis) for axis in roles)
    moves = (kernels.Slide() if axis is None else slides[axis] for axis in roles)
    operands = result(out.permute(order)), reread(x.permute(order))
    defer(_lower, *operands, *places, *moves, pair, identity)
    return out


def _can_be_flat(x: Tensor, window: Window) -> bool:
    """Whether the windows leave every length as it is, and lanes would not be filled otherwise."""
    inner = x.memory_order[-1]
    is_shallow = inner >= 2 or hint(x.shape[inner]) < current().target.lanes(INT32)
    return (
        is_shallow
        and not x.is_empty
        and all(map(same, window.output, x.shape[2:]))
        and all(s.stride == 1 and isinstance(s.before, int) for s in slides_of(window).values())
        and max(window.kernel) <= kernels.MOST_UNROLLED
        and x.size * max(window.dilations) < _MOST_FLAT
    )


def _pool_flat(x: Tensor, window: Window, axes: list[int], identity: float, pair: Pair) -> Tensor:
    order, slides = x.memory_order, slides_of(window)
    out, flat = empty(x.dtype, x.shape, order), []
    for axis in axes:
        slide, step = slides[axis], product([x.shape[a] for a in order[order.index(axis) + 1 :]])
        offsets = tuple(tap * slide.dilation - slide.before for tap in range(slide.size))
        flat.append(kernels.FlatSlide(offsets, step, x.shape[axis]))
    source = contiguous(reshape(x.permute(order), [x.size]))
    defer(_lower_flat, result(out.permute(order)), source, flat, pair, identity)
    return out


def _lower_flat(out: Operand, *others: Any) -> None:
    launch(kernels.pool_flat, merged(out), *others)


def _suits_rows(x: Tensor, slide: kernels.Slide) -> bool:
    """Whether a few registers hold what a vector of windows covers along the innermost axis."""
    is_near = slide.stride <= SMALL_STRIDE and slide.size * slide.dilation <= kernels.MOST_UNROLLED
    return (
        is_near
        and not x.is_empty
        and larger(x.shape[x.memory_order[-1]], slide.before) < _MOST_FLAT
    )


def _pool_rows(x: Tensor, window: Window, order: list[int], identity: float, pair: Pair) -> Tensor:
    """Along the last axis in `order`, and the one before it if that has windows too."""
    slides, lanes = slides_of(window, x), current().target.lanes(INT32)
    moves = [slides.get(axis, kernels.Slide()) for axis in order[-2:]]
    axes = [axis for axis in order[-2:] if axis in slides]
    shape = [window.output[a - 2] if a in axes else size for a, size in enumerate(x.shape)]
    out, row = empty(x.dtype, shape, order), hint(shape[order[-1]])
    most = 2 * lanes if row > lanes else lanes if 2 * row > lanes else max(lanes // 2, 1)
    operands = result(out.permute(order)), contiguous(x.permute(order))
    defer(_lower_rows, *operands, *moves, pair, identity, lanes=most)
    return out


def _lower_rows(out: Operand, x: Tensor, *how: Any, lanes: int) -> None:
    launch(kernels.pool_rows, *merged((out, x), 0, x.rank - 2), *how, lanes=lanes)


def _is_worth_transposing(x: Tensor, window: Window) -> bool:
    """Whether the channels would fill the lanes much better than the rows of the output do."""
    lanes, row = current().target.lanes(INT32), window.output[x.memory_order[-1] - 2]
    overlap = product(window.kernel) > product(window.strides)  # else transposing costs the most
    return overlap and not x.is_empty and hint(x.shape[1]) >= lanes > 2 * hint(row) > 0


def _passes(axes: list[int], window: Window, most_taps: int) -> list[list[int]]:
    """The last two axes share a pass if their window is small."""
    sizes = [window.kernel[axis - 2] for axis in axes[-2:]]
    shared = 2 if product(sizes) <= most_taps and max(sizes, default=0) <= _FEW_TAPS else 1
    return [*([axis] for axis in axes[:-shared]), axes[-shared:]] if axes else []


def pooled(x: Tensor, window: Window, identity: float, pair: Pair, reduce: Reduction) -> Tensor:
    """First along the axes that leave vectors whole, and then along the innermost in memory."""
    order = x.memory_order
    slides, inner = slides_of(window), order[-1]
    if _can_be_flat(x, window):
        for axes in _passes([axis for axis in order if axis in slides], window, _FEW_TAPS):
            x = _pool_flat(x, window, axes, identity, pair)
        return x
    if inner in slides and _is_worth_transposing(x, window):
        last = copy(x, empty(x.dtype, x.shape, channels_last(x.rank)))
        return pooled(last, window, identity, pair, reduce)
    by_rows = inner in slides and _suits_rows(x, slides[inner])
    outer = [axis for axis in order[: -1 - by_rows] if axis in slides]
    for axes in _passes(outer, window, _MOST_IN_ONE_PASS):
        x = _pool_outer(x, window, axes, identity, pair)
    if by_rows:
        return _pool_rows(x, window, order, identity, pair)
    if inner not in slides:
        return x
    line = _only(window, x, inner - 2)
    windows = line.view(line.padded(x, known.constant(identity, x.dtype), order))
    windows = windows.permute([*range(x.rank), x.rank + inner - 2])
    return reduce(windows, [-1], keepdims=0)
