"""Every way to multiply is as right as the plain sum, on data chosen to show any mixing."""

import functools

import ml_dtypes
import numpy as np
import pytest
from support.helpers import evaluate, function
from support.single_node import channels_last, run
from support.sums import (
    assert_sums,
    constant_bytes,
    convolved,
    hard_inputs,
    hard_weights,
    kernels_of,
    scattered,
)

from lanewise.graph.known import constant
from lanewise.ops import fast_convolution
from lanewise.ops.convolution import conv
from lanewise.ops.onnx.layers.transposed_convolution import conv_transpose
from lanewise.ops.products import matmul, sums_of_products

WINOGRAD = [
    ((1, 32, 13, 14), (16, 32, 3, 3), {"pads": [1] * 4}),
    ((2, 70, 37), (64, 70, 7), {"pads": [7, 3], "dilations": [2]}),
]


def check_winograd(x_shape, w_shape, attributes, seed):
    """Gives the kinds of weights that the method took."""
    rng, taken = np.random.default_rng(seed), set()
    for kind, w in hard_weights(rng, w_shape).items():
        compiled = function(lambda x, w=w: conv(x, constant(w), **attributes))
        for name, x in hard_inputs(rng, x_shape).items():
            (got,) = compiled.call(channels_last(x))
            exact = name == kind == "whole"
            oracle = functools.partial(convolved, **attributes)
            try:
                assert_sums(got, oracle, x, w, limit=0 if exact else 1e-4)
            except AssertionError as error:
                raise AssertionError(f"{name} inputs, {kind} weights, seed {seed}") from error
            if name == "whole" and kind == "one whole map":
                np.testing.assert_array_equal(got[:, 1], oracle(x, w)[:, 1])
        if "lanewise_winograd" in kernels_of(compiled):
            taken.add(kind)
    return taken


@pytest.mark.parametrize("case", WINOGRAD)
@pytest.mark.usefixtures("unpaired")
def test_winograd_keeps_the_rule(case):
    taken = check_winograd(*case, seed=0)
    assert {"normal", "alike", "zero map", "uneven maps", "uneven channels"} <= taken
    assert not taken & {"whole", "one whole map", "infinite"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        *WINOGRAD,
        ((1, 300, 9, 9), (17, 300, 3, 3), {"pads": [2, 0, 1, 2]}),
        ((1, 24, 17, 12), (40, 24, 5, 4), {"pads": [2] * 4, "dilations": [2, 1]}),
        ((2, 8, 24, 16), (64, 8, 3, 3), {"pads": [1] * 4}),
        ((1, 54, 16, 16), (96, 18, 3, 3), {"pads": [1] * 4, "group": 3}),
        ((1, 128, 3, 40), (96, 128, 1, 3), {}),
    ],
)
@pytest.mark.usefixtures("unpaired")
def test_winograd_keeps_the_rule_for_many_seeds(case):
    for seed in range(1, 6):
        assert "normal" in check_winograd(*case, seed)


