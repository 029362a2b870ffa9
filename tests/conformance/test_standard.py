"""The ONNX standard's node tests. Run a part with `pytest -m slow tests/conformance -k relu`.

`standard_refusals.txt` lists those that do not pass. Each must be refused, never answered wrongly.
"""

import functools
import os
import pickle
import random
import re
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator
from support.plans import assert_plans_agree

import lanewise as lw
from lanewise import backend

pytestmark = pytest.mark.slow

REFUSED = set(Path(__file__).with_name("standard_refusals.txt").read_text().split())
# Sums that cancel to nearly zero cannot be compared to the default absolute tolerance of 1e-7.
SIGNAL_TOLERANCE = {"test_dft": 1e-3, "test_stft": 1e-3}
# The standard leaves the generator open, so the draws themselves cannot be compared.
RANDOM = ("test_bernoulli",)
DRAWS = re.compile("bernoulli|random|training_dropout")
PARTS, STRIDE, PLANNED = 16, 3, 4
# These expect more accuracy than their own graphs have, so they are judged by evaluating those.
MISJUDGED = re.compile(r"test_logsoftmax_small_log_probability_(?!float16).*_expanded(_ver18)?$")


@functools.cache
def all_cases(config):
    """Building the cases takes seconds, so pytest's cache keeps them."""
    versions = "-".join(package.__version__ for package in (onnx, np, ml_dtypes))
    saved = config.cache.mkdir("standard") / f"{versions}.pickle"
    if not saved.exists():
        with warnings.catch_warnings(action="ignore"):
            cases = {case.name: pickle.dumps(case) for case in load_model_tests(kind="node")}
        partial = saved.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(cases))
        partial.replace(saved)
    return pickle.loads(saved.read_bytes())


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        skipped = metafunc.config.getoption("markexpr") == "not slow"
        metafunc.parametrize("name", ["all"] if skipped else sorted(all_cases(metafunc.config)))


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def compare(got, expected, rtol, atol):
    if isinstance(expected, list):
        assert isinstance(got, list)
        for pair in zip(got, expected, strict=True):
            compare(*pair, rtol, atol)
    elif expected is None:
        assert got is None
    elif expected.dtype.kind in "OU":
        assert (got.shape, got.tolist()) == (expected.shape, expected.tolist())
    else:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if "float" not in got.dtype.name:
            assert got.tolist() == expected.tolist()
            return
        if got.dtype.name == "bfloat16":
            rtol = max(rtol, 2**-6)  # two steps, as in the standard's own runner
        np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol, atol)


def run(case):
    prepared = backend.prepare(case.model)
    atol = SIGNAL_TOLERANCE.get("_".join(case.name.split("_")[:2]), case.atol)
    for inputs, outputs in case.data_sets:
        if MISJUDGED.match(case.name):
            feeds = {port.name: x for port, x in zip(case.model.graph.input, inputs, strict=True)}
            outputs = ReferenceEvaluator(case.model).run(None, feeds)
        got = list(prepared.run(plain(list(inputs))))
        if case.name.startswith(RANDOM):
            assert (got[0].dtype, got[0].shape) == (outputs[0].dtype, outputs[0].shape)
            assert np.isin(got[0], (0, 1)).all()
        else:
            compare(got, plain(list(outputs)), case.rtol, atol)


def test_node(name, pytestconfig):
    case = pickle.loads(all_cases(pytestconfig)[name])
    if name in REFUSED:
        with pytest.raises(lw.UnsupportedError):
            run(case)
    else:
        run(case)


@pytest.mark.parametrize("part", range(PARTS))
def test_nodes_with_symbolic_dimensions(part, pytestconfig):
    """A sample of the tests of single operators again, with every length unknown to the model."""
    cases = all_cases(pytestconfig)
    names = sorted(name for name in cases.keys() - REFUSED if "_expanded" not in name)
    for name in names[part * STRIDE :: PARTS * STRIDE]:
        case = pickle.loads(cases[name])
        for port in case.model.graph.input:
            for dimension in port.type.tensor_type.shape.dim:
                dimension.Clear()
        run(case)


def check_plans(case):
    feeds = dict(
        zip((p.name for p in case.model.graph.input), plain([*case.data_sets[0][0]]), strict=False)
    )
    tolerance = SIGNAL_TOLERANCE.get("_".join(case.name.split("_")[:2]), 1e-5)
    assert_plans_agree(
        case.model.SerializeToString(), feeds, tolerance=tolerance, lengths=(0, 1, 2)
    )


@pytest.mark.parametrize("seed", range(PARTS))
def test_nodes_planned_in_every_way(seed, pytestconfig):
    cases = all_cases(pytestconfig)
    names = sorted(name for name in cases.keys() - REFUSED if not DRAWS.search(name))
    for name in random.Random(seed).sample(names, PLANNED):
        try:
            check_plans(pickle.loads(cases[name]))
        except Exception as error:
            error.add_note(name)
            raise


def test_every_listed_refusal_is_a_test(pytestconfig):
    assert not REFUSED - all_cases(pytestconfig).keys()
