"""What a model costs besides its steady speed: start-up, memory, and new classes of shape.

python -m benchmarks.startup --out build/startup.md   # all ONNX models
python -m benchmarks.startup minilm                   # some of them
"""

import argparse
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import contestants, harness, models, zoo

# The whole of a measured process. It must import no runtime but its own.
_FIRST_ANSWER = r"""
import pickle, re, sys, time, timeit
from pathlib import Path
from benchmarks import contestants

def memory(field):
    return int(re.findall(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

runtime, path, threads = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
first, *others = pickle.load(sys.stdin.buffer)
before = memory("VmRSS")
run = contestants.open_model(runtime, path, threads)
run(first)
print(time.time(), memory("VmHWM") - before)
for feeds in others:
    once, again = timeit.repeat(lambda: run(feeds), "import gc; gc.enable()", repeat=2, number=1)
    print(once - again)
"""


def more_classes(name: str) -> list[zoo.Feeds]:
    """Sizes of 0 and 1 have plans of their own. The zoo's cases cover that, but for a decoder."""
    sizes = itertools.product((1, 2), (1, 5), (0, 32)) if name == "distilgpt2" else ()
    return [zoo.decoder_step(*each) for each in sizes]


class Start(NamedTuple):
    seconds: float  # from the start of the process to the first answer
    memory: float  # the peak bytes above their level before the runtime is imported
    stalls: list[float]  # how much longer each later call takes than its repetition


def start(runtime: str, path: Path, calls: Sequence[zoo.Feeds], threads: int) -> Start:
    command = [sys.executable, "-c", _FIRST_ANSWER, runtime, str(path), str(threads)]
    given, began = pickle.dumps(calls), time.time()
    end, memory, *stalls = map(float, subprocess.check_output(command, input=given).split())
    return Start(end - began, memory, stalls)


def cold_columns(cold: Start) -> list[str]:
    """The first answer from an empty cache, the longest stall after it, and their ratio."""
    stall = max(cold.stalls, default=0)
    later = [harness.duration(stall), f"{stall / cold.seconds:.0%}"] if stall > 0 else ["", ""]
    return [harness.duration(cold.seconds), *later]


def _startup_row(name: str, path: Path, calls: list[zoo.Feeds], threads: int) -> list[str]:
    runtimes = list(contestants.RUNTIMES[path.suffix])[:2]
    with tempfile.TemporaryDirectory() as os.environ["LANEWISE_CACHE_DIR"]:
        cold = start("lanewise", path, calls + more_classes(name), threads)
        turns = [[start(runtime, path, calls[:1], threads) for runtime in runtimes] for _ in "ab"]
    del os.environ["LANEWISE_CACHE_DIR"]
    best = list(map(min, zip(*turns, strict=True)))
    warm = (harness.duration(each.seconds) for each in best)
    return [name, *cold_columns(cold), *warm, *(f"{each.memory / 1e6:.0f} MB" for each in best)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["onnx"], help="as for benchmarks.models")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--out", type=Path, help="a Markdown file for the results")
    options = parser.parse_args()
    rows = []
    for name, path, cases in models.chosen(options.models):
        try:
            rows.append(_startup_row(name, path, list(cases.values()), options.threads))
        except subprocess.CalledProcessError:
            rows.append([name, "a runtime fails", *[""] * 6])
    header = ["First answer", "Empty cache", "Longest later stall", "Its share", "Full cache"]
    header += ["Peer", "Peak memory", "Peer's memory"]
    parts = [harness.machine(), harness.markdown(header, rows)]
    print(text := "\n\n".join(parts))
    if options.out:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    main()
