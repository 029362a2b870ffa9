"""Evenly spaced values."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lanewise.arrays.calls import Native, as_array, into, native, real
from lanewise.dtypes import BOOL, BY_NAME, FLOAT64, INT64, Array, DType, from_numpy
from lanewise.errors import InvalidInputError, printable
from lanewise.graph import known
from lanewise.graph.dims import LARGEST_SIZE
from lanewise.graph.tensor import Tensor
from lanewise.ops import ranges

_SMALL = 1 << 30
_dtypes: dict[object, DType] = {}  # NumPy takes microseconds to name a dtype


def _arange(dtype: DType, start: Tensor, delta: Tensor, length: Tensor) -> Tensor:
    return ranges.sequence(start, delta, known.scalar(length, "length"), dtype)


@functools.cache
def _count_up() -> Native:
    return native(_arange, INT64)


def _dtype(given: Any) -> DType:
    try:
        if given not in _dtypes:
            dtype = BY_NAME.get(given) or from_numpy(np.dtype(given))
            if dtype is BOOL or not (dtype.is_float or dtype.is_integer):
                raise TypeError
            _dtypes[given] = dtype
    except (TypeError, ValueError):
        raise InvalidInputError(f"dtype {printable(repr(given))} is no numeric type") from None
    return _dtypes[given]


def _number(bound: Any, name: str) -> Any:
    """A Python number or a NumPy scalar."""
    if type(bound) in (int, float):
        return bound
    array = as_array(bound, name)
    if array.size != 1:
        raise InvalidInputError(f"{name} must be one number, but it has shape {list(array.shape)}")
    _dtype(array.dtype)
    return array.flat[0]


def _integers(dtype: DType, *bounds: Any) -> tuple[int, int, int]:
    if not all(isinstance(bound, int) or float(bound).is_integer() for bound in bounds):
        raise InvalidInputError(f"a range of {dtype} needs whole numbers, but got {bounds}")
    start, limit, delta = map(int, bounds)
    length = int(ranges.integer_length(start, limit, delta))
    ends = start, start + (length - 1) * delta
    if length and not dtype.lowest <= min(ends) <= max(ends) <= dtype.largest:
        raise InvalidInputError(f"a range from {ends[0]} to {ends[1]} does not fit in {dtype}")
    sign = 1 << 63  # the kernel's arithmetic wraps, so only the low 64 bits matter
    return (start + sign) % (2 * sign) - sign, (delta + sign) % (2 * sign) - sign, length


def _floats(start: Any, limit: Any, delta: Any) -> tuple[float, float, int]:
    start, limit, delta = real(start, "start"), real(limit, "limit"), real(delta, "delta")
    if not (math.isfinite(start) and math.isfinite(limit) and math.isfinite(delta) and delta):
        given = f"{start}, {limit} and {delta}"
        raise InvalidInputError(f"start, limit and delta must be finite, and delta not 0: {given}")
    length = math.ceil(min(max((limit - start) / delta, 0), LARGEST_SIZE))
    return start, delta, int(ranges.bounded(length))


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
    if type(start) is int and type(limit) is int and type(delta) is int and dtype is out is None:
        if delta > 0 and 0 <= start <= limit and limit + delta < _SMALL:
            return _count_up()(start, delta, (limit - start + delta - 1) // delta)[0]
        dtype = INT64.name
    bounds = _number(start, "start"), _number(limit, "limit"), _number(delta, "delta")
    if dtype is not None or out is not None:
        kind = _dtype(as_array(out, "out").dtype if dtype is None else dtype)
    else:
        is_python = {*map(type, bounds)} <= {int, float}
        kind = FLOAT64 if is_python else _dtype(np.result_type(*bounds))
    numbers = _floats(*bounds) if kind.is_float else _integers(kind, *bounds)
    return (
        native(_arange, kind)(*numbers)[0] if out is None else into(out, _arange, [kind], *numbers)
    )
