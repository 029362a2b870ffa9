"""Streams of sizes that a warm session has never seen, beside onnxruntime.

python -m benchmarks.streams [PATTERN] [--out FILE]
"""

import argparse
import functools
import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import contestants, harness, startup, zoo
from lanewise.profiling.contestant import new_process

Case = tuple[bytes, list[zoo.Feeds]]
_WIDTHS = 3, 16, 32, 64, 96, 128
_CALLS, _TURNS = 100, 3  # each turn is a new process


class _Graph:
    """Collects nodes in ONNX's text syntax, and their constants."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self._nodes: list[str] = []
        self._constants: dict[str, zoo.Array] = {}

    def __call__(self, operator: str, *inputs: object) -> str:
        """The name of the node's output. An input that is no name is a constant."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self._nodes.append(f"t{len(self._nodes)} = {operator}({', '.join(names)})")
        return f"t{len(self._nodes) - 1}"

    def _constant(self, value: object) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = np.asarray(value)
        return name

    def conv(self, x: str, channels: int, maps: int, how: str = "pads=[1, 1, 1, 1]") -> str:
        weights = self.random.standard_normal((maps, channels, 3, 3), np.float32) / channels
        return self("Relu", self(f"Conv<{how}>", x, weights, weights[:, 0, 0, 0]))

    def size(self, x: str) -> str:
        return self("Shape<start=2>", x)

    def centred(self, x: str, total: str) -> str:
        before = self("Div", total, [2])
        pads = self("Concat<axis=0>", before, self("Sub", total, before))
        return self("Pad", x, pads, "", [2, 3])

    def case(self, last: str, more: str = "", **feeds: Callable[[int], zoo.Array]) -> Case:
        """The model, and images between 100 and 260 pixels each way."""
        text = f"""<ir_version: 10, opset_import: ["" : 21]>
            g (float[1, 3, H, W] x{more}) => (float[A, B, C, D] y)
            {{ {" ".join(self._nodes)} y = Identity({last}) }}"""
        import onnx  # not in the processes that are timed

        proto = onnx.parser.parse_model(text)
        for name, value in self._constants.items():
            proto.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        calls = [
            {"x": self.random.standard_normal((1, 3, *size), np.float32)}
            | {name: make(number) for name, make in feeds.items()}
            for number, size in enumerate(self.random.integers(100, 260, (_CALLS + 1, 2)))
        ]
        return proto.SerializeToString(), calls


def _backbone(halve: Callable[[_Graph, str, int, int], str]) -> Case:
    graph, x = _Graph(), "x"
    for channels, maps in itertools.pairwise(_WIDTHS):
        x = halve(graph, x, channels, maps)
    return graph.case(x)


def _same(graph: _Graph, x: str, channels: int, maps: int) -> str:
    return graph.conv(x, channels, maps, 'auto_pad="SAME_UPPER", strides=[2, 2]')


def _computed_pads(graph: _Graph, x: str, channels: int, maps: int) -> str:
    reach = graph("Mul", graph("Div", graph("Add", size := graph.size(x), [1]), [2]), [2])
    total = graph("Max", graph("Sub", graph("Add", reach, [1]), size), [0])
    return graph.conv(graph.centred(x, total), channels, maps, "strides=[2, 2]")


def _pooled(graph: _Graph, x: str, channels: int, maps: int) -> str:
    pool = "MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>"
    return graph(pool, graph.conv(x, channels, maps))


