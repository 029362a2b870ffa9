"""Spelled-out operators become one kernel and keep their answers, and near misses stay."""

import numpy as np
import pytest
from support.helpers import model, session
from support.rewriting import check_rewrite, each_case, quick_and_thorough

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
    "heads": np.array([0, 0, 2, 12]),
    "length": np.float32(19),
    "share": np.float32(1 / 24),
    "deep": np.full((1, 1, 1, 1), 1e-5, np.float32),
    "yes": np.array(True),
    "no": np.array(False),
    "far": np.float32(-1e9),
    "first": np.array([0]),
    "pair": np.float32([1, 2]),
    "halves": np.array([0, 2, -1]),
    "across": np.array([1, 2, -1]),
    "stacked": np.array([0, -1, 12]),
    "apart": np.array([0, 19, 2, 19]),
    "split": np.array([0, 2, 3, 6]),
    "inner": np.array([2, 3]),
    "column": np.array([0, 6, 1]),
    "row": np.array([0, 1, 6]),
    "scales": np.linspace(1, 2, 6, dtype=np.float32).reshape(2, 3, 1),
    "flat": np.array([0, 19, 38]),
    "twelve": np.array([12]),
}
CENTRED = "a = ReduceMean(x, last) d = Sub(x, a) q = Pow(d, two) v = ReduceMean(q, last)"
INVERSE = "e = Add(v, tiny) r = Sqrt(e) i = Reciprocal(r)"
SCORES = "t = Transpose<perm=[0,2,1]>(k) p = MatMul(x, t) s = Div(p, two) keep = Greater(m, zero)"
MIX = "w = Softmax(b) y = MatMul(w, u)"
CLEARED = "w = Softmax(b) n = IsNaN(w) z = Where(n, {}, w) y = MatMul(z, u)"
MASKED = "w = Softmax(b) z = Where(keep, {}) y = MatMul(z, u)"
ONE_HOT = (
    "r = Round(x) c = Unsqueeze(r, last) e = Equal(c, {}) h = Cast<to=1>(e) y = MatMul(h, table)"
)
POWERS = "h = ReduceMax(x, last) d = Sub(x, h) e = Exp(d) t = ReduceSum(e, {}) y = Div(e, t)"
HEADS = "a = Reshape(x, heads) c = Reshape(k, heads) d = Reshape(u, heads)"
GROUPS = "n = InstanceNormalization(g, pair, pair) s = Shape(square) y = Reshape(n, s)"
SHIFTED = (
    "h = ReduceMax<keepdims=0>({}, {}) g = Max(h, {}) p = Unsqueeze(g, last) d = Sub(square, p) "
    "y = Softmax(d)"
)
# litert-torch's layer and group normalisations
ROW_SHIFT = (
    "a = ReduceMean<keepdims=0>(x, last) h = Unsqueeze(a, last) d = Sub(x, h) q = Mul(d, d) "
    f"v = ReduceMean<keepdims=0>(q, last) {INVERSE} p = Mul(i, a) n = Sub({{}}, p) "
    "f = Unsqueeze(i, last) s = Unsqueeze(n, last) l = Mul(x, f) y = Add(l, s)"
)
AFFINE = (
    "g = Reshape(square, split) a = ReduceMean(g, inner) d = Sub(g, a) q = Mul(d, d) "
    f"v = ReduceMean(q, inner) {INVERSE} f = Mul(i, scales) n = Neg(a) p = Mul(n, f) "
    "s = Add(p, scales) t = Reshape(f, {0}) b = Reshape(s, {0}) l = Mul(square, t) y = Add(l, b)"
)
# JAX's grouped queries: two heads share the keys, and lie with the queries along one axis.
GROUPED = (
    "a = Reshape(x, stacked) c = Slice(k, first, twelve, last) t = Transpose<perm=[0,2,1]>(c) "
    "p = MatMul(a, t) r = Reshape(p, apart) s = Transpose<perm=[0,2,1,3]>(r) "
    "n = Unsqueeze(m, middle) b = Add(s, n) w = Softmax(b) z = Transpose<perm=[0,3,2,1]>(w) "
    "f = Reshape(z, flat) d = Transpose<perm=[0,2,1]>(u) y = MatMul(d, f)"
)
# tf2onnx spells Keras's two Wheres as arithmetic.
ARITHMETIC = (
    "f = Cast<to=1>(keep) n = Not(keep) g = Cast<to=1>(n) c = Mul(f, s) d = Mul(far, g) "
    "b = Add(c, d) w = Softmax(b) h = Mul(f, w) j = Mul({}, g) z = Add(h, j) y = MatMul(z, u)"
)

