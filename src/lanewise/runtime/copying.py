"""A generated builtin that copies a large array on a model's threads.

Each thread then has in its own cache the part that it is about to work on, or has just written.
"""

from collections.abc import Callable
from typing import Any

from lanewise.compiler.program import Needs
from lanewise.dtypes import ADDRESS, INT64, UINT8, Array
from lanewise.jit import (
    Pointer,
    Value,
    ceil_div,
    copy_elements,
    leave,
    loop,
    minimum,
    parallel_ranges,
    scratch,
    stacks,
    when,
)
from lanewise.jit.foreign import invoke, parameter
from lanewise.jit.module import Source, tracing
from lanewise.jit.targets import portable
from lanewise.runtime import cpython, layouts
from lanewise.runtime.cpython import call_python, python, tuple_item, words_of
from lanewise.runtime.running import Described, Run
from lanewise.runtime.settings import Setting, Settings

_LEAST_SHARED = 1 << 16  # bytes
_PIECE = 1 << 12  # bytes
_HEAD = 1 << 19  # bytes that are copied last, so that a kernel begins with what is in the cache
_PIECE_WORK = _PIECE // 2


def _copy(arguments: Pointer) -> None:
    into, given, size = arguments.follow(0, UINT8), arguments.follow(1, UINT8), arguments[2]
    for first, last in parallel_ranges(ceil_div(size, _PIECE), _PIECE_WORK):
        start, stop = first * _PIECE, minimum(size, last * _PIECE)
        middle = minimum(start + _HEAD, stop)
        for low, high in ((middle, stop), (start, middle)):
            copy_elements(into + low, given + low, high - low)


def trace() -> Source:
    with tracing(portable(), "lanewise_copy") as module:
        with module.define("internal void @copy(ptr %arguments, ptr %context)"):
            _copy(Pointer(parameter("arguments", ADDRESS), INT64))
        with cpython.defining_builtin() as (state, arguments, _):
            settings, arrays = words_of(state), [arguments.follow(n, INT64) for n in range(2)]

            def require(condition: Value) -> None:
                with when(~condition):
                    leave(call_python(tuple_item(state, 1), *arrays).address)

            require(arrays[1][layouts.TYPE] == settings[Setting.ARRAY_TYPE])
            (into, given), words = map(Described.of_array, arrays), scratch(INT64, 3)
            words[0], words[1] = into.address, given.address
            words[2] = into.dtype[layouts.DTYPE_BYTES]
            for axis in loop(into.rank):
                words[2] = words[2] * into.shape[axis]
            is_dense = into.flags & given.flags & Needs.CONTIGUOUS != 0
            require(is_dense & (abs(into.address - given.address) >= words[2]))
            run, thread = Run(settings), python("PyEval_SaveThread")
            stacks.invoke_on(run.stack, Value(ADDRESS, 1, "@copy", None), words, run.context)
            invoke("PyEval_RestoreThread", thread)
            run.return_stack()
            invoke("Py_IncRef", arrays[0])
            leave(arrays[0].address)
    return module.source()


def _assign(into: Array, given: Any) -> Array:
    into[...] = given
    return into


def least_bytes(threads: int) -> int:
    """NumPy copies fewer as quickly."""
    return _LEAST_SHARED if threads > 1 else 2 * _HEAD


def is_worthwhile(array: Array, threads: int) -> bool:
    return array.nbytes >= least_bytes(threads) and not array.dtype.hasobject


def builtin(settings: Settings) -> Callable[[Array, Any], Array]:
    """It fills its first argument from the second, of the same dtype and shape, and returns it."""
    return cpython.builtin(trace, (settings.words, _assign))
