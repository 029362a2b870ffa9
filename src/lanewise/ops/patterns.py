"""Recognises operators that exporters spell out in several nodes.

Each node is first lowered as it stands, with all its checks. A rule then looks back from it and may
give other outputs in its place; the steps that nothing reads any more are dropped later.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lanewise.dtypes import FLOAT32, INT64
from lanewise.graph.compute import elementwise, pad
from lanewise.graph.dims import same
from lanewise.graph.known import array, constant, from_sizes, is_constant
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, maths, where
from lanewise.ops.onnx.movement.gathers import gather
from lanewise.ops.onnx.reductions.layer_normalization import normalise
from lanewise.ops.onnx.reductions.softmax import softmax_top_k
from lanewise.ops.scaled_attention import LARGEST_HEAD, attend

_MASKING = -1e30  # adding a score to anything lower leaves it as it is


@dataclass(eq=False)
class Origin:
    """A tensor, and the node that made it."""

    tensor: Tensor
    operator: str = ""
    inputs: Sequence[Origin] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    readers: int = 0  # of its elements; a graph's output counts as one

    def operands(self, operator: str) -> Sequence[Origin]:
        """Its inputs if it is this operator, else none."""
        return self.inputs if self.operator == operator else ()

    def either_order(self, operator: str) -> list[tuple[Origin, Origin]]:
        pair = self.operands(operator)
        return [(pair[0], pair[1]), (pair[1], pair[0])] if len(pair) == 2 else []

    @property
    def number(self) -> float | None:
        """Its value, if it is a single constant."""
        single = is_constant(self.tensor) and self.tensor.size == 1
        return float(array(self.tensor).flat[0]) if single else None


Rule = Callable[[Origin], tuple[Tensor, ...] | None]
RULES: dict[str, list[Rule]] = {}


def rule(*operators: str) -> Callable[[Rule], Rule]:
    def register(found: Rule) -> Rule:
        for operator in operators:
            RULES.setdefault(operator, []).append(found)
        return found

    return register


def _mean(origin: Origin) -> tuple[Origin, list[int]] | None:
    """What a ReduceMean that keeps its dimensions averages, and over which axes."""
    inputs = origin.operands("ReduceMean")
    if not inputs or origin.tensor.rank != inputs[0].tensor.rank:
        return None
    sizes = zip(origin.tensor.shape, inputs[0].tensor.shape, strict=True)
    axes = [axis for axis, (after, before) in enumerate(sizes) if not same(after, before)]
    return (inputs[0], axes) if axes else None


def _is_square(square: Origin, of: Origin) -> bool:
    match square.operator, square.inputs:
        case "Pow", (base, exponent):
            return base is of and exponent.number == 2
        case "Mul", (a, b):
            return a is of and b is of
    return False


def _divisions(origin: Origin) -> list[tuple[Origin, Origin]]:
    """The ways to read it as a dividend and a divisor."""
    found = origin.either_order("Div")[:1]
    for x, factor in origin.either_order("Mul"):
        found += [(x, divisor) for divisor in factor.operands("Reciprocal")]
        found += [(x, d) for one, d in factor.either_order("Div")[:1] if one.number == 1]
    return found


@rule("Div", "Mul")
def _normalisation(origin: Origin) -> tuple[Tensor, ...] | None:
    """x / sqrt(mean(x^2) + epsilon), where x may itself be y - mean(y)."""
    for x, root in _divisions(origin):
        sums = [pair for total in root.operands("Sqrt") for pair in total.either_order("Add")]
        for variance, epsilon in sums:
            squares = _mean(variance)
            if not squares or not _is_square(squares[0], x) or epsilon.number is None:
                continue
            if x.tensor.rank != origin.tensor.rank or not x.tensor.dtype.is_float:
                continue
            axes = squares[1]
            for y, centre in x.either_order("Sub")[:1]:
                if (mean := _mean(centre)) and mean[0] is y and mean[1] == axes:
                    return normalise(y.tensor, axes, epsilon=epsilon.number)
            return normalise(x.tensor, axes, epsilon=epsilon.number, centre=False)
    return None


@rule("Erf")
def _erf_of_quotient(origin: Origin) -> tuple[Tensor, ...] | None:
    """As in GELU. A product is much cheaper than the division, and erf hides the difference."""
    for x, divisor in origin.inputs[0].either_order("Div")[:1]:
        if 1e-3 < abs(divisor.number or 0) < 1e3 and x.tensor.dtype is FLOAT32:
            factor = constant(1 / array(divisor.tensor), FLOAT32)
            return (elementwise(lambda v, by: maths.erf(v * by), x.tensor, factor),)
    return None


def _softmax_axis(origin: Origin) -> int | None:
    x, axis = origin.inputs[0].tensor, origin.attributes.get("axis", -1)
    spans_several = origin.attributes.get("flatten") and x.axis(axis) != x.rank - 1
    return None if spans_several or "beta" in origin.attributes else x.axis(axis)


@rule("TopK")
def _best_of_softmax(origin: Origin) -> tuple[Tensor, ...] | None:
    ranked, attributes = origin.inputs[0], origin.attributes
    if ranked.operator not in ("Softmax", "LogSoftmax") or ranked.readers > 1:
        return None
    axis = ranked.tensor.axis(attributes.get("axis", -1))
    if _softmax_axis(ranked) != axis or not attributes.get("largest", 1):
        return None
    x, k = ranked.inputs[0].tensor, origin.tensor.shape[axis]
    return softmax_top_k(x, from_sizes([k]), axis=axis, log=ranked.operator == "LogSoftmax")


def _unscaled(origin: Origin) -> tuple[Origin, float]:
    """What is left after taking off constant factors, and their product."""
    for x, factor in origin.either_order("Mul") + origin.either_order("Div")[:1]:
        number = factor.number
        if number and math.isfinite(number) and x.tensor.rank == origin.tensor.rank:
            inner, scale = _unscaled(x)
            return inner, scale * (number if origin.operator == "Mul" else 1 / number)
    return origin, 1.0


def _scores(origin: Origin) -> tuple[Origin, float, Tensor | None] | None:
    """Reads it as a matrix product times a scale, plus a bias."""
    product, scale = _unscaled(origin)
    if origin.readers > 1 or product.readers > 1:
        return None
    if product.operator == "MatMul":
        return product, scale, None
    choices = [(x, bias.tensor) for x, bias in origin.either_order("Add")]
    if masking := origin.operands("Where"):
        mask, kept_if_true = masking[0].tensor, masking[1].number is None
        x, low = masking[1:] if kept_if_true else masking[:0:-1]
        if (value := low.number) is not None and value < _MASKING:

            def as_bias(holds: Value, low: Value) -> Value:
                return where(holds == kept_if_true, 0, low)

            choices.append((x, elementwise(as_bias, mask, low.tensor, dtype=low.tensor.dtype)))
    for x, bias in choices:
        if x.operator in ("MatMul", "Mul", "Div") and (found := _scores(x)):
            return found[0], found[1], bias
    return None


@rule("MatMul")
def _attention(origin: Origin) -> tuple[Tensor, ...] | None:
    """softmax(scale * q @ k + bias) @ v, perhaps with the rows that are NaN set to zero."""
    (weights, v), unseeing, readers = origin.inputs, math.nan, 1
    if weights.operator == "Where" and weights.readers == 1:
        test, zero, weights = weights.inputs
        if list(test.operands("IsNaN")) != [weights] or zero.number != 0:
            return None
        unseeing, readers = 0.0, 2
    if weights.operator != "Softmax" or weights.readers > readers:
        return None
    found = _scores(weights.inputs[0])
    if not found or _softmax_axis(weights) != weights.tensor.rank - 1:
        return None
    product, scale, bias = found
    q, (k, k_scale) = product.inputs[0].tensor, _unscaled(product.inputs[1])
    if min(q.rank, k.tensor.rank, v.tensor.rank) < 2 or product.tensor.is_empty:
        return None
    heads = q.shape[-1], v.tensor.shape[-1]
    if not all(isinstance(size, int) and 0 < size <= LARGEST_HEAD for size in heads):
        return None
    if product.tensor.shape[-2:] != weights.tensor.shape[-2:]:
        return None
    keys = k.tensor.move_axis(-1, -2)
    return (attend(q, keys, v.tensor, scale=scale * k_scale, bias=bias, unseeing=unseeing),)


@rule("MatMul")
def _one_hot_product(origin: Origin) -> tuple[Tensor, ...] | None:
    """(x == [0, 1, 2, ...]) @ table is row x of the table, or zeros."""
    one_hot, table = origin.inputs[0], origin.inputs[1].tensor
    if table.rank != 2 or not is_constant(table):
        return None
    rows = int(table.shape[0])
    for equal in one_hot.operands("Cast"):
        for x, classes in ((a.tensor, b.tensor) for a, b in equal.either_order("Equal")):
            if not (x.rank == one_hot.tensor.rank and same(x.strides[-1], 0) and x.dtype.bits > 16):
                continue
            if not (
                is_constant(classes) and classes.size == rows and classes.shape[-1:] == (rows,)
            ):
                continue
            if (array(classes).ravel() != np.arange(rows)).any() or not np.isfinite(
                array(table)
            ).all():
                continue

            def row_of(value: Value) -> Value:
                inside = where((value >= 0) & (value < rows), value, rows)
                row = inside.astype(INT64)
                return where(row.astype(value.dtype) == inside, row, rows)

            index = elementwise(row_of, x.select(-1, 0), dtype=INT64)
            return (gather(pad(table, [(0, 1), (0, 0)], constant(0, table.dtype)), index),)
    return None
