"""The memory of models whose float32 weights are exact at half the width, and that bits are kept.

python -m benchmarks.narrow_weights --out benchmarks/results/narrow-weights.md
"""

import argparse
import hashlib
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import contestants, decoders, harness, zoo
from lanewise.profiling.contestant import new_process, peak_memory

MODELS = "smollm-optimum-float32", "whisper-decoder", "whisper-encoder"
WIDE = "lanewise, held as float32"


def _run(model: str, name: str, cache: str) -> tuple[float, str]:
    """The peak in MB, and a digest of the answer."""
    os.environ["LANEWISE_CACHE_DIR"] = cache
    runtime = name.partition(",")[0]
    if name == WIDE:
        from lanewise.ops import panels

        panels.WIDTHS = ()
    if model in zoo.MODELS:
        found = zoo.MODELS[model]
        answers = contestants.open_model(runtime, found.path, 1)(found.feeds())
    else:
        decoder, ids = decoders.Case(model, 0, 1, 0, 32).decoder(runtime, 1), np.arange(33)[None]
        answers = [decoder.step(ids[:, :32]), decoder.step(ids[:, 32:])]
    digest = hashlib.sha256(b"".join(answer.tobytes() for answer in answers)).hexdigest()
    return (peak_memory() or 0) / 1e6, digest


def measure(model: str, name: str) -> tuple[float, str]:
    """In a process that finds the cache warm."""
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            with new_process() as process:
                found = process.submit(_run, model, name, cache).result()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="a Markdown file for the results")
    options, names, rows = parser.parse_args(), [harness.OURS, WIDE, "onnxruntime"], []
    for model in MODELS:
        peaks, digests = zip(*(measure(model, name) for name in names), strict=True)
        same = "yes" if digests[0] == digests[1] else "no"
        rows.append([model, *(f"{peak:.0f} MB" for peak in peaks), same])
    table = harness.markdown(["Peak of the process", *names, "The same bits"], rows)
    harness.publish(options.out, table)


if __name__ == "__main__":
    main()
