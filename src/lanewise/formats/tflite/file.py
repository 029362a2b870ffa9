"""Unpacks and checks a TFLite or Circle file. Circle's schema is TFLite's with a few additions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from circle_schema.v0_10 import circle
from flatbuffers import number_types

from lanewise.dtypes import Array
from lanewise.errors import (
    InvalidModelError,
    LanewiseError,
    LimitError,
    UnsupportedError,
    printable,
    quote,
)
from lanewise.formats.tflite import buffers, schema
from lanewise.formats.tflite.schema import name_of, numbers, text
from lanewise.model import strings
from lanewise.model.constants import Constant
from lanewise.model.limits import MOST_RANK
from lanewise.model.tensor_spec import Blocks, TensorSpec

_VERSIONS = (0, 3)  # Circle's and TFLite's
_TYPES = {
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "complex64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "string", "resource", *buffers.PACKED),
}


@dataclass(frozen=True, eq=False)
class FileTensor:
    name: str
    spec: TensorSpec
    signature: tuple[int, ...]  # the shape, with -1 where it may change
    value: Constant | None
    is_variable: bool
    sparsity: buffers.Sparsity = field(default_factory=dict)
    lacks: tuple[str, ...] = ()  # what Lanewise would need to use it; it then only keeps a place


@dataclass(frozen=True, eq=False)
class FileOperator:
    name: str
    inputs: tuple[int, ...]  # -1 if left out
    outputs: tuple[int, ...]
    options: dict[str, Any]
    lacks: tuple[str, ...] = ()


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
    strings: dict[int, str] | None  # as in `Model`


def check_index(index: int, items: Sequence[object], what: str) -> int:
    if not 0 <= index < len(items):
        raise InvalidModelError(f"{what} {index} is out of range: there are {len(items)}")
    return index


class _Unpacker:
    """Each method takes a table twice: as the bindings unpack it, and as it lies in the file."""

    def __init__(self, content: bytes, model: Any, format_name: str) -> None:
        self._content, self._buffers, self._format = content, model.buffers or [], format_name
        self._codes = model.operatorCodes or ()
        if any(text(item.name) == "COMPRESSION_METADATA" for item in model.metadata or ()):
            raise UnsupportedError("weights that COMPRESSION_METADATA describes are not supported")

    def _bytes(self, data: Array | None, offset: int, size: int) -> Array | None:
        """Large models keep data after their tables."""
        if offset <= 1:
            return data if data is not None and data.size else None
        if offset + size > len(self._content):
            raise InvalidModelError("its data lies past the end of the truncated file")
        return np.frombuffer(self._content, np.uint8, size, offset)

    def _data(self, index: int) -> Array | None:
        if index == 0:  # reserved for tensors without data
            return None
        buffer = self._buffers[check_index(index, self._buffers, "buffer")]
        return self._bytes(buffer.data, buffer.offset, buffer.size)

    def _details(self, tensor: Any) -> str:
        code = tensor.quantization.detailsType if tensor.quantization else 0
        return schema.details_name(code, self._format) if code else ""

    def _lacks(self, tensor: Any, raw: Any, kind: str, is_constant: bool) -> list[str]:
        lacks = schema.newer_fields(raw._tab, "Tensor")
        if kind not in _TYPES:
            lacks.append(f"the type {kind.upper()}")
        if self._format == "circle" and tensor.compressionType:
            lacks.append(f"compression_type {name_of('CompressionType', tensor.compressionType)}")
        if self._format == "tflite" and schema.scalar_at(raw._tab, 10, number_types.Uint32Flags):
            lacks.append(schema.NEWER["Tensor", 10])
        if tensor.quantization:
            lacks += schema.newer_fields(raw.Quantization()._tab, "QuantizationParameters")
        if (details := self._details(tensor)) not in ("", "BlockwiseQuantization"):
            lacks.append(details)
        elif details and kind not in ("int8", "uint8", *buffers.PACKED):
            lacks.append(f"{details} of {kind.upper()}")
        if not (lacks or is_constant) and (kind in buffers.PACKED or details or tensor.sparsity):
            form = details or ("sparsity" if tensor.sparsity else f"the type {kind.upper()}")
            lacks.append(f"{form} outside a constant")
        return lacks

    def _tensor(self, tensor: Any, raw: Any, key: str) -> FileTensor:
        shape, quantization = numbers(tensor.shape), tensor.quantization
        kind, data = name_of("TensorType", tensor.type).lower(), self._data(tensor.buffer)
        if min(shape, default=0) < 0:
            raise InvalidModelError(f"its shape {list(shape)} has a negative dimension")
        if len(shape) > MOST_RANK:
            raise LimitError(f"its rank is {len(shape)}, but the limit is {MOST_RANK}")
        sparsity = buffers.sparsity_of(tensor.sparsity) if tensor.sparsity else {}
        if lacks := self._lacks(tensor, raw, kind, data is not None or bool(sparsity)):
            spec, nothing = TensorSpec("uint8", shape), Constant.of(np.zeros((), np.uint8))
            return FileTensor(text(tensor.name), spec, shape, nothing, False, lacks=(*lacks,))
        spec = TensorSpec(buffers.PACKED[kind][0] if kind in buffers.PACKED else kind, shape)
        if (
            quantization
            and not quantization.detailsType
            and (scales := numbers(quantization.scale))
        ):
            zeros = numbers(quantization.zeroPoint) or (0,)
            if len(zeros) not in (1, len(scales)):
                raise InvalidModelError(
                    f"it has {len(scales)} scales, but {len(zeros)} zero points"
                )
            spec = TensorSpec(spec.dtype, shape, scales, zeros, quantization.quantizedDimension)
        value = None
        if (data is not None or sparsity) and kind != "resource":
            key = key if sparsity else f"buffer{tensor.buffer}:{kind}{shape}"
            data = np.zeros(0, np.uint8) if data is None else data
            value = buffers.constant(key, data, kind, spec, sparsity)
        signature = numbers(tensor.shapeSignature)
        signature = signature if len(signature) == len(shape) else shape
        is_variable = bool(tensor.isVariable)
        return FileTensor(text(tensor.name), spec, signature, value, is_variable, sparsity)

    def _in_blocks(self, own: FileTensor, raw: Any, tensors: Sequence[FileTensor]) -> FileTensor:
        """Its scales and zero points are other tensors."""
        table, details = raw.Quantization().Details(), circle.BlockwiseQuantization
        if table is None:
            raise InvalidModelError("its blocks are not described")
        blocks, shape = details.BlockwiseQuantization(), own.spec.shape
        blocks.Init(table.Bytes, table.Pos)  # type: ignore[no-untyped-call]
        found: Any = details.BlockwiseQuantizationT.InitFromObj(blocks)  # type: ignore[no-untyped-call]
        block = schema.vector_at(table, 3) or (*[1] * (len(shape) - 1), found.blockSize)
        pairs = list(zip(shape, block, strict=False))
        if len(block) != len(shape) or any(size <= 0 or length % size for length, size in pairs):
            raise InvalidModelError(f"blocks of {list(block)} do not fill {list(shape)}")
        count = math.prod(length // size for length, size in pairs)

        def part(index: int, name: str) -> Constant:
            value = tensors[check_index(index, tensors, f"its {name}: tensor")].value
            if value is None or math.prod(value.shape) != count or value.dtype.kind == "string":
                raise InvalidModelError(f"its {name} must be {count} constant numbers")
            return value

        scales = part(found.scales, "scales")
        zeros = None if found.zeroPoints < 0 else part(found.zeroPoints, "zero points")
        kind = name_of("TensorType", raw.Type()).lower()
        bits = buffers.PACKED[kind][1] if kind in buffers.PACKED else own.spec.type.bits
        spec = own.spec._replace(blocks=Blocks(block, scales, zeros, bits))
        lacks = set(schema.newer_fields(table, "BlockwiseQuantization")) - {"block_shape"}
        return replace(own, spec=spec, lacks=tuple(lacks))

    def _operator(self, item: Any, raw: Any, tensors: Sequence[FileTensor]) -> FileOperator:
        code = self._codes[check_index(item.opcodeIndex, self._codes, "code")]
        name, lacks = schema.operator_name(code), schema.newer_fields(raw._tab, "Operator")
        options: dict[str, Any] = {}
        for kind, table, lying in (
            (item.builtinOptionsType, item.builtinOptions, raw.BuiltinOptions),
            (item.builtinOptions2Type, item.builtinOptions2, raw.BuiltinOptions2),
        ):
            options |= schema.options(table)
            if table:
                lacks += schema.newer_fields(lying(), type(table).__name__[:-1])
            elif kind and lying():
                lacks.append(f"options of the unknown type {kind}")
        if name == "CUSTOM":
            where = item.largeCustomOptionsOffset, item.largeCustomOptionsSize
            data, custom = self._bytes(item.customOptions, *where), text(code.customCode)
            name = f"CUSTOM {quote(custom)}"
            options = schema.custom_options(custom, b"" if data is None else data.tobytes())
        inputs = (i if i == -1 else check_index(i, tensors, "tensor") for i in numbers(item.inputs))
        outputs = (check_index(index, tensors, "tensor") for index in numbers(item.outputs))
        return FileOperator(name, tuple(inputs), tuple(outputs), options, tuple(lacks))

    def subgraph(self, number: int, graph: Any, raw: Any) -> Subgraph:
        if self._format == "circle" and schema.scalar_at(raw._tab, 5, number_types.Int8Flags):
            raise UnsupportedError("data_format CHANNELS_FIRST is not supported")
        tensors: list[FileTensor] = []
        operators, label = [], ""
        try:
            for n, tensor in enumerate(graph.tensors or ()):
                label = f"tensor {n} {quote(text(tensor.name))}"
                tensors.append(self._tensor(tensor, raw.Tensors(n), f"tensor{number}.{n}"))
            for n, tensor in enumerate(graph.tensors or ()):
                if self._details(tensor) and not tensors[n].lacks:
                    label = f"tensor {n} {quote(text(tensor.name))}"
                    tensors[n] = self._in_blocks(tensors[n], raw.Tensors(n), tensors)
            for n, item in enumerate(graph.operators or ()):
                label = f"operator {n}"
                operators.append(self._operator(item, raw.Operators(n), tensors))
        except LanewiseError as error:
            raise type(error)(f"{printable(label)}: {error}") from None
        inputs, outputs = (
            tuple(check_index(index, tensors, f"the {side}: tensor") for index in numbers(ports))
            for side, ports in (("inputs", graph.inputs), ("outputs", graph.outputs))
        )
        return Subgraph(tensors, operators, inputs, outputs)


def _signature(definition: Any, subgraphs: Sequence[Subgraph]) -> Signature:
    label = f"signature {quote(text(definition.signatureKey))}"
    graph = subgraphs[check_index(definition.subgraphIndex, subgraphs, f"{label}: subgraph")]
    inputs, outputs = (
        {
            text(port.name): check_index(port.tensorIndex, graph.tensors, f"{label}: tensor")
            for port in ports or ()
        }
        for ports in (definition.inputs, definition.outputs)
    )
    return Signature(definition.subgraphIndex, inputs, outputs)


def unpack(content: bytes, format_name: str) -> File:
    texts: dict[int, str] = {}
    try:
        raw: Any = circle.Model.Model.GetRootAs(content)  # type: ignore[no-untyped-call]
        model = circle.Model.ModelT.InitFromObj(raw)  # type: ignore[no-untyped-call]
        if model.version not in _VERSIONS:
            raise UnsupportedError(f"schema version {model.version} is not supported")
        if not model.subgraphs:
            raise InvalidModelError(f"this {format_name} file has no graph")
        unpacker = _Unpacker(content, model, format_name)
        with strings.table(texts):
            subgraphs = [
                unpacker.subgraph(n, graph, raw.Subgraphs(n))
                for n, graph in enumerate(model.subgraphs)
            ]
    except LanewiseError:
        raise
    except schema.DAMAGE:
        raise InvalidModelError(f"this {format_name} file is truncated or damaged") from None
    signatures = {
        text(definition.signatureKey): _signature(definition, subgraphs)
        for definition in model.signatureDefs or ()
    }
    has_strings = any(t.spec.dtype == "string" for graph in subgraphs for t in graph.tensors)
    description = text(model.description)
    return File(format_name, description, subgraphs, signatures, texts if has_strings else None)
