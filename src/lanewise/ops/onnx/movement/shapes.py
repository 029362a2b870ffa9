"""Operators that only rearrange. Most are views, and cost nothing at run time."""

import itertools
from collections.abc import Sequence

import numpy as np

from lanewise.dtypes import FLOAT32
from lanewise.errors import quote
from lanewise.graph import compute
from lanewise.graph.dims import LARGEST_SIZE, Size, ceil_div, product, smaller, surely
from lanewise.graph.known import Item, constant, from_constant, from_sizes, sizes, with_sizes
from lanewise.graph.plan import empty
from lanewise.graph.tensor import Tensor, broadcast_shapes
from lanewise.model.constants import Constant
from lanewise.ops.checks import expect, same_dtype
from lanewise.ops.registry import operator

Ints = Tensor | Sequence[int]  # an input, or the attribute that it was in older opsets


@operator("Identity")
def identity(x: Item) -> Item:
    return x


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return from_sizes(list(x.shape[start:end]))


@operator("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    asked = sizes(shape, "the shape")
    new: list[Size] = list(asked)
    for axis, size in enumerate(asked):
        if not allowzero and size == 0:
            expect(axis < x.rank, f"the shape {asked} copies axis {axis}, which {x} lacks")
            new[axis] = x.shape[axis]
    if -1 in new:
        axis = new.index(-1)
        rest = product(new[:axis] + new[axis + 1 :])
        expect(rest > 0 and x.size % rest == 0, f"{x} cannot take the shape {asked}")
        new[axis] = x.size // rest
    return reshaped(x, new)


def reshaped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` in exactly this shape. Sizes that it holds stay known, even if it must be copied."""
    out = compute.reshape(x, shape)
    return out if out.buffer is x.buffer else with_sizes(out, lambda a: a.reshape(shape), x)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    expect(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for {x}")
    return reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return from_sizes(x.size)


@operator("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    """An empty list of axes counts as none given, as in onnxruntime."""
    listed = [] if axes is None else x.axes(sizes(axes, "axes"))
    dropped = listed or [axis for axis, size in enumerate(x.shape) if size == 1]
    for axis in dropped:
        expect(x.shape[axis] == 1, f"axis {axis} of {x} does not have length 1")
    return x.permute([axis for axis in range(x.rank) if axis not in dropped])


@operator("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    return x.broadcast_to(broadcast_shapes(x.shape, sizes(shape, "the shape")))


@operator("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Constant | None = None) -> Tensor:
    element = constant(0, FLOAT32) if value is None else from_constant(value)
    expect(element.size == 1, f"value must have one element, but it is {element}")
    return element.permute([]).broadcast_to(sizes(shape, "the shape"))


@operator("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    counts = sizes(repeats, "repeats")
    expect(len(counts) == x.rank, f"repeats {counts} must have one count for each axis of {x}")
    pairs = list(zip(counts, x.shape, strict=True))
    strides = [stride for own in x.strides for stride in (0, own)]
    repeated = x.restride([size for pair in pairs for size in pair], strides)
    return reshaped(repeated, [count * size for count, size in pairs])


def _position(index: Size, length: Size, low: Size, high: Size) -> Size:
    """A bound of a slice, counted from the front and clamped."""
    if isinstance(index, int) and abs(index) >= LARGEST_SIZE:  # "to the end" needs no guard
        return high if index > 0 else low
    index = index + length if index < 0 else index
    if surely(index - high):
        return high
    return low if index < low else high if index > high else index


def slice_axis(x: Tensor, axis: int, start: Size, end: Size, step: Size = 1) -> Tensor:
    """A view of `start:end:step`. Bounds may be negative, and are clamped."""
    expect(step != 0, "a step is 0")
    length = x.shape[axis]
    if length == 0:
        return x
    if step > 0:
        start, end = _position(start, length, 0, length), _position(end, length, 0, length)
        reach = end - start
    else:
        start, end = _position(start, length, 0, length - 1), _position(end, length, -1, length - 1)
        reach = start - end
    if reach <= 0:
        return x.slice(axis, 0, 0)
    if isinstance(step, int) and abs(step) >= LARGEST_SIZE:
        return x.slice(axis, start, 1)
    return x.slice(axis, start, ceil_div(reach, abs(step)), step)


@operator("Slice", "DynamicSlice")
def slice_(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    first, last = sizes(starts, "starts"), sizes(ends, "ends")
    along = x.axes(range(len(first)) if axes is None else sizes(axes, "axes"))
    by = [1] * len(first) if steps is None else sizes(steps, "steps")
    expect(
        len(first) == len(last) == len(along) == len(by),
        f"starts {first}, ends {last}, axes {along} and steps {by} differ in length",
    )
    for bounds in zip(along, first, last, by, strict=True):
        x = slice_axis(x, *bounds)
    return x


def pieces(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    """Views of consecutive parts of an axis."""
    expect(
        all(length >= 0 for length in lengths) and sum(lengths) == x.shape[axis],
        f"axis {axis} of {x} cannot be split into lengths {list(lengths)}",
    )
    starts = itertools.accumulate(lengths, initial=0)
    return [x.slice(axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@operator("Split")
def split(
    x: Tensor,
    split: Ints | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    axis = x.axis(axis)
    expect(num_outputs in (None, outputs), f"num_outputs is {num_outputs}, not {outputs}")
    lengths = [] if split is None else sizes(split, "split")
    if not lengths:
        total = x.shape[axis]
        even = total // outputs
        lengths = [even] * outputs
        if even * outputs != total:
            expect(num_outputs, f"axis {axis} of {x} does not split into {outputs} equal parts")
            starts = [smaller((even + 1) * part, total) for part in range(outputs)]
            lengths = [b - a for a, b in itertools.pairwise([*starts, total])]
    expect(len(lengths) == outputs, f"split {lengths} does not give {outputs} outputs")
    return tuple(pieces(x, axis, lengths))


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    expect(x.rank == 4, f"it needs a tensor of rank 4, but got {x}")
    expect(blocksize > 0, f"blocksize must be positive, but it is {blocksize}")
    expect(mode in ("DCR", "CRD"), f"mode must be DCR or CRD, but it is {quote(mode)}")


def _depth_as_blocks(x: Tensor, block: int, mode: str) -> Tensor:
    """[N, C b b, H, W] viewed as [N, C, H, b, W, b]."""
    channels = x.shape[1] // block**2
    if mode == "DCR":
        return x.split_axis(1, [block, block, channels]).permute([0, 3, 4, 1, 5, 2])
    return x.split_axis(1, [channels, block, block]).permute([0, 1, 4, 2, 5, 3])


def _space_as_blocks(x: Tensor, block: int) -> Tensor:
    """[N, C, H b, W b] viewed as [N, C, H, b, W, b]."""
    return x.split_axis(3, [x.shape[3] // block, block]).split_axis(2, [x.shape[2] // block, block])


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    expect(depth % blocksize**2 == 0, f"the channels of {x} do not fill blocks of {blocksize}")
    shape = batch, depth // blocksize**2, height * blocksize, width * blocksize
    out = empty(x.dtype, shape, compute.layout_of(x))
    compute.copy(_depth_as_blocks(x, blocksize, mode), _space_as_blocks(out, blocksize))
    return out


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    whole = height % blocksize == 0 and width % blocksize == 0
    expect(whole, f"{x} does not divide into blocks of {blocksize}")
    shape = batch, depth * blocksize**2, height // blocksize, width // blocksize
    out = empty(x.dtype, shape, compute.layout_of(x))
    compute.copy(_space_as_blocks(x, blocksize), _depth_as_blocks(out, blocksize, mode))
    return out


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = range(x.rank)[::-1] if perm is None else x.axes(perm)
    expect(len(order) == x.rank, f"perm {list(order)} does not list the axes of {x}")
    return x.permute(order)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    listed = sizes(axes, "axes")
    for axis in sorted(x.axes(listed, extra=len(listed))):
        x = x.unsqueeze(axis)
    return x


@operator("Concat")
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    expect(parts, "it needs at least one input")
    same_dtype(*parts)
    axis = parts[0].axis(axis)
    if len(parts) == 1:
        return parts[0]
    out = compute.concatenate(parts, axis)
    return with_sizes(out, lambda *arrays: np.concatenate(arrays, axis), *parts)
