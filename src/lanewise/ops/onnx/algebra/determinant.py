"""Det."""

from lanewise.dtypes import FLOAT64
from lanewise.graph import compute
from lanewise.graph.dims import product
from lanewise.graph.operands import mutable, result
from lanewise.graph.plan import empty, launch
from lanewise.graph.tensor import Tensor
from lanewise.kernels import determinant as kernels
from lanewise.ops.checks import expect, floating
from lanewise.ops.registry import operator


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    expect(x.rank >= 2 and x.shape[-1] == x.shape[-2], f"it needs square matrices, but got {x}")
    batch = product(x.shape[:-2])
    work = compute.reshape(compute.copy(compute.cast(x, FLOAT64)), [batch, *x.shape[-2:]])
    out = empty(FLOAT64, [batch])
    launch(kernels.determinant, result(out), mutable(work))
    return compute.cast(compute.reshape(out, x.shape[:-2]), floating(x))
