"""Random operators. NumPy draws the numbers; what is made of them is compiled.

A node with a seed starts from it in each session, and goes on from there with each run.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from lanewise.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType, from_onnx
from lanewise.errors import LimitError
from lanewise.graph import known
from lanewise.graph.compute import cast, elementwise, reshape
from lanewise.graph.dims import LARGEST_SIZE, Size, product
from lanewise.graph.tensor import Tensor
from lanewise.jit import fma, where
from lanewise.ops.checks import expect, floating
from lanewise.ops.host import in_each_run
from lanewise.ops.registry import operator

_process_seed: np.random.SeedSequence | None = None


def set_seed(seed: int) -> None:
    """Make the random nodes without a seed repeatable, in sessions that first run after this."""
    global _process_seed
    _process_seed = np.random.SeedSequence(seed % 2**64)


def _generator(seed: float | None) -> np.random.Generator:
    if seed is not None:
        return np.random.default_rng(np.float64(seed).view(np.uint64))
    return np.random.default_rng(_process_seed and _process_seed.spawn(1)[0])


def _drawn(draw: Callable[[int], Array], shape: Sequence[Size]) -> Tensor:
    expect(all(size >= 0 for size in shape), f"the shape {list(shape)} has a negative dimension")
    count = product(list(shape))
    if isinstance(count, int) and count > LARGEST_SIZE:
        raise LimitError(f"a tensor of shape {list(shape)} does not fit in memory")
    (flat,) = in_each_run(lambda n: [draw(n.item())], known.from_sizes(count))
    return reshape(flat, shape)


def _scaled(
    method: str, shape: Sequence[Size], dtype: DType, scale: float, shift: float, seed: float | None
) -> Tensor:
    expect(dtype.is_float, f"dtype must be a floating-point type, but it is {dtype}")
    draw = getattr(_generator(seed), method)
    standard = _drawn(lambda count: draw(count, dtype.compute.numpy), shape)
    return elementwise(lambda x: fma(x, scale, shift), standard, dtype=dtype)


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
    return _scaled("standard_normal", like.shape if like else shape, chosen, scale, mean, seed)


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
    return _scaled("random", like.shape if like else shape, chosen, high - low, low, seed)


@operator("Bernoulli", pure=False)
def bernoulli(chances: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    chosen = from_onnx(dtype) if dtype else floating(chances)
    uniform = _drawn(_generator(seed).random, chances.shape)
    return elementwise(lambda u, p: u < p, uniform, cast(chances, FLOAT64), dtype=chosen)


@operator("Multinomial", pure=False)
def multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    chosen, generator = from_onnx(dtype), _generator(seed)
    floating(logits)
    expect(logits.rank == 2 and logits.shape[1] > 0, f"it needs [batch, classes], but got {logits}")
    expect(chosen in (INT32, INT64), f"dtype must be int32 or int64, but it is {chosen}")
    expect(0 <= sample_size < 2**31, f"sample_size cannot be {sample_size}")

    def sample(rows: Array) -> list[Array]:
        picks = np.empty((len(rows), sample_size), chosen.numpy)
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
    # The generator of the standard's own examples, so that a seed gives their masks.
    generator = _generator(None) if seed is None else np.random.RandomState(seed % 2**32)
    kept = _drawn(lambda count: generator.random(count) >= share, x.shape)
    return elementwise(lambda v, k: where(k, v / (1 - share), 0), x, kept, dtype=floating(x)), kept
