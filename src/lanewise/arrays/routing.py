"""The generated entry of every array function, which takes a known kind of call past Python.

A route lists what each argument must be, and which of them go on to which native function.
"""

from enum import IntEnum

from lanewise.compiler.program import Needs
from lanewise.dtypes import ADDRESS, INT32, INT64
from lanewise.jit import (
    Int,
    Pointer,
    Value,
    Variable,
    constant,
    either,
    leave,
    loop,
    maximum,
    minimum,
    repeat,
    scratch,
    when,
    where,
)
from lanewise.jit.foreign import evaluate, invoke, parameter, word_of
from lanewise.jit.module import Source, tracing
from lanewise.jit.targets import portable
from lanewise.runtime import layouts
from lanewise.runtime.cpython import (
    BARE,
    call_builtin,
    call_python,
    is_null,
    length_of,
    list_item,
    python,
    tuple_item,
    whole_number,
    words_of,
)
from lanewise.runtime.running import Described, Stop, is_dtype, null_pointer

MOST_ARGUMENTS = 16
NOWHERE = -1  # in the place of an argument's position
_EQUAL = 2  # Py_EQ


class Field(IntEnum):
    """The words of the function object."""

    ENTRY = layouts.HEAD
    DICT = layouts.HEAD + 1
    WEAK_REFERENCES = layouts.HEAD + 2
    FUNCTION = layouts.HEAD + 3
    LEARN = layouts.HEAD + 4  # does what the function does, and may add a route
    PATIENCE = layouts.HEAD + 5  # calls without a route that are left before it is asked to
    ROUTES = layouts.HEAD + 6  # a tuple: an array of `TableWord`s, and what those name
    SIZE = layouts.HEAD + 7


class TableWord(IntEnum):
    COUNT = 0
    EXCEPTION = 1  # these two are classes
    LIST = 2
    ROUTES = 3


class RouteWord(IntEnum):
    """`ArgumentWord`s follow, and then `PassedWord`s."""

    LENGTH = 0
    POSITIONALS = 1
    KEYWORDS = 2
    NATIVE = 3
    PASSED = 4
    OUT = 5  # its position
    ARGUMENTS = 6


class ArgumentWord(IntEnum):
    TYPE = 0
    KEYWORD = 1
    READERS = 2  # null, or a tuple of functions that in turn give the value to test and pass
    READ_TYPE = 3
    TEST = 4
    OBJECT = 5
    SIZE = 6


class PassedWord(IntEnum):
    POSITION = 0
    OBJECT = 1  # a constant; or else null, or what `COPY` takes beside the value
    COPY = 2  # the function that makes a copy to pass
    COPIES_UNREAD = 3  # whether that takes the argument as it was given
    BESIDE_OUT = 4
    SIZE = 5


class Test(IntEnum):
    """What a value must have, beside its type. For an array the object is a dtype of its class."""

    NOTHING = 0
    IDENTITY = 1
    VALUE = 2
    ITEMS = 3  # each has the type and the value of the object's
    INT64 = 4
    ARRAY = 5  # that native code can read
    WRITABLE_ARRAY = 6
    UNALIGNED_ARRAY = 7
    SWAPPED_ARRAY = 8


class Beside(IntEnum):
    """How a passed value's memory must lie to that of `out`."""

    ANYHOW = 0
    APART = 1
    SAME = 2


def _require(condition: Value, reject: Stop) -> None:
    with when(~condition):
        reject()


def _require_equal(given: Pointer, known: Pointer, reject: Stop) -> None:
    with when(given.address != known.address):
        _require(given[layouts.TYPE] == known[layouts.TYPE], reject)
        equal = constant(_EQUAL, INT32)
        _require(evaluate(INT32, "PyObject_RichCompareBool", given, known, equal) > 0, reject)


