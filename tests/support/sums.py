"""The rule for sums of products, data that strain it, and float64 oracles."""

import numpy as np


def assert_sums(got, oracle, *operands, limit=1e-4):
    """Each sum is within `limit` of its terms' magnitudes, or has the oracle's NaN or infinity."""
    wide = [x.astype(np.float64) for x in operands]
    with np.errstate(invalid="ignore"):
        exact, magnitudes = oracle(*wide), oracle(*map(abs, wide))
    finite = np.isfinite(exact)
    assert got.shape == exact.shape
    np.testing.assert_array_equal(got[~finite], exact[~finite])
    wrong = ~(abs(got[finite] - exact[finite]) <= limit * magnitudes[finite])
    assert not wrong.any(), (wrong.sum(), got[finite][wrong][:4], exact[finite][wrong][:4])


def _box(rng, shape, axes):
    """A mask of one random box, which spans the axes that are not listed."""
    mask = np.ones(shape, bool)
    for axis in axes:
        low = rng.integers(shape[axis])
        along = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
        mask &= (along >= low) & (along <= low + rng.integers(shape[axis]) // 2)
    return mask


def hard_inputs(rng, shape, channel_axis=1):
    """Named float32 arrays, one of each kind."""
    others = [axis for axis in range(len(shape)) if axis != channel_axis % len(shape)]
    each_channel = [1 if axis in others else size for axis, size in enumerate(shape)]
    each_place = [size if axis in others else 1 for axis, size in enumerate(shape)]
    x, region = rng.standard_normal(shape), _box(rng, shape, others)
    few = rng.random(shape) < 3 / x.size
    few.flat[rng.integers(x.size)] = True
    one_channel = np.arange(shape[channel_axis]).reshape(each_channel) == 0
    kinds = {
        "normal": x,
        "rectified": np.maximum(x, 0),
        "zeros": x * 0,
        "hole": np.where(region, 0, x),
        "island": np.where(region, x, 0),
        "no data": np.where(region, -1e9, x),
        "step": np.where(region, 10 ** rng.uniform(0.5, 3), 1) * 0.1 + x * 0,
        "loud region": np.where(region, 10 ** rng.uniform(0.5, 4), 1) * x,
        "outliers": np.where(few, 10 ** rng.uniform(2, 30), x),
        "nan": np.where(few, np.nan, x),
        "infinities": np.where(few, np.inf * np.sign(x), x),
        "sparse": x * (rng.random(shape) < 10 ** rng.uniform(-3, -0.5)),
        "heavy tails": x * np.exp(rng.normal(0, rng.uniform(1, 6), shape)),
        "uneven places": x * np.exp(rng.normal(0, rng.uniform(1, 6), each_place)),
        "uneven channels": x * np.exp(rng.normal(0, 6, each_channel)),
        "one loud channel": np.where(one_channel, 1e6, np.where(region, 0, x)),
        "silent channels": x * (~region | _box(rng, shape, [channel_axis % x.ndim])),
        "tiny": np.where(region, 1e-31, 1e-25) * x,
        "huge": x * 1e30,
        "whole": np.rint(3 * x),
    }
    return {name: values.astype(np.float32) for name, values in kinds.items()}


def hard_weights(rng, shape):
    """Named float32 arrays of [map, channel, *taps], one of each kind."""
    w, (maps, channels, *taps) = rng.standard_normal(shape), shape
    m, c, *places = np.indices(shape)
    faint = 10 ** rng.uniform(-7, -1)
    kinds = {
        "normal": w,
        "positive": abs(w),
        "alike": w * 0 + 1 / 9,
        "whole": np.rint(2 * w),
        "one whole map": np.where(m == 1, 1, w),
        "zero map": w * (m != 1),
        "sparse": w * (rng.random(shape) < rng.uniform(0.05, 0.98)),
        "banded": w * np.where(abs(m * channels / maps - c) < 3, 1, faint),
        "one faint block": w * np.where((m == 1) & (c < rng.integers(channels)), faint, 1),
        "faint taps": w * np.where(sum(places) == 0, faint, 1),
        "uneven maps": w * np.exp(rng.normal(0, 2, (maps, 1, *[1] * len(taps)))) / 100,
        "uneven channels": w * np.exp(rng.normal(0, 3, (channels, *[1] * len(taps)))) / 100,
        "one faint channel": w * np.where(c == 0, 1e-6, 1),
        "heavy tails": w * np.exp(rng.normal(0, rng.uniform(0.5, 2), shape)),
        "infinite": np.where((m == 1) & (c == 0) & (sum(places) == 0), np.inf, w),
    }
    return {name: values.astype(np.float32) for name, values in kinds.items()}


def convolved(x, w, group=1, strides=None, dilations=None, pads=None):
    """The border's zeros are terms too."""
    count = x.ndim - 2
    strides, dilations = strides or [1] * count, dilations or [1] * count
    pads = pads or [0, 0] * count
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:count], pads[count:], strict=True)])
    extents = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, extents, range(2, x.ndim))
    windows = windows[..., *(slice(None, None, step) for step in (*strides, *dilations))]
    axes = [1, *range(-count, 0)], list(range(1, w.ndim))
    parts = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(a, b, axes) for a, b in parts], -1), -1, 1)


def scattered(x, w, group, strides, dilations, pads, output_padding):
    """A transposed convolution: each input is added, times each tap, to one output."""
    kernel = np.array(w.shape[2:])
    reach = (np.array(x.shape[2:]) - 1) * strides + 1
    lengths = reach + (kernel - 1) * dilations + output_padding
    full = np.zeros((len(x), w.shape[1] * group, *lengths))
    for tap in np.ndindex(*kernel):
        starts = np.multiply(tap, dilations)
        at = [*map(slice, starts, starts + reach, strides)]
        parts = zip(np.split(x, group, 1), np.split(w[..., *tap], group), strict=True)
        full[..., *at] += np.concatenate([np.einsum("nc...,cm->nm...", a, b) for a, b in parts], 1)
    return full[..., *(slice(pads[a], n - pads[len(kernel) + a]) for a, n in enumerate(lengths))]


def kernels_of(compiled):
    return {kernel.entry for linked in compiled.programs for kernel in linked.program.kernels}


def constant_bytes(compiled):
    return sum(value.nbytes for _, value in compiled.programs[0].program.constants)
