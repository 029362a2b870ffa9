"""What language models spell out: repeated heads, a growing cache, weights used together."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lanewise.dtypes import UINT8, Array
from lanewise.graph import known
from lanewise.graph.dims import Size, product, same
from lanewise.graph.tensor import Tensor
from lanewise.ops.axes import RESHAPES
from lanewise.ops.microsoft.block_quantized import gather_tied_blocks, matmul_n_bits
from lanewise.ops.scaled_attention import can_move, with_past
from lanewise.rewrites.attention import axes_after, fused_attention
from lanewise.rewrites.common import reshaped, same_shape
from lanewise.rewrites.factors import Axis, arranged, finest, grown
from lanewise.rewrites.graph import Edge, Operation, apply, apply_for, current_graph, reapply
from lanewise.rewrites.joining import replace_by_columns
from lanewise.rewrites.matcher import constant, op, rule, tensor

_MOST_MOVES = 12  # between a cache and the attention that reads it
_MOST_READERS = 16  # of an input that several products share
_PACKED_PRODUCT = "com.microsoft.MatMulNBits"


class _Origin(NamedTuple):
    """The tensor of which keys or values are a rearrangement, perhaps with repeats."""

    source: Edge
    factors: list[Axis]  # of the source's axes
    axes: list[Axis]  # of the keys' or values' own
    is_private: bool  # nothing else reads what lies between the two

    @classmethod
    def of(cls, x: Edge) -> "_Origin | None":
        way = list[Edge]()
        while x.producer and len(way) < _MOST_MOVES and _only_moves(x.producer):
            way.insert(0, x)
            x = x.producer.inputs[0]
        factors = grown([], x.tensor.shape)
        axes: list[Axis] | None = factors
        for edge in way:
            if (axes := axes_after(edge, axes or [])) is None:
                return None
        is_private = all(len(edge.readers) == 1 for edge in way)
        return cls(x, factors, [finest(axis) for axis in axes or []], is_private)

    @property
    def repeats(self) -> bool:
        return len(finest(*self.axes)) > len(finest(*self.factors))

    def halves(self, root: Operation) -> list[Edge] | None:
        """The past and the new rows, if the source is a cache that can wait for `root`."""
        joining, factors = self.source.producer, finest(*self.factors)
        if not (self.is_private and joining and joining.operator == "Concat"):
            return None
        axis = self.source.tensor.axis(joining.attributes["axis"])
        in_order = factors == [factor for factor in finest(*self.axes) if factor in factors]
        if not (in_order and len(joining.inputs) == 2 and self.factors[axis] == self.axes[-2]):
            return None
        earlier = [r for r, _ in self.source.readers if () < r.position <= root.position]
        fits = axis == self.source.tensor.rank - 2 and self.factors[-1] == self.axes[-1]
        movable = fits and len(earlier) == 1 and can_move(*(x.tensor for x in joining.inputs))
        return joining.inputs if movable else None


def _only_moves(operation: Operation) -> bool:
    if operation.operator == "Tile":
        before, after = operation.inputs[0].tensor.shape, operation.output.tensor.shape
        return all(same(a, 1) or same(a, b) for a, b in zip(before, after, strict=True))
    return operation.operator in (*RESHAPES, "Transpose", "Expand")


@rule(op(fused_attention, tensor("q"), tensor("k"), tensor("v")))
def grouped_heads(root: Operation, q: Edge, k: Edge, v: Edge) -> Edge | None:
    """Heads of keys and values that were repeated for a group of queries are read as they are."""
    keys, values = _Origin.of(k), _Origin.of(v)
    if not (keys and values and keys.repeats and values.repeats):
        return None
    splits = [[[factor.size for factor in axis] for axis in x.axes[:-2]] for x in (keys, values)]
    are_whole = all(len(axis) <= 1 for x in (keys, values) for axis in x.axes[-2:])
    if not (are_whole and len(splits[0]) == len(splits[1]) and all(map(same_shape, *splits))):
        return None

    def unrepeated(x: _Origin) -> Edge:
        matrix = [next(iter(axis), None) for axis in x.axes[-2:]]
        return arranged(x.source, x.factors, [*finest(*x.axes[:-2]), *matrix])

    def split(x: Edge) -> Edge:
        shape: list[Size] = []
        for length, parts in zip(x.tensor.shape, splits[0], strict=False):
            shape += [1] * len(parts) if same(length, 1) and parts else parts or [length]
        return reshaped(x, [*shape, *x.tensor.shape[-2:]])

    if not all(splits[0]):  # an axis along which the keys broadcast already
        return None
    cached = [unrepeated(keys), unrepeated(values)]
    if not all(
        same_shape(a.tensor.shape[-2:], b.tensor.shape[-2:])
        for a, b in zip(cached, (k, v), strict=True)
    ):
        return None
    others = (split(x) if x.item else x for x in root.inputs[3:])
    return reshaped(reapply(root, split(q), *cached, *others), root.output.tensor.shape)


def attention_with_past(
    q: Tensor, past_k: Tensor, k: Tensor, past_v: Tensor, v: Tensor, *others: Any, **how: Any
) -> tuple[Tensor, ...]:
    """`fused_attention`, and the two presents."""
    k, v, past = with_past(k, v, past_k, past_v)
    return fused_attention(q, k, v, *others, past=past, **how), k, v


_ATTENTION = op(
    "Attention", tensor("q").such_that(lambda q: q.tensor.rank == 4), tensor("k"), tensor("v")
)


def _is_bare(attention: Operation) -> bool:
    """Whether an Attention node has neither a cache of its own nor further outputs."""
    return len(attention.outputs) == 1 and not any(x.item for x in attention.inputs[4:])


@rule(_ATTENTION)
def grouped_heads_of_operator(root: Operation, q: Edge, k: Edge, v: Edge) -> Edge | None:
    """The same before an Attention node, whose groups are runs of heads."""
    cached = []
    for x in k, v:
        if not (_is_bare(root) and (origin := _Origin.of(x)) and origin.repeats):
            return None
        batch, heads, *matrix = origin.axes
        if finest(*origin.factors) != finest(batch, heads[:-1], *matrix) or not heads:
            return None
        count = product([factor.size for factor in heads[:-1]])
        cached.append(reshaped(origin.source, [x.tensor.shape[0], count, *x.tensor.shape[2:]]))
    agree = same(cached[0].tensor.shape[1], cached[1].tensor.shape[1])
    return reapply(root, q, *cached) if agree else None


@rule(op(fused_attention, tensor("q"), tensor("k"), tensor("v")) | _ATTENTION)
def growing_cache(root: Operation, q: Edge, k: Edge, v: Edge) -> Edge | None:
    """The past is copied into the present by the pass that attends to it."""
    origins, parts = [_Origin.of(k), _Origin.of(v)], list[Edge]()
    for origin, x in zip(origins, (k, v), strict=True):
        if not (origin and not origin.repeats and (halves := origin.halves(root))):
            return None
        parts += [reshaped(y, [*x.tensor.shape[:-2], *y.tensor.shape[-2:]]) for y in halves]
    given = root.attributes
    if root.operator is fused_attention:
        out, *presents = apply_for(3, attention_with_past, q, *parts, *root.inputs[3:], **given)
    else:
        # A past of its own would move a causal mask or a window.
        window = max(given.get(f"{side}_window_size", -1) for side in ("left", "right"))
        if not _is_bare(root) or given.get("is_causal") or window >= 0:
            return None
        mask = root.inputs[3] if root.inputs[3:] else None
        out, *presents = apply_for(3, "Attention", q, *parts[1::2], mask, *parts[::2], **given)
    for origin, present in zip(origins, presents, strict=True):
        assert origin
        present = reshaped(present, origin.source.tensor.shape)
        for reader, number in list(origin.source.readers):
            if not () < reader.position <= root.position:
                current_graph().redirect(reader, number, present)
    return out


def _end_to_end(*parts: Array) -> Array:
    return np.concatenate(parts, None)


def joined_packed_product(
    x: Tensor, *weights: Tensor | None, widths: Sequence[int], **how: Any
) -> Tensor:
    """`weights` has the five inputs of each product that follow the first."""

    def joined(number: int) -> Tensor | None:
        if not (parts := [part for part in weights[number::5] if part]):
            return None
        size = sum(int(part.size) for part in parts)
        return known.derive(_end_to_end, parts[0].dtype, [size], *parts)

    codes, scales, *others = map(joined, range(5))
    assert codes and scales
    return matmul_n_bits(x, codes, scales, *others, **{**how, "N": sum(widths)})


def _weights(node: Operation) -> list[Tensor | None]:
    given = [edge.tensor if edge.item else None for edge in node.inputs[1:]]
    return given + [None] * (5 - len(given))


def _form(node: Operation) -> object:
    """What products must have in common to be joined; None for one that cannot be."""
    weights = _weights(node)
    is_fixed = all(edge.is_constant for edge in node.inputs[1:] if edge.item)
    width = node.attributes["N"]
    if not is_fixed or weights[3] or any(x.is_empty or x.size % width for x in weights if x):
        return None
    return {**node.attributes, "N": 0}, [x and (x.dtype, x.size // width) for x in weights]


@rule(op(_PACKED_PRODUCT, tensor("x").such_that(lambda x: 1 < len(x.readers) <= _MOST_READERS)))
def packed_products_of_one_input(root: Operation, x: Edge) -> None:
    """Queries, keys and values, or a gate and what it gates, prepare their rows once."""
    readers = [r for r, number in x.readers if number == 0 and r.operator == _PACKED_PRODUCT]
    siblings = sorted((r for r in readers if _form(r) == _form(root)), key=lambda r: r.position)
    if len(siblings) < 2 or root is not siblings[0] or _form(root) is None:
        return
    widths = [sibling.attributes["N"] for sibling in siblings]
    weights = itertools.chain.from_iterable(map(_weights, siblings))
    joined = apply(joined_packed_product, x, *weights, widths=widths, **root.attributes)
    replace_by_columns([sibling.output for sibling in siblings], joined, widths)


_TABLE = constant("table").such_that(
    lambda edge: edge.tensor.rank == 2 and edge.tensor.dtype is UINT8
)


@rule(
    op(
        "com.microsoft.GatherBlockQuantized",
        _TABLE,
        tensor("indices"),
        constant("scales"),
        gather_axis=0,
        quantize_axis=1,
    )
)
def tied_packed_table(root: Operation, table: Edge, indices: Edge, scales: Edge) -> Edge | None:
    """The table that embeds tokens also scores them, so it is held only as the product packs it."""
    bits, size = root.attributes.get("bits", 4), root.attributes.get("block_size", 128)
    rows, depth = table.tensor.shape[0], table.tensor.shape[1] * 8 // bits
    is_tied = any(
        node.inputs[1].tensor.buffer is table.tensor.buffer
        and (node.attributes["N"], node.attributes["block_size"]) == (rows, size)
        for node in current_graph().operations([_PACKED_PRODUCT])
    )
    has_zeros = any(edge.item for edge in root.inputs[3:])
    if not is_tied or has_zeros or depth % size or scales.tensor.shape != (rows, depth // size):
        return None
    return apply(gather_tied_blocks, table, indices, scales, bits=bits, block_size=size)
