"""`lanewise profile`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from lanewise.cli import arguments, inputs, output
from lanewise.profiling import peak, recorder, report


def profile(
    model: arguments.ModelFile,
    items: arguments.Inputs = None,
    dimensions: arguments.Dimensions = None,
    by: Annotated[report.Grouping, Option(help="What a row stands for.")] = "node",
    top: Annotated[int, Option(min=1, help="The most rows to show.")] = 25,
    trace: Annotated[
        Path | None, Option(help="Write one run's trace, as JSON that Perfetto opens.")
    ] = None,
    seconds: Annotated[float, Option(min=0, help="How long to repeat the run.")] = 1.0,
    threads: arguments.Threads = 0,
    precision: arguments.Precision = "float32",
    as_json: arguments.Json = False,
) -> None:
    """Show where a model's time goes, against this machine's peak.

    Nodes that were fused into one step share its row. Inputs that are not given are generated.
    """
    with output.working("Profiling"):
        loaded = arguments.load(model, threads, precision)
        feeds = inputs.complete(loaded.model, items, dimensions)
        events = recorder.typical_run(loaded.settings, lambda: loaded.run(None, feeds), seconds)
        if trace:
            with recorder.recording(loaded.settings) as one_run:
                loaded.run(None, feeds)
            with output.replacing(trace) as partial:
                partial.write_text(recorder.trace(one_run), "utf-8")
        threads = loaded.settings.threads
        rows, rates = report.rows(events, threads, by), report.peaks(events, threads)
        peaks = {
            "peak_flops_per_second": peak.flops_per_second(threads),
            "peak_flops_per_second_by_arithmetic": rates,
            "peak_bytes_per_second": peak.bytes_per_second(threads),
        }
    if as_json:
        setting = {"inputs": output.shapes_of(feeds), "threads": threads}
        output.show_json({**setting, **peaks, "rows": [asdict(row) for row in rows]})
    else:
        output.show(f"{model.name} on {output.shapes_text(output.shapes_of(feeds))}")
        output.show(report.table(rows, rates, threads, top))
