"""Reductions and normalisations, for one row."""

from collections.abc import Callable
from dataclasses import replace

from lanewise.dtypes import FLOAT64, DType
from lanewise.jit import (
    Int,
    Span,
    Value,
    Variable,
    as_value,
    fma,
    is_nan,
    mask_bits,
    maths,
    target,
    where,
)
from lanewise.kernels.compaction import take_lowest_bit
from lanewise.kernels.rows.folds import LARGEST, PRODUCT, SMALLEST, SUM, Fold, best_position
from lanewise.kernels.rows.lanes import Segment
from lanewise.kernels.rows.traverse import Row

_PIECE_STEPS = 64


def reduce(
    x: Row,
    out: Row,
    *,
    fold: Fold,
    dtype: DType,
    before: Callable[[Value], Value] | None = None,
    after: Callable[[Value], Value] | None = None,
    count: Int | None = None,
) -> None:
    """after(fold(before(x)) / count), in `dtype`."""
    values = x.astype(dtype)
    total = (values.map(before) if before else values).fold(fold)
    if count is not None:
        divisor = as_value(count).astype(dtype)
        total = total / divisor if dtype.is_float else total // divisor
    out.put(after(total) if after else total)


def exact_product(x: Row, out: Row) -> None:
    """The product of integers, with an estimate beside it that tells whether it wrapped."""
    wrapped, estimate = x.fold_with(PRODUCT, x.astype(FLOAT64))
    # Infinity times a zero factor gives NaN, which passes: that product is 0.
    is_off = abs(estimate - wrapped.astype(FLOAT64)) > abs(wrapped.astype(FLOAT64)) * 0.25
    x.require(~is_off, f"the product does not fit in {x.dtype}")
    out.put(wrapped)


def best_of(x: Row, counter: DType, *, largest: bool = True, last: bool = False) -> Value:
    """The position of the extreme of a row that is read in order."""
    fold, method = best_position(largest=largest, last=last), x.passes.method
    is_one_vector = method.height == method.rank == 1 and 1 < method.longest <= method.depth
    if is_one_vector and target().threaded and not last:
        # A row in one vector waits for each step of a fold, so only its values are folded.
        best, span = x.fold(LARGEST if largest else SMALLEST), Span(0, method.depth, x.length)
        values = x.read(Segment(span))
        wins = mask_bits(span.mask & ((values == best) | is_nan(values)))
        # Another thread may have changed the row meanwhile.
        return take_lowest_bit(Variable(where(wins == 0, 1, wins))).astype(counter)
    if method.is_along_long_row:
        # Finding the right piece first keeps positions out of the main loop.
        lanes, extreme = target().lanes(x.dtype), LARGEST if largest else SMALLEST
        starts = x.pieces(size := _PIECE_STEPS * lanes)
        bests = starts.map(lambda at: x.piece(at, size, lanes).fold(extreme), dtype=x.dtype)
        x = x.piece(bests.fold_with(fold, starts)[1], size, method.depth)
    return x.fold_with(fold, x.positions(counter))[1]


def arg_best(
    x: Row, order: Row | None, out: Row, *, largest: bool, last: bool, counter: DType
) -> None:
    """`order` numbers the elements, if they are not read in order."""
    if order is None:
        out.put(best_of(x, counter, largest=largest, last=last))
    else:
        fold = replace(best_position(largest=largest, last=last), step=None)
        out.put(x.fold_with(fold, order.astype(counter))[1])


def hardmax(x: Row, out: Row, *, counter: DType) -> None:
    winner, one = best_of(x, counter), as_value(1, x.dtype)
    out.store(x.positions(counter).map(lambda at: where(at == winner, one, 0), dtype=x.dtype))


def normalise(
    x: Row,
    scale: Row | None,
    bias: Row | None,
    out: Row,
    mean_out: Row | None,
    inverse_deviation_out: Row | None,
    *,
    epsilon: float,
    centre: bool,
) -> None:
    """(x - mean) / deviation * scale + bias. Without `centre`, the mean is taken to be 0."""
    x, count = x.kept(), as_value(x.length).astype(x.dtype)
    if centre:
        mean = x.once(lambda total: total / count, x.fold(SUM))
        x = x.map(lambda v: v - mean)
        if mean_out:
            mean_out.put(mean)
    squares = x.map(lambda v: v * v).fold(SUM)
    inverse_deviation = x.once(lambda total: 1 / maths.sqrt(total / count + epsilon), squares)
    if inverse_deviation_out:
        inverse_deviation_out.put(inverse_deviation)
    y = x.map(lambda v: v * inverse_deviation)
    if scale and bias:
        y = y.map(fma, scale.astype(y.dtype), bias.astype(y.dtype))
    elif scale:
        y = y.map(Value.__mul__, scale.astype(y.dtype))
    elif bias:
        y = y.map(Value.__add__, bias.astype(y.dtype))
    out.store(y)
