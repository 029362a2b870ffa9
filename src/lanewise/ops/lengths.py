"""Bringing one axis to a given length."""

from lanewise.graph import known
from lanewise.graph.compute import pad
from lanewise.graph.dims import Size, same
from lanewise.graph.tensor import Tensor


def lengthened(x: Tensor, axis: int, length: Size, fill: float = 0) -> Tensor:
    """`x` with `fill` after it along `axis`, which is no longer than `length`."""
    if same(x.shape[axis], length):
        return x
    borders = [(0, length - size if number == axis else 0) for number, size in enumerate(x.shape)]
    return pad(x, borders, known.constant(fill, x.dtype))
