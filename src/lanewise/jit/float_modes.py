"""A thread's rounding mode and treatment of subnormal numbers, as one word.

Libraries change them: `torch.set_flush_denormal` does, and so may loading one built for fast maths.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from functools import cache

from lanewise.dtypes import INT32, INT64
from lanewise.jit import compiler
from lanewise.jit.control import leave, when
from lanewise.jit.foreign import evaluate, invoke, parameter
from lanewise.jit.memory import scratch
from lanewise.jit.module import Source, target, tracing
from lanewise.jit.targets import portable
from lanewise.jit.values import Value

_X86_FLAGS = 0x3F  # the bits of MXCSR that record exceptions, and control nothing
_X86_STANDARD, _ARM_STANDARD = 0x1F80, 0


def read() -> Value:
    if not target().triple.startswith("x86"):
        return evaluate(INT64, "llvm.aarch64.get.fpcr")
    invoke("llvm.x86.sse.stmxcsr", register := scratch(INT32, 1))
    return (register[0] & ~_X86_FLAGS).astype(INT64)


def swap(mode: Value) -> Value:
    """Set the mode, and give the one from before."""
    before = read()
    with when(before != mode):  # writing the register is slow
        if target().triple.startswith("x86"):
            register = scratch(INT32, 1)
            register[0] = mode.astype(INT32)
            invoke("llvm.x86.sse.ldmxcsr", register)
        else:
            invoke("llvm.aarch64.set.fpcr", mode)
    return before


def trace_swap() -> Source:
    with (
        tracing(portable(), "swap") as module,
        module.define("i64 @swap(i64 %mode)", "unreachable"),
    ):
        leave(swap(parameter("mode", INT64)))
    return module.source()


@cache
def _swap_now() -> Callable[[int], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(compiler.load_fixed(trace_swap, {}))


@contextlib.contextmanager
def standard() -> Iterator[None]:
    """For computing what is kept, such as folded weights: later callers may have another mode."""
    before = _swap_now()(_X86_STANDARD if portable().triple.startswith("x86") else _ARM_STANDARD)
    try:
        yield
    finally:
        _swap_now()(before)
