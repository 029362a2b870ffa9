"""Work that nobody reads: a classifier takes one token of its last layer, so it computes one."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from lanewise.graph.dims import Size, hint, same
from lanewise.graph.tensor import Tensor
from lanewise.ops import registry
from lanewise.ops.axes import ELEMENTWISE, MOVES, RESHAPES, input_axes
from lanewise.rewrites.common import reshaped
from lanewise.rewrites.graph import Edge, Operation, apply, reapply
from lanewise.rewrites.matcher import constant, op, rule, tensor

_GATHERS = "Gather", "tflite.GATHER"
_Select = Callable[[Edge, int], Edge]  # takes the wanted positions along an axis


def window(x: Tensor, *, axis: int, start: Size, length: Size, step: Size) -> Tensor:
    return x.slice(axis, start, length, step)


def _window_of(root: Operation, x: Tensor) -> tuple[int, _Select] | None:
    """For a view that shortens one axis. It is tried on a tensor that only moves along each."""
    found = []
    for axis in (axis for axis, size in enumerate(x.shape) if not same(size, 1)):
        probe = replace(x, strides=tuple(int(a == axis) for a in range(x.rank)), offset=0)
        (view,) = registry.call(root.operator, [probe, *root.traced_on[1:]], root.attributes, 1)
        assert isinstance(view, Tensor)
        moving = [
            pair for pair in zip(view.shape, view.strides, strict=True) if not same(pair[1], 0)
        ]
        length, step = moving[0] if moving else (1, 1)
        if not (same(length, x.shape[axis]) and same(step, 1)):
            found.append((axis, {"start": view.offset, "length": length, "step": step}))
    if len(found) != 1:
        return None
    return found[0][0], lambda edge, axis: apply(window, edge, axis=axis, **found[0][1])


def _selection_of(root: Operation) -> tuple[int, _Select] | None:
    x, out = root.inputs[0].tensor, root.output.tensor
    if out.is_empty or hint(out.size) >= hint(x.size) or root.answers:
        return None
    if out.buffer is x.buffer:
        return _window_of(root, x)
    if root.operator not in _GATHERS or root.attributes.get("batch_dims"):
        return None
    indices = root.inputs[1]

    def gathered(edge: Edge, axis: int) -> Edge:
        return apply("Gather", edge, reshaped(indices, (indices.tensor.size,)), axis=axis)

    return x.axis(root.attributes.get("axis", 0)), gathered


def _region(x: Edge, axis: int) -> list[tuple[Operation, int, list[int | None]]]:
    """The operations of which only the selection is read, last first, each with the axis that is
    selected from its result and from each input."""
    uses, region = Counter([(x, axis)]), []
    pending: list[tuple[list[int], int, int, Edge]] = []

    def consider(edge: Edge, axis: int) -> None:
        if edge.producer and not edge.is_constant and uses[edge, axis] == len(edge.readers):
            latest_first = [-number for number in edge.producer.position]
            heapq.heappush(pending, ([*latest_first, 1], id(edge), axis, edge))

    consider(x, axis)
    while pending:
        *_, axis, edge = heapq.heappop(pending)
        made = edge.producer
        assert made is not None
        if made.output is not edge or made.answers or any(e.readers for e in made.outputs[1:]):
            continue
        items = [given.item for given in made.inputs]
        if axes := input_axes(made.operator, axis, edge.tensor, items, made.attributes):
            region.append((made, axis, axes))
            for given, along in zip(made.inputs, axes, strict=False):
                if along is not None:
                    uses[given, along] += 1
                    consider(given, along)
    return region


@rule(op((*_GATHERS, "Slice", "tflite.SLICE", "tflite.STRIDED_SLICE"), tensor("x").unshared))
def selected_earlier(root: Operation, x: Edge) -> Edge | None:
    """A Slice or a Gather moves up through the operators that treat its axis independently."""
    if x.is_constant or not x.tensor.dtype.is_float or not (selection := _selection_of(root)):
        return None
    axis, select = selection
    region = _region(x, axis)
    if all(made.operator in ELEMENTWISE or made.operator in MOVES for made, *_ in region):
        return None  # fusion computes only what is read of these
    narrowed: dict[tuple[Edge, int], Edge] = {}

    def part(edge: Edge, along: int | None) -> Edge:
        if along is not None and (edge, along) not in narrowed:
            narrowed[edge, along] = select(edge, along)
        return edge if along is None else narrowed[edge, along]

    for made, along, axes in reversed(region):
        inputs = [part(*pair) for pair in zip(made.inputs, axes, strict=False)]
        if made.operator in RESHAPES:
            assert axes[0] is not None
            shape, length = made.output.tensor.shape, inputs[0].tensor.shape[axes[0]]
            out = reshaped(inputs[0], (*shape[:along], length, *shape[along + 1 :]))
        else:
            out = reapply(made, *inputs)
        narrowed[made.output, along] = out
    return reshaped(narrowed[x, axis], root.output.tensor.shape)


_OF_HEADS = "num_heads", "mask_filter_value", "scale"
_SELF_ATTENTION = op("com.microsoft.Attention", tensor("x"), constant("w"), unidirectional=0)


@rule(op((window, *_GATHERS, "Slice"), _SELF_ATTENTION.unshared.named("mixed")))
def selected_queries(root: Operation, x: Edge, w: Edge, mixed: Edge) -> Edge | None:
    """onnxruntime's optimiser puts the three projections inside its attention operator."""
    made, selection = mixed.producer, _selection_of(root)
    if not (made and selection and selection[0] == 1 and w.tensor.rank == 2):
        return None
    _, _, bias, mask, *rest = (*made.inputs, Edge(None), Edge(None))
    has_rows = mask.item is not None and mask.tensor.rank > 2
    if has_rows or any(edge.item for edge in rest) or any(e.readers for e in made.outputs[1:]):
        return None
    widths = made.attributes.get("qkv_hidden_sizes") or [w.tensor.shape[1] // 3] * 3

    def projected(rows: Edge, start: Size, length: Size) -> Edge:
        part = {"start": start, "length": length, "step": 1}
        out = apply("MatMul", rows, apply(window, w, axis=1, **part))
        return apply("Add", out, apply(window, bias, axis=0, **part)) if bias.item else out

    starts = itertools.accumulate([0, *widths])
    q, k, v = map(projected, (selection[1](x, 1), x, x), starts, widths)
    given = {key: value for key, value in made.attributes.items() if key in _OF_HEADS}
    out = apply("com.microsoft.MultiHeadAttention", q, k, v, None, mask, **given)
    return reshaped(out, root.output.tensor.shape)
