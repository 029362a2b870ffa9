"""Splits a step into a kernel, which equal steps share, and the words it is called with."""

import dataclasses
import functools
import itertools
import re
import types
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise import extensions
from lanewise.dtypes import DType
from lanewise.graph.dims import Dim, Size, hint, key_of, same
from lanewise.graph.operands import Mutable, Operand, Term, ordered, rebuild
from lanewise.graph.plan import Step
from lanewise.graph.tensor import COUNTER, Shape, Tensor
from lanewise.jit import Pointer
from lanewise.jit.kernel import trace_kernel
from lanewise.jit.memory import SMALL_STRIDE
from lanewise.jit.module import Source
from lanewise.jit.targets import Target
from lanewise.kernels.sizes import OPENINGS, OpenAxes
from lanewise.kernels.views import Counter, Fused, SpanAware, View

Bound = tuple[Source, list[Tensor | Size]]

_MANY_STEPS = 8
_MOST_KERNELS = 1024
_traced: dict[object, Source] = {}


@dataclass(frozen=True)
class _Word:
    """A run-time argument: a size, or with a dtype a pointer."""

    position: int
    dtype: DType | None = None
    constant: bool = False


_Sizes = tuple[_Word | int, ...]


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
    def __init__(self) -> None:
        self.words: list[Tensor | Size] = []
        self._sizes: dict[object, _Word] = {}

    def _new_word(self, size: Size) -> _Word:
        self.words.append(size)
        return _Word(len(self.words) - 1)

    def _size(self, size: Size) -> _Word | int:
        if not isinstance(size, Dim):
            return int(size)
        if key_of(size) not in self._sizes:
            self._sizes[key_of(size)] = self._new_word(size)
        return self._sizes[key_of(size)]

    def _shape(self, shape: Shape, axes: Collection[int]) -> _Sizes:
        """Each open size has a word of its own, so that equal ones make no kernel of their own."""
        return tuple(self._new_word(n) if a in axes else self._size(n) for a, n in enumerate(shape))

    def _stride(self, tensor: Tensor, axis: int, is_open: bool) -> _Word | int:
        stride = tensor.strides[axis]
        # An axis of length 1 has lost the stride that it has at other lengths, unless that is 0.
        is_lost = same(tensor.shape[axis], 1) and tensor.buffer.constant is None
        is_near = not (isinstance(stride, Dim) or abs(stride) > SMALL_STRIDE or is_lost)
        return self._new_word(stride) if is_open and not is_near else self._size(stride)

    def _view(self, tensor: Tensor, shape: _Sizes, axes: Collection[int]) -> _Build:
        strides = tuple(self._stride(tensor, axis, axis in axes) for axis in range(tensor.rank))
        if tensor.buffer is COUNTER:
            start = self._new_word(tensor.offset) if axes else self._size(tensor.offset)
            return _Build(Counter, (shape, strides, start))
        self.words.append(tensor)
        pointer = _Word(len(self.words) - 1, tensor.dtype, tensor.buffer.constant is not None)
        return _Build(View, (shape, strides, pointer))

    def _fused(self, operand: Operand, axes: Collection[int]) -> _Build:
        leaves = {leaf.key: leaf for leaf in operand.leaves}
        position = {id(leaf): list(leaves).index(leaf.key) for leaf in operand.leaves}
        parts = ordered(operand.expression)
        position[id(None)] = len(leaves)
        terms = [part for part in parts if isinstance(part, Term)]
        position |= {id(t): n for n, t in enumerate(terms, len(leaves) + (None in parts))}
        code = [(t.function, tuple(position[id(a)] for a in t.arguments), t.dtype) for t in terms]
        shape, target = self._shape(operand.shape, axes), operand.target
        views = tuple(self._view(leaf, shape, axes) for leaf in leaves.values())
        written = target and self._view(target, shape, axes)
        return _Build(Fused, (shape, operand.dtype, views, tuple(code), written))

    def __call__(self, item: Any, axes: Collection[int]) -> Any:
        if isinstance(item, Operand):
            return self._fused(item, axes)
        if isinstance(item, Tensor | Mutable):
            tensor = item if isinstance(item, Tensor) else item.tensor
            return self._view(tensor, self._shape(tensor.shape, axes), axes)
        return self._size(item) if isinstance(item, Dim) else item


def bind(steps: Sequence[Step], target: Target, *, once: bool) -> list[Bound]:
    """Each step's kernel and arguments. What runs only `once` shares all the kernels it can."""
    is_fixed = not once and all(tensor.is_static for step in steps for tensor in step.writes)
    work = sum(hint(step.flops) for step in steps) if len(steps) >= _MANY_STEPS else 0

    def open_axes(step: Step) -> OpenAxes:
        opening = OPENINGS.get(step.function)
        if not (opening and target.threaded) or (is_fixed and work < opening.least_work):
            return {}
        return opening.rule(*step.arguments, **step.keywords)

    return [_bind(step, target, open_axes(step)) for step in steps]


def _bind(step: Step, target: Target, open_axes: OpenAxes) -> Bound:
    binder = _Binder()

    def bound(name: int | str, argument: Any) -> Any:
        return rebuild(argument, functools.partial(binder, axes=open_axes.get(name, ())))

    template = (
        tuple(itertools.starmap(bound, enumerate(step.arguments))),
        {name: bound(name, argument) for name, argument in step.keywords.items()},
    )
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
