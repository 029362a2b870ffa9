"""The bounds on what a model may ask for. `docs/security.md` lists them all."""

from lanewise.errors import LimitError

MOST_RANK = 32
MOST_NESTING = 32  # of subgraphs and function calls together
MOST_PLANNING_ELEMENTS = 1 << 16  # of a tensor that gives shapes, axes, pads or the like
# Weights may grow this much from their files by unpacking and padding, free of the memory limit.
MOST_GROWTH = 16


def over_memory(needed: int, limit: int, what: str = "this") -> LimitError:
    return LimitError(f"{what} needs {needed:,} bytes of memory, but the limit is {limit:,}")


def check_memory(needed: int, limit: int, what: str = "this") -> None:
    if needed > limit:
        raise over_memory(needed, limit, what)
