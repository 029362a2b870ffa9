"""Turns a TFLite or Circle file into a `Model`. State becomes data flow: see `Variable`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from lanewise.dtypes import BOOL, FLOAT32, INT8, INT64
from lanewise.errors import InvalidModelError, LimitError, quote
from lanewise.formats.tflite import conventions
from lanewise.formats.tflite.file import File, FileOperator, FileTensor, Subgraph, check_index
from lanewise.model.constants import Constant
from lanewise.model.graph import Graph, Model, Node, Port, Variable
from lanewise.model.limits import MOST_NESTING
from lanewise.model.tensor_spec import TensorSpec

_MOST_VALUES = 1 << 18  # subgraphs are copied for each use


@dataclass(frozen=True)
class _Handle:
    """A resource tensor: it names a variable."""

    variable: str


@dataclass
class _Block:
    """The nodes of a graph so far, and the name of each assigned variable's latest value."""

    nodes: list[Node] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)

    def refuse(self, name: str, lacks: Iterable[str]) -> None:
        """No operator has such a name, so these are listed along with the unknown ones."""
        self.nodes += [Node(f"tflite.{name} with {lack}", (), (), {}, name) for lack in lacks]

    def bitcast(self, x: str, old: TensorSpec, new: TensorSpec, name: str) -> str:
        attributes = {"takes": (old,), "gives": (new,)}
        self.nodes.append(Node("tflite.BITCAST", (x,), (name,), attributes, quote(name)))
        return name


def _blank(spec: TensorSpec) -> Constant:
    """What a variable holds before it is assigned."""
    dtype = spec.type
    fill = int(np.clip(spec.zero_points[0], -128, 127)) if dtype is INT8 else 0
    make = partial(np.full, spec.shape, fill, dtype.numpy)
    return Constant(f"blank:{dtype}{spec.shape}{fill}", dtype, spec.shape, make)


def _expect(condition: object, label: str, message: str) -> None:
    if not condition:
        raise InvalidModelError(f"{label}: {message}")


