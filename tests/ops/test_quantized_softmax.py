"""The two arithmetics of the 8-bit softmax family."""

import numpy as np
import pytest
from support import tflite_helpers
from support.array_checks import log_softmax64
from support.tflite_helpers import T, content, graph, op

import lanewise as lw


def micro(q, scale, log):
    """TFLite Micro's answer."""
    given = T("int8", q.shape, scale)
    if log:
        node = op("LOG_SOFTMAX", [given], T("int8", q.shape, 1 / 16, 127))
    else:
        node = op("SOFTMAX", [given], T("int8", q.shape, 1 / 256, -128), "Softmax", beta=1.0)
    return tflite_helpers.micro(content(graph(node)))([q])[0]


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("length", [3, 100, 500])
def test_fixed_point_equals_tflite_micro(length, log, rng):
    function = lw.quantized_log_softmax if log else lw.quantized_softmax
    for scale in (1e-6, 0.003, 0.05, 0.11, 0.25, 1.0, 7.0, 16.0, 40.0):
        q = rng.integers(-128, 128, (50_000 // length, length), np.int8)
        np.testing.assert_array_equal(
            function(q, scale, method="fixed_point"), micro(q, scale, log)
        )


@pytest.mark.parametrize("method", ["table", "fixed_point"])
def test_sums_that_would_wrap_in_tflite_micro(method):
    flat = np.zeros(32000, np.int8)
    for scale in (0.1, 1e-9):
        assert set(lw.quantized_log_softmax(flat, scale, method=method)) == {-39}
        assert set(lw.quantized_softmax(flat, scale, method=method)) == {-128}


@pytest.mark.parametrize("scale", [0.01, 0.07, 0.3])
def test_the_table_nearly_always_equals_float64(scale, rng):
    q = rng.integers(0, 256, (2000, 60), np.uint8)
    logs = log_softmax64(q, -1, scale)
    pairs = [
        (lw.quantized_softmax(q, scale), np.floor(np.exp(logs) * 256 + 0.5)),
        (lw.quantized_log_softmax(q, scale), np.rint(logs * 16) + 255),
        (
            lw.quantized_log_softmax(q, scale, output_scale=0.1, output_zero_point=200),
            np.rint(logs * 10) + 200,
        ),
    ]
    for got, steps in pairs:
        errors = abs(got - steps.clip(0, 255))
        assert errors.max() <= 1
        assert errors.mean() < 0.002


@pytest.mark.parametrize("shape", [(7, 500), (2, 3001), (1, 70_001)])
def test_long_rows_in_place(shape, rng):
    q = rng.integers(0, 256, shape, np.uint8)
    wanted = (np.rint(log_softmax64(q, -1, 0.02) * 16) + 255).clip(0, 255)
    errors = abs(lw.quantized_log_softmax(q, 0.02, out=q) - wanted)
    assert errors.max() <= 1
    assert errors.mean() < 0.01
