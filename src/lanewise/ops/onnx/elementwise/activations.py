"""Activations. Each is a function of kernel values, which recurrent cells use too."""

import math
from collections.abc import Callable

from lanewise.dtypes import FLOAT64
from lanewise.errors import quote
from lanewise.graph.compute import elementwise
from lanewise.graph.tensor import Tensor
from lanewise.jit import Number, Value, clamp, fma, maths, maximum, minimum, where
from lanewise.ops.checks import expect, floating, numeric
from lanewise.ops.onnx.elementwise.functions import unary
from lanewise.ops.registry import operator


def relu_of(x: Value) -> Value:
    return maximum(x, 0)


def leaky_relu_of(x: Value, alpha: Number) -> Value:
    return where(x < 0, x * alpha, x)


def thresholded_relu_of(x: Value, alpha: float) -> Value:
    return where(x > alpha, x, 0)


def elu_of(x: Value, alpha: float) -> Value:
    return where(x < 0, alpha * maths.expm1(x), x)


def hard_sigmoid_of(x: Value, alpha: float, beta: float) -> Value:
    return clamp(fma(x, alpha, beta), 0, 1)


def softsign_of(x: Value) -> Value:
    return x / (abs(x) + 1)


def swish_of(x: Value, alpha: float = 1.0) -> Value:
    return x * maths.sigmoid(x * alpha)


def gelu_of(x: Value) -> Value:
    half = x * 0.5
    return fma(half, maths.erf(x * math.sqrt(0.5)), half)


def tanh_gelu_of(x: Value) -> Value:
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 = sigmoid(2u)
    return x * maths.sigmoid(x * fma(x * x, scale * 0.044715, scale))


def _mish_of(x: Value) -> Value:
    # tanh(log(1 + e)) = n / (n + 2) with n = e (e + 2), which has rounded to 1 long before 20.
    e = maths.exp(minimum(x, 20))
    return x * (e * (e + 2) / fma(e, e + 2, 2))


sigmoid = unary("Sigmoid", maths.sigmoid)
softplus = unary("Softplus", maths.softplus)
softsign = unary("Softsign", softsign_of)
mish = unary("Mish", _mish_of)
hard_swish = unary("HardSwish", lambda x: x * hard_sigmoid_of(x, 1 / 6, 0.5))


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return elementwise(relu_of, x, dtype=numeric(x))


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return elementwise(lambda v: leaky_relu_of(v, alpha), x, dtype=floating(x))


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return elementwise(leaky_relu_of, x, slope.broadcast_to(x.shape), dtype=numeric(x, slope))


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise(lambda v: thresholded_relu_of(v, alpha), x, dtype=floating(x))


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise(lambda v: elu_of(v, alpha), x, dtype=floating(x))


@operator("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return elementwise(lambda v: gamma * elu_of(v, alpha), x, dtype=floating(x))


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise(
        lambda v: where(v < 0, alpha * maths.expm1(v / alpha), v), x, dtype=floating(x)
    )


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return elementwise(lambda v: hard_sigmoid_of(v, alpha, beta), x, dtype=floating(x))


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise(lambda v: swish_of(v, alpha), x, dtype=floating(x))


def _gelu_function(approximate: str) -> Callable[[Value], Value]:
    expect(approximate in ("none", "tanh"), f"approximate cannot be {quote(approximate)}")
    return gelu_of if approximate == "none" else tanh_gelu_of


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return elementwise(_gelu_function(approximate), x, dtype=floating(x))


def _gated(activation: Callable[[Value], Value], gate: Tensor, x: Tensor) -> Tensor:
    expect(gate.shape == x.shape, f"{gate} and {x} must have the same shape")
    return elementwise(lambda g, v: activation(g) * v, gate, x, dtype=floating(gate, x))


@operator("GeGLU")
def geglu(gate: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return _gated(_gelu_function(approximate), gate, x)


@operator("SwiGLU")
def swiglu(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _gated(lambda g: swish_of(g, alpha), gate, x)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    def shrunk(v: Value) -> Value:
        v = v if v.dtype.is_float else v.astype(FLOAT64)
        return where(v < -lambd, v + bias, where(v > lambd, v - bias, 0))

    return elementwise(shrunk, x, dtype=numeric(x))
