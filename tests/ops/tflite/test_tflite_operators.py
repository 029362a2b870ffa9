"""Generated models of one operator, against TFLite Micro or, where it has no kernel, LiteRT."""

import zlib

import numpy as np
import pytest
from support.tflite_helpers import (
    T,
    assert_agree,
    compare,
    const,
    content,
    graph,
    litert,
    op,
    ours,
    variable,
)

QUANTIZED = ["int8", "int16"]
ALL = [*QUANTIZED, "float32"]


@pytest.fixture(params=[0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 3))])
def rng(request):
    """Each case draws shapes and scales of its own."""
    return np.random.default_rng([request.param, zlib.crc32(request.node.name.encode())])


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def activation(rng):
    return pick(rng, "NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")


def tensor(rng, dtype, shape, reach=4.0):
    """A tensor whose values reach about that far from zero."""
    shape = tuple(int(size) for size in shape)
    if dtype not in ("int8", "uint8", "int16"):
        return T(dtype, shape)
    limits = np.iinfo(dtype)
    zero = 0 if dtype == "int16" else pick(rng, limits.min, rng.integers(limits.min, limits.max))
    return T(dtype, shape, reach * 2 ** rng.uniform(-1, 1) / 2 ** (limits.bits - 1), int(zero))


def some_shape(rng):
    return (*rng.integers(1, 6, rng.integers(1, 4)), rng.integers(30, 90))


def parameters(rng, x, shape, axis=0, *, per_channel=None, bias_type=None):
    """Weights and a bias that keep the output about as large as the input."""
    maps = shape[axis]
    size = (np.prod(shape) / maps) ** -0.5
    if x.dtype == "float32":
        return const(rng.normal(0, size, shape), x.dtype), const(rng.normal(0, 1, maps), x.dtype)
    if per_channel is None:
        per_channel = x.dtype != "uint8" and rng.random() < 0.7
    scales = np.float32(size / 100 * 2 ** rng.uniform(-2, 1, maps if per_channel else 1))
    if x.dtype == "uint8":
        w = const(rng.integers(0, 256, shape), "uint8", scales, int(rng.integers(100, 150)))
    else:
        w = const(rng.integers(-127, 128, shape), "int8", scales, axis=axis)
    bias_type = bias_type or (pick(rng, "int32", "int64") if x.dtype == "int16" else "int32")
    products = scales * np.float32(x.scale)
    return w, const(rng.normal(0, 1, maps) / products, bias_type, products)


