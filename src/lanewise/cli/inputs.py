"""A model's inputs: from files, from the command line, or generated."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lanewise.cli import images, quantization, tables
from lanewise.dtypes import FLOAT16, STRING, Array, DType
from lanewise.errors import InvalidInputError, LanewiseError, LimitError, listed, quote
from lanewise.model.graph import Model, Port
from lanewise.runtime.settings import available_memory
from lanewise.session import feeds

_PLAIN = images.Preparation()
_ARRAY_SUFFIXES = ".npy", ".npz", ".pb"


class _Samples(list[Array]):
    """Images or rows for one input, each for a run of its own."""


def storable(dtype: DType) -> np.dtype[Any]:
    """What holds values of `dtype` in NumPy's files, which lack bfloat16 and the smaller types."""
    return (dtype if dtype is FLOAT16 else dtype.compute).numpy


def _arrays(path: Path) -> dict[str, Array]:
    """A file's arrays, each by the name that it has there."""
    if path.suffix.lower() == ".pb":
        import onnx  # slow to import

        tensor = onnx.load_tensor(path, "protobuf")
        if tensor.external_data:
            raise ValueError("its data is in another file")
        return {tensor.name: onnx.numpy_helper.to_array(tensor)}
    with path.open("rb") as file:
        content = np.load(file)
        return {"": content} if isinstance(content, np.ndarray) else dict(content)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each parser has exceptions of its own
        brief = str(error) if isinstance(error, LanewiseError) else str(error).partition(". ")[0]
        reason = getattr(error, "strerror", None) or " ".join(brief.split())[:600]
        raise InvalidInputError(f"cannot read {quote(path)}: {reason}") from None


def _literal(text: str, port: Port) -> Any:
    """None if `text` is not one."""
    try:
        value = json.loads(text)
        if isinstance(value, dict) and port.key_dtype and port.key_dtype.is_integer:
            return {int(key): item for key, item in value.items()}
    except ValueError:
        return None
    if port.key_dtype:
        return value
    return np.array(value, object) if port.dtype is STRING else feeds.checked([port], [value])[0]


def _fitted(array: Any, port: Port) -> Any:
    stored = port.dtype and isinstance(array, np.ndarray) and array.dtype == storable(port.dtype)
    return array.astype(port.dtype.numpy, copy=False) if port.dtype and stored else array


def _takes_one_sample(port: Port) -> bool:
    return (port.shape or ())[:1] == (1,)


def _batched(pictures: list[Array], port: Port) -> Array | _Samples:
    if len(pictures) == 1:
        return pictures[0]
    are_alike = len({picture.shape for picture in pictures}) == 1
    if are_alike and images.has_batch_axis(port) and not _takes_one_sample(port):
        return np.concatenate(pictures)
    return _Samples(pictures)


def _from_table(
    path: Path, model: Model, ports: Sequence[Port], columns: Sequence[str]
) -> dict[str, Any]:
    if not ports:
        raise InvalidInputError("every input is already given")
    arrays = tables.read(path, ports, columns, (model.strings or {}).values())
    if any(map(_takes_one_sample, ports)):
        return {name: _Samples(array[:, None]) for name, array in arrays.items()}
    return arrays


def _runs(given: Mapping[str, Any]) -> list[dict[str, Any]]:
    samples = {name: value for name, value in given.items() if isinstance(value, _Samples)}
    if len(counts := set(map(len, samples.values()))) > 1:
        has = " and ".join(f"{quote(name)} has {len(value)}" for name, value in samples.items())
        raise InvalidInputError(f"the inputs differ in their number of samples: {has}")
    return [
        {**given, **{name: value[n] for name, value in samples.items()}}
        for n in range(max(counts, default=1))
    ]


