"""Where a model's maps are. Inside it a map is a tensor, and its keys are a node's attribute."""

from collections.abc import Iterable

from lanewise.model.graph import Node

MAKER = "ai.onnx.ml.ZipMap"
READERS = "ai.onnx.ml.DictVectorizer", "ai.onnx.ml.CastMap"


def origins(nodes: Iterable[Node], inputs: Iterable[str]) -> dict[str, Node | str]:
    """For each value that holds maps, its ZipMap, or its name among these map inputs."""
    found: dict[str, Node | str] = {name: name for name in inputs}
    for node in nodes:
        if node.operator == MAKER:
            found[node.outputs[0]] = node
        elif node.operator == "Identity" and node.inputs and node.inputs[0] in found:
            found[node.outputs[0]] = found[node.inputs[0]]
    return found
