"""Softmax and LogSoftmax of 8-bit integers, with a float table or as TFLite Micro computes them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.dtypes import FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType
from lanewise.errors import quote
from lanewise.graph import known
from lanewise.graph.compute import elementwise, iota
from lanewise.graph.operands import result, source
from lanewise.graph.plan import current, empty
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, maths
from lanewise.kernels.fixed_point.arithmetic import ONE
from lanewise.kernels.fixed_point.multiplier import Multiplier
from lanewise.kernels.rows import quantized_softmax as kernels
from lanewise.kernels.wide_lookup import ENTRIES, Table
from lanewise.ops.checks import expect
from lanewise.ops.rows import at_most, like, over_rows

_COST = 8
_SHORT = 4095  # the sum of this many exponentials fits in Q12.19


def parameters(
    dtype: DType,
    input_scale: float,
    beta: float,
    method: str,
    output_scale: float,
    output_zero_point: int | None,
    *,
    log: bool,
) -> tuple[int | float, ...]:
    """Check the settings for an output of `dtype`, and give the numbers that `apply` takes."""
    expect(dtype in (INT8, UINT8, INT16), f"it needs int8 or uint8, but got {dtype}")
    scales = {"input_scale": input_scale, "beta": beta, "output_scale": output_scale}
    for name, value in scales.items():
        fits = 2.0**-126 <= value <= FLOAT32.largest
        expect(fits, f"{name} must be a positive float32, but it is {value}")
    usual = int(dtype.largest if log else dtype.lowest)
    zero_point = usual if output_zero_point is None else output_zero_point
    expect(
        dtype.lowest <= zero_point <= dtype.largest,
        f"output_zero_point {zero_point} is no value of {dtype}",
    )
    if method == "table":
        return float(input_scale) * float(beta), float(output_scale), zero_point
    expect(method == "fixed_point", f'method must be "table" or "fixed_point", not {quote(method)}')
    steps, point = (16, 127) if log else (1 << dtype.bits, -(1 << (dtype.bits - 1)))
    is_usual = math.isclose(output_scale * steps, 1, rel_tol=1e-3 if dtype is INT16 else 0)
    expect(
        is_usual and zero_point == point and dtype is not UINT8,
        f"fixed_point needs int8 with output_scale 1/{steps} and output_zero_point {point}, "
        f"but got {dtype} with {output_scale} and {zero_point}",
    )
    slope = float(np.float32(input_scale)) * float(np.float32(beta))
    real = min(slope * 2 ** (31 - kernels.EXPONENT_BITS), ONE)
    factor, exponent = Multiplier.of(real, limit=math.inf)
    return int(factor), int(exponent)


def _float_weight(distance: Value, slope: Value) -> Value:
    return maths.exp_nonpositive((distance.astype(slope.dtype) * -slope).astype(FLOAT32))


def apply(
    x: Tensor, *numbers: Tensor, axis: int, method: str, log: bool, dtype: DType | None = None
) -> Tensor:
    """`numbers` are scalars that hold the `parameters`. Tables of constants are folded."""
    expect(x.dtype in (INT8, UINT8), f"it needs int8 or uint8, but got {x.dtype}")
    axis, out = x.axis(axis), like(x, dtype)

    def table(function: Callable[..., Value], *scalars: Tensor, dtype: DType = INT32) -> Table:
        entries = elementwise(function, iota(ENTRIES), *scalars, dtype=dtype)
        if not current().target.has("avx512vbmi") or at_most(x.size, 4 * ENTRIES):
            return Table(entries, None)
        shifts, planes = iota(4, 0, 8).unsqueeze(1), empty(UINT8, (4, ENTRIES))
        elementwise(lambda e, s: e >> s.astype(INT32), entries.view(INT32), shifts, into=planes)
        return Table(entries, planes)

    keywords: dict[str, Any] = {"works_in": INT32, "cost": _COST}
    if method == "table":
        keywords["weights"] = table(_float_weight, numbers[0], dtype=FLOAT32)
        kernel = kernels.table_log_softmax if log else kernels.table_softmax
        over_rows(kernel, [axis], source(x), *numbers[not log :], result(out), **keywords)
        return out
    keywords["weights"] = table(kernels.fixed_weight, *numbers)
    keywords["total_dtype"] = INT32 if at_most(x.shape[axis], _SHORT) else INT64
    if log:
        keywords["exponents"] = table(kernels.fixed_exponent, *numbers)
    fixed = kernels.fixed_log_softmax if log else kernels.fixed_softmax
    over_rows(fixed, [axis], source(x), result(out), **keywords)
    return out


def quantized_softmax(
    x: Tensor,
    input_scale: float,
    *,
    log: bool = False,
    axis: int = -1,
    beta: float = 1.0,
    method: str,
    output_scale: float,
    output_zero_point: int,
    dtype: DType | None = None,
) -> Tensor:
    """Softmax or, with `log`, LogSoftmax. The output's `dtype` may also be int16."""
    settings = input_scale, beta, method, output_scale, output_zero_point
    numbers = map(known.constant, parameters(dtype or x.dtype, *settings, log=log))
    return apply(x, *numbers, axis=axis, method=method, log=log, dtype=dtype)
