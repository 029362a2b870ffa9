"""DequantizePacked: GGUF's block formats, each a formula over the fields of a block."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lanewise.dtypes import (
    FLOAT4_E2M1,
    FLOAT8_E4M3FN,
    FLOAT8_E8M0,
    FLOAT16,
    FLOAT32,
    INT8,
    INT32,
    UINT8,
    UINT16,
    from_onnx,
)
from lanewise.errors import UnsupportedError, quote
from lanewise.graph import known
from lanewise.graph.compute import cast, concatenate, elementwise, reshape
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, where
from lanewise.jit.storage import decode
from lanewise.ops.checks import expect
from lanewise.ops.onnx.movement.gathers import gather
from lanewise.ops.registry import operator

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def fields(x: Tensor, bits: int, run: int = 1) -> Tensor:
    """The fields of the bytes along the last axis. Each `run` of bytes gives its lowest first."""
    shifts = known.constant(range(0, 8, bits), UINT8).unsqueeze(1)
    runs = x.split_axis(-1, [x.shape[-1] // run, 1, run])
    planes = elementwise(lambda byte, by: (byte >> by) & ((1 << bits) - 1), runs, shifts)
    return reshape(planes, (*x.shape[:-1], x.shape[-1] * shifts.size))


@dataclass(frozen=True)
class _Blocks:
    """Bytes as [blocks, block size]. Each method gives [blocks, some count]."""

    data: Tensor

    def raw(self, start: int, count: int) -> Tensor:
        return self.data.slice(1, start, count)

    def half(self, start: int) -> Tensor:
        def joined(low: Value, high: Value) -> Value:
            return decode(low.astype(UINT16) | (high.astype(UINT16) << 8), FLOAT16)

        return elementwise(joined, self.raw(start, 1), self.raw(start + 1, 1), dtype=FLOAT32)

    def single(self, start: int) -> Tensor:
        def joined(*parts: Value) -> Value:
            low, *rest = (part.astype(INT32) << (8 * n) for n, part in enumerate(parts))
            return sum(rest, low).view(FLOAT32)

        return elementwise(joined, *(self.raw(start + n, 1) for n in range(4)), dtype=FLOAT32)

    def bits(self, start: int, count: int, bits: int, run: int = 1) -> Tensor:
        return fields(self.raw(start, count), bits, run)


def _joined(low: Tensor, high: Tensor, shift: int) -> Tensor:
    return elementwise(lambda a, b: a | (b << shift), low, high)


def _scaled(scales: Tensor, codes: Tensor, zero: int = 0, offsets: Tensor | None = None) -> Tensor:
    """scale * (code - zero) + offset, where runs of codes share each scale and offset."""
    runs = codes.split_axis(1, [scales.shape[1], codes.shape[1] // scales.shape[1]])
    out = elementwise(
        lambda s, code: s * (code.astype(FLOAT32) - zero), scales.unsqueeze(2), runs, dtype=FLOAT32
    )
    return reshape(
        elementwise(Value.__add__, out, offsets.unsqueeze(2)) if offsets else out, codes.shape
    )


def _with_minimums(b: _Blocks, at: int, scales: Tensor, minimums: Tensor, codes: Tensor) -> Tensor:
    offsets = elementwise(Value.__neg__, _scaled(b.half(at + 2), minimums))
    return _scaled(_scaled(b.half(at), scales), codes, 0, offsets)


def _six_bit_scales(b: _Blocks, codes: Tensor) -> Tensor:
    def numbers(which: int) -> Tensor:
        first, rest = b.raw(4 + 4 * which, 4), b.bits(12, 4, 4, 4).slice(1, 4 * which, 4)
        tops = elementwise(lambda byte: byte >> 6, first)
        return concatenate([elementwise(lambda byte: byte & 63, first), _joined(rest, tops, 4)], 1)

    return _with_minimums(b, 0, numbers(0), numbers(1), codes)


def _non_linear(codes: Tensor) -> Tensor:
    return gather(known.constant(_NON_LINEAR, INT8), codes)


def _ternary(b: _Blocks) -> Tensor:
    """A byte is a fraction, whose digits in base 3 are codes."""
    parts = []
    for start, count, digits in [(0, 32, 5), (32, 16, 5), (48, 4, 4)]:
        powers = known.constant([3**digit for digit in range(digits)], UINT8).unsqueeze(1)
        planes = elementwise(
            lambda byte, power: ((byte * power).astype(INT32) * 3) >> 8,
            b.raw(start, count).unsqueeze(1),
            powers,
        )
        parts.append(reshape(planes, [planes.shape[0], digits * count]))
    return _scaled(b.half(52), concatenate(parts, 1), 1)


def _tiny_floats(scales: Tensor, codes: Tensor) -> Tensor:
    """Negative zero counts as zero."""
    return _scaled(
        scales, elementwise(lambda code: decode(code, FLOAT4_E2M1) + 0.0, codes, dtype=FLOAT32)
    )


def _mx_scale(code: Value) -> Value:
    return where(code == 255, 2.0**127, decode(code, FLOAT8_E8M0) / 2)


def _nv_scale(code: Value) -> Value:
    return where(code == 127, 0, where(code == 255, 480, decode(code & 127, FLOAT8_E4M3FN)))


def _mxfp4(b: _Blocks) -> Tensor:
    halves = elementwise(_mx_scale, b.raw(0, 1), dtype=FLOAT32)
    return elementwise(lambda v: v * 2, _tiny_floats(halves, b.bits(1, 16, 4, 16)))


def _nvfp4(b: _Blocks) -> Tensor:
    return _tiny_floats(elementwise(_nv_scale, b.raw(0, 4), dtype=FLOAT32), b.bits(4, 32, 4, 8))


def _five_bits(b: _Blocks, start: int) -> Tensor:
    return _joined(b.bits(start + 4, 16, 4, 16), b.bits(start, 4, 1), 4)


def _q2_k(b: _Blocks) -> Tensor:
    both = b.bits(0, 16, 4, 16)
    return _with_minimums(b, 80, both.slice(1, 0, 16), both.slice(1, 16, 16), b.bits(16, 64, 2, 32))


def _q3_k(b: _Blocks) -> Tensor:
    scales = _scaled(b.half(108), _joined(b.bits(96, 8, 4, 8), b.bits(104, 4, 2, 4), 4), 32)
    return _scaled(scales, _joined(b.bits(32, 64, 2, 32), b.bits(0, 32, 1, 32), 2), 4)


def _q5_k(b: _Blocks) -> Tensor:
    return _six_bit_scales(b, _joined(b.bits(48, 128, 4, 32), b.bits(16, 32, 1, 32), 4))


def _q6_k(b: _Blocks) -> Tensor:
    scales = _scaled(b.half(208), b.raw(192, 16).view(INT8))
    return _scaled(scales, _joined(b.bits(0, 128, 4, 64), b.bits(128, 64, 2, 32), 4), 32)


def _iq4_xs(b: _Blocks) -> Tensor:
    scales = _scaled(b.half(0), _joined(b.bits(4, 4, 4), b.bits(2, 2, 2), 4), 32)
    return _scaled(scales, _non_linear(b.bits(8, 128, 4, 16)))


# name: the values in a block, its bytes, and how they decode
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Tensor]]] = {
    "q1_0": (
        128,
        18,
        lambda b: _scaled(b.half(0), _joined(known.constant(0, UINT8), b.bits(2, 16, 1), 1), 1),
    ),
    "q2_0": (64, 18, lambda b: _scaled(b.half(0), b.bits(2, 16, 2), 1)),
    "q4_0": (32, 18, lambda b: _scaled(b.half(0), b.bits(2, 16, 4, 16), 8)),
    "q4_1": (32, 20, lambda b: _scaled(b.half(0), b.bits(4, 16, 4, 16), 0, b.half(2))),
    "q5_0": (32, 22, lambda b: _scaled(b.half(0), _five_bits(b, 2), 16)),
    "q5_1": (32, 24, lambda b: _scaled(b.half(0), _five_bits(b, 4), 0, b.half(2))),
    "q8_0": (32, 34, lambda b: _scaled(b.half(0), b.raw(2, 32).view(INT8))),
    "q8_1": (32, 36, lambda b: _scaled(b.half(0), b.raw(4, 32).view(INT8))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _six_bit_scales(b, b.bits(16, 128, 4, 32))),
    "q5_k": (256, 176, _q5_k),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: _scaled(b.single(0), b.raw(4, 256).view(INT8))),
    "iq4_nl": (32, 18, lambda b: _scaled(b.half(0), _non_linear(b.bits(2, 16, 4, 16)))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _ternary),
    "tq2_0": (256, 66, lambda b: _scaled(b.half(64), b.bits(0, 64, 2, 32), 1)),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}


@operator("DequantizePacked")
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Tensor:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in _FORMATS:
        raise UnsupportedError(f"the format {quote(format)} is none of gguf:{', '.join(_FORMATS)}")
    (values, size, decoded), dtype = _FORMATS[name], from_onnx(output_dtype)
    expect(dtype.is_float and dtype.bits >= 16, f"the output cannot be {dtype}")
    expect(
        shape and min(shape) >= 0 and shape[-1] % values == 0,
        f"the shape {list(shape)} does not end in whole blocks of {values}",
    )
    count = math.prod(shape) // values
    expect(
        x.dtype is UINT8 and x.shape == (count * size,),
        f"it needs uint8[{count * size}], but got {x}",
    )
    return reshape(cast(decoded(_Blocks(x.split_axis(0, [count, size]))), dtype), shape)
