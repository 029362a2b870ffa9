"""Every kind of LSTM. Each gives its new state after its outputs.

Plain integer ones compute as TFLite Micro does. The others compute in float32, and round their
state at each step if it is quantized.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lanewise.dtypes import FLOAT32, INT8, INT16, INT32, INT64
from lanewise.errors import InvalidModelError, LimitError
from lanewise.graph import known
from lanewise.graph.compute import concatenate, copy, elementwise, reshape
from lanewise.graph.dims import Size
from lanewise.graph.plan import empty
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, clamp, fma, maths
from lanewise.kernels.fixed_point.arithmetic import within_int16
from lanewise.kernels.fixed_point.functions import multiply, sigmoid_q15, tanh_q15
from lanewise.kernels.fixed_point.multiplier import Multiplier
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops import registry
from lanewise.ops.checks import expect, same_dtype
from lanewise.ops.lengths import lengthened
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.elementwise.arithmetic import multiply as times
from lanewise.ops.tflite.builtin import Stored, builtin, onnx, stored
from lanewise.ops.tflite.layers import dense_sums
from lanewise.ops.tflite.recurrent import both_ways, in_time_order, stacked
from lanewise.ops.tflite.scaling import (
    activation_function,
    dequantize,
    extent,
    quantize,
    requantize_sums,
)

_GATE = TensorSpec("int16", (), (2.0**-12,))  # what an integer gate's function is given
_INPUT, _FORGET, _CANDIDATE, _OUTPUT = range(4)  # the order of the gates
_MOST_STEPS = 1 << 14  # that are unrolled
# The new cell from the input, forget and cell gates and the old cell; and the hidden state from
# the output gate and the new cell.
_Cell = tuple[Callable[..., Value], Callable[..., Value]]


def _gate_sum(a: Value, b: Value) -> Value:
    return within_int16(a.astype(INT32) + b.astype(INT32))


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
        new = within_int16(within_int16(rest) + within_int16(gain))
        return clamp(new, -limit, limit) if clip > 0 else new

    def emit(show: Value, cell: Value) -> Value:
        tripled = 3 * cell.astype(INT32)
        squashed = tanh_q15(tripled << left if left >= 0 else (tripled + (1 << -left - 1)) >> -left)
        return clamp(multiply(squashed * gate(show), *shown) + zero, low, high)

    return remember, emit


class _Layer(NamedTuple):
    """One direction. The dicts have an entry for each gate with such a tensor."""

    inputs: dict[int, Stored]
    recurrent: dict[int, Stored]
    peepholes: dict[int, Stored]
    biases: dict[int, Stored]
    projection: Stored | None
    projection_bias: Stored | None
    hidden: Stored
    cell: Stored
    norms: dict[int, Stored]
    auxiliary: dict[int, Stored]

    @classmethod
    def of(
        cls, given: Sequence[Stored | None], auxiliary: Sequence[Stored | None] = ()
    ) -> "_Layer":
        """From the inputs of an LSTM that follow its first."""

        def by_gate(tensors: Sequence[Stored | None]) -> dict[int, Stored]:
            return {gate: tensor for gate, tensor in enumerate(tensors) if tensor is not None}

        if not (19 <= len(given) <= 23 and given[17] and given[18]):
            raise InvalidModelError("it needs 20 or 24 inputs, with its state among them")
        peepholes = by_gate([*given[8:10], None, given[10]])
        weights = by_gate(given[:4]), by_gate(given[4:8]), peepholes, by_gate(given[11:15])
        extras = by_gate(given[19:]), by_gate(auxiliary)
        return cls(*weights, given[15], given[16], given[17], given[18], *extras)

    def checked_sizes(self, features: Size) -> tuple[int, int]:
        """The lengths of the cell and of the output. `features` includes the auxiliary ones."""
        gates = self.inputs.keys()
        fits = gates >= {_FORGET, _CANDIDATE, _OUTPUT} and gates == self.recurrent.keys()
        fits = fits and gates == self.biases.keys()
        fits = fits and (not self.peepholes or self.peepholes.keys() == gates - {_CANDIDATE})
        fits = fits and all(
            not some or some.keys() == gates for some in (self.norms, self.auxiliary)
        )
        expect(fits, "its gates do not all have the same kinds of weights")
        units = int(self.biases[_OUTPUT].size)
        size = int(self.projection.size) // max(units, 1) if self.projection else units
        first = self.inputs[_OUTPUT]
        own = first.shape[first.axis(-1)] if self.auxiliary else features
        is_diagonal = self.recurrent[_OUTPUT].rank == 1 and size == units
        for tensors, shape in [
            (self.inputs.values(), (units, own)),
            (self.auxiliary.values(), (units, features - own)),
            (self.recurrent.values(), (units,) if is_diagonal else (units, size)),
            ((*self.peepholes.values(), *self.biases.values(), *self.norms.values()), (units,)),
            (filter(None, [self.projection]), (size, units)),
            (filter(None, [self.projection_bias]), (size,)),
        ]:
            for tensor in tensors:
                expect(tensor.shape == shape, f"its weights {tensor} must be {list(shape)}")
        return units, size


def _integer_sums(
    like: Stored, weights: Sequence[Stored], biases: Sequence[Stored] = ()
) -> Callable[[Tensor], Tensor]:
    """The product of tensors that are quantized `like` this one with all the gates' weights."""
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


