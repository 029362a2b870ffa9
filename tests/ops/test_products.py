"""Matrix products and convolutions against float64 and exact integers."""

import numpy as np
import pytest
from support.helpers import evaluate, function, model
from support.sums import convolved, kernels_of, scattered

import lanewise as lw
from lanewise.dtypes import INT32, INT64
from lanewise.graph.known import constant
from lanewise.ops.convolution import conv, conv_integer
from lanewise.ops.onnx.layers.transposed_convolution import conv_transpose
from lanewise.ops.products import gemm, matmul, matmul_integer


def draw(rng, shape, dtype):
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        return rng.integers(max(limits.min, -30000), min(limits.max, 30000), shape, dtype, True)
    return rng.standard_normal(shape).astype(dtype)


def assert_close(got, exact, dtype=np.float32):
    assert got.shape == exact.shape
    scale = abs(exact).max(initial=0)
    np.testing.assert_allclose(got, exact, rtol=0, atol=16 * np.finfo(dtype).eps * scale)


def run(operator, x, w, fixed, *constants, **attributes):
    """With the weights as a constant, or as a second input."""

    def body(x, given=None):
        return operator(x, given or constant(w), *map(constant, constants), **attributes)

    return evaluate(body, *([x] if fixed else [x, w]))


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((2, 13, 70), (70, 83), np.float32),
        ((3, 1, 5, 9), (4, 9, 17), np.float64),
        ((33,), (2, 33, 5), np.float16),
        ((7, 33), (33,), np.float32),
        ((200, 3500), (3500, 70), np.float32),
        ((4, 0), (0, 3), np.float32),
        ((2, 2, 50), (50, 700), np.float32),
        ((5, 3, 9), (5, 9, 21), np.int32),
    ],
)
def test_matmul(left, right, dtype, fixed, rng):
    a, b = draw(rng, left, dtype), draw(rng, right, dtype)
    if dtype is np.int32:
        np.testing.assert_array_equal(run(matmul, a, b, fixed), a @ b)
    else:
        assert_close(run(matmul, a, b, fixed), a.astype(float) @ b.astype(float), dtype)


def test_one_plan_serves_all_sizes_of_a_transposed_product(rng):
    compiled = function(lambda a, b, c: gemm(a, b, c, transB=1, alpha=0.5, beta=2.0))
    for m, k, n in rng.integers(2, 150, (20, 3)):
        a, b, c = (draw(rng, shape, np.float32) for shape in [(m, k), (n, k), (n,)])
        assert_close(compiled.call(a, b, c)[0], 0.5 * a.astype(float) @ b.T + 2 * c)
    assert len(compiled.programs) == 1


def test_one_row_times_a_transposed_matrix(rng):
    a, b = draw(rng, (1, 70), np.float32), draw(rng, (45, 70), np.float32)
    assert_close(evaluate(lambda a, b: gemm(a, b, transB=1), a, b), a.astype(float) @ b.T)


def test_mismatched_product_is_refused():
    with pytest.raises(lw.InvalidInputError, match=r"\[2, 3\].*\[4, 5\].*inner"):
        evaluate(matmul, np.ones((2, 3), np.float32), np.ones((4, 5), np.float32))


@pytest.mark.parametrize(
    ("left", "right", "depth", "fixed"),
    [
        (np.uint8, np.int8, 512, True),
        (np.int8, np.uint8, 37, True),
        (np.int16, np.int8, 9, True),
        (np.uint8, np.uint8, 20, False),
        (np.int8, np.int8, 31, False),
    ],
)
def test_integer_products_are_exact(left, right, depth, fixed, rng):
    a, b = draw(rng, (2, 11, depth), left), draw(rng, (depth, 45), right)
    a[0, 0], b[:, 0] = np.iinfo(left).max, np.iinfo(right).max  # where vpmaddubsw saturates
    a_zero, b_zero = draw(rng, (11,), left), draw(rng, (45,), right)
    exact = (a.astype(int) - a_zero[:, None]) @ (b.astype(int) - b_zero)
    np.testing.assert_array_equal(run(matmul_integer, a, b, fixed, a_zero, b_zero), exact)


