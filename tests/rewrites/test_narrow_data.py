"""Codes stay codes between layers, and weights stay as narrow as they are stored."""

import numpy as np
import pytest
from support.helpers import model, peer
from support.rewriting import check_rewrite, weight_bytes

import lanewise as lw

_rng = np.random.default_rng(1)
CONSTANTS = {
    "step": np.float32(0.03125),
    "coarse": np.float32(0.0625),
    "minus": np.float32(-0.03125),
    "base": np.uint8(120),
    "other": np.uint8(7),
    "half": np.float32(0.5),
    "steps": np.float32([0.01, 0.02, 0.03, 0.04]),
    "bases": np.int8([0, 0, 0, 0]),
    "uneven": np.int8([0, 3, 0, -9]),
    "twice": np.float32([1, 1, 2, 2]),
    "border": np.array([0, 0, 1, 2, 0, 0, 2, 1]),
    "filters": _rng.integers(-127, 128, (4, 4, 3, 3)).astype(np.int8),
    "halves": _rng.normal(size=(4, 4, 3, 3)).astype(np.float16),
    "codes": _rng.integers(-127, 128, (6, 4)).astype(np.int8),
    "unsigned": _rng.integers(0, 256, (6, 4)).astype(np.uint8),
    "rowsteps": np.linspace(0.01, 0.06, 6, dtype=np.float32),
    "matrix": _rng.normal(size=(6, 4)).astype(np.float16),
    "turned": _rng.normal(size=(4, 6)).astype(np.float16),
    "doubles": _rng.normal(size=(6, 4)),
}
REAL = "c = QuantizeLinear(x, step, base) r = DequantizeLinear(c, step, base)"
AGAIN = "q = QuantizeLinear(o, step, base) y = DequantizeLinear(q, step, base)"
ROWS = "f = Flatten<axis=3>(x)"
PICKS = "i = ArgMax<axis=3, keepdims=0>(x)"

CASES = {
    "moved_codes": (
        [
            f"{REAL} y = MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]>(r)",
            f'{REAL} y = Resize(r, "", twice)',
            f"{REAL} y = Pad(r, border)",
            f"{REAL} y, z = Split<axis=1, num_outputs=2>(r)",
        ],
        [
            "c = QuantizeLinear(x, minus, base) r = DequantizeLinear(c, minus, base) "
            "y = MaxPool<kernel_shape=[2,2]>(r)",
            f'{REAL} y = Resize<mode="linear">(r, "", twice)',
            f"{REAL} y = Pad(r, border, half)",
        ],
    ),
    "concatenated_codes": (
        [f"{REAL} n = Neg(x) o = Concat<axis=1>(r, n) {AGAIN}"],
        [
            "o = Concat<axis=3>(x, x) q = QuantizeLinear(o, steps, bases) "
            "y = DequantizeLinear(q, steps, bases)"
        ],
    ),
    "unchanged_codes": (
        [f"{REAL} o = Identity(r) {AGAIN}"],
        [
            f"{REAL} q = QuantizeLinear(r, coarse, base) y = DequantizeLinear(q, step, base)",
            f"{REAL} q = QuantizeLinear(r, step, other) y = DequantizeLinear(q, step, base)",
        ],
    ),
    "dequantized_for_each_reader": (
        [f"{REAL} a = Relu(r) b = ReduceMax(r) y = Add(a, b)"],
        [f"{REAL} y = Mul(r, r)"],
    ),
    "integer_convolution": (
        [
            f"{REAL} w = DequantizeLinear<axis=0>(filters, steps, uneven) "
            "y = Conv<pads=[1,1,1,1]>(r, w, steps)",
            f"{REAL} w = DequantizeLinear<axis=1>(filters, steps, bases) "
            "y = ConvTranspose<strides=[2,2]>(r, w, steps)",
        ],
        [
            f"{REAL} w = DequantizeLinear<axis=1>(filters, steps, bases) y = Conv(r, w)",
            f"{REAL} w = DequantizeLinear<axis=1>(filters, steps, uneven) y = ConvTranspose(r, w)",
        ],
    ),
    "integer_product": (
        [f"{REAL} w = DequantizeLinear(codes, steps, uneven) y = MatMul(r, w)"],
        [f"{REAL} w = DequantizeLinear<axis=0>(codes, rowsteps) y = MatMul(r, w)"],
    ),
    "transposed_codes": (
        [
            "w = DequantizeLinear(codes, steps, uneven) t = Transpose(w) u = MatMul(x, w) "
            "y = MatMul(u, t)"
        ],
        ["w = DequantizeLinear(codes, step) t = Transpose(w) u = MatMul(x, w) y = MatMul(u, t)"],
    ),
    "product_with_codes": (
        [
            "w = DequantizeLinear(codes, steps) y = MatMul(x, w)",
            f"{ROWS} w = DequantizeLinear(unsigned, step, other) y = Gemm(f, w, steps)",
        ],
        ["w = DequantizeLinear<axis=0>(codes, rowsteps) y = MatMul(x, w)"],
    ),
    "product_with_narrow_floats": (
        [
            "w = Cast<to=1>(matrix) y = MatMul(x, w)",
            f"{ROWS} w = Cast<to=1>(turned) y = Gemm<transB=1>(f, w, steps)",
        ],
        [
            "w = Cast<to=1>(doubles) y = MatMul(x, w)",
            f"{ROWS} w = Cast<to=1>(matrix) y = Gemm<alpha=2.0>(f, w)",
        ],
    ),
    "transposed_narrow_floats": (
        ["w = Cast<to=1>(turned) t = Transpose(w) y = MatMul(x, t)"],
        ["w = Cast<to=1>(doubles) t = Transpose(w) u = MatMul(x, w) y = MatMul(u, t)"],
    ),
    "convolution_with_narrow_floats": (
        ["w = Cast<to=1>(halves) y = Conv<pads=[1,1,1,1]>(x, w, steps)"],
        ["w = Cast<to=1>(filters) v = Mul(w, step) y = Conv(x, v)"],
    ),
    "gathered_narrow_rows": (
        [
            f"{PICKS} w = Cast<to=1>(matrix) y = Gather(w, i)",
            f"{PICKS} w = DequantizeLinear<axis=0>(codes, rowsteps) y = Gather(w, i)",
        ],
        [f"{PICKS} w = DequantizeLinear(codes, steps) y = Gather(w, i)"],
    ),
}


