"""Each method that the cost model can choose is exact on whole numbers, for any layer it takes."""

import math

import numpy as np
import pytest
from support.helpers import model
from support.rewriting import loaded
from support.single_node import codes, pick
from support.sums import convolved

from lanewise.jit.targets import host
from lanewise.kernels.product import tile
from lanewise.ops import convolution, convolution_costs
from lanewise.ops.convolution_costs import Choice, Method
from lanewise.profiling.recorder import recording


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


def check(x, w, attributes, zeros=None, declared=True):
    """Gives the steps. Without `zeros`, the whole numbers are convolved as floats."""
    x_zero, w_zero = zeros or (0, 0)
    wanted = convolved(x.astype(int) - x_zero, (w.T.astype(int) - w_zero).T, **attributes)
    listed = ", ".join(f"{name}={value}" for name, value in attributes.items())
    if zeros:
        node, constants = f"ConvInteger<{listed}>(x, w, a, b)", {"w": w, "a": x_zero, "b": w_zero}
    else:
        x, node, constants = x.astype("f"), f"Conv<{listed}>(x, w)", {"w": w.astype("f")}
    shape = ",".join(str(n) if declared or a == 1 else f"n{a}" for a, n in enumerate(x.shape))
    given, made = (x.dtype.name, "int32") if zeros else ("float", "float")
    session = loaded(model(f"g ({given}[{shape}] x) => ({made}[] y) {{ y = {node} }}", **constants))
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], wanted)
    with recording(session.settings) as events:
        session.run(None, {"x": x})
    return events


def kernels(events):
    return {event.kernel_name for event in events}


def drawn_zeros(rng, x, w):
    return x.flat[0], codes(rng, np.int8, len(w)) * pick(rng, 0, 0, 1)


@seeds(3, 6)
def test_groups_side_by_side(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    channels, maps = pick(rng, (1, 1), (1, 1), (4, 4), (1, 2), (2, 1), (3, 3), (8, 4), (16, 2))
    x, w, attributes = drawn(rng, pick(rng, 3, 21, 70), channels, maps)
    force(monkeypatch, Method.SIDE_BY_SIDE)
    x = x.view(pick(rng, np.uint8, np.int8)) if seed % 3 else x // 16
    zeros = drawn_zeros(rng, x, w) if seed % 3 else None
    assert "depthwise" in kernels(check(x, w, attributes, zeros, declared=seed % 2))


@seeds(1, 4)
def test_pixels_in_lanes(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    x, w, attributes = drawn(rng, pick(rng, 1, 1, 3), pick(rng, 1, 3), pick(rng, 1, 2, 19, 32))
    force(monkeypatch, Method.PLANAR)
    assert "thin_product" in kernels(check(x, w, attributes, declared=seed % 2))


@seeds(2, 4)
def test_tap_by_tap(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    x, w, attributes = drawn(rng, pick(rng, 1, 1, 3), pick(rng, 1, 20), pick(rng, 1, 2, 5))
    force(monkeypatch, Method.TAP_BY_TAP)
    attributes |= {"strides": [1] * (x.ndim - 2), "pads": [*[1] * (x.ndim - 2), *w.shape[2:]]}
    assert "shifted_sum" in kernels(check(x // 4, w, attributes, declared=seed % 2))


@pytest.mark.skipif(not host().has("avx2"), reason="needs masked loads")
@seeds(2, 6)
def test_depthwise_in_planes(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    x, w, attributes = drawn(rng, pick(rng, 1, 3), 1, 1)
    force(monkeypatch, Method.DEPTHWISE_PLANAR)
    attributes["strides"][-1] = pick(rng, 1, 2)
    x = np.concatenate([x] * pick(rng, 1, 3), -2 if x.ndim > 3 else -1)  # for several bands
    assert "planar_depthwise" in kernels(check(x, w, attributes, declared=seed % 2))


@seeds(3, 8)
def test_few_maps_share_out_their_terms(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    x, w, attributes = drawn(rng, pick(rng, 1, 2), pick(rng, 64, 192), pick(rng, 1, 2, 3, 6))
    force(monkeypatch, Method.PRODUCT)
    monkeypatch.setattr(tile, "_WORTHWHILE", math.inf)  # any step that can be folded is
    x = x.view(pick(rng, np.uint8, np.int8)) if seed % 3 else x // 32
    check(x, w, attributes, drawn_zeros(rng, x, w) if seed % 3 else None, declared=seed % 2)


@seeds(1, 2)
def test_short_sums(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    x = codes(rng, np.int8, pick(rng, 1, 2), 5, 13, pick(rng, 23, 139))
    taps, stride = pick(rng, 1, 3), pick(rng, 1, 2)
    w = codes(rng, np.int8, pick(rng, 8, 24, 83), 5, taps, taps)
    attributes = {"strides": [1, stride], "pads": [taps // 2] * 4}
    force(monkeypatch, Method.PRODUCT)
    zeros = (x.flat[0], np.int8(0)) if seed % 2 else None
    assert "short_product" in kernels(check(x, w, attributes, zeros))


@pytest.mark.parametrize("channels", [300, 256])  # with a tail, and with spare ones between pixels
def test_slabs_of_channels_cover_bands_of_rows(channels, rng, monkeypatch):
    force(monkeypatch, Method.SIDE_BY_SIDE)
    x, w = codes(rng, np.int8, 1, channels, 19, 21), codes(rng, np.int8, channels, 1, 5, 5)
    check(x, w, {"group": channels, "pads": [2] * 4})


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dilation", "most_share"),
    [
        ((1, 96, 38, 38), (96, 1, 3, 3), 24, 0.7),
        pytest.param((2, 16, 30, 30), (40, 16, 3, 3), 13, 0.75, marks=pytest.mark.slow),
        pytest.param((1, 64, 4, 4, 6), (16, 64, 5, 5, 5), 1, 0.75, marks=pytest.mark.slow),
    ],
)
def test_pieces_leave_out_the_padding(x_shape, w_shape, dilation, most_share, rng, monkeypatch):
    monkeypatch.delitem(convolution_costs._ARITHMETIC, Method.DEPTHWISE_PLANAR)  # it skips rows too
    x, w = (codes(rng, np.int8, *shape) // 8 for shape in (x_shape, w_shape))
    rank, reach = x.ndim - 2, w_shape[2] // 2 * dilation
    how = {"group": x_shape[1] // w_shape[1], "dilations": [dilation] * rank}
    events = check(x, w, how | {"pads": [reach] * 2 * rank})
    assert sum(event.flops for event in events) <= most_share * 2 * x[:, 0].size * w.size
