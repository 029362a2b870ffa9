"""Pack and Unpack: small codes as groups of digits, and groups as a stream of bits."""

import functools
from typing import NamedTuple

from lanewise.dtypes import INT64, UINT8, UINT32, UINT64, DType, from_onnx
from lanewise.graph import compute, known
from lanewise.graph.compute import elementwise, iota
from lanewise.graph.dims import Size, ceil_div
from lanewise.graph.tensor import Tensor
from lanewise.jit import Span, Value, any_lane, clamp, maximum, minimum, require, where
from lanewise.kernels.views import SpanAware
from lanewise.ops.checks import expect
from lanewise.ops.onnx.elementwise.logic import bitwise_or
from lanewise.ops.onnx.movement.gathers import gather
from lanewise.ops.onnx.movement.padding import pad_axes
from lanewise.ops.registry import operator


class _Coding(NamedTuple):
    radix: int
    digits: int  # in a group
    bits: int  # of a group


def _coding(bits: int | None, radix: int | None, group_size: int | None) -> _Coding:
    if bits is not None:
        expect(radix is None and group_size is None, "bits excludes radix and group_size")
        expect(1 <= bits <= 8, f"bits must be from 1 to 8, but it is {bits}")
        return _Coding(1 << bits, 1, bits)
    radix, digits = radix or 0, group_size or 0
    expect(
        2 <= radix <= 256 and 0 < digits < 63 and radix**digits < 2**63,
        f"it needs bits, or a radix from 2 to 256 and groups within int64, not {radix}^{digits}",
    )
    return _Coding(radix, digits, (radix**digits - 1).bit_length())


def _below(x: Tensor, limit: int, name: str) -> Tensor:
    @SpanAware
    def checked(value: Value, span: Span) -> Value:
        value = value.astype(UINT64)
        require(~any_lane(span.mask & (value >= limit)), f"a {name} is not below {limit}")
        return value

    return elementwise(checked, x, dtype=UINT64)


def _recut(fields: Tensor, old: int, new: int, count: Size, dtype: DType) -> Tensor:
    """The stream of `old`-bit fields along the last axis, as `count` fields of `new` bits."""

    def part(number: int) -> Tensor:
        def locate(index: Value) -> Value:
            return index * new // old + number

        def shifted(field: Value, index: Value, length: Value) -> Value:
            up = locate(index) * old - index * new
            moved = field.astype(UINT64) << clamp(up, 0, 63).astype(UINT64)
            moved = moved >> clamp(-up, 0, 63).astype(UINT64)
            return where((locate(index) < length) & (up < new), moved & ((1 << new) - 1), 0)

        length = fields.shape[-1]
        sources = elementwise(lambda i, n: minimum(locate(i), n - 1), iota(count), length)
        return elementwise(
            shifted, gather(fields, sources, axis=-1), iota(count), length, dtype=dtype
        )

    overlaps = max(ceil_div(index * new % old + new, old) for index in range(old))
    return functools.reduce(bitwise_or, map(part, range(overlaps)))


@operator("Pack")
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
) -> Tensor:
    coding, word, axis = _coding(bits, radix, group_size), from_onnx(output_type), x.axis(axis)
    expect(x.dtype is UINT8 and word in (UINT8, UINT32), f"it cannot pack {x} into {word}")
    count = ceil_div(x.shape[axis], coding.digits)
    pads = [*[(0, 0)] * (x.rank - 1), (0, count * coding.digits - x.shape[axis])]
    digits = pad_axes(_below(x.move_axis(axis, -1), coding.radix, "code"), pads)
    digits, base = digits.split_axis(-1, [count, coding.digits]), coding.radix
    groups = digits.select(-1, coding.digits - 1)
    for place in reversed(range(coding.digits - 1)):
        groups = elementwise(lambda high, low: high * base + low, groups, digits.select(-1, place))
    words = _recut(groups, coding.bits, word.bits, ceil_div(count * coding.bits, word.bits), word)
    return words.move_axis(-1, axis)


@operator("Unpack")
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    (base, digits, width), axis = _coding(bits, radix, group_size), x.axis(axis)
    expect(x.dtype in (UINT8, UINT32) and count.dtype is INT64, f"it cannot unpack {x} by {count}")
    length = known.scalar(count, "count")
    group_count = ceil_div(length, digits)
    expect(
        length >= 0 and x.shape[axis] == ceil_div(group_count * width, x.dtype.bits),
        f"axis {axis} of {x} does not hold exactly {length} codes",
    )
    groups = _recut(x.move_axis(axis, -1), x.dtype.bits, width, group_count, UINT64)
    if digits > 1 or base != 1 << width:
        groups = _below(groups, base**digits, "group")
    places = known.constant([base**place for place in range(digits)], UINT64)
    codes = elementwise(
        lambda group, place: group // maximum(place, 1) % base,
        groups.unsqueeze(-1),
        places,
        dtype=UINT8,
    )
    flat = compute.reshape(codes, [*groups.shape[:-1], group_count * digits])
    return flat.slice(-1, 0, length).move_axis(-1, axis)
