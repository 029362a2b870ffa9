"""The ways to fold a row into one value."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lanewise.dtypes import DType, integer
from lanewise.jit import (
    Value,
    Variable,
    concat,
    intrinsic,
    is_nan,
    maximum,
    minimum,
    nan_maximum,
    nan_minimum,
    shuffle,
    split,
    target,
    where,
)
from lanewise.jit.values import emit, unify

State: TypeAlias = tuple[Value, ...]


@dataclass(frozen=True)
class Fold:
    """`merge` joins two states in any order. `step`, if given, adds a later element for less."""

    identity: Callable[..., Sequence[float]]  # of the state's dtypes
    merge: Callable[[State, State], State]
    step: Callable[[State, State], State] | None = None


def lowest(dtype: DType) -> float:
    return -math.inf if dtype.is_float else dtype.lowest


def highest(dtype: DType) -> float:
    return math.inf if dtype.is_float else dtype.largest


def _each(combine: Callable[[Value, Value], Value], identity: Callable[[DType], float]) -> Fold:
    return Fold(lambda *dtypes: [*map(identity, dtypes)], lambda a, b: tuple(map(combine, a, b)))


def _extreme(name: str, portable: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """From `portable`, LLVM would make a chain of comparisons with three times the latency."""
    if not a.dtype.is_float or not target().vector_bytes:
        return portable(a, b)
    a, b = unify(a, b)
    if target().triple.startswith("x86"):
        # Its instruction gives one fixed operand if either is NaN, and any bits added keep a NaN.
        either_way, bits = maximum if name == "maximum" else minimum, integer(a.dtype.bits)
        joined = (either_way(a, b).view(bits) | either_way(b, a).view(bits)).view(a.dtype)
        return intrinsic("arithmetic.fence", joined)  # or the next one would blend integers
    return emit(a.dtype, a.lanes, f"call nsz {a.type} @llvm.{name}({b.typed}, {a.typed})")


larger = functools.partial(_extreme, "maximum", nan_maximum)
smaller = functools.partial(_extreme, "minimum", nan_minimum)

SUM = _each(operator.add, lambda _: 0)
PRODUCT = _each(operator.mul, lambda _: 1)
LARGEST = _each(larger, lowest)
SMALLEST = _each(smaller, highest)
LARGEST_NUMBER = _each(maximum, lowest)  # passes over NaN, and is cheaper for it


def best_position(*, largest: bool, last: bool) -> Fold:
    """Folds (value, position). NaN beats any number; of equals the first wins, or the `last`."""

    def replaces(new: Value, old: Value, *, on_tie: bool) -> Value:
        if on_tie:
            return (new >= old if largest else new <= old) | is_nan(new)
        return ~(new <= old if largest else new >= old) & ~is_nan(old)

    def choose(condition: Value, new: State, old: State) -> State:
        return tuple(where(condition, a, b) for a, b in zip(new, old, strict=True))

    def merge(a: State, b: State) -> State:
        wins_tie = (b[1] > a[1] if last else b[1] < a[1]) & replaces(b[0], a[0], on_tie=True)
        return choose(wins_tie | replaces(b[0], a[0], on_tie=False), b, a)

    def step(old: State, new: State) -> State:
        # The value does not wait for the comparison, which would triple the loop's latency.
        value = (larger if largest else smaller)(old[0], new[0])
        return value, where(replaces(new[0], old[0], on_tie=last), new[1], old[1])

    return Fold(
        # Position 0 is right for a row in which nothing beats the identity.
        lambda values, _: (lowest(values) if largest else highest(values), 0),
        merge,
        step,
    )


def leaders(count: int, parts: int = 1) -> Fold:
    """The `count` largest of distinct integers, in order. Only an element's first value counts.

    With two `parts`, each is a pair of integers, and the second one breaks ties.
    """

    def insert(state: State, element: State) -> State:
        # Each place takes its own, the new one, or its neighbour's. So none waits for another.
        new = offered = element[:parts]
        ranked = list[Value]()
        for old in (state[place : place + parts] for place in range(0, len(state), parts)):
            if parts == 1:
                ranked.append(maximum(old[0], offered[0]))
                offered = (minimum(old[0], new[0]),)
                continue
            wins = (new[0] > old[0]) | ((new[0] == old[0]) & (new[1] > old[1]))
            ranked += (where(wins, a, b) for a, b in zip(offered, old, strict=True))
            offered = tuple(where(wins, b, a) for a, b in zip(new, old, strict=True))
        return tuple(ranked)

    def merge(a: State, b: State) -> State:
        return functools.reduce(insert, (b[place:] for place in range(0, len(b), parts)), a)

    return Fold(lambda dtype, *_: [dtype.lowest] * (count * parts), merge, insert)


class Accumulator:
    """A fold under way in each of `lanes`. A `compensated` sum also keeps what rounding loses."""

    def __init__(
        self, fold: Fold, dtypes: Sequence[DType], lanes: int, *, compensated: bool = False
    ) -> None:
        self._fold, self._dtypes = fold, dtypes
        starts = zip(fold.identity(*dtypes), dtypes, strict=True)
        self._variables = [Variable(start, dtype, lanes) for start, dtype in starts]
        self._lost = {
            number: Variable(0, dtype, lanes)
            for number, dtype in enumerate(dtypes)
            if compensated and fold is SUM and dtype.is_float
        }

    def fresh(self, lanes: int) -> Accumulator:
        return Accumulator(self._fold, self._dtypes, lanes)

    def _get(self) -> State:
        return tuple(variable.get() for variable in self._variables)

    def _set(self, state: State) -> None:
        for variable, value in zip(self._variables, state, strict=True):
            variable.set(value)

    def step(self, element: State, mask: Value | None = None) -> None:
        """Take in the next element. A `mask` applies to each run of as many lanes as it has."""
        step, old = self._fold.step or self._fold.merge, self._get()
        if mask is None:
            self._set(step(old, element))
            return
        width = old[0].lanes
        olds, elements = (
            [split(v.broadcast(width), mask.lanes) for v in s] for s in (old, element)
        )
        runs = [
            [where(mask, *pair) for pair in zip(step(before, new), before, strict=True)]
            for before, new in zip(
                zip(*olds, strict=True), zip(*elements, strict=True), strict=True
            )
        ]
        self._set(tuple(map(concat, zip(*runs, strict=True))))

    def merge(self, state: State) -> None:
        old = self._get()
        state = tuple(v + self._lost[n] if n in self._lost else v for n, v in enumerate(state))
        new = self._fold.merge(old, state)
        for number, lost in self._lost.items():
            error = state[number] - (new[number] - old[number])
            lost.set(where(abs(error) < math.inf, error, 0))
        self._set(new)

    def total(self, lanes: int, groups: int = 1) -> State:
        """The state with `lanes` left, by merging the halves of each of `groups` equal parts."""
        state = self._get()
        while (width := state[0].lanes) > lanes:
            half = width // groups // 2
            sides = [[i for i in range(width) if i & half == side] for side in (0, half)]
            state = self._fold.merge(*(tuple(shuffle(v, v, s) for v in state) for s in sides))
        return state
