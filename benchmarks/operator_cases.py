"""The cases of the operator benchmark: every array function, in each of its regimes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """`function(*arguments(), **keywords)`. `content` says how the arrays are filled."""

    function: str
    shape: Shape
    dtype: str = "float32"
    content: str = ""
    keywords: Mapping[str, Any] = field(default_factory=dict)
    updates: int = 0  # for a scatter, along its axis

    @property
    def name(self) -> str:
        settings = [f"{key}={value}".replace(" ", "") for key, value in self.keywords.items()]
        words = [self.function, "x".join(map(str, self.shape)), self.dtype, self.content, *settings]
        words.append(f"updates={self.updates}" if self.updates else "")
        return " ".join(word for word in words if word and word != "float32")

    def _values(self, rng: np.random.Generator, shape: Shape) -> Any:
        if self.dtype == "bfloat16":
            import ml_dtypes  # noqa: F401  # it names the type to NumPy
        if self.dtype in ("int8", "uint8"):
            return rng.integers(0, 256, shape, np.uint8).view(self.dtype)
        values = rng.standard_normal(shape, np.float32)
        if self.function == "reduce_prod":
            values = np.sign(values) if "int" in self.dtype else 1 + values / 1000
        elif "int" in self.dtype:
            values *= 1e6
        if self.content == "ascending":
            values.sort()
        elif self.content == "equal":
            values[:] = 1
        return values.astype(self.dtype, copy=False)

    def arguments(self) -> list[Any]:
        rng = np.random.default_rng(0)
        if self.function == "arange":
            delta = 3 if "int" in self.dtype else 0.25
            return [delta * 4, delta * (4 + self.shape[0]), delta]
        x = self._values(rng, self.shape)
        if not self.updates:
            return [x.T if self.content == "transposed" else x]
        axis = self.keywords.get("axis", 0)
        shape = (*self.shape[:axis], self.updates, *self.shape[axis + 1 :])
        if self.function == "scatter_nd":
            depth = len(self.shape) if self.content == "points" else 1
            indices = rng.integers(0, self.shape[:depth], (self.updates, depth))
            return [x, indices, self._values(rng, (self.updates, *self.shape[depth:]))]
        if self.content in ("repeated", "broadcast"):
            indices = np.broadcast_to(rng.integers(0, len(x), (self.updates, 1)), shape)
            indices = indices if self.content == "broadcast" else indices.copy()
        else:
            indices = rng.integers(0, self.shape[axis], shape)
        return [x, indices, self._values(rng, shape)]


def cases(seed: int) -> Iterator[Case]:
    """Seed 0 gives the sizes as written. Any other moves each size above 10 by up to a fifth."""
    rng = np.random.default_rng(seed)

    def near(size: int) -> int:
        return round(size * rng.uniform(0.8, 1.2)) if seed and size > 10 else size

    def case(function: str, *shape: int, updates: int = 0, **keywords: Any) -> Case:
        dtype, content = keywords.pop("dtype", "float32"), keywords.pop("content", "")
        sizes = tuple(map(near, shape))
        if "k" in keywords:
            is_whole = keywords["k"] == shape[-1]
            keywords["k"] = sizes[-1] if is_whole else near(keywords["k"])
        return Case(function, sizes, dtype, content, keywords, near(updates))

    yield case("log_softmax", 10)
    yield case("log_softmax", 1, 32000)
    yield case("log_softmax", 512, 32000)
    yield case("log_softmax", 4_000_000)
    yield case("log_softmax", 8192, 10)
    yield case("log_softmax", 4096, 100)
    yield case("log_softmax", 1, 16, 128, 128, axis=1)
    yield case("log_softmax", 64, 4096, dtype="float16")
    yield case("log_softmax", 64, 4096, dtype="float64")
    yield case("softmax", 10)
    yield case("softmax", 1536, 128)
    yield case("softmax", 8192, 24)
    yield case("softmax", 8, 128256, beta=0.7)
    yield case("softmax", 2, 150, 64, 64, axis=1)
    yield case("softmax", 64, 4096, dtype="bfloat16")
    yield case("softmax", 600, 500, content="transposed")
    yield case("hardmax", 256, 1000)
    yield case("hardmax", 1, 21, 128, 128, axis=1)
    yield case("logsumexp", 64, 32000, axis=-1)
    yield case("logsumexp", 8192, 20, axis=-1)
    yield case("top_k", 10, k=3)
    yield case("top_k", 150_000, k=40)
    yield case("top_k", 8, 128256, k=5)
    yield case("top_k", 256, 1000, k=1)
    yield case("top_k", 256, 1024, k=50)
    yield case("top_k", 4096, 64, k=8)
    yield case("top_k", 10_000_000, k=100)
    yield case("top_k", 200_000, k=20_000)
    yield case("top_k", 64, 2000, k=2000)
    yield case("top_k", 500_000, k=500_000)
    yield case("top_k", 100_000, k=100_000, dtype="float64")
    yield case("top_k", 150_000, k=40, content="ascending")
    yield case("top_k", 150_000, k=40, content="equal")
    yield case("top_k", 1, 80, 64, 64, k=3, axis=1)
    yield case("top_k", 16, 32000, k=50, dtype="float16")
    yield case("top_k", 64, 5000, k=20, dtype="int64")
    yield case("log_softmax_top_k", 8, 128256, k=5)
    yield case("log_softmax_top_k", 1024, 100, k=5)
    yield case("argmax", 10, axis=0)
    yield case("argmax", 64, 32000, axis=-1)
    yield case("argmax", 8192, 10, axis=-1)
    yield case("argmax", 1, 21, 256, 256, axis=1)
    yield case("argmax", 50_000_000, axis=0)
    yield case("reduce_max", 10)
    yield case("reduce_max", 50_000_000)
    yield case("reduce_max", 2048, 1024, axis=0)
    yield case("reduce_max", 32, 128, 384, axis=1)
    yield case("reduce_max", 8192, 50, axis=-1)
    yield case("reduce_max", 16, 64, 28, 28, axis=(0, 2, 3))
    yield case("reduce_max", 100_000, 3, axis=0)
    yield case("reduce_max", 256, 4096, axis=-1, dtype="float16")
    yield case("reduce_prod", 512, 1000, axis=-1)
    yield case("reduce_prod", 512, 1000, axis=0)
    yield case("reduce_prod", 8192, 12, axis=-1, dtype="int64")
    yield case("arange", 10, dtype="int64")
    yield case("arange", 262_144)
    yield case("arange", 5_000_000, dtype="int64")
    yield case("scatter_elements", 10, updates=5)
    yield case("scatter_elements", 64, 32000, axis=1, updates=50)
    yield case("scatter_elements", 1_000_000, updates=500_000, reduction="add")
    yield case("scatter_elements", 100, updates=1_000_000, reduction="max")
    yield case("scatter_elements", 5000, 64, updates=50_000, reduction="add", content="repeated")
    yield case("scatter_elements", 5000, 64, updates=50_000, reduction="max", content="broadcast")
    yield case("scatter_nd", 1000, 1000, updates=200_000, content="points")
    yield case("scatter_nd", 20_000, 128, updates=5000)
    yield case("scatter_nd", 500, 64, updates=100_000, reduction="add")
    yield case("quantized_softmax", 256, 1000, dtype="uint8", input_scale=0.1)
    yield case("quantized_softmax", 4096, 12, dtype="int8", input_scale=0.1, method="fixed_point")
    yield case("quantized_log_softmax", 8, 32000, dtype="int8", input_scale=0.1)
    yield case(
        "quantized_log_softmax", 256, 1000, dtype="int8", input_scale=0.1, method="fixed_point"
    )
