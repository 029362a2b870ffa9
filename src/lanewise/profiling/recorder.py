"""Times each step of the programs that run."""

import ctypes
import json
import os
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from lanewise.compiler.program import Program
from lanewise.jit.module import Arithmetic, Source
from lanewise.runtime.linking import Linked
from lanewise.runtime.settings import Setting, Settings

MOST_EVENTS = 1_000_000
_Observer = ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))


class Event(NamedTuple):
    """One launch of one step."""

    program: Program
    step: int
    start: float
    seconds: float
    flops: int
    bytes_moved: int
    arena_bytes: int
    thread: int

    @property
    def label(self) -> str:
        return self.program.steps[self.step].label

    @property
    def kernel(self) -> Source:
        return self.program.kernels[self.program.steps[self.step].kernel]

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.kernel.arithmetic or Arithmetic.FLOAT32)

    @property
    def kernel_name(self) -> str:
        return self.kernel.entry.removeprefix("lanewise_").strip("_")


class Recorder:
    """Collects the first `MOST_EVENTS` events of the runs that use `settings`, until `stop`."""

    def __init__(self, settings: Settings) -> None:
        self.events: list[Event] = []
        self._settings = settings
        self._starts: dict[int, float] = {}
        self._callback = _Observer(self._observe)
        settings.words[Setting.OBSERVER] = ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    @property
    def stopped(self) -> bool:
        return not self._settings.words[Setting.OBSERVER]

    def stop(self) -> None:
        self._settings.words[Setting.OBSERVER] = 0

    def _observe(self, linked: Linked, done: int, slots: Any) -> None:
        end, thread = time.perf_counter(), threading.get_ident()
        if done and len(self.events) < MOST_EVENTS:
            program = linked.program
            launch, start = program.steps[done - 1], self._starts[thread]
            figures = slots[launch.flops], slots[launch.bytes_moved], slots[program.arena_bytes]
            if not slots[launch.unless]:
                self.events.append(Event(program, done - 1, start, end - start, *figures, thread))
        self._starts[thread] = time.perf_counter()


@contextmanager
def recording(settings: Settings) -> Iterator[list[Event]]:
    recorder = Recorder(settings)
    try:
        yield recorder.events
    finally:
        recorder.stop()


def typical_run(settings: Settings, call: Callable[[], object], seconds: float) -> list[Event]:
    """Repeat `call` for about `seconds`. Gives its events, each with its step's median time."""
    call()
    times: defaultdict[tuple[Program, int], list[float]] = defaultdict(list)
    end = time.perf_counter() + seconds
    while True:
        with recording(settings) as events:
            call()
        for event in events:
            times[event.program, event.step].append(event.seconds)
        if time.perf_counter() > end:
            medians = {step: statistics.median(taken) for step, taken in times.items()}
            return [event._replace(seconds=medians[event.program, event.step]) for event in events]


def trace(events: Sequence[Event]) -> str:
    """The events in Chrome's trace format, which Perfetto opens."""
    slices = [
        {
            "name": event.label,
            "cat": "Node",
            "ph": "X",
            "pid": os.getpid(),
            "tid": event.thread % 2**31,
            "ts": (event.start - events[0].start) * 1e6,
            "dur": event.seconds * 1e6,
            "args": {"kernel": event.kernel_name, "flops": event.flops, "bytes": event.bytes_moved},
        }
        for event in events
    ]
    return json.dumps(slices)
