"""Tells a convolution when its result is wanted in planes, and not with its channels innermost."""

from lanewise.ops.axes import ELEMENTWISE
from lanewise.rewrites.graph import Edge, Operation, current_graph, reapply
from lanewise.rewrites.matcher import op, rule

_LONGEST_EPILOGUE = 6  # operations


def _only_leaves(edge: Edge, room: int = _LONGEST_EPILOGUE) -> bool:
    return all(
        reader is current_graph().results
        or (room and reader.operator in ELEMENTWISE and _only_leaves(reader.output, room - 1))
        for reader, _ in edge.readers
    )


@rule(op("Conv"))
def result_in_planes(root: Operation) -> Edge | None:
    """A model's outputs are contiguous, whatever lies behind them."""
    return reapply(root, to_planes=1) if _only_leaves(root.output) else None
