"""Small models that each pin a kind of fault which users of other runtimes have reported."""

import json
import re

import numpy as np
import onnx
import pytest
from support.helpers import shared_file
from support.plans import WAYS, assert_plans_agree, by_default, symbolic

import lanewise as lw


def array(spec):
    if "fill" in spec:
        return np.full(spec["shape"], float(spec["fill"]), spec["dtype"])
    data = [float(v) if isinstance(v, str) else v for v in spec["data"]]
    return np.array(data, spec["dtype"]).reshape(spec["shape"])


def check(case, ways):
    content = onnx.parser.parse_model(case["model"]).SerializeToString()
    feeds, expected = {name: array(spec) for name, spec in case["inputs"].items()}, case["expect"]
    if "error" in expected:
        breaks_declaration = case["id"].startswith("input-")  # which the other ways replace
        for way in [by_default] if breaks_declaration else [by_default, *ways]:
            with pytest.raises(lw.LanewiseError) as caught:
                way(content, feeds)
            for fact in re.findall(r"^[A-Z]\w+|(?<=\()[-\w]+(?=\))", expected["error"]):
                assert fact in str(caught.value)
        return
    outputs = assert_plans_agree(content, feeds, tolerance=expected["rtol"], ways=ways)
    for got, spec in zip(outputs, expected["outputs"], strict=True):
        wanted = array(spec)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if expected["rtol"]:
            tolerances = expected["rtol"], expected["atol"]
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), *tolerances)
        else:
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    "ways", [[symbolic], pytest.param(WAYS, marks=pytest.mark.slow)], ids=["symbolic", "every way"]
)
@pytest.mark.parametrize("name", ["onnx-cases.json", "faults/cases.json"])
def test_every_case(name, ways):
    for case in json.loads(shared_file(name).read_text()):
        try:
            check(case, ways)
        except Exception as error:
            error.add_note(f"{case['id']}: {case['kind']}")
            raise
