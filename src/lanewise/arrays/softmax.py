"""The softmax family and top-k."""

import functools
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from lanewise.arrays.calls import Body, as_array, into, native, real, whole
from lanewise.arrays.shortcuts import run, run_all, shortcut
from lanewise.dtypes import Array, from_numpy
from lanewise.errors import InvalidInputError
from lanewise.graph.tensor import Tensor
from lanewise.ops import quantized_softmax as quantized
from lanewise.ops.onnx.reductions import softmax as ops
from lanewise.ops.onnx.reductions.top_k import top_k as top_k_of

Method = Literal["table", "fixed_point"]
_IMMUTABLE = frozenset((int, float, str, type(None), np.float32, np.float64, np.int32, np.int64))


def _softmax(axis: int, x: Tensor, beta: Tensor | float = 1.0) -> Tensor:
    return ops.softmax(x, axis=axis, beta=beta)


def _log_softmax(axis: int, x: Tensor, beta: Tensor | float = 1.0) -> Tensor:
    return ops.log_softmax(x, axis=axis, beta=beta)


def _hardmax(axis: int, x: Tensor) -> Tensor:
    return ops.hardmax(x, axis=axis)


def _factors(beta: Any) -> tuple[float, ...]:
    beta = real(beta, "beta")
    if not math.isfinite(beta):
        raise InvalidInputError(f"beta must be finite, but it is {beta}")
    return () if beta == 1 else (beta,)


def _along(body: Body, x: Any, axis: Any, beta: Any, out: Any) -> Array:
    x, axis, factors = as_array(x, "x", float), whole(axis, "axis"), _factors(beta)
    if out is None:
        return run(native(body, axis), x, *factors)
    return into(out, body, [axis], x, *factors, in_place=True)


@shortcut("x")
def softmax(x: ArrayLike, axis: int = -1, *, beta: float = 1.0, out: Array | None = None) -> Array:
    """exp(beta * x), scaled to sum to 1 along `axis`.

    >>> softmax([0.0, 0.0, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    return _along(_softmax, x, axis, beta, out)


@shortcut("x")
def log_softmax(
    x: ArrayLike, axis: int = -1, *, beta: float = 1.0, out: Array | None = None
) -> Array:
    """The logarithm of `softmax`, without its underflow.

    >>> log_softmax([0.0, -1000.0])
    array([    0., -1000.])
    """
    return _along(_log_softmax, x, axis, beta, out)


@shortcut("x")
def hardmax(x: ArrayLike, axis: int = -1, *, out: Array | None = None) -> Array:
    """1 at the first maximum along `axis`, and 0 elsewhere.

    >>> hardmax([1.0, 3.0, 3.0])
    array([0., 1., 0.])
    """
    return _along(_hardmax, x, axis, 1.0, out)


def _top_k(axis: int, largest: bool, x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return top_k_of(x, k, axis=axis, largest=largest)


@shortcut("x", "k")
def top_k(x: ArrayLike, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Array, Array]:
    """The `k` largest (or smallest) values along `axis`, best first, and their indices.

    >>> top_k([1, 5, 3, 5], 3)
    (array([5, 5, 3]), array([1, 3, 2]))
    """
    x, axis, k = as_array(x, "x"), whole(axis, "axis"), whole(k, "k")
    values, indices = run_all(native(_top_k, axis, bool(largest)), x, k)
    return values, indices


def _log_softmax_top_k(
    axis: int, largest: bool, x: Tensor, k: Tensor, beta: Tensor | float = 1.0
) -> tuple[Tensor, Tensor]:
    return ops.softmax_top_k(x, k, axis=axis, log=True, beta=beta, largest=largest)


@shortcut("x", "k")
def log_softmax_top_k(
    x: ArrayLike, k: int, axis: int = -1, *, beta: float = 1.0
) -> tuple[Array, Array]:
    """`top_k(log_softmax(x, axis, beta=beta), k, axis)`, without writing the whole of it.

    >>> log_softmax_top_k([0.0, 1000.0, 998.0], 2)
    (array([-0.12692801, -2.12692801]), array([1, 2]))
    """
    x, axis, k = as_array(x, "x", float), whole(axis, "axis"), whole(k, "k")
    factors = _factors(beta)
    values, indices = run_all(native(_log_softmax_top_k, axis, float(beta) >= 0), x, k, *factors)
    return values, indices


def _quantized_softmax(axis: int, method: str, q: Tensor, *numbers: Tensor) -> Tensor:
    return quantized.apply(q, *numbers, axis=axis, method=method, log=False)


def _quantized_log_softmax(axis: int, method: str, q: Tensor, *numbers: Tensor) -> Tensor:
    return quantized.apply(q, *numbers, axis=axis, method=method, log=True)


@functools.lru_cache(256, typed=True)
def _parameters(
    log: bool, dtype: np.dtype[Any], scale: Any, beta: Any, method: Any, output: Any, zero: Any
) -> tuple[int | float, ...]:
    zero = zero if zero is None else whole(zero, "output_zero_point")
    scale, beta, output = (
        real(scale, "input_scale"),
        real(beta, "beta"),
        real(output, "output_scale"),
    )
    return quantized.parameters(from_numpy(dtype), scale, beta, method, output, zero, log=log)


def _quantized(log: bool, q: Any, axis: Any, out: Any, settings: tuple[Any, ...]) -> Array:
    q, axis = as_array(q, "q"), whole(axis, "axis")
    body, method = _quantized_log_softmax if log else _quantized_softmax, settings[2]
    if not _IMMUTABLE.issuperset(map(type, settings)):  # such as a tensor of one element
        numbers = _parameters.__wrapped__(log, q.dtype, *settings)
    else:
        numbers = _parameters(log, q.dtype, *settings)
    if out is None:
        return run(native(body, axis, method), q, *numbers)
    return into(out, body, [axis, method], q, *numbers, in_place=True)


@shortcut("q")
def quantized_softmax(
    q: ArrayLike,
    input_scale: float,
    axis: int = -1,
    *,
    beta: float = 1.0,
    method: Method = "table",
    output_scale: float = 1 / 256,
    output_zero_point: int | None = None,
    out: Array | None = None,
) -> Array:
    """Softmax of int8 or uint8 values. The zero point is by default the dtype's minimum.

    `"table"` is within one step of the exact result; `"fixed_point"` gives TFLite Micro's bits.

    >>> quantized_softmax(np.array([7, 7], np.uint8), 0.1)
    array([128, 128], dtype=uint8)
    """
    settings = input_scale, beta, method, output_scale, output_zero_point
    return _quantized(False, q, axis, out, settings)


@shortcut("q")
def quantized_log_softmax(
    q: ArrayLike,
    input_scale: float,
    axis: int = -1,
    *,
    beta: float = 1.0,
    method: Method = "table",
    output_scale: float = 1 / 16,
    output_zero_point: int | None = None,
    out: Array | None = None,
) -> Array:
    """LogSoftmax of int8 or uint8 values. The zero point is by default the dtype's maximum.

    >>> quantized_log_softmax(np.array([7, 7], np.int8), 0.1, method="fixed_point")
    array([116, 116], dtype=int8)
    """
    settings = input_scale, beta, method, output_scale, output_zero_point
    return _quantized(True, q, axis, out, settings)
