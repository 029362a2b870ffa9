"""The places where one program of a graph ends and the next begins."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Pattern:
    """What is known in advance of a tensor that enters a stage. Names stand for sizes."""

    shape: tuple[int | str | None, ...] | None = None
    elements: tuple[int | str, ...] | None = None
    axes: tuple[int, ...] = ()  # if given, the array that comes is to be permuted by these


# A tensor's pattern, a tuple of layouts for a sequence, or None for an absent optional.
Layout = Pattern | tuple["Layout", ...] | None


def layout_of(value: Any) -> Layout:
    if isinstance(value, list):
        return tuple(map(layout_of, value))
    return None if value is None else Pattern()


def unflatten(layout: Layout, take: Callable[[Pattern], Any]) -> Any:
    if isinstance(layout, tuple):
        return [unflatten(item, take) for item in layout]
    return None if layout is None else take(layout)


@dataclass(frozen=True)
class Stage:
    """A place in a graph, and the values that are alive there. Numbers name a node's answers."""

    values: tuple[tuple[str | int, Layout], ...]
    position: int = 0
    branches: tuple[tuple[int, bool], ...] = ()  # the If nodes on the way, and which way they went


@dataclass(frozen=True, eq=False)
class Continuation:
    """What follows a program: `picks` are positions among its arguments and then its outputs.

    They fill `question` and then the values of the next stage or, without one, the graph's
    outputs. The answer is the question itself, or what `host` makes of it.
    """

    picks: tuple[int, ...]
    question: Layout
    stage: Stage | None = None
    ordinal: int = 0
    host: Callable[..., list[Any]] | None = None
    label: str = ""
    # Spares hashing the next stage.
    calls: dict[Layout, Any] = field(default_factory=dict, init=False)
