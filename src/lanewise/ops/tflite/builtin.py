"""What all builtins share: tensors that know their quantization, and the way to register one."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.errors import InvalidModelError
from lanewise.graph.tensor import Tensor
from lanewise.model.tensor_spec import TensorSpec
from lanewise.ops import registry
from lanewise.ops.registry import Lowering


@dataclass(frozen=True, eq=False, repr=False)
class Stored(Tensor):
    """A builtin's input. Views of it are plain tensors."""

    q: TensorSpec = TensorSpec("float32")  # noqa: RUF009


def stored(x: Tensor, declared: TensorSpec) -> Stored:
    if declared.dtype == "resource" or x.dtype is not declared.type:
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
            takes: tuple[TensorSpec | None, ...],
            gives: tuple[TensorSpec, ...],
            **options: Any,
        ) -> tuple[Tensor, ...]:
            if not gives:
                raise InvalidModelError("it has no output")
            arguments = [x and d and stored(x, d) for x, d in zip(inputs, takes, strict=True)]
            extra = {k: v for k, v in (("out", gives[0]), ("outs", gives)) if k in parameters}
            # What extreme scales lead to is checked where it is used.
            with np.errstate(all="ignore"):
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


def custom(name: str) -> Callable[[Lowering], Lowering]:
    """The same for a custom operator."""
    return builtin(f'CUSTOM "{name}"')


def onnx(name: str, *inputs: Any, **attributes: Any) -> Tensor:
    """The first output of an ONNX operator."""
    found = registry.find(name)
    made = found.lower(*inputs, **attributes, **({"outputs": 1} if found.counts_outputs else {}))
    result: Tensor = made[0] if isinstance(made, tuple) else made
    return result
