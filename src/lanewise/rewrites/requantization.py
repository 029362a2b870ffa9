"""Shortens the way from one integer layer's sums to the next one's codes."""

from lanewise.dtypes import FLOAT32, INT8, UINT8
from lanewise.graph import known
from lanewise.graph.compute import elementwise
from lanewise.graph.tensor import Tensor
from lanewise.jit import fma
from lanewise.ops.axes import ELEMENTWISE
from lanewise.ops.onnx.quantized.products import as_float
from lanewise.ops.onnx.quantized.quantization import per_axis, to_code
from lanewise.ops.tables import all_codes, looked_up
from lanewise.rewrites.common import reshaped
from lanewise.rewrites.graph import Edge, Operation, apply, reapply
from lanewise.rewrites.matcher import constant, op, rule
from lanewise.rewrites.quantized import DEQUANTIZE, QUANTIZE, Codes, scale_maps

_MOST_TABULATED = 24  # operations in one function
_CONVERSIONS = {*QUANTIZE, *DEQUANTIZE}
_AS_CHEAP_AS_A_TABLE = {*_CONVERSIONS, "Relu", "Clip"}
_TO_BYTES = op(QUANTIZE, precision=0).such_that(
    lambda edge: edge.tensor.dtype in (INT8, UINT8) and not edge.is_constant
)


def _varying(operation: Operation) -> list[Edge] | None:
    """The inputs that are not single constants, if it works on each element alone."""
    if operation.operator is looked_up:
        return operation.inputs[:1]
    given = [x for x in operation.inputs if x.item is not None]
    # Integer arithmetic could fail on a code that never occurs.
    in_floats = operation.operator in ELEMENTWISE and all(x.tensor.dtype.is_float for x in given)
    if not (in_floats or operation.operator in _CONVERSIONS):
        return None
    return [x for x in given if x.number is None]


def _function_of_codes(root: Operation) -> tuple[Edge, list[Operation]] | None:
    """The earliest codes of which `root` is a function, and the operations from there on."""
    found, operations = None, [root]
    pending = dict.fromkeys(_varying(root) or ())
    while pending and len(operations) < _MOST_TABULATED:
        edge = max(pending, key=lambda e: e.producer.position if e.producer else ())
        if len(pending) == 1 and edge.tensor.dtype in (INT8, UINT8):
            found = edge, operations[::-1]
        inputs = _varying(edge.producer) if edge.producer else None
        is_own = all(reader in operations for reader, _ in edge.readers)
        if not (edge.producer and inputs and (is_own or edge.operator in DEQUANTIZE)):
            break
        del pending[edge]
        pending |= dict.fromkeys(inputs)
        operations.append(edge.producer)
    return found


@rule(_TO_BYTES)
def tabulated_codes(root: Operation) -> Edge | None:
    """An activation between codes, such as SiLU with its own codes inside, is one table."""
    if not (found := _function_of_codes(root)):
        return None
    codes, operations = found
    if all(operation.operator in _AS_CHEAP_AS_A_TABLE for operation in operations):
        return None
    # With the result's rank, which the constants may have too: PRelu only broadcasts its slope.
    column = all_codes(codes.tensor.dtype).reshape(-1, *[1] * (root.output.tensor.rank - 1))
    values = {codes: Edge(known.constant(column))}
    for step in operations:
        values[step.output] = reapply(step, *(values.get(x, x) for x in step.inputs))
    return apply(looked_up, codes, reshaped(values[root.output], [-1]))


def sums_as_codes(
    sums: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    scale: Tensor,
    zero_point: Tensor,
    *,
    axis: int,
    rectified: bool,
) -> Tensor:
    """The three scales make one factor for each position along `axis`, which saves a division."""
    x_scale, scale, dtype = x_scale.permute([]), scale.permute([]), zero_point.dtype
    factor = elementwise(lambda w, x, y: x * w / y, per_axis(w_scale, sums, axis), x_scale, scale)
    bias = per_axis(bias or known.constant(0, FLOAT32), sums, axis)
    shift = elementwise(lambda b, y: b / y, bias, scale)
    return elementwise(
        lambda s, f, b, z: to_code(fma(s.astype(FLOAT32), f, b), z, dtype, rectified=rectified),
        *(sums, factor, shift, zero_point.permute([])),
        dtype=dtype,
    )


_PRODUCT = op(as_float).unshared.named("scaled")
_REAL = op(scale_maps).unshared.named("scaled") | _PRODUCT | (_PRODUCT + constant("bias")).unshared


@rule(_TO_BYTES & op(QUANTIZE, _REAL | op("Relu", _REAL).unshared))
def requantized_sums(root: Operation, scaled: Edge, bias: Edge | None = None) -> Edge | None:
    assert scaled.producer
    out, (sums, x_scale, w_scale, *rest) = Codes.of(root.output), scaled.producer.inputs
    axis = 1 if scaled.operator is scale_maps else -1
    if not (out.is_ordinary and out.scale.tensor.dtype is FLOAT32 and x_scale.number is not None):
        return None
    if bias and bias.tensor.shape != sums.tensor.shape[-1:]:
        return None
    zero = out.zero_point if out.zero_point.item else known.constant(0, root.output.tensor.dtype)
    operands = sums, x_scale, w_scale, rest[0] if rest else bias, out.scale, zero
    return apply(sums_as_codes, *operands, axis=axis, rectified=root.inputs[0].operator == "Relu")
