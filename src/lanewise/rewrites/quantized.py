"""Runs operators on the codes behind DequantizeLinear, where a model spells them out in floats."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lanewise.dtypes import FLOAT32, INT8, UINT8
from lanewise.graph import known
from lanewise.graph.tensor import Tensor
from lanewise.ops.axes import MOVES
from lanewise.ops.convolution import conv_integer
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.layers.transposed_convolution import conv_transpose
from lanewise.ops.onnx.quantized.products import as_float
from lanewise.ops.onnx.quantized.quantization import per_axis
from lanewise.rewrites.common import reshaped, transposed
from lanewise.rewrites.graph import Edge, Operation, apply, apply_for, current_graph, reapply
from lanewise.rewrites.matcher import op, rule

_DEEPEST = (1 << 31) // 255**2  # more products than this could overflow an int32
_MOST_NESTED = 32  # concatenations
_EXTREMES = "ReduceMax", "ReduceMin", "GlobalMaxPool"
DEQUANTIZE = "DequantizeLinear", "com.microsoft.DequantizeLinear"
QUANTIZE = "QuantizeLinear", "com.microsoft.QuantizeLinear"
DEQUANTIZED = op(DEQUANTIZE).such_that(
    lambda edge: (
        edge.producer and edge.tensor.dtype is edge.producer.inputs[1].tensor.dtype is FLOAT32
    )
)


class Codes(NamedTuple):
    """The inputs of a DequantizeLinear or a QuantizeLinear."""

    values: Edge
    scale: Edge
    zero_point: Edge  # its item may be None
    axis: int | None  # along which the scale changes
    block: int

    @classmethod
    def of(cls, edge: Edge) -> "Codes":
        assert edge.producer
        values, scale, zero_point = (*edge.producer.inputs, Edge(None))[:3]
        if all(
            parameter.item is None or parameter.tensor.size == 1
            for parameter in (scale, zero_point)
        ):
            return cls(values, scale, zero_point, None, 0)
        given = edge.producer.attributes
        axis = values.tensor.axis(given.get("axis", 1))
        return cls(values, scale, zero_point, axis, given.get("block_size", 0))

    @property
    def is_ordinary(self) -> bool:
        """Whether it has one scale, under which codes keep their order and stay distinct."""
        return self.axis is None and 1e-30 < (self.scale.number or 0) < 1e30

    @property
    def zero(self) -> float | None:
        return 0 if self.zero_point.item is None else self.zero_point.number


@rule(op("Transpose", DEQUANTIZED.named("real")))
def transposed_codes(root: Operation, real: Edge) -> Edge | None:
    """With a scale for each position along an axis."""
    codes, rank = Codes.of(real), real.tensor.rank
    if codes.axis is None or not real.producer:
        return None
    order = real.tensor.axes(root.attributes.get("perm", range(rank)[::-1]))
    turned = real.producer.inputs[: None if codes.block else 1]
    inputs = (reapply(root, x) if x.item and x.tensor.rank == rank else x for x in turned)
    return reapply(real.producer, *inputs, axis=order.index(codes.axis))


def _only_chooses(root: Operation) -> bool:
    """Whether each element of the result is one of the input's."""
    given = root.attributes
    if root.operator == "MaxPool":  # a window that lies wholly in the border gives -inf
        reaches = max(given.get("pads", ()), default=0) < min(given["kernel_shape"])
        is_dense = max(given.get("dilations", ()), default=1) == 1
        reaches = reaches and not root.inputs[0].tensor.is_empty
        return reaches and is_dense and len(root.outputs) == 1
    if root.operator in _EXTREMES:
        return not root.inputs[0].tensor.is_empty
    if root.operator in ("Resize", "Upsample"):
        crops = given.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return given.get("mode", "nearest") == "nearest" and not crops
    return True


@rule(op((*MOVES, *_EXTREMES, "MaxPool", "Resize", "Upsample", "Pad"), DEQUANTIZED.named("real")))
def moved_codes(root: Operation, real: Edge) -> list[Edge] | None:
    """What only moves or chooses elements does that to their codes."""
    codes, rest, given = Codes.of(real), root.inputs[1:], dict(root.attributes)
    dtype = codes.values.tensor.dtype
    if not (codes.is_ordinary and dtype.is_integer and _only_chooses(root)) or root.answers:
        return None
    if root.operator == "Pad" and given.get("mode", "constant") == "constant":
        value = rest[1].number if len(rest) > 1 and rest[1].item else given.pop("value", 0)
        if value != 0:
            return None
        pads = rest[0] if rest else Edge(known.constant(given.pop("pads")))
        rest = [pads, codes.zero_point, *rest[2:]]
    moved = apply_for(len(root.outputs), root.operator, codes.values, *rest, **given)
    assert real.producer
    return [reapply(real.producer, part) for part in moved]


