"""Circular and hyperbolic functions on float32 and float64 vectors.

Each is within 8 units in the last place for every argument, as `tests/jit/test_maths.py` sweeps.
"""

import functools
import math

import numpy as np

from lanewise.dtypes import FLOAT32, FLOAT64, INT32, Array
from lanewise.jit.control import loop, when
from lanewise.jit.lanes import any_lane, fma
from lanewise.jit.maths import (
    copysign,
    exact_sum,
    exp,
    expm1,
    halves,
    log1p,
    polynomial,
    rint,
    sqrt,
)
from lanewise.jit.memory import Variable, table
from lanewise.jit.values import Value, constant, where

# Up to here, a count of quarter turns times a 33-bit part of pi / 2 is exact.
_NEAR = 2.0**20
_PI_BITS = 1280
_DIGIT_BITS = 24


@functools.cache
def _pi() -> int:
    """pi * 2^_PI_BITS, from Machin's formula."""

    def arccot(n: int) -> int:
        return sum((-1 if k % 4 == 3 else 1) * ((1 << _PI_BITS) // (k * n**k)) for k in odd)

    odd = range(1, _PI_BITS // 2, 2)
    return 16 * arccot(5) - 4 * arccot(239)


def _digits(number: int, point: int, bits: int, count: int) -> Array:
    """The first digits of `number / 2^point` (below 1) in base 2^bits, each over that base."""
    shifts = (point - bits * place for place in range(1, count + 1))
    return np.array([(number >> shift) % (1 << bits) / (1 << bits) for shift in shifts])


def _far_quarter_turns(x: Value, digit_count: int) -> tuple[Value, Value]:
    """x * 2 / pi modulo 4, as a whole part and the rest in radians, by long multiplication."""
    two_over_pi = (2 << 2 * _PI_BITS) // _pi()
    digits = table(_digits(two_over_pi, _PI_BITS, _DIGIT_BITS, digit_count))
    parts = [Variable(half) for half in halves(x)]
    whole, high, low = (Variable(0, FLOAT64, x.lanes) for _ in range(3))
    for place in loop(digit_count):
        for part in parts:
            product = part * digits[place]
            total, lost = exact_sum(high.get(), product - 4 * rint(product / 4))
            whole += rint(total)
            high.set(total - rint(total))
            low += lost
            part.set(part * 2.0**-_DIGIT_BITS)
    return whole.get(), (high + low) * (math.pi / 2)


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """An int32 n, of which two bits count, and a small r with x = n pi / 2 + r."""
    wide = x.astype(FLOAT64)
    turns, rest = Variable(rint(wide * (2 / math.pi))), Variable(wide)
    for place, digit in enumerate(_digits(_pi(), _PI_BITS + 2, 33, 2 if x.dtype is FLOAT32 else 4)):
        rest.set(fma(turns, -2 * digit * 2.0 ** (-33 * place), rest))
    far = abs(x) > _NEAR
    with when(any_lane(far)):
        far_turns, far_rest = _far_quarter_turns(wide, 10 if x.dtype is FLOAT32 else 49)
        turns.set(where(far, far_turns, turns))
        rest.set(where(far, far_rest, rest))
    return turns.astype(INT32), where(x == 0, x, rest.astype(x.dtype))


def _sine_and_cosine(r: Value) -> tuple[Value, Value]:
    """For |r| <= pi / 4."""
    count = 5 if r.dtype is FLOAT32 else 9
    sine, cosine = (
        [(-1) ** k / math.factorial(2 * k + odd) for k in range(count)] for odd in (1, 0)
    )
    return r * polynomial(r * r, sine), polynomial(r * r, cosine)


def _turned_sine(turns: Value, r: Value) -> Value:
    sine, cosine = _sine_and_cosine(r)
    size = where(turns & 1 == 0, sine, cosine)
    return where(turns & 2 == 0, size, -size)


def sin(x: Value) -> Value:
    return _turned_sine(*_quarter_turns(x))


def cos(x: Value) -> Value:
    turns, r = _quarter_turns(x)
    return _turned_sine(turns + 1, r)


def tan(x: Value) -> Value:
    turns, r = _quarter_turns(x)
    (sine, cosine), even = _sine_and_cosine(r), turns & 1 == 0
    return where(even, sine, -cosine) / where(even, cosine, sine)


def _angle(rise: Value, run: Value) -> Value:
    """atan(rise / run), where neither is negative."""
    steep, flat = rise * math.tan(math.pi / 8) > run, rise <= run * math.tan(math.pi / 8)
    t = where(flat, rise, where(steep, -run, rise - run))
    t = t / where(flat, run, where(steep, rise, rise + run))
    base = where(flat, 0, where(steep, math.pi / 2, constant(math.pi / 4, t.dtype)))
    series = [(-1) ** k / (2 * k + 1) for k in range(9 if t.dtype is FLOAT32 else 20)]
    return fma(t, polynomial(t * t, series), base)


def atan(x: Value) -> Value:
    return copysign(_angle(abs(x), constant(1, x.dtype)), x)


def atan2(y: Value, x: Value) -> Value:
    """With C's special cases."""
    rise, run = abs(y), abs(x)
    is_diagonal = (rise == math.inf) & (run == math.inf)
    shrink = where(rise > 1, 0.25, constant(1, y.dtype))  # so that their sum cannot overflow
    rise, run = where(is_diagonal, 1, rise * shrink), where(is_diagonal, 1, run * shrink)
    angle = _angle(rise, where((rise == 0) & (run == 0), 1, run))
    return copysign(where(copysign(constant(1, x.dtype), x) < 0, math.pi - angle, angle), y)


def asin(x: Value) -> Value:
    return copysign(_angle(abs(x), sqrt((1 - x) * (1 + x))), x)


def acos(x: Value) -> Value:
    angle = _angle(sqrt((1 - x) * (1 + x)), abs(x))
    return where(x < 0, math.pi - angle, angle)


def cosh(x: Value) -> Value:
    root = exp(abs(x) / 2)  # e^|x| itself overflows before the result does
    return fma(root / 2, root, 0.5 / root / root)


def sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return copysign(where(abs(x) < 20, (grown + grown / (grown + 1)) / 2, cosh(x)), x)


def _log1p_or_log_twice(near: Value, x: Value) -> Value:
    """log(1 + near), or log(2x) where x is so large that its square might overflow."""
    large = x > 2.0**28
    return log1p(where(large, x - 1, near)) + where(large, math.log(2), constant(0, x.dtype))


def asinh(x: Value) -> Value:
    return copysign(_log1p_or_log_twice(abs(x) + x * x / (1 + sqrt(1 + x * x)), abs(x)), x)


def acosh(x: Value) -> Value:
    return _log1p_or_log_twice(x - 1 + sqrt(x - 1) * sqrt(x + 1), x)


def atanh(x: Value) -> Value:
    return copysign(log1p(2 * abs(x) / (1 - abs(x))) / 2, x)
