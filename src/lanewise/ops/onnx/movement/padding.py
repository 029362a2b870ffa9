"""Operators that add or remove a border."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from lanewise.errors import quote
from lanewise.graph import compute, known
from lanewise.graph.dims import Size, amount, larger, same, smaller, surely
from lanewise.graph.plan import empty
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, minimum
from lanewise.ops.checks import expect, same_dtype
from lanewise.ops.onnx.movement.gathers import gather
from lanewise.ops.onnx.movement.shapes import Ints
from lanewise.ops.registry import operator

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_AXES_AT_ONCE = 2  # each triples the number of copies
_Run = tuple[Size, Size, int]  # start, length, step


def _gathered(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    """One axis continued for any distance, by looking each position up."""
    skip = int(mode == "reflect")

    def folded(position: Value, length: Value) -> Value:
        period = length if mode == "wrap" else 2 * (length - skip)
        position = (position % period + period) % period
        return position if mode == "wrap" else minimum(position, period - position + (skip - 1))

    positions = compute.iota(before + x.shape[axis] + after, -before)
    return gather(x, compute.elementwise(folded, positions, x.shape[axis]), axis=axis)


def _borders(length: Size, before: Size, after: Size, mode: str) -> list[_Run] | None:
    """The runs of an axis that go before and after it, unless they are longer than it is."""
    skip = int(mode == "reflect")  # the mirror stands on the edge, and does not repeat it
    if mode == "edge" or length == 1:
        return [(0, before, 0), (length - 1, after, 0)]
    if before + skip > length or after + skip > length:
        return None
    if mode == "wrap":
        return [(length - before, before, 1), (0, after, 1)]
    return [(before - 1 + skip, before, -1), (length - 1 - skip, after, -1)]


def _joined(x: Tensor, runs: Mapping[int, Sequence[_Run]]) -> Tensor:
    """Each of these axes as its runs in a row, with one copy for each combination of runs."""
    shape = [sum(run[1] for run in runs[a]) if a in runs else n for a, n in enumerate(x.shape)]
    out = empty(x.dtype, shape, compute.layout_of(x))
    blocks = [(x, out)]
    for axis, listed in runs.items():
        starts = itertools.accumulate((run[1] for run in listed), initial=0)
        lengths = [(a, n if same(n, x.shape[axis]) else amount(n), s) for a, n, s in listed]
        blocks = [
            (block.slice(axis, first, length, step), place.slice(axis, start, length))
            for (first, length, step), start in zip(lengths, starts, strict=False)
            for block, place in blocks
        ]
    for block, place in blocks:
        compute.copy(block, place)
    return out


def _extended(x: Tensor, pads: Mapping[int, tuple[Size, Size]], mode: str) -> Tensor:
    """Axes continued with their own elements."""
    runs: dict[int, list[_Run]] = {}
    for axis, amounts in pads.items():
        length = x.shape[axis]
        if length == 0 and sum(amounts) == 0:
            continue
        expect(length > 0, f"axis {axis} of {x} is empty, so it cannot be padded in mode {mode}")
        if borders := _borders(length, *amounts, mode):
            runs[axis] = [borders[0], (0, length, 1), borders[1]]
        else:
            x = _gathered(x, axis, *amounts, mode)
        if len(runs) == _AXES_AT_ONCE:
            x, runs = _joined(x, runs), {}
    return _joined(x, runs) if runs else x


def pad_for_reading(
    x: Tensor, pads: Sequence[tuple[Size, Size]], value: Tensor, order: Sequence[int] | None = None
) -> Tensor:
    """`compute.pad` in less memory: the border after each line is the one before the next."""
    order = order or compute.layout_of(x) or range(x.rank)
    fixed = x.is_static and all(isinstance(n, int) for pair in pads for n in pair)
    padded = [axis for axis in order if fixed and pads[axis] != (0, 0)]
    if len(padded) < 2 or x.is_empty or not min(pads[padded[-1]]):
        return compute.pad(x, pads, value, order)
    axis = padded[-1]
    (before, after), gap = pads[axis], max(pads[axis])
    lines = compute.pad(x, [*pads[:axis], (gap, 0), *pads[axis + 1 :]], value, order)
    last_border = lines.restride([after * lines.strides[axis]], [1], lines.size)
    lines.buffer.size += last_border.size
    compute.copy(value, last_border)
    return lines.slice(axis, gap - before, before + x.shape[axis] + after)


def pad_axes(
    x: Tensor,
    pads: Sequence[tuple[Size, Size]],
    mode: str = "constant",
    value: Tensor | None = None,
) -> Tensor:
    """(before, after) for each axis; a negative amount crops. The default value is zero."""
    expect(mode in _MODES, f"mode cannot be {quote(mode)}")
    added: list[tuple[Size, Size]] = []
    for axis, (before, after) in enumerate(pads):
        length = x.shape[axis]
        expect(
            before + length + after >= 0,
            f"pads {before} and {after} remove more than axis {axis} of {x}",
        )
        total = before + length + after
        kept = larger(length + smaller(before, 0) + smaller(after, 0), 0)
        x = x.slice(axis, smaller(larger(-before, 0), length), kept)
        if surely(before) and surely(after):
            added.append((before, after))
        else:
            before = smaller(larger(before, 0), total)
            added.append((before, total - before - kept))
    grown = {axis: pair for axis, pair in enumerate(added) if not same(sum(pair), 0)}
    if mode != "constant":
        return _extended(x, grown, mode)
    value = value or known.constant(np.zeros((), x.dtype.numpy))
    return compute.pad(x, added, value) if grown else x


@operator("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    constant_value: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
    value: float | None = None,
) -> Tensor:
    """Before opset 11, `pads` and `value` were attributes. The mode "symmetric" is TFLite's."""
    amounts = known.sizes(pads, "pads")
    listed = range(x.rank) if axes is None else x.axes(known.sizes(axes, "axes"))
    expect(
        len(amounts) == 2 * len(listed), f"pads {amounts} must have two for each padded axis of {x}"
    )
    pairs = {axis: (amounts[n], amounts[n + len(listed)]) for n, axis in enumerate(listed)}
    fill = None if value is None else known.constant(value, x.dtype)
    if constant_value is not None and not constant_value.is_empty:
        same_dtype(x, constant_value)
        expect(
            constant_value.size == 1, f"constant_value must be a scalar, but it is {constant_value}"
        )
        fill = constant_value.permute([])
    return pad_axes(x, [pairs.get(axis, (0, 0)) for axis in range(x.rank)], mode, fill)


@operator("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Ints, *, axes: Sequence[int] | None = None) -> Tensor:
    wanted, listed = (
        known.sizes(shape, "the shape"),
        range(x.rank) if axes is None else x.axes(axes),
    )
    expect(
        len(wanted) == len(listed), f"the shape {wanted} does not fit axes {list(listed)} of {x}"
    )
    pads: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for axis, length in zip(listed, wanted, strict=True):
        change = length - x.shape[axis]
        before = larger(change, 0) // 2 - larger(-change, 0) // 2
        pads[axis] = before, change - before
    return pad_axes(x, pads)
