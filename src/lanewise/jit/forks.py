"""Locks that a forked child can still take.

The order is always: a model's state, planning, the pool's growth, starting a thread, LLVM.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable


class Gate:
    """For state that a child must not inherit half changed. Make the innermost of these first.

    Any number of threads may be inside, and a fork waits until all the others have left. So a lock
    that is only taken inside is free in the child.
    """

    def __init__(self) -> None:
        self._thread = threading.local()
        self._locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()  # one for each thread
        self._joining = threading.RLock()
        self._held: list[threading.RLock] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._close, after_in_parent=self._open, after_in_child=self._open
            )

    def inside(self) -> threading.RLock:
        """Use it in a `with` statement."""
        if not hasattr(self._thread, "lock"):
            with self._joining:
                self._locks.add(lock := threading.RLock())
                self._thread.lock = lock
        own: threading.RLock = self._thread.lock
        return own

    def _close(self) -> None:
        self._joining.acquire()
        self._held.append(self._joining)
        for lock in list(self._locks):
            lock.acquire()
            self._held.append(lock)

    def _open(self) -> None:
        held, self._held = self._held, []
        for lock in reversed(held):
            lock.release()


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
