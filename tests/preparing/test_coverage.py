"""After `prepare`, no call compiles, whatever its shapes and its way through the model."""

import itertools

import numpy as np
import pytest
from fuzzing import control, graphs
from support.helpers import model, peer
from support.tflite_helpers import T, caller, const, content, graph, op

import lanewise as lw


@pytest.fixture
def prepared(tmp_path, folder):
    def prepare(data, **choices):
        (path := tmp_path / "model").write_bytes(data)
        (result,) = lw.prepare(path, folder, **choices)
        return path, result

    return prepare


@pytest.mark.slow
def test_sizes_that_are_tied_or_all_but_fixed(prepared, no_compiling, rng):
    """Few combinations are valid: the mask is as long as both parts, and a head is 24 wide."""
    text = """g (int32[past, head] old, int32[new, 24] x, int32[total] mask) => (y) {
        both = Concat <axis = 0> (old, x) t = Transpose(both) y = Mul(t, mask) }"""
    path, result = prepared(model(text))
    assert result.gaps == ()
    with no_compiling():
        session = lw.InferenceSession(path)
        for past, new in itertools.product((0, 1, 2, 777), (0, 1, 5)):
            shapes = {"old": (past, 24), "x": (new, 24), "mask": past + new}
            feeds = {name: rng.integers(-9, 9, shape, np.int32) for name, shape in shapes.items()}
            expected = np.concatenate([feeds["old"], feeds["x"]]).T * feeds["mask"]
            np.testing.assert_array_equal(session.run(None, feeds)[0], expected, strict=True)


def test_both_arms_and_every_count_from_data(prepared, no_compiling):
    text = """g (int64[n] x, bool flag) => (y) {
        y = If (flag) <
            then_branch = a () => (found) { at = NonZero(x) found = Gather(x, at) },
            else_branch = b () => (doubled) { doubled = Add(x, x) }> }"""
    path, _ = prepared(model(text))
    with no_compiling():
        session = lw.InferenceSession(path)
        for items in ([], [0], [3], [0, 0], [0, 4], [5, 0, 6], [*range(900)]):
            x = np.array(items, np.int64)
            for flag, expected in ((True, x[x != 0][None]), (False, 2 * x)):
                (y,) = session.run(None, {"x": x, "flag": np.array(flag)})
                np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.slow
def test_every_count_from_data_at_the_smallest_sizes(prepared, no_compiling):
    text = """g (int64[n, m] x, bool[m] keep) => (y) {
        kept = Compress <axis = 1> (x, keep) y = Add(kept, kept) }"""
    path, _ = prepared(model(text))
    with no_compiling():
        session = lw.InferenceSession(path)
        for n, m, count in itertools.product(range(3), repeat=3):
            x, keep = np.arange(n * m).reshape(n, m), np.arange(m) < count
            (y,) = session.run(None, {"x": x, "keep": keep})
            np.testing.assert_array_equal(y, 2 * x[:, keep], strict=True)


def test_a_class_whose_constants_fail_to_fold_is_left_out(prepared, no_compiling):
    text = """g (float[n] x) => (y) {
        shape = Shape(x) ones = ConstantOfShape <value = float[1] {1}> (shape)
        at = CumSum(one, zero) second = Gather(ones, at) y = Add(x, second) }"""
    path, _ = prepared(model(text, one=np.array([1]), zero=np.array(0)))
    with no_compiling():
        (y,) = lw.InferenceSession(path).run(None, {"x": np.float32([0, 1])})
    assert y.tolist() == [1, 2]


def test_a_size_of_1_needs_a_program_only_as_a_batch(prepared, no_compiling, rng):
    text = """g (int32[n, 2, h, w] x) => (y) {
        zero = Constant <value_ints = [0, 0]> () end = Shape <start = 2> (x)
        axes = Constant <value_ints = [2, 3]> () two = Constant <value_ints = [2, 2]> ()
        half = Slice(x, zero, end, axes, two) y = Add(half, half) }"""
    path, result = prepared(model(text))
    assert result.programs <= 3 * 2 * 2  # a batch of 0, 1 or more, and sides of 0 or more
    with no_compiling():
        session = lw.InferenceSession(path)
        for n, h, w in itertools.product((5, 1, 0), (7, 1, 2, 3, 0), (6, 1, 2, 0)):
            x = rng.integers(-9, 9, (n, 2, h, w), np.int32)
            (y,) = session.run(None, {"x": x})
            np.testing.assert_array_equal(y, 2 * x[..., ::2, ::2], strict=True)


