"""Puts other cores to work during a cold start. LLVM, hashing and writing files need no GIL."""

import contextlib
import contextvars
import functools
import queue
from collections.abc import Callable, Iterable, Iterator

from lanewise.jit import compiler, forks, pool, stacks
from lanewise.jit.module import Source

Later = Callable[[Callable[[], object]], None]

_MOST_HELPERS = 7  # more would mostly wait for the longest kernel, and each keeps some memory

_tracing = forks.Gate()


def _started(work: Callable[[], None], name: str = "lanewise helper") -> stacks.LargeThread | None:
    thread = stacks.LargeThread(None, contextvars.copy_context().run, name, [work])
    with contextlib.suppress(RuntimeError):  # the system has no thread to give
        thread.start()
        return thread
    return None


@contextlib.contextmanager
def sharing() -> Iterator[Later]:
    """Gives a function that takes jobs. They are done when the block ends, and none may plan.

    There are as many helpers as the pool has workers, or one. This thread does what they leave.
    """
    jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
    helpers: list[stacks.LargeThread | None] = []
    failures: list[BaseException] = []

    def work() -> None:
        while job := jobs.get():
            try:
                if not failures:
                    job()
            except BaseException as error:
                failures.append(error)
            del job  # and what it holds
        jobs.put(None)

    def later(job: Callable[[], object]) -> None:
        jobs.put(job)
        if len(helpers) < min(max(pool.workers(), 1), _MOST_HELPERS):
            helpers.append(_started(work))

    try:
        yield later
    except BaseException as error:
        failures.insert(0, error)
    jobs.put(None)
    work()
    for helper in filter(None, helpers):
        helper.join()
    if failures:
        del failures[1:]
        raise failures.pop()


def with_parts(sources: Iterable[Source]) -> list[Source]:
    """Each once, after the shared functions that it calls."""
    return [*dict.fromkeys(each for s in sources for each in (*with_parts(s.parts), s))]


@contextlib.contextmanager
def compiling(sources: Iterable[Source]) -> Iterator[Later]:
    """`sharing`, with these kernels as the first jobs. They are loaded when the block ends."""
    every = with_parts(sources)
    codes = {source: b"" for source in every if source.text and not compiler.is_loaded(source)}

    def make(source: Source) -> None:
        codes[source] = compiler.object_code(source)

    with sharing() as later:
        for source in sorted(codes, key=lambda source: -len(source.text)):
            later(functools.partial(make, source))
        yield later
    for source, code in codes.items():
        compiler.load(source, code=code)


def compile_ahead(traces: Iterable[Callable[[], Source]]) -> None:
    """Start on these parts of the runtime, so that `load_fixed` finds them ready."""
    if missing := [trace for trace in traces if not compiler.has_fixed(trace)]:

        def work() -> None:
            # Whoever needs a part that fails will meet the failure again.
            with _tracing.inside(), contextlib.suppress(Exception):
                for trace in missing:
                    compiler.fixed(trace)

        _started(work, "lanewise compiler")
