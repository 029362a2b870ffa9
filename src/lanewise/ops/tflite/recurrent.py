"""RNN and SVDF, and what LSTM shares with them. Each gives its new state after its outputs."""

from collections.abc import Callable

from lanewise.dtypes import INT8, INT32
from lanewise.graph import known
from lanewise.graph.compute import concatenate, copy, elementwise, reshape
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value
from lanewise.kernels.fixed_point.multiplier import Multiplier
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops import registry
from lanewise.ops.checks import expect, floating
from lanewise.ops.lengths import lengthened
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.reductions.reduce import reduce_sum
from lanewise.ops.tflite.builtin import Stored, builtin
from lanewise.ops.tflite.layers import dense_sums
from lanewise.ops.tflite.scaling import (
    activated,
    dequantize,
    numbers,
    requantize_sums,
)

# ONNX's name for each, and the bound that it puts on the function's argument.
_ACTIVATIONS = {
    "NONE": ("Affine", None),
    "RELU": ("Relu", None),
    "RELU6": ("Relu", 6.0),
    "RELU_N1_TO_1": ("Affine", 1.0),
    "TANH": ("Tanh", None),
}


def in_time_order(x: Tensor, time_major: bool) -> Tensor:
    """As [time, batch, features], and also back again."""
    expect(x.rank == 3, f"it needs a tensor of rank 3, but got {x}")
    return x if time_major else x.move_axis(1, 0)


def stacked(first: Stored, second: Stored | None) -> Tensor:
    """Real values, side by side along the last axis."""
    real = dequantize(first)
    return real if second is None else concatenate([real, dequantize(second)], real.axis(-1))


def both_ways(
    run: Callable[[Tensor, int], tuple[Tensor, ...]],
    x: Stored,
    auxiliary: Stored | None,
    has_auxiliary_weights: bool,
    time_major: bool,
    merge: bool,
) -> tuple[Tensor, ...]:
    """`run` takes the steps and the direction's number, and gives the outputs and the state.

    Without weights of its own, the auxiliary input is what the backward direction reads.
    """
    floating(x, auxiliary)
    inputs = [stacked(x, auxiliary)] * 2 if has_auxiliary_weights else [x, auxiliary or x]
    first, *first_state = run(in_time_order(inputs[0], time_major), 0)
    second, *second_state = run(in_time_order(inputs[1], time_major).flip(0), 1)
    outputs = [in_time_order(out, time_major) for out in (first, second.flip(0))]
    return *([concatenate(outputs, 2)] if merge else outputs), *first_state, *second_state


def _rnn(
    x: Tensor, w: Tensor, r: Stored, bias: Stored, state: Stored, activation: str
) -> tuple[Tensor, Tensor]:
    expect(w.rank == r.rank == 2 and bias.rank == 1, f"{w}, {r} and {bias} are not its weights")
    name, clip = _ACTIVATIONS[activation]
    biases = lengthened(bias, 0, 2 * bias.size)
    first = reshape(state, (1, x.shape[1], w.shape[0]))
    parameters = (tensor.unsqueeze(0) for tensor in (w, dequantize(r), biases))
    out, last = registry.find("RNN").lower(
        x, *parameters, None, first, activations=[name], clip=clip
    )
    return out.select(1, 0), reshape(last, state.shape)


@builtin("RNN")
def rnn(
    x: Stored, w: Stored, r: Stored, bias: Stored, state: Stored, *, activation: str
) -> tuple[Tensor, Tensor]:
    expect(x.rank == 2, f"it needs a tensor of rank 2, but got {x}")
    out, last = _rnn(x.unsqueeze(0), dequantize(w), r, bias, state, activation)
    return out.select(0, 0), last


@builtin("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(
    x: Stored,
    w: Stored,
    r: Stored,
    bias: Stored,
    state: Stored,
    *,
    activation: str,
    time_major: bool,
) -> tuple[Tensor, Tensor]:
    out, last = _rnn(in_time_order(x, time_major), dequantize(w), r, bias, state, activation)
    return in_time_order(out, time_major), last


@builtin("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(
    x: Stored, *rest: Stored | None, activation: str, time_major: bool, merge_outputs: bool
) -> tuple[Tensor, ...]:
    needed = [tensor for tensor in rest[:8] if tensor is not None]
    expect(len(needed) == 8 and len(rest) <= 11, "it needs 9 inputs, and may have 3 more")
    auxiliary, *extra = [*rest, None, None, None][8:11]

    def run(steps: Tensor, direction: int) -> tuple[Tensor, ...]:
        w, r, bias, state = needed[4 * direction :][:4]
        return _rnn(steps, stacked(w, extra[direction]), r, bias, state, activation)

    return both_ways(run, x, auxiliary, extra[0] is not None, time_major, merge_outputs)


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
