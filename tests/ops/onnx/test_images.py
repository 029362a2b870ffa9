"""Pooling, resizing, warping and boxes, against onnxruntime."""

import numpy as np
import pytest
from support.helpers import evaluate, function
from support.single_node import agree, channels_last, normal, pick, run

import lanewise as lw
from lanewise.ops.onnx.images.resize import resize
from lanewise.ops.onnx.images.warping import grid_sample
from lanewise.ops.onnx.layers.pooling import average_pool, max_pool

SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))]


def random_window(rng, rank):
    kernel = rng.integers(1, 5, rank)
    return {
        "kernel_shape": kernel.tolist(),
        "strides": rng.integers(1, 4, rank).tolist(),
        "dilations": rng.integers(1, 3, rank).tolist(),
        "pads": rng.integers(0, np.tile(kernel, 2)).tolist(),
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    x = normal(rng, 2, 3, *rng.integers(8, 20, rank))
    window = random_window(rng, rank) | {"ceil_mode": pick(rng, 0, 1)}
    agree("MaxPool", x, outputs=2, storage_order=pick(rng, 0, 1), **window)
    agree("AveragePool", x, **window)
    agree("AveragePool", x, count_include_pad=1, **window | {"dilations": [1] * rank})
    agree("LpPool", x, p=pick(rng, 1, 2, 3), **window)
    same = {"kernel_shape": [3] * rank, "auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER")}
    agree("AveragePool", x, strides=window["strides"], **same)
    agree(pick(rng, "GlobalMaxPool", "GlobalAveragePool"), x)


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_an_axis_shorter_than_the_window(operator, rng):
    agree(operator, normal(rng, 1, 3, 1, 9), kernel_shape=[2, 2], strides=[2, 2])


def test_the_border_never_wins_a_tie():
    zeros = np.zeros((1, 1, 3), np.uint8)
    _, indices = run("MaxPool", zeros, outputs=2, kernel_shape=[3], pads=[1, 1])
    assert indices.tolist() == [[[0, 0, 1]]]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(seed, mode):
    rng = np.random.default_rng(seed)
    x = normal(rng, 2, 3, *rng.integers(4, 40, 2))
    transform = pick(rng, "half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners")
    options = {"mode": mode, "coordinate_transformation_mode": transform, "tolerance": 1e-4}
    if mode == "nearest":
        options["nearest_mode"] = pick(rng, "floor", "round_prefer_floor", "round_prefer_ceil")
    else:
        options["antialias"] = options["exclude_outside"] = pick(rng, 0, 1)
    scales = np.float32([1, 1, *rng.choice([0.25, 0.6, 1.7, 2, 3], 2)])
    agree("Resize", x, None, scales, fixed=[2], **options)
    agree("Resize", x, None, None, np.array([2, 3, *rng.integers(2, 60, 2)]), fixed=[3], **options)


@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_old_opsets(operator, opset, mode, rng):
    scales = np.float32([1, 1, 1.5, 2 if operator == "Upsample" else 0.75])
    agree(operator, normal(rng, 1, 2, 6, 8), scales, opset=opset, mode=mode)


def test_a_long_signal(rng):
    x = normal(rng, 100)
    expected = np.interp((np.arange(12800) + 0.5) / 128 - 0.5, np.arange(100), x)
    (got,) = run("Resize", x, None, np.float32([128]), mode="linear")
    np.testing.assert_allclose(got, expected, atol=1e-6)


def test_a_scale_is_the_fraction_that_it_stands_for():
    (y,) = run("Resize", np.arange(10, dtype=np.float32), None, np.float32([0.7]))
    assert y.tolist() == [0, 2, 3, 4, 6, 7, 9]


def test_resized_integers_round_and_saturate():
    x, scales = np.uint8([0, 255, 255, 0, 7, 200]), np.float32([3])
    (exact,) = run("Resize", x.astype(np.float64), None, scales, mode="cubic")
    assert exact.max() > 255
    (got,) = run("Resize", x, None, scales, mode="cubic")
    assert abs(got - exact.clip(0, 255)).max() < 0.501


