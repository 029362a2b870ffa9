"""Builtins of several tensors, element by element."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from lanewise.dtypes import INT16, INT32, INT64
from lanewise.graph.compute import elementwise
from lanewise.graph.tensor import Tensor
from lanewise.jit import (
    Span,
    Value,
    any_lane,
    clamp,
    maths,
    require,
    trigonometry,
)
from lanewise.kernels.fixed_point.functions import quotient
from lanewise.kernels.fixed_point.multiplier import Multiplier
from lanewise.kernels.views import SpanAware
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops.checks import expect, floating, integral, same_dtype
from lanewise.ops.onnx.elementwise import arithmetic, logic
from lanewise.ops.onnx.movement.gathers import along
from lanewise.ops.tflite.activations import UNCLAMPED, by_sign
from lanewise.ops.tflite.builtin import Stored, builtin, onnx, stored
from lanewise.ops.tflite.complex_numbers import complex_product, is_complex, joined, parts
from lanewise.ops.tflite.scaling import (
    activated,
    centred,
    extent,
    in_floats,
    limits,
    numbers,
    requantize,
    saturated,
)

Binary = Callable[[Tensor, Tensor], Tensor]
_HALVED = 19  # an 8-bit value is shifted left by 20 and then halved, before it is added


def _aligned(x: Stored, real: float, shift: int) -> Tensor:
    """(x - its zero point) * 2^shift * real, rounded as int32."""
    if real == 0.5 and shift:
        return elementwise(lambda v: v << shift - 1, centred(x))
    widened = elementwise(lambda v: v << shift, centred(x))
    return requantize(widened, Multiplier.of(real), UNCLAMPED, bound=extent(x) << shift)


@functools.lru_cache(256)
def _plane(
    a: TensorSpec,
    b: TensorSpec,
    sign: int,
    reals: tuple[float, ...],
    out: TensorSpec,
    activation: str,
) -> tuple[int, ...] | None:
    """p, q, r and s for which (p a + q b + r) >> s is the sum for all 65536 pairs, if any exist.

    That takes a third of the instructions that the three roundings do.
    """
    first, second, last = map(Multiplier.of, reals)
    x, y = (np.arange(int(q.type.lowest), int(q.type.largest) + 1) for q in (a, b))
    sums = first.times((x - a.zero) << 20)[:, None] + sign * second.times((y - b.zero) << 20)
    exact, (low, high) = last.times(sums) + out.zero, limits(out, activation)
    slopes = [real * reals[2] * 2**20 for real in (reals[0], sign * reals[1])]
    corners = np.abs(exact[::255, ::255]).max()
    shift = 31 - int(corners + 2).bit_length()  # the products may wrap, but not their sum
    if shift < 16:
        return None
    # Where the output is clamped, only one side of the step matters.
    least = np.where(exact <= low, -(1 << 20), np.minimum(exact, high)) << shift
    most = (np.where(exact >= high, 1 << 20, np.maximum(exact, low)) + 1) << shift
    nearest = [round(slope * 2**shift) for slope in slopes]
    for p, q in itertools.product(*((n, n + 1, n - 1) for n in nearest)):
        plane = (p * x)[:, None] + q * y
        r = int((least - plane).max())
        if r < (most - plane).min() and np.abs(plane[::255, ::255] + r).max() < 1 << 31:
            return p, q, r, shift
    return None


def _sum(a: Stored, b: Stored, sign: int, out: TensorSpec, activation: str) -> Tensor:
    combine = arithmetic.add if sign > 0 else arithmetic.subtract
    if is_complex(out):
        return joined(*(activated(t, activation) for t in map(combine, parts(a), parts(b))))
    if not out.is_quantized:
        return activated(combine(a, b), activation)
    shift = 15 if same_dtype(a, b) is INT16 else 20
    common = 2 * max(a.q.scale, b.q.scale)
    reals = a.q.scale / common, b.q.scale / common, common / (2**shift * out.scale)
    plain = (q._replace(shape=()) for q in (a.q, b.q))
    if shift == 20 and (plane := _plane(*plain, sign, reals, out._replace(shape=()), activation)):

        def linear(x: Value, y: Value, p: Value, q: Value, r: Value, s: Value) -> Value:
            return (x.astype(INT32) * p + y.astype(INT32) * q + r) >> s

        return saturated(
            elementwise(linear, a, b, *map(numbers, plane), dtype=INT32), out, activation
        )
    total = combine(_aligned(a, reals[0], shift), _aligned(b, reals[1], shift))
    bound = (extent(a) + extent(b)) << shift - 1
    return requantize(total, Multiplier.of(reals[2]), out, activation, bound=bound)


@builtin("ADD")
def add(a: Stored, b: Stored, *, out: TensorSpec, activation: str = "NONE") -> Tensor:
    # TFLite Micro leaves the activation out of an int32 sum.
    return _sum(a, b, 1, out, "NONE" if out.type is INT32 else activation)


@builtin("SUB")
def subtract(a: Stored, b: Stored, *, out: TensorSpec, activation: str = "NONE") -> Tensor:
    return _sum(a, b, -1, out, activation)


def _from_steps(total: Tensor, x: Stored, out: TensorSpec) -> Tensor:
    """From a sum of steps of `x`. TFLite Micro starts such sums at minus the zero point."""
    expect(x.dtype.bits == 8, f"it needs 8-bit integers or floats, but got {x}")
    shifted = elementwise(lambda t, zero: (t - zero) << _HALVED, total, numbers(x.q.zero))
    return requantize(shifted, Multiplier.of(x.q.scale / (2**_HALVED * out.scale)), out)


@builtin("ADD_N")
def add_n(first: Stored, *rest: Stored, out: TensorSpec) -> Tensor:
    if not out.is_quantized:
        return arithmetic.total(first, *rest)
    same_dtype(first, *rest)
    steps = (centred(stored(x, first.q)) for x in (first, *rest))
    return _from_steps(functools.reduce(arithmetic.add, steps), first, out)


@builtin("CUMSUM")
def cumulative_sum(
    x: Stored, axis: Stored, *, out: TensorSpec, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    sums = onnx(
        "CumSum", centred(x) if out.is_quantized else x, axis, exclusive=exclusive, reverse=reverse
    )
    return _from_steps(sums, x, out) if out.is_quantized else sums


@builtin("MUL")
def multiply(a: Stored, b: Stored, *, out: TensorSpec, activation: str = "NONE") -> Tensor:
    if is_complex(out):
        expect(activation == "NONE", f"it cannot apply {activation} to complex numbers")
        return complex_product(a, b)
    if not out.is_quantized:
        return activated(arithmetic.multiply(a, b), activation)
    by = Multiplier.of(a.q.scale * b.q.scale / out.scale)
    product = arithmetic.multiply(centred(a), centred(b))
    return requantize(product, by, out, activation, bound=extent(a) * extent(b))


@SpanAware
def _checked_quotient(a: Value, b: Value, factor: Value, exponent: Value, span: Span) -> Value:
    require(~any_lane(span.mask & (b == 0)), "an integer is divided by zero")
    return quotient(a, span.keep(b, 1), factor, exponent)


@builtin("DIV")
def divide(a: Stored, b: Stored, *, out: TensorSpec, activation: str = "NONE") -> Tensor:
    if not out.is_quantized:
        return activated(arithmetic.divide(a, b), activation)
    by = map(numbers, Multiplier.of(a.q.scale / (b.q.scale * out.scale)))
    steps = elementwise(_checked_quotient, centred(a), centred(b), *by, dtype=INT64)
    return saturated(steps, out, activation, out.zero)


@builtin("SQUARED_DIFFERENCE")
def squared_difference(a: Stored, b: Stored, *, out: TensorSpec) -> Tensor:
    if not out.is_quantized:
        return elementwise(lambda d: d * d, arithmetic.subtract(a, b))
    shift, common = 0 if same_dtype(a, b) is INT16 else 7, 2 * max(a.q.scale, b.q.scale)
    difference = arithmetic.subtract(*(_aligned(x, x.q.scale / common, shift) for x in (a, b)))
    by = Multiplier.of(common * common / (4**shift * out.scale))
    return requantize(elementwise(lambda d: d * d, difference), by, out)


@builtin("PRELU")
def prelu(x: Stored, slope: Stored, *, out: TensorSpec) -> Tensor:
    if not out.is_quantized:
        return onnx("PRelu", x, slope)
    if len(slope.q.scales) > 1:  # as ONE quantizes it
        return in_floats(functools.partial(onnx, "PRelu"), out, x, slope)
    value, bound = centred(x), extent(x)
    above = requantize(value, Multiplier.of(x.q.scale / out.scale), UNCLAMPED, bound=bound)
    by, product = Multiplier.of(x.q.scale * slope.q.scale / out.scale), centred(slope)
    below = requantize(
        arithmetic.multiply(value, product), by, UNCLAMPED, bound=bound * extent(slope)
    )
    return by_sign(value, above, below, out)


def _floor_quotient(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_float:
        return elementwise(maths.floor, arithmetic.divide(a, b))
    return arithmetic.divide(arithmetic.subtract(a, arithmetic.remainder(a, b)), b)


def _in_floats(name: str, function: Binary) -> None:
    @builtin(name)
    def lower(a: Stored, b: Stored, *, out: TensorSpec) -> Tensor:
        return in_floats(function, out, a, b)


def _on_stored_values(name: str, function: Binary) -> None:
    @builtin(name)
    def lower(a: Stored, b: Stored) -> Tensor:
        return function(a, b)


def _comparison(name: str, function: Binary) -> None:
    @builtin(name)
    def lower(a: Stored, b: Stored) -> Tensor:
        if a.q.is_quantized and same_dtype(a, b).bits == 8:
            return function(_aligned(a, a.q.scale, 8), _aligned(b, b.q.scale, 8))
        return in_floats(function, TensorSpec("bool"), a, b)


def _shifted_right(a: Tensor, b: Tensor) -> Tensor:
    """As in LiteRT, the amount is clamped to the type's bits."""
    bits = integral(a).bits
    return elementwise(lambda v, n: v >> clamp(n, 0, bits - 1), a, b, dtype=same_dtype(a, b))