def _test(given: Pointer, wanted: Pointer, reject: Stop) -> None:
    test, known = wanted[ArgumentWord.TEST], wanted.follow(ArgumentWord.OBJECT, INT64)
    for is_array in either(test >= Test.ARRAY):
        if is_array:
            array = Described.of_array(given)
            is_aligned = array.flags & Needs.ALIGNED != 0
            found = where(is_aligned, Test.ARRAY, Test.UNALIGNED_ARRAY)
            found = where(is_dtype(array.dtype, known), found, Test.SWAPPED_ARRAY)
            can_write = (found == Test.ARRAY) & (array.flags & Needs.WRITEABLE != 0)
            is_alike = array.dtype[layouts.TYPE] == known[layouts.TYPE]
            _require(
                is_alike & where(test == Test.WRITABLE_ARRAY, can_write, found == test), reject
            )
            continue
        with when((test != Test.NOTHING) & (given.address != known.address)):
            _require(test != Test.IDENTITY, reject)
            with when(test == Test.INT64):
                _require(whole_number(given)[1], reject)
            with when(test == Test.VALUE):
                _require_equal(given, known, reject)
            with when(test == Test.ITEMS):
                length, needed = (length_of(x) for x in (given, known))
                _require(length == needed, reject)
                for place in loop(length):
                    item, other = (tuple_item(x, place) for x in (given, known))
                    _require_equal(item, other, reject)


def _require_beside(a: Described, out: Described, how: Value, reject: Stop) -> None:
    for is_same in either(how == Beside.SAME):
        if is_same:
            _require((a.address == out.address) & (a.rank == out.rank), reject)
            for axis in loop(a.rank):
                is_alike = a.shape[axis] == out.shape[axis]
                _require(is_alike & (a.strides[axis] == out.strides[axis]), reject)
            continue
        (start, stop), (out_start, out_stop) = _extent(a), _extent(out)
        _require((stop <= out_start) | (out_stop <= start), reject)


def _extent(array: Described) -> tuple[Value, Value]:
    start = Variable(array.address)
    stop = Variable(array.address + array.dtype[layouts.DTYPE_BYTES])
    for axis in loop(array.rank):
        reach = (array.shape[axis] - 1) * array.strides[axis]
        start += minimum(reach, 0)
        stop += maximum(reach, 0)
    return start.get(), stop.get()


