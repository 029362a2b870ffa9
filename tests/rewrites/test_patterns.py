"""Spelled-out operators become one kernel, and keep their answers."""

import numpy as np
import pytest
from support.helpers import model, peer

from lanewise.formats import files
from lanewise.runtime.runner import Resources, Runner
from lanewise.runtime.settings import Settings

CONSTANTS = {
    "one": np.float32(1),
    "two": np.float32(2),
    "zero": np.float32(0),
    "tiny": np.float32(1e-5),
    "low": np.finfo(np.float32).min,
    "last": np.array([-1]),
    "three": np.array([3]),
    "classes": np.arange(7, dtype=np.float32),
    "table": np.arange(35, dtype=np.float32).reshape(7, 5),
}
SCORES = "t = Transpose<perm=[0,2,1]>(x) p = MatMul(x, t) s = Div(p, two) keep = Greater(m, zero)"
CASES = {
    "layer norm": (
        "a = ReduceMean(x, last) d = Sub(x, a) q = Pow(d, two) v = ReduceMean(q, last) "
        "e = Add(v, tiny) r = Sqrt(e) y = Div(d, r)",
        1,
    ),
    "rms norm": (
        "q = Mul(x, x) v = ReduceMean(q, last) e = Add(tiny, v) r = Sqrt(e) i = Div(one, r) "
        "y = Mul(i, x)",
        1,
    ),
    "attention": (f"{SCORES} b = Add(m, s) w = Softmax(b) y = MatMul(w, x)", 1),
    "masked attention": (
        f"{SCORES} b = Where(keep, s, low) w = Softmax(b) n = IsNaN(w) z = Where(n, zero, w) "
        "y = MatMul(z, x)",
        2,
    ),
    "attention over another axis": (f"{SCORES} w = Softmax<axis=1>(s) y = MatMul(w, x)", None),
    "one-hot product": (
        "r = Round(x) u = Unsqueeze(r, last) e = Equal(u, classes) h = Cast<to=1>(e) "
        "y = MatMul(h, table)",
        2,
    ),
    "best of softmax": ("l = LogSoftmax(x) y, i = TopK(l, three)", None),
}


@pytest.mark.parametrize("name", CASES)
def test_pattern(name, rng):
    body, most_steps = CASES[name]
    text = f"g (float[B, L, 24] x, float[B, 1, L] m) => (float[] y) {{ {body} }}"
    content = model(text, 20, **{k: v for k, v in CONSTANTS.items() if k in body})
    loaded = files.load(content)
    runner = Runner(loaded.graph, Resources(loaded, Settings()))
    x, m = (rng.standard_normal(shape, np.float32) for shape in [(3, 50, 24), (3, 1, 50)])
    (expected,) = peer(content).run(None, {"x": x, "m": m})
    np.testing.assert_allclose(runner.run(x, m)[0], expected, rtol=1e-5, atol=1e-5)
    (function,) = runner.functions.values()
    steps = function.programs[0][2].steps
    assert most_steps is None or len(steps) <= most_steps
    assert not any(step.label.startswith("LogSoftmax") for step in steps)
