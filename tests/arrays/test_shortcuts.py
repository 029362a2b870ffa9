"""A call that an array function has seen the like of skips Python, and means the same."""

import copy
import gc
import inspect
import pickle
import pydoc
import sys

import numpy as np
import pytest

import lanewise as lw


def outcome(function, *arguments, **keywords):
    try:
        result = function(*arguments, **keywords)
    except lw.LanewiseError as error:
        return str(error)
    if isinstance(result, tuple):
        return [(array.dtype, array.tolist()) for array in result]
    return result.dtype, result.tolist()


def agrees_with_python(function, *arguments, **keywords):
    expected = outcome(function.__wrapped__, *arguments, **keywords)
    function._patience = 0
    for _ in range(2):
        assert outcome(function, *arguments, **keywords) == expected, (arguments, keywords)


def python_calls(function, *arguments, **keywords):
    """How many Python functions the second such call enters."""
    function._patience = 0
    function(*arguments, **keywords)
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    function(*arguments, **keywords)
    sys.setprofile(None)
    return events.count("call")


def test_they_look_like_functions():
    assert pickle.loads(pickle.dumps(lw.argmax)) is copy.deepcopy(lw.argmax) is lw.argmax
    assert inspect.signature(lw.top_k).parameters["largest"].annotation is bool
    assert "first maximum" in pydoc.render_doc(lw.argmax)
    with pytest.raises(TypeError, match=r"argmax\(\) got an unexpected keyword argument 'dim'"):
        lw.argmax(np.zeros(2), dim=0)


def test_a_known_call_enters_no_python():
    x = np.zeros((2, 3), np.float32)
    assert python_calls(lw.argmax, x, axis=np.int64(1)) == 0
    assert python_calls(lw.top_k, x, 2) == 0
    assert python_calls(lw.arange, np.int32(1), np.int32(9)) == 0
    assert python_calls(lw.argmax, [1.0, 2.0]) == 0
    assert python_calls(lw.softmax, [1, 2]) == 0
    assert python_calls(lw.softmax, x, out=x) == 0
    assert python_calls(lw.reduce_max, x, [np.int8(0)], out=np.zeros(3, np.float32)) == 0
    assert python_calls(lw.arange, np.array(1), 4, out=np.zeros(3)) == 0
    assert python_calls(lw.argmax, x.astype(">f4")) == 0
    assert python_calls(lw.argmax, x.view(np.recarray)) == 0
    assert python_calls(lw.argmax, np.ma.array(x)) > 0


def test_calls_that_differ_a_little(rng):
    x, axes = rng.standard_normal((3, 4), np.float32), [0]
    for axis in (0, 1, True, 1.0, np.int64(0), np.int64(1), (0,), (1,), None, 2, axes):
        agrees_with_python(lw.reduce_max, x, axis)
    axes[0] = 1
    agrees_with_python(lw.reduce_max, x, axes)
    for keywords in ({"axis": 1}, {"keepdims": 1}, {"axis": 0, "keepdims": 1}):
        agrees_with_python(lw.reduce_max, x, **keywords)
    for k in (1, 2, 5, -1, 2**63, -(2**63), np.int8(2), np.int8(3), True):
        agrees_with_python(lw.top_k, x, k, 1)
    for beta in (1.0, 0.5, 0.25, 1, np.inf):
        agrees_with_python(lw.softmax, x, beta=beta)
    for dtype in (np.int8, np.uint8):
        agrees_with_python(lw.quantized_softmax, np.arange(4, dtype=dtype), 0.1)
    agrees_with_python(lw.reduce_max, np.ma.masked_less(x, 0), 0)


@pytest.mark.slow
def test_tensors_of_each_kind():
    torch = pytest.importorskip("torch")
    x = torch.tensor([1.0, 3.0, 2.0])
    for tensor in (x, x.double(), x.bfloat16(), x.clone().requires_grad_(), x._neg_view(), x):
        agrees_with_python(lw.reduce_max, tensor)
    for dtype in (torch.int8, torch.uint8):
        agrees_with_python(lw.quantized_softmax, x.to(dtype), 0.1)
    agrees_with_python(lw.scatter_nd, x, torch.tensor([[5]]), x[:1])
    assert python_calls(lw.argmax, x) == 0
    grid = torch.arange(24.0).reshape(4, 6)
    for view in (grid[1:, 2::2], grid.T, grid[2].expand(3, 6), grid[:0], torch.nn.Parameter(grid)):
        for _ in range(2):
            assert lw.reduce_max(view, 1).tolist() == view.amax(1).tolist()
    for unreadable in (grid.to_sparse(), grid.to("meta")):
        assert "not an array" in outcome(lw.reduce_max, unreadable, 1)
    for axis in (torch.tensor(0), torch.tensor(1), torch.tensor(1.0), torch.tensor([0, 1])):
        agrees_with_python(lw.reduce_max, grid, axis)
    for out in (torch.zeros(4), torch.zeros(8)[::2], grid[:, 0]):
        assert lw.reduce_max(grid, 1, out=out) is out
        assert out.tolist() == [5, 11, 17, 23]


