"""A model's inputs: from files, from the command line, or generated."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lanewise.cli import images
from lanewise.dtypes import FLOAT16, STRING, Array, DType
from lanewise.errors import InvalidInputError, LimitError, quote
from lanewise.model.graph import Model, Port
from lanewise.runtime.settings import available_memory
from lanewise.session import feeds

_PLAIN = images.Scaling()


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


def _read(path: Path, port: Port | None, scaling: images.Scaling) -> dict[str, Array]:
    try:
        if path.suffix.lower() in (".npy", ".npz", ".pb") or port is None:
            return _arrays(path)
        return {"": images.read(path, port, scaling)}
    except Exception as error:  # each parser has exceptions of its own
        reason = getattr(error, "strerror", None) or str(error).partition(". ")[0]
        raise InvalidInputError(f"cannot read {quote(path)}: {reason}") from None


def _literal(text: str, port: Port) -> Any:
    """None if `text` is not one."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return np.array(value, object) if port.dtype is STRING else feeds.checked([port], [value])[0]


def _fitted(array: Any, port: Port) -> Any:
    stored = port.dtype and isinstance(array, np.ndarray) and array.dtype == storable(port.dtype)
    return array.astype(port.dtype.numpy, copy=False) if port.dtype and stored else array


def read(model: Model, items: Sequence[str] | None, scaling: images.Scaling = _PLAIN) -> Any:
    """The inputs that `NAME=FILE`, `NAME=VALUE` and `FILE` give."""
    ports = {port.name: port for port in (*model.graph.inputs, *model.overridable)}
    names = ", ".join(quote(port.name) for port in model.graph.inputs) or "none"
    given: dict[str, Any] = {}
    # Items with names go first, so that the others fill the inputs that are left.
    for item in sorted(items or (), key=lambda item: "=" not in item):
        name, _, text = item.partition("=")
        if not (text and name in ports):
            if text and not Path(item).exists():
                raise InvalidInputError(f"the model has no input {quote(name)}; it has {names}")
            name, text = "", item
        port = ports.get(name) or next((p for p in model.graph.inputs if p.name not in given), None)
        value = _literal(text, ports[name]) if name else None
        found = _read(Path(text).expanduser(), port, scaling) if value is None else {name: value}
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
    return given


def _names(port: Port) -> list[tuple[str, ...]]:
    """For each axis, what `--dim` may call it."""
    return [
        () if isinstance(size, int) else (f"{port.name}:{axis}", *filter(None, [size]))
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
            known = ", ".join(dict.fromkeys(quote(names[-1]) for names in axes)) or "none"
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
    given, rng = read(model, items), np.random.default_rng(0)
    sizes = _sizes(model, dimensions or (), given)
    ports = (port for port in model.graph.inputs if port.name not in given)
    made = {port.name: _generated(port, sizes, rng) for port in ports}
    return dict.fromkeys(port.name for port in model.graph.inputs) | given | made
