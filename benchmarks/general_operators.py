"""Single elementwise and data-movement operators, against onnxruntime.

python -m benchmarks.general_operators [--threads N] [PATTERN]
"""

import argparse
import functools
import importlib
import os
import re

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.harness import Call, Race, summary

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


def _setup(runtime: str, case: str, threads: int) -> Call:
    inputs, attributes = CASES[case]()
    named = {f"x{number}": value for number, value in enumerate(inputs)}
    feeds = {name: value for name, value in named.items() if isinstance(value, np.ndarray)}
    graph = helper.make_graph(
        [helper.make_node(case.split()[0], named, ["y"], **attributes)],
        "case",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(np.array(v), n) for n, v in named.items() if n not in feeds],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    module = importlib.import_module(runtime)
    options = module.SessionOptions()
    options.intra_op_num_threads = threads
    session = module.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with Race(seconds=0.03, turns=2) as race:
        for case in filter(re.compile(arguments.pattern).search, CASES):
            runtimes = ("lanewise", "onnxruntime")
            setups = {name: functools.partial(_setup, name, case) for name in runtimes}
            race.run(case, arguments.threads, setups)
        print(summary(race.results))


if __name__ == "__main__":
    main()