@rule(op(QUANTIZE, op("Concat").unshared))
def concatenated_codes(root: Operation) -> Edge | None:
    def quantized(part: Edge, room: int = _MOST_NESTED) -> Edge:
        if room and part.producer and part.operator == "Concat" and len(part.readers) == 1:
            return reapply(part.producer, *(quantized(x, room - 1) for x in part.producer.inputs))
        return reapply(root, part)

    return quantized(root.inputs[0]) if Codes.of(root.output).axis is None else None


@rule(op(QUANTIZE, DEQUANTIZED.named("real"), precision=0))
def unchanged_codes(root: Operation, real: Edge) -> Edge | None:
    before, after = Codes.of(real), Codes.of(root.output)
    dtype = before.values.tensor.dtype
    is_exact = before.is_ordinary and dtype.is_integer and dtype.bits <= 16
    alike = after.is_ordinary and after.scale.tensor.dtype is FLOAT32
    alike = alike and before.scale.number == after.scale.number and before.zero == after.zero
    return before.values if is_exact and alike and before.zero is not None else None


def _operands(root: Operation, output_axis: int) -> tuple[Codes, Codes] | None:
    """8-bit inputs with one scale, and constant weights with at most one for each output."""
    x, w = map(Codes.of, root.inputs[:2])
    weights = w.values.tensor
    if not ({x.values.tensor.dtype, weights.dtype} <= {INT8, UINT8} and w.values.is_constant):
        return None
    shallow = weights.rank > 1 and weights.size <= _DEEPEST * weights.shape[output_axis]
    fits = shallow and x.axis is None and w.axis in (None, output_axis) and not w.block
    return (x, w) if fits else None


def _zero_point(codes: Codes) -> Edge:
    is_scalar = codes.axis is None and codes.zero_point.item
    return reshaped(codes.zero_point, ()) if is_scalar else codes.zero_point


def convolve_codes(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    *,
    transposes: bool,
    **how: Any,
) -> Tensor:
    sums: Callable[..., Tensor] = conv_transpose if transposes else conv_integer
    return sums(x, w, x_zero_point=x_zero, w_zero_point=w_zero, **how)


def scale_maps(
    sums: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    real = as_float(sums, x_scale, per_axis(w_scale, sums, 1))
    return real if bias is None else add(real, per_axis(bias, sums, 1))


@rule(op(("Conv", "ConvTranspose"), DEQUANTIZED, DEQUANTIZED))
def integer_convolution(root: Operation) -> Edge | None:
    transposes = root.operator == "ConvTranspose"
    if not (found := _operands(root, int(transposes))):
        return None
    x, w = found
    w_zero: Edge | Tensor = _zero_point(w)
    if transposes and w.axis is not None:  # it takes one zero point for all its maps
        if root.attributes.get("group", 1) != 1:
            return None
        if w.zero_point.item is not None:
            zeros = known.array(w.zero_point.tensor) if w.zero_point.is_constant else None
            if zeros is None or (zeros != zeros.flat[0]).any():
                return None
            w_zero = known.constant(zeros.flat[0])
    operands = x.values, w.values, _zero_point(x), w_zero
    sums = apply(convolve_codes, *operands, transposes=transposes, **root.attributes)
    return apply(scale_maps, sums, x.scale, w.scale, *root.inputs[2:])


@rule(op(("MatMul", "Gemm"), DEQUANTIZED, DEQUANTIZED, alpha=1, beta=1))
def integer_product(root: Operation) -> Edge | None:
    turns_a, turns_b = root.attributes.get("transA"), root.attributes.get("transB")
    found = _operands(root, 0 if turns_b else 1)
    if not found or found[1].values.tensor.rank != 2:
        return None
    x, w = found
    left, right = transposed(x.values, turns_a), transposed(w.values, turns_b)
    sums = apply("MatMulInteger", left, right, _zero_point(x), _zero_point(w))
    real = apply(as_float, sums, x.scale, w.scale)
    return apply("Add", real, root.inputs[2]) if root.inputs[2:] else real


@rule(op(DEQUANTIZE).such_that(lambda edge: len(edge.readers) > 1 and not edge.is_constant))
def dequantized_for_each_reader(root: Operation) -> None:
    """Each reader then fuses its own, so that only the codes lie in memory between them."""
    readers = list(root.output.readers)
    own = {reader: reapply(root) for reader, _ in readers if reader is not readers[0][0]}
    for reader, number in readers:
        if reader in own:
            current_graph().redirect(reader, number, own[reader])