def window(rng, dilated=True):
    """Options, and the sizes of the input, the kernel and the output."""
    kernel, strides = rng.integers(1, 5, 2), rng.integers(1, 4, 2)
    gaps = rng.integers(1, 3, 2) if dilated else np.ones(2, int)
    extent, padding = (kernel - 1) * gaps + 1, pick(rng, "SAME", "VALID")
    size = extent + rng.integers(0, 9, 2)
    output = -(-(size if padding == "SAME" else size - extent + 1) // strides)
    options = {"padding": padding, "stride_h": strides[0], "stride_w": strides[1]}
    if dilated:
        options |= {"dilation_h_factor": gaps[0], "dilation_w_factor": gaps[1]}
    return options | {"activation": activation(rng)}, size, kernel, output


def peer_for(dtype):
    return {"peer": litert} if dtype == "uint8" else {}


@pytest.mark.parametrize("dtype", [*ALL, "uint8"])
@pytest.mark.parametrize("kind", ["Conv2D", "DepthwiseConv2D"])
def test_convolution(kind, dtype, rng):
    options, size, kernel, output = window(rng)
    batch, channels = rng.integers(1, 3), rng.integers(1, 24)
    x = tensor(rng, dtype, (batch, *size, channels))
    if kind == "Conv2D":
        name, maps = "CONV_2D", rng.integers(1, 40)
        w, bias = parameters(rng, x, (maps, *kernel, channels))
    else:
        options["depth_multiplier"] = pick(rng, 1, 1, 2, 3)
        name, maps = "DEPTHWISE_CONV_2D", channels * options["depth_multiplier"]
        bias_type = "int64" if dtype == "int16" else None
        w, bias = parameters(rng, x, (1, *kernel, maps), 3, bias_type=bias_type)
    y = tensor(rng, dtype, (batch, *output, maps))
    compare(rng, op(name, [x, w, bias], y, kind, **options), **peer_for(dtype))


@pytest.mark.parametrize("dtype", ALL)
def test_transposed_convolution(dtype, rng):
    options, size, kernel, output = window(rng, dilated=False)
    channels, maps = rng.integers(1, 20, 2)
    x, y = tensor(rng, dtype, (2, *output, channels)), tensor(rng, dtype, (2, *size, maps))
    bias_type = "int64" if dtype == "int16" else None
    w, bias = parameters(rng, x, (maps, *kernel, channels), bias_type=bias_type)
    inputs = [const(pick(rng, y.shape, [0] * 4)), w, x, *[bias] * pick(rng, 0, 1)]
    compare(rng, op("TRANSPOSE_CONV", inputs, y, "TransposeConv", **options))


@pytest.mark.parametrize("dtype", ALL)
@pytest.mark.parametrize("keep", [False, True])
def test_fully_connected(dtype, keep, rng):
    rows, depth, maps = rng.integers(1, 40), rng.integers(1, 200), rng.integers(1, 70)
    x = tensor(rng, dtype, (2, rows, depth))
    w, bias = parameters(rng, x, (maps, depth))
    y = tensor(rng, dtype, (2, rows, maps) if keep else (2 * rows, maps))
    options = {"keep_num_dims": keep, "activation": activation(rng)}
    compare(
        rng, op("FULLY_CONNECTED", [x, w, pick(rng, bias, None)], y, "FullyConnected", **options)
    )


@pytest.mark.parametrize("fused", ["NONE", "RELU"])
@pytest.mark.parametrize("exponents", [(-6, -1), (-3, 3), (-28, -20), (-34, 0)])
def test_rounding_at_every_size_of_multiplier(exponents, fused, rng):
    """Powers of two make ties common. Channels that are all but dead have huge biases."""
    maps = 67
    scales = 2.0 ** rng.integers(*exponents, maps) * np.where(rng.random(maps) < 0.5, 1, 1.37)
    w = const(rng.integers(-2, 3, (maps, 2)), "int8", scales)
    bias = const(np.clip(rng.uniform(-40, 40, maps) / scales, -(2**30), 2**30), "int32", scales)
    x, y = T("int8", (300, 2), 1.0, 3), T("int8", (300, maps), 1.0, -9)
    compare(rng, op("FULLY_CONNECTED", [x, w, bias], y, "FullyConnected", activation=fused))


def test_int4_weights(rng):
    x, y = tensor(rng, "int8", (3, 21)), tensor(rng, "int8", (3, 5))
    w = T("int4", (5, 21), 0.05, data=rng.integers(0, 256, 53).astype(np.uint8))
    compare(rng, op("FULLY_CONNECTED", [x, w], y, "FullyConnected"))


def test_float16_weights(rng):
    x, w, y = T("float32", (3, 21)), T("float32", (5, 21)), T("float32", (3, 5))
    widen = op("DEQUANTIZE", [const(rng.normal(size=w.shape), "float16")], w)
    compare(rng, graph(widen, op("FULLY_CONNECTED", [x, w], y, "FullyConnected")), peer=litert)


def test_int8_weights_with_float_activations_are_exact(rng):
    x, y = T("float32", (1, 4, 4, 6)), T("float32", (1, 4, 4, 5))
    w = const(rng.integers(-127, 128, (5, 1, 1, 6)), "int8", rng.uniform(0.01, 0.02, 5))
    layer = op("CONV_2D", [x, w], y, "Conv2D", stride_h=1, stride_w=1)
    values = x.random(rng)
    expected = values @ (w.data[:, 0, 0] * w.scale[:, None]).T
    np.testing.assert_allclose(ours(content(graph(layer)))([values])[0], expected, atol=1e-5)


@pytest.mark.parametrize("depth", [1, 77, 3000, 40_000])
def test_dense_int8_weights_with_float_rows_lose_little(depth, rng):
    """The first row and column give the largest possible sum."""
    data, scales = rng.integers(-127, 128, (9, depth)), rng.uniform(0.01, 0.02, 9)
    x = np.float32(rng.normal(size=(6, depth)) * np.array([[1], [1e20], [1e-20], [0], [1], [1]]))
    data[0], x[0], x[5, 0] = -128, 1, np.nan
    inputs = [T("float32", x.shape), const(data, "int8", scales)]
    (got,) = ours(content(graph(op("FULLY_CONNECTED", inputs, T("float32", (6, 9))))))([x])
    error = np.abs(got - x @ (data * scales[:, None]).T)
    assert np.all(error[:5] <= 1e-3 * depth**0.5 * np.abs(x[:5]).max(1, keepdims=True))
    assert np.isnan(got[5]).all()


@pytest.mark.parametrize("dtype", ALL)
def test_batch_matmul(dtype, rng):
    (rows, depth, columns), adjoint = rng.integers(1, 30, 3), rng.random(2) < 0.5
    a = tensor(rng, dtype, (2, 1, *(rows, depth)[:: -1 if adjoint[0] else 1]))
    b = tensor(rng, dtype, (3, *(depth, columns)[:: -1 if adjoint[1] else 1]))
    y = tensor(rng, dtype, (2, 3, rows, columns), 20 * depth**0.5)
    compare(
        rng,
        op(
            "BATCH_MATMUL", [a, b], y, "BatchMatMul", adjoint_lhs=adjoint[0], adjoint_rhs=adjoint[1]
        ),
    )


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(f"{kind}_POOL_2D", dtype) for kind in ("AVERAGE", "MAX") for dtype in (*ALL, "uint8")]
    + [("L2_POOL_2D", "float32")],
)
def test_pooling(name, dtype, rng):
    options, size, kernel, output = window(rng, dilated=False)
    x = tensor(rng, dtype, (2, *size, rng.integers(1, 40)))
    options |= {"filter_height": kernel[0], "filter_width": kernel[1]}
    y = x.like((2, *output, x.shape[3]))
    compare(rng, op(name, [x], y, "Pool2D", **options), **peer_for(dtype))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("Bilinear", "int8"), ("Bilinear", "float32"), *(("NearestNeighbor", d) for d in ALL)],
)
def test_resizing(name, dtype, rng):
    x, size = tensor(rng, dtype, (2, *rng.integers(1, 9, 2), 5)), rng.integers(1, 20, 2)
    options = pick(rng, {}, {"align_corners": True}, {"half_pixel_centers": True})
    builtin = "RESIZE_BILINEAR" if name == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
    compare(rng, op(builtin, [x, const(size)], x.like((2, *size, 5)), f"Resize{name}", **options))


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_bilinear_resizing_of_many_channels(dtype, rng):
    x = tensor(rng, dtype, (2, 5, 4, 21))
    inputs, y = [x, const([9, 3])], x.like((2, 9, 3, 21))
    node = op("RESIZE_BILINEAR", inputs, y, "ResizeBilinear", half_pixel_centers=True)
    compare(rng, node, **{"peer": litert} if dtype == "int16" else {})  # TFLite Micro has none


