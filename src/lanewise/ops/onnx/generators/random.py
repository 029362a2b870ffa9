"""Random operators. NumPy draws a key for each run, which kernels expand.

A node with a seed starts from it in each session, and goes on from there with each run.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from lanewise.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    Array,
    DType,
    from_onnx,
    integer,
)
from lanewise.graph import known, randomness
from lanewise.graph.compute import cast, elementwise, iota, reshape
from lanewise.graph.dims import Size, product
from lanewise.graph.plan import current
from lanewise.graph.tensor import Tensor
from lanewise.jit import Value, fma, maths, trigonometry, where
from lanewise.model.limits import check_memory
from lanewise.ops.checks import expect, floating
from lanewise.ops.host import in_each_run
from lanewise.ops.onnx.movement.shapes import shape_of
from lanewise.ops.registry import operator


def _mixed(bits: Value) -> Value:
    """The output function of SplitMix64."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _uniform(bits: Value, dtype: DType) -> Value:
    """From 0 to below 1, out of the highest of 64 random bits."""
    count = dtype.mantissa_bits + 1
    return (bits >> (64 - count)).astype(integer(dtype.bits)).astype(dtype) * 2.0**-count


def _normal(bits: Value, dtype: DType) -> Value:
    """By the Box-Muller transform."""
    other = bits << 32 if dtype is FLOAT32 else _mixed(bits)
    radius = maths.sqrt(-2 * maths.log(1 - _uniform(bits, dtype)))
    return radius * trigonometry.cos(2 * math.pi * _uniform(other, dtype))


def _random_bits(shape: Sequence[Size], seed: float | None) -> Tensor:
    """A uint64 for each element, from its position and a key that each run draws."""
    expect(all(size >= 0 for size in shape), f"the shape {list(shape)} has a negative dimension")
    (key,) = known.on_host(randomness.RandomKeys(seed))

    def bits(start: Value, position: Value) -> Value:
        return _mixed(start + position.astype(UINT64) * 0x9E3779B97F4A7C15)

    return elementwise(bits, key, reshape(iota(product(list(shape))), shape))


def _scaled(
    standard: Callable[[Value, DType], Value],
    bits: Tensor,
    dtype: DType,
    scale: float,
    shift: float,
) -> Tensor:
    expect(dtype.is_float, f"dtype must be a floating-point type, but it is {dtype}")
    return elementwise(lambda b: fma(standard(b, dtype.compute), scale, shift), bits, dtype=dtype)


@operator("RandomNormal", "RandomNormalLike", pure=False)
def random_normal(
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    chosen = from_onnx(dtype) if dtype else like.dtype if like else FLOAT32
    return _scaled(_normal, _random_bits(like.shape if like else shape, seed), chosen, scale, mean)


@operator("RandomUniform", "RandomUniformLike", pure=False)
def random_uniform(
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    chosen = from_onnx(dtype) if dtype else like.dtype if like else FLOAT32
    bits = _random_bits(like.shape if like else shape, seed)
    return _scaled(_uniform, bits, chosen, high - low, low)


@operator("Bernoulli", pure=False)
def bernoulli(chances: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    chosen = from_onnx(dtype) if dtype else floating(chances)
    bits, chances = _random_bits(chances.shape, seed), cast(chances, FLOAT64)
    return elementwise(lambda b, p: _uniform(b, FLOAT64) < p, bits, chances, dtype=chosen)


@operator("Multinomial", pure=False)
def multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    chosen = from_onnx(dtype)
    floating(logits)
    expect(logits.rank == 2 and logits.shape[1] > 0, f"it needs [batch, classes], but got {logits}")
    expect(chosen in (INT32, INT64), f"dtype must be int32 or int64, but it is {chosen}")
    expect(0 <= sample_size < 2**31, f"sample_size cannot be {sample_size}")

    allowance = current().allowance

    def sample(rows: Array) -> list[Array]:
        check_memory((len(rows) + 2) * sample_size * 8, allowance)
        picks, generator = (
            np.empty((len(rows), sample_size), chosen.numpy),
            randomness.generator(seed),
        )
        for row, into in zip(rows, picks, strict=True):
            expect(math.isfinite(row.max()), f"the largest logit of a row is {row.max()}")
            weights = np.exp(row - row.max())
            into[:] = generator.choice(len(row), sample_size, p=weights / weights.sum())
        return [picks]

    return in_each_run(sample, cast(logits, FLOAT64))[0]


@operator("Dropout", pure=False)
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    mask_like_data: bool = False,
) -> tuple[Tensor, Tensor]:
    """Before opset 10, the mask had the data's dtype."""
    training = training_mode is not None and known.scalar(training_mode, "training_mode")
    share = 0 if not training else 0.5 if ratio is None else float(known.scalar(ratio, "ratio"))
    expect(0 <= share < 1, f"ratio must be from 0 to below 1, but it is {share}")
    if not share:
        return x, known.constant(1, x.dtype if mask_like_data else BOOL).broadcast_to(x.shape)

    def mask(shape: Array) -> list[Array]:
        # The generator of the standard's own examples, so that a seed gives their masks.
        return [randomness.generator(seed, legacy=True).random(shape) >= share]

    (kept,) = in_each_run(mask, shape_of(x))
    return elementwise(lambda v, k: where(k, v / (1 - share), 0), x, kept, dtype=floating(x)), kept
