"""Models of one node, run here and by onnxruntime."""

import numpy as np
from onnx import helper, numpy_helper

from support.helpers import peer
from support.plans import assert_plans_agree, symbolic


def one_node(operator, inputs, *, outputs=1, opset=22, fixed=(), attributes=None, gives=0, **more):
    """A model and its feeds. The inputs numbered in `fixed` are constants; no size is declared.

    `gives` is the outputs' element type, for the few operators that do not imply it.
    """
    domain, _, name = operator.rpartition(".")
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    arrays = {key: np.asarray(x) for key, x in zip(names, inputs, strict=True) if key}
    constants = [numpy_helper.from_array(arrays.pop(names[n]), names[n]) for n in fixed if names[n]]
    ports = [
        helper.make_tensor_value_info(
            key, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
        )
        for key, x in arrays.items()
    ]
    results = [f"y{n}" for n in range(outputs)]
    node = helper.make_node(name, names, results, domain=domain, **(attributes or {}), **more)
    made = [
        helper.make_tensor_value_info(y, gives, None)
        if gives
        else helper.make_empty_tensor_value_info(y)
        for y in results
    ]
    graph = helper.make_graph([node], "g", ports, made, constants)
    versions = {"": opset, "com.microsoft": 1, "ai.onnx.ml": 5 if name == "TreeEnsemble" else 4}
    opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), arrays


def _both_ways(content, feeds, tolerance=1e-5):
    """By default one node is specialised on its sizes, which in a real model it would not be."""
    return assert_plans_agree(
        content, feeds, tolerance=tolerance, steps=int(tolerance), ways=[symbolic]
    )


def run(operator, *inputs, **settings):
    return _both_ways(*one_node(operator, inputs, **settings))


def agree(operator, *inputs, tolerance=1e-5, **settings):
    """Check each output against onnxruntime's."""
    content, feeds = one_node(operator, inputs, **settings)
    expected = peer(content).run(None, feeds)
    shapes = [None if x is None else np.shape(x) for x in inputs]
    answers = zip(_both_ways(content, feeds, tolerance), expected, strict=True)
    for number, (got, wanted) in enumerate(answers):
        what = f"output {number}\nof {shapes} {settings}"
        relative = tolerance if got.dtype.kind == "f" else 0
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), what
        np.testing.assert_allclose(got, wanted, relative, tolerance, err_msg=what)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def codes(rng, dtype, *shape):
    """Integers from all of a dtype's range."""
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def channels_last(x):
    """The same values, with axis 1 innermost in memory."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)
