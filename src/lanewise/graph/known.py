"""What planning knows about the elements of tensors: constants, and sizes held in tensors.

An operator that needs elements calls `read`. Where they are only known at run time, the program
ends there (`Pause`), and the operator is planned again in a next block that has the answer.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lanewise import cache
from lanewise.dtypes import BOOL, INT64, STRING, Array, DType, integer
from lanewise.errors import InvalidInputError, LimitError
from lanewise.graph.dims import Dim, Size, hint
from lanewise.graph.operands import result
from lanewise.graph.plan import current, empty, launch
from lanewise.graph.tensor import Buffer, Ragged, Tensor, dense_strides
from lanewise.kernels.elementwise import write_scalars
from lanewise.model.constants import Constant
from lanewise.model.limits import MOST_PLANNING_ELEMENTS, check_memory

# What operators take and give: a tensor, a sequence of them, or an optional that is absent.
Item: TypeAlias = Tensor | list["Item"] | Ragged | None

Result = TypeVar("Result")

_MOST_SIZES = 64  # larger tensors are data, not shapes
_MODEST = 1 << 31  # values beyond this are not kept symbolic, so that sizes cannot overflow


@dataclass
class Pause(Exception):  # noqa: N818
    """Planning cannot go on before `item` is computed and, if given, passed through `function`."""

    item: Item
    function: Callable[..., list[Any]] | None = None
    ordinal: int = 0  # of the question, among those that its node has asked


def allow(size: int) -> None:
    """Refuse to make a table of this many bytes while planning, if that is past the limit."""
    check_memory(size, current().allowance)


def from_constant(value: Constant) -> Tensor:
    value = current().constants.setdefault(value.key, value)
    buffer = Buffer(value.dtype, math.prod(value.shape), constant=value)
    return Tensor(buffer, value.dtype, value.shape, dense_strides(value.shape))


def constant(value: Any, dtype: DType | None = None) -> Tensor:
    """A tensor from an array, a list or a number."""
    return from_constant(Constant.of(np.asarray(value, dtype.numpy if dtype else None)))


def is_constant(x: Tensor) -> bool:
    """Whether `x` is the same in every call, so that `array` and `derive` can take it."""
    return x.is_static and not x.buffer.varies


def _constant_behind(x: Tensor) -> Constant:
    allow(int(x.size) * x.dtype.itemsize)  # a broadcast view may be copied
    if x.buffer.constant is None:
        (folded,) = current().compiler.evaluate([x.buffer])
        x.buffer.constant = current().constants.setdefault(folded.key, folded)
    return x.buffer.constant


def _view(flat: Array, x: Tensor) -> Array:
    """`x`'s view of an array that holds its buffer."""
    strides = [int(stride) * flat.itemsize for stride in x.strides]
    shape, first = [int(size) for size in x.shape], flat[int(x.offset) :]
    if flat.dtype == object:
        return as_strided(first, shape, strides)
    return as_strided(first.view(f"u{flat.itemsize}"), shape, strides, writeable=False).view(
        x.dtype.numpy
    )


def array(x: Tensor) -> Array:
    """The elements of a constant."""
    return _view(_constant_behind(x).array.reshape(-1), x)


def glimpse(x: Tensor) -> Array:
    """The first few elements of a constant's buffer, which cost nothing to read."""
    return np.frombuffer(_constant_behind(x).head, x.dtype.numpy)


def verdict(judge: Callable[..., Result], x: Tensor, *arguments: Any) -> Result:
    """`judge(array(x), *arguments)`, once for all of a model's plans."""
    verdicts = _constant_behind(x).verdicts
    key = cache.digest(judge.__module__, judge.__qualname__, x, x.strides, x.offset, arguments)
    if key not in verdicts:
        verdicts[key] = judge(array(x), *arguments)
    found: Result = verdicts[key]
    return found


def derive(
    make: Callable[..., Array], dtype: DType, shape: Sequence[int], *arguments: Any
) -> Tensor:
    """The constant `make(*arguments)`, where each constant tensor is passed as its array.

    It is made once for all of a model's plans, so `make` must depend on its arguments alone.
    """
    allow(math.prod(shape) * dtype.itemsize)
    sources = [_constant_behind(a) if isinstance(a, Tensor) else None for a in arguments]
    recipe = [
        (source.key, a.dtype, a.shape, a.strides, a.offset) if source else a
        for a, source in zip(arguments, sources, strict=True)
    ]
    key = cache.digest(make.__module__, make.__qualname__, dtype, shape, recipe)

    def build() -> Array:
        pairs = zip(arguments, sources, strict=True)
        return make(*(_view(source.array.reshape(-1), a) if source else a for a, source in pairs))

    return from_constant(Constant(key, dtype, tuple(shape), build))


def from_sizes(sizes: Any, dtype: DType = INT64) -> Tensor:
    """A tensor of sizes, from one of them or from nested lists."""
    listed = np.array(sizes, object)
    if not any(isinstance(size, Dim) for size in listed.flat):
        return constant(listed, dtype)
    out = empty(dtype, (listed.size,))
    launch(write_scalars, result(out), tuple(listed.flat))
    out.buffer.sizes = listed.reshape(-1)
    return out.restride(listed.shape, dense_strides(listed.shape))


def holds_sizes(x: Tensor) -> bool:
    return x.is_static and x.size <= _MOST_SIZES and (x.dtype.is_integer or x.dtype is BOOL)


def _is_known(x: Tensor) -> bool:
    return x.buffer.constant is not None or isinstance(x.buffer.sizes, np.ndarray)


