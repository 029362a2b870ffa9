"""Checks of attributes that a function's signature cannot make."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from lanewise.errors import InvalidModelError, printable, quote
from lanewise.graph.dims import Dim
from lanewise.graph.tensor import Tensor
from lanewise.model.constants import Constant
from lanewise.model.graph import Graph

Result = TypeVar("Result")
_KINDS: dict[object, Any] = {int: int, bool: int, float: int | float, Dim: Dim}
_KINDS |= {kind: kind for kind in (str, type(None), Constant, Graph, Tensor)}


def one_of(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InvalidModelError(
            f"{name} is {quote(value)}, but must be one of {', '.join(choices)}"
        )


def _fits(value: object, annotation: Any) -> bool:
    """Only the types that files can give are judged."""
    if isinstance(annotation, UnionType):
        return any(_fits(value, choice) for choice in get_args(annotation))
    if get_origin(annotation) is Sequence:
        return isinstance(value, tuple | list) and all(
            _fits(v, *get_args(annotation)) for v in value
        )
    return isinstance(value, _KINDS.get(annotation, object))


def check_call(
    signature: inspect.Signature, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> None:
    """Refuse inputs and attributes that an operator lacks, and attributes of the wrong type."""
    try:
        signature.bind(*inputs, **attributes)
    except TypeError as error:
        raise InvalidModelError(printable(str(error))) from None
    for name, value in attributes.items():
        parameter = signature.parameters.get(name)
        if parameter and not _fits(value, parameter.annotation):
            raise InvalidModelError(f"its attribute {name} has the wrong type: {quote(value)}")


def forward(lower: Callable[..., Result], *inputs: Any, **attributes: Any) -> Result:
    """Call `lower` with attributes from a file."""
    check_call(inspect.signature(lower), inputs, attributes)
    return lower(*inputs, **attributes)
