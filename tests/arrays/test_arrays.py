"""The array functions' promises: exact corners, the arguments they take, and their refusals."""

import doctest
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support.array_checks import log_softmax64

import lanewise as lw
from lanewise.arrays import calls, ranges, reductions, scatter, softmax
from lanewise.runtime.settings import Setting


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("module", [ranges, reductions, scatter, softmax])
def test_the_examples_in_the_docstrings(module):
    failed, attempted = doctest.testmod(module, extraglobs={"np": np})
    assert attempted and not failed


def test_onnx_is_not_imported():
    code = "import sys, lanewise as lw; lw.top_k([1, 2], 1); lw.softmax([1.0]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "lanewise" in modules
    assert not {"onnx", "ml_dtypes"} & set(modules)


def test_softmax_at_the_extremes():
    np.testing.assert_allclose(lw.log_softmax(floats(1e10, 1e10)), -math.log(2), 1e-6)
    np.testing.assert_allclose(lw.log_softmax(floats(0, -20)), [-math.exp(-20), -20], 1e-5)
    np.testing.assert_array_equal(lw.log_softmax(floats(0, -np.inf)), [0, -np.inf])
    for row in ([0, np.nan], [0, np.inf], [-np.inf, -np.inf]):
        assert np.isnan(lw.softmax(floats(*row))).all()
    wide = floats(3e38, -3e38)
    for beta in (1e-38, -1e-38, 0.0):
        np.testing.assert_allclose(
            lw.log_softmax(wide, beta=beta), log_softmax64(wide, 0, beta), 1e-5
        )
    np.testing.assert_array_equal(lw.softmax(wide, beta=-1e300), [0, 1])


@pytest.mark.parametrize("shape", [(4_000_000,), (2_000_000, 2)])
def test_the_error_of_a_sum_does_not_grow(shape):
    x = np.full(shape, -0.1, np.float32)
    x[0] = 0
    assert abs(lw.log_softmax(x, 0) - log_softmax64(x, 0)).max() < 1e-5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_weight_is_within_its_bound(dtype):
    x = np.stack([np.zeros(1 << 19), np.linspace(-87, 0, 1 << 19)], dtype=dtype)
    exact = np.exp(x.astype(np.longdouble))
    exact /= exact.sum(0)
    assert (abs(lw.softmax(x, 0) / exact - 1) <= (4 - x) * np.finfo(dtype).eps).all()


def test_empty_arrays():
    empty = np.empty((0, 3), np.float32)
    assert lw.softmax(empty, 0).shape == lw.hardmax(empty, 0).shape == (0, 3)
    assert lw.top_k(empty, 2)[1].shape == (0, 2)
    assert lw.argmax(empty, 1).shape == (0,)
    np.testing.assert_array_equal(lw.reduce_max(empty, 0), [-np.inf] * 3)
    np.testing.assert_array_equal(lw.logsumexp(empty, 0), [-np.inf] * 3)
    np.testing.assert_array_equal(lw.reduce_prod(empty.astype(np.int8), 0), [1] * 3)
    np.testing.assert_array_equal(lw.scatter_elements([1, 2], [], []), [1, 2])


def test_integers_are_exact():
    assert lw.reduce_prod([-(2**62), 2]) == -(2**63)
    assert lw.reduce_prod([2**62] * 40 + [0]) == 0
    assert lw.arange(-(2**63), 2**63 - 1, 2**63 - 1).tolist() == [-(2**63), -1, 2**63 - 2]
    assert lw.scatter_elements([2**63 - 1], [0], [2**63 - 2], reduction="mean") == [2**63 - 2]


def test_ranges_of_plain_numbers():
    for bounds in [
        (0, 10),
        (3, 20, 4),
        (5, 5),
        (5, 2),
        (5, -5, -3),
        (0, 1, 0.25),
        (2**40, 2**40 + 2),
    ]:
        np.testing.assert_array_equal(lw.arange(*bounds), np.arange(*bounds), strict=True)
    assert lw.arange(np.float32(0), 2).dtype == np.float32
    for kind in (np.int8, np.uint8, np.int32, np.uint64):  # the span of the first overflows it
        first = -100 if np.iinfo(kind).min else 3
        wanted = np.array(range(first, 120, 7), kind)
        np.testing.assert_array_equal(lw.arange(kind(first), kind(120), 7), wanted, strict=True)


