"""Operators that only rearrange. Most are views, and cost nothing at run time."""

from collections.abc import Sequence

import numpy as np

from lanewise.graph import compute
from lanewise.graph.dims import Size, product
from lanewise.graph.known import Item, from_sizes, sizes, with_sizes
from lanewise.graph.tensor import Tensor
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
    return compute.reshape(x, new)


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