class _Call:
    """One call's arguments, and what has been read from them. Routes share a reading."""

    def __init__(self, routes: Pointer, arguments: Pointer, count: Value) -> None:
        invoke("Py_IncRef", routes)  # another thread may replace them meanwhile
        self._routes, self.table = routes, words_of(routes)
        self._arguments, self._count = arguments, count
        self._read, self._readers, self._values = (scratch(INT64, MOST_ARGUMENTS) for _ in range(3))
        self._held = Variable(0)  # a bit for each position that has a reference in `_read`

    def _hold(self, position: Int, made: Pointer, reader: Int, fail: Stop) -> None:
        with when(is_null(made)):
            fail()
        with when(self._holds(position)):
            invoke("Py_DecRef", self._read.follow(position, INT64))
        self._held.set(self._held | (1 << position))
        self._read[position], self._readers[position] = word_of(made), reader
        self._values[position] = word_of(made)

    def _holds(self, position: Int) -> Value:
        return (self._held >> position) & 1 != 0

    def _value(self, position: Int) -> Pointer:
        return self._values.follow(position, INT64)

    def release(self) -> None:
        with when(self._held != 0):
            for position in loop(self._count):
                with when(self._holds(position)):
                    invoke("Py_DecRef", self._read.follow(position, INT64))
        invoke("Py_DecRef", self._routes)

    def match(self, route: Pointer, names: Pointer, reject: Stop, fail: Stop) -> None:
        positionals = route[RouteWord.POSITIONALS]
        for position in loop(self._count):
            given = self._arguments.follow(position, INT64)
            wanted = route + (RouteWord.ARGUMENTS + position * ArgumentWord.SIZE)
            _require(given[layouts.TYPE] == wanted[ArgumentWord.TYPE], reject)
            with when(position >= positionals):
                name = tuple_item(names, position - positionals)
                _require_equal(name, wanted.follow(ArgumentWord.KEYWORD, INT64), reject)
            self._values[position] = word_of(given)
            with when(~is_null(readers := wanted.follow(ArgumentWord.READERS, INT64))):
                with when(~self._holds(position) | (self._readers[position] != word_of(readers))):
                    for step in loop(length_of(readers)):
                        reader = tuple_item(readers, step)
                        made = call_python(reader, self._value(position))
                        self._hold(position, made, word_of(readers), fail)
                self._values[position] = self._read[position]
                kind = self._value(position)[layouts.TYPE]
                _require(kind == wanted[ArgumentWord.READ_TYPE], reject)
            _test(self._value(position), wanted, reject)

    def follow(self, route: Pointer, reject: Stop, fail: Stop) -> None:
        """Return `out`, the native function's only result, or a tuple of them."""
        passed, count, out = (
            scratch(INT64, MOST_ARGUMENTS),
            route[RouteWord.PASSED],
            route[RouteWord.OUT],
        )
        records = route + (RouteWord.ARGUMENTS + self._count * ArgumentWord.SIZE)
        for number in loop(count):
            record = records + number * PassedWord.SIZE
            position, known = record[PassedWord.POSITION], record.follow(PassedWord.OBJECT, INT64)
            passed[number] = word_of(known)
            with when(position != NOWHERE):
                with when(~is_null(known)):
                    is_unread = record[PassedWord.COPIES_UNREAD] != 0
                    given = self._arguments.follow(position, INT64).address
                    original = Pointer(
                        where(is_unread, given, self._value(position).address), INT64
                    )
                    copy = call_python(record.follow(PassedWord.COPY, INT64), original, known)
                    self._hold(position, copy, 0, fail)
                with when((how := record[PassedWord.BESIDE_OUT]) != Beside.ANYHOW):
                    array, target = (Described.of_array(self._value(n)) for n in (position, out))
                    _require_beside(array, target, how, reject)
                passed[number] = self._values[position]
        native = route.follow(RouteWord.NATIVE, INT64)
        outputs = call_builtin(native, passed, count | BARE)
        list_type = self.table[TableWord.LIST]
        self.release()
        with when(is_null(outputs)):
            leave(outputs.address)
        with when((outputs[layouts.TYPE] != list_type) & (out == NOWHERE)):
            leave(outputs.address)
        made, result = null_pointer()
        made.set(self._arguments.follow(maximum(out, 0), INT64).address)
        with when(out == NOWHERE):
            with when(length_of(outputs) > 1):
                several = python("PyList_AsTuple", outputs)
                invoke("Py_DecRef", outputs)
                leave(several.address)
            made.set(list_item(outputs, 0).address)
        invoke("Py_IncRef", result)
        invoke("Py_DecRef", outputs)
        leave(result.address)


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
                keywords.set(length_of(names))
            call = _Call(this.follow(Field.ROUTES, INT64), arguments, positionals + keywords)
            offset = Variable(TableWord.ROUTES)
            with repeat() as fail:
                for _ in loop(call.table[TableWord.COUNT]):
                    route = call.table + offset.get()
                    offset += route[RouteWord.LENGTH]
                    with repeat() as reject:  # never repeats: a route that fits returns
                        fits = route[RouteWord.POSITIONALS] == positionals
                        _require(fits & (route[RouteWord.KEYWORDS] == keywords), reject)
                        call.match(route, names, reject, fail)
                        call.follow(route, reject, fail)
                fail()
            # The function meets a reader's error again, and explains it. An interrupt goes on.
            exception = call.table[TableWord.EXCEPTION]
            call.release()
            with when(~is_null(python("PyErr_Occurred"))):
                with when(evaluate(INT32, "PyErr_ExceptionMatches", exception) == 0):
                    leave(constant(0, ADDRESS))
                invoke("PyErr_Clear")
            this[Field.PATIENCE] = patience = this[Field.PATIENCE] - 1
            slow = this.follow(where(patience < 0, Field.LEARN, Field.FUNCTION), INT64)
            leave(python("PyObject_Vectorcall", slow, arguments, flagged, names).address)
    return module.source()
