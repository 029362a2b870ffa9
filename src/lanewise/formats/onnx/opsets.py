"""Checks nodes against the standard's schemas, and brings old opsets' meanings up to date."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lanewise.errors import InvalidModelError, UnsupportedError, quote
from lanewise.formats.onnx import schemas
from lanewise.formats.onnx.messages import protos

OLDEST_OPSET, NEWEST_OPSET = 7, 29

# operator: the opset that changed it, and the attributes that say what it meant before
_BEFORE: dict[str, tuple[int, dict[str, Any]]] = {
    "Softmax": (13, {"axis": 1, "flatten": True}),
    "LogSoftmax": (13, {"axis": 1, "flatten": True}),
    "Hardmax": (13, {"axis": 1, "flatten": True}),
    "RoiAlign": (16, {"coordinate_transformation_mode": "output_half_pixel"}),
    "DFT": (20, {"axis": 1}),
    "HammingWindow": (29, {"alpha": 25 / 46, "beta": 21 / 46}),
    "Dropout": (10, {"mask_like_data": True}),
    "Scan": (9, {"batched": True}),
}
_RENAMED_BEFORE = {"Resize": (11, "Upsample")}
# These had other attributes while they were experimental, and onnx keeps no schema of that time.
_EXPERIMENTAL_BEFORE = {"MeanVarianceNormalization": 9}


class Schema(NamedTuple):
    since: int  # opset
    inputs: tuple[int, int]  # least and most
    outputs: tuple[int, int]
    attributes: Mapping[str, str]  # the names of their types


def _count(text: str) -> tuple[int, int]:
    least, _, most = text.partition("-")
    return int(least), int(most or (2**31 - 1 if text.endswith("-") else least))


@functools.cache
def _rows() -> dict[str, list[list[str]]]:
    rows: dict[str, list[list[str]]] = {}
    for name, *row in map(str.split, schemas.TABLE.splitlines()):
        rows.setdefault(name, []).append(row)
    return rows


@functools.cache
def schemas_of(name: str) -> list[Schema]:
    """Those of a standard operator, the oldest first."""
    return [
        Schema(int(since), _count(inputs), _count(outputs), dict(a.split(":") for a in attributes))
        for since, inputs, outputs, *attributes in _rows()[name]
    ]


def _in_opset(versions: Sequence[Schema], opset: int) -> Schema:
    """Optimisers write operators such as LayerNormalization into opsets from before their time."""
    return next((schema for schema in versions[::-1] if schema.since <= opset), versions[-1])


def check(
    node: protos.NodeProto, types: Mapping[str, int], domain: str, opset: int, label: str
) -> None:
    """Refuse what the operator's schema rules out. `types` are those of its attributes."""
    if not domain and opset > NEWEST_OPSET:
        raise UnsupportedError(
            f"the model has opset {opset}; the newest supported is {NEWEST_OPSET}"
        )
    operator = f"{domain}.{node.op_type}" if domain else node.op_type
    if operator not in _rows() or 0 < opset < _EXPERIMENTAL_BEFORE.get(operator, 0):
        return
    versions = schemas_of(operator)
    schema = _in_opset(versions, max(opset, 1))
    if not domain and opset < OLDEST_OPSET and schema is not _in_opset(versions, OLDEST_OPSET):
        raise UnsupportedError(
            f"{label} has opset {opset}; the oldest supported is {OLDEST_OPSET} "
            "(onnx.version_converter can update the model)"
        )
    for kind, count, (least, most) in (
        ("inputs", len(node.input), schema.inputs),
        ("outputs", len(node.output), schema.outputs),
    ):
        if not least <= count <= most:
            rule = f"at least {least}" if count < least else f"at most {most}"
            raise InvalidModelError(f"{label} has {count} {kind}, but takes {rule}")
    declared = {**versions[-1].attributes, **schema.attributes}
    for name, given in types.items():
        if name not in declared:
            raise InvalidModelError(f"{label} has the unknown attribute {quote(name)}")
        if given != getattr(protos.AttributeProto, declared[name]):
            raise InvalidModelError(f"{label}: attribute {name} must be {declared[name]}")


def updated(operator: str, attributes: dict[str, Any], opset: int) -> tuple[str, dict[str, Any]]:
    """The operator and attributes that mean today what these did in `opset`."""
    changed, earlier = _BEFORE.get(operator, (0, {}))
    renamed, name = _RENAMED_BEFORE.get(operator, (0, operator))
    return name if opset < renamed else operator, (earlier if opset < changed else {}) | attributes
