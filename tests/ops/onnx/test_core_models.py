"""Range, TopK, scatter and the reductions in models, with their bounds given at run time."""

import numpy as np
import pytest
from support.helpers import session

import lanewise as lw


def ranges(kind):
    model = session(f"g ({kind} a, {kind} b, {kind} c) => ({kind}[?] y) {{ y = Range(a, b, c) }}")
    dtype = {"float": np.float32, "int64": np.int64}[kind]
    return lambda *bounds: model.run(None, dict(zip("abc", map(dtype, bounds), strict=True)))[0]


def test_integer_ranges_up_to_the_ends_of_int64():
    run, low, high = ranges("int64"), -(2**63), 2**63 - 1
    for bounds in [
        (0, 5, 1),
        (9, 0, -2),
        (3, 3, 1),
        (low, high, high),
        (high, low, low),
        (high - 2, high, 1),
        (0, high, high),
    ]:
        assert run(*bounds).tolist() == list(range(*bounds))


def test_a_float_range_does_not_drift():
    run, delta = ranges("float"), float(np.float32(0.1))
    for limit in (0.05, 3.05, 100_000.05):
        wanted = np.arange(int(np.ceil(float(np.float32(limit)) / delta))) * delta
        np.testing.assert_array_equal(run(0, limit, delta), wanted.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("kind", "bounds", "message"),
    [
        ("int64", (0, 5, 0), "delta must not be 0"),
        ("int64", (-(2**63), 2**63 - 1, 1), "memory"),
        ("int64", (0, 2**45, 1), "memory"),
        ("float", (0, 5, 0), "delta must not be 0"),
        ("float", (0, np.nan, 1), "finite"),
        ("float", (0, 1e30, 1), "memory"),
    ],
)
def test_ranges_that_are_refused(kind, bounds, message):
    run = ranges(kind)
    with pytest.raises(lw.LanewiseError, match=message):
        run(*bounds)
    assert run(0, 2, 1).tolist() == [0, 1]


def test_k_may_change_from_call_to_call(rng):
    model = session(
        "g (float[B, N] x, int64[1] k) => (float[?, ?] v, int64[?, ?] i) { v, i = TopK(x, k) }"
    )
    for length, k in [(20, 3), (500, 40), (20, 0), (7, 7), (70_000, 2), (20, 1)]:
        x = rng.integers(0, 9, (2, length)).astype(np.float32)
        _, indices = model.run(None, {"x": x, "k": np.array([k])})
        np.testing.assert_array_equal(indices, np.argsort(-x, kind="stable")[:, :k])


def test_strings_are_scattered_but_not_ranked():
    words = np.array(["a", "b", "c"], object)
    model = session(
        "g (string[3] x, string[1] u) => (string[3] y) { y = ScatterElements(x, i, u) }", i=[-1]
    )
    assert model.run(None, {"x": words, "u": words[:1]})[0].tolist() == ["a", "b", "a"]
    with pytest.raises(lw.LanewiseError, match="string"):
        session("g (string[3] x) => (int64[1] y) { y = ArgMax(x) }").run(None, {"x": words})


def test_a_scatter_with_empty_tuples_updates_the_whole_tensor():
    data, updates = np.ones((2, 20), np.int32), np.arange(120, dtype=np.int32).reshape(3, 2, 20)
    got = lw.scatter_nd(data, np.empty((3, 0), np.int64), updates, reduction="add")
    np.testing.assert_array_equal(got, data + updates.sum(0))
