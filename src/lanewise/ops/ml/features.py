"""Operators that scale, fill, choose and join columns of numbers."""

import math

from lanewise.dtypes import FLOAT32, FLOAT64
from lanewise.graph import known
from lanewise.graph.compute import cast, concatenate, elementwise, reshape
from lanewise.graph.dims import product
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, is_nan, maths, where
from lanewise.kernels.rows import folds
from lanewise.model.constants import Constant
from lanewise.ops.attributes import one_of
from lanewise.ops.checks import expect, numeric
from lanewise.ops.ml.scores import as_rows, listed
from lanewise.ops.onnx.movement.gathers import gather
from lanewise.ops.onnx.reductions.reduce import fold_axes
from lanewise.ops.registry import operator


def _for_features(x: Tensor, values: Constant, name: str) -> Tensor:
    """One value for all features, or one for each."""
    if values.shape == (1,):
        return known.from_constant(values).select(0, 0)
    return listed(values, name, 1, int(x.shape[-1]) if x.rank else 1)


@operator("ai.onnx.ml.Scaler")
def scaler(x: Tensor, *, offset: Constant | None = None, scale: Constant | None = None) -> Tensor:
    dtype = FLOAT64 if numeric(x) is FLOAT64 else FLOAT32
    subtracted = _for_features(x, offset, "offset") if offset else known.constant(0, dtype)
    factor = _for_features(x, scale, "scale") if scale else known.constant(1, dtype)
    operands = (cast(tensor, dtype) for tensor in (x, subtracted, factor))
    return cast(elementwise(lambda v, centre, by: (v - centre) * by, *operands), FLOAT32)


@operator("ai.onnx.ml.Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    one_of("norm", norm, ("MAX", "L1", "L2"))
    rows = as_rows(x)
    if rows.is_empty:
        return cast(x, FLOAT32)
    if norm == "L2":
        sizes = fold_axes(
            rows, [1], folds.SUM, rows.dtype, before=lambda v: v * v, after=maths.sqrt
        )
    elif norm == "L1":
        sizes = fold_axes(rows, [1], folds.SUM, rows.dtype, before=abs)
    else:
        sizes = fold_axes(rows, [1], folds.LARGEST, rows.dtype)
    out = elementwise(lambda v, size: where(size == 0, v, v / size), rows, sizes)
    return reshape(cast(out, FLOAT32), x.shape)


@operator("ai.onnx.ml.Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    real = x if numeric(x).is_float else cast(x, FLOAT64)
    return cast(elementwise(lambda v: (v > threshold).astype(v.dtype), real), x.dtype)


@operator("ai.onnx.ml.Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value: Constant,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    fits = numeric(x).is_float == imputed_value.dtype.is_float
    expect(fits, f"its imputed values are {imputed_value.dtype}, but it got {x}")
    replaced = replaced_value_float if x.dtype.is_float else replaced_value_int64
    if x.dtype.is_integer and not x.dtype.lowest <= replaced <= x.dtype.largest:
        return x

    def impute(v: Value, imputed: Value) -> Value:
        return where(is_nan(v) if math.isnan(replaced) else v == replaced, imputed, v)

    values = _for_features(x, imputed_value, "its list of imputed values")
    return elementwise(impute, x, cast(values, x.dtype))


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    chosen = gather(x, reshape(indices, (indices.size,)), axis=-1)
    return chosen.unsqueeze(0) if x.rank == 1 else chosen


@operator("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Constant) -> Tensor:
    """Each input is cut to its number of columns, or filled up with zeros."""
    widths = known.array(listed(inputdimensions, "inputdimensions", len(inputs))).tolist()
    parts = []
    for x, width in zip(inputs, widths, strict=True):
        expect(x.rank and width >= 0, f"it cannot take {width} columns from {x}")
        rows = as_rows(x if x.rank == 1 else reshape(x, (x.shape[0], product(x.shape[1:]))))
        given = min(width, int(rows.shape[1]))
        parts.append(cast(rows.slice(1, 0, given), FLOAT32))
        parts.append(known.constant(0, FLOAT32).broadcast_to((rows.shape[0], width - given)))
    return concatenate(parts, 1)
