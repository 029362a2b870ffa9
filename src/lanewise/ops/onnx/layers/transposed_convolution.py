"""A transposed convolution is an ordinary one that gives each phase of the stride its own maps."""

from collections.abc import Sequence

from lanewise.dtypes import INT32, DType
from lanewise.errors import quote
from lanewise.graph.compute import pad, reshape
from lanewise.graph.dims import Size, ceil_div, product, same
from lanewise.graph.known import constant
from lanewise.graph.tensor import Tensor
from lanewise.ops.checks import expect, floating
from lanewise.ops.contraction import ZeroPoints
from lanewise.ops.convolution import Ints, biased, check_kernel, convolve, zero_points
from lanewise.ops.registry import operator
from lanewise.ops.windows import Window, per_axis


def _phase_weights(
    w: Tensor, group: int, strides: Sequence[int], dilations: Sequence[int], zero: Tensor
) -> Tensor:
    """From [C, M / group, *kernel] to [(group, *phases, M / group), C / group, *taps]."""
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True), 2):
        length = w.shape[axis]
        taps = ceil_div((length - 1) * dilation + 1, stride)
        gaps: list[tuple[Size, Size]] = [(0, 0)] * (w.rank + 1)
        gaps[axis + 1] = (0, dilation - 1)
        spread = pad(w.unsqueeze(axis + 1), gaps, zero)
        w = reshape(spread, (*w.shape[:axis], length * dilation, *w.shape[axis + 1 :]))
        gaps = [(0, 0)] * w.rank
        gaps[axis] = (0, max(taps * stride - length * dilation, 0))
        w = pad(w, gaps, zero).slice(axis, 0, taps * stride)
    channels, maps, count = w.shape[0] // group, w.shape[1], len(strides)
    for axis in reversed(range(2, w.rank)):
        taps = w.shape[axis] // strides[axis - 2]
        w = w.split_axis(axis, (taps, strides[axis - 2])).slice(axis, taps - 1, taps, -1)
    w = w.split_axis(0, (group, channels))  # [group, C, M, tap, phase, tap, phase, ...]
    w = w.permute([0, *range(4, w.rank, 2), 2, 1, *range(3, w.rank, 2)])
    return reshape(w, (group * product(list(strides)) * maps, channels, *w.shape[-count:]))


def _transposed(
    x: Tensor,
    w: Tensor,
    group: int,
    strides: Sequence[int],
    dilations: Sequence[int],
    kept: Sequence[tuple[Size, Size]],
    total: DType,
    zeros: ZeroPoints | None,
) -> Tensor:
    """`kept` is the first position and the length, in the full result, along each spatial axis."""
    count, maps = len(strides), w.shape[1]
    weights = _phase_weights(
        w, group, strides, dilations, zeros.right if zeros else constant(0, w.dtype)
    )
    borders: list[tuple[Size, Size]] = []
    blocks: list[Size] = []  # of `stride` positions
    skipped: list[Size] = []
    for size, stride, taps, (first, length) in zip(
        x.shape[2:], strides, weights.shape[2:], kept, strict=True
    ):
        lowest = min(first // stride, taps - 1)
        blocks.append(ceil_div(first + length, stride) - lowest)
        borders.append((taps - 1 - lowest, max(blocks[-1] + lowest - size, 0)))
        skipped.append(first - lowest * stride)
    window = Window(weights.shape[2:], (1,) * count, (1,) * count, tuple(borders), tuple(blocks))
    sums = convolve(x, weights, window, group, total, zeros).split_axis(1, (group, *strides, maps))
    # From [N, group, *phases, M, *blocks], with each block's phases side by side
    pairs = [axis for n in range(count) for axis in (count + 3 + n, 2 + n)]
    lengths = [block * stride for block, stride in zip(blocks, strides, strict=True)]
    if same(sums.strides[-1], 1):  # planes stay planes
        out = reshape(sums.permute([0, 1, count + 2, *pairs]), (x.shape[0], group * maps, *lengths))
    else:
        pixels = sums.permute([0, *pairs, 1, count + 2])
        out = reshape(pixels, (x.shape[0], *lengths, group * maps)).move_axis(-1, 1)
    for axis, (start, (_, length)) in enumerate(zip(skipped, kept, strict=True), 2):
        out = out.slice(axis, start, length)
    return out


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Sequence[Size] | None = None,
    pads: Ints = None,
    strides: Ints = None,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    dtype: DType = INT32,
) -> Tensor:
    """Integer operands, with scalar zero points, give exact sums in `dtype`."""
    check_kernel(x, w, kernel_shape)
    count = x.rank - 2
    expect(
        group > 0 and x.shape[1] == w.shape[0] and x.shape[1] % group == 0 and not w.is_empty,
        f"the weights {w} do not fit {x} with group {group}",
    )
    known = auto_pad in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    expect(known, f"auto_pad is {quote(auto_pad)}, which is not defined")
    steps, gaps = per_axis("strides", strides, count, 1), per_axis("dilations", dilations, count, 1)
    extra, crop = (
        per_axis("output_padding", output_padding, count, 0),
        per_axis("pads", pads, 2 * count, 0),
    )
    expect(
        not output_shape or len(output_shape) in (count, x.rank), f"output_shape does not fit {x}"
    )
    kept: list[tuple[Size, Size]] = []
    for axis, size in enumerate(x.shape[2:]):
        full = (size - 1) * steps[axis] + (w.shape[axis + 2] - 1) * gaps[axis] + 1 + extra[axis]
        first: Size = crop[axis]
        length = full - crop[axis] - crop[count + axis]
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis - count] if output_shape else size * steps[axis]
            first = (max(full - length, 0) + (auto_pad != "SAME_UPPER")) // 2
        expect(length >= 0, f"axis {axis + 2} of the result would have length {length}")
        kept.append((first, length))
    if x.dtype.is_float:
        dtype = floating(x, w, bias)
    zeros = None if x.dtype.is_float else zero_points(x, x_zero_point, w, w_zero_point)
    return biased(_transposed(x, w, group, steps, gaps, kept, dtype.compute, zeros), bias, dtype)
