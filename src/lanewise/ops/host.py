"""Runs the rare operators that are written in NumPy, between two programs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lanewise.errors import LimitError
from lanewise.graph import known
from lanewise.graph.tensor import Tensor
from lanewise.model import strings


def _call(function: Callable[..., Sequence[Any]], arrays: list[Any], *, lasting: bool) -> list[Any]:
    try:
        results = map(np.asarray, function(*strings.decoded(arrays)))
        return [strings.encode(r, lasting=lasting) if r.dtype == object else r for r in results]
    except MemoryError as error:
        raise LimitError(f"its result does not fit in memory: {error}") from None


def in_each_run(function: Callable[..., Sequence[Any]], *tensors: Tensor) -> tuple[Tensor, ...]:
    """The arrays that `function` makes of these tensors' arrays. Strings are arrays of objects."""
    return tuple(known.on_host(lambda *arrays: _call(function, [*arrays], lasting=False), *tensors))


def computed(function: Callable[..., Sequence[Any]], *tensors: Tensor) -> tuple[Tensor, ...]:
    """The same for a function of its arguments alone: on constants it runs while planning."""
    if not all(map(known.is_constant, tensors)):
        return in_each_run(function, *tensors)
    return tuple(map(known.constant, _call(function, [*map(known.array, tensors)], lasting=True)))
