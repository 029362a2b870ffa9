"""`lanewise run` on several images, at a chosen size, and with quantized models."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.helpers import model
from support.tflite_helpers import T, content, graph, op


@pytest.fixture
def run(invoke):
    Image.new("RGB", (6, 4), (255, 51, 0)).save("a.png")
    Image.new("RGB", (5, 7), (0, 102, 204)).save("b.png")

    def run(content, arguments, status=0):
        Path("m").write_bytes(content)
        shown = invoke(f"run m {arguments} --json -o y.npz", status=status)
        return shown if status else (shown["outputs"][0], dict(np.load("y.npz")))

    return run


def copying(shape):
    return model(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}")


@pytest.mark.parametrize("shape", ["N, 3, 2, 2", "1, 3, 2, 2", "3, 2, 2"])
@pytest.mark.parametrize("images", ["a.png b.png a.png", "x=a.png x=b.png x=a.png"])
def test_several_images_are_a_batch(run, shape, images):
    _, saved = run(copying(shape), images)
    np.testing.assert_allclose(saved["y"][:, :, 1, 1], [[1, 0.2, 0], [0, 0.4, 0.8], [1, 0.2, 0]])


def test_free_sides_take_the_size_or_the_image(run):
    free = copying("N, 3, H, W")
    assert run(free, "a.png b.png --size 9x8")[1]["y"].shape == (2, 3, 8, 9)
    shapes = {name: array.shape for name, array in run(free, "a.png b.png")[1].items()}
    assert shapes == {"y.0": (1, 3, 4, 6), "y.1": (1, 3, 7, 5)}
    assert "--size is 9x9" in run(copying("N, 3, 2, 2"), "a.png --size 9", status=1)
    assert "WIDTHxHEIGHT" in run(free, "a.png --size 0x3", status=2)


def quantized_tflite():
    x = T("int8", (1, 2, 2, 3), 1 / 64, 10)
    return content(graph(op("MAXIMUM", [x, x], x.like())))


def quantized_onnx():
    text = """g (int8[1, 2, 2, 3] x) => (int8[1, 2, 2, 3] y) {
        real = DequantizeLinear(x, scale, zero)  y = QuantizeLinear(real, scale, zero) }"""
    return model(text, scale=np.float32(1 / 64), zero=np.int8(10))


@pytest.mark.parametrize("make", [quantized_tflite, quantized_onnx])
def test_quantized_ends_stand_for_real_numbers(run, make):
    shown, saved = run(make(), "a.png --mean 0.5 --std 0.25 --top 1")
    assert next(iter(saved.values()))[0, 0, 0].tolist() == [127, -67, -118]  # 2 is out of range
    assert shown["first"][:3] == [117 / 64, -77 / 64, -2]
    assert (shown["dtype"], shown["top"][0]) == ("int8", [{"index": 0, "score": 117 / 64}])
    _, saved = run(make(), "a.png")
    assert next(iter(saved.values()))[0, 0, 0].tolist() == [127, -77, -128]
