"""Random calls of the array functions, each compared with float64 or with exact integers.

Every array lies against a page that cannot be touched, so reading or writing past it is fatal.
`python tests/support/array_checks.py SEED ROUNDS` runs more of them.
"""

import ctypes
import math
import mmap
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np

import lanewise as lw

FLOATS = [np.float32, np.float32, np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
# Around the widths of vectors, strips and blocks
SIZES = [1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 257, 513, 1023, 1025]
LONG_SIZES = [4095, 4097, 8193, 16383, 16385, 70001, 140003]


def pick(rng, options):
    return options[rng.integers(len(options))]


def fenced(rng, values):
    """A copy in a random layout, whose last or first byte is next to an inaccessible page."""
    order = rng.permutation(values.ndim) if rng.random() < 0.3 else np.arange(values.ndim)
    steps = [pick(rng, [-1, 2, -3]) if rng.random() < 0.1 else 1 for _ in order]
    shape = [max((values.shape[a] - 1) * abs(s) + 1, 0) for a, s in zip(order, steps, strict=True)]
    size, page = math.prod(shape) * values.itemsize, mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (size // page + 3) * page), np.uint8)
    if sys.platform != "win32":
        for start in (0, memory.size - page):
            address = ctypes.c_void_p(memory.ctypes.data + start)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if rng.random() < 0.25 else memory.size - page - size
    whole = memory[start : start + size].view(values.dtype).reshape(shape)
    view = whole[*(slice(None, None, step) for step in steps), ...].transpose(np.argsort(order))
    view[...] = values
    return view


def shape_and_axis(rng):
    shape = [pick(rng, SIZES) for _ in range(rng.integers(1, 4))]
    axis = int(rng.integers(len(shape)))
    if rng.random() < 0.2:
        shape[axis] = pick(rng, LONG_SIZES)
    others = [a for a in range(len(shape)) if a != axis]
    while math.prod(shape) > 450_000:
        shape[pick(rng, others)] = pick(rng, SIZES[:11])
    return tuple(shape), axis - len(shape) * int(rng.integers(2))


def values(rng, shape, dtype):
    """With ties, extremes, runs in order and, among floats, NaN, infinities and both zeros."""
    if dtype is np.bool_:
        return rng.random(shape) < pick(rng, [0.01, 0.5, 0.99])
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        low, high = pick(
            rng, [(low, high), (low, low + 2), (high - 2, high), (0, high >> 40 or 99)]
        )
        return rng.integers(low, high, shape, dtype, endpoint=True)
    x = np.asarray(rng.normal(0, pick(rng, [0.01, 1, 8]), shape))
    x = np.round(x) if rng.random() < 0.3 else x
    x = x + rng.integers(0, 1000, shape) * 1e-15 if rng.random() < 0.2 else x  # the last bits
    x = np.sort(x, None).reshape(shape) if rng.random() < 0.2 else x
    for special in (np.nan, np.inf, -np.inf):
        if rng.random() < 0.25:
            x = np.where(rng.random(shape) < pick(rng, [2 / (x.size + 1), 0.02, 0.95]), special, x)
    return np.asarray(x).astype(dtype)


def call(rng, function, x, *arguments, **keywords):
    """The result; the same must come out of `out=`, in place where it can be, on any threads."""
    before = x.copy()
    lw.set_num_threads(1)
    made = function(x, *arguments, **keywords)
    lw.set_num_threads(3)
    assert np.array(function(x, *arguments, **keywords)).tobytes() == np.array(made).tobytes()
    lw.set_num_threads(0)
    assert x.tobytes() == before.tobytes()
    if isinstance(made, tuple) or rng.random() < 0.6:
        return made
    in_place = (made.shape, made.dtype) == (x.shape, x.dtype) and rng.random() < 0.5
    out = fenced(rng, x if in_place else np.zeros_like(made))
    assert function(out if in_place else x, *arguments, **keywords, out=out) is out
    return out


def assert_close(got, wanted, dtype, slack=0.0):
    assert (got.dtype, got.shape) == (dtype, wanted.shape)
    info = ml_dtypes.finfo(dtype)
    rtol = {2: float(info.eps), 4: 2e-5, 8: 1e-12}[got.itemsize]
    with np.errstate(over="ignore"):
        wanted = np.where(np.isinf(wanted.astype(dtype)), wanted * np.inf, wanted)
    atol = 2 * float(info.tiny) + slack * {2: 1e-6, 4: 1e-6, 8: 1e-14}[got.itemsize]
    np.testing.assert_allclose(got.astype(np.float64), wanted, rtol, atol)


def assert_same(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    wide = np.float64 if got.dtype == ml_dtypes.bfloat16 else got.dtype
    np.testing.assert_array_equal(got.astype(wide), wanted.astype(wide))


def log_softmax64(x, axis, beta=1.0):
    x = x.astype(np.float64) * beta
    shifted = x - x.max(axis, keepdims=True)
    rest = np.exp(np.where(shifted == 0, -np.inf, shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(rest + ((shifted == 0).sum(axis, keepdims=True) - 1))


def ranking(x, axis, largest):
    _, ranks = np.unique(x if x.dtype.kind in "iu" else x.astype(np.float64), return_inverse=True)
    ranks = ranks.reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, axis, kind="stable")


def check_softmax(rng):
    (shape, axis), dtype = shape_and_axis(rng), pick(rng, FLOATS)
    x, beta = fenced(rng, values(rng, shape, dtype)), pick(rng, [1.0, 1.0, 0.37, -1.5])
    logs = log_softmax64(x, axis, beta)
    if rng.random() < 0.5:
        assert_close(call(rng, lw.log_softmax, x, axis, beta=beta), logs, dtype)
    else:
        assert_close(call(rng, lw.softmax, x, axis, beta=beta), np.exp(logs), dtype)


def check_argmax(rng):
    (shape, axis), dtype = shape_and_axis(rng), pick(rng, FLOATS + INTEGERS + [np.bool_])
    x = fenced(rng, values(rng, shape, dtype))
    plain = x.astype(np.float64) if dtype in FLOATS else x
    if dtype in FLOATS and rng.random() < 0.5:
        marks = np.zeros_like(x)
        np.put_along_axis(marks, plain.argmax(axis, keepdims=True), 1, axis)
        assert_same(call(rng, lw.hardmax, x, axis), marks)
        return
    axis, keep = pick(rng, [axis, axis, None]), pick(rng, [False, True])
    assert_same(call(rng, lw.argmax, x, axis, keepdims=keep), plain.argmax(axis, keepdims=keep))


def reduced_axes(rng):
    shape, axis = shape_and_axis(rng)
    several = tuple(a for a in range(len(shape)) if rng.random() < 0.6)
    return shape, pick(rng, [axis, axis, several, None]), pick(rng, [False, True])


def check_reduce_max(rng):
    shape, axis, keep = reduced_axes(rng)
    dtype = pick(rng, FLOATS + INTEGERS + [np.bool_])
    x = fenced(rng, values(rng, shape, dtype))
    wanted = (x.astype(np.float64) if dtype in FLOATS else x).max(axis, keepdims=keep)
    assert_same(call(rng, lw.reduce_max, x, axis, keepdims=keep), wanted.astype(dtype))


def check_logsumexp(rng):
    (shape, axis, keep), dtype = reduced_axes(rng), pick(rng, FLOATS)
    x = fenced(rng, values(rng, shape, dtype))
    peak = np.nan_to_num(x.astype(np.float64).max(axis, keepdims=True), posinf=0, neginf=0)
    total = np.exp(x.astype(np.float64) - peak).sum(axis, keepdims=keep)
    wanted = np.log(total) + peak.reshape(total.shape)
    assert_close(call(rng, lw.logsumexp, x, axis, keepdims=keep), wanted, dtype, slack=2)


def check_reduce_prod(rng):
    (shape, axis, keep), dtype = reduced_axes(rng), pick(rng, FLOATS + INTEGERS)
    signs = rng.choice([1] if np.dtype(dtype).kind == "u" else [-1, 1], shape)
    if dtype in FLOATS:
        x = fenced(rng, (signs * np.exp(rng.normal(0, 0.003, shape))).astype(dtype))
        wanted = x.astype(np.float64).prod(axis, keepdims=keep)
        got = call(rng, lw.reduce_prod, x, axis, keepdims=keep)
        # In float64 the oracle rounds as much itself, over up to 450,000 factors.
        assert_close(got, wanted, dtype, slack=1e4 * (dtype is np.float64))
        return
    chance = pick(rng, [1, 4, 20]) * signs.sum(axis).size / signs.size
    x = signs * np.where(rng.random(shape) < chance, rng.integers(0, 12, shape), 1)
    x, info = fenced(rng, x.astype(dtype)), np.iinfo(dtype)
    wanted = np.array(x.astype(object).prod(axis, keepdims=keep), object)
    try:
        got = call(rng, lw.reduce_prod, x, axis, keepdims=keep)
    except lw.InvalidInputError:
        assert wanted.min() < info.min or wanted.max() > info.max
    else:
        assert_same(got, wanted.astype(dtype))


def some_k(rng, length):
    return min(length, pick(rng, [0, 1, 2, 3, 8, 9, 17, 50, 300, length // 3, length]))


def check_top_k(rng):
    (shape, axis), dtype = shape_and_axis(rng), pick(rng, FLOATS + INTEGERS)
    x, largest = fenced(rng, values(rng, shape, dtype)), pick(rng, [True, False])
    k = some_k(rng, shape[axis])
    best, indices = lw.top_k(x, k, axis, largest=largest)
    assert_same(indices, ranking(x, axis, largest).take(range(k), axis))
    assert_same(best, np.take_along_axis(x, indices, axis))


def check_log_softmax_top_k(rng):
    (shape, axis), dtype = shape_and_axis(rng), pick(rng, FLOATS)
    x, beta = fenced(rng, values(rng, shape, dtype)), pick(rng, [1.0, 0.37, -1.5])
    k = some_k(rng, shape[axis])
    best, indices = call(rng, lw.log_softmax_top_k, x, k, axis, beta=beta)
    assert_same(indices, ranking(x, axis, beta > 0).take(range(k), axis))
    assert_close(best, np.take_along_axis(log_softmax64(x, axis, beta), indices, axis), dtype)


def scattered(data, place, updates, reduction):
    """NumPy applies duplicates in order too."""
    wanted = data.copy()
    if reduction == "none":
        wanted[place] = updates
    elif reduction == "mean":
        wide, counts = np.float64 if data.dtype in FLOATS else object, np.ones(data.shape, int)
        np.add.at(wanted := data.astype(wide), place, updates.astype(wide))
        np.add.at(counts, place, 1)
        wanted = (wanted // counts if wide is object else wanted / counts).astype(data.dtype)
    else:
        ways = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
        ways[reduction].at(wanted, place, updates)
    return wanted


def check_scatter(rng):
    dtype = pick(rng, [*FLOATS[:-1], *INTEGERS, np.bool_])
    reduction = pick(rng, ["none", "add", "mul", "max", "min", "mean"][: 6 - (dtype is np.bool_)])
    shape = [pick(rng, SIZES[:16]) for _ in range(rng.integers(1, 4))]
    data, count = fenced(rng, values(rng, shape, dtype)), pick(rng, [0, *SIZES[:20]])
    index_type = pick(rng, [np.int32, np.int64])
    if rng.random() < 0.5:
        depth, listed = rng.integers(1, len(shape) + 1), pick(rng, [(), (count,), (2, count)])
        limits = np.array(shape[:depth])
        indices = fenced(rng, rng.integers(-limits, limits, (*listed, depth), index_type))
        updates = fenced(rng, values(rng, (*listed, *shape[depth:]), dtype))
        got = call(rng, lw.scatter_nd, data, indices, updates, reduction=reduction)
        assert_same(got, scattered(data, (*np.moveaxis(indices, -1, 0),), updates, reduction))
        return
    axis = int(rng.integers(len(shape)))
    sizes = [count if a == axis else pick(rng, [n, n, (n + 1) // 2]) for a, n in enumerate(shape)]
    distinct = [*sizes[:-1], pick(rng, [1, sizes[-1]])]
    indices = np.broadcast_to(rng.integers(-shape[axis], shape[axis], distinct, index_type), sizes)
    indices = fenced(rng, indices) if rng.random() < 0.7 else indices
    updates, place = fenced(rng, values(rng, sizes, dtype)), [*np.indices(sizes)]
    place[axis] = indices
    got = call(rng, lw.scatter_elements, data, indices, updates, axis, reduction=reduction)
    assert_same(got, scattered(data, tuple(place), updates, reduction))


def check_quantized(rng):
    (shape, axis), dtype = shape_and_axis(rng), pick(rng, [np.int8, np.uint8])
    q, info = fenced(rng, values(rng, shape, dtype)), np.iinfo(dtype)
    scale, beta = pick(rng, [1e-9, 0.003, 0.05, 0.11, 3.0]), pick(rng, [1.0, 0.7])
    method = pick(rng, ["table", "fixed_point"]) if dtype is np.int8 else "table"
    logs = log_softmax64(q, axis, scale * beta)
    if rng.random() < 0.5:
        got = call(rng, lw.quantized_softmax, q, scale, axis, beta=beta, method=method)
        steps = np.floor(np.exp(logs) * 256 + 0.5) + info.min
    else:
        got = call(rng, lw.quantized_log_softmax, q, scale, axis, beta=beta, method=method)
        steps = np.rint(logs * 16) + info.max
    wanted = steps.clip(info.min, info.max)
    assert got.dtype == dtype
    assert abs(got - wanted).max() <= 1


def check_arange(rng):
    dtype, length = pick(rng, FLOATS + INTEGERS), pick(rng, [0, *SIZES, *LONG_SIZES])
    if dtype in FLOATS:
        start, delta = rng.normal(0, 100), rng.normal(0, 0.1)
        limit, wanted = start + (length - 0.5) * delta, start + np.arange(length) * delta
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        start, limit = pick(rng, [(low, high), (high, low)])
        delta = math.trunc(Fraction(limit - start, length + 1)) or (1 if start < limit else -1)
        wanted = np.array(range(start, limit, delta), object)
    out = fenced(rng, np.zeros(len(wanted), dtype)) if rng.random() < 0.4 else None
    got = lw.arange(start, limit, delta, dtype=dtype, out=out)
    if dtype is ml_dtypes.bfloat16:  # ml_dtypes rounds twice
        assert_close(got, wanted, dtype)
    else:
        assert_same(got, wanted.astype(dtype))


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]


def run(check, seed):
    with np.errstate(all="ignore"):
        check(np.random.default_rng([seed, CHECKS.index(check)]))


if __name__ == "__main__":
    first, rounds = map(int, sys.argv[1:])
    for seed in range(first, first + rounds):
        for check in CHECKS:
            print(check.__name__, seed, flush=True)
            run(check, seed)
