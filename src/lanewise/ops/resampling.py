"""What interpolating operators share: their filters, and the planning of the resample kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lanewise.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from lanewise.errors import LimitError
from lanewise.graph.compute import copy, elementwise, iota, layout_of, reshape
from lanewise.graph.dims import hint, same
from lanewise.graph.operands import Operand, merged, reread, result, source, tensors_of, viewed
from lanewise.graph.plan import current, defer, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, clamp, is_nan, maths, maximum, where
from lanewise.kernels import resample as kernels

_FEW_TAPS = 4
_MOST_PICKED = 4  # vectors, among which a kernel picks positions
_MOST_NEAR = 2  # the step between outputs' positions, up to which registers hold all of many taps


def triangle(distance: Value) -> Value:
    """The weight of a sample at this distance, in linear interpolation."""
    return maximum(1 - abs(distance), 0)


def cubic(distance: Value, a: float) -> Value:
    """The same in Keys's cubic interpolation."""
    d = abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (d - 1) * (d - 2) * (d - 2)
    return where(d < 1, near, where(d < 2, far, 0))


def within(position: Value, length: Value) -> Value:
    """The nearest valid position. NaN gives 0."""
    return clamp(where(position > 0, position, 0), 0, length - 1)


def weight_dtype(dtype: DType) -> DType:
    """A float that holds every value of `dtype`, or nearly."""
    return dtype.compute if dtype.is_float else FLOAT32 if dtype.bits <= 16 else FLOAT64


def narrowed(x: Tensor, dtype: DType) -> Tensor:
    """Interpolated values as `dtype`: integers round to nearest and saturate."""
    if x.dtype is dtype:
        return x
    if dtype.is_float:
        return elementwise(lambda v: v, x, dtype=dtype)

    def whole(v: Value) -> Value:
        if dtype.bits > v.dtype.mantissa_bits:
            return maths.rint(v).astype(dtype, saturate=True)
        # On x86, LLVM would saturate one lane at a time.
        limited = where(is_nan(v), 0, clamp(maths.rint(v), dtype.lowest, dtype.largest))
        return limited.astype(INT32 if dtype.bits < 32 else INT64).astype(dtype)

    return elementwise(whole, x, dtype=dtype)


class Samples(NamedTuple):
    """Both tables are [taps, *a shape that broadcasts to the output's].

    The int32 positions must be valid.
    """

    axis: int
    positions: Tensor
    weights: Tensor | None = None
    grows: bool = False  # a hint that neighbouring outputs' positions are at most 1 apart


def _lower(out: Operand, x: Operand | Tensor, samples: list[Samples], order: list[int]) -> None:
    """The kernel sees the sampled axes of `x` first, and then those of the output, merged."""
    x, axes = source(x) if isinstance(x, Tensor) else x, [each.axis for each in samples]

    def lines(leaf: Tensor) -> Tensor:
        strides = [0 if axis in axes else step for axis, step in enumerate(leaf.strides)]
        return leaf.restride(out.shape, strides)

    def with_axes(line: Tensor, leaf: Tensor) -> Tensor:
        sampled = leaf.permute(axes)
        return line.restride((*sampled.shape, *line.shape), (*sampled.strides, *line.strides))

    firsts = viewed(samples, lambda table: table.select(0, 0).broadcast_to(out.shape))
    walked = out, [lines(leaf) for leaf in x.leaves], firsts
    out, starts, firsts = merged(viewed(walked, lambda tensor: tensor.permute(order)))
    by_lanes = not same(firsts[0].positions.strides[-1], 0)
    if by_lanes and not all(t.rank > 1 and same(t.strides[-2], 0) for t in tensors_of(firsts[0])):
        out, starts, firsts = viewed((out, starts, firsts), lambda tensor: tensor.unsqueeze(-2))
    views = {id(leaf): with_axes(line, leaf) for line, leaf in zip(starts, x.leaves, strict=True)}

    def taps(first: Any, table: Any) -> Any:
        return table and kernels.Taps(first, table.strides[0])

    samplings = [
        kernels.Sampling._make(
            [taps(first.positions, at), taps(first.weights, weights), at.shape[0]]
        )
        for first, (_, at, weights, _) in zip(firsts, samples, strict=True)
    ]
    x = x.viewed(lambda leaf: views[id(leaf)])
    if by_lanes:
        is_short = hint(x.shape[0]) <= 2 * current().target.lanes(INT32)
        vectors = 2 if samples[0].grows or is_short else _MOST_PICKED
        launch(kernels.resample_lines, out, *x.leaves, samplings, vectors=vectors)
    else:
        launch(kernels.resample, out, x, samplings)


