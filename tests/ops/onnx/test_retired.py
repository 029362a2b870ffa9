"""The experimental operators of old models, against onnxruntime."""

import numpy as np
import pytest
from support.single_node import agree, normal, run

import lanewise as lw


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("Affine", {"alpha": 0.5, "beta": -2.0}),
        ("Scale", {"scale": 3.0}),
        ("ScaledTanh", {"alpha": 1.5, "beta": 0.5}),
        ("ParametricSoftplus", {"alpha": 1.5, "beta": -40.0}),
        ("ImageScaler", {"scale": 0.25, "bias": [1.0, -2.0, 3.0]}),
        ("MeanVarianceNormalization", {"across_channels": 1, "normalize_variance": 1}),
        ("MeanVarianceNormalization", {"across_channels": 0, "normalize_variance": 0}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [2, 4]}),
    ],
)
def test_on_images(operator, attributes, rng):
    agree(operator, normal(rng, 2, 3, 5, 7), opset=8, **attributes)


def test_dynamic_slice(rng):
    agree("DynamicSlice", normal(rng, 5, 7), *np.array([[1, -3], [99, -1], [1, 0]]), opset=9)


@pytest.mark.parametrize(
    ("operator", "attributes", "message"),
    [
        ("ImageScaler", {"bias": [1.0, 2.0]}, "each channel"),
        ("Crop", {"border": [4, 0, 4, 0]}, "does not fit axis 3"),
        ("Crop", {"border": [0, 1, 0, 0], "scale": [5, 7]}, "does not fit axis 2"),
        ("Crop", {"border": [-1, 0, 0, 0]}, "from 0 up"),
    ],
)
def test_what_does_not_fit_is_refused(operator, attributes, message, rng):
    with pytest.raises(lw.InvalidInputError, match=message):
        run(operator, normal(rng, 2, 3, 5, 7), opset=8, **attributes)
