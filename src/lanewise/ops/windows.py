"""Sliding windows over [N, C, *spatial], shared by convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lanewise.errors import quote
from lanewise.graph.compute import copy, pad
from lanewise.graph.dims import Dim, Size, ceil_div, larger, same, smaller, surely
from lanewise.graph.plan import empty
from lanewise.graph.tensor import Tensor
from lanewise.ops.checks import expect
from lanewise.ops.onnx.movement.padding import pad_for_reading

Axes = Sequence[int] | None


def check_auto_pad(auto_pad: str) -> None:
    is_known = auto_pad in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    expect(is_known, f"auto_pad is {quote(auto_pad)}, which is not defined")


def per_axis(name: str, given: Sequence[int] | None, count: int, least: int) -> tuple[int, ...]:
    """A checked attribute with one value for each axis. Left out, each is `least`."""
    values = tuple(given or [least] * count)
    expect(
        len(values) == count and all(isinstance(v, int) and v >= least for v in values),
        f"{name} must be {count} values from {least} up, but is {list(values)}",
    )
    return values


def channels_last(rank: int) -> list[int]:
    """The memory order in which convolutions leave their results."""
    return [0, *range(2, rank), 1]


@dataclass(frozen=True, eq=False)
class Window:
    """Each field has one entry for each spatial axis."""

    kernel: tuple[Size, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]  # as asked for; `ceil_mode` may reach past them
    output: tuple[Size, ...]

    @classmethod
    def over(
        cls,
        x: Tensor,
        kernel: Sequence[Size],
        *,
        auto_pad: str = "NOTSET",
        pads: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        ceil_mode: int = 0,
    ) -> Window:
        """From ONNX's attributes."""
        count = len(kernel)
        expect(
            count and x.rank == count + 2 and all(size > 0 for size in kernel),
            f"a window of shape {list(kernel)} does not fit {x}",
        )
        check_auto_pad(auto_pad)
        steps, gaps = (
            per_axis("strides", strides, count, 1),
            per_axis("dilations", dilations, count, 1),
        )
        asked = per_axis("pads", None if auto_pad == "VALID" else pads, 2 * count, 0)
        borders: list[tuple[Size, Size]] = []
        output: list[Size] = []
        for axis, (size, stride) in enumerate(zip(x.shape[2:], steps, strict=True)):
            extent = (kernel[axis] - 1) * gaps[axis] + 1
            before: Size = asked[axis]
            after: Size = asked[count + axis]
            if auto_pad.startswith("SAME"):
                length = ceil_div(size, stride)
                total = larger((length - 1) * stride + extent - size, 0)
                before = (total + (auto_pad == "SAME_LOWER")) // 2
                after = total - before
            elif ceil_mode:
                length = ceil_div(before + size + after - extent, stride) + 1
                # The last window does not start in the right border.
                length = larger(length - 1, smaller(length, ceil_div(before + size, stride)))
            else:
                length = (before + size + after - extent) // stride + 1
            expect(
                length >= 0, f"a window of extent {extent} is larger than axis {axis + 2} of {x}"
            )
            borders.append((before, after))
            output.append(length)
        return cls(tuple(kernel), steps, gaps, tuple(borders), tuple(output))

    def padded(
        self,
        x: Tensor,
        value: Tensor,
        order: Sequence[int] | None = None,
        axes: Axes = None,
        spare: int = 0,
    ) -> Tensor:
        """`x` with as much border of `value` as the windows reach; `x` itself if that is none.

        Only these spatial `axes` get one, or by default all. `spare` is as for `pad`.
        """
        borders: list[tuple[Size, Size]] = [(0, 0), (0, 0)]
        for axis, (before, after) in enumerate(self.pads):
            reach = (self.output[axis] - 1) * self.strides[axis]
            reach += (self.kernel[axis] - 1) * self.dilations[axis] + 1
            needed = reach - before - x.shape[axis + 2]
            # A border that is the same for all sizes needs no guard, even if some of it is unused.
            is_enough = isinstance(needed, Dim) and surely(after - needed)
            border = before, after if is_enough else larger(needed, 0)
            borders.append(border if axes is None or axis in axes else (0, 0))
        if all(same(before + after, 0) for before, after in borders):
            return x
        if spare:
            return pad(x, borders, value, order, spare)
        return pad_for_reading(x, borders, value, order)

    def padded_pixels(self, x: Tensor, value: Tensor, axes: Axes = None, spare: int = 0) -> Tensor:
        """`padded`, with the channels of each pixel side by side."""
        order = channels_last(x.rank)
        padded = self.padded(x, value, order, axes, spare)
        if same(padded.shape[1], 1) or same(padded.strides[1], 1):
            return padded
        return copy(padded, empty(x.dtype, padded.shape, order))

    def padded_planes(self, x: Tensor, value: Tensor, axes: Axes = None) -> Tensor:
        """`padded`, with the pixels of each row side by side."""
        padded = self.padded(x, value, range(x.rank), axes)
        return padded if same(padded.shape[-1], 1) or same(padded.strides[-1], 1) else copy(padded)

    def view(self, padded: Tensor) -> Tensor:
        """The windows of a `padded` tensor, as [N, C, *output, *kernel]."""
        spatial = padded.strides[2:]
        between = [s * step for s, step in zip(spatial, self.strides, strict=True)]
        within = [s * gap for s, gap in zip(spatial, self.dilations, strict=True)]
        shape = (*padded.shape[:2], *self.output, *self.kernel)
        return padded.restride(shape, (*padded.strides[:2], *between, *within))
