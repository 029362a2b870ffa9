"""Rules that decide what a model means, where its nodes taken one by one give a wrong answer."""

import math

import numpy as np

from lanewise.dtypes import FLOAT16, FLOAT32
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, trigonometry
from lanewise.ops.axes import MOVES
from lanewise.rewrites.graph import Edge, Operation, Operator, apply, apply_for, current_graph
from lanewise.rewrites.matcher import ANYTHING, equal_to, op, rule, tensor

_ANGLE = op("Atan", tensor("y") / tensor("x"))
_PI = ANYTHING.such_that(lambda edge: abs((edge.number or 0) - math.pi) < 1e-2)
_ZERO = equal_to(0)
_TURNED = op("Where", op("Greater", tensor("y"), _ZERO), _ANGLE + _PI, _ANGLE - _PI)


def _is_spectrum(edge: Edge) -> bool:
    """Whether it is a part of a Fourier transform's result, perhaps scaled."""
    makers = current_graph().makers
    node = makers.get(edge.name)
    while node and node.operator in (*MOVES, "Identity", "Cast", "Mul", "Div"):
        node = makers.get(node.inputs[0])
    return node is not None and node.operator in ("DFT", "STFT")


def phase(imaginary: Tensor, real: Tensor) -> Tensor:
    def angle(y: Value, x: Value) -> Value:
        return trigonometry.atan2(y + 0.0, x + 0.0)  # a sum's zero has no sign that means anything

    return elementwise(angle, imaginary, real)


@rule(op("Where", op("Less", tensor("x"), _ZERO), _TURNED, _ANGLE), decides_meaning=True)
def phase_of_spectrum(_: Operation, y: Edge, x: Edge) -> Edge | None:
    """torch's spelling of atan2 is wrong at y = 0, where a real signal's first bin lies."""
    return apply(phase, y, x) if _is_spectrum(y) and _is_spectrum(x) else None


# These have float16 in their meaning, as a format or as the precision that they work in.
_NEEDS_FLOAT16 = {"BitCast", "QuantizeLinear", "com.microsoft.QuantizeLinear", "Range", "EyeLike"}
_SCATTERS = {"Scatter", "ScatterElements", "ScatterND", "TensorScatter"}
_PLACES = {"Concat", "Where", "Pad", *_SCATTERS}
_CACHES: dict[Operator, tuple[int, ...]] = {"com.microsoft.GroupQueryAttention": (3, 4)}
_KNOWN_DOMAINS = {"", "com.microsoft"}


def round_to_float16(x: Tensor) -> Tensor:
    """Between operators, a float16 value is this function of a float32 one."""
    return cast(x, FLOAT16)


def _is_float16(edge: Edge) -> bool:
    return isinstance(edge.item, Tensor) and edge.item.dtype is FLOAT16


def unrounded(edge: Edge) -> Edge | None:
    return edge.producer.inputs[0] if edge.producer and edge.operator is round_to_float16 else None


def _widened(edge: Edge) -> Edge:
    if not _is_float16(edge):
        return edge
    if edge.number is not None:
        return Edge(known.constant(known.array(edge.tensor).astype(np.float32)))
    return unrounded(edge) or apply("Cast", edge, to=1)


@rule(ANYTHING, decides_meaning=True)
def float32_between_operators(root: Operation) -> list[Edge] | Edge | None:
    """A float16 graph rounds only at its outputs and at its Casts, so that sums cannot overflow."""
    operator, inputs = root.operator, root.inputs
    if not any(map(_is_float16, inputs)) or root.answers:
        return None
    if operator is not phase and not (
        isinstance(operator, str)
        and operator.rpartition(".")[0] in _KNOWN_DOMAINS
        and operator not in _NEEDS_FLOAT16
        and all(isinstance(edge.item, Tensor | None) for edge in (*inputs, *root.outputs))
    ):
        return None
    is_cast = operator in ("Cast", "CastLike")
    if is_cast and root.output.tensor.dtype.kind == "string":
        return None
    replaces = operator in _SCATTERS and root.attributes.get("reduction", "none") == "none"
    if replaces and not (unrounded(inputs[0]) or inputs[0].is_constant):
        return None  # a cache, which stays float16 so that it can be updated in place
    only_moves = is_cast or operator in MOVES or operator in _PLACES
    if only_moves and not any(map(unrounded, inputs[: 1 if is_cast else None])):
        return None  # which loses nothing in float16
    kept = range(1, len(inputs)) if is_cast else _CACHES.get(operator, ())
    wide = [edge if number in kept else _widened(edge) for number, edge in enumerate(inputs)]
    try:
        made = apply_for(len(root.outputs), operator, *wide, **root.attributes)
    except known.Pause:  # it reads a float16 while it is planned
        return None
    return [
        apply(round_to_float16, new) if _is_float16(old) and new.tensor.dtype is FLOAT32 else new
        for old, new in zip(root.outputs, made, strict=True)
    ]
