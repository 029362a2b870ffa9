"""What exporters spell out in a language model's layers."""

import numpy as np
import pytest
from support.helpers import model
from support.rewriting import check_rewrite, steps, weight_bytes
from support.single_node import codes, normal

REPEATS = {
    "expanded": "{x}5 = Unsqueeze({x}, two) {x}6 = Expand({x}5, thrice) {x}r = Reshape({x}6, six)",
    "tiled": "{x}5 = Unsqueeze({x}, two) {x}6 = Tile({x}5, thrice) {x}r = Reshape({x}6, six)",
    "in turn": "{x}5 = Unsqueeze({x}, one) {x}6 = Expand({x}5, turns) {x}r = Reshape({x}6, six)",
}


def layer(keys="expanded", values="expanded", early="", operator=""):
    constants = {"one": [1], "two": [2], "six": [0, 6, -1, 8]}
    constants |= {"thrice": [1, 1, 3, 1, 1], "turns": [1, 3, 1, 1, 1]}
    spelled = """kt = Transpose<perm = [0, 1, 3, 2]>(kr) s = MatMul(q, kt) t = Add(s, bias)
        p = Softmax(t) y = MatMul(p, vr)"""
    text = f"""g (float[B,6,N,8] q, float[B,2,N,8] nk, float[B,2,N,8] nv, float[B,2,P,8] pk,
                  float[B,2,P,8] pv, float[B,1,N,1] bias) => (y, k, v, other) {{
        k = Concat<axis = 2>(pk, nk) v = Concat<axis = -2>(pv, nv)
        {early and "other = Neg(k)"}
        {REPEATS[keys].format(x="k")} {REPEATS[values].format(x="v")}
        {f"y = {operator}(q, kr, vr)" if operator else spelled}
        {"" if early else "other = Neg(k)"} }}"""
    return model(text, **{name: np.int64(value) for name, value in constants.items()})


def layer_feeds(rng, batch=2, new=3):
    shapes = {"q": (6, new, 8), "bias": (1, new, 1)}
    shapes |= dict.fromkeys(("nk", "nv"), (2, new, 8)) | dict.fromkeys(("pk", "pv"), (2, 5, 8))
    return {name: normal(rng, batch, *shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("rule", "choices", "applies"),
    [
        ("grouped_heads", {"keys": "tiled", "values": "tiled"}, True),
        ("grouped_heads", {"keys": "in turn", "values": "in turn"}, True),
        ("grouped_heads", {"keys": "in turn"}, False),
        ("grouped_heads_of_operator", {"operator": "Attention", "keys": "in turn"}, False),
        ("growing_cache", {"operator": "Attention"}, True),
        ("growing_cache", {"operator": "Attention<is_causal = 1>"}, False),
        ("growing_cache", {}, True),
        ("growing_cache", {"early": "yes"}, False),
    ],
)
def test_attention_on_a_cache(rule, choices, applies, thorough, rng):
    check_rewrite(layer(**choices), layer_feeds(rng), rule, thorough=thorough, applies=applies)


def test_one_token_needs_no_step_that_copies_the_past(rng):
    feeds = layer_feeds(rng, batch=1, new=1)
    check_rewrite(layer(), feeds, "growing_cache", thorough=False)
    assert steps(layer(), feeds) == 4  # the new key and value, attention, and `other`


@pytest.mark.parametrize(("level", "applies"), [(0, True), (1, False)])
def test_packed_products_of_one_input(level, applies, rng):
    product = "com.microsoft.MatMulNBits<K = 64, block_size = 32"
    text = f"""g (float[N,64] x) => (y, z) {{
        a = {product}, N = 20, accuracy_level = 0>(x, b, s, p) y = Sigmoid(a)
        z = {product}, N = 7, accuracy_level = {level}>(x, c, t, o) }}"""
    weights = {
        name: made
        for names, width in (("bsp", 20), ("cto", 7))
        for name, made in zip(
            names,
            (
                codes(rng, np.uint8, width, 2, 16),
                normal(rng, width * 2) / 8,
                codes(rng, np.uint8, width),
            ),
            strict=True,
        )
    }
    feeds, rule = {"x": normal(rng, 3, 64)}, "packed_products_of_one_input"
    check_rewrite(
        model(text, **weights), feeds, rule, thorough=False, applies=applies, tolerance=1e-4
    )


@pytest.mark.slow
def test_a_packed_table_that_embeds_and_scores_is_held_once(rng):
    text = """g (int64[B,N] ids) => (x, y) {
        rows = Reshape(table, flat)
        x = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 32>(rows, ids, s)
        y = com.microsoft.MatMulNBits<K = 64, N = 500, block_size = 32>(x, table, s) }"""
    table, scales = (
        codes(rng, np.uint8, 500, 2, 16),
        np.float32(np.float16(normal(rng, 500, 2) / 8)),
    )
    content = model(text, table=table, s=scales, flat=np.int64([500, 32]))
    feeds = {"ids": np.int64([[0, 499, -1], [64, 63, -437]])}
    check_rewrite(content, feeds, "tied_packed_table", thorough=False, tolerance=1e-4)
    assert weight_bytes(content, feeds) < 1.5 * table.nbytes
