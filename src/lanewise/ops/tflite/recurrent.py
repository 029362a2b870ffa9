"""LSTM and SVDF. Each gives its new state after its output."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from lanewise.dtypes import INT8, INT16, INT32, INT64
from lanewise.errors import UnsupportedError
from lanewise.graph import known
from lanewise.graph.compute import concatenate, copy, elementwise, reshape
from lanewise.graph.plan import empty
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, clamp, fma, maths
from lanewise.kernels.fixed_point.functions import multiply, sigmoid_q15, tanh_q15
from lanewise.kernels.fixed_point.multiplier import Multiplier
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops.checks import expect, floating, same_dtype
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.reductions.reduce import reduce_sum
from lanewise.ops.tflite.builtin import Stored, builtin
from lanewise.ops.tflite.layers import dense_sums
from lanewise.ops.tflite.scaling import (
    activated,
    dequantize,
    extent,
    numbers,
    requantize_sums,
)

_GATE = TensorSpec("int16", (), (2.0**-12,))  # what an integer gate's function is given
_EXTRAS = {
    "peepholes": (9, 10, 11),
    "a projection": (16, 17),
    "layer normalisation": (20, 21, 22, 23),
}
# The new cell from the input, forget and cell gates and the old cell; and the hidden state from
# the output gate and the new cell.
_Cell = tuple[Callable[..., Value], Callable[..., Value]]


def _int16(x: Value) -> Value:
    return clamp(x, -32768, 32767)


def _gate_sum(a: Value, b: Value) -> Value:
    return a + b if a.dtype.is_float else _int16(a.astype(INT32) + b.astype(INT32))


def _float_cell(clip: float) -> _Cell:
    def remember(admit: Value, forget: Value, candidate: Value, old: Value) -> Value:
        new = fma(maths.sigmoid(forget), old, maths.sigmoid(admit) * maths.tanh(candidate))
        return clamp(new, -clip, clip) if clip > 0 else new

    return remember, lambda show, cell: maths.sigmoid(show) * maths.tanh(cell)


def _integer_cell(clip: float, hidden: TensorSpec, cell: TensorSpec) -> _Cell:
    kept, admitted, shown = (
        tuple(map(int, Multiplier.of(real)))
        for real in (2.0**-15, 2.0**-30 / cell.scale, 2.0**-30 / hidden.scale)
    )
    limit, left = int(min(clip / cell.scale, 32767)), 12 + round(math.log2(cell.scale))
    expect(cell.type is INT16 and -16 < left < 14, f"the cell state cannot have scale {cell.scale}")
    zero, low, high = hidden.zero, hidden.type.lowest, hidden.type.largest

    def gate(x: Value) -> Value:
        return sigmoid_q15(3 * x.astype(INT32))

    def remember(admit: Value, forget: Value, candidate: Value, old: Value) -> Value:
        rest = multiply(gate(forget) * old.astype(INT32), *kept)
        gain = multiply(gate(admit) * tanh_q15(3 * candidate.astype(INT32)), *admitted)
        new = _int16(_int16(rest) + _int16(gain))
        return clamp(new, -limit, limit) if clip > 0 else new

    def emit(show: Value, cell: Value) -> Value:
        tripled = 3 * cell.astype(INT32)
        squashed = tanh_q15(tripled << left if left >= 0 else (tripled + (1 << -left - 1)) >> -left)
        return clamp(multiply(squashed * gate(show), *shown) + zero, low, high)

    return remember, emit


def _projection(
    like: Stored, weights: Sequence[Stored], biases: Sequence[Stored] = ()
) -> Callable[[Tensor], Tensor]:
    """The product of tensors that are quantized `like` this one with all the gates' weights."""
    if like.dtype.is_float:
        matrix = concatenate([dequantize(w) for w in weights], 0)
        if biases:
            return lambda x: add(dense_sums(x, matrix), concatenate(biases, 0))
        return lambda x: dense_sums(x, matrix)
    expect(same_dtype(*weights) is INT8, "it needs int8 weights")
    matrix, bias = concatenate(weights, 0), concatenate(biases, 0) if biases else None
    units = int(weights[0].shape[0])
    products = [like.q.scale * w.q.scale / _GATE.scale for w in weights]
    by, bound = Multiplier.of(np.repeat(products, units)), int(matrix.shape[1]) * extent(like) * 255
    expect(all(w.q.zero == 0 for w in weights), "its weights' zero points must be 0")
    zero, total = known.constant(like.q.zero, like.dtype), INT64 if like.dtype is INT16 else INT32
    return lambda x: requantize_sums(
        dense_sums(x, matrix, zero, dtype=total), by, _GATE, bias=bias, bound=bound
    )


