"""Unpacks and checks a TFLite or Circle file. Circle's schema is TFLite's with a few additions."""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from circle_schema.v0_10 import circle

from lanewise.dtypes import BY_NAME, INT8, Array
from lanewise.errors import InvalidModelError, LimitError, UnsupportedError, printable, quote
from lanewise.model.constants import Constant
from lanewise.model.tensor_spec import TensorSpec

_VERSIONS = (0, 3)  # Circle's and TFLite's
_MOST_RANK = 32
_NEWER_TFLITE_TYPES = {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
_TYPES = "float16 float32 float64 bool int4 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_ENUMS = {
    "fusedActivationFunction": "ActivationFunctionType",
    "mode": "MirrorPadMode",
    "padding": "Padding",
    "quantizedBiasType": "TensorType",
    "weightsFormat": "FullyConnectedOptionsWeightsFormat",
}
_RENAMED = {"fusedActivationFunction": "activation"}
# These repeat what the tensors say, or choose between kernels that Lanewise does not tell apart.
_IGNORED_OPTIONS = {
    *("inDataType", "outDataType", "outputType", "outType", "valuesCount", "num", "numSplits"),
    *("depthMultiplier", "asymmetricQuantizeInputs", "potScaleInt16", "validateIndices"),
}


@dataclass(frozen=True, eq=False)
class FileTensor:
    name: str
    declared: TensorSpec
    signature: tuple[int, ...]  # the shape, with -1 where it may change
    value: Constant | None
    is_variable: bool


