"""The butterflies of an integer Fourier transform, rounded as KISS FFT rounds them.

Each stage divides by its radix, so that nothing grows. Sums wrap.
"""

from typing import NamedTuple

from lanewise.dtypes import integer
from lanewise.jit import Value, parallel, spans, target
from lanewise.kernels.views import Fused, View


def _wide(x: Value) -> Value:
    return x.astype(integer(2 * x.dtype.bits))


def _rounded(product: Value) -> Value:
    """From twice the fraction bits."""
    bits = product.dtype.bits // 2
    return ((product + (1 << bits - 2)) >> bits - 1).astype(integer(bits))


class Complex(NamedTuple):
    real: Value
    imaginary: Value

    def plus(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def minus(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def times(self, other: "Complex") -> "Complex":
        a, b, c, d = map(_wide, (*self, *other))
        return Complex(_rounded(a * c - b * d), _rounded(a * d + b * c))

    def over(self, divisor: int) -> "Complex":
        factor = int(self.real.dtype.largest) // divisor
        return Complex(*(_rounded(_wide(part) * factor) for part in self))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imaginary)


def butterflies(out: Fused, x: View, twiddles: View, *, inverse: bool) -> None:
    """Tensors are [part, point of a butterfly, signal, a, b]. The twiddles have no signal axis."""
    _, radix, *outer, length = out.shape
    assert isinstance(radix, int)
    lanes = target().lanes(integer(2 * x.dtype.bits))
    for signal, a in parallel(outer, 16 * radix * length):
        for span in spans(0, length, lanes):
            points = [
                Complex(*(x[part, n, signal, a, span] for part in range(2))).over(radix)
                for n in range(radix)
            ]
            for n in range(1, radix):
                turn = Complex(*(twiddles[part, n - 1, a, span] for part in range(2)))
                points[n] = points[n].times(turn)
            if radix == 2:
                results = [points[0].plus(points[1]), points[0].minus(points[1])]
            else:
                even, odd = points[0].plus(points[2]), points[1].plus(points[3])
                near, far = points[0].minus(points[2]), points[1].minus(points[3])
                far = Complex(far.imaginary, -far.real)  # a quarter turn
                sides = [near.plus(far), near.minus(far)][:: -1 if inverse else 1]
                results = [even.plus(odd), sides[0], even.minus(odd), sides[1]]
            for n, result in enumerate(results):
                for part, value in enumerate(result):
                    out[part, n, signal, a, span] = value


def _halved_sum(a: Value, b: Value, sign: int) -> Value:
    """In C's int, which does not wrap for int16."""
    wide = integer(32)
    return ((a.astype(wide) + sign * b.astype(wide)) >> 1).astype(a.dtype)


def untangle(
    low: Fused, high: Fused, x: View, mirror: View, twiddles: View, *, inverse: bool
) -> None:
    """Between a real signal's spectrum and that of its pairs of samples, read as complex numbers.

    Tensors are [part, signal, bin]. `mirror` and `high` run down from the far end.
    """
    _, signals, length = low.shape
    for (signal,) in parallel([signals], 32 * length):
        for span in spans(0, length, target().lanes(integer(2 * x.dtype.bits))):
            own, other = (Complex(v[0, signal, span], v[1, signal, span]) for v in (x, mirror))
            own, other = own.over(2), other.conjugate().over(2)
            even = own.plus(other)
            odd = own.minus(other).times(Complex(twiddles[0, span], twiddles[1, span]))
            if inverse:
                first, second = even.plus(odd), even.minus(odd).conjugate()
            else:
                first = Complex(*(_halved_sum(a, b, 1) for a, b in zip(even, odd, strict=True)))
                imaginary = _halved_sum(odd.imaginary, even.imaginary, -1)
                second = Complex(_halved_sum(even.real, odd.real, -1), imaginary)
            for part in range(2):
                low[part, signal, span] = first[part]
                high[part, signal, span] = second[part]
