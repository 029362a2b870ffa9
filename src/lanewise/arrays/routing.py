"""The generated entry of every array function, which takes a known kind of call past Python.

A route lists what each argument must be, and which of them go on to which native function.
"""

from enum import IntEnum

from lanewise.dtypes import ADDRESS, INT32, INT64
from lanewise.jit import (
    Pointer,
    Value,
    Variable,
    constant,
    either,
    leave,
    loop,
    repeat,
    scratch,
    when,
    where,
)
from lanewise.jit.foreign import evaluate, invoke, parameter, word_of
from lanewise.jit.module import Source, tracing
from lanewise.jit.targets import portable
from lanewise.runtime import layouts
from lanewise.runtime.cpython import call_python, is_null, python, whole_number
from lanewise.runtime.running import null_pointer

MOST_PASSED = 16
CONSTANT = -1  # in the place of an argument's position
_EQUAL = 2  # Py_EQ


class Field(IntEnum):
    """The words of the function object."""

    ENTRY = layouts.HEAD
    DICT = layouts.HEAD + 1
    WEAK_REFERENCES = layouts.HEAD + 2
    FUNCTION = layouts.HEAD + 3
    LEARN = layouts.HEAD + 4  # does what the function does, and may add a route
    PATIENCE = layouts.HEAD + 5  # calls without a route that are left before it is asked to
    ROUTES = layouts.HEAD + 6  # a tuple: an array of their count and words, and what those name
    SIZE = layouts.HEAD + 7


class RouteWord(IntEnum):
    """`ArgumentWord`s follow, and then `PassedWord`s."""

    LENGTH = 0
    POSITIONALS = 1
    KEYWORDS = 2
    NATIVE = 3
    PASSED = 4
    ARGUMENTS = 5


class ArgumentWord(IntEnum):
    TEST = 0
    TYPE = 1
    OBJECT = 2
    KEYWORD = 3
    SIZE = 4


class PassedWord(IntEnum):
    POSITION = 0
    OBJECT = 1  # the constant, or the class of the dtype that a conversion must give
    CONVERT = 2  # null, or a function that gives an array or None
    TYPE = 3  # of an array
    SIZE = 4


class Test(IntEnum):
    """What an argument must have, beside its type."""

    NOTHING = 0
    IDENTITY = 1
    VALUE = 2
    DTYPE = 3  # the object is the class of its dtype
    INT64 = 4


def _passes(given: Pointer, wanted: Pointer) -> Value:
    test, known = wanted[ArgumentWord.TEST], wanted.follow(ArgumentWord.OBJECT, INT64)
    passes = Variable((test == Test.NOTHING) | (given.address == known.address))
    with when(test == Test.DTYPE):
        passes.set(given.follow(layouts.DTYPE, INT64)[layouts.TYPE] == word_of(known))
    with when(test == Test.INT64):
        passes.set(whole_number(given)[1])
    with when((test == Test.VALUE) & ~passes):
        equal = constant(_EQUAL, INT32)
        passes.set(evaluate(INT32, "PyObject_RichCompareBool", given, known, equal) > 0)
    return passes.get()


def _follow(routes: Pointer, route: Pointer, arguments: Pointer, count: Value) -> None:
    """Return the native function's only result, or a tuple of them, unless a conversion fails."""
    invoke("Py_IncRef", routes)  # another thread may replace them meanwhile
    passed, ready = scratch(INT64, MOST_PASSED), Variable(0)
    records = route + (RouteWord.ARGUMENTS + count * ArgumentWord.SIZE)
    with repeat(lambda: ready < route[RouteWord.PASSED]) as give_up:
        record = records + ready * PassedWord.SIZE
        position, known = record[PassedWord.POSITION], record[PassedWord.OBJECT]
        for is_constant in either(position == CONSTANT):
            passed[ready.get()] = known if is_constant else arguments[position]
        with when(record[PassedWord.CONVERT] != 0):
            convert = record.follow(PassedWord.CONVERT, INT64)
            array = call_python(convert, arguments.follow(position, INT64))
            with when(is_null(array)):
                give_up()
            with when(array[layouts.TYPE] != record[PassedWord.TYPE]):
                invoke("Py_DecRef", array)
                give_up()
            with when(array.follow(layouts.DTYPE, INT64)[layouts.TYPE] != known):
                invoke("Py_DecRef", array)
                give_up()
            passed[ready.get()] = word_of(array)
        ready += 1
    (made, outputs), is_ready = null_pointer(), ready == route[RouteWord.PASSED]
    with when(is_ready):
        native = route.follow(RouteWord.NATIVE, INT64)
        made.set(python("PyObject_Vectorcall", native, passed, ready.get(), 0).address)
    for number in loop(ready.get()):
        with when(records[number * PassedWord.SIZE + PassedWord.CONVERT] != 0):
            invoke("Py_DecRef", passed.follow(number, INT64))
    invoke("Py_DecRef", routes)
    with when(is_ready):
        _leave_with(outputs)
    with when(~is_null(python("PyErr_Occurred"))):
        leave(outputs.address)


def _leave_with(outputs: Pointer) -> None:
    with when(is_null(outputs)):
        leave(outputs.address)
    for is_single in either(evaluate(INT64, "PyList_Size", outputs) == 1):
        if is_single:
            invoke("Py_IncRef", made := python("PyList_GetItem", outputs, 0))
        else:
            made = python("PyList_AsTuple", outputs)
        invoke("Py_DecRef", outputs)
        leave(made.address)


def trace() -> Source:
    """A `vectorcallfunc`."""
    with tracing(portable(), "lanewise_route") as module:
        header = f"ptr @{module.entry}(ptr %self, ptr %arguments, i64 %flagged, ptr %names)"
        with module.define(header, "unreachable"):
            this, arguments, names = (
                Pointer(parameter(name, ADDRESS), INT64) for name in ("self", "arguments", "names")
            )
            flagged, keywords = parameter("flagged", INT64), Variable(0)
            positionals = flagged & INT64.largest
            with when(~is_null(names)):
                keywords.set(evaluate(INT64, "PyTuple_Size", names))
            routes = this.follow(Field.ROUTES, INT64)
            words = python("PyTuple_GetItem", routes, 0).follow(layouts.DATA, INT64)
            offset = Variable(1)
            for _ in loop(words[0]):
                route = words + offset.get()
                offset += route[RouteWord.LENGTH]
                with repeat() as reject:  # never repeats: a route that fits returns
                    fits = route[RouteWord.POSITIONALS] == positionals
                    with when(~(fits & (route[RouteWord.KEYWORDS] == keywords))):
                        reject()
                    for position in loop(positionals + keywords):
                        given = arguments.follow(position, INT64)
                        wanted = route + (RouteWord.ARGUMENTS + position * ArgumentWord.SIZE)
                        with when(given[layouts.TYPE] != wanted[ArgumentWord.TYPE]):
                            reject()
                        with when(~_passes(given, wanted)):
                            reject()
                        with when(position >= positionals):
                            name = python("PyTuple_GetItem", names, position - positionals)
                            with when(word_of(name) != wanted[ArgumentWord.KEYWORD]):
                                reject()
                    _follow(routes, route, arguments, positionals + keywords)
                    function = this.follow(Field.FUNCTION, INT64)
                    leave(
                        python("PyObject_Vectorcall", function, arguments, flagged, names).address
                    )
            this[Field.PATIENCE] = patience = this[Field.PATIENCE] - 1
            slow = this.follow(where(patience < 0, Field.LEARN, Field.FUNCTION), INT64)
            leave(python("PyObject_Vectorcall", slow, arguments, flagged, names).address)
    return module.source()
