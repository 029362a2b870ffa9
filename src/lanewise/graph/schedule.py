"""From the steps that operators asked for to the kernel launches that a program makes."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from lanewise.graph.bands import in_bands
from lanewise.graph.dims import hint
from lanewise.graph.fuse import fuse
from lanewise.graph.plan import Step, current
from lanewise.graph.tensor import Buffer

# A constant is recomputed in each call if it is larger than this, and than what it is made from.
_FOLDED_BYTES = 1 << 24
_FOLDED_APART_BYTES = 1 << 14  # a copy of less for each plan costs less than a program of its own


def _live(steps: Sequence[Step], outputs: Collection[Buffer]) -> list[Step]:
    needed, kept = set(outputs), []
    for step in reversed(steps):
        written = [t.buffer for t in step.writes if t.buffer.constant is None]
        if not step.writes or any(b in needed or b.address is not None for b in written):
            needed.update(tensor.buffer for tensor in step.reads)
            kept.append(step)
    return kept[::-1]


def producers(buffers: Sequence[Buffer]) -> list[Step]:
    """The steps that these buffers come from, in order."""
    seen, pending = set(buffers), list(buffers)
    steps: dict[Step, None] = {}
    while pending:
        for step in pending.pop().writers:
            steps[step] = None
            fresh = {t.buffer for t in step.reads if t.buffer.constant is None} - seen
            seen |= fresh
            pending += fresh
    return sorted(steps, key=lambda step: step.number)


def _bytes(buffer: Buffer) -> int:
    return hint(buffer.size) * buffer.dtype.itemsize


def _batches(buffers: Sequence[Buffer]) -> list[list[Buffer]]:
    """Those to fold together. A constant is known by the program that makes it, and plans share
    what has one name. So a large one only goes with those that it has steps in common with."""
    parents: dict[Buffer, Buffer] = {}

    def root(buffer: Buffer) -> Buffer:
        while (parent := parents.get(buffer, buffer)) is not buffer:
            parents[buffer] = parents.get(parent, parent)
            buffer = parent
        return buffer

    for step in producers(buffers):
        first, *others = (t.buffer for t in (*step.writes, *step.reads) if t.buffer.writers)
        for other in (buffer for buffer in others if buffer.constant is None):
            parents[root(other)] = root(first)
    large = {root(buffer) for buffer in buffers if _bytes(buffer) >= _FOLDED_APART_BYTES}
    batches: dict[Buffer | None, list[Buffer]] = {}
    for buffer in buffers:
        batches.setdefault(root(buffer) if root(buffer) in large else None, []).append(buffer)
    return [*batches.values()]


def _fold(steps: Sequence[Step], outputs: Collection[Buffer]) -> None:
    """Turn the buffers that never vary, and that varying steps read, into constants."""
    for buffer in outputs:
        buffer.varies = True
    changed = True
    while changed:
        changed = False
        for step in steps:
            limit = max(_FOLDED_BYTES, sum(_bytes(tensor.buffer) for tensor in step.reads))
            if step.varies or any(_bytes(tensor.buffer) > limit for tensor in step.writes):
                changed |= not all(tensor.buffer.varies for tensor in step.writes)
                for tensor in step.writes:
                    tensor.buffer.varies = True
    reads = (t.buffer for step in steps if step.varies or not step.writes for t in step.reads)
    foldable = [b for b in dict.fromkeys(reads) if b.writers and not b.varies and not b.constant]
    for batch in _batches(foldable):
        for buffer, value in zip(batch, current().compiler.evaluate(batch), strict=True):
            buffer.constant = current().constants.setdefault(value.key, value)


def _lowered(step: Step) -> list[Step]:
    if not step.deferred:
        return [step]
    plan = current()
    outer = plan.steps, plan.label
    plan.steps, plan.label = [], step.label
    try:
        step.function(*step.arguments, **step.keywords)
        launches = [launch for inner in plan.steps for launch in _lowered(inner)]
    finally:
        plan.steps, plan.label = outer
    if launches:
        launches[-1] = replace(launches[-1], flops=launches[-1].flops + step.flops)
    return launches


def schedule(steps: Sequence[Step], outputs: Collection[Buffer], *, fold: bool) -> list[Step]:
    """Drop dead steps, fold constants, fuse, and lower what was deferred."""
    steps = _live(steps, outputs)
    if fold:
        _fold(steps, outputs)
        steps = _live(steps, outputs)
    if current().optimise:
        steps = in_bands(fuse(steps, outputs), outputs)
    return [launch for step in steps for launch in _lowered(step)]
