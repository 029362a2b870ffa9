"""Whole models, beside onnxruntime and OpenVINO, or beside LiteRT and TFLite Micro.

python -m benchmarks.models --out build/models.md     # all; also writes .json and .svg
python -m benchmarks.models 'ocr-*' minilm:1x5 -t 1   # some models, or model:case
python -m benchmarks.models held-out                  # models that no kernel was tuned on
python -m benchmarks.models resnet50:1 --profile      # where Lanewise's time goes
"""

import argparse
import fnmatch
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import contestants, harness, zoo

_open = functools.lru_cache(1)(contestants.open_model)


def _setup(runtime: str, path: Path, feeds: zoo.Feeds, threads: int) -> harness.Call:
    feeds = zoo.unpickled(feeds)
    return functools.partial(_open(runtime, path, threads), feeds)


def chosen(patterns: Sequence[str]) -> Iterator[tuple[str, Path, dict[str, zoo.Feeds]]]:
    """The models that match, each with the inputs of its matching cases."""
    for name, model in zoo.MODELS.items():
        kind = next(group for group, members in zoo.GROUPS.items() if name in members)
        cases = [
            case
            for case in model.cases
            if any(fnmatch.filter([kind, name, f"{name}:{case}"], p) for p in patterns)
        ]
        try:
            if cases:
                yield name, model.path, {case: model.feeds(case) for case in cases}
        except zoo.UnavailableError as reason:
            print(f"Skipping {name}: it {reason}", file=sys.stderr)


def race(options: argparse.Namespace) -> list[harness.Result]:
    with harness.Race(options.seconds) as contest:
        for name, path, cases in chosen(options.models):
            runtimes = [r for r in contestants.RUNTIMES[path.suffix] if r not in options.without]
            for threads in options.threads:
                for case, feeds in cases.items():
                    setups = {r: functools.partial(_setup, r, path, feeds) for r in runtimes}
                    contest.run(name if name in zoo.TFLITE else f"{name}:{case}", threads, setups)
    return contest.results


def _verdict(results: list[harness.Result]) -> str:
    """A summary for each format, since one mean would hide how they differ."""
    formats = {
        "ONNX": [result for result in results if result.case not in zoo.TFLITE],
        "TFLite": [result for result in results if result.case in zoo.TFLITE],
    }
    return "\n".join(f"- {name}. {harness.summary(part)}" for name, part in formats.items() if part)


def profile(options: argparse.Namespace) -> None:
    from rich.console import Console

    from lanewise.formats import files
    from lanewise.profiling import recorder, report
    from lanewise.runtime.settings import Settings
    from lanewise.session.loaded import LoadedModel

    console, threads = Console(width=150), options.threads[0]
    for name, path, cases in chosen(options.models):
        loaded = LoadedModel(files.load(path), Settings(threads))
        for case, feeds in cases.items():
            call = functools.partial(loaded.run, None, feeds)
            events = recorder.typical_run(loaded.settings, call, options.seconds)
            rows = report.rows(events, threads, options.profile)
            table = report.table(rows, report.peaks(events, threads), threads, options.top)
            console.print(f"{name}:{case}", table, "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    names = ", ".join([*zoo.GROUPS, *zoo.ONNX])
    add("models", nargs="*", default=["onnx", "tflite"], help=f"patterns for {names}, ...")
    add("-t", "--threads", type=int, nargs="+", default=[1, 2])
    add("--seconds", type=float, default=0.24, help="for each contestant in each case")
    add("--without", nargs="+", default=[], metavar="RUNTIME", help="leave these out")
    add("--out", type=Path, help="a Markdown file for the results")
    add("--profile", nargs="?", const="kernel", choices=["node", "operator", "kernel"])
    add("--top", type=int, default=25, help="the rows of a profile")
    options = parser.parse_args()
    if options.profile:
        profile(options)
        return
    results = race(options)
    print(verdict := _verdict(results))
    if options.out:
        from benchmarks import chart

        harness.save(results, options.out, verdict)
        chart.save(results, options.out.with_suffix(".svg"))


if __name__ == "__main__":
    main()
