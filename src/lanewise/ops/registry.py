"""The table of operators.

An operator is a function: its inputs are positional (None if left out), its attributes are
keywords, and it returns a tensor or a tuple of them. If it has a keyword `outputs`, that receives
how many outputs the node has.
"""

import importlib
import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from lanewise import extensions, ops
from lanewise.errors import InvalidModelError, LimitError, UnsupportedError, printable
from lanewise.graph import sequences
from lanewise.graph.dims import LARGEST_SIZE, hint
from lanewise.graph.known import Item
from lanewise.graph.operands import flatten
from lanewise.graph.tensor import Ragged, Tensor
from lanewise.model.graph import Graph, Node
from lanewise.model.limits import MOST_RANK
from lanewise.ops.attributes import check_call

Lowering = TypeVar("Lowering", bound=Callable[..., Any])


_KINDS = {Tensor: "a tensor", list: "a sequence", Ragged: "a sequence", NoneType: "missing"}
CONTROL_FLOW = "If", "Loop", "Scan", "SequenceMap"  # the compiler turns these into blocks


def _kinds_of(annotation: Any) -> frozenset[type]:
    """What a parameter takes. One without an annotation takes any item, with sequences as lists."""
    if annotation in (inspect.Parameter.empty, Any) or isinstance(annotation, str):
        return frozenset(_KINDS) - {Ragged}
    if get_origin(annotation) in (Union, UnionType):
        return frozenset().union(*map(_kinds_of, get_args(annotation)))
    kind = get_origin(annotation) or annotation
    return frozenset([kind if kind in _KINDS else Tensor])


@dataclass(frozen=True)
class Operator:
    lower: Callable[..., Any]
    pure: bool  # constant inputs give constant outputs, without running anything on the host

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.lower)

    @cached_property
    def _kinds(self) -> list[frozenset[type]]:
        try:
            signature = inspect.signature(self.lower, eval_str=True)
        except NameError:  # a user's annotations may name what only a type checker imports
            signature = self.signature
        parameters = signature.parameters.values()
        return [_kinds_of(p.annotation) for p in parameters if p.kind < p.KEYWORD_ONLY]

    def admitted(self, position: int, item: Item) -> Item:
        """Refuse a tensor, sequence or absent input where its annotation allows none."""
        kinds = self._kinds[min(position, len(self._kinds) - 1)]
        if isinstance(item, Ragged) and list in kinds and Ragged not in kinds:
            return [*sequences.as_list(item)]
        if (kind := Tensor if isinstance(item, Tensor) else type(item)) not in kinds:
            raise InvalidModelError(f"input {position} is {_KINDS[kind]}, which it cannot take")
        return item

    @cached_property
    def counts_outputs(self) -> bool:
        return "outputs" in self.signature.parameters


_operators: dict[str, Operator] = {}


def operator(*names: str, pure: bool = True) -> Callable[[Lowering], Lowering]:
    def register(lower: Lowering) -> Lowering:
        extensions.note_registration(*names)
        for name in names:
            # Running a notebook's cell again replaces its operator; Lanewise's own are final.
            if name in _operators and extensions.is_own(_operators[name].lower.__module__):
                raise InvalidModelError(f"the operator {printable(name)} is already registered")
            _operators[name] = Operator(lower, pure)
        return lower

    return register


@cache
def operators() -> dict[str, Operator]:
    for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        importlib.import_module(module.name)
    return _operators


def find(name: str) -> Operator:
    return operators()[name]


def _check_size(items: Sequence[Item]) -> None:
    """Views cost no memory, so the memory limit alone does not bound them."""
    for tensor in (item for item in flatten(items) if isinstance(item, Tensor)):
        if tensor.rank > MOST_RANK:
            raise LimitError(f"a tensor has rank {tensor.rank}, but the limit is {MOST_RANK}")
        if math.prod(hint(size) or 1 for size in tensor.shape) > LARGEST_SIZE:
            raise LimitError(f"{tensor} is past the limit of {LARGEST_SIZE:,} elements")


def call(
    named: str | Callable[..., Any],
    inputs: Sequence[Item],
    attributes: Mapping[str, Any],
    outputs: int,
) -> tuple[Item, ...]:
    """Trace a registered operator, or any function of tensors, for a node with so many outputs."""
    _check_size(inputs)
    if isinstance(named, str):
        found = find(named)
        inputs = [found.admitted(*pair) for pair in enumerate(inputs)]
        extra = {"outputs": outputs} if found.counts_outputs else {}
        made = found.lower(*inputs, **{**attributes, **extra})
    else:
        made = named(*inputs, **attributes)
    results = made if isinstance(made, tuple) else (made,)
    _check_size(results)
    return results


def check(graph: Graph) -> None:
    """Refuse a graph with unknown operators, all listed, or with nodes that fit no operator."""
    nodes = [node for node in graph.all_nodes() if node.operator not in CONTROL_FLOW]
    if unknown := sorted({node.operator for node in nodes} - operators().keys()):
        raise UnsupportedError(f"unsupported operators: {printable(', '.join(unknown))}")
    for node in nodes:
        _check_node(node, find(node.operator))


def _check_node(node: Node, found: Operator) -> None:
    extra = {"outputs": len(node.outputs)} if found.counts_outputs else {}
    try:
        check_call(found.signature, node.inputs, {**node.attributes, **extra})
    except InvalidModelError as error:
        raise InvalidModelError(f"{node.label}: {error}") from None
