"""Linear quantization: for the whole tensor, along an axis, or in blocks along an axis."""

from collections.abc import Callable

from lanewise.dtypes import FLOAT8_E8M0, FLOAT32, FLOAT64, INT32, UINT8, DType, from_onnx, integer
from lanewise.graph import known
from lanewise.graph.compute import elementwise, layout_of
from lanewise.graph.dims import ceil_div, product
from lanewise.graph.operands import merged, mutable, result, source
from lanewise.graph.plan import empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, clamp, constant, minimum, rounded, where
from lanewise.kernels.value_range import CHUNK, value_range
from lanewise.ops.checks import expect, floating, numeric, same_dtype
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.registry import operator


def to_code(steps: Value, zero_point: Value, dtype: DType, *, rectified: bool = False) -> Value:
    """The code of `dtype` nearest to `steps` above the zero point. NaN gives the lowest.

    That is the zero point itself if it is `rectified`.
    """
    steps = steps if dtype.bits < 32 else steps.astype(FLOAT64)
    zero, whole = zero_point.astype(steps.dtype), integer(steps.dtype.bits)
    low = 0 if rectified else dtype.lowest - zero
    inside = minimum(where(steps > low, steps, low), dtype.largest - zero)
    # Adding this rounds to a whole number, and leaves that in the low bits.
    rounder = constant(1.5 * 2.0**steps.dtype.mantissa_bits, steps.dtype)
    code = (inside + rounder).view(whole) + (zero_point.astype(whole) - rounder.view(whole))
    return code.astype(INT32)


def _in_blocks(
    function: Callable[..., Value],
    x: Tensor,
    parameters: list[Tensor],
    axis: int,
    block: int,
    out: Tensor,
) -> Tensor:
    length = x.shape[axis]
    shape = (*x.shape[:axis], ceil_div(length, block), *x.shape[axis + 1 :])
    for tensor in parameters:
        expect(
            tensor.shape == shape,
            f"{x} in blocks of {block} along axis {axis} needs scales and zero points of shape "
            f"{list(shape)}, but got {tensor}",
        )
    whole = length // block
    for first, count, size in [(0, whole, block), (whole, 1, length - whole * block)]:
        if count and size:
            part, into = (
                t.slice(axis, first * block, count * size).split_axis(axis, [count, size])
                for t in (x, out)
            )
            shared = (t.slice(axis, first, count).unsqueeze(axis + 1) for t in parameters)
            elementwise(function, part, *shared, into=into)
    return out


def _map(
    function: Callable[..., Value],
    x: Tensor,
    parameters: list[Tensor],
    axis: int,
    block: int,
    dtype: DType,
) -> Tensor:
    """`function` of each element of `x` with its scale and its zero point."""
    expect(block >= 0, f"block_size is {block}, but must not be negative")
    if block and parameters[0].size != 1:
        out = empty(dtype, x.shape, layout_of(x))
        if parameters[1].rank == 0:
            parameters = [parameters[0], parameters[1].broadcast_to(parameters[0].shape)]
        return _in_blocks(function, x, parameters, x.axis(axis), block, out)
    return elementwise(function, x, *(per_axis(t, x, axis) for t in parameters), dtype=dtype)


def per_axis(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or zero point with one value, or one for each position along `axis`, fit for `x`."""
    if parameter.size == 1:
        return parameter.permute([])
    axis = x.axis(axis)
    expect(
        parameter.shape == (x.shape[axis],),
        f"a scale or zero point for axis {axis} of {x} cannot be {parameter}",
    )
    return along(parameter, axis, x.rank)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    numeric(x), numeric(scale)
    dtype = from_onnx(output_dtype) if output_dtype else zero_point.dtype if zero_point else UINT8
    zero_point = zero_point or known.constant(0, dtype)
    expect(zero_point.dtype is dtype, f"the zero point {zero_point} must be {dtype}")
    numeric(zero_point)
    exact = from_onnx(precision) if precision else scale.dtype
    exact = FLOAT64 if not exact.is_float else FLOAT32 if exact is FLOAT8_E8M0 else exact

    def code(value: Value, step: Value, zero: Value) -> Value:
        value, step = (rounded(v.astype(exact), exact) for v in (value, step))
        steps = rounded(value / step, exact)
        if dtype.is_integer:
            return to_code(steps, zero, dtype)
        steps = where(zero == 0, steps, steps + zero.astype(steps.dtype))
        return clamp(steps, dtype.lowest, dtype.largest) if saturate else steps

    return _map(code, x, [scale, zero_point], axis, block_size, dtype)


def from_code(code: Value, step: Value, zero_point: Value) -> Value:
    if code.dtype.is_integer:
        code, zero_point = code.astype(INT32), zero_point.astype(INT32)
    return (code - zero_point).astype(step.dtype) * step


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    numeric(x), floating(scale), same_dtype(x, zero_point)
    dtype = from_onnx(output_dtype) if output_dtype else scale.dtype
    expect(dtype.is_float and dtype.bits >= 16, f"the output cannot be {dtype}")
    parameters = [scale, zero_point or known.constant(0, x.dtype)]
    return _map(from_code, x, parameters, axis, block_size, dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    expect(x.dtype is FLOAT32, f"it needs float32, but got {x}")
    scale, zero_point = empty(FLOAT32, ()), empty(UINT8, ())
    rows = merged(source(x.permute(x.memory_order)))
    *outer, length = rows.shape
    # Two spare columns keep the length from being 0 or 1, which would take a guard.
    partial = empty(FLOAT32, (2, product(outer) * ceil_div(length, CHUNK) + 2))
    launch(value_range, rows, mutable(partial), result(scale), result(zero_point))
    return quantize(x, scale, zero_point), scale, zero_point
