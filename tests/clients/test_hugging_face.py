"""optimum and sentence-transformers, unmodified. `.ci/clients` makes their environment."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
TASKS = ["classification", "causal", "translation", "speech"]


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """Lanewise's and onnxruntime's."""
    if not all(map(importlib.util.find_spec, ("optimum", "sentence_transformers"))):
        pytest.skip("needs optimum-onnx and sentence-transformers; run .ci/clients")
    folder, script = tmp_path_factory.mktemp("models"), Path(__file__).with_name("hugging_face.py")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
    for runtime in "onnxruntime", "lanewise":
        command = [sys.executable, script, folder, runtime]
        subprocess.run(command, env=os.environ | offline, check=True, timeout=600)
    return [dict(np.load(folder / f"{runtime}.npz")) for runtime in ("lanewise", "onnxruntime")]


@pytest.mark.parametrize("name", [*TASKS, *(f"{t} bound" for t in TASKS), "embedding", "reranking"])
def test_the_answers_are_onnxruntimes(name, answers):
    ours, theirs = (side[name] for side in answers)
    assert np.ptp(theirs) > 1e-3
    np.testing.assert_allclose(ours, theirs, atol=2e-5, equal_nan=False, strict=True)


@pytest.mark.parametrize("task", TASKS)
def test_the_outputs_are_described_alike(task, answers):
    """IO binding sizes its buffers from these."""
    ours, theirs = (side[f"{task} shapes"].tolist() for side in answers)
    assert ours == theirs
