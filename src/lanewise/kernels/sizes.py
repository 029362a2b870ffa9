"""Lets one compiled kernel serve many layers and classes of shape."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

Kernel = TypeVar("Kernel", bound=Callable[..., None])
# By an argument's position or keyword, the axes of its tensors whose sizes are left open.
OpenAxes = Mapping[int | str, Collection[int]]


class Opening(NamedTuple):
    rule: Callable[..., OpenAxes]
    least_work: int


OPENINGS: dict[Callable[..., None], Opening] = {}


def open_sizes(
    rule: Callable[..., OpenAxes], least_work: int = 50_000_000
) -> Callable[[Kernel], Kernel]:
    """The kernel gets these axes' lengths and strides at run time, even where they are fixed.

    `rule` is given the arguments of the launch. A stride that needs no gather stays a constant.
    Constants save some nanoseconds, so they all stay in an exported program, and in one of fixed
    sizes that has few steps or fewer operations than `least_work`.
    """

    def register(kernel: Kernel) -> Kernel:
        OPENINGS[kernel] = Opening(rule, least_work)
        return kernel

    return register
