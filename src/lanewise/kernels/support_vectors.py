"""The parts of support vector machines that are not matrix products."""

from lanewise.jit import (
    Int,
    Span,
    Value,
    Variable,
    any_lane,
    ceil_div,
    fma,
    is_static,
    loop,
    maximum,
    minimum,
    parallel,
    repeat,
    spans,
    target,
    where,
    worker,
)
from lanewise.kernels.views import Fused, View

_TILE_ROWS, _TILE_REGISTERS = 4, 2
_MOST_ROUNDS = 100
_TOLERANCE = 0.005  # over the number of classes; LIBSVM stops there, so its answers depend on it


def squared_distances(x: View, vectors: View, out: Fused) -> None:
    """Between the rows of `x` and the columns of `vectors`.

    The differences come first: expanded into a product, large features would cancel.
    """
    (rows, depth), count = x.shape, out.shape[1]
    height = 1 if is_static(rows, 1) else _TILE_ROWS
    registers = _TILE_REGISTERS if height > 1 else _TILE_ROWS
    for (tile,) in parallel([ceil_div(rows, height)], height * depth * count):
        taken = [minimum(tile * height + n, rows - 1) for n in range(height)]
        for span in spans(0, count, target().lanes(x.dtype), registers):
            totals = [Variable(0, x.dtype, span.width) for _ in taken]
            for feature in loop(depth):
                theirs = vectors[feature, span]
                for total, row in zip(totals, taken, strict=True):
                    difference = x[row, feature] - theirs
                    total.set(fma(difference, difference, total))
            for total, row in zip(totals, taken, strict=True):
                out[row, span] = total.get()


def couple(wins: View, out: Fused, workspace: View) -> None:
    """Each class's probability, from that of the first class winning in each pair.

    It minimises p'Qp on the simplex, one coordinate at a time (Wu, Lin and Weng, 2004, method 2).
    Rows are in the lanes. `workspace` is [threads, classes + 2, classes, lanes]: Q, p and Qp.
    """
    (rows, classes), lanes = out.shape, workspace.shape[3]
    assert isinstance(classes, int) and isinstance(lanes, int)
    whole, p, qp = Span(0, lanes), classes, classes + 1

    def get(i: Int, j: Int) -> Value:
        return workspace[worker(), i, j, whole]

    def put(i: Int, j: Int, value: Value | float) -> None:
        workspace[worker(), i, j, whole] = value

    def set_up(span: Span) -> None:
        for i in loop(classes):
            put(i, i, 0)
            put(p, i, 1 / classes)
        pair = Variable(0)
        for i in loop(classes):
            for j in loop(i + 1, classes):
                won = span.keep(wins[span, pair.get()], 0.5)
                put(i, i, fma(1 - won, 1 - won, get(i, i)))
                put(j, j, fma(won, won, get(j, j)))
                put(i, j, won * (won - 1))
                put(j, i, get(i, j))
                pair += 1

    def measure() -> tuple[Variable, Value]:
        """Computes Qp, and gives p'Qp and which rows are not yet close enough."""
        objective, error = (Variable(0, wins.dtype, lanes) for _ in range(2))
        for i in loop(classes):
            total = Variable(0, wins.dtype, lanes)
            for j in loop(classes):
                total += get(i, j) * get(p, j)
            put(qp, i, total.get())
            objective += total * get(p, i)
        for i in loop(classes):
            error.set(maximum(error.get(), abs(get(qp, i) - objective)))
        return objective, error >= _TOLERANCE / classes

    def improve(objective: Variable, is_open: Value) -> None:
        for i in loop(classes):
            change = where(is_open, (objective - get(qp, i)) / get(i, i), 0)
            put(p, i, get(p, i) + change)
            shrink = 1 / (1 + change)
            growth = change * (change * get(i, i) + 2 * get(qp, i))
            objective.set((objective + growth) * shrink * shrink)
            for j in loop(classes):
                put(qp, j, fma(change, get(i, j), get(qp, j)) * shrink)
                put(p, j, get(p, j) * shrink)

    for (group,) in parallel([ceil_div(rows, lanes)], 8 * lanes * classes * classes):
        span = Span(group * lanes, lanes, minimum(rows - group * lanes, lanes))
        set_up(span)
        rounds, goes_on = Variable(0), Variable(True)
        with repeat(lambda: goes_on & (rounds < max(_MOST_ROUNDS, classes))):
            objective, is_open = measure()
            improve(objective, is_open)
            goes_on.set(any_lane(is_open))
            rounds += 1
        for i in loop(classes):
            out[span, i] = fma(get(qp, i), 0, get(p, i))  # NaN in any pair reaches every class
