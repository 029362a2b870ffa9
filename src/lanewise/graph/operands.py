"""How a step declares what it reads and writes, and what may be fused into it.

| Argument      | The kernel gets | It may                                   |
|---------------|-----------------|------------------------------------------|
| `tensor`      | `View`          | read it                                  |
| `source(t)`   | `Fused`         | read it by index                         |
| `reread(t)`   | `Fused`         | read each element by index several times |
| `result(t)`   | `Fused`         | write each element once, and not read it |
| `mutable(t)`  | `View`          | read and write it                        |

The `result` views of one buffer must not overlap.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar, cast

from lanewise.dtypes import DType
from lanewise.graph.tensor import Shape, Tensor, merge_axes


@dataclass(frozen=True, eq=False)
class Term:
    """An elementwise function of tensors that all have one shape."""

    function: Callable[..., Any]
    arguments: tuple[Expression, ...]
    dtype: DType


# None stands for the value that the kernel writes.
Expression: TypeAlias = Term | Tensor | None


def ordered(expression: Expression) -> list[Expression]:
    """Every part of the expression once, arguments first."""
    parts: dict[int, Expression] = {}

    def visit(part: Expression) -> None:
        if id(part) not in parts:
            for argument in part.arguments if isinstance(part, Term) else ():
                visit(argument)
            parts[id(part)] = part

    visit(expression)
    return list(parts.values())


def substitute(
    expression: Expression, leaf: Callable[[Tensor], Expression], written: Expression = None
) -> Expression:
    """The expression with its leaves replaced, and `written` for the kernel's value."""
    new: dict[int, Expression] = {}
    for part in ordered(expression):
        if isinstance(part, Term):
            new[id(part)] = Term(
                part.function, tuple(new[id(a)] for a in part.arguments), part.dtype
            )
        else:
            new[id(part)] = written if part is None else leaf(part)
    return new[id(expression)]


@dataclass(frozen=True, eq=False)
class Operand:
    """A `source`, or with a target a `result`. `dtype` is that of the kernel's values."""

    dtype: DType
    expression: Expression
    target: Tensor | None = None
    is_reread: bool = False

    @cached_property
    def leaves(self) -> list[Tensor]:
        return [part for part in ordered(self.expression) if isinstance(part, Tensor)]

    @property
    def tensors(self) -> list[Tensor]:
        return self.leaves if self.target is None else [self.target, *self.leaves]

    @property
    def shape(self) -> Shape:
        return self.tensors[0].shape

    def viewed(self, view: Callable[[Tensor], Tensor]) -> Operand:
        """The operand with the same change of view made to all its tensors."""
        target = None if self.target is None else view(self.target)
        return Operand(self.dtype, substitute(self.expression, view), target, self.is_reread)


@dataclass(frozen=True, eq=False)
class Mutable:
    tensor: Tensor
    saver: Callable[..., None] | None = None


def source(tensor: Tensor) -> Operand:
    return Operand(tensor.dtype, tensor)


def reread(tensor: Tensor) -> Operand:
    """A source that takes in only what is worth repeating: one conversion from fewer bytes."""
    return Operand(tensor.dtype, tensor, is_reread=True)


def result(tensor: Tensor) -> Operand:
    return Operand(tensor.dtype, None, tensor)


def mutable(tensor: Tensor, saver: Callable[..., None] | None = None) -> Mutable:
    """Only with a `saver` can the step update a caller's memory in place. That is a kernel with
    the same arguments, which gives `kernels.journal.save` all that the step will overwrite."""
    return Mutable(tensor, saver)


def flatten(argument: Any) -> Iterator[Any]:
    """What is inside nested tuples, lists and dicts."""
    if isinstance(argument, tuple | list | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from flatten(item)
    else:
        yield argument


def rebuild(argument: Any, change: Callable[[Any], Any]) -> Any:
    """The same nested tuples, lists and dicts around changed contents."""
    if isinstance(argument, dict):
        return {name: rebuild(item, change) for name, item in argument.items()}
    if isinstance(argument, tuple | list):
        items = [rebuild(item, change) for item in argument]
        return getattr(argument, "_make", type(argument))(items)
    return change(argument)


def tensors_of(argument: Any) -> Iterator[Tensor]:
    for item in flatten(argument):
        if isinstance(item, Operand):
            yield from item.tensors
        elif isinstance(item, Tensor | Mutable):
            yield item if isinstance(item, Tensor) else item.tensor


Arguments = TypeVar("Arguments")


def viewed(argument: Arguments, view: Callable[[Tensor], Tensor]) -> Arguments:
    """Operands, tensors or sequences of them, with one change of view made to every tensor."""

    def change(item: Any) -> Any:
        if isinstance(item, Mutable):
            return replace(item, tensor=view(item.tensor))
        if isinstance(item, Operand):
            return item.viewed(view)
        return view(item) if isinstance(item, Tensor) else item

    return cast("Arguments", rebuild(argument, change))


def merged(argument: Arguments, start: int = 0, stop: int | None = None) -> Arguments:
    """`merge_axes` over all the tensors of one or several operands."""
    tensors: Sequence[Tensor] = list(tensors_of(argument))
    new = dict(zip(map(id, tensors), merge_axes(tensors, start, stop), strict=True))
    return viewed(argument, lambda tensor: new[id(tensor)])
