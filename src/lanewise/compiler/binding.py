"""Splits a step into a kernel, which equal steps share, and the words it is called with."""

import dataclasses
import functools
import re
import types
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise import extensions
from lanewise.dtypes import DType
from lanewise.graph.dims import Dim, Size, key_of
from lanewise.graph.operands import Mutable, Operand, Term, ordered, rebuild
from lanewise.graph.plan import Step
from lanewise.graph.tensor import COUNTER, Tensor
from lanewise.jit import Pointer
from lanewise.jit.kernel import trace_kernel
from lanewise.jit.module import Source
from lanewise.jit.targets import Target
from lanewise.kernels.views import Counter, Fused, SpanAware, View

_MOST_KERNELS = 1024
_traced: dict[object, Source] = {}


@dataclass(frozen=True)
class _Word:
    """A run-time argument: a size, or with a dtype a pointer."""

    position: int
    dtype: DType | None = None
    constant: bool = False


@dataclass(frozen=True)
class _Build:
    """A kernel's view or operand, to be built from its words."""

    kind: type
    fields: tuple[Any, ...]


def _is_users_callable(thing: Any) -> bool:
    is_python = isinstance(getattr(type(thing), "__call__", None), types.FunctionType)  # noqa: B004
    return is_python and not extensions.is_own(type(thing).__module__)


def _identity(thing: Any) -> object:
    """A key that is equal for things that trace to the same code."""
    if type(thing) in (int, str, DType, _Word) or thing is None:
        return thing
    if isinstance(thing, tuple | list):
        return type(thing), *map(_identity, thing)
    if isinstance(thing, types.FunctionType):
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        # The globals and helpers that a user's function reads may have changed since.
        code = thing.__code__ if extensions.is_own(thing.__globals__.get("__name__")) else object()
        return code, _identity((cells, thing.__defaults__, thing.__kwdefaults__))
    if _is_users_callable(thing):
        return object()
    if isinstance(thing, Tensor | Dim):
        raise TypeError("a kernel's function closes over a tensor or size: pass it as an argument")
    if isinstance(thing, dict):
        return _identity(list(thing.items()))
    if isinstance(thing, functools.partial):
        return _identity((thing.func, thing.args, thing.keywords))
    if isinstance(thing, types.MethodType):
        return _identity((thing.__func__, thing.__self__))
    if isinstance(thing, np.ndarray):
        return thing.dtype, thing.shape, thing.tobytes()
    if isinstance(thing, SpanAware) or (
        dataclasses.is_dataclass(thing) and not isinstance(thing, type | Target)
    ):
        return type(thing), _identity(list(vars(thing).values()))
    return type(thing), repr(thing) if isinstance(thing, float | np.floating) else thing


class _Binder:
    def __init__(self, *, any_size: bool) -> None:
        self.words: list[Tensor | Size] = []
        self._sizes: dict[object, _Word] = {}
        self._any_size = any_size

    def _word(self, size: Size) -> _Word:
        if key_of(size) not in self._sizes:
            self._sizes[key_of(size)] = _Word(len(self.words))
            self.words.append(size)
        return self._sizes[key_of(size)]

    def _size(self, size: Size) -> _Word | int:
        symbolic = isinstance(size, Dim) or (self._any_size and abs(size) > 1)
        return self._word(size) if symbolic else int(size)

    def _view(self, tensor: Tensor) -> _Build:
        layout = tuple(map(self._size, tensor.shape)), tuple(map(self._size, tensor.strides))
        if tensor.buffer is COUNTER:
            return _Build(Counter, (*layout, self._size(tensor.offset)))
        self.words.append(tensor)
        pointer = _Word(len(self.words) - 1, tensor.dtype, tensor.buffer.constant is not None)
        return _Build(View, (*layout, pointer))

    def _fused(self, operand: Operand) -> _Build:
        leaves = {leaf.key: leaf for leaf in operand.leaves}
        position = {id(leaf): list(leaves).index(leaf.key) for leaf in operand.leaves}
        parts = ordered(operand.expression)
        position[id(None)] = len(leaves)
        terms = [part for part in parts if isinstance(part, Term)]
        position |= {id(t): n for n, t in enumerate(terms, len(leaves) + (None in parts))}
        code = [(t.function, tuple(position[id(a)] for a in t.arguments), t.dtype) for t in terms]
        shape, target = tuple(map(self._size, operand.shape)), operand.target
        views = tuple(map(self._view, leaves.values()))
        return _Build(
            Fused, (shape, operand.dtype, views, tuple(code), target and self._view(target))
        )

    def __call__(self, item: Any) -> Any:
        if isinstance(item, Operand):
            return self._fused(item)
        if isinstance(item, Tensor | Mutable):
            return self._view(item if isinstance(item, Tensor) else item.tensor)
        return self._word(item) if isinstance(item, Dim) else item


def bind(step: Step, target: Target, *, any_size: bool) -> tuple[Source, list[Tensor | Size]]:
    """The step's kernel and arguments. With `any_size`, even fixed sizes are arguments."""
    binder = _Binder(any_size=any_size)
    template = rebuild((step.arguments, step.keywords), binder)
    key = _identity((step.function, template)), target

    def body(words: Pointer) -> None:
        @functools.cache
        def load(word: _Word) -> Any:
            if word.dtype is None:
                return words[word.position]
            return Pointer(
                words.follow(word.position, word.dtype).address, word.dtype, word.constant
            )

        def build(item: Any) -> Any:
            if isinstance(item, _Build):
                return item.kind(*rebuild(item.fields, build))
            return load(item) if isinstance(item, _Word) else item

        arguments, keywords = rebuild(template, build)
        step.function(*arguments, **keywords)

    source = _traced.get(key)
    if source is None:
        if len(_traced) > _MOST_KERNELS:
            _traced.clear()
        name = "lanewise_" + re.sub(r"\W", "", getattr(step.function, "__name__", "kernel"))
        source = _traced[key] = trace_kernel(body, name, target)
    return source, binder.words
