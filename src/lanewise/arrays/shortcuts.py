"""Lets an array function remember what a kind of call led to, and go straight there.

Checking the arguments in Python takes longer than all the rest of a call on a small array.
"""

import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from enum import Enum
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from lanewise.arrays import routing
from lanewise.arrays.function_type import function_type
from lanewise.arrays.readers import UNREADABLE, Reader, reader_of
from lanewise.arrays.routing import NOWHERE, Beside, RouteWord, Test
from lanewise.dtypes import Array
from lanewise.runtime import cpython

Native = Callable[..., list[Array]]
Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_ROUTES = 32
_PATIENCE = 1000  # calls that take the long way, after a look at one was of little use
_NUMBERS = int, float, np.integer, np.floating
_SCALAR = operator.itemgetter(())  # of an array of rank 0; any other stays an array


class _Run(NamedTuple):
    native: Native
    arguments: Sequence[Any]
    has_out: bool = False  # as the last argument


class _Check(NamedTuple):
    """What `readers` must give for an argument."""

    readers: Sequence[Reader]
    kind: type
    test: Test = Test.NOTHING
    known: object = None
    copy: object = None  # if a copy is passed on, the function that makes it
    copy_as: object = None  # and its second argument


class _Route(NamedTuple):
    words: list[int]
    named: object  # keeps alive what the words point to


_runs: ContextVar[list[_Run] | None] = ContextVar("runs", default=None)


def run_all(native: Native, *arguments: Any) -> tuple[Array, ...]:
    """The results, for a `shortcut` function to return."""
    if (runs := _runs.get()) is not None:
        runs.append(_Run(native, arguments))
    return tuple(native(*arguments))


def run(native: Native, *arguments: Any) -> Array:
    """The same where there is only one."""
    return run_all(native, *arguments)[0]


def run_into(out: Any, native: Native, *arguments: Any) -> Array:
    """Gives `out`, once the result is in its array, which is the last argument."""
    if (runs := _runs.get()) is not None:
        runs.append(_Run(native, arguments, has_out=True))
    native(*arguments)
    return out  # type: ignore[no-any-return]


def is_same(a: Array, b: Array) -> bool:
    """Whether two arrays are one view of one memory."""
    return a is b or (np.may_share_memory(a, b) and a.__array_interface__ == b.__array_interface__)


@functools.lru_cache(_MOST_ROUTES)
def _chain(*readers: Reader) -> tuple[Reader, ...] | None:
    """Always the same tuple, by which routes know that they can share a reading."""
    return readers or None


def _is_number(value: Any) -> bool:
    """A subclass could change its value, and a comparison with it could run any code."""
    return isinstance(value, _NUMBERS) and type(value).__module__ in ("builtins", "numpy")


def _to_array(value: Any) -> list[Reader]:
    return [] if type(value) is np.ndarray else [reader_of(value)]


def _read(value: Any, readers: Sequence[Reader]) -> Any:
    return functools.reduce(lambda read, step: step(read), readers, value)


def _setting(value: Any) -> _Check | None:
    """How to know that an argument which is not passed on leads where this one did."""
    kind = type(value)
    if _is_number(value) or kind in (str, np.str_):
        return _Check([], kind, Test.VALUE, value)
    if value is None or kind is type or isinstance(value, np.dtype | np.bool_ | Enum):
        return _Check([], kind, Test.IDENTITY, value)
    if kind in (tuple, list, range):
        readers: list[Reader] = [] if kind is tuple else [tuple]
        is_plain = all(map(_is_number, value))
        return _Check(readers, tuple, Test.ITEMS, tuple(value)) if is_plain else None
    if isinstance(value, np.generic) or getattr(value, "ndim", None) != 0:
        return None
    array = _read(value, readers := _to_array(value))
    readers.append(operator.index if array.dtype.kind == "i" else _SCALAR)
    check = _setting(readers[-1](array)) if array.dtype.kind in "iufb" else None
    return check and check._replace(readers=readers)