# Each rule, with the spellings that it takes, and then those that it must leave.
CASES = {
    "layer_normalisation": (
        [
            f"{CENTRED} e = Add(v, tiny) r = Sqrt(e) y = Div(d, r)",
            # Keras takes the variance of what it has centred, and tf2onnx makes pools of means.
            "a = GlobalAveragePool(x) d = Sub(x, a) q = Mul(d, d) b = GlobalAveragePool(q) "
            "h = GlobalAveragePool(d) c = Mul(h, h) f = Sub(b, c) v = Max(f, zero) "
            f"{INVERSE} g = Mul(i, gain) y = Mul(d, g)",
            # Flax puts the axes back late.
            "a = ReduceMean<keepdims=0>(x, middle) t = ReduceSumSquare<keepdims=0>(x, middle) "
            "b = Div(t, length) c = Mul(a, a) f = Sub(b, c) v = Relu(f) e = Add(v, tiny) "
            "w = Unsqueeze(e, middle) r = Sqrt(w) i = Div(one, r) g = Mul(i, gain) "
            "h = Unsqueeze(a, middle) d = Sub(x, h) y = Mul(d, g)",
            # jax.numpy.var, whose mean is not the one that is taken off.
            "t = ReduceSum<keepdims=0>(x, last) h = Unsqueeze(t, last) a = Div(h, width) "
            "d = Sub(x, a) b = ReduceMean(x, last) c = Sub(x, b) s = ReduceSumSquare(c, last) "
            "f = Div(s, width) v = Where(yes, f, lowest) e = Add(v, tiny) r = Sqrt(e) "
            "y = Div(d, r)",
            f"{CENTRED} e = Add(v, tiny) r = Sqrt(e) g = Mul(gain, d) y = Div(g, r)",
        ],
        [
            f"{CENTRED} {INVERSE} g = Mul(i, gain) y = Mul(x, g)",
            "a = ReduceMean(x, middle) d = Sub(x, a) q = Pow(d, two) v = ReduceMean(q, last) "
            f"{INVERSE} y = Mul(d, i)",
            "t = ReduceSum(x, last) a = Div(t, length) d = Sub(x, a) q = Pow(d, two) "
            f"v = ReduceMean(q, last) {INVERSE} y = Mul(d, i)",
            f"{CENTRED} w = Where(no, v, one) e = Add(w, tiny) r = Sqrt(e) y = Div(d, r)",
            f"{CENTRED} e = Add(v, gain) r = Sqrt(e) y = Div(d, r)",
        ],
    ),
    "rms_normalisation": (
        [
            "q = Mul(x, x) v = ReduceMean(q, last) e = Add(tiny, v) r = Sqrt(e) i = Div(one, r) "
            "y = Mul(i, x)",
            f"q = Pow(x, two) t = ReduceSum(q, last) v = Mul(t, share) {INVERSE} "
            "g = Mul(gain, i) y = Mul(x, g)",
        ],
        [
            f"q = Mul(x, k) v = ReduceMean(q, last) {INVERSE} y = Mul(x, i)",
            f"q = Mul(k, k) v = ReduceMean(q, last) {INVERSE} y = Mul(x, i)",
            f"q = Pow(x, two) v = ReduceSum(q, last) {INVERSE} y = Mul(x, i)",
            # Each row's statistic lands on a column.
            f"q = Mul(square, square) v = ReduceMean<keepdims=0>(q, last) {INVERSE} "
            "y = Mul(square, i)",
            "q = Mul(x, x) v = ReduceMean(q, last) e = Add(v, deep) r = Sqrt(e) y = Div(x, r)",
        ],
    ),
    "group_normalisation": (
        ["g = Reshape(square, halves) " + GROUPS],
        ["g = Reshape(square, across) " + GROUPS],
    ),
    "shifted_normalisation": (
        [
            f"{CENTRED} {INVERSE} g = Mul(i, gain) l = Mul(x, g) s = Mul(a, g) o = Sub(gain, s) "
            "y = Add(l, o)",
            ROW_SHIFT.format("zero"),
        ],
        [
            ROW_SHIFT.format("one"),
            f"{CENTRED} {INVERSE} g = Mul(i, gain) l = Mul(x, g) s = Mul(a, i) o = Sub(gain, s) "
            "y = Add(l, o)",
        ],
    ),
    "affine_of_groups": ([AFFINE.format("column")], [AFFINE.format("row")]),
    "erf_of_quotient": (["d = Div(x, two) y = Erf(d)"], ["d = Div(x, zero) y = Erf(d)"]),
    "spelled_out_softmax": ([POWERS.format("last")], [POWERS.format("middle")]),
    "shifted_softmax": (
        [SHIFTED.format("square", "last", "low")],
        [SHIFTED.format("square", "middle", "low"), SHIFTED.format("square", "last", "two")],
    ),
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
            GROUPED,
            f"{SCORES} {ARITHMETIC.format('zero')}",
            f"{SCORES} b = Where(keep, s, far) {MASKED.format('w, zero')}",
            f"{SCORES} b = Where(keep, far, s) {MASKED.format('zero, w')}",
            # Keys by queries, with a mask that adds an axis.
            "t = Transpose<perm=[0,2,1]>(x) p = MatMul(k, t) n = Unsqueeze(m, middle) "
            "s = Add(p, n) b = Max(s, low) w = Softmax<axis=2>(b) "
            "z = Transpose<perm=[0,1,3,2]>(w) y = MatMul(z, u)",
        ],
        [
            f"{SCORES} w = Softmax<axis=1>(s) y = MatMul(w, u)",
            f"{SCORES} b = Identity(s) {CLEARED.format('one')}",
            f"{SCORES} b = Mul(s, s) {MIX}",
            f"{SCORES} {ARITHMETIC.format('one')}",
            f"{SCORES} b = Where(keep, far, s) {MASKED.format('w, zero')}",
            f"{SCORES} w = Softmax(s) z = Transpose<perm=[0,2,1]>(w) y = MatMul(z, u)",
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
}