def is_knowable(x: Tensor) -> bool:
    if x.buffer.sizes is not None:
        return x.dtype is x.buffer.dtype
    return not x.buffer.varies or x.buffer.address is not None


def input_element(x: Tensor, index: Sequence[int], value: int) -> Size:
    """An integer element of an input, which is `value` in the call being planned."""
    assert x.buffer.address is not None
    offset = x.offset + sum(i * stride for i, stride in zip(index, x.strides, strict=True))
    operands = (x.buffer.address + offset * x.dtype.itemsize,)
    loaded = current().symbols.atom(f"load {x.dtype}", operands, value, -(2**63), 2**63)
    if abs(value) >= _MODEST or not -_MODEST < loaded < _MODEST:
        return int(loaded)
    return loaded


def _read_input(x: Tensor) -> Array:
    assert x.buffer.example is not None
    signed = x.view(integer(8 * x.dtype.itemsize))
    strides, shape = [int(s) for s in x.strides], [int(n) for n in x.shape]
    loaded = np.empty(shape, object)
    for index in np.ndindex(*shape):
        offset = hint(x.offset) + sum(i * s for i, s in zip(index, strides, strict=True))
        loaded[index] = input_element(signed, index, x.buffer.example(offset))
    if x.dtype.kind == "int" and x.dtype.bits >= 8:
        return loaded
    # Any other type is pinned to its bits.
    return np.array(np.vectorize(int, [signed.dtype.numpy])(loaded).view(x.dtype.numpy), object)


def elements(x: Tensor) -> Array:
    """Like `read`, for a tensor that is at hand."""
    buffer = x.buffer
    if x.is_empty:
        return np.empty([int(size) for size in x.shape], object)
    if buffer.sizes is None:
        return array(x).astype(object) if not buffer.varies else _read_input(x)
    if not isinstance(buffer.sizes, np.ndarray):
        return _view(buffer.sizes(), x)
    return _view(buffer.sizes, x)


def _ask(question: Pause) -> Any:
    plan = current()
    if plan.questions not in plan.answers:
        question.ordinal = plan.questions
        raise question
    return plan.answers[plan.questions]


def read(x: Tensor) -> Array:
    """The elements of a small tensor, as objects: signed integers may be `Dim`s."""
    if hint(x.size) > MOST_PLANNING_ELEMENTS:
        raise LimitError(f"{x} decides a shape, so it may have {MOST_PLANNING_ELEMENTS:,} elements")
    if x.dtype is STRING:
        raise InvalidInputError(f"it needs numbers, but got {x}")
    current().questions += 1
    return elements(x if x.is_empty or is_knowable(x) else _ask(Pause(x)))


def require_at_hand(*items: Item) -> None:
    """End the block before this node, unless `elements` can read these inputs of it.

    In the next block any input can be read, and a sequence is `Ragged`.
    """
    tensors = (item.table if isinstance(item, Ragged) else item for item in items)
    if not all(isinstance(x, Tensor) and is_knowable(x) for x in tensors):
        raise Pause([])


def on_host(function: Callable[..., list[Any]], *items: Item) -> list[Any]:
    """Call `function` from Python in each run, with arrays for tensors. It returns a list."""
    current().questions += 1
    return list(_ask(Pause(list(items), function)))


def sizes(x: Tensor | Sequence[Size] | Size, name: str) -> list[Size]:
    """The integers of an input, or of the attribute that it was in older opsets."""
    if not isinstance(x, Tensor):
        return list(x) if isinstance(x, Sequence) else [x]
    if not x.dtype.is_integer or x.rank > 1:
        raise InvalidInputError(f"{name} must be a list of integers, but it is {x}")
    return list(read(x).flat)


def scalar(x: Any, name: str) -> Any:
    """The one element of an input, or the attribute that it was in older opsets."""
    if not isinstance(x, Tensor):
        return x
    if x.size != 1:
        raise InvalidInputError(f"{name} must have one element, but it is {x}")
    return read(x).flat[0]


def with_sizes(out: Tensor, rule: Callable[..., Any], *inputs: Tensor) -> Tensor:
    """`out`, with its elements known as `rule(*arrays of sizes)` if it is shape arithmetic.

    The rule runs now if all the sizes are at hand, and otherwise only if `read` asks for them.
    """
    if not (all(map(holds_sizes, (out, *inputs))) and all(map(is_knowable, inputs))):
        return out

    def made() -> Array:
        shape = [int(size) for size in out.shape]
        computed = np.broadcast_to(np.array(rule(*map(elements, inputs)), object), shape)
        return np.array(
            np.frompyfunc(lambda size: _wrapped(size, out.dtype), 1, 1)(computed), object
        )

    if all(map(_is_known, inputs)):
        return from_sizes(made(), out.dtype)
    if out.is_contiguous and out.buffer.size == out.size:
        out.buffer.sizes = functools.cache(lambda: made().reshape(-1))
    return out


def _wrapped(size: Size, dtype: DType) -> Size:
    if dtype is BOOL:
        return bool(size)
    low = int(dtype.lowest)
    if dtype is INT64:  # a later call in which it overflows is planned again
        fits = low <= hint(size) <= dtype.largest
    else:
        fits = low <= size <= min(int(dtype.largest), 1 << 62)
    if fits and isinstance(size, Dim):
        return size
    return (int(size) - low) % (1 << dtype.bits) + low


def sizes_at_hand(x: Tensor) -> tuple[Size, ...] | None:
    """The elements of a shape-like tensor, if they are known without a guard."""
    if holds_sizes(x) and _is_known(x) and x.dtype.kind == "int" and not x.is_empty:
        return tuple(elements(x).flat)
    return None
