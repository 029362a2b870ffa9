"""Quantized tensors stay as narrow in memory as they are in the model."""

import numpy as np
import onnx.reference
import pytest
from support.helpers import model
from support.tflite_helpers import T, compare, const, content, graph, op

import lanewise as lw
from lanewise.export import planning, targets
from lanewise.formats import files
from lanewise.graph import known, schedule
from lanewise.ops.onnx.movement.padding import pad_for_reading
from lanewise.runtime.planner import compiled
from lanewise.runtime.settings import Settings

BORDER = [[0, 0], [1, 2], [2, 1], [0, 0]]


@pytest.fixture
def widest(monkeypatch):
    """The most bytes of an element among the images that a model's steps write."""

    def measure(source):
        fuse, plans = schedule.fuse, []
        monkeypatch.setattr(schedule, "fuse", lambda *a: plans.append(fuse(*a)) or plans[-1])
        planning.plan(files.load(source), targets.find("cortex-m4", None)[0].target, {})
        written = (tensor.buffer for step in plans[-1] for tensor in step.writes)
        return max(buffer.dtype.itemsize for buffer in written if buffer.size >= 100)

    return measure


def codes(dtype, *shape, scale=0.1):
    wide = dtype == "int16"
    return T(dtype, shape or (1, 8, 8, 8), scale / 256**wide, 0 if wide else 3)


def convolution(rng, x, y):
    weights = const(rng.integers(-99, 99, (y.shape[3], 3, 3, x.shape[3])), "int8", 0.001)
    bias = const(range(y.shape[3]), "int32" if x.dtype == "int8" else "int64", x.scale * 0.001)
    return op("CONV_2D", [x, weights, bias], y, "Conv2D", padding="SAME", stride_h=1, stride_w=1)


def between(name, a, b):
    dtype, other = a.dtype, codes(a.dtype, scale=0.17)
    window = dict.fromkeys(("filter_height", "filter_width"), 3) | {"stride_h": 1, "stride_w": 1}
    if name.endswith("POOL_2D"):
        return op(name, [a], a.like(), "Pool2D", padding="SAME", **window)
    if name.startswith("RESIZE"):
        table = name.title().replace("_", "")
        return op(name, [a, const([13, 11])], codes(dtype, 1, 13, 11, 8), table)
    return {
        "CONCATENATION": op(name, [a, b], codes(dtype, 1, 8, 8, 16), "Concatenation", axis=3),
        "PAD": op(name, [a, const(BORDER)], codes(dtype, 1, 11, 11, 8)),
        "ADD": op(name, [a, b], other, "Add"),
        "MEAN": op(name, [a, const([1, 2])], codes(dtype, 1, 1, 1, 8), "Reducer", keep_dims=True),
        "LEAKY_RELU": op(name, [a], other, "LeakyRelu", alpha=0.2),
    }[name]


def sandwich(rng, name, dtype):
    x, a, b = (codes(dtype) for _ in range(3))
    middle = between(name, a, b)
    first = [convolution(rng, x, a), convolution(rng, a, b)][: 1 + (b in middle.inputs)]
    return graph(*first, middle, convolution(rng, *middle.outputs, middle.outputs[0].like()))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize(
    "name",
    [
        *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
        *("CONCATENATION", "PAD", "ADD", "MEAN", "LEAKY_RELU"),
    ],
)
def test_between_tflite_convolutions(name, dtype, widest, rng):
    assert widest(content(sandwich(rng, name, dtype))) == np.dtype(dtype).itemsize


@pytest.mark.parametrize("name", ["MEAN", "RESIZE_BILINEAR"])
def test_the_narrow_way_gives_tflite_micro_s_bits(name, rng):
    compare(rng, sandwich(rng, name, "int8"))


@pytest.mark.parametrize(
    "middle",
    [
        "m = Concat<axis = 2>(a, b)",
        "n = Neg(a)  m = Pad(n, border)",
        "m = GlobalAveragePool(a)",
        "m = Add(a, b)",
        "g = Concat<axis=3>(a, b) h = Concat<axis=3>(b, a) j = Concat<axis=2>(g, h) m = Neg(j)",
    ],
)
def test_between_onnx_convolutions(middle, widest, rng):
    """Scales that are powers of two keep the reference exact."""
    source = model(
        f"""g (uint8[1, 8, 8, 8] x) => (uint8[?, ?, ?, ?] y) {{
            p = QLinearConv<pads = [1, 1, 1, 1]>(x, s, z, w, u, o, s, z)
            q = QLinearConv<pads = [1, 1, 1, 1]>(p, s, z, w, u, o, s, z)
            a = DequantizeLinear(p, s, z)  b = DequantizeLinear(q, s, z)
            {middle}
            y = QuantizeLinear(m, t, z) }}""",
        s=np.float32(0.125),
        t=np.float32(0.5),
        u=np.float32(2**-8),
        z=np.uint8(100),
        o=np.int8(0),
        w=rng.integers(-99, 99, (8, 8, 3, 3), np.int8),
        border=np.array([0, 0, 1, 2, 0, 0, 2, 1]),
    )
    assert widest(source) == 1
    feeds = {"x": rng.integers(0, 256, (1, 8, 8, 8), np.uint8)}
    expected = onnx.reference.ReferenceEvaluator(source).run(None, feeds)
    np.testing.assert_array_equal(lw.InferenceSession(source).run(None, feeds), expected)


@pytest.mark.parametrize("seed", range(4))
def test_lines_that_share_their_borders_read_as_padded_ones(seed):
    rng = np.random.default_rng(seed)
    x, order = rng.random(rng.integers(1, 5, 3)), rng.permutation(3).tolist()
    pads = [tuple(pair) for pair in rng.integers(seed % 2, 4, (3, 2)).tolist()]
    padded = compiled(lambda t: pad_for_reading(t, pads, known.constant(7.0), order), Settings())
    np.testing.assert_array_equal(padded.call(x)[0], np.pad(x, pads, constant_values=7))