def test_awkward_arrays_give_the_same_result(rng):
    x = rng.normal(size=(3, 40)).astype(np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    swapped, unmasked = x.astype(x.dtype.newbyteorder()), np.ma.array(x)
    for awkward in (unaligned, swapped, unmasked, pickle.loads(pickle.dumps(x))):
        np.testing.assert_array_equal(lw.softmax(awkward, np.int64(1)), lw.softmax(x))
    np.testing.assert_array_equal(lw.softmax(x, out=swapped), lw.softmax(x))
    np.testing.assert_array_equal(lw.reduce_max(np.broadcast_to(x, (20, 3, 40)), 0), x)


def test_dlpack_alone_is_enough():
    class Foreign:
        def __dlpack__(self, **keywords):
            return floats(1, 3, 2).__dlpack__(**keywords)

    assert lw.argmax(Foreign()) == 1


@pytest.mark.slow
def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.linspace(-3, 3, 60, requires_grad=True).reshape(6, 10).T
    np.testing.assert_allclose(lw.softmax(x), x.softmax(-1).detach(), 1e-5)
    assert lw.top_k(x.bfloat16(), 2)[1].tolist() == x.topk(2).indices.tolist()
    out = torch.zeros(10)
    assert lw.reduce_max(x, 1, out=out) is out
    assert out.tolist() == x.amax(1).tolist()


def test_an_out_that_overlaps_an_input(rng):
    memory = rng.random(1001)
    wanted = lw.softmax(memory[:-1].reshape(100, 10))
    got = lw.softmax(memory[:-1].reshape(100, 10), out=memory[1:].reshape(100, 10))
    np.testing.assert_array_equal(got, wanted)
    order = np.array([1, 2, 0])
    assert lw.scatter_elements(order, order, order, out=order).tolist() == [0, 1, 2]


def test_a_large_result_is_not_reused_while_a_view_of_it_lives():
    views = [lw.arange(start, start + 1_000_000)[:3] for start in range(4)]
    assert [view[0] for view in views] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: lw.log_softmax(x.T, 0, out=out.T),
        lambda x, out: lw.softmax(out, out=out),
        lambda x, out: lw.log_softmax_top_k(x, 5),
        lambda x, out: lw.argmax(x[:, ::2]),
        lambda x, out: lw.scatter_nd(out, [[1]], x[:1], out=out),
    ],
)
def test_only_a_small_workspace_is_needed(call):
    x, out = np.ones((2, 64, 32000), np.float32)
    words = calls.shared_settings().words
    limit, words[Setting.MEMORY_LIMIT] = words[Setting.MEMORY_LIMIT], 1_000_000
    try:
        call(x, out)
        with pytest.raises(lw.LimitError):
            lw.softmax(x)
    finally:
        words[Setting.MEMORY_LIMIT] = limit


