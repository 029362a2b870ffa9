"""Turns dicts into tensors before a run, and tensors into dicts after it (see `model.maps`)."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from lanewise.dtypes import STRING, Array, from_onnx
from lanewise.errors import InvalidInputError, UnsupportedError, quote
from lanewise.model import maps
from lanewise.model.graph import Graph, Node, Port
from lanewise.model.limits import check_memory

Call = Callable[..., list[Any]]

_FEW_ROWS = 8  # with more, filling all the dicts one key at a time is faster
_ENTRY_BYTES = 64  # of a dict, with its float
_INTEGERS = int, np.integer
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "float": (float, np.floating, *_INTEGERS),
}


def _dicts(keys: Sequence[Any], limit: int, scores: Array) -> list[dict[Any, float]]:
    if len(scores) <= _FEW_ROWS:
        return list(map(dict, map(zip, repeat(keys), scores.tolist())))
    check_memory(scores.size * _ENTRY_BYTES, limit, "making a dict of each row")
    rows: list[Any] = list(map(dict.copy, repeat(dict.fromkeys(keys), len(scores))))
    for key, column in zip(keys, scores.T.tolist(), strict=True):
        collections.deque(map(operator.setitem, rows, repeat(key), column), maxlen=0)
    return rows


class _Reader:
    """Makes the tensor that one DictVectorizer or CastMap takes in place of a map input."""

    def __init__(self, port: Port, node: Node, limit: int) -> None:
        assert port.dtype and port.key_dtype
        self._name, self._limit = f"input {quote(port.name)}", limit
        self._type = f"{port.key_dtype} to {port.dtype}"
        self._keys, self._values = (
            _PYTHON_TYPES.get(dtype.kind, _INTEGERS) for dtype in (port.key_dtype, port.dtype)
        )
        self._dtype = np.dtype(object) if port.dtype is STRING else port.dtype.numpy
        vocabulary = node.attributes.get("vocabulary", ())
        self._is_sparse = node.attributes.get("map_form") == "SPARSE"
        self._width = len(vocabulary) if vocabulary else max(0, node.attributes.get("max_map", 1))
        # A string that stands for an absent number must be read as one.
        is_parsed = "to" in node.attributes and from_onnx(node.attributes["to"]) is not STRING
        self._absent = ("0" if is_parsed else "") if port.dtype is STRING else 0
        self._columns: dict[Any, list[int]] = {}
        for column, key in enumerate(vocabulary):
            self._columns.setdefault(key, []).append(column)

    def _entries(self, given: Any) -> Iterable[tuple[Any, Any]]:
        if type(given) is not dict and not isinstance(given, Mapping):
            raise InvalidInputError(f"{self._name} must be a dict, not {type(given).__name__}")
        keys, values = self._keys, self._values
        for key, value in given.items():
            if not (isinstance(key, keys) and isinstance(value, values)):
                raise InvalidInputError(
                    f"{self._name} must map {self._type}, but it maps the {type(key).__name__} "
                    f"{quote(key)} to the {type(value).__name__} {quote(value)}"
                )
        entries: Iterable[tuple[Any, Any]] = given.items()
        return entries

    def _blank(self, rows: int, columns: int) -> Array:
        check_memory(rows * columns * self._dtype.itemsize, self._limit, self._name)
        if self._absent == 0:
            return np.zeros((rows, columns), self._dtype)
        return np.full((rows, columns), self._absent, self._dtype)

    def _vectorized(self, given: Any) -> Array:
        """A list of dicts gives a row for each. Keys outside the vocabulary are left out."""
        rows, columns = given if isinstance(given, list) else [given], self._columns
        out = self._blank(len(rows), self._width)
        for number, row in enumerate(rows):
            filled = out[number]
            for key, value in self._entries(row):
                for column in columns.get(key, ()):
                    filled[column] = value
        return out

    def _in_order(self, given: Any) -> Array:
        entries = sorted(self._entries(given))
        out = self._blank(1, self._width if self._is_sparse else len(entries))
        for position, (key, value) in enumerate(entries):
            if self._is_sparse and not 0 <= key < self._width:
                raise InvalidInputError(
                    f"{self._name} has the key {key}, but max_map is {self._width}"
                )
            out[0, key if self._is_sparse else position] = value
        return out

    def __call__(self, given: Any) -> Array:
        try:
            return self._vectorized(given) if self._columns else self._in_order(given)
        except OverflowError as error:
            raise InvalidInputError(f"{self._name} must map {self._type}: {error}") from None


def _with_readers(
    graph: Graph, origins: Mapping[str, Node | str], limit: int
) -> tuple[Graph, list[tuple[int, Callable[[Any], Any] | None]]]:
    """The graph with tensor inputs only; and for each, which argument gives it, and how."""
    places = {port.name: place for place, port in enumerate(graph.inputs)}
    ports = [port for port in graph.inputs if port.name not in origins]
    sources: list[tuple[int, Callable[[Any], Any] | None]] = [(places[p.name], None) for p in ports]
    nodes = []
    for node in graph.nodes:
        if node.operator in maps.READERS:
            port = graph.inputs[place := places[str(origins[node.inputs[0]])]]
            sources.append((place, _Reader(port, node, limit)))
            ports.append(Port(f"{node.outputs[0]}\0map", port.dtype, (None, None)))
            nodes.append(replace(node, inputs=(ports[-1].name,)))
        elif not any(isinstance(origins.get(name), str) for name in node.outputs):
            nodes.append(node)
    return replace(graph, inputs=tuple(ports), nodes=tuple(nodes)), sources


def with_maps(graph: Graph, limit: int, call_of: Callable[[Graph], Call]) -> Call:
    """A call of the graph that takes and gives dicts, around that of a graph without any."""
    fed = [port.name for port in graph.inputs if "map" in port.containers]
    origins, makers = maps.origins(graph.nodes, fed), []
    for position, port in enumerate(graph.outputs):
        if isinstance(origin := origins.get(port.name), Node):
            keys = origin.attributes["classlabels"]
            makers.append((position, functools.partial(_dicts, keys, limit)))
        elif origin:
            raise UnsupportedError(f"{quote(port.name)} is a map input, which cannot be fetched")
    if not (fed or makers):
        return call_of(graph)
    outputs = tuple(Port(port.name) if port.name in origins else port for port in graph.outputs)
    graph, sources = _with_readers(replace(graph, outputs=outputs), origins, limit)
    inner = call_of(graph)

    def call(*values: Any) -> list[Any]:
        if fed:
            values = tuple([read(values[n]) if read else values[n] for n, read in sources])
        results = inner(*values)
        for position, make in makers:
            results[position] = make(results[position])
        return results

    return call
