"""Products of float rows with integer weights, which stay as narrow as they are stored."""

import numpy as np

from lanewise.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, Array
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise
from lanewise.graph.operands import result, source
from lanewise.graph.plan import empty
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, maths, maximum
from lanewise.kernels.product.packed_rows import GROUP
from lanewise.kernels.rows.folds import LARGEST
from lanewise.kernels.rows.traverse import Row
from lanewise.model.tensor_spec import Blocks
from lanewise.ops.microsoft.block_quantized import matmul_n_bits
from lanewise.ops.products import matmul_integer
from lanewise.ops.rows import over_rows, per_row
from lanewise.ops.tflite.builtin import Stored
from lanewise.ops.tflite.scaling import numbers, scale_grids

_FEWEST_STEPS = 2047  # with less, the rows would lose more than a float product saves
_TINY = 2.0**-100  # a smaller peak would have an infinite reciprocal


def _to_steps(x: Row, out: Row, unit: Row, *, steps: int) -> None:
    """NaN or infinity in a row makes its unit so too."""
    x = x.kept()
    peak = maximum(x.map(abs).fold(LARGEST), _TINY)
    gain = steps / peak
    out.store(x.map(lambda value: maths.rint(value * gain).astype(INT32)))
    unit.put(peak * (1 / steps))


def _packed(w: Array, bits: int) -> Array:
    """Without a sign, and several to a byte."""
    codes = (w.view(np.uint8) + np.uint8(1 << bits - 1)).reshape(len(w), -1, 8 // bits)
    return np.asarray(sum(codes[..., n] << n * bits for n in range(8 // bits)))


def _block_sums(x: Tensor, w: Stored, blocks: Blocks) -> Tensor | None:
    (maps, depth), (rows, size), bits = map(int, w.shape), blocks.shape, blocks.bits
    if rows > 1 or size % GROUP:
        return None
    zeros, scales = scale_grids(w)
    codes = known.derive(_packed, UINT8, (maps, depth * bits // 8), w, bits)
    offsets = None
    if blocks.zero_points:
        offsets = elementwise(lambda z: z.astype(FLOAT32) + (1 << bits - 1), zeros, dtype=FLOAT32)
    scales = cast(scales, FLOAT32)
    return matmul_n_bits(x, codes, scales, offsets, K=depth, N=maps, block_size=size, bits=bits)


def scaled_sums(x: Tensor, w: Stored) -> Tensor | None:
    """x @ w.T in real terms, or None if these operands do not suit.

    Unless the weights are quantized in blocks, each row of `x` is rounded to as many bits, up to
    16, as keep the sums within int32.
    """
    if w.dtype is not INT8 or not known.is_constant(w) or x.is_empty or w.is_empty:
        return None
    if w.q.blocks:
        return _block_sums(x, w, w.q.blocks)
    if not w.q.scales or any(w.q.zero_points) or (len(w.q.scales) > 1 and w.axis(w.q.axis) != 0):
        return None
    heaviest = int(np.abs(known.array(w), dtype=np.int16).sum(1).max(initial=1))
    steps = min(1 << (int(INT32.largest) // heaviest).bit_length() - 1, 1 << 15) - 1
    if steps < _FEWEST_STEPS:
        return None
    last = [x.rank - 1]
    rows, units = empty(INT16, x.shape), per_row(x, last)
    over_rows(_to_steps, last, source(x), result(rows), result(units), cost=5, steps=steps)

    def real(total: Value, unit: Value, scale: Value) -> Value:
        return total.astype(FLOAT32) * (unit * scale)

    scales = numbers(w.q.channel_scales(w.shape[0]), FLOAT32)
    return elementwise(real, matmul_integer(rows, w.permute((1, 0))), units, scales, dtype=FLOAT32)
