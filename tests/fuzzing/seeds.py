"""The models that mutants are made from, each with its inputs."""

import pickle

import numpy as np
from support.helpers import model
from support.tflite_helpers import T, const, content, graph, op

from fuzzing import graphs


def _onnx():
    loop = """g (int64 n, float[3] x) => (y, all) {
        y, all = Loop <body = b (int64 i, bool c, float[3] a) => (d, z, s) {
            d = Identity(c) z = Add(a, x) s = Gather(z, i) }> (n, "", x) }"""
    generated = (graphs.generate(number, steps=2) for number in range(7))
    feeds = {"n": np.array(2), "x": np.ones(3, np.float32)}
    return [(model(loop), feeds), *((made, runs[0]) for made, runs in generated)]


def _tflite():
    x, y = T("int8", (1, 4, 4, 2), 0.1), T("int8", (1, 4, 4, 2), 0.2)
    weights, bias = const(np.ones((2, 3, 3, 2)), "int8", 0.01), const([1, 2], "int32", 0.001)
    nodes = [
        op("CONV_2D", [x, weights, bias], y, "Conv2D", padding="SAME", stride_w=1, stride_h=1),
        op("PAD", [x, const([[0, 0], [1, 0], [0, 1], [0, 0]])], x.like((1, 5, 5, 2))),
        op("GATHER", [x, T("int32", (3,))], x.like((1, 3, 4, 2)), "Gather", axis=1),
        op("TRANSPOSE", [x, const([0, 3, 1, 2])], x.like((1, 2, 4, 4))),
    ]
    return [(content(graph(node)), None) for node in nodes]


def load(kind, folder):
    """Those that `fuzzing.collect` has saved in `folder`, or else a few of our own."""
    if folder:
        return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"*.{kind}"))]
    return _onnx() if kind == "onnx" else _tflite()