def built(body, rng):
    shapes = {"x": "B, L, 24", "k": "B, L, 24", "u": "B, L, 24", "m": "B, 1, L"}
    shapes["square"] = "6, 6, 6"
    if "length" in body or "apart" in body:
        shapes = {name: shape.replace("L", "19") for name, shape in shapes.items()}
    used = {
        name: shape for name, shape in shapes.items() if f"({name}" in body or f" {name})" in body
    }
    ports = ", ".join(f"float[{shape}] {name}" for name, shape in used.items())
    text = f"g ({ports}) => (float[] y) {{ {body} }}"
    content = model(text, 20, **{k: v for k, v in CONSTANTS.items() if k in body})
    sizes = {name: eval(shape, {"B": 3, "L": 19}) for name, shape in used.items()}
    return content, {name: rng.standard_normal(size, np.float32) for name, size in sizes.items()}


@quick_and_thorough
@each_case(CASES)
def test_spelling(rule, body, applies, thorough, rng):
    check_rewrite(*built(body, rng), rule, applies=applies, thorough=thorough, tolerance=2e-5)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_query_whose_weights_are_all_masked_gives_zeros(queries, rng):
    q, k, v = (rng.standard_normal((2, n, 8), np.float32) for n in (queries, 110, 110))
    keep = np.arange(110) < np.reshape([0, 100], (2, 1, 1))
    runtime = session(
        """g (float[2,Q,8] q, float[2,K,8] k, float[2,K,8] v, bool[2,1,K] keep) => (float[] y) {
        t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) b = Where(keep, s, fill) w = Softmax(b)
        z = Where(keep, w, zero) y = MatMul(z, v) }""",
        fill=np.float32(1),
        zero=np.float32(0),
    )
    powers = np.exp(np.where(keep, np.float64(q) @ k.swapaxes(1, 2), 1))
    (y,) = runtime.run(None, {"q": q, "k": k, "v": v, "keep": keep})
    np.testing.assert_allclose(y, powers / powers.sum(2, keepdims=True) * keep @ v, atol=1e-5)
    assert not y[0].any()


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
