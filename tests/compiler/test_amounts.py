"""A border of 0 or 1, or a fed scale, is a number for a kernel: it needs no plan of its own."""

import itertools

import numpy as np
import pytest
from support.helpers import function, model, peer
from support.tflite_helpers import T, caller, content, graph, op, ours

import lanewise as lw
from lanewise.dtypes import INT64
from lanewise.graph.dims import Symbols, larger, surely
from lanewise.graph.operands import result, source
from lanewise.graph.plan import empty, launch
from lanewise.ops.onnx.images import scales


def assert_planned_once(programs, onnx_model, calls):
    session, theirs = lw.InferenceSession(onnx_model), peer(onnx_model, optimise=False)
    for number, feeds in enumerate(calls):
        if number == 1:
            assert programs
            programs.clear()
        for found, wanted in zip(session.run(None, feeds), theirs.run(None, feeds), strict=True):
            np.testing.assert_allclose(found, wanted, 1e-4, 1e-4, strict=True)
    assert not programs


def images(rng, channels=8):
    sizes = [(40, 40), *itertools.product(range(33, 41), (37, 38, 44))]
    return [{"x": rng.standard_normal((1, channels, *size), np.float32)} for size in sizes]


def network(body, rng, inputs="", **constants):
    # The copies make it more than the few nodes whose plans specialise.
    text = f"""g (float[1, 8, H, W] x{inputs}) => (float[1, C, P, Q] y) {{
        {body} y1 = Identity(y0) y2 = Identity(y1) y3 = Identity(y2) y = Identity(y3) }}"""
    w = rng.standard_normal((8, 8, 3, 3), np.float32) / 8
    return model(text, 21, w=w, **constants)


@pytest.mark.parametrize(
    "layer",
    [
        'Conv<auto_pad="SAME_UPPER", strides=[2, 2]>({}, w)',
        'Conv<auto_pad="SAME_LOWER", strides=[3, 2], group=8>({}, taps)',
        'MaxPool<auto_pad="SAME_UPPER", strides=[2, 2], kernel_shape=[3, 3]>({})',
        'AveragePool<auto_pad="SAME_UPPER", strides=[2, 2], kernel_shape=[2, 2]>({})',
        "MaxPool<ceil_mode=1, strides=[2, 2], kernel_shape=[3, 3]>({})",
        "AveragePool<ceil_mode=1, strides=[2, 2], kernel_shape=[2, 2], pads=[1, 1, 1, 1]>({})",
    ],
)
def test_strided_windows(layer, programs, rng):
    body = f"a = {layer.format('x')} b = Relu(a) y0 = {layer.format('b')}"
    onnx_model = network(body, rng, taps=rng.standard_normal((8, 1, 5, 5), np.float32))
    assert_planned_once(programs, onnx_model, images(rng))


_SHAPES = {"zero": [0], "one": [1], "two": [2], "axes": [2, 3]}
_HALVED = """
    p = MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode={}>(x)
    q = Conv<pads=[1, 1, 1, 1]>(p, w)
    up = Resize(q, , double)
    own = Shape<start=2>(x)
    got = Shape<start=2>(up)
"""
_CENTRED = """
    gap = Sub(own, got) before = Div(gap, two) after = Sub(gap, before)
    pads = Concat<axis=0>(before, after)
    fitted = Pad<mode="{}">(up, pads, , axes)
"""


@pytest.mark.parametrize(
    "fitting",
    [
        _HALVED.format(0) + _CENTRED.format("constant"),
        _HALVED.format(0) + _CENTRED.format("reflect"),
        _HALVED.format(1) + _CENTRED.format("constant"),
        _HALVED.format(1) + "zeros = Sub(own, own) fitted = Slice(up, zeros, own, axes)",
        _HALVED.format(1) + "fitted = CenterCropPad<axes=[2, 3]>(up, own)",
    ],
    ids=["pad", "reflect", "crop by pad", "slice", "centre"],
)
def test_skip_connections(fitting, programs, rng):
    body = fitting + "both = Concat<axis=1>(x, fitted) y0 = Relu(both)"
    onnx_model = network(body, rng, double=np.float32([1, 1, 2, 2]), **_SHAPES)
    assert_planned_once(programs, onnx_model, images(rng))


