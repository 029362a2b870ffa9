"""Single elementwise and data-movement operators, against onnxruntime.

python -m benchmarks.general_operators [-t 1 2] [--out FILE.md] [PATTERN]
"""

import numpy as np

from benchmarks import harness, layers

IMAGE, ROWS = (1, 32, 96, 96), (256, 1024)
_random = np.random.default_rng(0)


def _floats(*shape: int) -> np.ndarray:
    return _random.uniform(0.1, 4, shape).astype(np.float32)


def _below(limit: int, *shape: int) -> np.ndarray:
    return _random.integers(0, limit, shape)


# name: the inputs (an array is fed, anything else is a constant), and the attributes
CASES = {
    **{
        name: lambda: ([_floats(*ROWS)], {})
        for name in ("Gelu", "Sigmoid", "Tanh", "Exp", "Log", "Sin", "Softplus", "Mish", "Elu")
    },
    "Pow": lambda: ([_floats(*ROWS), _floats(*ROWS)], {}),
    "Mod": lambda: ([_floats(*ROWS) * 100, _floats(*ROWS)], {"fmod": 1}),
    "Div int64": lambda: ([_below(10**6, *ROWS), 1 + _below(999, *ROWS)], {}),
    "Div int32": lambda: ([_below(10**6, *ROWS).astype("i4"), np.int32(7)], {}),
    "Where": lambda: ([_floats(*ROWS) > 2, _floats(*ROWS), _floats(*ROWS)], {}),
    "Cast to float16": lambda: ([_floats(*ROWS)], {"to": 10}),
    "Gather rows": lambda: ([_floats(30000, 384), _below(30000, 4, 128)], {}),
    "Gather columns": lambda: ([_floats(*ROWS), _below(1024, 512)], {"axis": 1}),
    "Gather triples": lambda: ([_floats(5000, 3), _below(5000, 20000)], {}),
    "GatherElements": lambda: ([_floats(*ROWS), _below(1024, *ROWS)], {"axis": 1}),
    "GatherND": lambda: ([_floats(*ROWS), _below(256, 50000, 2)], {}),
    "Pad constant": lambda: ([_floats(*IMAGE), [0, 0, 2, 2] * 2], {}),
    "Pad reflect": lambda: ([_floats(*IMAGE), [0, 0, 2, 2] * 2], {"mode": "reflect"}),
    "Slice stepped": lambda: ([_floats(*IMAGE), [0, 1], [96, 96], [2, 3], [2, 2]], {}),
    "Tile": lambda: ([_floats(128, 64), [4, 8]], {}),
    "Concat pairs": lambda: ([_floats(2048, 64, 1), _floats(2048, 64, 1)], {"axis": 2}),
    "Transpose to channels": lambda: ([_floats(224, 224, 3)], {"perm": [2, 0, 1]}),
    "DepthToSpace": lambda: ([_floats(*IMAGE)], {"blocksize": 2, "mode": "CRD"}),
    "SpaceToDepth": lambda: ([_floats(*IMAGE)], {"blocksize": 2}),
    "CumSum along rows": lambda: ([_floats(*ROWS), 1], {}),
    "CumSum down columns": lambda: ([_floats(*ROWS), 0], {}),
    "NonZero": lambda: ([_floats(*ROWS) > 3.5], {}),
    "OneHot": lambda: ([_below(257, 1024), 257, [np.float32(0), np.float32(1)]], {}),
    "Trilu": lambda: ([_floats(512, 512)], {}),
    "RandomNormalLike": lambda: ([_floats(*ROWS)], {}),
}


def _setup(runtime: str, case: str, threads: int) -> harness.Call:
    given, attributes = CASES[case]()
    inputs = [x if isinstance(x, np.ndarray) else layers.Fixed(x) for x in given]
    return layers.node_call(runtime, case, threads, inputs, attributes)


if __name__ == "__main__":
    layers.main(__doc__, CASES, _setup)
