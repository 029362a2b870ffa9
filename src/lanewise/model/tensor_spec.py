"""What a TFLite or Circle file says of each tensor: its type, shape and quantization."""

import math
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import BY_NAME, INT8, INT16, UINT8, Array, DType
from lanewise.errors import InvalidModelError


class TensorSpec(NamedTuple):
    """A tensor as the file describes it. Element q stands for scale * (q - zero point)."""

    dtype: str
    shape: tuple[int, ...] = ()
    scales: tuple[float, ...] = ()  # one, or one for each position along `axis`
    zero_points: tuple[int, ...] = (0,)
    axis: int = 0

    @property
    def type(self) -> DType:
        return BY_NAME[self.dtype]

    @property
    def is_quantized(self) -> bool:
        return bool(self.scales) and self.type in (INT8, UINT8, INT16)

    @property
    def scale(self) -> float:
        if len(self.scales) != 1 or not 0 < self.scales[0] < math.inf:
            raise InvalidModelError(
                f"{self.dtype}{list(self.shape)} needs one positive scale, "
                f"but has {list(self.scales[:4])}"
            )
        return self.scales[0]

    @property
    def zero(self) -> int:
        zero, dtype = self.zero_points[0], self.type
        if len(set(self.zero_points)) > 1 or not dtype.lowest <= zero <= dtype.largest:
            raise InvalidModelError(
                f"{self.dtype}{list(self.shape)} needs one zero point in its range, "
                f"but has {list(self.zero_points[:4])}"
            )
        return zero

    def channel_scales(self, channels: object) -> Array:
        """One scale, or one for each channel, as float64."""
        scales = np.array(self.scales)
        if len(scales) not in (1, channels) or not np.all((scales >= 0) & np.isfinite(scales)):
            raise InvalidModelError(
                f"{self.dtype}{list(self.shape)} needs 1 or {channels} scales, none negative, "
                f"but has {len(scales)}: {list(self.scales[:4])}"
            )
        return scales
