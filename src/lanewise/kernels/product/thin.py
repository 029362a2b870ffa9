"""A product that packs nothing: its rows are few or its sums short. Lanes run along columns."""

from collections.abc import Sequence

from lanewise.jit import Int, Span, Variable, ceil_div, fma, loop, spans, target, volume
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.product.slices import terms
from lanewise.kernels.views import Fused, View

_MOST_TILE_ROWS = 8  # each takes a general register
_STRETCH = 512  # columns that one task takes


def thin_tile(registers: int, rows: int, needed: int) -> tuple[int, int]:
    """The rows and vectors of a register tile, where `needed` vectors cover the columns."""
    vectors = 8 if rows == 1 else 4 if rows == 2 or registers >= 32 else 2
    while vectors > 1 and -needed % vectors > needed // 4:
        vectors //= 2
    most = min(max((registers - vectors - 2) // vectors, 2), _MOST_TILE_ROWS)
    return -(-rows // -(-rows // most)), vectors


def thin_product(left: View, right: View, out: Fused, usual_columns: int = _STRETCH) -> None:
    """out[batch, row, n] = sum over depth of left[batch, row, depth] * right[batch, depth, n]."""
    *batch_shape, rows, columns = out.shape
    assert isinstance(rows, int)
    depth_shape, lanes = left.shape[len(batch_shape) + 1 :], target().lanes(out.dtype)
    needed = -(-(columns if isinstance(columns, int) else usual_columns) // lanes)
    height, vectors = thin_tile(target().registers, rows, needed)
    # One wide tail keeps all the accumulators busy, where the target can mask it.
    widths = (lanes * vectors, 1) if target().masks(right.dtype) else (lanes, vectors)
    cost, whole = ceil_div(volume(depth_shape) * rows, 2), rows - rows % height
    stretch, caches = _STRETCH, target().caches
    if caches and rows > height and isinstance(lines := depth_shape[0], int):
        # Each tile of rows reads the stretch again.
        fitting = caches.working_set // (2 * max(lines, 1) * right.dtype.itemsize)
        stretch = min(max(fitting // (lanes * vectors), 1) * lanes * vectors, _STRETCH)
    for batch, start, stop in row_chunks(batch_shape, columns, stretch, cost):
        for count, (first, last) in {height: (0, whole), rows - whole: (whole, rows)}.items():
            for top in loop(first, last, height):
                for span in spans(start, stop, *widths):
                    _tile(left, right, out, batch, [top + n for n in range(count)], span)


def _tile(
    left: View, right: View, out: Fused, batch: Sequence[Int], rows: Sequence[Int], span: Span
) -> None:
    totals = [Variable(0, out.dtype, span.width) for _ in rows]
    for step in terms(left.shape[len(batch) + 1 :], totals):
        line = right[*batch, *step, span].astype(out.dtype)
        for row, total in zip(rows, totals, strict=True):
            total.set(fma(left[*batch, row, *step].astype(out.dtype), line, total))
    for row, total in zip(rows, totals, strict=True):
        out[*batch, row, span] = total.get()