_in_floats("ATAN2", lambda y, x: elementwise(trigonometry.atan2, y, x, dtype=floating(y, x)))
_on_stored_values("RIGHT_SHIFT", _shifted_right)
_in_floats("FLOOR_DIV", _floor_quotient)
_in_floats("FLOOR_MOD", arithmetic.remainder)
_in_floats("POW", arithmetic.power)
_on_stored_values("MAXIMUM", arithmetic.largest)
_on_stored_values("MINIMUM", arithmetic.smallest)
_on_stored_values("LOGICAL_AND", logic.logical_and)
_on_stored_values("LOGICAL_OR", logic.logical_or)
_on_stored_values("BITWISE_XOR", logic.bitwise_xor)
_comparison("EQUAL", logic.equal)
_comparison("NOT_EQUAL", lambda a, b: logic.logical_not(logic.equal(a, b)))
_comparison("LESS", logic.less)
_comparison("LESS_EQUAL", logic.less_or_equal)
_comparison("GREATER", logic.greater)
_comparison("GREATER_EQUAL", logic.greater_or_equal)


@builtin("SELECT")
def select(condition: Stored, a: Stored, b: Stored) -> Tensor:
    """A condition of rank 1 chooses along the first axis."""
    return logic.where(along(condition, 0, a.rank), a, b)


@builtin("SELECT_V2")
def select_v2(condition: Stored, a: Stored, b: Stored) -> Tensor:
    return logic.where(condition, a, b)