def read(
    model: Model,
    items: Sequence[str] | None,
    preparation: images.Preparation = _PLAIN,
    columns: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """The inputs that `NAME=FILE`, `NAME=VALUE` and `FILE` give, for each run that they need."""
    ports = {port.name: port for port in (*model.graph.inputs, *model.overridable)}
    names = listed([port.name for port in model.graph.inputs])
    given: dict[str, Any] = {}
    pictures: dict[Port, list[Array]] = {}
    # Items with names go first, so that the others fill the inputs that are left.
    for item in sorted(items or (), key=lambda item: "=" not in item):
        name, _, text = item.partition("=")
        if not (text and name in ports):
            if text and not Path(item).exists():
                raise InvalidInputError(f"the model has no input {quote(name)}; it has {names}")
            name, text = "", item
        free = [ports[name]] if name else [p for p in model.graph.inputs if p.name not in given]
        port, path = next(iter(free), None), Path(text).expanduser()
        if (value := _literal(text, ports[name]) if name else None) is not None:
            found = {name: value}
        elif path.suffix.lower() in tables.SUFFIXES:
            with _reading(path):
                found = _from_table(path, model, free, columns)
        elif path.suffix.lower() in _ARRAY_SUFFIXES:
            with _reading(path):
                found = _arrays(path)
        else:
            # Once every input has something, more images join the one input that has images.
            if not (port := port or (next(iter(pictures)) if len(pictures) == 1 else None)):
                raise InvalidInputError(
                    f"no input is left for {quote(text)}; the model has {names}"
                )
            with _reading(path):
                picture = images.read(path, port, preparation, quantization.of(model, port.name))
            pictures.setdefault(port, []).append(picture)
            found = {port.name: picture}
            if len(pictures[port]) > 1:
                continue
        if name and name in found:
            found = {name: found[name]}
        elif port and len(found) == 1 and (name or not found.keys() <= ports.keys()):
            found = {port.name: next(iter(found.values()))}
        elif name or not found.keys() <= ports.keys():
            held = ", ".join(quote(key) if key else "one array" for key in found) or "nothing"
            raise InvalidInputError(
                f"{quote(text)} holds {held}, which fits no free input; the model has {names}"
            )
        if twice := found.keys() & given.keys():
            raise InvalidInputError(f"input {quote(min(twice))} is given twice")
        given |= {name: _fitted(value, ports[name]) for name, value in found.items()}
    return _runs(given | {port.name: _batched(some, port) for port, some in pictures.items()})


def _names(port: Port) -> list[tuple[str, ...]]:
    """For each axis, what `--dim` may call it."""
    return [
        () if isinstance(size, int) else tuple(port.axis_names(axis))
        for axis, size in enumerate(port.shape or ())
    ]


def _sizes(model: Model, dimensions: Sequence[str], given: Mapping[str, Any]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    axes = [names for port in model.graph.inputs for names in _names(port) if names]
    for port in (port for port in model.graph.inputs if port.name in given):
        pairs = zip(_names(port), np.shape(given[port.name]), strict=False)
        sizes |= {names[-1]: size for names, size in pairs if names}
    for item in dimensions:
        name, _, size = item.rpartition("=")
        if not size.isdecimal() or not any(name in names for names in axes):
            known = listed(dict.fromkeys(names[-1] for names in axes))
            raise InvalidInputError(
                f"--dim takes NAME=SIZE, but got {quote(item)}; the model's names are {known}"
            )
        sizes[name] = int(size)
    return sizes


def _generated(port: Port, sizes: Mapping[str, int], rng: np.random.Generator) -> Array:
    if port.dtype is None or port.shape is None or "sequence" in port.containers:
        raise InvalidInputError(f"input {quote(port.name)} is not a tensor of known rank: give it")
    shape = [
        size if isinstance(size, int) else next((sizes[n] for n in names if n in sizes), default)
        for axis, (size, names) in enumerate(zip(port.shape, _names(port), strict=True))
        for default in [1 if axis == 0 or "batch" in str(size).lower() else 32]
    ]
    if math.prod(shape) * 8 > available_memory():
        raise LimitError(f"input {quote(port.name)} of the shape {shape} does not fit in memory")
    if port.dtype is STRING:
        return np.full(shape, "text", object)
    if port.dtype.is_float or (port.dtype.is_integer and port.dtype.bits <= 16):
        low, high = (0, 1) if port.dtype.is_float else (port.dtype.lowest, port.dtype.largest)
        return rng.uniform(low, high, shape).astype(port.dtype.numpy)
    return np.ones(shape, port.dtype.numpy)  # valid as nearly any index, length or mask


def complete(model: Model, items: Sequence[str] | None, dimensions: Sequence[str] | None) -> Any:
    """The given inputs, and generated ones for the rest, in the model's order."""
    given, rng = read(model, items)[0], np.random.default_rng(0)
    sizes = _sizes(model, dimensions or (), given)
    ports = (port for port in model.graph.inputs if port.name not in given)
    made = {port.name: _generated(port, sizes, rng) for port in ports}
    return dict.fromkeys(port.name for port in model.graph.inputs) | given | made