def _unet(crops: bool) -> Case:
    graph, x, skips = _Graph(), "x", []
    for channels, maps in itertools.pairwise(_WIDTHS[:4]):
        skips.append((x := graph.conv(x, channels, maps), maps))
        x = graph(f"MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode={int(crops)}>", x)
    for skip, maps in reversed(skips):
        x = graph("Resize", x, "", np.float32([1, 1, 2, 2]))
        if crops:
            x = graph("Slice", x, [0, 0], graph.size(skip), [2, 3])
        else:
            x = graph.centred(x, graph("Sub", graph.size(skip), graph.size(x)))
        x = graph.conv(graph("Concat<axis=1>", skip, x), 2 * maps, maps // 2)
    return graph.case(x)


def _resize() -> Case:
    graph = _Graph()
    resized = graph('Resize<mode="linear">', "x", "", "scales")
    return graph.case(
        resized, ", float[4] scales", scales=lambda n: np.float32([1, 1, *[0.53 + n / 67] * 2])
    )


def _detector() -> Case:
    """Crops the features under each box that is left. The first frames have many, one and none."""
    graph, x = _Graph(), "x"
    for channels, maps in itertools.pairwise(_WIDTHS[:4]):
        x = _same(graph, x, channels, maps)
    corners = graph.random.uniform(0, 60, (1, 200, 2)).astype(np.float32)
    boxes, limits = np.dstack([corners, corners + 30]), (np.float32([0.5]), np.float32([0.5]))
    kept = graph("NonMaxSuppression", boxes, "scores", [20], *limits)
    regions = graph("Gather", boxes[0], graph("Gather<axis=1>", kept, 2))
    align = "RoiAlign<output_height=7, output_width=7, sampling_ratio=2, spatial_scale=0.125>"
    x = graph(align, x, regions, graph("Gather<axis=1>", kept, 0))

    def scores(number: int) -> zoo.Array:
        found = [9, 1, 0][number] if number < 3 else graph.random.integers(12)
        return np.float32(graph.random.permutation(200) < found).reshape(1, 1, 200)

    head = graph.conv(graph.conv(x, 64, 64), 64, 32)
    return graph.case(head, ", float[1, 1, 200] scores", scores=scores)


CASES: dict[str, Callable[[], Case]] = {
    "Five stride-2 SAME layers": functools.partial(_backbone, _same),
    "The same, with pads that the model computes": functools.partial(_backbone, _computed_pads),
    "Pooling with ceil_mode": functools.partial(_backbone, _pooled),
    "U-Net that pads its skips": functools.partial(_unet, crops=False),
    "U-Net that crops its skips": functools.partial(_unet, crops=True),
    "Resize by a fed scale": _resize,
    "Detector, 0 to 11 boxes": _detector,
    "MiniLM, 5 to 128 tokens": lambda: (
        zoo.ONNX["minilm"].path.read_bytes(),
        [zoo.sentences(1, length) for length in range(4, 129)],
    ),
}


def _passes(runtime: str, path: Path, calls: list[zoo.Feeds], threads: int) -> list[float]:
    """The mean seconds of a call in two passes over `calls`, after the first three alone."""
    run, seconds = contestants.open_model(runtime, path, threads), []
    for part in (calls[:3], calls[3:], calls[3:]):
        start = time.perf_counter()
        for feeds in part:
            run(feeds)
        seconds.append((time.perf_counter() - start) / len(part))
    return seconds[1:]


def _row(name: str, threads: int) -> list[str]:
    (content, calls), times = CASES[name](), []
    with tempfile.TemporaryDirectory() as os.environ["LANEWISE_CACHE_DIR"]:
        (path := Path(os.environ["LANEWISE_CACHE_DIR"], "model.onnx")).write_bytes(content)
        cold = startup.start("lanewise", path, calls[:3], threads)
        for runtime in ("lanewise", "onnxruntime") * _TURNS:
            with new_process() as process:
                times.append(process.submit(_passes, runtime, path, calls, threads).result())
    del os.environ["LANEWISE_CACHE_DIR"]
    (unseen, repeated), (theirs, _) = np.median(np.reshape(times, (_TURNS, 2, 2)), 0)
    figures = [*map(harness.duration, (unseen, repeated, theirs)), f"{theirs / unseen:.2f}x"]
    return [name, *figures, *startup.cold_columns(cold)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for cases")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--out", type=Path, help="a Markdown file for the results")
    options = parser.parse_args()
    rows = [_row(name, options.threads) for name in CASES if re.search(options.pattern, name)]
    header = ["Mean call", "Unseen sizes", "Repeated", "onnxruntime, unseen", "Speed over it"]
    header += ["Empty cache", "Longest later stall", "Its share"]
    harness.publish(options.out, harness.markdown(header, rows))


if __name__ == "__main__":
    main()
