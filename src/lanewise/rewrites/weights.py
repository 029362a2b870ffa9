"""Keeps weights at the width that they are stored in, and each of them once."""

import itertools
from typing import Any

import numpy as np

from lanewise.dtypes import FLOAT32, INT4, INT8, INT16, INT32, UINT4, UINT8
from lanewise.graph import known
from lanewise.graph.compute import elementwise
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value
from lanewise.kernels.product.packed_rows import GROUP
from lanewise.kernels.product.winograd import winograd
from lanewise.ops.axes import independent, of_product
from lanewise.ops.lengths import lengthened
from lanewise.ops.microsoft.block_quantized import matmul_n_bits
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.onnx.quantized.quantization import per_axis
from lanewise.ops.panels import narrowest
from lanewise.ops.products import sums_of_products
from lanewise.ops.tied_weights import narrow_gather, tied_gather
from lanewise.rewrites.common import transposed
from lanewise.rewrites.graph import Edge, Operation, apply, reapply
from lanewise.rewrites.matcher import constant, op, rule, tensor
from lanewise.rewrites.quantized import DEQUANTIZED, Codes

_NARROW = constant("w").such_that(lambda edge: edge.tensor.dtype.compute is FLOAT32)
_WIDENED = op("Cast", _NARROW, to=1).named("wide")
_CODES = DEQUANTIZED.such_that(lambda edge: edge.is_constant).named("wide")
_MOST_READERS = 64  # of a table that are looked at, for each of them
_PRODUCTS = "MatMul", "Gemm"

independent(sums_of_products)(of_product)


@rule(op("Transpose", _WIDENED))
def transposed_narrow_floats(root: Operation, w: Edge) -> Edge:
    return apply("Cast", reapply(root, w), to=1)


@rule(op("Gather", _WIDENED | _CODES, tensor("indices")))
def gathered_narrow_rows(root: Operation, wide: Edge, indices: Edge) -> Edge | None:
    """Only the rows that are asked for are widened."""
    assert wide.producer
    if root.attributes.get("axis", 0) != 0 or root.output.is_constant:
        return None
    rows = reapply(root, wide.producer.inputs[0])
    if wide.operator == "Cast" or (codes := Codes.of(wide)).axis is None:
        return reapply(wide.producer, rows)
    if codes.block or codes.axis != 0:
        return None
    parameters = (reapply(root, x) if x.item and x.tensor.size != 1 else x for x in codes[1:3])
    return apply(dequantize_rows, rows, *parameters)


