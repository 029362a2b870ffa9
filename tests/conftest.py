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
