"""Branches, loops and sizes from data, beside onnxruntime or LiteRT.

python -m benchmarks.control_flow [PATTERN] [--out FILE]   # warm calls, on changing inputs
python -m benchmarks.control_flow --planning               # how planning grows with a model
"""

import argparse
import functools
import itertools
import re
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from benchmarks import contestants, harness, zoo

_random = np.random.default_rng(0)
Case = tuple[bytes, list[zoo.Feeds]]


def _model(text: str, **constants: object) -> bytes:
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    for name, value in constants.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return bytes(proto.SerializeToString())


def _floats(*shape: int) -> zoo.Array:
    return _random.standard_normal(shape, np.float32)


def ifs(count: int) -> Case:
    nodes = " ".join(
        f"""g{n} = Gather(x, i{n}) c{n} = Greater(g{n}, zero) s{n + 1} = If<
        then_branch = t () => (float[16] a{n}) {{ a{n} = Tanh(s{n}) }},
        else_branch = e () => (float[16] b{n}) {{ b{n} = Cos(s{n}) }}>(c{n})"""
        for n in range(count)
    )
    text = f"g (float[{count}] x, float[16] s0) => (float[16] s{count}) {{ {nodes} }}"
    feeds = [{"x": _floats(count), "s0": _floats(16)} for _ in range(64)]
    return _model(text, zero=np.float32(0), **{f"i{n}": n for n in range(count)}), feeds


def chain(count: int) -> Case:
    nodes = " ".join(f"s{n + 1} = {'Softmax' if n % 2 else 'Tanh'}(s{n})" for n in range(count))
    return _model(f"g (float[N] s0) => (float[N] s{count}) {{ {nodes} }}"), [{"s0": _floats(16)}]


def _loop(count: int, before: str, state: str, body: str, after: str, scanned: str = "") -> Case:
    text = f"""g (float[T, 16] x, int64 n) => (float[] y) {{ {before}
        last{scanned and ", rows"} = Loop<body = b (int64 i, bool c, {state} s)
            => (bool d, {state} t{scanned}) {{
            d = Identity(c) {body} }}>(n, yes, first) {after} }}"""
    return _model(text, yes=True, zero=0), [{"x": _floats(count, 16), "n": np.array(count)}]


_FIRST, _VECTOR = "first = Gather(x, zero)", "float[16]"
CASES: dict[str, Callable[[], Case]] = {
    "12 Ifs on data": functools.partial(ifs, 12),
    "Loop of one Add, 1000 times": lambda: _loop(
        1000, _FIRST, _VECTOR, "t = Add(s, first)", "y = Identity(last)"
    ),
    "Loop with a scan output, 1000 rows": lambda: _loop(
        1000,
        _FIRST,
        _VECTOR,
        "e = Gather(x, i) t = Add(s, e) r = Neg(t)",
        "y = Identity(rows)",
        ", float[16] r",
    ),
    "Loop that reads 360 items": lambda: _loop(
        360,
        f"{_FIRST} xs = SplitToSequence<keepdims=0>(x)",
        _VECTOR,
        "e = SequenceAt(xs, i) t = Add(s, e)",
        "y = Identity(last)",
    ),
    "Loop that appends 360 items": lambda: _loop(
        360,
        "first = SequenceEmpty()",
        "seq(float[16])",
        "e = Gather(x, i) t = SequenceInsert(s, e)",
        "y = ConcatFromSequence<axis=0, new_axis=1>(last)",
    ),
    "NonZero, Gather and TopK": lambda: (
        _model(
            """g (float[500] x) => (float[] y) { m = Greater(x, zero) p = NonZero(m)
            i = Squeeze(p, front) v = Gather(x, i) n = Shape(v) k = Min(n, ten)
            y, j = TopK(v, k) }""",
            zero=np.float32(0),
            front=[0],
            ten=[10],
        ),
        [{"x": _floats(500)} for _ in range(64)],
    ),
}
KERAS = "gru_f32", "bilstm_f32"


def _setup(runtime: str, path: Path, feeds: list[zoo.Feeds], threads: int) -> harness.Call:
    run = contestants.open_model(runtime, path, threads)
    feeds = [*map(zoo.unpickled, feeds)]
    for each in feeds:
        run(each)
    stream = itertools.cycle(feeds)
    return lambda: run(next(stream))


def race(pattern: str, folder: Path) -> list[harness.Result]:
    with harness.Race() as contest:

        def enter(name: str, path: Path, feeds: list[zoo.Feeds], peer: str) -> None:
            setups = {r: functools.partial(_setup, r, path, feeds) for r in (harness.OURS, peer)}
            contest.run(name, 1, setups)

        for number, name in enumerate(filter(re.compile(pattern).search, CASES)):
            content, feeds = CASES[name]()
            (path := folder / f"{number}.onnx").write_bytes(content)
            enter(name, path, feeds, "onnxruntime")
        for name in filter(re.compile(pattern).search, KERAS):
            path = zoo.outside_file(f"converted/{name}.tflite")
            enter(name, path, [{"x": zoo.smooth(1, 40, 16)}], "litert")
    return contest.results


def planning() -> None:
    """The first call's processor time and Python's peak memory, with the kernels compiled."""
    import lanewise

    def iterations(count: int) -> Case:
        body = "e = Gather(x, i) t = SequenceInsert(s, e)"
        ending = "y = ConcatFromSequence<axis=0>(last)"
        return _loop(count, "first = SequenceEmpty()", "seq(float[16])", body, ending)

    def first_call(content: bytes, feeds: list[zoo.Feeds]) -> float:
        start = time.process_time()
        lanewise.InferenceSession(content).run(None, feeds[0])
        return time.process_time() - start

    rows = []
    for make, usual in ((chain, 1000), (ifs, 100), (iterations, 10_000)):
        first_call(*make(10))
        for count in (usual, 10 * usual):
            seconds = first_call(*make(count))
            case = make(count + 1)
            tracemalloc.start()
            first_call(*case)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            rows.append([make.__name__, count, f"{seconds:.2f} s", f"{peak / 1e6:.1f} MB"])
    print(harness.markdown(["Model", "Count", "First call", "Peak memory"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--planning", action="store_true")
    parser.add_argument("--out", type=Path, help="a Markdown file for the results")
    options = parser.parse_args()
    if options.planning:
        planning()
        return
    with tempfile.TemporaryDirectory() as folder:
        results = race(options.pattern, Path(folder))
    print(harness.summary(results))
    if options.out:
        harness.save(results, options.out)


if __name__ == "__main__":
    main()