def dequantize_rows(rows: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    def real(code: Value, step: Value, base: Value) -> Value:
        return (code.astype(FLOAT32) - base.astype(FLOAT32)) * step

    zero = zero or known.constant(0, rows.dtype)
    return elementwise(real, rows, *(along(x, 0, rows.rank) for x in (scale, zero)), dtype=FLOAT32)


def _finished(root: Operation, w: Edge, scale: Edge | None = None) -> Edge:
    """A MatMul or a Gemm on weights of any dtype, perhaps with a scale for each column."""
    x, given = root.inputs[0], root.attributes
    left, right = transposed(x, given.get("transA")), transposed(w, given.get("transB"))
    out = apply(sums_of_products, left, right)
    out = apply("Mul", out, scale) if scale else out
    return apply("Add", out, root.inputs[2]) if root.inputs[2:] else out


@rule(op(_PRODUCTS, tensor("x"), _WIDENED, alpha=1, beta=1))
def product_with_narrow_floats(root: Operation, w: Edge) -> Edge:
    return _finished(root, w)


def _centred(codes: np.ndarray[Any, Any], zeros: np.ndarray[Any, Any], dtype: Any) -> Any:
    return (codes.astype(np.int16) - zeros.astype(np.int16)).astype(dtype.numpy)


def _weights_and_scales(wide: Edge, outputs: int) -> tuple[Edge, Edge] | None:
    """Small integers less their zero points, with one scale or one along the axis `outputs`."""
    w = Codes.of(wide)
    codes, scale = w.values.tensor, w.scale.tensor
    if not (codes.dtype.is_integer and codes.dtype.bits <= 8) or codes.is_empty:
        return None
    scales = np.abs(known.array(scale))
    if w.block or w.axis not in (None, outputs) or not ((scales > 0) & (scales < np.inf)).all():
        return None
    zero = w.zero_point.tensor if w.zero_point.item else known.constant(0, codes.dtype)
    zeros = known.array(zero).astype(np.int64)
    if codes.dtype is not INT8 or zeros.any():
        reach = int(codes.dtype.lowest) - zeros.max(), int(codes.dtype.largest) - zeros.min()
        dtype = INT8 if reach[0] >= -128 and reach[1] <= 127 else INT16
        each = per_axis(zero, codes, outputs)
        codes = known.derive(_centred, dtype, [*map(int, codes.shape)], codes, each, dtype)
    return Edge(codes), Edge(scale.permute([]) if scale.size == 1 else scale)


@rule(op(_PRODUCTS, tensor("x"), _CODES, alpha=1, beta=1))
def product_with_codes(root: Operation, wide: Edge) -> Edge | None:
    """The scale of a column is applied to its sum."""
    columns = 0 if root.attributes.get("transB") else 1
    found = wide.tensor.rank == 2 and _weights_and_scales(wide, columns)
    return _finished(root, *found) if found else None


@rule(op("Conv", tensor("x"), _WIDENED))
def convolution_with_narrow_floats(root: Operation, x: Edge, w: Edge) -> Edge:
    return reapply(root, x, w)


@rule(op("Conv", tensor("x"), _CODES))
def convolution_with_codes(root: Operation, x: Edge, wide: Edge) -> Edge | None:
    """Winograd's method needs floats, and is up to three times as fast, so it keeps them."""
    by_winograd = any(step.function is winograd for step in root.steps)
    if by_winograd or not (found := _weights_and_scales(wide, 0)):
        return None
    out = apply("Conv", x, found[0], **root.attributes)
    for operator, each in zip(("Mul", "Add"), (found[1], *root.inputs[2:]), strict=False):
        out = apply(operator, out, apply(along, each, axis=1, rank=out.tensor.rank))
    return out


def multiply_by_blocks(
    x: Tensor, w: Tensor, scale: Tensor, zero: Tensor | None, *, block: int
) -> Tensor:
    dtype = w.dtype
    (depth, columns), lowest = map(int, w.shape), int(dtype.lowest)

    def unsigned(code: Value) -> Value:
        return code.astype(INT32) - lowest

    codes = lengthened(w, 0, scale.shape[0] * block).permute([1, 0])
    if dtype.bits == 4:
        low, high = (codes.slice(1, first, codes.shape[1] // 2, 2) for first in (0, 1))
        packed = elementwise(lambda a, b: unsigned(a) | (unsigned(b) << 4), low, high, dtype=UINT8)
    else:
        packed = elementwise(unsigned, codes, dtype=UINT8)
    zeros = elementwise(unsigned, zero or known.constant(0, dtype), dtype=FLOAT32)
    parameters = (each.broadcast_to(scale.shape).permute([1, 0]) for each in (scale, zeros))
    sizes: dict[str, Any] = {"K": depth, "N": columns, "block_size": block, "bits": dtype.bits}
    return matmul_n_bits(x, packed, *parameters, **sizes)


@rule(op("MatMul", tensor("x"), DEQUANTIZED.named("wide")))
def product_with_blocks(_: Operation, x: Edge, wide: Edge) -> Edge | None:
    """Weights with a scale for each block of the depth."""
    w = Codes.of(wide)
    codes = w.values.tensor
    if not (w.axis == 0 and codes.rank == 2 and w.block and w.block % GROUP == 0):
        return None
    if codes.dtype not in (INT4, UINT4, INT8, UINT8) or not w.values.is_constant or codes.is_empty:
        return None
    return apply(multiply_by_blocks, x, w.values, w.scale, w.zero_point, block=w.block)


def _scores_tokens(reader: Operation, number: int) -> bool:
    """Whether an operation multiplies by the transpose of its input `number`."""
    if reader.operator == "Transpose":
        return any(r.operator == "MatMul" and n == 1 for r, n in reader.output.readers)
    return reader.operator == "Gemm" and number == 1 and bool(reader.attributes.get("transB"))


@rule(op("Gather", constant("table"), tensor("indices"), axis=0))
def tied_table(_: Operation, table: Edge, indices: Edge) -> Edge | None:
    """A language model embeds and scores tokens with one table."""
    uses = itertools.islice(reversed(table.readers), _MOST_READERS)
    is_tied = table.tensor.rank == 2 and any(_scores_tokens(*use) for use in uses)
    return apply(tied_gather, table, indices) if is_tied else None


@rule(op("Gather", constant("table"), tensor("indices"), axis=0))
def narrow_table(_: Operation, table: Edge, indices: Edge) -> Edge | None:
    """An embedding that nothing else reads is held at the narrowest width that loses nothing."""
    if (
        len(table.readers) > 1
        or indices.is_constant
        or narrowest(table.tensor) is table.tensor.dtype
    ):
        return None
    return apply(narrow_gather, table, indices)
