"""Gives the attributes of `ai.onnx.ml` one spelling, and checks what can be checked at load.

Each list but a map's keys becomes a constant, and a name loses the part that tells its type:
`keys_strings` and `keys_tensor` are both `keys`. An ensemble's lists become `trees`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lanewise.dtypes import STRING, Array
from lanewise.errors import InvalidModelError, UnsupportedError, printable, quote
from lanewise.formats.onnx import trees
from lanewise.formats.onnx.messages import protos
from lanewise.model import maps, strings
from lanewise.model.constants import Constant
from lanewise.model.graph import Graph, Node
from lanewise.model.trees import Trees

DOMAIN = "ai.onnx.ml"

_TYPE_IN_NAME = re.compile(r"_(as_tensor|tensor|strings|floats|ints|int64s)$|^(string|int64)_")
_ENSEMBLES = {f"{DOMAIN}.TreeEnsemble{kind}" for kind in ("", "Classifier", "Regressor")}
_LIST_TYPES = {int: np.int64, float: np.float32, str: object}
# By NumPy's kind of an encoder's values: the attribute with their default, and its own default.
_DEFAULTS = {
    "O": ("default_string", "_Unused"),
    "V": ("default_string", "_Unused"),
    "i": ("default_int64", -1),
    "f": ("default_float", -0.0),
}
_CASTS = {
    "TO_FLOAT": protos.TensorProto.FLOAT,
    "TO_INT64": protos.TensorProto.INT64,
    "TO_STRING": protos.TensorProto.STRING,
}


def _array(value: Any) -> Any:
    if isinstance(value, tuple):
        return np.fromiter(value, _LIST_TYPES[type(value[0])], len(value))
    return value.array.reshape(-1) if isinstance(value, Constant) else value


def _without_types(attributes: Mapping[str, Any]) -> dict[str, Any]:
    spellings: dict[str, str] = {}
    for name in attributes:
        if (other := spellings.setdefault(_TYPE_IN_NAME.sub("", name), name)) != name:
            raise InvalidModelError(f"it has both {printable(other)} and {printable(name)}")
    return {short: attributes[name] for short, name in spellings.items()}


def _as_categories(attributes: dict[str, Any]) -> dict[str, Any]:
    """CategoryMapper's attributes, also from those of the first LabelEncoder."""
    texts = attributes.get("cats_strings", attributes.get("classes_strings", np.empty(0, object)))
    return {
        "texts": texts,
        "numbers": attributes.get("cats_int64s", np.arange(len(texts))),
        "default_text": np.array([attributes.get("default_string", "_Unused")], object),
        "default_number": np.array([attributes.get("default_int64", -1)]),
    }


def _with_default(attributes: dict[str, Any]) -> dict[str, Any]:
    """LabelEncoder's keys and values, and the one default that fits those."""
    values = attributes.get("values")
    if values is None or values.dtype.kind not in _DEFAULTS or "keys" not in attributes:
        raise InvalidModelError("it needs keys, and values that are strings or signed numbers")
    name, usual = _DEFAULTS[values.dtype.kind]
    default = attributes.get("default", _array((attributes.get(name, usual),)))
    return {"keys": attributes["keys"], "values": values, "default": default}


def _converted(operator: str, attributes: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if operator == "CategoryMapper" or (
        operator == "LabelEncoder" and "classes_strings" in attributes
    ):
        return "CategoryMapper", _as_categories(attributes)
    attributes = _without_types(attributes)
    if operator == "LabelEncoder":
        attributes = _with_default(attributes)
    elif operator in ("ZipMap", "DictVectorizer"):  # the session looks their keys up
        attributes = {name: tuple(np.ravel(keys).tolist()) for name, keys in attributes.items()}
    elif operator == "CastMap":
        if (cast := attributes.pop("cast_to", "TO_FLOAT")) not in _CASTS:
            raise InvalidModelError(f"cast_to cannot be {quote(cast)}")
        if (form := attributes.get("map_form", "DENSE")) not in ("DENSE", "SPARSE"):
            raise InvalidModelError(f"map_form cannot be {quote(form)}")
        attributes["to"] = _CASTS[cast]
    elif operator == "TreeEnsembleClassifier":
        classes = len(attributes.get("classlabels", ()))
        attributes["trees"] = trees.by_id(attributes, classes, "class_")
    elif operator == "TreeEnsembleRegressor":
        attributes["trees"] = trees.by_id(attributes, attributes.get("n_targets", 0), "target_")
    elif operator == "TreeEnsemble":
        attributes["trees"] = trees.by_position(attributes, attributes.get("n_targets", 0))
    return operator, attributes


def updated(
    operator: str, attributes: Mapping[str, Any], constant: Callable[[Array], Constant], label: str
) -> tuple[str, dict[str, Any]]:
    """The operator and the attributes that `ops.ml` takes."""

    def lasting(value: Any) -> Any:
        if isinstance(value, Trees):
            return tuple(map(constant, value))
        if not isinstance(value, np.ndarray):
            return value
        return constant(strings.encode(value, lasting=True) if value.dtype == object else value)

    try:
        given = {name: _array(value) for name, value in attributes.items() if value != ()}
        operator, converted = _converted(operator, given)
    except InvalidModelError as error:
        raise InvalidModelError(f"{label}: {error}") from None
    return operator, {name: lasting(value) for name, value in converted.items()}


def _check_features(node: Node, shape: tuple[int | str | None, ...] | None) -> None:
    highest = Trees(*node.attributes["trees"]).features.array.max()
    if shape and isinstance(width := shape[-1], int) and highest >= width:
        raise InvalidModelError(
            f"{node.label}: nodes_featureids has the index {highest}, "
            f"which is out of range for {width} features"
        )


def _map_problems(graph: Graph, *, is_outermost: bool) -> list[str]:
    fed = {p.name: p for p in graph.inputs if "map" in p.containers}
    origins = maps.origins(graph.nodes, fed)
    problems = [f"input {quote(p.name)}" for p in fed.values() if p.containers != ("map",)]
    for node in graph.nodes:
        taken = [origins[name] for name in node.inputs if name in origins]
        if node.operator in maps.READERS:
            port = fed.get(taken[0]) if taken and isinstance(taken[0], str) else None
            has_texts = isinstance(node.attributes.get("vocabulary", [0])[0], str)
            if port is None or (port.key_dtype is STRING) != has_texts:
                problems.append(node.label)
        elif taken and node.operator != "Identity":
            problems.append(node.label)
    for port in graph.outputs:
        is_zipped = is_outermost and isinstance(origins.get(port.name), Node)
        if ("map" in port.containers or port.name in origins) and not is_zipped:
            problems.append(f"output {quote(port.name)}")
    return problems


def check(graph: Graph, *, is_outermost: bool) -> None:
    """Refuse trees that read past a declared input, and maps away from the model's edge."""
    shapes = {port.name: port.shape for port in graph.inputs}
    for node in graph.nodes:
        if node.operator in _ENSEMBLES:
            _check_features(node, shapes.get(next(iter(node.inputs), "")))
    if problems := _map_problems(graph, is_outermost=is_outermost):
        raise UnsupportedError(
            "a map may only lead from the model's input to a DictVectorizer or CastMap with its "
            f"type of keys, or from ZipMap to its output; unsupported: {', '.join(problems)}"
        )
