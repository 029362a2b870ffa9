"""Describes a model's outputs, with what the model leaves out of their types and shapes."""

import contextlib
import functools
from pathlib import Path

from lanewise import cache
from lanewise.errors import LanewiseError
from lanewise.formats import files
from lanewise.formats.external import file_version
from lanewise.model.graph import Model, Port
from lanewise.session.values import NodeArg


def _is_complete(port: Port) -> bool:
    sizes = (None,) if port.shape is None else port.shape
    return port.dtype is not None and all(isinstance(size, int) for size in sizes)


class Outputs:
    """Most callers only want names, so nothing is inferred until a type or shape is read."""

    def __init__(self, model: Model, source: Path | bytes) -> None:
        self._model, self._source = model, source
        self._version = self._current_version()

    def described(self) -> list[NodeArg]:
        return [
            NodeArg.of(port)
            if _is_complete(port) or "format" in self._model.metadata
            else NodeArg.deferred(port.name, functools.partial(self._port, position))
            for position, port in enumerate(self._model.graph.outputs)
        ]

    def _port(self, position: int) -> Port:
        return self._completed[position]

    def _current_version(self) -> object:
        """None if the file is gone, or is a pipe."""
        if isinstance(self._source, bytes):
            return "unchanging"
        with contextlib.suppress(OSError):
            return file_version(self._source) if self._source.is_file() else None
        return None

    @functools.cached_property
    def _completed(self) -> list[Port]:
        """As declared, if the model cannot be read again or the inference fails."""
        from lanewise.formats.onnx import inferred  # slow to import

        graph = self._model.graph
        key = self._model.key and cache.digest("outputs", self._model.key, repr(graph.inputs))
        with contextlib.suppress(LanewiseError):
            found = cache.read(key) if key else None
            if not found and self._version and self._version == self._current_version():
                found = inferred.infer(files.content_of(self._source)[0], graph.inputs)
                if found and key:
                    cache.write(key, found)
            if found:
                return inferred.completed(graph.outputs, found)
        return list(graph.outputs)
