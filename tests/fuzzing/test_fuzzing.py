"""Seeded slices of the fuzzers in `fuzzing/`, and proof that their guard pages work."""

import sys

import numpy as np
import pytest
from support.helpers import evaluate, session
from support.processes import in_new_process
from support.tflite_helpers import T, content, graph, op, ours

import lanewise as lw
from lanewise.graph.compute import copy
from lanewise.graph.known import constant
from lanewise.graph.operands import mutable
from lanewise.graph.plan import empty, launch

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fuzzers fork, and read /proc")


@pytest.mark.parametrize(
    ("kind", "start", "stop"),
    [
        ("graphs", 0, 8),
        ("control", 0, 6),
        ("onnx", 0, 160),
        ("tflite", 0, 80),
        pytest.param("graphs", 8, 60, marks=pytest.mark.slow),
        pytest.param("control", 6, 40, marks=pytest.mark.slow),
        pytest.param("onnx", 160, 640, marks=pytest.mark.slow),
        pytest.param("tflite", 80, 400, marks=pytest.mark.slow),
    ],
)
def test_every_case_is_answered_or_refused(kind, start, stop):
    script = f"""
from fuzzing import campaign
case = campaign.prepare({kind!r})
counts = campaign.run(case, range({start}, {stop}))
print(counts.total(), counts["answered"] > counts.total() // 5)
"""
    assert in_new_process(__name__, script) == f"{stop - start} True"


def stray(number):
    """Reads one element outside an input, a weight, a temporary or an output."""
    from fuzzing import guards

    def peek(tensor, out, at):
        out[0] = tensor[at]

    def body(x):
        out = empty(x.dtype, [3])
        tensor = [x, constant([1, 2, 3], x.dtype), copy(x), out][number // 4]
        launch(peek, tensor, mutable(out), 3 if guards.state.at_end else -1)
        return out

    evaluate(body, guards.guarded(np.ones(3, np.int32)))


def test_guard_pages_catch_a_kernel_that_strays():
    script = """
from fuzzing import campaign
campaign.prepare("graphs")
print(dict(campaign.run(stray, [0, 1, 4, 5, 8, 9, 12, 13])))
"""
    assert in_new_process(__name__, script).endswith("{'SIGSEGV': 8}")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Resize(half, half)", "no axis to resize"),
        ("y = MatMulInteger(codes, codes, codes)", "takes one zero point"),
        ("y = MelWeightMatrix(eight, eight, eight, eight, eight)", "float"),
        ("y = com.microsoft.FusedConv <strides = 0.5> (image, image)", "strides has the wrong"),
    ],
)
def test_what_the_onnx_fuzzer_found(nodes, message):
    constants = {"half": np.float32(0.5), "codes": np.ones(3, np.int8), "eight": 8}
    constants["image"] = np.ones((1, 1, 2, 2), np.float32)
    with pytest.raises(lw.LanewiseError, match=message):
        session(f"g () => (y) {{ {nodes} }}", **constants).run(None, {})


def test_what_the_tflite_fuzzer_found():
    node = op("MUL", [T("float64", (2,), 0.5), T("int8", (2,), 0.5)], T("int8", (2,), 0.5), "Mul")
    with pytest.raises(lw.LanewiseError, match="cannot be quantized"):
        ours(content(graph(node)))([np.ones(2), np.ones(2, np.int8)])
