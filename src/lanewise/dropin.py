"""Lets programs that were written for onnxruntime or LiteRT run on Lanewise, unchanged."""

import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from typing import Any

from lanewise import interpreter, session
from lanewise.errors import (
    InvalidInputError,
    InvalidModelError,
    LanewiseError,
    UnsupportedError,
)

ONNXRUNTIME_VERSION = "1.32.0"  # whose interface this is; clients compare it with their minimum

_EXCEPTIONS = {
    **dict.fromkeys(("Fail", "RuntimeException", "EngineError", "EPFail"), LanewiseError),
    **dict.fromkeys(
        ("InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NoModel"), InvalidModelError
    ),
    "InvalidArgument": InvalidInputError,
    "NotImplemented": UnsupportedError,
}


def _modules() -> dict[str, dict[str, Any]]:
    """Each module's contents, parents first."""
    onnxruntime = {name: getattr(session, name) for name in session.__all__}
    names = "Interpreter InterpreterWithCustomOps OpResolverType SignatureRunner load_delegate"
    litert = {name: getattr(interpreter, name) for name in names.split()}
    litert["Delegate"] = interpreter.load_delegate
    version = {
        "__version__": ONNXRUNTIME_VERSION,
        "get_version_string": lambda: ONNXRUNTIME_VERSION,
    }
    return {
        "onnxruntime": onnxruntime | version,
        "onnxruntime.capi": {},
        "onnxruntime.capi._pybind_state": onnxruntime | _EXCEPTIONS,
        "onnxruntime.capi.onnxruntime_pybind11_state": onnxruntime | _EXCEPTIONS,
        "onnxruntime.capi.onnxruntime_inference_collection": onnxruntime,
        "tflite_runtime": {},
        "tflite_runtime.interpreter": litert,
        "ai_edge_litert": {},
        "ai_edge_litert.interpreter": litert,
    }


def install() -> None:
    """From now on in this process, importing onnxruntime or LiteRT's interpreter gives Lanewise.

    Those packages need not be installed, and nothing changes on disk.
    """
    if hasattr(sys.modules.get("onnxruntime"), "__lanewise__"):
        return
    modules = _modules()
    if early := sorted({n.partition(".")[0] for n in modules if sys.modules.get(n) is not None}):
        message = f"code that has already imported {' or '.join(early)} goes on using it"
        warnings.warn(f"{message}; call lanewise.dropin.install() earlier", stacklevel=2)
    for name, contents in modules.items():
        parent, _, child = name.rpartition(".")
        sys.modules.pop(name, None)
        spec = ModuleSpec(name, None, is_package=any(n.startswith(f"{name}.") for n in modules))
        if not parent and (installed := importlib.util.find_spec(name)):
            # The package's other modules, such as its data and schemas, stay within reach.
            spec.submodule_search_locations = installed.submodule_search_locations
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        vars(module).update(contents, __lanewise__=True)
        if parent:
            setattr(sys.modules[parent], child, module)
