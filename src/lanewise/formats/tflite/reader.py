"""Turns a TFLite or Circle file into a `Model`. State becomes data flow: see `Variable`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from lanewise.dtypes import BOOL, BY_NAME, INT8, INT64
from lanewise.errors import InvalidModelError, LimitError, quote
from lanewise.formats.tflite.file import File, FileOperator, FileTensor, Subgraph, check_index
from lanewise.model.constants import Constant
from lanewise.model.graph import Graph, Model, Node, Port, Variable
from lanewise.model.tensor_spec import TensorSpec

_MOST_NODES = 1 << 18  # subgraphs are copied for each use
_MOST_NESTING = 32
# The inputs that these operators update in place. Their nodes give the new values as outputs.
_UPDATED = {"SVDF": (4,), "UNIDIRECTIONAL_SEQUENCE_LSTM": (18, 19)}


@dataclass(frozen=True)
class _Handle:
    """A resource tensor: it names a variable."""

    variable: str


@dataclass
class _Block:
    """The nodes of a graph so far, and the name of each assigned variable's latest value."""

    nodes: list[Node] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)


def _blank(declared: TensorSpec) -> Constant:
    """What a variable holds before it is assigned."""
    dtype = BY_NAME[declared.dtype]
    fill = int(np.clip(declared.zero_points[0], -128, 127)) if dtype is INT8 else 0
    make = partial(np.full, declared.shape, fill, dtype.numpy)
    return Constant(f"blank:{dtype}{declared.shape}{fill}", dtype, declared.shape, make)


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

    def fresh(self, name: str) -> str:
        """A name that no other value has. Those that start with # are kept for variables."""
        unique = name = name.lstrip("#")
        while unique in self._names:
            unique = f"{unique}~{len(self._names)}"
        self._names.add(unique)
        if len(self._names) > _MOST_NODES:
            raise LimitError(f"the model has more than {_MOST_NODES} values")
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
        if len(self._open) >= _MOST_NESTING:
            raise LimitError(f"{label} is nested more than {_MOST_NESTING} deep")
        count = len(graph.inputs)
        _expect(count == len(arguments), label, f"it has {count} inputs, but gets {len(arguments)}")
        self._open.append(index)
        values: dict[int, str | _Handle] = {-1: ""}
        values.update(zip(graph.inputs, arguments, strict=True))
        for number, tensor in enumerate(graph.tensors):
            if number in values:
                continue
            if tensor.is_variable and tensor.declared.dtype != "resource":
                values[number] = handle = _Handle(f"#tensor {index}.{number}")
                self.initial.setdefault(handle.variable, _blank(tensor.declared))
            elif tensor.value or (0 in tensor.declared.shape and tensor.declared.dtype in BY_NAME):
                value = tensor.value or _blank(tensor.declared)
                values[number] = self._constant(value, tensor.name)
        for number, operator in enumerate(graph.operators):
            name = graph.tensors[operator.outputs[0]].name if operator.outputs else ""
            user = f"{operator.name} node {quote(name or number)}"
            # Custom operators may take scratch tensors, and must get as far as being named.
            for used in () if operator.name.startswith("CUSTOM") else operator.inputs:
                _expect(used in values, user, f"nothing before it defines tensor {used}")
            inputs = [values.get(used, "") for used in operator.inputs]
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
            handle, declared = inputs[0], graph.tensors[tensors[1]].declared
            if isinstance(handle, str) or tensors[1] < 0 or declared.dtype == "resource":
                raise InvalidModelError(f"{label}: it needs a resource and a value")
            self.initial.setdefault(handle.variable, _blank(declared))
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
        while inputs and not inputs[-1]:
            inputs.pop()
        names = [self.value(item, block) for item in inputs]
        takes = tuple(graph.tensors[i].declared if i >= 0 else None for i in operator.inputs)
        gives = tuple(tensor.declared for tensor in outputs)
        results, updates = [self.fresh(tensor.name) for tensor in outputs], []
        for position in _UPDATED.get(name, ()):
            state = inputs[position] if position < len(inputs) else ""
            if not isinstance(state, _Handle):
                raise InvalidModelError(f"{label}: its input {position} must be a variable")
            updates.append(self.fresh("state"))
            self._assign(state.variable, updates[-1], block)
        attributes = {**options, "takes": takes[: len(names)], "gives": gives}
        block.nodes.append(
            Node(f"tflite.{name}", tuple(names), (*results, *updates), attributes, label)
        )
        return results

    def _captured(self, *graphs: Graph) -> list[str]:
        """The values from around these graphs that they use."""
        used: dict[str, None] = {}
        for graph in graphs:
            local = {
                "",
                *(p.name for p in graph.inputs),
                *(o for n in graph.nodes for o in n.outputs),
            }
            names = [*(i for n in graph.nodes for i in n.inputs), *(p.name for p in graph.outputs)]
            used.update((n, None) for n in names if n not in local and n not in self.constants)
        return list(used)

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
            return [a if t.declared.dtype == "resource" else self.fresh(t.name) for a, t in pairs]

        def data(values: Sequence[str | _Handle], where: _Block) -> list[str]:
            _expect(len(values) == len(outputs), label, f"its body has {len(values)} outputs")
            pairs = zip(values, outputs, strict=True)
            return [self.value(v, where) for v, t in pairs if t.declared.dtype != "resource"]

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
    _expect(tensor.declared.dtype != "resource", quote(name), "it is a resource, not data")
    pairs = zip(tensor.declared.shape, tensor.signature, strict=True)
    shape = tuple(None if marked < 0 else size for size, marked in pairs)
    return Port(name, BY_NAME[tensor.declared.dtype], shape)


def read(file: File, subgraph: int = 0) -> Model:
    """`metadata["values"]` names the value of each of the subgraph's tensors that has one."""
    reader, block, source = _Reader(file), _Block(), file.subgraphs[subgraph]
    tensors = source.tensors
    inputs = [_port(tensors[i], reader.fresh(tensors[i].name or "input")) for i in source.inputs]
    values = reader.inline(subgraph, [port.name for port in inputs], block)
    names = {
        index: reader.value(item, block)
        for index, item in values.items()
        if index >= 0 and tensors[index].declared.dtype != "resource"
    }
    outputs = [_port(tensors[index], names.get(index, "")) for index in source.outputs]
    metadata = {
        "format": file.format,
        "description": file.description,
        "shapes": {  # as stored, even where the ports leave a dimension free
            port.name: tensors[index].declared.shape
            for index, port in zip(source.inputs, inputs, strict=True)
        },
        "values": tuple(names.get(index, "") for index in range(len(tensors))),
        "quantization": {
            port.name: (tensors[index].declared.scales, tensors[index].declared.zero_points)
            for index, port in zip((*source.inputs, *source.outputs), inputs + outputs, strict=True)
        },
    }
    return Model(
        Graph(tuple(inputs), tuple(outputs), tuple(block.nodes)),
        reader.constants | reader.initial,
        tuple(Port(name, value.dtype, value.shape) for name, value in reader.initial.items()),
        metadata,
        variables=tuple(Variable(v, block.variables.get(v, v)) for v in reader.initial),
    )
