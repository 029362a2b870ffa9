"""Range."""

import math

from lanewise.dtypes import FLOAT32, FLOAT64, INT64, DType
from lanewise.errors import LimitError
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise, iota
from lanewise.graph.dims import LARGEST_SIZE, Size, ceil_div, larger
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, clamp, maths, target, where
from lanewise.ops.checks import expect, numeric
from lanewise.ops.registry import operator

_TWO_52 = 0x4330 << 48  # the bits of 2.0 ** 52, whose last place is 1
_NOT_FINITE, _NO_STEP = -1, -2


def bounded(length: Size) -> Size:
    if length >= LARGEST_SIZE:
        raise LimitError(f"a range of {LARGEST_SIZE:,} elements or more is past any memory limit")
    return length


def integer_length(start: Size, limit: Size, delta: Size) -> Size:
    expect(delta != 0, "delta must not be 0")
    distance = limit - start if delta > 0 else start - limit
    return bounded(larger(ceil_div(distance, abs(delta)), 0))


def _float_length(*bounds: Value) -> Value:
    start, limit, delta = (bound.astype(FLOAT64) for bound in bounds)
    length = clamp(maths.ceil((limit - start) / delta), 0, LARGEST_SIZE)
    is_finite = (abs(start) < math.inf) & (abs(limit) < math.inf) & (abs(delta) < math.inf)
    return where(is_finite, where(delta == 0, _NO_STEP, length), _NOT_FINITE)


def sequence(
    start: Tensor, delta: Tensor, length: Size, dtype: DType, works_in: DType = FLOAT64
) -> Tensor:
    """start + i * delta for scalars. Floats are computed in `works_in`, and rounded once."""

    def element(position: Value, first: Value, step: Value) -> Value:
        if not dtype.is_float:
            return first.astype(dtype) + position.astype(dtype) * step.astype(dtype)
        real = position.astype(FLOAT64)
        if not target().has("avx512dq"):  # few other processors convert int64 lanes
            real = (position | _TWO_52).view(FLOAT64) - 2.0**52
        return first.astype(works_in) + real.astype(works_in) * step.astype(works_in)

    return elementwise(element, iota(length), start, delta, dtype=dtype)


@operator("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype, named = numeric(start, limit, delta), {"start": start, "limit": limit, "delta": delta}
    for name, bound in named.items():
        expect(bound.size == 1, f"{name} must have one element, but it is {bound}")
    start, limit, delta = (bound.permute([]) for bound in named.values())
    if dtype.is_integer:
        first, last, step = (known.scalar(bound, name) for name, bound in named.items())
        return cast(iota(integer_length(first, last, step), first, step), dtype)
    # Reading float bounds while planning would need a plan for each value.
    length = known.scalar(elementwise(_float_length, start, limit, delta, dtype=INT64), "length")
    expect(length != _NOT_FINITE, "start, limit and delta must be finite")
    expect(length != _NO_STEP, "delta must not be 0")
    works_in = FLOAT32 if dtype.bits < 32 and stash_type == 1 else FLOAT64
    return sequence(start, delta, bounded(length), dtype, works_in)
