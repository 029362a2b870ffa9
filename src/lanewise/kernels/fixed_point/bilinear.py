"""Bilinear resizing of integers in one pass, so that no partial sum reaches memory."""

from lanewise.jit import parallel, spans, target
from lanewise.kernels.views import Fused, View


def bilinear(out: Fused, x: View, rows: View, columns: View) -> None:
    """For [batch, height, width, channels].

    The tables give each new row or column its two valid sources, and then their two weights.
    """
    batch, height, width, channels = out.shape
    wide, index = out.dtype, target().index
    for image, row, column in parallel([batch, height, width], 8 * channels):
        ys, xs = (
            [(table[n, at].astype(index), table[n + 2, at].astype(wide)) for n in range(2)]
            for table, at in ((rows, row), (columns, column))
        )
        corners = [(y, x_, up * left) for y, up in ys for x_, left in xs]
        for span in spans(0, channels, target().lanes(wide)):
            a, b, c, d = (x[image, y, x_, span].astype(wide) * share for y, x_, share in corners)
            out[image, row, column, span] = (a + b) + (c + d)
