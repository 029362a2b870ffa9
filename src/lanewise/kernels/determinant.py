"""Determinants by Gaussian elimination with partial pivoting."""

from lanewise.jit import Variable, is_nan, loop, parallel, spans, target, when, where
from lanewise.kernels.views import Fused, View


def determinant(out: Fused, matrices: View) -> None:
    """`matrices` is [batch, n, n], and is destroyed."""
    batch, size, _ = matrices.shape
    width = target().lanes(matrices.dtype)
    for (item,) in parallel([batch], size * size * size):
        product = Variable(1, matrices.dtype)
        for column in loop(size):
            best, pivot = Variable(column), Variable(matrices[item, column, column])
            for row in loop(column + 1, size):
                candidate = matrices[item, row, column]
                with when((abs(candidate) > abs(pivot)) | is_nan(candidate)):
                    best.set(row)
                    pivot.set(candidate)
            product.set(product * where(best == column, pivot, -pivot))
            for span in spans(column, size, width):
                chosen, displaced = matrices[item, best, span], matrices[item, column, span]
                matrices[item, best, span], matrices[item, column, span] = displaced, chosen
            with when(pivot != 0):
                for row in loop(column + 1, size):
                    factor = matrices[item, row, column] / pivot
                    for span in spans(column + 1, size, width):
                        matrices[item, row, span] -= factor * matrices[item, column, span]
        out[item] = product