def operands(rng, dtype):
    shape = some_shape(rng)
    pair = tensor(rng, dtype, shape), tensor(rng, dtype, pick(rng, shape, shape[-1:], (1,)))
    return list(pair[:: pick(rng, 1, -1)]), shape


@pytest.mark.parametrize("dtype", [*ALL, "int32", "uint8"])
@pytest.mark.parametrize("name", ["Add", "Sub", "Mul"])
def test_arithmetic(name, dtype, rng):
    inputs, shape = operands(rng, dtype)
    fused = "RELU6" if dtype == "int32" else activation(rng)
    node = op(name.upper(), inputs, tensor(rng, dtype, shape, 8), name, activation=fused)
    compare(rng, node, **peer_for(dtype))


@pytest.mark.parametrize("name", ["Add", "Sub"])
def test_sums_of_every_pair_of_int8_values(name, rng):
    codes = np.arange(-128, 128, dtype=np.int8)
    for scales in [None] * 12 + [(0.5, 0.5, 1.0), (0.25, 1.0, 2.0), (1e-4, 1.0, 0.01)]:
        a, b, y = (tensor(rng, "int8", shape) for shape in [(256, 1), (256,), (256, 256)])
        a.scale, b.scale, y.scale = scales or (a.scale, b.scale, y.scale)
        compare(
            rng, op(name.upper(), [a, b], y, name), inputs=lambda: [codes[:, None], codes], runs=1
        )


