"""Language models, a step at a time, against onnxruntime in the same convention.

    python -m benchmarks.decoding [--only TEXT]

It writes benchmarks/results/decoding.md. The first run exports the models (decoder_exports.py).
"""

import argparse
import functools
import gc
import itertools
import re
import statistics
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.decoder_exports import RECIPES, exported
from benchmarks.decoders import Case, greedy_tokens
from lanewise.profiling.contestant import Call, new_process, peak_memory
from lanewise.profiling.report import duration

RUNTIMES = "lanewise", "onnxruntime"
FLOOR = f"{harness.OURS} reading"
CAPACITY = 4096
_SMOLLM_WEIGHTS = 134_479_872  # of its products, the tied head among them
# The weights that a step reads, at the narrowest width that loses nothing. SmolLM2's are exact in
# bfloat16, as are the scales of its blocks of 32, and Whisper's in float16.
WEIGHT_BYTES = {
    **{f"smollm-{tool}-float32": 2 * _SMOLLM_WEIGHTS for tool in ("genai", "optimum")},
    **{f"smollm-{tool}-int4": _SMOLLM_WEIGHTS * 18 // 32 for tool in ("genai", "optimum")},
    "whisper-tiny": 2 * (51_865 * 384 + 4 * 14 * 384**2),
    "t5-small": 2 * (32_128 * 512 + 6 * 14 * 512**2),
}

# Samples of (batch, past, new tokens). onnxruntime's GroupQueryAttention takes several new tokens
# on a past only in a batch of 1.
_GENAI = [(1, 64, 1), (1, 4000, 1), (1, 1000, 2), (1, 64, 4), (1, 4000, 8), (4, 1000, 1)]
_OPTIMUM = [(1, 64, 1), (1, 4000, 1), (1, 1000, 4), (1, 64, 8), (4, 256, 1), (4, 256, 8)]
_ENCODED = [(1, 64, 1), (1, 400, 4), (4, 64, 1)]


def steps_of(model: str) -> list[Case]:
    if "genai" in model:
        return [Case(model, capacity, *sizes) for capacity in (CAPACITY, 0) for sizes in _GENAI]
    return [Case(model, 0, *sizes) for sizes in (_OPTIMUM if "optimum" in model else _ENCODED)]


def _reading(size: int, threads: int) -> Call:
    """A call that reads this many bytes, and does next to nothing with them."""
    import onnx.parser

    import lanewise as lw

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 13]>
        g (int32[R, 16384] x) => (y) { y = ReduceMax<axes = [1]>(x) }""")
    options = lw.SessionOptions()
    options.intra_op_num_threads = threads
    session = lw.InferenceSession(model.SerializeToString(), options)
    feeds = {"x": np.ones((size // (4 * 16384), 16384), np.int32)}
    return lambda: session.run(None, feeds)


def _resident(runtime: str, model: str) -> list[float]:
    """Megabytes after the first shape and after all ten, and the most at any time."""

    def now() -> float:
        gc.collect()
        return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    shapes = [(1, 0, 1), (1, 1, 1), (1, 0, 8), (1, 1, 4), (1, 64, 1), (1, 64, 4), (1, 64, 24)]
    sizes = []
    for shape in *shapes, (4, 0, 1), (4, 0, 6), (4, 16, 1):
        Case(model, 0, *shape).call(runtime, 1)()
        sizes.append(now())
    return [sizes[0], sizes[-1], (peak_memory() or 0) / 2**20]


def _apart(function, *arguments):
    with new_process() as process:
        return process.submit(function, *arguments).result()


def _speedups(results: list[harness.Result]) -> str:
    ratios = [result.speedup or 0 for result in results]
    return (
        f"{statistics.geometric_mean(ratios):.2f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x"
    )


def main(only: str) -> None:
    models = [model for model in RECIPES if only in model]
    smollms = [model for model in models if model.startswith("smollm")]
    for model in models:
        exported(model)
    steps, prompts, capacities = [], [], []
    with harness.Race(seconds=0.24) as race:

        def run(case: Case, threads: int, *, with_floor: bool = False) -> harness.Result:
            calls = {runtime: functools.partial(case.call, runtime) for runtime in RUNTIMES}
            if with_floor:
                calls[FLOOR] = functools.partial(
                    _reading, WEIGHT_BYTES[case.model] + case.cache_bytes
                )
            return race.run(str(case), threads, calls)

        for model, threads in itertools.product(models, (1, 2)):
            steps += [run(case, threads, with_floor=True) for case in steps_of(model)]
            if model in smollms:
                prompts += [run(Case(model, 0, 1, 0, length), threads) for length in (32, 256)]
            if model == "smollm-genai-int4":
                capacities += [
                    run(Case(model, room, 1, 64, 1), threads) for room in (128, 1024, 8192)
                ]

    def times(result: harness.Result) -> list[object]:
        seconds = (duration(result.seconds[runtime]) for runtime in RUNTIMES)
        return [result.case, result.threads, *seconds, f"{result.speedup:.2f}x"]

    memory = []
    for model in smollms:
        _apart(_resident, harness.OURS, model)  # which leaves its plans in the cache
        sizes = (size for runtime in RUNTIMES for size in _apart(_resident, runtime, model))
        memory.append([model, *(f"{size:.0f}" for size in sizes)])
    greedy = []
    for model, capacity in [
        (m, c) for m in smollms if "float32" in m for c in {0, 512 * ("genai" in m)}
    ]:
        tokens = [_apart(greedy_tokens, runtime, model, capacity, 200) for runtime in RUNTIMES]
        greedy.append([model, "shared" if capacity else "growing", np.equal(*tokens).sum()])

    header = ["Model, cache, batch, past + new tokens", "Threads", *RUNTIMES, "Speed-up"]
    stages = "first shape", "ten shapes", "peak"
    by_model = [[m, _speedups([r for r in steps if r.case.startswith(m)])] for m in models]
    parts = [
        "# Decoding",
        f"`python -m benchmarks.decoding`, on {harness.machine()}",
        "## Steps",
        f"The geometric mean of {len(steps)} cases is {_speedups(steps)}.",
        harness.markdown(["Model", "Speed-up"], by_model),
        "A shared cache is one buffer that is bound as past and present. A growing one is fed back "
        "from each step to the next. The floor, timed in turns with the others, reads as many "
        "bytes as the cache and the weights have, at their narrowest exact width. It leaves out "
        "arithmetic, and the writing of a growing cache.",
        harness.markdown(
            [*header, "Floor"],
            [[*times(r), duration(r.seconds[FLOOR])] for r in steps],
        ),
    ]
    for title, table, rows in [
        ("A shared buffer's capacity", header, list(map(times, capacities))),
        ("Prompts", header, list(map(times, prompts))),
        (
            "Resident memory in MB, with the plans in the cache",
            ["Model", *(f"{r}, {s}" for r in RUNTIMES for s in stages)],
            memory,
        ),
        ("Greedy tokens", ["Model", "Cache", "Equal to onnxruntime's, of 200"], greedy),
    ]:
        parts += [f"## {title}", harness.markdown(table, rows)] if rows else []
    report = "\n\n".join(parts) + "\n"
    print(report)
    if not only:
        (Path(__file__).parent / "results" / "decoding.md").write_text(report, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help="the models whose names hold this; saves nothing"
    )
    main(parser.parse_args().only)
