"""What a TFLite or Circle file says of each tensor: its type, shape and quantization."""

import math
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import BY_NAME, UINT64, Array, DType
from lanewise.errors import InvalidModelError
from lanewise.model.constants import Constant


class Blocks(NamedTuple):
    """Quantization with a scale, and maybe a zero point, for each block of a constant."""

    shape: tuple[int, ...]  # of a block
    scales: Constant
    zero_points: Constant | None
    bits: int  # that each element needs


class TensorSpec(NamedTuple):
    """A tensor as the file describes it. Element q stands for scale * (q - zero point)."""

    dtype: str
    shape: tuple[int, ...] = ()
    scales: tuple[float, ...] = ()  # one, or one for each position along `axis`
    zero_points: tuple[int, ...] = (0,)
    axis: int = 0
    blocks: Blocks | None = None  # in place of the three above

    @property
    def type(self) -> DType:
        """A complex number is held as its 64 bits, so that whatever moves elements moves it."""
        return UINT64 if self.dtype == "complex64" else BY_NAME[self.dtype]

    @property
    def is_quantized(self) -> bool:
        return bool(self.scales) and self.dtype in ("int8", "uint8", "int16")

    @property
    def scale(self) -> float:
        if len(self.scales) != 1 or not 0 < self.scales[0] < math.inf:
            raise InvalidModelError(
                f"{self.dtype}{list(self.shape)} needs one positive scale, "
                f"but has {list(self.scales[:4])}"
            )
        return self.scales[0]

    @property
    def zeros(self) -> Array:
        """One zero point, or a vector of them if they differ."""
        zeros, dtype = self.zero_points, self.type
        if not dtype.lowest <= min(zeros) <= max(zeros) <= dtype.largest:
            raise InvalidModelError(
                f"{self.dtype}{list(self.shape)} needs a zero point in its range, "
                f"but has {list(zeros[:4])}"
            )
        return np.array(zeros if len(set(zeros)) > 1 else zeros[0])

    @property
    def zero(self) -> int:
        if self.zeros.ndim:
            raise InvalidModelError(
                f"{self.dtype}{list(self.shape)} needs one zero point, "
                f"but has {list(self.zero_points[:4])}"
            )
        return self.zero_points[0]

    def channel_scales(self, channels: object) -> Array:
        """One scale, or one for each channel, as float64."""
        scales = np.array(self.scales)
        if len(scales) not in (1, channels) or not np.all((scales >= 0) & np.isfinite(scales)):
            raise InvalidModelError(
                f"{self.dtype}{list(self.shape)} needs 1 or {channels} scales, none negative, "
                f"but has {len(scales)}: {list(self.scales[:4])}"
            )
        return scales
