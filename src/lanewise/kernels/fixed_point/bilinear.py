"""Bilinear resizing of integers, with only one row of partial sums in memory."""

from collections.abc import Iterator

from lanewise.jit import Int, Span, Value, ceil_div, loop, minimum, parallel, target, worker
from lanewise.kernels.views import Fused, View

FRACTION_BITS = 10  # of a weight


def _between(a: Value, b: Value, weight: Value) -> Value:
    return (a << FRACTION_BITS) + (b - a) * weight


def bilinear(out: Fused, lines: View, x: View, rows: View, columns: View) -> None:
    """For [batch, height, width, channels], with a vector of channels or more.

    The tables give each new row or column its two valid sources, and the weight of the second.
    Each thread has one of the `lines`, which are like a row of `x`.
    """
    batch, height, width, channels = out.shape
    wide, lanes = out.dtype, target().lanes(out.dtype)

    def taps(table: View, at: Int) -> tuple[Value, Value, Value]:
        first, second = (table[n, at].astype(target().index) for n in range(2))
        return first, second, table[2, at].astype(wide)

    def vectors() -> Iterator[Span]:
        """The last overlaps the one before, since a tail of bytes is slow."""
        for number in loop(ceil_div(channels, lanes)):
            yield Span(minimum(number * lanes, channels - lanes), lanes)

    for image, row in parallel([batch, height], 4 * (width + x.shape[2]) * channels):
        mine, (above, below, down) = worker(), taps(rows, row)
        for column in loop(x.shape[2]):
            for span in vectors():
                a, b = (x[image, y, column, span].astype(wide) for y in (above, below))
                lines[mine, column, span] = _between(a, b, down)
        for column in loop(width):
            left, right, across = taps(columns, column)
            for span in vectors():
                a, b = lines[mine, left, span], lines[mine, right, span]
                out[image, row, column, span] = _between(a, b, across)