@pytest.mark.parametrize(
    ("case", "seeds"),
    [
        (((1, 70, 13, 14), (40, 70, 3, 3), {"pads": [1] * 4}), [0]),
        pytest.param(
            ((1, 200, 1, 18, 17), (64, 100, 1, 3, 2), {"group": 2}), [1], marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.usefixtures("unpaired")
def test_winograd_keeps_the_rule_with_weights_transformed_in_each_call(case, seeds, monkeypatch):
    monkeypatch.setattr(fast_convolution, "_LARGEST_WEIGHTS", 0)
    monkeypatch.setattr(fast_convolution, "_LARGEST_DOUBTFUL_WEIGHTS", 0)
    monkeypatch.setattr(fast_convolution, "_LEAST_FRESH", 0)
    for seed in seeds:
        assert "normal" in check_winograd(*case, seed)


@pytest.mark.usefixtures("unpaired")
def test_winograd_keeps_groups_apart(rng):
    w, attributes = rng.standard_normal((72, 32, 3, 3), np.float32), {"pads": [1] * 4, "group": 3}
    w[:24] = np.rint(w[:24])  # this group takes the plain sum
    compiled = function(lambda x: conv(x, constant(w), **attributes))
    for x in hard_inputs(rng, (2, 96, 16, 15)).values():
        assert_sums(compiled.call(x)[0], functools.partial(convolved, **attributes), x, w)
    assert "lanewise_winograd" in kernels_of(compiled)


@pytest.mark.usefixtures("unpaired")
def test_an_outlier_in_all_windows_of_a_tile(rng):
    """It outweighs the whole tile in each of them, but may meet a weak weight."""
    w = rng.uniform(0.5, 1, (64, 64, 5)).astype(np.float32)
    w[np.arange(64), np.arange(64), rng.integers(5, size=64)] = 1e-3
    x = np.full((64, 64, 200), 1e-2, np.float32)
    x[np.arange(64), np.arange(64), 3::8] = 1e6
    compiled = function(lambda x: conv(x, constant(w)))
    assert_sums(compiled.call(x)[0], convolved, x, w)
    assert "lanewise_winograd" in kernels_of(compiled)


@pytest.mark.parametrize("channels", [64, 256])
def test_windows_that_lie_on_a_maps_weakest_weights(channels, rng):
    """Each image is one tile, with one such window among inputs of some other size and density."""
    w = rng.standard_normal((16, channels, 3, 3), np.float32)
    if channels == 64:
        w.reshape(16, -1)[:, rng.permutation(9 * channels)[:40]] = 2e-3
    weakest = np.argsort(abs(w).reshape(16, -1), 1)
    x = rng.standard_normal((400, channels, 6, 6), np.float32)
    for tile in x:
        tile *= 10 ** rng.uniform(-2, -0.3) * (rng.random(tile.shape) < 10 ** rng.uniform(-1, 0))
        window, (i, j) = np.zeros(9 * channels), rng.integers(4, size=2)
        window[weakest[rng.integers(16), : rng.integers(4, 200)]] = 1
        tile[:, i : i + 3, j : j + 3] = window.reshape(channels, 3, 3)
    compiled = function(lambda x: conv(x, constant(w)))
    assert_sums(compiled.call(x)[0], convolved, x, w)
    assert "lanewise_winograd" in kernels_of(compiled)


def test_rectified_inputs_are_even_enough_for_winograd(rng):
    """A NaN in its corner sends a tile to the plain sum, which rounds otherwise."""
    w = rng.standard_normal((16, 32, 3, 3), np.float32)
    x = np.maximum(rng.standard_normal((50, 32, 6, 6), np.float32), 0)
    compiled = function(lambda x: conv(x, constant(w)))
    (fast,) = compiled.call(x)
    x[:, 0, 0, 0] = np.nan
    (plain,) = compiled.call(x)
    assert (fast != plain)[..., 1:, 1:].any((1, 2, 3)).all()


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "attributes"),
    [
        ((1, 5, 9, 11), (19, 5, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 11, 9, 11), (11, 1, 3, 3), {"pads": [1] * 4, "group": 11}),
        ((2, 3, 45), (1, 3, 4), {"pads": [2, 1]}),
        ((1, 48, 6, 5), (3, 48, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}),
    ],
    ids=["product", "depthwise", "planar", "folded"],
)
def test_other_convolutions_keep_the_rule(x_shape, w_shape, attributes, fixed, rng):
    w = rng.standard_normal(w_shape, np.float32)
    w.flat[1], w.flat[-1] = 0, np.inf
    compiled = function(lambda x, given: conv(x, constant(w) if fixed else given, **attributes))
    for x in hard_inputs(rng, x_shape).values():
        assert_sums(compiled.call(x, w)[0], functools.partial(convolved, **attributes), x, w)


@pytest.mark.parametrize(
    ("rows", "columns", "fixed"), [(20, 150, True), (20, 19, False), (2, 19, False), (9, 1, True)]
)
def test_matrix_products_keep_the_rule(rows, columns, fixed, rng):
    for kind, w in hard_weights(rng, (columns, 301)).items():
        b = np.ascontiguousarray(w.T)
        compiled = function(lambda a, given, b=b: matmul(a, constant(b) if fixed else given))
        for name, a in hard_inputs(rng, (rows, 301)).items():
            limit = 0 if name == kind == "whole" else 1e-4
            assert_sums(compiled.call(a, b)[0], np.matmul, a, b, limit=limit)


@pytest.mark.parametrize(("odd", "fixed"), [(0.0, True), (np.inf, True), (np.inf, False)])
@pytest.mark.parametrize(
    ("kernel", "strides", "dilations", "pads", "extra"),
    [((3, 2), [2, 1], [1, 2], [1, 0, 0, 1], [1, 0]), ((4,), [2], [1], [0, 0], [0])],
)
def test_transposed_convolutions_keep_the_rule(
    kernel, strides, dilations, pads, extra, odd, fixed, rng
):
    """Unlike in a convolution, nothing beyond the input's edge is a term."""
    w = rng.standard_normal((6, 5, *kernel), np.float32)
    w.flat[0], w.flat[-1] = odd, -odd
    attributes = {"group": 2, "strides": strides, "dilations": dilations, "pads": pads}
    attributes["output_padding"] = extra
    compiled = function(
        lambda x, given: conv_transpose(x, constant(w) if fixed else given, **attributes)
    )
    for x in hard_inputs(rng, (2, 6, *[5] * len(kernel))).values():
        assert_sums(compiled.call(x, w)[0], functools.partial(scattered, **attributes), x, w)


def long_terms(count):
    """A running float32 sum loses all but the first of these."""
    return np.float32([1, *[5e-8] * (count - 1)])


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(7, 9000, 3), (2, 9000, 3), (7, 9000, 1), (5, 2_000_000, 2), (2, 2_000_000, 1)],
)
def test_long_matrix_products(rows, depth, columns):
    a = np.tile(long_terms(depth), (rows, 1))
    a[1, 1:] /= 256  # the same, between slices
    a[-1] = 0.1
    b = np.ones((depth, columns), np.float32)
    assert_sums(evaluate(matmul, a, b), np.matmul, a, b)


