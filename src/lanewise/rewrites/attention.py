"""softmax(q @ k) @ v, with whatever a model does to each score and each weight on the way."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lanewise.dtypes import BOOL
from lanewise.graph.dims import hint
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, maths, nan_maximum, where
from lanewise.ops.axes import RESHAPES, Axes, broadcast_axis, independent
from lanewise.ops.scaled_attention import Adjustment, Past, attend, fits_a_kernel
from lanewise.rewrites.common import reshaped
from lanewise.rewrites.factors import Axis, Factor, arranged, finest, grown, present, regrouped
from lanewise.rewrites.graph import Edge, Operation, apply
from lanewise.rewrites.matcher import ANYTHING, Pattern, equal_to, match, number, op, rule, tensor
from lanewise.rewrites.softmax import softmax_axis

_MOST_LINKS = 16  # operations from the first product to the second
_LEAST_SCALE = 1e-6  # moving a factor that is no smaller past a sum risks no overflow

_BEFORE, _NUMBER, _OTHER = tensor("before"), number("number"), tensor("other")
_MODERATE = _NUMBER.such_that(lambda edge: _LEAST_SCALE < abs(edge.number or 0) < 1 / _LEAST_SCALE)
_MOVED = op((*RESHAPES, "Transpose"), _BEFORE)

# What may happen to the scores. Each function takes a score, then the tensor, then the number.
_OF_SCORES: list[tuple[Pattern, Callable[..., Value] | None]] = [
    (_MOVED, None),
    (_BEFORE * _NUMBER, lambda score, number: score * number),
    (_BEFORE / _MODERATE, lambda score, number: score * (1 / number)),
    (_BEFORE + _OTHER, lambda score, other: score + other),
    (_BEFORE - _OTHER, lambda score, other: score - other),
    (
        _BEFORE * _OTHER.such_that(lambda edge: edge.number is None),
        lambda score, other: score * other,
    ),
    (op("Max", _BEFORE, _OTHER), nan_maximum),
    (
        op("Where", _OTHER, _BEFORE, _NUMBER),
        lambda score, other, number: where(other != 0, score, number),
    ),
    (
        op("Where", _OTHER, _NUMBER, _BEFORE),
        lambda score, other, number: where(other != 0, number, score),
    ),
    (op("Tanh", _BEFORE), maths.tanh),
]

_SOFTMAX = op("Softmax", _BEFORE).named("softmax")
_CLEARED = op("Where", op("IsNaN", _SOFTMAX).unshared, equal_to(0), _SOFTMAX)
# Weights may be masked again, so that a query that sees no key gives zeros. The same mask has left
# such a query finite scores, so a choice of 0 is a product with 0.
_MASK = tensor("mask")
_FINITE = ANYTHING.such_that(lambda edge: edge.number is not None and math.isfinite(edge.number))
_FLAGS = op("Cast", ANYTHING.such_that(lambda edge: edge.tensor.dtype is BOOL))
_GATED = _SOFTMAX * _FLAGS.named("mask")
_KEPT = _SOFTMAX & op("Softmax", op("Where", _MASK, ANYTHING, _FINITE))
_DROPPED = _SOFTMAX & op("Softmax", op("Where", _MASK, _FINITE))
_WEIGHTS = (
    _SOFTMAX
    | _CLEARED.named("cleared")
    | op("Where", _MASK, _KEPT, equal_to(0))
    | op("Where", _MASK, equal_to(0), _DROPPED).named("inverted")
    | _GATED
    | _GATED.unshared + equal_to(0) * _FLAGS  # a Where, as tf2onnx spells it
)
_SCALED = tensor("k") * _MODERATE | tensor("k") / _MODERATE


class _Link(NamedTuple):
    """An operation on the way, by its result."""

    edge: Edge
    function: Callable[..., Value] | None = None
    other: Edge | None = None


def _chains(scores: Edge, room: int) -> Iterator[list[_Link]]:
    """The ways to read `scores` as a product, and what happens to it in order."""
    if len(scores.readers) > 1 or not room:
        return
    if scores.operator == "MatMul":
        yield [_Link(scores)]
    for pattern, function in _OF_SCORES:
        for found in pattern.matches(scores, {}):
            bound = function
            if function and "number" in found:
                bound = functools.partial(function, number=found["number"].number)
            link = _Link(scores, bound, found.get("other"))
            yield from ([*links, link] for links in _chains(found["before"], room - 1))


def axes_after(edge: Edge, axes: list[Axis]) -> list[Axis] | None:
    """Of an edge that moves or broadcasts a tensor with these axes."""
    assert edge.producer
    if edge.operator == "Transpose":
        order = edge.producer.attributes.get("perm", range(edge.tensor.rank)[::-1])
        return [axes[axis] for axis in order]
    return (regrouped if edge.operator in RESHAPES else grown)(axes, edge.tensor.shape)


def _followed(links: Sequence[_Link]) -> dict[Edge, list[Axis]] | None:
    """The axes after each link."""
    axes: list[Axis] | None = []
    after = {}
    for edge, *_ in links:
        if (axes := axes_after(edge, axes or [])) is None:
            return None
        after[edge] = axes
    return after


def _unscaled(k: Edge) -> tuple[Edge, float]:
    """Keys may be a long cache, so their factor is applied to the scores."""
    found = match(_SCALED, k)
    if not (found and found["k"].tensor.rank == k.tensor.rank):
        return k, 1.0
    factor = found["number"].number or 1.0
    return found["k"], factor if k.operator == "Mul" else 1 / factor


def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    *others: Tensor,
    functions: list[tuple[Callable[..., Value], bool]],
    scale: float,
    clears_nan: bool,
    past: Past | None = None,
) -> Tensor:
    """Each function that is marked takes the next of `others`."""
    rest = iter(others)
    return attend(
        q,
        k,
        v,
        scale=scale,
        adjustments=[Adjustment(f, next(rest) if takes else None) for f, takes in functions],
        gate=gate,
        past=past,
        unseeing=0.0 if clears_nan else math.nan,
        clears_nan=clears_nan,
    )


@independent(fused_attention)
def _(
    along: int, out: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Tensor, **_: object
) -> Axes:
    if along != out.rank - 2:
        return None
    return [q.rank - 2, None, None, *(broadcast_axis(along, out, x) for x in others)]


def _fused(
    root: Operation, side: int, links: list[_Link], softmax: Edge, gate: _Link, clears_nan: bool
) -> Edge | None:
    """The weights are input `side` of `root`. All operands become [*batch, rows, columns]."""
    first, axis = links[0].edge.producer, softmax_axis(softmax)
    assert first is not None
    if any(x.tensor.rank < 2 or x.tensor.is_empty for x in (*first.inputs, *root.inputs)):
        return None
    if axis is None or not (after := _followed(links)):
        return None
    # Of each product's two matrix axes, one is the keys'.
    key = finest(after[softmax][axis])
    *scored_batch, rows, columns = map(finest, after[first.output])
    weighed = after[root.inputs[side]]
    turned = columns != key
    if len(key) > 1 or (turned and rows != key) or finest(weighed[-1 - side]) != key:
        return None
    (left, right), v = first.inputs, root.inputs[1 - side]
    size, value_size = left.tensor.shape[-1], v.tensor.shape[-1 - side]
    if not fits_a_kernel(size, value_size):
        return None
    depth, width = grown([], [size, value_size])
    q, k = (right, left) if turned else (left, right)
    k, scale = _unscaled(k)
    in_left, in_right = [*scored_batch, rows, depth], [*scored_batch, depth, columns]
    in_q, in_k = (in_right, in_left) if turned else (in_left, in_right)
    mixed_batch = grown(weighed[:-2], root.output.tensor.shape[:-2])
    in_v = [*mixed_batch, *([width, key] if side else [key, width])]
    in_out = finest(*mixed_batch, *([width, weighed[-1]] if side else [weighed[-2], width]))
    queries = [f for f in (columns if turned else rows) if f not in present(v, in_v)]
    query = max(queries, key=lambda factor: hint(factor.size), default=None)
    batch = [factor for factor in in_out if factor is not query and factor not in width]
    by_key, by_depth, by_width = (next(iter(each), None) for each in (key, depth, width))

    def operand(x: Edge, axes: list[Axis], *matrix: Factor | None) -> Edge:
        return arranged(x, axes, [*batch, *matrix])

    def of_scores(link: _Link) -> Edge | None:
        return link.other and operand(link.other, after[link.edge], query, by_key)

    out = apply(
        fused_attention,
        operand(q, in_q, query, by_depth),
        operand(k, in_k, by_key, by_depth),
        operand(v, in_v, by_key, by_width),
        of_scores(gate),
        *(of_scores(link) for link in links if link.other),
        functions=[(link.function, link.other is not None) for link in links if link.function],
        scale=scale,
        clears_nan=clears_nan,
    )
    made = [[factor] if factor else [] for factor in (*batch, query, by_width)]
    return reshaped(arranged(out, made, in_out), root.output.tensor.shape)


@rule(op("MatMul"))
def attention(root: Operation) -> Edge | None:
    for side, weights in enumerate(root.inputs):
        moves: list[_Link] = []
        while len(weights.readers) == 1 and len(moves) < _MOST_LINKS and match(_MOVED, weights):
            assert weights.producer
            moves.insert(0, _Link(weights))
            weights = weights.producer.inputs[0]
        if not (found := match(_WEIGHTS.unshared, weights)):
            continue
        softmax, mask, clears_nan = found["softmax"], found.get("mask"), "cleared" in found
        if len(softmax.readers) > 1 + clears_nan:
            continue
        gate = _Link(weights, other=apply("Not", mask) if "inverted" in found else mask)
        for links in _chains(found["before"], _MOST_LINKS):
            way = [*links, _Link(softmax), _Link(weights), *moves]
            if out := _fused(root, side, way, softmax, gate, clears_nan):
                return out
    return None
