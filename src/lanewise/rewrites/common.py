"""Turns each format's own spellings into the common operators, so that one rule serves all."""

import re
from collections.abc import Callable, Sequence

from lanewise.dtypes import FLOAT16, FLOAT32
from lanewise.graph import known
from lanewise.graph.dims import Size, same
from lanewise.ops.tflite.layers import NCHW, NHWC, auto_pad
from lanewise.ops.tflite.scaling import activated
from lanewise.rewrites.graph import Edge, Operation, apply, apply_for
from lanewise.rewrites.matcher import op, rule, tensor


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """By form alone, so that it records no guard."""
    return len(a) == len(b) and all(map(same, a, b))


def reshaped(x: Edge, shape: Sequence[Size]) -> Edge:
    return apply("Reshape", x, shape=tuple(shape), allowzero=1)


def transposed(x: Edge, wanted: object = True) -> Edge:
    """With its last two axes swapped, if that is `wanted`."""
    rank = x.tensor.rank
    if not wanted or rank < 2:
        return x
    return apply("Transpose", x, perm=(*range(rank - 2), rank - 1, rank - 2))


def _biased(sums: Edge, root: Operation) -> Edge:
    bias = root.inputs[2:3]
    return apply("Add", sums, reshaped(bias[0], sums.tensor.shape[-1:])) if bias else sums


def _dense(root: Operation) -> Edge:
    x, w = root.inputs[:2]
    rows = reshaped(x, (*root.output.tensor.shape[:-1], w.tensor.shape[1]))
    return _biased(apply("MatMul", rows, transposed(w)), root)


def _convolution(root: Operation) -> Edge | None:
    (x, w), given = root.inputs[:2], root.attributes
    if not w.producer:
        return None  # no rule looks at a convolution whose weights are stored as they are used
    w = apply("Transpose", w, perm=NCHW if root.operator == "tflite.CONV_2D" else (3, 0, 1, 2))
    sums = apply(
        "Conv",
        apply("Transpose", x, perm=NCHW),
        w,
        group=int(x.tensor.shape[3]) // int(w.tensor.shape[1]),
        auto_pad=auto_pad(given["padding"]),
        strides=(given["stride_h"], given["stride_w"]),
        dilations=(given["dilation_h_factor"], given["dilation_w_factor"]),
    )
    return _biased(apply("Transpose", sums, perm=NHWC), root)


def _reduction(operator: str) -> Callable[[Operation], Edge | None]:
    def convert(root: Operation) -> Edge | None:
        x, listed = root.inputs
        if not (x.tensor.rank and (at_hand := known.sizes_at_hand(listed.tensor))):
            return None
        axes = sorted({x.tensor.axis(axis) for axis in at_hand})
        return apply(operator, x, axes=axes, keepdims=int(root.attributes.get("keep_dims", 0)))

    return convert


def _top_k(root: Operation) -> list[Edge]:
    values, indices = apply_for(2, "TopK", *root.inputs)
    return [values, apply("CastLike", indices, root.outputs[-1].tensor.permute([]))]


def _transpose(root: Operation) -> Edge | None:
    order = known.sizes_at_hand(root.inputs[1].tensor)
    return apply("Transpose", root.inputs[0], perm=tuple(map(int, order))) if order else None


def _softmax(root: Operation) -> Edge | None:
    return apply("Softmax", *root.inputs) if root.attributes.get("beta") == 1 else None


def _square(x: Edge) -> Edge:
    return apply("Mul", x, x)


def _same_inputs(operator: str) -> Callable[[Operation], Edge]:
    return lambda root: apply(operator, *root.inputs)


