"""Codes stay codes between layers, and weights stay as narrow as they are stored."""

import numpy as np
import pytest
from support.helpers import model, peer
from support.plans import assert_plans_agree
from support.rewriting import (
    check_rewrite,
    each_case,
    loaded,
    quick_and_thorough,
    rewritten,
    weight_bytes,
)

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
    "many": _rng.integers(-127, 128, (4, 9, 4, 2)).astype(np.int8),
    "slim": _rng.integers(-127, 128, (4, 1, 3, 3)).astype(np.int8),
    "nothing": np.float32(0),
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
            f"{REAL} y = ReduceMin(r)",
            f"{REAL} y = GlobalMaxPool(r)",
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
        [f"{REAL} a = Relu(r) b = ReduceMean(r) y = Add(a, b)"],
        [f"{REAL} y = Mul(r, r)"],
    ),
    "integer_convolution": (
        [
            f"{REAL} w = DequantizeLinear<axis=0>(filters, steps, uneven) "
            "y = Conv<pads=[1,1,1,1]>(r, w, steps)",
            f"{REAL} w = DequantizeLinear<axis=1>(filters, steps, bases) "
            "y = ConvTranspose<strides=[2,2]>(r, w, steps)",
            f"{REAL} w = DequantizeLinear(many, step) "
            "y = ConvTranspose<strides=[2,3], pads=[1,0,0,1]>(r, w)",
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
    "convolution_with_codes": (
        [
            "w = DequantizeLinear<axis=0>(filters, steps, uneven) "
            "y = Conv<pads=[1,1,1,1]>(x, w, steps)",
            "w = DequantizeLinear(slim, step) y = Conv<group=4>(x, w)",
        ],
        [
            "w = DequantizeLinear<axis=1>(filters, steps) y = Conv(x, w)",
            "w = DequantizeLinear(filters, nothing) y = Conv(x, w)",
        ],
    ),
    "gathered_narrow_rows": (
        [
            f"{PICKS} w = Cast<to=1>(matrix) y = Gather(w, i)",
            f"{PICKS} w = DequantizeLinear<axis=0>(codes, rowsteps) y = Gather(w, i)",
        ],
        [f"{PICKS} w = DequantizeLinear(codes, steps) y = Gather(w, i)"],
    ),
}


@quick_and_thorough
@each_case(CASES)
def test_rule(rule, body, applies, thorough, rng):
    text = f"g (float[N, 4, H, 6] x) => (float[] y) {{ {body} }}"
    content = model(text, 21, **{k: v for k, v in CONSTANTS.items() if k in body})
    feeds = {"x": rng.standard_normal((2, 4, 5, 6), np.float32)}
    check_rewrite(content, feeds, rule, applies=applies, thorough=thorough, tolerance=3e-5)


@quick_and_thorough
@pytest.mark.parametrize(
    ("body", "rule", "applies"),
    [
        ("y = MaxPool<kernel_shape=[2,2]>(r)", "moved_codes", False),
        ("q = QuantizeLinear(r, s, base) y = Cast<to=1>(q)", "unchanged_codes", False),
        (
            "w = DequantizeLinear(filters, s) y = Conv<pads=[1,1,1,1]>(r, w)",
            "integer_convolution",
            True,
        ),
        ("w = DequantizeLinear(codes, s) y = MatMul(r, w)", "integer_product", True),
        ("w = DequantizeLinear(codes, s) y = MatMul(x, w)", "product_with_codes", False),
        ("w = DequantizeLinear(filters, s) y = Conv(x, w)", "convolution_with_codes", False),
    ],
)
def test_a_fed_scale_and_zero_point(body, rule, applies, thorough, rng):
    text = f"""g (float[N, 4, H, 6] x, float s, uint8 z) => (float[] y) {{
        c = QuantizeLinear(x, step, base) r = DequantizeLinear(c, s, z) {body} }}"""
    content = model(text, 21, **{k: v for k, v in CONSTANTS.items() if k in text})
    x = rng.standard_normal((2, 4, 5, 6), np.float32)
    feeds = {"x": x, "s": np.array(-0.02, np.float32), "z": np.array(101, np.uint8)}
    (expected,) = peer(content, optimise=False).run(None, feeds)
    rules, (y,) = rewritten(fast := loaded(content), feeds)
    assert (rule in rules) == applies
    np.testing.assert_allclose(y, expected, 3e-5, 3e-5)
    if thorough:
        feeds |= {"s": np.array(0.03, np.float32), "z": np.array(0, np.uint8)}
        (expected,) = assert_plans_agree(content, feeds, tolerance=1e-4, lengths=(0, 1, 2))
        np.testing.assert_allclose(fast.run(None, feeds)[0], expected, 1e-4, 1e-4)


def test_pooling_nothing_but_the_border_gives_no_code():
    text = f"""g (float[1, 1, H] x) => (float[] y) {{
        {REAL} y = MaxPool<kernel_shape=[2], pads=[1,1]>(r) }}"""
    content = model(text, 21, step=CONSTANTS["step"], base=CONSTANTS["base"])
    (y,) = loaded(content).run(None, {"x": np.zeros((1, 1, 0), np.float32)})
    assert y.tolist() == [[[-np.inf]]]


def test_filters_that_winograds_method_takes_stay_floats(rng):
    text = """g (float[1, 64, 24, 24] x) => (float[] y) {
        wide = DequantizeLinear(w, step) y = Conv<pads=[1,1,1,1]>(x, wide) }"""
    weights = rng.integers(-127, 128, (64, 64, 3, 3)).astype(np.int8)
    content = model(text, 21, w=weights, step=np.float32(3e-4))
    feeds = {"x": rng.standard_normal((1, 64, 24, 24), np.float32)}
    how = {"applies": False, "thorough": False, "tolerance": 1e-4}
    check_rewrite(content, feeds, "convolution_with_codes", **how)


@pytest.mark.slow
def test_concatenations_may_nest_deeply():
    joins = " ".join(f"t{n + 1} = Concat<axis=0>(t{n}, half)" for n in range(600))
    text = f"g (float[3] t0) => (uint8[] y) {{ {joins} y = QuantizeLinear(t600, half) }}"
    (y,) = loaded(model(text, 21, half=np.float32([0.5]))).run(None, {"t0": np.float32([1, 2, 3])})
    assert y.tolist() == [2, 4, 6, *[1] * 600]


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
def test_filters_take_no_more_memory_than_in_the_file(dtype, rng):
    weights = rng.integers(-127, 128, (64, 32, 3, 3)).astype(dtype)
    widening = "DequantizeLinear(w, step)" if dtype is np.int8 else "Cast<to=1>(w)"
    text = f"""g (float[1, 32, 9, 9] x) => (float[] y) {{
        wide = {widening} y = Conv<strides=[2,2]>(x, wide) }}"""
    content = model(text, 21, w=weights, step=CONSTANTS["step"])
    assert weight_bytes(content, {"x": np.ones((1, 32, 9, 9), np.float32)}) < 1.1 * weights.nbytes


@pytest.mark.parametrize(
    ("widening", "weights"),
    [
        ("Cast<to=1>(w)", _rng.normal(size=(256, 128)).astype(np.float16)),
        ("DequantizeLinear(w, step)", _rng.integers(-127, 128, (256, 128)).astype(np.int8)),
    ],
)
@pytest.mark.usefixtures("unpaired")
def test_weights_take_no_more_memory_than_in_the_file(widening, weights):
    text = f"g (float[N, 256] x) => (float[] y) {{ wide = {widening} y = MatMul(x, wide) }}"
    content = model(text, 21, w=weights, step=CONSTANTS["step"])
    assert weight_bytes(content, {"x": np.ones((3, 256), np.float32)}) < weights.nbytes + 64


@quick_and_thorough
@pytest.mark.parametrize(("scoring", "is_tied"), [("MatMul(e, t)", True), ("Mul(e, e)", False)])
def test_a_tied_table_is_held_once(scoring, is_tied, thorough, rng):
    table = rng.standard_normal((512, 96), np.float32)
    text = f"g (int64[N] i) => (float[] y) {{ e = Gather(w, i) t = Transpose(w) y = {scoring} }}"
    content, feeds = model(text, 21, w=table), {"i": np.array([5, 511, -1, 0])}
    check_rewrite(content, feeds, "tied_table", applies=is_tied, thorough=thorough, tolerance=1e-4)
    assert weight_bytes(content, feeds) < 1.1 * table.nbytes


@quick_and_thorough
@pytest.mark.parametrize(("block", "applies"), [(32, True), (4, False)])
def test_weights_in_blocks(block, applies, thorough, rng):
    codes = rng.integers(-127, 128, (64, 9)).astype(np.int8)
    scales = rng.uniform(0.01, 0.02, (64 // block, 9)).astype(np.float32)
    text = f"""g (float[N, 64] x) => (float[] y) {{
        w = DequantizeLinear<axis=0, block_size={block}>(codes, scales) y = MatMul(x, w) }}"""
    content = model(text, 21, codes=codes, scales=scales)
    feeds = {"x": rng.standard_normal((3, 64), np.float32)}
    check_rewrite(
        content, feeds, "product_with_blocks", applies=applies, thorough=thorough, tolerance=1e-4
    )
