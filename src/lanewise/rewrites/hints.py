"""Tells an operator what its choice of method or layout needs to know of its neighbours."""

import functools
from collections.abc import Callable

from lanewise.graph.compute import contiguous
from lanewise.graph.dims import hint
from lanewise.ops.axes import ELEMENTWISE, MOVES
from lanewise.ops.pruning import kept_share, pruned_time
from lanewise.ops.sparse_rows import may_skip, product_of_sparse_rows
from lanewise.ops.tflite.scaling import activated
from lanewise.rewrites.graph import Edge, Operation, apply, current_graph, reapply
from lanewise.rewrites.matcher import constant, op, rule, tensor
from lanewise.rewrites.quantized import DEQUANTIZE, QUANTIZE

_LONGEST_EPILOGUE = 6  # operations
_KEEP_LAYOUT = {*ELEMENTWISE, *QUANTIZE, *DEQUANTIZE}
_FURTHEST_RELU = 5  # likewise
_MUCH_LARGER = 4
_ADDITIONS = "Add", "Sum", "tflite.ADD"
# Shares that are not zero. After a normalisation it is a half before training, and less after it.
_AFTER_RELU, _AFTER_RESIDUAL = 0.42, 0.62
_LEAST_DEPTH, _LEAST_COLUMNS = 256, 96


def _only_leaves(edge: Edge) -> bool:
    edges = {edge}
    for _ in range(_LONGEST_EPILOGUE + 1):
        readers = {reader for x in edges for reader, _ in x.readers} - {current_graph().results}
        if any(reader.operator not in _KEEP_LAYOUT for reader in readers):
            return False
        edges = {reader.output for reader in readers}
    return not edges


@rule(op(("Conv", "ConvTranspose")))
def result_in_planes(root: Operation) -> Edge | None:
    """A model's outputs are contiguous, whatever lies behind them."""
    return reapply(root, to_planes=1) if _only_leaves(root.output) else None


@rule(op(("Resize", "Upsample"), tensor("x")))
def enlarged_in_planes(root: Operation, x: Edge) -> Edge | None:
    """A segmenter's scores are turned while they are small."""
    grows = hint(root.output.tensor.size) >= _MUCH_LARGER * hint(x.tensor.size)
    is_turned = grows and not x.tensor.is_contiguous and not root.answers
    return reapply(root, apply(contiguous, x)) if is_turned and _only_leaves(root.output) else None


def _rectifies(operation: Operation) -> bool:
    given = operation.attributes
    if operation.operator == "Clip":
        return (operation.inputs[1].number if operation.inputs[1:] else given.get("min")) == 0
    is_tflite = operation.operator is activated or str(operation.operator).startswith("tflite.")
    return (
        given.get("activation") in ("RELU", "RELU6") if is_tflite else operation.operator == "Relu"
    )


def _share(x: Edge, room: int, further: Callable[[Edge, int], float]) -> float:
    if not (room and (made := x.producer)):
        return 1
    if _rectifies(made):
        source = made if made.operator == "tflite.ADD" else made.inputs[0].producer
        is_sum = source and source.operator in _ADDITIONS
        is_residual = source and is_sum and not any(term.is_constant for term in source.inputs)
        return _AFTER_RESIDUAL if is_residual else _AFTER_RELU
    if made.operator in ("Concat", "Mul"):
        shares = (further(part, room - 1) for part in made.inputs)
        return max(shares) if made.operator == "Concat" else min(shares)
    is_move = made.operator in (*MOVES, "Pad", "tflite.PAD")
    return further(made.inputs[0], room - 1) if is_move else 1


def nonzero_share(x: Edge) -> float:
    """What to expect, from the operations that lead to it."""

    @functools.cache  # many ways may lead to one tensor
    def share(edge: Edge, room: int) -> float:
        return _share(edge, room, share)

    return share(x, _FURTHEST_RELU)


@rule(op("Conv", tensor("x"), group=1))
def rectified_input(root: Operation, x: Edge) -> Edge | None:
    return reapply(root, nonzero=share) if (share := nonzero_share(x)) < 1 else None


@rule(op("MatMul", tensor("x"), constant("w")))
def rectified_rows(root: Operation, x: Edge, w: Edge) -> Edge | None:
    """A transformer's ReLU leaves far more zeros than a convolution's."""
    if w.tensor.rank != 2 or x.tensor.rank < 2 or nonzero_share(x) > _AFTER_RELU:
        return None
    depth, columns = w.tensor.shape
    pays = depth >= _LEAST_DEPTH and columns >= _LEAST_COLUMNS
    if not (pays and may_skip(x.tensor, w.tensor, depth)):
        return None
    is_pruned = pruned_time(kept_share(w.tensor), int(depth), int(columns)) < _AFTER_RELU
    return None if is_pruned else apply(product_of_sparse_rows, x, w)
