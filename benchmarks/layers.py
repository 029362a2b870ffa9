"""Single layers of neural networks, beside onnxruntime.

python -m benchmarks.layers [-t 1 2] [--out FILE.md] [PATTERN]
"""

import argparse
import functools
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

from benchmarks import contestants, harness

_random = np.random.default_rng(0)


class Fixed:
    """An input that is a constant of the model."""

    def __init__(self, value, dtype=None):
        self.array = np.asarray(value, dtype)


def _normal(*shape):
    return _random.standard_normal(shape, np.float32)


def _bytes(*shape):
    return _random.integers(0, 256, shape, np.uint8)


def _recurrent(gates, steps, batch, size, **attributes):
    directions = 1 + ("direction" in attributes)
    weights = [Fixed(_normal(directions, gates * size, size) / size) for _ in "WR"]
    inputs = [_normal(steps, batch, size), *weights, Fixed(_normal(directions, 2 * gates * size))]
    return inputs, {"hidden_size": size} | attributes


def _resize(shape, scales, mode, **attributes):
    return [_normal(*shape), None, Fixed(scales, "f")], {"mode": mode} | attributes


def _window(size, stride, pad):
    return {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}


def _packed(rows, level):
    inputs = [_normal(rows, 2048), Fixed(_bytes(2048, 64, 16)), Fixed(_normal(2048, 64))]
    return inputs, {"K": 2048, "N": 2048, "block_size": 32, "accuracy_level": level}


def _boxes(count):
    corners = _random.uniform(0, 40, (count, 2))
    return np.hstack([corners, corners + _random.uniform(2, 10, (count, 2))], dtype="f")


def _decoding(past):
    inputs = [_normal(1, 1, 64 * heads) for heads in (9, 3, 3)] + [*_normal(2, 1, 3, past, 64)]
    inputs += [np.int32([past]), np.array(past + 1, np.int32), *map(Fixed, _normal(2, 2048, 32))]
    return inputs, {"num_heads": 9, "kv_num_heads": 3, "do_rotary": 1, "outputs": 3}


IMAGE, STEP = (1, 64, 56, 56), [Fixed(0.1, "f"), Fixed(128, "u1")]
# The operator and a note: its inputs and attributes
CASES = {
    "MaxPool 3x3 by 2": lambda: ([_normal(1, 64, 112, 112)], _window(3, 2, 1)),
    "MaxPool 2x2 by 2": lambda: ([_normal(*IMAGE)], _window(2, 2, 0)),
    "MaxPool 5x5": lambda: ([_normal(1, 256, 20, 20)], _window(5, 1, 2)),
    "MaxPool 3x3 by 2, NHWC": lambda: ([_normal(1, 112, 112, 64)], _window(3, 2, 1) | {"nhwc": 1}),
    "MaxPool 5x5, NHWC": lambda: ([_normal(1, 20, 20, 256)], _window(5, 1, 2) | {"nhwc": 1}),
    "AveragePool 3x3": lambda: ([_normal(*IMAGE)], _window(3, 1, 1)),
    "AveragePool 7x7 by 7": lambda: ([_normal(*IMAGE)], _window(7, 7, 0)),
    "GlobalAveragePool": lambda: ([_normal(1, 2048, 7, 7)], {}),
    "Resize nearest x2": lambda: _resize(IMAGE, [1, 1, 2, 2], "nearest"),
    "Resize linear x2": lambda: _resize(IMAGE, [1, 1, 2, 2], "linear"),
    "Resize linear x2, NHWC": lambda: _resize((1, 56, 56, 64), [1, 2, 2, 1], "linear"),
    "Resize linear x0.4": lambda: _resize((1, 3, 720, 1280), [1, 1, 0.4, 0.4], "linear"),
    "Resize cubic, antialiased": lambda: _resize(
        (1, 3, 480, 640), [1, 1, 0.4, 0.4], "cubic", antialias=1
    ),
    "Resize linear x256, 1-D": lambda: _resize((1, 1, 1000), [1, 1, 256], "linear"),
    "BatchNormalization": lambda: ([_normal(*IMAGE), *map(Fixed, abs(_normal(4, 64)))], {}),
    "InstanceNormalization": lambda: ([_normal(*IMAGE), *map(Fixed, _normal(2, 64))], {}),
    "LpNormalization": lambda: ([_normal(256, 384)], {}),
    "LRN": lambda: ([_normal(*IMAGE)], {"size": 5}),
    "LSTM 1 step of 128": lambda: _recurrent(4, 1, 1, 128),
    "LSTM 100 steps of 128": lambda: _recurrent(4, 100, 1, 128),
    "LSTM 50 steps of 512": lambda: _recurrent(4, 50, 1, 512),
    "LSTM 16 x 50 steps of 256, both ways": lambda: _recurrent(
        4, 50, 16, 256, direction="bidirectional"
    ),
    "GRU 100 steps of 256": lambda: _recurrent(3, 100, 1, 256, linear_before_reset=1),
    "QuantizeLinear": lambda: ([_normal(*IMAGE), *STEP], {}),
    "DequantizeLinear": lambda: ([_bytes(*IMAGE), *STEP], {}),
    "DynamicQuantizeLinear": lambda: ([_normal(128, 1536)], {"outputs": 3}),
    "com.microsoft.QLinearAdd": lambda: ([_bytes(*IMAGE), *STEP, _bytes(*IMAGE), *STEP, *STEP], {}),
    "com.microsoft.MatMulNBits 1 row": lambda: _packed(1, 0),
    "com.microsoft.MatMulNBits 1 row, int8": lambda: _packed(1, 4),
    "com.microsoft.MatMulNBits 64 rows": lambda: _packed(64, 0),
    "com.microsoft.MatMulNBits 64 rows, int8": lambda: _packed(64, 4),
    "com.microsoft.GroupQueryAttention": lambda: _decoding(512),
    "Attention": lambda: ([*_normal(3, 1, 12, 256, 64)], {"is_causal": 1}),
    "RotaryEmbedding": lambda: ([_normal(1, 12, 256, 64), *_normal(2, 1, 256, 32)], {}),
    "RotaryEmbedding interleaved": lambda: (
        [_normal(1, 12, 256, 64), *_normal(2, 1, 256, 32)],
        {"interleaved": 1},
    ),
    "STFT of 400": lambda: ([_normal(1, 48000, 1), Fixed(160), Fixed(_normal(400))], {}),
    "DFT of 4096": lambda: ([_normal(1, 4096, 2)], {}),
    "Einsum": lambda: ([*_normal(2, 128, 12, 64)], {"equation": "ihd,jhd->hij"}),
    "GridSample": lambda: ([_normal(*IMAGE), _normal(1, 56, 56, 2) / 2], {}),
    "RoiAlign": lambda: (
        [_normal(1, 256, 50, 50), _boxes(100), np.zeros(100, np.int64)],
        {"output_height": 7, "output_width": 7, "sampling_ratio": 2},
    ),
    "NonMaxSuppression": lambda: (
        [_boxes(8400)[None], _normal(1, 4, 8400), Fixed([100]), Fixed([0.5], "f"), Fixed([1], "f")],
        {},
    ),
    "DeformConv": lambda: (
        [_normal(*IMAGE), Fixed(_normal(64, 64, 3, 3)), _normal(1, 18, 54, 54)],
        {},
    ),
}


