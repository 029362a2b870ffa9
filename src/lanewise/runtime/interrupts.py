"""Lets another thread stop a run that might never end."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)


@contextmanager
def checking(check: Callable[[], None]) -> Iterator[None]:
    """Within this scope, a long run calls `check` now and then. It raises to stop the run."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def poll() -> bool:
    """Check now, and tell whether anything could stop this thread's run later."""
    if check := _check.get():
        check()
    return bool(check) or threading.current_thread() is threading.main_thread()
