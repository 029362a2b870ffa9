"""From sums to codes in one multiplication, and from codes to codes in one table."""

import numpy as np
import pytest
from support.helpers import model
from support.rewriting import check_rewrite, each_case, loaded, quick_and_thorough, rewritten

_rng = np.random.default_rng(2)
CONSTANTS = {
    "step": np.float32(0.03125),
    "fine": np.float32(1 / 256),
    "coarse": np.float32(0.125),
    "base": np.uint8(121),
    "signed": np.int8(-5),
    "three": np.float32(3),
    "six": np.float32(6),
    "nothing": np.float32(0),
    "slope": np.float32([[[0.25]]]),
    "steps": np.float32([1, 2, 4, 1]) / 512,
    "shifts": np.float32([0.5, -1, 0.25, 2]),
    "row": np.linspace(1, 2, 6, dtype=np.float32),
    "filters": _rng.integers(-127, 128, (4, 4, 3, 3)).astype(np.int8),
    "matrix": _rng.integers(-127, 128, (6, 4)).astype(np.int8),
}
REAL = "c = QuantizeLinear(x, step, base) r = DequantizeLinear(c, step, base)"
AGAIN = "q = QuantizeLinear(o, coarse, signed) y = DequantizeLinear(q, coarse, signed)"
GATE = "s = Sigmoid(r) t = QuantizeLinear(s, fine) g = DequantizeLinear(t, fine)"
FILTERS = "w = DequantizeLinear<axis=0>(filters, steps)"
MATRIX = "w = DequantizeLinear(matrix, steps)"

CASES = {
    "tabulated_codes": (
        [
            f"{REAL} {GATE} o = Mul(r, g) {AGAIN}",
            f"{REAL} a = Add(r, three) b = Clip(a, nothing, six) o = Mul(r, b) {AGAIN}",
            f"{REAL} o = PRelu(r, slope) {AGAIN}",
        ],
        [
            f"{REAL} o = Relu(r) {AGAIN}",
            f"{REAL} o = Mul(r, row) {AGAIN}",
            f"{REAL} o = Mul(r, x) {AGAIN}",
        ],
    ),
    "requantized_sums": (
        [
            f"{REAL} {FILTERS} a = Conv<pads=[1,1,1,1]>(r, w, shifts) o = Relu(a) {AGAIN}",
            f"{REAL} {MATRIX} a = MatMul(r, w) o = Add(a, shifts) {AGAIN}",
        ],
        [f"{REAL} {FILTERS} a = Conv<pads=[1,1,1,1]>(r, w) o = Mul(a, row) {AGAIN}"],
    ),
}


def _model(body, shape):
    text = f"g (float[{shape}] x) => (float[] y) {{ {body} }}"
    return model(text, 21, **{k: v for k, v in CONSTANTS.items() if k in body})


@quick_and_thorough
@each_case(CASES)
def test_rule(rule, body, applies, thorough, rng):
    feeds = {"x": 2 * rng.standard_normal((2, 4, 5, 6), np.float32)}
    check_rewrite(_model(body, "N, 4, H, 6"), feeds, rule, applies=applies, thorough=thorough)


@pytest.mark.parametrize("after", ["y = Identity(z)", "y = ReduceMax<keepdims=0>(z)"])
def test_a_table_holds_what_the_operators_give_for_every_code(after):
    """Also where it is fused into a reader."""
    back = "z = DequantizeLinear(q, step, signed)"
    body = f"{REAL} {GATE} o = Mul(r, g) q = QuantizeLinear(o, step, signed) {back} {after}"
    content, feeds = _model(body, "N"), {"x": np.arange(-130, 141, dtype=np.float32) / 32}
    rules, (got,) = rewritten(loaded(content), feeds)
    assert "tabulated_codes" in rules
    np.testing.assert_array_equal(got, *loaded(content, optimise=False).run(None, feeds))
