"""TFLite's nodes reach the same rules."""

import numpy as np
import pytest
from support.rewriting import check_rewrite, quick_and_thorough
from support.tflite_helpers import T, const, content, graph, op

import lanewise as lw

F = "float32"


def with_feeds(operators, rng):
    source = graph(*operators)
    built = content(source)
    names = [port.name for port in lw.InferenceSession(built).get_inputs()]
    return built, {name: x.random(rng) for name, x in zip(names, source.inputs, strict=True)}


def chain():
    """A list of operators, and a way to add one and get its result."""
    operators = []

    def add(name, inputs, shape, table="", like=None, **options):
        out = like.like(shape) if like else T(F, shape)
        operators.append(op(name, inputs, out, table, **options))
        return out

    return operators, add


@pytest.mark.parametrize(("activation", "applies"), [("NONE", True), ("RELU6", False)])
@quick_and_thorough
def test_keras_layer_normalisation(activation, applies, thorough, rng):
    (operators, add), x, rows = chain(), T(F, (3, 20)), (3, 1)
    gain, bias = (const(rng.normal(size=20), F) for _ in range(2))
    mean = add("MEAN", [x, const([-1])], rows, "Reducer", keep_dims=True)
    squares = add("SQUARED_DIFFERENCE", [x, mean], x.shape)
    variance = add("MEAN", [squares, const([1])], rows, "Reducer", keep_dims=True)
    spread = add("ADD", [variance, const(1e-3, F)], rows, "Add", activation=activation)
    factor = add("MUL", [add("RSQRT", [spread], rows), gain], x.shape)
    shift = add("SUB", [bias, add("MUL", [mean, factor], x.shape)], x.shape)
    add("ADD", [add("MUL", [x, factor], x.shape), shift], x.shape)
    check_rewrite(
        *with_feeds(operators, rng),
        "shifted_normalisation",
        applies=applies,
        thorough=thorough,
        lengths=(),
    )


@pytest.mark.parametrize(("beta", "applies"), [(1.0, True), (2.0, False)])
@quick_and_thorough
def test_attention_over_flattened_heads(beta, applies, thorough, rng):
    (operators, add), (q, k, v) = chain(), (T(F, (6, 7, 8)) for _ in range(3))
    scores = add("BATCH_MATMUL", [q, k], (6, 7, 7), "BatchMatMul", adjoint_rhs=True)
    heads = add("RESHAPE", [scores, const([2, 3, 7, 7])], (2, 3, 7, 7))
    scaled = add("MUL", [heads, const(0.125, F)], heads.shape)
    masked = add("ADD", [scaled, T(F, (2, 1, 1, 7))], heads.shape)
    weights = add("SOFTMAX", [masked], heads.shape, "Softmax", beta=beta)
    flat = add("RESHAPE", [weights, const([6, 7, 7])], scores.shape)
    add("BATCH_MATMUL", [flat, v], v.shape, "BatchMatMul")
    check_rewrite(
        *with_feeds(operators, rng), "attention", applies=applies, thorough=thorough, lengths=()
    )


@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D"])
@quick_and_thorough
def test_float16_weights(name, thorough, rng):
    (operators, add), shape = chain(), (1 if "DEPTH" in name else 8, 3, 3, 8)
    w = add("DEQUANTIZE", [const(rng.normal(size=shape), "float16")], shape)
    table = "DepthwiseConv2D" if "DEPTH" in name else "Conv2D"
    inputs = [T(F, (1, 7, 6, 8)), w, const(rng.normal(size=8), F)]
    options = {"padding": "SAME", "stride_h": 2, "stride_w": 1, "activation": "RELU6"}
    add(name, inputs, (1, 4, 6, 8), table, **options)
    check_rewrite(
        *with_feeds(operators, rng), "convolution_with_narrow_floats", thorough=thorough, lengths=()
    )


