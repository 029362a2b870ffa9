"""Prefetching for attention. No processor follows a head's rows: they are far apart."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lanewise.dtypes import ADDRESS, UINT8
from lanewise.jit import Int, Pointer, Variable, as_value, is_static, loop, target, when, where
from lanewise.kernels.views import View


class Wanted(NamedTuple):
    """`total` rows from `first` on of [batch, row, element]. They go on in the next head."""

    rows: View
    first: Int
    total: Int


def fetcher(
    wanted: Sequence[Wanted], batch: Sequence[Int], turn: Int
) -> Callable[[Int, int], None]:
    """Takes on what is wanted at this `turn`, and gives a way to fetch some rows of that."""
    if (caches := target().caches) is None:
        return lambda *_: None
    start = Variable(0, ADDRESS)
    first, count, length, stride, wrap, size = (Variable(0) for _ in range(6))
    for number, (x, *reach) in enumerate(wanted):
        with when(is_static(x.strides[-1], 1) and as_value(turn == number)):
            start.set(x.at(batch).address)
            in_bytes = x.strides[-2], x.strides[-3] - x.shape[-2] * x.strides[-2], x.shape[-1]
            figures = *reach, x.shape[-2], *(n * x.dtype.itemsize for n in in_bytes)
            for variable, n in zip(
                (first, count, length, stride, wrap, size), figures, strict=True
            ):
                variable.set(n)

    def fetch(done: Int, rows: int) -> None:
        with when(done < count):
            row = first + done
            at = Pointer(start.get(), UINT8) + (row * stride + where(row < length, 0, wrap))
            for line in loop(0, size.get(), caches.line):
                for number in range(rows):
                    (at + (number * stride + line)).prefetch(level=2)

    return fetch
