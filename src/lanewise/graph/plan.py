"""The plan under construction: operators add steps to it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from lanewise.dtypes import DType
from lanewise.graph.dims import Dim, Size, Symbols, product, settled
from lanewise.graph.operands import Mutable, Operand, flatten, tensors_of
from lanewise.graph.tensor import Buffer, Tensor, dense_strides
from lanewise.jit.pool import MOST_THREADS
from lanewise.jit.targets import Target
from lanewise.model.constants import Constant
from lanewise.model.graph import Node


@dataclass(frozen=True, eq=False)
class Step:
    """A kernel launch or, if `deferred`, a function that launches kernels after fusion."""

    function: Callable[..., None]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    deferred: bool
    label: str
    flops: Size = 0
    number: int = field(default_factory=itertools.count().__next__)  # in order of creation

    @cached_property
    def items(self) -> list[Any]:
        return list(flatten([self.arguments, self.keywords]))

    @cached_property
    def reads(self) -> list[Tensor]:
        lists = (i.leaves if isinstance(i, Operand) else tensors_of(i) for i in self.items)
        return [tensor for tensors in lists for tensor in tensors]

    @cached_property
    def mutates(self) -> list[Tensor]:
        return [item.tensor for item in self.items if isinstance(item, Mutable)]

    @cached_property
    def writes(self) -> list[Tensor]:
        operands = (item for item in self.items if isinstance(item, Operand))
        return [o.target for o in operands if o.target is not None] + self.mutates

    @property
    def varies(self) -> bool:
        """Whether what it writes may differ between calls."""
        return any(isinstance(item, Dim) for item in self.items) or any(
            t.buffer.varies or not t.is_static for t in (*self.reads, *self.writes)
        )


class Compiler(Protocol):
    """All that operators and steps may ask of the layers above them."""

    def evaluate(self, buffers: Sequence[Buffer]) -> list[Constant]:
        """The contents of buffers that never vary."""

    def trace(
        self, nodes: Sequence[Node], values: dict[str, Any], names: Sequence[str]
    ) -> list[Any]:
        """Plan the nodes of a subgraph here, adding to `values`, and give the named ones."""


@dataclass(eq=False)
class Plan:
    target: Target
    constants: MutableMapping[str, Constant]  # shared between a model's plans
    compiler: Compiler
    optimise: bool = True
    specialise: bool = False  # a new plan is cheap, so choices of speed may record guards
    precision: str = "float32"  # or "fast", which allows products in int16
    allowance: int = 1 << 62  # the most bytes that a constant made while planning may take
    symbols: Symbols = field(default_factory=Symbols)
    steps: list[Step] = field(default_factory=list)
    label: str = ""
    # What the node being planned has asked to know so far, and what earlier blocks found out.
    questions: int = 0
    answers: dict[int, Any] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[Plan]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def add(self, step: Step) -> None:
        if step.writes and all(tensor.is_empty for tensor in step.writes):
            return
        self.steps.append(step)
        varies = step.varies
        for tensor in step.writes:
            tensor.buffer.writers.append(step)
            tensor.buffer.varies |= varies


_current: ContextVar[Plan] = ContextVar("plan")
current = _current.get


def launch(kernel: Callable[..., None], *arguments: Any, flops: Size = 0, **keywords: Any) -> None:
    """Run `kernel` at this point of the program.

    Tensors and operands (see `operands`) and `Dim`s reach it at run time, also from inside tuples.
    Everything else, functions and their closures included, is compiled into it. A launch whose
    outputs are all empty is dropped; one without outputs, such as a check, is always kept.
    """
    current().add(Step(kernel, arguments, keywords, False, current().label, flops))


def defer(lower: Callable[..., None], *arguments: Any, flops: Size = 0, **keywords: Any) -> None:
    """Call `lower` once fusion has settled the operands, to merge axes, choose and `launch`."""
    current().add(Step(lower, arguments, keywords, True, current().label, flops))


def empty(dtype: DType, shape: Sequence[Size], order: Sequence[int] | None = None) -> Tensor:
    """A new tensor. `order` lists its axes from the outermost in memory."""
    sizes = tuple(map(settled, shape))
    return Tensor(Buffer(dtype, product(sizes)), dtype, sizes, dense_strides(sizes, order))


def threads() -> Size:
    """The most threads that a call may use: the length of a per-thread workspace."""
    if not current().target.threaded:
        return 1
    # One spare keeps this a `Dim` of 2 or more, so that the thread count needs no guard.
    return current().symbols.atom("threads", (), 1, 1, MOST_THREADS) + 1
