"""A callable that runs the program which fits its arguments, and plans one if none does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lanewise.dtypes import Array, from_numpy
from lanewise.errors import InvalidInputError
from lanewise.jit import float_modes, forks, stacks
from lanewise.runtime import native
from lanewise.runtime.linking import Linked
from lanewise.runtime.loans import Loan
from lanewise.runtime.settings import Settings

MOST_PROGRAMS = 64

_planning = forks.Gate()


def as_native(value: Any) -> Array:
    """An array that native code accepts: the same memory, unless it is unaligned or swapped."""
    array = np.asarray(value)
    dtype = from_numpy(array.dtype).numpy
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(dtype)
    return array.view(dtype)


def _keep_numbers(arguments: Sequence[Any]) -> Sequence[Any]:
    return [a if type(a) in (int, float) else as_native(a) for a in arguments]


def planning(settings: Settings, work: Callable[[], None]) -> None:
    """All planning goes through here: one at a time for each model, and not across a fork."""

    def guarded() -> None:
        with _planning.inside(), settings.planning, float_modes.standard():
            work()

    stacks.with_large_stack(guarded)


class Function:
    """`call(*arguments)` gives the list of outputs. A `Loan` may follow the arguments.

    `plan(*arguments)` makes a linked program. `prepare` checks and converts arguments; it
    only sees calls that no program takes as they are.
    """

    def __init__(
        self,
        plan: Callable[..., Linked],
        settings: Settings,
        prepare: Callable[[Sequence[Any]], Sequence[Any]] = _keep_numbers,
        arenas: list[Array] | None = None,
    ) -> None:
        self.programs: list[Linked] = []
        programs, arenas = self.programs, [] if arenas is None else arenas
        attempt = native.builtin(settings, programs, arenas)

        def add_program(arguments: Sequence[Any], newest: list[Linked]) -> None:
            if not programs or (newest and programs[0] is newest[0]):
                programs[:] = [plan(*arguments), *programs[: MOST_PROGRAMS - 1]]

        def on_miss(*given: Any) -> Any:
            loan = given[-1:] if given and type(given[-1]) is Loan else ()
            arguments = prepare(given[: len(given) - len(loan)])
            for _ in range(MOST_PROGRAMS):  # other threads may add programs in between
                newest = programs[:1]
                if (outputs := attempt(*arguments, *loan)) is not None:
                    return outputs
                planning(settings, functools.partial(add_program, arguments, newest))
            raise InvalidInputError("the inputs keep changing while they are being read")

        self.call: Callable[..., list[Any]] = native.builtin(settings, programs, arenas, on_miss)
