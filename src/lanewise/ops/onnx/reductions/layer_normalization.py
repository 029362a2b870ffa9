"""Normalisation by each row's own statistics."""

from collections.abc import Sequence

from lanewise.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from lanewise.graph.operands import result, source
from lanewise.graph.tensor import Tensor
from lanewise.kernels.rows import reductions as kernels
from lanewise.ops.checks import expect, floating
from lanewise.ops.registry import operator
from lanewise.ops.rows import like, over_rows, per_row

_STASH_TYPES = {1: FLOAT32, 10: FLOAT16, 11: FLOAT64, 16: BFLOAT16}


def normalise(
    x: Tensor,
    axes: Sequence[int],
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float,
    centre: bool = True,
    dtype: DType | None = None,
    statistics: DType | None = None,
) -> tuple[Tensor, ...]:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias over `axes`, all broadcast to `x`.

    Without `centre` the mean counts as 0. The result comes alone in a tuple or, given a dtype for
    the `statistics`, with the mean (if `centre`) and the inverse deviation.
    """
    floating(x)
    out = like(x, dtype)
    mean = per_row(x, axes, statistics) if statistics and centre else None
    inverse_deviation = per_row(x, axes, statistics) if statistics else None
    results = [tensor and result(tensor) for tensor in (out, mean, inverse_deviation)]
    operands = (source(x), scale, bias, *results)
    over_rows(kernels.normalise, axes, *operands, cost=5, epsilon=epsilon, centre=centre)
    return tuple(filter(None, (out, mean, inverse_deviation)))


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    floating(scale, bias)
    statistics = None
    if outputs > 1:  # only these depend on stash_type, which some converters leave at 0
        expect(stash_type in _STASH_TYPES, f"stash_type {stash_type} is no floating-point type")
        statistics = _STASH_TYPES[stash_type]
    axes = range(x.axis(axis), x.rank)
    return normalise(x, axes, scale, bias, epsilon=epsilon, statistics=statistics)


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    axes = range(x.axis(axis), x.rank)
    return normalise(x, axes, scale, epsilon=epsilon, centre=False, dtype=floating(scale))[0]
