"""Products of one input become one."""

import numpy as np
from support.helpers import model
from support.rewriting import check_rewrite, each_case, quick_and_thorough, steps

_rng = np.random.default_rng(3)
WIDTHS = {"slim": 3, "thin": 5, "left": 40, "right": 72, "vast": 44_000}
CONSTANTS = {
    **{name: _rng.normal(0, 0.2, (24, n)).astype(np.float32) for name, n in WIDTHS.items()},
    **{f"{name}_bias": _rng.standard_normal(n, np.float32) for name, n in WIDTHS.items()},
    **{f"{name}_codes": _rng.integers(-60, 60, (24, n), np.int8) for name, n in WIDTHS.items()},
    "fine": np.float32(0.01),
    "steps": np.linspace(0.01, 0.02, 72, dtype=np.float32),
    "first": np.int8(3),
    "second": np.int8(-2),
    "column": np.float32([[1], [2], [3], [4], [5]]),
}
BIASED = "a = MatMul(x, left) b = MatMul(x, right) y = Add(a, left_bias) z = Add(b, right_bias)"
DYNAMIC = (
    "c, s, o = DynamicQuantizeLinear(x) a = MatMulInteger(c, left_codes, o, first) "
    "d = Cast<to=1>(a) f = Mul(s, fine) m = Mul(d, f) y = Add(left_bias, m) "
    "b = MatMulInteger(c, right_codes, {}, second) e = Cast<to=1>(b) g = Mul(s, steps) "
    "n = Mul(e, g) z = Add(right_bias, n)"
)
CASES = {
    "shared_input": (
        [
            BIASED,
            DYNAMIC.format("o"),
            "y = MatMul(x, slim) b = MatMul(x, thin) z = Relu(b)",
            "a = MatMul(x, slim) b = MatMul(x, thin) y = Mul(a, column) z = Mul(b, fine)",
            "a = MatMul(x, slim) b = MatMul(x, thin) y = Sub(a, fine) z = Sub(fine, b)",
            "a = MatMul(x, slim) b = MatMul(x, thin) y = Mul(a, a) z = Mul(b, fine)",
            # The factor is computed after the first product.
            "a = MatMul(x, slim) b = MatMul(x, thin) p = ReduceMax(x) y = Mul(a, p) z = Mul(b, p)",
            "y = com.microsoft.DynamicQuantizeMatMul(x, left_codes, fine, first, left_bias) "
            "z = com.microsoft.DynamicQuantizeMatMul(x, right_codes, fine, second, right_bias)",
        ],
        [
            "n = Neg(x) y = MatMul(x, slim) z = MatMul(n, thin)",
            "y = MatMul(x, left) b = MatMul(x, right) z = Relu(b)",
            "y = MatMul(x, left) z = MatMul(x, vast)",
            DYNAMIC.format('""'),
        ],
    )
}


def built(body, rng):
    text = f"g (float[N, 5, 24] x) => (float[] y, float[] z) {{ {body} }}"
    content = model(text, 20, **{k: v for k, v in CONSTANTS.items() if k in body})
    return content, {"x": rng.standard_normal((3, 5, 24), np.float32)}


@quick_and_thorough
@each_case(CASES)
def test_rule(rule, body, applies, thorough, rng):
    check_rewrite(*built(body, rng), rule, applies=applies, thorough=thorough, tolerance=2e-5)


def test_biases_stay_in_the_product(rng):
    body = BIASED.replace("y =", "p =").replace("z =", "q =") + " y = Softmax(p) z = Softmax(q)"
    assert steps(*built(body, rng)) == 3
