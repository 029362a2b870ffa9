"""Compiles several kernels at once: LLVM needs no GIL."""

import contextlib
from collections.abc import Iterable, Iterator

from lanewise.errors import LanewiseError
from lanewise.jit import compiler, pool, stacks
from lanewise.jit.module import Source

_MOST_HELPERS = 7  # more would mostly wait for the longest kernel, and each keeps some memory


@contextlib.contextmanager
def compiling(sources: Iterable[Source]) -> Iterator[None]:
    """Other threads load these while the block runs, and this one joins them at its end.

    There are as many as the pool has workers, or one. A failure is left for `compiler.load`.
    """
    missing = (source for source in sources if source.text and not compiler.is_loaded(source))
    waiting = sorted(missing, key=lambda source: len(source.text))  # the longest are taken first

    def work() -> None:
        with contextlib.suppress(IndexError, LanewiseError):
            while True:
                compiler.load(waiting.pop())

    count = min(max(pool.workers(), 1), len(waiting) - 1, _MOST_HELPERS)
    helpers = [stacks.LargeThread(target=work, name="lanewise compiler") for _ in range(count)]
    try:
        with contextlib.suppress(RuntimeError):  # the system has no thread to give
            for helper in helpers:
                helper.start()
        yield
        work()
    finally:
        waiting.clear()
        for helper in filter(stacks.LargeThread.is_alive, helpers):
            helper.join()
