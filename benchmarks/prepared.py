"""Models that one user prepares and another serves, from a folder that it cannot write to.

python -m benchmarks.prepared --out build/prepared.md   # as root, which can become `nobody`
python -m benchmarks.prepared minilm --levels           # steady speed of each level, beside native
python -m benchmarks.prepared piper t5-small --times    # only how long preparing takes

`nobody` must be able to run the Python that serves; `--python` names another than this one.
"""

import argparse
import functools
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import contestants, decoder_exports, harness, startup, zoo

_NOBODY = 65534
_WORKERS = 4
_RUNTIMES = "lanewise", "onnxruntime"
_LEVELS = "native", "znver5", "x86-64-v4-vnni", "x86-64-v4", "x86-64-v3"

# The whole of a serving process. It prints its figures, and lives until its input ends.
_SERVE = r"""
import importlib, json, pickle, sys, time, timeit
runtime, path, threads = sys.argv[1:]
first, *others = pickle.load(sys.stdin.buffer)
began = time.perf_counter()
module = importlib.import_module(runtime)
imported = time.perf_counter()
options = module.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = int(threads), 3
session = module.InferenceSession(path, options)
session.run(None, first)
answered, stalls = time.perf_counter(), [0]
for feeds in others:
    call = lambda: session.run(None, feeds)
    once, again = timeit.repeat(call, "import gc; gc.enable()", repeat=2, number=1)
    stalls.append(once - again)
has_planned = "lanewise.ops" in sys.modules
print(json.dumps([answered - began, answered - imported, max(stalls), has_planned]))
sys.stdout.flush()
sys.stdin.read()
"""


class Served(NamedTuple):
    with_import: float  # seconds to the first answer
    without_import: float
    stall: float  # the most that a later call takes longer than its repetition
    has_planned: bool
    memory: float  # the bytes of all the workers, with each shared page counted once


def _memory(process: int) -> int:
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def serve(
    python: str, runtime: str, home: Path, calls: Sequence[zoo.Feeds], threads: int, workers: int
) -> Served:
    """The figures of the last worker."""
    command = [python, "-c", _SERVE, runtime, str(home / "model" / "model.onnx"), str(threads)]
    user: dict[str, Any] = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
    how = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": home, **user}
    environment = os.environ | {"LANEWISE_CACHE_DIR": str(home / "prepared")}
    processes = [subprocess.Popen(command, env=environment, **how) for _ in range(workers)]
    for process in processes:
        process.stdin.write(pickle.dumps(calls))
        process.stdin.flush()
    figures = [json.loads(process.stdout.readline()) for process in processes]
    memory = sum(_memory(process.pid) for process in processes)
    for process in processes:
        process.communicate()
    return Served(*figures[-1], memory)


def _prepare(python: str, path: Path, home: Path) -> dict[str, Any]:
    """The model is served from a copy, under another name."""
    command = [python, "-m", "lanewise", "prepare", path, "-o", home / "prepared", "--json"]
    before = sum(os.times()[2:4])
    (report,) = json.loads(subprocess.check_output(command))["prepared"]
    report["seconds"] = sum(os.times()[2:4]) - before
    (home / "model").mkdir()
    shutil.copyfile(path, home / "model" / "model.onnx")
    for data in path.parent.glob(f"{path.name}?data"):
        shutil.copyfile(data, home / "model" / data.name)
    for each in (home, home / "model", *(home / "model").iterdir()):
        each.chmod(0o755)
    return report


def _median(runs: Sequence[Served], field: str) -> float:
    return statistics.median(getattr(run, field) for run in runs)


