"""What the attention kernels share: from products to weights, a block of keys at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lanewise.jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    as_value,
    clamp,
    concat,
    loop,
    maths,
    maximum,
    minimum,
    target,
    where,
)
from lanewise.kernels.sizes import OpenAxes
from lanewise.kernels.views import Fused

# Each is a function of a score and, if it has an operand, of that one's [batch, key, query].
Adjustments = Sequence[tuple[Callable[..., Value], Fused | None]]


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float
    unseeing: float  # the result for a query that sees no key
    clears_nan: bool  # a query with a weight that is NaN sees none

    def __call__(self, product: Value) -> Value:
        if self.softcap:
            return maths.tanh(product * (self.scale / self.softcap)) * self.softcap
        return product * self.scale

    def cleared(self, weight: Value, gate: Value | None = None) -> Value:
        """What the values are multiplied by. The total keeps any NaN, to tell of it at the end."""
        weight = weight if gate is None else weight * gate
        return where(weight >= 0, weight, 0) if self.clears_nan else weight

    def share(self, total: Value) -> Value:
        """The factor for sums whose weights have this total."""
        return where(total > 0 if self.clears_nan else total != 0, 1 / total, self.unseeing)


def base_of(peak: Value) -> Value:
    """What to subtract from scores with this peak."""
    return where(peak == -math.inf, 0, peak)


class Softmax:
    """The running state of a softmax whose scores come in blocks."""

    def __init__(self, like: Value, scoring: Scoring) -> None:
        self._scoring = scoring
        self._peak = Variable(-math.inf, like.dtype, like.lanes)
        self.total = Variable(0, like.dtype, like.lanes)

    @contextmanager
    def kept_in(self, memory: Pointer) -> Iterator[None]:
        """Take up the state that is there, and put it back afterwards."""
        self._peak.set(memory[Span(0, self.total.lanes)])
        self.total.set(memory[Span(self.total.lanes, self.total.lanes)])
        yield
        self.save(memory)

    def save(self, memory: Pointer) -> None:
        memory[Span(0, 2 * self.total.lanes)] = concat([self._peak.get(), self.total.get()])

    def rebase(self, block_peak: Value) -> tuple[Value, Value]:
        """What to subtract from the block's scores, and the factor for all earlier sums."""
        peak = maximum(self._peak, block_peak)
        base = base_of(peak)
        shrink = maths.exp_nonpositive(self._peak - base)
        self._peak.set(peak)
        self.total.set(self.total * shrink)
        return base, self._scoring.cleared(shrink)

    def scale(self) -> Value:
        return self._scoring.share(self.total)


def seen_blocks(keys: Int, last_seen: Value | None, size: int) -> Iterator[tuple[Int, Int]]:
    seen = keys if last_seen is None else clamp(last_seen + 1, 0, keys)
    for start in loop(0, seen, size):
        yield start, minimum(size, seen - start)


def causal_offset(offsets: Fused | None, batch: Sequence[Int], limit: Int) -> Value | None:
    if offsets is None:
        return None
    offset = offsets[batch]
    bound = as_value(limit).astype(offset.dtype)
    return clamp(offset, -bound, bound).astype(target().index)


def open_axes(*operands: Any, **_: Any) -> OpenAxes:
    """The batch, and the keys. The size of a head is fixed."""
    batch = range(len(operands[0].shape) - 2)
    with_keys = range(len(batch) + 1)
    return {0: batch, **dict.fromkeys(range(1, 5), with_keys), 5: batch, 6: batch}
