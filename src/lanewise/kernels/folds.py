"""The ways to fold a row into one value."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lanewise.dtypes import DType
from lanewise.jit import (
    Span,
    Value,
    Variable,
    is_nan,
    maximum,
    nan_maximum,
    nan_minimum,
    split,
    where,
)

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


SUM = _each(operator.add, lambda _: 0)
PRODUCT = _each(operator.mul, lambda _: 1)
LARGEST = _each(nan_maximum, lowest)
SMALLEST = _each(nan_minimum, highest)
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

    return Fold(
        # Position 0 is right for a row in which nothing beats the identity.
        lambda values, _: (lowest(values) if largest else highest(values), 0),
        merge,
        lambda old, new: choose(replaces(new[0], old[0], on_tie=last), new, old),
    )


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

    def step(self, element: State, span: Span | None = None) -> None:
        """Take in the next element, in the lanes that `span` has."""
        old = self._get()
        new = (self._fold.step or self._fold.merge)(old, element)
        for variable, before, after in zip(self._variables, old, new, strict=True):
            variable.set(span.keep(after, before) if span else after)

    def merge(self, state: State) -> None:
        old = self._get()
        state = tuple(v + self._lost[n] if n in self._lost else v for n, v in enumerate(state))
        new = self._fold.merge(old, state)
        for number, lost in self._lost.items():
            error = state[number] - (new[number] - old[number])
            lost.set(where(abs(error) < math.inf, error, 0))
        for variable, value in zip(self._variables, new, strict=True):
            variable.set(value)

    def total(self, lanes: int) -> State:
        """The state, with its halves merged until `lanes` are left."""
        state = self._get()
        while state[0].lanes > lanes:
            state = self._fold.merge(*zip(*(split(v, v.lanes // 2) for v in state), strict=True))
        return state