@pytest.mark.parametrize(
    ("rule", "body", "applies"),
    [
        pytest.param(rule, body, not is_miss, id=f"{rule}-{'miss' * is_miss}{number}")
        for rule, lists in CASES.items()
        for is_miss, bodies in enumerate(lists)
        for number, body in enumerate(bodies)
    ],
)
def test_rule(rule, body, applies, rng):
    text = f"g (float[N, 4, H, 6] x) => (float[] y) {{ {body} }}"
    content = model(text, 21, **{k: v for k, v in CONSTANTS.items() if k in body})
    feeds = {"x": rng.standard_normal((2, 4, 5, 6), np.float32)}
    check_rewrite(content, feeds, rule, applies=applies, tolerance=3e-5)
    (expected,) = peer(content, optimise=False).run(None, feeds)
    np.testing.assert_allclose(
        lw.InferenceSession(content).run(None, feeds)[0], expected, 3e-5, 3e-5
    )


@pytest.mark.parametrize(
    ("widening", "weights"),
    [
        ("Cast<to=1>(w)", _rng.normal(size=(256, 128)).astype(np.float16)),
        ("DequantizeLinear(w, step)", _rng.integers(-127, 128, (256, 128)).astype(np.int8)),
    ],
)
def test_weights_take_no_more_memory_than_in_the_file(widening, weights):
    text = f"g (float[N, 256] x) => (float[] y) {{ wide = {widening} y = MatMul(x, wide) }}"
    content = model(text, 21, w=weights, step=CONSTANTS["step"])
    assert weight_bytes(content, {"x": np.ones((3, 256), np.float32)}) < weights.nbytes + 64


@pytest.mark.parametrize(("scoring", "is_tied"), [("MatMul(e, t)", True), ("Mul(e, e)", False)])
def test_a_tied_table_is_held_once(scoring, is_tied, rng):
    table = rng.standard_normal((512, 96), np.float32)
    text = f"g (int64[N] i) => (float[] y) {{ e = Gather(w, i) t = Transpose(w) y = {scoring} }}"
    content, feeds = model(text, 21, w=table), {"i": np.array([5, 511, -1, 0])}
    check_rewrite(content, feeds, "tied_table", applies=is_tied, tolerance=1e-4)
    assert weight_bytes(content, feeds) < 1.1 * table.nbytes


@pytest.mark.parametrize(("block", "applies"), [(32, True), (4, False)])
def test_weights_in_blocks(block, applies, rng):
    codes = rng.integers(-127, 128, (64, 9)).astype(np.int8)
    scales = rng.uniform(0.01, 0.02, (64 // block, 9)).astype(np.float32)
    text = f"""g (float[N, 64] x) => (float[] y) {{
        w = DequantizeLinear<axis=0, block_size={block}>(codes, scales) y = MatMul(x, w) }}"""
    content = model(text, 21, codes=codes, scales=scales)
    feeds = {"x": rng.standard_normal((3, 64), np.float32)}
    check_rewrite(content, feeds, "product_with_blocks", applies=applies, tolerance=1e-4)
