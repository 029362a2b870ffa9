"""Past a limit, the refusal comes before the allocation. Below it, large things work."""

import signal
import sys
import threading

import numpy as np
import onnx
import pytest
from support.helpers import evaluate, model, session
from support.processes import in_new_process

import lanewise as lw
from lanewise.dtypes import FLOAT32
from lanewise.graph.operands import mutable
from lanewise.graph.plan import empty, launch
from lanewise.jit import scratch
from lanewise.runtime import settings

HUGE = np.array([1 << 20, 1 << 20])
TOO_MUCH = {
    "an output": ("y = Expand(x, huge)", "bytes of memory"),
    "a temporary": ("e = Expand(x, huge) c = CumSum(e, zero) y = ReduceMax(c)", "bytes of memory"),
    "a folded constant": (
        "c = ConstantOfShape(huge) s = CumSum(c, zero) m = ReduceMax(s) i = Cast <to = 7> (m)"
        " y = Range(zero, i, i)",
        "bytes of memory",
    ),
    "packed weights": (
        "w = ConstantOfShape(huge) e = Expand(x, row) y = MatMul(e, w)",
        "bytes of memory",
    ),
    "a view": ("e = Expand(x, vast) y = ReduceMax(e)", "elements"),
    "an empty output": ("y = Expand(x, hollow)", "elements"),
    "a shape": ("s = Expand(zero, row) y = Reshape(x, s)", "decides a shape"),
    "samples": (
        "e = Expand(x, many) y = Multinomial <sample_size = 2000000000> (e)",
        "bytes of memory",
    ),
    "rank": ("y = Reshape(x, ones)", "rank 33"),
}


def refusal(case):
    constants = {"huge": HUGE, "row": HUGE[:1], "zero": 0, "ones": np.ones(33, np.int64)}
    constants |= {"vast": HUGE << 10, "many": [1000, 2], "hollow": np.array([0, 1 << 62, 1 << 62])}
    text = f"g (float[1] x) => (y) {{ {TOO_MUCH[case][0]} }}"
    try:
        session(text, **constants).run(None, {"x": np.ones(1, np.float32)})
    except lw.LimitError as error:
        return str(error)
    return "it ran"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_refusals_come_before_the_allocation():
    script = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
print(*map(refusal, TOO_MUCH), sep="\\n")
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    *messages, kilobytes = in_new_process(__name__, script).splitlines()
    for message, (_, expected) in zip(messages, TOO_MUCH.values(), strict=True):
        assert expected in message
    assert int(kilobytes) < 500_000


def test_the_memory_limit_holds_for_each_run_of_one_plan():
    text = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
    limited = lw.InferenceSession(model(text), lw.SessionOptions(memory_limit=4000))
    assert limited.run(None, {"x": np.ones(1000, np.float32)})[0].sum() == -1000
    with pytest.raises(lw.LimitError, match="4,004 bytes of memory, but the limit is 4,000"):
        limited.run(None, {"x": np.ones(1001, np.float32)})


def test_scan_outputs_count_against_the_limit():
    text = """g (float[100] x) => (all) {
        all = Loop <body = b (int64 i, bool c) => (d, s) {
            d = Identity(c) s = Neg(x) }> ("", "") }"""
    limited = lw.InferenceSession(model(text), lw.SessionOptions(memory_limit=100_000))
    with pytest.raises(lw.LimitError, match="scan outputs"):
        limited.run(None, {"x": np.ones(100, np.float32)})


def test_a_small_file_cannot_unpack_to_a_large_one():
    proto = onnx.load_from_string(model("g () => (y) { y = Neg(w) }"))
    values, indices = map(onnx.numpy_helper.from_array, (np.float32([1]), np.array([0])), "wi")
    proto.graph.sparse_initializer.add(values=values, indices=indices, dims=[1 << 28])
    with pytest.raises(lw.LimitError, match='tensor "w": unpacking the model needs 1,073,741,824'):
        lw.InferenceSession(proto.SerializeToString())


