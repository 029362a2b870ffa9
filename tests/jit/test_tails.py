"""Parts of vectors, at any stride, on a processor without masks. NumPy's slices are the oracle."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from lanewise.dtypes import from_numpy
from lanewise.jit import Span, compiler
from lanewise.jit.kernel import trace_kernel
from lanewise.jit.targets import host

UNMASKED = replace(host(), features=host().features - {"avx2", "avx512f", "avx512bw"})


@pytest.mark.parametrize("stride", [1, 3, -5])
@pytest.mark.parametrize(
    ("kind", "width"), [("u1", 16), ("i1", 64), ("i2", 4), ("f4", 4), ("f4", 12), ("f8", 2)]
)
def test_a_tail_touches_its_own_lanes_alone(kind, width, stride):
    dtype, fixed = from_numpy(np.dtype(kind)), width - 1

    def body(arguments):
        source, loaded, stored = (arguments.follow(number, dtype) for number in range(3))
        for number, count in enumerate((arguments[3], fixed)):
            span = Span(0, width, count)
            loaded[Span(number * width, width)] = source.load(span, stride)
            (stored + number * 12 * width).store(span, source[Span(0, width)], stride)

    library = compiler.load(trace_kernel(body, "tails", UNMASKED))
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library.address)
    source, middle = (np.arange(16 * width) % 127 + 1).astype(kind), 5 * width
    for count in range(1, width + 1):
        loaded, stored = np.ones((2, width), kind), np.zeros((2, 12 * width), kind)
        starts = source[middle:], loaded, stored[0, middle:]
        words = np.array([*(array.ctypes.data for array in starts), count])
        kernel(words.ctypes.data, None)
        for got, written, lanes in zip(loaded, stored, (count, fixed), strict=True):
            places, expected = middle + np.arange(lanes) * stride, np.zeros_like(written)
            expected[places] = source[middle : middle + lanes]
            assert got.tolist() == [*source[places], *[0] * (width - lanes)]
            assert written.tolist() == expected.tolist()
