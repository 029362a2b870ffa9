"""Branches and loops. A loop is a generator that yields once, to have its body traced."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lanewise.jit.memory import Span, Variable, is_static
from lanewise.jit.module import current
from lanewise.jit.values import Int, Number, Value, as_value, where


def _jump(to: str, then_start: str) -> None:
    current().emit(f"br label %{to}\n{then_start}:")


def _branch(condition: Value | bool, otherwise: str) -> None:
    taken = current().fresh("block")
    current().emit(f"br {as_value(condition).typed}, label %{taken}, label %{otherwise}\n{taken}:")


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """Run the block only if the scalar `condition` holds."""
    after = current().fresh("block")
    _branch(condition, after)
    yield
    _jump(after, after)


def either(condition: Value | bool) -> Iterator[bool]:
    """An if and its else, as `for holds in either(c)`. A static condition traces one side."""
    if not isinstance(condition, Value):
        yield condition
        return
    other, after = current().fresh("block"), current().fresh("block")
    _branch(condition, other)
    yield True
    _jump(after, other)
    yield False
    _jump(after, after)


@contextmanager
def repeat(condition: Callable[[], Value | bool] = lambda: True) -> Iterator[Callable[[], None]]:
    """Run the block while `condition()` holds. Calling the block's `as` value leaves the loop."""
    start, after = current().fresh("block"), current().fresh("block")
    _jump(start, start)
    _branch(condition(), after)
    yield lambda: _jump(after, current().fresh("block"))
    _jump(start, after)


def leave(result: Number | None = None) -> None:
    """Return from the function being traced."""
    returned = "void" if result is None else as_value(result).typed
    current().emit(f"ret {returned}\n{current().fresh('block')}:")


def loop(start: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Int]:
    """Like `range`, with a positive step."""
    if stop is None:
        start, stop = 0, start
    static = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
    if static and len(few := range(start, stop, step)) <= 1:  # type: ignore[arg-type]
        yield from few
        return
    counter = Variable(start)
    with repeat(lambda: counter < stop):
        position = counter.get()
        yield position
        counter.set(position + step)


def spans(start: Int, stop: Int, width: int, unroll: int = 1) -> Iterator[Span]:
    """Cover a range with spans of `unroll * width`, then of `width`, then one tail.

    The body is traced once for each of these that can occur.
    """
    for size in dict.fromkeys((width * unroll, width)):
        end = stop - (
            (stop - start) & (size - 1) if size.bit_count() == 1 else (stop - start) % size
        )
        for position in loop(start, end, size):
            yield Span(position, size)
        start = end
    if width > 1:
        for has_tail in either(start < stop):
            if has_tail:
                yield Span(start, width, stop - start)


def unravel(position: Int, shape: Sequence[Int]) -> list[Int]:
    """The coordinates of a flat position in `shape`, which is not empty."""
    index: list[Int] = []
    for size in reversed(shape[1:]):
        index.append(position % size)
        position = position // size
    return [position, *reversed(index)] if shape else []


class Odometer:
    """Coordinates that step through `shape` in order, without dividing at each step."""

    def __init__(self, shape: Sequence[Int], position: Int) -> None:
        self._shape = shape
        self._axes = [axis for axis, size in enumerate(shape) if not is_static(size, 1)]
        self._digits = [Variable(i) for i in unravel(position, [shape[a] for a in self._axes])]

    @property
    def index(self) -> list[Int]:
        digits = dict(zip(self._axes, self._digits, strict=True))
        return [digits[axis].get() if axis in digits else 0 for axis in range(len(self._shape))]

    def advance(self, by: Int = 1) -> None:
        """Move on by one position, or by none."""
        for axis, digit in reversed(list(zip(self._axes, self._digits, strict=True))[1:]):
            wraps = digit + by == self._shape[axis]
            digit.set(where(wraps, 0, digit + by))
            by = wraps.astype(digit.dtype)
        if self._digits:
            self._digits[0] += by


def volume(shape: Sequence[Int]) -> Int:
    total: Int = math.prod(size for size in shape if isinstance(size, int))
    for size in shape:
        if isinstance(size, Value):
            total = size * total
    return total


def grid(shape: Sequence[Int], start: Int = 0, stop: Int | None = None) -> Iterator[list[Int]]:
    """The coordinates of `shape` in order, or those between two flat positions."""
    if stop is None and shape:
        for first in loop(shape[0]):
            for rest in grid(shape[1:]):
                yield [first, *rest]
    elif stop is None:
        yield []
    else:
        for has_work in either(start < stop):
            if has_work:
                odometer = Odometer(shape, start)
                for _ in loop(start, stop):
                    yield odometer.index
                    odometer.advance()
