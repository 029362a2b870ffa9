"""Builtins of complex64, which is held as 64 bits with the real part in the low half."""

from lanewise.dtypes import FLOAT32, UINT32, UINT64
from lanewise.graph import known
from lanewise.graph.compute import elementwise
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, constant, maths, where
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops.checks import expect
from lanewise.ops.onnx.algebra.signal import dft
from lanewise.ops.tflite.builtin import Stored, builtin


def is_complex(spec: TensorSpec) -> bool:
    return spec.dtype == "complex64"


def _pair(z: Value) -> tuple[Value, Value]:
    return z.astype(UINT32).view(FLOAT32), (z >> 32).astype(UINT32).view(FLOAT32)


def _number(real: Value, imaginary: Value) -> Value:
    return real.view(UINT32).astype(UINT64) | imaginary.view(UINT32).astype(UINT64) << 32


def _checked(x: Stored) -> Tensor:
    expect(is_complex(x.q), f"it needs complex64, but got {x.q.dtype}")
    return x


def parts(x: Stored) -> list[Tensor]:
    return [
        elementwise(lambda z: _pair(z)[0], _checked(x), dtype=FLOAT32),
        elementwise(lambda z: _pair(z)[1], x, dtype=FLOAT32),
    ]


def joined(*both: Tensor) -> Tensor:
    return elementwise(_number, *both, dtype=UINT64)


def complex_product(a: Stored, b: Stored) -> Tensor:
    def times(w: Value, z: Value) -> Value:
        (p, q), (r, s) = _pair(w), _pair(z)
        return _number(p * r - q * s, p * s + q * r)

    return elementwise(times, _checked(a), _checked(b))


@builtin("REAL")
def real_part(x: Stored) -> Tensor:
    return parts(x)[0]


@builtin("IMAG")
def imaginary_part(x: Stored) -> Tensor:
    return parts(x)[1]


@builtin("COMPLEX_ABS")
def magnitude(x: Stored) -> Tensor:
    def length(a: Value, b: Value) -> Value:
        """A power of two keeps the squares from overflowing or vanishing."""
        size = abs(a) + abs(b)
        scale = where(
            size > 2.0**60, 2.0**-70, where(size < 2.0**-60, 2.0**90, constant(1, FLOAT32))
        )
        a, b = a * scale, b * scale
        return maths.sqrt(a * a + b * b) / scale

    return elementwise(length, *parts(x))


@builtin("RFFT2D")
def real_transform(x: Stored, lengths: Stored) -> Tensor:
    """Over the last two axes, which are cut or filled with zeros to `lengths`."""
    sizes = known.sizes(lengths, "the lengths")
    fits = x.dtype is FLOAT32 and x.rank >= 2 and len(sizes) == 2
    expect(fits, f"{x} has no transform of the lengths {sizes}")
    spectrum = dft(x.unsqueeze(-1), sizes[1], axis=-2, onesided=1)
    if sizes[0] != 1 or x.shape[-2] != 1:
        spectrum = dft(spectrum, sizes[0], axis=-3)
    return joined(spectrum.select(-1, 0), spectrum.select(-1, 1))
