"""Lanewise beside its peers. Run each from the repository's root: `python -m benchmarks.models`."""

import os
import sys

# Peers report usage unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
