"""softmax(q @ k) @ v, with whatever a model does to each score on the way."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lanewise.graph.compute import reshape
from lanewise.graph.dims import same
from lanewise.graph.tensor import Shape, Tensor, broadcast_shapes
from lanewise.jit import Value, maths, where
from lanewise.ops.axes import RESHAPES, Axes, broadcast_axis, independent
from lanewise.ops.scaled_attention import Adjustment, attend, fits_a_kernel
from lanewise.rewrites.common import transposed
from lanewise.rewrites.graph import Edge, Operation, apply
from lanewise.rewrites.matcher import Found, Pattern, equal_to, match, number, op, rule, tensor
from lanewise.rewrites.softmax import softmax_axis

_MOST_LINKS = 8  # operations between the product and the softmax
_LEAST_SCALE = 1e-6  # moving a factor that is no smaller past a sum risks no overflow


def _keeps_matrices(edge: Edge) -> bool:
    assert edge.producer
    before, after = edge.producer.inputs[0].tensor.shape, edge.tensor.shape
    return min(len(before), len(after)) >= 2 and all(map(same, before[-2:], after[-2:]))


def _swaps_last_axes(edge: Edge) -> bool:
    assert edge.producer
    rank = edge.tensor.rank
    order = edge.tensor.axes(edge.producer.attributes.get("perm", range(rank)[::-1]))
    return order == [*range(rank - 2), rank - 1, rank - 2]


_SCORES, _NUMBER, _OTHER = tensor("scores"), number("number"), tensor("other")
# What may happen to the scores. Each function takes a score, then the number, then the tensor.

_LINKS: list[tuple[Pattern, Callable[..., Value] | None]] = [
    (op(RESHAPES, _SCORES).such_that(_keeps_matrices), None),
    (_SCORES * _NUMBER, lambda score, number: score * number),
    (_SCORES / _NUMBER, lambda score, number: score * (1 / number)),
    (_SCORES + _OTHER, lambda score, other: score + other),
    (_SCORES - _OTHER, lambda score, other: score - other),
    (
        op("Where", _OTHER, _SCORES, _NUMBER),
        lambda score, other, number: where(other != 0, score, number),
    ),
    (
        op("Where", _OTHER, _NUMBER, _SCORES),
        lambda score, other, number: where(other != 0, number, score),
    ),
    (op("Tanh", _SCORES), maths.tanh),
]
_PRODUCT = op("MatMul", tensor("q"), tensor("k"))
_SWAPPED_PRODUCT = op("Transpose", _PRODUCT.unshared).such_that(_swaps_last_axes)
_SCALED = tensor("k") * _NUMBER | tensor("k") / _NUMBER


class _Link(NamedTuple):
    function: Callable[..., Value] | None
    other: Edge | None
    shape: Shape  # of the scores after it


def _chains(scores: Edge, room: int) -> Iterator[tuple[Edge, list[_Link]]]:
    """The ways to read `scores` as a product, and what happens to it in order."""
    if len(scores.readers) > 1 or scores.tensor.rank < 2:
        return
    if match(_PRODUCT | _SWAPPED_PRODUCT, scores):
        yield scores, []
    for pattern, function in _LINKS if room else ():
        for found in pattern.matches(scores, {}):
            inner, factor = found["scores"], found.get("number")
            if not all(map(same, inner.tensor.shape[-2:], scores.tensor.shape[-2:])):
                continue
            if factor and scores.operator == "Div" and not _is_moderate(factor):
                continue
            bound = (
                functools.partial(function, number=factor.number)
                if factor and function
                else function
            )
            link = _Link(bound, found.get("other"), scores.tensor.shape)
            yield from ((product, [*links, link]) for product, links in _chains(inner, room - 1))


def _is_moderate(factor: Edge) -> bool:
    return _LEAST_SCALE < abs(factor.number or 0) < 1 / _LEAST_SCALE


def _unscaled(k: Edge) -> tuple[Edge, float]:
    """Keys may be a long cache, so their factor is applied to the scores."""
    found: Found | None = match(_SCALED, k)
    if not (found and _is_moderate(found["number"]) and found["k"].tensor.rank == k.tensor.rank):
        return k, 1.0
    factor = found["number"].number or 1.0
    return found["k"], factor if k.operator == "Mul" else 1 / factor


def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *others: Tensor,
    functions: list[tuple[Callable[..., Value], bool]],
    batches: list[Shape] | None,
    scale: float,
    clears_nan: bool,
) -> Tensor:
    """Each function that is marked takes the next of `others`.

    If the model reshapes the batch axes on the way, `batches` has them as each tensor meets them,
    and last as the result has them.
    """
    tensors = [q, k, v, *others]
    if batches:
        finest = max(batches, key=len)
        for place, x in enumerate(tensors):
            matrix = (1, 1, *x.shape)[-2:]
            tensors[place] = reshape(x.broadcast_to((*batches[place], *matrix)), (*finest, *matrix))
    q, k, v, *rest = tensors
    adjustments = [Adjustment(f, rest.pop(0) if takes else None) for f, takes in functions]
    out = attend(
        q,
        k.move_axis(-1, -2),
        v,
        scale=scale,
        adjustments=adjustments,
        unseeing=0.0 if clears_nan else math.nan,
        clears_nan=clears_nan,
    )
    return reshape(out, (*batches[-1], *out.shape[-2:])) if batches else out


@independent(fused_attention)
def _(
    along: int, out: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Tensor, **_: object
) -> Axes:
    if along != out.rank - 2:
        return None
    return [q.rank - 2, None, None, *(broadcast_axis(along, out, x) for x in others)]


_SOFTMAX = op("Softmax", _SCORES).named("softmax")
_CLEARED = op("Where", op("IsNaN", _SOFTMAX).unshared, equal_to(0), _SOFTMAX).unshared
_WEIGHTS = (
    _SOFTMAX.unshared
    | _CLEARED.such_that(lambda edge: edge.producer and len(edge.producer.inputs[2].readers) == 2)
).named("weights")
_RESHAPED = op(RESHAPES, _WEIGHTS).unshared.such_that(_keeps_matrices)
_LEFT = (_WEIGHTS | _RESHAPED).named("left")


@rule(
    op("MatMul", _LEFT, tensor("v"))
    | op("MatMul", tensor("turned"), op("Transpose", _LEFT).unshared.such_that(_swaps_last_axes))
)
def attention(
    root: Operation,
    scores: Edge,
    softmax: Edge,
    weights: Edge,
    left: Edge,
    v: Edge | None = None,
    turned: Edge | None = None,
) -> Edge | None:
    product, links = next(_chains(scores, _MOST_LINKS), (None, []))
    if not product or softmax_axis(softmax) != softmax.tensor.rank - 1 or scores.tensor.is_empty:
        return None
    found = match(_PRODUCT | _SWAPPED_PRODUCT, product) or {}
    q, k, v = found["q"], found["k"], v or turned
    if (
        not v
        or min(x.tensor.rank for x in (q, k, v)) < 2
        or weights.tensor.rank != softmax.tensor.rank
    ):
        return None
    if product.operator == "Transpose":
        q, k = transposed(k), transposed(q)
    (k, scale), v = _unscaled(k), transposed(v, turned)
    if not fits_a_kernel(q.tensor.shape[-1], v.tensor.shape[-1]):
        return None
    batches = None
    if left is not weights or any(link.function is None for link in links):
        shapes = [product.tensor.shape] * 2 + [left.tensor.shape]
        shapes += [link.shape for link in links if link.other]
        batches = [shape[:-2] for shape in (*shapes, left.tensor.shape)]
        # Only a reshape may change the batch here, since it mixes up what broadcasts.
        steps = zip([product.tensor.shape, *(link.shape for link in links)], links, strict=False)
        grows = any(link.function and before != link.shape for before, link in steps)
        if grows or broadcast_shapes(batches[2], v.tensor.shape[:-2]) != batches[2]:
            return None
    out = apply(
        fused_attention,
        q,
        k,
        v,
        *(link.other for link in links if link.other),
        functions=[(link.function, link.other is not None) for link in links if link.function],
        batches=batches,
        scale=scale,
        clears_nan=weights is not softmax,
    )
    return transposed(out, turned)
