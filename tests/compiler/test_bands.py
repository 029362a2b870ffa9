"""Chains of layers that run band by band give the same answers in less memory."""

import numpy as np
import pytest
from support.helpers import model, peer
from support.rewriting import loaded
from support.single_node import pick

from lanewise.export import export_model
from lanewise.graph import bands
from lanewise.profiling.recorder import recording


def chain(rng, quantized, side):
    """Expand, depthwise and project, twice. Whole numbers and steps of 2^n make all of it exact."""
    constants, nodes, channels = {"step": np.float32(2), "base": np.uint8(100)}, [], 3
    constants["one"] = np.float32(1)
    for n in range(6):
        taps = pick(rng, 3, 3, 5) if n % 3 == 1 else pick(rng, 1, 1, 3)
        group, maps = (
            (channels, channels) if n % 3 == 1 else (1, pick(rng, 24, 33) if n % 3 < 2 else 5)
        )
        constants[f"k{n}"] = rng.integers(-1, 2, (maps, channels // group, taps, taps), np.int8)
        pads, stride = [pick(rng, 0, taps // 2, taps // 2) for _ in range(4)], 1 + (n == 4)
        how = f"group={group}, pads={pads}, strides={[stride] * 2}"
        codes = f"q{n} = QuantizeLinear(x{n}, step, base) r{n} = DequantizeLinear(q{n}, step, base)"
        nodes += [
            f"{codes} w{n} = DequantizeLinear(k{n}, one)"
            if quantized
            else f"r{n} = Clip(x{n}, one, top) w{n} = Cast<to=1>(k{n})",
            f"x{n + 1} = Conv<{how}>(r{n}, w{n})",
        ]
        channels = maps
    nodes.append("y = MaxPool<kernel_shape=[1,1]>(x6)")
    text = f"g (float[1, 3, {side}, 24] x0) => (float[] y) {{ {' '.join(nodes)} }}"
    return model(text, 21, top=np.float32(9), **constants)


def answer_and_arena(content, feeds):
    session = loaded(content)
    session.run(None, feeds)
    with recording(session.settings) as events:
        (got,) = session.run(None, feeds)
    return got, events[0].arena_bytes


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_drawn_chains(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    side = int(rng.integers(150, 200))
    content = chain(rng, seed % 2, side)
    feeds = {"x0": rng.integers(-20, 20, (1, 3, side, 24)).astype(np.float32)}
    whole = answer_and_arena(content, feeds)[1]
    monkeypatch.setattr(
        bands, "_banded", lambda s, o, *_, real=bands._banded: real(s, o, whole // 16, whole // 24)
    )
    monkeypatch.setattr(bands, "_LARGE_CACHES", 0)
    got, arena = answer_and_arena(content, feeds)
    np.testing.assert_array_equal(got, *peer(content, optimise=False).run(None, feeds))
    assert arena < 0.8 * whole


@pytest.mark.slow
def test_an_export_never_holds_the_expanded_tensors(tmp_path):
    content = chain(np.random.default_rng(0), True, 200)
    assert export_model(content, tmp_path, target="cortex-m4").arena_bytes < 200 * 24 * 24
