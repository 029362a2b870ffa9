"""Whole models of both formats, planned in every way."""

import numpy as np
from support import tflite_helpers as tflite
from support.helpers import model
from support.plans import assert_plans_agree
from support.single_node import normal

import lanewise as lw


def test_an_onnx_network(rng):
    content = model(
        """g (float[n, 3, t] x) => (y) {
            convolved = Conv <pads = [1, 1]> (x, w)
            active = Relu(convolved)
            pooled = MaxPool <kernel_shape = [3], strides = [2]> (active)
            mean = GlobalAveragePool(pooled)
            y = Softmax <axis = 1> (mean)
        }""",
        w=normal(rng, 5, 3, 3),
    )
    assert_plans_agree(content, {"x": normal(rng, 2, 3, 9)}, lengths=(0, 1, 2, 3))


def test_a_tflite_network(rng):
    x, hidden, y = (tflite.T("int8", (2, size), 0.1) for size in (6, 4, 4))
    weights = tflite.const(rng.integers(-9, 9, (4, 6)), "int8", 0.05)
    layers = tflite.graph(
        tflite.op("FULLY_CONNECTED", [x, weights, None], hidden, "FullyConnected"),
        tflite.op("ADD", [hidden, hidden], y, "Add"),
    )
    content = tflite.content(layers)
    (port,) = lw.InferenceSession(content).get_inputs()
    (got,) = assert_plans_agree(content, {port.name: x.random(rng)}, lengths=(0, 1))
    assert np.ptp(got.astype(int)) > 0
