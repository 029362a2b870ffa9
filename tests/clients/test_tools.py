"""The tools of onnxruntime and LiteRT do the same job after `dropin.install()` as before."""

import importlib.metadata
import importlib.util
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.helpers import model
from support.tflite_helpers import T, const, content, graph, op

pytestmark = pytest.mark.slow
INSTALL = "import lanewise; lanewise.dropin.install()\n"
GRAPH = """g (float[N, 64] x) => (float[N, 32] y) {
    b = Add(c, c)  p = MatMul(x, w)  q = Add(p, b)  r = Identity(q)
    d = Div(r, root)  e = Erf(d)  f = Add(e, one)  m = Mul(r, f)  y = Mul(m, half)
}"""
TOOLS = """
import numpy as np, onnx
from onnxruntime import quantization as q
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

class Samples(q.CalibrationDataReader):
    feeds = iter([{"x": np.linspace(-1, 2, 256, dtype="f").reshape(4, 64)}])
    def get_next(self):
        return next(self.feeds, None)

source = "../model.onnx"
q.quant_pre_process(source, "prepared.onnx")
q.quant_pre_process(onnx.load(source), "prepared_in_memory.onnx", skip_symbolic_shape=True)
q.quantize_dynamic("prepared.onnx", "dynamic.onnx")
q.quantize_static(source, "static.onnx", Samples(), op_types_to_quantize=["MatMul"])
blocks = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
normal = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, 32)
for name, quantizer in ("blocks", blocks), ("normal", normal):
    quantizer.process()
    quantizer.model.save_model_to_file(name + ".onnx")
optimize_model(source, opt_level=1).save_model_to_file("optimized.onnx")
optimize_model(onnx.load(source), opt_level=2).save_model_to_file("optimized_in_memory.onnx")

import onnxruntime
print(onnxruntime.InferenceSession.__module__)
"""
# Each file, with an operator that shows that its tool has worked
MADE = {
    "prepared": "Erf",
    "prepared_in_memory": "Erf",
    "dynamic": "MatMulInteger",
    "static": "QuantizeLinear",
    "blocks": "MatMulNBits",
    "normal": "MatMulBnb4",
    "optimized": "Gelu",
    "optimized_in_memory": "BiasGelu",
}


def python(code, folder=None):
    output = subprocess.check_output([sys.executable, "-c", code], cwd=folder, timeout=600)
    return output.decode().splitlines()[-1]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    if not all(map(importlib.util.find_spec, ("onnx_ir", "onnxruntime", "sympy", "torch"))):
        pytest.skip("needs the zoo extra")
    root, random = tmp_path_factory.mktemp("tools"), np.random.default_rng(0)
    weights = {"w": random.normal(size=(64, 32)), "c": random.normal(size=32)}
    constants = {"root": 2**0.5, "one": 1, "half": 0.5, **weights}
    content = model(GRAPH, 17, **{name: np.float32(v) for name, v in constants.items()})
    (root / "model.onnx").write_bytes(content)
    for runtime, first in ("lanewise", INSTALL), ("onnxruntime", ""):
        (root / runtime).mkdir()
        assert python(first + TOOLS, root / runtime).startswith(runtime)
    return root / "lanewise", root / "onnxruntime"


@pytest.mark.parametrize("name", MADE)
def test_a_tool_of_onnxruntime_writes_the_same_model(name, folders):
    ours, theirs = (onnx.load(folder / f"{name}.onnx").graph for folder in folders)
    operators = [node.op_type for node in ours.node]
    assert MADE[name] in operators
    assert sorted(operators) == sorted(node.op_type for node in theirs.node)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in ours.initializer}
    assert weights.keys() == {tensor.name for tensor in theirs.initializer}
    for tensor in theirs.initializer:  # calibration runs on Lanewise, so a scale may round apart
        np.testing.assert_allclose(weights[tensor.name], onnx.numpy_helper.to_array(tensor), 1e-6)


def test_litert_still_compiles_and_runs_a_model(tmp_path):
    if not importlib.util.find_spec("ai_edge_litert"):
        pytest.skip("needs the package ai-edge-litert")
    weights = const(np.arange(12).reshape(3, 4), "float32")
    dense = op(
        "FULLY_CONNECTED", [T("float32", (1, 4)), weights], T("float32", (1, 3)), "FullyConnected"
    )
    (path := tmp_path / "dense.tflite").write_bytes(content(graph(dense)))
    code = f"""
import numpy as np, ai_edge_litert
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.interpreter import Interpreter
path = {str(path)!r}
ours = Interpreter(path)
(given,), (taken,) = ours.get_input_details(), ours.get_output_details()
x = np.random.default_rng(0).random(given["shape"], np.float32)
ours.allocate_tensors(), ours.set_tensor(given["index"], x), ours.invoke()
y = ours.get_tensor(taken["index"]).ravel()
theirs = CompiledModel.from_file(path)
inputs, outputs = theirs.create_input_buffers(0), theirs.create_output_buffers(0)
inputs[0].write(x)
theirs.run_by_index(0, inputs, outputs)
np.testing.assert_allclose(outputs[0].read(y.size, np.float32), y, atol=1e-5)
print(Interpreter.__module__.split(".")[0], ai_edge_litert.__version__)
"""
    version = importlib.metadata.version("ai-edge-litert")
    assert python(INSTALL + code) == f"lanewise {version}"