@pytest.mark.parametrize(
    ("w_shape", "group"),
    [((9, 3000, 1, 3), 1), ((9, 1, 9000), 9), ((9, 1, 3000, 3), 9), ((1, 2, 5000), 1)],
)
def test_long_convolutions(w_shape, group):
    w = np.stack([long_terms(np.prod(w_shape[1:])).reshape(w_shape[1:])] * w_shape[0])
    if len(w_shape) == 4 and group == 1:
        w = np.concatenate([w, w * 0], 2)
    x = np.ones((1, w_shape[1] * group, *w.shape[2:-1], w_shape[-1] + 15), np.float32)
    got = evaluate(lambda x: conv(x, constant(w), group=group), x)
    assert_sums(got, functools.partial(convolved, group=group), x, w)


def test_long_grouped_product():
    x, w = long_terms(9000)[None], np.ones((1, 9000, 3), np.float32)
    (got,) = run("GroupedMatMul", x, w, np.zeros((1, 1), np.int64), opset=29)
    assert_sums(got[0], np.matmul, x, w[0])


def test_four_bit_weights_of_zero_add_nothing(rng):
    codes = rng.integers(0, 16, (20, 64), np.uint8)
    codes[:, 5], codes[3] = 8, 8
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(20, 2, 16)
    scales = rng.uniform(0.5, 1, (20, 2)).astype(np.float32)
    w = ((codes - 8.0) * scales.repeat(32, 1)).T
    inputs = hard_inputs(rng, (3, 64))
    inputs["normal"][:, 5] = 1e9
    a = np.concatenate(list(inputs.values()))
    sizes = {"K": 64, "N": 20, "block_size": 32}
    (got,) = run("com.microsoft.MatMulNBits", a, packed, scales, fixed=(1, 2), **sizes)
    assert_sums(got, np.matmul, a, w)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8, np.uint8])
def test_narrow_weights_stay_narrow(dtype, rng):
    w = rng.uniform(-100 * (dtype is not np.uint8), 250 - 130 * (dtype is np.int8), (192, 640))
    w = w.astype(dtype)
    a = rng.standard_normal((13, 640), np.float32)
    x, filters = rng.standard_normal((1, 160, 6, 7), np.float32), w.reshape(192, 160, 2, 2)
    product = function(lambda a: sums_of_products(a, constant(w).permute([1, 0])))
    assert_sums(product.call(a)[0], np.matmul, a, w.T, limit=1e-6)
    convolution = function(lambda x: conv(x, constant(filters), strides=[2, 2]))
    oracle = functools.partial(convolved, strides=[2, 2])
    assert_sums(convolution.call(x)[0], oracle, x, filters, limit=1e-6)
    assert max(map(constant_bytes, (product, convolution))) < 1.1 * w.nbytes
    taps = filters[0, :, None]
    depthwise = evaluate(lambda x: conv(x, constant(taps), group=160), x)
    assert_sums(depthwise, functools.partial(convolved, group=160), x, taps, limit=1e-6)
