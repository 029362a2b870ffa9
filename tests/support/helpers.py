"""What many tests share."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import lanewise as lw
from lanewise.jit.targets import LEVELS, host
from lanewise.runtime.planner import compiled
from lanewise.runtime.settings import Settings


def model(text, opset=23, **constants):
    """The bytes of a model with this graph, in ONNX text syntax, and these initializers."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    proto = onnx.parser.parse_model(f"{header}\n{text}")
    for name, value in constants.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return proto.SerializeToString()


def session(text, opset=23, **constants):
    return lw.InferenceSession(model(text, opset, **constants))


def peer(content, optimise=True):
    """onnxruntime's session for a model."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def function(body, **settings):
    """A function of planning tensors, as a `Function` of arrays."""
    return compiled(body, Settings(**settings), "test")


def evaluate(body, *arguments):
    """The one output of `body`."""
    (result,) = function(body).call(*arguments)
    return result


def runnable_levels():
    """Those whose code this process may run, the best first."""
    return [name for name in reversed(LEVELS) if host().features.issuperset(LEVELS[name])]


def shared_file(name):
    """A path under the folder of outside models and cases, or a skipped test."""
    folder = os.environ.get("LANEWISE_TEST_DATA")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"needs {name} in the folder that LANEWISE_TEST_DATA names")
    return Path(folder) / name
