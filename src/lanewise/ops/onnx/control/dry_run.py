"""The scan outputs of a loop without iterations, with the dtypes and shapes that its body gives.

The body is traced, and never run. A size that it would take from data counts as 0.
"""

import contextlib
from collections.abc import Sequence

from lanewise.dtypes import BOOL, FLOAT32, INT64, UINT64, DType
from lanewise.errors import LanewiseError
from lanewise.graph import known
from lanewise.graph.known import Item
from lanewise.graph.plan import current, empty
from lanewise.graph.randomness import RandomKeys
from lanewise.graph.sequences import count_of, item_of
from lanewise.graph.tensor import Ragged, Shape, Tensor
from lanewise.model.graph import Graph, Node, Port

_BY_POSITION = "SequenceAt", "SequenceInsert", "SequenceErase"


def unknown(dtype: DType, shape: Shape) -> Tensor:
    tensor = empty(dtype, shape)
    tensor.buffer.varies = True
    return tensor


def _without_rows(row: Item, port: Port) -> Tensor:
    if isinstance(row, Tensor):
        return empty(row.dtype, (0, *row.shape))
    shape = [size if isinstance(size, int) else 0 for size in port.shape or ()]
    return empty(port.dtype or FLOAT32, (0, *shape))


def _trace_operator(node: Node, values: dict[str, Item]) -> None:
    plan = current()
    plan.answers = {}
    while not values.keys() >= {*filter(None, node.outputs)}:
        plan.questions = 0
        try:
            plan.compiler.trace([node], values, ())
            return
        except known.Pause as pause:
            if isinstance(pause.function, RandomKeys):
                plan.answers[pause.ordinal] = [unknown(UINT64, ())]
            elif isinstance(asked := pause.item, Tensor):
                zeros = known.constant(0, asked.dtype).broadcast_to(asked.shape)
                plan.answers[pause.ordinal] = zeros
            else:
                return


def _trace_at_any_position(node: Node, values: dict[str, Item]) -> None:
    """Where data chooses an item of a sequence, the first one stands for it."""
    sequence, *others = current().compiler.trace((), values, node.inputs)
    if isinstance(sequence, Ragged):
        has_first = known.is_knowable(sequence.table) and count_of(sequence) > 0
        sequence = [item_of(sequence, 0) if has_first else unknown(sequence.data.dtype, (0,))]
    if isinstance(sequence, list):
        items = sequence + others[: node.operator == "SequenceInsert"]
        values[node.outputs[0]] = items[0] if items and node.operator == "SequenceAt" else items


def _trace_loop(node: Node, body: Graph, values: dict[str, Item]) -> None:
    """As if it had no iterations either."""
    given = current().compiler.trace((), values, node.inputs[: len(node.inputs) - body.captures])
    if node.operator == "Loop":
        carried = given[2:]
        inside = [unknown(INT64, ()), known.constant(True, BOOL), *carried]
    else:
        count = len(given) - node.attributes["num_scan_inputs"]
        axes = node.attributes.get("scan_input_axes") or [0] * len(given)
        carried = given[:count]
        turned = (x.move_axis(x.axis(a), 0) for x, a in zip(given[count:], axes, strict=False))
        inside = [*carried, *(unknown(x.dtype, x.shape[1:]) for x in turned)]
    values.update(zip((port.name for port in body.inputs), inside, strict=False))
    _trace(body.nodes, values)
    scanned = body.outputs[len(carried) + (node.operator == "Loop") :]
    rows = (_without_rows(values.get(port.name), port) for port in scanned)
    values.update(zip(node.outputs, (*carried, *rows), strict=False))


def _trace(nodes: Sequence[Node], values: dict[str, Item]) -> None:
    """Add to `values` whatever can be told without data."""
    for node in nodes:
        with contextlib.suppress(LanewiseError, KeyError):
            if node.operator == "If":
                arm = node.attributes["then_branch"]
                _trace(arm.nodes, values)
                results = current().compiler.trace((), values, [port.name for port in arm.outputs])
                values.update(zip(node.outputs, results, strict=True))
            elif node.operator in ("Loop", "Scan") and not node.attributes.get("batched"):
                _trace_loop(node, node.attributes["body"], values)
            else:
                _trace_operator(node, values)
        if node.operator in _BY_POSITION and node.outputs[0] not in values:
            with contextlib.suppress(LanewiseError, KeyError):
                _trace_at_any_position(node, values)
    values.pop("", None)


def no_rows(
    *given: Item, names: Sequence[str], counter: str, body: Sequence[Node], ports: Sequence[Port]
) -> tuple[Tensor, ...]:
    plan, values = current(), dict(zip(names, given, strict=True))
    # With a known counter a slice has its length, and with an unknown one no index is out of range.
    first, second = (values | {counter: x} for x in (known.constant(0, INT64), unknown(INT64, ())))
    steps, plan.steps = plan.steps, []
    _trace(body, first)
    _trace(body, second)
    plan.steps = steps
    return tuple(_without_rows(first.get(p.name) or second.get(p.name), p) for p in ports)
