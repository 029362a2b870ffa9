"""Checks what a caller feeds against what the model declares."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lanewise.dtypes import STRING, Array, DType
from lanewise.errors import InvalidInputError, printable, quote
from lanewise.model import strings
from lanewise.model.graph import Port
from lanewise.runtime.function import as_native


def shape_text(shape: Sequence[int | str | None]) -> str:
    return printable(f"[{', '.join('?' if size is None else str(size) for size in shape)}]")


def _from_python(value: Any, dtype: DType, name: str) -> Array:
    """Numbers and nested lists take the model's dtype. Only floats may be rounded on the way."""
    try:
        given = np.asarray(value)
        array = np.asarray(value, dtype.numpy) if given.dtype.kind in "biuf" else given
    except (ValueError, OverflowError) as error:
        raise InvalidInputError(f"{name} is not an array of {dtype}: {error}") from None
    return array if dtype.is_float or np.array_equal(array, given) else given


def _broken_rule(declared: Sequence[int | str | None], shape: Sequence[int], name: str) -> str:
    if len(declared) != len(shape):
        return f"{name} must have rank {len(declared)}, but it has rank {len(shape)}"
    for axis, (wanted, size) in enumerate(zip(declared, shape, strict=True)):
        if isinstance(wanted, int) and wanted != size:
            return f"axis {axis} of {name} must have length {wanted}, but it has {size}"
    return ""


def encoded(port: Port, value: Any, name: str = "") -> Array:
    """The codes of an input's strings."""
    try:
        return strings.encode(value)
    except InvalidInputError as error:
        raise InvalidInputError(f"{name or f'input {quote(port.name)}'}: {error}") from None


def _tensor(port: Port, value: Any, name: str) -> Array:
    if port.dtype is STRING and getattr(value, "dtype", None) != STRING.numpy:
        array = encoded(port, value, name)
    elif port.dtype is not None and type(value) in (list, tuple, int, float, bool):
        array = _from_python(value, port.dtype, name)
    else:
        array = np.asarray(value)
    # A dtype's name leaves out the byte order, but takes microseconds to make.
    if port.dtype and array.dtype != port.dtype.numpy and array.dtype.name != port.dtype.name:
        given = array.dtype.name if array.dtype != object or array.ndim else type(value).__name__
        raise InvalidInputError(f"{name} must be {port.dtype}, but it is {given}")
    if port.shape == () and array.size == 1:  # clients pass a scalar as [n], as onnxruntime allows
        array = array.reshape(())
    if port.shape is not None and (rule := _broken_rule(port.shape, array.shape, name)):
        shapes = f"its shape is {shape_text(array.shape)}, the model's {shape_text(port.shape)}"
        raise InvalidInputError(f"{rule}: {shapes}")
    # A copy costs less than planning the model again for each new pattern of strides.
    return np.require(as_native(array), requirements="C")


def _item(port: Port, containers: Sequence[str], value: Any, name: str) -> Any:
    if not containers:
        return _tensor(port, value, name)
    if containers[0] == "optional":
        return None if value is None else _item(port, containers[1:], value, name)
    if not isinstance(value, list | tuple):
        raise InvalidInputError(f"{name} must be a list, but it is {type(value).__name__}")
    return [_item(port, containers[1:], v, f"item {n} of {name}") for n, v in enumerate(value)]


def checked(ports: Sequence[Port], values: Sequence[Any]) -> list[Any]:
    """Arrays that native code accepts, with lists for sequences and None for absent optionals."""
    pairs = zip(ports, values, strict=True)
    return [_item(p, p.containers, value, f"input {quote(p.name)}") for p, value in pairs]
