"""The open sizes of a graph's inputs, and the values that they usually have."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lanewise.errors import InvalidInputError, UnsupportedError, quote
from lanewise.model.graph import Port
from lanewise.model.sequences import SPARE_ELEMENTS
from lanewise.preparing.classes import State, Value
from lanewise.preparing.points import USUAL_LENGTH, Points

_USUAL_BATCH, _USUAL_SIDE = 8, 256
_MOST_APART = 6  # with more open sizes, like axes of like inputs are taken to be equal


def _given(port: Port, axis: int, dimensions: Mapping[str, int]) -> int | None:
    return next((dimensions[name] for name in port.axis_names(axis) if name in dimensions), None)


def ranked(port: Port, dimensions: Mapping[str, int]) -> Port:
    """An input that declares no shape has the axes that the user names."""
    rank = next(n for n in range(len(dimensions) + 1) if f"{port.name}:{n}" not in dimensions)
    return replace(port, shape=(None,) * rank) if port.shape is None and rank else port


def checked(port: Port, dimensions: Mapping[str, int]) -> Port:
    name, port = quote(port.name), ranked(port, dimensions)
    if port.dtype is None:
        raise UnsupportedError(f"input {name} has no type, so its values cannot be made up")
    if port.shape is None:
        raise InvalidInputError(f"input {name} has no rank: give each axis (--dim INPUT:AXIS=SIZE)")
    return port


def fixed(port: Port, dimensions: Mapping[str, int], shape: Sequence[int] = ()) -> Port:
    """With the sizes that are given, and else those of `shape`."""
    sizes = list(shape or port.shape or ())
    for axis in range(len(sizes)):
        if (given := _given(port, axis, dimensions)) is not None:
            sizes[axis] = given
    return replace(port, shape=tuple(sizes))


def _usual(port: Port, axis: int) -> int:
    shape = port.shape or ()
    if "batch" in str(shape[axis]).lower() or (axis == 0 and len(shape) > 1):
        return _USUAL_BATCH
    is_image = len(shape) > 3 and sum(not isinstance(size, int) for size in shape[1:]) > 1
    return _USUAL_SIDE if is_image else USUAL_LENGTH


class OpenSizes:
    """Those of some inputs. Axes that share a name are one size, and so are a sequence's items."""

    def __init__(self, ports: Sequence[Port], dimensions: Mapping[str, int]) -> None:
        axes = [
            (p, a) for p in ports for a, n in enumerate(p.shape or ()) if not isinstance(n, int)
        ]
        symbols: dict[tuple[str, int], object] = {(p.name, a): p.axis_names(a)[-1] for p, a in axes}
        if len(counts := Counter(symbols.values())) > _MOST_APART:
            for port, axis in axes:
                if counts[symbols[port.name, axis]] == 1:
                    form = tuple(n if isinstance(n, int) else None for n in port.shape or ())
                    symbols[port.name, axis] = form, axis
        usual = {symbols[port.name, axis]: _usual(port, axis) for port, axis in reversed(axes)}
        for port, axis in axes:
            if (given := _given(port, axis, dimensions)) is not None:
                usual[symbols[port.name, axis]] = given
        usual |= {port: _USUAL_BATCH for port in ports if "sequence" in port.containers}
        self._ports, self.usual = ports, [*usual.values()]
        self._counts = {port: [*usual].index(port) for port in ports if port in usual}
        self._numbers = {axis: [*usual].index(symbol) for axis, symbol in symbols.items()}

    def state(self, points: Points) -> State:
        """What the inputs' registers hold at each point."""

        state = {}
        for register, port in enumerate(self._ports):
            assert port.dtype is not None
            shape = tuple(
                size if isinstance(size, int) else points.sizes[self._numbers[port.name, axis]]
                for axis, size in enumerate(port.shape or ())
            )
            if port in self._counts:
                count = points.sizes[self._counts[port]]
                state[len(self._ports) + register] = Value.table(count, shape)
                shape = (SPARE_ELEMENTS + count * math.prod(shape),)
            state[register] = Value.dense(port.dtype, shape)
        return state
