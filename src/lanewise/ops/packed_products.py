"""Plans products with constant weights of a few bits, which stay packed."""

import functools
import math

import numpy as np

from lanewise.dtypes import BFLOAT16, BOOL, FLOAT32, INT8, INT32, UINT8, UINT16, Array, DType
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise, reshape
from lanewise.graph.dims import ceil_div, product
from lanewise.graph.operands import mutable, result, source
from lanewise.graph.plan import current, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.kernels.product.packed import Weights, measure_unevenness, packed_product
from lanewise.kernels.product.packed_rows import (
    FINE,
    TILE_ROWS,
    Method,
    Rows,
    byte_step,
    prepare_rows,
)
from lanewise.kernels.product.slices import FLOAT_TERMS
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.movement.gathers import along, gathered
from lanewise.ops.onnx.reductions.reduce import reduce_max
from lanewise.ops.panels import exact_width

_MOST_BLOCKS = 1024  # whose sums are added one by one, each of up to `FLOAT_TERMS` terms
_LARGEST_FINE_BLOCK = 1 << 15  # times the count of codes, so that two digits' sum fits an int32


def _turned(x: Array, width: int) -> Array:
    """[column, rest] as [panel, rest, column of the panel]."""
    filled = np.pad(x, [(0, -len(x) % width), (0, 0)]) if len(x) % width else x
    return np.ascontiguousarray(filled.reshape(-1, width, x.shape[1]).swapaxes(1, 2))


