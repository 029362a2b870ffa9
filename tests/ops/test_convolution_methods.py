"""Each method that the cost model can choose is exact on whole numbers, for any layer it takes."""

import numpy as np
import pytest
from support.helpers import function, model
from support.rewriting import flops, loaded
from support.single_node import channels_last, codes, pick
from support.sums import convolved, kernels_of

from lanewise.graph.known import constant
from lanewise.ops import convolution
from lanewise.ops.convolution import conv, conv_integer
from lanewise.ops.convolution_costs import Choice, Method


def seeds(quick, slow):
    later = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, quick + slow))
    return pytest.mark.parametrize("seed", [*range(quick), *later])


def drawn(rng, group, channels, maps):
    rank = pick(rng, 1, 2, 2, 2, 3)
    kernel = [pick(rng, 1, 2, 3, 3, 5, 9 if rank < 3 else 3) for _ in range(rank)]
    attributes = {
        "group": group,
        "dilations": [pick(rng, 1, 1, 2) for _ in kernel],
        "strides": [pick(rng, 1, 1, 2, 5) for _ in kernel],
        "pads": [pick(rng, 0, taps // 2) for taps in kernel * 2],
    }
    sides = [2 * taps + pick(rng, 0, 3, 17 if rank < 3 else 5) for taps in kernel]
    x = codes(rng, np.int8, pick(rng, 1, 2), group * channels, *sides)
    return x, codes(rng, np.int8, group * maps, channels, *kernel), attributes


def force(monkeypatch, method):
    monkeypatch.setattr(convolution, "by_live_taps", lambda *_: None)
    monkeypatch.setattr(convolution, "cheapest", lambda layer: Choice(method, 0))


@seeds(6, 30)
def test_groups_side_by_side(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    channels, maps = pick(rng, (1, 1), (1, 1), (4, 4), (1, 2), (2, 1), (3, 3), (8, 4))
    x, w, attributes = drawn(rng, pick(rng, 3, 21, 70), channels, maps)
    force(monkeypatch, Method.SIDE_BY_SIDE)
    if seed % 3 == 0:
        x, w, zeros = (x // 8).astype(np.float32), w.astype(np.float32), (0, 0)
        layer = function(lambda x: conv(x, constant(w), **attributes), specialise=seed % 2)
    else:
        x = x.view(pick(rng, np.uint8, np.int8))
        zeros = x.flat[0], codes(rng, np.int8, len(w)) * pick(rng, 0, 0, 1)
        layer = function(
            lambda x: conv_integer(x, *map(constant, (w, *zeros)), **attributes),
            specialise=seed % 2,
        )
    centred = (w.T.astype(int) - zeros[1]).T
    wanted = convolved(x.astype(int) - zeros[0], centred, **attributes)
    np.testing.assert_array_equal(layer.call(channels_last(x))[0], wanted)
    assert "lanewise_depthwise" in kernels_of(layer)


@seeds(3, 15)
def test_pixels_in_lanes(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    x, w, attributes = drawn(rng, pick(rng, 1, 1, 3), pick(rng, 1, 3, 5), pick(rng, 1, 2, 7, 19))
    force(monkeypatch, Method.PLANAR)
    layer = function(
        lambda x: conv(x, constant(w.astype(np.float32)), **attributes), specialise=seed % 2
    )
    wanted = convolved(x.astype(int), w.astype(int), **attributes)
    np.testing.assert_array_equal(layer.call(x.astype(np.float32))[0], wanted)
    assert "lanewise_thin_product" in kernels_of(layer)


def test_slabs_of_channels_cover_bands_of_rows_and_a_tail(rng):
    x, w = codes(rng, np.int8, 1, 300, 19, 21), codes(rng, np.int8, 300, 1, 5, 5)
    how = {"group": 300, "pads": [2] * 4}
    layer = function(lambda x: conv(x, constant(w.astype(np.float32)), **how), specialise=True)
    (got,) = layer.call(channels_last(x.astype(np.float32)))
    np.testing.assert_array_equal(got, convolved(x.astype(int), w.astype(int), **how))


def test_a_depthwise_layer_on_an_image_one_pixel_wide(rng):
    x, w = codes(rng, np.int8, 2, 8, 9, 1), codes(rng, np.int8, 8, 1, 2, 1)
    graph = model(
        "g (float[N, 8, 9, 1] x) => (y) { y = Conv<group = 8>(x, w) }", w=w.astype(np.float32)
    )
    (got,) = loaded(graph).run(None, {"x": channels_last(x.astype(np.float32))})
    np.testing.assert_array_equal(got, convolved(x.astype(int), w.astype(int), group=8))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dilation", "most_share"),
    [
        ((1, 96, 38, 38), (96, 1, 3, 3), 24, 0.7),
        ((2, 16, 30, 30), (40, 16, 3, 3), 13, 0.75),
        ((1, 64, 4, 4, 6), (16, 64, 5, 5, 5), 1, 0.75),
    ],
)
def test_pieces_leave_out_the_padding(x_shape, w_shape, dilation, most_share, rng):
    x, w = ((codes(rng, np.int8, *shape) // 8).astype(np.float32) for shape in (x_shape, w_shape))
    rank, reach = x.ndim - 2, w_shape[2] // 2 * dilation
    how = {"group": x_shape[1] // w_shape[1], "dilations": [dilation] * rank}
    how["pads"] = [reach] * 2 * rank
    listed = ", ".join(f"{name}={value}" for name, value in how.items())
    text = f"g (float{list(x_shape)} x) => (float[] y) {{ y = Conv<{listed}>(x, w) }}"
    (got,) = loaded(content := model(text, w=w)).run(None, {"x": x})
    np.testing.assert_array_equal(got, convolved(x.astype(int), w.astype(int), **how))
    assert flops(content, {"x": x}) <= most_share * 2 * got.size * w[0].size
