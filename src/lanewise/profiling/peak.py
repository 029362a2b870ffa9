"""This machine's top speeds, measured with kernels that do nothing else."""

import functools
import operator
import timeit
from collections.abc import Callable

from lanewise.dtypes import FLOAT32
from lanewise.graph.operands import mutable
from lanewise.graph.plan import empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Int, Span, Variable, fma, fold_lanes, loop, parallel, target
from lanewise.jit.targets import host
from lanewise.kernels.views import View
from lanewise.model.constants import aligned_zeros
from lanewise.runtime.planner import compiled
from lanewise.runtime.settings import Settings

_CHAINS = 12  # independent sums: enough to hide an instruction's latency, and they fit in registers
_REPEATS = 1 << 18
LARGEST_BYTES = 1 << 28  # more than any cache holds


def _store_total(out: View, row: Int, sums: list[Variable]) -> None:
    out[row] = fold_lanes(functools.reduce(operator.add, sums), operator.add)


def _multiply_add(x: View, out: View) -> None:
    lanes = target().lanes(FLOAT32)
    for (row,) in parallel(out.shape, _REPEATS):
        sums = [Variable(x[row, Span(n * lanes, lanes)]) for n in range(_CHAINS)]
        factor = x[row, Span(0, lanes)]
        for _ in loop(_REPEATS):
            for total in sums:
                total.set(fma(total, factor, factor))
        _store_total(out, row, sums)


def _read(x: View, out: View) -> None:
    lanes = target().lanes(FLOAT32)
    for (row,) in parallel(out.shape, LARGEST_BYTES):
        sums = [Variable(0.0, FLOAT32, lanes) for _ in range(8)]
        for _ in loop(LARGEST_BYTES // (x.shape[0] * x.shape[1] * FLOAT32.itemsize)):
            for start in loop(0, x.shape[1], len(sums) * lanes):
                for number, total in enumerate(sums):
                    total += x[row, Span(start + number * lanes, lanes)]
        _store_total(out, row, sums)


def _best_seconds(kernel: Callable[[View, View], None], threads: int, length: int) -> float:
    """The time of a kernel that gives each thread a row of `length` numbers."""

    def body(x: Tensor) -> Tensor:
        launch(kernel, x, mutable(out := empty(FLOAT32, x.shape[:1])))
        return out

    rows = aligned_zeros((threads, length), FLOAT32)
    rows.fill(0.5)  # untouched pages would all be the same one
    call = functools.partial(compiled(body, Settings(threads)).call, rows)
    return min(timeit.repeat(call, number=1, repeat=6))


@functools.cache
def flops_per_second(threads: int) -> float:
    """In float32."""
    length = _CHAINS * host().lanes(FLOAT32)
    return 2 * threads * length * _REPEATS / _best_seconds(_multiply_add, threads, length)


@functools.cache
def _bytes_per_second(threads: int, size: int) -> float:
    length = max(size // threads // 1024, 1) * 1024 // FLOAT32.itemsize
    size = threads * length * FLOAT32.itemsize
    return LARGEST_BYTES // size * size / _best_seconds(_read, threads, length)


def bytes_per_second(threads: int, size: int = LARGEST_BYTES) -> float:
    """How fast about `size` bytes can be read again and again: from a cache, if one holds them."""
    sizes = (1 << 14, 1 << 18, 1 << 22, 1 << 26, LARGEST_BYTES)
    return _bytes_per_second(threads, max(s for s in sizes if s <= max(size, sizes[0])))