LAYERS = {
    "max": lambda x: max_pool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)[0],
    "average": lambda x: average_pool(x, kernel_shape=[4, 3], pads=[1] * 4),
    "nearest": lambda x: resize(x, scales=[1, 1, 2, 2]),
    "linear": lambda x: resize(x, scales=[1, 1, 1.5, 0.5], mode="linear"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_one_plan_for_each_layout_serves_every_size(name, rng):
    compiled = function(LAYERS[name])
    for height, width in [(20, 37), (33, 18), (41, 60)]:
        x = normal(rng, 1, 19, height, width)
        (first,), (last,) = compiled.call(x), compiled.call(channels_last(x))
        np.testing.assert_allclose(last, first, 1e-5, 1e-6)
    assert len(compiled.programs) == 2


@pytest.mark.parametrize("seed", SEEDS)
def test_grid_sample(seed):
    rng = np.random.default_rng(seed)
    mode, padding = (
        ["linear", "nearest", "cubic"][seed % 3],
        pick(rng, "zeros", "border", "reflection"),
    )
    rank = 2 if mode == "cubic" else pick(rng, 2, 3)
    x, grid = normal(rng, 2, 3, *rng.integers(2, 9, rank)), normal(rng, 2, *[5] * rank, rank)
    options = {"mode": mode, "padding_mode": padding, "align_corners": pick(rng, 0, 1)}
    agree("GridSample", x, grid, tolerance=1e-4, **options)
    last = evaluate(lambda a, b: grid_sample(a, b, **options), channels_last(x), grid)
    np.testing.assert_allclose(last, run("GridSample", x, grid, **options)[0], 1e-5, 1e-6)
    size = np.array([2, 1, *rng.integers(2, 9, rank)])
    agree("AffineGrid", normal(rng, 2, rank, rank + 1), size, align_corners=seed % 2)


def test_points_far_outside_read_nothing():
    x = np.full((1, 1, 2, 2), np.nan, np.float32)
    grid = np.float32([[[[1e30, 0], [-np.inf, 0], [np.nan, 0], [0, 5]]]])
    assert run("GridSample", x, grid)[0].tolist() == [[[[0, 0, 0, 0]]]]


@pytest.mark.parametrize("seed", SEEDS)
def test_col2im_and_deformable_convolution(seed):
    rng = np.random.default_rng(seed)
    window, image = random_window(rng, 2), rng.integers(8, 14, 2)
    kernel = np.array(window.pop("kernel_shape"))
    room = image + np.reshape(window["pads"], (2, 2)).sum(0) - (kernel - 1) * window["dilations"]
    output = (room - 1) // window["strides"] + 1
    agree("Col2Im", normal(rng, 2, 3 * kernel.prod(), output.prod()), image, kernel, **window)
    x, w = normal(rng, 2, 6, *image), normal(rng, 4, 3, *kernel)
    offset, mask = (normal(rng, 2, n * 3 * kernel.prod(), *output) for n in (2, 1))
    options = {"group": 2, "offset_group": 3, "tolerance": 1e-4}
    agree(
        "DeformConv",
        x.repeat(3, 1),
        w.repeat(6, 1),
        offset,
        fixed=[1],
        offset_group=3,
        tolerance=1e-4,
        **window,
    )
    agree("DeformConv", x, w, offset, normal(rng, 4), mask, **options, **window)


def random_boxes(rng, *shape):
    corners = rng.uniform(-2, 16, (*shape, 2))
    return np.concatenate([corners, corners + rng.uniform(0, 12, corners.shape)], -1, dtype="f")


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling_in_boxes(seed):
    rng = np.random.default_rng(seed)
    x, boxes, images = normal(rng, 2, 21, 12, 15), random_boxes(rng, 9), rng.integers(0, 2, 9)
    agree(
        "RoiAlign",
        *(x, boxes, images),
        mode=pick(rng, "avg", "max"),
        coordinate_transformation_mode=pick(rng, "half_pixel", "output_half_pixel"),
        output_height=3,
        output_width=2,
        sampling_ratio=seed % 3,
        spatial_scale=0.75,
        opset=16,
        tolerance=1e-4,
    )
    numbered = np.column_stack([images, boxes]).astype(np.float32)
    agree("MaxRoiPool", x, numbered, pooled_shape=[2, 4], spatial_scale=0.75, opset=16)


@pytest.mark.parametrize("seed", SEEDS)
def test_non_max_suppression(seed):
    rng = np.random.default_rng(seed)
    count = [300, 1, 9000, 7][seed % 4]
    scores = rng.integers(0, 20, (2, 3, count)).astype(np.float32)  # with ties
    limits = np.array([pick(rng, 0, 4, 2**62)]), np.float32([rng.random()])
    least = pick(rng, None, np.float32([9]), np.float32([99]))
    agree(
        "NonMaxSuppression",
        random_boxes(rng, 2, count),
        scores,
        *limits,
        least,
        center_point_box=seed % 2,
    )


@pytest.mark.parametrize("candidates", [0, 9, 128, 129])
def test_suppression_of_few_candidates_among_many_boxes(rng, candidates):
    scores = np.zeros((1, 2, 500), np.float32)
    for row in scores[0]:
        row[rng.choice(500, candidates, replace=False)] = rng.integers(1, 30, candidates)
    limits = np.array([500]), np.float32([0.3]), np.float32([0.5])
    agree("NonMaxSuppression", random_boxes(rng, 1, 500), scores, *limits)


@pytest.mark.parametrize("count", [2, 17, 32])
def test_suppression_of_few_boxes_in_many_classes(rng, count):
    scores = rng.integers(-3, 9, (2, 20, count)).astype(np.float32)
    for most, least in [(50, np.float32([0])), (3, None)]:
        limits = np.array([most]), np.float32([0.1]), least
        agree("NonMaxSuppression", random_boxes(rng, 2, count), scores, *limits)


@pytest.mark.parametrize("channels", [1, 19])
def test_few_boxes_in_a_large_image(rng, channels):
    boxes = np.float32([[3, 2, 20.5, 30], [35, 30, 41, 41], [-2, -2, 5, 6]])
    how = {"output_height": 2, "output_width": 3, "sampling_ratio": 2, "opset": 16}
    x, images = normal(rng, 2, channels, 37, 40), np.array([1, 1, 0])
    agree("RoiAlign", x, boxes, images, tolerance=1e-4, **how)


def test_suppression_that_needs_several_rounds_of_candidates(rng):
    boxes = random_boxes(rng, 1, 40)[:, rng.integers(40, size=3000)]  # most repeat a better one
    limits = np.array([39]), np.float32([0.9]), np.float32([-9])
    agree("NonMaxSuppression", boxes, normal(rng, 1, 2, 3000), *limits)


IMAGE = np.zeros((1, 1, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("Resize", [None, np.float32([1, 1, 0, 1])], {}, "scales must be positive"),
        ("Resize", [None, np.float32([1, 1, np.nan, 1])], {}, "scales must be positive"),
        ("Resize", [None, np.float32([2, 2])], {}, "either 4 scales or 4 sizes"),
        ("Resize", [None, None, np.array([1, 1, -2, 2])], {}, "cannot be resized"),
        ("Resize", [None, np.float32([1] * 4)], {"mode": "area"}, 'mode is "area"'),
        ("GridSample", [np.zeros((1, 2, 2, 3), "f")], {}, "a coordinate for each"),
        ("RoiAlign", [np.zeros((1, 4), "f"), np.array([1])], {}, "in image 1"),
        ("RoiAlign", [np.float32([[0, 0, 1e30, 1]]), np.array([0])], {}, "too large"),
        ("MaxRoiPool", [np.float32([[-1, 0, 0, 1, 1]])], {"pooled_shape": [1, 1]}, "image -1"),
    ],
)
def test_refusals(operator, inputs, attributes, message):
    with pytest.raises(lw.LanewiseError, match=message):
        run(operator, IMAGE, *inputs, **attributes)
