"""Weighted sums of looked-up elements: the kernel of Resize, GridSample and DeformConv."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from lanewise.dtypes import INT32
from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    any_lane,
    as_value,
    call,
    either,
    fma,
    is_static,
    loop,
    minimum,
    spans,
    target,
    where,
)
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.views import Fused, Index, View

_UNROLLED_TAPS = 4
_CHUNK = 4096  # elements of a long row that one task takes


class Taps(NamedTuple):
    """A table with one value for each output element and tap. The taps lie `step` apart."""

    first: View
    step: Int

    def at(self, tap: Int, index: Index) -> Value:
        view = self.first
        return View(view.shape, view.strides, view.pointer + tap * self.step)[index]


def _pick(line: Pointer, length: Int, step: Int, positions: Value, nearby: bool) -> Value:
    """The elements of a line at each lane's position."""
    if not (nearby and is_static(step, 1) and positions.lanes > 1):
        small = is_static(step, 1)
        return line.gather(positions if small else positions.astype(target().index) * step)
    # One load and one permutation, if all the positions lie within a vector of the first.
    lanes, first = positions.lanes, positions[0]
    relative, start = positions - first, first.astype(target().index)
    picked = Variable(0, line.dtype, lanes)
    for scattered in either(any_lane((relative < 0) | (relative >= lanes))):
        if scattered:
            picked.set(line.gather(positions))
        else:
            left = minimum(length - start, lanes)
            picked.set(_permuted(line[Span(start, lanes, left)], relative))
    return picked.get()


def _permuted(vector: Value, order: Value) -> Value:
    name = "avx512.permvar.si.512" if vector.lanes == 16 else "avx2.permd"
    return call(f"llvm.x86.{name}", INT32, vector.lanes, vector.view(INT32), order).view(
        vector.dtype
    )


# For a span, each tap's position and weight.
_Lookup: TypeAlias = Callable[[Span], Iterable[tuple[Value, Value | None]]]


class Sampling(NamedTuple):
    """How one axis is sampled. Without weights there is one tap."""

    positions: Taps
    weights: Taps | None
    taps: Int

    def lookup(self, row: list[Int]) -> _Lookup:
        """A few taps that hold for a whole row are loaded now, and others for each span."""
        positions, weights, taps = self
        few = range(taps) if isinstance(taps, int) and taps <= _UNROLLED_TAPS else None

        def load(tap: Int, span: Span) -> tuple[Value, Value | None]:
            varies = not is_static(positions.first.strides[-1], 0)
            position = positions.at(tap, (*row, span) if varies else row)
            return position, weights.at(tap, (*row, span)) if weights else None

        if few and all(is_static(t.first.strides[-1], 0) for t in (positions, weights) if t):
            loaded = [load(tap, Span(0, 1)) for tap in few]
            return lambda span: [
                (p, w if w is None else w.broadcast(span.width)) for p, w in loaded
            ]
        return lambda span: (load(tap, span) for tap in few or loop(taps))


def resample(out: Fused, x: Fused, samplings: Sequence[Sampling], *, nearby: bool) -> None:
    """out[i] = sum over taps of weight * x[position, i], with a sum and a position for each axis.

    A tap of weight 0 adds nothing, even where it finds a NaN. Positions may differ between lanes
    only if there is one axis, and `x` is plain memory.
    """
    *outer, width = out.shape
    along_line = not is_static(samplings[0].positions.first.strides[-1], 0)
    wide = samplings[0].weights.first.dtype if samplings[0].weights else x.dtype
    lanes = min(target().lanes(wide), target().lanes(INT32 if along_line else wide))
    nearby &= target().has("avx512f" if lanes == 16 else "avx2")
    nearby &= x.dtype.compute.bits == wide.bits == 32

    def fetch(at: list[Value], row: list[Int], span: Span) -> Value:
        if not along_line:
            return x.starting_at([a.astype(target().index) for a in at])[*[0] * len(at), *row, span]
        (lines,), (positions,) = x.views, at
        line, length, step = lines.at([0, *row]), lines.shape[0], lines.strides[0]
        if is_static(lines.strides[-1], 0):
            return _pick(line, length, step, span.keep(positions, positions[0]), nearby)
        across = span.keep(span.positions(), 0) * lines.strides[-1]
        return line.gather(positions.astype(target().index) * step + across)

    def summed(axes: list[_Lookup], at: list[Value], row: list[Int], span: Span) -> Value:
        """Over the first axes, given the positions along the last."""
        if not axes:
            return fetch(at, row, span)
        total = Variable(as_value(0, wide), lanes=span.width)
        for position, weight in axes[-1](span):
            value = summed(axes[:-1], [position, *at], row, span)
            if weight is None:
                return value
            total.set(where(weight == 0, total, fma(weight, value.astype(wide), total)))
        return total.get()

    cost = math.prod(each.taps for each in samplings) * (4 if along_line else 2)
    for row, start, stop in row_chunks(outer, width, _CHUNK, cost):
        lookups = [each.lookup(row) for each in samplings]
        for span in spans(start, stop, lanes):
            out[*row, span] = summed(lookups, [], row, span)
