"""Evenly spaced values."""

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lanewise.arrays import counting
from lanewise.arrays.calls import as_array, deliver, is_apart, native, native_into, writable
from lanewise.arrays.shortcuts import Native, run, run_into, shortcut
from lanewise.dtypes import BY_NAME, Array, DType, from_numpy
from lanewise.errors import InvalidInputError, printable
from lanewise.graph import known
from lanewise.graph.dims import LARGEST_SIZE
from lanewise.graph.tensor import Tensor
from lanewise.ops.onnx.generators import ranges

_PYTHON = (int, float)
_dtypes: dict[object, DType] = {}  # NumPy takes microseconds to name a dtype


def _arange(dtype: DType, start: Tensor, delta: Tensor, length: Tensor) -> Tensor:
    return ranges.sequence(start, delta, known.scalar(length, "length"), dtype)


def _dtype(given: Any) -> DType:
    try:
        if found := _dtypes.get(given):
            return found
        dtype = BY_NAME.get(given) or from_numpy(np.dtype(given))
        if not (dtype.is_float or dtype.is_integer):
            raise TypeError
    except (TypeError, ValueError):
        raise InvalidInputError(f"dtype {printable(repr(given))} is no numeric type") from None
    return _dtypes.setdefault(given, dtype)


@functools.cache
def _promoted(*types: type) -> DType | None:
    """What NumPy makes of bounds of these types, if they are plain integers and floats."""
    plain = (kind in _PYTHON or issubclass(kind, np.integer | np.floating) for kind in types)
    if not all(plain) or np.timedelta64 in types:
        return None
    return _dtype(np.result_type(*(kind(0) for kind in types)))


def _number(bound: Any, name: str) -> Any:
    """A Python number or a NumPy scalar."""
    if type(bound) in _PYTHON:
        return bound
    array = as_array(bound, name)
    if array.size != 1:
        raise InvalidInputError(f"{name} must be one number, but it has shape {list(array.shape)}")
    _dtype(array.dtype)
    return array.flat[0]


def _integers(dtype: DType, *bounds: Any) -> tuple[int, int, int]:
    try:
        start, limit, delta = map(operator.index, bounds)
    except TypeError:
        if not all(isinstance(bound, int) or float(bound).is_integer() for bound in bounds):
            wrong = f"a range of {dtype} needs whole numbers, but got {bounds}"
            raise InvalidInputError(wrong) from None
        start, limit, delta = map(int, bounds)
    length = int(ranges.integer_length(start, limit, delta))
    ends = start, start + (length - 1) * delta
    if length and not dtype.lowest <= min(ends) <= max(ends) <= dtype.largest:
        raise InvalidInputError(f"a range from {ends[0]} to {ends[1]} does not fit in {dtype}")
    sign = 1 << 63  # the kernel's arithmetic wraps, so only the low 64 bits matter
    return (start + sign) % (2 * sign) - sign, (delta + sign) % (2 * sign) - sign, length


def _floats(start: Any, limit: Any, delta: Any) -> tuple[float, float, int]:
    try:
        start, limit, delta = float(start), float(limit), float(delta)
        steps = (limit - start) / delta
    except (OverflowError, ZeroDivisionError):
        steps = math.nan
    if 0 < steps < LARGEST_SIZE:
        return start, delta, math.ceil(steps)
    if math.isnan(steps) or not all(map(math.isfinite, (start, limit, delta))):
        given = f"{start}, {limit} and {delta}"
        raise InvalidInputError(f"start, limit and delta must be finite, and delta not 0: {given}")
    return start, delta, int(ranges.bounded(LARGEST_SIZE if steps > 0 else 0))


def _steps(dtype: DType, *bounds: Any) -> tuple[Any, Any, int]:
    """The first element, the step and the length."""
    return _floats(*bounds) if dtype.is_float else _integers(dtype, *bounds)


@functools.cache
def _between(dtype: DType, has_out: bool) -> Native:
    """The range between three numbers, which `out` may follow."""
    fill = native_into(_arange, False, dtype) if has_out else native(_arange, dtype)
    return counting.builtin(
        dtype, fill, lambda *given: fill(*_steps(dtype, *given[:3]), *given[3:])
    )


@shortcut("start", "limit", "delta")
def arange(
    start: float,
    limit: float,
    delta: float = 1,
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """start, start + delta, ... up to `limit`, which is left out. Nothing drifts.

    The dtype is by default that of `out`, or else what NumPy makes of the three bounds.

    >>> arange(1, 0, -0.25, dtype=np.float32)
    array([1.  , 0.75, 0.5 , 0.25], dtype=float32)
    """
    types: tuple[Any, ...] = type(start), type(limit), type(delta)
    if (usual := _promoted(*types)) is None:
        start, limit, delta = map(_number, (start, limit, delta), ("start", "limit", "delta"))
        usual = _dtype(np.result_type(start, limit, delta))
    if dtype is None and out is not None:
        dtype = as_array(out, "out").dtype
    kind = usual if dtype is None else _dtype(dtype)
    if out is None:
        return run(_between(kind, False), start, limit, delta)
    if not is_apart(array := writable(out), ()):
        return deliver(_between(kind, False)(start, limit, delta)[0], out)
    return run_into(out, _between(kind, True), start, limit, delta, array)
