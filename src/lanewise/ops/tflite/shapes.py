"""Builtins that move elements or make tensors."""

import functools
from collections.abc import Sequence

import numpy as np

from lanewise.dtypes import BOOL, INT32, INT64, integer
from lanewise.graph import compute, known
from lanewise.graph.compute import cast, elementwise, iota
from lanewise.graph.dims import LARGEST_SIZE, Size, product
from lanewise.graph.known import scalar, sizes
from lanewise.graph.operands import mutable, source
from lanewise.graph.plan import launch
from lanewise.graph.tensor import Tensor, broadcast_shapes
from lanewise.jit import Value, where
from lanewise.kernels.window import save_window, write_window
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops.checks import expect, integral, same_dtype
from lanewise.ops.onnx.movement import gathers, shapes
from lanewise.ops.onnx.movement.padding import pad_axes
from lanewise.ops.tflite.builtin import Stored, builtin, onnx
from lanewise.ops.tflite.layers import NCHW, NHWC
from lanewise.ops.tflite.scaling import activated, by_blocks, dequantize, quantize, scale_grids


def _pairs(x: Stored, count: int, name: str) -> list[tuple[Size, Size]]:
    expect(x.dtype.is_integer and x.shape == (count, 2), f"{name} must be {count} pairs, not {x}")
    pairs = [(before, after) for before, after in known.read(x)]
    expect(all(n >= 0 for pair in pairs for n in pair), f"{name} cannot be negative: {pairs}")
    return pairs


def _zero(x: Stored) -> Tensor:
    return known.constant(x.q.zero if x.q.is_quantized else 0, x.dtype)


@builtin("RESHAPE")
def reshape(
    x: Stored, shape: Stored | None = None, *, out: TensorSpec, new_shape: Sequence[int] = ()
) -> Tensor:
    if shape is not None and shape.rank == 1:
        return shapes.reshape(x, shape, allowzero=1)
    is_scalar = tuple(new_shape) == (0,)  # as old converters wrote it
    return shapes.reshape(x, new_shape if new_shape and not is_scalar else out.shape, allowzero=1)


@builtin("SQUEEZE")
def squeeze(x: Stored, *, squeeze_dims: Sequence[int] = ()) -> Tensor:
    return shapes.squeeze(x, sorted({x.axis(axis) for axis in squeeze_dims}))


@builtin("EXPAND_DIMS")
def expand_dims(x: Stored, axis: Stored) -> Tensor:
    return shapes.unsqueeze(x, [int(scalar(axis, "the axis"))])


@builtin("TRANSPOSE")
def transpose(x: Stored, order: Stored) -> Tensor:
    return shapes.transpose(x, perm=[int(axis) for axis in sizes(order, "the permutation")])


@builtin("SHAPE")
def shape_of(x: Stored, *, out: TensorSpec) -> Tensor:
    expect(out.type in (INT32, INT64), f"its output cannot be {out.dtype}")
    return known.from_sizes(list(x.shape), out.type)


@builtin("RANK")
def rank(x: Stored) -> Tensor:
    return known.constant(x.rank, INT32)


@builtin("BROADCAST_ARGS")
def broadcast_args(a: Stored, b: Stored) -> Tensor:
    shape = broadcast_shapes(sizes(a, "a shape"), sizes(b, "a shape"))
    return known.from_sizes(list(shape), same_dtype(a, b))


@builtin("BROADCAST_TO")
def broadcast_to(x: Stored, shape: Stored) -> Tensor:
    return x.broadcast_to(sizes(shape, "the shape"))


@builtin("FILL")
def fill(shape: Stored, value: Stored) -> Tensor:
    expect(value.size == 1, f"the value must have one element, but it is {value}")
    return value.permute([]).broadcast_to(sizes(shape, "the shape"))


@builtin("ZEROS_LIKE")
def zeros_like(x: Stored) -> Tensor:
    return known.constant(0, x.dtype).broadcast_to(x.shape)


@builtin("TILE")
def tile(x: Stored, repeats: Stored) -> Tensor:
    return shapes.tile(x, repeats)


@builtin("RANGE")
def range_(start: Stored, limit: Stored, delta: Stored) -> Tensor:
    return onnx("Range", start, limit, delta)


