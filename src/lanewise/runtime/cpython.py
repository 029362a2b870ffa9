"""What generated code needs of CPython and NumPy: calls into them, and a way to be a builtin."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from lanewise.dtypes import ADDRESS, INT32, INT64
from lanewise.errors import UnsupportedError
from lanewise.jit import Int, Pointer, Value, compiler, scratch, stacks
from lanewise.jit.foreign import evaluate, invoke, parameter
from lanewise.jit.module import Source, current
from lanewise.runtime import layouts

# Generated code may set this bit in a builtin's count of arguments. One result then needs no list,
# and arrays may be of any subclass.
BARE = -(1 << 63)
_FAST_CALL = 0x80  # METH_FASTCALL
_NUMPY_API = {"new_array": 94, "set_base": 282}  # PyArray_NewFromDescr, PyArray_SetBaseObject


def python(name: str, *arguments: Int | Pointer) -> Pointer:
    """The object that a function of the C API returns."""
    return Pointer(evaluate(ADDRESS, name, *arguments), INT64)


def call_python(function: Pointer, *arguments: Pointer | Int) -> Pointer:
    """Pointers stand for objects, and numbers become ints."""
    numbers = {
        n: python("PyLong_FromLongLong", x)
        for n, x in enumerate(arguments)
        if not isinstance(x, Pointer)
    }
    vector = scratch(ADDRESS, max(len(arguments), 1))
    for position, item in enumerate(arguments):
        vector[position] = (item if isinstance(item, Pointer) else numbers[position]).address
    result = python("PyObject_Vectorcall", function, vector, len(arguments), 0)
    for number in numbers.values():
        invoke("Py_DecRef", number)
    return result


def call_builtin(builtin: Pointer, arguments: Pointer, flagged: Value) -> Pointer:
    """Straight into one that `builtin` has made."""
    code = builtin.follow(layouts.METHOD, INT64).follow(1, INT64).address
    return Pointer(evaluate(ADDRESS, code, builtin[layouts.BOUND], arguments, flagged), INT64)


def whole_number(number: Pointer) -> tuple[Value, Value]:
    """An int or one of NumPy's integers, and whether it fits in 64 bits."""
    overflow = scratch(INT32, 1)
    return evaluate(INT64, "PyLong_AsLongLongAndOverflow", number, overflow), overflow[0] == 0


def length_of(sequence: Pointer) -> Value:
    """Of a tuple or a list."""
    return sequence[layouts.LENGTH]


def tuple_item(holder: Pointer, position: Int) -> Pointer:
    return holder.follow(position + layouts.TUPLE_ITEMS, INT64)


def list_item(holder: Pointer, position: Int) -> Pointer:
    return holder.follow(layouts.LIST_ITEMS, INT64).follow(position, INT64)


def words_of(holder: Pointer) -> Pointer:
    """Those of the array that a tuple starts with."""
    return tuple_item(holder, 0).follow(layouts.DATA, INT64)


def is_null(pointer: Pointer) -> Value:
    return pointer.address == 0


def nanoseconds() -> Value:
    """A monotonic clock that needs no GIL."""
    if sys.version_info < (3, 13):
        return evaluate(INT64, "_PyTime_GetMonotonicClock")
    now = scratch(INT64, 1)
    invoke("PyTime_MonotonicRaw", now)
    return now[0]


@contextmanager
def defining_builtin() -> Iterator[tuple[Pointer, Pointer, Value]]:
    """Traces the module's entry. It gets its bound tuple, its arguments and their count."""
    module = current()
    stacks.define_switch()
    with module.define(
        f"ptr @{module.entry}(ptr %state, ptr %arguments, i64 %count)", "unreachable"
    ):
        state, arguments = (Pointer(parameter(n, ADDRESS), INT64) for n in ("state", "arguments"))
        yield state, arguments, parameter("count", INT64)


def api(name: str, returns: Any, *takes: Any) -> Any:
    return ctypes.PYFUNCTYPE(returns, *takes)((name, ctypes.pythonapi))


@cache
def address_of(trace: Callable[[], Source]) -> int:
    """Of generated code that reads Python's objects."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():  # it guards the lists of a builtin
        raise UnsupportedError("Lanewise needs the GIL: start Python with PYTHON_GIL=1")
    layouts.check()
    pointer = ctypes.c_void_p
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    numpy_api = api("PyCapsule_GetPointer", ctypes.POINTER(pointer), ctypes.py_object, pointer)
    symbols = {name: numpy_api(capsule, None)[entry] for name, entry in _NUMPY_API.items()}
    return compiler.load_fixed(trace, symbols)


@cache
def _method(trace: Callable[[], Source]) -> int:
    """The address of a builtin's `PyMethodDef`, which is never freed."""
    name = ctypes.create_string_buffer(b"run")
    definition = (ctypes.c_void_p * 4)(ctypes.addressof(name), address_of(trace), _FAST_CALL, None)
    api("Py_IncRef", None, ctypes.py_object)((name, definition))
    return ctypes.addressof(definition)


def builtin(trace: Callable[[], Source], state: tuple[Any, ...]) -> Callable[..., Any]:
    """The function that `trace` defines, bound to `state`."""
    thing, pointer = ctypes.py_object, ctypes.c_void_p
    new = api("PyCFunction_NewEx", thing, pointer, thing, pointer)
    return new(_method(trace), state, None)  # type: ignore[no-any-return]
