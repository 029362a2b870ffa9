"""Notes the operators and rewrites that are registered from outside the package.

No key can stand for such code, with its helpers, closures and globals, so the plans that it may
shape are not stored. Their kernels still are: a kernel's key is its traced text.
"""

import inspect
from collections.abc import Iterable

_operators: set[str] = set()
_EVERY_OPERATOR = ""


def is_own(module: str | None) -> bool:
    """Whether the module of this name is part of Lanewise."""
    return (module or "").partition(".")[0] == __package__


def note_registration(*operators: str) -> None:
    """Call this while registering code for these operators or, with none, for any model.

    The module whose top level is running decides: a user may register a function of Lanewise's.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if not (frame and is_own(frame.f_globals.get("__name__"))):
        _operators.update(operators or [_EVERY_OPERATOR])


def may_shape(operators: Iterable[str]) -> bool:
    """Whether outside code may take part in planning a model with these operators."""
    return bool(_operators) and (
        _EVERY_OPERATOR in _operators or not _operators.isdisjoint(operators)
    )
