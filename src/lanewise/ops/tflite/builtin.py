"""What all builtins share: tensors that know their quantization, and the way to register one."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lanewise.dtypes import BY_NAME, INT8, INT16, UINT8, Array, DType
from lanewise.errors import InvalidModelError
from lanewise.graph.dims import Size
from lanewise.graph.tensor import Tensor
from lanewise.ops import registry
from lanewise.ops.registry import Lowering


class Declared(NamedTuple):
    """A tensor as the file describes it. Element q stands for scale * (q - zero point)."""

    dtype: str
    shape: tuple[int, ...] = ()
    scales: tuple[float, ...] = ()  # one, or one for each position along `axis`
    zero_points: tuple[int, ...] = (0,)
    axis: int = 0

    @property
    def type(self) -> DType:
        return BY_NAME[self.dtype]

    @property
    def is_quantized(self) -> bool:
        return bool(self.scales) and self.type in (INT8, UINT8, INT16)

    @property
    def scale(self) -> float:
        if len(self.scales) != 1 or not 0 < self.scales[0] < math.inf:
            raise InvalidModelError(
                f"{self.dtype}{list(self.shape)} needs one positive scale, "
                f"but has {list(self.scales[:4])}"
            )
        return self.scales[0]

    @property
    def zero(self) -> int:
        zero, dtype = self.zero_points[0], self.type
        if len(set(self.zero_points)) > 1 or not dtype.lowest <= zero <= dtype.largest:
            raise InvalidModelError(
                f"{self.dtype}{list(self.shape)} needs one zero point in its range, "
                f"but has {list(self.zero_points[:4])}"
            )
        return zero

    def channel_scales(self, channels: Size) -> Array:
        """One scale, or one for each channel, as float64."""
        scales = np.array(self.scales)
        if len(scales) not in (1, channels) or not np.all((scales >= 0) & np.isfinite(scales)):
            raise InvalidModelError(
                f"{self.dtype}{list(self.shape)} needs 1 or {channels} scales, none negative, "
                f"but has {len(scales)}: {list(self.scales[:4])}"
            )
        return scales


@dataclass(frozen=True, eq=False, repr=False)
class Stored(Tensor):
    """A builtin's input. Views of it are plain tensors."""

    q: Declared = Declared("float32")  # noqa: RUF009


def stored(x: Tensor, declared: Declared) -> Stored:
    if x.dtype.name != declared.dtype:
        raise InvalidModelError(f"{x} is declared as {declared.dtype}")
    return Stored(x.buffer, x.dtype, x.shape, x.strides, x.offset, declared)


def builtin(*names: str) -> Callable[[Lowering], Lowering]:
    """Register a function of `Stored` inputs, with the file's options as keywords.

    It may ask for the keywords `out` (how its first output is declared) and `outs` (all of them).
    """

    def register(function: Lowering) -> Lowering:
        parameters = inspect.signature(function).parameters

        def lower(
            *inputs: Tensor | None,
            takes: tuple[Declared | None, ...],
            gives: tuple[Declared, ...],
            **options: Any,
        ) -> tuple[Tensor, ...]:
            arguments = [x and d and stored(x, d) for x, d in zip(inputs, takes, strict=True)]
            extra = {k: v for k, v in (("out", gives[0]), ("outs", gives)) if k in parameters}
            with np.errstate(
                all="ignore"
            ):  # what extreme scales lead to is checked where it is used
                made = function(*arguments, **options, **extra)
            results = made if isinstance(made, tuple) else (made,)
            for result, declared in zip(results, gives, strict=False):
                stored(result, declared)
            return tuple(result.restride(result.shape, result.strides) for result in results)

        shown = [p for name, p in parameters.items() if name not in ("out", "outs")]
        shown += [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in ("takes", "gives")]
        functools.update_wrapper(lower, function)
        lower.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
        registry.operator(*(f"tflite.{name}" for name in names))(lower)
        return function

    return register


def onnx(name: str, *inputs: Any, **attributes: Any) -> Tensor:
    """The first output of an ONNX operator."""
    found = registry.find(name)
    made = found.lower(*inputs, **attributes, **({"outputs": 1} if found.counts_outputs else {}))
    result: Tensor = made[0] if isinstance(made, tuple) else made
    return result
