"""Pooling, resizing, warping and sorting without a vector unit, and without masks."""

import numpy as np
import pytest
from support.helpers import model, peer
from support.tflite_helpers import assert_agree

from benchmarks import emulators

TEXT = """g (float[1, 3, 9, 21] x, float[1, 5, 7, 2] grid) => (
    float[1, 3, 9, 21] flat, float[1, 3, 5, 11] strided, float[1, 3, 5, 7] warped,
    float[1, 3, 4, 9] small, float[1, 3, 9, 12] best, int64[1, 3, 9, 12] places
) {
    flat = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)
    strided = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(x)
    warped = GridSample(x, grid)
    small = Resize<mode = "linear">(x, , , sizes)
    best, places = TopK(x, twelve)
}"""


@pytest.mark.slow
@pytest.mark.parametrize("target", ["aarch64", "cortex-m4"])
def test_they_agree_with_onnxruntime(target, tmp_path, rng):
    if lacking := emulators.missing(target):
        pytest.skip(f"needs {lacking}")
    source = model(TEXT, sizes=[1, 3, 4, 9], twelve=[12])
    x, grid = (rng.standard_normal(shape, np.float32) for shape in [(1, 3, 9, 21), (1, 5, 7, 2)])
    (call,) = emulators.run(source, target, [[x, grid]], tmp_path)[1]
    assert_agree(call.outputs, peer(source).run(None, {"x": x, "grid": grid}))