def test_an_arm_ignores_the_shapes_of_inputs_that_it_does_not_read(prepared, no_compiling):
    """A merged decoder's first call has a past of any size, whatever its axes are called."""
    text = """g (int64[n] x, int64[n] past, bool cached) => (y) {
        y = If (cached) <
            then_branch = a () => (sum) { sum = Add(x, past) },
            else_branch = b () => (doubled) { doubled = Add(x, x) }> }"""
    path, _ = prepared(model(text))
    with no_compiling():
        session, x = lw.InferenceSession(path), np.arange(5)
        for past, cached, expected in ((x[:0], False, 2), (x[:1], False, 2), (2 * x, True, 3)):
            (y,) = session.run(None, {"x": x, "past": past, "cached": np.array(cached)})
            np.testing.assert_array_equal(y, expected * x, strict=True)


@pytest.mark.slow
def test_sequences_as_inputs(prepared, no_compiling):
    text = """g (seq(int64[n, 3]) rows, int64[m, 3] x) => (y, count) {
        every = SequenceInsert(rows, x) y = ConcatFromSequence <axis = 0> (every)
        count = SequenceLength(rows) }"""
    path, result = prepared(model(text))
    assert result.gaps == ()
    with no_compiling():
        session, x = lw.InferenceSession(path), np.arange(60).reshape(20, 3)
        for lengths, last in itertools.product(([], [0], [1], [4, 1, 0, 9], [2] * 70), (0, 1, 5)):
            rows = [x[:n] + n for n in lengths]
            y, count = session.run(None, {"rows": rows, "x": x[:last]})
            np.testing.assert_array_equal(y, np.concatenate([*rows, x[:last]]), strict=True)
            assert count == len(rows)


@pytest.mark.slow
def test_a_whole_chat(prepared, no_compiling, rng):
    text = """g (float[b, 4, new, 8] q, float[b, 2, new, 8] k, float[b, 2, past, 8] old_k,
        float[b, 2, past, 8] old_v) => (y, keys, values) {
        v = Neg(k) y, keys, values = Attention(q, k, v, "", old_k, old_v) }"""
    path, result = prepared(data := model(text))
    assert result.gaps == ()
    session, theirs = lw.InferenceSession(path), peer(data)
    for batch, turns in ((1, (1, 1, 70, 1)), (3, (1, 5, 1)), (1, (90, 2)), (2, (2, 1))):
        past = [np.zeros((batch, 2, 0, 8), "f")] * 2
        for new in turns:
            q, k = (rng.standard_normal((batch, heads, new, 8), "f") for heads in (4, 2))
            feeds = {"q": q, "k": k, "old_k": past[0], "old_v": past[1]}
            with no_compiling():
                y, *past = session.run(None, feeds)
            for pair in zip([y, *past], theirs.run(None, feeds), strict=True):
                np.testing.assert_allclose(*pair, atol=1e-5)


