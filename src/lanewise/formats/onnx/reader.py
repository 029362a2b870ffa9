"""Reads ONNX files: resolves names, orders nodes and inlines the model's own functions."""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, Message

from lanewise.dtypes import STRING, Array, from_onnx
from lanewise.errors import InvalidModelError, LimitError, UnsupportedError, printable, quote
from lanewise.formats.external import Folder
from lanewise.formats.onnx import ml, opsets, tensors
from lanewise.formats.onnx.messages import protos
from lanewise.model import strings
from lanewise.model.constants import Constant
from lanewise.model.graph import Graph, Model, Node, Port
from lanewise.model.limits import MOST_NESTING

MOST_EXPANDED_NODES = 200_000  # that function calls may add to a model

_NOT_A_MODEL = "this is not an ONNX, TFLite or Circle model"
_SMALL_TENSOR = 64  # elements; equal tensors up to this size are one constant
_LITERALS = {"value_float": np.float32, "value_int": np.int64}
# The field that holds an attribute's value, by the number of its type.
_VALUE_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 11: "sparse_tensor", 13: "tp"}
_LIST_FIELDS = {6: "floats", 7: "ints", 8: "strings", 9: "tensors", 10: "graphs"}


def parse(content: bytes) -> protos.ModelProto:
    """The first half of reading. Let go of `content` before the second, to spare memory."""
    try:
        proto: protos.ModelProto = protos.ModelProto.FromString(content)
    except DecodeError:
        raise InvalidModelError(_NOT_A_MODEL) from None
    if not proto.HasField("graph") or not proto.opset_import:
        raise InvalidModelError(_NOT_A_MODEL)
    return proto


def convert(proto: protos.ModelProto, folder: Folder) -> Model:
    texts: dict[int, str] = {}
    reader = _Reader(proto, folder)
    with strings.table(texts):
        graph = reader.graph(proto.graph, _Scope(_opsets(proto.opset_import)))
    metadata = {
        "producer_name": proto.producer_name,
        "graph_name": proto.graph.name,
        "graph_description": proto.graph.doc_string,
        "domain": proto.domain,
        "description": proto.doc_string,
        "version": proto.model_version,
        "custom_metadata_map": {_text(p.key): _text(p.value) for p in proto.metadata_props},
        "denotations": {_text(i.name): found for i in proto.graph.input if (found := _denoted(i))},
    }
    metadata = {key: _text(v) if isinstance(v, bytes) else v for key, v in metadata.items()}
    dtypes = [port.dtype for port in graph.inputs] + [c.dtype for c in reader.constants.values()]
    casts = [node.attributes.get("to") for node in graph.all_nodes()]
    has_strings = texts or STRING in dtypes or protos.TensorProto.STRING in casts
    overridable = tuple(reader.overridable.values())
    return Model(graph, reader.constants, overridable, metadata, texts if has_strings else None)


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _opsets(imports: Iterable[protos.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(item.domain): item.version for item in imports}


def port_of(info: protos.ValueInfoProto, name: str) -> Port:
    declared, containers = info.type, []
    while (kind := declared.WhichOneof("value")) in ("optional_type", "sequence_type"):
        containers.append(kind.removesuffix("_type"))
        declared = getattr(declared, kind).elem_type
    if kind == "map_type" and declared.map_type.value_type.HasField("tensor_type"):
        values = from_onnx(declared.map_type.value_type.tensor_type.elem_type)
        return Port(name, values, None, (*containers, "map"), from_onnx(declared.map_type.key_type))
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"{quote(name)} has a {kind}, which is not supported")
    tensor = declared.tensor_type
    dims = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else _text(d.dim_param) or None
        for d in tensor.shape.dim
    )
    dtype = from_onnx(tensor.elem_type) if tensor.elem_type else None
    return Port(name, dtype, tuple(dims) if tensor.HasField("shape") else None, tuple(containers))


def _denoted(info: protos.ValueInfoProto) -> list[tuple[int, str]]:
    """The axes that say what they mean, such as "DATA_BATCH"."""
    dims = enumerate(info.type.tensor_type.shape.dim)
    return [(axis, _text(dim.denotation)) for axis, dim in dims if dim.denotation]


def _value(attribute: protos.AttributeProto) -> Any:
    if attribute.ref_attr_name:
        return None
    if field := _LIST_FIELDS.get(attribute.type):
        return list(getattr(attribute, field))
    field = _VALUE_FIELDS.get(attribute.type)
    return field and getattr(attribute, field)


def _initializers(graph: protos.GraphProto) -> list[tuple[str, Any]]:
    sparse = [(tensor.values.name, tensor) for tensor in graph.sparse_initializer]
    return [(tensor.name, tensor) for tensor in graph.initializer] + sparse


def _definitions(graph: protos.GraphProto) -> set[str]:
    named = [info.name for info in graph.input] + [name for name, _ in _initializers(graph)]
    return {*named, *(name for node in graph.node for name in node.output)}