def _word_panels(codes: Array, width: int) -> Array:
    words = np.ascontiguousarray(codes).reshape(len(codes), -1).view(np.uint32)
    return (
        _turned(words, width)
        .view(np.uint8)
        .reshape(-1, codes.shape[1], codes.shape[2] // 4, width, 4)
    )


def _number_panels(x: Array, width: int, dtype: DType) -> Array:
    if dtype is BFLOAT16:  # by its bits, since ml_dtypes is slow to import
        return _turned(x.astype(np.float32).view(np.uint32) >> 16, width).astype(np.uint16)
    return _turned(x, width).astype(dtype.numpy)


def _kind_of_zeros(zeros: Array, middle: int) -> tuple[bool, bool]:
    """Whether all are the middle code, and whether all are codes."""
    are_codes = (zeros >= 0) & (zeros <= 2 * middle - 1) & (zeros == zeros.round())
    return bool((zeros == middle).all()), bool(are_codes.all())


def _packed(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The same for every count of rows, so that all of a model's plans share it."""
    plan, (columns, blocks, size) = current(), map(int, codes.shape)
    width = plan.target.lanes(FLOAT32) * (4 if plan.target.registers >= 32 else 2)
    panels = -(-columns // width)

    def numbers(x: Tensor, dtype: DType) -> Tensor:
        held = UINT16 if dtype is BFLOAT16 else dtype
        return known.derive(_number_panels, held, (panels, blocks, width), x, width, dtype).view(
            dtype
        )

    if zeros:
        is_symmetric, are_codes = known.verdict(_kind_of_zeros, zeros, 1 << (bits - 1))
        zeros = None if is_symmetric else numbers(zeros, UINT8 if are_codes else zeros.dtype)
    words = known.derive(_word_panels, UINT8, (panels, blocks, size // 4, width, 4), codes, width)
    narrows = plan.target.caches and plan.optimise
    return words, numbers(scales, exact_width(scales) if narrows else scales.dtype), zeros


def _digits(size: int, bits: int, coarse: bool) -> int:
    """The int8 digits that the rows take, for blocks of this size."""
    plan = current()
    dot = byte_step(plan.target)
    has_quads = dot and (bits < 8 or not dot.left_shift)
    # Two products of whole bytes could saturate an int16.
    has_pairs = bits < 8 and plan.target.has("avx2") and plan.target.lanes(FLOAT32) == 8
    if coarse and (has_quads or has_pairs):
        return 1
    pays = has_quads and plan.optimise and plan.target.caches
    return FINE if pays and size << bits <= _LARGEST_FINE_BLOCK else 0


def multiply_packed(
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    *,
    coarse: bool = False,
    levels: tuple[float, ...] = (),
) -> Tensor:
    """`a` is [rows, blocks, block size], and the constants start with [columns, blocks].

    Without `zeros`, the middle code is zero, unless `levels` says what each code stands for. With
    `coarse`, `a` may be quantized to int8.
    """
    if a.shape[2] > FLOAT_TERMS:
        a, codes, scales, zeros = _in_smaller_blocks(a, codes, scales, zeros)

    def part(first: int) -> Tensor:
        def cut(x: Tensor) -> Tensor:
            return x.slice(1, first, min(int(a.shape[1]) - first, _MOST_BLOCKS))

        operands = cut(a), cut(codes), cut(scales), zeros and cut(zeros)
        return _product(*operands, bits, coarse, levels)

    return functools.reduce(add, map(part, range(0, int(a.shape[1]), _MOST_BLOCKS)))


def _in_smaller_blocks(
    a: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Each part of a block repeats its scale and its zero point."""
    (count, blocks, size), columns = a.shape, codes.shape[0]
    parts = int(size) // math.gcd(int(size), FLOAT_TERMS)

    def repeated(x: Tensor) -> Tensor:
        each = x.unsqueeze(2).broadcast_to([columns, blocks, parts])
        return reshape(each, [columns, blocks * parts])

    a = reshape(a, [count, blocks * parts, size // parts])
    codes = reshape(codes, [columns, blocks * parts, codes.shape[2] // parts])
    return a, codes, repeated(scales), zeros and repeated(zeros)


def _product(
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    coarse: bool,
    levels: tuple[float, ...],
) -> Tensor:
    (count, blocks, size), columns = a.shape, codes.shape[0]
    words, scales, zeros = _packed(codes, scales, zeros, bits)
    weights = Weights._make([words, scales, zeros])
    are_whole = not levels and (not zeros or zeros.dtype is UINT8)
    digits = _digits(int(size), bits, coarse) if are_whole else 0
    method, unevenness = Method(bits, digits, levels), None
    if digits == FINE:
        by_column = empty(FLOAT32, scales.shape[::2])
        launch(measure_unevenness, result(by_column), weights, bits=bits)
        unevenness = reduce_max(by_column, keepdims=0)
    tiled = ceil_div(count, TILE_ROWS), blocks, TILE_ROWS
    rows = (
        None if digits == 1 else empty(FLOAT32, (*tiled, size)),
        empty(INT8, (*tiled, digits, size)) if digits else None,
        empty(INT32, (*tiled, digits)) if digits else None,
        empty(FLOAT32, tiled) if digits else None,
        unevenness and empty(BOOL, (tiled[0], 1, TILE_ROWS)),
    )
    written, is_symmetric = Rows._make(x and mutable(x) for x in rows), not zeros
    launch(prepare_rows, written, source(a), unevenness, method=method, is_symmetric=is_symmetric)
    out = empty(FLOAT32, (count, columns))
    operands = result(out), Rows._make(rows), weights
    launch(packed_product, *operands, method=method, flops=2 * a.size * columns)
    return out


def packed_columns(codes: Tensor, scales: Tensor, bits: int, numbers: Tensor) -> list[Tensor]:
    """The codes and scales of these valid columns, from the panels that `multiply_packed` holds."""
    words, held, _ = _packed(codes, scales, None, bits)

    def picked(x: Tensor, axis: int) -> Tensor:
        x, width = x.move_axis(axis, 1), int(x.shape[axis])
        column = along(numbers, 0, numbers.rank + x.rank - 2)
        places = {
            0: elementwise(lambda n: n // width, column),
            1: elementwise(lambda n: n % width, column),
        }
        out = gathered(
            x, places, (*numbers.shape, *x.shape[2:]), (*[0] * numbers.rank, *x.strides[2:])
        )
        return reshape(out, (*numbers.shape, product(x.shape[2:])))

    return [picked(words, 3), cast(picked(held, 2), scales.dtype)]
