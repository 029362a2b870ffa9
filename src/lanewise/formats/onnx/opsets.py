"""Checks nodes against the standard's schemas, and brings old opsets' meanings up to date."""

import functools
from collections.abc import Mapping
from typing import Any

import onnx
from onnx import defs

from lanewise.errors import InvalidModelError, UnsupportedError, quote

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


@functools.cache
def _schema(operator: str, domain: str, opset: int) -> defs.OpSchema | None:
    return defs.get_schema(operator, opset, domain) if defs.has(operator, opset, domain) else None


def check(
    node: onnx.NodeProto, types: Mapping[str, int], domain: str, opset: int, label: str
) -> None:
    """Refuse what the operator's schema rules out. `types` are those of its attributes."""
    if not domain and opset > NEWEST_OPSET:
        raise UnsupportedError(
            f"the model has opset {opset}; the newest supported is {NEWEST_OPSET}"
        )
    if not (
        str(node.op_type).isidentifier() and domain.isascii() and defs.has(node.op_type, domain)
    ):
        return
    # Optimisers write operators such as LayerNormalization into opsets from before their time.
    newest = defs.get_schema(node.op_type, domain=domain)
    schema = _schema(node.op_type, domain, min(max(opset, 1), NEWEST_OPSET)) or newest
    if not domain and opset < OLDEST_OPSET:
        supported = _schema(node.op_type, domain, OLDEST_OPSET) or newest
        if schema.since_version != supported.since_version:
            raise UnsupportedError(
                f"{label} has opset {opset}; the oldest supported is {OLDEST_OPSET} "
                "(onnx.version_converter can update the model)"
            )
    for kind, count, least, most in (
        ("inputs", len(node.input), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            rule = f"at least {least}" if count < least else f"at most {most}"
            raise InvalidModelError(f"{label} has {count} {kind}, but takes {rule}")
    declared = newest.attributes | schema.attributes if types else {}
    for name, given in types.items():
        if name not in declared:
            raise InvalidModelError(f"{label} has the unknown attribute {quote(name)}")
        wanted: Any = declared[name].type
        if given != int(wanted):
            raise InvalidModelError(f"{label}: attribute {name} must be {wanted.name}")


def updated(operator: str, attributes: dict[str, Any], opset: int) -> tuple[str, dict[str, Any]]:
    """The operator and attributes that mean today what these did in `opset`."""
    changed, earlier = _BEFORE.get(operator, (0, {}))
    renamed, name = _RENAMED_BEFORE.get(operator, (0, operator))
    return name if opset < renamed else operator, (earlier if opset < changed else {}) | attributes