@pytest.mark.parametrize("dtype", [F, "int8"])
@pytest.mark.parametrize(
    ("block", "pads", "crops", "padding", "applies"),
    [
        ([2, 3], [[2, 3], [3, 4]], [[0, 1], [0, 1]], "VALID", True),
        ([3], [[6, 0]], [[0, 0]], "VALID", True),
        ([2, 3], [[2, 3], [3, 4]], [[0, 1], [0, 1]], "SAME", False),
        ([3], [[0, 6]], [[1, 0]], "VALID", False),
    ],
)
@quick_and_thorough
def test_dilated_convolution(dtype, block, pads, crops, padding, applies, thorough, rng):
    (operators, add), lengths = chain(), [9, 8][: len(block)]
    scale = (0.05, 3) if dtype == "int8" else ()
    x, out = T(dtype, (2, *lengths, 4), *scale), T(dtype, (), *((0.4, -5) if scale else ()))
    phases = [(n + sum(pair)) // b for n, pair, b in zip(lengths, pads, block, strict=True)]
    batch, kernel = 2 * int(np.prod(block)), (5, 3 if block[1:] else 1, 3, 4)
    y = add("SPACE_TO_BATCH_ND", [x, const(block), const(pads)], (batch, *phases, 4), like=x)
    if len(block) == 1:
        y = add("EXPAND_DIMS", [y, const(1)], (batch, 1, *phases, 4), like=x)
    w = const(rng.integers(-9, 9, kernel), dtype, *((0.05,) if scale else ()))
    bias = const(rng.integers(-9, 9, 5), *(("int32", 0.0025) if scale else (F,)))
    phases = [n - 2 * (padding == "VALID") for n in phases]
    shape = (batch, *[1] * (2 - len(block)), *phases, 5)
    y = add("CONV_2D", [y, w, bias], shape, "Conv2D", out, padding=padding, stride_h=1, stride_w=1)
    if len(block) == 1:
        y = add("RESHAPE", [y, const([batch, *phases, 5])], (batch, *phases, 5), like=out)
    kept = [n * b - sum(pair) for n, pair, b in zip(phases, crops, block, strict=True)]
    add("BATCH_TO_SPACE_ND", [y, const(block), const(crops)], (2, *kept, 5), like=out)
    built, feeds = with_feeds(operators, rng)
    check_rewrite(
        built,
        feeds,
        "dilated_convolution",
        applies=applies,
        tolerance=1e-4,
        thorough=thorough,
        lengths=(),
    )


@quick_and_thorough
@pytest.mark.parametrize(("by_group", "applies"), [(True, True), (False, False)])
def test_flax_group_normalisation(by_group, applies, thorough, rng):
    (operators, add), x, rows = chain(), T(F, (2, 5, 16)), (2, 4)

    def reshape(y, *shape):
        return add("RESHAPE", [y, const(shape)], shape)

    def by_channel(y):
        column = reshape(y, 2, 4, 1) if by_group else reshape(y, 2, 1, 4)
        return reshape(add("BROADCAST_TO", [column, const([2, 4, 4])], (2, 4, 4)), 2, 1, 16)

    groups = reshape(x, 2, 5, 4, 4)
    mean, square = (
        add("MEAN", [y, const([1, 3])], rows, "Reducer")
        for y in (groups, add("SQUARE", [groups], groups.shape))
    )
    variance = add("SUB", [square, add("SQUARE", [mean], rows)], rows, "Sub", activation="RELU")
    inverse = add("RSQRT", [by_channel(add("ADD", [variance, const(1e-6, F)], rows))], (2, 1, 16))
    factor = add("MUL", [inverse, const(rng.normal(size=(1, 1, 16)), F)], inverse.shape)
    add("MUL", [add("SUB", [x, by_channel(mean)], x.shape), factor], x.shape)
    built, feeds = with_feeds(operators, rng)
    for rule in "statistics_of_groups", "layer_normalisation":
        check_rewrite(built, feeds, rule, applies=applies, thorough=thorough, lengths=())
