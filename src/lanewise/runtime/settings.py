"""The threads and the memory that runs may use."""

import contextlib
import math
import os
import threading
from functools import cache
from pathlib import Path

import numpy as np

from lanewise.dtypes import UINT8
from lanewise.errors import InvalidInputError
from lanewise.jit import pool, stacks
from lanewise.runtime import output_pool
from lanewise.runtime.native import Setting

_CGROUP = Path("/sys/fs/cgroup")
# The top of a stack that no call is using, or 0. Each leads to the next, and the GIL guards them.
_idle_stack = np.zeros(1, np.int64)


def _cgroup_numbers(*names: str) -> list[int]:
    """The numbers in the container's limit files; none if it has no such limit."""
    with contextlib.suppress(OSError, ValueError):
        numbers = [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
        return numbers if min(numbers) > 0 else []
    return []


def available_threads() -> int:
    """The cores that the affinity mask and the container's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _cgroup_numbers("cpu.max") or _cgroup_numbers(
        "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    )
    return min(cores or 1, math.ceil(quota[0] / quota[1]) if quota else pool.MOST_THREADS)


@cache
def available_memory() -> int:
    """The bytes that the machine, or the container, has."""
    limits = _cgroup_numbers("memory.max") + _cgroup_numbers("memory/memory.limit_in_bytes")
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits, default=1 << 40)


class Settings:
    """Read by native code at each call. 0 stands for all that is available.

    Without `optimise`, nothing is rewritten or fused. With `specialise`, a choice of speed may ask
    a changing size, at the price of a new plan when the answer changes. None leaves that to the
    graph: one of a few nodes is cheap to plan again.
    """

    def __init__(
        self,
        threads: int = 0,
        memory_limit: int = 0,
        *,
        optimise: bool = True,
        specialise: bool | None = None,
    ) -> None:
        self.words = np.zeros(len(Setting), np.int64)
        objects = np.ndarray, int, float, UINT8.numpy, None, output_pool.take, stacks.new_stack
        self.words[Setting.ARRAY_TYPE :] = [*map(id, objects)]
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


def _count(value: object, name: str) -> int:
    if not isinstance(value, int | np.integer) or value < 0:
        raise InvalidInputError(f"{name} must be a whole number from 0 up, but it is {value!r}")
    return int(value)
