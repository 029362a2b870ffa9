"""The threads and the memory that runs may use."""

import contextlib
import math
import os
import sys
import threading
from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from lanewise.dtypes import UINT8
from lanewise.errors import InvalidInputError
from lanewise.jit import pool, stacks
from lanewise.runtime import failures, interrupts, output_pool

Precision = Literal["float32", "fast"]
_CGROUP, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The top of a stack that no call is using, or 0. Each leads to the next, and the GIL guards them.
_idle_stack = np.zeros(1, np.int64)


class Setting(IntEnum):
    """The words that the native loops read."""

    THREADS = 0
    MEMORY_LIMIT = 1
    FORK = 2
    OBSERVER = 3  # 0, or `void (object linked, int64 steps done, int64 *slots)`
    IDLE_STACK = 4  # the address of the word that starts the list of idle stacks
    ARRAY_TYPE = 5  # from here on, Python objects
    INT_TYPE = 6
    FLOAT_TYPE = 7
    BYTE_DTYPE = 8
    NONE = 9
    TAKE_FROM_POOL = 10
    NEW_STACK = 11
    POLL = 12
    RAISE = 13


_OBJECTS = {
    Setting.ARRAY_TYPE: np.ndarray,
    Setting.INT_TYPE: int,
    Setting.FLOAT_TYPE: float,
    Setting.BYTE_DTYPE: UINT8.numpy,
    Setting.NONE: None,
    Setting.TAKE_FROM_POOL: output_pool.take,
    Setting.NEW_STACK: stacks.new_stack,
    Setting.POLL: interrupts.poll,
    Setting.RAISE: failures.raise_for,
}


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups and of all those above them, in cgroup v1 and v2."""
    lines = ["0::/", f"1:{controller}:/"]
    with contextlib.suppress(OSError):
        lines = _MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        root = _CGROUP / controllers
        root = root if os.path.isdir(root) else _CGROUP / controller
        names = [name for name in path.split("/") if name not in ("", "..")]
        # A container may see only its own part of the tree, but be told the whole path.
        while names and not os.path.isdir(root.joinpath(*names)):
            del names[0]
        yield from (root.joinpath(*names[:depth]) for depth in range(len(names) + 1))


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each group that sets such a limit."""
    for group in _cgroups(controller):
        with contextlib.suppress(OSError, ValueError):  # no limit is "max", or -1
            numbers = [int(word) for name in files for word in (group / name).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def available_threads() -> int:
    """The cores that the affinity mask and the process's control groups allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = *_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min(
        cores or 1, pool.MOST_THREADS, *(math.ceil(time / period) for time, period in quotas)
    )


@cache
def available_memory() -> int:
    """The bytes that the machine has, and the process's control groups allow."""
    if sys.platform == "win32":
        import psutil  # only installed there

        return int(psutil.virtual_memory().total)
    limits = *_limits("memory", "memory.max"), *_limits("memory", "memory.limit_in_bytes")
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(n for (n,) in limits)])


class Settings:
    """Read by native code at each call. 0 stands for all that is available.

    Without `optimise`, nothing is rewritten or fused. With `specialise`, a choice of speed may ask
    a changing size, at the price of a new plan when the answer changes. None leaves that to the
    graph: one of a few nodes is cheap to plan again. With a `precision` of "fast", float32
    products may be taken in int16.
    """

    def __init__(
        self,
        threads: int = 0,
        memory_limit: int = 0,
        *,
        optimise: bool = True,
        specialise: bool | None = None,
        precision: str = "float32",
    ) -> None:
        self.precision = checked_precision(precision)
        self.words = np.zeros(len(Setting), np.int64)
        self.words[[*_OBJECTS]] = [*map(id, _OBJECTS.values())]
        self.words[Setting.IDLE_STACK] = _idle_stack.ctypes.data
        self.words[Setting.FORK] = pool.fork_address()
        self.words[Setting.MEMORY_LIMIT] = (
            min(_count(memory_limit, "memory_limit"), 1 << 62) or available_memory()
        )
        self.threads = threads
        self.optimise, self.specialise = optimise, specialise
        # A model's plans share its weights, so it makes one at a time, and equal ones only once.
        self.planning = threading.RLock()

    @property
    def memory_limit(self) -> int:
        return int(self.words[Setting.MEMORY_LIMIT])

    @property
    def threads(self) -> int:
        return int(self.words[Setting.THREADS])

    @threads.setter
    def threads(self, count: int) -> None:
        count = min(
            _count(count, "the number of threads") or available_threads(), pool.MOST_THREADS
        )
        pool.reserve(count)
        self.words[Setting.THREADS] = count


def checked_precision(value: object) -> str:
    if not isinstance(value, str) or value not in get_args(Precision):
        raise InvalidInputError(f"precision must be 'float32' or 'fast', but it is {value!r}")
    return value


def _count(value: object, name: str) -> int:
    if not isinstance(value, int | np.integer) or value < 0:
        raise InvalidInputError(f"{name} must be a whole number from 0 up, but it is {value!r}")
    return int(value)
