"""What a model's variables hold between runs."""

from collections.abc import Collection, Iterable, Iterator

from lanewise.dtypes import Array
from lanewise.model.graph import Model

# The variables that have changed, by name. A model's signatures share one.
State = dict[str, Array]


class Carrier:
    """Carries a state through the graph that `Model.stepping` gives for the inputs `fed`."""

    def __init__(self, model: Model, state: State, fed: Collection[str] = ()) -> None:
        self._state, self._names = state, [variable.name for variable in model.variables]
        self._taken = [name for name in self._names if name not in fed]
        self._first = [model.constants[name].array for name in self._taken]

    def before(self) -> Iterator[Array]:
        return map(self._state.get, self._taken, self._first)

    def after(self, values: Iterable[Array]) -> None:
        self._state.update(zip(self._names, values, strict=True))
