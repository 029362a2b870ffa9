"""A huge value, NaN or infinity reaches only the outputs that depend on it.

An output depends on a region of the input if moderate changes there move it. All the others must
stay as they were, and over an input of zeros exactly so.
"""

import numpy as np
import pytest
from support.single_node import channels_last, normal, one_node, pick, run

from lanewise.formats import files
from lanewise.runtime.settings import Settings
from lanewise.session.loaded import LoadedModel

EXTREMES = [np.nan, np.inf, -np.inf, -1e9, 3e38]


def window(rng, rank=2):
    kernel = rng.integers(1, 5, rank)
    return {
        "kernel_shape": kernel.tolist(),
        "strides": rng.integers(1, 4, rank).tolist(),
        "dilations": pick(rng, [1] * rank, rng.integers(1, 4, rank).tolist()),
        "pads": rng.integers(0, np.tile(kernel, 2)).tolist(),
    }


def random_pooling(rng):
    operator = pick(rng, "MaxPool", "AveragePool", "LpPool")
    return operator, [normal(rng, 2, 3, 12, 13)], window(rng) | {"ceil_mode": pick(rng, 0, 1)}


def random_convolution(rng):
    attributes, (channels, group) = window(rng), pick(rng, (3, 1), (4, 2), (9, 9), (16, 1))
    w = normal(rng, channels, channels // group, *attributes["kernel_shape"])
    return "Conv", [normal(rng, 2, channels, 12, 13), w], attributes | {"group": group}


def random_transposed_convolution(rng):
    _, (x, w), attributes = random_convolution(rng)
    return "ConvTranspose", [x[:, :, :7, :8].copy(), w], attributes


def random_resize(rng):
    transforms = "half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"
    attributes = {
        "mode": pick(rng, "linear", "linear", "cubic", "nearest"),
        "coordinate_transformation_mode": pick(rng, *transforms),
    }
    if attributes["mode"] != "nearest":
        attributes |= {"antialias": pick(rng, 0, 1), "exclude_outside": pick(rng, 0, 1)}
    sizes = np.array([1, 2, pick(rng, 3, 9, 21, 39), pick(rng, 15, 27, 35, 37, 77)])
    return "Resize", [normal(rng, 1, 2, 9, 105), None, None, sizes], attributes


def random_grid_sample(rng):
    attributes = {
        "mode": pick(rng, "linear", "nearest", "cubic"),
        "padding_mode": pick(rng, "zeros", "border", "reflection"),
        "align_corners": 1,
    }
    grid = np.float32(rng.integers(-12, 13, (2, 9, 9, 2)) / 8)  # many lie on a pixel, or outside
    return "GridSample", [normal(rng, 2, 3, 5, 5), grid], attributes


def random_regions(rng):
    x, corners = normal(rng, 2, 4, 8, 8), np.float32(np.sort(rng.integers(-2, 10, (5, 2, 2)), 1))
    boxes = [x, corners.reshape(5, 4), rng.integers(0, 2, 5)]
    offsets = np.float32(rng.integers(-4, 5, (2, 8, 7, 7)) / 2)
    blocks = [normal(rng, 2, 12, 9), np.array([7, 6]), np.array([3, 2])]
    return pick(
        rng,
        ("RoiAlign", boxes, {"output_height": 2, "output_width": 2, "sampling_ratio": 2}),
        ("DeformConv", [x, normal(rng, 3, 4, 2, 2), offsets], {}),
        ("Col2Im", blocks, {"strides": [2, 2]}),
    )


def random_normalisation(rng):
    x, (scale, bias, mean) = normal(rng, 3, 6, 5, 6), normal(rng, 3, 6)
    return pick(
        rng,
        ("LayerNormalization", [x, scale, bias], {"axis": pick(rng, -1, 2)}),
        ("RMSNormalization", [x, scale], {"axis": pick(rng, -1, 2), "opset": 23}),
        ("InstanceNormalization", [x, scale, bias], {}),
        ("GroupNormalization", [x, scale, bias], {"num_groups": 3}),
        ("BatchNormalization", [x, scale, bias, mean, abs(mean)], {}),
        ("MeanVarianceNormalization", [x], {}),
        ("LpNormalization", [x], {"axis": pick(rng, 1, -1), "p": pick(rng, 1, 2)}),
        ("LRN", [x], {"size": pick(rng, 2, 3), "alpha": 0.1}),
    )


def random_rows(rng):
    x, axis = normal(rng, 5, pick(rng, 3, 19), pick(rng, 3, 37)), pick(rng, 0, 1, 2)
    reduction = pick(rng, "ReduceSum", "ReduceMax", "ReduceL2", "ReduceLogSumExp", "ReduceMean")
    running = {"exclusive": pick(rng, 0, 1), "reverse": pick(rng, 0, 1)}
    return pick(
        rng,
        (pick(rng, "Softmax", "LogSoftmax"), [x], {"axis": axis}),
        (reduction, [x, np.array([axis])], {}),
        ("CumSum", [x, np.array(axis)], running),
        ("Trilu", [x], {}),
        ("Det", [normal(rng, 11, 3, 3)], {}),
        ("NegativeLogLikelihoodLoss", [x, rng.integers(0, 3, x[:, 0].shape)], {"ignore_index": 1}),
    )


def random_einsum(rng):
    equation = pick(rng, "bij,bjk->bik", "bii,bjk->bij", "bij,cjk->ick", "bij,bji->bi")
    return "Einsum", [*normal(rng, 2, 3, 9, 9)], {"equation": equation}


def random_transform(rng):
    length, inverse = pick(rng, 8, 12, 15), pick(rng, 0, 1)
    signal, spectra = normal(rng, 2, 150, 1), normal(rng, 3, 13, 2)
    return pick(
        rng,
        ("DFT", [spectra, np.array(length)], {"inverse": inverse}),
        ("DFT", [spectra, np.array(length)], {"inverse": 1, "onesided": 1, "opset": 29}),
        ("STFT", [signal, np.array(11), normal(rng, length)], {}),
    )


def random_recurrence(rng):
    operator, gates = pick(rng, ("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, count = pick(rng, ("forward", 1), ("reverse", 1), ("bidirectional", 2))
    weights = normal(rng, count, gates * 5, 3) / 3, normal(rng, count, gates * 5, 5) / 2
    inputs = [normal(rng, 3, 6, 3), *weights, None, np.int32(rng.integers(0, 4, 6))]
    return operator, inputs, {"direction": direction, "hidden_size": 5, "outputs": 2}


KINDS = [function for name, function in list(globals().items()) if name.startswith("random_")]


def check(kind, seed):
    rng = np.random.default_rng([seed, *kind.__name__.encode()])
    operator, inputs, attributes = kind(rng)
    content, feeds = one_node(operator, inputs, fixed=range(1, len(inputs)), **attributes)
    loaded = LoadedModel(files.load(content), Settings(specialise=False))
    (name,), x = feeds, inputs[0]
    layout = pick(rng, np.asarray, channels_last)

    def answer(base, region=False, values=0):
        outputs = loaded.run(None, {name: layout(np.where(region, np.float32(values), base))})
        return np.concatenate([output.ravel() for output in outputs])

    clean, blank = answer(x), answer(0 * x)
    for _ in range(6):
        region = np.zeros(x.shape, bool)
        region.flat[rng.integers(0, x.size, pick(rng, 1, 1, 4))] = True
        changes = [9, -9, 1e4, 3 * normal(rng, *x.shape)]
        moved = [abs(answer(x, region, values) - clean) > 0 for values in changes]
        free = ~np.any(moved, 0)
        if kind is random_transform:  # each point is a term of both parts of its whole spectrum
            spectra = free.reshape(loaded.run(None, feeds)[0].shape)
            spectra &= spectra.all((-2, -1), keepdims=True)
        for value in EXTREMES:
            what = f"{operator} {attributes}, seed {seed}, with {value}"
            got = answer(x, region, value)
            np.testing.assert_allclose(got[free], clean[free], 1e-5, 1e-5, err_msg=what)
            np.testing.assert_array_equal(answer(0 * x, region, value)[free], blank[free], what)


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 24), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_extremes_stay_where_they_belong(kind, seeds):
    for seed in seeds:
        check(kind, seed)


def test_a_norm_of_infinity_leaves_zeros():
    (got,) = run("LpNormalization", np.float32([[3, np.inf, 0], [3e38, 0, 3e38]]))
    np.testing.assert_allclose(got, [[0, np.nan, 0], [0.5**0.5, 0, 0.5**0.5]], 1e-6)


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize(("padding", "wanted"), [("zeros", [0, 0]), ("border", [1, 3])])
def test_a_grid_may_point_infinitely_far_outside(mode, padding, wanted):
    grid = np.float32([-np.inf, np.inf, -3e38, 3e38]).reshape(1, 4, 1)
    (got,) = run("GridSample", np.float32([[[1, 2, 3]]]), grid, mode=mode, padding_mode=padding)
    np.testing.assert_array_equal(got.ravel(), wanted * 2)