class _Reader:
    def __init__(self, file: File) -> None:
        self._file = file
        self.constants: dict[str, Constant] = {}
        self.initial: dict[str, Constant] = {}  # by variable
        self.assigned: dict[str, None] = {}
        self._names: set[str] = {""}
        self._open: list[int] = []
        self._place = ""  # of the operator that is being read
        self._tables: dict[
            _Handle, tuple[Sequence[str | _Handle], Sequence[TensorSpec | None]]
        ] = {}

    def fresh(self, name: str) -> str:
        """A name that no other value has. Those that start with # are kept for variables."""
        unique = name = name.lstrip("#")
        while unique in self._names:
            unique = f"{unique}~{len(self._names)}"
        self._names.add(unique)
        if len(self._names) > _MOST_VALUES:
            raise LimitError(f"the model has more than {_MOST_VALUES} values")
        return unique

    def _constant(self, value: Constant, name: str) -> str:
        name = self.fresh(name)
        self.constants[name] = value
        return name

    def _subgraph(self, index: int) -> Subgraph:
        return self._file.subgraphs[check_index(index, self._file.subgraphs, "subgraph")]

    def inline(
        self, index: int, arguments: Sequence[str | _Handle], block: _Block
    ) -> dict[int, str | _Handle]:
        """Add a subgraph's operators to `block`, and tell what became of its tensors."""
        graph, label = self._subgraph(index), f"subgraph {index}"
        _expect(index not in self._open, label, "it calls itself")
        if len(self._open) >= MOST_NESTING:
            raise LimitError(f"{label} is nested more than {MOST_NESTING} deep")
        count = len(graph.inputs)
        _expect(count == len(arguments), label, f"it has {count} inputs, but gets {len(arguments)}")
        self._open.append(index)
        values: dict[int, str | _Handle] = {-1: ""}
        values.update(zip(graph.inputs, arguments, strict=True))
        kept = conventions.unmarked_variables(graph)
        for number, tensor in enumerate(graph.tensors):
            if number in values:
                continue
            if (tensor.is_variable or number in kept) and tensor.spec.dtype != "resource":
                values[number] = handle = _Handle(f"#tensor {index}.{number}")
                self.initial.setdefault(handle.variable, _blank(tensor.spec))
            elif tensor.value or (0 in tensor.spec.shape and tensor.spec.dtype != "resource"):
                value = tensor.value or _blank(tensor.spec)
                values[number] = self._constant(value, tensor.name)
        for number, operator in enumerate(graph.operators):
            name = graph.tensors[operator.outputs[0]].name if operator.outputs else ""
            user = f"{operator.name} node {quote(name or number)}"
            # Custom operators may take scratch tensors, and must get as far as being named.
            for used in () if operator.name.startswith("CUSTOM") else operator.inputs:
                _expect(used in values, user, f"nothing before it defines tensor {used}")
            inputs = [values.get(used, "") for used in operator.inputs]
            block.refuse(operator.name, conventions.lacks(operator, graph.tensors))
            self._place = f"{index}.{number}"
            results = self._operator(operator, graph, inputs, block, user)
            _expect(len(results) == len(operator.outputs), user, f"it has {len(results)} outputs")
            values.update(zip(operator.outputs, results, strict=True))
        for output in graph.outputs:
            _expect(output in values, label, f"nothing defines its output, tensor {output}")
        self._open.pop()
        return values

    def _call(
        self, index: int, arguments: Sequence[str | _Handle], block: _Block
    ) -> list[str | _Handle]:
        values = self.inline(index, arguments, block)
        return [values[output] for output in self._subgraph(index).outputs]

    def value(self, item: str | _Handle, block: _Block) -> str:
        if isinstance(item, str):
            return item
        _expect(item.variable in self.initial, quote(item.variable), "it is a resource, not data")
        return block.variables.get(item.variable, item.variable)

    def _assign(self, variable: str, value: str, block: _Block) -> None:
        block.variables[variable] = value
        self.assigned[variable] = None

    def _operator(
        self,
        operator: FileOperator,
        graph: Subgraph,
        inputs: list[str | _Handle],
        block: _Block,
        label: str,
    ) -> Sequence[str | _Handle]:
        name, options = operator.name, operator.options
        outputs = [graph.tensors[index] for index in operator.outputs]
        if name == "VAR_HANDLE":
            return [_Handle(f"#{options.get('container', '')}/{options.get('shared_name', '')}")]
        if name in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            reads = name == "READ_VARIABLE"
            tensors = (*operator.inputs, *operator.outputs)
            _expect(len(tensors) == 2 and len(outputs) == reads, label, "it needs two tensors")
            handle, spec = inputs[0], graph.tensors[tensors[1]].spec
            if isinstance(handle, str) or tensors[1] < 0 or spec.dtype == "resource":
                raise InvalidModelError(f"{label}: it needs a resource and a value")
            self.initial.setdefault(handle.variable, _blank(spec))
            if reads:
                return [self.value(handle, block)]
            self._assign(handle.variable, self.value(inputs[1], block), block)
            return []
        if name == "CALL_ONCE":
            self._call_once(options.get("init_subgraph_index", 0), block, label)
            return []
        if name == "IF":
            _expect(inputs and inputs[0], label, "it has no condition")
            branches = [options.get(f"{side}_subgraph_index", 0) for side in ("then", "else")]
            return self._if(
                self.value(inputs[0], block), branches, inputs[1:], outputs, block, label
            )
        if name == "WHILE":
            test, body = (options.get(f"{part}_subgraph_index", 0) for part in ("cond", "body"))
            return self._while(test, body, inputs, outputs, block, label)
        if name == "STABLEHLO_COMPOSITE":
            results = self._call(options.get("decomposition_subgraph_index", 0), inputs, block)
            _expect(len(results) == len(outputs), label, "its decomposition's outputs differ")
            return results
        if name == "DENSIFY":  # sparse constants are dense by now
            _expect(len(inputs) == 1 and inputs[0], label, "it needs one input")
            return inputs
        takes = [graph.tensors[i].spec if i >= 0 else None for i in operator.inputs]
        if name == "HASHTABLE":
            return [_Handle(f"#table {options.get('table_id', 0)}")]
        if name.startswith("HASHTABLE_") and inputs and isinstance(table := inputs[0], _Handle):
            if name == "HASHTABLE_IMPORT":
                return self._import(table, inputs[1:], takes[1:], block, label)
            _expect(table in self._tables, label, "nothing before it fills its table")
            entries, specs = self._tables[table]
            inputs, takes = [*entries, *inputs[1:]], [*specs, *takes[1:]]
        return self._node(operator, inputs, takes, outputs, block, label)

    def _import(
        self,
        table: _Handle,
        entries: Sequence[str | _Handle],
        specs: Sequence[TensorSpec | None],
        block: _Block,
        label: str,
    ) -> list[str]:
        """A table keeps the keys and values that it gets first."""
        _expect(len(entries) == 2, label, "it needs a table, keys and values")
        if not all(entry in self.constants for entry in entries):
            block.refuse("HASHTABLE_IMPORT", ["entries that are not constants"])
        self._tables.setdefault(table, (entries, specs))
        return []

    def _node(
        self,
        operator: FileOperator,
        inputs: list[str | _Handle],
        takes: list[TensorSpec | None],
        outputs: Sequence[FileTensor],
        block: _Block,
        label: str,
    ) -> list[str]:
        name, gives = operator.name, tuple(tensor.spec for tensor in outputs)
        while inputs and not inputs[-1]:
            inputs.pop()
        del takes[len(inputs) :]
        updated = list(conventions.UPDATED.get(name, ()))
        x = next((spec for spec in takes[:1] if spec and spec.dtype != "resource"), None)
        for spec in conventions.hidden_state(name, operator.options, x) if x else ():
            handle = _Handle(f"#state {self._place}.{len(updated)}")
            self.initial.setdefault(handle.variable, _blank(spec))
            updated.append(len(inputs))
            inputs, takes = [*inputs, handle], [*takes, spec]
        # Unknown operators may take resources.
        names = [
            "" if t and t.dtype == "resource" else self.value(i, block)
            for i, t in zip(inputs, takes, strict=True)
        ]
        for position, taken in enumerate(takes if self._file.format == "tflite" else ()):
            if taken and names[position] and conventions.has_signed_weights(name, gives, taken):
                if any(taken.zero_points):
                    block.refuse(name, ["UINT8 weights whose zero point is not 0"])
                takes[position] = signed = taken._replace(dtype="int8")
                names[position] = block.bitcast(
                    names[position], taken, signed, self.fresh("signed")
                )
        results, updates = [self.fresh(tensor.name) for tensor in outputs], []
        for position in updated:
            state = inputs[position] if position < len(inputs) else ""
            updates.append(self.fresh("state"))
            if isinstance(state, _Handle):
                self._assign(state.variable, updates[-1], block)
            else:
                _expect(name == "BASIC_LSTM", label, f"its input {position} must be a variable")
        attributes = {**operator.options, "takes": tuple(takes), "gives": gives}
        block.nodes.append(
            Node(f"tflite.{name}", tuple(names), (*results, *updates), attributes, label)
        )
        return results

    def _captured(self, *graphs: Graph) -> list[str]:
        """The values from around these graphs that they use."""
        used = (name for graph in graphs for name in graph.outer_names())
        return [name for name in dict.fromkeys(used) if name not in self.constants]

    def _graph(
        self, inputs: Iterable[Port], outputs: Iterable[str | _Handle], block: _Block
    ) -> Graph:
        ports = tuple(Port(self.value(output, block)) for output in outputs)
        return Graph(tuple(inputs), ports, tuple(block.nodes))

    def _call_once(self, index: int, block: _Block, label: str) -> None:
        trial, before = _Block(), dict(self.assigned)
        self.inline(index, [], trial)
        if not (trial.nodes or block.nodes or block.variables or len(self._open) > 1) and all(
            name in self.constants for name in trial.variables.values()
        ):
            self.assigned = before
            self.initial.update((v, self.constants[name]) for v, name in trial.variables.items())
            return
        # The values have to be computed, so a flag among the state tells whether they were.
        flag = _Handle(f"#first call of {index}")
        self.initial[flag.variable] = Constant.of(np.array(True))
        self._if(self.value(flag, block), [index, None], [], [], block, label)
        self._assign(flag.variable, self._constant(Constant.of(np.array(False)), "called"), block)

    def _if(
        self,
        condition: str,
        subgraphs: Sequence[int | None],
        arguments: Sequence[str | _Handle],
        outputs: Sequence[FileTensor],
        block: _Block,
        label: str,
    ) -> list[str]:
        sides = [_Block([], dict(block.variables)) for _ in subgraphs]
        results = [
            [] if index is None else self._call(index, arguments, side)
            for index, side in zip(subgraphs, sides, strict=True)
        ]
        _expect(all(len(r) == len(outputs) for r in results), label, "its branches' outputs differ")
        changed = [
            _Handle(variable)
            for variable in self.assigned
            if any(side.variables.get(variable) != block.variables.get(variable) for side in sides)
        ]
        then, otherwise = (
            self._graph((), [*r, *changed], side) for r, side in zip(results, sides, strict=True)
        )
        names, updates = [self.fresh(t.name) for t in outputs], self._renew(changed, block)
        inputs = (condition, *self._captured(then, otherwise))
        attributes = {"then_branch": then, "else_branch": otherwise}
        block.nodes.append(Node("If", inputs, (*names, *updates), attributes, label))
        return names

    def _renew(self, handles: Sequence[_Handle], block: _Block) -> list[str]:
        """New names for these variables' values."""
        names = [self.fresh("state") for _ in handles]
        for handle, name in zip(handles, names, strict=True):
            self._assign(handle.variable, name, block)
        return names

    def _while(
        self,
        test: int,
        body: int,
        arguments: Sequence[str | _Handle],
        outputs: Sequence[FileTensor],
        block: _Block,
        label: str,
    ) -> list[str | _Handle]:
        _expect(
            len(outputs) == len(arguments) and all(arguments),
            label,
            "its inputs and outputs differ",
        )

        def holds(values: Sequence[str | _Handle], where: _Block) -> str:
            results = self._call(test, values, where)
            _expect(len(results) == 1, label, f"its condition has {len(results)} outputs")
            return self.value(results[0], where)

        def renamed() -> list[str | _Handle]:
            pairs = zip(arguments, outputs, strict=True)
            return [a if t.spec.dtype == "resource" else self.fresh(t.name) for a, t in pairs]

        def data(values: Sequence[str | _Handle], where: _Block) -> list[str]:
            _expect(len(values) == len(outputs), label, f"its body has {len(values)} outputs")
            pairs = zip(values, outputs, strict=True)
            return [self.value(v, where) for v, t in pairs if t.spec.dtype != "resource"]

        first = holds(arguments, block)
        trial = _Block()  # only to learn which variables the loop assigns
        holds(self._call(body, arguments, trial), trial)
        changed = list(map(_Handle, trial.variables))
        carried = [*data(arguments, block), *(self.value(handle, block) for handle in changed)]
        inner, before = _Block([], dict(block.variables)), renamed()
        ports = [Port(self.fresh("iteration"), INT64, ()), Port(self.fresh("condition"), BOOL)]
        ports += map(Port, [*data(before, inner), *self._renew(changed, inner)])
        after = self._call(body, before, inner)
        graph = self._graph(ports, [holds(after, inner), *data(after, inner), *changed], inner)
        results = renamed()
        names = (*data(results, block), *self._renew(changed, block))
        captured = self._captured(graph)
        graph = replace(graph, inputs=(*ports, *map(Port, captured)), captures=len(captured))
        inputs = ("", first, *carried, *captured)
        block.nodes.append(Node("Loop", inputs, names, {"body": graph}, label))
        return results


