"""Times contestants against each other, and writes the results down.

Each contestant has a process of its own, and they take turns: peers' thread pools spin after a
call, and a machine's speed drifts. Only times from one race are ever divided by each other.
"""

import contextlib
import importlib.metadata
import json
import platform
import re
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from lanewise.profiling.contestant import Call, new_process, set_up, take_turn
from lanewise.profiling.report import duration

OURS = "lanewise"
# Portable reference kernels: where no tuned peer runs a case, a ratio would only flatter us.
UNTUNED = {"tflite-micro"}
# Given the number of threads, makes the call to time. It is pickled, so it must be a module's
# function, or a `functools.partial` of one. It imports its own runtime.
Setup = Callable[[int], Call]

_BATCH_SECONDS = 2e-4  # far above the cost of reading the clock


@dataclass
class Result:
    """One case: each contestant's median seconds per call, or why it has none."""

    case: str
    threads: int
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def speedup(self) -> float | None:
        """Lanewise's speed over that of the fastest peer."""
        peers = {name: time for name, time in self.seconds.items() if not name.startswith(OURS)}
        if OURS not in self.seconds or peers.keys() <= UNTUNED:
            return None
        return min(peers.values()) / self.seconds[OURS]


class Race:
    """Keeps each contestant's process from case to case. `seconds` is for each of them."""

    def __init__(self, seconds: float = 0.3, turns: int = 3) -> None:
        self.seconds, self.turns = seconds, turns
        self.results: list[Result] = []
        self._processes: dict[str, ProcessPoolExecutor] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.shutdown()

    def _ask(self, result: Result, name: str, *task: Any) -> Any:
        if name in result.failures:
            return None
        if name not in self._processes:
            self._processes[name] = new_process()
        try:
            return self._processes[name].submit(*task).result()
        except BrokenProcessPool:
            del self._processes[name]
            result.failures[name] = "crashed"
        except Exception as error:  # a peer's refusal is a result too
            result.failures[name] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return None

    def run(self, case: str, threads: int, contestants: Mapping[str, Setup]) -> Result:
        """Time one case, print it, and add it to `results`."""
        result, turn = Result(case, threads), self.seconds / self.turns
        samples: dict[str, list[float]] = {name: [] for name in contestants}
        for name, setup in contestants.items():
            self._ask(result, name, set_up, setup, threads)
        for _ in range(self.turns):
            for name, taken in samples.items():
                taken += self._ask(result, name, take_turn, turn, _BATCH_SECONDS) or []
        for name in (name for name in contestants if name not in result.failures):
            result.seconds[name] = statistics.median(samples[name])
        self.results.append(result)
        times = "  ".join(f"{name} {duration(t)}" for name, t in result.seconds.items())
        print(f"{case:<36} {threads}t {_ratio(result):>7}  {times}", flush=True)
        for name, reason in result.failures.items():
            print(f"    {name}: {reason}", file=sys.stderr)
        return result


def _ratio(result: Result) -> str:
    return "" if result.speedup is None else f"{result.speedup:.2f}x"


def markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def table(results: Sequence[Result]) -> str:
    """Every case, won or lost."""
    names = list(dict.fromkeys(name for r in results for name in (*r.seconds, *r.failures)))

    def cell(result: Result, name: str) -> str:
        if name in result.seconds:
            return duration(result.seconds[name])
        return "fails" if name in result.failures else ""

    rows = [[r.case, r.threads, *(cell(r, name) for name in names), _ratio(r)] for r in results]
    return markdown(["Case", "Threads", *names, "Over the fastest peer"], rows)


def summary(results: Sequence[Result]) -> str:
    """The geometric mean, and the losses."""
    ratios = [result.speedup for result in results if result.speedup is not None]
    failed = sum(OURS in result.failures for result in results)
    failures = f" Lanewise failed on {failed}." if failed else ""
    if not ratios:
        return f"No case has a time for both Lanewise and a peer.{failures}"
    return (
        f"Geometric mean over the fastest peer: {statistics.geometric_mean(ratios):.2f}x in "
        f"{len(ratios)} cases, from {min(ratios):.2f}x to {max(ratios):.2f}x, with a median of "
        f"{statistics.median(ratios):.2f}x. "
        f"Lanewise is slower in {sum(ratio < 1 for ratio in ratios)}.{failures}"
    )


def machine() -> str:
    """The processor, and the versions of the contestants that are installed."""
    from lanewise.jit import targets

    processor, versions = platform.processor(), [f"Python {platform.python_version()}"]
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    processor += f" ({targets.processor().cpu})"  # a virtual machine may hide its generation
    for package in ("numpy", "onnxruntime", "openvino", "ai-edge-litert", "tflite-micro", "torch"):
        with contextlib.suppress(ImportError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return f"{processor}, {platform.system()}; {', '.join(versions)}."


def write(path: Path | None, *paragraphs: str) -> None:
    """As a Markdown file, if one is asked for."""
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n\n".join(paragraphs) + "\n", "utf-8")


def publish(path: Path | None, *paragraphs: str) -> None:
    """Print them under the `machine`, and `write` the same."""
    print(machine(), *paragraphs, sep="\n\n")
    write(path, machine(), *paragraphs)


def save(results: Sequence[Result], path: Path, verdict: str = "") -> None:
    """Write `path` as Markdown, and the same figures beside it as JSON."""
    write(path, machine(), verdict or summary(results), table(results))
    figures = {"machine": machine(), "results": [asdict(result) for result in results]}
    path.with_suffix(".json").write_text(json.dumps(figures, indent=1) + "\n", "utf-8")
