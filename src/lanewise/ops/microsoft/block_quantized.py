"""Operators on weights of a few bits, with a scale for each block of them."""

import math

from lanewise.dtypes import FLOAT32, FLOAT64, INT64, UINT8
from lanewise.errors import UnsupportedError
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise, iota, reshape
from lanewise.graph.dims import Size, ceil_div, product
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, where
from lanewise.kernels.product.packed_rows import (
    GROUP,
)
from lanewise.ops.checks import expect, floating, integral
from lanewise.ops.lengths import lengthened
from lanewise.ops.microsoft.fused import plus
from lanewise.ops.onnx.movement.gathers import along, gather
from lanewise.ops.onnx.quantized.packed_blocks import fields
from lanewise.ops.onnx.quantized.quantization import dequantize
from lanewise.ops.packed_products import multiply_packed, packed_columns
from lanewise.ops.products import matmul
from lanewise.ops.registry import operator

# What bitsandbytes' codes stand for: 4-bit floats, and quantiles of the normal distribution.
_FP4 = tuple(sign * n / 12 for sign in (1, -1) for n in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def _unpacked(x: Tensor, bits: int, count: Size) -> Tensor:
    """The first `count` fields along the last axis."""
    expect(count * bits <= x.shape[-1] * 8, f"the rows of {x} do not hold {count} values")
    return fields(x, bits).slice(x.rank - 1, 0, count)


def _are_constant(*tensors: Tensor | None) -> bool:
    return all(known.is_constant(x) for x in tensors if x)


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    block_of_row: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Tensor:
    """At `accuracy_level` 4 the model allows `a` to be quantized to int8."""
    if bits not in (2, 4, 8) or weight_prepacked:
        raise UnsupportedError("the weights must have 2, 4 or 8 bits, and not be prepacked")
    dtype = floating(a, scales, bias)
    expect(dtype is not FLOAT64 and a.rank and a.shape[-1] == K, f"{a} does not fit K = {K}")
    expect(block_size > 0 == block_size % GROUP, f"block_size cannot be {block_size}")
    blocks, rows, shape = -(-K // block_size), product(a.shape[:-1]), (*a.shape[:-1], N)
    if b.is_empty:
        return plus(known.constant(0, dtype).broadcast_to(shape), bias)
    expect(b.dtype is UINT8, f"the packed weights must be uint8, but they are {b}")
    codes, scales = reshape(b, [N, blocks, block_size * bits // 8]), reshape(scales, [N, blocks])
    if zero_points is None:
        zeros = known.constant(1 << (bits - 1), UINT8).broadcast_to([N, blocks])
    elif zero_points.dtype is UINT8:
        zeros = _unpacked(reshape(zero_points, [N, -(-blocks * bits // 8)]), bits, blocks)
    else:
        zeros = reshape(zero_points, [N, blocks])
    left = reshape(cast(a, FLOAT32), [rows, K])
    if block_of_row is None and _are_constant(codes, scales, zeros):
        left = lengthened(left, 1, blocks * block_size).split_axis(1, [blocks, block_size])
        given = codes, scales, zero_points and zeros
        out = multiply_packed(left, *given, bits, coarse=accuracy_level == 4)
    else:
        block_of_row = block_of_row or elementwise(lambda k: k // block_size, iota(K))
        expect(block_of_row.rank == 1 and block_of_row.size >= K, f"g_idx must have {K} values")
        weights = elementwise(
            lambda code, scale, zero: (code.astype(FLOAT32) - zero.astype(FLOAT32)) * scale,
            _unpacked(reshape(codes, [N, codes.size // N]), bits, K),
            *(gather(x, block_of_row.slice(0, 0, K), axis=1) for x in (scales, zeros)),
            dtype=FLOAT32,
        )
        out = matmul(left, weights.permute([1, 0]))
    return reshape(cast(plus(out, bias and cast(bias, FLOAT32)), dtype), shape)


@operator("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    peaks: Tensor,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,  # noqa: N803
) -> Tensor:
    """bitsandbytes' weights. Blocks run on from row to row, and a byte's upper half comes first."""
    dtype, (depth, columns) = floating(a, peaks), (K, N) if transB else (N, K)
    expect(quant_type in (0, 1), f"quant_type must be 0 or 1, but it is {quant_type}")
    expect(block_size > 0 == block_size % GROUP, f"block_size cannot be {block_size}")
    expect(min(K, N) > 0 and dtype is not FLOAT64, f"it cannot multiply {a} by {N} x {K} weights")
    expect(a.rank and a.shape[-1] == depth, f"{a} does not fit K = {K} and N = {N}")
    size, blocks = ceil_div(N * K, 2), ceil_div(N * K, block_size)
    expect(
        b.dtype is UINT8 and (b.size, peaks.size) == (size, blocks),
        f"it needs uint8[{size}] and {blocks} scales, but got {b} and {peaks}",
    )
    codes = elementwise(lambda byte: byte >> 4 | byte << 4, reshape(b, [size]))
    levels, run = _NF4 if quant_type else _FP4, math.gcd(K, block_size)
    # Each row is made of whole runs, and so is each block.
    scales = reshape(peaks, [blocks, 1]).broadcast_to([blocks, block_size // run])
    scales = reshape(reshape(scales, [scales.size]).slice(0, 0, N * K // run), [N, K // run])
    left = reshape(cast(a, FLOAT32), [product(a.shape[:-1]), depth])
    if transB and run % GROUP == 0 and _are_constant(b, peaks):
        operands = left.split_axis(1, [K // run, run]), reshape(codes, [N, K // run, run // 2])
        out = multiply_packed(*operands, scales, None, 4, levels=levels)
    else:
        reals = gather(known.constant(levels, FLOAT32), _unpacked(codes, 4, N * K))
        runs = reshape(reals, [N, K // run, run]), cast(scales, FLOAT32).unsqueeze(2)
        weights = reshape(elementwise(Value.__mul__, *runs), [N, K])
        out = matmul(left, weights.permute([1, 0]) if transB else weights)
    return reshape(cast(out, dtype), (*a.shape[:-1], columns))


def _is_valid(index: Value, length: Value) -> Value:
    return (index.astype(INT64) >= -length) & (index.astype(INT64) < length)


def _within(indices: Tensor, length: Size) -> Tensor:
    """Not negative, and 0 for an index that is out of range."""
    integral(indices)

    def position(index: Value, n: Value) -> Value:
        return where(_is_valid(index, n), index.astype(INT64) + where(index < 0, n, 0), 0)

    return elementwise(position, indices, length, dtype=INT64)


def _cleared(out: Tensor, indices: Tensor, axis: int, length: Size) -> Tensor:
    each = along(indices, axis, out.rank)
    return elementwise(lambda v, i, n: where(_is_valid(i, n), v, 0), out, each, length)


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index that is out of range gives zeros."""
    axis, blocked = data.axis(gather_axis), data.axis(quantize_axis)
    if axis == blocked:
        raise UnsupportedError("gather_axis and quantize_axis must differ")
    expect(bits in (2, 4, 8), f"bits must be 2, 4 or 8, but it is {bits}")
    expect(
        all(x.rank == data.rank for x in (scales, zero_points or scales)),
        f"the scales {scales} and the zero points must have the rank of {data}",
    )

    safe = _within(indices, length := data.shape[axis])

    def picked(x: Tensor) -> Tensor:
        return gather(
            x.broadcast_to((*x.shape[:axis], length, *x.shape[axis + 1 :])), safe, axis=axis
        )

    codes, scales, zeros = picked(data), picked(scales), zero_points and picked(zero_points)
    if data.dtype is UINT8:
        middle = known.constant(1 << (bits - 1), UINT8)
        codes, zeros = (
            fields(codes, bits),
            _unpacked(zeros, bits, scales.shape[-1]) if zeros else middle,
        )
    blocked += (indices.rank - 1) * (blocked > axis)
    block_size = block_size or int(codes.shape[blocked])
    scales = scales.broadcast_to(
        [ceil_div(n, block_size) if a == blocked else n for a, n in enumerate(codes.shape)]
    )
    out = dequantize(codes, scales, zeros, axis=blocked, block_size=block_size)
    return _cleared(out, indices, axis, length)


def gather_tied_blocks(
    data: Tensor, indices: Tensor, scales: Tensor, *, bits: int, block_size: int
) -> Tensor:
    """GatherBlockQuantized of rows, from the panels of a MatMulNBits on the same weights."""
    (length, blocks), size = scales.shape, block_size * bits // 8
    codes, scales = packed_columns(
        reshape(data, [length, blocks, size]), scales, bits, _within(indices, length)
    )
    middle = known.constant(1 << (bits - 1), UINT8)
    out = dequantize(fields(codes, bits), scales, middle, axis=indices.rank, block_size=block_size)
    return _cleared(out, indices, 0, length)
