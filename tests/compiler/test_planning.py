"""Symbolic sizes, fusion, folding and stages."""

import ml_dtypes
import numpy as np
import pytest
from support.helpers import evaluate, function, model, session

import lanewise as lw
from lanewise.dtypes import BY_NAME, FLOAT32, INT8
from lanewise.formats import files
from lanewise.graph import compute, known
from lanewise.graph.compute import cast, elementwise
from lanewise.jit import clamp
from lanewise.ops.onnx.elementwise.arithmetic import add, divide, multiply
from lanewise.ops.onnx.reductions.cumulative import cumulative_sum
from lanewise.ops.onnx.reductions.reduce import reduce_max
from lanewise.ops.products import matmul
from lanewise.runtime.runner import Resources, Runner
from lanewise.runtime.settings import Settings


def program(compiled):
    """The one that was planned last."""
    return compiled.programs[0].program


def steps(compiled):
    return len(program(compiled).steps)


def arena_bytes(compiled):
    return program(compiled).slots[program(compiled).arena_bytes]


def kernels(compiled):
    return [kernel.entry.removeprefix("lanewise_") for kernel in program(compiled).kernels]


def runner(content):
    loaded = files.load(content)
    return Runner(loaded.graph, Resources(loaded, Settings(specialise=False)))


def whole_numbers(rng, *shape):
    return rng.integers(-9, 10, shape).astype(np.float32)


def test_one_plan_serves_every_size(rng):
    compiled = function(lambda a, b: multiply(add(a, b), a))
    for rows, columns in [(3, 5), (700, 300), (2, 9000), (17, 16)]:
        a, b = rng.random((rows, columns), np.float32), rng.random(columns, np.float32)
        np.testing.assert_array_equal(compiled.call(a, b)[0], (a + b) * a)
    assert len(compiled.programs) == 1
    assert steps(compiled) == 1


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64, np.bool_])
def test_copies_of_any_view(dtype, rng):
    compiled = function(lambda x: x)
    base = rng.integers(0, 100, (5, 70, 37)).astype(dtype)
    views = [
        base.T,
        base[::-1, 3:, ::2],
        base[..., ::-1],
        base.swapaxes(1, 2),
        base[:0],
        base[1, 2, 3],
    ]
    for view in [
        *views,
        np.broadcast_to(base[0, 0], (4, 37)),
        base.astype(base.dtype.newbyteorder()),
    ]:
        np.testing.assert_array_equal(compiled.call(view)[0], view)


def test_concatenation_and_padding_are_written_in_place(rng):
    def body(x):
        padded = compute.pad(add(x, x), [(1, 2), (3, 0)], known.constant(7, FLOAT32))
        return compute.concatenate([padded, multiply(padded, padded)], 1)

    x = rng.random((4, 5), np.float32)
    padded = np.pad(x + x, [(1, 2), (3, 0)], constant_values=7)
    compiled = function(body)
    np.testing.assert_array_equal(compiled.call(x)[0], np.concatenate([padded, padded * padded], 1))
    assert arena_bytes(compiled) == 0


def test_a_kernel_writes_into_the_inside_of_a_padded_tensor(rng):
    def body(x):
        sums = cumulative_sum(x, 1)
        return compute.pad(sums, [(1, 1), (2, 2)], known.constant(0, FLOAT32)), reduce_max(
            sums, [1]
        )

    compiled, x = function(body), whole_numbers(rng, 4, 50)
    padded, peaks = compiled.call(x)
    np.testing.assert_array_equal(padded, np.pad(x.cumsum(1), [(1, 1), (2, 2)]))
    np.testing.assert_array_equal(peaks[:, 0], x.cumsum(1).max(1))
    assert arena_bytes(compiled) == 0


def test_arithmetic_joins_the_kernel_that_reads_it(rng):
    compiled, x = function(lambda x: reduce_max(multiply(x, x), [1])), whole_numbers(rng, 4, 50)
    np.testing.assert_array_equal(compiled.call(x)[0][:, 0], (x * x).max(1))
    assert (steps(compiled), arena_bytes(compiled)) == (1, 0)


def test_arithmetic_joins_the_kernel_that_writes_its_input(rng):
    x, w, y = (whole_numbers(rng, *shape) for shape in [(9, 8), (8, 20), (9, 20)])
    compiled = function(lambda x, y: add(matmul(x, known.constant(w)), multiply(y, y)))
    np.testing.assert_array_equal(compiled.call(x, y)[0], x @ w + y * y)
    assert (steps(compiled), arena_bytes(compiled)) == (1, 0)


