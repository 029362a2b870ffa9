"""A Slice or a Gather moves up, so that only what is read is computed."""

import numpy as np
import pytest
from support.helpers import model
from support.rewriting import check_rewrite, flops, loaded, quick_and_thorough

_rng = np.random.default_rng(2)
CONSTANTS = {
    **{name: _rng.normal(0, 0.2, (32, 32)).astype(np.float32) for name in ("wq", "wk", "wv", "wo")},
    "packed": _rng.normal(0, 0.2, (32, 96)).astype(np.float32),
    "biases": _rng.normal(0, 0.2, 96).astype(np.float32),
    "gain": _rng.normal(1, 0.1, 32).astype(np.float32),
    "heads": np.array([0, 0, 2, 16]),
    "joined": np.array([0, 0, 32]),
    "first": np.array(0),
    "final": np.array(-1),
    "one": np.array([1]),
    "end": np.array([1 << 62]),
    "two": np.array([2]),
}
LAYER = """
    q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
    q4 = Reshape(q, heads) k4 = Reshape(k, heads) v4 = Reshape(v, heads)
    qt = Transpose<perm=[0,2,1,3]>(q4) kt = Transpose<perm=[0,2,3,1]>(k4)
    vt = Transpose<perm=[0,2,1,3]>(v4)
    s = MatMul(qt, kt) b = Add(s, mask) w = Softmax(b) a = MatMul(w, vt)
    at = Transpose<perm=[0,2,1,3]>(a) j = Reshape(at, joined) r = Add(j, x)
    n = LayerNormalization(r, gain) f = MatMul(n, wo) g = Gelu(f) o = Add(g, n)
"""


def built(ending, rng, length=9):
    ports = "float[B, L, 32] x, float[L, L] mask, int64[2] picks"
    text = f"g ({ports}) => (float[] y) {{ {LAYER} {ending} }}"
    feeds = {
        "x": rng.standard_normal((2, length, 32), np.float32),
        "mask": rng.standard_normal((length, length), np.float32),
        "picks": np.array([0, -1]),
    }
    return model(text, 20, **{k: v for k, v in CONSTANTS.items() if k in text}), feeds


@pytest.mark.parametrize(
    ("ending", "applies"),
    [
        ("y = Gather<axis=1>(o, first)", True),
        ("h = LayerNormalization(o, gain) y = Gather<axis=1>(h, final)", True),
        ("y = Slice(o, one, end, one, two)", True),
        ("y = Gather<axis=1>(o, picks)", True),
        ("y = Gather<axis=2>(o, first)", False),
        ("h = Softmax<axis=1>(o) y = Gather<axis=1>(h, first)", False),
        ("h = LayerNormalization<axis=1>(o, gain) y = Gather<axis=1>(h, first)", False),
        ("h = Gather<axis=1>(o, one) y = Add(h, o)", False),
    ],
)
@quick_and_thorough
def test_selection(ending, applies, thorough, rng):
    content, feeds = built(ending, rng)
    # onnxruntime wants a scale for the whole row.
    plain = loaded(content, optimise=False).run(None, feeds) if "1>(o, gain)" in ending else None
    how = {"applies": applies, "thorough": thorough, "expected": plain, "lengths": (1, 2)}
    check_rewrite(content, feeds, "selected_earlier", tolerance=1e-4, **how)


PACKED = "com.microsoft.Attention<num_heads=2{}>(x, packed, biases, {})"
SPLIT = "com.microsoft.MultiHeadAttention<num_heads=2{}>(q, x, x, biases, {})"


@quick_and_thorough
@pytest.mark.parametrize(
    ("mixing", "applies"),
    [
        (PACKED.format("", "keys"), True),
        (PACKED.format(", unidirectional=1", "keys"), False),
        (PACKED.format("", "pairs"), False),
        (SPLIT.format("", "pairs"), True),
        (SPLIT.format(", unidirectional=1", "keys"), False),
    ],
)
def test_a_layer_that_onnxruntime_has_optimised(mixing, applies, thorough, rng):
    text = f"""g (float[B, L, 32] x, int32[B, L] keys, int32[B, L, L] pairs) => (float[] y) {{
        q = MatMul(x, wq) a = {mixing} p = MatMul(a, wo)
        n = com.microsoft.SkipLayerNormalization(p, x, gain, gain)
        y = Gather<axis=1>(n, final) }}"""
    content = model(text, 20, **{k: v for k, v in CONSTANTS.items() if k in text})
    feeds = {
        "x": rng.standard_normal((2, 40, 32), np.float32),
        "keys": rng.integers(0, 2, (2, 40), np.int32),
        "pairs": rng.integers(0, 2, (2, 40, 40), np.int32),
    }
    rule = "selected_queries" if "packed" in mixing else "selected_earlier"
    how = {"applies": applies or "packed" not in mixing, "thorough": thorough, "lengths": (1, 2)}
    check_rewrite(content, feeds, rule, tolerance=1e-4, **how)
    keys_and_values = 2 * 2 * feeds["x"].size * 32
    assert (flops(content, feeds) < 1.1 * keys_and_values) == applies


def test_only_keys_and_values_are_computed_for_every_token(rng):
    content, feeds = built("y = Gather<axis=1>(o, first)", rng, length=200)
    keys_and_values = 2 * 2 * feeds["x"].size * 32
    assert keys_and_values < flops(content, feeds) < 1.1 * keys_and_values
