"""Runs numbered cases in child processes, under caps on memory and time, and sorts outcomes."""

import collections
import contextlib
import functools
import gc
import os
import resource
import signal
import time
import traceback
import warnings
from pathlib import Path

import lanewise as lw
from fuzzing import control, graphs, guards, onnx_mutants, seeds, tflite_mutants
from lanewise.ops import registry
from lanewise.runtime import interrupts, settings

MEMORY_LIMIT = 1 << 24
CAP_BYTES, CAP_SECONDS, LOOP_SECONDS = 1 << 30, 10, 0.3
FINE = ("answered", "refused")


def _fault(error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "lanewise" in Path(frame.filename).parts] or frames
    places = " < ".join(f"{Path(f.filename).name}:{f.name}" for f in ours[::-1][:2])
    return f"{type(error).__name__} in {places}", " ".join(str(error).split())[:160]


def outcome(case, number):
    """Its kind, and for a fault the details."""
    deadline = time.process_time() + LOOP_SECONDS

    def stop_endless_loops():
        if time.process_time() > deadline:
            raise lw.LimitError("the loop was stopped")

    guards.state.at_end = number % 4 > 0
    guards.state.cells.clear()
    try:
        with interrupts.checking(stop_endless_loops), warnings.catch_warnings(action="error"):
            # A changed shape is meant to get this warning.
            warnings.filterwarnings("ignore", "(?s).*TFLite Micro gives other numbers")
            case(number)
    except lw.LanewiseError as error:
        while error.__context__:
            error = error.__context__
        if isinstance(error, MemoryError | RecursionError) and not isinstance(error, lw.LimitError):
            return _fault(error)  # only the cap has stopped it
        return "refused", ""
    except Exception as error:
        return _fault(error)
    return "answered", ""


def _serve(case, numbers, pipe):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * guards.PAGE
    resource.setrlimit(resource.RLIMIT_AS, (used + CAP_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in numbers:
        signal.setitimer(signal.ITIMER_PROF, CAP_SECONDS)  # of processor time; it kills
        os.write(pipe, "\t".join(outcome(case, number)).encode(errors="replace") + b"\n")


def _outcomes(case, numbers):
    """Those of one child, up to its death."""
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            _serve(case, numbers, writing)
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(writing)
    with open(reading, encoding="utf-8") as lines:
        yield from (line.rstrip("\n").split("\t") for line in lines)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        yield signal.Signals(-status).name if status < 0 else "exit", ""


def prepare(kind, folder=None):
    """Make this process fit for fuzzing, and give the function that runs a case of this kind."""
    guards.install()
    settings.available_memory = lambda: MEMORY_LIMIT
    settings.available_threads = lambda: 2
    registry.operators()
    if kind in ("graphs", "control"):
        return graphs.run if kind == "graphs" else control.run
    mutants = onnx_mutants if kind == "onnx" else tflite_mutants
    return functools.partial(mutants.run, seeds.load(kind, folder))


def run(case, numbers, batch=2000):
    """How often each kind of outcome came. The first few faults of a kind are printed."""
    counts = collections.Counter()
    gc.freeze()
    while numbers:
        with contextlib.closing(_outcomes(case, numbers[:batch])) as outcomes:
            for kind, details in outcomes:
                counts[kind] += 1
                if kind not in FINE and (counts[kind] <= 3 or not details):
                    print(f"case {numbers[0]}: {kind}: {details}", flush=True)
                numbers = numbers[1:]
                if counts.total() % batch == 0:
                    print(f"{counts.total()} cases, {counts['answered']} answered", flush=True)
    return counts
