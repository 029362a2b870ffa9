"""A product in which each row chooses its matrix, as in a mixture of experts."""

from lanewise.jit import (
    Variable,
    ceil_div,
    fma,
    minimum,
    parallel,
    repeat,
    scratch,
    spans,
    target,
    when,
)
from lanewise.kernels.product.slices import terms
from lanewise.kernels.views import Fused, View


def grouped_product(out: Fused, x: View, weights: View, groups: View) -> None:
    """out[row, pick] = x[row] @ weights[groups[row, pick]]; a group out of range gives nothing.

    A task keeps one strip of one matrix in the cache, and finds the rows that chose it.
    """
    (rows, picks, columns), (count, depth, _) = out.shape, weights.shape
    dtype, index, total = x.dtype.compute, target().index, rows * picks
    lanes, height = target().lanes(dtype), target().registers // 8
    strip = 4 * lanes
    for group, number in parallel([count, ceil_div(columns, strip)], depth * strip):
        found, position = scratch(index, height), Variable(0)
        with repeat(lambda: position < total):
            waiting = Variable(0)
            with repeat(lambda: (position < total) & (waiting < height)):
                found[waiting] = position.get()
                waiting += (
                    groups[position // picks, position % picks].astype(index) == group
                ).astype(index)
                position += 1
            with when(waiting > 0):
                # A short tile repeats its last row.
                flat = (found[minimum(waiting - 1, n)] for n in range(height))
                places = [(each // picks, each % picks) for each in flat]
                for span in spans(
                    number * strip, minimum(number * strip + strip, columns), lanes, 4
                ):
                    sums = [Variable(0, dtype, span.width) for _ in places]
                    for (k,) in terms([depth], sums):
                        line = weights[group, k, span]
                        for (row, _), partial in zip(places, sums, strict=True):
                            partial.set(fma(x[row, k], line, partial))
                    for n, (place, partial) in enumerate(zip(places, sums, strict=True)):
                        with when(waiting > n):
                            out[*place, span] = partial.get()
