"""Lets an output that starts as a copy of an input take that input's memory instead.

So a loop that appends to a tensor, or a call that updates a cache, does only the work of its new
elements. Whether it happens is decided in each run: the program has the copy, and also the steps
that save what is overwritten in a caller's memory, and leaves out what it does not need.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lanewise.compiler.assemble import Result
from lanewise.compiler.program import Placement
from lanewise.graph.compute import kept_before
from lanewise.graph.dims import same
from lanewise.graph.operands import Mutable, Operand, Term
from lanewise.graph.plan import Step, current
from lanewise.graph.tensor import Buffer, Tensor


def _copied(step: Step) -> tuple[Buffer, Buffer, Placement] | None:
    """If a step copies all of one buffer to the start of another, those two."""
    operands = [item for item in step.items if isinstance(item, Operand)]
    if len(operands) != 1 or len(step.writes) != 1 or len(step.reads) > len(operands[0].leaves):
        return None
    read, written, placement = operands[0].expression, operands[0].target, Placement.REUSED
    if isinstance(read, Term) and read.function is kept_before:
        read, placement = read.arguments[0], Placement.LENT
    if not (isinstance(read, Tensor) and written and read.is_contiguous and written.is_contiguous):
        return None
    is_whole = (
        same(read.size, read.buffer.size) and same(read.offset, 0) and same(written.offset, 0)
    )
    return (read.buffer, written.buffer, placement) if is_whole else None


def _saving(step: Step, buffer: Buffer) -> Step | None:
    """The step that saves what this one overwrites in the buffer, if it has one."""
    changed = [i for i in step.items if isinstance(i, Mutable) and i.tensor.buffer is buffer]
    saver = changed[0].saver if len(changed) == 1 else None
    return saver and replace(step, function=saver, flops=0)


def reusing_inputs(
    steps: Sequence[Step], results: Sequence[Result], spent: Mapping[Buffer, int]
) -> tuple[list[Step], list[Result]]:
    """`spent` has the register of each input that nothing needs after this program."""
    last_read, mutations = dict[Buffer, int](), defaultdict[Buffer, list[int]](list)
    for position, step in enumerate(steps):
        last_read |= {tensor.buffer: position for tensor in step.reads}
        for tensor in step.mutates:
            mutations[tensor.buffer].append(position)
    new = {r.tensor.buffer: n for n, r in enumerate(results) if r.placement is Placement.NEW}
    places, results, spent = [[step] for step in steps], list(results), dict(spent)
    is_exported = not current().target.threaded
    for position, step in enumerate(steps):
        if (copied := _copied(step)) is None:
            continue
        read, written, placement = copied
        is_read_later = any(at <= last_read[read] for at in mutations[written][:1])
        if read not in spent or written not in new or is_read_later:
            continue
        if is_exported and placement is Placement.LENT:
            continue
        number = new.pop(written)
        result = results[number]._replace(
            placement=placement, source=spent.pop(read), reused=read.size
        )
        if is_exported:  # its memory is planned ahead, with the copies that remain
            places[position].clear()
            results[number] = result
            continue
        savers = {at: saver for at in mutations[written] if (saver := _saving(steps[at], written))}
        can_undo = len(savers) == len(mutations[written])
        for at, saver in savers.items() if can_undo else ():
            places[at].insert(0, saver)
        results[number] = result._replace(
            copying=step, saving=tuple(savers.values()) if can_undo else None
        )
    return [step for place in places for step in place], results
