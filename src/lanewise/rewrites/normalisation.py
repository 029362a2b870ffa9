"""Normalisations and activations that exporters spell out in several nodes."""

from lanewise.dtypes import FLOAT32
from lanewise.graph import known
from lanewise.graph.dims import Size, same
from lanewise.graph.tensor import Tensor
from lanewise.ops.axes import RESHAPES, Axes, independent, of_rows
from lanewise.ops.onnx.reductions.layer_normalization import normalise
from lanewise.rewrites.common import reshaped, same_shape
from lanewise.rewrites.factors import grown, present, regrouped
from lanewise.rewrites.graph import Edge, Operation, apply
from lanewise.rewrites.matcher import Pattern, equal_to, match, number, op, rule, tensor
from lanewise.rewrites.statistics import (
    averaged,
    axes_of,
    bare,
    for_each_row,
    mean,
    reduced_shape,
    reduction,
)


def normalised(x: Tensor, *, axes: list[int], epsilon: float, centre: bool) -> Tensor:
    return normalise(x, axes, epsilon=epsilon, centre=centre)[0]


@independent(normalised)
def _(along: int, out: Tensor, x: Tensor, *, axes: list[int], **_: object) -> Axes:
    return of_rows(along, out, axes, x)


def _square(of: Pattern) -> Pattern:
    return op("Pow", of, equal_to(2)) | of * of


def _negative(of: Pattern) -> Pattern:
    return op("Neg", of) | equal_to(0) - of | of * equal_to(-1)


def _mean_square(of: Pattern) -> Pattern:
    return mean(_square(of)) | averaged(reduction("ReduceSumSquare", of))


def _variance(of: Pattern) -> Pattern:
    """As the mean square less the squared mean, which is the same but for rounding."""
    difference = (_mean_square(of) - _square(mean(of)).behind(bare)).behind(bare)
    return (difference | op("Max", difference, equal_to(0)) | op("Relu", difference)).behind(bare)


def _root(of: Pattern) -> Pattern:
    return op("Sqrt", (of + number("epsilon")).behind(bare)).behind(bare)


def _inverse_root(of: Pattern) -> Pattern:
    power = op("Pow", (of + number("epsilon")).behind(bare), equal_to(-0.5))
    return op("Reciprocal", _root(of)) | equal_to(1) / _root(of) | power


_X = tensor("x").such_that(lambda x: x.tensor.dtype.is_float)
_SCALE, _BIAS = tensor("scale"), tensor("bias")
_MEAN = for_each_row(mean(_X))
_CENTRED = _X - _MEAN
_VARIANCE = _mean_square(_CENTRED) | _variance(_X) | _variance(_CENTRED)


def _divided(values: Pattern, spread: Pattern) -> Pattern:
    """Perhaps with a scale that is applied before the division is over."""
    inverse, scaled = for_each_row(_inverse_root(spread)), values | values * _SCALE
    return scaled / for_each_row(_root(spread)) | scaled * inverse | values * (inverse * _SCALE)


def _normalised(
    x: Edge, rows: Edge, epsilon: Edge, scale: Edge | None, *, centre: bool = True
) -> Edge:
    added = len(reduced_shape(rows)) - x.tensor.rank  # in front, by broadcasting
    axes = [axis - added for axis in axes_of(rows) if axis >= added]
    unit = apply(normalised, x, axes=axes, epsilon=epsilon.number, centre=centre)
    return apply("Mul", unit, scale) if scale else unit


@rule(_divided(_CENTRED, _VARIANCE))
def layer_normalisation(
    _: Operation, x: Edge, rows: Edge, epsilon: Edge, scale: Edge | None = None
) -> Edge:
    return _normalised(x, rows, epsilon, scale)


@rule(_divided(_X, _mean_square(_X)))
def rms_normalisation(
    _: Operation, x: Edge, rows: Edge, epsilon: Edge, scale: Edge | None = None
) -> Edge:
    return _normalised(x, rows, epsilon, scale, centre=False)


_INVERSE = for_each_row(_inverse_root(_VARIANCE))
_FACTOR = (_INVERSE * _SCALE | _INVERSE).named("factor")
_SHIFT = _MEAN * tensor("factor")
_NEGATIVE_SHIFT = _negative(_MEAN) * tensor("factor") | _negative(_SHIFT)
_ROW_SHIFT = for_each_row(_negative(_inverse_root(_VARIANCE).behind(bare) * mean(_X)))


