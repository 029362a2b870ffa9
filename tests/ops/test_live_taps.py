"""Dilated convolutions leave out the products that lie in the padding, and nothing else."""

import numpy as np
import pytest
from support.helpers import function
from support.single_node import codes, normal, pick
from support.sums import convolved

from lanewise.graph.known import constant
from lanewise.ops.convolution import conv, conv_integer


def drawn(rng):
    rank, group = pick(rng, 1, 2, 2), pick(rng, 1, 1, 2)
    depth, maps = pick(rng, (64, 5), (64, 16), (3, 8), (1, 1))
    kernel = [pick(rng, 2, 3, 3, 5) for _ in range(rank)]
    dilations = [pick(rng, 7, 6, 12) for _ in range(rank)]
    halves = [((k - 1) * d + 1) // 2 for k, d in zip(kernel, dilations, strict=True)]
    attributes = {
        "group": group,
        "dilations": dilations,
        "strides": [pick(rng, 1, 1, 2, 3) for _ in range(rank)],
        "pads": [half + pick(rng, 0, 0, 2) for half in halves * 2],
    }
    return (maps * group, depth, *kernel), attributes


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 16))]
)
def test_drawn_layers_are_exact_as_their_images_grow_and_shrink(seed):
    rng = np.random.default_rng(seed)
    shape, attributes = drawn(rng)
    w = codes(rng, np.int8, *shape)
    if seed % 2:
        zeros = np.int8(-7), np.int8(3)
        layer = function(lambda x: conv_integer(x, *map(constant, (w, *zeros)), **attributes))
    else:
        zeros = 0, 0
        layer = function(lambda x: conv(x, constant(w.astype(np.float32)), **attributes))
    for sides in ((5, 8), (2, 3), (14, 7)):
        x = codes(rng, np.int8, 2, shape[1] * attributes["group"], *sides[: len(shape) - 2]) // 4
        (got,) = layer.call(x if seed % 2 else x.astype(np.float32))
        wanted = convolved(x.astype(int) - zeros[0], w.astype(int) - zeros[1], **attributes)
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(("side", "dilation", "live"), [(4, 24, 4), (16, 12, 24)])
def test_only_live_products_are_computed(rng, side, dilation, live):
    w, how = normal(rng, 16, 64, 3, 3), {"dilations": [dilation] * 2, "pads": [dilation] * 4}
    layer = function(lambda x: conv(x, constant(w), **how), specialise=True)
    layer.call(normal(rng, 1, 64, side, side))
    program = layer.programs[0].program
    flops = sum(program.slots[step.flops] for step in program.steps)
    assert flops == 2 * 16 * 64 * live**2


def test_a_large_image_does_not_take_the_pieces_of_a_small_one(rng):
    w, steps = normal(rng, 16, 256, 5, 1), []
    how = {"dilations": [3, 1], "pads": [6, 0, 6, 0]}
    layer = function(lambda x: conv(x, constant(w), **how), specialise=True)
    for height in (8, 100):
        layer.call(normal(rng, 1, 256, height, 40))
        steps.append(len(layer.programs[0].program.steps))
    assert steps[1] < steps[0]


def test_an_infinite_weight_in_the_padding_still_gives_nan(rng):
    w = normal(rng, 16, 64, 3)
    w[2, 5, 0] = np.inf
    layer = function(lambda x: conv(x, constant(w), dilations=[24], pads=[24, 24]))
    (got,) = layer.call(normal(rng, 1, 64, 4))
    assert np.isnan(got).all(axis=2).nonzero()[1].tolist() == [2]