def test_pads_that_the_model_computes(programs, rng):
    body = """
        size = Shape<start=2>(x) more = Add(size, one) out = Div(more, two) reach = Mul(out, two)
        extent = Add(reach, one) lack = Sub(extent, size) total = Max(lack, zero)
        before = Div(total, two) after = Sub(total, before) pads = Concat<axis=0>(before, after)
        r = Relu(x) padded = Pad(r, pads, , axes) y0 = Conv<strides=[2, 2]>(padded, w)
    """
    assert_planned_once(programs, network(body, rng, **_SHAPES), images(rng))


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_pads_that_are_fed(mode, programs, rng):
    onnx_model = network(
        f'y0 = Pad<mode="{mode}">(x, pads, , axes)', rng, ", int64[4] pads", **_SHAPES
    )
    calls = [feeds | {"pads": rng.integers(-2, 3, 4)} for feeds in images(rng)]
    assert_planned_once(programs, onnx_model, calls)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_scales_that_are_fed(mode, programs, rng):
    onnx_model = network(f'y0 = Resize<mode="{mode}">(x, , scales)', rng, ", float[4] scales")
    pairs = [(1.5, 2), (1, 0.5), *rng.integers(2, 24, (12, 2)) / 8]
    calls = [
        f | {"scales": np.float32([1, 1, *p])} for f, p in zip(images(rng), pairs, strict=False)
    ]
    assert_planned_once(programs, onnx_model, calls)


def test_a_fed_scale_means_what_a_constant_one_does(rng):
    def body(x):
        launch(scales._of_data, source(x), result(out := empty(INT64, (x.shape[0], 2))))
        return out

    values = np.float32([0.7, 1 / 3, 1, 2, 1.1, *2.0 ** rng.uniform(-30.9, 30.9, 300)])
    (found,) = function(body).call(values)
    assert found[:5].tolist() == [[7, 10], [1, 3], [1, 1], [2, 1], [11, 10]]
    assert found.tolist() == [list(pair) for pair in scales.fractions(values.tolist())]
    for wrong in (0, -1, np.nan, np.inf):
        with pytest.raises(lw.InvalidInputError, match="scales must be positive"):
            function(body).call(np.float32([1, wrong]))


def test_what_is_sure_of_a_size_holds_for_every_value(rng):
    def drawn(n, choices):
        sizes = [n]
        for kind, a, b, factor, offset in choices:
            a, b = sizes[a % len(sizes)], sizes[b % len(sizes)]
            made = [
                (a + offset) // (abs(factor) + 1),
                a + factor * b + offset,
                larger(a, b + offset),
            ]
            sizes.append(made[kind % 3])
        return sizes

    proofs = 0
    for choices in rng.integers(-3, 5, (150, 6, 5)).tolist():
        symbolic = drawn(Symbols().atom("slot", (0,), 9, 0, 1 << 48), choices)
        least = np.min([drawn(n, choices) for n in range(130)], 0)
        for size, low in zip(symbolic, least.tolist(), strict=True):
            assert not surely(size - low - 1)
            proofs += surely(size - low)
    assert proofs > 500


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_same_padding_in_tflite(dtype, programs, rng):
    def pooling(height, width):
        x = T(dtype, (1, height, width, 5), *([0.1, 3] if dtype == "int8" else []))
        y = x.like((1, -(-height // 2), -(-width // 2), 5))
        how = {"stride_h": 2, "stride_w": 2, "filter_height": 3, "filter_width": 2}
        return x, content(graph(op("AVERAGE_POOL_2D", [x], y, "Pool2D", padding="SAME", **how)))

    interpreter = lw.Interpreter(model_content=pooling(8, 8)[1])
    index = interpreter.get_input_details()[0]["index"]
    for number, size in enumerate([(9, 9), (10, 10), (11, 11), (12, 13), (15, 12), (14, 16)]):
        x, fixed = pooling(*size)
        interpreter.resize_tensor_input(index, x.shape)
        values = [x.random(rng)]
        wanted = ours(fixed)(values)
        programs.clear()
        np.testing.assert_allclose(caller(interpreter)(values)[0], wanted[0], 1e-5, 1e-6)
        assert number < 3 or not programs
