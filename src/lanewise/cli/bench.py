"""`lanewise bench`."""

import contextlib
from typing import Annotated, Any

import numpy as np
from rich.filesize import decimal
from typer import Option

from lanewise.cli import arguments, inputs, output, peers
from lanewise.cli.compare import cost_of_fast
from lanewise.errors import quote
from lanewise.profiling import contestant
from lanewise.profiling.report import duration

_TURNS = 5
_FIGURES = {
    "p50_seconds": ("Latency, median", duration),
    "p90_seconds": ("Latency, 90th percentile", duration),
    "p99_seconds": ("Latency, 99th percentile", duration),
    "runs_per_second": ("Runs per second", "{:,.1f}".format),
    "runs": ("Runs timed", "{:,}".format),
    "load_seconds": ("Load", duration),
    "first_run_seconds": ("First run", duration),
    "peak_memory_bytes": ("Peak memory above the import", decimal),
}


def _race(runtimes: list[str], setting: tuple[Any, ...], seconds: float) -> dict[str, Any]:
    """Each runtime's figures. They take turns, so that a drift in speed falls on all alike."""
    figures: dict[str, dict[str, Any]] = {}
    samples: dict[str, list[float]] = {runtime: [] for runtime in runtimes}
    with contextlib.ExitStack() as stack, output.progress() as bar:
        processes = {runtime: stack.enter_context(contestant.new_process()) for runtime in runtimes}

        def ask(runtime: str, *task: Any) -> Any:
            return peers.ask(processes[runtime], runtime, *task)

        for runtime in bar.track(runtimes, description="Loading"):
            ask(runtime, peers.preload, runtime)
            before = ask(runtime, contestant.peak_memory)
            figures[runtime] = ask(
                runtime, contestant.set_up, peers.prepared, runtime, *setting
            )._asdict()
            after = ask(runtime, contestant.peak_memory)
            figures[runtime]["peak_memory_bytes"] = before and after - before
        for runtime in bar.track(runtimes * _TURNS, description="Timing"):
            samples[runtime] += ask(runtime, contestant.take_turn, seconds / _TURNS)
    for runtime, times in samples.items():
        figures[runtime] |= {f"p{n}_seconds": float(np.percentile(times, n)) for n in (50, 90, 99)}
        figures[runtime] |= {"runs": len(times), "runs_per_second": len(times) / sum(times)}
    return figures


def bench(
    model: arguments.ModelFile,
    items: arguments.Inputs = None,
    dimensions: arguments.Dimensions = None,
    against: Annotated[peers.Peer | None, Option(help="Also time this installed runtime.")] = None,
    seconds: Annotated[float, Option(min=0, help="How long to time each runtime.")] = 2.0,
    threads: arguments.Threads = 0,
    precision: arguments.Precision = "float32",
    as_json: arguments.Json = False,
) -> None:
    """Measure a model's latency, throughput, start-up and memory.

    Inputs that are not given are generated. Start-up is with the compile cache as it is now.
    With --precision fast, both precisions are timed, and their outputs are compared.
    """
    with output.working("Reading"):
        loaded = arguments.load(model, threads)
        feeds, threads = inputs.complete(loaded.model, items, dimensions), loaded.settings.threads
        ours = ["lanewise", *([peers.FAST] if precision == "fast" else [])]
        runtimes = [*ours, *([peers.peer_for(loaded.model, against)] if against else [])]
    figures = _race(runtimes, (model, feeds, threads), seconds)
    report: dict[str, Any] = {
        "inputs": output.shapes_of(feeds),
        "threads": threads,
        "runtimes": figures,
    }
    medians = {runtime: figure["p50_seconds"] for runtime, figure in figures.items()}
    if against:
        report["speedup"] = medians[against] / medians[ours[-1]]
    if precision == "fast":
        with output.working("Comparing"):  # after the race, whose start-up it would warm
            errors = {d.tensor: d.relative for d in cost_of_fast(loaded, feeds)}
        report["fast"] = {"speedup": medians["lanewise"] / medians[peers.FAST], "errors": errors}
    if as_json:
        output.show_json(report)
        return
    output.show(
        f"{model.name} on {output.shapes_text(output.shapes_of(feeds))}; threads: {threads}"
    )
    rows = (
        [title, *("unknown" if f[key] is None else text(f[key]) for f in figures.values())]  # type: ignore[operator]
        for key, (title, text) in _FIGURES.items()
    )
    output.show_table(["", *(f">{runtime}" for runtime in runtimes)], rows)
    if precision == "fast":
        output.show(
            f"Fast precision runs at {report['fast']['speedup']:.2f}x the speed of float32."
        )
        for name, error in errors.items():
            output.show(f"It moves {quote(name)} by up to {error:.2g} of its largest magnitude.")
    if against:
        output.show(f"Lanewise runs at {report['speedup']:.2f}x the speed of {against}.")
