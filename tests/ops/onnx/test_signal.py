"""Fourier transforms and Einsum, against NumPy in float64."""

import numpy as np
import pytest
from support.single_node import agree, normal, run

import lanewise as lw


def parts(z):
    return np.stack([z.real, z.imag], -1)


@pytest.mark.parametrize(
    "length",
    [1, 12, 400, 131, *(pytest.param(n, marks=pytest.mark.slow) for n in (97, 2048, 2 * 1009))],
)
def test_transforms(length, rng):
    x = normal(rng, 2, length, 3, 2)
    z, axis, bound = x.astype(float) @ [1, 1j], np.array(1), 1e-5 * np.sqrt(length)
    np.testing.assert_allclose(
        run("DFT", x, None, axis)[0], parts(np.fft.fft(z, axis=1)), atol=bound
    )
    (back,) = run("DFT", x.astype(float), None, axis, inverse=1)
    np.testing.assert_allclose(back, parts(np.fft.ifft(z, axis=1)), atol=1e-13)


@pytest.mark.parametrize("length", [6, 9, 40])
def test_real_transforms_of_another_length(length, rng):
    x = normal(rng, 3, 11, 2)
    (spectrum,) = run("DFT", x[..., :1], np.array(length), onesided=1)
    np.testing.assert_allclose(spectrum, parts(np.fft.rfft(x[..., 0], length)), atol=1e-5)
    (signal,) = run("DFT", x, np.array(length), onesided=1, inverse=1)
    np.testing.assert_allclose(signal[..., 0], np.fft.irfft(x @ [1, 1j], length), atol=1e-6)


def test_short_time_transform(rng):
    x, window = normal(rng, 2, 1000), normal(rng, 100)
    frames = np.lib.stride_tricks.sliding_window_view(x.astype(float), 100, 1)[:, ::37]
    (got,) = run("STFT", x[..., None], np.array(37), window, fixed=[1, 2])
    np.testing.assert_allclose(got, parts(np.fft.rfft(frames * window)), atol=1e-4)


@pytest.mark.parametrize("name", ["Hann", "Hamming", "Blackman"])
def test_windows(name):
    agree(f"{name}Window", np.array(50), periodic=1)
    assert run(f"{name}Window", np.array(1), periodic=0)[0].tolist() == [1]


def test_mel_matrix():
    agree("MelWeightMatrix", *map(np.array, (40, 512, 16000)), np.float32(20), np.float32(7600))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iij,jB", [(3, 3, 4), (4, 2)]),
        ("ab,cd,bc->da", [(2, 3), (4, 5), (3, 4)]),
        ("ij,ij->", [(3, 1), (3, 4)]),
        ("i,j,->ji", [(3,), (4,), ()]),
        ("a...b->b...", [(2, 3, 4, 5)]),
        ("ij,jk", [(3, 0), (0, 2)]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.int64, marks=pytest.mark.slow)])
def test_einsum(equation, shapes, dtype, rng):
    operands = [rng.integers(-9, 9, shape, np.int64).astype(dtype) for shape in shapes]
    (got,) = run("Einsum", *operands, equation=equation)
    np.testing.assert_array_equal(got, np.einsum(equation, *operands), strict=True)


@pytest.mark.parametrize(
    "equation", ["ij,jk", "i", "ii", "ij->k", "ij->ii", "i.j", "...i...", "i1"]
)
def test_equations_that_do_not_fit(equation, rng):
    with pytest.raises(lw.InvalidInputError, match=r"equation|term|diagonal"):
        run("Einsum", normal(rng, 2, 3), equation=equation)
