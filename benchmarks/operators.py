"""Times the array functions against the fastest of onnxruntime, torch, NumPy and LiteRT.

    python -m benchmarks.operators --seed 7 --out operators.md
    python -m benchmarks.operators --only "top_k.*k=40" --threads 1

Every time is from arrays to new arrays, so it includes allocation.
"""

import argparse
import contextlib
import functools
import io
import re
from pathlib import Path

from benchmarks import harness, operator_arguments, operator_peers
from benchmarks.harness import OURS, Result, duration
from benchmarks.operator_cases import Case, cases

PEERS = ("onnxruntime", "torch", "numpy", "litert")
COLUMNS = (OURS, *PEERS, "floor", "session")


def measure(race: harness.Race, case: Case, threads: int, names: list[str]) -> Result:
    setups = {name: functools.partial(getattr(operator_peers, name), case) for name in names}
    # The harness would count the floor as a peer in the line that it prints.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        result = race.run(case.name, threads, setups)
    failures = result.failures.items()
    result.failures = {n: why for n, why in failures if not why.startswith("NotImplementedError:")}
    return result


def contest(result: Result, ours: str, peers: tuple[str, ...]) -> Result:
    """A part of the race, with `ours` in Lanewise's place."""
    names = {ours: OURS} | {peer: peer for peer in peers}
    seconds = {names[n]: time for n, time in result.seconds.items() if n in names}
    failures = {names[n]: why for n, why in result.failures.items() if n in names}
    return Result(result.case, result.threads, seconds, failures)


def row(result: Result) -> list[object]:
    times = [
        duration(result.seconds[n]) if n in result.seconds else "fails" * (n in result.failures)
        for n in COLUMNS
    ]
    ratios = [contest(result, OURS, PEERS).speedup, contest(result, "session", PEERS[:1]).speedup]
    return [result.case, result.threads, *(f"{r:.2f}x" if r else "" for r in ratios), *times]


def report(results: list[Result], arguments: list[Result], seed: int) -> str:
    lines = [f"{harness.machine()} Seed {seed}.", ""]
    for threads in dict.fromkeys(result.threads for result in results):
        chosen = [result for result in results if result.threads == threads]
        functions = harness.summary([contest(r, OURS, PEERS) for r in chosen])
        sessions = harness.summary([contest(r, "session", PEERS[:1]) for r in chosen])
        lines.append(f"- Threads: {threads}. Array functions. {functions}")
        lines.append(f"- Threads: {threads}. Sessions, against onnxruntime alone. {sessions}")
    header = ["Case", "Threads", "Over the fastest peer", "Session over onnxruntime", *COLUMNS]
    lines.append(f"- Types of argument, on tiny inputs. {harness.summary(arguments)}")
    tables = harness.markdown(header, [*map(row, results)]), harness.table(arguments)
    return "\n\n".join(["\n".join(lines), *tables]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="any but 0 draws fresh shapes")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--contestants", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--seconds", type=float, default=0.16, help="for each contestant and case")
    parser.add_argument("--out", type=Path, help="where to write the table, as Markdown")
    options = parser.parse_args()
    results = []
    with harness.Race(options.seconds, turns=2) as race:
        for case in (case for case in cases(options.seed) if re.search(options.only, case.name)):
            for threads in options.threads:
                results.append(measure(race, case, threads, options.contestants))
                print(*row(results[-1]), sep=" | ", flush=True)
                for name, why in results[-1].failures.items():
                    print(f"    {name}: {why}")
        arguments = operator_arguments.measure(race, options.only)
    text = report(results, arguments, options.seed)
    print(text.partition("\n\n|")[0])
    if options.out:
        options.out.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
