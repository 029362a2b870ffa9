"""Builtins that work along axes: reductions, rankings and normalisations."""

import functools
from collections.abc import Callable

import numpy as np

from lanewise.dtypes import FLOAT32, INT8, INT16, INT32, INT64, Array
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise
from lanewise.graph.dims import product
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, clamp, maths, maximum, minimum
from lanewise.kernels.fixed_point import functions
from lanewise.kernels.fixed_point.arithmetic import leading_zeros
from lanewise.kernels.fixed_point.multiplier import Multiplier, round_half_away
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops import registry
from lanewise.ops.checks import expect, floating
from lanewise.ops.onnx.reductions import reduce as reductions
from lanewise.ops.onnx.reductions import softmax
from lanewise.ops.quantized_softmax import quantized_softmax
from lanewise.ops.tflite.builtin import Stored, builtin, onnx
from lanewise.ops.tflite.scaling import (
    activated,
    centred,
    extent,
    in_floats,
    numbers,
    requantize,
    saturated,
)


def _axes(x: Stored, axes: Stored) -> list[int]:
    """An axis may be listed twice, and a scalar takes any."""
    return sorted({x.axis(axis) for axis in known.sizes(axes, "the axes")}) if x.rank else []


def _along(
    reduction: reductions.Reduction, axes: list[int], keep: bool
) -> Callable[[Tensor], Tensor]:
    return functools.partial(reduction, axes=axes, keepdims=keep, noop_with_empty_axes=1)


def _extreme(name: str, reduction: reductions.Reduction) -> None:
    @builtin(name)
    def lower(x: Stored, axes: Stored, *, keep_dims: bool = False) -> Tensor:
        return _along(reduction, _axes(x, axes), keep_dims)(x)


_extreme("REDUCE_MAX", reductions.reduce_max)
_extreme("REDUCE_ANY", reductions.reduce_max)
_extreme("REDUCE_MIN", reductions.reduce_min)
_extreme("REDUCE_ALL", reductions.reduce_min)


@builtin("REDUCE_PROD")
def reduce_prod(x: Stored, axes: Stored, *, out: TensorSpec, keep_dims: bool = False) -> Tensor:
    return in_floats(_along(reductions.reduce_prod, _axes(x, axes), keep_dims), out, x)


def _sum(x: Stored, axes: list[int], out: TensorSpec, keep: bool, *, mean: bool) -> Tensor:
    if not out.is_quantized:
        return _along(reductions.reduce_mean if mean else reductions.reduce_sum, axes, keep)(x)
    count = int(product([x.shape[axis] for axis in axes]))
    bound = count * (int(x.dtype.largest) + 1)
    factor, exponent = map(int, Multiplier.of(x.q.scale / out.scale))
    if mean and count:
        shift = min(count.bit_length() - 1, 32, 31 + exponent)
        factor, exponent = (factor << shift) // count, exponent - shift
    by = Multiplier(np.array(factor), np.array(exponent))
    if bound <= 1 << 31:
        total = _along(reductions.reduce_sum, axes, keep)(cast(x, INT32))
        return requantize(total, by, out, bias=-count * x.q.zero, bound=bound)
    # These sums could overflow in TFLite Micro. Those that fit are rounded as it does.
    total = _along(reductions.reduce_sum, axes, keep)(cast(centred(x), INT64))
    fitted = elementwise(lambda t: clamp(t, INT32.lowest, INT32.largest), total, dtype=INT32)
    real = elementwise(
        lambda t, s: maths.rint(t.astype(s.dtype) * s),
        total,
        numbers(factor * 2.0 ** (exponent - 31), FLOAT32),
        dtype=FLOAT32,
    )
    rounded = saturated(real, out, offset=out.zero)
    return onnx(
        "Where", onnx("Equal", cast(fitted, INT64), total), requantize(fitted, by, out), rounded
    )


@builtin("SUM")
def reduce_sum(x: Stored, axes: Stored, *, out: TensorSpec, keep_dims: bool = False) -> Tensor:
    return _sum(x, _axes(x, axes), out, keep_dims, mean=False)


@builtin("MEAN")
def reduce_mean(x: Stored, axes: Stored, *, out: TensorSpec, keep_dims: bool = False) -> Tensor:
    return _sum(x, _axes(x, axes), out, keep_dims, mean=True)


def _position(name: str, find: Callable[..., Tensor]) -> None:
    @builtin(name)
    def lower(x: Stored, axis: Stored, *, out: TensorSpec) -> Tensor:
        return cast(find(x, axis=int(known.scalar(axis, "the axis")), keepdims=0), out.type)


_position("ARG_MAX", reductions.arg_max)
_position("ARG_MIN", reductions.arg_min)


@builtin("TOPK_V2")
def top_k(x: Stored, k: Stored, *, outs: tuple[TensorSpec, ...]) -> tuple[Tensor, Tensor]:
    values, indices = registry.find("TopK").lower(x, k)
    return values, cast(indices, outs[-1].type)