@builtin("CONCATENATION")
def concatenation(
    *parts: Stored, out: TensorSpec, axis: int = 0, activation: str = "NONE"
) -> Tensor:
    def in_output_scale(part: Stored) -> Tensor:
        differs = part.dtype.kind == "uint" and part.q.is_quantized and part.q[2:4] != out[2:4]
        return quantize(dequantize(part), out) if differs else part

    expect(activation == "NONE" or not out.is_quantized, f"it cannot apply {activation}")
    return activated(shapes.concat(*map(in_output_scale, parts), axis=axis), activation)


@builtin("PACK")
def pack(*parts: Stored, axis: int = 0) -> Tensor:
    return shapes.concat(*(shapes.unsqueeze(part, [axis]) for part in parts), axis=axis)


@builtin("UNPACK")
def unpack(x: Stored, *, outs: Sequence[TensorSpec], axis: int = 0) -> tuple[Tensor, ...]:
    axis = x.axis(axis)
    expect(x.shape[axis] == len(outs), f"axis {axis} of {x} does not give {len(outs)} outputs")
    return tuple(x.select(axis, position) for position in range(len(outs)))


@builtin("SPLIT")
def split(axis: Stored, x: Stored, *, outs: Sequence[TensorSpec]) -> tuple[Tensor, ...]:
    return shapes.split(x, axis=int(scalar(axis, "the axis")), outputs=len(outs))


@builtin("SPLIT_V")
def split_v(x: Stored, lengths: Stored, axis: Stored) -> tuple[Tensor, ...]:
    along, listed = x.axis(scalar(axis, "the axis")), sizes(lengths, "the lengths")
    if -1 in listed:
        listed[listed.index(-1)] = x.shape[along] - sum(listed) - 1
    return tuple(shapes.pieces(x, along, listed))


@builtin("SLICE")
def slice_(x: Stored, begin: Stored, size: Stored) -> Tensor:
    starts, lengths = sizes(begin, "begin"), sizes(size, "size")
    result: Tensor = x
    misfit = f"begin {starts} and size {lengths} do not lie within {x}"
    expect(len(starts) == len(lengths) == x.rank, misfit)
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        length = x.shape[axis] - start if length == -1 else length
        expect(start >= 0 and length >= 0 and start + length <= x.shape[axis], misfit)
        result = result.slice(axis, start, length)
    return result


