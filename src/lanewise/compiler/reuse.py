"""Lets an output that starts as a copy of an input take that input's memory instead.

So a loop that appends to a tensor, or scatters into one, does only the work of its new elements.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from lanewise.compiler.assemble import Result
from lanewise.compiler.program import Placement
from lanewise.graph.dims import same
from lanewise.graph.operands import Operand
from lanewise.graph.plan import Step
from lanewise.graph.tensor import Buffer, Tensor


def _copied(step: Step) -> tuple[Buffer, Buffer] | None:
    """If a step copies all of one buffer to the start of another, those two."""
    operands = [item for item in step.items if isinstance(item, Operand)]
    if len(operands) != 1 or len(step.reads) != 1 or len(step.writes) != 1:
        return None
    read, written = operands[0].expression, operands[0].target
    if not (isinstance(read, Tensor) and written and read.is_contiguous and written.is_contiguous):
        return None
    is_whole = (
        same(read.size, read.buffer.size) and same(read.offset, 0) and same(written.offset, 0)
    )
    return (read.buffer, written.buffer) if is_whole else None


def reusing_inputs(
    steps: Sequence[Step], results: Sequence[Result], spent: Mapping[Buffer, int]
) -> tuple[list[Step], list[Result]]:
    """`spent` has the register of each input that nothing needs after this program."""
    last_read, first_mutation = (
        dict[Buffer, int](),
        defaultdict[Buffer, float](lambda: float("inf")),
    )
    for position, step in enumerate(steps):
        last_read |= {tensor.buffer: position for tensor in step.reads}
        for tensor in step.mutates:
            first_mutation[tensor.buffer] = min(first_mutation[tensor.buffer], position)
    new = {r.tensor.buffer: n for n, r in enumerate(results) if r.placement is Placement.NEW}
    kept, results, spent = [], list(results), dict(spent)
    for step in steps:
        read, written = _copied(step) or (None, None)
        if read in spent and written in new and last_read[read] < first_mutation[written]:
            number = new.pop(written)
            results[number] = results[number]._replace(
                placement=Placement.REUSED, source=spent.pop(read), reused=read.size
            )
        else:
            kept.append(step)
    return kept, results
