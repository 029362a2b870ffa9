"""What a model costs besides its steady speed: start-up, memory, and lengths never seen before.

python -m benchmarks.startup --out build/startup.md   # all ONNX models
python -m benchmarks.startup minilm                   # some of them
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import contestants, harness, models, zoo
from lanewise.profiling.contestant import new_process

# The whole of a measured process. It must import no runtime but its own.
_FIRST_ANSWER = r"""
import pickle, re, sys, time
from pathlib import Path
from benchmarks import contestants

def memory(field):
    return int(re.findall(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

runtime, path, threads = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
contestants.module_of(runtime, path)
feeds = pickle.load(sys.stdin.buffer)
imported = memory("VmRSS")
contestants.open_model(runtime, path, threads)(feeds)
print(time.time(), memory("VmHWM") - imported)
"""


def first_answer(runtime: str, path: Path, feeds: zoo.Feeds, threads: int) -> tuple[float, float]:
    """The seconds from a process's start, and its peak bytes above their level after the import."""
    command, given = (
        [sys.executable, "-c", _FIRST_ANSWER, runtime, path, str(threads)],
        pickle.dumps(feeds),
    )
    start = time.time()
    end, memory = map(float, subprocess.check_output(command, input=given).split())
    return end - start, memory


def _startup_row(name: str, path: Path, feeds: zoo.Feeds, threads: int) -> list[str]:
    peer = list(contestants.RUNTIMES[path.suffix])[1]
    with tempfile.TemporaryDirectory() as os.environ["LANEWISE_CACHE_DIR"]:
        cold, _ = first_answer("lanewise", path, feeds, threads)
        turns = [[first_answer(r, path, feeds, threads) for r in ("lanewise", peer)] for _ in "ab"]
    del os.environ["LANEWISE_CACHE_DIR"]
    (warm, ours), (other, theirs) = map(min, zip(*turns, strict=True))
    megabytes = (f"{size / 1e6:.0f} MB" for size in (ours, theirs))
    return [name, *map(harness.duration, (cold, warm, other)), *megabytes]


def _sweep(runtime: str, path: Path, sweep: list[zoo.Feeds], threads: int) -> list[float]:
    """The seconds of two passes over `sweep`, after one call with its first inputs."""
    run, seconds = contestants.open_model(runtime, path, threads), []
    run(sweep[0])
    for _ in range(2):
        start = time.perf_counter()
        for feeds in sweep[1:]:
            run(feeds)
        seconds.append(time.perf_counter() - start)
    return seconds


def _sweep_table(threads: int) -> str:
    path, rows = zoo.ONNX["minilm"].path, []
    sweep = [zoo.sentences(1, length) for length in range(4, 129)]
    for runtime in contestants.RUNTIMES[".onnx"]:
        with new_process() as process:
            unseen, seen = process.submit(_sweep, runtime, path, sweep, threads).result()
        rows.append([runtime, *map(harness.duration, (unseen, seen)), f"{unseen / seen:.2f}x"])
    return harness.markdown(["MiniLM, 5 to 128 tokens", "Unseen", "Repeated", "Ratio"], rows)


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
            rows.append(_startup_row(name, path, next(iter(cases.values())), options.threads))
        except subprocess.CalledProcessError:
            rows.append([name, "a runtime fails", "", "", "", ""])
    header = ["First answer", "Empty cache", "Full cache", "Peer", "Peak memory", "Peer's memory"]
    parts = [harness.machine(), harness.markdown(header, rows)]
    if any(row[0] == "minilm" for row in rows):
        parts.append(_sweep_table(options.threads))
    print(text := "\n\n".join(parts))
    if options.out:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    main()
