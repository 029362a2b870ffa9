"""RNN, GRU and LSTM: one matrix product for all the inputs, and one launch for all the steps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lanewise.dtypes import FLOAT32
from lanewise.graph import known
from lanewise.graph.compute import cast, copy, elementwise, reshape
from lanewise.graph.dims import Size, hint
from lanewise.graph.operands import mutable
from lanewise.graph.plan import current, empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, clamp, maths, where
from lanewise.kernels import recurrent as kernels
from lanewise.kernels.product import dots
from lanewise.ops.attributes import one_of
from lanewise.ops.checks import expect, floating, integral
from lanewise.ops.lengths import lengthened
from lanewise.ops.onnx.elementwise import activations as on_values
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.panels import narrowest
from lanewise.ops.products import matmul
from lanewise.ops.recoding import LEAST_PAIRED_ROWS, allows_int16, recoding, time_over_plain
from lanewise.ops.registry import operator

# Each activation, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (on_values.relu_of, ()),
    "tanh": (maths.tanh, ()),
    "sigmoid": (maths.sigmoid, ()),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "leakyrelu": (on_values.leaky_relu_of, (0.01,)),
    "thresholdedrelu": (on_values.thresholded_relu_of, (1.0,)),
    "scaledtanh": (lambda x, a, b: a * maths.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (on_values.hard_sigmoid_of, (0.2, 0.5)),
    "elu": (on_values.elu_of, (1.0,)),
    "softsign": (on_values.softsign_of, ()),
    "softplus": (maths.softplus, ()),
}
_BACKWARD = {"forward": 1, "reverse": 0, "bidirectional": 1}
# Recurrent weights beyond this overflow one core's cache, so threads each take a part of them.
_WIDE_BYTES = 1 << 19
_LEAST_PAIRED_SIZE = 256
_CODED_SIZES = range(128, 4097)  # of a state: smaller ones gain nothing, and the stack holds these


@dataclass(frozen=True)
class _Activation:
    name: str
    parameters: tuple[float, ...]
    clip: float | None

    def __call__(self, x: Value) -> Value:
        x = x if self.clip is None else clamp(x, -self.clip, self.clip)
        return _ACTIVATIONS[self.name][0](x, *self.parameters)


def _activations(
    names: Sequence[str] | None,
    defaults: Sequence[str],
    direction: str,
    alphas: Sequence[float],
    betas: Sequence[float],
    clip: float | None,
) -> list[list[_Activation]]:
    """Each direction's activations. Each takes the next alpha and beta, if it uses them."""
    one_of("direction", direction, _BACKWARD)
    directions, count = 1 + (direction == "bidirectional"), len(defaults)
    names = [name.lower() for name in names or [*defaults] * directions]
    expect(len(names) >= count * directions, f"it needs {count * directions} activations")
    given, made = (iter(alphas), iter(betas)), []
    for number, name in enumerate(names):
        one_of("an activation", name, _ACTIVATIONS)
        parameters = tuple(map(next, given, _ACTIVATIONS[name][1]))
        # An LSTM's third activation is of the cell's state, which is not clipped.
        made.append(_Activation(name, parameters, None if number % count == 2 else clip))
    return [made[count * d : count * (d + 1)] for d in range(directions)]


def _may_pay_to_code(r: Tensor, size: int, batch: Size, weight_bytes: int) -> bool:
    if not (current().optimise and known.is_constant(r) and size in _CODED_SIZES):
        return False
    if allows_int16():  # one sequence gains only from reading fewer bytes
        return hint(batch) > 1 or weight_bytes > _WIDE_BYTES
    return (
        time_over_plain(size) < 1
        and size >= _LEAST_PAIRED_SIZE
        and hint(batch) >= LEAST_PAIRED_ROWS
    )


