"""Elementwise arithmetic with broadcasting. On shape tensors it is done while planning."""

import functools
from collections.abc import Callable

import numpy as np

from lanewise.dtypes import FLOAT32, FLOAT64, INT64, integer
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise
from lanewise.graph.dims import Size, hint, larger, product, smaller, surely
from lanewise.graph.known import with_sizes
from lanewise.graph.tensor import Tensor, broadcast_shapes
from lanewise.jit import (
    Span,
    Value,
    Variable,
    any_lane,
    constant,
    maths,
    maximum,
    minimum,
    nan_maximum,
    nan_minimum,
    require,
    when,
    where,
)
from lanewise.kernels.views import SpanAware
from lanewise.ops.checks import expect, floating, numeric, same_dtype
from lanewise.ops.registry import operator

_LARGEST_UNROLLED_POWER = 8


@operator("Add")
def add(a: Tensor, b: Tensor) -> Tensor:
    return with_sizes(elementwise(lambda x, y: x + y, a, b, dtype=numeric(a, b)), np.add, a, b)


@operator("Sub")
def subtract(a: Tensor, b: Tensor) -> Tensor:
    return with_sizes(elementwise(lambda x, y: x - y, a, b, dtype=numeric(a, b)), np.subtract, a, b)


@operator("Mul")
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return with_sizes(elementwise(lambda x, y: x * y, a, b, dtype=numeric(a, b)), np.multiply, a, b)


