"""Reads an image file as a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lanewise.dtypes import INT8, UINT8, Array
from lanewise.errors import InvalidInputError, quote
from lanewise.model.graph import Port
from lanewise.session.feeds import shape_text


@dataclass(frozen=True)
class Scaling:
    """A float input gets `(pixel / 255 - mean) / std`, for all channels or for each."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)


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


def _as_seen(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits, and on white where transparent."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def read(path: Path, port: Port, scaling: Scaling) -> Array:
    image, axes = _as_seen(path), _axes(port)
    fixed = {a: n for a, n in zip(axes, port.shape or (), strict=True) if isinstance(n, int)}
    channels, size = fixed.get("c", 1), (fixed.get("w", image.width), fixed.get("h", image.height))
    image = image.convert("RGB" if channels == 3 else "L").resize(size, Image.Resampling.BILINEAR)
    pixels: Array = np.asarray(image).reshape(1, image.height, image.width, channels)
    if port.dtype is not None and port.dtype.is_float:
        if not {len(scaling.mean), len(scaling.std)} <= {1, channels} or 0 in scaling.std:
            raise InvalidInputError(
                f"--mean and --std take one number or one for each of the {channels} channels, "
                f"and --std no zero, but they are {list(scaling.mean)} and {list(scaling.std)}"
            )
        pixels = ((pixels / 255 - np.array(scaling.mean)) / scaling.std).astype(port.dtype.numpy)
    elif port.dtype not in (INT8, UINT8) or scaling != Scaling():
        raise InvalidInputError(
            f"an image needs a float input, or an 8-bit one and no --mean or --std, "
            f"but {quote(port.name)} is {port.dtype}"
        )
    elif port.dtype is INT8:
        pixels = (pixels.astype(np.int16) - 128).astype(np.int8)
    return np.ascontiguousarray(np.einsum(f"nhwc->{axes}", pixels))
