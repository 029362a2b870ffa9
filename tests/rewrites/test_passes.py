"""Dense blocks copy nothing, and squeeze-and-excite scales the weights."""

import numpy as np
from support.helpers import model
from support.rewriting import check_rewrite, each_case, quick_and_thorough
from support.single_node import normal

FILTERS = np.random.default_rng(4).standard_normal((3, 4, 1, 1), np.float32)
PARTS = "a = Neg(x) b = Concat<axis=1>(x, a) c = Abs(b)"
GATE = "m = GlobalMaxPool(x) g = Sigmoid(m)"
CASES = {
    "growing_concatenation": (
        [f"{PARTS} d = Concat<axis=1>(x, a, c) e = Neg(d) y = Concat<axis=1>(x, a, c, e)"],
        [f"{PARTS} y = Concat<axis=1>(x, c, a)"],
    ),
    "gated_weights": (
        [f"{GATE} s = Mul(g, x) y = Conv(s, w)"],
        [f"{GATE} s = Mul(x, g) y = Conv<pads=[1,0,0,0]>(s, w)"],
    ),
}


@quick_and_thorough
@each_case(CASES)
def test_rule(rule, body, applies, thorough, rng):
    text = f"g (float[1, 4, H, 6] x) => (float[] y) {{ {body} }}"
    content = model(text, 21, **({"w": FILTERS} if "Conv" in body else {}))
    feeds = {"x": rng.standard_normal((1, 4, 5, 6), np.float32)}
    check_rewrite(content, feeds, rule, applies=applies, thorough=thorough)


def test_a_rule_whose_replacement_is_refused_leaves_the_graph(rng):
    """The gate gives the one plane its channels, so the weights do not fit that plane alone."""
    text = """g (float[1, 1, 8, 8] x, float[1, 4, 1, 1] g) => (float[] y) {
        s = Mul(x, g) y = Conv(s, w) }"""
    feeds = {"x": normal(rng, 1, 1, 8, 8), "g": normal(rng, 1, 4, 1, 1)}
    check_rewrite(model(text, 21, w=FILTERS), feeds, "gated_weights", applies=False, thorough=False)
