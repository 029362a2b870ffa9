"""Spelled-out operators become one kernel and keep their answers, and near misses stay."""

import numpy as np
import pytest
from support.helpers import model, peer, session
from support.rewriting import check_rewrite

import lanewise as lw

CONSTANTS = {
    "one": np.float32(1),
    "two": np.float32(2),
    "zero": np.float32(0),
    "tiny": np.float32(1e-5),
    "width": np.float32(24),
    "low": np.finfo(np.float32).min,
    "lowest": np.float32(-np.inf),
    "last": np.array([-1]),
    "middle": np.array([1]),
    "three": np.array([3]),
    "gain": np.linspace(1, 2, 24, dtype=np.float32),
    "classes": np.arange(7, dtype=np.float32),
    "shuffled": np.float32([1, 0, 2, 3, 4, 5, 6]),
    "table": np.arange(35, dtype=np.float32).reshape(7, 5),
    "narrow": np.cos(np.arange(72, dtype=np.float32)).reshape(24, 3),
    "broad": np.cos(np.arange(4800, dtype=np.float32)).reshape(24, 200),
    "heads": np.array([0, 0, 2, 12]),
}
CENTRED = "a = ReduceMean(x, last) d = Sub(x, a) q = Pow(d, two) v = ReduceMean(q, last)"
INVERSE = "e = Add(v, tiny) r = Sqrt(e) i = Reciprocal(r)"
SCORES = "t = Transpose<perm=[0,2,1]>(k) p = MatMul(x, t) s = Div(p, two) keep = Greater(m, zero)"
MIX = "w = Softmax(b) y = MatMul(w, u)"
CLEARED = "w = Softmax(b) n = IsNaN(w) z = Where(n, {}, w) y = MatMul(z, u)"
ONE_HOT = (
    "r = Round(x) c = Unsqueeze(r, last) e = Equal(c, {}) h = Cast<to=1>(e) y = MatMul(h, table)"
)
POWERS = "h = ReduceMax(x, last) d = Sub(x, h) e = Exp(d) t = ReduceSum(e, {}) y = Div(e, t)"
HEADS = "a = Reshape(x, heads) c = Reshape(k, heads) d = Reshape(u, heads)"

# Each rule, with the spellings that it takes, and then those that it must leave.
CASES = {
    "normalisation": (
        [
            f"{CENTRED} e = Add(v, tiny) r = Sqrt(e) y = Div(d, r)",
            "q = Mul(x, x) v = ReduceMean(q, last) e = Add(tiny, v) r = Sqrt(e) i = Div(one, r) "
            "y = Mul(i, x)",
        ],
        [
            f"q = Mul(x, k) v = ReduceMean(q, last) {INVERSE} y = Mul(x, i)",
            f"q = Mul(k, k) v = ReduceMean(q, last) {INVERSE} y = Mul(x, i)",
            f"q = Pow(x, two) v = ReduceSum(q, last) {INVERSE} y = Mul(x, i)",
        ],
    ),
    "scaled_normalisation": (
        [
            "t = ReduceSum<keepdims=0>(x, last) h = Div(t, width) a = Unsqueeze(h, last) "
            "q = Mul(x, x) b = ReduceMean(q, last) c = Mul(a, a) f = Sub(b, c) v = Max(zero, f) "
            f"{INVERSE} g = Mul(i, gain) d = Sub(x, a) y = Mul(d, g)"
        ],
        [f"{CENTRED} {INVERSE} g = Mul(i, gain) y = Mul(x, g)"],
    ),
    "shifted_normalisation": (
        [
            f"{CENTRED} {INVERSE} g = Mul(i, gain) l = Mul(x, g) s = Mul(a, g) o = Sub(gain, s) "
            "y = Add(l, o)"
        ],
        [
            f"{CENTRED} {INVERSE} g = Mul(i, gain) l = Mul(x, g) s = Mul(a, i) o = Sub(gain, s) "
            "y = Add(l, o)"
        ],
    ),
    "sum_as_mean": (
        ["t = ReduceSum(x, last) y = Div(t, width)"],
        ["t = ReduceSum(x, last) y = Div(t, two)", "t = ReduceSum(x, middle) y = Div(t, width)"],
    ),
    "kept_dimensions": (
        ["t = ReduceMax<keepdims=0>(x, last) y = Unsqueeze(t, last)"],
        ["t = ReduceMax<keepdims=0>(x, last) y = Unsqueeze(t, middle)"],
    ),
    "erf_of_quotient": (["d = Div(x, two) y = Erf(d)"], ["d = Div(x, zero) y = Erf(d)"]),
    "spelled_out_softmax": ([POWERS.format("last")], [POWERS.format("middle")]),
    "best_of_softmax": (
        ["l = LogSoftmax(x) y, i = TopK(l, three)"],
        [
            "l = LogSoftmax<axis=1>(x) y, i = TopK(l, three)",
            "l = LogSoftmax(x) y, i = TopK<largest=0>(l, three)",
        ],
    ),
    "attention": (
        [
            f"{SCORES} b = Add(m, s) {MIX}",
            f"{SCORES} b = Where(keep, s, lowest) {CLEARED.format('zero')}",
            f"{SCORES} c = Where(keep, low, s) h = Tanh(c) b = Add(h, m) {MIX}",
            f'{HEADS} b = Einsum<equation="aecd,abcd->acbe">(c, a) w = Softmax(b) '
            'y = Einsum<equation="acbe,aecd->abcd">(w, d)',
            "b = com.microsoft.FusedMatMul<transB=1, alpha=0.25>(x, k) " + MIX,
        ],
        [
            f"{SCORES} w = Softmax<axis=1>(s) y = MatMul(w, u)",
            f"{SCORES} b = Identity(s) {CLEARED.format('one')}",
            f"{SCORES} b = Mul(s, s) {MIX}",
        ],
    ),
    "einsum_as_product": (
        ['y = Einsum<equation="...ik,...jk->...ji">(x, k)'],
        ['y = Einsum<equation="bik,bjk->bik">(x, k)'],
    ),
    "fused_matmul": (
        ["y = com.microsoft.FusedMatMul<transA=1, alpha=0.5>(x, k)"],
        ["y = com.microsoft.FusedMatMul<transB=1, transBatchA=1, transBatchB=1>(x, k)"],
    ),
    "one_hot_product": ([ONE_HOT.format("classes")], [ONE_HOT.format("shuffled")]),
    "shared_input": (
        ["a = MatMul(x, narrow) n = Neg(narrow) b = MatMul(x, n) c = Relu(b) y = Add(a, c)"],
        [
            "a = MatMul(x, narrow) b = MatMul(k, narrow) y = Add(a, b)",
            "a = MatMul(x, broad) n = Neg(broad) b = MatMul(x, n) c = Relu(b) y = Add(a, c)",
        ],
    ),
}


