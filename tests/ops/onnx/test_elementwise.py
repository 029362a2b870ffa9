"""Elementwise operators and casts, against NumPy, ml_dtypes and exact integers."""

import math

import ml_dtypes
import numpy as np
import pytest
from support.helpers import evaluate, function, session

import lanewise as lw
from lanewise import dtypes
from lanewise.graph.known import constant
from lanewise.ops.onnx.elementwise import activations, arithmetic, casts, logic

NARROW_FLOATS = [
    dtype
    for dtype in dtypes.BY_ONNX_CODE.values()
    if dtype.is_float and dtype.bits < 32 and dtype is not dtypes.FLOAT8_E8M0
]


def integer_pairs(dtype):
    limits = np.iinfo(dtype)
    edges = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, limits.bits, limits.max]
    return np.reshape(
        np.meshgrid(*[np.array([e for e in edges if e >= limits.min], dtype)] * 2), (2, -1)
    )


def wrapped(numbers, dtype):
    return np.array([number % 2**64 for number in numbers], np.uint64).astype(dtype)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_integer_division_is_exact_at_the_ends_of_the_range(dtype):
    a, b = integer_pairs(dtype)
    a, b = a[b != 0], b[b != 0]

    def body(x, y):
        return arithmetic.divide(x, y), *(arithmetic.remainder(x, y, fmod=f) for f in (0, 1))

    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    quotients = [abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) for x, y in pairs]
    truncated = [x - q * y for (x, y), q in zip(pairs, quotients, strict=True)]
    expected = quotients, [x % y for x, y in pairs], truncated
    for got, exact in zip(function(body).call(a, b), expected, strict=True):
        np.testing.assert_array_equal(got, wrapped(exact, dtype))


@pytest.mark.parametrize("divide", [arithmetic.divide, arithmetic.remainder])
def test_an_integer_divided_by_zero_is_an_error(divide):
    with pytest.raises(lw.InvalidInputError, match="divided by zero"):
        evaluate(divide, np.arange(5), np.array([1, 2, 3, 4, 0]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_powers_are_exact(dtype):
    a, b = integer_pairs(dtype)
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    exact = [pow(x, y, 2**64) if y >= 0 else x ** (y % 2) * (abs(x) == 1) for x, y in pairs]
    np.testing.assert_array_equal(evaluate(arithmetic.power, a, b), wrapped(exact, dtype))
    roots = np.arange(1, 2000, dtype=dtype)
    np.testing.assert_array_equal(evaluate(arithmetic.power, roots**2, np.float32([0.5])), roots)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5])
def test_constant_exponents_keep_the_special_cases(exponent):
    x = np.float32([0, -0.0, 1, -1, 2.5, -2.5, np.inf, -np.inf, np.nan, 1e-20, 1e20])
    got = evaluate(lambda t: arithmetic.power(t, constant([[exponent]], dtypes.FLOAT32)), x)
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(float), np.full((1, len(x)), exponent)).astype(np.float32)
    np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-44, strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_shifts_by_any_amount(dtype):
    a, b = integer_pairs(dtype)
    bits = np.iinfo(dtype).bits
    pairs = [(x, y if 0 <= y < bits else bits) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    for direction, shift in (("LEFT", int.__lshift__), ("RIGHT", int.__rshift__)):
        got = evaluate(lambda x, y: logic.bit_shift(x, y, direction=direction), a, b)
        np.testing.assert_array_equal(got, wrapped([shift(*pair) for pair in pairs], dtype))


def test_nan_passes_through_max_min_clip_and_relu():
    a, b = np.float32([np.nan, 1, 5]), np.float32([1, np.nan, 2])

    def body(x, y):
        clipped = arithmetic.clip(x, 2.0, 3.0)
        return arithmetic.largest(x, y), arithmetic.smallest(x, y), clipped, activations.relu(x)

    expected = np.maximum(a, b), np.minimum(a, b), np.clip(a, 2, 3), a
    np.testing.assert_array_equal(function(body).call(a, b), expected)


ACTIVATIONS = {
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "swish": lambda x: x / (1 + np.exp(-x)),
    "elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_hold_far_from_zero(name):
    x = np.concatenate([np.linspace(-30, 30, 1001), [-1e30, -200, 200, 1e30]]).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = ACTIVATIONS[name](x.astype(float))
    np.testing.assert_allclose(evaluate(getattr(activations, name), x), expected, 2e-6, 1e-6)


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=repr)
def test_narrow_floats_round_to_nearest_even(dtype):
    codes = np.arange(1 << dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)
    with np.errstate(all="ignore"):
        values = codes.astype(np.float32)
        finite = np.unique(values[np.isfinite(values)])
        halves = finite[:-1] / 2 + finite[1:] / 2
        x = np.concatenate([finite, halves, *(np.nextafter(halves, end) for end in (-1e38, 1e38))])
    np.testing.assert_array_equal(
        evaluate(lambda t: casts.convert(t, dtypes.FLOAT32), codes), values
    )
    got = evaluate(lambda t: casts.convert(t, dtype), x)
    np.testing.assert_array_equal(got.astype(np.float32), x.astype(dtype.numpy).astype(np.float32))


@pytest.mark.parametrize(
    ("mode", "powers"),
    [
        ("up", [0, 1, 1, 1, -127, 127]),
        ("down", [0, 0, 0, 0, -127, 127]),
        ("nearest", [0, 0, 1, 1, -127, 127]),
    ],
)
def test_rounding_to_a_power_of_two(mode, powers):
    x = np.float32([1, 1.25, 1.5, 1.75, 0, np.inf, np.nan])
    got = evaluate(lambda t: casts.convert(t, dtypes.FLOAT8_E8M0, round_mode=mode), x)
    assert got.dtype == ml_dtypes.float8_e8m0fnu
    assert got.view(np.uint8).tolist() == [power + 127 for power in powers] + [255]


def test_mixed_dtypes_are_refused_by_name():
    added = session("g (float[2] a, int64[2] b) => (float[2] c) { [sum] c = Add(a, b) }")
    with pytest.raises(lw.LanewiseError, match=r'Add node "sum": float32\[2\] and int64\[2\]'):
        added.run(None, {"a": np.ones(2, np.float32), "b": np.ones(2, np.int64)})
