"""Operators that move and select elements, against NumPy on seeded random cases."""

import numpy as np
import onnx
import pytest
from support.helpers import evaluate, function

import lanewise as lw
from lanewise import backend
from lanewise.graph.known import constant
from lanewise.ops.onnx.algebra import determinant
from lanewise.ops.onnx.elementwise import arithmetic
from lanewise.ops.onnx.movement import diagonals, gathers, padding, selection, shapes
from lanewise.ops.onnx.quantized import bit_packing
from lanewise.ops.onnx.reductions import cumulative

END = 2**63 - 1


def numbered(*shape, dtype=np.float32):
    return np.arange(1, 1 + np.prod(shape)).astype(dtype).reshape(shape)


def same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def test_slices_clamp_like_python(rng):
    def body(x, bounds):
        return shapes.slice_(
            x, *(bounds.slice(0, n, 1) for n in (0, 1)), [0], bounds.slice(0, 2, 1)
        )

    sliced = function(body).call
    for _ in range(150):
        x = numbered(rng.integers(0, 7))
        start, end = rng.choice([*range(-8, 9), END, -END - 1], 2).tolist()
        step = int(rng.choice([1, 1, 2, -1, -3, END, -END]))
        first = max(start, -len(x))  # the standard clamps a backward start to 0, not to -1
        same(sliced(x, np.array([start, end, step]))[0], x[first:end:step])


def test_shape_arithmetic_needs_one_program_for_all_lengths():
    def body(x):
        length = gathers.gather(shapes.shape_of(x), constant([1]))
        positions = shapes.slice_(constant(numbered(512)), [0], length)
        last = gathers.gather(x, arithmetic.subtract(length, constant(1)), axis=1)
        rest = shapes.slice_(x, [1], [END], [1])
        tiled = shapes.tile(x, shapes.concat(constant([1]), length, axis=0))
        return arithmetic.add(x, positions), last, rest, tiled

    compiled = function(body)
    for length in (5, 3, 77, 512):
        x = numbered(2, length)
        expected = x + numbered(length), x[:, -1:], x[:, 1:], np.tile(x, (1, length))
        for pair in zip(compiled.call(x), expected, strict=True):
            same(*pair)
    assert len(compiled.programs) == 1


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_padding_of_any_width(mode, rng):
    padded = function(lambda x, pads: padding.pad(x, pads, mode=mode)).call
    for _ in range(12):
        x, pads = numbered(*rng.integers(3, 6, 2)), rng.choice([-1, 0, 2, 3, 11], (2, 2))
        (top, left), (bottom, right) = np.maximum(-pads, 0)
        cropped = x[top : x.shape[0] - bottom, left : x.shape[1] - right]
        same(padded(x, pads.ravel())[0], np.pad(cropped, np.maximum(pads, 0).T, mode))


@pytest.mark.parametrize(("dtype", "index"), [(np.float32, np.int64), (np.uint8, np.int32)])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gathers(axis, dtype, index, rng):
    x = numbered(5, 70, 37, dtype=dtype)[::-1]
    rows = rng.integers(-x.shape[axis], x.shape[axis], (3, 19)).astype(index)
    same(evaluate(lambda *t: gathers.gather(*t, axis=axis), x, rows), np.take(x, rows, axis))
    each = rng.integers(-x.shape[axis], x.shape[axis], x.shape).astype(index)
    got = evaluate(lambda *t: gathers.gather_elements(*t, axis=axis), x, each)
    same(got, np.take_along_axis(x, each, axis))
    tuples = np.stack([rng.integers(-n, n, 21) for n in x.shape[: axis + 1]], -1).astype(index)
    same(evaluate(gathers.gather_nd, x, tuples), x[*tuples.T])


@pytest.mark.parametrize("bad", [6, -7, END, -END - 1])
@pytest.mark.parametrize("shape", [(6,), (6, 40)])
def test_an_index_out_of_range_is_named(shape, bad):
    indices = np.array([0] * 20 + [bad, 1])
    with pytest.raises(lw.InvalidInputError, match=f"index {bad} is out of range .* length 6"):
        evaluate(gathers.gather, numbered(*shape), indices)


def test_nothing_can_be_gathered_from_an_empty_axis():
    with pytest.raises(lw.InvalidInputError, match="length 0"):
        evaluate(gathers.gather, numbered(0, 3), np.array([0, 0]))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_cumulative_sum(axis, exclusive, reverse, rng):
    x = rng.integers(-99, 99, (3, 35, 67)).astype(np.int32)
    got = evaluate(
        lambda t: cumulative.cumulative_sum(t, axis, exclusive=exclusive, reverse=reverse), x
    )
    flip = (lambda a: np.flip(a, axis)) if reverse else np.asarray
    same(got, flip(np.cumsum(flip(x), axis, np.int32)) - exclusive * x)


def test_a_running_product_stays_zero():
    x = np.float32([1, 0, 1e30, 1e30, 1e30])
    same(evaluate(lambda t: cumulative.cumulative_product(t, 0), x), np.cumprod(x))


@pytest.mark.parametrize("shape", [(0, 3), (1,), (200,), (3, 5, 70)])
def test_nonzero(shape, rng):
    def found(x):
        return backend.run_node(onnx.helper.make_node("NonZero", ["x"], ["y"]), [x])[0]

    for share in (0, 0.3, 1):
        x = np.where(rng.random(shape) < share, rng.choice([1, np.nan], shape), -0.0)
        same(found(x), np.array(np.nonzero(x)))


def test_nonzero_of_a_constant_is_folded():
    same(evaluate(lambda: selection.nonzero(constant([0, 3, 0, 4]))), np.array([[1, 3]]))


def test_triangles_with_extreme_diagonals():
    x = numbered(2, 3, 20)
    for k, expected in ((END, 0 * x), (-END - 1, x), (2, np.triu(x, 2))):
        same(evaluate(diagonals.trilu, x, np.array(k)), expected)


def test_determinants(rng):
    x = rng.normal(size=(4, 13, 13))
    x[1, :, 0], x[2, 0, 0] = 0, 0
    np.testing.assert_allclose(evaluate(determinant.determinant, x), np.linalg.det(x), 1e-11)
    same(evaluate(determinant.determinant, np.ones((2, 0, 0))), np.ones(2))


@pytest.mark.parametrize(("radix", "digits", "word"), [(8, 1, 8), (3, 5, 32), (255, 7, 8)])
def test_packing_against_big_integers(radix, digits, word, rng):
    codes, width = rng.integers(0, radix, 23, np.uint8), (radix**digits - 1).bit_length()
    stream = sum(
        int(code) * radix ** (n % digits) << (n // digits * width) for n, code in enumerate(codes)
    )
    coding = {"radix": radix, "group_size": digits}
    packed = evaluate(
        lambda t: bit_packing.pack(t, **coding, output_type={8: 2, 32: 12}[word]), codes
    )
    assert int.from_bytes(packed.tobytes(), "little") == stream
    same(evaluate(lambda t: bit_packing.unpack(t, constant(23), **coding), packed), codes)
