"""What makes a function a kernel: its arguments, its failures and its threads.

A kernel is `void kernel(word *arguments, int64 *context)`.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum

from lanewise.dtypes import ADDRESS, INT64, UINT8
from lanewise.jit.control import grid, leave, volume, when
from lanewise.jit.foreign import compare_and_swap, invoke, parameter
from lanewise.jit.memory import Pointer, is_static, scratch
from lanewise.jit.module import Source, current, target, tracing
from lanewise.jit.targets import Target
from lanewise.jit.values import Int, Value, as_value, type_text

# Work is counted in simple operations on one element. Less than this is over in a few
# microseconds, before a second thread could help.
PARALLEL_WORK = 1 << 15
MOST_DETAILS = 4


class Context(IntEnum):
    """The words of a run's context."""

    FORK = 0
    THREADS = 1
    STATUS = 2
    DETAILS = 3
    SIZE = DETAILS + MOST_DETAILS


def trace_kernel(body: Callable[[Pointer], None], name: str, for_target: Target) -> Source:
    """Trace `body`, which is given the kernel's array of arguments."""
    header = f"void @{name}(ptr noalias readonly %arguments, ptr %context)"
    with tracing(for_target, name) as module, module.define(header):
        body(Pointer(parameter("arguments", ADDRESS), for_target.index))
    return module.source()


def run_context() -> Pointer:
    return Pointer(parameter("context", ADDRESS), INT64)


def require(condition: Value | bool, message: str, *details: Int) -> None:
    """Stop the run unless the scalar `condition` holds. `details` fill the `{}` in `message`."""
    assert len(details) <= MOST_DETAILS
    current().messages.append(message)
    status, at = len(current().messages), run_context() + Context.STATUS
    with when(~as_value(condition)):
        # Several threads may fail at once; the first one's details are kept whole.
        with when(compare_and_swap(at, 0, status) if target().threaded else True):
            at[0] = status
            for position, detail in enumerate(details):
                run_context()[Context.DETAILS + position] = detail
        leave()


def _in_worker() -> bool:
    return len(current().open_functions) > 1


def worker() -> Int:
    """This thread's number in the parallel loop around it, below the run's thread count."""
    return parameter("worker", target().index) if _in_worker() else 0


def parallel_ranges(count: Int, cost: Int) -> Iterator[tuple[Int, Int]]:
    """Share `range(count)` between threads, in pieces `(start, stop)`.

    `cost` is one iteration's work. Results must not depend on where the pieces are cut.
    The body sees the values from before the loop; what it computes leaves through memory.
    """
    module, work = current(), count * cost
    small = is_static(count, 1) or (isinstance(work, int) and work < PARALLEL_WORK)
    if small or _in_worker() or not target().threaded:
        yield 0, count
        return
    name, word, failures = (
        module.fresh(f"@{module.entry}.part"),
        target().index,
        len(module.messages),
    )
    words = ", ".join(
        f"{type_text(word)} %{word_name}" for word_name in ("start", "stop", "worker")
    )
    header = f"internal void {name}(ptr noalias readonly %closure, ptr %context, {words})"
    with module.define(header) as part:
        yield parameter("start", word), parameter("stop", word)
    closure = scratch(UINT8, part.closure_bytes)
    for (captured, type_), offset in part.captures.items():
        module.emit(f"store {type_} {captured}, {(closure + offset).address.typed}, align 8")
    fork = run_context().follow(Context.FORK, UINT8).address
    invoke(fork, Value(ADDRESS, 1, name, None), closure, run_context(), count, work)
    if len(module.messages) > failures:
        with when(run_context()[Context.STATUS] != 0):
            leave()


def parallel(shape: Sequence[Int], cost: Int) -> Iterator[list[Int]]:
    """Share the coordinates of `shape` between threads. `cost` is the work for each."""
    for start, stop in parallel_ranges(volume(shape), cost):
        yield from grid(shape, start, stop)
