"""A call that an array function has seen the like of skips Python, and means the same."""

import copy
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
    assert python_calls(lw.argmax, [1.0, 2.0]) > 0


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
    assert python_calls(lw.argmax, x) == 1  # the one that reads its memory


def test_a_result_leaks_no_reference():
    x = np.zeros(3, np.float32)
    counts = [(sys.getrefcount(lw.argmax(x)), sys.getrefcount(x)) for _ in range(3)]
    assert counts[0] == counts[2]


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
