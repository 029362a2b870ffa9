"""Checks of attributes that a function's signature cannot make."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from lanewise.errors import InvalidModelError, printable, quote

Result = TypeVar("Result")


def one_of(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InvalidModelError(
            f"{name} is {quote(value)}, but must be one of {', '.join(choices)}"
        )


def forward(lower: Callable[..., Result], *inputs: Any, **attributes: Any) -> Result:
    """Call `lower`, or refuse attributes that it does not have."""
    try:
        inspect.signature(lower).bind(*inputs, **attributes)
    except TypeError as error:
        raise InvalidModelError(printable(str(error))) from None
    return lower(*inputs, **attributes)
