import json
import pickle
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support.helpers import model, peer, session, shared_file

import lanewise as lw
from lanewise.session.loaded import MOST_SIGNATURES

GRAPH = """g (float[batch, 3] x, int64[?] n) => (float[batch, 3] y, int64[?] m) {
    doubled = Add(x, x)
    y = Mul(doubled, x)
    m = Neg(n)
}"""
X, N = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([4, 5])
FEEDS = {"x": X, "n": N}


def assert_answers(outputs):
    np.testing.assert_array_equal(outputs[0], 2 * X * X, strict=True)
    np.testing.assert_array_equal(outputs[1], -N, strict=True)


def test_the_public_names_are_these():
    assert all(hasattr(lw, name) for name in lw.__all__)
    assert set(lw.__all__) == set(
        """
        ExecutionMode ExecutionOrder GraphOptimizationLevel IOBinding InferenceSession ModelMetadata
        NodeArg OrtValue RunOptions SessionOptions disable_telemetry_events enable_telemetry_events
        get_all_providers get_available_providers get_device preload_dlls set_seed
        set_default_logger_severity set_default_logger_verbosity set_global_thread_pool_sizes
        OrtAllocatorType OrtArenaCfg OrtDevice OrtDeviceMemoryType OrtEpDevice OrtHardwareDevice
        OrtExecutionProviderDevicePolicy OrtHardwareDeviceType OrtMemType OrtMemoryInfo
        OrtValueVector copy_tensors create_and_register_allocator create_and_register_allocator_v2
        get_build_info get_ep_devices get_version_string has_collective_ops print_debug_info
        set_default_logger_callback
        InvalidInputError InvalidModelError LanewiseError LimitError UnsupportedError
        Interpreter dropin prepare
        arange argmax get_num_threads hardmax log_softmax log_softmax_top_k logsumexp
        quantized_log_softmax quantized_softmax reduce_max reduce_prod scatter_elements scatter_nd
        set_num_threads softmax top_k
        """.split()  # noqa: SIM905
    )


def test_importing_loads_no_parser_and_no_terminal_library():
    code = "import sys, lanewise; lanewise.dropin.install(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"onnx", "ml_dtypes", "rich", "typer", "PIL", "tflite"}.isdisjoint(loaded)


def test_a_model_is_described_as_onnxruntime_describes_it():
    proto = onnx.load_from_string(
        model(
            """g (float[batch, 3] x, seq(int64[2]) items, optional(double[1]) maybe, string[?] s,
                  float16[] anything, float[1] w)
               => (float[batch, 3] y, seq(int64[2]) same) {
                y = Mul(x, w) same = Identity(items) }""",
            w=np.ones(1, np.float32),
        )
    )
    proto.producer_name, proto.domain, proto.doc_string, proto.model_version = "p", "d", "ü", 7
    onnx.helper.set_model_props(proto, {"characters": "a\nb"})

    def description(runtime):
        lists = runtime.get_inputs(), runtime.get_outputs(), runtime.get_overridable_initializers()
        meta = runtime.get_modelmeta()
        return [[(port.name, port.type, port.shape) for port in ports] for ports in lists], {
            name: getattr(meta, name) for name in vars(lw.ModelMetadata())
        }

    content = proto.SerializeToString()
    assert description(lw.InferenceSession(content)) == description(peer(content))


def test_any_tensor_can_be_fetched_in_any_order():
    outputs = session(GRAPH).run(["m", "doubled", "x", "m"], {"n": N, "x": X})
    for output, expected in zip(outputs, (-N, 2 * X, X, -N), strict=True):
        np.testing.assert_array_equal(output, expected, strict=True)
    assert not np.shares_memory(outputs[2], X)
    assert not np.shares_memory(outputs[0], outputs[3])


