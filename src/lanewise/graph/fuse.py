"""Moves elementwise steps into their neighbours, so that their tensors never reach memory."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from lanewise.dtypes import INT16
from lanewise.graph.compute import fill
from lanewise.graph.dims import Dim, Size, hint, same
from lanewise.graph.operands import (
    Expression,
    Operand,
    Term,
    ordered,
    rebuild,
    substitute,
    tensors_of,
    viewed,
)
from lanewise.graph.plan import Step, current
from lanewise.graph.tensor import COUNTER, Buffer, Tensor, dense_strides, merge_axes
from lanewise.jit.memory import SMALL_STRIDE

_MOST_PARTS = 48  # of one fused expression: beyond this, registers and compile time run out
_SCATTERED_LANES = 8  # from this many on, a step that transposes them is quicker


def _covers(view: Tensor) -> bool:
    """Whether the view holds each element of its buffer once."""
    whole = same(view.size, view.buffer.size) and same(view.offset, 0)
    return whole and not view.is_empty and view.permute(view.memory_order).is_contiguous


def reindex(tensor: Tensor, old: Tensor, new: Tensor) -> Tensor | None:
    """Given `tensor` indexed like `old`, the same indexed like `new`, if strides can say it.

    `old` and `new` are views of one buffer, and `old` covers it. Each axis of `new` must move along
    one axis of `old`, without a carry into the next.
    """
    if old.key == new.key:
        return tensor
    runs = merge_axes([tensor.permute(old.memory_order)])[0]
    strides: list[Size] = [0] * new.rank
    pending = [axis for axis in range(new.rank) if not same(new.strides[axis], 0)]
    rest, shift = new.offset, 0 * new.offset
    for number, unit in enumerate(dense_strides(runs.shape)):
        low = high = start = rest // unit
        rest, shift = rest - start * unit, shift + start * runs.strides[number]
        for axis in list(pending):
            step = new.strides[axis] // unit
            if same(step * unit, new.strides[axis]):
                pending.remove(axis)
                strides[axis], reach = step * runs.strides[number], step * (new.shape[axis] - 1)
                low, high = (low, high + reach) if step > 0 else (low + reach, high)
        if number and not (low >= 0 and high < runs.shape[number]):
            return None
    return tensor.restride(new.shape, strides, shift)


def _reindexed(operand: Operand, old: Tensor, new: Tensor, skip: bool = False) -> Operand | None:
    """`reindex` for a whole operand. With `skip`, its views of `old`'s buffer become `new`."""
    moved = {
        id(t): new if skip and t.buffer is old.buffer else reindex(t, old, new)
        for t in operand.tensors
    }
    if None in moved.values():
        return None
    return operand.viewed(lambda tensor: moved[id(tensor)] or tensor)


def _narrows(operand: Operand) -> bool:
    sizes = (t.dtype.itemsize for t in operand.leaves if t.buffer.writers and _covers(t))
    return operand.dtype.itemsize < max(sizes, default=0)


def _widens(operand: Operand) -> bool:
    """Whether it makes wider elements of those that earlier steps leave in memory."""
    varying = (t for t in operand.leaves if t.buffer.varies and t.buffer is not COUNTER)
    sizes = [t.dtype.itemsize for t in varying if hint(t.buffer.size) >= hint(t.size)]
    return bool(sizes) and max(sizes) < min(operand.dtype.itemsize, 4)


def _only_widens(operand: Operand) -> bool:
    """One conversion is worth repeating, if each reader then loads fewer bytes."""
    return sum(isinstance(p, Term) for p in ordered(operand.expression)) == 1 and _widens(operand)


def _scatters(target: Tensor, written: Tensor) -> bool:
    """Whether a kernel that writes runs of `written` would put each lane far from the next."""
    lanes = current().target.lanes(written.dtype)
    return lanes > 1 and any(
        isinstance(step, Dim) or abs(step) > SMALL_STRIDE
        for step, unit, length in zip(target.strides, written.strides, written.shape, strict=True)
        if same(unit, 1) and isinstance(length, int) and length >= min(lanes, _SCATTERED_LANES)
    )


def _with_operands(step: Step, changed: dict[int, Operand]) -> Step:
    arguments, keywords = rebuild((step.arguments, step.keywords), lambda a: changed.get(id(a), a))
    return replace(step, arguments=arguments, keywords=keywords)


def _results(step: Step, buffer: Buffer) -> list[Operand]:
    operands = (item for item in step.items if isinstance(item, Operand))
    return [o for o in operands if o.target is not None and o.target.buffer is buffer]


def _with_epilogue(result: Operand, consumer: Operand, read: Tensor) -> Operand | None:
    """`result`, with its values passed through `consumer`, which reads them as part of `read`."""
    written = result.tensors[0]
    moved = _reindexed(consumer, read, written, skip=True) if written.dtype is read.dtype else None
    if moved is None or _scatters(moved.tensors[0], written):
        return None
    inner = result.expression
    expression = substitute(moved.expression, lambda t: inner if t.buffer is read.buffer else t)
    fits = len(ordered(expression)) <= _MOST_PARTS
    return Operand(result.dtype, expression, moved.target) if fits else None