def test_what_is_read_many_times_is_computed_once(rng):
    compiled = function(lambda x, row: add(x, multiply(row, row)))
    x, row = whole_numbers(rng, 9, 50), whole_numbers(rng, 50)
    np.testing.assert_array_equal(compiled.call(x, row)[0], x + row * row)
    assert steps(compiled) == 2


def test_positions_take_no_memory_however_often_they_are_read(rng):
    def body(x):
        positions = compute.iota(x.shape[1])
        return add(x, positions), multiply(x, positions)

    compiled, x = function(body), rng.integers(-9, 9, (9, 50))
    np.testing.assert_array_equal(compiled.call(x), [x + range(50), x * range(50)])
    assert arena_bytes(compiled) == 0


def test_a_narrowing_step_stays_with_its_producer(rng):
    compiled = function(lambda x: add(*(cast(cumulative_sum(x, a), INT8) for a in (0, 1))))
    x = np.float32(rng.integers(-1, 2, (4, 64)))
    np.testing.assert_array_equal(compiled.call(x)[0], x.cumsum(0) + x.cumsum(1))
    assert arena_bytes(compiled) == x.size


def test_a_whole_expression_joins_the_kernel_before_it(rng):
    compiled = function(lambda x: add(cumulative_sum(x, 1), multiply(x, x)))
    x = whole_numbers(rng, 9, 20)
    np.testing.assert_array_equal(compiled.call(x)[0], x.cumsum(1) + x * x)
    assert steps(compiled) == 1


def test_steps_that_nothing_reads_are_dropped(rng):
    compiled = function(lambda x: [cumulative_sum(x, 0), add(x, x)][1])
    x = whole_numbers(rng, 50)
    np.testing.assert_array_equal(compiled.call(x)[0], x + x)
    assert steps(compiled) == 1


def test_a_chain_takes_turns_with_two_buffers_and_shares_its_kernel(rng):
    def body(x):
        for _ in range(7):
            x = cumulative_sum(x, 0)
        return x

    compiled = function(body)
    for length in (16, 48):
        x = wanted = rng.integers(-9, 9, length)
        for _ in range(7):
            wanted = wanted.cumsum()
        np.testing.assert_array_equal(compiled.call(x)[0], wanted)
    assert (len(compiled.programs), steps(compiled), len(kernels(compiled))) == (1, 7, 1)
    assert arena_bytes(compiled) == 2 * 16 * x.itemsize


def test_constants_are_folded():
    def body(x):
        weights = cumulative_sum(cast(compute.iota(4, 2), FLOAT32), 0)  # too much to fuse
        return add(x, weights)

    compiled = function(body)
    np.testing.assert_array_equal(
        compiled.call(np.ones((2, 4), np.float32))[0], [[3, 6, 10, 15]] * 2
    )
    assert steps(compiled) == 1


def test_python_numbers_are_run_time_values():
    compiled = function(
        lambda n, scale: elementwise(
            lambda s, i: s * i.astype(s.dtype), scale, compute.iota(known.scalar(n, "n"))
        )
    )
    for n, scale in [(5, 0.5), (100, 3.0)]:
        np.testing.assert_array_equal(compiled.call(n, scale)[0], np.arange(n) * scale)
    assert len(compiled.programs) == 1


def test_a_failed_check_names_the_step_and_leaves_the_function_usable():
    compiled, ones = function(divide), np.ones(100_000, np.int32)
    with pytest.raises(lw.InvalidInputError, match="test: an integer is divided by zero"):
        compiled.call(ones, np.arange(100_000, dtype=np.int32)[::-1].copy())
    lowest = np.full(7, -(2**31), np.int32)
    np.testing.assert_array_equal(compiled.call(lowest, -ones[:7])[0], lowest)


@pytest.mark.parametrize(
    "name", [n for n, t in BY_NAME.items() if t.is_float and t.bits < 32 and t.mantissa_bits]
)
def test_narrow_floats_convert_like_ml_dtypes(name, rng):
    dtype = BY_NAME[name]
    codes = np.arange(1 << dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)
    with np.errstate(all="ignore"):
        values = codes.astype(np.float32)
        np.testing.assert_array_equal(evaluate(lambda x: cast(x, FLOAT32), codes), values)
        ordered = np.sort(values[np.isfinite(values)])
        halves = ordered[1:] / 2 + ordered[:-1] / 2
        x = np.concatenate(
            [values, halves, np.nextafter(halves, 0), ordered * 1.07, [np.inf]], dtype=np.float32
        )
        got = evaluate(lambda t: cast(t, dtype), x)
        np.testing.assert_array_equal(
            got.astype(np.float32), x.astype(dtype.numpy).astype(np.float32)
        )
    assert dtype.largest == float(ml_dtypes.finfo(dtype.numpy).max)


