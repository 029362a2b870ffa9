"""Whole models, through onnxruntime's interface."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.dtypes import Array
from lanewise.errors import InvalidInputError, quote
from lanewise.formats import files
from lanewise.graph.model import Graph, Port
from lanewise.ops import registry
from lanewise.runtime.function import as_native
from lanewise.runtime.runner import Resources, Runner
from lanewise.runtime.settings import Settings


@dataclass
class SessionOptions:
    intra_op_num_threads: int = 0
    memory_limit: int = 0


def _checked(port: Port, value: Any) -> Array:
    assert port.dtype is not None
    name = f"input {quote(port.name)}"
    array = np.asarray(value, port.dtype.numpy if isinstance(value, list) else None)
    if array.dtype.name != port.dtype.name:
        raise InvalidInputError(f"{name} must be {port.dtype}, but it is {array.dtype.name}")
    if port.shape is not None:
        fixed = (
            n == size or not isinstance(n, int)
            for n, size in zip(port.shape, array.shape, strict=False)
        )
        if len(port.shape) != array.ndim or not all(fixed):
            raise InvalidInputError(
                f"{name} must have rank {len(port.shape)} and shape {list(port.shape)}, "
                f"but it has rank {array.ndim} and shape {list(array.shape)}"
            )
    return np.require(as_native(array), requirements="C")


def _prepare(ports: Sequence[Port], values: Sequence[Any]) -> list[Array]:
    return [_checked(port, value) for port, value in zip(ports, values, strict=True)]


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: files.ModelSource,
        sess_options: SessionOptions | None = None,
        providers: object = None,
    ) -> None:
        options = sess_options or SessionOptions()
        self._model = files.load(path_or_bytes)
        registry.check(self._model.graph)
        settings = Settings(options.intra_op_num_threads, options.memory_limit)
        self._resources = Resources(self._model.constants, settings)
        self._runners: dict[object, Runner] = {}

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        key = (*(output_names or ()), None, *input_feed)
        runner = self._runners.get(key)
        if runner is None:
            runner = self._runners[key] = self._new_runner(output_names, list(input_feed))
        return runner.run(*input_feed.values())

    def _new_runner(self, output_names: Sequence[str] | None, fed: Sequence[str]) -> Runner:
        graph = self._model.graph
        ports = {port.name: port for port in (*graph.inputs, *self._model.overridable)}
        if unknown := [name for name in fed if name not in ports]:
            raise InvalidInputError(f"the model has no input {quote(unknown[0])}")
        if missing := [port.name for port in graph.inputs if port.name not in fed]:
            raise InvalidInputError(f"input {quote(missing[0])} is missing")
        inputs = tuple(ports[name] for name in fed)
        outputs = tuple(map(Port, output_names)) if output_names else graph.outputs
        prepare = functools.partial(_prepare, inputs)
        return Runner(Graph(inputs, outputs, graph.nodes), self._resources, prepare)