_BUILTINS: dict[str, Callable[[Operation], Edge | list[Edge] | None]] = {
    **{
        name.upper(): _same_inputs(name)
        for name in ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Exp", "Sqrt", "Tanh", "Relu")
    },
    "LOGISTIC": _same_inputs("Sigmoid"),
    "MAXIMUM": _same_inputs("Max"),
    "SELECT_V2": _same_inputs("Where"),
    "LOG_SOFTMAX": _same_inputs("LogSoftmax"),
    "SOFTMAX": _softmax,
    "GELU": lambda root: apply(
        "Gelu", *root.inputs, approximate="tanh" if root.attributes.get("approximate") else "none"
    ),
    "SQUARE": lambda root: _square(root.inputs[0]),
    "SQUARED_DIFFERENCE": lambda root: _square(apply("Sub", *root.inputs)),
    "RSQRT": lambda root: apply("Reciprocal", apply("Sqrt", *root.inputs)),
    "DEQUANTIZE": lambda root: apply("Cast", *root.inputs, to=1),
    "MEAN": _reduction("ReduceMean"),
    "SUM": _reduction("ReduceSum"),
    "REDUCE_MAX": _reduction("ReduceMax"),
    "TOPK_V2": _top_k,
    "TRANSPOSE": _transpose,
    **dict.fromkeys(
        ("RESHAPE", "SQUEEZE", "EXPAND_DIMS"),
        lambda root: reshaped(root.inputs[0], root.output.tensor.shape),
    ),
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": lambda root: apply(
        "MatMul",
        transposed(root.inputs[0], root.attributes.get("adjoint_lhs")),
        transposed(root.inputs[1], root.attributes.get("adjoint_rhs")),
    ),
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _convolution,
}
# Where not all the inputs are data, those that are.
_DATA = {"SELECT_V2": slice(1, 3)} | dict.fromkeys(
    ("MEAN", "SUM", "REDUCE_MAX", "TOPK_V2", "TRANSPOSE", "RESHAPE", "EXPAND_DIMS"), slice(1)
)


@rule(op([f"tflite.{name}" for name in _BUILTINS]))
def float_builtin(root: Operation) -> Edge | list[Edge] | None:
    name = str(root.operator).removeprefix("tflite.")
    floats = [x.tensor.dtype for x in root.inputs[_DATA.get(name, slice(None))] if x.item]
    wanted = FLOAT16 if name == "DEQUANTIZE" else FLOAT32
    is_plain = all(x.item for x in root.inputs) and all(dtype is wanted for dtype in floats)
    if not is_plain or root.output.tensor.dtype is not FLOAT32 or root.answers:
        return None
    made, activation = _BUILTINS[name](root), root.attributes.get("activation", "NONE")
    if isinstance(made, Edge) and activation == "RELU":
        return apply("Relu", made)
    return apply(activated, made, activation=activation) if isinstance(made, Edge) else made


@rule(
    op(("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul"), transBatchA=0, transBatchB=0)
)
def fused_matmul(root: Operation) -> Edge:
    (a, b), given = root.inputs, root.attributes
    out = apply("MatMul", transposed(a, given.get("transA")), transposed(b, given.get("transB")))
    alpha = given.get("alpha", 1)
    return out if alpha == 1 else apply("Mul", out, known.constant(alpha, out.tensor.dtype))


@rule(op("Einsum", tensor("a"), tensor("b")))
def einsum_as_product(root: Operation, a: Edge, b: Edge) -> Edge | None:
    """One of two computed tensors with a batch, rows, depth and columns, as in attention."""
    equation = root.attributes["equation"].replace(" ", "")
    if not (terms := re.fullmatch(r"([.\w]+),([.\w]+)->([.\w]+)", equation)):
        return None
    hidden = "".join(map(chr, range(a.tensor.rank + 3 - len(terms[1]))))
    left, right, out = (term.replace("...", hidden) for term in terms.groups())
    ranks = [len(set(labels)) for labels in (left, right, out)]
    if a.is_constant or b.is_constant or ranks != [len(out)] * 3 or b.tensor.rank != len(out):
        return None
    if len(left) != len(out) or len(right) != len(out):
        return None
    own = [set(left) - set(right), set(left) - set(out), set(right) - set(left)]
    if [len(labels) for labels in own] != [1, 1, 1] or set(out) != set(left + right) - own[1]:
        return None
    rows, depth, columns = (labels.pop() for labels in own)
    if depth not in right:
        return None
    # The order of the operands that spares a transpose, on the way out or else on the way in.
    if out[-2:] == columns + rows or (out[-2:] != rows + columns and right[-2:] == columns + depth):
        a, b, left, right, rows, columns = b, a, right, left, columns, rows
    if not same(a.tensor.shape[left.index(depth)], b.tensor.shape[right.index(depth)]):
        return None
    batch = "".join(label for label in out if label not in (rows, columns))

    def arranged(x: Edge, labels: str, wanted: str) -> Edge:
        return apply("Transpose", x, perm=tuple(map(labels.index, wanted)))

    operands = arranged(a, left, batch + rows + depth), arranged(b, right, batch + depth + columns)
    return arranged(apply("MatMul", *operands), batch + rows + columns, out)
