"""Small models that each pin a kind of fault which users of other runtimes have reported."""

import json
import re

import numpy as np
import onnx
import pytest
from support.helpers import shared_file

import lanewise as lw


def array(spec):
    if "fill" in spec:
        return np.full(spec["shape"], float(spec["fill"]), spec["dtype"])
    data = [float(v) if isinstance(v, str) else v for v in spec["data"]]
    return np.array(data, spec["dtype"]).reshape(spec["shape"])


def check(case):
    session = lw.InferenceSession(onnx.parser.parse_model(case["model"]).SerializeToString())
    feeds, expected = {name: array(spec) for name, spec in case["inputs"].items()}, case["expect"]
    if "error" in expected:
        with pytest.raises(lw.LanewiseError) as caught:
            session.run(None, feeds)
        for fact in re.findall(r"^[A-Z]\w+|(?<=\()[-\w]+(?=\))", expected["error"]):
            assert fact in str(caught.value)
        return
    for got, spec in zip(session.run(None, feeds), expected["outputs"], strict=True):
        wanted = array(spec)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if expected["rtol"]:
            tolerances = expected["rtol"], expected["atol"]
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), *tolerances)
        else:
            np.testing.assert_array_equal(got, wanted)


def test_every_case():
    for case in json.loads(shared_file("onnx-cases.json").read_text()):
        try:
            check(case)
        except Exception as error:
            error.add_note(f"{case['id']}: {case['kind']}")
            raise
