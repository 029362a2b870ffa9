"""Calls whose outputs go into the caller's buffers, which may also be their inputs."""

import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from lanewise.errors import InvalidInputError, quote
from lanewise.runtime import cpython, journal
from lanewise.runtime.loans import Loan, LoanWord, Use

Label = Callable[[int], str]  # names each of a call's buffers, and then each of its inputs

_free = cpython.api("PyMem_RawFree", None, ctypes.c_void_p)
_Undo = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
_MEMORY, _LIMIT, _USES = int(LoanWord.MEMORY), int(LoanWord.LIMIT), int(LoanWord.USES)


@functools.cache
def _survey() -> Callable[..., bool]:
    return cpython.builtin(journal.trace, ())


def plain_loan(buffers: list[Any]) -> Loan:
    """Of dense, aligned arrays that overlap nothing. It serves any number of calls."""
    words = np.zeros(_USES + 2 * len(buffers), np.int64)
    words[LoanWord.COUNT], words[_USES : _USES + len(buffers)] = len(buffers), Use.WRITE
    return Loan(words, buffers)


def labels(outputs: Iterable[str], inputs: Iterable[str]) -> Label:
    def label(number: int) -> str:
        both = [("output", name) for name in outputs] + [("input", name) for name in inputs]
        return f"{both[number][0]} {quote(both[number][1])}"

    return label


def check_room(buffer: Any, value: Any, what: str) -> None:
    if not isinstance(value, np.ndarray) or not isinstance(buffer, np.ndarray):
        raise InvalidInputError(f"{what} and its buffer must both be tensors")
    if value.shape != buffer.shape or not np.can_cast(value.dtype, buffer.dtype, "equiv"):
        given, room = (f"{array.dtype}{list(array.shape)}" for array in (value, buffer))
        raise InvalidInputError(f"{what} is {given}, but its buffer is {room}")
    if not buffer.flags.writeable:
        raise InvalidInputError(f"the buffer for {what} is read-only")


def _check_overlaps(inputs: Sequence[Any], buffers: Sequence[Any], label: Label) -> None:
    arrays = [(n, x) for n, x in enumerate([*buffers, *inputs]) if isinstance(x, np.ndarray)]
    for (first, buffer), (second, other) in itertools.combinations(arrays, 2):
        if first >= len(buffers) or not np.shares_memory(buffer, other):
            continue
        if second < len(buffers) or buffer.ctypes.data != other.ctypes.data:
            raise InvalidInputError(
                f"the buffer for {label(first)} overlaps that of {label(second)}; "
                "an output may only share the memory of an input that starts where it does"
            )


class BoundCall:
    """One call, and the journal of what it overwrites in inputs that are also among `buffers`."""

    def __init__(self, inputs: list[Any], buffers: list[Any], memory_limit: int) -> None:
        self._words = words = np.zeros(_USES + 3 * len(buffers) + 2 * len(inputs), np.int64)
        words[_LIMIT] = memory_limit
        self._inputs, self.buffers = inputs, buffers

    def run(self, call: Callable[..., list[Any]], label: Label, offered: int = 0) -> list[Any]:
        """The outputs, where each one that has a buffer is that buffer.

        One that cannot be computed there is copied there once nothing can fail. But the last
        `offered` buffers are only used if that takes no copy.
        """
        inputs, buffers = self._inputs, self.buffers
        if _survey()(self._words, buffers, inputs):
            _check_overlaps(inputs, buffers, label)
        try:
            results = call(*inputs, Loan(self._words, buffers))
            differ = map(operator.is_not, buffers, results)
            numbers = itertools.compress(range(len(buffers) - offered), differ)
            apart = [number for number in numbers if buffers[number] is not None]
            for number in apart:
                check_room(buffers[number], results[number], label(number))
        except BaseException:
            self.undo()
            raise
        for number in apart:
            buffers[number][...] = results[number]
            results[number] = buffers[number]
        return results

    def undo(self) -> None:
        _Undo(self._words.item(LoanWord.UNDO))(self._words.ctypes.data)

    def __del__(self, free: Callable[[int], None] = _free, place: int = _MEMORY) -> None:
        if memory := self._words.item(place):
            free(memory)
