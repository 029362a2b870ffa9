"""Times a runtime in a process of its own, since thread pools spin for a while after a call."""

import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

Call = Callable[[], object]
_calls: list[Call] = []  # in a contestant's process: the call being timed


class Startup(NamedTuple):
    load_seconds: float
    first_run_seconds: float


def new_process() -> ProcessPoolExecutor:
    """A process that has inherited no thread pool and no memory."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _settle() -> None:
    """Wait until this process's threads have stopped spinning."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def set_up(setup: Callable[..., Call], *arguments: Any) -> Startup:
    """Make `setup(*arguments)` this process's call, and make it once."""
    _calls.clear()
    start = time.perf_counter()
    _calls.append(setup(*arguments))
    loaded = time.perf_counter()
    _calls[0]()
    startup = Startup(loaded - start, time.perf_counter() - loaded)
    _settle()
    return startup


def take_turn(seconds: float, batch_seconds: float = 0.0) -> list[float]:
    """The times of the call. Each is the mean of enough calls to fill `batch_seconds`."""
    call, count = _calls[0], 1
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if (elapsed := time.perf_counter() - start) < batch_seconds:
            count *= 2
        else:
            samples.append(elapsed / count)
    _settle()
    return samples


def peak_memory() -> int | None:
    """The most bytes that this process has had resident; known on Linux only."""
    if sys.platform != "linux":
        return None
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
