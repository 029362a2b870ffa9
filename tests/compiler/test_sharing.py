"""Layers, and classes of shape, share compiled code. The answers come from float64."""

import itertools
import threading

import numpy as np
import pytest
from support.helpers import model, peer

import lanewise as lw
from lanewise.jit import helpers


def entries(program, name):
    every = {part for kernel in program.kernels for part in (kernel, *kernel.parts)}
    return {source for source in every if name in source.entry}


def test_dense_layers_of_any_size_share_one_kernel(programs, rng):
    widths = [40, 64, 128, 192, 60]  # which take one shape of tile at any vector width
    weights = [rng.standard_normal(pair, np.float32) for pair in itertools.pairwise(widths)]
    nodes = " ".join(f"p{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(p{n})" for n in range(4))
    named = {f"w{n}": w for n, w in enumerate(weights)}
    content = model(f"g (float[N, 40] x0) => (float[N, 60] x4) {{ {nodes} }}", **named)
    session = lw.InferenceSession(content)
    for rows in (50, 7, 1):
        wanted = x = rng.standard_normal((rows, 40), np.float32)
        for w in weights:
            wanted = np.maximum(wanted @ w.astype(float), 0)
        np.testing.assert_allclose(session.run(None, {"x0": x})[0], wanted, 1e-4, 0.01)
    assert len(entries(programs[0], "add_slice")) == 1
    assert len(entries(programs[0], "add_tile")) <= 2  # where products pair: for many rows, or few
    assert len(entries(programs[0], "product")) <= 3  # with whole panels, without, or paired


def test_a_batch_of_two_has_the_products_of_a_batch_of_one(programs, rng):
    text = """g (float[N, 8, H, W] x) => (float[N, 24, P, Q] y) {
        a = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, first) b = Relu(a)
        c = Conv<pads=[1, 1, 1, 1], group=24>(b, taps) d = Relu(c)
        e = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(d, last) y = Relu(e) }"""
    shapes = {"first": (24, 8, 3, 3), "taps": (24, 1, 3, 3), "last": (24, 24, 3, 3)}
    content = model(text, **{k: rng.standard_normal(v, np.float32) / 8 for k, v in shapes.items()})
    ours, theirs = lw.InferenceSession(content), peer(content)
    for batch in (1, 2):
        feeds = {"x": rng.standard_normal((batch, 8, 21, 18), np.float32)}
        np.testing.assert_allclose(ours.run(None, feeds)[0], theirs.run(None, feeds)[0], 1e-4, 1e-4)
    one, two = programs
    for name in ("product", "add_slice", "depthwise"):
        assert entries(one, name) and entries(two, name) == entries(one, name)


def test_shared_jobs_are_all_done_and_leave_no_thread():
    done = []
    with helpers.sharing() as later:
        for number in range(50):
            later(lambda number=number: done.append(number))
    assert sorted(done) == list(range(50))
    with pytest.raises(ZeroDivisionError), helpers.sharing() as later:
        later(lambda: 1 / 0)
    assert not any(thread.name == "lanewise helper" for thread in threading.enumerate())


def test_jobs_are_done_where_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = []
    with helpers.sharing() as later:
        later(lambda: done.append(threading.current_thread()))
    assert done == [threading.current_thread()]
