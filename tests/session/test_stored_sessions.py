"""A session that was pickled with any release opens whole."""

import pickle
from pathlib import Path

import numpy as np

import lanewise as lw

STORED = Path(__file__).with_name("stored")


def test_version_1():
    session = pickle.loads((STORED / "version-1.pickle").read_bytes())
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], x * [2, 3])
    assert session.get_inputs()[0].shape == [3, 2]
    assert session.note == "the user's own"
    options = session.get_session_options()
    assert (options.intra_op_num_threads, options.memory_limit) == (1, 1 << 30)
    assert options.get_session_config_entry("key") == "value"
    assert options.graph_optimization_level == lw.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert options.precision == "float32"
    assert repr(options)  # every field has a value, also those that came later
