"""Branches, loops and sizes from data run inside one native call, and are planned once."""

import gc
import itertools
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
from support.helpers import model, session
from support.plans import assert_plans_agree

import lanewise as lw
from lanewise.compiler.program import Placement
from lanewise.profiling.recorder import recording
from lanewise.runtime.heap import Heap


def events(runtime, feeds):
    runtime.run(None, feeds)
    with recording(runtime._loaded.settings) as found:
        runtime.run(None, feeds)
    return found


def loop(body, *, before="", after="y = Identity(last)", state="float[] s", scans=""):
    return f"""g (float[T, 4] x, int64 n) => (y) {{ {before or "first = Gather(x, zero)"}
        last{scans and ", rows"} = Loop<body = b (int64 i, bool c, {state}) => (d, t{scans}) {{
            d = Identity(c) {body} }}>(n, "", first) {after} }}"""


def rows_of(count):
    return {"x": np.arange(4 * count, dtype=np.float32).reshape(-1, 4), "n": np.array(count)}


READS = loop(
    "e = SequenceAt(xs, i) t = Add(s, e)",
    before="first = Gather(x, zero) xs = SplitToSequence<keepdims=0>(x)",
)
APPENDS = loop(
    "e = Gather(x, i) t = SequenceInsert(s, e)",
    before="first = SequenceEmpty()",
    after="y = ConcatFromSequence<axis=1, new_axis=1>(last)",
    state="s",
)
GROWS = loop("e = Gather(x, i) t = Concat<axis=0>(s, e)")
SCANS = loop("t = Gather(x, i) r = Add(s, t)", after="y = Identity(rows)", scans=", r")
LOOPS = {
    "reads": (READS, lambda x: x[0] + x.sum(0)),
    "appends": (APPENDS, np.transpose),
    "grows": (GROWS, lambda x: np.append(x[0], x)),
    "scans": (SCANS, lambda x: x + np.vstack([x[:1], x[:-1]])),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_needs_no_plan_for_another_length(name, plans):
    text, expected = LOOPS[name]
    runtime = session(text, zero=0)
    for count in (5, 70, 2, 300):
        (y,) = runtime.run(None, feeds := rows_of(count))
        np.testing.assert_array_equal(y, expected(feeds["x"]), strict=True)
        assert len(plans) <= (8 if count == 5 else 0)
        plans.clear()
    assert all(heap[Heap.HELD] == 0 for heap in runtime._loaded._resources.heaps)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_answers_alike_however_it_is_planned(name):
    assert_plans_agree(model(LOOPS[name][0], zero=0), rows_of(3))


@pytest.mark.parametrize("name", LOOPS)
def test_a_warm_loop_runs_no_python(name):
    runtime, feeds, calls = session(LOOPS[name][0], zero=0), rows_of(50), []
    runtime.run(None, feeds)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    runtime.run(None, feeds)
    sys.setprofile(None)
    assert set(calls) <= {"run", "poll"}


@pytest.mark.parametrize(
    "body",
    [
        "e = Gather(x, i) t = Concat<axis=0>(s, e)",
        "k = Unsqueeze(i, front) e = Gather(first, front) t = ScatterElements(s, k, e)",
    ],
)
def test_a_carried_tensor_is_changed_in_place(body):
    text = loop(body, before="first = Reshape(x, flat)")
    feeds = rows_of(400)
    found = events(session(text, front=[0], flat=[-1]), feeds)
    assert any(out.placement == Placement.REUSED for e in found for out in e.program.outputs)
    assert sum(event.bytes_moved for event in found) < 20 * feeds["x"].nbytes * 2
    np.testing.assert_array_equal(feeds["x"], rows_of(400)["x"])


def test_what_does_not_change_is_computed_before_the_loop():
    runtime = session(loop("w = Softmax(x) e = Gather(w, i) t = Add(s, e)"), zero=0)
    assert sum(event.label.startswith("Softmax") for event in events(runtime, rows_of(9))) == 1


def test_what_does_not_change_is_not_computed_without_iterations():
    runtime = session(loop("e = Gather(x, far) t = Add(s, e)"), zero=0, far=99)
    assert runtime.run(None, rows_of(3) | {"n": np.array(0)})[0].tolist() == [0, 1, 2, 3]


def test_each_arm_is_planned_once(plans):
    nodes = " ".join(
        f"""c{n} = Gather(flags, i{n}) s{n + 1} = If<then_branch = t () => (a{n}) {{
        a{n} = Add(s{n}, s{n}) }},
        else_branch = e () => (b{n}) {{ b{n} = Add(s{n}, one) }}>(c{n})"""
        for n in range(6)
    )
    indices = {f"i{n}": n for n in range(6)}
    runtime = session(f"g (bool[6] flags, int64[2] s0) => (s6) {{ {nodes} }}", one=1, **indices)
    for flags in itertools.product([False, True], repeat=6):
        (y,), expected = runtime.run(None, {"flags": flags, "s0": [1, 2]}), np.array([1, 2])
        for flag in flags:
            expected = expected * 2 if flag else expected + 1
        np.testing.assert_array_equal(y, expected)
    assert len(plans) == 3 * 6


def test_the_order_of_feeds_makes_no_plan(plans):
    runtime = session(
        "g (float[2] a, float[2] b, float[2] c) => (y) { s = Sub(a, b) y = Div(s, c) }"
    )
    for feeds in itertools.permutations({"a": [9, 7], "b": [1, 1], "c": [2, 3]}.items()):
        assert runtime.run(None, dict(feeds))[0].tolist() == [4, 2]
    assert len(plans) == 1


def test_a_warm_start_plans_no_block(tmp_path, plans):
    (path := tmp_path / "loop.onnx").write_bytes(model(APPENDS, zero=0))
    lw.InferenceSession(path).run(None, rows_of(4))
    plans.clear()
    (y,) = lw.InferenceSession(path).run(None, rows_of(9))
    np.testing.assert_array_equal(y, rows_of(9)["x"].T)
    assert not plans


@pytest.mark.parametrize(
    ("before", "body"),
    [
        ("first = SequenceEmpty()", "t = SequenceInsert(s, x)"),
        ("first = Identity(x)", "t = Concat<axis=0>(s, x)"),
        ("first = Cast<to=8>(x)", "t = StringConcat(s, s)"),
    ],
)
def test_the_memory_limit_covers_what_a_loop_grows(before, body):
    content = model(loop(body, before=before, state="s"))
    runtime = lw.InferenceSession(content, lw.SessionOptions(memory_limit=200_000))
    with pytest.raises(lw.LimitError, match=r"node .* the limit is 2\d\d,\d\d\d"):
        runtime.run(None, rows_of(10) | {"n": np.array(1 << 40)})
    assert len(runtime.run(None, rows_of(10) | {"n": np.array(2)})[0]) in (2, 10, 30)


@pytest.mark.parametrize("way", ["terminate", "interrupt"])
def test_a_long_program_without_loops_can_be_stopped(way):
    nodes = " ".join(f"v{n + 1} = MatMul(v{n}, v0)" for n in range(400))
    runtime = session(f"g (float[N, N] v0) => (v400) {{ {nodes} }}")
    small, options = {"v0": np.eye(8, dtype=np.float32)}, lw.RunOptions()
    runtime.run(None, small)
    stop = (
        (setattr, (options, "terminate", True))
        if way == "terminate"
        else (signal.raise_signal, (signal.SIGINT,))
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(lw.LanewiseError if way == "terminate" else KeyboardInterrupt):
        threading.Timer(0.1, *stop).start()
        runtime.run(None, {"v0": np.eye(2000, dtype=np.float32)}, options)  # 6 TFLOP
    signal.signal(signal.SIGINT, previous)
    np.testing.assert_array_equal(runtime.run(None, small)[0], small["v0"])


def test_threads_share_a_model_while_its_blocks_are_planned():
    runtime, wrong = session(GROWS, zero=0), []

    def work(counts):
        for count in counts:
            (y,) = runtime.run(None, feeds := rows_of(count))
            wrong.extend([count] * (not np.array_equal(y, LOOPS["grows"][1](feeds["x"]))))

    threads = [threading.Thread(target=work, args=([n + 1, 500, 3] * 20,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_a_model_with_blocks_is_freed_without_the_collector():
    runtime = session(SCANS, zero=0)
    runtime.run(None, rows_of(3))
    heap = weakref.ref(runtime._loaded._resources.heaps[0])
    gc.collect()
    gc.disable()
    del runtime
    is_freed = heap() is None
    gc.enable()
    assert is_freed


@pytest.mark.parametrize(
    ("body", "shape", "dtype"),
    [
        ("r = Cast<to=7>(s)", (0, 4), np.int64),
        ("e = Gather(x, i) r = Greater(e, s)", (0, 4), np.bool_),
        ("a = Unsqueeze(i, front) b = Add(a, one) r = Slice(x, a, b)", (0, 1, 4), np.float32),
        ("r = NonZero(s)", (0, 1, 0), np.int64),
        (
            "k = ArgMax<keepdims=0>(s) a = Cast<to=6>(s) l = SequenceConstruct(a, a) "
            "m = SequenceInsert(l, a, k) o = SequenceErase(m, k) r = SequenceAt(o, k)",
            (0, 4),
            np.int32,
        ),
    ],
)
def test_scan_outputs_without_iterations_have_the_bodys_shapes(body, shape, dtype):
    text = loop(f"t = Neg(s) {body}", after="y = Identity(rows)", scans=", r")
    content = model(text, zero=0, front=[0], one=[1])
    (y,) = assert_plans_agree(content, rows_of(3) | {"n": np.array(0)})
    assert (y.shape, y.dtype) == (shape, dtype)


def test_a_loop_without_a_count_or_a_condition_obeys_its_body():
    text = """g (float x) => (y) { y = Loop<body = b (int64 i, bool c, float s) => (d, t) {
        t = Add(s, s) d = Less(t, top) }>("", "", x) }"""
    assert session(text, top=np.float32(5)).run(None, {"x": 1.0})[0] == 8


@pytest.mark.parametrize(
    "node",
    [
        "y = RandomUniformLike<seed=1.0>(x)",
        "y = Dropout<seed=1>(x, half, yes)",
        "m = Transpose(x) y = Multinomial<seed=1.0, sample_size=64>(m)",
    ],
)
def test_a_seeded_node_goes_on_with_its_stream_in_a_new_plan(node):
    text = f"g (float[64, N] x) => (y) {{ {node} }}"
    wide, narrow = ({"x": np.ones((64, n), np.float32)} for n in (2, 1))
    first, second = (session(text, half=np.float32(0.5), yes=True) for _ in range(2))
    first.run(None, wide)
    assert not np.array_equal(first.run(None, narrow)[0], second.run(None, narrow)[0])


def test_sequences_as_inputs_and_outputs(plans):
    runtime = session(
        "g (seq(float[]) xs, int64 at) => (y, rest) "
        "{ y = SequenceAt(xs, at) rest = SequenceErase(xs, at) }"
    )
    for count, at in [(5, 1), (9, -2), (4, 0), (30, 17)]:
        xs = [np.full((2, 2 + n), n, np.float32) for n in range(count)]
        y, rest = runtime.run(None, {"xs": xs, "at": at})
        for got, wanted in zip([y, *rest], [xs.pop(at), *xs], strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
    assert len(plans) == 1


def test_a_sequence_of_unlike_shapes_cannot_be_joined():
    runtime = session("g (seq(float[]) xs) => (y) { y = ConcatFromSequence<axis=1>(xs) }")
    with pytest.raises(lw.InvalidInputError, match="item 2 differs from the first along axis 0"):
        runtime.run(
            None, {"xs": [np.ones(shape, np.float32) for shape in [(2, 3), (2, 5), (3, 2)]]}
        )