@builtin("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(
    x: Stored,
    *rest: Stored | None,
    activation: str,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    diagonal_recurrent_tensors: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gates come in the order input, forget, cell, output. The steps are unrolled."""
    given = {number: tensor for number, tensor in enumerate(rest, 1) if tensor is not None}
    lacking = [name for name, places in _EXTRAS.items() if given.keys() & places]
    lacking += ["no input gate"] * (1 not in given) + [
        "diagonal weights"
    ] * diagonal_recurrent_tensors
    lacking += [f"the activation {activation}"] * (activation != "TANH")
    if lacking:
        raise UnsupportedError(f"an LSTM with {lacking[0]} is not supported")
    needed = [*range(1, 9), *range(12, 16), 18, 19]
    expect(x.rank == 3 and given.keys() == {*needed}, f"it needs rank 3, and its inputs {needed}")
    *parameters, hidden, cell = (given[number] for number in needed)
    steps = x if time_major else x.move_axis(1, 0)
    (length, batch, size), units = steps.shape, parameters[-1].size
    shapes = [(units, size)] * 4 + [(units, units)] * 4 + [(units,)] * 4
    fits = all(p.shape == shape for p, shape in zip(parameters, shapes, strict=True))
    expect(fits, f"its weights and biases do not all fit {x} and {units} units")
    same_dtype(x, hidden)
    if x.dtype.is_float:
        floating(x, cell, *parameters[8:])
        remember, emit = _float_cell(cell_clip)
    else:
        remember, emit = _integer_cell(cell_clip, hidden.q, cell.q)
    inputs = _projection(x, parameters[:4], parameters[8:])(steps)
    recur = _projection(hidden, parameters[4:8])
    out = empty(x.dtype, (length, batch, units), None if time_major else (1, 0, 2))
    h, c = reshape(hidden, (batch, units)), reshape(cell, (batch, units))
    for step in range(int(length)):
        gates = elementwise(_gate_sum, recur(h), inputs.select(0, step)).split_axis(1, (4, units))
        *first_three, show = (gates.select(1, number) for number in range(4))
        c = elementwise(remember, *first_three, c, dtype=cell.dtype)
        h = elementwise(emit, show, c, dtype=x.dtype)
        copy(h, out.select(0, step))
    return (
        out if time_major else out.move_axis(0, 1),
        reshape(h, hidden.shape),
        reshape(c, cell.shape),
    )


def _features(x: Stored, weights: Stored, state: Stored) -> Tensor:
    """What an SVDF adds to its memory."""
    if x.dtype.is_float:
        return dense_sums(x, dequantize(weights))
    expect(x.dtype is weights.dtype is INT8 and state.q.is_quantized, "it needs int8 or floats")
    sums, bound = dense_sums(x, weights, known.constant(x.q.zero, INT8)), int(x.shape[1]) << 15
    by = Multiplier.of(x.q.scale * weights.q.scale / state.q.scale)
    steps = requantize_sums(sums, by, TensorSpec(state.q.dtype), bound=bound)
    # As in TFLite Micro, the zero point comes after the clamp, and may wrap.
    return add(steps, numbers(state.q.zero, state.dtype))


@builtin("SVDF")
def svdf(
    x: Stored,
    features: Stored,
    times: Stored,
    bias: Stored | None,
    state: Stored,
    *,
    out: TensorSpec,
    rank: int,
    activation: str,
) -> tuple[Tensor, Tensor]:
    """The state is kept as [batch, memory, filters], so that a step is one block of it."""
    expect(x.rank == features.rank == times.rank == 2, f"{x}, {features} and {times} need rank 2")
    batch, (filters, memory) = x.shape[0], times.shape
    fits = rank > 0 and memory > 0 and filters % rank == 0 and features.shape[0] == filters
    expect(fits, f"{features} and {times} do not fit each other and rank {rank}")
    units = filters // rank
    expect(bias is None or bias.shape == (units,), f"the bias {bias} does not fit {units} units")
    kept = reshape(state, (batch, memory, filters)).slice(1, 1, memory - 1)
    history = concatenate([kept, _features(x, features, state).unsqueeze(1)], 1)
    total, zero = (x.dtype, 0) if x.dtype.is_float else (INT32, state.q.zero)
    weights = copy((dequantize(times) if x.dtype.is_float else times).permute((1, 0)))

    def weigh(value: Value, weight: Value) -> Value:
        return (value.astype(total) - zero) * weight.astype(total)

    sums = reduce_sum(elementwise(weigh, history, weights, dtype=total), [1], keepdims=0)
    if rank > 1:
        sums = reduce_sum(sums.split_axis(1, (units, rank)), [2], keepdims=0)
    if x.dtype.is_float:
        y = activated(add(sums, bias) if bias else sums, activation)
    else:
        by = Multiplier.of(state.q.scale * times.q.scale / out.scale)
        y = requantize_sums(sums, by, out, bias=bias)
    return y, reshape(history, state.shape)
