"""Which axes each operator treats independently, so that a part of its result needs only a part
of its inputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from lanewise.graph import known
from lanewise.graph.dims import product, same
from lanewise.graph.known import Item
from lanewise.graph.tensor import Tensor

# For an axis of the result, the one that goes with it in each of the first inputs. An input with
# None is read whole. If the operator mixes positions along the axis, there is no list.
Axes: TypeAlias = list[int | None] | None
_Rule = TypeVar("_Rule", bound=Callable[..., Axes])

RESHAPES = "Reshape", "Flatten", "Squeeze", "Unsqueeze"
# Each element of their results is one of their first input's.
MOVES: tuple[str, ...] = (
    *RESHAPES,
    "Transpose",
    "Slice",
    "Split",
    "Expand",
    "Tile",
    "DepthToSpace",
    "SpaceToDepth",
)
MOVES += "Gather", "GatherElements", "GatherND"
# fmt: off
REDUCTIONS = (
    "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceSumSquare", "ReduceL1", "ReduceL2",
    "ReduceLogSumExp",
)
ELEMENTWISE: set[object] = {
    "Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "Neg", "Abs", "Clip", "Where",
    "Cast", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Tanh", "Sin", "Cos", "IsNaN", "Sigmoid",
    "Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Swish", "HardSwish", "HardSigmoid",
    "Softplus", "Mish", "GeGLU", "SwiGLU",
    *(f"com.microsoft.{name}" for name in ("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasAdd")),
}
# fmt: on

_rules: dict[object, Callable[..., Axes]] = {}


def independent(*operators: object) -> Callable[[_Rule], _Rule]:
    """Register `rule(axis of the result, result, *inputs, **attributes)` for these operators."""

    def register(rule: _Rule) -> _Rule:
        _rules.update(dict.fromkeys(operators, rule))
        return rule

    return register


def input_axes(
    operator: object, along: int, out: Tensor, inputs: Sequence[Item], attributes: Mapping[str, Any]
) -> Axes:
    rule: Callable[..., Axes] | None = (
        _elementwise if operator in ELEMENTWISE else _rules.get(operator)
    )
    return rule(along, out, *inputs, **attributes) if rule else None


def broadcast_axis(along: int, out: Tensor, x: Tensor | None) -> int | None:
    """The axis of `x` that runs along that of `out`, unless `x` repeats there."""
    axis = -1 if x is None else along - out.rank + x.rank
    return None if x is None or axis < 0 or same(x.shape[axis], 1) else axis


def _elementwise(along: int, out: Tensor, *inputs: Tensor | None, **_: object) -> Axes:
    if not all(x is None or x.dtype.is_float or x.dtype.bits == 1 for x in inputs):
        return None  # a division of integers checks each element
    return [broadcast_axis(along, out, x) for x in inputs]


def of_rows(along: int, out: Tensor, row: Collection[int], *inputs: Tensor | None) -> Axes:
    """For an operator that mixes the axes of a `row`, and broadcasts its inputs."""
    return None if along in row else [broadcast_axis(along, out, x) for x in inputs]


def softmax_axes(x: Tensor, *, axis: int = -1, flatten: bool = False, **_: object) -> range:
    return range(x.axis(axis), x.rank if flatten else x.axis(axis) + 1)


def reduced_axes(x: Any, listed: Any = None, *, axes: Any = (), **given: Any) -> list[int] | None:
    """Those of a Reduce operator, if they are at hand."""
    if listed is not None and not listed.is_empty:
        axes = known.sizes_at_hand(listed)
    if axes is None:
        return None
    return sorted(x.axes(axes or (() if given.get("noop_with_empty_axes") else range(x.rank))))


@independent("Softmax", "LogSoftmax", "Hardmax")
def _softmax(along: int, out: Tensor, x: Tensor, **given: Any) -> Axes:
    return of_rows(along, out, softmax_axes(x, **given), x)


@independent("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
@independent(*(f"com.microsoft.Skip{kind}LayerNormalization" for kind in ("", "Simplified")))
def _normalisation(along: int, out: Tensor, *inputs: Tensor, axis: int = -1, **_: object) -> Axes:
    return of_rows(along, out, range(out.axis(axis), out.rank), *inputs)


@independent(*REDUCTIONS)
def _reduction(along: int, out: Tensor, x: Tensor, *rest: Tensor, **given: Any) -> Axes:
    reduced = reduced_axes(x, *rest, **given)
    if reduced is None:
        return None
    kept = [axis for axis in range(x.rank) if out.rank == x.rank or axis not in reduced]
    return None if kept[along] in reduced else [kept[along]]


@independent("MatMul")
def of_product(along: int, out: Tensor, a: Tensor, b: Tensor) -> Axes:
    """Not along the columns: a part of the weights would be packed as weights of its own."""
    if min(a.rank, b.rank) < 2 or along == out.rank - 1:
        return None
    return [
        broadcast_axis(along, out, a),
        broadcast_axis(along, out, b) if along < out.rank - 2 else None,
    ]


@independent("Gemm", "com.microsoft.FusedGemm")
def _gemm(
    along: int, out: Tensor, a: Tensor, _: Tensor, c: Tensor | None = None, **given: Any
) -> Axes:
    if along or a.rank != 2:
        return None
    return [int(bool(given.get("transA"))), None, broadcast_axis(along, out, c)]


@independent("com.microsoft.MatMulNBits")
def _packed_product(along: int, out: Tensor, *_: Item, **given: Any) -> Axes:
    return [along] if along < out.rank - 1 and given.get("accuracy_level") != 4 else None


@independent("Attention")
def _attention(
    along: int,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *_: Item,
    **given: Any,
) -> Axes:
    is_banded = max(given.get(f"{side}_window_size", -1) for side in ("left", "right")) >= 0
    if along != out.rank - 2 or given.get("is_causal") or is_banded:
        return None
    return [along, None, None, broadcast_axis(along, out, mask)]


@independent("com.microsoft.MultiHeadAttention")
def _heads(along: int, out: Tensor, q: Tensor, *rest: Tensor | None, **given: Any) -> Axes:
    *_, mask, bias = (*rest, *[None] * 5)[:5]
    if along != 1 or q.rank != 3 or given.get("unidirectional"):
        return None
    masks = mask if mask and mask.rank > 2 else None, bias
    return [1, None, None, None, *(broadcast_axis(along, out, x) for x in masks)]


@independent("Transpose")
def _transpose(along: int, out: Tensor, x: Tensor, *, perm: Sequence[int] | None = None) -> Axes:
    return [x.rank - 1 - along if perm is None else x.axis(perm[along])]


@independent(*RESHAPES)
def _reshape(along: int, out: Tensor, x: Tensor, *_: Item, **__: object) -> Axes:
    before = product(out.shape[:along])
    for axis, size in enumerate(x.shape):
        if same(size, out.shape[along]) and same(product(x.shape[:axis]), before):
            return [axis]
    return None