@pytest.mark.parametrize(
    ("name", "dtypes"),
    {
        "SQUARED_DIFFERENCE": [*ALL, "int32"],
        "MAXIMUM": ["int8", "float32"],
        "MINIMUM": ["int16", "int64"],
        "LOGICAL_AND": ["bool"],
        "LOGICAL_OR": ["bool"],
    }.items(),
)
def test_other_binary_operators(name, dtypes, rng):
    for dtype in dtypes:
        inputs, shape = operands(rng, dtype)
        compare(rng, op(name, inputs, tensor(rng, dtype, shape, 30)))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("DIV", "int8"),
        ("DIV", "float32"),
        ("DIV", "int32"),
        ("FLOOR_DIV", "float32"),
        ("FLOOR_MOD", "float32"),
        ("FLOOR_DIV", "int32"),
        ("FLOOR_MOD", "int32"),
    ],
)
def test_division(name, dtype, rng):
    (a, b), shape = operands(rng, dtype)

    def inputs():
        dividend, divisor = a.random(rng), b.random(rng)
        if dtype == "int8":  # for small dividends, TFLite Micro shifts an int32 by more than 31
            dividend[abs(dividend.astype(int) - a.zero) < 16] = a.zero ^ 64
        return [dividend, np.where(divisor == b.zero, divisor ^ 1 if b.scale else 3, divisor)]

    node = op(name, [a, b], tensor(rng, dtype, shape), "Div" * (name == "DIV"))
    compare(
        rng, node, inputs=inputs, **{"peer": litert} if "_" in name and dtype == "int32" else {}
    )


def test_small_int8_dividends_give_the_nearest_quotient():
    a, b, y = T("int8", (31, 1), 0.01), T("int8", (127,), 0.5), T("int8", (31, 127), 0.004)
    above, below = np.arange(-15, 16, dtype=np.int8)[:, None], np.arange(1, 128).astype(np.int8)
    (got,) = ours(content(graph(op("DIV", [a, b], y, "Div"))))([above, below])
    assert np.abs(got - 5.0 * above / below).max() < 0.501


@pytest.mark.parametrize(
    "name", ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
)
def test_comparisons(name, rng):
    for dtype in ("int8", "float32"):
        inputs, shape = operands(rng, dtype)
        compare(rng, op(name, inputs, T("bool", shape)))


@pytest.mark.parametrize("dtype", ALL)
def test_prelu(dtype, rng):
    x = tensor(rng, dtype, (2, 5, 7, 19))
    slope = tensor(rng, "float32" if dtype == "float32" else "int8", (1, 1, 19), 0.5)
    slope.data = slope.random(rng)
    compare(rng, op("PRELU", [x, slope], tensor(rng, dtype, x.shape)))


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_add_n_and_cumulative_sums(dtype, rng):
    x = tensor(rng, dtype, some_shape(rng))
    compare(rng, op("ADD_N", [x, x.like(), x.like()], tensor(rng, dtype, x.shape, 16)))
    exclusive, reverse = rng.random(2) < 0.5
    y = tensor(rng, dtype, x.shape, 30)
    compare(rng, op("CUMSUM", [x, const(0)], y, "Cumsum", exclusive=exclusive, reverse=reverse))


