"""A generated builtin that works out the length of an ordinary range, and has it filled."""

from collections.abc import Callable
from enum import IntEnum

from lanewise.arrays.shortcuts import Native
from lanewise.dtypes import ADDRESS, FLOAT64, INT64, DType
from lanewise.graph.dims import LARGEST_SIZE
from lanewise.jit import Pointer, Value, either, leave, maths, maximum, repeat, scratch, when, where
from lanewise.jit.foreign import evaluate, invoke, word_of
from lanewise.jit.module import Source, tracing
from lanewise.jit.targets import portable
from lanewise.runtime import cpython
from lanewise.runtime.cpython import BARE, call_builtin, is_null, python, tuple_item, whole_number

_MOST = 1 << 61  # no sum of three such bounds overflows


class _State(IntEnum):
    """The tuple that the builtin is bound to."""

    FILL = 0
    OTHERWISE = 1
    LOWEST = 2  # of the bounds of integers; both are 0 for floats
    LARGEST = 3


def _fill(function: Pointer, given: Pointer, count: Value, *made: Pointer) -> None:
    """Return what it gives for three new objects, in the place of the first three `given`."""
    arguments, result = scratch(INT64, 4), scratch(ADDRESS, 1)
    arguments[3] = given[(count & ~BARE) - 1]
    for position, number in enumerate(made):
        arguments[position] = word_of(number)
    result[0] = 0
    with when(~(is_null(made[0]) | is_null(made[1]) | is_null(made[2]))):
        result[0] = call_builtin(function, arguments, count).address
    for number in made:
        invoke("Py_DecRef", number)
    leave(result[0])


def _checked(number: Value, give_up: Callable[[], None]) -> Value:
    with when(number == -1), when(~is_null(python("PyErr_Occurred"))):
        invoke("PyErr_Clear")
        give_up()
    return number


def trace() -> Source:
    with tracing(portable(), "lanewise_count") as module, cpython.defining_builtin() as given:
        state, arguments, count = given
        fill, otherwise, *limits = (tuple_item(state, item) for item in _State)
        lowest, largest = (whole_number(limit)[0] for limit in limits)
        bounds = [arguments.follow(position, INT64) for position in range(3)]
        with repeat() as give_up:  # never repeats: both ways return
            for is_float in either(largest == 0):
                if is_float:
                    reals = (evaluate(FLOAT64, "PyFloat_AsDouble", bound) for bound in bounds)
                    start, limit, delta = (_checked(real, give_up) for real in reals)
                    steps = (limit - start) / delta
                    is_ordinary = (steps > 0) & (steps < LARGEST_SIZE)
                    length, new = maths.ceil(steps).astype(INT64), "PyFloat_FromDouble"
                else:
                    numbers = []
                    for bound in bounds:
                        number, fits = whole_number(bound)
                        numbers.append(_checked(number, give_up))
                        with when(~fits | (number < -_MOST) | (number > _MOST)):
                            give_up()
                    start, limit, delta = numbers
                    distance, step = where(delta > 0, limit - start, start - limit), abs(delta)
                    length = maximum((distance + step - 1) // maximum(step, 1), 0)
                    is_ordinary, new = (step > 0) & (length < LARGEST_SIZE), "PyLong_FromLongLong"
                    for end in (start, limit):
                        is_ordinary &= (end >= lowest) & (end <= largest)
                with when(~is_ordinary):
                    give_up()
                made = python(new, start), python(new, delta), python("PyLong_FromLongLong", length)
                _fill(fill, arguments, count, *made)
        leave(python("PyObject_Vectorcall", otherwise, arguments, count & ~BARE, 0).address)
    return module.source()


def builtin(dtype: DType, fill: Native, otherwise: Native) -> Native:
    """It takes start, limit and delta, and calls `fill` with the start, the delta and the length.

    A fourth argument is passed on. Bounds that are wrong or extreme go to `otherwise`.
    """
    limits = (0, 0) if dtype.is_float else (int(dtype.lowest), min(int(dtype.largest), _MOST))
    return cpython.builtin(trace, (fill, otherwise, *limits))
