"""The memory that each array function takes beside its results.

python -m benchmarks.operator_memory --seed 41 --out benchmarks/results/operator-memory.md
"""

import argparse
import tracemalloc
from pathlib import Path

import numpy as np

from benchmarks import harness, operator_peers
from benchmarks.operator_cases import Case, cases
from lanewise.arrays import calls
from lanewise.runtime import output_pool

THREADS = 2


def kilobytes(case: Case) -> tuple[int, int]:
    """The results, and all other arrays that a first call leaves: its workspace outlives it."""
    call = operator_peers.lanewise(case, THREADS)
    calls.native.cache_clear()
    output_pool._pool = output_pool._Pool()
    tracemalloc.start()
    results = call()
    snapshot = tracemalloc.take_snapshot()
    tracemalloc.stop()
    arrays = snapshot.filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    returned = sum(r.nbytes for r in (results if isinstance(results, tuple) else [results]))
    return returned // 1000, (sum(trace.size for trace in arrays.traces) - returned) // 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="any but 0 draws fresh shapes")
    parser.add_argument("--out", type=Path, help="where to write the table, as Markdown")
    options = parser.parse_args()
    rows = [[case.name, *(f"{n:,}" for n in kilobytes(case))] for case in cases(options.seed)]
    table = harness.markdown(["Case", "Results, KB", "Workspace, KB"], rows)
    print(text := f"Seed {options.seed}, {THREADS} threads. Stacks are not counted.\n\n{table}\n")
    if options.out:
        options.out.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
