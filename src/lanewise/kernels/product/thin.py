"""A product with so few rows that packing the right operand would cost more than it saves."""

from lanewise.jit import Variable, ceil_div, fma, spans, target, volume
from lanewise.kernels.chunks import row_chunks
from lanewise.kernels.product.slices import terms
from lanewise.kernels.views import Fused, View

MOST_ROWS = 4
_STRETCH = 512  # columns that one task takes


def thin_product(left: View, right: View, out: Fused) -> None:
    """out[batch, row, n] = sum over depth of left[batch, row, depth] * right[batch, depth, n]."""
    *batch_shape, rows, columns = out.shape
    assert isinstance(rows, int)
    depth_shape, lanes = left.shape[len(batch_shape) + 1 :], target().lanes(out.dtype)
    vectors = 8 if rows == 1 else 4 if rows == 2 else 2
    while isinstance(columns, int) and vectors > 1 and (vectors // 2) * lanes >= columns:
        vectors //= 2
    # One wide tail keeps all the accumulators busy, where the target can mask it.
    widths = (lanes * vectors, 1) if target().masks(right.dtype) else (lanes, vectors)
    cost = ceil_div(volume(depth_shape) * rows, 2)
    for batch, start, stop in row_chunks(batch_shape, columns, _STRETCH, cost):
        for span in spans(start, stop, *widths):
            totals = [Variable(0, out.dtype, span.width) for _ in range(rows)]
            for step in terms(depth_shape, totals):
                line = right[*batch, *step, span].astype(out.dtype)
                for row, total in enumerate(totals):
                    total.set(fma(left[*batch, row, *step].astype(out.dtype), line, total))
            for row, total in enumerate(totals):
                out[*batch, row, span] = total.get()
