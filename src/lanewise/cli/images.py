"""Reads an image file as a model's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from lanewise.cli.quantization import Quantization
from lanewise.dtypes import INT8, UINT8, Array
from lanewise.errors import InvalidInputError, quote
from lanewise.model.graph import Port
from lanewise.session.feeds import shape_text

_ADVICE = "give the values that the model expects in a .npy file"
_SIGNED, _WHITE_IS_ZERO = 2, 0  # values of TIFF's tags
_FULL_RANGE_FORMATS = ("PNG", "PPM", "JPEG2000")  # Pillow stretches their deep pixels to 16 bits


@dataclass(frozen=True)
class Preparation:
    """An input stands for `(pixel / 255 - mean) / std`, for all channels or for each."""

    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    size: tuple[int, int] | None = None  # width and height, where the model leaves them free


def _axes(port: Port) -> str:
    """What each axis of the input is: batch, channel, height or width."""
    shape = port.shape or ()
    for axes in {4: ("nhwc", "nchw"), 3: ("chw", "hwc", "nhw"), 2: ("hw",)}.get(len(shape), ()):
        sizes = dict(zip(axes, shape, strict=True))
        if sizes.get("c", 1) in (1, 3) and 1 not in (sizes["h"], sizes["w"]):
            return axes
    raise InvalidInputError(
        f"an image needs a height, a width and 1 or 3 channels, "
        f"but input {quote(port.name)} has the shape {shape_text(shape)}"
    )


def _white(stored: Image.Image, tags: Mapping[int, Any]) -> int:
    """The value of white in a gray image of more than 8 bits."""
    if stored.mode == "F":
        return 1
    if stored.format in _FULL_RANGE_FORMATS:
        return 0xFFFF
    if tags and stored.mode.startswith("I;16"):
        return int(2 ** tags[Tag.BitsPerSample][0] - 1)
    raise InvalidInputError(f"its integer pixels have no known value for white; {_ADVICE}")


def _deep_gray(image: Image.Image, white: int, *, inverted: bool) -> Image.Image:
    """As floats from 0 to 255, so that no precision is lost."""
    levels = np.asarray(image)
    if not ((levels >= 0) & (levels <= white)).all():
        raise InvalidInputError(
            f"its pixels run from {levels.min():g} to {levels.max():g}, "
            f"not from 0 to {white}; {_ADVICE}"
        )
    shades = np.where(levels == image.info.get("transparency", -1), 1, levels / white)
    return Image.fromarray((255 * (1 - shades if inverted else shades)).astype(np.float32))


def _as_seen(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, from 0 to 255, and on white where transparent."""
    # Given a name, Pillow maps an uncompressed TIFF, and scrambles one that is stored on its side.
    with path.open("rb") as file, Image.open(file) as stored:
        tags = dict(getattr(stored, "tag_v2", {}))
        image = ImageOps.exif_transpose(stored)
    if _SIGNED in tags.get(Tag.SampleFormat, ()):
        raise InvalidInputError(f"its signed pixels have no known value for black; {_ADVICE}")
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these
        inverted = tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
        return _deep_gray(image, _white(stored, tags), inverted=inverted)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def has_batch_axis(port: Port) -> bool:
    return _axes(port)[0] == "n"


def _values(pixels: Array, port: Port, how: Preparation, coding: Quantization | None) -> Array:
    assert port.dtype
    if port.dtype in (INT8, UINT8) and not (how.mean or how.std):
        codes: Array = np.rint(pixels).astype(np.int16) + port.dtype.lowest
        return codes.astype(port.dtype.numpy)
    mean, std, channels = how.mean or [0], how.std or [1], pixels.shape[-1]
    if not {len(mean), len(std)} <= {1, channels} or 0 in std:
        raise InvalidInputError(
            f"--mean and --std take one number or one for each of the {channels} channels, "
            f"and --std no zero, but they are {list(mean)} and {list(std)}"
        )
    real: Array = (pixels / 255 - np.array(mean)) / std
    if port.dtype.is_float:
        return real.astype(port.dtype.numpy)
    if coding is None:
        raise InvalidInputError(
            "an image needs a float or quantized input, or an 8-bit one and no --mean or --std, "
            f"but {quote(port.name)} is {port.dtype} without a scale"
        )
    return coding.codes(real, port.dtype)


def read(path: Path, port: Port, how: Preparation, coding: Quantization | None = None) -> Array:
    image, axes = _as_seen(path), _axes(port)
    fixed = {a: n for a, n in zip(axes, port.shape or (), strict=True) if isinstance(n, int)}
    width, height = how.size or image.size
    channels, size = fixed.get("c", 1), (fixed.get("w", width), fixed.get("h", height))
    if how.size not in (None, size):
        raise InvalidInputError(
            f"--size is {width}x{height}, "
            f"but input {quote(port.name)} has the shape {shape_text(port.shape or ())}"
        )
    if image.mode != "F":
        image = image.convert("RGB" if channels == 3 else "L")
    pixels: Array = np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))
    pixels = _values(np.broadcast_to(pixels, (1, *pixels.shape[:2], channels)), port, how, coding)
    return np.ascontiguousarray(np.einsum(f"nhwc->{axes}", pixels))