def random_convolution(rng):
    count = rng.integers(1, 4)
    group, channels, maps = [(1, 3, 20), (1, 16, 70), (19, 1, 1), (2, 5, 3), (3, 1, 2)][
        rng.integers(5)
    ]
    strides, dilations, kernel = (rng.integers(1, top, count).tolist() for top in (3, 3, 4))
    x_shape = (rng.integers(1, 3), group * channels, *rng.integers(5, 40 // count, count))
    attributes = {"group": group, "strides": strides, "dilations": dilations}
    return (
        x_shape,
        (group * maps, channels, *kernel),
        attributes | {"pads": rng.integers(0, 3, 2 * count).tolist()},
    )


@pytest.mark.parametrize("seed", range(12))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    x_shape, w_shape, attributes = random_convolution(rng)
    x, w, bias = (draw(rng, shape, np.float32) for shape in (x_shape, w_shape, w_shape[:1]))
    exact = convolved(x.astype(float), w, **attributes) + bias.reshape(-1, *[1] * (x.ndim - 2))
    assert_close(run(conv, x, w, seed % 4, bias, **attributes), exact)


@pytest.mark.parametrize(("depth", "maps", "stride"), [(1, 1, 1), (3, 4, 2)])
def test_groups_of_few_maps_read_wide_planes_as_they_lie(rng, depth, maps, stride):
    x, w = (draw(rng, s, np.float32) for s in ((2, 20 * depth, 4, 203), (20 * maps, depth, 2, 3)))
    how = {"group": 20, "strides": [1, stride], "pads": [1, 0, 0, 2]}
    layer = function(lambda x: conv(x, constant(w), to_planes=1, **how))
    assert_close(*layer.call(x), convolved(x.astype(float), w, **how))
    assert kernels_of(layer) & {"lanewise_thin_product", "lanewise_planar_depthwise"}


@pytest.mark.parametrize("seed", range(16))
def test_integer_convolution(seed):
    rng = np.random.default_rng(seed)
    x_shape, w_shape, attributes = random_convolution(rng)
    left, right = rng.choice([np.int8, np.uint8, np.int16]), rng.choice([np.int8, np.uint8])
    x, w = draw(rng, x_shape, left), draw(rng, w_shape, right)
    x_zero, w_zero = draw(rng, (), left), draw(rng, w_shape[:1], right) * right(seed % 2)
    centred = w.astype(int) - w_zero.reshape(-1, *[1] * (w.ndim - 1))
    exact = convolved(x.astype(int) - x_zero, centred, **attributes)
    dtype = INT64 if left is np.int16 else INT32
    got = run(conv_integer, x, w, seed % 5, x_zero, w_zero, dtype=dtype, **attributes)
    np.testing.assert_array_equal(got, exact)


@pytest.mark.parametrize("seed", range(8))
def test_transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    x_shape, (maps, channels, *kernel), attributes = random_convolution(rng)
    group, strides = attributes["group"], attributes["strides"]
    x = draw(rng, x_shape, np.float32)
    w = draw(rng, (group * channels, maps // group, *kernel), np.float32)
    extra = [int(rng.integers(stride)) for stride in strides]
    got = run(conv_transpose, x, w, True, output_padding=extra, **attributes)
    assert_close(got, scattered(x.astype(float), w, output_padding=extra, **attributes))


@pytest.mark.parametrize(
    ("kernel", "dilations", "channels", "maps"),
    [
        ((3, 3), [1, 1], 64, 80),
        ((3, 3), [2, 1], 40, 33),
        ((5, 1), [1, 1], 96, 64),
        ((7,), [3], 64, 64),
    ],
)
@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-5), (np.float16, 5e-4)])
@pytest.mark.usefixtures("unpaired")
def test_winograd_at_any_size(kernel, dilations, channels, maps, dtype, error, rng):
    w = draw(rng, (maps, channels, *kernel), dtype)
    attributes = {"group": 1, "strides": [1] * len(kernel), "dilations": dilations}
    attributes["pads"] = [k // 2 * d for k, d in zip(kernel, dilations, strict=True)] * 2
    compiled = function(lambda x: conv(x, constant(w), **attributes), specialise=False)
    for size in (2, 9, 38):
        x = draw(rng, (2, channels, *(size + n for n in range(len(kernel)))), dtype)
        exact = convolved(x.astype(float), w, **attributes)
        np.testing.assert_allclose(
            compiled.call(x)[0], exact, rtol=0, atol=error * abs(exact).max()
        )
    (linked,) = compiled.programs
    assert "lanewise_winograd" in [kernel.entry for kernel in linked.program.kernels]


@pytest.mark.parametrize(("width", "left"), [(2, 0), (30, 28)])
def test_a_deep_convolution_with_no_outputs(width, left, rng):
    w, x = (draw(rng, s, np.float32) for s in ((256, 256, 3, 3), (1, 256, 2, width)))
    text = f"g (float[1, 256, 2, {width}] x) => (float[] y) {{ y = Conv(x, w) }}"
    (y,) = lw.InferenceSession(model(text, w=w)).run(None, {"x": x})
    assert y.shape == (1, 256, 0, left)


def test_same_padding_with_a_kernel_shorter_than_the_stride():
    x, w = np.arange(1, 11, dtype=np.float32).reshape(1, 1, 10), np.ones((1, 1, 1), np.float32)
    attributes = {"auto_pad": "SAME_UPPER", "strides": [5]}
    np.testing.assert_array_equal(run(conv, x, w, True, **attributes), x[..., ::5])
    spread = np.kron(x, [1, 0, 0, 0, 0])
    np.testing.assert_array_equal(run(conv_transpose, x, w, True, **attributes), spread)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(144, 2, 2), (300, 40, 70)])
def test_short_sums_of_fixed_sizes_with_a_fed_right_operand(rows, depth, columns, rng):
    a, b = (draw(rng, shape, np.float32) for shape in ((rows, depth), (depth, columns)))
    graph = f"g (float[{rows}, {depth}] a, float[{depth}, {columns}] b) => (float[] y)"
    session = lw.InferenceSession(model(graph + "{ y = MatMul(a, b) }"))
    assert_close(*session.run(None, {"a": a, "b": b}), a.astype(float) @ b)