def every_value(x):
    """For an integer tensor of the right size."""
    limits = np.iinfo(x.dtype)
    return lambda: [np.arange(limits.min, limits.max + 1).astype(x.dtype)]


def unary(rng, name, dtype, table="", *, reach=4.0, output=None, settings=None, **options):
    shape = {"int16": (65536,), "float32": (999,)}.get(dtype, (256,))
    x, y = tensor(rng, dtype, shape, reach), output or tensor(rng, dtype, shape)
    inputs = None if dtype == "float32" else every_value(x)
    node = op(name, [x], y.like(shape), table, **options)
    compare(rng, node, inputs=inputs, runs=1, **settings or {})


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in ("ABS", "RELU", "RELU6") for dtype in ALL]
    + [(name, dtype) for name in ("ELU", "HARD_SWISH") for dtype in ("int8", "float32")]
    + [
        (n, "float32")
        for n in [
            "CEIL",
            "COS",
            "EXP",
            "FLOOR",
            "LOG",
            "LOGISTIC",
            "NEG",
            "ROUND",
            "RSQRT",
            "SIN",
            "SQRT",
            "SQUARE",
            "TANH",
        ]
    ],
)
def test_unary_operators(name, dtype, rng):
    unary(rng, name, dtype, reach=pick(rng, 1, 4, 16))


@pytest.mark.parametrize("dtype", ALL)
def test_leaky_relu(dtype, rng):
    unary(rng, "LEAKY_RELU", dtype, "LeakyRelu", alpha=pick(rng, 0.1, 0.25, 1.7, -0.3))


@pytest.mark.parametrize("name", ["LOGISTIC", "TANH"])
@pytest.mark.parametrize("dtype", QUANTIZED)
def test_integer_sigmoid_and_tanh(name, dtype, rng):
    usual = {"LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}[name]
    y = T(dtype, (), *(usual if dtype == "int8" else (2**-15, 0)))
    for reach in (0.5, 5, 30):
        unary(rng, name, dtype, reach=reach, output=y)
    x = T(dtype, (1 << np.iinfo(dtype).bits,), 2**-12)
    compare(rng, op(name, [x], y.like(x.shape)), inputs=every_value(x), runs=1)


def test_integer_rsqrt(rng):
    x = T("int8", (256,), rng.uniform(0.005, 0.1), -128)
    compare(rng, op("RSQRT", [x], tensor(rng, "int8", x.shape)), inputs=every_value(x), runs=1)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("EXP", "int8"),
        ("GELU", "int8"),
        ("GELU", "float32"),
        ("HARD_SWISH", "uint8"),
        ("RELU6", "uint8"),
        ("RELU_0_TO_1", "int8"),
        ("RELU_N1_TO_1", "float32"),
        ("SIGN", "float32"),
    ],
)
def test_unary_operators_beyond_tflite_micro(name, dtype, rng):
    unary(rng, name, dtype, "Gelu" * (name == "GELU"), settings={"peer": litert, "steps": 1})


@pytest.mark.parametrize(
    "types",
    [
        "float32>int8",
        "float32>int16",
        "int8>int8",
        "int8>uint8",
        "uint8>int8",
        "int8>int16",
        "int16>int8",
        "int16>int16",
        "int16>int32",
        "int32>int8",
    ],
)
def test_quantize(types, rng):
    x, y = (tensor(rng, dtype, (777,)) for dtype in types.split(">"))
    for side in (x, y):
        side.scale = 0.003 if side.dtype == "int32" else side.scale
    compare(rng, op("QUANTIZE", [x], y))


