"""Lets an array function remember what a kind of call led to, and go straight there.

Checking the arguments in Python takes longer than all the rest of a call on a small array.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from lanewise.arrays import routing
from lanewise.arrays.function_type import function_type
from lanewise.arrays.routing import RouteWord, Test
from lanewise.dtypes import Array
from lanewise.runtime import cpython

Native = Callable[..., list[Array]]
Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_ROUTES = 16
_PATIENCE = 1000  # calls that take the long way, after a look at one was of little use
_NUMBERS = int, float, np.integer, np.floating


class _Run(NamedTuple):
    native: Native
    arguments: Sequence[Any]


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


def _is_tensor(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


def _tensor_memory(tensor: Any) -> Array | None:
    """That of an ordinary tensor from torch. Others need `as_array`."""
    try:
        return None if tensor.requires_grad else tensor.numpy()
    except (TypeError, RuntimeError):
        return None


def _test(value: Any, is_passed: bool) -> tuple[Test, object] | None:
    """How to know that an argument leads where this one did."""
    kind = type(value)
    if is_passed and kind is np.ndarray:
        return Test.DTYPE, type(value.dtype)
    if is_passed and _is_tensor(value):
        return Test.NOTHING, None
    # A subclass could change its value, and a comparison with it could run any code.
    is_number = issubclass(kind, _NUMBERS) and kind.__module__ in ("builtins", "numpy")
    if is_number and is_passed:
        return Test.INT64 if kind is int else Test.NOTHING, None
    if is_number or kind is str:
        return Test.VALUE, value
    is_axes = kind is tuple and all(type(item) is int for item in value)
    is_fixed = value is None or is_axes or kind is type or isinstance(value, np.dtype | np.bool_)
    return (Test.IDENTITY, value) if is_fixed else None


def _route(
    given: Mapping[str, Any], positionals: int, passed: Sequence[str], last: _Run
) -> _Route | None:
    names = list(given)
    sources = [routing.CONSTANT] * len(last.arguments)
    for number, (name, argument) in enumerate(zip(passed, last.arguments, strict=False)):
        is_read = _is_tensor(given.get(name)) and type(argument) is np.ndarray
        if given.get(name) is argument or (is_read and _tensor_memory(given[name]) is not None):
            sources[number] = names.index(name)
    words = [0, positionals, len(names) - positionals, id(last.native), len(sources)]
    named: list[object] = [last.native]
    for position, (name, value) in enumerate(given.items()):
        if (found := _test(value, position in sources)) is None:
            return None
        named += [type(value), found[1], sys.intern(str(name))]
        words += [found[0], *map(id, named[-3:])]
    for source, argument in zip(sources, last.arguments, strict=True):
        if source == routing.CONSTANT and not isinstance(argument, _NUMBERS):
            return None
        converts = source != routing.CONSTANT and _is_tensor(given[names[source]])
        known = type(argument.dtype) if converts else argument
        named.append(known if converts or source == routing.CONSTANT else None)
        words += [source, id(named[-1]), id(_tensor_memory) if converts else 0, id(np.ndarray)]
    words[RouteWord.LENGTH] = len(words)
    return _Route(words, named) if len(sources) <= routing.MOST_PASSED else None


def _table(routes: Sequence[_Route]) -> tuple[Array, Sequence[_Route]]:
    return np.array([len(routes), *(w for route in routes for w in route.words)], np.int64), routes


def shortcut(*passed: str) -> Callable[[Function], Function]:
    """For a function that ends in `run`, whose first arguments are the `passed` parameters.

    If it gives those to `run` unchanged, then all else that it does may depend only on their types
    and dtypes, and on the other parameters.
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
            if len(runs) == 1 and (route := _route(given, len(arguments), passed, runs[0])):
                others = [each for each in fast._routes[1] if each.words != route.words]
                if len(others) == len(fast._routes[1]) < _MOST_ROUTES:
                    fast._patience = 0
                fast._routes = _table([route, *others][:_MOST_ROUTES])
            return result

        fast._function, fast._learn, fast._routes = function, learn, _table([])
        fast._entry = cpython.address_of(routing.trace)
        return cast("Function", functools.update_wrapper(fast, function))

    return decorate
