"""Every kind of pixel gives what a viewer shows, or a refusal."""

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag

import lanewise as lw
from lanewise.cli import images
from lanewise.dtypes import FLOAT32, INT8, UINT8
from lanewise.model.graph import Port

LEVELS = np.random.default_rng(0).integers(0, 1 << 16, (4, 6)).astype(np.uint16)
SHADES = LEVELS / 0xFFFF


def read(path, dtype=FLOAT32, channels=3):
    port = Port("x", dtype=dtype, shape=(1, "h", "w", channels))
    return images.read(path, port, images.Preparation())[0]


@pytest.mark.parametrize(
    ("name", "pixels", "options", "shades"),
    [
        ("a.png", LEVELS, {}, SHADES),
        ("a.pgm", LEVELS, {}, SHADES),
        ("a.tif", LEVELS, {}, SHADES),
        ("a.tif", LEVELS.astype(">u2"), {}, SHADES),
        ("a.jp2", LEVELS, {}, SHADES),
        ("a.tif", np.float32(SHADES), {}, SHADES),
        ("a.pfm", np.float32(SHADES), {}, SHADES),
        ("a.tif", LEVELS, {"tiffinfo": {Tag.PhotometricInterpretation: 0}}, 1 - SHADES),
        ("a.tif", np.rot90(LEVELS), {"tiffinfo": {Tag.Orientation: 6}}, SHADES),
        (
            "a.png",
            LEVELS,
            {"transparency": int(LEVELS[1, 2])},
            np.where(LEVELS[1, 2] == LEVELS, 1, SHADES),
        ),
    ],
)
def test_deep_gray_keeps_its_precision(name, pixels, options, shades, tmp_path):
    Image.fromarray(pixels).save(path := tmp_path / name, **options)
    np.testing.assert_allclose(read(path), np.dstack([shades] * 3), atol=2e-7)
    np.testing.assert_array_equal(read(path, UINT8, 1)[..., 0], np.rint(shades * 255))
    np.testing.assert_array_equal(read(path, INT8, 1)[..., 0], np.rint(shades * 255) - 128)


def test_a_pgm_has_a_white_of_its_own(tmp_path):
    (path := tmp_path / "a.pgm").write_text("P2 2 2 1023 0 100 512 1023\n")
    np.testing.assert_allclose(read(path)[..., 0] * 1023, [[0, 100], [512, 1023]], atol=0.01)


@pytest.mark.parametrize("mode", ["P", "PA", "RGB", "RGBA", "CMYK", "LAB", "1", "L", "LA"])
def test_modes_of_eight_bits(mode, tmp_path):
    gray = mode in ("1", "L", "LA")
    colours = np.uint8([[[0] * 3, [255] * 3], [[255] * 3, [0] * 3 if gray else [204, 102, 51]]])
    Image.fromarray(colours).convert(mode).save(path := tmp_path / "a.tif")
    assert Image.open(path).mode == mode
    np.testing.assert_allclose(read(path, UINT8).astype(int), colours, atol=3)


@pytest.mark.parametrize(
    ("pixels", "options", "reason"),
    [
        (np.float32(LEVELS), {}, "not from 0 to 1"),
        (np.float32(SHADES - 0.5), {}, "not from 0 to 1"),
        (np.float32(SHADES * np.nan), {}, "from nan"),
        (np.int32(LEVELS), {}, "no known value"),
        (np.uint8(LEVELS), {"tiffinfo": {Tag.SampleFormat: 2}}, "signed"),
    ],
)
def test_pixels_without_a_known_scale_are_refused(pixels, options, reason, tmp_path):
    Image.fromarray(pixels).save(path := tmp_path / "a.tif", **options)
    with pytest.raises(lw.InvalidInputError, match=rf"{reason}.*\.npy"):
        read(path)