@rule(
    _X * _FACTOR + (_BIAS - _SHIFT | _NEGATIVE_SHIFT + _BIAS | _NEGATIVE_SHIFT)
    | _X * _FACTOR - _SHIFT
    | _X * _INVERSE + _ROW_SHIFT
)
def shifted_normalisation(
    _: Operation,
    x: Edge,
    rows: Edge,
    epsilon: Edge,
    scale: Edge | None = None,
    bias: Edge | None = None,
) -> Edge:
    """TensorFlow and litert-torch fold the mean into the bias."""
    out = _normalised(x, rows, epsilon, scale)
    return apply("Add", out, bias) if bias else out


_EXPANDS = "Expand", "tflite.BROADCAST_TO"
_REPEATS = op(_EXPANDS, tensor("values")).named("repeats")
_GROUPS = op(RESHAPES, op(_EXPANDS, mean(tensor("groups"))))


def _for_each_group(by_channel: Edge, count: Size, width: Size) -> Edge | None:
    """From [..., count * width], in which each value is repeated, to [..., count, 1]."""
    if not (found := match(op(RESHAPES, _REPEATS), by_channel)):
        return None
    values, repeats, shape = found["values"], found["repeats"].tensor, by_channel.tensor.shape
    ends = (*values.tensor.shape[-2:], *repeats.shape[-2:], *shape[-1:], repeats.size)
    fits = same_shape(ends, (count, 1, count, width, count * width, values.tensor.size * width))
    return reshaped(values, (*shape[:-1], count, 1)) if fits else None


@rule((_X - _GROUPS.named("centre")) * (op("Reciprocal", op("Sqrt", tensor("spread"))) * _SCALE))
def statistics_of_groups(
    _: Operation, x: Edge, groups: Edge, centre: Edge, spread: Edge, scale: Edge
) -> Edge | None:
    """Flax repeats them for each channel. Splitting the channels instead gives the usual form."""
    shape = groups.tensor.shape
    splits_channels = len(shape) > 1 and same_shape(shape[:-2], x.tensor.shape[:-1])
    if not splits_channels or bare(groups) is not bare(x):
        return None
    means, spreads = (_for_each_group(each, *shape[-2:]) for each in (centre, spread))
    if not (means and spreads):
        return None
    unit = apply("Div", apply("Sub", groups, means), apply("Sqrt", spreads))
    fits = same_shape(unit.tensor.shape, shape)
    return apply("Mul", reshaped(unit, x.tensor.shape), scale) if fits else None


@rule(
    _X * op(RESHAPES, tensor("factor")).named("times") + op(RESHAPES, tensor("shift")).named("plus")
)
def affine_of_groups(
    root: Operation, x: Edge, factor: Edge, times: Edge, shift: Edge, plus: Edge
) -> Edge | None:
    """litert-torch joins the groups first. Joining them last gives the usual form."""
    found = match(_FACTOR, factor)
    if not found or bare(groups := found["x"]) is not bare(x) or x.tensor.is_empty:
        return None
    joined = grown([], x.tensor.shape)
    split = regrouped(joined, groups.tensor.shape)
    if split is None or not same_shape(root.output.tensor.shape, x.tensor.shape):
        return None
    for before, after in (factor, times), (shift, plus):
        sizes = zip(before.tensor.shape, groups.tensor.shape, strict=False)
        fits = before.tensor.rank == len(split) and all(same(a, 1) or same(a, b) for a, b in sizes)
        if not fits or [*present(before, split)] != [*present(after, joined)]:
            return None
    return reshaped(apply("Add", apply("Mul", groups, factor), shift), x.tensor.shape)


_INSTANCES = op("InstanceNormalization", op("Reshape", _X)).unshared.named("instances")


@rule(op("Reshape", _INSTANCES))
def group_normalisation(_: Operation, x: Edge, instances: Edge) -> Edge | None:
    """torch flattens each group, which would copy an image that has its channels last."""
    made, (batch, groups, *_rest) = instances.producer, instances.tensor.shape
    if not (made and x.tensor.rank > 2 and isinstance(groups, int) and not x.tensor.is_empty):
        return None
    samples, channels = x.tensor.shape[:2]
    if not (same(samples, batch) and isinstance(channels, int) and channels % groups == 0):
        return None
    return apply("GroupNormalization", x, *made.inputs[1:], num_groups=groups, **made.attributes)


@rule(op("Erf", (_X / number("divisor")).unshared))
def erf_of_quotient(_: Operation, x: Edge, divisor: Edge) -> Edge | None:
    """As in GELU. A product is much cheaper than the division, and erf hides the difference."""
    if not (1e-3 < abs(divisor.number or 0) < 1e3 and x.tensor.dtype is FLOAT32):
        return None
    return apply("Erf", apply("Mul", x, known.constant(1 / known.array(divisor.tensor), FLOAT32)))