@pytest.mark.parametrize(
    "x",
    [
        X.tolist(),
        X.astype(int).tolist(),
        list(X),
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        X.astype(X.dtype.newbyteorder()),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 3),
        np.ma.array(X),
        pickle.loads(pickle.dumps(X)),
        lw.OrtValue.ortvalue_from_numpy(X),
    ],
)
def test_an_input_may_come_in_any_ordinary_form(x):
    assert_answers(session(GRAPH).run([], {"x": x, "n": N.astype(np.longlong)}))


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"x": X.astype(float), "n": N}, 'input "x" must be float32, but it is float64'),
        (
            None,
            {"x": X[0], "n": N},
            r'"x" must have rank 2, but it has rank 1.*\[3\].*\[batch, 3\]',
        ),
        (None, {"x": X.T, "n": N}, 'axis 1 of input "x" must have length 3, but it has 2'),
        (None, {"x": X, "n": [1.5]}, 'input "n" must be int64, but it is float64'),
        (None, {"x": X, "n": [2**63]}, 'input "n" is not an array of int64'),
        (None, {"x": [[1], [2, 3]], "n": N}, 'input "x" is not an array of float32'),
        (None, {"x": None, "n": N}, 'input "x" must be float32, but it is NoneType'),
        (None, {"x": X}, 'input "n" is missing'),
        (None, {}, 'inputs "x", "n" are missing'),
        (None, {**FEEDS, "z\x1b": X}, r'no input "z\\u001b"; it has "x", "n"'),
        (["dobled"], FEEDS, 'no tensor "dobled"; try "doubled"'),
        (["what"], FEEDS, 'no tensor "what"; its outputs are "y", "m"'),
        ("why", FEEDS, "a list of output names"),
        (None, [X, N], "a dict of inputs, not NoneType and list"),
    ],
)
def test_a_wrong_call_is_named_and_the_session_works_again(names, feeds, message):
    runtime = session(GRAPH)
    for _ in range(2):
        with pytest.raises(lw.InvalidInputError, match=message):
            runtime.run(names, feeds)
        assert_answers(runtime.run(None, FEEDS))


def test_all_unsupported_operators_are_listed_at_load():
    with pytest.raises(lw.UnsupportedError, match=r"Bar.*Foo"):
        session(
            "g (float[1] x) => (float[1] y) { a = com.microsoft.Foo(x) y = com.microsoft.Bar(a) }"
        )


def test_what_is_not_a_model_is_refused(tmp_path):
    for source in (b"", b"hello, world", tmp_path, tmp_path / "absent.onnx"):
        with pytest.raises(lw.InvalidModelError):
            lw.InferenceSession(source)
    with pytest.raises(lw.InvalidInputError, match="a path or bytes, but it is NoneType"):
        lw.InferenceSession(None)


def test_an_initializer_that_is_an_input_can_be_overridden():
    runtime = session("g (float[3] x, float[3] w) => (float[3] y) { y = Add(x, w) }", w=X[1])
    for feeds, expected in (({}, X[0] + X[1]), ({"w": -X[0]}, 0), ({}, X[0] + X[1])):
        np.testing.assert_array_equal(runtime.run(None, {"x": X[0], **feeds})[0], expected)


def test_sequences_optionals_and_strings_cross_the_boundary():
    runtime = session(
        """g (seq(float[?]) items, optional(float[1]) maybe, string[2] s)
           => (seq(float[?]) same, bool has, string[2] twice) {
            same = Identity(items) has = OptionalHasElement(maybe) twice = StringConcat(s, s) }"""
    )
    feeds = {"items": [X[0], X[1, :2]], "s": np.array(["é", ""])}
    for extra, expected in (({}, False), ({"maybe": None}, False), ({"maybe": [1.0]}, True)):
        same, has, twice = runtime.run(None, feeds | extra)
        assert [item.tolist() for item in same] == [[0, 1, 2], [3, 4]]
        assert (has.item(), twice.tolist()) == (expected, ["éé", ""])
    with pytest.raises(lw.InvalidInputError, match='item 1 of input "items" must be float32'):
        runtime.run(None, feeds | {"items": [X[0], N]})


def test_a_session_survives_pickling(tmp_path, monkeypatch):
    (tmp_path / "m.onnx").write_bytes(model(GRAPH))
    for source in ("m.onnx", model(GRAPH)):
        monkeypatch.chdir(tmp_path)
        runtime = lw.InferenceSession(source, lw.SessionOptions(intra_op_num_threads=1))
        runtime.run(None, FEEDS)
        monkeypatch.chdir(tmp_path.parent)
        restored = pickle.loads(pickle.dumps(runtime))
        assert_answers(restored.run(None, FEEDS))
        assert restored.get_session_options().intra_op_num_threads == 1


def test_threads_share_a_session_whose_calls_are_bounded():
    runtime = session(GRAPH)

    def fetch(count):
        names = [("m", "y")[int(bit)] for bit in f"{count:06b}"]
        for name, output in zip(names, runtime.run(names, FEEDS), strict=True):
            np.testing.assert_array_equal(output, -N if name == "m" else 2 * X * X)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fetch, [*range(MOST_SIGNATURES + 8)] * 2))
    assert len(runtime._calls) == MOST_SIGNATURES


