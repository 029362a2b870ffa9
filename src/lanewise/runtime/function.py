"""A callable that runs the program which fits its arguments, and plans one if none does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from lanewise.compiler.program import Program
from lanewise.dtypes import Array, from_numpy
from lanewise.errors import InvalidInputError
from lanewise.jit import float_modes, forks, stacks
from lanewise.model.limits import over_memory
from lanewise.runtime import native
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


class Function:
    """`call(*arguments)` gives the list of outputs, and after them the program's tag if it has one.

    `plan(*arguments)` makes a linked program. `prepare` checks and converts arguments; it
    only sees calls that no program takes as they are.
    """

    def __init__(
        self,
        plan: Callable[..., native.Linked],
        settings: Settings,
        prepare: Callable[[Sequence[Any]], Sequence[Any]] = _keep_numbers,
        arenas: list[Array] | None = None,
    ) -> None:
        self.programs: list[native.Linked] = []

        def on_failure(linked: Any, step: int, status: int, *details: int) -> NoReturn:
            if step == native.OVER_MEMORY_LIMIT:
                raise over_memory(details[0], settings.memory_limit)
            program: Program = linked[2]
            launch = program.steps[step]
            message = program.kernels[launch.kernel].messages[status - 1].format(*details)
            raise InvalidInputError(f"{launch.label}: {message}")

        programs = self.programs
        shared = (settings.words, programs, [] if arenas is None else arenas)
        attempt = native.builtin((*shared, None, on_failure))

        def add_program(arguments: Sequence[Any], newest: list[native.Linked]) -> None:
            with _planning.inside(), settings.planning, float_modes.standard():
                if not programs or (newest and programs[0] is newest[0]):
                    programs[:] = [plan(*arguments), *programs[: MOST_PROGRAMS - 1]]

        def on_miss(*given: Any) -> Any:
            arguments = prepare(given)
            for _ in range(MOST_PROGRAMS):  # other threads may add programs in between
                newest = programs[:1]
                if (outputs := attempt(*arguments)) is not None:
                    return outputs
                stacks.with_large_stack(functools.partial(add_program, arguments, newest))
            raise InvalidInputError("the inputs keep changing while they are being read")

        self.call: Callable[..., list[Any]] = native.builtin((*shared, on_miss, on_failure))
