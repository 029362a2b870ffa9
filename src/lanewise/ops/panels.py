"""Packs the right operand of a product in panels, at the narrowest width that loses nothing."""

import math
from dataclasses import dataclass

import numpy as np

from lanewise.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT16, Array, DType
from lanewise.graph.compute import elementwise, reshape
from lanewise.graph.dims import ceil_div, product
from lanewise.graph.known import derive, glimpse, verdict
from lanewise.graph.operands import mutable, source
from lanewise.graph.plan import current, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.kernels.product.packing import pack
from lanewise.kernels.product.tile import Tile
from lanewise.model.constants import aligned_zeros

WIDTHS: tuple[DType, ...] = BFLOAT16, FLOAT16  # the first is the cheaper to widen
_SCANNED_AT_ONCE = 1 << 16  # elements: they stay in the cache, and most weights fail in the first


@dataclass(frozen=True)
class Packing:
    """[batch, panel, step, vector, lane, group] or, `streamed`, with the vector before the panel.

    The depth is made of runs that are contiguous on the left. Each is filled up with zeros.
    """

    dtype: DType
    lanes: int
    vectors: int
    group: int  # terms that lie side by side in a lane
    run: int
    streamed: bool

    @classmethod
    def of(cls, tile: Tile, run: int, *, streamed: bool) -> "Packing":
        return cls(tile.dot.right, tile.dot.lanes, tile.vectors, tile.dot.depth, run, streamed)

    @property
    def padded_run(self) -> int:
        return -(-self.run // self.group) * self.group

    @property
    def held_as(self) -> DType:
        """NumPy knows bfloat16 only from ml_dtypes, which is slow to import."""
        return UINT16 if self.dtype is BFLOAT16 else self.dtype

    def panels(self, columns: int) -> int:
        return -(-columns // (self.vectors * self.lanes))

    def shape(self, right: Tensor, batch_rank: int) -> list[int]:
        *batch, columns = map(int, (*right.shape[:batch_rank], right.shape[-1]))
        depth = int(product(right.shape[batch_rank:-1])) // self.run * self.padded_run
        return [*batch, self.panels(columns) * self.vectors * self.lanes * depth]


def in_panels(right: Array, batch_rank: int, packing: Packing) -> Array:
    batch, lanes, group = right.shape[:batch_rank], packing.lanes, packing.group
    runs = math.prod(right.shape[batch_rank:-1]) // packing.run
    depth, panels = (runs, packing.padded_run // group), packing.panels(right.shape[-1])
    count = packing.vectors
    middle = (count, panels, *depth) if packing.streamed else (panels, *depth, count)
    out = aligned_zeros((math.prod(batch), *middle, lanes, group), packing.held_as)
    vectors = out.swapaxes(1, 2) if packing.streamed else np.moveaxis(out, 4, 2)
    for number, start in enumerate(range(0, right.shape[-1], lanes)):
        part = right[..., start : start + lanes].reshape(len(out), runs, packing.run, -1)
        if part.dtype == np.uint8 and packing.dtype is INT8:
            part = (part ^ 0x80).view(np.int8)
        elif packing.dtype is BFLOAT16:
            part = part.view(np.uint32) >> 16 if part.itemsize == 4 else part.view(np.uint16)
        into = vectors[:, number // count, number % count, :, :, : part.shape[3]]
        for member in range(group):
            values = part[:, :, member::group]
            into[:, :, : values.shape[2], :, member] = values
    return out.reshape(*batch, -1)


def packed(right: Tensor, batch_rank: int, packing: Packing) -> Tensor:
    """A constant as [batch, panels]."""
    shape = packing.shape(right, batch_rank)
    return derive(in_panels, packing.held_as, shape, right, batch_rank, packing).view(packing.dtype)


def packed_in_each_call(right: Tensor, batch_rank: int, tile: Tile) -> Tensor:
    """Any other operand as [batch, panels], with all its depth as one run."""
    batch, columns, group = right.shape[:batch_rank], right.shape[-1], tile.dot.depth
    depth = product(right.shape[batch_rank:-1])
    size = ceil_div(columns, tile.width) * tile.width * ceil_div(depth, group) * group
    if right.dtype is not tile.dot.right:
        right = elementwise(lambda value: value ^ 0x80, right, dtype=INT8)
    out = empty(tile.dot.right, (*batch, size))
    launch(pack, source(reshape(right, (*batch, depth, columns))), mutable(out), tile=tile)
    return out


def is_streamed(weights: Tensor, dtype: DType) -> bool:
    """Whether a constant, held as `dtype`, is large enough to come from memory in each call."""
    caches = current().target.caches
    return caches is not None and weights.size * dtype.itemsize > caches.resident


def _holds(weights: Array, dtype: DType) -> bool:
    flags = ["external_loop", "buffered"]
    with np.errstate(all="ignore"):
        for part in np.nditer(weights, flags, buffersize=_SCANNED_AT_ONCE):  # type: ignore[arg-type]
            bits = np.asarray(part).view(np.uint32)
            if dtype is BFLOAT16:  # by its bits, since ml_dtypes is slow to import
                back = bits & 0xFFFF0000
            else:
                back = np.asarray(part).astype(dtype.numpy).astype(np.float32).view(np.uint32)
            if not np.array_equal(back, bits):
                return False
    return True


def _first_width(weights: Array, widths: tuple[DType, ...]) -> DType:
    return next((dtype for dtype in widths if _holds(weights, dtype)), FLOAT32)


def narrowest(weights: Tensor) -> DType:
    """The dtype in which to hold a constant. Many are float32 copies of narrower checkpoints."""
    return exact_width(weights) if is_streamed(weights, FLOAT16) else weights.dtype


def exact_width(weights: Tensor) -> DType:
    """The narrowest float that holds all of a constant."""
    if weights.dtype is not FLOAT32:
        return weights.dtype
    widths = (d for d in WIDTHS if d is not FLOAT16 or current().target.converts_float16)
    possible = tuple(dtype for dtype in widths if _holds(glimpse(weights), dtype))
    return verdict(_first_width, weights, possible) if possible else FLOAT32
