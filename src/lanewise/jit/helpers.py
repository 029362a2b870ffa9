"""Compiles several kernels at once: LLVM needs no GIL."""

import contextlib
from collections.abc import Iterable, Iterator

from lanewise.errors import LanewiseError
from lanewise.jit import compiler, pool, stacks
from lanewise.jit.module import Source

_MOST_HELPERS = 7  # more would mostly wait for the longest kernel, and each keeps some memory


@contextlib.contextmanager
def compiling(sources: Iterable[Source]) -> Iterator[None]:
    """Loads these. Other threads compile while the block runs, and this one joins them at its end.

    There are as many as the pool has workers, or one. What fails there is tried again here.
    """
    every = dict.fromkeys(each for source in sources for each in (*source.parts, source))
    codes = {source: b"" for source in every if source.text and not compiler.is_loaded(source)}
    waiting = sorted(codes, key=lambda source: len(source.text))  # the longest are taken first

    def work() -> None:
        with contextlib.suppress(IndexError, LanewiseError):
            while source := waiting.pop():
                codes[source] = compiler.object_code(source)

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
    for source, code in codes.items():
        compiler.load(source, code=code)
