"""Reads ONNX files."""

from collections import ChainMap
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from lanewise.dtypes import DType, from_numpy
from lanewise.errors import InvalidModelError, UnsupportedError, printable, quote
from lanewise.graph.constants import Constant
from lanewise.graph.model import Graph, Model, Node, Port

_FLATTENING = ("Softmax", "LogSoftmax", "Hardmax")


def read(content: bytes, folder: Path | None) -> Model:
    """`folder` is where external data may lie."""
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        raise InvalidModelError("this is not an ONNX, TFLite or Circle model") from None
    if not proto.HasField("graph") or not proto.opset_import:
        raise InvalidModelError("this is not an ONNX, TFLite or Circle model")
    reader = _Reader(proto, folder)
    graph, _ = reader.graph(proto.graph, ChainMap())
    fed = tuple(port for port in graph.inputs if port.name not in reader.constants)
    overridable = tuple(port for port in graph.inputs if port.name in reader.constants)
    return Model(Graph(fed, graph.outputs, graph.nodes), reader.constants, overridable)


def _dtype(element_type: int) -> DType:
    return from_numpy(helper.tensor_dtype_to_np_dtype(element_type))


def _port(info: onnx.ValueInfoProto, name: str) -> Port:
    tensor = info.type.tensor_type
    dims = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    )
    dtype = _dtype(tensor.elem_type) if tensor.elem_type else None
    return Port(name, dtype, tuple(dims) if tensor.HasField("shape") else None)


class _Reader:
    def __init__(self, proto: onnx.ModelProto, folder: Path | None) -> None:
        self.opsets = {o.domain.replace("ai.onnx", "", 1): o.version for o in proto.opset_import}
        self.folder = folder
        self.constants: dict[str, Constant] = {}
        self._names: set[str] = set()
        self._tensors = 0

    def _define(self, name: str, scope: ChainMap[str, str]) -> str:
        """A name that no other value of the model has."""
        unique = name
        while unique in self._names:
            unique += f"~{len(self._names)}"
        if name:
            self._names.add(unique)
            scope[name] = unique
        return unique

    def _tensor(self, tensor: onnx.TensorProto) -> Constant:
        self._tensors += 1
        return Constant.of(
            numpy_helper.to_array(tensor, str(self.folder)), f"tensor{self._tensors}"
        )

    def graph(self, proto: onnx.GraphProto, outer: ChainMap[str, str]) -> tuple[Graph, list[str]]:
        """The graph, and the values from around it that it uses."""
        scope = outer.new_child()
        inputs = tuple(_port(info, self._define(info.name, scope)) for info in proto.input)
        for tensor in proto.initializer:
            name = scope.maps[0].get(tensor.name) or self._define(tensor.name, scope)
            self.constants[name] = self._tensor(tensor)
        nodes = [node for item in proto.node if (node := self._node(item, scope))]
        outputs = tuple(_port(i, self._use(i.name, scope, "an output")) for i in proto.output)
        used = [name for node in nodes for name in node.inputs] + [port.name for port in outputs]
        local = {"", *scope.maps[0].values()}
        captured = [n for n in dict.fromkeys(used) if n not in local and n not in self.constants]
        return Graph(inputs, outputs, tuple(nodes)), captured

    def _use(self, name: str, scope: ChainMap[str, str], user: str) -> str:
        if name and name not in scope:
            raise InvalidModelError(f"{user} uses {quote(name)}, which nothing before it defines")
        return scope.get(name, "")

    def _node(self, proto: onnx.NodeProto, scope: ChainMap[str, str]) -> Node | None:
        label = (
            f"{printable(proto.op_type)} node {quote(proto.name or next(iter(proto.output), ''))}"
        )
        inputs = [self._use(name, scope, label) for name in proto.input]
        while inputs and not inputs[-1]:
            inputs.pop()
        attributes: dict[str, Any] = {}
        for attribute in proto.attribute:
            value = helper.get_attribute_value(attribute)
            if isinstance(value, onnx.GraphProto):
                value, captured = self.graph(value, scope)
                inputs += captured
            elif isinstance(value, onnx.TensorProto):
                value = self._tensor(value)
            elif isinstance(value, bytes):
                value = value.decode()
            elif isinstance(value, list):
                value = tuple(v.decode() if isinstance(v, bytes) else v for v in value)
            attributes[attribute.name] = value
        outputs = tuple(self._define(name, scope) for name in proto.output)
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        operator = f"{domain}.{proto.op_type}" if domain else proto.op_type
        if operator == "Constant":
            if "value" not in attributes:
                raise UnsupportedError(f"{label}: only the attribute value is supported")
            self.constants[outputs[0]] = attributes["value"]
            return None
        if operator in _FLATTENING and self.opsets.get("", 0) < 13:
            attributes = {"axis": 1, "flatten": True} | attributes
        return Node(operator, tuple(inputs), outputs, attributes, label)
