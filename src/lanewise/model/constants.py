"""Arrays that are the same in every call: weights, and what is derived from them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise import cache
from lanewise.dtypes import Array, DType, from_numpy

ALIGNMENT = 64  # a cache line, and the widest vector
_HEAD_BYTES = 64
_KEPT_BYTES = 256  # planning looks at such constants again and again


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
        self.home: Array | None = None  # its bytes, once they are where programs read them
        self.verdicts: dict[str, Any] = {}  # what scans of it have found, for the next plan

    @classmethod
    def of(cls, array: Array, key: str = "") -> Constant:
        dtype = from_numpy(array.dtype)
        key = key or cache.digest(dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
        return cls(key, dtype, array.shape, array)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def array(self) -> Array:
        source = self._source
        made = source if isinstance(source, np.ndarray) else source()
        # Keeping the array in place of its recipe lets go of what it was made from.
        self._source = array = np.require(made, self.dtype.numpy, ["C", "A"])
        assert array.shape == self.shape
        return array

    @property
    def memory(self) -> Array:
        """Its bytes. They stay valid for as long as the caller holds on to them."""
        return self.array.reshape(-1).view(np.uint8) if self.home is None else self.home

    @property
    def head(self) -> bytes:
        """Its first few bytes, which often settle a question without a read from the disk."""
        return self.memory[:_HEAD_BYTES].tobytes()

    def fill(self, memory: Array) -> None:
        memory[:] = self.memory

    def move(self, home: Array) -> None:
        """From now on it lives in these bytes, which hold a copy of it."""
        dtype, shape = self.dtype, self.shape
        self.home, self._source = home, lambda: home.view(dtype.numpy).reshape(shape)


class StoredConstant(Constant):
    """One that `read` fetches from the disk, so that it takes no memory while nobody uses it."""

    def __init__(
        self,
        key: str,
        dtype: DType,
        shape: tuple[int, ...],
        read: Callable[[Array], None],
        head: bytes = b"",
    ) -> None:
        super().__init__(key, dtype, shape, np.empty(0))
        self._read, self._head = read, head

    @property
    def head(self) -> bytes:
        self._head = self._head or super().head
        return self._head

    @property
    def array(self) -> Array:
        return self.memory.view(self.dtype.numpy).reshape(self.shape)

    @property
    def memory(self) -> Array:
        if self.home is not None:
            return self.home
        self._read(memory := np.empty(self.nbytes, np.uint8))
        if self.nbytes <= _KEPT_BYTES:
            self.move(memory)
        return memory

    def fill(self, memory: Array) -> None:
        self._read(memory)
