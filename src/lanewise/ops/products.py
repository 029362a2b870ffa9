"""Matrix products."""

from lanewise.dtypes import FLOAT64, INT32, DType
from lanewise.graph.compute import cast, copy, elementwise
from lanewise.graph.dims import product, same
from lanewise.graph.known import constant, is_constant
from lanewise.graph.operands import result
from lanewise.graph.plan import current, empty, launch
from lanewise.graph.tensor import Tensor, broadcast_shapes
from lanewise.jit import Value, fma
from lanewise.kernels.product import dots
from lanewise.kernels.product.thin import thin_product
from lanewise.ops.checks import expect, integral, numeric, same_dtype
from lanewise.ops.contraction import (
    ZeroPoints,
    contract,
    contract_integers,
    dot_for,
    sum_dtype,
    with_slack,
)
from lanewise.ops.registry import operator

# For so few rows, packing a right operand that is not constant costs more than it saves. Where
# their number changes between calls, each takes a plan of its own.
_THIN_ROWS, _CHANGING_THIN_ROWS = 12, 4


def _aligned(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, int]:
    """NumPy's rules, as [batch, rows, depth] and [batch, depth, columns], and the batch's rank."""
    expect(a.rank and b.rank, f"{a} and {b} must have at least one dimension")
    left = a.unsqueeze(0) if a.rank == 1 else a
    right = b.unsqueeze(1) if b.rank == 1 else b
    expect(left.shape[-1] == right.shape[-2], f"{a} and {b} differ in their inner dimension")
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left = left.broadcast_to((*batch, left.shape[-2], right.shape[-2]))
    while right.rank < left.rank:
        right = right.unsqueeze(0)
    # The last batch axes are more rows where they share one right matrix.
    batch_rank = len(batch)
    while batch_rank and same(right.strides[batch_rank - 1], 0) and not right.is_empty:
        batch_rank -= 1
    return left, right.permute([*range(batch_rank), -2, -1]), batch_rank


def _without_added_axes(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    out = out.select(-2, 0) if a.rank == 1 else out
    return out.select(-1, 0) if b.rank == 1 else out


def sums_of_products(a: Tensor, b: Tensor) -> Tensor:
    """a @ b before it is rounded to a narrow float. `b` may be stored in any dtype."""
    if not is_constant(b) and min(a.rank, b.rank) > 1 and a.dtype is b.dtype:
        # Only the right operand is packed ahead of time, and only one column is a reduction.
        one_row = same(a.shape[-2], 1) and same(b.strides[-2], 1) and not same(b.shape[-1], 1)
        if is_constant(a) or one_row:
            return sums_of_products(b.move_axis(-1, -2), a.move_axis(-1, -2)).move_axis(-1, -2)
    total = sum_dtype(a.dtype.compute, a.shape[-1] if a.rank else 0)
    left, right, batch_rank = _aligned(cast(a, total), b)
    if _is_thin(left, right, batch_rank):
        left = left.slice(-2, 0, int(left.shape[-2]))
        out = empty(total, (*left.shape[:-1], right.shape[-1]))
        while right.rank < left.rank:
            right = right.unsqueeze(batch_rank)
        right = right.broadcast_to((*left.shape[:-2], *right.shape[-2:]))
        launch(thin_product, left, right, result(out), flops=2 * left.size * right.shape[-1])
    else:
        out = contract(left, right, batch_rank, dots.plain(current().target, total, b.dtype, total))
    return _without_added_axes(cast(out, a.dtype.compute), a, b)


def _is_thin(left: Tensor, right: Tensor, batch_rank: int) -> bool:
    rows = product(left.shape[batch_rank:-1])
    may_ask = isinstance(rows, int) or current().specialise
    in_rows = not is_constant(right) and same(right.strides[-1], 1) and not left.is_empty
    return (
        in_rows
        and may_ask
        and rows <= (_THIN_ROWS if isinstance(rows, int) else _CHANGING_THIN_ROWS)
    )


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return cast(sums_of_products(a, b), numeric(a, b))


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Tensor:
    dtype = numeric(a, b, c)
    expect(b.rank == 2, f"B must be a matrix, but it is {b}")
    a = a.move_axis(-1, -2) if transA and a.rank > 1 else a
    out = sums_of_products(a, b.permute((1, 0)) if transB else b)
    if not (dtype.is_float or (float(alpha).is_integer() and float(beta).is_integer())):
        out = cast(out, FLOAT64)
    if alpha != 1:
        out = elementwise(lambda x: x * alpha, out)

    def add(x: Value, addend: Value) -> Value:
        return fma(addend.astype(x.dtype), beta, x)

    if c is not None and beta != 0:
        out = elementwise(add, out, c.broadcast_to(out.shape))
    return cast(out, dtype)


def _zero_point(given: Tensor | None, of: Tensor, axis: int) -> Tensor:
    """A zero point for each row (axis -2) or column (-1), or for all, in a shape to broadcast."""
    if given is None:
        return constant(0, of.dtype)
    same_dtype(of, given)
    if given.size == 1:
        return given.permute(())
    expect(of.rank > 1, f"the vector {of} takes one zero point, but has {given}")
    given = given.unsqueeze(1) if given.rank == 1 and axis == -2 else given
    shape = list(of.shape)
    shape[-3 - axis] = 1
    given.broadcast_to(shape)  # a check
    return given


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor,
    b: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    *,
    dtype: DType = INT32,
) -> Tensor:
    dot = dot_for(integral(a), b, dtype)
    integral(b)
    left = cast(a, dot.left)
    depth = left.shape[-1] if a.rank else 0
    whole_steps = isinstance(depth, int) and depth % dot.depth == 0
    if a.rank and dot.depth > 1 and not (whole_steps and same(left.strides[-1], 1)):
        left = with_slack(copy(left), dot)
    left, right, batch_rank = _aligned(left, b)
    zeros = ZeroPoints(_zero_point(a_zero_point, a, -2), _zero_point(b_zero_point, b, -1))
    return _without_added_axes(contract_integers(left, right, batch_rank, dot, zeros), a, b)
