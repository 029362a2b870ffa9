"""Locks that a forked child can still take.

The order is always: a model's state, planning, the pool's growth, LLVM.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable


def lock_that_delays_forks() -> threading.RLock:
    """For state that a child must not inherit half changed. Make the innermost of these first."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


def in_each_child(action: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


class Turns:
    """`lock` is free in a child, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        _all_turns.add(self)


_all_turns: weakref.WeakSet[Turns] = weakref.WeakSet()


def _free_all() -> None:
    for turns in _all_turns:
        turns.lock = threading.Lock()


in_each_child(_free_all)