def _passed(value: Any, argument: Any, is_out: bool) -> _Check | None:
    """How to make an `argument` of the native function from a value like this one."""
    if type(argument) is int:
        readers: list[Reader] = [] if type(value) is int else [operator.index]
        return _Check(readers, int, Test.INT64)
    if _is_number(argument):
        if type(value) is type(argument):
            return _Check([], type(argument))
        is_scalar = getattr(value, "ndim", None) == 0
        return _Check([*_to_array(value), _SCALAR], type(argument)) if is_scalar else None
    array = _read(value, readers := _to_array(value))
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if is_out:
        is_own = isinstance(value, np.ndarray) or array.base is value  # others may give a copy
        return _Check(readers, np.ndarray, Test.WRITABLE_ARRAY, dtype) if is_own else None
    if array.dtype != argument.dtype:
        # An empty list's dtype says nothing, and only a list is checked to fit in integers.
        copy = np.array if argument.dtype.kind in "iub" else np.ndarray.astype
        check = _Check(readers, np.ndarray, Test.ARRAY, dtype, copy, argument.dtype)
        return check if array.size else None
    if array.dtype.isnative and array.flags.aligned:
        is_subclass = isinstance(value, np.ndarray) and readers == [np.asarray]
        return _Check([] if is_subclass else readers, np.ndarray, Test.ARRAY, dtype)
    if array.dtype.isnative:
        return _Check(readers, np.ndarray, Test.UNALIGNED_ARRAY, dtype, np.ndarray.copy, "C")
    return _Check(readers, np.ndarray, Test.SWAPPED_ARRAY, dtype, np.ndarray.astype, dtype)


def _beside_out(argument: Any, check: _Check, last: _Run) -> Beside:
    if not last.has_out or check.test != Test.ARRAY or check.copy_as is not None:
        return Beside.ANYHOW
    return Beside.SAME if is_same(argument, last.arguments[-1]) else Beside.APART


def _route(
    given: Mapping[str, Any], positionals: int, passed: Sequence[str], last: _Run
) -> _Route | None:
    names, count = list(given), len(last.arguments) - last.has_out
    sources = [*passed, *[""] * count][:count] + ["out"] * last.has_out
    arguments, checks = dict(zip(sources, last.arguments, strict=True)), dict[str, _Check]()
    named: list[object] = []

    def word(thing: object) -> int:
        named.append(thing)
        return 0 if thing is None else id(thing)

    out = names.index("out") if last.has_out else NOWHERE
    words = [0, positionals, len(names) - positionals, word(last.native), len(sources), out]
    for name, value in given.items():
        is_passed = name in arguments
        check = _passed(value, arguments[name], name == "out") if is_passed else _setting(value)
        if check is None or (last.has_out and check.test >= Test.UNALIGNED_ARRAY):
            return None
        checks[name], known = check, word(check.known) or id(None)
        words += word(type(value)), word(sys.intern(str(name))), word(_chain(*check.readers))
        words += word(check.kind), check.test, known
    for name, argument in zip(sources, last.arguments, strict=True):
        if check := checks.get(name):
            words += (
                names.index(name),
                word(check.copy_as),
                word(check.copy),
                check.copy is np.array,
            )
            words.append(_beside_out(argument, check, last))
        else:
            assert _is_number(argument)
            words += NOWHERE, word(argument), 0, False, Beside.ANYHOW
    words[RouteWord.LENGTH] = len(words)
    assert max(len(names), len(sources)) <= routing.MOST_ARGUMENTS
    return _Route(words, named)


def _table(routes: Sequence[_Route]) -> tuple[Array, Sequence[_Route]]:
    head = len(routes), id(Exception), id(list)
    return np.array([*head, *(word for route in routes for word in route.words)], np.int64), routes


def shortcut(*passed: str) -> Callable[[Function], Function]:
    """For a function that ends in `run`, whose first arguments are the `passed` parameters.

    It may read those as arrays or numbers. All else that it does may depend only on their types and
    dtypes, on how they lie to `out`, and on the other parameters.
    """

    def decorate(function: Function) -> Function:
        parameters, fast = list(inspect.signature(function).parameters), function_type()()

        def learn(*arguments: Any, **keywords: Any) -> Any:
            fast._patience, runs = _PATIENCE, list[_Run]()
            token = _runs.set(runs)
            try:
                result = function(*arguments, **keywords)
            finally:
                _runs.reset(token)
            given = dict(zip(parameters, arguments, strict=False)) | keywords
            route = None
            with contextlib.suppress(*UNREADABLE):  # such as a number that lies on a GPU
                route = _route(given, len(arguments), passed, *runs) if len(runs) == 1 else None
            if route:
                others = [each for each in fast._routes[1] if each.words != route.words]
                if len(others) == len(fast._routes[1]) < _MOST_ROUTES:
                    fast._patience = 0
                fast._routes = _table([route, *others][:_MOST_ROUTES])
            return result

        fast._function, fast._learn, fast._routes = function, learn, _table([])
        fast._entry = cpython.address_of(routing.trace)
        return cast("Function", functools.update_wrapper(fast, function))

    return decorate
