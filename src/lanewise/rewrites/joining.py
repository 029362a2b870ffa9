"""Products of one input become one, with the biases and scales that follow them."""

import itertools
from collections.abc import Sequence

import numpy as np

from lanewise.dtypes import FLOAT32, Array
from lanewise.graph import known
from lanewise.graph.dims import same
from lanewise.graph.plan import current
from lanewise.graph.tensor import Tensor
from lanewise.ops.axes import ELEMENTWISE
from lanewise.ops.products import sums_of_products
from lanewise.rewrites.common import same_shape
from lanewise.rewrites.graph import Edge, Operation, Operator, apply, current_graph, reapply
from lanewise.rewrites.matcher import constant, match, op, rule, tensor
from lanewise.rewrites.quantized import QUANTIZE
from lanewise.rewrites.selection import window

_MOST_WEIGHTS = 1 << 20  # beside a larger product, starting the threads once more costs nothing
_MOST_READERS = 256  # of one input, each of which looks at the others
_MOST_FOLLOWERS = 4  # as in Cast, Mul, Add and an activation
_FOLLOWERS = ELEMENTWISE - {"Clip"}  # whose bounds are one for all columns

# The inputs that have a value for each column.
_BY_COLUMN: dict[Operator, tuple[int, ...]] = {
    "MatMul": (1,),
    sums_of_products: (1,),
    "MatMulInteger": (1, 3),
    "com.microsoft.DynamicQuantizeMatMul": (1, 2, 3, 4),
    "com.microsoft.MatMulIntegerToFloat": (1, 3, 5, 6),
}
_PRODUCT = op(
    _BY_COLUMN,
    tensor("x").such_that(lambda x: not x.is_constant and len(x.readers) <= _MOST_READERS),
    constant("w").such_that(
        lambda w: w.tensor.rank == 2 and not w.tensor.is_empty and w.tensor.shape[1] != 1
    ),
)


def _side_by_side(*parts: Array) -> Array:
    return np.concatenate(parts, -1)


def _are_alike(edges: Sequence[Edge]) -> bool:
    first = edges[0]
    if all(edge is first for edge in edges) or all(edge.item is None for edge in edges):
        return True
    return all(
        edge.number is not None
        and repr(edge.number) == repr(first.number)  # which tells the two zeros apart
        and (edge.tensor.dtype, edge.tensor.rank) == (first.tensor.dtype, first.tensor.rank)
        for edge in edges
    )


