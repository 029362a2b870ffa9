"""ONNX's protobuf messages, without the rest of its package.

`import onnx` brings in ml_dtypes, which takes as long as planning and compiling a small model.
"""

import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["protos"]


def _without_its_package(package: str, module: str) -> ModuleType:
    """Protobuf keeps one class for each message, so a later `import onnx` gets these same ones."""
    folders = getattr(importlib.util.find_spec(package), "submodule_search_locations", None)
    found = (finder.find_spec(f"{package}.{module}", folders) for finder in sys.meta_path)
    if not (spec := next(filter(None, found), None)) or not spec.loader:
        raise ModuleNotFoundError(f"No module named '{package}'", name=package)
    spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
    return loaded


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as protos
else:
    protos = _without_its_package("onnx", "onnx_ml_pb2")