def _uses(node: protos.NodeProto) -> Iterator[str]:
    """The names that a node and its subgraphs take from around it."""
    yield from filter(None, node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = _definitions(graph)
        used = [name for inner in graph.node for name in _uses(inner)]
        yield from (name for name in (*used, *(i.name for i in graph.output)) if name not in own)


def _in_order(nodes: Sequence[protos.NodeProto]) -> Sequence[protos.NodeProto]:
    """The standard asks for sorted nodes, but graph editors often append theirs at the end."""
    makers = {name: position for position, node in enumerate(nodes) for name in node.output}
    needs = {p: [makers[n] for n in _uses(node) if n in makers] for p, node in enumerate(nodes)}
    if all(earlier < position for position, before in needs.items() for earlier in before):
        return nodes
    try:
        return [nodes[position] for position in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise InvalidModelError(f"{_label(nodes[error.args[1][0]])} depends on itself") from None


def _label(node: protos.NodeProto) -> str:
    name = node.name or next(iter(node.output), "")
    return f"{printable(_text(node.op_type)[:200])} node {quote(name)}"


@dataclass(frozen=True)
class _Scope:
    """What a graph's or a function's nodes can refer to."""

    opsets: Mapping[str, int]
    names: ChainMap[str, str] = field(default_factory=ChainMap)  # the file's, to unique ones
    attributes: _Attributes = field(default_factory=dict)  # of the function call around it
    depth: int = 0
    in_function: bool = False

    def inner(self) -> _Scope:
        if self.depth >= MOST_NESTING:
            raise LimitError(f"subgraphs and function calls nest more than {MOST_NESTING} deep")
        return replace(self, names=self.names.new_child(), depth=self.depth + 1)

    def use(self, name: str, user: str) -> str:
        if name and name not in self.names:
            raise InvalidModelError(f"{user} uses {quote(name)}, which nothing defines")
        return self.names.get(name, "")


# Each comes with the scope that it was written in, which a subgraph's names belong to.
_Attributes = Mapping[str, tuple[protos.AttributeProto, _Scope]]


class _Reader:
    def __init__(self, proto: protos.ModelProto, folder: Folder) -> None:
        self.constants: dict[str, Constant] = {}
        self.overridable: dict[str, Port] = {}
        self._folder = folder
        self._can_override = proto.ir_version >= 4  # before, every initializer had to be an input
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in proto.functions}
        self._taken = set(map(_text, _definitions(proto.graph)))  # these keep their names
        self._tensors = self._expanded = 0

    def _define(self, name: str, scope: _Scope) -> str:
        """A name that no other value of the model has."""
        if not name:
            return ""
        if name in scope.names.maps[0]:
            raise InvalidModelError(f"{quote(name)} is defined twice")
        unique = _text(name)
        while scope.depth and unique in self._taken:
            unique += f"~{len(self._taken)}"
        self._taken.add(unique)
        scope.names[name] = unique
        return unique

    def _constant(self, array: Array) -> Constant:
        self._tensors += 1
        return Constant.of(array, f"tensor{self._tensors}" if array.size > _SMALL_TENSOR else "")

    def graph(self, proto: protos.GraphProto, scope: _Scope) -> Graph:
        ports = [port_of(info, self._define(info.name, scope)) for info in proto.input]
        for name, tensor in _initializers(proto):
            unique = scope.names.maps[0].get(name) or self._define(name, scope)
            self.constants[unique] = self._constant(
                tensors.initializer(unique, tensor, self._folder)
            )
        inputs = tuple(port for port in ports if port.name not in self.constants)
        if not scope.depth:
            if untyped := [port.name for port in inputs if port.dtype is None or not port.name]:
                raise InvalidModelError(f"input {quote(untyped[0])} has no name or no type")
            if self._can_override:
                self.overridable = {p.name: p for p in ports if p.name in self.constants}
        nodes = self._nodes(proto.node, scope)
        outputs = tuple(port_of(info, scope.use(info.name, "an output")) for info in proto.output)
        graph = Graph(inputs, outputs, tuple(nodes))
        ml.check(graph, is_outermost=not scope.depth)
        return graph

    def _subgraph(self, proto: protos.GraphProto, scope: _Scope) -> tuple[Graph, list[str]]:
        """The graph, and the values from around it that it uses."""
        graph = self.graph(proto, scope.inner())
        outer = graph.outer_names()
        return graph, [n for n in outer if n not in self.constants or n in self.overridable]

    def _nodes(self, protos: Sequence[protos.NodeProto], scope: _Scope) -> list[Node]:
        self._expanded += len(protos) * scope.in_function
        if self._expanded > MOST_EXPANDED_NODES:
            raise LimitError(f"the model's functions expand to over {MOST_EXPANDED_NODES:,} nodes")
        return [node for proto in _in_order(protos) for node in self._node(proto, scope)]

    def _node(self, proto: protos.NodeProto, scope: _Scope) -> list[Node]:
        label, domain, name = _label(proto), _domain(proto.domain), _text(proto.op_type)
        inputs = [scope.use(used, label) for used in proto.input]
        given = {
            _text(a.name): scope.attributes[a.ref_attr_name] if a.ref_attr_name else (a, scope)
            for a in proto.attribute
            if not a.ref_attr_name or a.ref_attr_name in scope.attributes
        }
        if function := self._functions.get((domain, name, proto.overload)):
            return self._call(function, proto, inputs, given, scope)
        if scope.in_function:
            self._folder.unpack(proto.ByteSize() + sum(a.ByteSize() for a, _ in given.values()))
        if not domain and domain not in scope.opsets:
            raise InvalidModelError(f"{label} needs an opset for ai.onnx, but the model has none")
        types = {key: attribute.type for key, (attribute, _) in given.items()}
        opsets.check(proto, types, domain, scope.opsets.get(domain, 1), label)
        attributes, captured = self._attributes(given, scope, label, inlined=name == "If")
        while inputs and not inputs[-1] and not (captured and name == "Loop"):
            inputs.pop()
        outputs = tuple(self._define(output, scope) for output in proto.output)
        if domain == ml.DOMAIN:
            name, attributes = ml.updated(name, attributes, self._constant, label)
        if domain:
            name = f"{domain}.{name}"
        elif name == "Constant":
            self.constants[outputs[0]] = self._literal(attributes, label)
            return []
        else:
            name, attributes = opsets.updated(name, attributes, scope.opsets[""])
        if name == "If":
            _check_branches(attributes, inputs, len(outputs), label)
        return [Node(name, (*inputs, *captured), outputs, attributes, label)]

    def _attributes(
        self, given: _Attributes, user: _Scope, label: str, *, inlined: bool
    ) -> tuple[dict[str, Any], list[str]]:
        """Their values, and all that the subgraphs among them use from around them."""
        values: dict[str, Any] = {}
        captured: dict[str, None] = {}
        for name, (attribute, scope) in given.items():
            value = _value(attribute)
            if isinstance(value, protos.GraphProto):
                here = replace(scope, depth=user.depth, in_function=user.in_function)
                values[name], used = self._subgraph(value, here)
                captured |= dict.fromkeys(used)
            elif isinstance(value, protos.TensorProto | protos.SparseTensorProto):
                values[name] = self._constant(tensors.to_array(value, self._folder))
            elif isinstance(value, list) and not (value and isinstance(value[0], Message)):
                are_texts = value and isinstance(value[0], bytes)
                values[name] = tuple(map(_text, value) if are_texts else value)
            elif isinstance(value, bytes | int | float):
                values[name] = _text(value) if isinstance(value, bytes) else value
            elif not isinstance(value, protos.TypeProto):  # an empty Optional needs no type here
                raise InvalidModelError(f"{label}: attribute {quote(name)} has no usable value")
        for name, value in values.items():
            if isinstance(value, Graph) and not inlined:
                inputs = (*value.inputs, *map(Port, captured))
                values[name] = replace(value, inputs=inputs, captures=len(captured))
        return values, list(captured)

    def _literal(self, attributes: Mapping[str, Any], label: str) -> Constant:
        if len(attributes) != 1:
            raise InvalidModelError(f"{label} must have one value, but has {list(attributes)}")
        ((form, value),) = attributes.items()
        if isinstance(value, Constant):
            return value
        if dtype := _LITERALS.get(form.removesuffix("s")):
            return self._constant(np.array(value, dtype))
        return self._constant(strings.encode(value, lasting=True))

    def _call(
        self,
        function: protos.FunctionProto,
        call: protos.NodeProto,
        inputs: Sequence[str],
        given: _Attributes,
        caller: _Scope,
    ) -> list[Node]:
        label = _label(call)
        if len(inputs) > len(function.input) or len(call.output) > len(function.output):
            raise InvalidModelError(f"{label} has more inputs or outputs than its function")
        arguments = dict.fromkeys(function.input, "") | dict(
            zip(function.input, inputs, strict=False)
        )
        opsets = {**caller.opsets, **_opsets(function.opset_import)}
        scope = _Scope(opsets, ChainMap(arguments), {}, caller.inner().depth, in_function=True)
        defaults = {a.name: (a, scope) for a in function.attribute_proto}
        scope = replace(scope, attributes={**defaults, **given})
        nodes = self._nodes(function.node, scope)
        for result, name in zip(function.output, call.output, strict=False):
            ends = (scope.use(result, label),), (self._define(name, caller),)
            nodes.append(Node("Identity", *ends, {}, label))
        return nodes


def _check_branches(
    attributes: Mapping[str, Any], inputs: Sequence[str], outputs: int, label: str
) -> None:
    branches = [attributes.get(name) for name in ("then_branch", "else_branch")]
    if not inputs or not all(b and not b.inputs and len(b.outputs) == outputs for b in branches):
        raise InvalidModelError(
            f"{label} needs a condition, and two branches with no inputs and {outputs} outputs"
        )