def _in_one_pass(x: Tensor, samples: Sequence[Samples]) -> Tensor:
    """With several axes, each one's tables must change along that axis alone."""
    shape, weights = list(x.shape), samples[0].weights
    for axis, positions, *_ in samples:
        if x.shape[axis] >= 1 << 31:
            raise LimitError(f"{x} has 2**31 or more positions to sample from")
        shape[axis] = positions.shape[axis + 1]
    out = empty(x.dtype if weights is None else weights.dtype, shape, layout_of(x))
    # A gather is fastest from the widest elements, so only whole vectors are converted on the way.
    samples = sorted(samples, key=lambda each: -out.memory_order.index(each.axis))
    moving = [axis for axis in out.memory_order if not same(out.shape[axis], 1)]
    is_gather = bool(moving) and not same(samples[0].positions.strides[moving[-1] + 1], 0)
    defer(_lower, result(out), x if is_gather else reread(x), list(samples), out.memory_order)
    return out


def resample(x: Tensor, axis: int, positions: Tensor, weights: Tensor | None = None) -> Tensor:
    """Weighted sums of the elements of `x` at the positions, in the weights' dtype."""
    return _in_one_pass(x, [Samples(axis, positions, weights)])


def _suits_one_pass(x: Tensor, samples: Sequence[Samples]) -> bool:
    """It saves memory traffic, but works out again what neighbouring outputs share."""
    inner = (layout_of(x) or [-1])[-1]
    taps = [each.positions.shape[0] for each in samples]
    if inner < 0 or len(samples) != 2 or not all(isinstance(n, int) and n <= 2 for n in taps):
        return False
    if any(each.axis == inner for each in samples):
        return same(taps[0], 1) or not any(each.grows for each in samples)
    # Two passes would fill the lanes, but the first works out many pixels that nothing then reads.
    skips = all(
        _MOST_NEAR * hint(s.positions.shape[s.axis + 1]) < hint(x.shape[s.axis]) for s in samples
    )
    return hint(x.shape[inner]) >= max(current().target.lanes(FLOAT32) // (1 + skips), 2)


def _along_pixels(x: Tensor, each: Samples) -> Tensor | None:
    """Pixels of a few channels would leave most lanes empty, so a row is sampled as one line."""
    *outer, axis, inner = x.memory_order if x.rank > 1 else [-1, -1]
    depth, target = x.shape[inner], current().target
    if axis != each.axis or not isinstance(depth, int) or not 1 < depth <= target.lanes(INT32) // 2:
        return None
    sizes = [x.shape[a] for a in outer]
    lines = x.permute([*outer, axis, inner]).try_reshape([*sizes, x.shape[axis] * depth])
    if lines is None or not (target.has("avx2") and target.masks(x.dtype)):
        return None
    taps, length = each.positions.shape[0], each.positions.shape[axis + 1]
    lanes, step = target.lanes(INT32), hint(x.shape[axis]) / hint(length)
    if depth > 2 and (lanes - 1) * step + hint(taps) * depth > _MOST_PICKED * lanes:
        return None  # gathers would be slower than a pixel at a time

    def spread(table: Tensor, function: Callable[[Value, Value], Value]) -> Tensor:
        into = empty(table.dtype, (taps, length, depth))
        elementwise(function, table.permute([0, axis + 1]).unsqueeze(2), iota(depth), into=into)
        return reshape(into, [taps, *[1] * len(outer), length * depth])

    positions = spread(each.positions, lambda at, channel: at * depth + channel.astype(INT32))
    weights = each.weights and spread(each.weights, lambda weight, _: weight)
    out = _in_one_pass(lines, [Samples(len(outer), positions, weights, each.grows)])
    order = [*outer, axis, inner]
    return out.split_axis(-1, [length, depth]).permute([order.index(a) for a in range(x.rank)])


def _turned(x: Tensor, each: Samples) -> Tensor:
    """Many taps that lie far apart along a row would each be a gather, so lanes take other rows."""
    *outer, inner = x.memory_order
    taps, length = (hint(each.positions.shape[a]) for a in (0, each.axis + 1))
    if each.axis != inner or taps <= _FEW_TAPS or hint(x.shape[inner]) <= _MOST_NEAR * length:
        return x
    longest = max(outer, key=lambda axis: hint(x.shape[axis]), default=inner)
    order = [*(axis for axis in (*outer, inner) if axis != longest), longest]
    return copy(x, empty(x.dtype, x.shape, order))


def resized(x: Tensor, samples: Sequence[Samples]) -> Tensor:
    """`resample` along several axes, whose tables each change along their own axis alone."""
    if _suits_one_pass(x, samples):
        return _in_one_pass(x, samples)
    order = x.memory_order
    # Shrinking comes first. An inner axis costs the most for each output, so it gets the fewest.
    for each in sorted(samples, key=lambda s: (s.grows, order.index(s.axis) * (1 - 2 * s.grows))):
        x = _turned(x, each)
        x = _along_pixels(x, each) or _in_one_pass(x, [each])
    return x
