"""Products with packed weights against float64, at every count of rows."""

import numpy as np
import pytest
from support.helpers import peer
from support.single_node import codes, normal, one_node, run
from support.sums import assert_sums

import lanewise as lw

DEPTH, COLUMNS = 96, 70


def packed_model(rng, bits, size, level, has_zeros, density=1):
    """A session, and its weights as [depth, columns]."""
    blocks = DEPTH // size
    fields = codes(rng, np.uint8, COLUMNS, blocks, size) >> (8 - bits)
    fields[rng.random(fields.shape) > density] = 1 << (bits - 1)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    packed = (fields.reshape(COLUMNS, blocks, -1, len(shifts)) << shifts).sum(-1, np.uint8)
    scales = np.float32(rng.choice([-2, -1, 1, 2], (COLUMNS, blocks)))
    zeros = np.float32(codes(rng, np.uint8, COLUMNS, blocks) >> (8 - bits)) if has_zeros else None
    if has_zeros == "fractions":
        zeros += rng.random(zeros.shape, np.float32)
    centred = fields - (zeros[..., None].astype(float) if has_zeros else 2.0 ** (bits - 1))
    sizes = {"K": DEPTH, "N": COLUMNS, "bits": bits, "block_size": size, "accuracy_level": level}
    inputs = normal(rng, 1, DEPTH), packed, scales, zeros
    content, _ = one_node("com.microsoft.MatMulNBits", inputs, fixed=[1, 2, 3], **sizes)
    return lw.InferenceSession(content), (centred * scales[..., None]).reshape(COLUMNS, DEPTH).T


@pytest.mark.parametrize(
    ("bits", "size", "level", "has_zeros"),
    [
        (4, 32, 0, False),
        (4, 32, 4, False),
        (4, 16, 4, True),
        (8, 32, 4, False),
        pytest.param(2, 48, 0, True, marks=pytest.mark.slow),
        (4, 32, 0, "fractions"),
    ],
)
def test_every_count_of_rows(bits, size, level, has_zeros, rng):
    session, weights = packed_model(rng, bits, size, level, has_zeros)
    for count in 70, 2, 3, 4, 9, 1:
        x = normal(rng, count, DEPTH)
        if level == 4:  # on the grid of int8, so that quantizing loses nothing
            x = np.float32(rng.integers(-127, 128, (count, DEPTH // size, size)))
            x[..., 3] = 127
            x = (x * np.float32(rng.uniform(0.5, 2, (*x.shape[:2], 1)))).reshape(count, DEPTH)
        (got,) = session.run(None, {"x0": x})
        assert (abs(got - x @ weights) <= 1e-6 * (abs(x) @ abs(weights))).all()


@pytest.mark.parametrize("level", [0, 4])
def test_a_row_that_is_not_finite_spoils_no_other(level, rng):
    session, _ = packed_model(rng, 4, 32, level, has_zeros=False)
    x = normal(rng, 6, DEPTH)
    (clean,) = session.run(None, {"x0": x})
    x[1, 40], x[2, 7], x[4] = np.nan, np.inf, 0
    (got,) = session.run(None, {"x0": x})
    assert np.isnan(got[1]).all() and not np.isfinite(got[2]).any() and not got[4].any()
    np.testing.assert_allclose(got[[0, 3, 5]], clean[[0, 3, 5]], rtol=1e-5, atol=1e-4)


def test_bnb4_weights_that_are_not_transposed(rng):
    """onnxruntime reads past its input there, so the weights come from its transposed product."""
    given = codes(rng, np.uint8, 5 * 32 // 2), normal(rng, 10)
    sizes = {"K": 32, "N": 5, "block_size": 16, "quant_type": 1}
    content, feeds = one_node("com.microsoft.MatMulBnb4", [np.eye(32, dtype="f"), *given], **sizes)
    (transposed,), x = peer(content).run(None, feeds), normal(rng, 3, 5)
    (got,) = run("com.microsoft.MatMulBnb4", x, *given, transB=0, **sizes)
    np.testing.assert_allclose(got, x @ transposed.T, atol=1e-5)


@pytest.mark.parametrize("density", [1, 0.8, 0.03])
def test_uneven_rows_are_right_to_their_own_terms(density, rng):
    """A huge value whose weight is zero must not cost its neighbours their bits."""
    session, weights = packed_model(rng, 4, 32, 0, has_zeros=False, density=density)
    x = normal(rng, 200, DEPTH)
    x[:100, ::32] *= np.float32(np.logspace(0, 9, 100))[:, None]
    x[100:180] *= np.exp(normal(rng, 80, DEPTH) * np.float32(np.linspace(0, 8, 80))[:, None])
    x[180:184] *= 1e-36
    x[184:188] *= 1e30
    x[188:] = rng.integers(-999, 999, (12, DEPTH))
    (got,) = session.run(None, {"x0": x})
    assert (abs(got - x @ weights) <= 1e-4 * (abs(x) @ abs(weights))).all()
    assert np.array_equal(got[188:], x[188:] @ weights)


@pytest.mark.parametrize(("blocks", "size"), [(2, 2064), (2100, 16)])
def test_long_sums_keep_their_small_terms(blocks, size, rng):
    """Each term of a block, or each block's sum, is too small to change the first alone."""
    x = np.full((2, blocks * size), 0.99 * 2.0**-24 / (size if blocks > size else 1), np.float32)
    x[0, 0], x[1] = 1, normal(rng, blocks * size)
    scales = np.float32(2.0 ** -rng.integers(0, 3, (3, blocks)))
    zeros = np.float32(rng.integers(0, 8, (3, blocks)))
    scales[0], zeros[0] = 1, 8
    nines = np.full((3, blocks, size // 2), 0x99, np.uint8)
    sizes = {"K": blocks * size, "N": 3, "block_size": size, "fixed": [1, 2, 3]}
    (got,) = run("com.microsoft.MatMulNBits", x, nines, scales, zeros, **sizes)
    assert_sums(got, np.matmul, x, ((9 - zeros) * scales).repeat(size, 1).T)
