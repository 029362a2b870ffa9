"""Applies updates to a tensor at the places that indices give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lanewise.dtypes import BOOL, FLOAT64, INT64, DType
from lanewise.errors import quote
from lanewise.graph import known
from lanewise.graph.compute import cast, copy, elementwise
from lanewise.graph.dims import Size
from lanewise.graph.operands import Mutable, Operand, merged, mutable, source
from lanewise.graph.plan import defer, launch, threads
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, maximum, where
from lanewise.kernels import scatter as kernels
from lanewise.kernels.rows.folds import larger, smaller
from lanewise.ops.checks import expect, numeric
from lanewise.ops.onnx.reductions.reduce import ordered
from lanewise.ops.rows import like, over_rows

_COMBINE: dict[str, Callable[[Value, Value], Value] | None] = {
    "none": None,
    "add": lambda a, b: a | b if a.dtype is BOOL else a + b,
    "mul": lambda a, b: a * b,
    "max": larger,
    "min": smaller,
}


def _lower(
    out: Mutable,
    indices: Sequence[Operand],
    updates: Operand,
    axes: Sequence[kernels.Axis],
    listed: range,
    reduction: str,
) -> None:
    operands, ranks = (out, indices, updates), [0]
    for count in (listed.start, len(listed), len(updates.shape) - listed.stop):
        start, rank = sum(ranks), len(operands[2].shape)
        operands = merged(operands, start, start + count)
        ranks.append(count + len(operands[2].shape) - rank)
    combine = _COMBINE[reduction]
    launch(kernels.scatter, *operands, axes, threads() - 1, ranks=ranks[1:3], combine=combine)


@dataclass(frozen=True)
class Scatter:
    """Where updates go. `indices[n]` gives positions along `axes[n]` of the data.

    The updates' `listed` axes take the place of those axes; the others are the data's own.
    """

    data: Tensor
    updates: Tensor
    indices: Sequence[Tensor]
    axes: range
    listed: range

    def _axes(self, out: Tensor) -> list[kernels.Axis]:
        return [kernels.Axis(a, out.shape[a], out.strides[a]) for a in self.axes]

    def check(self) -> None:
        """Fail now if an index is out of range."""
        for index, axis in zip(self.indices, self._axes(self.data), strict=True):
            distinct = index.permute([a for a, step in enumerate(index.strides) if step != 0])
            if not index.is_empty:
                over_rows(kernels.check_indices, range(distinct.rank), source(distinct), axis=axis)

    def update(self, out: Tensor, reduction: str) -> Tensor:
        """Apply the updates to `out`, which holds the data."""
        expect(
            reduction in _COMBINE,
            f"reduction must be {', '.join(_COMBINE)} or mean, but it is {quote(reduction)}",
        )
        if reduction != "none":
            ordered(out)
        if self.updates.is_empty or out.is_empty:
            self.check()
            return out
        shape, strides = self.updates.shape, list[Size](out.strides)
        strides[self.axes.start : self.axes.stop] = [0] * len(self.listed)
        operands = (
            [source(index.broadcast_to(shape)) for index in self.indices],
            source(self.updates),
        )
        places = mutable(out.restride(shape, strides), kernels.save_places)
        defer(_lower, places, *operands, self._axes(out), self.listed, reduction)
        return out

    def _total(self, function: Callable[[Value], Value], dtype: DType) -> Tensor:
        data, updates = (elementwise(function, t, dtype=dtype) for t in (self.data, self.updates))
        return replace(self, updates=updates).update(data, "add")

    def mean(self) -> Tensor:
        dtype, one = numeric(self.data), known.constant(1, INT64)
        counting = replace(self, updates=one.broadcast_to(self.updates.shape))
        counts = counting.update(copy(one, like(self.data, INT64)), "add")
        if dtype.is_float:
            totals = self._total(lambda v: v.astype(FLOAT64), FLOAT64)
            return cast(elementwise(lambda t, n: t / n.astype(FLOAT64), totals, counts), dtype)
        # The halves of the values are summed apart, so that no sum overflows.
        highs = self._total(lambda v: (v if dtype.bits == 64 else v.astype(INT64)) >> 32, INT64)
        lows = self._total(lambda v: v.astype(INT64) & 0xFFFFFFFF, INT64)
        return elementwise(_floor_of_mean, highs, lows, counts, dtype=dtype)

    def apply(self, reduction: str) -> Tensor:
        if reduction == "mean":
            return self.mean()
        return self.update(copy(self.data, like(self.data)), reduction)


def _floor_of_mean(high: Value, low: Value, count: Value) -> Value:
    count = maximum(count, 1)  # lanes past a tail hold 0
    quotient = where(high % count < 0, high // count - 1, high // count)
    return (quotient << 32) + (((high - quotient * count) << 32) + low) // count