def _port(tensor: FileTensor, name: str) -> Port:
    _expect(tensor.spec.dtype != "resource", quote(name), "it is a resource, not data")
    pairs = zip(tensor.spec.shape, tensor.signature, strict=True)
    shape = tuple(None if marked < 0 else size for size, marked in pairs)
    if tensor.spec.dtype == "complex64":
        return Port(name, FLOAT32, (*shape, 2))
    return Port(name, tensor.spec.type, shape)


def read(file: File, subgraph: int = 0) -> Model:
    """`metadata["values"]` names the value of each of the subgraph's tensors that has one.

    A complex input or output has its real and imaginary parts along a last axis, as in ONNX.
    """
    reader, block, source = _Reader(file), _Block(), file.subgraphs[subgraph]
    tensors, parts = source.tensors, TensorSpec("float32")
    inputs = [_port(tensors[i], reader.fresh(tensors[i].name or "input")) for i in source.inputs]
    arguments = [
        block.bitcast(port.name, parts, spec, reader.fresh("complex"))
        if spec.dtype == "complex64"
        else port.name
        for port, spec in zip(inputs, (tensors[i].spec for i in source.inputs), strict=True)
    ]
    # These outputs get a node of their own, which takes the tensor's name.
    composites = (o for o in source.operators if o.name == "STABLEHLO_COMPOSITE")
    inlined = {index for operator in composites for index in operator.outputs}
    renamed = {
        index: reader.fresh(tensors[index].name)
        for index in source.outputs
        if index in inlined or tensors[index].spec.dtype == "complex64"
    }
    values = reader.inline(subgraph, arguments, block)
    names = {
        index: reader.value(item, block)
        for index, item in values.items()
        if index >= 0 and tensors[index].spec.dtype != "resource"
    }
    outputs = [_port(tensors[i], renamed.get(i) or names.get(i, "")) for i in source.outputs]
    for index, name in renamed.items():
        spec = tensors[index].spec
        block.bitcast(names[index], spec, parts if spec.dtype == "complex64" else spec, name)
    for tensor in (tensors[index] for index in (*source.inputs, *source.outputs)):
        blocks = ["BlockwiseQuantization"] * bool(tensor.spec.blocks)
        block.refuse("inputs or outputs", [*tensor.lacks, *blocks])
    metadata = {
        "format": file.format,
        "description": file.description,
        "shapes": {  # as stored, even where the ports leave a dimension free
            port.name: tensors[index].spec.shape
            for index, port in zip(source.inputs, inputs, strict=True)
        },
        "values": tuple(names.get(index, "") for index in range(len(tensors))),
        "quantization": {
            port.name: (tensors[index].spec.scales, tensors[index].spec.zero_points)
            for index, port in zip((*source.inputs, *source.outputs), inputs + outputs, strict=True)
        },
    }
    return Model(
        Graph(tuple(inputs), tuple(outputs), tuple(block.nodes)),
        reader.constants | reader.initial,
        tuple(Port(name, value.dtype, value.shape) for name, value in reader.initial.items()),
        metadata,
        file.strings,
        variables=tuple(Variable(v, block.variables.get(v, v)) for v in reader.initial),
    )