def test_arguments_that_must_be_read_first():
    x = np.arange(6.0).reshape(2, 3)
    for axis in (np.array(0), np.array(1), np.array([1]), np.array(1.0), [0], [1], [True], [0, 1]):
        agrees_with_python(lw.reduce_max, x, axis)
    for k in (np.array(1), np.array(2), np.array(True), np.array(1.0), np.uint64(2**63)):
        agrees_with_python(lw.top_k, x, k)
    for start in (np.array(1), np.array(2), np.array(0.5), np.array(1, np.int8), np.array([1, 2])):
        agrees_with_python(lw.arange, start, 4)
    for indices in ([], [0.5], [1], [True], [2**70]):
        for updates in ([1], [300], [1.5], []):
            agrees_with_python(lw.scatter_elements, np.zeros(2, np.int8), indices, updates)


def test_lists_are_read_as_numpy_reads_them(rng):
    cube, endless = rng.integers(-9, 9, (2, 3, 4)), []
    endless.append(endless)
    lists = (
        cube.tolist(),
        (cube / 3).tolist(),
        [[1], [2]],
        [1, 2.5],
        [2.5, 1],
        [True],
        [2**63],
        [[]],
    )
    for given in (*lists, [[1, 2], (3, 4.5)], (2**62 + 1, 0.5), ((), ())):
        np.testing.assert_array_equal(lw.reduce_max(given, ()), np.array(given), strict=True)
    for ragged in ([[1], [2, 3]], [[1.0], 2.0], [1, [2]], [[[1]], [2]], endless):
        assert "not an array" in outcome(lw.reduce_max, ragged, ())


def test_an_out_is_checked_in_every_call(rng):
    def views(memory):
        rows = memory.reshape(-1, 20)
        return [
            rows[:3],
            rows[1:4],
            rows[3:6],
            rows[4:1:-1],
            rows[:6:2],
            memory[:60].reshape(20, 3).T,
        ]

    start, lw.softmax._patience = rng.random(120), 0
    for source, target in rng.integers(6, size=(100, 2)):
        memory, wanted = start.copy(), start.copy()
        views(wanted)[target][...] = lw.softmax(views(start)[source])
        out = views(memory)[target]
        assert lw.softmax(views(memory)[source], out=out) is out
        np.testing.assert_allclose(memory, wanted, 1e-14)
    x, swapped = views(start)[0], np.zeros((3, 20), ">f8")
    np.testing.assert_array_equal(lw.softmax(x, out=swapped), lw.softmax(x))
    assert "can be written" in outcome(lw.softmax, x, out=np.frombuffer(bytes(480)).reshape(3, 20))
    data, places, lw.scatter_nd._patience = np.ones(2), np.array([[0]]), 0
    for out in (data, np.zeros(2), data):
        assert lw.scatter_nd(data, places, np.array([5.0]), out=out).tolist() == [5, 1]


def test_a_result_leaks_no_reference():
    x = np.zeros(3, np.float32)
    counts = [(sys.getrefcount(lw.argmax(x)), sys.getrefcount(x)) for _ in range(3)]
    assert counts[0] == counts[2]
    view = x.view(np.recarray)  # each reading of it is a new array, which refers to `x`
    before = sys.getrefcount(x), sys.getrefcount(view)
    for axis in (0, 0, 0, 1, 1):
        outcome(lw.softmax, view, axis, out=view)
    gc.collect()  # the errors' frames
    assert (sys.getrefcount(x), sys.getrefcount(view)) == before


@pytest.mark.parametrize("kind", [int, float, np.int8, np.float32])
def test_ranges(kind, rng):
    for bounds in rng.integers(-9, 9, (100, 3)):
        given = [*map(kind, bounds)]
        if bounds[2] == 0:
            assert "delta" in outcome(lw.arange, *given)
        else:
            assert outcome(lw.arange, *given) == (np.dtype(kind), [*range(*bounds)])


def test_ranges_at_the_limits():
    for start in (0, 2**61, 2**63 - 3):
        assert lw.arange(start, start + 3).tolist() == [start, start + 1, start + 2]
    for limit in (127, 128):
        assert lw.arange(125, limit, dtype=np.int8).tolist() == [*range(125, limit)]
    assert "does not fit" in outcome(lw.arange, 125, 129, dtype=np.int8)
    assert lw.arange(0.0, 2.0, dtype=np.int8).tolist() == [0, 1]
    assert "finite" in outcome(lw.arange, 0.0, 10**400)
