"""Runs operators on the codes behind DequantizeLinear, where a model spells them out in floats."""

from typing import Any, NamedTuple

from lanewise.dtypes import FLOAT32, INT4, INT8, INT32, UINT4, UINT8
from lanewise.graph.compute import elementwise
from lanewise.graph.known import constant, is_constant
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value
from lanewise.kernels.product.packed import GROUP
from lanewise.ops.convolution import conv_integer
from lanewise.ops.lengths import lengthened
from lanewise.ops.microsoft.block_quantized import matmul_n_bits
from lanewise.ops.microsoft.fused import plus as biased
from lanewise.ops.onnx.quantized.products import as_float
from lanewise.ops.onnx.quantized.quantization import per_axis
from lanewise.ops.patterns import Origin, rule
from lanewise.ops.products import matmul_integer

_DEEPEST = (1 << 31) // 255**2  # more products than this could overflow an int32


class _Codes(NamedTuple):
    values: Tensor
    scale: Tensor
    zero_point: Tensor | None
    axis: int | None  # along which the scale changes
    block: int


def _codes(origin: Origin) -> _Codes | None:
    inputs = [operand.tensor for operand in origin.operands("DequantizeLinear")]
    if not inputs or not origin.tensor.dtype is inputs[1].dtype is FLOAT32:
        return None
    values, scale, zero_point = inputs[0], inputs[1], inputs[2] if len(inputs) > 2 else None
    if all(parameter.size == 1 for parameter in inputs[1:]):
        return _Codes(values, scale.permute([]), zero_point and zero_point.permute([]), None, 0)
    axis, block = origin.attributes.get("axis", 1), origin.attributes.get("block_size", 0)
    return _Codes(values, scale, zero_point, values.axis(axis), block)


def _operands(origin: Origin, output_axis: int) -> tuple[_Codes, _Codes] | None:
    """8-bit inputs with one scale, and constant weights with at most one for each output."""
    x, w = map(_codes, origin.inputs[:2])
    if not (
        x and w and {x.values.dtype, w.values.dtype} <= {INT8, UINT8} and is_constant(w.values)
    ):
        return None
    shallow = w.values.rank > 1 and w.values.size <= _DEEPEST * w.values.shape[output_axis]
    fits = shallow and x.axis is None and w.axis in (None, output_axis) and not w.block
    return (x, w) if fits else None


@rule("Conv")
def _integer_convolution(origin: Origin) -> tuple[Tensor, ...] | None:
    if not (found := _operands(origin, 0)):
        return None
    x, w = found
    sums = conv_integer(x.values, w.values, x.zero_point, w.zero_point, **origin.attributes)
    bias = per_axis(origin.inputs[2].tensor, sums, 1) if len(origin.inputs) > 2 else None
    return (biased(as_float(sums, x.scale, per_axis(w.scale, sums, 1)), bias),)


@rule("MatMul", "Gemm")
def _integer_product(origin: Origin) -> tuple[Tensor, ...] | None:
    given = {"transA": 0, "transB": 0, "alpha": 1, "beta": 1} | dict(origin.attributes)
    found = _operands(origin, 0 if given["transB"] else 1)
    if not found or found[1].values.rank != 2 or given["alpha"] != 1 or given["beta"] != 1:
        return None
    x, w = found
    left = x.values.permute([1, 0]) if given["transA"] else x.values
    right = w.values.permute([1, 0]) if given["transB"] else w.values
    out = as_float(matmul_integer(left, right, x.zero_point, w.zero_point), x.scale, w.scale)
    return (biased(out, origin.inputs[2].tensor if len(origin.inputs) > 2 else None),)


@rule("MatMul")
def _packed_product(origin: Origin) -> tuple[Tensor, ...] | None:
    """Weights in blocks along the depth stay small, in place of becoming floats."""
    w = _codes(origin.inputs[1])
    if not (w and w.axis == 0 and w.values.rank == 2 and w.block and w.block % GROUP == 0):
        return None
    dtype = w.values.dtype
    if dtype not in (INT4, UINT4, INT8, UINT8) or not is_constant(w.values) or w.values.is_empty:
        return None
    (depth, columns), lowest = map(int, w.values.shape), int(dtype.lowest)

    def unsigned(code: Value) -> Value:
        return code.astype(INT32) - lowest

    codes = lengthened(w.values, 0, w.scale.shape[0] * w.block).permute([1, 0])
    if dtype.bits == 4:
        low, high = (codes.slice(1, first, codes.shape[1] // 2, 2) for first in (0, 1))
        packed = elementwise(lambda a, b: unsigned(a) | (unsigned(b) << 4), low, high, dtype=UINT8)
    else:
        packed = elementwise(unsigned, codes, dtype=UINT8)
    zeros = elementwise(unsigned, w.zero_point or constant(0, dtype), dtype=FLOAT32)
    parameters = (x.broadcast_to(w.scale.shape).permute([1, 0]) for x in (w.scale, zeros))
    sizes: dict[str, Any] = {"K": depth, "N": columns, "block_size": w.block, "bits": dtype.bits}
    return (matmul_n_bits(origin.inputs[0].tensor, packed, *parameters, **sizes),)
