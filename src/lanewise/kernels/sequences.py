"""Joins the items of a sequence, however many there are."""

from lanewise.jit import Variable, copy_elements, loop, require, target
from lanewise.kernels.views import View

_START, _RANK, _SHAPE = range(3)  # the columns of a sequence's table


def join(out: View, data: View, table: View, *, rank: int, axis: int | None) -> None:
    """Each item is cut into as many runs as `out` has rows, and they go side by side.

    All the items must have the first one's shape, except along `axis`.
    """
    rows, index = out.shape[0], target().index
    column = Variable(0)
    for item in loop(table.shape[0]):
        require(table[item, _RANK] == rank, "item {} has another rank than the first", item)
        size = Variable(1)
        for along in range(rank):
            length = table[item, _SHAPE + along]
            size.set(size * length.astype(index))
            if along != axis:
                is_same = length == table[0, _SHAPE + along]
                require(is_same, "item {} differs from the first along axis {}", item, along)
        run, start = size // rows, table[item, _START].astype(index)
        for row in loop(rows):
            copy_elements(out.at([row, column]), data.at(start + row * run), run)
        column += run