def node_call(runtime: str, case: str, threads: int, inputs, attributes) -> harness.Call:
    """The first word of `case` is the operator. Arrays are fed, and None is an absent input."""
    domain, _, name = case.split()[0].rpartition(".")
    outputs = [f"y{number}" for number in range(attributes.pop("outputs", 1))]
    named = {f"x{number}": x for number, x in enumerate(inputs)}
    feeds = {key: x for key, x in named.items() if isinstance(x, np.ndarray)}
    used = ["" if x is None else key for key, x in named.items()]
    if attributes.pop("nhwc", 0):  # as between convolutions
        nodes = [
            helper.make_node("Transpose", used, ["a"], perm=[0, 3, 1, 2]),
            helper.make_node(name, ["a"], ["b"], **attributes),
            helper.make_node("Transpose", ["b"], outputs, perm=[0, 2, 3, 1]),
        ]
    else:
        nodes = [helper.make_node(name, used, outputs, domain=domain, **attributes)]
    graph = helper.make_graph(
        nodes,
        "layer",
        [
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for key, x in feeds.items()
        ],
        [ValueInfoProto(name=output) for output in outputs],
        [numpy_helper.from_array(x.array, key) for key, x in named.items() if isinstance(x, Fixed)],
    )
    opset = 23 if name in ("Attention", "RotaryEmbedding") else 21
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "layer.onnx"
        path.write_bytes(
            helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()
        )
        run = contestants.open_model(runtime, path, threads)
        run(feeds)
    return functools.partial(run, feeds)


def _setup(runtime: str, case: str, threads: int) -> harness.Call:
    return node_call(runtime, case, threads, *CASES[case]())


def main(description: str, cases: Iterable[str], setup: Callable[..., harness.Call]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("-t", "--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--out", type=Path, help="a Markdown file for the results")
    options = parser.parse_args()
    with harness.Race(seconds=0.03, turns=2) as race:
        for case in filter(re.compile(options.pattern).search, cases):
            setups = {r: functools.partial(setup, r, case) for r in (harness.OURS, "onnxruntime")}
            for threads in options.threads:
                race.run(case.removeprefix("com.microsoft."), threads, setups)
        print(harness.summary(race.results))
    if options.out:
        harness.save(race.results, options.out)


if __name__ == "__main__":
    main(__doc__, CASES, _setup)
