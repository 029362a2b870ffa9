"""Large float models at both precisions, beside the peers, with each one's error against float64.

python -m benchmarks.precision --out benchmarks/results/precision.md
python -m benchmarks.precision vit:1 -t 1 --without openvino-default
"""

import argparse
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import contestants, harness, models, zoo
from lanewise.profiling.contestant import new_process
from lanewise.profiling.report import duration

CASES = (
    *("minilm:8x128", "distilgpt2:1x128x0", "resnet50:1", "vit:1", "whisper-encoder:1"),
    *("whisper-decoder:64", "reranker:8x128", "t5-encoder:4x96", "distilbert:4x96"),
    *("dinov2:1", "wav2vec2:32000", "mpnet:4x96", "whisper-base-encoder:1"),
)
# Their positions fall into other buckets in float64, which makes them other models.
WITHOUT_REFERENCE = {"t5-encoder:4x96", "mpnet:4x96"}
FAST, OWN_DEFAULT = "lanewise-fast", "openvino-default"
# Each is a runtime, and what it is told beside its threads.
CONTESTANTS: dict[str, tuple[str, dict[str, Any]]] = {
    harness.OURS: ("lanewise", {}),
    FAST: ("lanewise", {"precision": "fast"}),
    "onnxruntime": ("onnxruntime", {}),
    "openvino": ("openvino", {}),
    OWN_DEFAULT: ("openvino", {"precision": None}),
}
_TITLES = "float32 over float32", "float32 over any precision", "fast over any precision"
Errors = dict[str, float]


def _setup(name: str, path: Path, feeds: zoo.Feeds, threads: int) -> harness.Call:
    runtime, choices = CONTESTANTS[name]
    feeds = zoo.unpickled(feeds)
    return functools.partial(contestants.open_model(runtime, path, threads, **choices), feeds)


def _first_output(name: str, path: Path, feeds: zoo.Feeds) -> zoo.Array:
    outputs: Any = _setup(name, path, feeds, 1)()
    return np.array(outputs[0])


def _in_float64(path: Path, feeds: zoo.Feeds) -> zoo.Array:
    """Lanewise runs it, since no peer has every operator in float64. Their errors vouch for it."""
    import onnx
    from onnx import TensorProto, numpy_helper

    import lanewise

    model = onnx.load(path)
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT:
            wide = numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "stash_type") and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    for port in (*model.graph.input, *model.graph.output):
        if port.type.tensor_type.elem_type == TensorProto.FLOAT:
            port.type.tensor_type.elem_type = TensorProto.DOUBLE
    del model.graph.value_info[:]
    feeds = {
        k: x.astype(np.float64 if x.dtype == np.float32 else x.dtype.name) for k, x in feeds.items()
    }
    return np.array(lanewise.InferenceSession(model.SerializeToString()).run(None, feeds)[0])


def errors_of(names: Sequence[str], path: Path, feeds: zoo.Feeds) -> Errors:
    """The L2 distance of the first output from float64's, over its norm."""

    def apart(*task: Any) -> zoo.Array:
        with new_process() as process:
            return np.asarray(process.submit(*task, path, feeds).result())

    exact = apart(_in_float64)
    distances = {name: np.linalg.norm(apart(_first_output, name) - exact) for name in names}
    return {name: float(distance / np.linalg.norm(exact)) for name, distance in distances.items()}


def race(
    names: Sequence[str], case: str, threads: Sequence[int], seconds: float
) -> list[harness.Result]:
    with harness.Race(seconds) as contest:
        for _, path, cases in models.chosen([case]):
            (feeds,) = cases.values()
            setups = {name: functools.partial(_setup, name, path, feeds) for name in names}
            for count in threads:
                contest.run(case, count, setups)
    return contest.results


def _ratios(result: harness.Result) -> tuple[float, float, float]:
    """As `_TITLES` say."""
    peers = {name: t for name, t in result.seconds.items() if name not in (harness.OURS, FAST)}
    exact, ours = min(t for name, t in peers.items() if name != OWN_DEFAULT), result.seconds
    fastest = min(peers.values())
    return exact / ours[harness.OURS], fastest / ours[harness.OURS], fastest / ours[FAST]


def _verdicts(results: Sequence[harness.Result]) -> str:
    held_out = [r for r in results if r.case.partition(":")[0] in zoo.HELD_OUT]
    rows = [
        [
            name,
            len(part),
            *(
                f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}x to {max(ratios):.2f}x)"
                for ratios in zip(*map(_ratios, part), strict=True)
            ),
        ]
        for name, part in {"All": results, "Those that nothing was tuned on": held_out}.items()
        if part
    ]
    return harness.markdown(["Median and range", "Cases", *_TITLES], rows)


def report(results: Sequence[harness.Result], errors: dict[str, Errors]) -> list[str]:
    names = list(results[0].seconds)
    times = [
        [r.case, r.threads, *map(duration, r.seconds.values()), *(f"{x:.2f}x" for x in _ratios(r))]
        for r in results
    ]
    distances = [[case, *(f"{found[n]:.1e}" for n in names)] for case, found in errors.items()]
    return [
        _verdicts(results),
        harness.markdown(["Case", "Threads", *names, *_TITLES], times),
        "The relative L2 error of the first output against float64:",
        harness.markdown(["Case", *names], distances),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", default=CASES, help="each as MODEL:CASE")
    add("-t", "--threads", type=int, nargs="+", default=[1, 2])
    add("--seconds", type=float, default=0.6, help="for each contestant in each case")
    add("--without", nargs="+", default=[], choices=["openvino", OWN_DEFAULT])
    add("--out", type=Path, help="a Markdown file for the results")
    options = parser.parse_args()
    names = [name for name in CONTESTANTS if name not in options.without]
    results, errors = [], {}
    for case in options.cases:
        for _, path, cases in models.chosen([case]):
            if case not in WITHOUT_REFERENCE:
                errors[case] = errors_of(names, path, *cases.values())
            results += race(names, case, options.threads, options.seconds)
    harness.publish(options.out, *report(results, errors))


if __name__ == "__main__":
    main()