def test_some_outputs_in_any_order_and_declared_sizes(prepared, no_compiling):
    text = "g (int32[n] x, int32[m] at) => (a, b) { a = Neg(x) b = Gather(x, at) }"
    path, _ = prepared(model(text), dimensions={"m": 1}, exact=True)
    x, options = np.int32([4, 5, 6]), lw.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    with no_compiling():
        session, fixed = lw.InferenceSession(path), lw.InferenceSession(path.read_bytes(), options)
        for each in (session, fixed):
            answers = each.run(["b", "a"], {"x": x, "at": np.int32([2])})
            assert [answer.tolist() for answer in answers] == [[6], [-4, -5, -6]]
        binding, negated = session.io_binding(), np.zeros(3, np.int32)
        binding.bind_cpu_input("x", x)
        binding.bind_cpu_input("at", np.int32([1]))
        binding.bind_output("b")
        binding.bind_ortvalue_output("a", lw.OrtValue.ortvalue_from_numpy(negated))
        session.run_with_iobinding(binding)
        assert (binding.copy_outputs_to_cpu()[0].tolist(), negated.tolist()) == ([5], [-4, -5, -6])
        with pytest.raises(lw.InvalidInputError, match="must have length 3"):
            fixed.run(None, {"x": x[:2], "at": np.int32([0])})
        with pytest.raises(AssertionError, match="compiles"):
            session.run(None, {"x": x, "at": np.int32([0, 1])})
    # An output that is not fetched cannot fail the call.
    assert session.run(["a"], {"x": x, "at": np.int32([99])})[0].tolist() == [-4, -5, -6]


def test_an_interpreter_with_any_batch_and_signature(prepared, no_compiling):
    w = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
    x, y = (T("float32", (1, n), fields={"shape_signature": [-1, n]}) for n in (4, 3))
    dense = graph(op("FULLY_CONNECTED", [x, const(w, "float32")], y, "FullyConnected"))
    path, _ = prepared(content(dense, graph(op("NEG", [T("int32", (2,))], T("int32", (2,))))))
    with no_compiling():
        interpreter = lw.Interpreter(path)
        for batch in (1, 3, 9, 0, 4, 1):
            rows = np.arange(4 * batch, dtype=np.float32).reshape(batch, 4)
            interpreter.resize_tensor_input(0, rows.shape)
            np.testing.assert_array_equal(caller(interpreter)([rows])[0], rows @ w.T)
        negated = interpreter.get_signature_runner("graph1")(i0=np.int32([1, -2]))
        assert negated["o0"].tolist() == [-1, 2]


def test_strings_that_planning_makes_are_kept(prepared, no_compiling):
    text = """g (bool[2] first) => (string[2] y) {
        a = Constant <value_strings = ["x", "y"]> ()
        b = StringConcat(a, a) y = Where(first, a, b) }"""
    path, _ = prepared(model(text))
    with no_compiling():
        (y,) = lw.InferenceSession(path).run(None, {"first": np.array([True, False])})
    assert y.tolist() == ["x", "yy"]


@pytest.mark.slow
def test_what_cannot_be_covered_is_said(prepared):
    text = "g (string[2] x) => (y) { y = StringConcat(x, x) }"
    path, result = prepared(model(text))
    assert result.gaps == ('each process plans the part before StringConcat node "y"',)
    assert lw.InferenceSession(path).run(None, {"x": ["a", "b"]})[0].tolist() == ["aa", "bb"]


@pytest.mark.slow
@pytest.mark.parametrize("number", range(4))
def test_random_graphs(number, prepared, no_compiling):
    data, runs = graphs.generate(number)
    path, result = prepared(data)
    assert result.gaps == ()
    session, theirs = lw.InferenceSession(path), peer(data, optimise=False)
    for feeds in runs[:3]:  # the peer refuses many empty tensors
        with no_compiling():
            answers = session.run(None, feeds)
        for ours, expected in zip(answers, theirs.run(None, feeds), strict=True):
            np.testing.assert_array_equal(ours, expected, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 1, 2, 3, 9, 26, 105])
def test_random_control_flow(number, prepared, no_compiling, rng):
    text, visible, action = control._Generator(number).nodes(["x", "w"], 1, 2)
    source = f"g (int64[N] x, int64[3] w) => ({visible[-1]}) {{ {text} }}"
    path, _ = prepared(model(source, 21, **control.CONSTANTS))
    session = lw.InferenceSession(path)
    for length in (4, 0, 5, 1, 9):
        values = {"x": rng.integers(0, 7, length), "w": rng.integers(0, 7, 3)}
        with no_compiling():
            (answer,) = session.run(None, values)
        action(values)
        assert answer.tolist() == values[visible[-1]].tolist()
