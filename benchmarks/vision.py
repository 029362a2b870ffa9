"""Vision models beside onnxruntime and OpenVINO, and MediaPipe's beside LiteRT.

python -m benchmarks.vision_exports                   # once, where torchvision and timm are
python -m benchmarks.vision --out build/vision.md     # held-out and mediapipe
python -m benchmarks.vision tuned 'dense*' -t 1       # a group, or patterns for names
"""

import argparse
import fnmatch
import functools
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import contestants, harness, startup, vision_zoo, zoo

_GROUPS = {
    "tuned": list(vision_zoo.TUNED),
    "held-out": list(vision_zoo.HELD_OUT),
    "mediapipe": vision_zoo.MEDIAPIPE,
}
_PEERS = {".onnx": ["onnxruntime", "openvino"], ".tflite": ["litert"]}


def _chosen(patterns: Sequence[str]) -> Iterator[tuple[str, Path, zoo.Feeds]]:
    from lanewise import Interpreter

    for group, names in _GROUPS.items():
        for name in (n for n in names if any(fnmatch.filter([group, n], p) for p in patterns)):
            if group == "mediapipe":
                path = vision_zoo.mediapipe_path(name)
                (port,) = Interpreter(path).get_input_details()
                yield name, path, {port["name"]: zoo.smooth(*port["shape"]) / 2 + 0.5}
            elif (path := vision_zoo.exported_path(name)).exists():
                yield name, path, {"x": vision_zoo.pictures(name, 1)}
            else:
                print(f"Skipping {name}: run benchmarks.vision_exports first", file=sys.stderr)


def _setup(runtime: str, path: Path, feeds: zoo.Feeds, folder: str, threads: int) -> harness.Call:
    """It leaves its answers in `folder` as one vector: all of them, or a TFLite model's last."""
    feeds = zoo.unpickled(feeds)
    run = contestants.open_model(runtime, path, threads)
    answers = run(feeds)
    parts = answers.to_tuple() if runtime == "openvino" else answers
    np.save(Path(folder, runtime), np.concatenate([np.ravel(part) for part in parts]))
    return functools.partial(run, feeds)


def _distances(folder: str, runtimes: Sequence[str]) -> list[str]:
    """Of ours and the second peer's answers from the first peer's: L2, over that one's norm."""
    answers = {path.stem: np.load(path).astype(float) for path in Path(folder).iterdir()}
    ours, judge, other = (answers.get(name) for name in (*runtimes, "")[:3])
    return [
        ""
        if judge is None or given is None
        else f"{np.linalg.norm(given - judge) / np.linalg.norm(judge):.0e}"
        for given in (ours, other)
    ]


def _memory(runtimes: Sequence[str], path: Path, feeds: zoo.Feeds, threads: int) -> list[str]:
    starts = (startup.start(runtime, path, [feeds], threads) for runtime in runtimes[:2])
    return [f"{start.memory / 1e6:.0f} MB" for start in starts]


def _verdict(results: Sequence[harness.Result]) -> str:
    parts = {group: [r for r in results if r.case in names] for group, names in _GROUPS.items()}
    return "\n".join(f"- {group}. {harness.summary(part)}" for group, part in parts.items() if part)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["held-out", "mediapipe"])
    parser.add_argument("-t", "--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=0.15, help="for each contestant")
    parser.add_argument("--out", type=Path, help="a Markdown file; peak memory is then taken too")
    options = parser.parse_args()
    checks = []
    with harness.Race(options.seconds) as race:
        for name, path, feeds in _chosen(options.models):
            runtimes = harness.OURS, *_PEERS[path.suffix]
            with tempfile.TemporaryDirectory() as folder:
                setups = {r: functools.partial(_setup, r, path, feeds, folder) for r in runtimes}
                for threads in options.threads:
                    race.run(name, threads, setups)
                distances = _distances(folder, runtimes)
            memory = _memory(runtimes, path, feeds, threads) if options.out else ["", ""]
            checks.append([name, *distances, *memory])
    header = ["Model", "Lanewise's answer from the first peer's", "OpenVINO's from it"]
    table = harness.markdown([*header, "Peak memory", "The first peer's"], checks)
    print(verdict := f"{_verdict(race.results)}\n\n{table}")
    if options.out:
        harness.save(race.results, options.out, verdict)


if __name__ == "__main__":
    main()
