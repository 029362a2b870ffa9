"""Lets one compiled kernel serve many layers and classes of shape."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

Kernel = TypeVar("Kernel", bound=Callable[..., None])
# By an argument's position or keyword, the axes of its tensors whose sizes are left open.
OpenAxes = Mapping[int | str, Collection[int]]

RULES: dict[Callable[..., None], Callable[..., OpenAxes]] = {}


def open_sizes(rule: Callable[..., OpenAxes]) -> Callable[[Kernel], Kernel]:
    """The kernel gets these axes' lengths and strides at run time, even where they are fixed.

    `rule` is given the arguments of the launch. A stride that a kernel can load without a gather
    stays a constant. Exported kernels keep all their constants.
    """

    def register(kernel: Kernel) -> Kernel:
        RULES[kernel] = rule
        return kernel

    return register
