"""Operators that look values up. Strings are looked up by their codes, in a kernel."""

from collections.abc import Sequence

import numpy as np

from lanewise.dtypes import FLOAT32, FLOAT64, INT32, INT64, STRING, UINT64, Array, from_onnx
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise
from lanewise.graph.operands import Operand, merged, result, source
from lanewise.graph.plan import defer, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import is_nan, where
from lanewise.kernels import search
from lanewise.model.constants import Constant
from lanewise.ops.checks import expect, numeric
from lanewise.ops.ml.intervals import keys_of
from lanewise.ops.onnx.elementwise.casts import convert
from lanewise.ops.registry import operator


def _as_keys(listed_keys: Array) -> Array:
    if listed_keys.dtype.kind == "f":
        return keys_of(listed_keys.astype(np.float64))
    return listed_keys.astype(np.uint64)


def _sorted_keys(keys: Array) -> Array:
    return np.sort(_as_keys(keys))


def _sorted_values(keys: Array, values: Array, default: Array) -> Array:
    return np.concatenate([default, values[np.argsort(_as_keys(keys), stable=True)]])


def _as_numbers(x: Tensor) -> Tensor:
    return x.view(INT64) if x.dtype is STRING else x


def _lower(x: Operand, tables: tuple[Tensor, ...], out: Operand, refusal: str) -> None:
    x, out = merged((x, out))
    launch(search.translate, x, *tables, out, refusal)


def _looked_up(
    x: Tensor, keys: Tensor, values: Tensor, default: Tensor, *, refusal: str = ""
) -> Tensor:
    """The value of each element's key, or of the last of several equal ones."""
    expect(x.dtype.kind == keys.dtype.kind, f"its keys are {keys.dtype}, but it got {x}")
    expect(keys.size and keys.shape == values.shape, f"it has the keys {keys} for {values}")
    fits = default.shape == (1,) and default.dtype.kind == values.dtype.kind
    expect(fits, f"its default {default} does not fit its values {values}")
    dtype, count = values.dtype, int(keys.size)
    x, keys, values, default = map(_as_numbers, (x, keys, values, cast(default, dtype)))
    if x.dtype.is_float:
        x = elementwise(search.key_of, cast(x, FLOAT64), dtype=UINT64)
    table = known.derive(_sorted_keys, UINT64, (count,), keys)
    heap = known.derive(search.as_heap, UINT64, (1 << count.bit_length(),), table)
    found = known.derive(_sorted_values, values.dtype, (count + 1,), keys, values, default)
    out = empty(dtype, x.shape)
    defer(_lower, source(x), (heap, table, found), result(_as_numbers(out)), refusal)
    return out


@operator("ai.onnx.ml.LabelEncoder")
def label_encoder(x: Tensor, *, keys: Constant, values: Constant, default: Constant) -> Tensor:
    return _looked_up(x, *map(known.from_constant, (keys, values, default)))


@operator("ai.onnx.ml.CategoryMapper")
def category_mapper(
    x: Tensor,
    *,
    texts: Constant,
    numbers: Constant,
    default_text: Constant,
    default_number: Constant,
) -> Tensor:
    """It goes either way, by the type of its input."""
    if x.dtype is STRING:
        return label_encoder(x, keys=texts, values=numbers, default=default_number)
    return label_encoder(x, keys=numbers, values=texts, default=default_text)


@operator("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(x: Tensor, *, cats: Constant, zeros: int = 1) -> Tensor:
    if x.dtype is not STRING and numeric(x).is_float:
        # NaN is no category; converted as it is, it would be 0.
        x = elementwise(
            lambda v: where(is_nan(v), INT64.lowest, v.astype(INT64, saturate=True)), x, dtype=INT64
        )
    numbers = known.constant(np.arange(cats.shape[0]), INT32)
    refusal = "" if zeros else "the value at flat index {} is not among its categories"
    keys, unknown = known.from_constant(cats), known.constant([-1], INT32)
    found = _looked_up(x, keys, numbers, unknown, refusal=refusal)
    return elementwise(
        lambda a, b: (a == b).astype(FLOAT32), found.unsqueeze(-1), numbers, dtype=FLOAT32
    )


# `session.maps` turns maps into tensors and back, which leaves these little to do.


@operator("ai.onnx.ml.ZipMap")
def zip_map(x: Tensor, *, classlabels: Sequence[int | str]) -> Tensor:
    expect(x.dtype is FLOAT32 and x.rank in (1, 2), f"it needs rows of float32, but got {x}")
    expect(x.shape[-1] == len(classlabels), f"it has {len(classlabels)} labels for {x}")
    return x if x.rank == 2 else x.unsqueeze(0)


@operator("ai.onnx.ml.DictVectorizer")
def dict_vectorizer(row: Tensor, *, vocabulary: Sequence[int | str]) -> Tensor:
    return row


@operator("ai.onnx.ml.CastMap")
def cast_map(row: Tensor, *, to: int, map_form: str = "DENSE", max_map: int = 1) -> Tensor:
    return convert(row, from_onnx(to))