def _scalar_quotient(x: Value, y: Value) -> Value:
    if x.dtype.kind == "uint":
        return x // y
    return where(y == -1, -x, x // where(y == -1, 1, y))  # the lowest integer over -1 would trap


@SpanAware
def _divide_integers(x: Value, y: Value, span: Span) -> Value:
    require(~any_lane(span.mask & (y == 0)), "an integer is divided by zero")
    x, y = span.keep(x, 0), span.keep(y, 1)
    if x.lanes == 1:
        return _scalar_quotient(x, y)
    # Vector units only divide floats. The truncated quotient is exact while x fits the mantissa.
    real = FLOAT32 if x.dtype.bits <= 16 else FLOAT64
    whole = (x.astype(real) / y.astype(real)).astype(integer(real.bits)).astype(x.dtype)
    quotient = Variable(whole)
    if x.dtype.bits == 64:
        with when(any_lane(abs(x.astype(real)) >= 2.0**real.mantissa_bits)):
            quotient.set(_scalar_quotient(x, y))
    return quotient.get()


def _divide_sizes(a: Size, b: Size) -> Size:
    expect(b != 0, "an integer is divided by zero")
    if surely(b - 1) and (hint(a) < 0 or surely(-a)):  # as a crop by 0 or 1 has it, with no guard
        return larger(a, 0) // b - larger(-a, 0) // b
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    if numeric(a, b).is_float:
        return elementwise(lambda x, y: x / y, a, b)
    return with_sizes(elementwise(_divide_integers, a, b), np.frompyfunc(_divide_sizes, 2, 1), a, b)


@operator("Mod")
def remainder(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    """With the sign of `b`, or with `fmod` that of `a`."""
    expect(fmod in (0, 1), f"fmod must be 0 or 1, but it is {fmod}")

    def of_values(x: Value, y: Value, span: Span) -> Value:
        is_float = x.dtype.is_float
        rest = maths.fmod(x, y) if is_float else x - _divide_integers(x, y, span=span) * y
        if fmod:
            return rest
        rest = where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)
        return maths.copysign(rest, y) if is_float else rest

    def of_sizes(x: Size, y: Size) -> Size:
        expect(y != 0, "an integer is divided by zero")
        return x - _divide_sizes(x, y) * y if fmod else x % y

    out = elementwise(SpanAware(of_values), a, b, dtype=numeric(a, b))
    return with_sizes(out, np.frompyfunc(of_sizes, 2, 1), a, b)


def _products(x: Value, count: int) -> Value:
    if count < 2:
        return x if count else constant(1, x.dtype)
    half = _products(x, count // 2)
    return half * half * x if count % 2 else half * half


def _fixed_power(x: Value, exponent: float) -> Value:
    if exponent % 1:  # as C's pow, which gives no negative zero, and infinity for its negative
        root = where(x == -np.inf, np.inf, abs(maths.sqrt(x)))
        return root if exponent > 0 else 1 / root
    return _products(x if exponent >= 0 else 1 / x, int(abs(exponent)))


def _power(x: Value, y: Value) -> Value:
    if x.dtype.is_float:
        common = x.dtype if y.dtype is x.dtype else FLOAT64
        return maths.power(x.astype(common), y.astype(common))
    whole = y.astype(INT64, saturate=True) if y.dtype.is_float else y
    exact = maths.whole_power(x, whole)
    inverse = where(abs(x) == 1, where(whole & 1 == 0, 1, x), 0)
    exact = where(whole < 0, inverse, exact)
    if not y.dtype.is_float:
        return exact
    # The nudge keeps a whole result, such as 9^0.5, from being truncated to the one below.
    real = maths.power(x.astype(FLOAT64), y.astype(FLOAT64)) * (1 + 2.0**-49)
    return where(maths.floor(y) == y, exact, real.astype(x.dtype, saturate=True))


@operator("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    dtype, _ = numeric(x), numeric(y)
    if known.is_constant(y) and y.size == 1:
        exponent = float(known.array(y).flat[0])
        lowest = -_LARGEST_UNROLLED_POWER if dtype.is_float else 0
        is_root = dtype.is_float and abs(exponent) == 0.5
        if is_root or (exponent.is_integer() and lowest <= exponent <= _LARGEST_UNROLLED_POWER):
            x = x.broadcast_to(broadcast_shapes(x.shape, y.shape))
            out = elementwise(lambda value: _fixed_power(value, exponent), x)
            return with_sizes(out, np.frompyfunc(lambda n: product([n] * int(exponent)), 1, 1), x)
    return elementwise(_power, x, y)


def _combine(
    of_values: Callable[[Value, Value], Value],
    of_sizes: Callable[[Size, Size], Size],
    inputs: tuple[Tensor, ...],
) -> Tensor:
    expect(inputs, "it needs at least one input")
    numeric(*inputs)

    def pair(a: Tensor, b: Tensor) -> Tensor:
        return with_sizes(elementwise(of_values, a, b), np.frompyfunc(of_sizes, 2, 1), a, b)

    return functools.reduce(pair, inputs)


@operator("Max")
def largest(*inputs: Tensor) -> Tensor:
    return _combine(nan_maximum, larger, inputs)


@operator("Min")
def smallest(*inputs: Tensor) -> Tensor:
    return _combine(nan_minimum, smaller, inputs)


@operator("Sum")
def total(*inputs: Tensor) -> Tensor:
    return _combine(lambda x, y: x + y, lambda x, y: x + y, inputs)


@operator("Mean")
def mean(*inputs: Tensor) -> Tensor:
    expect(inputs, "it needs at least one input")
    count, dtype = len(inputs), floating(*inputs)
    wide = total(*(cast(x, dtype.compute) for x in inputs))
    return elementwise(lambda x: x / count, wide, dtype=dtype)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """Bounds that cross give `max`. Before opset 11 they were attributes."""
    dtype = numeric(x)
    for bound, of_values, of_sizes in ((min, maximum, larger), (max, minimum, smaller)):
        if bound is not None:
            limit = bound if isinstance(bound, Tensor) else cast(known.constant(bound), dtype)
            expect(limit.size == 1, f"a bound must have one element, but it is {limit}")
            same_dtype(x, limit)
            x = _combine(of_values, of_sizes, (x, limit.permute([])))
    return x


@operator("Neg")
def negative(x: Tensor) -> Tensor:
    return with_sizes(elementwise(lambda value: -value, x, dtype=numeric(x)), np.negative, x)


@operator("Abs")
def absolute(x: Tensor) -> Tensor:
    return with_sizes(elementwise(abs, x, dtype=numeric(x)), np.absolute, x)


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    return elementwise(lambda v: where(v > 0, 1, where(v < 0, -1, v)), x, dtype=numeric(x))
