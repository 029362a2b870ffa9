"""A pytest plugin that saves the first small model of each test, with its inputs, as a seed.

FUZZING_SEEDS=build/seeds PYTHONPATH=tests pytest -p fuzzing.collect -m "slow or not slow"
"""

import hashlib
import os
import pickle
from pathlib import Path

import pytest

import lanewise as lw

MOST_BYTES, MOST_NODES = 1 << 16, 12


def _save(suffix, content, feeds):
    if isinstance(content, bytes) and len(seed := pickle.dumps((content, feeds))) <= MOST_BYTES:
        (folder := Path(os.environ["FUZZING_SEEDS"])).mkdir(parents=True, exist_ok=True)
        (folder / f"{hashlib.sha256(content).hexdigest()[:16]}.{suffix}").write_bytes(seed)
    pytest.skip("its model is all that was wanted")


@pytest.fixture(autouse=True)
def save_first_model(monkeypatch):
    def run(session, names, feeds, options=None):
        is_small = len(session._loaded.model.graph.nodes) <= MOST_NODES
        _save("onnx", session._source if is_small else None, dict(feeds))

    def interpreter(_, model_path=None, model_content=None, **options):
        _save("tflite", model_content, None)

    monkeypatch.setattr(lw.InferenceSession, "run", run)
    monkeypatch.setattr(lw.Interpreter, "__init__", interpreter)