def _tables(options: argparse.Namespace) -> list[str]:
    firsts, others = [], []
    for name in options.models:
        model = zoo.MODELS[name]
        cases = {case: model.feeds(case) for case in model.cases}
        with tempfile.TemporaryDirectory() as folder:
            report = _prepare(options.python, model.path, home := Path(folder))

            def both(calls: list[zoo.Feeds], turns: int, workers: int = 1) -> list[Any]:
                one = functools.partial(serve, options.python, home=home, calls=calls)
                runs = [
                    [
                        one(runtime, threads=options.threads, workers=workers)
                        for runtime in _RUNTIMES
                    ]
                    for _ in range(turns)
                ]
                assert not any(ours.has_planned for ours, _ in runs)
                return [*zip(*runs, strict=True)]

            for case, feeds in cases.items():
                runs = both([feeds], options.turns)
                times = (_median(r, f) for f in ("without_import", "with_import") for r in runs)
                firsts.append([f"{name}:{case}", *map(harness.duration, times)])
            stalls = both([*cases.values(), *startup.more_classes(name)], 3)
            crowds = both([*cases.values()][:1], 1, _WORKERS)
            size = sum(entry.stat().st_size for entry in (home / "prepared").iterdir())
        others.append(
            [name, report["programs"], f"{report['seconds']:.0f} s", f"{size / 1e6:.0f} MB"]
            + [harness.duration(_median(runs, "stall")) for runs in stalls]
            + [f"{_median(runs, 'memory') / 1e6:.0f} MB" for runs in crowds]
        )
        print(*firsts[-len(cases) :], others[-1], sep="\n", flush=True)
    header = ["Preparing", "Programs", "CPU time", "Folder", "Longest later stall", "onnxruntime"]
    return [
        f"Medians of {options.turns} processes of `nobody`, with {options.threads} threads.",
        harness.markdown(
            ["First answer", "Load and answer", "onnxruntime", "With the import", "onnxruntime"],
            firsts,
        ),
        harness.markdown([*header, f"Memory of {_WORKERS} workers", "onnxruntime"], others),
    ]


def _times(options: argparse.Namespace) -> list[str]:
    rows = []
    for name in options.models:
        path = zoo.MODELS[name].path if name in zoo.MODELS else decoder_exports.exported(name)
        with tempfile.TemporaryDirectory() as folder:
            report = _prepare(options.python, path, Path(folder))
        counts = report["programs"], report["kernels"], len(report["gaps"])
        rows.append([name, *counts, f"{report['seconds']:.0f} s"])
    return [harness.markdown(["With no --dim", "Programs", "Kernels", "Gaps", "CPU time"], rows)]


def _from_folder(folder: str, path: Path, feeds: zoo.Feeds, threads: int) -> harness.Call:
    os.environ["LANEWISE_CACHE_DIR"] = folder
    return functools.partial(contestants.open_model("lanewise", path, threads), feeds)


def _levels(options: argparse.Namespace) -> list[str]:
    import lanewise
    from lanewise.jit import targets
    from lanewise.runtime.prepared import can_run

    cpus = [cpu for cpu in _LEVELS if cpu == "native" or can_run(targets.named(cpu))]
    rows = []
    with harness.Race() as race:
        for name in options.models:
            model = zoo.MODELS[name]
            feeds = model.feeds(case := [*model.cases][-1])
            ports = lanewise.InferenceSession(model.path).get_inputs()
            axes = [(p.name, a) for p in ports for a, n in enumerate(p.shape) if type(n) is not int]
            sizes = {f"{port}:{axis}": feeds[port].shape[axis] for port, axis in axes}
            with tempfile.TemporaryDirectory() as folder:
                setups = {}
                for cpu in cpus:
                    home = f"{folder}/{cpu}"
                    lanewise.prepare(model.path, home, cpus=cpu, dimensions=sizes, exact=True)
                    setups[cpu] = functools.partial(_from_folder, home, model.path, feeds)
                seconds = race.run(f"{name}:{case}", 1, setups).seconds
            ratios = (f"{seconds[cpu] / seconds['native']:.2f}x" for cpu in cpus[1:])
            rows.append([f"{name}:{case}", harness.duration(seconds["native"]), *ratios])
    return [harness.markdown(["Time of a call, with 1 thread", *cpus], rows)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", default=["minilm", "ocr-detect", "distilgpt2"])
    add("-t", "--threads", type=int, default=2)
    add("--turns", type=int, default=9)
    add("--python", default=sys.executable, help="one with Lanewise and onnxruntime")
    add("--levels", action="store_true", help="compare the levels instead")
    add("--times", action="store_true", help="only prepare; it also takes the exported decoders")
    add("--out", type=Path, help="a Markdown file for the results")
    options = parser.parse_args()
    measure = _levels if options.levels else _times if options.times else _tables
    parts = [harness.machine(), *measure(options)]
    print(text := "\n\n".join(parts))
    if options.out:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    main()
