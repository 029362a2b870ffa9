"""Loops, sequences, strings and random operators, through sessions."""

import threading

import numpy as np
import pytest
from support.helpers import model, peer, session

import lanewise as lw

COLLATZ = """g (int64 limit, bool go, int64 start) => (int64 last, int64[?] path) {
    one = Constant<value_int = 1>()
    two = Add(one, one)
    last, path = Loop(limit, go, start) <body = b (int64 i, bool c, int64 n)
        => (bool more, int64 next, int64 seen) {
        rest = Mod(n, two)
        odd = Equal(rest, one)
        next = If(odd) <
            then_branch = t () => (int64 r) { r = Sum(n, n, n, one) },
            else_branch = e () => (int64 r) { r = Div(n, two) }>
        more = Greater(next, one)
        seen = Identity(n)
    }>
}"""


@pytest.mark.parametrize(
    ("limit", "go", "last", "path"),
    [
        (99, True, 1, [6, 3, 10, 5, 16, 8, 4, 2]),
        (2, True, 10, [6, 3]),
        (0, True, 6, []),
        (9, False, 6, []),
    ],
)
def test_a_loop_with_a_branch_and_captured_values(limit, go, last, path):
    got = session(COLLATZ).run(None, {"limit": limit, "go": go, "start": 6})
    assert (got[0].tolist(), got[1].tolist(), got[1].dtype) == (last, path, np.int64)


def test_an_endless_loop_can_be_terminated():
    endless = session("""g (float x) => (float y) {
        y = Loop("", "", x) <body = b (int64 i, bool c, float v) => (bool d, float w) {
            d = Identity(c)
            w = Add(v, x)
        }>
    }""")
    options = lw.RunOptions()
    threading.Timer(0.3, setattr, (options, "terminate", True)).start()
    with pytest.raises(lw.LanewiseError, match="terminate"):
        endless.run(None, {"x": 1.0}, options)


def test_a_scan_output_may_not_change_its_shape():
    growing = session("""g (int64 n, float[1] x) => (float[?] y, float[?, ?] all) {
        y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[?] v)
            => (bool d, float[?] w, float[?] s) {
            d = Identity(c)
            w = Concat<axis = 0>(v, v)
            s = Identity(w)
        }>
    }""")
    with pytest.raises(lw.LanewiseError, match=r"Loop node .* changes between iterations"):
        growing.run(None, {"n": 2, "x": [1.0]})


def test_scan_with_axes_and_directions(rng):
    content = model("""g (float[3] s, float[3, n] x, float[3] w) => (float[3] t, float[3, n] y) {
        t, y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_output_axes = [1],
            scan_input_directions = [1], scan_output_directions = [1],
            body = b (float[3] a, float[3] v) => (float[3] c, float[3] o) {
            c = Add(a, v)
            o = Mul(c, w)
        }>
    }""")
    feeds = {n: rng.random(s, np.float32) for n, s in (("s", 3), ("x", (3, 5)), ("w", 3))}
    got, expected = lw.InferenceSession(content).run(None, feeds), peer(content).run(None, feeds)
    for pair in zip(got, expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def test_sequences():
    edited = session("""g (float[n] x, int64 at) => (float[?] y, int64 count) {
        two = Constant<value_int = 2>()
        parts = SplitToSequence(x, two)
        moved = SequenceAt(parts, at)
        fewer = SequenceErase(parts, at)
        all = SequenceInsert(fewer, moved)
        y = ConcatFromSequence<axis = 0>(all)
        count = SequenceLength(all)
    }""")
    y, count = edited.run(None, {"x": [0, 1, 2, 3, 4], "at": -3})
    assert (y.tolist(), count) == ([2, 3, 4, 0, 1], 3)
    with pytest.raises(lw.LanewiseError, match="position 3 is out of range"):
        edited.run(None, {"x": [0, 1, 2, 3, 4], "at": 3})


def test_a_sequence_in_place_of_a_tensor_is_refused():
    with pytest.raises(lw.LanewiseError, match="Relu node"):
        text = "g (float[2] x) => (float[2] y) { s = SequenceConstruct(x) y = Relu(s) }"
        session(text).run(None, {"x": [1, 2]})


def test_strings_pass_through_compiled_operators():
    labelled = session("""g (string[n] x, int64[m] i) => (string[?] y, bool[n] known) {
        labels = Constant<value_strings = ["né", "yes"]>()
        seven = Constant<value_ints = [7]>()
        number = Cast<to = 8>(seven)
        all = Concat<axis = 0>(labels, x, number)
        pads = Constant<value_ints = [0, 1]>()
        padded = Pad(all, pads)
        y = Gather(padded, i)
        yes = Constant<value_string = "yes">()
        known = Equal(x, yes)
    }""")
    for word in ("日本\0", "other"):
        y, known = labelled.run(None, {"x": np.array([word, "yes"], object), "i": [2, 0, 4, 5]})
        assert (y.tolist(), known.tolist()) == ([word, "né", "7", ""], [False, True])


def test_strings_and_numbers_convert_both_ways():
    there_and_back = session("""g (float[n] x, string[m] s)
        => (string[n] t, float[n] y, int64[m] i) {
        t = Cast<to = 8>(x)
        y = Cast<to = 1>(t)
        i = Cast<to = 7>(s)
    }""")
    x = np.float32([0.1, -1e30, np.inf, np.nan])
    t, y, i = there_and_back.run(None, {"x": x, "s": ["9007199254740993", "-2.5"]})
    assert (t.tolist(), i.tolist()) == (["0.1", "-1e+30", "INF", "NaN"], [2**53 + 1, -2])
    np.testing.assert_array_equal(y, x)
    with pytest.raises(lw.InvalidInputError, match='"ten" is not a number'):
        there_and_back.run(None, {"x": x, "s": ["ten"]})


def test_random_operators_follow_their_distributions_and_seeds():
    text = """g (float[n] p, float[1, 2] logits)
        => (float[n] a, float[?] b, float[n] c, int32[1, ?] d) {
        a = RandomNormalLike<mean = 3.0, scale = 2.0, seed = 1.0>(p)
        b = RandomUniform<shape = [40000], low = -1.0, high = 5.0, seed = 2.0>()
        c = Bernoulli<seed = 3.0>(p)
        d = Multinomial<sample_size = 40000, seed = 4.0>(logits)
    }"""
    feeds = {"p": np.full(40000, 0.2, np.float32), "logits": np.log(np.float32([[1, 3]]))}
    sampler = session(text)
    first = a, b, c, d = sampler.run(None, feeds)
    moments = [a.mean(), a.std(), b.min(), b.max(), b.mean(), c.mean(), d.mean()]
    np.testing.assert_allclose(moments, [3, 2, -1, 5, 2, 0.2, 0.75], rtol=0.03)
    runs = zip(first, sampler.run(None, feeds), session(text).run(None, feeds), strict=True)
    for once, again, anew in runs:
        assert np.array_equal(once, anew) and not np.array_equal(once, again)


@pytest.mark.parametrize("node", ["y = Add(x, x)", "y = EyeLike(x)", "y = CumSum(x, zero)"])
def test_strings_are_not_numbers(node):
    with pytest.raises(lw.LanewiseError, match="string"):
        text = f"g (string[1, 1] x) => (string[1, 1] y) {{ {node} }}"
        session(text, zero=0).run(None, {"x": [["a"]]})
