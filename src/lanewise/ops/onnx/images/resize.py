"""Resize. Scales are exact fractions, so that sizes stay symbolic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lanewise.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType
from lanewise.graph import known
from lanewise.graph.compute import Input, copy, elementwise, iota, layout_of
from lanewise.graph.dims import Size, ceil_div, hint, larger, same
from lanewise.graph.plan import current, empty
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, maths, maximum, minimum, where
from lanewise.jit.memory import SMALL_STRIDE
from lanewise.ops.attributes import one_of
from lanewise.ops.checks import expect
from lanewise.ops.onnx.images.scales import Fraction, fractions
from lanewise.ops.onnx.reductions.reduce import reduce_sum
from lanewise.ops.registry import operator
from lanewise.ops.resampling import (
    Samples,
    cubic,
    narrowed,
    resized,
    triangle,
    weight_dtype,
    within,
)

_CROP = "tf_crop_and_resize"
# Where output position i lies in the input. The axis grows from n to m, by a scale of p / q.
_COORDINATES: dict[str, Callable[..., Value]] = {
    "half_pixel": lambda i, n, m, p, q: (i + 0.5) / (p / q) - 0.5,
    "half_pixel_symmetric": lambda i, n, m, p, q: (i + 0.5 - m / 2) * q / p + (n - 1) / 2,
    "pytorch_half_pixel": lambda i, n, m, p, q: where(m > 1, (i + 0.5) / (p / q) - 0.5, 0),
    "tf_half_pixel_for_nn": lambda i, n, m, p, q: (i + 0.5) / (p / q),
    "align_corners": lambda i, n, m, p, q: i * (n - 1) / maximum(m - 1, 1),
    "asymmetric": lambda i, n, m, p, q: i / (p / q),
    _CROP: lambda i, n, m, p, q, start, end: (
        where(m > 1, i * (end - start) * (n - 1) / (m - 1), (end - start) * (n - 1) / 2)
        + start * (n - 1)
    ),
}
_TIE = 1e-6  # this close to halfway counts as halfway
_ON_SAMPLE = 1e-10  # nearer to a whole distance than any fraction of 32-bit lengths can be
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: maths.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: maths.floor(x + 0.5 + _TIE),
    "floor": maths.floor,
    "ceil": maths.ceil,
}
# With these, a whole scale repeats each element.
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *(
        (f"{before}half_pixel{after}", f"round_prefer_{tie}")
        for before, after in [("", ""), ("pytorch_", ""), ("", "_symmetric")]
        for tie in ("floor", "ceil")
    ),
}
_RADII = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `old` to `new` elements, by a scale of `above / below`."""

    number: int
    old: Size
    new: Size
    above: Size
    below: Size
    roi: tuple[Tensor, ...] = ()

    @property
    def factor(self) -> int:
        """The scale if it is a whole number in every call, and otherwise 0."""
        whole = hint(self.above) // hint(self.below)
        exact = same(self.above, whole * self.below) and same(self.new, whole * self.old)
        return whole if exact else 0

    @property
    def grows(self) -> bool:
        return hint(self.above) >= hint(self.below)

    def table(
        self,
        rank: int,
        transform: str,
        function: Callable[..., Value],
        *more: Input,
        dtype: DType,
        real: DType = FLOAT64,
    ) -> Tensor:
        """`function(coordinate, old length, *more)` for each output, as [taps, *broadcast]."""
        locate, count = _COORDINATES[transform], len(self.roi) + 5

        def compute(*integers: Value) -> Value:
            values = [value.astype(real) for value in integers]
            position, length, _, above, below = values[:5]
            at = locate(*values[:count])
            if transform != _CROP:  # a scale of 1 moves nothing, whether the plan knows it or not
                at = where(above == below, position, at)
            return function(at, length, *values[count:])

        outputs = iota(self.new).unsqueeze(0)
        sizes = self.old, self.new, self.above, self.below
        table = elementwise(compute, outputs, *sizes, *self.roi, *more, dtype=dtype)
        for added in range(rank):
            table = table if added == self.number else table.unsqueeze(added + 1)
        return table