def test_a_size_that_is_squared_again_and_again_wraps_like_any_int64():
    squares = " ".join(f"s{n + 1} = Mul(s{n}, s{n})" for n in range(40))
    text = f"g (float[n] x) => (s40) {{ s = Shape(x) s0 = Sub(s, two) {squares} }}"
    squaring = session(text, two=[2])
    for length in (3, 5, 3):
        (result,) = squaring.run(None, {"x": np.ones(length, np.float32)})
        assert result.view(np.uint64).tolist() == [pow(length - 2, 2**40, 2**64)]


def test_a_size_that_is_divided_again_and_again():
    steps = " ".join(f"m{n} = Mul(s{n}, a) s{n + 1} = Div(m{n}, b)" for n in range(600))
    dividing = session(f"g (float[n] x) => (s600) {{ s0 = Shape(x) {steps} }}", a=[999], b=[1000])
    for length in (5000, 7000):
        expected = length
        for _ in range(600):
            expected = expected * 999 // 1000
        assert dividing.run(None, {"x": np.ones(length, np.float32)})[0].tolist() == [expected]


def test_a_kernel_may_not_overflow_the_stack():
    def greedy(out):
        out[0] = scratch(FLOAT32, 1 << 20)[0]

    def body():
        launch(greedy, mutable(out := empty(FLOAT32, [1])))
        return out

    with pytest.raises(lw.LimitError, match="bytes of stack"):
        evaluate(body)


@pytest.mark.parametrize("way", ["terminate", "interrupt"])
def test_an_endless_loop_can_be_stopped(way):
    endless = session("""g (bool go, float x) => (float y) {
        y = Loop <body = b (int64 i, bool c, float a) => (bool d, float z) {
            d = Identity(c) z = Neg(a) }> ("", go, x) }""")
    options, one = lw.RunOptions(), np.array(1, np.float32)
    endless.run(None, {"go": np.array(False), "x": one})
    if way == "terminate":
        stop = threading.Timer(0.2, setattr, (options, "terminate", True))
    else:
        stop = threading.Timer(0.2, signal.raise_signal, (signal.SIGINT,))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(lw.LanewiseError if way == "terminate" else KeyboardInterrupt):
        stop.start()
        endless.run(None, {"go": np.array(True), "x": one}, options)
    signal.signal(signal.SIGINT, previous)
    assert endless.run(None, {"go": np.array(False), "x": one}) == [1]


@pytest.mark.slow
@pytest.mark.skipif(settings.available_memory() < 10**10, reason="needs 10 GB of memory")
def test_a_tensor_of_more_than_2_to_the_31_elements():
    text = """g (int8[r, c] x) => (y, first, peak, picked) {
        y = Neg(x) flat = Reshape(y, all) first = ArgMax <keepdims = 0> (flat)
        peak = ReduceMax <keepdims = 0> (y, rows) picked = Gather(flat, first) }"""
    x = np.zeros((32771, 65537), np.int8)
    x[-1, -2] = -9
    y, first, peak, picked = session(text, all=[-1], rows=[0]).run(None, {"x": x})
    assert (first, picked, y[-1, -2], np.count_nonzero(y)) == (x.size - 2, 9, 9, 1)
    assert np.flatnonzero(peak).tolist() == [65535]


def test_a_scan_stops_collecting_at_the_memory_limit():
    text = """g (float[N] x) => (float[N, 100000] y) {
        y = Scan(x) <num_scan_inputs = 1, body = b (float v) => (float[100000] wide) {
            wide = Expand(v, size) }> }"""
    content = model(text, size=np.array([100_000]))
    runtime = lw.InferenceSession(content, lw.SessionOptions(memory_limit=4 << 20))
    assert runtime.run(None, {"x": np.ones(3, np.float32)})[0].sum() == 300_000
    with pytest.raises(lw.LimitError, match=r"Scan.*scan outputs"):
        runtime.run(None, {"x": np.ones(500, np.float32)})
