"""Element types, described without importing ml_dtypes until an array needs it."""

from __future__ import annotations

import importlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from lanewise.errors import UnsupportedError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

BY_NAME: dict[str, DType] = {}


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. Types under 8 bits take one byte each, as in NumPy."""

    name: str
    kind: Literal["bool", "int", "uint", "float", "address", "string"]
    bits: int
    mantissa_bits: int = 0
    # Which codes are not numbers: as in IEEE 754, all ones only, negative zero only, or none.
    specials: Literal["ieee", "ones", "zero", "none"] = "ieee"

    def __post_init__(self) -> None:
        BY_NAME[self.name] = self

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def itemsize(self) -> int:
        return (self.bits + 7) // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def compute(self) -> DType:
        """The type that holds this one's values inside a kernel."""
        if self.is_float and self.bits < 32:
            return FLOAT32
        if self.is_integer and self.bits < 8:
            return integer(8, signed=self.kind == "int")
        return self

    @property
    def exponent_bias(self) -> int:
        return (1 << (self.bits - self.mantissa_bits - 2)) - (self.specials != "zero")

    @property
    def largest(self) -> int | float:
        """The largest finite value."""
        if not self.is_float:
            return (1 << (self.bits - (self.kind == "int"))) - 1
        if self is FLOAT8_E8M0:
            return 2.0**127
        reserved = {"ieee": 1 << self.mantissa_bits, "ones": 1}.get(self.specials, 0)
        exponent, fraction = divmod((1 << (self.bits - 1)) - 1 - reserved, 1 << self.mantissa_bits)
        return math.ldexp(1 + fraction / (1 << self.mantissa_bits), exponent - self.exponent_bias)

    @property
    def lowest(self) -> int | float:
        """The lowest finite value."""
        if self.is_float:
            return -self.largest
        return -self.largest - 1 if self.kind == "int" else 0

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self in (STRING, UNROUNDED):
            return np.dtype([(self.name, f"i{self.itemsize}")])
        if self.compute is not self and self is not FLOAT16:
            importlib.import_module("ml_dtypes")  # registers the names with NumPy
        return np.dtype(self.name)


BOOL = DType("bool", "bool", 1)
INT2, INT4, INT8, INT16, INT32, INT64 = (DType(f"int{n}", "int", n) for n in (2, 4, 8, 16, 32, 64))
UINT2, UINT4, UINT8, UINT16, UINT32, UINT64 = (
    DType(f"uint{n}", "uint", n) for n in (2, 4, 8, 16, 32, 64)
)
FLOAT64 = DType("float64", "float", 64, 52)
FLOAT32 = DType("float32", "float", 32, 23)
FLOAT16 = DType("float16", "float", 16, 10)
BFLOAT16 = DType("bfloat16", "float", 16, 7)
FLOAT8_E5M2 = DType("float8_e5m2", "float", 8, 2)
FLOAT8_E5M2FNUZ = DType("float8_e5m2fnuz", "float", 8, 2, "zero")
FLOAT8_E4M3FN = DType("float8_e4m3fn", "float", 8, 3, "ones")
FLOAT8_E4M3FNUZ = DType("float8_e4m3fnuz", "float", 8, 3, "zero")
FLOAT8_E8M0 = DType("float8_e8m0fnu", "float", 8, 0, "ones")
FLOAT6_E2M3 = DType("float6_e2m3fn", "float", 6, 3, "none")
FLOAT6_E3M2 = DType("float6_e3m2fn", "float", 6, 2, "none")
FLOAT4_E2M1 = DType("float4_e2m1fn", "float", 4, 1, "none")
ADDRESS = DType("address", "address", 64)
# An elementwise function that reads a tensor of this type gets its address.
TABLE = DType("table", "address", 8)

# A string is held as a 64-bit code; see `model.strings`.
STRING = DType("string", "string", 64)

# A float16 value that is still held as float32, on its way from one block to another.
UNROUNDED = DType("unrounded", "float", 32, 23)

# fmt: off
_ONNX_CODES = (
    None, FLOAT32, UINT8, INT8, UINT16, INT16, INT32, INT64, STRING, BOOL, FLOAT16, FLOAT64, UINT32,
    UINT64, None, None, BFLOAT16, FLOAT8_E4M3FN, FLOAT8_E4M3FNUZ, FLOAT8_E5M2, FLOAT8_E5M2FNUZ,
    UINT4, INT4, FLOAT4_E2M1, FLOAT8_E8M0, UINT2, INT2, FLOAT6_E2M3, FLOAT6_E3M2,
)
# fmt: on
BY_ONNX_CODE = {code: dtype for code, dtype in enumerate(_ONNX_CODES) if dtype}


def from_onnx(code: int) -> DType:
    """The dtype that an attribute such as `to` names by its number in `TensorProto.DataType`."""
    if code not in BY_ONNX_CODE:
        name = {14: "complex64", 15: "complex128"}.get(code, code)
        raise UnsupportedError(f"the element type {name} is not supported")
    return BY_ONNX_CODE[code]


def integer(bits: int, *, signed: bool = True) -> DType:
    return BY_NAME[f"{'' if signed else 'u'}int{bits}"]


def from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.name not in BY_NAME:
        for marked in (STRING, UNROUNDED):
            if dtype == marked.numpy:
                return marked
        raise UnsupportedError(f"arrays of dtype {dtype.name} are not supported")
    return BY_NAME[dtype.name]