def test_shape_arithmetic_stays_in_one_program():
    content = model(
        """g (float[A, B, 6] x) => (float[?, ?] y, int64[3] twice) {
            s = Shape(x)
            twice = Add(s, s)
            again = Sub(twice, s)
            first = Gather(again, zero)
            new = Concat<axis=0>(first, rest)
            y = Reshape(x, new)
        }""",
        zero=[0],
        rest=[-1],
    )
    staged = runner(content)
    for shape, programs in [((2, 3, 6), 1), ((4, 5, 6), 1), ((1, 1, 6), 2)]:
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        y, twice = staged.run(x)
        assert (len(staged.function.programs), len(staged.blocks.programs)) == (programs, 1)
        np.testing.assert_array_equal(y, x.reshape(len(x), -1))
        np.testing.assert_array_equal(twice, np.multiply(shape, 2))


def test_shapes_and_branches_that_depend_on_data():
    model = session("""g (float[N] x, int64[2] s, bool c) => (float[?, ?] y) {
        d = Add(x, x)
        t = Add(s, s)
        y = If(c) <
            then_branch = a () => (float[?, ?] p) { p = Reshape(d, t) },
            else_branch = b () => (float[?, ?] q) { q = Reshape(x, t) }>
    }""")
    x = np.arange(24, dtype=np.float32)
    for s, c in [([1, 6], True), ([2, 3], True), ([3, 2], False), ([3, 2], True)]:
        (y,) = model.run(None, {"x": x, "s": np.array(s), "c": np.array(c)})
        np.testing.assert_array_equal(y, (x * (1 + c)).reshape(np.multiply(s, 2)))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("group", [2, 3, 4])
def test_short_axes_are_interleaved_and_taken_apart(group, dtype, rng):
    def body(planes, pixels):
        pixels = pixels.split_axis(0, (pixels.shape[0] // group, group))
        planes = planes.slice(0, 0, group)
        pair = compute.concatenate([planes.select(0, n).unsqueeze(1) for n in range(2)], 1)
        return planes.permute((1, 0)), pixels.permute((1, 0)), pair

    planes, pixels = (
        rng.integers(0, 255, shape).astype(dtype) for shape in [(4, 4301), 203 * group]
    )
    compiled = function(body)
    interleaved, apart, pair = compiled.call(planes, pixels)
    assert "interleaving" in kernels(compiled)
    np.testing.assert_array_equal(interleaved, planes[:group].T)
    np.testing.assert_array_equal(apart, pixels.reshape(-1, group).T)
    np.testing.assert_array_equal(pair, planes[:2].T)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_a_narrowed_tail_of_one_lane_stores_one_element(dtype):
    def body(x, out):
        elementwise(lambda v: clamp(v, 0, 255), x.slice(0, 0, 17), into=out.slice(0, 0, 17))
        return []

    out = np.full(40, 7, dtype)
    function(body).call(np.arange(40, dtype=np.int32) * 20, out)
    np.testing.assert_array_equal(out, [min(20 * i, 255) for i in range(17)] + [7] * 23)


def test_a_layout_lasts_from_stage_to_stage(rng):
    content = model(
        """g (float[n, c, h] x, float limit) => (y) {
            turned = Transpose <perm = [2, 0, 1]> (x)
            negated = Neg(turned)
            rounded = Ceil(limit)
            count = Cast <to = 7> (rounded)
            counts = Reshape(count, one)
            again = Ceil(negated)
            part = Slice(again, zero, counts, one)
            y = Transpose <perm = [1, 2, 0]> (part)
        }""",
        zero=[0],
        one=[1],
    )
    staged = runner(content)
    for shape in [(5, 6, 70), (9, 33, 40), (4, 1, 7)]:
        x = rng.normal(0, 9, shape).astype(np.float32)
        (y,) = staged.run(x, np.array(2.5, np.float32))
        np.testing.assert_array_equal(y, np.ceil(-x)[:3])
    programs = [p for block in staged.blocks.programs.values() for p in block.linked]
    assert len(staged.blocks.programs) > 1
    assert not any("transposing" in k.entry for linked in programs for k in linked.program.kernels)


def test_a_product_leaves_transposing_its_result_to_a_step_of_its_own(rng):
    a, b = (rng.integers(-9, 9, shape).astype(np.float32) for shape in [(70, 8), (8, 50)])
    compiled = function(lambda x: matmul(x, known.constant(b)).permute([1, 0]))
    np.testing.assert_array_equal(compiled.call(a)[0], (a @ b).T)
    assert "transposing" in kernels(compiled)
