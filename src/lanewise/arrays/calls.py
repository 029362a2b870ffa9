"""From a caller's arguments to one native call."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from lanewise.arrays.readers import UNREADABLE, reader_of
from lanewise.arrays.shortcuts import Native, is_same, run_into
from lanewise.dtypes import Array
from lanewise.errors import InvalidInputError, LanewiseError, printable
from lanewise.graph.compute import copy
from lanewise.graph.tensor import Tensor, dense_strides
from lanewise.ops.checks import expect
from lanewise.runtime.planner import compiled
from lanewise.runtime.settings import Settings

# A function of tensors, and then of settings that are compiled into it.
Body: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]

_MOST_FUNCTIONS = 512
_SIGN = 1 << 63
_PLAIN = (list, tuple, range, int, float)  # these have no dtype, and no memory to write to
shared_settings = functools.cache(Settings)


def as_array(value: Any, name: str, list_dtype: Any = None) -> Array:
    """The caller's own memory, wherever that can be had. Lists become `list_dtype`."""
    if type(value) is ndarray:
        return value
    try:
        array: Array = reader_of(value)(value)
        if list_dtype is None or array.dtype == list_dtype or not has_no_dtype(value):
            return array
        is_whole = np.dtype(list_dtype).kind in "iub"
        if array.size and array.dtype.kind not in ("iub" if is_whole else "iubf"):
            return array  # to be refused for its dtype
        return np.array(value if is_whole else array, list_dtype)  # only `value` is checked to fit
    except UNREADABLE as error:
        raise InvalidInputError(f"{name} is not an array: {printable(str(error))}") from None


def has_no_dtype(value: Any) -> bool:
    return isinstance(value, _PLAIN) and not hasattr(value, "__array__")


def whole(value: Any, name: str) -> int:
    try:
        if not isinstance(value, bool) and -_SIGN <= (number := operator.index(value)) < _SIGN:
            return number
    except TypeError:
        pass
    raise InvalidInputError(f"{name} must be a 64-bit integer, but it is {printable(repr(value))}")


def real(value: Any, name: str) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidInputError(f"{name} must be a real number, but it is {printable(repr(value))}")


def _compile(name: str, body: Body) -> Native:
    def labelled(*tensors: Tensor) -> Tensor | Sequence[Tensor]:
        try:
            return body(*tensors)
        except LanewiseError as error:
            raise type(error)(f"{name}: {error}") from None

    return compiled(labelled, shared_settings(), name).call


def _name(body: Body) -> str:
    return body.__name__.strip("_")


@functools.lru_cache(_MOST_FUNCTIONS)
def native(body: Body, *settings: object) -> Native:
    """`body(*settings, *tensors)` as a function of arrays."""
    return _compile(_name(body), functools.partial(body, *settings))


def fitted(out: Tensor, like: Tensor) -> Tensor:
    """`out` in the very symbols of `like`'s shape, which fusion needs to see them as equal."""
    fits = out.dtype is like.dtype and out.shape == like.shape
    expect(fits, f"out must be {like}, but it is {out}")
    return out.restride(like.shape, dense_strides(like.shape) if out.is_contiguous else out.strides)


@functools.lru_cache(_MOST_FUNCTIONS)
def native_into(body: Body, may_fail: bool, *settings: object) -> Native:
    """The same with `out` as the last argument. If it `may_fail`, that is only written after."""

    def write(*tensors: Tensor) -> list[Tensor]:
        made = body(*settings, *tensors[:-1])
        assert isinstance(made, Tensor)
        copy(made, fitted(tensors[-1], made))
        return [made] * may_fail  # as a result too, it keeps memory of its own

    return _compile(_name(body), write)


def writable(out: Any) -> Array:
    array = as_array(out, "out")
    owns_memory = array is out or (array.base is not None and not isinstance(out, _PLAIN))
    expect(owns_memory and array.flags.writeable, "out must be an array that can be written to")
    return array


def is_apart(out: Array, arguments: Sequence[Any]) -> bool:
    """Whether native code may write to `out` while it reads the arguments."""
    for argument in arguments:
        if type(argument) is ndarray and np.may_share_memory(out, argument):
            return False
    return out.flags.aligned and out.dtype.isnative


def deliver(made: Array, out: Any) -> Array:
    """Copy a finished result to `out`."""
    array = writable(out)
    given, needed = (f"{a.dtype.name}{list(a.shape)}" for a in (array, made))
    expect(given == needed, f"out must be {needed}, but it is {given}")
    np.copyto(array, made)
    return out  # type: ignore[no-any-return]


def into(
    out: Any,
    body: Body,
    settings: Sequence[object],
    *arguments: Any,
    in_place: bool = False,
    may_fail: bool = False,
) -> Array:
    """Write `body`'s result to `out`. With `in_place`, that may be the first argument itself."""
    array = writable(out)
    if not is_apart(array, arguments[in_place and is_same(array, arguments[0]) :]):
        return deliver(native(body, *settings)(*arguments)[0], out)
    return run_into(out, native_into(body, may_fail, *settings), *arguments, array)


def set_num_threads(count: int) -> None:
    """Let the array functions use up to `count` threads; 0 stands for all that are available."""
    shared_settings().threads = count


def get_num_threads() -> int:
    """The most threads that an array function uses."""
    return shared_settings().threads