X, Q = np.ones((2, 3), np.float32), np.ones(3, np.int8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lw.softmax(X, 2), r"softmax: axis 2 is out of range for float32\[2, 3\]"),
        (lambda: lw.softmax(X, 1.0), "axis must be a 64-bit integer"),
        (lambda: lw.softmax(np.float32(1)), "out of range"),
        (lambda: lw.softmax(Q), "floating-point values, but got int8"),
        (lambda: lw.softmax(X.astype(complex)), "complex128"),
        (lambda: lw.softmax(X, beta=math.nan), "beta must be finite"),
        (lambda: lw.softmax([[1.0], []]), "x is not an array"),
        (lambda: lw.softmax(np.ma.masked_equal(X, 1)), "masked"),
        (lambda: lw.softmax(X, out=X.T.copy()), r"out must be float32\[2, 3\]"),
        (lambda: lw.softmax(X, out=X.astype(float)), r"it is float64\[2, 3\]"),
        (lambda: lw.softmax(X, out=np.broadcast_to(X, X.shape)), "can be written"),
        (lambda: lw.softmax(X, out=X.tolist()), "can be written"),
        (lambda: lw.softmax(np.broadcast_to(X[0], (1 << 40, 3))), "bytes of memory"),
        (lambda: lw.top_k(X, 5), r"k is 5, but axis 1 of float32\[2, 3\] has length 3"),
        (lambda: lw.top_k(X, 1.5), "k must be a 64-bit integer"),
        (lambda: lw.top_k(X, 2**70), "k must be a 64-bit integer"),
        (lambda: lw.argmax(X[:0], 0), "empty"),
        (lambda: lw.reduce_max(X, (0, -2)), "twice"),
        (lambda: lw.reduce_prod([2**32, 2**31]), "does not fit in int64"),
        (lambda: lw.arange(0, 1, 0), "delta must not be 0"),
        (lambda: lw.arange(0, math.inf), "finite"),
        (lambda: lw.arange(0, 1e30), "memory"),
        (lambda: lw.arange(0, 300, dtype=np.uint8), "299 does not fit in uint8"),
        (lambda: lw.arange(0, 3, dtype="text"), "no numeric type"),
        (lambda: lw.scatter_elements(Q, [3], [1]), "index 3 is out of range for axis 0"),
        (lambda: lw.scatter_nd(X, [[0, -4]], [1]), "index -4 is out of range for axis 1"),
        (lambda: lw.scatter_nd(X[:, :0], [[2]], X[:1, :0]), "index 2 is out of range"),
        (lambda: lw.scatter_elements(Q, [0.0], [1]), "int32 or int64"),
        (lambda: lw.scatter_elements(Q, [0], [1.5]), "same dtype"),
        (lambda: lw.scatter_elements(Q, [0], [1], reduction="sum"), 'it is "sum"'),
        (lambda: lw.quantized_softmax(X, 0.1), "int8 or uint8"),
        (lambda: lw.quantized_softmax(Q, 0.1, beta=-1), "beta must be a positive"),
        (lambda: lw.quantized_log_softmax(Q, 1, method="fixed_point", output_scale=1), "1/16"),
        (lambda: lw.set_num_threads(-1), "number of threads"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(lw.LanewiseError, match=message):
        call()


def test_a_refusal_leaves_out_as_it_was():
    out, indices = np.arange(1000), np.append(np.arange(999), 1000)
    for data in (out, -out):
        with pytest.raises(lw.InvalidInputError):
            lw.scatter_elements(data, indices, -indices, out=out)
    with pytest.raises(lw.InvalidInputError):
        lw.reduce_prod(np.outer(indices == 1000, [2**40, 2**40]) + 1, 1, out=out)
    np.testing.assert_array_equal(out, np.arange(1000))


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_threads_share_a_large_scatter_without_reordering(reduction, rng):
    for shape in [(200_000,), (50, 40)]:
        data, rows = np.zeros(shape, np.float32), rng.integers(-50, 50, 30_000)
        updates = rng.normal(size=(len(rows), *shape[1:])).astype(np.float32)
        got = lw.scatter_nd(data, rows[:, None], updates, reduction=reduction)
        (np.add.at if reduction == "add" else np.ndarray.__setitem__)(data, rows, updates)
        np.testing.assert_array_equal(got, data)


@pytest.mark.parametrize(("reduction", "dtype"), [("max", "f4"), ("min", "f4"), ("max", "i2")])
def test_many_updates_to_few_places(reduction, dtype, rng):
    combine, sign = (np.maximum, 1) if reduction == "max" else (np.minimum, -1)
    for rise in (0, 0.1):
        data, places = np.zeros((2, 21), dtype), rng.integers(-21, 21, (2, 9001))
        updates = (sign * (rng.normal(0, 300, places.shape) + rise * np.arange(9001))).astype(dtype)
        if dtype == "f4":
            data[0, 20] = updates[1, 7000] = np.nan
        got = lw.scatter_elements(data, places, updates, 1, reduction=reduction)
        with np.errstate(invalid="ignore"):
            combine.at(data, ([[0], [1]], places), updates)
        np.testing.assert_array_equal(got, data)
    places[1, 8000], updates[1, 8000] = 21, 0
    with pytest.raises(lw.InvalidInputError, match="index 21"):
        lw.scatter_elements(data, places, updates, 1, reduction=reduction)


@pytest.mark.parametrize("width", [40, 1001])
def test_threads_share_a_scatter_with_an_index_for_each_element(width, rng):
    data, rows = np.zeros((9, width), np.float32), rng.integers(-9, 9, (90_000 // width, width))
    updates = rng.normal(size=rows.shape).astype(np.float32)
    got = lw.scatter_elements(data, rows, updates, reduction="add")
    np.add.at(data, (rows, np.arange(width)), updates)
    np.testing.assert_array_equal(got, data)