def built(body, rng):
    shapes = {"x": "B, L, 24", "k": "B, L, 24", "u": "B, L, 24", "m": "B, 1, L"}
    used = {
        name: shape for name, shape in shapes.items() if f"({name}" in body or f" {name})" in body
    }
    ports = ", ".join(f"float[{shape}] {name}" for name, shape in used.items())
    text = f"g ({ports}) => (float[] y) {{ {body} }}"
    content = model(text, 20, **{k: v for k, v in CONSTANTS.items() if k in body})
    sizes = {name: eval(shape, {"B": 3, "L": 19}) for name, shape in used.items()}
    return content, {name: rng.standard_normal(size, np.float32) for name, size in sizes.items()}


@pytest.mark.parametrize(
    ("rule", "body", "applies"),
    [
        pytest.param(rule, body, not is_miss, id=f"{rule}-{'miss' * is_miss}{number}")
        for rule, lists in CASES.items()
        for is_miss, bodies in enumerate(lists)
        for number, body in enumerate(bodies)
    ],
)
def test_spelling(rule, body, applies, rng):
    content, feeds = built(body, rng)
    check_rewrite(content, feeds, rule, applies=applies, tolerance=2e-5)
    (expected,) = peer(content).run(None, feeds)
    np.testing.assert_allclose(
        lw.InferenceSession(content).run(None, feeds)[0], expected, 2e-5, 2e-5
    )


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_a_masked_key_may_hold_anything(queries, fill, rng):
    q, k, v = (rng.standard_normal((n, 8), np.float32) for n in (queries, 120, 120))
    keep = np.arange(120) % 3 > 0
    weights = np.exp(np.float64(q) @ k[keep].T)
    k[0], k[3], k[117] = np.nan, np.inf, -1e38
    runtime = session(
        """g (float[Q,8] q, float[K,8] k, float[K,8] v, bool[K] keep) => (float[] y) {
        t = Transpose(k) s = MatMul(q, t) b = Where(keep, s, fill) w = Softmax(b)
        y = MatMul(w, v) }""",
        fill=np.float32(fill),
    )
    (y,) = runtime.run(None, {"q": q, "k": k, "v": v, "keep": keep})
    np.testing.assert_allclose(y, weights / weights.sum(1, keepdims=True) @ v[keep], atol=1e-5)
