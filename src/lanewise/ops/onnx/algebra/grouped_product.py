"""GroupedMatMul."""

from lanewise.dtypes import INT64
from lanewise.graph.compute import cast, contiguous, elementwise
from lanewise.graph.operands import result
from lanewise.graph.plan import empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.jit import Span, Value, any_lane, require
from lanewise.kernels.product.grouped import grouped_product
from lanewise.kernels.views import SpanAware
from lanewise.ops.checks import expect, floating, integral
from lanewise.ops.onnx.elementwise.arithmetic import add
from lanewise.ops.onnx.movement.gathers import gather
from lanewise.ops.registry import operator


@SpanAware
def _checked(group: Value, count: Value, span: Span) -> Value:
    wrong = span.mask & ((group < 0) | (group.astype(INT64) >= count))
    require(~any_lane(wrong), "a group index is negative, or not below {}", count[0])
    return group


@operator("GroupedMatMul")
def grouped_matmul(
    x: Tensor,
    weights: Tensor,
    groups: Tensor,
    bias: Tensor | None = None,
    *,
    transB: int = 0,  # noqa: N803
) -> Tensor:
    dtype, _ = floating(x, weights, bias), integral(groups)
    expect(
        (x.rank, weights.rank, groups.rank) == (2, 3, 2)
        and x.shape == (groups.shape[0], weights.shape[2 if transB else 1])
        and (weights.shape[0] != 0 or groups.is_empty),
        f"the rows {x}, weights {weights} and group indices {groups} do not fit together",
    )
    weights = contiguous(weights.permute([0, 2, 1]) if transB else weights)
    count, depth, columns = weights.shape
    expect(not bias or bias.shape == (count, columns), f"the bias must be [{count}, {columns}]")
    groups, out = (
        elementwise(_checked, groups, count),
        empty(dtype.compute, (*groups.shape, columns)),
    )
    launch(grouped_product, result(out), x, weights, groups, flops=2 * out.size * depth)
    return cast(add(out, cast(gather(bias, groups), out.dtype)) if bias else out, dtype)
