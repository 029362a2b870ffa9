"""Experimental operators that the standard dropped in opset 10, and that old models still hold."""

from collections.abc import Sequence

from lanewise.graph import known
from lanewise.graph.compute import elementwise
from lanewise.graph.tensor import Tensor
from lanewise.jit import maths
from lanewise.ops.checks import expect, floating
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.registry import operator


@operator("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    floating(x)
    return elementwise(lambda v: v * alpha + beta, x)


@operator("Scale")
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    floating(x)
    return elementwise(lambda v: v * scale, x)


@operator("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    floating(x)
    return elementwise(lambda v: maths.tanh(v * beta) * alpha, x)


@operator("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    floating(x)
    return elementwise(lambda v: maths.softplus(v * beta) * alpha, x)


@operator("ImageScaler")
def image_scaler(x: Tensor, *, bias: Sequence[float] = (), scale: float = 1.0) -> Tensor:
    dtype = floating(x).compute
    expect(x.rank == 4, f"it needs images as [batch, channels, height, width], but got {x}")
    expect(
        not bias or len(bias) == x.shape[1],
        f"bias must have a value for each channel of {x}, but has {len(bias)}",
    )
    offsets = along(known.constant(bias or [0], dtype), 1, x.rank)
    return elementwise(lambda v, offset: v * scale + offset, x, offsets)


@operator("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right and bottom. `scale` is the height and the width to keep."""
    expect(x.rank == 4, f"it needs images as [batch, channels, height, width], but got {x}")
    expect(
        len(border) == 4 and len(scale) in (0, 2) and min(*border, *scale) >= 0,
        f"it needs 4 borders and 0 or 2 lengths from 0 up, not {list(border)} and {list(scale)}",
    )
    left, top, right, bottom = border
    for axis, before, after in (2, top, bottom), (3, left, right):
        room = x.shape[axis] - before
        length = scale[axis - 2] if scale else room - after
        expect(0 <= length <= room, f"the crop does not fit axis {axis} of {x}")
        x = x.slice(axis, before, length)
    return x
