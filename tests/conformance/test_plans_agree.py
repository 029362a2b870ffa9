"""Whole models of both formats, planned in every way."""

import sys

import numpy as np
import pytest
from support import tflite_helpers as tflite
from support.helpers import model, peer
from support.plans import assert_plans_agree, declared, every_tensor_fetched, symbolic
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


@pytest.mark.parametrize(
    "nodes",
    [
        "y = MaxPool <kernel_shape = [4], strides = [3]> (x)",
        "y = LpPool <kernel_shape = [4], strides = [3]> (x)",
        "y = AveragePool <kernel_shape = [4], strides = [3], count_include_pad = 1> (x)",
    ],
    ids=lambda nodes: nodes.split()[2],
)
def test_pooling_an_axis_shorter_than_its_window(nodes, rng):
    content = model(f"g (float[1, 2, t] x) => (y) {{ {nodes} }}")
    assert_plans_agree(content, {"x": normal(rng, 1, 2, 9)}, lengths=range(5), ways=())
    short = {"x": normal(rng, 1, 2, 3)}
    (got,) = assert_plans_agree(content, short, ways=[declared, symbolic])
    np.testing.assert_allclose(got, peer(content).run(None, short)[0], atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("length", "attributes"),
    [
        (5, 'coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "ceil"'),
        (5, 'coordinate_transformation_mode = "tf_half_pixel_for_nn", mode = "linear"'),
        (9000, 'coordinate_transformation_mode = "align_corners", nearest_mode = "floor"'),
    ],
    ids=["shifted", "interpolated", "rounded"],
)
def test_resizing_to_the_same_length_changes_nothing(length, attributes, rng):
    text = f'g (float[n] x) => (y) {{ y = Resize <{attributes}> (x, "", "", sizes) }}'
    content, x = model(text, 11, sizes=[length]), normal(rng, length)
    (got,) = assert_plans_agree(content, {"x": x}, ways=[declared, symbolic])
    np.testing.assert_array_equal(got, x)


def check_random_graph(number):
    """Whether every node takes its first inputs. Its values are whole, so nothing may differ."""
    pytest.importorskip("onnxruntime")
    from fuzzing import graphs

    content, (feeds, *_) = graphs.generate(number)
    try:
        every_tensor_fetched(content, feeds)
    except lw.LanewiseError:
        return False
    assert_plans_agree(content, feeds, tolerance=0, lengths=(0, 1, 2, 4))
    return True


@pytest.mark.skipif(sys.platform != "linux", reason="the fuzzers' module needs Linux")
@pytest.mark.parametrize(
    "numbers", [range(2), pytest.param(range(2, 24), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_graphs(numbers):
    assert sum(map(check_random_graph, numbers)) >= len(numbers) / 2
