"""Checks that many operators make."""

from lanewise.dtypes import DType
from lanewise.errors import InvalidInputError
from lanewise.graph.tensor import Tensor


def expect(condition: object, message: str) -> None:
    if not condition:
        raise InvalidInputError(message)


def same_dtype(*tensors: Tensor | None) -> DType:
    """The one dtype of the tensors that are present."""
    present = [tensor for tensor in tensors if tensor is not None]
    if any(tensor.dtype is not present[0].dtype for tensor in present):
        raise InvalidInputError(f"{' and '.join(map(str, present))} must have the same dtype")
    return present[0].dtype


def floating(*tensors: Tensor | None) -> DType:
    """The one floating-point dtype of the tensors that are present."""
    dtype = same_dtype(*tensors)
    expect(dtype.is_float, f"it needs floating-point values, but got {dtype}")
    return dtype


def numeric(*tensors: Tensor | None) -> DType:
    dtype = same_dtype(*tensors)
    expect(dtype.is_float or dtype.is_integer, f"it needs numbers, but got {dtype}")
    return dtype


def integral(*tensors: Tensor | None) -> DType:
    dtype = same_dtype(*tensors)
    expect(dtype.is_integer, f"it needs integers, but got {dtype}")
    return dtype
