"""Reads the schema's tables, so that no field goes unnoticed.

Each field is honoured, refused by name, or listed here with the reason why it changes no meaning.
Circle's bindings serve both formats. Fields that they lack are found in the tables themselves.
"""

import re
import struct
from functools import cache
from typing import Any

import flatbuffers
import numpy as np
from circle_schema.v0_10 import circle
from flatbuffers import flexbuffers

from lanewise.dtypes import Array

IGNORED = {
    # What the tensors say too.
    *("inDataType", "outDataType", "valuesCount", "num", "numSplits", "depthMultiplier"),
    *("keyDtype", "valueDtype", "hasRank", "mutatingVariableInputs"),
    # How LiteRT's own kernels round, where TFLite Micro's or the real result count here.
    *("asymmetricQuantizeInputs", "potScaleInt16", "intermediates"),
    # What only tools read. An operator's version tells which kernels can run it.
    *("min", "max", "version", "debugMetadataIndex", "metadataBuffer"),
    # Indices are always checked. There is one format, and variants are refused by their type.
    *("validateIndices", "customOptionsFormat", "variantTensors"),
}
# What TFLite has added, by table and slot.
NEWER = {
    ("Tensor", 10): "external_buffer",
    ("BlockwiseQuantization", 3): "block_shape",
    ("FullyConnectedOptions", 5): "quant_spec",
}
_NEWER_TYPES = {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
_TFLITE_DETAILS = {1: "CustomQuantization", 2: "BlockwiseQuantization", 3: "MultiAxisQuantization"}
_ENUMS = {
    "fusedActivationFunction": "ActivationFunctionType",
    "kernelType": "LSTMKernelType",
    "mode": "MirrorPadMode",
    "padding": "Padding",
    "weightsFormat": "FullyConnectedOptionsWeightsFormat",
    **dict.fromkeys(("quantizedBiasType", "outputType", "outType", "idxOutType"), "TensorType"),
}
_RENAMED = {"fusedActivationFunction": "activation"}
# What the bindings raise on a damaged file.
DAMAGE = (struct.error, IndexError, TypeError, ValueError, OverflowError)


@cache
def _members(enum: str) -> dict[int, str]:
    members = vars(getattr(getattr(circle, enum), enum))
    named = {value: name for name, value in members.items() if isinstance(value, int)}
    return named | _NEWER_TYPES if enum == "TensorType" else named


def name_of(enum: str, value: int) -> str:
    return _members(enum).get(value, str(value))


def details_name(code: int, format_name: str) -> str:
    """The two formats number the kinds of quantization differently."""
    if format_name == "tflite":
        return _TFLITE_DETAILS.get(code, str(code))
    return name_of("QuantizationDetails", code)


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def numbers(vector: Array | None) -> tuple[Any, ...]:
    return () if vector is None else tuple(vector.tolist())


def scalar_at(table: flatbuffers.Table, slot: int, kind: Any) -> int:
    return int(table.GetSlot(4 + 2 * slot, 0, kind))


def vector_at(table: flatbuffers.Table, slot: int) -> tuple[int, ...]:
    offset = table.Offset(4 + 2 * slot)
    kind = flatbuffers.number_types.Int32Flags
    return numbers(table.GetVectorAsNumpy(kind, offset) if offset else None)


@cache
def _slots(kind: str) -> int:
    builder = flatbuffers.Builder(0)
    getattr(circle, kind).Start(builder)
    return len(builder.current_vtable)


def newer_fields(table: flatbuffers.Table, kind: str) -> list[str]:
    """The fields that a table has beyond those that the bindings know."""
    vtable = table.Pos - struct.unpack_from("<i", table.Bytes, table.Pos)[0]
    count = struct.unpack_from("<H", table.Bytes, vtable)[0] // 2 - 2
    present = (slot for slot in range(_slots(kind), count) if table.Offset(4 + 2 * slot))
    return [NEWER.get((kind, slot), f"field {slot} of {kind}") for slot in present]


def operator_name(code: Any) -> str:
    # Old files only have the one-byte field. Circle's own operators count down from -1.
    fields = code.builtinCode, code.deprecatedBuiltinCode
    number = min(fields) if min(fields) < 0 else max(fields)
    return _members("BuiltinOperator").get(number, f"BUILTIN_{number}")


def attribute_name(field: str) -> str:
    return _RENAMED.get(field) or re.sub("([A-Z])", r"_\1", field).lower()


def options(table: Any) -> dict[str, Any]:
    attributes = {}
    for field, value in vars(table).items() if table else ():
        if field in _ENUMS:
            value = name_of(_ENUMS[field], value)
        elif isinstance(value, np.ndarray):
            value = numbers(value)
        elif isinstance(value, bytes):
            value = text(value)
        # FAKE_QUANT's range shares its names with that of a tensor.
        if (field not in IGNORED or field in ("min", "max")) and value is not None:
            attributes[attribute_name(field)] = value
    return attributes


def custom_options(name: str, raw: bytes) -> dict[str, Any]:
    """The numbers in a FlexBuffers map. Anything else is left for the operator to refuse."""
    if name == "Convolution2DTransposeBias" and len(raw) in (12, 16):  # a C structure
        padding, width, height, *rest = np.frombuffer(raw, "<i4").tolist()
        return {
            "padding": name_of("Padding", padding - 1),
            "stride_w": width,
            "stride_h": height,
            "activation": name_of("ActivationFunctionType", sum(rest)),
        }
    try:
        entries = flexbuffers.GetRoot(raw).AsMap if raw else None
        keys = [key.AsKey for key in entries.Keys] if entries and len(entries) < 64 else []
        values = {key: entries[key] for key in keys}  # type: ignore[index]
        return {k: v.Value if v.IsNumeric or v.IsBool else "?" for k, v in values.items()}
    except (*DAMAGE, KeyError):
        return {"custom_options": "?"}
