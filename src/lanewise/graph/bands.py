"""Runs a chain of steps a band of rows at a time, so that no tensor between them is ever whole.

A wide tensor, such as the expanded one of an inverted residual, then stays in the caches, and in an
export it leaves the arena. The last step of a chain is cut into bands. Each band asks the
steps before it for the rows that it reads and that are still missing; the rows that two bands share
are moved to the front of the buffer. So nothing is computed twice.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from lanewise.graph.compute import fill
from lanewise.graph.dims import hint
from lanewise.graph.operands import Operand, tensors_of, viewed
from lanewise.graph.plan import Step, current
from lanewise.graph.tensor import Buffer, Tensor
from lanewise.model.constants import ALIGNMENT

_Function = TypeVar("_Function", bound=Callable[..., None])

_OVERREAD = 15  # integers that a step of a dot may read past a view's last
_MOST_BANDS = 32
_LEAST_SHRINKING = 2  # of the largest tensor of a chain
# In second-level caches. Smaller tensors are quick to reach in the third level, and threads would
# hand each other more of lower bands.
_LARGE_CACHES, _BAND_CACHES = 12, 2
# An export is banded for its arena. These are a large tensor and a band as parts of the most
# memory that is in use at once. Later pairs take more code, so they have to save more.
_PARTS = (2, 8), (4, 8), (4, 16), (8, 16), (8, 32)
_WORTHWHILE_SHARE = 0.85
_LEAST_PEAK = 32 << 10  # bytes; below this, the code of the bands takes more than they save


class Rows(NamedTuple):
    """These arguments of a step, by position, may all be sliced alike along any of the `axes`."""

    arguments: Collection[int]
    axes: Sequence[int]


_rules: dict[Callable[..., None], Callable[..., Rows]] = {
    fill: lambda out: Rows([0], out.target.memory_order)
}


def by_rows(rule: Callable[..., Rows]) -> Callable[[_Function], _Function]:
    """Let a kernel, or a deferred function, work on bands. `rule` gets its positional arguments."""

    def register(function: _Function) -> _Function:
        _rules[function] = rule
        return function

    return register


def _bytes(buffer: Buffer) -> int:
    return hint(buffer.size) * buffer.dtype.itemsize


def _extent(view: Tensor) -> tuple[int, int]:
    reach = sum((length - 1) * step for length, step in zip(view.shape, view.strides, strict=True))
    return int(view.offset), int(view.offset + reach + 1)


@dataclass(frozen=True)
class _Sliceable:
    step: Step
    arguments: Collection[int]
    axis: int
    target: Tensor

    @classmethod
    def of(cls, step: Step) -> "_Sliceable | None":
        if step.function not in _rules:
            return None
        arguments, axes = _rules[step.function](*step.arguments)
        operands = [step.arguments[number] for number in arguments]
        (target,) = (o.target for o in operands if isinstance(o, Operand) and o.target)
        views = list(tensors_of(operands))
        if not all(view.is_static and min(view.strides, default=0) >= 0 for view in views):
            return None
        axis = next((axis for axis in axes if target.shape[axis] > 1), None)
        return None if axis is None else cls(step, arguments, axis, target)

    @property
    def length(self) -> int:
        return int(self.target.shape[self.axis])

    def rows_before(self, end: int) -> int:
        """How many of its rows start before this element of its target's buffer."""
        rows = -(-(end - self.target.offset) // self.target.strides[self.axis])
        return min(max(int(rows), 0), self.length)

    def part(self, first: int, stop: int) -> Step:
        def sliced(view: Tensor) -> Tensor:
            return view.slice(self.axis, first, stop - first)

        given = enumerate(self.step.arguments)
        arguments = tuple(viewed(x, sliced) if n in self.arguments else x for n, x in given)
        flops = self.step.flops * (stop - first) // self.length
        return replace(self.step, arguments=arguments, flops=flops)


@dataclass
class _Band:
    """A buffer that holds the elements from `start` to `stop` of a larger one."""

    buffer: Buffer
    writers: list[_Sliceable]
    start: int = 0
    stop: int = 0
    rows_done: dict[Step, int] = field(default_factory=dict)


class _Chain:
    """The steps that take the place of `root` and of all who write the `inner` buffers."""

    def __init__(self, root: _Sliceable, inner: dict[Buffer, list[_Sliceable]], rows: int) -> None:
        self.bands = {b: _Band(Buffer(b.dtype, 0, varies=True), inner[b]) for b in inner}
        self.steps: list[Step] = []
        self.is_sound = True
        for first in range(0, root.length, rows):
            self._add(root.part(first, min(first + rows, root.length)))

    def _add(self, step: Step) -> None:
        for buffer in dict.fromkeys(t.buffer for t in step.reads if t.buffer in self.bands):
            starts, stops = zip(
                *(_extent(t) for t in step.reads if t.buffer is buffer), strict=True
            )
            stop = max(stops) + _OVERREAD * buffer.dtype.is_integer
            self._provide(self.bands[buffer], min(starts), stop, step.label)
        arguments, keywords = viewed((step.arguments, step.keywords), self._rehomed)
        self.steps.append(replace(step, arguments=arguments, keywords=keywords))

    def _rehomed(self, view: Tensor) -> Tensor:
        band = self.bands.get(view.buffer)
        return replace(view, buffer=band.buffer, offset=view.offset - band.start) if band else view

    def _provide(self, band: _Band, start: int, stop: int, label: str) -> None:
        parts = []
        for writer in band.writers:
            done, needed = band.rows_done.get(writer.step, 0), writer.rows_before(stop)
            if needed > done:
                parts.append(writer.part(done, needed))
                band.rows_done[writer.step] = needed
                low, high = _extent(writer.target.slice(writer.axis, done, needed - done))
                start, stop = min(start, low), max(stop, high)
        buffer, stop = band.buffer, max(stop, band.stop)
        start -= start % (ALIGNMENT // buffer.dtype.itemsize)  # a band keeps that of its tensor
        shared, shift = band.stop - start, start - band.start
        self.is_sound &= shift >= 0
        if shared > shift:  # moving them would overwrite them, so the band grows instead
            start = band.start
        elif shared > 0:
            kept, front = (Tensor(buffer, buffer.dtype, (shared,), (1,), at) for at in (shift, 0))
            self.steps.append(Step(fill, (Operand(buffer.dtype, kept, front),), {}, True, label))
        band.start, band.stop = start, stop
        buffer.size = max(int(buffer.size), stop - start)
        for part in parts:
            self._add(part)


def _peak(steps: Sequence[Step], outputs: Collection[Buffer]) -> int:
    """The most bytes of the arena that are in use at once."""
    uses: dict[Buffer, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        for buffer in (view.buffer for view in (*step.reads, *step.writes)):
            if buffer.address is None and buffer.constant is None and buffer not in outputs:
                uses[buffer].append(position)
    changes = [0] * (len(steps) + 1)
    for buffer, positions in uses.items():
        changes[positions[0]] += _bytes(buffer)
        changes[positions[-1] + 1] -= _bytes(buffer)
    return max(itertools.accumulate(changes))


class _Banding:
    def __init__(self, steps: Sequence[Step], outputs: Collection[Buffer], large: int) -> None:
        self.position = {step: number for number, step in enumerate(steps)}
        self.outputs, self.large = outputs, large
        self.readers: dict[Buffer, set[Step]] = defaultdict(set)
        self.writers: dict[Buffer, list[Step]] = defaultdict(list)
        for step in steps:
            for view in step.reads:
                self.readers[view.buffer].add(step)
            for view in step.writes:
                self.writers[view.buffer].append(step)

    def _is_settled(self, buffer: Buffer, step: Step) -> bool:
        """Whether nothing writes to it from `step` on."""
        return all(self.position[writer] < self.position[step] for writer in self.writers[buffer])

    def _can_wait(self, step: Step) -> bool:
        """Until the end of its chain. What it alone changes is its workspace."""
        is_settled = all(self._is_settled(view.buffer, step) for view in step.reads)
        changed = (view.buffer for view in step.mutates)
        return is_settled and all(
            self.writers[b] == [step] and not self.readers[b] for b in changed
        )

    def inner(self, reader: _Sliceable) -> dict[Buffer, list[_Sliceable]]:
        """The large buffers that only lead to `reader`, each with its writers."""
        found: dict[Buffer, list[_Sliceable]] = {}
        pending = [reader]
        while pending:
            step = pending.pop().step
            for buffer in dict.fromkeys(view.buffer for view in step.reads):
                is_own = buffer.address is None and buffer not in self.outputs
                is_large = isinstance(buffer.size, int) and _bytes(buffer) >= self.large
                if not (is_own and is_large and self.readers[buffer] == {step}):
                    continue
                writers = [w for w in map(_Sliceable.of, self.writers[buffer]) if w]
                is_all = 0 < len(writers) == len(self.writers[buffer])
                can_wait = all(
                    w.target.buffer is buffer and self._can_wait(w.step) for w in writers
                )
                if is_all and can_wait and self._is_settled(buffer, step):
                    found[buffer] = writers
                    pending += writers
        return found


def _chain(root: _Sliceable, inner: dict[Buffer, list[_Sliceable]], band: int) -> _Chain | None:
    largest = max(map(_bytes, inner))
    if current().target.caches:  # each band reads all the weights again
        steps = (each.step for each in itertools.chain([root], *inner.values()))
        band = max(
            band, *(_bytes(v.buffer) * bool(v.buffer.constant) for s in steps for v in s.reads)
        )
    count = min(-(-largest // band), _MOST_BANDS)
    chain = _Chain(root, inner, -(-root.length // count))
    held = max(_bytes(each.buffer) for each in chain.bands.values())
    return chain if chain.is_sound and _LEAST_SHRINKING * held <= largest else None


def _banded(
    steps: Sequence[Step], outputs: Collection[Buffer], large: int, band: int
) -> list[Step]:
    """Tensors of `large` bytes or more are held in bands of about `band`."""
    banding, instead = _Banding(steps, outputs, large), dict[Step, list[Step]]()
    for step in reversed(steps):
        root = None if step in instead else _Sliceable.of(step)
        if root and (inner := banding.inner(root)) and (chain := _chain(root, inner, band)):
            instead |= {writer.step: [] for writers in inner.values() for writer in writers}
            instead[step] = chain.steps
    return [new for step in steps for new in instead.get(step, [step])]


def in_bands(steps: list[Step], outputs: Collection[Buffer]) -> list[Step]:
    """`steps` are fused, and not yet lowered."""
    on = current().target
    if on.threaded and on.caches:
        large, band = (times * on.caches.second_level for times in (_LARGE_CACHES, _BAND_CACHES))
        is_any = any(_bytes(view.buffer) >= large for step in steps for view in step.writes)
        return _banded(steps, outputs, large, band) if is_any else steps
    peak = lowest = _peak(steps, outputs)
    best, least_band = steps, on.caches.working_set if on.caches else 1
    for large, band in _PARTS if peak >= _LEAST_PEAK else ():
        tried = _banded(steps, outputs, peak // large, max(peak // band, least_band))
        if (needed := _peak(tried, outputs)) <= _WORTHWHILE_SHARE * lowest:
            best, lowest = tried, needed
    return best
