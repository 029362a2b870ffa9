"""Looks for slow layers: draws them from a seed, and lists the worst beside the fastest peer.

python -m benchmarks.sweep [--seed 1] [--count 300] [-t 1] [--kinds KIND...] [--only NUMBER...]
"""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import contestants, harness

# The first of each is the judge of answers.
_PEERS = {".onnx": ["onnxruntime", "openvino"], ".tflite": ["litert"]}


def _setup(runtime: str, path: Path, threads: int) -> harness.Call:
    feeds = dict(np.load(path.with_suffix(".npz")))
    run = contestants.open_model(runtime, path, threads)
    answers = run(feeds)
    if runtime != "openvino":
        np.savez(path.with_name(runtime), *(answers if isinstance(answers, list) else [answers]))
    return functools.partial(run, feeds)


def _difference(ours: Path, theirs: Path) -> str:
    """How two runtimes' answers differ by more than rounding, if they do."""
    with np.load(ours) as got, np.load(theirs) as expected:
        for a, b in zip(got.values(), expected.values(), strict=True):
            if (a.dtype, a.shape) != (b.dtype, b.shape):
                return f"{a.dtype}{a.shape} against {b.dtype}{b.shape}"
            gap = np.abs(a.astype(float) - b).max(initial=0)
            # Peers round 8-bit codes in their own ways.
            allowed = 1e-4 * np.abs(b).max(initial=1) if a.dtype.kind == "f" else a.itemsize == 1
            if not gap <= allowed:
                return f"by {gap:.3g}"
    return ""


def main() -> None:
    from benchmarks import drawn_layers  # it imports Lanewise, which the peers' processes must not

    kinds = list(drawn_layers.KINDS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of layers to time again")
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--without", nargs="+", choices=kinds, default=[], help="kinds to skip")
    parser.add_argument("-t", "--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.012, help="for each runtime and layer")
    parser.add_argument("--out", type=Path, help="a Markdown file for the results")
    options = parser.parse_args()
    differences, kinds = [], [kind for kind in options.kinds if kind not in options.without]
    with harness.Race(options.seconds, turns=2) as race:
        for number in options.only or range(options.count):
            layer = drawn_layers.draw(options.seed, number, kinds)
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "layer").with_suffix(layer.suffix)
                path.write_bytes(layer.content)
                np.savez(path.with_suffix(".npz"), **layer.feeds)
                runtimes = harness.OURS, *_PEERS[layer.suffix]
                setups = {name: functools.partial(_setup, name, path) for name in runtimes}
                result = race.run(layer.name, options.threads, setups)
                answers = [path.with_name(f"{name}.npz") for name in runtimes[:2]]
                if result.failures.keys().isdisjoint(runtimes[:2]) and (
                    how := _difference(*answers)
                ):
                    differences.append(f"{layer.name} differs from {runtimes[1]}: {how}.")
                    print("   ", differences[-1], flush=True)
    worst = sorted(race.results, key=lambda result: result.speedup or 0)
    verdict = "\n".join(
        [f"Seed {options.seed}. {harness.summary(worst)}", *(differences or ["All answers agree."])]
    )
    slower = [result for result in worst if (result.speedup or 0) < 1]
    print(harness.table(slower), verdict, sep="\n\n")
    if options.out:
        harness.save(slower, options.out, verdict)


if __name__ == "__main__":
    main()