class _Joiner:
    """Puts an edge of each sibling side by side, in the place of `root`."""

    def __init__(self, root: Operation, widths: Sequence[int]) -> None:
        self._root, self._widths = root, widths

    def shared(self, edges: Sequence[Edge]) -> Edge | None:
        maker = edges[0].producer
        is_ready = maker is None or maker.position < self._root.position
        return edges[0] if is_ready and _are_alike(edges) else None

    def constants(self, edges: Sequence[Edge]) -> Edge | None:
        if not all(edge.is_constant for edge in edges):
            return None
        first = edges[0].tensor
        lead, parts = first.shape[:-1], list[Tensor]()
        for edge, width in zip(edges, self._widths, strict=True):
            if edge.tensor.dtype is not first.dtype or edge.tensor.shape[:-1] != lead:
                return None
            parts.append(edge.tensor.broadcast_to((*lead, width)))
        shape = [*map(int, lead), sum(self._widths)]
        return Edge(known.derive(_side_by_side, first.dtype, shape, *parts))

    def parameter(self, edges: Sequence[Edge], *, may_be_computed: bool = False) -> Edge | None:
        """One value for all columns, or one for each."""
        first = edges[0]
        if (first.item is None or all(same(n, 1) for n in first.tensor.shape[-1:])) and (
            shared := self.shared(edges)
        ):
            return shared
        if (joined := self.constants(edges)) or not may_be_computed:
            return joined
        # Dynamic quantization multiplies the input's scale by each product's own.
        makers = [edge.producer for edge in edges if edge.producer and edge.operator == "Mul"]
        if len(makers) < len(edges):
            return None
        factors = [self.parameter(each) for each in zip(*(m.inputs for m in makers), strict=True)]
        return apply("Mul", *factors) if all(factors) else None

    def product(self, siblings: Sequence[Operation]) -> Edge | None:
        inputs = [
            self.parameter(edges)
            if number in _BY_COLUMN[self._root.operator]
            else self.shared(edges)
            for number, edges in enumerate(zip(*(s.inputs for s in siblings), strict=True))
        ]
        return reapply(self._root, *inputs) if all(inputs) else None

    def follower(self, parts: Sequence[Edge], joined: Edge) -> tuple[list[Edge], Edge] | None:
        """If one elementwise operator reads each part: their results, and the same joined."""
        if any(len(part.readers) != 1 for part in parts):
            return None
        readers = [next(iter(part.readers))[0] for part in parts]
        first, others = readers[0], list[list[Edge]]()
        for part, reader in zip(parts, readers, strict=True):
            is_once = sum(x in parts for x in reader.inputs) == 1
            if not (first.operator in _FOLLOWERS and _is_like(reader, first) and is_once):
                return None
            place = reader.inputs.index(part)
            if place != first.inputs.index(parts[0]) or not same_shape(
                reader.output.tensor.shape, part.tensor.shape
            ):
                return None
            others.append([edge for edge in reader.inputs if edge is not part])
        inputs = [
            self.parameter(edges, may_be_computed=True) for edges in zip(*others, strict=True)
        ]
        if not all(inputs):
            return None
        inputs.insert(place, joined)
        return [reader.output for reader in readers], reapply(first, *inputs)


def _is_like(a: Operation, b: Operation) -> bool:
    alike = a.operator == b.operator and len(a.inputs) == len(b.inputs)
    return alike and not a.answers and a.attributes == b.attributes


def _has_epilogue(part: Edge) -> bool:
    return any(r.operator in ELEMENTWISE or r.operator in QUANTIZE for r, _ in part.readers)


@rule(_PRODUCT)
def shared_input(root: Operation, x: Edge, w: Edge) -> None:
    """Narrow products fill a tile together, and small ones start the threads once for all.

    The choice rests on the weights alone, so that all of a model's plans share one packed copy.
    """
    target = current().target
    readers = (r for r, number in x.readers if number == 0 and _is_like(r, root))
    siblings = sorted((r for r in readers if match(_PRODUCT, r.output)), key=lambda r: r.position)
    narrow = [s for s in siblings if s.inputs[1].tensor.shape[1] < 2 * target.lanes(FLOAT32)]
    are_narrow = len(narrow) > 1
    siblings = narrow if are_narrow else siblings
    widths = [int(sibling.inputs[1].tensor.shape[1]) for sibling in siblings]
    are_small = target.threaded and w.tensor.shape[0] * sum(widths) <= _MOST_WEIGHTS
    if len(siblings) < 2 or root is not siblings[0] or not (are_narrow or are_small):
        return
    joiner, parts = _Joiner(root, widths), [sibling.output for sibling in siblings]
    if not (joined := joiner.product(siblings)):
        return
    for _ in range(_MOST_FOLLOWERS):
        parts, joined = joiner.follower(parts, joined) or (parts, joined)
    if are_narrow or not any(map(_has_epilogue, parts)):  # which would become a pass of its own
        replace_by_columns(parts, joined, widths)


def replace_by_columns(parts: Sequence[Edge], joined: Edge, widths: Sequence[int]) -> None:
    axis, starts = joined.tensor.rank - 1, itertools.accumulate([0, *widths])
    for part, start, width in zip(parts, starts, widths, strict=False):
        columns = apply(window, joined, axis=axis, start=start, length=width, step=1)
        current_graph().replace(part, columns)