def _product(
    weights: Tensor, batch: Size, may_code: bool
) -> tuple[Tensor, kernels.Plain | kernels.Recoded]:
    """The weights as the kernel reads them, from [directions, panels, size, gates, width]."""
    dtype, size, width = weights.dtype, int(weights.shape[2]), int(weights.shape[4])
    held = narrowest(weights) if current().optimise and known.is_constant(weights) else dtype
    dot = dots.plain(current().target, dtype, held, dtype)
    if may_code:
        matrix = reshape(weights.move_axis(2, 0), [size, weights.size // size])
        found = recoding(matrix, size, dot, batch)
        if found and found.cuts.form.tile.width == width:
            return found.panels, kernels.Recoded(found.coding, found.cuts.slicing, size, width)
    return copy(cast(weights, held)), kernels.Plain(dot, size, width)


def _run(
    cell: Callable[..., None],
    gates: int,
    activations: Sequence[Sequence[_Activation]],
    inputs: Sequence[Tensor | None],
    initial: Sequence[Tensor | None],
    direction: str,
    hidden_size: int | None,
    layout: int,
    peepholes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The outputs of all steps, and the last value of each state in `initial`."""
    x, w, r, bias, lengths = inputs
    assert x and w and r
    given, directions = floating(x, w, r, bias, peepholes, *initial), len(activations)
    expect(x.rank == r.rank == 3, f"X and R must have rank 3, but they are {x} and {r}")
    x, dtype = x.permute([1, 0, 2]) if layout else x, given.compute
    (steps, batch, features), size = x.shape, hidden_size or int(r.shape[2])
    state_shape = (batch, directions, size) if layout else (directions, batch, size)
    for name, tensor, shape in [
        ("W", w, (directions, gates * size, features)),
        ("R", r, (directions, gates * size, size)),
        ("B", bias, (directions, 2 * gates * size)),
        ("P", peepholes, (directions, 3 * size)),
        ("sequence_lens", lengths, (batch,)),
        *(("an initial state", state, state_shape) for state in initial),
    ]:
        expect(not tensor or tensor.shape == shape, f"{name} must be {list(shape)}, not {tensor}")
    if lengths:
        integral(lengths)

    lanes, weight_bytes = current().target.lanes(dtype), gates * size * size * dtype.itemsize
    may_code = dtype is FLOAT32 and _may_pay_to_code(r, size, batch, weight_bytes)
    width = 2 * lanes if may_code else lanes * (4 // gates)
    units = -(-size // width) * width

    def by_gate(tensor: Tensor, count: int) -> Tensor:
        return lengthened(cast(tensor, dtype).split_axis(1, [count, size]), 2, units)

    columns = reshape(by_gate(w, gates), [directions * gates * units, features]).permute([1, 0])
    products = matmul(cast(x, dtype), columns).split_axis(2, [directions, gates, units])
    both = by_gate(bias, 2 * gates) if bias else None
    extra = by_gate(peepholes, 3) if peepholes else None
    if cell is kernels.gru_linear_before_reset:
        # The last recurrent bias is added before the reset gate applies.
        extra = known.constant(0, dtype).broadcast_to([directions, 1, units])
        if both:
            extra = both.slice(1, 5, 1)
            both = lengthened(both.slice(1, 0, 5), 1, 6)
    if both:
        products = add(products, add(both.slice(1, 0, gates), both.slice(1, gates, gates)))
    weights = by_gate(r, gates).split_axis(2, [units // width, width]).permute([0, 2, 4, 1, 3])

    hidden, memory = (empty(dtype, (2, directions, batch, units)) for _ in range(2))
    for state, home in zip(initial, (hidden, memory), strict=False):
        state = state.permute([1, 0, 2]) if state and layout else state
        start = lengthened(cast(state, dtype), 2, units) if state else known.constant(0, dtype)
        copy(start, home.select(0, 0))
    out = empty(dtype, (steps, directions, batch, units), (0, 2, 1, 3))
    together = all(each == activations[0] for each in activations)
    for first, count in [(0, directions)] if together else [(0, 1), (1, 1)]:
        panels, product = _product(weights.slice(0, first, count), batch, may_code)
        layer = (
            products.permute([0, 2, 1, 3, 4]).slice(1, first, count),
            panels,
            extra and extra.slice(0, first, count),
            lengths,
            *(mutable(tensor.slice(1, first, count)) for tensor in (hidden, memory, out)),
        )
        launch(
            kernels.recur,
            kernels.Layer._make(layer),
            functools.partial(cell, **dict(zip("fgh", activations[first], strict=False))),
            product,
            backward=_BACKWARD[direction] - first,
            wide=weight_bytes > _WIDE_BYTES,
            flops=2 * steps * count * batch * gates * size * size,
        )

    states = [hidden.select(0, steps % 2), memory.select(0, 0)][: len(initial)]
    if lengths:  # a sequence without steps has no state
        states = [
            elementwise(lambda s, n: where(n > 0, s, 0), s, lengths.unsqueeze(1)) for s in states
        ]
    results = [t.move_axis(-2, 0) if layout else t for t in (out, *states)]
    return tuple(cast(t.slice(t.rank - 1, 0, size), given) for t in results)


@operator("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    chosen = _activations(activations, ["tanh"], direction, activation_alpha, activation_beta, clip)
    inputs = x, w, r, bias, lengths
    return _run(kernels.rnn, 1, chosen, inputs, [initial_h], direction, hidden_size, layout)


@operator("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    defaults, inputs = ["sigmoid", "tanh"], (x, w, r, bias, lengths)
    chosen = _activations(activations, defaults, direction, activation_alpha, activation_beta, clip)
    cell = kernels.gru_linear_before_reset if linear_before_reset else kernels.gru
    return _run(cell, 3, chosen, inputs, [initial_h], direction, hidden_size, layout)


@operator("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    input_forget: int = 0,
) -> tuple[Tensor, ...]:
    defaults, inputs = ["sigmoid", "tanh", "tanh"], (x, w, r, bias, lengths)
    chosen = _activations(activations, defaults, direction, activation_alpha, activation_beta, clip)
    cell, initial = (
        functools.partial(kernels.lstm, coupled=bool(input_forget)),
        [initial_h, initial_c],
    )
    return _run(cell, 4, chosen, inputs, initial, direction, hidden_size, layout, peepholes)
