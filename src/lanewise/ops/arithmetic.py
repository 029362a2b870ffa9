"""Elementwise arithmetic with broadcasting. On shape tensors it is done while planning."""

import numpy as np

from lanewise.graph.compute import elementwise
from lanewise.graph.dims import Size
from lanewise.graph.known import with_sizes
from lanewise.graph.tensor import Tensor
from lanewise.jit import Span, Value, any_lane, maths, require, where
from lanewise.kernels.views import SpanAware
from lanewise.ops.checks import expect, floating, numeric
from lanewise.ops.registry import operator


@operator("Add")
def add(a: Tensor, b: Tensor) -> Tensor:
    return with_sizes(elementwise(lambda x, y: x + y, a, b, dtype=numeric(a, b)), np.add, a, b)


@operator("Sub")
def subtract(a: Tensor, b: Tensor) -> Tensor:
    return with_sizes(elementwise(lambda x, y: x - y, a, b, dtype=numeric(a, b)), np.subtract, a, b)


@operator("Mul")
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return with_sizes(elementwise(lambda x, y: x * y, a, b, dtype=numeric(a, b)), np.multiply, a, b)


@SpanAware
def _divide_integers(x: Value, y: Value, span: Span) -> Value:
    require(~any_lane(span.mask & (y == 0)), "an integer is divided by zero")
    y = span.keep(y, 1)
    if x.dtype.kind == "uint":
        return x // y
    return where(y == -1, -x, x // where(y == -1, 1, y))  # the lowest integer over -1 would trap


def _divide_sizes(a: Size, b: Size) -> Size:
    expect(b != 0, "an integer is divided by zero")
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    if numeric(a, b).is_float:
        return elementwise(lambda x, y: x / y, a, b)
    return with_sizes(elementwise(_divide_integers, a, b), np.frompyfunc(_divide_sizes, 2, 1), a, b)


@operator("Sqrt")
def sqrt(x: Tensor) -> Tensor:
    return elementwise(maths.sqrt, x, dtype=floating(x))


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    return elementwise(maths.erf, x, dtype=floating(x))
