"""Normalisations, losses and onnxruntime's fused operators."""

import numpy as np
import pytest
from support.helpers import evaluate
from support.single_node import agree, channels_last, normal, run

import lanewise as lw
from lanewise.ops.onnx.reductions.normalization import group_normalization


@pytest.mark.parametrize("shape", [(2, 6, 17), (3, 6, 5, 9)])
def test_normalisations(shape, rng):
    x, (scale, bias, mean) = normal(rng, *shape), normal(rng, 3, 6)
    agree("BatchNormalization", x, scale, bias, mean, abs(mean))
    agree("BatchNormalization", x, scale, bias, mean, abs(mean), training_mode=1, outputs=3)
    agree("InstanceNormalization", x, scale, bias)
    agree("GroupNormalization", x, scale, bias, num_groups=3)
    agree("LpNormalization", x, axis=1, p=1)
    agree("MeanVarianceNormalization", x, axes=[0, 2])
    last = evaluate(lambda *t: group_normalization(*t, num_groups=2), channels_last(x), scale, bias)
    np.testing.assert_allclose(
        last, run("GroupNormalization", x, scale, bias, num_groups=2)[0], atol=1e-5
    )


@pytest.mark.parametrize("beta", [0.75, 0.6])
def test_local_response(beta, rng):
    agree("LRN", normal(rng, 2, 7, 4, 5), size=5, alpha=0.3, beta=beta, opset=13)


def test_norms_neither_overflow_nor_divide_by_zero():
    (got,) = run("LpNormalization", np.float32([[3e30, 4e30], [3e-30, 4e-30], [0, 0]]))
    np.testing.assert_allclose(got, [[0.6, 0.8], [0.6, 0.8], [0, 0]], 1e-6)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_losses(reduction, rng):
    scores, labels, weights = normal(rng, 4, 7, 5), rng.integers(-1, 7, (4, 5)), abs(normal(rng, 7))
    agree(
        "SoftmaxCrossEntropyLoss",
        scores,
        labels,
        weights,
        ignore_index=-1,
        reduction=reduction,
        outputs=2,
    )
    for wrong, message in [(-1, "negative"), (7, "out of range")]:
        with pytest.raises(lw.InvalidInputError, match=message):
            run("NegativeLogLikelihoodLoss", scores, np.full((4, 5), wrong), reduction=reduction)


@pytest.mark.parametrize(
    ("name", "shapes", "attributes"),
    [
        ("Gelu", [(3, 20)], {}),
        ("BiasGelu", [(3, 20), (20,)], {}),
        ("FastGelu", [(3, 20), (20,)], {}),
        ("QuickGelu", [(3, 20)], {"alpha": 1.3}),
        ("FusedMatMul", [(2, 5, 4), (2, 6, 5)], {"transA": 1, "transB": 1, "alpha": 0.3}),
        ("FusedMatMul", [(4, 2, 5), (6, 2, 5)], {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ("FusedGemm", [(4, 5), (5, 6), (6,)], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
        ("FusedConv", [(1, 3, 6, 6), (4, 3, 3, 3), (4,), (1, 4, 4, 4)], {"activation": "Relu"}),
        (
            "FusedConv",
            [(1, 3, 6), (4, 3, 3)],
            {"activation": "Clip", "activation_params": [0.0, 0.5]},
        ),
        ("SkipLayerNormalization", [(2, 3, 20), (3, 20), (20,), (20,), (20,)], {}),
        ("SkipSimplifiedLayerNormalization", [(2, 3, 20), (2, 3, 20), (20,)], {"epsilon": 0.1}),
    ],
)
def test_fused_operators(name, shapes, attributes, rng):
    agree(f"com.microsoft.{name}", *(normal(rng, *shape) for shape in shapes), **attributes)


def test_normalisations_give_their_sums(rng):
    x, skip = normal(rng, 2, 2, 3, 20)
    *_, summed = run("com.microsoft.SkipLayerNormalization", x, skip, x[0, 0], outputs=4)
    np.testing.assert_array_equal(summed, x + skip)
    agree("SimplifiedLayerNormalization", x, skip[0, 0])
    tokens, mask = rng.integers(0, 2, (2, 5), np.int32), np.int32([[1] * 5, [1, 1, 0, 0, 0]])
    tables, affine = normal(rng, 3, 6, 20), normal(rng, 2, 20)
    agree(
        "com.microsoft.EmbedLayerNormalization",
        tokens,
        1 - tokens,
        *tables,
        *affine,
        mask,
        outputs=3,
        fixed=range(2, 7),
    )


def test_each_row_is_multiplied_by_its_group(rng):
    x, weights, groups = normal(rng, 23, 9), normal(rng, 5, 9, 85), rng.integers(0, 4, (23, 2))
    (got,) = run("GroupedMatMul", x, weights, groups, opset=29)
    np.testing.assert_allclose(
        got, np.einsum("mk,mskn->msn", x.astype(float), weights[groups]), atol=1e-5
    )
    with pytest.raises(lw.InvalidInputError, match="group index is negative"):
        run("GroupedMatMul", x, weights, groups - 1, opset=29)


def test_unpooling_puts_the_winners_back(rng):
    x, window = normal(rng, 2, 3, 6, 8), {"kernel_shape": [2, 2], "strides": [2, 2]}
    agree("MaxUnpool", *run("MaxPool", x, outputs=2, **window), **window)


def test_stash_type_only_matters_to_the_statistics(rng):
    x, scale = normal(rng, 2, 9), normal(rng, 9)
    agree("LayerNormalization", x, scale, stash_type=0)
    with pytest.raises(lw.InvalidInputError, match="stash_type 0"):
        run("LayerNormalization", x, scale, stash_type=0, outputs=3)