class _Fusion:
    def __init__(self, steps: Sequence[Step], outputs: Collection[Buffer]) -> None:
        self.steps = dict(enumerate(steps))
        self.outputs = outputs
        self.readers: dict[Buffer, set[int]] = defaultdict(set)
        self.writers: dict[Buffer, set[int]] = defaultdict(set)
        self.first_mutation: dict[Buffer, int] = {}
        for position, step in enumerate(steps):
            self._put(position, step)
            for tensor in step.mutates:
                self.first_mutation.setdefault(tensor.buffer, position)

    def _put(self, position: int, step: Step) -> None:
        self.steps[position] = step
        for tensor in step.reads:
            self.readers[tensor.buffer].add(position)
        for tensor in step.writes:
            self.writers[tensor.buffer].add(position)

    def _take(self, position: int) -> Step:
        step = self.steps.pop(position)
        for tensor in (*step.reads, *step.writes):
            self.readers[tensor.buffer].discard(position)
            self.writers[tensor.buffer].discard(position)
        return step

    def fills(self) -> list[int]:
        return sorted(position for position, step in self.steps.items() if step.function is fill)

    def _is_temporary(self, buffer: Buffer) -> bool:
        return buffer.address is None and bool(self.writers[buffer]) and buffer not in self.outputs

    def _ready_at(self, tensors: Sequence[Tensor], position: int) -> bool:
        """Whether these tensors are never written from `position` on."""
        return all(max(self.writers[t.buffer], default=-1) < position for t in tensors)

    def _mutated_before(self, buffer: Buffer, position: int) -> bool:
        return self.first_mutation.get(buffer, position) < position

    def inline(self, position: int, *, into_fills: bool) -> None:
        """Compute an elementwise step's values where its readers want them."""
        producer: Operand = self.steps[position].arguments[0]
        written = producer.target
        assert written is not None
        buffer, readers = written.buffer, self.readers[written.buffer]
        # These cost no more to compute than to load, so they are worth repeating.
        free = (
            all(t.buffer is COUNTER for t in producer.leaves)
            and len(ordered(producer.expression)) < 4
        )
        if not (
            self._is_temporary(buffer)
            and len(self.writers[buffer]) == 1
            and (len(readers) == 1 or free or _only_widens(producer))
            and all((self.steps[reader].function is fill) >= into_fills for reader in readers)
            and self._ready_at(producer.leaves, position)
            and _covers(written)
        ):
            return
        changed = {r: self._inlined(self.steps[r], producer, written, free) for r in readers}
        if all(changed.values()):
            label = self._take(position).label
            for reader, step in changed.items():
                old = self._take(reader)
                is_copy = old.function is fill and isinstance(old.arguments[0].expression, Tensor)
                self._put(reader, replace(step or old, label=label if is_copy else old.label))

    def _inlined(self, reader: Step, producer: Operand, written: Tensor, free: bool) -> Step | None:
        buffer = written.buffer
        operands = [item for item in reader.items if isinstance(item, Operand)]
        uses = [leaf for operand in operands for leaf in operand.leaves if leaf.buffer is buffer]
        views = {view.key: view for view in uses}
        repeats = sum(hint(view.size) for view in views.values()) > hint(buffer.size)
        if len(uses) < sum(t.buffer is buffer for t in reader.reads) or (repeats and not free):
            return None
        rereads = (t for o in operands if o.is_reread for t in o.leaves)
        if any(t.buffer is buffer for t in rereads) and not _only_widens(producer):
            return None
        computed: dict[object, Expression] = {}
        for key, view in views.items():
            moved = _reindexed(replace(producer, target=None), written, view)
            if moved is None or view.dtype is not written.dtype:
                return None
            computed[key] = moved.expression
        changed = {
            id(o): replace(o, expression=substitute(o.expression, lambda t: computed.get(t.key, t)))
            for o in operands
        }
        if any(len(ordered(o.expression)) > _MOST_PARTS for o in changed.values()):
            return None
        return _with_operands(reader, changed)

    def append(self, position: int) -> None:
        """Make an elementwise step the epilogue of the last kernel to write a whole input of it."""
        consumer: Operand = self.steps[position].arguments[0]
        assert consumer.target is not None
        whole = [t for t in consumer.leaves if self._is_temporary(t.buffer) and _covers(t)]
        if not whole or self._mutated_before(consumer.target.buffer, position):
            return
        read = max(whole, key=lambda t: max(self.writers[t.buffer]))
        buffer, earlier = read.buffer, max(self.writers[read.buffer])
        host, others = self.steps[earlier], [t for t in consumer.leaves if t.key != read.key]
        results = _results(host, buffer)
        if not len(self.writers[buffer]) == len(self.readers[buffer]) == len(results) == 1:
            return
        # The kernel stays where it is, or else waits for the step's other inputs.
        stays = self._ready_at(others, earlier)
        can_wait = len(host.writes) == 1 and self._ready_at(host.reads, earlier)
        if earlier > position or any(t.buffer is buffer for t in others) or not (stays or can_wait):
            return
        written = results[0].tensors[0]
        fused = _with_epilogue(results[0], consumer, read) if _covers(written) else None
        if fused is not None:
            self._take(position)
            step = _with_operands(self._take(earlier), {id(results[0]): fused})
            self._put(earlier if stays else position, step)

    def distribute(self, position: int) -> list[int]:
        """Make a step the epilogue of all who write parts of its input, such as a concatenation.

        It gives the positions of the steps that took it on.
        """
        consumer: Operand = self.steps[position].arguments[0]
        assert consumer.target is not None
        joined = (t for t in consumer.leaves if len(self.writers[t.buffer]) > 1)
        read = next((t for t in joined if self._is_temporary(t.buffer) and _covers(t)), None)
        if read is None or self._mutated_before(consumer.target.buffer, position):
            return []
        buffer, others = read.buffer, [t for t in consumer.leaves if t.key != read.key]
        hosts = sorted(self.writers[buffer])
        alone = len(self.readers[buffer]) == 1 and buffer not in self.first_mutation
        if not (alone and hosts[-1] < position and self._ready_at(others, hosts[0])):
            return []
        fused = {
            id(part): _with_epilogue(part, consumer, read)
            for host in hosts
            for part in _results(self.steps[host], buffer)
        }
        changed = {key: operand for key, operand in fused.items() if operand is not None}
        if len(changed) < len(fused):
            return []
        self._take(position)
        for host in hosts:
            self._put(host, _with_operands(self._take(host), changed))
        return hosts

    def distribute_all(self, positions: set[int]) -> None:
        """Through concatenations of concatenations too. The steps that take one on join the set."""
        for position in reversed(self.fills()):
            if position in positions:
                positions.update(self.distribute(position))

    def _can_have_gaps(self, read: Tensor, written: Tensor, users: Collection[int]) -> bool:
        """Whether all who use `read` could work on `written`, say the inside of a padded tensor."""
        items = [item for user in users for item in self.steps[user].items]
        # What is pooled is often a skip, which would keep a whole concatenation alive for long.
        dense = tensors_of([i for i in items if not isinstance(i, Operand) or i.is_reread])
        views = [tensor for tensor in tensors_of(items) if tensor.buffer is read.buffer]
        return (
            read.memory_order == written.memory_order
            and any(same(stride, 1) for stride in written.strides)
            and all(tensor.buffer is not read.buffer for tensor in dense)
            and all(reindex(written, read, view) for view in views)
        )

    def elide(self, position: int) -> None:
        """Drop a plain copy by having its source live where it would be copied to."""
        copying: Operand = self.steps[position].arguments[0]
        read, written = copying.expression, copying.target
        if isinstance(read, Term) or read is None or written is None:
            return
        buffer, home = read.buffer, written.buffer
        users = self.readers[buffer] | self.writers[buffer]
        if not (
            self._is_temporary(buffer)
            and home.address is None
            and _covers(read)
            and not self._mutated_before(home, position)
            and self._ready_at([read], position)
            and (home not in self.first_mutation or max(users) == position)
        ):
            return

        alike = all(map(same, read.strides, written.strides))
        if not (alike or self._can_have_gaps(read, written, users)):
            return

        def rehome(tensor: Tensor) -> Tensor:
            if tensor.buffer is not buffer:
                return tensor
            if alike:
                return replace(tensor, buffer=home, offset=tensor.offset + written.offset)
            return (reindex(written, read, tensor) or tensor).view(tensor.dtype)

        self._take(position)
        for user in users - {position}:
            step = self._take(user)
            arguments, keywords = viewed((step.arguments, step.keywords), rehome)
            self._put(user, replace(step, arguments=arguments, keywords=keywords))
        if buffer in self.first_mutation:
            self.first_mutation[home] = self.first_mutation[buffer]


def fuse(steps: Sequence[Step], outputs: Collection[Buffer]) -> list[Step]:
    fusion = _Fusion(steps, outputs)
    # So that less reaches memory, a step that narrows stays with its producers if it can, and one
    # that widens goes with its readers.
    narrowing = {position for position in fusion.fills() if _narrows(steps[position].arguments[0])}
    for held in (narrowing, set()) if narrowing else (narrowing,):
        for position in reversed(fusion.fills()):
            if position not in held:
                fusion.inline(position, into_fills=True)
        for position in reversed(fusion.fills()):
            if _widens(fusion.steps[position].arguments[0]):
                fusion.inline(position, into_fills=False)
        for position in fusion.fills():
            fusion.append(position)
        fusion.distribute_all(held)
    # Codes that a product wants 16 bits wide are joined at that width, and not once at each.
    outs = {position: fusion.steps[position].arguments[0] for position in fusion.fills()}
    fusion.distribute_all({p for p, o in outs.items() if o.dtype is INT16 and _only_widens(o)})
    for position in reversed(fusion.fills()):
        fusion.inline(position, into_fills=False)
    for position in fusion.fills():
        fusion.elide(position)
    return [step for _, step in sorted(fusion.steps.items())]
