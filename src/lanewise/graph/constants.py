"""Arrays that are the same in every call: weights, and what is derived from them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable

import numpy as np

from lanewise import cache
from lanewise.dtypes import Array, DType, from_numpy

ALIGNMENT = 64  # a cache line, and the widest vector


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype.numpy).reshape(shape)


class Constant:
    """An array that is made when first needed. Within a model, `key` identifies its content."""

    def __init__(
        self, key: str, dtype: DType, shape: tuple[int, ...], source: Array | Callable[[], Array]
    ) -> None:
        self.key, self.dtype, self.shape, self._source = key, dtype, shape, source

    @classmethod
    def of(cls, array: Array, key: str = "") -> Constant:
        dtype = from_numpy(array.dtype)
        key = key or cache.digest(dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
        return cls(key, dtype, array.shape, array)

    @property
    def array(self) -> Array:
        source = self._source
        made = source if isinstance(source, np.ndarray) else source()
        # Keeping the array in place of its recipe lets go of what it was made from.
        self._source = array = np.require(made, self.dtype.numpy, ["C", "A"])
        assert array.shape == self.shape
        return array
