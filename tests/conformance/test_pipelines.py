"""Converted scikit-learn, XGBoost and LightGBM models, against onnxruntime and their library."""

import numpy as np
import pytest
from support.helpers import peer

import lanewise as lw
from benchmarks.pipelines import PIPELINES, first_rows

pytestmark = pytest.mark.slow


def as_array(output):
    return np.array([list(row.values()) for row in output]) if isinstance(output, list) else output


@pytest.mark.parametrize("name", PIPELINES)
def test_a_converted_pipeline_gives_its_own_answers(name):
    for package in ("skl2onnx", "onnxmltools", "xgboost", "lightgbm", "pandas"):
        pytest.importorskip(package, reason="it needs the zoo extra")
    estimator, data, content, feeds = PIPELINES[name]()
    ours, theirs = lw.InferenceSession(content), peer(content)
    assert [port.type for port in ours.get_outputs()] == [p.type for p in theirs.get_outputs()]
    for rows in (1, 5, len(data)):
        given = first_rows(feeds, rows)
        got, wanted = ours.run(None, given), theirs.run(None, given)
        if isinstance(wanted[-1], list):
            assert got[-1][0].keys() == wanted[-1][0].keys()
        scores = as_array(got[-1])
        np.testing.assert_allclose(scores, as_array(wanted[-1]), 1e-4, 1e-4, strict=True)
    if len(got) == 1:
        np.testing.assert_allclose(scores[:, 0], estimator.predict(data), 1e-4, 1e-4)
        return
    np.testing.assert_allclose(scores, estimator.predict_proba(data), 1e-4, 1e-4)
    second, best = np.sort(scores)[:, -2:].T
    is_clear = best - second > 1e-4  # rounding decides between classes that are tied
    for labels in (wanted[0], estimator.predict(data)):
        np.testing.assert_array_equal(got[0][is_clear], labels[is_clear])
