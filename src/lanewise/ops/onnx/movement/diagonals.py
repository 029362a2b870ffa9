"""Operators that tell the elements of a matrix apart by their diagonal."""

from lanewise.dtypes import INT64, from_onnx
from lanewise.graph import known
from lanewise.graph.compute import elementwise, iota
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, where
from lanewise.ops.checks import expect
from lanewise.ops.registry import operator


def _rows_and_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    return iota(x.shape[-2]).unsqueeze(1), iota(x.shape[-1])


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    expect(x.rank >= 2, f"it needs matrices, but got {x}")
    k = k or known.constant(0, INT64)
    expect(k.dtype is INT64 and k.size == 1, f"k must be one int64, but it is {k}")

    def kept(value: Value, row: Value, column: Value, diagonal: Value) -> Value:
        return where(column - row >= diagonal if upper else column - row <= diagonal, value, 0)

    return elementwise(kept, x, *_rows_and_columns(x), k.permute([]))


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    expect(x.rank == 2, f"it needs a matrix, but got {x}")
    chosen = from_onnx(dtype) if dtype else x.dtype
    return elementwise(lambda row, column: column - row == k, *_rows_and_columns(x), dtype=chosen)
