"""Normalisations and activations that exporters spell out in several nodes."""

from lanewise.dtypes import FLOAT32
from lanewise.graph import known
from lanewise.graph.dims import same
from lanewise.graph.tensor import Tensor
from lanewise.ops.axes import Axes, independent, of_rows
from lanewise.ops.onnx.reductions.layer_normalization import normalise
from lanewise.rewrites.graph import Edge, Operation, apply
from lanewise.rewrites.matcher import Pattern, equal_to, match, number, op, rule, tensor


def normalised(x: Tensor, *, axes: list[int], epsilon: float, centre: bool) -> Tensor:
    return normalise(x, axes, epsilon=epsilon, centre=centre)[0]


@independent(normalised)
def _(along: int, out: Tensor, x: Tensor, *, axes: list[int], **_: object) -> Axes:
    return of_rows(along, out, axes, x)


def _square(of: Pattern) -> Pattern:
    return op("Pow", of, equal_to(2)) | of * of


def _inverse_root(of: Pattern) -> Pattern:
    root = op("Sqrt", of)
    return op("Reciprocal", root) | equal_to(1) / root | op("Pow", of, equal_to(-0.5))


_X = tensor("x")
_MEAN = op("ReduceMean", _X)
_CENTRED = _X - _MEAN.named("mean")
_SPREAD = tensor("variance") + number("epsilon")
_INVERSE = _inverse_root(_SPREAD)
_MEAN_SQUARE = op("ReduceMean", _square(_X)).named("outer")
_DIFFERENCE = _MEAN_SQUARE - _square(_MEAN.named("mean"))
_VARIANCE = (
    op("ReduceMean", _square(_CENTRED)).named("outer")
    | _DIFFERENCE  # Flax's, which is the same but for rounding
    | op("Max", _DIFFERENCE, equal_to(0))
    | op("Relu", _DIFFERENCE)
)


def _averaged_axes(mean: Edge, x: Edge) -> list[int] | None:
    """Those of a ReduceMean that keeps its dimensions, as far as they are longer than 1."""
    if mean.tensor.rank != x.tensor.rank:
        return None
    sizes = zip(mean.tensor.shape, x.tensor.shape, strict=True)
    return [axis for axis, (after, before) in enumerate(sizes) if not same(after, before)]


def _normalised(x: Edge, mean: Edge | None, variance: Edge, epsilon: Edge) -> Edge | None:
    """If `variance` is that of `x` about `mean`, or about 0 without one."""
    found = match(_VARIANCE if mean else _MEAN_SQUARE, variance)
    if not (found and found["x"] is x and x.tensor.dtype.is_float):
        return None
    axes = _averaged_axes(found["outer"], x)
    if not axes or (mean and any(_averaged_axes(m, x) != axes for m in (mean, found["mean"]))):
        return None
    return apply(normalised, x, axes=axes, epsilon=epsilon.number, centre=mean is not None)


@rule((_CENTRED | _X) / op("Sqrt", _SPREAD) | (_CENTRED | _X) * _INVERSE)
def normalisation(
    _: Operation, x: Edge, variance: Edge, epsilon: Edge, mean: Edge | None = None
) -> Edge | None:
    return _normalised(x, mean, variance, epsilon)


@rule((_CENTRED | _X) * (_INVERSE * tensor("scale")))
def scaled_normalisation(
    _: Operation, x: Edge, variance: Edge, epsilon: Edge, scale: Edge, mean: Edge | None = None
) -> Edge | None:
    """Flax multiplies the scale by the inverse deviation first."""
    unit = _normalised(x, mean, variance, epsilon)
    return unit and apply("Mul", unit, scale)


_FACTOR = ((_INVERSE * tensor("scale")) | _INVERSE).named("factor")
_SHIFT = _MEAN.named("mean") * _FACTOR
_NEGATIVE_SHIFT = op("Neg", _MEAN.named("mean")) * _FACTOR | op("Neg", _SHIFT)


@rule(
    _X * _FACTOR
    + ((tensor("bias") - _SHIFT) | (_NEGATIVE_SHIFT + tensor("bias")) | _NEGATIVE_SHIFT)
    | _X * _FACTOR - _SHIFT
)
def shifted_normalisation(
    _: Operation,
    x: Edge,
    mean: Edge,
    variance: Edge,
    epsilon: Edge,
    scale: Edge | None = None,
    bias: Edge | None = None,
) -> Edge | None:
    """Keras folds the mean into the bias."""
    out = _normalised(x, mean, variance, epsilon)
    out = (out and scale and apply("Mul", out, scale)) or out
    return (out and bias and apply("Add", out, bias)) or out


@rule(op("Erf", (_X / number("divisor")).unshared))
def erf_of_quotient(_: Operation, x: Edge, divisor: Edge) -> Edge | None:
    """As in GELU. A product is much cheaper than the division, and erf hides the difference."""
    if not (1e-3 < abs(divisor.number or 0) < 1e3 and x.tensor.dtype is FLOAT32):
        return None
    return apply("Erf", apply("Mul", x, known.constant(1 / known.array(divisor.tensor), FLOAT32)))
