"""Comparisons, logic, bitwise operators and selection."""

import math
import operator as python
from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.dtypes import BOOL, DType
from lanewise.errors import quote
from lanewise.graph.compute import elementwise
from lanewise.graph.known import with_sizes
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, is_nan
from lanewise.jit import where as choose
from lanewise.ops.checks import expect, floating, integral, numeric, same_dtype
from lanewise.ops.registry import operator

Binary = Callable[[Tensor, Tensor], Tensor]


def boolean(*tensors: Tensor) -> DType:
    expect(same_dtype(*tensors) is BOOL, f"it needs bool, but got {tensors[0].dtype}")
    return BOOL


def _predicate(name: str, test: Callable[[Any, Any], Any], check: Callable[..., DType]) -> Binary:
    """`test` works on kernel values and on sizes alike."""

    @operator(name)
    def lower(a: Tensor, b: Tensor) -> Tensor:
        check(a, b)
        return with_sizes(elementwise(test, a, b, dtype=BOOL), np.frompyfunc(test, 2, 1), a, b)

    return lower


equal = _predicate("Equal", python.eq, same_dtype)
less = _predicate("Less", python.lt, numeric)
less_or_equal = _predicate("LessOrEqual", python.le, numeric)
greater = _predicate("Greater", python.gt, numeric)
greater_or_equal = _predicate("GreaterOrEqual", python.ge, numeric)
logical_and = _predicate("And", python.and_, boolean)
logical_or = _predicate("Or", python.or_, boolean)
logical_xor = _predicate("Xor", python.xor, boolean)


@operator("Not")
def logical_not(x: Tensor) -> Tensor:
    return with_sizes(elementwise(python.invert, x, dtype=boolean(x)), np.logical_not, x)


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    boolean(condition)
    # The branches come first, so that the result takes their layout and not a mask's.
    out = elementwise(lambda x, y, c: choose(c, x, y), a, b, condition, dtype=same_dtype(a, b))
    return with_sizes(out, np.where, condition, a, b)


@operator("IsNaN")
def not_a_number(x: Tensor) -> Tensor:
    floating(x)
    return elementwise(is_nan, x, dtype=BOOL)


@operator("IsInf")
def infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    floating(x)
    low, high = (
        -math.inf if detect_negative else math.nan,
        math.inf if detect_positive else math.nan,
    )
    return elementwise(lambda v: (v == low) | (v == high), x, dtype=BOOL)


@operator("BitwiseAnd")
def bitwise_and(a: Tensor, b: Tensor) -> Tensor:
    return elementwise(python.and_, a, b, dtype=integral(a, b))


@operator("BitwiseOr")
def bitwise_or(a: Tensor, b: Tensor) -> Tensor:
    return elementwise(python.or_, a, b, dtype=integral(a, b))


@operator("BitwiseXor")
def bitwise_xor(a: Tensor, b: Tensor) -> Tensor:
    return elementwise(python.xor, a, b, dtype=integral(a, b))


@operator("BitwiseNot")
def bitwise_not(x: Tensor) -> Tensor:
    return elementwise(python.invert, x, dtype=integral(x))


@operator("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    """An amount that is negative or past the width shifts every bit out."""
    expect(direction in ("LEFT", "RIGHT"), f"direction cannot be {quote(direction)}")

    def shifted(v: Value, by: Value) -> Value:
        last = v.dtype.bits - 1
        within = (by >= 0) & (by <= last)
        by = choose(within, by, last)
        if direction == "LEFT":
            return choose(within, v << by, 0)
        return choose(within | (v < 0), v >> by, 0)

    return elementwise(shifted, x, amount, dtype=integral(x, amount))