@dataclass(frozen=True, eq=False)
class FileOperator:
    name: str
    inputs: tuple[int, ...]  # -1 if left out
    outputs: tuple[int, ...]
    options: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: list[FileTensor]
    operators: list[FileOperator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Signature:
    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(frozen=True, eq=False)
class File:
    format: str
    description: str
    subgraphs: list[Subgraph]
    signatures: dict[str, Signature]


@cache
def _names(enum: str) -> dict[int, str]:
    members = vars(getattr(getattr(circle, enum), enum))
    return {value: name for name, value in members.items() if isinstance(value, int)}


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _numbers(vector: Array | None) -> tuple[Any, ...]:
    return () if vector is None else tuple(vector.tolist())


def check_index(index: int, items: Sequence[object], what: str) -> int:
    if not 0 <= index < len(items):
        raise InvalidModelError(f"{what} {index} is out of range: there are {len(items)}")
    return index


def _operator_name(code: Any) -> str:
    # Old files only have the one-byte field. Circle's own operators count down from -1.
    fields = code.builtinCode, code.deprecatedBuiltinCode
    number = min(fields) if min(fields) < 0 else max(fields)
    name = _names("BuiltinOperator").get(number, f"BUILTIN_{number}")
    return f"CUSTOM {quote(_text(code.customCode))}" if name == "CUSTOM" else name


def _options(table: Any) -> dict[str, Any]:
    options = {}
    for field, value in vars(table).items() if table else ():
        if field in _ENUMS:
            value = _names(_ENUMS[field]).get(value, str(value))
        elif isinstance(value, np.ndarray):
            value = _numbers(value)
        elif isinstance(value, bytes):
            value = _text(value)
        if field not in _IGNORED_OPTIONS and value is not None:
            options[_RENAMED.get(field) or re.sub("([A-Z])", r"_\1", field).lower()] = value
    return options


def _unpack_int4(data: Array, shape: tuple[int, ...]) -> Array:
    pairs = np.stack([data << 4, data], -1).view(np.int8) >> 4
    return pairs.reshape(-1)[: math.prod(shape)].reshape(shape)


class _Unpacker:
    def __init__(self, content: bytes, model: Any) -> None:
        self._content, self._buffers = content, model.buffers or []
        self._operators = [_operator_name(code) for code in model.operatorCodes or ()]

    def _bytes(self, index: int, label: str) -> Array | None:
        if index == 0:  # reserved for tensors without data
            return None
        buffer = self._buffers[check_index(index, self._buffers, f"{label}: buffer")]
        if buffer.offset <= 1:
            return buffer.data if buffer.data is not None and buffer.data.size else None
        if buffer.offset + buffer.size > len(self._content):  # large models keep data at the end
            raise InvalidModelError(f"{label}: its data lies past the end of the truncated file")
        return np.frombuffer(self._content, np.uint8, buffer.size, buffer.offset)

    def _value(self, tensor: Any, kind: str, shape: tuple[int, ...], label: str) -> Constant | None:
        data = self._bytes(tensor.buffer, label)
        if data is None or kind == "resource":
            return None
        dtype, count = BY_NAME[kind], math.prod(shape)
        needed = (count + 1) // 2 if kind == "int4" else count * dtype.itemsize
        if data.size != needed:
            raise InvalidModelError(
                f"{label}: {kind}{list(shape)} takes {needed} bytes, but its buffer has {data.size}"
            )
        key = f"buffer{tensor.buffer}:{kind}{shape}"
        if kind == "int4":
            return Constant(key, INT8, shape, partial(_unpack_int4, data, shape))
        array = data != 0 if kind == "bool" else data.view(dtype.numpy)
        return Constant(key, dtype, shape, array.reshape(shape))

    def _tensor(self, index: int, tensor: Any) -> FileTensor:
        name, shape, quantization = _text(tensor.name), _numbers(tensor.shape), tensor.quantization
        label = f"tensor {index} {quote(name)}"
        kind = (_names("TensorType") | _NEWER_TFLITE_TYPES).get(tensor.type, f"{tensor.type}")
        kind = kind.lower()
        if kind not in (*_TYPES.split(), "resource"):
            raise UnsupportedError(f"{label}: the type {kind.upper()} is not supported")
        if tensor.sparsity:
            raise UnsupportedError(f"{label}: sparse tensors are not supported")
        if quantization and quantization.detailsType:
            raise UnsupportedError(f"{label}: block and custom quantization are not supported")
        if min(shape, default=0) < 0:
            raise InvalidModelError(f"{label}: its shape {list(shape)} has a negative dimension")
        if len(shape) > _MOST_RANK:
            raise LimitError(f"{label}: its rank is {len(shape)}, but the limit is {_MOST_RANK}")
        declared = TensorSpec("int8" if kind == "int4" else kind, shape)
        if quantization and (scales := _numbers(quantization.scale)):
            zero_points = _numbers(quantization.zeroPoint) or (0,)
            if len(zero_points) not in (1, len(scales)):
                raise InvalidModelError(
                    f"{label}: it has {len(scales)} scales, but {len(zero_points)} zero points"
                )
            declared = TensorSpec(
                *declared[:2], scales, zero_points, quantization.quantizedDimension
            )
        signature = _numbers(tensor.shapeSignature)
        value = self._value(tensor, kind, shape, label)
        signature = signature if len(signature) == len(shape) else shape
        return FileTensor(name, declared, signature, value, bool(tensor.isVariable))

    def subgraph(self, graph: Any) -> Subgraph:
        tensors = [self._tensor(*item) for item in enumerate(graph.tensors or ())]

        def indices(vector: Array | None, user: str, absent: int | None = None) -> tuple[int, ...]:
            return tuple(
                index if index == absent else check_index(index, tensors, f"{user}: tensor")
                for index in _numbers(vector)
            )

        operators = []
        for number, item in enumerate(graph.operators or ()):
            code = check_index(item.opcodeIndex, self._operators, f"operator {number}: code")
            name = self._operators[code]
            user = f"operator {number} ({printable(name)})"
            inputs, outputs = indices(item.inputs, user, absent=-1), indices(item.outputs, user)
            operators.append(FileOperator(name, inputs, outputs, _options(item.builtinOptions)))
        ports = indices(graph.inputs, "the inputs"), indices(graph.outputs, "the outputs")
        return Subgraph(tensors, operators, *ports)


def _signature(definition: Any, subgraphs: Sequence[Subgraph]) -> Signature:
    label = f"signature {quote(_text(definition.signatureKey))}"
    graph = subgraphs[check_index(definition.subgraphIndex, subgraphs, f"{label}: subgraph")]
    inputs, outputs = (
        {
            _text(port.name): check_index(port.tensorIndex, graph.tensors, f"{label}: tensor")
            for port in ports or ()
        }
        for ports in (definition.inputs, definition.outputs)
    )
    return Signature(definition.subgraphIndex, inputs, outputs)


def unpack(content: bytes, format_name: str) -> File:
    try:
        model = circle.Model.ModelT.InitFromPackedBuf(content, 0)  # type: ignore[no-untyped-call]
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):
        raise InvalidModelError(f"this {format_name} file is truncated or damaged") from None
    if model.version not in _VERSIONS:
        raise UnsupportedError(f"schema version {model.version} is not supported")
    if not model.subgraphs:
        raise InvalidModelError(f"this {format_name} file has no graph")
    subgraphs = list(map(_Unpacker(content, model).subgraph, model.subgraphs))
    signatures = {
        _text(definition.signatureKey): _signature(definition, subgraphs)
        for definition in model.signatureDefs or ()
    }
    return File(format_name, _text(model.description), subgraphs, signatures)