def _points(function: Callable[[Array], Array], first: int, span: int) -> Array:
    """513 samples in Q0.15, each lowered by half of what the line to the next one overshoots."""
    unit, gain = np.float32(span) / 65535, 65536 / (np.float32(2) / 65535 * 65535)
    start, stop = (unit * np.float32(n - first) for n in (-32768, 32767))
    step = (stop - start) / 512
    places = start + np.arange(513, dtype=np.float32) * step
    exact, middles = function(places) * gain, function(places[:-1] + step / 2) * gain
    points = round_half_away(exact)
    overshoot = round_half_away((exact[1:] + points[:-1]) / 2) - round_half_away(middles)
    points[:-1] -= round_half_away(overshoot / 2)
    return np.asarray(np.clip(points, -32768, 32767), np.int16)


def _softmax_int16(x: Stored, beta: float) -> Tensor:
    exponentials = _points(lambda v: np.exp(v, dtype=np.float64).astype(np.float32), 32767, 10)
    reciprocals = _points(lambda v: 1 / (1 + v), -32768, 1)

    def weigh(value: Value, peak: Value, factor: Value, exponent: Value) -> Value:
        distance = value.astype(INT32) - peak.astype(INT32)
        return functions.interpolate(
            exponentials, functions.multiply(distance, factor, exponent) + 32767
        )

    def share(weight: Value, total: Value) -> Value:
        bits = 63 - leading_zeros(total)  # total is 2^bits * (1 + fraction)
        fraction = ((total << 17 >> bits) + 1 >> 1) - (3 << 15)
        reciprocal = functions.interpolate(reciprocals, fraction.astype(INT32))
        product = (weight.astype(INT32) * reciprocal).astype(INT64)
        return minimum((product + (1 << bits >> 1)) >> bits, 32767)

    by = map(numbers, Multiplier.of(x.q.scale * beta / (10 / 65535)))
    weights = elementwise(weigh, x, reductions.reduce_max(x, [-1]), *by, dtype=INT16)
    return elementwise(share, weights, reductions.reduce_sum(cast(weights, INT64), [-1]))


def _normalised(x: Stored, out: TensorSpec, beta: float, *, log: bool) -> Tensor:
    if x.q.is_quantized and x.dtype.bits == 8:
        return quantized_softmax(
            x,
            x.q.scale,
            log=log,
            beta=beta,
            method="fixed_point" if x.dtype is INT8 else "table",
            output_scale=out.scale,
            output_zero_point=out.zero,
            dtype=out.type,
        )
    if x.q.is_quantized and not log:
        usual = abs(out.scale * 32768 - 1) <= 1e-3 and out.zero == 0 and beta > 0
        expect(usual, "int16 needs a positive beta, output scale 1/32768 and zero point 0")
        return _softmax_int16(x, beta)
    return in_floats(
        functools.partial(softmax.log_softmax if log else softmax.softmax, beta=beta), out, x
    )


@builtin("SOFTMAX")
def softmax_(x: Stored, *, out: TensorSpec, beta: float = 0.0) -> Tensor:
    return _normalised(x, out, beta, log=False)


@builtin("LOG_SOFTMAX")
def log_softmax(x: Stored, *, out: TensorSpec) -> Tensor:
    return _normalised(x, out, 1.0, log=True)


@builtin("L2_NORMALIZATION")
def l2_normalization(x: Stored, *, out: TensorSpec, activation: str = "NONE") -> Tensor:
    if not x.q.is_quantized:
        floating(x)
        unit = elementwise(
            lambda v, norm: v / maximum(norm, 1e-6), x, reductions.reduce_l2(x, [-1])
        )
        return activated(unit, activation)
    expect(activation == "NONE", f"it cannot apply {activation} to integers")
    fits = x.dtype.bits == 8 and x.shape[x.axis(-1)] * extent(x) ** 2 < 1 << 31
    expect(fits, f"the sum of the squares in a row of {x} may not fit in int32")
    squares = reductions.reduce_sum_square(centred(x), [-1])
    factor = elementwise(lambda s: functions.inverse_root(s)[0], squares)
    exponent = elementwise(lambda s: functions.inverse_root(s)[1] + 7, squares)
    steps = elementwise(functions.multiply, centred(x), factor, exponent)
    return saturated(steps, out, offset=0 if x.dtype is INT8 else 128)


@builtin("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    x: Stored, *, radius: int, bias: float, alpha: float, beta: float
) -> Tensor:
    expect(x.rank == 4, f"it needs a tensor of rank 4, but got {x}")
    size = 2 * radius + 1
    result = onnx("LRN", x.move_axis(-1, 1), size=size, alpha=alpha * size, beta=beta, bias=bias)
    return result.move_axis(1, -1)
