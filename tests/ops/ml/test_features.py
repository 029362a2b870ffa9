"""Scalers, encoders and their like, against onnxruntime and Python's own dicts."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.single_node import agree, run

import lanewise as lw

ML = "ai.onnx.ml."


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_scaler(rng, dtype):
    x = (rng.normal(size=(7, 3)) * 9).astype(dtype)
    agree(ML + "Scaler", x, offset=[1.0, -2.0, 0.5], scale=[2.0, 0.1, -1.0])


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer_leaves_a_row_of_zeros(rng, norm):
    x = rng.normal(size=(9, 5)).astype(np.float32)
    x[3] = 0
    agree(ML + "Normalizer", x, norm=norm)


def test_imputer_and_binarizer():
    x = np.float32([[np.nan, 1, -1], [0.5, np.nan, np.inf]])
    agree(ML + "Imputer", x, imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=np.nan)
    agree(ML + "Imputer", np.int64([[1, -1]]), imputed_value_int64s=[5], replaced_value_int64=-1)
    assert run(ML + "Binarizer", x, threshold=0.5)[0].tolist() == [[0, 1, 0], [0, 0, 1]]
    assert run(ML + "Binarizer", np.int32([-1, 0, 1]), threshold=-0.5)[0].tolist() == [0, 1, 1]
    with pytest.raises(lw.InvalidInputError, match="has 2 entries, but needs 1 or 3"):
        run(ML + "Imputer", x, imputed_value_floats=[7.0, 8.0])


def test_choosing_and_joining_columns(rng):
    x = rng.normal(size=(4, 6)).astype(np.float32)
    agree(ML + "ArrayFeatureExtractor", x, np.int64([[5, 0], [0, 2]]))
    agree(ML + "ArrayFeatureExtractor", x[0], np.int64([3]))
    agree(ML + "FeatureVectorizer", x, x[:, :2], x, inputdimensions=[6, 3, 1], gives=1)
    with pytest.raises(lw.InvalidInputError, match="index 6 is out of range"):
        run(ML + "ArrayFeatureExtractor", x, np.int64([1, 6]))


@pytest.mark.parametrize("count", [1, 7, 300])
def test_label_encoder_is_a_dict(rng, count):
    pool = np.int64([-(2**63), 2**63 - 1, -1, 0, *rng.integers(-200, 200, 200)])
    keys, x = rng.choice(pool[:count], count).tolist(), np.stack([pool, pool[::-1]])[:, 1:]
    (got,) = run(ML + "LabelEncoder", x, keys_int64s=keys, values_int64s=list(range(count)))
    table = {key: number for number, key in enumerate(keys)}
    assert got.tolist() == [[table.get(key, -1) for key in row] for row in x.tolist()]


def test_label_encoder_on_floats_and_strings():
    x = np.float32([0, -0.0, -np.nan, 2.5, np.inf, 1])
    keys, values = [np.nan, 0.0, 2.5, np.inf], ["missing", "zero", "", "é"]
    (got,) = run(ML + "LabelEncoder", x, keys_floats=keys, values_strings=values)
    assert got.tolist() == ["zero", "zero", "missing", "", "é", "_Unused"]
    tensors = {"values_tensor": np.int16([1, 2, 3, 4]), "default_tensor": np.int16([9])}
    tensors = {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    (back,) = run(ML + "LabelEncoder", got, keys_strings=values, **tensors)
    np.testing.assert_array_equal(back, np.int16([2, 2, 1, 3, 4, 9]), strict=True)
    with pytest.raises(lw.InvalidInputError, match="its keys are string"):
        run(ML + "LabelEncoder", x, keys_strings=values, **tensors)


def test_category_mapper_goes_both_ways():
    lists = {"cats_strings": ["a", "b"], "cats_int64s": [10, 20], "default_string": "?"}
    (numbers,) = run(ML + "CategoryMapper", np.array(["b", "c", "a"], object), **lists)
    assert numbers.tolist() == [20, -1, 10]
    assert run(ML + "CategoryMapper", numbers, **lists)[0].tolist() == ["b", "?", "a"]


def test_one_hot_encoder():
    texts = np.array([["b"], ["z"], ["a"]], object)
    agree(ML + "OneHotEncoder", texts, cats_strings=["a", "b", "c"])
    (got,) = run(ML + "OneHotEncoder", np.float32([4.7, np.nan, 0, 1e30]), cats_int64s=[0, 4])
    assert got.tolist() == [[0, 1], [0, 0], [1, 0], [0, 0]]
    agree(ML + "OneHotEncoder", np.int64([3, 5, 3]), cats_int64s=[5, 3], zeros=0)
    with pytest.raises(lw.InvalidInputError, match="index 1 is not among its categories"):
        run(ML + "OneHotEncoder", texts, cats_strings=["a", "b"], zeros=0)
    codes = np.arange(120).reshape(3, 40)
    with pytest.raises(lw.InvalidInputError, match="index 99 is"):
        run(ML + "OneHotEncoder", codes, cats_int64s=[n for n in range(120) if n != 99], zeros=0)