@builtin("STRIDED_SLICE")
def strided_slice(
    x: Stored,
    begin: Stored,
    end: Stored,
    strides: Stored | None = None,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Tensor:
    starts, stops = sizes(begin, "begin"), sizes(end, "end")
    steps = [1] * len(starts) if strides is None else sizes(strides, "strides")
    expect(len(starts) == len(stops) == len(steps), "begin, end and strides differ in length")
    entries = range(len(starts))
    unnamed = x.rank - sum(not (ellipsis_mask | new_axis_mask) >> n & 1 for n in entries)
    expect(unnamed >= 0 and ellipsis_mask.bit_count() < 2, f"begin {starts} does not fit {x}")
    result: Tensor = x
    axis = 0
    for n, start, stop, step in zip(entries, starts, stops, steps, strict=True):
        if ellipsis_mask >> n & 1:
            axis += unnamed
            continue
        if new_axis_mask >> n & 1:
            result, axis = result.unsqueeze(axis), axis + 1
            continue
        beyond = LARGEST_SIZE if step > 0 else -LARGEST_SIZE
        stop = beyond if end_mask >> n & 1 else start + stop if offset else stop
        start = -beyond if begin_mask >> n & 1 else start
        if shrink_axis_mask >> n & 1:
            length, start = result.shape[axis], 0 if begin_mask >> n & 1 else start
            expect(-length <= start < length, f"position {start} lies outside {x}")
            result = result.select(axis, start + length if start < 0 else start)
        else:
            result, axis = shapes.slice_axis(result, axis, start, stop, step), axis + 1
    return result


@builtin("REVERSE_V2")
def reverse(x: Stored, axes: Stored) -> Tensor:
    result: Tensor = x
    for axis in x.axes(sizes(axes, "the axes")):
        result = result.flip(axis)
    return result


@builtin("PAD", "PADV2")
def pad(x: Stored, paddings: Stored, value: Stored | None = None) -> Tensor:
    border = value or _zero(x)
    expect(border.size == 1, f"the value must have one element, but it is {border}")
    return compute.pad(x, _pairs(paddings, x.rank, "the paddings"), border.permute([]))


@builtin("MIRROR_PAD")
def mirror_pad(x: Stored, paddings: Stored, *, mode: str = "REFLECT") -> Tensor:
    expect(mode in ("REFLECT", "SYMMETRIC"), f"its mode is {mode}, which is not defined")
    pairs, skip = _pairs(paddings, x.rank, "the paddings"), int(mode == "REFLECT")
    for axis, (before, after) in enumerate(pairs):
        fits = (before, after) == (0, 0) or max(before, after) <= x.shape[axis] - skip
        expect(fits, f"axis {axis} of {x} is too short to mirror")
    return pad_axes(x, pairs, mode.lower())


@builtin("DEPTH_TO_SPACE")
def depth_to_space(x: Stored, *, block_size: int) -> Tensor:
    expect(x.rank == 4, f"it needs a tensor of rank 4, but got {x}")
    return shapes.depth_to_space(x.permute(NCHW), blocksize=block_size).permute(NHWC)


@builtin("SPACE_TO_DEPTH")
def space_to_depth(x: Stored, *, block_size: int) -> Tensor:
    expect(x.rank == 4, f"it needs a tensor of rank 4, but got {x}")
    return shapes.space_to_depth(x.permute(NCHW), blocksize=block_size).permute(NHWC)


def _blocks(x: Stored, block: Stored) -> tuple[list[Size], list[int]]:
    """The block's shape, and the order that takes [N, size, block, size, block, ..., rest] to
    [block, block, ..., N, size, size, ..., rest]."""
    shape = sizes(block, "the block")
    count = len(shape)
    expect(0 < count < x.rank and min(shape) > 0, f"the block {shape} does not fit {x}")
    inner = 2 * count + 1
    return shape, [*range(2, inner, 2), 0, *range(1, inner, 2), *range(inner, x.rank + count)]


@builtin("SPACE_TO_BATCH_ND")
def space_to_batch(x: Stored, block: Stored, paddings: Stored) -> Tensor:
    shape, order = _blocks(x, block)
    pairs = [(0, 0), *_pairs(paddings, len(shape), "the paddings")]
    result = compute.pad(x, pairs + [(0, 0)] * (x.rank - len(pairs)), _zero(x))
    for axis, size in reversed(list(enumerate(shape, 1))):
        expect(result.shape[axis] % size == 0, f"axis {axis} does not divide into blocks of {size}")
        result = result.split_axis(axis, [result.shape[axis] // size, size])
    result = result.permute(order)
    return compute.reshape(result, [x.shape[0] * product(shape), *result.shape[len(pairs) :]])


@builtin("BATCH_TO_SPACE_ND")
def batch_to_space(x: Stored, block: Stored, crops: Stored) -> Tensor:
    shape, order = _blocks(x, block)
    expect(x.shape[0] % product(shape) == 0, f"the batch of {x} does not fill blocks of {shape}")
    batch, rest = x.shape[0] // product(shape), x.shape[len(shape) + 1 :]
    spread = x.split_axis(0, [*shape, batch]).permute(np.argsort(order).tolist())
    lengths = [size * x.shape[axis] for axis, size in enumerate(shape, 1)]
    result = compute.reshape(spread, [batch, *lengths, *rest])
    for axis, (before, after) in enumerate(_pairs(crops, len(shape), "the crops"), 1):
        result = shapes.pieces(result, axis, [before, lengths[axis - 1] - before - after, after])[1]
    return result


@builtin("GATHER")
def gather(x: Stored, indices: Stored, *, axis: int = 0, batch_dims: int = 0) -> Tensor:
    axis, batch = x.axis(axis), batch_dims + indices.rank * (batch_dims < 0)
    if batch == 0:
        return gathers.gather(x, indices, axis=axis)
    expect(0 < batch <= min(axis, indices.rank), f"batch_dims {batch_dims} does not fit {x}")
    # The axes between the batch and `axis` are batch axes too, along which the indices repeat.
    picks = indices.unsqueeze(-1)
    for _ in range(batch, axis):
        picks = picks.unsqueeze(batch)
    picks = picks.broadcast_to((*x.shape[:axis], *picks.shape[axis:]))
    return gathers.gather_nd(x, picks, batch_dims=axis)


@builtin("GATHER_ND")
def gather_nd(x: Stored, indices: Stored) -> Tensor:
    return gathers.gather_nd(x, indices)


@builtin("EMBEDDING_LOOKUP")
def embedding_lookup(indices: Stored, table: Stored, *, out: TensorSpec) -> Tensor:
    if out.type is table.dtype and not table.q.blocks:
        return gathers.gather(table, indices)
    block = table.q.blocks.shape if table.q.blocks else (1,)
    if table.dtype.is_float or indices.rank != 1 or block[0] > 1:
        return cast(gathers.gather(dequantize(table), indices), out.type)
    rows = gathers.gather(table, indices)
    zeros, scales = (
        g if g.shape[0] == 1 else gathers.gather(g, indices) for g in scale_grids(table)
    )
    return cast(by_blocks(rows, zeros, scales, block), out.type)


@builtin("SCATTER_ND")
def scatter_nd(indices: Stored, updates: Stored, shape: Stored) -> Tensor:
    zeros = known.constant(0, updates.dtype).broadcast_to(sizes(shape, "the shape"))
    reduction = "max" if updates.dtype is BOOL else "add"
    return onnx("ScatterND", zeros, indices, updates, reduction=reduction)


@builtin("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(x: Stored, update: Stored, starts: Stored) -> Tensor:
    same_dtype(x, update), integral(starts)
    fits = update.rank == x.rank and all(map(lambda a, b: a <= b, update.shape, x.shape))
    expect(fits and starts.shape == (x.rank,), f"{update} at {starts} does not fit in {x}")
    if update.is_empty or not x.rank:
        return x if x.rank else update
    out = compute.copy(x)
    ranges = [(x.shape[a] - update.shape[a], out.strides[a]) for a in range(x.rank)]
    window = mutable(out.restride(update.shape, out.strides), save_window)
    launch(write_window, window, source(update), starts, ranges)
    return out


@builtin("ONE_HOT")
def one_hot(indices: Stored, depth: Stored, on: Stored, off: Stored, *, axis: int = -1) -> Tensor:
    expect(on.size == off.size == 1, f"the on and off values must be scalars, not {on} and {off}")
    integral(indices), integral(depth)
    axis, count = indices.axis(axis, extra=1), scalar(depth, "the depth")
    positions = gathers.along(iota(count), axis, indices.rank + 1)
    operands = on.permute([]), off.permute([]), indices.unsqueeze(axis), positions
    return elementwise(
        lambda a, b, i, p: where(i.astype(INT64) == p, a, b), *operands, dtype=same_dtype(on, off)
    )


@builtin("WHERE")
def where_true(condition: Stored) -> Tensor:
    return shapes.transpose(onnx("NonZero", condition))


@builtin("BITCAST")
def bitcast(x: Stored, *, out: TensorSpec) -> Tensor:
    """Between types of different sizes, the narrow one has a last axis more."""
    expect(out.dtype != "resource", "its output is a resource")
    dtype = out.type
    if x.dtype is dtype:
        return x
    plain = all(t.is_float or t.is_integer for t in (x.dtype, dtype))
    expect(plain, f"it cannot read {x} as {dtype}")
    if x.dtype.itemsize == dtype.itemsize:
        return x.view(dtype)
    old, new = (integer(t.bits, signed=False) for t in (x.dtype, dtype))
    if old.bits > new.bits:
        shifts = iota(old.bits // new.bits, 0, new.bits)
        whole = x.view(old).unsqueeze(-1)
        return elementwise(lambda v, n: v >> n.astype(old), whole, shifts, dtype=new).view(dtype)
    count = new.bits // old.bits
    expect(x.shape[-1:] == (count,), f"the last axis of {x} must have length {count}")

    def join(*pieces: Value) -> Value:
        shifted = (piece.astype(new) << n * old.bits for n, piece in enumerate(pieces))
        return functools.reduce(lambda a, b: a | b, shifted)

    pieces = (x.view(old).select(-1, n) for n in range(count))
    return elementwise(join, *pieces, dtype=new).view(dtype)
