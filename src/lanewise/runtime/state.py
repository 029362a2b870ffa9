"""What a model's variables hold between runs."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from lanewise.dtypes import Array
from lanewise.model.graph import Model
from lanewise.runtime.bound import BoundCall, Label
from lanewise.runtime.settings import Settings

# The variables that have changed, by name. A model's signatures share one. Nothing else may hold
# its arrays, since runs update them in place.
State = dict[str, Array]

_LEAST_UPDATED_BYTES = 1 << 15  # less is copied sooner than an update in place is set up


class Carrier:
    """Carries a state through the graph that `Model.stepping` gives for the inputs `fed`."""

    def __init__(
        self, model: Model, state: State, settings: Settings, fed: Collection[str] = ()
    ) -> None:
        self._state, self._names = state, [variable.name for variable in model.variables]
        self._taken = [name for name in self._names if name not in fed]
        self._first = [model.constants[name].array for name in self._taken]
        sizes = dict(zip(self._taken, (value.nbytes for value in self._first), strict=True))
        self._large = [n if sizes.get(n, 0) >= _LEAST_UPDATED_BYTES else "" for n in self._names]
        self._has_large, self._limit = any(self._large), settings.memory_limit
        self._last: BoundCall | None = None

    def before(self) -> Iterator[Array]:
        return map(self._state.get, self._taken, self._first)

    def step(
        self,
        call: Callable[..., list[Any]],
        arguments: list[Any],
        outputs: int,
        buffers: Sequence[Any] = (),
        label: Label = str,
    ) -> list[Any]:
        """Run on `arguments`, which end with what `before` gave, and keep the new variables.

        Those follow the `outputs` among the results. The outputs go into any `buffers`.
        """
        self._last = None
        if buffers or self._has_large:
            offered = map(self._state.get, self._large)
            last = BoundCall(arguments, [*(buffers or [None] * outputs), *offered], self._limit)
            results = last.run(call, label, len(self._names))
            self._last = None if buffers else last
        else:
            results = call(*arguments)
        self._state.update(zip(self._names, results[outputs:], strict=True))
        return results

    def forget(self) -> None:
        """Nothing will ask for the last step's arguments."""
        self._last = None

    def restore_arguments(self) -> None:
        """Give the last step's arguments their old values, and the state arrays of its own."""
        if self._last:
            self._state.update({name: value.copy() for name, value in self._state.items()})
            self._last.undo()
            self._last = None
