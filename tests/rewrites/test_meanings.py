"""The rules that apply even where nothing is optimised."""

import numpy as np
import pytest
from support.helpers import model
from support.plans import assert_plans_agree

ATAN2 = """q = Div(im, re) a = Atan(q) up = Add(a, pi) down = Sub(a, pi) above = Greater(im, zero)
    left = Less(re, zero) turned = Where(above, up, down) y = Where(left, turned, a)"""
NUMBERS = {"pi": np.float32(np.pi), "zero": np.float32(0), "first": 0, "second": 1}


def test_the_phase_of_a_spectrum_is_atan2s(rng):
    text = f"""g (float[N, 8, 1] x) => (float[] y) {{ s = DFT<onesided=1>(x)
        t = Transpose<perm=[2,0,1]>(s) re = Gather(t, first) im = Gather(t, second) {ATAN2} }}"""
    x = rng.standard_normal((6, 8, 1), np.float32)
    x[0], x[1, :, 0] = 0, -np.arange(1, 9)
    (y,) = assert_plans_agree(model(text, 20, **NUMBERS), {"x": x})
    np.testing.assert_allclose(y, np.angle(np.fft.rfft(np.float64(x[..., 0]))), atol=1e-5)


def test_the_same_nodes_on_other_data_mean_what_they_say():
    text = f"g (float[N] im, float[N] re) => (float[] y) {{ {ATAN2} }}"
    feeds = {"im": np.float32([0, 0, 1]), "re": np.float32([-1, 0, -1])}
    (y,) = assert_plans_agree(model(text, 20, **NUMBERS), feeds)
    np.testing.assert_allclose(y, [-np.pi, np.nan, 0.75 * np.pi], rtol=1e-6)


NORM = "r = Sqrt(t) y = Div(x, r)"
BRANCH = "b () => (float16[] {0}) {{ {0}r = Sqrt(t) {0} = Div(x, {0}r) }}"


@pytest.mark.parametrize(
    "body",
    [
        f"s = Mul(x, x) t = ReduceSum(s) {NORM}",
        f"s = MatMul(x, x) u = Unsqueeze(s, axes) t = Concat<axis=0>(u) {NORM}",
        "s = Mul(x, x) t = ReduceSum(s) f = Cast<to=1>(t) g = Sqrt(f) r = Cast<to=10>(g) "
        "y = Div(x, r)",
        # Where one program ends and the next begins
        "s = Mul(x, x) t = ReduceSum(s) p = NonZero(x) i = Squeeze(p, axes) v = Gather(x, i) "
        "r = Sqrt(t) y = Div(v, r)",
        "s = Mul(x, x) t = ReduceSum(s) m = ReduceMax(x) c = Less(m, t) "
        f"y = If<then_branch = {BRANCH.format('a')}, else_branch = {BRANCH.format('b')}>(c)",
    ],
)
def test_float16_does_not_overflow_between_operators(body):
    content = model(f"g (float16[N] x) => (float16[] y) {{ {body} }}", 20, axes=[0])
    (y,) = assert_plans_agree(content, {"x": np.full(768, 10, np.float16)})
    np.testing.assert_array_equal(y, np.full(768, 768**-0.5, np.float16), strict=True)


def test_a_cast_and_an_output_round_to_float16():
    text = """g (float16[N] x) => (float16[] s, float[] wide, float[] narrow) { s = Mul(x, x)
        wide = Cast<to=1>(s) rounded = Cast<to=10>(wide) narrow = Cast<to=1>(rounded) }"""
    s, wide, narrow = assert_plans_agree(model(text, 20), {"x": np.float16([300, 47])})
    assert [s.tolist(), wide.tolist(), narrow.tolist()] == [
        [np.inf, 2208],
        [9e4, 2209],
        [np.inf, 2208],
    ]