def test_options_that_tune_are_accepted_and_those_that_change_results_are_refused():
    options = lw.SessionOptions()
    options.graph_optimization_level = lw.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("batch", 2)
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        runtime = lw.InferenceSession(model(GRAPH), options, [("CUDAExecutionProvider", {})])
    assert_answers(runtime.run(None, FEEDS))
    assert runtime.get_inputs()[0].shape == [2, 3]
    assert runtime.get_providers() == lw.get_available_providers() == ["CPUExecutionProvider"]
    with pytest.raises(lw.UnsupportedError, match=r"ops\.so"):
        options.register_custom_ops_library("ops.so")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    with pytest.raises(lw.LanewiseError, match="terminate"):
        runtime.run(None, FEEDS, lw.RunOptions(terminate=True))
    assert_answers(runtime.run(None, FEEDS, lw.RunOptions()))


def test_the_memory_limit_holds():
    runtime = lw.InferenceSession(model(GRAPH), lw.SessionOptions(memory_limit=10_000))
    with pytest.raises(lw.LimitError, match="10,000"):
        runtime.run(None, {"x": np.ones((1000, 3), np.float32), "n": N})
    assert_answers(runtime.run(None, FEEDS))


def test_io_binding_reads_and_fills_the_callers_buffers():
    runtime, x, y = session(GRAPH), np.zeros_like(X), np.empty_like(X)
    binding = runtime.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("n", N)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.bind_output("m")
    x[...] = X
    runtime.run_with_iobinding(binding)
    assert_answers([y, binding.copy_outputs_to_cpu()[1]])
    binding.bind_ortvalue_output("y", lw.OrtValue.ortvalue_from_shape_and_type([3], np.float32))
    with pytest.raises(
        lw.InvalidInputError, match=r"float32\[2, 3\], but its buffer is float32\[3"
    ):
        runtime.run_with_iobinding(binding)


def test_run_async_reports_outputs_and_errors():
    runtime, calls = session(GRAPH), queue.Queue()
    runtime.run_async(None, FEEDS, lambda *given: calls.put(given), "mine")
    outputs, *rest = calls.get(timeout=60)
    assert_answers(outputs)
    assert rest == ["mine", ""]
    runtime.run_async(None, {"x": X}, lambda *given: calls.put(given), None)
    assert calls.get(timeout=60) == ([], None, 'input "n" is missing')


def test_run_async_calls_back_after_any_exception(monkeypatch):
    runtime, calls = session(GRAPH), queue.Queue()
    monkeypatch.setattr(lw.InferenceSession, "run", lambda *_: bytearray(1 << 62))
    runtime.run_async(None, FEEDS, lambda *given: calls.put(given), None)
    assert calls.get(timeout=60) == ([], None, "MemoryError()")


def test_io_binding_copies_an_absent_optional():
    runtime = session("g (float[2] x) => (optional(float[2]) y) { y = Optional<type=float[2]>() }")
    binding = runtime.io_binding()
    binding.bind_cpu_input("x", np.zeros(2, np.float32))
    binding.bind_output("y")
    runtime.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu() == [None]


def test_profiling_writes_a_trace(tmp_path):
    options = lw.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    runtime = lw.InferenceSession(model(GRAPH), options)
    runtime.run(["m"], FEEDS)
    with open(runtime.end_profiling()) as file:
        assert [event["name"] for event in json.load(file)] == ['Neg node "m"']


def test_a_tflite_models_state_lasts_from_run_to_run(rng):
    path = shared_file("tflite/tflm/dtln_noise_suppression.tflite")
    runtime, interpreter = lw.InferenceSession(path), lw.Interpreter(str(path))
    interpreter.allocate_tensors()
    (port,), frames = runtime.get_inputs(), rng.integers(-128, 128, (12, 1, 1, 257), np.int8)

    def answers(runtime, frames):
        return [runtime.run(None, {port.name: frame})[0].tolist() for frame in frames]

    expected = []
    for frame in frames:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], frame)
        interpreter.invoke()
        expected.append(
            interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).tolist()
        )
    assert answers(runtime, frames[:6]) == expected[:6]
    assert answers(pickle.loads(pickle.dumps(runtime)), frames[6:]) == expected[6:]
    runtime.reset_state()
    assert answers(runtime, frames) == expected
    runtime.reset_state()
    assert answers(runtime, frames[6:]) != expected[6:]