# From the products of a step's input and the old hidden state and cell, the new ones.
_Step = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def _integer_step(x: Stored, layer: _Layer, units: int, clip: float) -> tuple[Tensor, _Step]:
    same_dtype(x, layer.hidden)
    remember, emit = _integer_cell(clip, layer.hidden.q, layer.cell.q)
    recur = _integer_sums(layer.hidden, [*layer.recurrent.values()])

    def step(products: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        gates = elementwise(_gate_sum, recur(h), products).split_axis(1, (4, units))
        *first_three, show = (gates.select(1, number) for number in range(4))
        c = elementwise(remember, *first_three, c, dtype=c.dtype)
        return elementwise(emit, show, c, dtype=x.dtype), c

    return _integer_sums(x, [*layer.inputs.values()], [*layer.biases.values()])(x), step


def _real(x: Tensor, spec: TensorSpec) -> Tensor:
    return dequantize(stored(x, spec))


def _kept(x: Tensor, spec: TensorSpec) -> Tensor:
    return quantize(x, spec) if spec.is_quantized else x


def _input_weights(layer: _Layer) -> dict[int, Tensor]:
    return {gate: stacked(w, layer.auxiliary.get(gate)) for gate, w in layer.inputs.items()}


def _float_step(
    x: Stored, layer: _Layer, units: int, activation: str, cell_clip: float, proj_clip: float
) -> tuple[Tensor, _Step]:
    def joined(tensors: dict[int, Stored]) -> Tensor:
        return concatenate([dequantize(tensor) for tensor in tensors.values()], 0)

    order, squash = list(layer.inputs), activation_function(activation)
    products = dense_sums(dequantize(x), concatenate([*_input_weights(layer).values()], 0))
    products = products if layer.norms else add(products, joined(layer.biases))
    recurrent = joined(layer.recurrent)
    projection = layer.projection and dequantize(layer.projection)
    projection_bias = layer.projection_bias and dequantize(layer.projection_bias)
    peepholes, norms, biases = (
        {gate: dequantize(tensor) for gate, tensor in tensors.items()}
        for tensors in (layer.peepholes, layer.norms, layer.biases)
    )

    def remember(old: Value, forget: Value, candidate: Value, admit: Value | None = None) -> Value:
        share = maths.sigmoid(-forget if admit is None else admit)
        new = fma(maths.sigmoid(forget), old, share * squash(candidate))
        return clamp(new, -cell_clip, cell_clip) if cell_clip > 0 else new

    def step(products: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        h, c, by_gate = _real(h, layer.hidden.q), _real(c, layer.cell.q), (len(order), units)
        if recurrent.rank == 1:
            sums = times(h.unsqueeze(1), recurrent.split_axis(0, by_gate))
            sums = add(sums, products.split_axis(1, by_gate))
        else:
            sums = add(dense_sums(h, recurrent), products).split_axis(1, by_gate)

        def gate(number: int, cell: Tensor) -> Tensor:
            total = sums.select(1, order.index(number))
            if number in peepholes:
                total = elementwise(fma, cell, peepholes[number], total)
            if norms:
                total = onnx(
                    "LayerNormalization", total, norms[number], biases[number], epsilon=1e-8
                )
            return total

        gates = [gate(number, c) for number in (_FORGET, _CANDIDATE, _INPUT) if number in order]
        kept = _kept(elementwise(remember, c, *gates), layer.cell.q)
        c = _real(kept, layer.cell.q)
        h = elementwise(lambda show, cell: maths.sigmoid(show) * squash(cell), gate(_OUTPUT, c), c)
        if projection:
            h = dense_sums(h, projection)
            h = add(h, projection_bias) if projection_bias else h
            h = elementwise(lambda v: clamp(v, -proj_clip, proj_clip), h) if proj_clip > 0 else h
        return _kept(h, layer.hidden.q), kept

    return products, step


def _in_one_launch(x: Tensor, layer: _Layer, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    """As ONNX's LSTM. A missing input gate is the forget gate with the other sign."""

    def in_its_order(tensors: Mapping[int, Tensor], count: int = 4) -> Tensor:
        admit = tensors.get(_INPUT) or onnx("Neg", tensors[_FORGET])
        others = (tensors[gate] for gate in (_OUTPUT, _FORGET, _CANDIDATE)[: count - 1])
        return concatenate([admit, *others], 0).unsqueeze(0)

    recurrent, biases, peepholes = (
        {gate: dequantize(tensor) for gate, tensor in tensors.items()}
        for tensors in (layer.recurrent, layer.biases, layer.peepholes)
    )
    bias = in_its_order(biases)
    out, h, c = registry.find("LSTM").lower(
        *(x, in_its_order(_input_weights(layer)), in_its_order(recurrent)),
        *(lengthened(bias, 1, 2 * bias.size), None, h.unsqueeze(0), c.unsqueeze(0)),
        in_its_order(peepholes, 3) if peepholes else None,
    )
    return out.select(1, 0), h.select(0, 0), c.select(0, 0)


def _run(
    x: Stored, layer: _Layer, activation: str, cell_clip: float, proj_clip: float
) -> tuple[Tensor, ...]:
    """Over [time, batch, features]."""
    (length, batch, features), hidden, cell = x.shape, layer.hidden, layer.cell
    units, size = layer.checked_sizes(features)
    h, c = reshape(hidden, (batch, size)), reshape(cell, (batch, units))
    is_plain = not (layer.projection or layer.norms) and layer.recurrent[_OUTPUT].rank == 2
    is_plain = is_plain and activation == "TANH"
    if is_plain and x.dtype is h.dtype is c.dtype is FLOAT32 and cell_clip <= 0:
        out, h, c = _in_one_launch(x, layer, h, c)
        return out, reshape(h, hidden.shape), reshape(c, cell.shape)
    if length > _MOST_STEPS:
        raise LimitError(f"this kind of LSTM may have {_MOST_STEPS:,} steps, not {length}")
    is_plain = is_plain and len(layer.inputs) == 4 and not (layer.peepholes or layer.auxiliary)
    if is_plain and x.dtype.is_integer:
        products, step = _integer_step(x, layer, units, cell_clip)
    else:
        products, step = _float_step(x, layer, units, activation, cell_clip, proj_clip)
    out = empty(h.dtype, (length, batch, size), [*(a for a in x.memory_order if a < 2), 2])
    for time in range(int(length)):
        h, c = step(products.select(0, time), h, c)
        copy(h, out.select(0, time))
    return out, reshape(h, hidden.shape), reshape(c, cell.shape)


@builtin("LSTM")
def one_step(
    x: Stored, *rest: Stored | None, activation: str, cell_clip: float, proj_clip: float
) -> tuple[Tensor, ...]:
    expect(x.rank == 2, f"it needs a tensor of rank 2, but got {x}")
    steps = stored(x.unsqueeze(0), x.q)
    out, *state = _run(steps, _Layer.of(rest), activation, cell_clip, proj_clip)
    return out.select(0, 0), *state


@builtin("UNIDIRECTIONAL_SEQUENCE_LSTM")
def sequence(
    x: Stored,
    *rest: Stored | None,
    activation: str,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    diagonal_recurrent_tensors: bool,
) -> tuple[Tensor, ...]:
    layer = _Layer.of(rest)
    vectors = all(weights.rank == 1 for weights in layer.recurrent.values())
    expect(vectors or not diagonal_recurrent_tensors, "its recurrent weights must be vectors")
    steps = stored(in_time_order(x, time_major), x.q)
    out, *state = _run(steps, layer, activation, cell_clip, proj_clip)
    return in_time_order(out, time_major), *state


@builtin("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional(
    x: Stored,
    *rest: Stored | None,
    activation: str,
    cell_clip: float,
    proj_clip: float,
    merge_outputs: bool,
    time_major: bool,
) -> tuple[Tensor, ...]:
    expect(38 <= len(rest) <= 47, "it needs 48 inputs, with its state among them")
    given = [*rest, *[None] * (47 - len(rest))]
    layers = [
        _Layer.of([*given[17 * n :][:17], *given[34 + 2 * n :][:2]], given[39 + 4 * n :][:4])
        for n in range(2)
    ]

    def run(steps: Tensor, direction: int) -> tuple[Tensor, ...]:
        return _run(stored(steps, x.q), layers[direction], activation, cell_clip, proj_clip)

    return both_ways(run, x, given[38], bool(layers[0].auxiliary), time_major, merge_outputs)


@builtin("BASIC_LSTM")
def basic(
    x: Stored,
    hidden: Stored,
    w: Stored,
    bias: Stored,
    cell: Stored,
    *,
    outs: Sequence[TensorSpec],
    activation: str,
    cell_clip: float,
    proj_clip: float,
) -> tuple[Tensor, ...]:
    """LSTM with the kernel type BASIC. Its outputs include its two workspaces."""
    plain = activation == "TANH" and cell_clip == proj_clip == 0
    expect(plain, "the basic kernel has no other activation than TANH, and no clipping")
    expect(len(outs) == 4 and x.rank == w.rank == 2, "it needs matrices, and four outputs")
    units = w.shape[0] // 4
    fits = hidden.shape == cell.shape == (x.shape[0], units) and bias.shape == (4 * units,)
    expect(fits and w.shape[0] == 4 * units, f"{w}, {bias} and the state do not fit {x}")
    both = stacked(x, hidden)
    sums = add(dense_sums(both, dequantize(w)), dequantize(bias))

    def remember(admit: Value, candidate: Value, forget: Value, old: Value) -> Value:
        return fma(maths.sigmoid(forget), old, maths.sigmoid(admit) * maths.tanh(candidate))

    *first_three, show = (sums.slice(1, gate * units, units) for gate in range(4))
    c = elementwise(remember, *first_three, dequantize(cell))
    h = elementwise(lambda gate, new: maths.sigmoid(gate) * maths.tanh(new), show, c)
    return *map(_kept, (h, c, both, sums), outs), _kept(h, hidden.q), _kept(c, cell.q)
