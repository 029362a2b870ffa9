"""From a caller's arguments to one native call."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from lanewise.arrays.shortcuts import Native
from lanewise.dtypes import BFLOAT16, Array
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
    if isinstance(value, ndarray) and np.ma.is_masked(value):
        raise InvalidInputError(f"{name} has masked elements: fill them first")
    try:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            value = value.detach() if value.requires_grad else value
            value = value.resolve_neg() if value.is_neg() else value
            if value.dtype is torch.bfloat16:  # NumPy's protocols lack this type
                return np.asarray(value.view(torch.int16)).view(BFLOAT16.numpy)
            return value.numpy()  # type: ignore[no-any-return]
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        array = np.asarray(value)
        if list_dtype is None or hasattr(value, "__array__") or not isinstance(value, _PLAIN):
            return array
        fits = np.dtype(list_dtype).kind not in "iub" or array.dtype.kind in "iub"
        if array.size and not (fits and array.dtype.kind in "iubf"):
            return array  # to be refused for its dtype
        return np.asarray(value, list_dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError, BufferError) as error:
        raise InvalidInputError(f"{name} is not an array: {printable(str(error))}") from None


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
def _native_into(body: Body, *settings: object) -> Native:
    def write(out: Tensor, *tensors: Tensor) -> list[Tensor]:
        made = body(*settings, *tensors)
        assert isinstance(made, Tensor)
        copy(made, fitted(out, made))
        return []

    return _compile(_name(body), write)


def writable(out: Any) -> Array:
    array = as_array(out, "out")
    owns_memory = array is out or (array.base is not None and not isinstance(out, _PLAIN))
    expect(owns_memory and array.flags.writeable, "out must be an array that can be written to")
    return array


def is_same(a: Array, b: Array) -> bool:
    """Whether two arrays are one view of one memory."""
    return a is b or (np.may_share_memory(a, b) and a.__array_interface__ == b.__array_interface__)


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
    out: Any, body: Body, settings: Sequence[object], *arguments: Any, in_place: bool = False
) -> Array:
    """Write `body`'s result to `out`. With `in_place`, that may be the first argument itself."""
    array = writable(out)
    if not is_apart(array, arguments[in_place and is_same(array, arguments[0]) :]):
        return deliver(native(body, *settings)(*arguments)[0], out)
    _native_into(body, *settings)(array, *arguments)
    return out  # type: ignore[no-any-return]


def set_num_threads(count: int) -> None:
    """Let the array functions use up to `count` threads; 0 stands for all that are available."""
    shared_settings().threads = count


def get_num_threads() -> int:
    """The most threads that an array function uses."""
    return shared_settings().threads
