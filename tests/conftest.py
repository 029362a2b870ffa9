import dataclasses
import os
import sys

import numpy as np
import pytest

# Peers report usage unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def plans(monkeypatch):
    """Gains an item for each program that is planned, and not read from the cache."""
    from lanewise.runtime import runner

    made, plan = [], runner._plan
    monkeypatch.setattr(runner, "_plan", lambda *given: made.append(1) or plan(*given))
    return made


@pytest.fixture
def programs(monkeypatch):
    """Those that sessions use from now on, none of which comes from the cache."""
    from lanewise.runtime import runner

    made, plan = [], runner._plan
    monkeypatch.setattr(runner, "_plan", lambda *given: made.append(plan(*given)) or made[-1])
    monkeypatch.setattr(runner.PlanCache, "take", lambda *_: None)
    return made


@pytest.fixture
def unpaired(monkeypatch):
    """For tests of what pairing would take the place of, or add its corrections to."""
    from lanewise.jit.tuning import MEASURED

    for name, tuning in MEASURED.items():
        monkeypatch.setitem(MEASURED, name, dataclasses.replace(tuning, paired_tile=None))
