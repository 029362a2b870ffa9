"""Every refusal that Lanewise makes, and its log."""

import json
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging


class LanewiseError(Exception):
    """Base of every error that Lanewise raises on purpose."""


class InvalidModelError(LanewiseError, ValueError):
    """The file is not a model, or it breaks a rule of its format."""


class InvalidInputError(LanewiseError, ValueError):
    """An input or argument has the wrong type, shape or value."""


class UnsupportedError(LanewiseError, NotImplementedError):
    """The model or call is valid, but Lanewise does not implement it."""


class LimitError(LanewiseError, MemoryError):
    """The job is past one of the documented limits."""


def printable(text: str) -> str:
    """`text` with everything escaped that a terminal would act on."""
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def quote(name: object) -> str:
    """A name from a model or a caller, fit to stand in a message."""
    return f'"{printable(str(name)[:200])}"'


def listed(names: Collection[object], most: int = 12) -> str:
    """Several names, of which the first `most` are shown."""
    shown = ", ".join(map(quote, list(names)[:most])) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def logger() -> "logging.Logger":
    import logging  # slow to import, and a start from the cache has nothing to say

    return logging.getLogger("lanewise")
