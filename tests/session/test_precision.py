"""`precision="fast"` reaches the products from every interface, and from none by default."""

import json
import pickle

import numpy as np
import pytest
from support.helpers import model
from support.tflite_helpers import T, content, graph, op

import lanewise as lw
from lanewise.cli import main
from lanewise.jit.targets import host
from lanewise.kernels.product.dots import pair_lanes

X, W = (np.random.default_rng(n).standard_normal((n, 640), np.float32) for n in (3, 512))
ONNX = model("g (float[3, 640] x) => (float[3, 512] y) { y = MatMul(x, w) }", w=W.T)
in_int16 = pytest.mark.skipif(not pair_lanes(host()), reason="needs a faster step in int16")


def tflite_layer():
    inputs = [T("float32", X.shape), T("float32", W.shape, data=W)]
    return content(graph(op("FULLY_CONNECTED", inputs, T("float32", (3, 512)), "FullyConnected")))


def precision_of(y):
    exact = X.astype(float) @ W.T
    error = np.linalg.norm(y - exact) / np.linalg.norm(exact)
    assert error < 1.5e-4
    return "fast" if error > 1e-6 else "float32"


@in_int16
def test_sessions_of_one_file_keep_their_own_precision(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(ONNX)
    for precision in ("float32", "fast", "float32", "fast"):  # the later two from the plan cache
        session = lw.InferenceSession(path, lw.SessionOptions(precision=precision))
        assert precision_of(session.run(None, {"x": X})[0]) == precision
    assert precision_of(pickle.loads(pickle.dumps(session)).run(None, {"x": X})[0]) == "fast"
    assert precision_of(lw.InferenceSession(path).run(None, {"x": X})[0]) == "float32"


@in_int16
@pytest.mark.parametrize("keywords", [{}, {"precision": "fast"}])
def test_an_interpreter(keywords):
    interpreter = lw.Interpreter(model_content=tflite_layer(), **keywords)
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X)
    interpreter.invoke()
    got = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    assert precision_of(got) == keywords.get("precision", "float32")


@in_int16
def test_the_command_line_shows_the_cost_and_the_gain(tmp_path, monkeypatch, capsys):
    def cli(command):
        with pytest.raises(SystemExit) as stop:
            main([*command.split(), "m.onnx", "x.npy", "--precision", "fast", "--json"])
        assert not stop.value.code
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(ONNX)
    np.save("x.npy", X)
    cli("run --out y.npz")
    assert precision_of(np.load("y.npz")["y"]) == "fast"
    report = cli("bench --seconds 0.01")
    plain, fast = (figures["p50_seconds"] for figures in report["runtimes"].values())
    assert report["fast"]["speedup"] == plain / fast
    assert 1e-5 < report["fast"]["errors"]["y"] < 3e-4
    pytest.importorskip("onnxruntime")
    assert 1e-5 < cli("compare")["outputs"][0]["relative"] < 3e-4


@pytest.mark.parametrize("wrong", ["FAST", "bfloat16", "", None, 16])
def test_any_other_value_is_refused(wrong):
    options = lw.SessionOptions()
    options.precision = wrong
    for attempt in (
        lambda: lw.SessionOptions(precision=wrong),
        lambda: lw.InferenceSession(ONNX, options),
        lambda: lw.Interpreter(model_content=tflite_layer(), precision=wrong),
    ):
        with pytest.raises(lw.InvalidInputError, match="precision must be 'float32' or 'fast'"):
            attempt()
