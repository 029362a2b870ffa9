"""Stacks of a known size, because a caller's thread may have as little as 32 KiB.

Kernels run on stacks of Lanewise's own, which the native loop switches to. Python cannot be moved
like that, so planning and LLVM get a thread with a large stack instead, as the workers do.
"""

import contextlib
import contextvars
import ctypes
import mmap
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from lanewise.dtypes import ADDRESS
from lanewise.errors import LimitError
from lanewise.jit import forks
from lanewise.jit.foreign import evaluate, invoke, parameter
from lanewise.jit.memory import Pointer
from lanewise.jit.module import current
from lanewise.jit.values import Value

STACK_BYTES = 1 << 22  # only the pages that get used take memory
MOST_SCRATCH_BYTES = STACK_BYTES * 3 // 4  # the rest is for spilled registers and signal handlers
HEAD_BYTES = 1 << 15  # above a stack's top, for the use of whoever holds it
_CALLER_BYTES = 64  # a Windows function may write just above its frame

Result = TypeVar("Result")

_sizing = forks.Gate()
_resizing = threading.RLock()


def new_stack() -> int:
    """The address of the top of a stack that is never freed."""
    try:
        pages = mmap.mmap(-1, STACK_BYTES + HEAD_BYTES, access=mmap.ACCESS_COPY)
    except OSError:
        raise LimitError("there is no memory for the stack of another call") from None
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pages))
    return ctypes.addressof(ctypes.c_char.from_buffer(pages)) + STACK_BYTES


def define_switch() -> None:
    """Give the module being traced the function behind `invoke_on`."""
    # With a frame pointer, nothing of this function is found through the stack pointer.
    header = "internal void @switch_stack(ptr %top, ptr %function, ptr %first, ptr %second)"
    with current().define(f'{header} noinline "frame-pointer"="all"'):
        top, function, *arguments = (
            parameter(name, ADDRESS) for name in ("top", "function", "first", "second")
        )
        before = evaluate(ADDRESS, "llvm.stacksave")
        invoke("llvm.stackrestore", top)
        invoke(function, *arguments)
        invoke("llvm.stackrestore", before)
        invoke("llvm.sideeffect")  # or LLVM drops a restore that only a return follows


def invoke_on(top: Pointer, function: Value, first: Pointer, second: Pointer) -> None:
    """Call `function(first, second)` on the stack with this top. It must not call Python."""
    start = top + -(_CALLER_BYTES // top.dtype.itemsize)
    invoke(Value(ADDRESS, 1, "@switch_stack", None), start, function, first, second)


@contextlib.contextmanager
def large_for_new_threads() -> Iterator[None]:
    """Python has one stack size for the threads of the whole process, so this must be brief."""
    with _sizing.inside(), _resizing:
        before = threading.stack_size(STACK_BYTES)
        try:
            yield
        finally:
            threading.stack_size(before)


class LargeThread(threading.Thread):
    """A thread with a stack of `STACK_BYTES`."""

    def start(self) -> None:
        with large_for_new_threads():
            super().start()


def with_large_stack(work: Callable[[], Result]) -> Result:
    """The result of `work`. The main thread does it itself, so that signals can interrupt it."""
    caller = threading.current_thread()
    if caller is threading.main_thread() or isinstance(caller, LargeThread):
        return work()
    results: list[Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = LargeThread(None, contextvars.copy_context().run, "lanewise planner", [run])
    try:
        thread.start()
    except RuntimeError:  # the system has no thread to give, or Python is exiting
        run()
    else:
        thread.join()
    if errors:
        raise errors.pop()
    return results[0]