def _scaled(x: Tensor, axes: Sequence[int], ratios: Sequence[Fraction]) -> list[_Axis]:
    return [
        _Axis(axis, x.shape[axis], x.shape[axis] * above // below, above, below)
        for axis, (above, below) in zip(axes, ratios, strict=True)
    ]


def _in_terms_of(old: Size, new: Size, axis: int) -> Size:
    """`new`. A guard is worth it where that spares a pass, or lets a copy repeat the elements."""
    if axis == 0 and new == old:
        return old
    return 2 * old if current().specialise and new == 2 * old else new


def _sized(x: Tensor, axes: Sequence[int], sizes: Sequence[Size], policy: str) -> list[_Axis]:
    olds = [x.shape[axis] for axis in axes]
    for old, new in zip(olds, sizes, strict=True):
        expect(new >= 0 and (old != 0 or new == 0), f"{x} cannot be resized to {list(sizes)}")
    if policy == "stretch":
        sizes = [*map(_in_terms_of, olds, sizes, axes)]
    ratios = [(new, old or 1) for old, new in zip(olds, sizes, strict=True)]
    if policy == "stretch":
        return [_Axis(a, old, r[0], *r) for a, old, r in zip(axes, olds, ratios, strict=True)]
    one_of("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    above, below = ratios[0]
    for new, old in ratios[1:]:
        if (new * below < above * old) == (policy == "not_larger"):
            above, below = new, old
    return [
        _Axis(axis, old, (2 * old * above + below) // (2 * below), above, below)
        for axis, old in zip(axes, olds, strict=True)
    ]


def _repeat(x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    new = {axis.number: axis.new for axis in axes}
    out = split = empty(x.dtype, [new.get(a, n) for a, n in enumerate(x.shape)], layout_of(x))
    for axis in sorted(axes, key=lambda axis: -axis.number):
        split = split.split_axis(axis.number, [axis.old, axis.factor])
        x = x.unsqueeze(axis.number + 1)
    copy(x, split)
    return out


def _nearest(x: Tensor, axis: _Axis, transform: str, rounding: str) -> Samples:
    """Coordinates are float32 where that is enough, to pick what PyTorch and onnxruntime pick."""
    nearest, real = _ROUNDINGS[rounding], FLOAT32 if axis.old + axis.new < 1 << 22 else FLOAT64
    positions = axis.table(
        x.rank, transform, lambda at, n: within(nearest(at), n), dtype=INT32, real=real
    )
    return Samples(axis.number, positions, None, axis.grows)


def _interpolation(
    x: Tensor, axis: _Axis, transform: str, radius: int, a: float, antialias: bool, exclude: bool
) -> Samples:
    reach = larger(radius, ceil_div(radius * axis.below, axis.above)) if antialias else radius
    taps = iota(2 * reach, 1 - reach).unsqueeze(1)

    def position(at: Value, length: Value, tap: Value) -> Value:
        return within(maths.floor(at) + tap, length)

    def weight(at: Value, length: Value, tap: Value, above: Value, below: Value) -> Value:
        sample = maths.floor(at) + tap
        distance = (sample - at) * minimum(above / below, 1) if antialias else sample - at
        # Rounding must not give a weight, however small, to a sample that may be NaN.
        whole = maths.rint(distance)
        distance = where(abs(distance - whole) < _ON_SAMPLE, whole, distance)
        value = triangle(distance) if radius == 1 else cubic(distance, a)
        return where((sample >= 0) & (sample < length), value, 0) if exclude else value

    dtype = weight_dtype(x.dtype)
    positions = axis.table(x.rank, transform, position, taps, dtype=INT32)
    weights = axis.table(x.rank, transform, weight, taps, axis.above, axis.below, dtype=dtype)
    if antialias or exclude:
        total = reduce_sum(weights, [0])
        weights = elementwise(lambda w, all_: w / where(all_ == 0, 1, all_), weights, total)
    return Samples(axis.number, positions, weights, axis.grows)


@operator("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | Sequence[float] | None = None,
    sizes: Tensor | Sequence[Size] | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] | None = None,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    transform, numbers = coordinate_transformation_mode, x.axes(axes or range(x.rank))
    expect(x.rank, f"{x} has no axis to resize")
    one_of("mode", mode, _RADII)
    one_of("coordinate_transformation_mode", transform, _COORDINATES)
    one_of("nearest_mode", nearest_mode, _ROUNDINGS)
    factors = fractions(scales)
    lengths = known.sizes(() if sizes is None else sizes, "sizes")
    expect(
        sorted([len(factors), len(lengths)]) == [0, len(numbers)],
        f"it needs either {len(numbers)} scales or {len(numbers)} sizes for {x}, "
        f"but has {len(factors)} and {len(lengths)}",
    )
    if factors:
        changes = _scaled(x, numbers, factors)
    else:
        changes = _sized(x, numbers, lengths, keep_aspect_ratio_policy)
    if x.is_empty or any(axis.new == 0 for axis in changes):
        new = {axis.number: axis.new for axis in changes}
        return empty(x.dtype, [new.get(a, n) for a, n in enumerate(x.shape)])
    if transform == _CROP:
        count = len(numbers)
        expect(roi and roi.shape == (2 * count,), f"{_CROP} needs a roi of {2 * count} values")
        assert roi is not None
        changes = [
            replace(axis, roi=(roi.select(0, i), roi.select(0, count + i)))
            for i, axis in enumerate(changes)
        ]
    else:
        changes = [axis for axis in changes if axis.factor != 1]
    radius, order = _RADII[mode], x.memory_order
    is_shallow = hint(x.shape[order[-1]]) <= current().target.lanes(INT32) // 2

    def suits_copy(axis: _Axis) -> bool:
        """Whether a copy that repeats along it would fill the lanes."""
        if axis.number == order[-1]:
            return axis.factor <= SMALL_STRIDE
        return not (is_shallow and order[-2:] == [axis.number, 1])

    samples, repeats = [], []
    options = transform, radius, cubic_coeff_a, bool(antialias), bool(exclude_outside)
    for axis in changes:
        if radius:
            samples.append(_interpolation(x, axis, *options))
        elif axis.factor and (transform, nearest_mode) in _REPEATING and suits_copy(axis):
            repeats.append(axis)
        else:
            samples.append(_nearest(x, axis, transform, nearest_mode))
    out = resized(x, samples)
    out = _repeat(out, repeats) if repeats else out
    for axis in changes if transform == _CROP else ():
        outside = axis.table(x.rank, _CROP, lambda at, n: (at < 0) | (at > n - 1), dtype=BOOL)
        fill = known.constant(extrapolation_value, out.dtype)
        out = elementwise(lambda v, o, f: where(o, f, v), out, outside.select(0, 0), fill)
    return narrowed(out, x.dtype)


def _limited(scales: Tensor, limit: Callable[[Any, int], Any]) -> Tensor | Sequence[float]:
    if known.is_constant(scales):
        return [limit(scale, 1) for scale in known.read(scales).flat]
    return elementwise(lambda scale: limit(scale, 1), scales)


@operator("Upsample")
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    """Also Resize before opset 11, whose nearest mode rounds up along the axes that shrink."""
    given = scales if isinstance(scales, Tensor) else known.constant(scales, FLOAT32)
    for rounding, limit in [("ceil", minimum), ("floor", maximum)]:
        x = resize(
            x,
            scales=_limited(given, limit),
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode=rounding,
        )
    return x
