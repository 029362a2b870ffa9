"""This machine's top speeds, measured with kernels that do nothing else."""

import functools
import operator
import timeit
from collections.abc import Callable, Sequence

from lanewise.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from lanewise.graph.operands import mutable
from lanewise.graph.plan import empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Int, Span, Value, Variable, fold_lanes, loop, parallel, scratch, target
from lanewise.jit.module import Arithmetic
from lanewise.jit.targets import host
from lanewise.kernels.product import dots
from lanewise.kernels.product.coded import Paired
from lanewise.kernels.product.tile import Tile
from lanewise.kernels.views import Strided, View
from lanewise.model.constants import aligned_zeros
from lanewise.runtime.planner import compiled
from lanewise.runtime.settings import Settings

_TERMS = 1536  # of a tile's rows, which overlap so that they stay in the first-level cache
_REPEATS = 128
LARGEST_BYTES = 1 << 28  # more than any cache holds


def _store_total(out: View, row: Int, sums: Sequence[Value]) -> None:
    out[row] = fold_lanes(functools.reduce(operator.add, sums), operator.add)


def _multiply(x: View, out: View, *, tile: Tile) -> None:
    """One register tile, with the same weights at every step."""
    dot = tile.dot
    for (row,) in parallel(out.shape, _REPEATS * _TERMS):
        sums = scratch(dot.total, tile.rows * tile.width)
        rows = [x.at(row).view(dot.left) + n * dot.depth for n in range(tile.rows)]
        depth = Strided((_REPEATS, _TERMS // dot.depth), (0, dot.depth))
        tile.store(tile.multiply(rows, depth, x.at(row).view(dot.right), panel_stride=0), sums)
        vectors = (sums[Span(n, dot.lanes)] for n in range(0, tile.rows * tile.width, dot.lanes))
        _store_total(out, row, list(vectors))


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


def _tile(arithmetic: Arithmetic) -> Tile:
    on = host()
    match arithmetic:
        case Arithmetic.PAIRED | Arithmetic.PAIRED_INT16:
            plain = Arithmetic.FLOAT32 if arithmetic is Arithmetic.PAIRED else Arithmetic.INT16
            assert on.tuning.paired_tile is not None
            rows, vectors = on.tuning.paired_tile
            return Tile(Paired.of(_tile(plain).dot), vectors, rows)
        case Arithmetic.INT16:
            dot = dots.pairs(on, INT16)
        case Arithmetic.INT8:
            dot = dots.fastest(on, UINT8, INT8, INT32)
        case Arithmetic.FLOAT32:
            dot = dots.plain(on, FLOAT32, FLOAT32, FLOAT32)
    return Tile.for_columns(on, dot, None)


@functools.cache
def flops_per_second(threads: int, arithmetic: Arithmetic = Arithmetic.FLOAT32) -> float:
    """Two for each term of a sum."""
    tile = _tile(arithmetic)
    seconds = _best_seconds(functools.partial(_multiply, tile=tile), threads, 2 * _TERMS)
    return 2 * threads * tile.rows * tile.width * _TERMS * _REPEATS / seconds


@functools.cache
def _bytes_per_second(threads: int, size: int) -> float:
    length = max(size // threads // 1024, 1) * 1024 // FLOAT32.itemsize
    size = threads * length * FLOAT32.itemsize
    return LARGEST_BYTES // size * size / _best_seconds(_read, threads, length)


def bytes_per_second(threads: int, size: int = LARGEST_BYTES) -> float:
    """How fast about `size` bytes can be read again and again: from a cache, if one holds them."""
    sizes = (1 << 14, 1 << 18, 1 << 22, 1 << 26, LARGEST_BYTES)
    return _bytes_per_second(threads, max(s for s in sizes if s <= max(size, sizes[0])))
