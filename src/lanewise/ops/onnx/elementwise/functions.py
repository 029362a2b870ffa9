"""The elementary functions of one floating-point tensor."""

from collections.abc import Callable

from lanewise.graph.compute import elementwise
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, maths, trigonometry
from lanewise.ops.checks import floating
from lanewise.ops.registry import operator


def unary(name: str, function: Callable[[Value], Value]) -> Callable[[Tensor], Tensor]:
    """Register the operator that applies `function` to each floating-point element."""

    @operator(name)
    def lower(x: Tensor) -> Tensor:
        return elementwise(function, x, dtype=floating(x))

    return lower


reciprocal = unary("Reciprocal", lambda x: 1 / x)
sqrt = unary("Sqrt", maths.sqrt)
floor = unary("Floor", maths.floor)
ceil = unary("Ceil", maths.ceil)
rint = unary("Round", maths.rint)
exp = unary("Exp", maths.exp)
expm1 = unary("Expm1", maths.expm1)
log = unary("Log", maths.log)
log1p = unary("Log1p", maths.log1p)
erf = unary("Erf", maths.erf)
sin = unary("Sin", trigonometry.sin)
cos = unary("Cos", trigonometry.cos)
tan = unary("Tan", trigonometry.tan)
asin = unary("Asin", trigonometry.asin)
acos = unary("Acos", trigonometry.acos)
atan = unary("Atan", trigonometry.atan)
sinh = unary("Sinh", trigonometry.sinh)
cosh = unary("Cosh", trigonometry.cosh)
tanh = unary("Tanh", maths.tanh)
asinh = unary("Asinh", trigonometry.asinh)
acosh = unary("Acosh", trigonometry.acosh)
atanh = unary("Atanh", trigonometry.atanh)