def test_quantize_rounds_halves_away_from_zero():
    node = op("QUANTIZE", [T("float32", (9,))], T("int8", (9,), 0.5, 1))
    x = np.float32(
        [0.25, -0.25, 1.25, np.nextafter(np.float32(0.25), 0), 1e30, -np.inf, np.nan, 63, 0]
    )
    assert ours(content(graph(node)))([x])[0].tolist() == [2, 0, 4, 1, 127, -128, 1, 127, 1]


@pytest.mark.parametrize("dtype", [*QUANTIZED, "uint8"])
def test_dequantize(dtype, rng):
    unary(rng, "DEQUANTIZE", dtype, output=T("float32", ()))


@pytest.mark.parametrize("types", ["int8>float32", "float32>int32", "int32>int16", "bool>float32"])
def test_cast(types, rng):
    x, y = (T(dtype, (50,)) for dtype in types.split(">"))
    compare(rng, op("CAST", [x], y))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in ("MEAN", "SUM") for dtype in ALL]
    + [(f"REDUCE_{name}", dtype) for name in ("MAX", "MIN") for dtype in ("int8", "float32")]
    + [("REDUCE_ALL", "bool"), ("REDUCE_ANY", "bool"), ("REDUCE_PROD", "float32")],
)
def test_reductions(name, dtype, rng):
    x = tensor(rng, dtype, (2, *rng.integers(1, 5, 2), 3 if name[-3:] in "ALLANYROD" else 37))
    axes, keep = pick(rng, [1, 2], [-1], [0, 2, -2], [3, 1]), rng.random() < 0.5
    shape = np.zeros(x.shape).sum(tuple({axis % 4 for axis in axes}), keepdims=keep).shape
    y = x.like(shape) if "_" in name else tensor(rng, dtype, shape, 20 if name == "SUM" else 3)
    peer = {"peer": litert} if name in ("REDUCE_ANY", "REDUCE_PROD") else {}
    compare(rng, op(name, [x, const(axes)], y, "Reducer", keep_dims=keep), **peer)


def test_a_mean_whose_sum_overflows_int32():
    x = T("int16", (2, 70_000), 0.01)
    node = op("MEAN", [x, const([1])], x.like((2,)), "Reducer")
    values = np.repeat(np.int16([[32000], [-7]]), 70_000, 1)
    assert ours(content(graph(node)))([values])[0].tolist() == [32000, -7]


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_positions_of_extremes(name, dtype, rng):
    x, axis = tensor(rng, dtype, (9, 200)), pick(rng, 0, 1)
    y = T("int32", (x.shape[1 - axis],))
    compare(rng, op(f"ARG_{name[3:].upper()}", [x, const(axis)], y, name, output_type=2))


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_top_k(dtype, rng):
    x = tensor(rng, dtype, (3, 300))
    compare(rng, op("TOPK_V2", [x, const(7)], [x.like((3, 7)), T("int32", (3, 7))]), peer=litert)


SOFTMAXES = [
    ("SOFTMAX", "int8", T("int8", (), 1 / 256, -128)),
    ("SOFTMAX", "int8", T("int16", (), 2**-16, -32768)),
    ("SOFTMAX", "int16", T("int16", (), 2**-15)),
    ("SOFTMAX", "uint8", T("uint8", (), 1 / 256)),
    ("SOFTMAX", "float32", T("float32", ())),
    ("LOG_SOFTMAX", "int8", T("int8", (), 1 / 16, 127)),
    ("LOG_SOFTMAX", "uint8", T("uint8", (), 1 / 16, 255)),
    ("LOG_SOFTMAX", "float32", T("float32", ())),
]


@pytest.mark.parametrize(("name", "dtype", "y"), SOFTMAXES)
def test_softmax(name, dtype, y, rng):
    x = tensor(rng, dtype, (40, rng.integers(1, 120)), pick(rng, 2, 8, 20))
    options = {"table": "Softmax", "beta": pick(rng, 1.0, 0.6)} if name == "SOFTMAX" else {}
    settings = {"peer": litert, "steps": 1} if dtype == "uint8" else {}
    compare(rng, op(name, [x], y.like(x.shape), **options), **settings)


