"""Functions that are compiled once, however many kernels call them."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, ParamSpec

from lanewise.dtypes import DType
from lanewise.jit.foreign import invoke, parameter
from lanewise.jit.module import Source, current, target, tracing
from lanewise.jit.targets import Target
from lanewise.jit.values import Value, type_text

Arguments = ParamSpec("Arguments")


class _Scalar(NamedTuple):
    dtype: DType


class _Record(NamedTuple):
    """A tuple, list or dataclass, by the parts that it is made of."""

    kind: Any
    parts: tuple[Any, ...]


def _form(thing: Any, scalars: list[Value]) -> Any:
    """`thing` without its run-time values, which are added to `scalars`."""
    if isinstance(thing, Value):
        assert thing.lanes == 1
        scalars.append(thing)
        return _Scalar(thing.dtype)
    if dataclasses.is_dataclass(thing) and not isinstance(thing, DType):
        parts = [getattr(thing, field.name) for field in dataclasses.fields(thing)]
    elif isinstance(thing, tuple | list):
        parts = list(thing)
    else:
        return thing
    return _Record(type(thing), tuple(_form(part, scalars) for part in parts))


def _filled(form: Any, scalars: Iterator[Value]) -> Any:
    if not isinstance(form, _Record):
        return next(scalars) if isinstance(form, _Scalar) else form
    parts = [_filled(part, scalars) for part in form.parts]
    return form.kind(parts) if form.kind in (tuple, list) else form.kind(*parts)


@functools.lru_cache(256)
def _traced(
    function: Callable[..., None], form: _Record, dtypes: tuple[DType, ...], on: Target
) -> Source:
    listed = ", ".join(f"{type_text(dtype)} %p{n}" for n, dtype in enumerate(dtypes))
    with tracing(on, "shared") as module, module.define(f"void @shared({listed})"):
        function(*_filled(form, (parameter(f"p{n}", dtype) for n, dtype in enumerate(dtypes))))
    source = module.source()
    assert not source.messages
    # Its callers' text, and so their keys in the cache, must change with its own.
    digest = hashlib.sha256(source.text.encode()).hexdigest()[:16]
    name = f"lanewise_{function.__name__.strip('_')}_{digest}"
    return dataclasses.replace(source, entry=name, text=source.text.replace("@shared", f"@{name}"))


def shared(function: Callable[Arguments, None], when: bool = True) -> Callable[Arguments, None]:
    """`function`, compiled apart from the kernel, once for all calls that differ only in values.

    Those are the scalars in its arguments, also inside tuples and dataclasses: `as_value` makes
    one of a number. It may neither fail nor share work. A 32-bit export has it inline.
    """
    if not (when and target().pointer_bits == 64):
        return function

    def call(*arguments: Any, **keywords: Any) -> None:
        assert not keywords
        scalars: list[Value] = []
        form = _form(arguments, scalars)
        source = _traced(function, form, tuple(value.dtype for value in scalars), target())
        current().parts[source.entry] = source
        invoke(source.entry, *scalars)

    return call
