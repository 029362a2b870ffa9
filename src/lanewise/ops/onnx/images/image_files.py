"""ImageDecoder."""

import io

import numpy as np

from lanewise.dtypes import UINT8, Array
from lanewise.errors import LimitError, quote
from lanewise.graph.plan import current
from lanewise.graph.tensor import Tensor
from lanewise.model.limits import check_memory
from lanewise.ops.checks import expect
from lanewise.ops.host import computed
from lanewise.ops.registry import operator

_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
_MODES = {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}


@operator("ImageDecoder")
def decode_image(stream: Tensor, *, pixel_format: str = "RGB") -> Tensor:
    """[height, width, channels]. As the standard asks, what cannot be decoded is an empty image."""
    expect(stream.dtype is UINT8 and stream.rank == 1, f"it needs a list of bytes, not {stream}")
    expect(pixel_format in _MODES, f"pixel_format cannot be {quote(pixel_format)}")
    mode, allowance = _MODES[pixel_format], current().allowance

    def decode(content: Array) -> list[Array]:
        from PIL import Image  # slow to import

        try:
            opened = Image.open(io.BytesIO(content.tobytes()), formats=_FORMATS)
            check_memory(opened.width * opened.height * len(mode), allowance)
            image = opened.convert(mode)
        except Image.DecompressionBombError as error:
            raise LimitError(str(error)) from None
        except (OSError, ValueError, SyntaxError, Warning):
            return [np.empty((0, 0, len(mode)), np.uint8)]
        pixels = np.atleast_3d(np.asarray(image))
        return [pixels[..., ::-1].copy() if pixel_format == "BGR" else pixels]

    return computed(decode, stream)[0]