@pytest.mark.parametrize(
    ("case", "length", "expected"), [(0, 1000, -128), (5, 32000, -39), (2, 70_000, 0)]
)
def test_long_flat_rows_on_which_tflite_micro_fails(case, length, expected):
    name, dtype, y = SOFTMAXES[case]
    options = {"table": "Softmax", "beta": 1.0} if name == "SOFTMAX" else {}
    node = op(name, [T(dtype, (1, length), 0.1)], y.like((1, length)), **options)
    assert np.all(ours(content(graph(node)))([np.full((1, length), 5, dtype)])[0] == expected)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_l2_normalization(dtype, rng):
    x = tensor(rng, dtype, (200, pick(rng, 1, 3, 70, 900)))
    y = T(dtype, x.shape, 1 / 128 if x.scale else None)
    compare(rng, op("L2_NORMALIZATION", [x], y, "L2Norm"))


def test_local_response_normalization(rng):
    x, options = T("float32", (1, 3, 3, 20)), {"radius": 2, "bias": 1.5, "alpha": 0.1, "beta": 0.7}
    node = op(
        "LOCAL_RESPONSE_NORMALIZATION", [x], x.like(), "LocalResponseNormalization", **options
    )
    values = x.random(rng)
    sums = np.stack([(values[..., max(c - 2, 0) : c + 3] ** 2).sum(-1) for c in range(20)], -1)
    assert_agree(ours(content(graph(node)))([values]), [values / (1.5 + 0.1 * sums) ** 0.7])


@pytest.mark.parametrize("dtype", ALL)
def test_lstm_carries_its_state(dtype, rng):
    (batch, steps), (size, units) = rng.integers(1, 5, 2), rng.integers(1, 40, 2)
    time_major = rng.random() < 0.5
    x = tensor(rng, dtype, (steps, batch, size) if time_major else (batch, steps, size))
    hidden = variable(tensor(rng, dtype, (batch, units), 1))
    cell_type = ("int16", (batch, units), 2.0 ** rng.integers(-15, -9))
    cell = variable(T(*cell_type) if x.scale else hidden.like())
    settings = {"per_channel": False, "bias_type": "int64" if dtype == "int16" else None}
    weights, biases = zip(
        *(parameters(rng, x, (units, size), **settings) for _ in range(4)), strict=True
    )
    recurrent = [parameters(rng, hidden, (units, units), **settings)[0] for _ in range(4)]
    inputs = [x, *weights, *recurrent, *[None] * 3, *biases, None, None, hidden, cell, *[None] * 4]
    options = {"activation": "TANH", "time_major": time_major, "cell_clip": pick(rng, 0, 0.8, 10)}
    y = hidden.like((*x.shape[:2], units))
    compare(
        rng,
        op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, y, "UnidirectionalSequenceLSTM", **options),
        runs=6,
    )


@pytest.mark.parametrize("dtype", ALL)
def test_svdf_carries_its_state(dtype, rng):
    (batch, rank), (size, units, memory) = rng.integers(1, 4, 2), rng.integers(1, 20, 3)
    x = tensor(rng, "float32" if dtype == "float32" else "int8", (batch, size))
    features, _ = parameters(rng, x, (units * rank, size), per_channel=False)
    state = variable(tensor(rng, dtype, (batch, memory * units * rank), 8))
    times, bias = parameters(
        rng, state, (units * rank, memory), per_channel=False, bias_type="int32"
    )
    times.dtype, times.data = dtype, times.data.astype(dtype)
    bias.shape, bias.data = (units,), bias.data[:units]
    y, options = tensor(rng, x.dtype, (batch, units), 8), {"rank": rank, "activation": "RELU"}
    compare(rng, op("SVDF", [x, features, times, bias, state], y, "SVDF", **options), runs=25)
