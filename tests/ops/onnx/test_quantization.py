"""The quantization operators, against onnxruntime and exact arithmetic."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.helpers import model
from support.single_node import agree, codes, normal, one_node, pick, run

import lanewise as lw

SEEDS = [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))]


def scales(rng, *shape):
    return np.asarray(rng.uniform(0.01, 0.05, shape), np.float32)


def tensor(rng, dtype, *shape):
    """Codes with their scale and zero point."""
    return codes(rng, dtype, *shape), scales(rng), codes(rng, dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize(
    ("shape", "options"),
    [((), {}), ((19,), {"axis": 1}), ((3, 5, 21), {"axis": 1, "block_size": 4})],
)
def test_granularities(dtype, shape, options, rng):
    parameters = scales(rng, *shape), codes(rng, dtype, *shape)
    agree("QuantizeLinear", normal(rng, 3, 19, 21) * 3, *parameters, tolerance=0, **options)
    agree("DequantizeLinear", codes(rng, dtype, 3, 19, 21), *parameters, tolerance=0, **options)


def test_ties_go_to_even_before_the_zero_point_is_added():
    x = np.float32([0.5, 1.5, 2.5, -0.5, np.inf, -np.inf, 1e30, np.nan])
    (got,) = run("QuantizeLinear", x, np.float32(1), np.uint8(1))
    assert got.tolist() == [1, 3, 3, 1, 255, 0, 255, 0]


@pytest.mark.parametrize("shape", [(1,), (5, 7), (3, 50_001)])
def test_dynamic_quantization(shape, rng):
    x = normal(rng, *shape)
    for values in (x, abs(x), -abs(x), x * 0):
        agree("DynamicQuantizeLinear", values, outputs=3, tolerance=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_quantized_products(seed):
    rng = np.random.default_rng(seed)
    dtype, step = pick(rng, np.uint8, np.int8), np.float32(0.5)
    (a, a_scale, a_zero), b = tensor(rng, dtype, 2, 9, 33), codes(rng, np.int8, 33, 20)
    b_scale, b_zero, zero = scales(rng, 20), codes(rng, np.int8, 20), codes(rng, dtype)
    sums = (a.astype(int) - a_zero) @ (b.astype(int) - b_zero)
    real = sums * (a_scale * b_scale).astype(float)
    limits = np.iinfo(dtype)
    expected = (real / step + zero).clip(limits.min, limits.max)
    operands = a, a_scale, a_zero, b, b_scale, b_zero, step, zero
    (got,) = run("QLinearMatMul", *operands, fixed=pick(rng, [3, 4, 5], []))
    assert abs(got - expected).max() < 0.501
    operands = a, b, a_scale, b_scale, a_zero, b_zero
    np.testing.assert_allclose(run("com.microsoft.MatMulIntegerToFloat", *operands)[0], real, 1e-6)

    # Seven-bit weights, because onnxruntime's sums saturate on some processors.
    weights = codes(rng, np.int8, 6, 2, 3, 3) // 2, scales(rng, 6), np.int8(0)
    inputs = *tensor(rng, np.uint8, 1, 4, 9, 9), *weights, step, np.uint8(99)
    bias = rng.integers(-999, 999, 6, np.int32)
    agree("QLinearConv", *inputs, bias, group=2, pads=[1, 0, 1, 2], tolerance=1)
    weights = b // 2, b_scale, np.zeros(20, np.int8)
    agree(
        "com.microsoft.DynamicQuantizeMatMul",
        normal(rng, 4, 33),
        *weights,
        normal(rng, 20),
        tolerance=1e-4,
    )
    inputs = *tensor(rng, np.uint8, 33, 5), *weights, rng.integers(-999, 999, 20, np.int32)
    agree("com.microsoft.QGemm", *inputs, transA=1, alpha=0.5, tolerance=1e-4)
    agree("com.microsoft.QGemm", *inputs, step, np.uint8(99), transA=1, tolerance=1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_operators_between_quantized_tensors(dtype, rng):
    """Each may differ from onnxruntime by a step, where float32 rounds a tie the other way."""
    a, b = tensor(rng, dtype, 2, 5, 6, 7), tensor(rng, dtype, 2, 5, 6, 7)
    out, unit = tensor(rng, dtype)[1:], (np.float32(1 / 256), dtype(np.iinfo(dtype).min))
    for name, inputs, attributes in [
        ("Add", (*a, *b, *out), {}),
        ("Mul", (*a, *b, *out), {}),
        ("LeakyRelu", (*a, *out), {"alpha": 0.2}),
        ("Sigmoid", (*a, *unit), {}),
        ("Softmax", (*a, *unit), {"opset": 13}),
        ("Concat", (*out, *a, *b), {"axis": 1}),
        ("Where", (a[0] > 9, *a, *b, *out), {}),
        ("AveragePool", (*a, *out), {"kernel_shape": [2, 3], "channels_last": 1}),
        ("GlobalAveragePool", (*a, *out), {}),
    ]:
        agree(f"com.microsoft.QLinear{name}", *inputs, tolerance=1, attributes=attributes)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_products_with_packed_weights(bits, seed):
    rng = np.random.default_rng([seed, bits])
    block, depth, columns = pick(rng, 16, 32, 128), pick(rng, 100, 256), pick(rng, 1, 70, 128)
    blocks = -(-depth // block)

    def packed(fields):
        fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % (8 // bits))])
        places = fields.reshape(columns, -1, 8 // bits) << np.arange(0, 8, bits)
        return places.sum(-1).astype(np.uint8)

    weights = rng.integers(0, 1 << bits, (columns, blocks * block))
    zeros, steps = rng.integers(0, 1 << bits, (columns, blocks)), scales(rng, columns, blocks)
    given = pick(rng, packed(zeros), zeros.astype(np.float32), None)
    zeros = np.full_like(zeros, 1 << (bits - 1)) if given is None else zeros
    real = ((weights - zeros.repeat(block, 1)) * steps.repeat(block, 1))[:, :depth]
    a, bias = normal(rng, 1, pick(rng, 1, 7, 70), depth), normal(rng, columns)
    inputs = a, packed(weights).reshape(columns, blocks, -1), steps, given
    options = {"K": depth, "N": columns, "bits": bits, "block_size": block, "fixed": [1, 2, 3]}
    reach = np.linalg.norm(real, axis=1).max()
    by_row = np.arange(depth, dtype=np.int32) // block
    for level, order, error in [(0, None, 1e-5), (4, None, 0.05), (0, by_row, 1e-5)]:
        (got,) = run(
            "com.microsoft.MatMulNBits", *inputs, order, bias, accuracy_level=level, **options
        )
        np.testing.assert_allclose(got, a @ real.T + bias, atol=error * reach)


@pytest.mark.parametrize("bits", [4, 8])
def test_gathering_packed_rows(bits, rng):
    data, indices = codes(rng, np.uint8, 9, 12 * bits), np.array([[8, -2], [0, 3]])
    for zeros in (None, codes(rng, np.uint8, 9, -(-3 * bits // 8))):
        inputs = data, indices, scales(rng, 9, 3), zeros
        agree(
            "com.microsoft.GatherBlockQuantized", *inputs, bits=bits, block_size=32, fixed=[0, 2, 3]
        )


def test_scales_must_fit(rng):
    with pytest.raises(lw.InvalidInputError, match=r"axis 1 of float32\[2, 3\]"):
        run("QuantizeLinear", normal(rng, 2, 3), scales(rng, 2))
    with pytest.raises(lw.InvalidInputError, match=r"zero points of shape \[2, 2\]"):
        run("QuantizeLinear", normal(rng, 2, 3), scales(rng, 2, 3), block_size=2)


GGUF = {"q4_0": (32, 18), "q4_k": (256, 144)}
MORE_GGUF = {
    "q1_0": (128, 18),
    "q2_0": (64, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q8_1": (32, 36),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q8_k": (256, 292),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
}


@pytest.mark.parametrize(
    "name", [*GGUF, *(pytest.param(n, marks=pytest.mark.slow) for n in MORE_GGUF)]
)
def test_packed_blocks_decode_as_in_the_standard(name, rng):
    values, size = (GGUF | MORE_GGUF)[name]
    count = 32768 // values
    options = {"format": f"gguf:{name}", "shape": [count, values], "opset": 29}
    content, feeds = one_node("DequantizePacked", [codes(rng, np.uint8, count * size)], **options)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(content).run(None, feeds)
    np.testing.assert_array_equal(lw.InferenceSession(content).run(None, feeds)[0], expected)


@pytest.mark.parametrize(
    ("node", "x_shape", "w_shape", "options"),
    [
        ("Conv<pads=[1,0,1,2]>(a, b, c)", (2, 3, 7, 7), (6, 3, 3, 3), "axis=0"),
        ("Gemm<transB=1>(a, b, c)", (5, 40), (6, 40), "axis=0"),
        ("MatMul(a, b)", (2, 5, 40), (40, 6), "axis=1"),
        ("MatMul(a, b)", (5, 40), (40, 6), "axis=0"),
        ("MatMul(a, b)", (5, 40), (40, 6), "axis=0, block_size=16"),
    ],
)
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
def test_products_of_dequantized_tensors(node, x_shape, w_shape, options, dtype, rng):
    shape = (3, 6) if "block" in options else (w_shape[int(options[-1])],)
    content = model(
        f"""g (uint8{list(x_shape)} x) => (float[] y) {{
            a = DequantizeLinear(x, x_scale, x_zero)
            b = DequantizeLinear<{options}>(w, w_scale, w_zero)
            y = {node}
        }}""",
        x_scale=scales(rng),
        x_zero=codes(rng, np.uint8),
        w=codes(rng, np.int8, *w_shape).astype(dtype),
        w_scale=scales(rng, *shape),
        w_zero=codes(rng, np.int8, *shape).astype(dtype),
        c=normal(rng, 6),
    )
    feeds = {"x": codes(rng, np.uint8, *x_shape)}
    (expected,) = ReferenceEvaluator(content).run(None, feeds)
    (got,) = lw.InferenceSession(content).run(None, feeds)
    np.testing.assert_allclose(got, expected, atol=1e-5 * abs(expected).max())
