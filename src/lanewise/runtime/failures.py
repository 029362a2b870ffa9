"""Turns the numbers that a native loop fails with into an exception."""

from enum import IntEnum
from typing import NoReturn

from lanewise.compiler.program import Placement
from lanewise.errors import InvalidInputError
from lanewise.model.limits import over_memory
from lanewise.runtime.linking import Linked


class Failure(IntEnum):
    """In place of the number of a step that failed."""

    NONE = -1
    RAISED = -2  # Python has the exception already
    OVER_MEMORY_LIMIT = -3
    ROW_CHANGED = -4


def raise_for(linked: Linked, step: int, memory_limit: int, status: int, *details: int) -> NoReturn:
    program, label = linked.program, linked.program.ending.label
    appends = any(out.placement == Placement.APPENDED for out in program.outputs)
    what = "keeping its scan outputs" if appends else "this"
    what = f"{label}: {what}" if label else what
    if step == Failure.OVER_MEMORY_LIMIT:
        raise over_memory(details[0], memory_limit, what)
    if step == Failure.ROW_CHANGED:
        message = f"a scan output changes between iterations, after {details[0]} of them"
        raise InvalidInputError(f"{label}: {message}")
    launch = program.steps[step]
    message = program.kernels[launch.kernel].messages[status - 1].format(*details)
    raise InvalidInputError(f"{launch.label}: {message}")
